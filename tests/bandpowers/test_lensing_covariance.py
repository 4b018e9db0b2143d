import numpy as np
import pytest

from torchlens.bandpowers.lensing_covariance import DEFAULT, SCHEMES, condition_lensing
from torchlens.errors import InputError
from torchlens.model.theory import Theory


@pytest.mark.parametrize("scheme", SCHEMES[1:])
@pytest.mark.parametrize(("bins", "samples"), [(1, 4), (2, 4), (5, 4), (25, 4), (25, 50), (200, 10)])
def test_the_result_is_positive_definite(scheme, bins, samples):
    random, sigma = np.random.default_rng(bins), np.geomspace(1e-7, 1e-11, bins)
    draws = sigma * (random.standard_normal((samples, bins)) + 2 * random.standard_normal((samples, 1)))
    raw = np.atleast_2d(np.cov(draws.T))
    found = condition_lensing(raw, samples, sigma**2, 15.0 * np.arange(1, bins + 1), scheme)
    np.testing.assert_allclose(found, found.T)
    assert np.linalg.eigvalsh(found / np.outer(sigma, sigma))[0] > 1e-3


@pytest.mark.parametrize(("neighbours", "far"), [(0, 0), (0.3, 0), (0, 0.3)])
def test_the_default_reports_the_amplitudes_true_scatter(neighbours, far):
    random, multipoles = np.random.default_rng(0), np.geomspace(40, 3000, 25)
    gaussian, ones = 1 + multipoles / 300, np.ones(25)
    correlation = (1 - far) * np.eye(25) + far + neighbours * (np.eye(25, k=1) + np.eye(25, k=-1))
    root = np.sqrt(gaussian * multipoles**0.2)[:, None] * np.linalg.cholesky(correlation)
    ideal, actual, reported = np.linalg.norm(np.linalg.solve(root, ones)) ** -2, [], []
    for _ in range(60):
        found = condition_lensing(np.cov(root @ random.standard_normal((25, 50))), 50, gaussian, multipoles)
        weights = np.linalg.solve(found, ones)
        actual.append(np.sum((weights @ root) ** 2) / weights.sum() ** 2)
        reported.append(1 / weights.sum())
    assert DEFAULT != "none"
    assert np.mean(actual) < 1.15 * ideal  # the raw matrix gives 2
    # Smooth modes may only add variance, so where there are none the error is a little too wide.
    assert 0.97 < np.sqrt(np.mean(reported) / np.mean(actual)) < 1.1


@pytest.mark.parametrize("with_n0", [False, True])
def test_the_default_keeps_a_calibration_mode(with_n0):
    random, edges = np.random.default_rng(0), np.geomspace(20, 3000, 26)
    ell = np.round((edges[1:] + edges[:-1]) / 2)
    signal = Theory.planck2018().phi[ell.astype(int)] * (ell * (ell + 1)) ** 2 / 4
    total = signal + 5e-8 * (1 + (ell / 1500) ** 2)
    gaussian, mode = 10 * total**2 / np.diff(edges**2), 0.03 * total if with_n0 else 0.1 * signal
    root = np.linalg.cholesky(np.diag(gaussian) + np.outer(mode, mode))
    ideal, found = 1 / np.linalg.norm(np.linalg.solve(root, signal)), []
    for _ in range(30):
        raw = np.cov(root @ random.standard_normal((25, 50)))
        weights = np.linalg.solve(condition_lensing(raw, 50, gaussian, ell), signal)
        found.append([(weights @ signal) ** -0.5, np.linalg.norm(weights @ root) / (weights @ signal)])
    np.testing.assert_allclose(np.mean(found, axis=0), ideal, rtol=0.08)


def test_mismatched_bins_are_refused():
    with pytest.raises(InputError, match="bins do not match"):
        condition_lensing(np.eye(3), 10, np.ones(2), [10, 20, 30])
