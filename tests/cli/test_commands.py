import re
from pathlib import Path

import h5py
import healpy as hp
import numpy as np
import pytest
import torch
from astropy.io import fits

import torchlens as tl
from torchlens.analysis.config import parse_config
from torchlens.analysis.results import read_results

QE = "estimators = ['qe-cross']"
PNG = b"\x89PNG"


def correlations(output):
    rows = output.split("Correlation with the true")[1].splitlines()
    cells = [row.split() for row in rows if row.split()[:1] and row.split()[0] in tl.ESTIMATORS]
    return {row[0]: np.array(row[1:-1], float) for row in cells}


def noise_levels(output):
    return tuple(map(float, re.search(r"(\S+) uK arcmin assumed, (\S+) measured", output).groups()))


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_the_demo_shows_the_map_beating_the_qe_and_overwrites_nothing(run):
    Path("torchlens-demo.png").write_text("mine")
    output = run("demo")
    table = correlations(output)
    assert list(table) == list(tl.ESTIMATORS)
    assert (table["map"] > table["qe"]).all()
    assert (table["map-cross"] > table["qe-cross"]).all()
    assert table["map-cross"][1] > 0.9
    assert "Wrote torchlens-demo-2.png" in output
    assert Path("torchlens-demo-2.png").read_bytes().startswith(PNG)
    assert Path("torchlens-demo.png").read_text() == "mine"


@pytest.mark.parametrize("preset", ["ACT-T", "so-tp"])
def test_the_printed_config_works(run, preset):
    Path("c.toml").write_text(run(f"init {preset} --shrink 50"))
    assert "split3.fits" in run("simulate c.toml")
    assert list(correlations(run("reconstruct c.toml"))) == list(tl.ESTIMATORS)


def test_files_give_what_the_library_gives_and_healpy_reads_the_results(run, configure):
    configure("pairs = true", "lmax = 3500", "[simulation]\nseed = 3\n[reconstruction]\nlmax_phi = 3000", 4)
    run("simulate c.toml")
    output = run("reconstruct c.toml")

    theory, experiment = tl.Theory.planck2018().shrunk(50), tl.Experiment.preset("s4-p", lmax=3500).shrunk(50)
    sky, rec = tl.simulate(theory, experiment, seed=3), tl.Reconstructor(theory, experiment, lmax_phi=60)
    np.testing.assert_allclose(hp.read_alm("out/true_kappa_alm.fits"), sky.kappa.cpu(), atol=1e-7)
    found = read_results("out/reconstruction.h5")
    for name in tl.ESTIMATORS:
        expected, stored = rec.estimate(sky.splits, name), found.estimates[name]
        kappa, alm = expected.kappa.cpu().numpy(), hp.read_alm(f"out/{name}_kappa_alm.fits")
        assert np.linalg.norm(alm - kappa) < 1e-3 * np.linalg.norm(kappa)
        np.testing.assert_allclose(stored.kappa, alm, rtol=1e-6)
        assert (len(stored.history), stored.curl is None) == (len(expected.history), "map" in name)
        values, header = hp.read_map(f"out/{name}_kappa_map.fits", h=True)
        np.testing.assert_allclose(values, hp.alm2map(alm.astype(complex), 32), atol=1e-5)
        stated = {"ESTIMATE": name, "SHRINK": 50, "PIXWIN": False, "LMAX": 60}
        stated["NORMALIZ"] = "measured" if "map" in name else "fiducial"
        assert dict(header).items() >= stated.items()
    assert f"{found.estimates['map'].history[-1].distance:.3f}" in output
    assert correlations(output)["map-cross"][0] > 0.9
    assert Path("out/reconstruction.png").read_bytes().startswith(PNG)
    with h5py.File("out/reconstruction.h5") as file:
        assert (file.attrs["format_version"], len(file["pairs/map"]), file["qe/phi"].shape) == (1, 7, (1891,))
        expected = rec.pairs(sky.splits, "qe").spectrum().cpu()
        np.testing.assert_allclose(file["pairs/qe/spectrum"], expected, rtol=1e-3)

    resolved = parse_config(found.config)
    assert (resolved.experiment.noise_t, resolved.experiment.lmax, resolved.engine) == (
        1,
        3500,
        rec.engine.name,
    )
    assert (resolved.reconstruction.lmax_unlensed, resolved.reconstruction.lmax_phi) == (4000, 3000)
    assert resolved.data.splits[0] == Path("s0.fits").absolute()


@pytest.mark.parametrize(
    ("experiment", "tables", "window"),
    [
        ("pixel_window = true", "", True),
        ("", "nside = 64", True),
        ("pixel_window = false", "nside = 64", False),
    ],
)
def test_simulated_maps_state_their_window(run, configure, experiment, tables, window):
    configure(QE, experiment, f"[simulation]\n{tables}", splits=2)
    run("simulate c.toml")
    header = fits.getheader("s1.fits", 1)
    assert (header["NSIDE"], header["PIXWIN"], header["POLCCONV"]) == (64, window, "COSMO")
    configure(QE, splits=2)
    assert correlations(run("reconstruct c.toml"))["qe-cross"][1] > 0.75
    assert read_results("out/reconstruction.h5").config["experiment"]["pixel_window"] is window


