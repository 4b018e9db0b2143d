"""The estimators' isotropic response and Gaussian noise, as integrals of Wigner d functions.

Matrices have shape `(lmax + 1, c, c)`, and results `(2, lmax_phi + 1)`: gradient and curl.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchlens.estimators.variant import Form, Variant
from torchlens.model.fields import diagonal
from torchlens.model.partial_lensing import PartialLensing
from torchlens.model.theory import Theory, spectra_matrix
from torchlens.model.wiener import isotropic_filter
from torchlens.sphere.wigner import Angles

# Each spin's unit vector in T, E, B.
SPINS = {0: np.array([1, 0, 0]), 2: -np.array([0, 1, 1j]) / 2**0.5, -2: -np.array([0, 1, -1j]) / 2**0.5}
DELENSING_ITERATIONS = 5
# Contaminants whose responses differ by less than this share are hardened against as one.
DEGENERATE = 1e-6


def reciprocal(values: NDArray) -> NDArray:
    """1 / values where they are positive, and else zero."""
    return np.divide(1.0, values, out=np.zeros_like(values), where=values > 0)


def covariance(
    first: Form, second: Form, spectra: Sequence[Sequence[NDArray]], components: str, lmax_phi: int
) -> NDArray:
    """The cross-power of two estimators of Gaussian fields. One with no gradient has no curl.

    `spectra[i][j]` is that of the field under the first's left (0) or right (1) leg with the second's.
    """
    lmax = len(spectra[0][0]) - 1
    angles, ell = Angles(2 * lmax + lmax_phi), np.arange(lmax + 1)
    rows = ["teb".index(component) for component in components]
    basis = {spin: vector[rows] for spin, vector in SPINS.items() if vector[rows].any()}

    @cache
    def matrix(p: int, side: int, q: int, other: int) -> NDArray:
        a, b = (first[p].left, first[p].right)[side], (second[q].left, second[q].right)[other]
        return a @ spectra[side][other] @ b.mT

    # A leg is a step that raises or lowers its spin, that spin, its product, and its side there.
    @cache
    def correlation(a: tuple[int, ...], b: tuple[int, ...]) -> NDArray:
        (i, s, *one), (j, t, *two) = a, b
        # Reflecting or exchanging the legs spares most transforms.
        alike = [(a, b, 1), ((-i, -s, *one), (-j, -t, *two), 1)]
        alike += [(y, x, (-1) ** abs(i + j)) for x, y, _ in alike if first is second]
        if (chosen := max(alike))[:2] != (a, b):
            return correlation(*chosen[:2]) * chosen[2]
        cl = (basis[s] @ matrix(*one, *two) @ basis[t].conj()).real
        for step, spin in ((i, s), (j, t)):
            if step:
                cl = cl * step * np.sqrt(np.maximum((ell - step * spin) * (ell + step * spin + 1), 0))
        return angles.correlation(cl, s + i, t + j)

    def power(i: int, j: int) -> NDArray:
        """Of the spin-i map `sum_s left_-s eth^i right_s` with the second's of spin j."""
        xi = np.zeros_like(angles.theta)
        for p, q, s, t in product(range(len(first)), range(len(second)), basis, basis):
            left, right, others = (0, -s, p, 0), (i, s, p, 1), ((0, -t, q, 0), (j, t, q, 1))
            for one, two in (others, others[::-1]):
                xi += correlation(left, one) * correlation(right, two)
        return angles.spectrum(xi, i, j, lmax_phi)

    i, j, big_l = int(first[0].gradient), int(second[0].gradient), np.arange(lmax_phi + 1)
    if i and j:
        same, conjugate = power(1, 1), power(1, -1)
        return big_l * (big_l + 1) / 2 * np.array([same - conjugate, same + conjugate])
    return np.outer([1, 0], power(i, j) * np.sqrt(big_l * (big_l + 1)) ** (i + j))


