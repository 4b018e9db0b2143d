"""CMB spectra lensed by a given potential spectrum, by the correlation-function method.

    xi_st(b) = sum_l (2l+1)/4pi C_l exp(-x sigma^2(b)) sum_n I_n(x C_2(b)) d^l_{s+n, t-n}(b),   x = l(l+1)/2

to second order in the anisotropic part C_2 of the deflection's covariance (Challinor and Lewis 2005).
"""

from collections import defaultdict

import numpy as np
from numpy.polynomial.chebyshev import chebfit, chebpts2, chebval
from numpy.polynomial.polynomial import polyval
from numpy.typing import NDArray

from torchlens.model.theory import Spectra
from torchlens.sphere.wigner import Angles

# The Gaussian is interpolated in sigma^2, which separates l from the angle and leaves Wigner transforms.
NODES = chebpts2(10)
# n, the power of x C_2, and its coefficient in I_n.
BESSEL_TERMS = ((0, 0, 1.0), (0, 2, 1 / 4), (1, 1, 1 / 2), (-1, 1, 1 / 2), (2, 2, 1 / 8), (-2, 2, 1 / 8))


class PartialLensing:
    """Lenses one sky by any spectra of the potential and the curl whose sum is nowhere above `phi`.

    The transforms of the unlensed spectra, which are nearly all the work, are done once.
    The spectra among the components are returned up to lmax, and the inputs should reach well past it.
    """

    def __init__(self, unlensed: Spectra, phi: NDArray, components: str, lmax: int) -> None:
        self._lmax = lmax
        self._angles = Angles(unlensed["tt"].size - 1 + lmax + phi.size // 2)
        variance, _ = self._deflection(phi)
        self._widest = max(variance.max(), 1e-30)
        spectra = {}
        if "t" in components:
            spectra[0, 0] = unlensed["tt"]
        if "e" in components:
            spectra[2, 2], spectra[2, -2] = unlensed["ee"] + unlensed["bb"], unlensed["ee"] - unlensed["bb"]
        if components == "teb":
            spectra[2, 0] = unlensed["te"]
        self._series = {spins: self._expand(cl, *spins) for spins, cl in spectra.items()}

    def __call__(self, phi: NDArray, curl: NDArray | None = None) -> dict[str, NDArray]:
        variance, anisotropy = self._deflection(phi)
        if curl is not None:  # it deflects across its wave vector, not along it
            more, turned = self._deflection(curl)
            variance, anisotropy = variance + more, anisotropy - turned
        shares = chebval(2 * variance / self._widest - 1, chebfit(NODES, np.eye(NODES.size), NODES.size - 1))
        found = {
            spins: self._angles.spectrum(
                polyval(anisotropy, (shares * series).sum(1), tensor=False), *spins, self._lmax
            )
            for spins, series in self._series.items()
        }
        lensed = {pair: found[spins] for pair, spins in (("tt", (0, 0)), ("te", (2, 0))) if spins in found}
        if (2, 2) in found:
            lensed |= {"ee": (found[2, 2] + found[2, -2]) / 2, "bb": (found[2, 2] - found[2, -2]) / 2}
        return lensed

    def _deflection(self, phi: NDArray) -> tuple[NDArray, NDArray]:
        """sigma^2 and C_2 at each angle."""
        big_l = np.arange(phi.size)
        power = big_l * (big_l + 1) * phi
        variance = (2 * big_l + 1) @ power / (4 * np.pi) - self._angles.correlation(power, 1, 1)
        return variance, self._angles.correlation(power, 1, -1)

    def _expand(self, cl: NDArray, s: int, t: int) -> NDArray:
        """The factors of 1, C_2 and C_2^2 in xi_st, for sigma^2 at each node: `(3, nodes, angles)`."""
        ell = np.arange(cl.size)
        x = ell * (ell + 1) / 2
        terms = defaultdict[tuple[int, int], float](float)
        for n, order, coefficient in BESSEL_TERMS:
            terms[abs(n) if s == t else n, order] += coefficient  # d_{s+n, s-n} is even in n
        series = np.zeros((3, NODES.size, self._angles.theta.size))
        for (n, order), coefficient in terms.items():
            for row, node in zip(series[order], self._widest * (NODES + 1) / 2, strict=True):
                row += coefficient * self._angles.correlation(cl * x**order * np.exp(-x * node), s + n, t - n)
        return series