def test_maps_saved_another_way_give_the_same_result(run, configure):
    configure(QE, "pixel_window = true", splits=2)
    run("simulate c.toml")
    run("reconstruct c.toml")
    clean = hp.read_alm("out/qe-cross_kappa_alm.fits")
    for name in ("s0.fits", "s1.fits"):
        q, u = hp.reorder(hp.read_map(name, (0, 1)), r2n=True) * 1e-6
        hp.write_map(name, [0 * q, q, -u], nest=True, coord="G", overwrite=True, dtype=np.float32)
    assert "`[data] units`" in run("check c.toml", fails=True)
    configure(QE, "pixel_window = true", "units = 'K'\npolarization = 'IAU'", splits=2)
    assert "NESTED" in run("check c.toml")
    assert "Correlation" not in run("reconstruct c.toml --overwrite")  # these files name no truth
    found = hp.read_alm("out/qe-cross_kappa_alm.fits")
    assert np.linalg.norm(found - clean) < 1e-4 * np.linalg.norm(clean)
    assert fits.getval("out/qe-cross_kappa_map.fits", "COORDSYS", 1) == "G"


def test_a_car_band_with_splits_of_unequal_depth(run, configure):
    enmap, curvedsky = pytest.importorskip("pixell.enmap"), pytest.importorskip("pixell.curvedsky")
    shape, wcs = enmap.band_geometry(np.radians([-50, 20]), res=np.radians(1.5))
    area = enmap.pixsizemap(shape, wcs) * (180 * 60 / np.pi) ** 2
    for name, share in (("a", 0.25), ("b", 0.75)):
        enmap.write_map(f"{name}.fits", share * area / 300**2)
    configure(QE, "ivar = ['a.fits', 'b.fits']", "[reconstruction]\nmean_field_sims = 4", 2, "act-t")
    run("simulate c.toml")
    report = run("check c.toml")
    assert all(words in report for words in ("CAR", "0.250, 0.750", "fraction 0.5", "pixel filter"))
    assert noise_levels(report) == pytest.approx((300, 300), rel=0.1)
    run("reconstruct c.toml")
    found, alm = enmap.read_map("out/qe-cross_kappa_map.fits"), hp.read_alm("out/qe-cross_kappa_alm.fits")
    expected = curvedsky.alm2map(alm.astype(complex), enmap.zeros(found.shape, found.wcs))
    assert found.shape == shape
    np.testing.assert_allclose(found, expected, atol=1e-4 * expected.std())
    assert read_results("out/reconstruction.h5").estimates["qe-cross"].mean_field is not None


def test_a_masked_sky_is_compared_with_the_truth_where_both_are_known(run, configure):
    hp.write_map("mask.fits", 1.0 * (np.arange(12 * 16**2) < 6 * 16**2), dtype=float)
    tables = "[simulation]\nnside = 64\n[reconstruction]\nlmax_phi = 5000\nmean_field_sims = 16"
    configure(QE, "mask = 'mask.fits'\nnoise_t = 2.0\npixel_window = false", tables)
    output = run("reconstruct c.toml")
    assert "2000-4000" in output
    assert correlations(output)["qe-cross"][1] > 0.5**0.5  # the most that half a sky can reach unmasked


def test_check_measures_the_noise_and_writes_nothing(run, configure):
    configure(experiment="noise_t = 2.0", splits=4)
    run("simulate c.toml")
    configure(splits=4)
    before = contents()
    report = run("check c.toml")
    assert noise_levels(report) == pytest.approx((50 * 2**0.5, 100 * 2**0.5), rel=0.03)
    assert all(
        words in report for words in ("disagree", "alm to l = 80", "uK", "fraction 1.000", "GiB", "Time")
    )
    assert contents() == before


def test_results_are_refused_before_any_input_is_read_and_replaced_if_asked(run, configure):
    configure(QE)
    run("reconstruct c.toml")
    assert "pass --overwrite" in run("check c.toml")
    Path("out/reconstruction.h5").unlink()
    configure(QE, splits=2)  # which do not exist
    before = contents()
    assert "kappa_alm.fits exists already" in run("reconstruct c.toml", fails=True)
    assert "s0.fits" in run("reconstruct c.toml --overwrite", fails=True)
    assert contents() == before
    configure(QE, tables="[simulation]\nseed = 1")
    run("reconstruct c.toml --overwrite")
    assert read_results("out/reconstruction.h5").config["simulation"]["seed"] == 1


@pytest.mark.parametrize("command", ["reconstruct", "check", "simulate"])
def test_an_output_folder_that_cannot_be_made_is_found_first(run, configure, command):
    configure("output = 'c.toml/out'", "beam = 'absent.txt'")
    assert "cannot be written in" in run(f"{command} c.toml", fails=True)


