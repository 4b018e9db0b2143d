import healpy as hp
import numpy as np
import pytest
import torch

import torchlens as tl
from skies import cap, car
from test_other_device import card  # noqa: F401
from torchlens.bandpowers.survey import Survey, exact_covariance, taper
from torchlens.sphere import engines

bp = tl.bandpowers
LMAX, EDGES = 24, [4, 10, 16, 22]
ELL = np.arange(LMAX + 1.0)
CL = {"tt": 3 / (ELL + 3), "te": 1 / (ELL + 3), "ee": 2 / (ELL + 3), "bb": 0.5 / (ELL + 3)}


def within_errors(samples, expected, sigmas=4):
    return (np.abs(samples.mean(0) - expected) < sigmas * samples.std(0) / np.sqrt(len(samples))).all()


def test_healpix_cross_band_powers_are_healpys():
    mask = cap(tl.Healpix(8), 0.6)
    maps = np.random.default_rng(0).standard_normal((2, 4, 2, 3, 768))
    sky = bp.MaskedSky(mask, EDGES, frequencies=(90, 150), spectra="T90xE150,E90xE90,T150xT90")
    found = sky.cross(np.where(mask > 0, maps, np.nan))[1, 0, 3].numpy()
    weights = (2 * ELL + 1) * (np.digitize(ELL, EDGES) == np.arange(1, 4)[:, None])
    for row, (a, b, spectrum) in zip(found, [(0, 1, 3), (0, 0, 1), (1, 0, 0)], strict=True):
        cl = hp.anafast(mask * maps[1, 0, a], mask * maps[1, 3, b], lmax=LMAX, iter=0)[spectrum]
        expected = weights @ (cl * ELL * (ELL + 1) / 2 / np.pi) / weights.sum(1) / np.mean(mask**2)
        np.testing.assert_allclose(row, expected, atol=2e-6)
    with pytest.raises(tl.InputError, match="UNSEEN"):
        sky.power(np.where(maps > 3, hp.UNSEEN, maps))
    with pytest.raises(tl.InputError, match="need the shape"):
        sky.cross(maps[..., :2, :])


@pytest.mark.parametrize("pixels", [tl.Healpix(16), car(3.0, band=(-60, 75))], ids=["healpix", "car"])
def test_the_coupled_model_is_the_mean_on_a_masked_sky(pixels):
    mask, engine = cap(pixels, 0.3), tl.sphere.get_engine("cpu")
    white = torch.randn(300, 3, tl.sphere.n_alm(LMAX), dtype=torch.cfloat, generator=torch.manual_seed(0))
    white[..., : LMAX + 1] = 2**0.5 * white[..., : LMAX + 1].real
    mixed = torch.tensor([[3**0.5, 0, 0], [3**-0.5, (5 / 3) ** 0.5, 0], [0, 0, 0.5**0.5]]).cfloat() @ white
    alm, sampler = tl.sphere.almxfl(mixed, (ELL + 3) ** -0.5), pixels.sampler(engine, LMAX, False)
    maps = torch.cat([sampler.synthesis(alm[:, :1]), sampler.synthesis(alm[:, 1:], 2)], 1)
    sky = bp.MaskedSky(mask, EDGES)
    assert within_errors(sky.power(maps).numpy(), sky.couple(CL))


def test_the_coupled_model_is_the_mean_on_a_flat_patch():
    shape, pixel = (24, 31), np.pi / 30
    ly, lx = np.meshgrid(*(2 * np.pi * np.fft.fftfreq(n, pixel) for n in shape), indexing="ij")
    ell, spin = np.hypot(ly, lx), np.exp(2j * np.arctan2(ly, lx))
    white = np.fft.fft2(np.random.default_rng(0).standard_normal((3, 300, *shape)))
    a, b, c = white * np.sqrt(np.interp(ell, ELL, 1 / (ELL + 3), right=0)) / pixel
    polarisation = np.fft.ifft2((3**-0.5 * a + (5 / 3) ** 0.5 * b + 0.5**0.5 * 1j * c) * spin)
    maps = np.stack([np.fft.ifft2(3**0.5 * a).real, polarisation.real, polarisation.imag], 1)
    patch = bp.FlatPatch(np.outer(np.hanning(24), np.arange(31) < 12), np.degrees(pixel) * 60, EDGES)
    assert within_errors(patch.power(maps).numpy(), patch.couple(CL))
    cross = patch.cross(maps[:4])
    torch.testing.assert_close(cross[2, 2], patch.power(maps[2]), rtol=1e-5, atol=1e-6)


def test_the_fast_survey_has_the_full_patchs_mean_and_the_exact_covariance():
    lensed, edges = tl.Theory.planck2018().lensed, range(300, 601, 50)
    survey, patch = Survey(lensed, edges, "cpu"), bp.FlatPatch(np.outer(taper(), taper()), 2, edges, "TE")
    np.testing.assert_array_equal(survey.bins.modes, patch.bins.modes)
    surveys = [survey.run([index], [(8, 30.0)], 5) for index in range(50)]
    truth = exact_covariance(survey.couplings(), 8, 30.0)
    assert within_errors(np.array([s["signal"] for s in surveys]), patch.couple(lensed))
    raw = np.array([s["noise_variance"][0] + s["sample_variance"] for s in surveys])
    assert within_errors(raw.reshape(50, -1), truth.ravel(), 5)
    residuals = np.array([s["band_powers"][0] - patch.couple(lensed) for s in surveys]).reshape(50, -1)
    assert within_errors(np.sum(bp.Covariance(truth).whiten(residuals) ** 2, axis=1), 18)


def test_a_card_gives_the_cpus_results(card, monkeypatch):  # noqa: F811
    make = engines._engine  # the stand-in cannot run Triton
    monkeypatch.setattr(engines, "_engine", lambda name, *rest: make("harmonics", *rest))
    lensed, maps = tl.Theory.planck2018().lensed, np.random.default_rng(0).standard_normal((4, 3, 768))
    results = []
    for device in ("cuda", "cpu"):
        sky = bp.MaskedSky(cap(tl.Healpix(8), 0.6), EDGES, device=device)
        patch = bp.FlatPatch(np.ones((24, 32)), 300, EDGES, device=device)
        found = [sky.cross(maps), sky.power(maps), patch.cross(maps.reshape(4, 3, 24, 32))]
        assert {powers.device.type for powers in found} == {device}
        survey = Survey(lensed, [300, 400], device).run([0], [(4, 10.0)], 3)
        results.append([*(powers.numpy(force=True) for powers in found), sky.couple(CL), *survey.values()])
    for found, expected in zip(*results, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-3 * np.abs(expected).max())
