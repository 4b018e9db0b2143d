import subprocess
import sys

import camb
import numpy as np
import pytest

import reference
from torchlens import InputError, Theory
from torchlens.model.theory import PAIRS, PLANCK_2018

PLANCK = Theory.planck2018()


def error(found, expected, pair, lmax):
    """The largest relative error up to lmax; that of TE is relative to sqrt(TT EE)."""
    scale = np.sqrt(expected[2 * pair[0]] * expected[2 * pair[1]])[2 : lmax + 1]
    return np.abs((found[pair][2 : lmax + 1] - expected[pair][2 : lmax + 1]) / scale).max()


def write_camb(path, lmax, header="L TT EE BB TE PP TP EP", kind="unlensed"):
    ell = np.arange(lmax + 1.0)
    scale, phi = ell * (ell + 1) / (2 * np.pi), PLANCK.phi[: lmax + 1]
    columns = {pair.upper(): scale * cl[: lmax + 1] for pair, cl in getattr(PLANCK, kind).items()}
    columns |= {"L": ell, "PP": scale * ell * (ell + 1) * phi, "TP": 0 * ell, "EP": 0 * ell}
    if "BB" not in header:  # scalCls
        columns["PP"] = (2.7255e6 * ell**2) ** 2 * phi
    np.savetxt(path, np.array([columns[name][2:] for name in header.split()]).T, "%.5e", header=header)
    return path


def test_bundled_spectra_agree_with_the_reference():
    """The reference has less small-scale lensing, so the two part above the presets' multipoles."""
    with np.load(reference.path("planck2018_spectra.npz")) as file:
        unlensed, lensed = (dict(zip(PAIRS, file[kind].T, strict=True)) for kind in ("unlensed", "lensed"))
        np.testing.assert_allclose(PLANCK.phi[2:2001], file["phi"][2:2001], rtol=4e-3)
    for pair in ("tt", "ee", "te"):
        assert error(PLANCK.unlensed, unlensed, pair, 5000) < 1e-4
        assert error(PLANCK.lensed, lensed, pair, 4000) < 3e-3
    assert error(PLANCK.lensed, lensed, "bb", 3000) < 4e-3


def test_bundled_spectra_reach_8000_and_gradient_ones_follow_the_lensed():
    for kind in ("unlensed", "lensed", "gradient", "phi"):
        PLANCK.require(kind, 8000, "this test")
    assert not PLANCK.unlensed["bb"].any()
    for pair in ("tt", "ee", "te"):
        assert 1e-4 < error(PLANCK.gradient, PLANCK.lensed, pair, 1500) < 0.02


def test_loading_needs_neither_camb_nor_torch():
    code = "import sys, torchlens; torchlens.Theory.planck2018(); print({'camb', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_live_camb_gives_the_bundled_spectra_from_a_dict_or_its_own_class():
    settings = {**PLANCK_2018, "lmax": 1500, "lens_potential_accuracy": 1}
    live = Theory.from_camb(settings)
    limit = 4e-3 if camb.__version__.startswith("1.") else 2e-3  # the two releases differ below l = 40
    np.testing.assert_allclose(live.phi[2:300], PLANCK.phi[2:300], rtol=2e-3)
    for kind in ("unlensed", "lensed", "gradient"):
        for pair in ("tt", "ee", "te"):
            assert error(getattr(live, kind), getattr(PLANCK, kind), pair, 1500) < limit
    np.testing.assert_allclose(Theory.from_camb(camb.set_params(**settings)).phi, live.phi, rtol=1e-6)


@pytest.mark.parametrize(
    ("params", "words"),
    [
        ({"H0": 67, "omch": 0.1}, "omch"),
        ({"H0": 67, "halofit_version": "none"}, "not in allowed"),
        ({"H0": 67, "DoLensing": False}, "DoLensing"),
        ("params.ini", "CAMBparams or a dict"),
    ],
)
def test_bad_camb_parameters(params, words):
    with pytest.raises(InputError, match=words):
        Theory.from_camb(params)


