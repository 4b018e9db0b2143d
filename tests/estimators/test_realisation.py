from dataclasses import replace

import numpy as np
import pytest
import torch

import torchlens as tl
from skies import cap, small
from torchlens.estimators.local_response import sky_moments
from torchlens.estimators.realisation import (
    Partners,
    Realisation,
    n1_draw,
    rdn0_terms,
    residual_b_power,
    symmetrised,
)
from torchlens.model.mocks import Mocks
from torchlens.sphere import almxfl, spectrum

WHOLE, HALVES = ((0, 1, 2, 3),) * 2, ((0, 1), (2, 3))


def prepared(preset, k):
    theory, experiment = small(preset, k)
    rec = tl.Reconstructor(theory, experiment)
    data = rec.prepare(tl.simulate(theory, experiment).splits)
    return rec, data, Mocks(theory, data.noise)


def mean_ratio(found, expected, low=10):
    return np.average(found[low:] / expected[low:], weights=np.arange(low, len(found)))


def gaussian(data, mocks, seed, scale=1.0, noise=1.0):
    sky = scale * mocks.simulator.gaussian_sky(("test", seed), "lensed", data.noise.lmax)
    return replace(data, weighted=mocks.splits(sky, ("test", seed), data.weights / noise))


def rdn0(data, mocks, pair, draws, potentials=None):
    posterior, name = data.estimators.posterior, ("map" if potentials else "qe") + "-cross" * (pair == HALVES)
    partners = Partners(posterior, mocks, name, residual_b_power(posterior) if potentials else None)
    found = {subset: Realisation(data, subset, potentials and potentials[subset]) for subset in pair}
    terms = np.mean([rdn0_terms(found.get, pair, partners, ("draw", i)) for i in range(draws)], 0)
    return terms[0] - terms[1]


def test_the_symmetrised_estimate_is_that_of_a_pair_of_splits():
    rec, data, _ = prepared("so-tp", 60)
    form = data.estimators.posterior.undeflected()
    found = symmetrised(form, form.filter(data.weighted, 1e-3), 1, 3)[0]
    pair = rec.quadratic(data, subset=(1, 3))
    expected = almxfl(pair.phi, pair.response)
    assert (spectrum(found - expected)[2:] < 1e-8 * spectrum(expected)[2:]).all()


@pytest.mark.parametrize(("name", "pair"), [("qe", WHOLE), ("qe-cross", HALVES)])
def test_rdn0_follows_the_spectra_of_the_sky_and_only_the_co_add_its_noise(name, pair):
    rec, data, mocks = prepared("act-t", 25)
    forecast = tl.Forecast(rec.theory, rec.experiment)
    found = rdn0(gaussian(data, mocks, 0), mocks, pair, 12)
    for row in range(2):
        assert mean_ratio(found[row], forecast.n0(name, bool(row))) == pytest.approx(1, abs=0.08)
    # It is linear in the data's power, and N0 is quadratic.
    higher = rdn0(gaussian(data, mocks, 0, 1.05**0.5, 1.05), mocks, pair, 12)
    assert mean_ratio(higher[0] - found[0], forecast.n0(name)) == pytest.approx(0.1, abs=0.01)
    louder = mean_ratio(
        rdn0(gaussian(data, mocks, 0, noise=1.3), mocks, pair, 12)[0] - found[0], forecast.n0(name)
    )
    n0 = data.estimators.posterior.qe.n0
    expected = mean_ratio((n0(1.3) - n0(0.7))[0] / 2, forecast.n0(name)) if name == "qe" else 0
    assert louder == pytest.approx(expected, abs=0.01) and (name != "qe" or expected > 0.05)


def test_the_rdn0_of_the_map_is_near_its_predicted_n0():
    rec, data, mocks = prepared("s4-p", 50)
    potentials = {WHOLE[0]: rec.iterative(data, cross=False).phi_wiener}
    found, forecast = rdn0(data, mocks, WHOLE, 8, potentials)[0], tl.Forecast(rec.theory, rec.experiment)
    assert mean_ratio(found, forecast.n0("map")) == pytest.approx(1, abs=0.15)
    assert mean_ratio(found, forecast.n0("qe")) < 0.8


def test_monte_carlo_n1_is_the_analytic_one():
    rec, data, mocks = prepared("act-t", 25)
    draws = np.array([n1_draw(data.estimators.posterior, mocks, ("n1", i))[0] for i in range(24)])
    expected = tl.Forecast(rec.theory, rec.experiment).n1("qe")
    ratios = [mean_ratio(draw, expected, 40) for draw in draws]
    error = np.std(ratios) / len(ratios) ** 0.5
    assert error < 0.25
    assert np.mean(ratios) == pytest.approx(1, abs=3 * error)


def moments(**changes):
    theory, experiment = small("act-t", 60, pixel_window=False, **changes)
    data = tl.Reconstructor(theory, experiment).prepare(tl.simulate(theory, experiment).splits)
    return sky_moments(data.estimators.posterior, False)[:, 2:]


def test_a_mask_leaves_its_moments():
    mask = cap(tl.Healpix(32), 0.4)
    np.testing.assert_allclose(moments(mask=mask), mask.mean(), rtol=1e-4)
    half = moments(mask=mask / 2, filter="isotropic")[:, 0]
    np.testing.assert_allclose(half, mask.mean() / np.array([4, 16]), rtol=1e-4)


def test_uneven_depth_is_patches_of_even_depth():
    theory, experiment = small("act-t", 60)
    pixels, depths = tl.Healpix(32), np.array([0.2, 1.8])
    ivar = torch.tensor(np.repeat(depths, pixels.shape[0] // 2) * pixels.area / experiment.white_power())
    each = [
        tl.Forecast(theory, experiment.replace(noise_t=experiment.noise_t / d**0.5)) for d in (*depths, 1)
    ]
    local = np.array([forecast.response("qe")[2:] / each[-1].response("qe")[2:] for forecast in each[:2]])
    np.testing.assert_allclose(moments(ivar=ivar), [local.mean(0), (local**2).mean(0)], rtol=1e-3)


def test_a_kept_solution_gives_the_same_draw():
    rec, data, mocks = prepared("s4-p", 80)
    potential, posterior = rec.iterative(data, False, steps=1).phi_wiener, data.estimators.posterior
    partners = Partners(posterior, mocks, "map", residual_b_power(posterior))
    first = Realisation(data, WHOLE[0], potential)
    expected = first.with_simulations(partners, ("draw",))
    again = Realisation(data, WHOLE[0], potential, first.filtered)
    assert torch.equal(again.with_simulations(partners, ("draw",)), expected)


@pytest.mark.parametrize("names", [("qe-cross", "map-cross"), ("map-cross", "qe-cross")])
def test_a_qe_and_its_map_share_one_computation(names):
    rec, data, _ = prepared("s4-p", 80)
    shared, options = data.sharing(names), {"subset": (1, 3), "mean_field": rec.quadratic(data).phi / 10}
    for name, waiting in zip(names, (1, 0), strict=True):
        found, alone = (rec.estimate(splits, name, steps=1, **options) for splits in (shared, data))
        assert torch.equal(found.phi, alone.phi) and len(shared.shelves[True][1, 3]) == waiting
    assert list(shared.shelves) == [True] and not data.shelves and not replace(shared).shelves