def test_simulate_replaces_only_simulations(run, configure):
    configure(splits=2)
    run("simulate c.toml")
    assert "exists already" in run("simulate c.toml", fails=True)
    run("simulate c.toml --overwrite")
    hp.write_map("s1.fits", np.ones(12), overwrite=True, dtype=float)
    before = contents()
    assert "s1.fits exists and is no torchlens simulation" in run("simulate c.toml --overwrite", fails=True)
    assert contents() == before


def test_the_truth_of_another_sky_is_not_used(run, configure):
    configure(QE, splits=2)
    run("simulate c.toml")
    configure(QE, tables="[simulation]\nseed = 1")
    run("simulate c.toml --overwrite")
    configure(QE, splits=2)
    assert "Correlation" not in run("reconstruct c.toml")
    Path("out/split0.fits").replace("s0.fits")
    assert "different skies" in run("check c.toml", fails=True)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (tl.ConvergenceError("It diverged."), "It diverged."),
        (KeyboardInterrupt(), "Interrupted"),
        (MemoryError(), "Out of memory"),
        (torch.OutOfMemoryError("CUDA out of memory.\nTried to allocate 2 GiB."), "Out of memory"),
        (TimeoutError(), "raised TimeoutError"),
        (OSError(28, "No space left on device"), "No space left"),
    ],
)
def test_a_failure_is_one_line_and_keeps_the_finished_estimators(run, configure, monkeypatch, fault, words):
    def fail(*_, **__):
        raise fault

    monkeypatch.setattr(tl.Reconstructor, "iterative", fail)
    configure("estimators = ['qe', 'map']")
    assert words in run("reconstruct c.toml", fails=True)
    assert list(read_results("out/reconstruction.h5").estimates) == ["qe"]
    assert {path.name for path in Path("out").iterdir()} == {
        "reconstruction.h5",
        "qe_kappa_alm.fits",
        "qe_kappa_map.fits",
    }


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"top": "shrink = 2"}, "not valid TOML"),
        ({"top": "device = 'cuda:99'"}, "no device 'cuda:99'"),
        ({"top": "estimators = ['[/red]']"}, "'[/red]'"),
        ({"experiment": "lmax = 200"}, "With shrink = 50"),
        ({"experiment": "noise_t = -1"}, "noise_t must be"),
        ({"experiment": "lmax = 9000"}, "too short"),
        ({"experiment": "mask = 'c.toml'"}, "c.toml: cannot be read"),
        ({"splits": 1}, "at least two splits"),
        ({"tables": "[simulation]\nnside = 8"}, "nside 8"),
        ({"tables": "[reconstruction]\nrecipe = 'papr'", "splits": 2}, "Did you mean 'paper'"),
        ({"tables": "[reconstruction]\npartitions = 2"}, "pairs = true"),
        ({"tables": "[reconstruction]\nmean_field = 'a.fits'"}, "of one kind"),
        ({"tables": "[theory]\nfile = 'absent.dat'"}, "absent.dat"),
        ({"tables": "[theory.camb]\nH0 = 67\nomch = 0.1"}, "omch"),
    ],
)
def test_bad_input(run, configure, settings, words):
    configure(**settings)
    assert words in run("reconstruct c.toml", fails=True)
    assert not Path("out").exists()


def test_names_that_look_like_markup_are_printed_as_they_are(run, configure):
    configure(f"{QE}\noutput = '[bold]a[/x] :smile:'")
    assert "[bold]a[/x] :smile:/reconstruction.png" in run("reconstruct c.toml")


def test_steps_and_partitions(run, configure):
    tables = "[simulation]\nn_splits = 6\n[reconstruction]\nsteps = 2\npartitions = 1"
    configure("estimators = 'map-cross'\npairs = true", "lmax = 2000", tables, preset="so-t")
    run("reconstruct c.toml")
    found = read_results("out/reconstruction.h5")
    first, second = found.pairs["map"].estimates
    assert sorted(first + second) == list(range(6))
    assert {
        len(one.history) for one in (found.estimates["map-cross"], *found.pairs["map"].estimates.values())
    } == {2}


def test_the_mean_field_can_be_left_in_or_given(run, configure):
    def estimate(mean_field, fails=False):
        tables = f"[reconstruction]\nmean_field = {mean_field}"
        configure(QE, "mask = 'mask.fits'\nfilter = 'isotropic'", tables, preset="so-t")
        output = run("reconstruct c.toml --overwrite", fails)
        return output if fails else read_results("out/reconstruction.h5").estimates["qe-cross"]

    hp.write_map("mask.fits", np.linspace(0, 1, 12 * 32**2), dtype=float)
    plain = estimate("false")
    assert plain.mean_field is None
    hp.write_alm("mean.fits", plain.phi.numpy() / 4)
    assert (estimate("'mean.fits'").phi - 0.75 * plain.phi).norm() < 1e-5 * plain.phi.norm()
    hp.write_alm("short.fits", plain.phi.numpy(), lmax=30, mmax=30)
    for name, words in (("out/qe-cross_kappa_alm", "convergence"), ("mask", "alm"), ("short", "L = 30")):
        assert words in estimate(f"'{name}.fits'", fails=True)
