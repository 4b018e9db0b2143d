"""Default conditioning keeps the correlations that are real, and removes those that are chance."""

import numpy as np
import pytest

import torchlens as tl
from surveys import CENTRES, NAMES, NOISE, SIGNAL, draw, in_bins

bp = tl.bandpowers
ELL = np.arange(625.0, 1600, 50)


def errors(found, truth, template):
    """The reported and the actual error of the template's amplitude, over that with the true covariance."""
    weights = found.inverse @ template
    ideal = (template @ np.linalg.solve(truth, template)) ** -0.5
    fisher = weights @ template
    return np.array([fisher**-0.5, np.sqrt(weights @ truth @ weights) / fisher]) / ideal


def sampled(truth, samples, random):
    return np.cov(np.linalg.cholesky(truth) @ random.standard_normal((len(truth), samples)))


@pytest.fixture(scope="module")
def cmb():
    """The covariance of TT, TE and EE with a mask, a calibration, a beam and a foreground; and the signal."""
    lensed, ell = tl.Theory.planck2018().lensed, np.arange(600, 1600)
    signal = np.array([(lensed[k][ell] * ell**2 / 6.28).reshape(20, -1).mean(1) for k in ("tt", "te", "ee")])
    mask = np.kron(np.eye(3), np.eye(20) + 0.05 * (np.eye(20, k=1) + np.eye(20, k=-1)))
    local = mask @ bp.analytic_covariance(signal, np.outer([10, 0, 20], (ELL / 1000) ** 2), 10 * ELL, NAMES)
    modes = np.array([0.01 * signal, 0.003 * signal * (ELL / 1000) ** 2, np.outer([8e-6, 0, 0], ELL**2)])
    return local @ mask + modes.reshape(3, -1).T @ modes.reshape(3, -1), signal.ravel()


def test_a_calibration_mode_keeps_the_error_of_a_common_amplitude():
    matrix = np.eye(12) + 0.5
    assert bp.condition(matrix, ELL[:12]).inverse.sum() ** -0.5 == pytest.approx(0.764, abs=1e-3)
    assert bp.condition(matrix, ELL[:12], "moderate").inverse.sum() ** -0.5 < 0.52


def test_matrices_without_noise_are_left_as_they_are(cmb):
    np.testing.assert_allclose(bp.condition(cmb[0], ELL, spectra=NAMES).matrix, cmb[0], 1e-12)
    lag, wave = np.abs(ELL[:, None] - ELL) / 50, np.cos(ELL / 48)
    for matrix in (0.7**lag, np.eye(20) - 0.04, np.eye(20) + 30 * np.outer(wave, wave), 1 / (1 + lag)):
        np.testing.assert_allclose(bp.condition(matrix, ELL).matrix, matrix, 1e-12)


@pytest.mark.parametrize("shared", [0, 0.05, 0.5, 30])
def test_few_simulations_lose_their_noise_and_keep_their_common_mode(shared):
    random, truth = np.random.default_rng(0), np.eye(20) + shared
    found = [bp.condition(sampled(truth, 40, random), ELL) for _ in range(20)]
    reported, actual = np.mean([errors(each, truth, np.ones(20)) for each in found], axis=0)
    assert actual < 1.06  # the raw matrix gives 1.4, and reports 0.7
    assert reported == pytest.approx(actual, rel=0.1)


def test_a_noisy_matrix_keeps_the_modes_between_its_spectra(cmb):
    (truth, signal), random = cmb, np.random.default_rng(0)
    found = [bp.condition(sampled(truth, 200, random), ELL, spectra=NAMES) for _ in range(8)]
    assert bp.condition(sampled(truth, 30, random), ELL, spectra=NAMES).negative == 0
    np.testing.assert_allclose(np.mean([errors(each, truth, signal) for each in found], axis=0), 1, atol=0.07)


def test_the_raw_matrix_of_few_splits_becomes_positive_and_fits_better_than_by_moderate():
    random, signal = np.random.default_rng(0), in_bins(SIGNAL)
    truth, found = bp.analytic_covariance(signal, in_bins(NOISE), np.full(12, 100), NAMES, 8), []
    for _ in range(8):
        raw = bp.measure(*draw(random, 8, sims=50), CENTRES, NAMES).raw
        auto, moderate = (bp.condition(raw, CENTRES, scheme, NAMES) for scheme in ("auto", "moderate"))
        assert bp.Covariance(raw).negative > auto.negative == 0
        found.append([errors(each, truth, signal.ravel())[1] for each in (auto, moderate)])
    auto, moderate = np.mean(found, axis=0)
    assert auto < moderate / 2


