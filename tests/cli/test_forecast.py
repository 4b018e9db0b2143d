from pathlib import Path

import healpy
import numpy as np
import pytest

import torchlens as tl

QE = "estimators = ['qe', 'qe-cross']"


def columns(path="curves.txt"):
    return np.genfromtxt(path, names=True, deletechars="")


def test_the_tables_and_files_hold_the_forecast(run, configure):
    configure(preset="act-t")
    printed = run("forecast c.toml --sky-fraction 0.4 --splits 6 --curves curves.txt --figure f.pdf")
    theory, experiment = tl.Theory.planck2018().shrunk(50), tl.Experiment.preset("act-t").shrunk(50)
    forecast, table = tl.Forecast(theory, experiment, sky_fraction=0.4, n_splits=6), columns()
    scale = (table["L"] * (table["L"] + 1)) ** 2 / 4
    for name in tl.ESTIMATORS:
        for kind in ("N0", "N1", "error"):
            expected = scale * getattr(forecast, kind.lower())(name)[2:]
            np.testing.assert_allclose(table[f"{kind}_{name}"], expected, rtol=1e-6)
        assert f"{table[f'N0_{name}'][18]:.2e}" in printed
        row = next(line.split() for line in printed.splitlines() if line.split()[:1] == [name])
        assert row[-1] == f"{forecast.signal_to_noise(name):.1f}"
    assert Path("f.pdf").read_bytes().startswith(b"%PDF")


def test_beam_and_depth_give_what_the_preset_does(run):
    printed = run("forecast --beam 3 --noise 10 --fields t --lmax 300")
    assert printed.startswith("T 10 uK arcmin; 3' beam; multipoles 40-300; sky fraction 1; 4 splits")
    assert printed == run("forecast ACT-T --lmax 300")
    assert not list(Path().iterdir())


def test_options_take_the_place_of_the_configs_curves(run, configure):
    np.savetxt("beam.txt", healpy.gauss_beam(np.radians(0.1), 4000))
    configure(QE, "beam = 'beam.txt'\nnoise_p = 9.0")
    changed = run("forecast c.toml --beam 1 --noise 1")
    configure(QE)
    assert changed == run("forecast c.toml")


def test_a_configs_mask_and_splits_set_the_sky_and_its_window(run, configure):
    healpy.write_map("mask.fits", np.arange(12 * 32**2) < 3 * 32**2, dtype=float)
    configure(QE, "mask = 'mask.fits'", preset="so-t")
    simulated = run("forecast c.toml")
    assert "sky fraction 0.25" in simulated
    configure(QE, "mask = 'mask.fits'", preset="so-t", splits=4)
    run("simulate c.toml")
    assert run("forecast c.toml") == simulated


def test_two_splits_have_cross_only_biases_but_no_spectrum(run, configure):
    configure(QE, tables="[simulation]\nn_splits = 2")
    assert "at least four splits" in run("forecast c.toml --curves curves.txt --figure f.png")
    assert {"N0_qe-cross", "error_qe-cross"} & set(columns().dtype.names) == {"N0_qe-cross"}


def test_files_are_replaced_only_when_asked(run, configure):
    configure(QE, preset="so-t")
    Path("f.png").write_text("mine")
    line = "forecast c.toml --curves curves.txt --figure f.png"
    assert "exists already" in run(line, fails=True)
    assert Path("f.png").read_text() == "mine"
    assert not Path("curves.txt").exists()
    run(f"{line} --overwrite")
    assert Path("f.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "--beam and --noise"),
        ("--beam 1", "--beam and --noise"),
        ("s4p", "Did you mean 's4-p'"),
        ("absent.toml", "cannot be read"),
        ("s4-p --noise -1", "noise_t"),
        ("s4-p --noise 0", "noise must be positive"),
        ("s4-p --beam nan", "beam_fwhm"),
        ("s4-p --sky-fraction 40", "sky fraction"),
        ("s4-p --lmax 20000", "too short"),
        ("s4-p --figure f.doc", ".png"),
        ("s4-p --figure f.png --curves ./f.png", "same file"),
        ("c.toml --noise 2", "ivar"),
    ],
)
def test_bad_input_gets_one_line(run, configure, arguments, words):
    configure(experiment="ivar = 'ivar.fits'")
    assert words in run(f"forecast {arguments}", fails=True)


def test_the_configs_multipoles_are_those_of_the_real_sky(run, configure):
    configure(QE, tables="[reconstruction]\nlmax_phi = 2000", preset="so-t")
    run("forecast c.toml --curves curves.txt")
    assert columns()["L"][-1] == 40
