"""The estimators' isotropic response and Gaussian noise, as integrals of Wigner d functions.

Matrices have shape `(lmax + 1, c, c)`, and results `(2, lmax_phi + 1)`: gradient and curl.
"""

from itertools import product

import numpy as np
from numpy.typing import NDArray

from torchlens.model.partial_lensing import lensed_spectra
from torchlens.model.theory import Theory, spectra_matrix
from torchlens.model.wiener import isotropic_filter
from torchlens.sphere.wigner import Angles

# Each spin's unit vector in T, E, B.
SPINS = {0: np.array([1, 0, 0]), 2: -np.array([0, 1, 1j]) / 2**0.5, -2: -np.array([0, 1, -1j]) / 2**0.5}
DELENSING_ITERATIONS = 5


def reciprocal(values: NDArray) -> NDArray:
    """1 / values where they are positive, and else zero."""
    return np.divide(1.0, values, out=np.zeros_like(values), where=values > 0)


def gradient_variance(residual: NDArray, weights: NDArray, components: str, lmax_phi: int) -> NDArray:
    """The power of `g(r, x)` for a Gaussian r with the spectra `residual`, and `x = weights r`."""
    lmax = len(residual) - 1
    angles, ell = Angles(2 * lmax + lmax_phi), np.arange(lmax + 1)
    rows = ["teb".index(component) for component in components]
    basis = {spin: vector[rows] for spin, vector in SPINS.items() if vector[rows].any()}
    cross = weights @ residual  # of x with r
    sky = cross @ weights

    def entry(matrix: NDArray, s: int, t: int) -> NDArray:
        return (basis[s] @ matrix @ basis[t].conj()).real

    def ladder(s: int, step: int) -> NDArray:
        return step * np.sqrt(np.maximum((ell - step * s) * (ell + step * s + 1), 0))

    powers = []
    for step in (1, -1):  # the spin-1 map sum_s r_-s eth x_s, with itself and with its conjugate
        xi = np.zeros_like(angles.theta)
        for s, t in product(basis, repeat=2):
            left, right = ladder(s, 1), ladder(t, step)
            xi += angles.correlation(entry(residual, -s, -t), -s, -t) * angles.correlation(
                left * right * entry(sky, s, t), s + 1, t + step
            )
            xi += angles.correlation(right * entry(cross, t, -s), -s, t + step) * angles.correlation(
                left * entry(cross, s, -t), s + 1, -t
            )
        powers.append(angles.spectrum(xi, 1, step, lmax_phi))
    big_l = np.arange(lmax_phi + 1)
    return big_l * (big_l + 1) / 2 * np.array([powers[0] - powers[1], powers[0] + powers[1]])


def response(filter: NDArray, weights: NDArray, components: str, lmax_phi: int) -> NDArray:
    """R_L of the estimator with this filter, for a sky that responds to lensing as its weights assume."""
    return gradient_variance(filter, weights, components, lmax_phi)


def gaussian_noise(
    filter: NDArray, weights: NDArray, data: NDArray, components: str, lmax_phi: int
) -> NDArray:
    """The normalised N0 for data with these beam-free spectra."""
    variance = gradient_variance(filter @ data @ filter, weights, components, lmax_phi)
    return variance * reciprocal(response(filter, weights, components, lmax_phi)) ** 2


def iterated_response(
    theory: Theory, inverse_noise: NDArray, components: str, lmax_phi: int, lmax_sky: int, cross: bool
) -> NDArray:
    """The gradient R_L on spectra lensed only by what the reconstruction leaves, `C_L (1 - rho_L^2)`.

    For the cross-only estimator, rho is that of data without noise.
    """
    lmax = inverse_noise.shape[1] - 1
    unlensed = {pair: cl[: lmax_sky + 1] for pair, cl in theory.unlensed.items()}
    prior = theory.phi[: lmax_phi + 1]
    spectra = theory.matrix("lensed", components, lmax)
    for _ in range(DELENSING_ITERATIONS):
        filter = isotropic_filter(spectra, inverse_noise)
        if cross:
            noise = gaussian_noise(filter, spectra, spectra, components, lmax_phi)[0]
        else:
            noise = reciprocal(response(filter, spectra, components, lmax_phi)[0])
        left = theory.phi[: max(lmax_sky, lmax_phi) + 1].copy()
        left[: lmax_phi + 1] *= np.where(noise > 0, noise * reciprocal(prior + noise), 1)
        spectra = spectra_matrix(lensed_spectra(unlensed, left, components, lmax), components, lmax)
    return response(isotropic_filter(spectra, inverse_noise), spectra, components, lmax_phi)[0]
