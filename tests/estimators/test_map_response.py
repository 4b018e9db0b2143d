from dataclasses import replace

import healpy as hp
import numpy as np
import pytest
import torch

import torchlens as tl
from skies import cap, small
from torchlens.estimators.small_sky import SmallSky
from torchlens.estimators.trials import Trial, correction
from torchlens.model.lensed_gradient import LensedGradient
from torchlens.model.mocks import Mocks
from torchlens.model.random import white_alm
from torchlens.model.simulation import convergence
from torchlens.sphere import almxfl, resize, spectrum


def amplitudes(rec, pairs, edges, **options):
    """Of the measured and the fiducial MAP in bands of L, on pairs of skies with opposite potentials."""
    data = rec.prepare(tl.simulate(rec.theory, rec.experiment, 2, device="cpu").splits)
    mocks, lmax, sums = Mocks(rec.theory, data.noise), rec.experiment.lmax, 0
    for index in range(pairs):
        for sign in (1, -1):
            sky, phi = mocks.simulator.lensed_sky(("test", index), None, sign)
            found = rec.iterative(
                replace(data, weighted=mocks.splits(sky, ("test",), data.weights)), **options
            )
            truth = convergence(resize(phi, lmax))
            if rec.experiment.mask is not None:
                values = hp.alm2map(truth.numpy().astype(complex), rec.experiment.pixels.nside)
                truth = torch.from_numpy(hp.map2alm(values * rec.experiment.mask, lmax, iter=0))
            cross, fiducial = spectrum(found.kappa, truth).numpy(), data.estimators.posterior.wiener_weight
            sums += np.array([cross, cross * found.response / (fiducial + 1e-30), spectrum(truth).numpy()])
    bands = np.add.reduceat(sums * (2 * np.arange(lmax + 1) + 1), edges, 1)[:, :-1]
    return bands[:2] / bands[2]


@pytest.mark.parametrize(
    ("preset", "k", "changes", "options"),
    [
        ("so-t", 14, {"noise_t": 2.0, "lmax": 4000}, {"cross": False}),
        ("s4-p", 25, {}, {"steps": 1}),
    ],
)
def test_the_map_follows_its_input_where_the_fiducial_one_does_not(preset, k, changes, options):
    experiment = tl.Experiment.preset(preset, **changes).shrunk(k)
    rec = tl.Reconstructor(tl.Theory.planck2018().shrunk(k), experiment, device="cpu")
    measured, fiducial = amplitudes(rec, 1, np.array([100, 600, 1200]) // k, **options)
    np.testing.assert_allclose(measured, 1, atol=0.03)
    assert fiducial.max() < 0.9


def test_the_mean_fields_skies_measure_what_the_holes_of_a_mask_take():
    pixels = tl.Healpix(64)
    mask = cap(pixels, 0.7) * (np.random.default_rng(0).random(pixels.shape) > 0.03)
    theory, experiment = small("s4-p", 46, pixel_window=False, mask=mask)
    rec = tl.Reconstructor(theory, experiment, device="cpu", mean_field_sims=2)
    measured, fiducial = amplitudes(rec, 1, [5, 50], cross=False, steps=1)
    assert measured == pytest.approx(1, abs=0.03) and fiducial < 0.94


def test_a_response_is_measured_once_and_only_when_asked_for(monkeypatch):
    calls, trial = [], SmallSky.trial
    monkeypatch.setattr(SmallSky, "trial", lambda *arguments: calls.append(0) or trial(*arguments))
    theory, experiment = small("act-t", 20)
    rec = tl.Reconstructor(theory, experiment, device="cpu")
    data = rec.prepare(tl.simulate(theory, experiment, device="cpu").splits)
    plain = rec.estimate(data, "map-cross", subset=(0, 1), steps=1, fiducial=True)
    np.testing.assert_array_equal(plain.response, data.estimators.posterior.wiener_weight)
    assert not calls
    found = rec.iterative(data, subset=(0, 1), steps=1)
    assert calls
    calls.clear()
    other = rec.iterative(data, subset=(2, 3), steps=1)
    assert not calls and np.array_equal(found.response, other.response)
    assert torch.equal(found.phi_wiener, plain.phi_wiener)
    torch.testing.assert_close(almxfl(found.phi, found.response), found.phi_wiener, rtol=1e-5, atol=0)


def test_a_small_sky_that_diverges_does_not_lose_the_map(monkeypatch):
    trial = SmallSky.trial

    def first_diverges(sky, weights, cross, recipe, index):
        if index == 0:
            raise tl.ConvergenceError("The iteration diverged.")
        return trial(sky, weights, cross, recipe, index)

    theory, experiment = small("act-t", 20)
    splits = tl.simulate(theory, experiment, 1).splits
    usual = tl.Reconstructor(theory, experiment).iterative(splits, False, steps=1).response
    monkeypatch.setattr(SmallSky, "trial", first_diverges)
    found = tl.Reconstructor(theory, experiment).iterative(splits, False, steps=1).response
    assert 0 < np.abs(found[2:] / usual[2:] - 1).max() < 0.08


def test_noise_that_the_qe_shares_drops_out_of_the_fit():
    theory, experiment = small("act-t", 30)
    rec = tl.Reconstructor(theory, experiment, device="cpu")
    posterior = rec.prepare(tl.simulate(theory, experiment, 1, device="cpu").splits).estimators.posterior
    big_l, model = np.arange(101), posterior.wiener_weight
    truth, noise = almxfl(white_alm(("fit",), 2, 100, rec.engine)[0], np.sqrt(posterior.prior))
    factor = 0.9 + 0.1 * np.sqrt(big_l / 100)
    estimate = almxfl(almxfl(truth, factor) + 10 * noise, model)
    found = correction([Trial.of(estimate, truth, noise, 1)], posterior, model, big_l)
    np.testing.assert_allclose(found[5:90], factor[5:90], atol=0.005)


def test_the_gradient_spectrum_is_that_of_camb():
    theory = tl.Theory.planck2018()
    found = LensedGradient(theory.unlensed["tt"][:5001], theory.phi[:5001], 3000).gradient(theory.phi[:5001])
    np.testing.assert_allclose(found[2:], theory.gradient["tt"][2:3001], rtol=0.004)
