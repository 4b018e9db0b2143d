import itertools
import os
import re
from contextlib import contextmanager
from types import SimpleNamespace

import healpy as hp
import numpy as np
import pytest
import torch

import torchlens as tl
from skies import cap, correlation, small
from torchlens.analysis.run import Run
from torchlens.analysis.worker import perform
from torchlens.io import write_alm, write_map

K = 80
CALLS = itertools.count()


@pytest.fixture(autouse=True)
def rough_n1(monkeypatch):
    """The analytic N1 is only shown beside the results, and would take most of these tests' time."""
    monkeypatch.setattr("torchlens.estimators.n1.MULTIPOLES", 4)


def config(folder, estimators=("qe-cross",), preset="s4-p", **run):
    settings = {"simulations": 4, "rdn0_simulations": 2, "n1_simulations": 2, "report": False} | run
    tables = {"experiment": {"preset": preset}, "run": settings}
    return {"output": folder, "shrink": K, "estimators": list(estimators), **tables}


def finished(folder):
    return {path.name: path.stat().st_mtime_ns for path in (folder / "tasks").glob("*.h5")}


def new_kinds(folder, before):
    after = finished(folder)
    assert before.items() <= after.items()
    tasks = {re.match(r"([a-z0-9]+).*?-(\d{5})-", name).groups() for name in after.keys() - before.keys()}
    return sorted(kind for kind, _ in tasks)


def sky(number):
    return tl.simulate(*small("s4-p", K), seed=100 + number)


def saved(folder, name, splits):
    paths = [folder / f"{name}_{index}.fits" for index in range(len(splits))]
    for path, split in zip(paths, splits, strict=True):
        write_alm(path, split, overwrite=True)
    return paths


def test_a_run_stores_every_estimator_and_its_maps(tmp_path):
    result = tl.run(config(tmp_path, tl.ESTIMATORS, simulations=6, rdn0_simulations=3, keep_kappa=True))
    stored, truth = tl.read_bandpowers(tmp_path / "bandpowers.h5"), tl.simulate(*small("s4-p", K)).kappa
    assert list(stored.estimators) == list(tl.ESTIMATORS) and list(stored.curls) == ["qe", "qe-cross"]
    assert stored.config == result.config and stored.config["reconstruction"]["steps"] == 5
    assert stored.convergence["map-cross"].shape == (7, 6, 5)
    for name, bands in result.estimators.items():
        amplitude, error = bands.amplitude()
        assert abs(amplitude - 1) < 3 * error < 0.8
        np.testing.assert_array_equal(stored[name].covariance, bands.covariance)
        np.testing.assert_allclose(bands.fiducial, result.windows @ result.signal)
        kappa, header = hp.read_map(tmp_path / "maps" / f"{name}_kappa_map.fits", h=True)
        assert dict(header)["NORMALIZ"] == "monte carlo" and kappa.std() > 0
        found, true = (
            torch.tensor(hp.read_alm(tmp_path / "simulations" / f"{kind}_kappa_alm_0005.fits"))
            for kind in (name, "input")
        )
        assert correlation(found, true) > 0.2 and abs(correlation(found, truth)) < 0.1
    assert result["map-cross"].bias[-3:].sum() < 0.4 * result["map"].bias[-3:].sum()


