import numpy as np
import pytest

from torchlens.bandpowers.lensing_covariance import DEFAULT, SCHEMES, condition_lensing
from torchlens.errors import InputError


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


def test_mismatched_bins_are_refused():
    with pytest.raises(InputError, match="bins do not match"):
        condition_lensing(np.eye(3), 10, np.ones(2), [10, 20, 30])
