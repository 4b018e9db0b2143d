"""The estimators' isotropic response and Gaussian noise, as integrals of Wigner d functions.

Matrices have shape `(lmax + 1, c, c)`, and results `(2, lmax_phi + 1)`: gradient and curl.
"""

from dataclasses import dataclass, field, replace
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


def gradient_variance(residual: NDArray, weights: NDArray, components: str, lmax_phi: int) -> NDArray:
    """The power of `g(r, x)` for a Gaussian r with the spectra `residual`, and `x = weights r`."""
    lmax = len(residual) - 1
    angles, ell = Angles(2 * lmax + lmax_phi), np.arange(lmax + 1)
    rows = ["teb".index(component) for component in components]
    basis = {spin: vector[rows] for spin, vector in SPINS.items() if vector[rows].any()}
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
    _n0: dict[float, NDArray] = field(default_factory=dict, init=False, repr=False)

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
        if noise not in self._n0:
            # F (C + noise N) F, written so that N, which is infinite outside the band, does not appear.
            residual = noise * self.filter + (1 - noise) * self.filter @ self.spectra @ self.filter
            variance = gradient_variance(residual, self.weights, self.components, self.lmax_phi)
            self._n0[noise] = variance * reciprocal(self.response) ** 2
        return self._n0[noise]


class Delensing:
    """Lens the spectra by what the reconstruction leaves, `(1 - W_L)^2 C_L + W_L^2 N0`, and repeat.

    For the co-add that is `C_L (1 - rho_L^2)`. Cross-only has the N0 of data without noise, but its Wiener
    weight W still allows for the noise, so it leaves more than `rho^2 = C_L / (C_L + N0)` would.
    """

    def __init__(
        self, theory: Theory, inverse_noise: NDArray, components: str, lmax_phi: int, lmax_sky: int
    ) -> None:
        lmax = inverse_noise.shape[1] - 1
        self._unlensed = {pair: cl[: lmax_sky + 1] for pair, cl in theory.unlensed.items()}
        lensed, phi = theory.matrix("lensed", components, lmax), theory.phi[: max(lmax_sky, lmax_phi) + 1]
        self.start = Quadratic(components, inverse_noise, lensed, lensed, phi, lmax_phi)

    @cached_property
    def _lens(self) -> PartialLensing:
        start = self.start
        return PartialLensing(self._unlensed, start.potential, start.components, len(start.spectra) - 1)

    def steps(self, cross: bool) -> list[Quadratic]:
        """The QE, and then each iteration."""
        start = self.start
        steps, prior = [start], start.potential[: start.lmax_phi + 1]
        for _ in range(DELENSING_ITERATIONS):
            ratio, noise = prior * steps[-1].response[0], steps[-1].n0(0 if cross else 1)[0]
            left = start.potential.copy()
            left[: prior.size] = (prior + ratio**2 * noise) / (1 + ratio) ** 2
            spectra = spectra_matrix(self._lens(left), start.components, len(start.spectra) - 1)
            steps.append(replace(start, spectra=spectra, weights=spectra, potential=left))
        return steps