def test_a_rerun_resumes_extends_and_never_reuses_what_is_stale(tmp_path):
    paths = saved(tmp_path, "data", sky(-1).splits)

    def run(top=(), **changes):
        before = finished(tmp_path)
        tables = config(tmp_path, noise="model", **changes) | {"data": {"splits": paths}} | dict(top)
        return tl.run(tables)["qe-cross"].values, new_kinds(tmp_path, before)

    first, kinds = run()
    assert kinds == ["data", "n1", "n1", "rdn0", "rdn0", "setup", *["sky"] * 4]
    again, kinds = run()
    assert (again == first).all() and not kinds
    assert run(simulations=5)[1] == ["sky"]
    assert not run(bins=[200, 1000, 2000], blind="secret", covariance="diagonal")[1]
    assert b"secret" not in (tmp_path / "bandpowers.h5").read_bytes()
    assert len(run({"experiment": {"preset": "s4-p", "noise_t": 1.01}})[1]) == 10
    assert len(run({"reconstruction": {"gradient_spectra": True}})[1]) == 10

    stamp = paths[0].stat()
    saved(tmp_path, "data", sky(-2).splits)
    os.utime(paths[0], ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    other, kinds = run()
    assert kinds == ["data", "rdn0", "rdn0"] and (other != first).all()


def test_shards_add_up_to_the_whole_run(tmp_path):
    whole = tl.run(config(tmp_path / "whole"))
    assert [tl.run(config(tmp_path), shard=(index, 3)) for index in range(3)] == [None] * 3
    before = finished(tmp_path)
    assert (tl.run(config(tmp_path))["qe-cross"].values == whole["qe-cross"].values).all()
    assert not new_kinds(tmp_path, before)


def test_the_parent_and_its_workers_take_turns_on_the_card(tmp_path, monkeypatch):
    events = []

    @contextmanager
    def started(_):
        events.append("workers start")
        yield
        events.append("workers end")

    def distribute(client, store, marker, job, tasks, advance):
        for task in tasks:
            perform(store, job, task)

    monkeypatch.setattr("torchlens.analysis.cluster.started", started)
    monkeypatch.setattr("torchlens.analysis.cluster.distribute", distribute)
    monkeypatch.setattr(Run, "_write_maps", lambda *_: events.append("maps"))
    engine = tl.sphere.get_engine("cpu")
    monkeypatch.setattr(engine, "release", lambda: events.append("release"), raising=False)
    tl.run(config(tmp_path, rdn0_simulations=0, n1_simulations=0), workers=1, device="cpu")
    assert events == ["release", "workers start", "workers end", "maps"]


def test_the_users_simulations_are_the_same_from_files_and_from_a_function(tmp_path):
    for number in range(1, 5):
        saved(tmp_path, f"sim{number:02d}", sky(number).splits)
        hp.write_alm(tmp_path / f"phi{number}.fits", sky(number).phi.numpy())
    patterns = {"sim_splits": tmp_path / "sim{sim:02d}_{split}.fits", "sim_phi": tmp_path / "phi{sim}.fits"}
    (tmp_path / "sims.py").write_text(
        "import torchlens as tl\n"
        f"theory, experiment = tl.Theory.planck2018().shrunk({K}), tl.Experiment.preset('s4-p').shrunk({K})\n"
        "def make(number):\n    return tl.simulate(theory, experiment, seed=100 + number)\n"
    )
    out = tmp_path / "out"
    called = tl.run(config(out, first_sim=1), simulations=lambda n: (sky(n).splits, sky(n).phi))["qe-cross"]
    before = finished(out)
    named = tl.run(config(out, first_sim=1, sim_callback=f"{tmp_path}/sims.py:make"))["qe-cross"]
    assert not new_kinds(out, before) and (named.values == called.values).all()
    files = config(out, first_sim=1, **patterns)
    np.testing.assert_allclose(tl.run(files)["qe-cross"].values, called.values, rtol=1e-3)

    before = finished(out)
    (tmp_path / "sim01_0.fits").touch()
    saved(tmp_path, "sim02", sky(2).splits * 1.01)
    tl.run(files)
    assert new_kinds(out, before) == ["contents", "contents", "sky"]
    with pytest.raises(tl.InputError, match=r"sim05_0\.fits"):
        tl.run(config(out, first_sim=2, **patterns))


@pytest.mark.parametrize(
    ("simulations", "cause"),
    [
        (lambda n: sky(n).splits, "must return"),
        (lambda n: (sky(n).splits[:2], sky(n).phi), "2 splits"),
        (lambda n: (sky(n).splits, sky(n).phi[:10]), "potential must be"),
        (lambda n: (sky(n).splits, sky(n).kappa), "not a convergence"),
        (lambda n: sky(next(CALLS)), "same numbers"),
        (lambda n: sky(0), "are the same"),
    ],
)
def test_wrong_simulations_are_refused(tmp_path, simulations, cause):
    with pytest.raises(tl.InputError, match=cause):
        tl.run(config(tmp_path, rdn0_simulations=0, n1_simulations=0), simulations=simulations)
    assert not (tmp_path / "bandpowers.h5").exists()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"simulation": {"n_splits": 2}}, "four splits"),
        ({"estimators": "map", "reconstruction": {"tolerance": 0.05}}, "stop alike"),
        ({"run": {"covariance": "depe"}}, "Did you mean 'deep'"),
        ({"run": {"covariance": "none", "simulations": 5}}, "raw covariance"),
        ({"run": {"simulations": 3}}, "simulations"),
        ({"run": {"sim_splits": "a{sim}_{split}.fits"}}, "need each other"),
        ({"run": {"sim_splits": "a{sim}.fits", "sim_phi": "p{sim}.fits"}}, "different files"),
        ({"run": {"sim_callback": "sims.py"}}, "a file and a function"),
    ],
)
def test_wrong_settings_are_refused_before_any_work(tmp_path, changes, cause):
    with pytest.raises(tl.InputError, match=cause):
        tl.run(config(tmp_path) | changes)
    assert not finished(tmp_path)


def test_a_run_that_would_fill_the_disk_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(tl.ResourceError, match="GiB more"):
        tl.run(config(tmp_path))


def test_a_masked_run_takes_out_the_mean_field_and_the_masks_share(tmp_path):
    write_map(tmp_path / "mask.fits", cap(tl.Healpix(32), 0.5), units="")
    tables = config(tmp_path, ["qe"], simulations=12, rdn0_simulations=6, bins=[150, 500, 1200, 2500])
    tables["experiment"]["mask"] = tmp_path / "mask.fits"
    result = tl.run(tables | {"reconstruction": {"mean_field_sims": 4}})
    bands = result["qe"]
    assert np.abs(result.normalisation["qe"][4:20] - 1).max() < 0.25
    assert (np.abs(bands.values - bands.fiducial) < 3.5 * bands.sigma).all()
    assert (np.abs(bands.n0 / bands.analytic_n0 - 1)[1:] < 0.35).all()
    assert (tmp_path / "maps" / "qe_mean_field_alm.fits").exists()
