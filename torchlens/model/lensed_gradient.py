"""C^{T grad T}, with which a lensed temperature sky responds to one more mode (Lewis et al. 2011)."""

import numpy as np
from numpy.polynomial.chebyshev import chebfit, chebval
from numpy.polynomial.polynomial import polyval
from numpy.typing import NDArray

from torchlens.model.partial_lensing import NODES, PartialLensing


class LensedGradient(PartialLensing):
    """The partial lensing of TT alone."""

    def __init__(self, tt: NDArray, phi: NDArray, lmax: int) -> None:
        super().__init__({"tt": tt}, phi, "t", lmax)
        ell = np.arange(tt.size)
        self._ladder = np.sqrt(ell * (ell + 1.0))
        self._slopes = self._expand(tt * self._ladder, 0, 1)

    def gradient(self, phi: NDArray) -> NDArray:
        """The spectrum of the lensed T with its unlensed gradient, deflected."""
        variance, anisotropy = self._deflection(phi)
        shares = chebval(2 * variance / self._widest - 1, chebfit(NODES, np.eye(NODES.size), NODES.size - 1))
        series = polyval(anisotropy, (shares * self._slopes).sum(1), tensor=False)
        return self._angles.spectrum(series, 0, 1, self._lmax) / np.maximum(self._ladder[: self._lmax + 1], 1)
