import healpy as hp
import numpy as np
import pytest

import reference
import torchlens as tl
from torchlens.model.experiment import ARCMIN

PRESET = tl.Experiment.preset("so-tp")
ONES = np.ones(12 * 4**2)


@pytest.mark.parametrize("name", ["s4-p", "act-t", "so-tp"])
def test_shrunk_presets_are_the_reference_cases(name):
    case = reference.load(name)
    experiment = tl.Experiment.preset(name.upper()).shrunk(int(case.attrs["shrink"]))
    for key in ("fields", "lmin", "lmax", "lmax_unlensed", "beam_fwhm"):
        assert getattr(experiment, key) == case.attrs[key]
    np.testing.assert_allclose(experiment.noise_power(200), case.experiment.noise_power(200))


def test_beam_and_noise():
    np.testing.assert_allclose(PRESET.common_beam(3000), hp.gauss_beam(1.4 * ARCMIN, 3000))
    red = PRESET.replace(knee_t=1000.0).noise_power(3000) / (6 * ARCMIN) ** 2
    np.testing.assert_allclose(red[:, [500, 1000]], [[9, 2], [2, 2], [2, 2]])


def test_curves_in_files_equal_the_numbers_and_shrink_alike(tmp_path):
    red, ell = PRESET.replace(knee_t=1000.0, knee_p=300.0), np.arange(4001)
    curves = {"beam": 3e-7 * red.common_beam(4000)}
    curves |= dict(zip(("noise_curve_t", "noise_curve_p"), red.noise_power(4000), strict=False))
    for name, curve in curves.items():
        np.savetxt(tmp_path / name, np.c_[ell, curve])
    from_files = tl.Experiment(fields="tp", lmin=100, lmax=3000, **{name: tmp_path / name for name in curves})
    for k in (1, 10):
        found, expected = from_files.shrunk(k), red.shrunk(k)
        np.testing.assert_allclose(found.noise_power(300)[:, 2:], expected.noise_power(300)[:, 2:])
        np.testing.assert_allclose(found.common_beam(300), red.common_beam(300 * k)[::k])


def test_an_ivar_sets_the_depth_where_the_sky_is_seen():
    pixels = tl.Healpix(16)
    ivar = tl.scan_ivar(PRESET, pixels)
    assert ivar.shape == (3, *pixels.shape) and 8 < ivar[0].max() / ivar[0].min() < 30
    np.testing.assert_allclose(PRESET.replace(ivar=ivar).white_power(), PRESET.white_power(), rtol=1e-5)
    low = PRESET.replace(ivar=ivar, noise_curve_t=np.full(3001, 1e-9))
    np.testing.assert_allclose(low.noise_power(3000), PRESET.noise_power(3000), rtol=1e-5)
    ivar[0, :768], ivar[1, 768:1536] = np.nan, hp.UNSEEN
    assert PRESET.replace(ivar=ivar).coverage.sky_fraction == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"fields": "TE"}, "Unknown fields"),
        ({"lmx": 10}, "Did you mean 'lmax'"),
        ({"lmin": 3000}, "must not be empty"),
        ({"lmax_b": 4000}, "range of B"),
        ({"lmax": 2000.5}, "whole number"),
        ({"noise_t": np.nan}, "finite"),
        ({"noise_t": 0.0}, "noise must be positive"),
        ({"noise_t": None}, "need noise_t"),
        ({"beam_fwhm": None}, "beam_fwhm or a beam"),
        ({"beam": np.ones(100)}, "too short"),
        ({"beam": np.maximum(1 - np.arange(3001) / 2000, 0)}, "not at l = 2000"),
        ({"ivar": ONES}, "1 planes, but these fields need 3"),
        ({"ivar": -np.ones((3, 192))}, "negative"),
        ({"mask": 2 * ONES}, "between 0 and 1"),
        ({"mask": 0 * ONES}, "no pixel"),
        ({"mask": np.ones(100)}, "not a HEALPix map"),
        ({"mask": ONES, "ivar": np.ones((3, 48))}, "share pixels"),
        ({"stripes": (90, 50)}, "need an ivar or a mask"),
        ({"mask": ONES, "stripes": (90, 50)}, "only from CAR"),
        ({"split_weights": [1, 0]}, "positive"),
    ],
)
def test_bad_settings_are_named(changes, words):
    with pytest.raises(tl.InputError, match=words):
        PRESET.replace(**changes)