@pytest.mark.parametrize("frequencies", [1, 2])
def test_the_default_for_splits_keeps_a_calibration_that_the_simulations_have(frequencies):
    model, names = {"signal": SIGNAL, "noise": NOISE}, NAMES
    if frequencies == 2:  # the simulations' own covariance is then singular
        model["signal"], names = np.ones((2, 2)), "T90xT90,T90xT150,T150xT150"
    random, signal = np.random.default_rng(0), in_bins(model["signal"])
    cross, simulations = draw(random, 20, **model)
    gains = 0.1 * random.standard_normal(len(simulations))
    measured = bp.measure(cross, simulations + gains[:, None, None] * signal, CENTRES, names, "Cl")
    truth = bp.analytic_covariance(signal, in_bins(model["noise"]), np.full(12, 100), names, 20)
    truth += gains.var() * np.outer(signal, signal)
    assert measured.covariance().scheme == "deep-auto+modes"
    for template in (signal.ravel(), (signal * (CENTRES - CENTRES.mean())).ravel()):
        np.testing.assert_allclose(errors(measured.covariance(), truth, template), 1, atol=0.1)
    assert errors(measured.covariance("deep-auto"), truth, signal.ravel())[0] < 0.8


def test_the_default_for_splits_keeps_the_scatter_of_their_gains():
    random, signal = np.random.default_rng(0), in_bins(SIGNAL).ravel()
    cross, simulations = draw(random, 20)
    gains = 1 + 0.3 * random.standard_normal(20)
    gains /= gains.mean()
    measured = bp.measure(cross * np.outer(gains, gains)[..., None, None], simulations, CENTRES, NAMES)
    error = (signal @ measured.covariance().inverse @ signal) ** -0.5
    assert error == pytest.approx(2 * gains.std(ddof=1) / np.sqrt(20), rel=0.15)


def test_units_do_not_matter(cmb):
    raw = sampled(cmb[0], 100, np.random.default_rng(0))
    found, small = (bp.condition(unit * raw, ELL, spectra=NAMES) for unit in (1, 1e-24))
    np.testing.assert_allclose(small.correlation, found.correlation, atol=1e-7)


@pytest.mark.parametrize(("bins", "samples"), [(1, 2), (2, 2), (3, 2), (5, 3), (20, 2), (20, 5)])
def test_the_fewest_simulations_give_a_positive_matrix(bins, samples):
    raw = np.atleast_2d(sampled(np.eye(bins), samples, np.random.default_rng(bins)))
    assert bp.condition(raw, ELL[:bins]).negative == 0


def test_spectra_with_their_own_bins_are_paired_by_multipole(cmb):
    kept, centres = np.r_[5:20, 20:40, 40:56], [ELL[5:], ELL, ELL[:16]]
    whole, kept = sampled(cmb[0], 200, np.random.default_rng(0)), np.ix_(kept, kept)
    diagonal = bp.condition(whole[kept], centres, "diagonal", NAMES)
    np.testing.assert_array_equal(diagonal.matrix, bp.condition(whole, ELL, "diagonal", NAMES).matrix[kept])
    for scheme in ("auto", "moderate"):
        found = bp.condition(whole[kept], centres, scheme, NAMES)
        end_to_end = bp.condition(whole[kept], np.concatenate(centres), scheme, NAMES)
        np.testing.assert_array_equal(end_to_end.matrix, found.matrix)
        assert (found.scheme, found.keep("EE,TT").bins) == (scheme, [16, 15])
        np.testing.assert_array_equal(found.keep("TE").matrix, found.matrix[15:35, 15:35])


def test_a_wide_bin_stays_correlated_with_the_narrow_ones_inside_it():
    found = bp.condition(np.eye(6) + 0.1, [[150, 250], [125, 175, 225, 275]], "diagonal", "TT,TE")
    np.testing.assert_array_equal(found.matrix[:2, 2:], [[0.1, 0.1, 0, 0], [0, 0, 0.1, 0.1]])


@pytest.mark.parametrize(
    ("matrix", "centres", "message"),
    [
        (np.eye(11), ELL[:4], r"has 11, and the spectra have 4 \+ 4 \+ 4"),
        (np.eye(7), [ELL[:3], ELL[:4]], "bins of 2 spectra, but 3 names"),
        (np.eye(9), ELL[2::-1], "increasing"),
        (np.diag([1, 0, 1]), [100], "Band power 1 has no variance"),
    ],
)
def test_bins_that_do_not_fit_are_named(matrix, centres, message):
    with pytest.raises(tl.InputError, match=message):
        bp.condition(matrix, centres, spectra=NAMES)
