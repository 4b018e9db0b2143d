"""Which products of the filtered fields an estimator takes, and which contaminants it projects out.

Every estimator is a sum of products of two legs. Matrices have shape `(lmax + 1, c, c)`.
"""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

FIELD_PAIRS = ("TT", "TE", "EE", "TB", "EB")
CONTAMINANTS = ("sources", "profile", "mask")


@dataclass(frozen=True, eq=False)
class Product:
    """`(left r) grad(right r)` of the inverse-variance-filtered data r; or the same with no gradient."""

    left: NDArray
    right: NDArray  # acts on the cleaned splits, if there are any
    gradient: bool


Form = tuple[Product, ...]


@dataclass(frozen=True, eq=False)
class Variant:
    field_pair: str | None = None
    gradient_lmax: int | None = None
    harden: tuple[str, ...] = ()
    profile: NDArray | None = field(default=None, repr=False)

    @property
    def symmetric(self) -> bool:
        """Whether the weights are how the sky responds to lensing, so that the variance is the response."""
        return self.field_pair is None and self.gradient_lmax is None

    def forms(self, weights: NDArray, components: str) -> list[Form]:
        """The estimator of lensing, and then that of each contaminant, for a sky with these spectra."""
        identity = np.broadcast_to(np.eye(len(components)), weights.shape)

        def only(component: str) -> NDArray:
            return identity * np.array([component.lower() == name for name in components])

        legs = [(identity, weights)]
        if (pair := self.field_pair) is not None:
            orders = [(pair[1], pair[0])] + [(pair[0], pair[1])] * (pair == "TE")
            legs = [(only(a), weights @ only(b)) for a, b in orders]
        cut = self.cut(len(weights) - 1)[:, None, None]
        forms = [tuple(Product(left, cut * right, True) for left, right in legs)]
        for name in self.harden:
            if name == "mask":
                forms.append(tuple(Product(left, right, False) for left, right in legs))
            else:
                shape = self.profile if name == "profile" and self.profile is not None else np.ones(len(cut))
                leg = shape[: len(cut), None, None] * only("t")
                forms.append((Product(leg, leg, False),))
        return forms

    def causes(self, weights: NDArray, components: str) -> list[Form]:
        """How lensing and each contaminant couple the modes of the sky."""
        if self.field_pair is not None and "B" in self.field_pair:  # by convention, B is not lensed again
            weights = weights * np.array([name != "b" for name in components])
        return Variant(harden=self.harden, profile=self.profile).forms(weights, components)

    def cut(self, lmax: int) -> NDArray:
        """1 at the multipoles of the gradient leg, and 0 above."""
        return (np.arange(lmax + 1) <= (self.gradient_lmax or lmax)).astype(float)
