import healpy as hp
import numpy as np
import pytest
import torch
from scipy import stats

import torchlens as tl
from skies import cap, small
from torchlens.model.random import white_alm, white_pixels
from torchlens.sphere import get_engine, resize, spectrum

CPU = get_engine("cpu")


def ratio(measured, expected, lmin=10):
    """The mean over modes."""
    ell = np.arange(lmin, measured.shape[-1])
    return np.average(np.asarray(measured)[..., ell] / expected[..., ell], axis=-1, weights=2 * ell + 1)


def test_draws_are_independent_unit_normals():
    alm = white_alm(("a", 1), 2, 300, CPU)[0]
    values = np.array([part.numpy() for row in alm[:, 301:] * 2**0.5 for part in (row.real, row.imag)])
    values = np.vstack(
        [values, white_pixels(("a", 1), 1, [slice(0, values.shape[1])], CPU), np.roll(values[0], 1)]
    )
    assert all(stats.kstest(row, "norm").pvalue > 1e-3 for row in values)
    np.testing.assert_allclose(np.cov(values), np.eye(6), atol=0.025)
    assert not alm[:, :301].imag.any() and alm[:, :301].real.std() == pytest.approx(1, abs=0.1)
    torch.testing.assert_close(white_alm(("a", 1), 1, 50, CPU)[0, 0], resize(alm[0], 50))


def test_a_seed_is_one_sky_whatever_else_is_asked_for():
    theory, experiment = small("so-tp", 50)
    first = tl.simulate(theory, experiment, seed=3, device="cpu")
    other = tl.simulate(theory, experiment, seed=4, device="cpu")
    torch.manual_seed(1)
    assert torch.equal(tl.simulate(theory, experiment, seed=3, device="cpu").splits, first.splits)
    assert (other.splits - first.splits).norm() > first.splits.norm()
    quiet = experiment.replace(noise_t=1e-6)
    whole = tl.simulate(theory, quiet, 4, 3, device="cpu").splits[0]
    for fields, part, options in (("T", slice(1), {"precision": "double"}), ("P", slice(1, 3), {})):
        sky = tl.simulate(theory, quiet.replace(fields=fields), 1, 3, **options)  # on a GPU if there is one
        assert (sky.splits[0].cpu() - whole[part]).norm() < 2e-5 * whole[part].norm()
        assert (sky.phi.cpu() - first.phi).norm() < 1e-6 * first.phi.norm()


def test_spectra_of_the_sky_and_of_each_splits_noise():
    theory, experiment = small("s4-p", 16, fields="TP", split_weights=[1, 3])
    sky = tl.simulate(theory, experiment, 2, device="cpu")
    beam, noise = experiment.common_beam(250), experiment.noise_power(250)
    signal = np.array([theory.lensed[pair][:251] for pair in ("tt", "ee", "bb")]) * beam**2
    np.testing.assert_allclose(ratio(spectrum(sky.splits[1]), signal + noise * 4 / 3), 1, atol=0.04)
    np.testing.assert_allclose(ratio(spectrum(sky.splits[0] - sky.splits[1]), noise), 4 + 4 / 3, rtol=0.02)
    assert ratio(spectrum(sky.phi), theory.phi) == pytest.approx(1, abs=0.02)
    te = theory.lensed["te"][:251] * beam**2
    weights = np.arange(251) * te / np.maximum(signal[0] * signal[1], 1e-30)
    measured = spectrum(sky.splits[0, 0], sky.splits[1, 1]).numpy()
    assert weights @ measured / (weights @ te) == pytest.approx(1, abs=0.06)


def test_maps_are_the_alm_through_healpy():
    theory, experiment = small("so-tp", 50, pixel_window=False)
    alm = tl.simulate(theory, experiment, 1, device="cpu").splits[0].numpy()
    maps = tl.simulate(theory, experiment, 1, pixels=tl.Healpix(32), device="cpu").splits[0]
    np.testing.assert_allclose(maps, hp.alm2map(alm.astype(complex), 32), atol=1e-3)


def test_pixel_noise_follows_the_ivar():
    pixels = tl.Healpix(32)
    theory, experiment = small("so-tp", 50, pixel_window=True)
    ivar, seen = tl.scan_ivar(experiment, pixels), cap(pixels, 0.5) > 0
    splits = tl.simulate(theory, experiment.replace(ivar=ivar, mask=seen), 2, device="cpu").splits.numpy()
    whitened = ((splits[0] - splits[1]) / 2 * ivar**0.5)[:, seen]
    deep = ivar[0, seen] > np.median(ivar[0, seen])
    np.testing.assert_allclose([whitened[:, deep].std(1), whitened[:, ~deep].std(1)], 1, atol=0.05)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"n_splits": 0}, "n_splits"),
        ({"seed": -1}, "seed"),
        ({"pixels": tl.Healpix(32)}, "pixel_window"),
        ({"n_splits": 10**9}, "GiB"),
    ],
)
def test_bad_requests(options, words):
    with pytest.raises(tl.TorchlensError, match=words):
        tl.simulate(*small("s4-p", 50), **options)
