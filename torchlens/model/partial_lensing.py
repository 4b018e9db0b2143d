"""CMB spectra lensed by a given potential spectrum, by the correlation-function method.

    xi_st(b) = sum_l (2l+1)/4pi C_l exp(-x sigma^2(b)) sum_n I_n(x C_2(b)) d^l_{s+n, t-n}(b),   x = l(l+1)/2

to second order in the anisotropic part C_2 of the deflection's covariance (Challinor and Lewis 2005).
"""

import numpy as np
from numpy.typing import NDArray
from scipy.interpolate import BarycentricInterpolator

from torchlens.model.theory import Spectra
from torchlens.sphere.wigner import Angles

# The Gaussian is interpolated in sigma^2, which separates l from the angle and leaves Wigner transforms.
NODES = 10
# n, the power of x C_2, and its coefficient in I_n.
BESSEL_TERMS = ((0, 0, 1.0), (0, 2, 1 / 4), (1, 1, 1 / 2), (-1, 1, 1 / 2), (2, 2, 1 / 8), (-2, 2, 1 / 8))


def lensed_spectra(unlensed: Spectra, phi: NDArray, components: str, lmax: int) -> dict[str, NDArray]:
    """The spectra among the components up to lmax. The inputs should reach well past it."""
    top = unlensed["tt"].size - 1
    angles = Angles(top + lmax + phi.size // 2)
    big_l, ell = np.arange(phi.size), np.arange(top + 1)
    deflection, x = big_l * (big_l + 1) * phi, ell * (ell + 1) / 2
    variance = (2 * big_l + 1) @ deflection / (4 * np.pi) - angles.correlation(deflection, 1, 1)
    anisotropy = angles.correlation(deflection, 1, -1)
    nodes = max(variance.max(), 1e-30) * (1 - np.cos(np.linspace(0, np.pi, NODES))) / 2
    shares = BarycentricInterpolator(nodes, np.eye(NODES))(variance).T

    def lens(cl: NDArray, s: int, t: int) -> NDArray:
        xi = np.zeros_like(variance)
        for n, order, coefficient in BESSEL_TERMS:
            terms = [angles.correlation(cl * x**order * np.exp(-x * node), s + n, t - n) for node in nodes]
            xi += coefficient * anisotropy**order * (shares * terms).sum(0)
        return angles.spectrum(xi, s, t, lmax)

    lensed = {}
    if "t" in components:
        lensed["tt"] = lens(unlensed["tt"], 0, 0)
    if "e" in components:
        plus, minus = (
            lens(unlensed["ee"] + unlensed["bb"], 2, 2),
            lens(unlensed["ee"] - unlensed["bb"], 2, -2),
        )
        lensed |= {"ee": (plus + minus) / 2, "bb": (plus - minus) / 2}
    if components == "teb":
        lensed["te"] = lens(unlensed["te"], 2, 0)
    return lensed
