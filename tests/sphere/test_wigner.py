from itertools import product
from math import factorial

import numpy as np
import pytest

from torchlens.sphere.wigner import Angles

LMAX = 9
SPINS = list(product(range(-4, 5), repeat=2))


def wigner_d(ell, s, t, theta):
    """Wigner's sum over factorials."""
    if ell < max(abs(s), abs(t)):
        return np.zeros_like(theta)
    root = float(factorial(ell + s) * factorial(ell - s) * factorial(ell + t) * factorial(ell - t)) ** 0.5
    return root * sum(
        (-1) ** (s - t + k)
        * np.cos(theta / 2) ** (2 * ell + t - s - 2 * k)
        * np.sin(theta / 2) ** (s - t + 2 * k)
        / (factorial(ell + t - k) * factorial(k) * factorial(s - t + k) * factorial(ell - s - k))
        for k in range(max(0, t - s), min(ell + t, ell - s) + 1)
    )


@pytest.fixture
def cl():
    return np.random.default_rng(0).normal(size=LMAX + 1)


def test_the_correlation_is_the_explicit_sum(cl):
    angles = Angles(2 * LMAX)
    for s, t in SPINS:
        terms = [(2 * ell + 1) * cl[ell] * wigner_d(ell, s, t, angles.theta) for ell in range(LMAX + 1)]
        np.testing.assert_allclose(
            angles.correlation(cl, s, t), sum(terms) / (4 * np.pi), atol=1e-11, err_msg=f"{s} {t}"
        )


def test_the_spectrum_inverts_the_correlation(cl):
    angles = Angles(2 * LMAX)
    for s, t in SPINS:
        found = angles.spectrum(angles.correlation(cl, s, t), s, t, LMAX)
        expected = cl * (np.arange(LMAX + 1) >= max(abs(s), abs(t)))
        np.testing.assert_allclose(found, expected, atol=1e-12, err_msg=f"{s} {t}")


def test_a_spin_above_the_band_limit_has_no_correlation():
    assert not Angles(8).correlation(np.ones(3), 3, 1).any()
