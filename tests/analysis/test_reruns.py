"""What a second run in the same folder computes again, and what it leaves of the first."""

import shutil

import numpy as np
import pytest
from astropy.io import fits

import torchlens as tl
from finished import folder  # noqa: F401
from skies import cap
from torchlens.analysis import keys, run
from torchlens.analysis.config import parse_config
from torchlens.analysis.measurement import Measuring
from torchlens.io import write_map

# ruff: noqa: F811


@pytest.fixture(autouse=True)
def rough_n1(monkeypatch):
    monkeypatch.setattr("torchlens.estimators.n1.MULTIPOLES", 4)


def tables(output, estimators=("qe",), reconstruction=(), **settings):
    section = {"simulations": 4, "rdn0_simulations": 2, "n1_simulations": 0, "report": False} | settings
    top = {"output": output, "shrink": 100, "estimators": list(estimators), "run": section}
    return top | {"experiment": {"preset": "s4-p"}, "reconstruction": dict(reconstruction)}


def files(output):
    return {
        str(path.relative_to(output)): path.stat().st_mtime_ns for path in output.rglob("*") if path.is_file()
    }


def results(output):
    return {name for name in files(output) if not name.startswith("tasks/")}


def test_a_task_is_keyed_by_what_it_uses_and_nothing_else(tmp_path, monkeypatch):
    def stored(**changes):
        job = Measuring(parse_config(tables(tmp_path, tl.ESTIMATORS, changes)))
        tasks = job.setup, job.data, job.sky(0, None), job.rdn0(0), job.n1(0)
        return {one for task in tasks for one in task.stored.values()}

    def redone(**changes):
        return {task.kind.partition(".")[2] for task in stored(**changes) - first}

    first = stored()
    assert not redone(delens=True, map_mean_field_sims=4)
    assert redone(steps=2) == redone(curl=True) == redone(lmax_unlensed=4200) == {"map", "map-cross"}
    assert redone(partitions=1) == {"qe-cross", "map-cross"}
    assert redone(mean_field_sims=4) == set(tl.ESTIMATORS)
    assert not stored(gradient_spectra=True) & first
    monkeypatch.setattr(keys, "running_code", lambda: "edited")
    assert not stored() & first


def test_an_added_estimator_is_computed_alone_and_as_if_all_had_been_listed(tmp_path):
    write_map(tmp_path / "mask.fits", cap(tl.Healpix(32), 0.5), units="")

    def measure(output, estimators, **changes):
        config = tables(tmp_path / output, estimators, {"mean_field_sims": 2, **changes})
        config["experiment"]["mask"] = tmp_path / "mask.fits"
        return tl.run(config)

    together = measure("together", ["qe", "qe-cross"])
    # What only the MAP uses is not in the keys of the QE, so it must not reach its numbers.
    measure("apart", ["qe"], curl=True, curl_prior=0.5, lmax_unlensed=4200, steps=1)
    before = files(tmp_path / "apart" / "tasks")
    apart = measure("apart", ["qe", "qe-cross"])
    after = files(tmp_path / "apart" / "tasks")
    assert {name for name in after if after[name] != before.get(name) and ".qe-cross-" not in name} == {
        "plan.json"
    }
    for name in together.estimators:
        for found, expected in ((apart[name], together[name]), (apart.curls[name], together.curls[name])):
            assert np.abs((found.values - expected.values) / expected.sigma).max() < 1e-3
            np.testing.assert_allclose(found.analytic_n1, expected.analytic_n1)


@pytest.mark.parametrize("stop", [None, "_band_powers", "_write_maps"])
def test_a_rerun_never_stands_beside_an_earlier_result(folder, monkeypatch, stop):
    tl.export(folder, "qe-cross")
    (folder / "simulations").mkdir()
    for name in ("simulations/map_kappa_alm_0007.fits", "maps/map_kappa_alm_copy.fits"):
        shutil.copy(folder / "maps" / "map_kappa_alm.fits", folder / name)
    mine = {"notes.txt", "bandpowers_map-cross.txt", "export/map_sacc.fits"}
    for name in mine:
        (folder / name).write_text("mine")
    mine.add("maps/map_kappa_alm_copy.fits")
    before, config = files(folder), tables(folder, blind="secret", keep_kappa=True)
    if stop is None:
        tl.run(config)
        new = {
            f"simulations/{name}_kappa_alm_000{index}.fits" for name in ("qe", "input") for index in range(4)
        }
        assert results(folder) == mine | new | {
            "bandpowers.h5",
            "maps/qe_kappa_alm.fits",
            "maps/qe_kappa_map.fits",
        }
        return

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(run.Run, stop, interrupt)
    with pytest.raises(KeyboardInterrupt):
        tl.run(config)
    assert before.items() <= files(folder).items() if stop == "_band_powers" else results(folder) == mine


def test_a_run_replaces_no_file_of_another(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(tl.InputError, match=r"report\.html is not a file that"):
        tl.run(tables(tmp_path, report=True))
    assert list(files(tmp_path)) == ["report.html"]


def test_a_result_of_simulated_data_says_so(folder):
    assert tl.read_bandpowers(folder / "bandpowers.h5").simulated
    assert all(fits.getval(path, "SIMDATA", 1) for path in (folder / "maps").iterdir())
    assert "The data are simulated" in (folder / "report.html").read_text("utf-8")
    assert "SIMULATED" in (folder / "bandpowers_map.txt").read_text()
