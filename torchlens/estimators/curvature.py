"""The isotropic curvature of the likelihood that the MAP climbs, for data with any filtered spectra.

The quadratic term of ln L is `-d^+ Cov^-1 d / 2`. Its curvature in the potential has a part from the square
of the first derivative of Cov, and a part from the second derivative. Both are linear in the spectra P of the
inverse-variance-filtered, delensed data. Matrices have shape `(l, c, c)`, and results are of the gradient and
the curl, `(2, lmax_phi + 1)`.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from torchlens.estimators.posterior import Posterior
from torchlens.estimators.response import covariance
from torchlens.estimators.variant import Form, Product, Variant
from torchlens.model.fields import diagonal, padded
from torchlens.model.wiener import isotropic_filter


@dataclass(frozen=True, eq=False)
class Curvature:
    """Of a gradient without the gain of its variant. Spectra that end before `unlensed` are zero beyond."""

    components: str
    unlensed: NDArray  # to the highest multipole of the sky that the MAP fits
    filter: NDArray  # F, for the unlensed sky
    lmax_phi: int
    variant: Variant

    @classmethod
    def of(cls, posterior: Posterior) -> Self:
        noise, settings = posterior.noise, posterior.settings
        unlensed = posterior.theory.matrix("unlensed", noise.components, settings.lmax_unlensed)
        filter = isotropic_filter(unlensed, noise.inverse_power)
        return cls(noise.components, unlensed, filter, posterior.lmax_phi, settings.variant)

    def __call__(self, power: NDArray) -> NDArray:
        """H[P]: minus the derivative of the gradient in the potential at which it is taken.

        For the field pair EB it leaves out the B that delensing makes of the filtered E, about a tenth.
        """
        filter, power = self._padded(self.filter), self._padded(power)
        return (self._coupled(filter + power) - self._coupled(filter - power)) / 2 - self._second_order(power)

    @cached_property
    def response(self) -> NDArray:
        """N[F]: the derivative of the gradient in the true potential, for an unlensed sky."""
        return self._coupled(self._padded(self.filter))

    def mean_field(self, common: NDArray | None = None) -> NDArray:
        """M: delensing by phi gives the gradient the mean `M phi`, so the response is `R / (1 / C + R - M)`.

        For cross-only, `common` is the power that the splits have in common besides the CMB, `(c, lmax + 1)`:
        that of the foregrounds, or zeros.
        """
        power = self.filter
        if common is not None:
            power = self.filter @ (self.unlensed[: len(power)] + diagonal(common)) @ self.filter
        return self.response - self(power)

    def _coupled(self, power: NDArray) -> NDArray:
        """N[X]: the covariance of this gradient with the optimal one, for filtered data with this power."""
        optimal = self._form if self.variant.symmetric else Variant().forms(self.unlensed, self.components)[0]
        return covariance(self._form, optimal, [[power, power]] * 2, self.components, self.lmax_phi)

    def _second_order(self, power: NDArray) -> NDArray:
        """K[P]: the power that a deflection scatters into the data's modes, less what it takes from them."""
        (legs,) = self._form
        power, zero = legs.left @ power @ legs.left, np.zeros_like(power)
        identity = np.broadcast_to(np.eye(len(self.components)), power.shape)
        plain = (Product(identity, identity, True),)
        gained = covariance(plain, plain, [[power, zero], [zero, legs.right]], self.components, self.lmax_phi)
        ell, big_l = np.arange(len(power))[:, None], np.arange(self.lmax_phi + 1)
        spins = np.array([0 if component == "t" else 2 for component in self.components])
        slopes = (2 * ell + 1) * (ell * (ell + 1) - spins**2) * np.diagonal(power @ legs.right, 0, 1, 2)
        return gained - big_l * (big_l + 1) / (8 * np.pi) * slopes.sum()

    @cached_property
    def _form(self) -> Form:
        return self.variant.forms(self.unlensed, self.components)[0]

    def _padded(self, matrix: NDArray) -> NDArray:
        return padded(matrix, len(self.unlensed) - 1)