@dataclass(frozen=True, eq=False)
class Quadratic:
    """The isotropic QE of a sky with these spectra. On partly delensed spectra it describes the MAP."""

    components: str
    inverse_noise: NDArray  # b^2 / N_l of the co-add, `(c, lmax + 1)`
    spectra: NDArray
    weights: NDArray  # how the spectra respond to lensing
    potential: NDArray  # C_L of what lenses this sky
    lmax_phi: int
    variant: Variant = field(default_factory=Variant)
    cleaned: NDArray | None = None  # the inverse noise of the splits in the gradient leg
    foreground: NDArray | None = None  # the part of the beam-free noise that all splits share
    _n0: dict[float, NDArray] = field(default_factory=dict, init=False, repr=False)

    @property
    def optimal(self) -> bool:
        """Whether the co-add's variance is the response."""
        return self.variant.symmetric and self.cleaned is None

    @cached_property
    def filters(self) -> tuple[NDArray, NDArray]:
        """Of the left leg and the right."""
        own = isotropic_filter(self._assumed, self.inverse_noise)
        return own, own if self.cleaned is None else isotropic_filter(self._assumed, self.cleaned)

    @cached_property
    def forms(self) -> list[Form]:
        return self.variant.forms(self.weights, self.components)

    @cached_property
    def mixture(self) -> NDArray:
        """How much of each form the estimator takes so as to be blind to the contaminants: `(forms, L)`."""
        responses = self._responses[:, :, 0].transpose(2, 0, 1)
        scale = np.sqrt(reciprocal(np.abs(np.diagonal(responses, 0, 1, 2)[:, 1:])))
        outer = scale[:, :, None] * scale[:, None]
        inverse = outer * np.linalg.pinv(outer * responses[:, 1:, 1:], DEGENERATE)
        return np.vstack([np.ones(len(responses)), -(responses[:, :1, 1:] @ inverse)[:, 0].T])

    @cached_property
    def response(self) -> NDArray:
        found = (self.mixture[:, None] * self._responses[:, 0]).sum(0)
        found[:, :2] = 0
        return found

    @cached_property
    def gain(self) -> NDArray:
        """Response over variance: what makes the estimator weigh against a prior as a likelihood would."""
        return np.ones_like(self.response) if self.optimal else reciprocal(self.response * self.n0(1))

    def n0(self, noise: float) -> NDArray:
        """The normalised N0 for data with `noise` times the co-add's noise power: 0 for cross-only."""
        if noise == 1 and self.optimal:
            return reciprocal(self.response)
        if noise not in self._n0:
            # F (C + noise N) F, written so that N, which is infinite outside the band, does not appear.
            # What the two legs have in common is the noise of the first.
            (own, cleaned), sky = self.filters, self.spectra - noise * self._assumed
            if self.foreground is not None:
                sky = sky + (1 - noise) * diagonal(self.foreground)
            first, mixed, second = (
                a @ sky @ b + noise * b for a, b in ((own, own), (own, cleaned), (cleaned, cleaned))
            )
            variances = self._covariances(self.forms, [[first, mixed], [mixed.mT, second]])
            variance = np.einsum("il,ijcl,jl->cl", self.mixture, variances, self.mixture)
            self._n0[noise] = variance * reciprocal(self.response) ** 2
        return self._n0[noise]

    @property
    def _assumed(self) -> NDArray:
        """The filter's spectra. A pair of fields is filtered apart, so that it holds no third."""
        return (
            self.spectra if self.variant.field_pair is None else self.spectra * np.eye(len(self.components))
        )

    @cached_property
    def _responses(self) -> NDArray:
        """Of each form to lensing and to each contaminant."""
        causes = self.forms if self.optimal else self.variant.causes(self.weights, self.components)
        return self._covariances(causes, [[filter, filter] for filter in self.filters])

    def _covariances(self, others: list[Form], spectra: list[list[NDArray]]) -> NDArray:
        return np.array(
            [[covariance(a, b, spectra, self.components, self.lmax_phi) for b in others] for a in self.forms]
        )


