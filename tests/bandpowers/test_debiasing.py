from dataclasses import replace

import numpy as np
import pytest
import torch

import torchlens as tl
from skies import small
from torchlens.bandpowers.binning import Bins, bin_edges, to_kappa
from torchlens.bandpowers.blinding import blinded
from torchlens.bandpowers.debiasing import Spectra, debiased
from torchlens.bandpowers.mean_field import MeanField
from torchlens.bandpowers.normalisation import normalisation
from torchlens.model.random import white_alm
from torchlens.sphere import get_engine, spectrum

LMAX = 80
SIGNAL = small("s4-p", 25)[0].phi[: LMAX + 1]
N0 = 0.5 * SIGNAL[30] * to_kappa(LMAX)[30] / np.maximum(to_kappa(LMAX), 1)
MODES = 2 * np.arange(LMAX + 1) + 1
BINS = Bins.weighted(np.array([2, 10, 25, 50, 81]), SIGNAL, 1 / N0)


def powers(rng, mean, *shape):
    return mean * rng.chisquare(MODES, (*shape, LMAX + 1)) / MODES


def toy(rng, skies=30, draws=10):
    """The data have 1.2 times the signal and 1.1 times the N0; all skies have a further bias of 0.1 N0."""

    def terms(count, level):
        return np.stack([powers(rng, (1 + level) * N0, count), powers(rng, N0, count)], 1)

    inputs, zero = powers(rng, SIGNAL, skies), 0 * SIGNAL
    return Spectra(
        signal=SIGNAL,
        data=powers(rng, 1.2 * SIGNAL) + powers(rng, 1.2 * N0),
        skies=inputs + powers(rng, 1.1 * N0, skies),
        inputs=inputs,
        data_draws=terms(draws, 1.1),
        sky_draws=terms(skies if draws else 0, 1.0),
        realised=np.ones_like(inputs),
        n1_draws=powers(rng, 0.04 * N0, 5),
        analytic_n0=N0,
        analytic_n1=zero,
        mean_field=zero,
        mean_field_variance=zero,
        normalisation_error=zero,
    )


def test_band_powers_are_unbiased_and_their_monte_carlo_errors_are_right():
    rng = np.random.default_rng(0)
    found = [debiased(toy(rng), BINS, 1.0, "diagonal", 25) for _ in range(400)]
    values = np.array([bands.values for bands in found])
    assert (np.abs(values.mean(0) - 1.2 * BINS(SIGNAL)) < 4 * values.std(0) / 20).all()
    np.testing.assert_allclose(found[0].raw - found[0].rdn0 - found[0].n1 - found[0].residual, values[0])
    for name in ("rdn0", "n0", "n1", "residual", "bias", "total"):
        terms = [bands.raw - bands.values if name == "total" else getattr(bands, name) for bands in found]
        stated = np.sqrt(np.mean([bands.errors[name] ** 2 for bands in found], 0))
        np.testing.assert_allclose(np.std(terms, 0), stated, rtol=0.12, err_msg=name)


def test_without_rdn0_the_simulations_alone_debias():
    bands = debiased(toy(np.random.default_rng(0), draws=0), BINS, 1.0, "none", 25)
    np.testing.assert_allclose(bands.values, bands.raw - bands.bias)
    np.testing.assert_allclose(bands.covariance, bands.raw_covariance + np.diag(bands.errors["bias"] ** 2))


def test_blinding_is_secret_repeatable_and_leaves_no_trace():
    spectra = replace(toy(np.random.default_rng(0)), normalisation_error=np.ones(LMAX + 1))
    bands = debiased(spectra, BINS, 1.0, "diagonal", 25)
    one, same, other = (blinded(bands, 25 * BINS.multipoles, phrase) for phrase in ("a", "a", "b"))
    assert (one.values == same.values).all() and (one.values != other.values).all()
    assert 0.01 < np.abs((one.values - bands.values) / bands.fiducial).max() < 0.4
    np.testing.assert_allclose(one.raw - one.rdn0 - one.n1 - one.residual, one.values)
    assert (one.rdn0 == bands.n0).all()
    assert (one.covariance == bands.covariance).all() and not one.errors["normalisation"].any()


def test_windows_are_means_over_their_bins():
    np.testing.assert_allclose(BINS(1 / np.maximum(to_kappa(LMAX), 1)), 1)
    assert [tuple(np.flatnonzero(row)[[0, -1]]) for row in BINS.windows] == [
        (2, 9),
        (10, 24),
        (25, 49),
        (50, 80),
    ]
    scatter = BINS(powers(np.random.default_rng(0), SIGNAL, 4000)).var(0)
    np.testing.assert_allclose(scatter, BINS.gaussian_variance(SIGNAL, 1.0), rtol=0.1)


@pytest.mark.parametrize(
    ("edges", "cause"),
    [
        ([100, 50], "rising"),
        ([1, 50], "rising"),
        ([50, 4000], "past lmax_phi"),
        ([51, 60, 500], "no multipole"),
    ],
)
def test_bad_bins_are_refused(edges, cause):
    with pytest.raises(tl.InputError, match=cause):
        bin_edges(edges, LMAX, 25)


def test_the_normalisation_finds_a_smooth_factor_and_its_error():
    rng, true = np.random.default_rng(0), 0.8 + 0.3 * np.arange(LMAX + 1) / LMAX

    def fitted(scale=1.0):
        inputs = powers(rng, SIGNAL, 40)
        cross = scale * true * inputs + np.sqrt(SIGNAL * N0 / MODES) * rng.normal(size=inputs.shape)
        return normalisation(cross, inputs, true**2 * inputs + N0, 1.0)

    factors, errors = np.transpose([fitted() for _ in range(200)], (1, 0, 2))[..., 5:]
    np.testing.assert_allclose(factors.mean(0), true[5:], rtol=0.01)
    np.testing.assert_allclose(factors.std(0), errors.mean(0), rtol=0.2)
    with pytest.raises(tl.InputError, match="belongs to its splits"):
        fitted(0.0)
    inputs = powers(rng, SIGNAL, 4)
    with pytest.raises(tl.InputError, match="too few"):
        normalisation(0 * inputs, inputs, 1e5 * inputs, 1.0)


def test_no_map_meets_itself_in_the_mean_field():
    noise = white_alm(("test",), 7, 60, get_engine("cpu", precision="double"))[0]
    maps = noise[1:] + 3 * noise[0]
    field = MeanField(maps)
    for index, alm in enumerate(maps):
        first, second = (maps[[i for i in range(half, 6, 2) if i != index]].mean(0) for half in (0, 1))
        expected = spectrum(alm - first, alm - second)
        torch.testing.assert_close(spectrum(alm) - torch.tensor(field.bias(alm, index)), expected)
    signal, variance = field.power()
    pulls = (signal - 9 * spectrum(noise[0]).numpy()) / np.sqrt(variance / MODES[:61])
    assert abs(pulls[10:].mean()) < 0.4 and 0.7 < pulls[10:].std() < 1.3
