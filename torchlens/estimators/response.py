"""The estimators' isotropic response and Gaussian noise, as integrals of Wigner d functions.

Matrices have shape `(lmax + 1, c, c)`, and results `(2, lmax_phi + 1)`: gradient and curl.
"""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import product

import numpy as np
from numpy.typing import NDArray

from torchlens.model.partial_lensing import PartialLensing
from torchlens.model.theory import Theory, spectra_matrix
from torchlens.model.wiener import isotropic_filter
from torchlens.sphere.wigner import Angles

# Each spin's unit vector in T, E, B.
SPINS = {0: np.array([1, 0, 0]), 2: -np.array([0, 1, 1j]) / 2**0.5, -2: -np.array([0, 1, -1j]) / 2**0.5}
DELENSING_ITERATIONS = 5


def reciprocal(values: NDArray) -> NDArray:
    """1 / values where they are positive, and else zero."""
    return np.divide(1.0, values, out=np.zeros_like(values), where=values > 0)


def spin_basis(components: str) -> dict[int, NDArray]:
    """The unit vectors of the spins that these components have."""
    rows = ["teb".index(component) for component in components]
    return {spin: vector[rows] for spin, vector in SPINS.items() if vector[rows].any()}


def gradient_variance(residual: NDArray, weights: NDArray, components: str, lmax_phi: int) -> NDArray:
    """The power of `g(r, x)` for a Gaussian r with the spectra `residual`, and `x = weights r`."""
    lmax = len(residual) - 1
    angles, ell, basis = Angles(2 * lmax + lmax_phi), np.arange(lmax + 1), spin_basis(components)
    spectra = residual, weights @ residual, weights @ residual @ weights  # by the number of x legs

    # A leg is a step and a spin: r for a step of 0, and else x with its spin raised or lowered.
    @cache
    def correlation(a: tuple[int, int], b: tuple[int, int]) -> NDArray:
        (i, s), (j, t) = a, b
        # Reflecting or exchanging the legs spares most transforms, and puts an x first.
        first = max((a, b), ((-i, -s), (-j, -t)), (b, a), ((-j, -t), (-i, -s)))
        if first != (a, b):
            return correlation(*first) * (1 if abs(first[0][0]) == abs(i) else -1)
        cl = (basis[s] @ spectra[abs(i) + abs(j)] @ basis[t].conj()).real
        for step, spin in (a, b):
            if step:
                cl = cl * step * np.sqrt(np.maximum((ell - step * spin) * (ell + step * spin + 1), 0))
        return angles.correlation(cl, s + i, t + j)

    powers = []
    for step in (1, -1):  # the spin-1 map sum_s r_-s eth x_s, with itself and with its conjugate
        xi = np.zeros_like(angles.theta)
        for s, t in product(basis, repeat=2):
            xi += correlation((0, -s), (0, -t)) * correlation((1, s), (step, t))
            xi += correlation((0, -s), (step, t)) * correlation((1, s), (0, -t))
        powers.append(angles.spectrum(xi, 1, step, lmax_phi))
    big_l = np.arange(lmax_phi + 1)
    return big_l * (big_l + 1) / 2 * np.array([powers[0] - powers[1], powers[0] + powers[1]])


def response(filter: NDArray, weights: NDArray, components: str, lmax_phi: int) -> NDArray:
    """R_L of the estimator with this filter, for a sky that responds to lensing as its weights assume."""
    return gradient_variance(filter, weights, components, lmax_phi)


@dataclass(frozen=True, eq=False)
class Quadratic:
    """The isotropic QE of a sky with these spectra. On partly delensed spectra it describes the MAP."""

    components: str
    inverse_noise: NDArray  # b^2 / N_l of the co-add, `(c, lmax + 1)`
    spectra: NDArray
    weights: NDArray  # how the spectra respond to lensing
    potential: NDArray  # C_L of what lenses this sky
    lmax_phi: int

    @cached_property
    def filter(self) -> NDArray:
        return isotropic_filter(self.spectra, self.inverse_noise)

    @cached_property
    def response(self) -> NDArray:
        return response(self.filter, self.weights, self.components, self.lmax_phi)

    def n0(self, noise: float) -> NDArray:
        """The normalised N0 for data with `noise` times the co-add's noise power: 0 for cross-only."""
        if noise == 1:
            return reciprocal(self.response)
        # F (C + noise N) F, written so that N, which is infinite outside the band, does not appear.
        residual = noise * self.filter + (1 - noise) * self.filter @ self.spectra @ self.filter
        variance = gradient_variance(residual, self.weights, self.components, self.lmax_phi)
        return variance * reciprocal(self.response) ** 2


class Delensing:
    """Lens the spectra by what the reconstruction leaves, `C_L (1 - rho_L^2)`, reconstruct, and repeat."""

    def __init__(
        self, theory: Theory, inverse_noise: NDArray, components: str, lmax_phi: int, lmax_sky: int
    ) -> None:
        lmax = inverse_noise.shape[1] - 1
        unlensed = {pair: cl[: lmax_sky + 1] for pair, cl in theory.unlensed.items()}
        lensed, phi = theory.matrix("lensed", components, lmax), theory.phi[: max(lmax_sky, lmax_phi) + 1]
        self._start = Quadratic(components, inverse_noise, lensed, lensed, phi, lmax_phi)
        self._lens = PartialLensing(unlensed, phi, components, lmax)

    def steps(self, cross: bool) -> list[Quadratic]:
        """The QE, and then each iteration. For cross-only, rho is that of data without noise."""
        start = self._start
        steps, prior = [start], start.potential[: start.lmax_phi + 1]
        for _ in range(DELENSING_ITERATIONS):
            noise = steps[-1].n0(0 if cross else 1)[0]
            left = start.potential.copy()
            left[: prior.size] *= np.where(noise > 0, noise * reciprocal(prior + noise), 1)
            spectra = spectra_matrix(self._lens(left), start.components, len(start.spectra) - 1)
            steps.append(replace(start, spectra=spectra, weights=spectra, potential=left))
        return steps


def iterated_response(
    theory: Theory, inverse_noise: NDArray, components: str, lmax_phi: int, lmax_sky: int, cross: bool
) -> NDArray:
    """The gradient R_L on the spectra that the last delensing step leaves."""
    return Delensing(theory, inverse_noise, components, lmax_phi, lmax_sky).steps(cross)[-1].response[0]
