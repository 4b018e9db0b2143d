import numpy as np
import pytest
from scipy import stats

import torchlens as tl
from torchlens.bandpowers.cosmology import THETA_RANGE, ThetaModel

bp = tl.bandpowers
RANDOM = np.random.default_rng(0)
SAMPLES, DATA, TERMS = (
    RANDOM.standard_normal((20, 6)),
    RANDOM.standard_normal(6),
    RANDOM.standard_normal((2, 6)),
)
MATRIX = np.cov(SAMPLES.T)


def test_negative_eigenvalues_become_a_million_times_the_largest():
    basis = np.linalg.eigh(MATRIX)[1]
    found = bp.Covariance(basis * [-2, -1e-3, 1, 2, 3, 4] @ basis.T)
    assert found.negative == 2
    np.testing.assert_allclose(np.diag(basis.T @ found.inverse @ basis), 1 / np.array([4e6, 4e6, 1, 2, 3, 4]))
    assert bp.Covariance(np.cov(SAMPLES[:4].T)).negative == 3


def test_the_likelihoods_are_scipys_in_any_units():
    units = 10.0 ** -np.arange(0, 24, 4)
    raw = bp.Covariance(MATRIX * np.outer(units, units), n_samples=20)
    expected = {
        "none": stats.multivariate_normal(DATA, MATRIX),
        "hartlap": stats.multivariate_normal(DATA, MATRIX * 19 / 12),
        None: stats.multivariate_t(DATA, MATRIX * 19 / 14, df=14),
    }
    for correction, density in expected.items():
        found = bp.Likelihood(DATA * units, raw, correction).log(TERMS[0] * units)
        assert found == pytest.approx(density.logpdf(TERMS[0]) - density.logpdf(DATA))


def test_corrections_are_refused_where_they_do_not_hold():
    with pytest.raises(tl.InputError, match="raw sample covariance"):
        bp.Likelihood(DATA, bp.condition(MATRIX, 50 * np.arange(1, 7)), "hartlap")
    with pytest.raises(tl.InputError, match="needs 9 simulations"):
        bp.Likelihood(DATA, bp.Covariance(MATRIX, n_samples=8), "hartlap")
    with pytest.raises(tl.InputError, match="bins do not match"):
        bp.Likelihood(DATA[1:], MATRIX)


def test_a_linear_fit_solves_the_normal_equations():
    fit = bp.Likelihood(DATA, MATRIX).fit(0 * DATA, TERMS)
    fisher = TERMS @ np.linalg.solve(MATRIX, TERMS.T)
    np.testing.assert_allclose(fit.covariance, np.linalg.inv(fisher))
    np.testing.assert_allclose(fisher @ fit.values, TERMS @ np.linalg.solve(MATRIX, DATA))


def test_the_theta_fit_finds_the_peak_and_its_curvature():
    model = ThetaModel(0.01, np.array([DATA, 10 * TERMS[0], TERMS[1]]))
    fit = model.fit(bp.Likelihood(0.4 ** np.arange(3) @ model.terms, MATRIX))
    slope = [0, 1, 0.8] @ model.terms / THETA_RANGE
    assert fit.values[0] == pytest.approx(0.01 + 0.4 * THETA_RANGE, abs=1e-12)
    assert fit.errors[0] == pytest.approx((slope @ np.linalg.solve(MATRIX, slope)) ** -0.5)
    with pytest.raises(tl.ConvergenceError, match="no peak"):
        model.fit(bp.Likelihood(1.5 ** np.arange(3) @ model.terms, MATRIX))


def test_cobaya_recovers_the_parameters_of_camb():
    pytest.importorskip("cobaya")
    camb = {"lens_potential_accuracy": 0, "AccuracyBoost": 0.5}
    cosmology = bp.Cosmology(lambda cl: cl["tt"][100:400:50], 400, camb)
    data = cosmology.band_powers(As=2.15e-9)
    slope = (data - cosmology.band_powers()) / 5e-11
    fit = cosmology.fit(bp.Likelihood(data, np.diag((0.01 * data) ** 2)), ["As"], slope)
    assert abs(fit.values[0] - 2.15e-9) < 0.2 * fit.errors[0]
