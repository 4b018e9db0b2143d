"""The gradient at one fixed deflection, as a bilinear form in the data."""

import math
from dataclasses import dataclass

from numpy.typing import NDArray
from torch import Tensor

from torchlens.model.fields import Lensing, multiply
from torchlens.model.wiener import Filtered, WienerFilter


@dataclass(frozen=True, eq=False)
class Bilinear:
    """`filter` is linear, so combinations of what it returns can go to `gradient` with no further solve."""

    wiener: WienerFilter
    lensing: Lensing
    lmax_phi: int
    deflection_variance: float  # of a mode, under the posterior
    reweighting: NDArray | None = None  # of the Wiener-filtered leg, at each l

    def filter(self, data: Tensor, error: float, start: Tensor | None = None) -> Filtered:
        """Filter a batch of `N^-1 d` until the gradient is off by about `error` posterior deviations."""
        tolerance = error / math.sqrt(self.deflection_variance * self.wiener.leverage / 2)
        return self.wiener.solve(data, self.lensing, tolerance, start)

    def gradient(self, filtered: Filtered) -> Tensor:
        """In the potential and its curl: that of the first item less those of the others. Spoils them."""
        for values in (filtered.residual, filtered.lag):
            if values is not None:
                values[1:].neg_()
        sky = filtered.sky if self.reweighting is None else multiply(self.reweighting, filtered.sky)
        return self.lensing.gradient(filtered.residual, sky, self.lmax_phi, filtered.lag)