class Delensing:
    """Lens the spectra by what the reconstruction leaves, `(1 - W_L)^2 C_L + W_L^2 N0`, and repeat.

    For the co-add that is `C_L (1 - rho_L^2)`. Cross-only has the N0 of data without noise, but its Wiener
    weight W still allows for the noise, so it leaves more than `rho^2 = C_L / (C_L + N0)` would.
    `curl` is the prior of a curl that is reconstructed too, and leaves a residual of its own. The `options`
    are those of `Quadratic`.
    """

    def __init__(
        self,
        theory: Theory,
        inverse_noise: NDArray,
        components: str,
        lmax_phi: int,
        lmax_sky: int,
        curl: NDArray | None = None,
        **options: Any,
    ) -> None:
        lmax = inverse_noise.shape[1] - 1
        self._unlensed = {pair: cl[: lmax_sky + 1] for pair, cl in theory.unlensed.items()}
        lensed, phi = theory.matrix("lensed", components, lmax), theory.phi[: max(lmax_sky, lmax_phi) + 1]
        self.start = Quadratic(components, inverse_noise, lensed, lensed, phi, lmax_phi, **options)
        self._priors = self.start.potential[None]
        self._steps: dict[bool, tuple[Quadratic, ...]] = {}
        if curl is not None:
            self._priors = np.vstack([self._priors, np.pad(curl, (0, self._priors.size - curl.size))])

    @cached_property
    def _lens(self) -> PartialLensing:
        start = self.start
        return PartialLensing(self._unlensed, self._priors.sum(0), start.components, len(start.spectra) - 1)

    def steps(self, cross: bool) -> tuple[Quadratic, ...]:
        """The QE, and then each iteration."""
        if cross not in self._steps:
            start = self.start
            steps = [start]
            for _ in range(DELENSING_ITERATIONS):
                left = self.left(steps[-1], cross)
                spectra = spectra_matrix(self._lens(*left), start.components, len(start.spectra) - 1)
                steps.append(replace(start, spectra=spectra, weights=spectra, potential=left[0]))
            self._steps[cross] = tuple(steps)
        return self._steps[cross]

    def weight(self, step: Quadratic) -> NDArray:
        """W_L of the potential and any curl. Every step weighs its gradient by the QE's gain."""
        rows, size = len(self._priors), step.lmax_phi + 1
        ratio = self._priors[:, :size] * np.maximum(self.start.gain * step.response, 0)[:rows]
        return ratio / (1 + ratio)

    def left(self, step: Quadratic, cross: bool) -> NDArray:
        """The spectra of the potential, and any curl, less this step's Wiener-filtered estimates."""
        left, weight = self._priors.copy(), self.weight(step)
        known = left[:, : weight.shape[1]]
        known[:] = (1 - weight) ** 2 * known + weight**2 * step.n0(0 if cross else 1)[: len(left)]
        return left

    def residual_b(self, step: Quadratic, n1: NDArray | float) -> NDArray:
        """The lensing B power that a template leaves, for want of the potential and for want of E."""
        left, lmax, ee = self.left(step, False), len(step.spectra) - 1, self._unlensed["ee"]
        left[0, : step.lmax_phi + 1] += self.weight(step)[0] ** 2 * n1
        spectra = spectra_matrix(self._unlensed, step.components, lmax)
        known = (spectra @ isotropic_filter(spectra, step.inverse_noise) @ spectra)[:, -2, -2]
        lacking = self._unlensed | {"ee": ee - np.pad(known, (0, ee.size - known.size)), "bb": 0 * ee}
        found = np.maximum(self._priors[0] - left[0], 0)
        return self._lens(*left)["bb"] + PartialLensing(lacking, found, "eb", lmax)(found)["bb"]
