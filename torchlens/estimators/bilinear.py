"""The gradient at one fixed deflection, as a bilinear form in the data."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from torchlens.model.fields import Lensing, diagonal, multiply
from torchlens.model.wiener import Filtered, WienerFilter
from torchlens.sphere import almxfl, resize


@dataclass(frozen=True, eq=False)
class Term:
    """The product of `left r` and `right x`, or its gradient, times `scale` at each L. None is 1."""

    left: NDArray | None = None
    right: NDArray | None = None
    gradient: bool = True
    scale: NDArray | None = None


@dataclass(frozen=True, eq=False)
class Bilinear:
    """`filter` is linear, so combinations of what it returns can go to `gradient` with no further solve."""

    wiener: WienerFilter
    lensing: Lensing
    lmax_phi: int
    amplification: float  # the error of the gradient over the residual of a solve
    terms: tuple[Term, ...]
    cleaned: WienerFilter | None = None  # of the splits in the gradient leg

    def filter(self, data: Tensor, error: float, start: Any = None) -> Filtered:
        """Filter a batch of `N^-1 d` until the gradient is off by about `error` times its own noise.

        Data that lack cleaned twins serve as their own.
        """
        tolerance = error / self.amplification
        if self.cleaned is None:
            return self.wiener.solve(data, self.lensing, tolerance, start)
        count, states = len(self.lensing.components), start or (None, None)
        own = self.wiener.solve(data[:, :count], self.lensing, tolerance, states[0])
        twins = self.cleaned.noise.reweighted(data[:, -count:], self.wiener.noise)
        leg = self.cleaned.solve(twins, self.lensing, tolerance, states[1])
        steps = np.add(own.steps, leg.steps).tolist()
        return replace(own, sky=leg.sky, state=(own.state, leg.state), steps=steps)

    def gradient(self, filtered: Filtered) -> Tensor:
        """In the potential and its curl: that of the first item less those of the others. Spoils them."""
        residual, lag = filtered.residual, filtered.lag
        for values in (residual, lag):
            if values is not None:
                values[1:].neg_()
        if lag is not None and self.lensing.phi is None:
            residual, lag = residual - resize(lag, self.lensing.lensed.lmax), None
        total = self._term(self.terms[0], residual, filtered.sky, lag)
        for term in self.terms[1:]:
            part = self._term(term, residual, filtered.sky, lag)
            total[: len(part)] += part
        return total

    def _term(self, term: Term, residual: Tensor, sky: Tensor, lag: Tensor | None) -> Tensor:
        lensing = self.lensing
        if term.right is not None:
            sky = multiply(term.right, sky)
        if term.left is not None:
            residual = multiply(term.left, residual)
            if lensing.phi is not None:
                # The leg must keep to its components on the unlensed sky too, or a rigid shift would count.
                others = np.outer(~term.left.any(axis=(0, 2)), np.ones(lensing.unlensed.lmax + 1))
                lag = multiply(diagonal(others), lensing.adjoint(residual, b_modes=False))
        if term.gradient:
            found = lensing.gradient(residual, sky, self.lmax_phi, lag)
        else:
            found = lensing.product(residual, sky, self.lmax_phi)[None]
        return found if term.scale is None else almxfl(found, term.scale)