@pytest.mark.parametrize(
    ("header", "last", "kept"),
    [
        ("L TT EE BB TE PP TP EP", 5000, 4500),
        ("L TT EE TE PP TP", 2500, 2000),
        ("L TT EE BB TE PP", 8000, 5500),
    ],
)
def test_one_file_is_enough(tmp_path, header, last, kept):
    theory = Theory.from_file(write_camb(tmp_path / "cls.dat", last, header))
    assert (theory.lmax("unlensed"), theory.lmax("phi"), theory.lmax("lensed")) == (last, last, kept)
    np.testing.assert_allclose(theory.phi, PLANCK.phi[: last + 1], rtol=1e-5)
    for pair in PAIRS:
        assert error(theory.lensed, PLANCK.lensed, pair, kept) < 0.01
        assert error(theory.lensed, PLANCK.lensed, pair, 2000) < 1e-3


def test_a_lensed_file_is_taken_as_it_is_and_the_two_cannot_be_swapped(tmp_path):
    unlensed = write_camb(tmp_path / "a.dat", 1500)
    lensed = write_camb(tmp_path / "b.dat", 1400, "L TT EE BB TE", "lensed")
    theory = Theory.from_file(unlensed, lensed=lensed)
    assert theory.lmax("lensed") == 1400
    assert error(theory.lensed, PLANCK.lensed, "bb", 1400) < 1e-5
    with pytest.raises(InputError, match=r"b\.dat: It holds lensed spectra"):
        Theory.from_file(lensed)
    with pytest.raises(InputError, match=r"a\.dat: It holds unlensed spectra"):
        Theory.from_file(unlensed, lensed=unlensed)
    with pytest.raises(InputError, match="end at l = 1500"):
        Theory.from_file(unlensed)
    with pytest.raises(InputError, match="no lensing potential"):
        Theory.from_file(write_camb(tmp_path / "c.dat", 3000, "L TT EE BB TE"))


def test_shrinking_composes_and_scales_the_spectra():
    small = PLANCK.shrunk(2).shrunk(3)
    assert small.shrink == 6
    assert small.lensed["ee"][100] == pytest.approx(36 * PLANCK.lensed["ee"][600], rel=1e-12, abs=0)
    assert small.phi[100] == pytest.approx(6**6 * PLANCK.phi[600], rel=1e-12, abs=0)
    assert not small.phi[:2].any()
    with pytest.raises(InputError, match="whole number"):
        PLANCK.shrunk(1.5)


def test_short_padded_and_unphysical_spectra_are_refused():
    def changed(**curves):
        return Theory({**PLANCK.unlensed, **curves}, PLANCK.lensed, PLANCK.phi)

    tt = PLANCK.unlensed["tt"]
    padded = {pair: cl * (np.arange(cl.size) <= 3000) for pair, cl in PLANCK.unlensed.items()}
    with pytest.raises(InputError, match="end at l = 3000"):
        changed(**padded).require("unlensed", 3500, "the filter")
    with pytest.raises(InputError, match="has none"):
        changed().require("gradient", 100, "the QE")
    for curves, words in [
        ({"tt": -tt}, "tt is -"),
        ({"ee": tt * np.nan}, "ee is nan"),
        ({"te": tt}, "TE exceeds"),
    ]:
        with pytest.raises(InputError, match=words):
            changed(**curves)


def test_an_unphysical_tail_is_refused_only_where_it_is_used(tmp_path):
    path = write_camb(tmp_path / "scalCls.dat", 6400, "L TT EE TE PP TP")
    table = np.loadtxt(path)
    table[table[:, 0] > 6300, 2] = -3e-7
    table[-1, 4] = np.nan
    np.savetxt(path, table)
    theory = Theory.from_file(path, lensed=write_camb(tmp_path / "b.dat", 1000, "L TT EE BB TE", "lensed"))
    assert max(error(theory.unlensed, PLANCK.unlensed, pair, 6300) for pair in ("tt", "ee", "te")) < 1e-5
    theory.require("unlensed", 6300, "the filter")
    theory.require("unlensed", 6400, "the filter", "t")
    with pytest.raises(InputError, match=r"unlensed ee is -.* at l = 6301.*scalCls\.dat"):
        theory.shrunk(10).require("unlensed", 631, "the filter")
    with pytest.raises(InputError, match="phi is nan at l = 6400"):
        theory.require("phi", 6400, "the prior")
