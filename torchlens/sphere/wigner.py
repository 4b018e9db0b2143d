"""Wigner d transforms between spectra and correlation functions, on Gauss-Legendre angles."""

import ducc0
import numpy as np
from numpy.typing import NDArray


class Angles:
    """Separations on which products of total degree up to `degree` are integrated exactly."""

    def __init__(self, degree: int) -> None:
        count = degree // 2 + 1
        self.theta = ducc0.misc.GL_thetas(count)
        self.weights = ducc0.misc.GL_weights(count, 1)  # with the 2 pi of the azimuth

    def correlation(self, spectrum: NDArray, s: int, t: int) -> NDArray:
        """`sum_l (2l+1)/4pi C_l d^l_st(theta)`."""
        lmax = spectrum.size - 1
        if max(abs(s), abs(t)) > lmax or not spectrum.any():
            return np.zeros_like(self.theta)
        mixing = _mixing(s, t)
        alm = np.zeros((mixing.size, lmax + 1), complex)
        alm[0] = spectrum * _norm(lmax)
        return (mixing @ ducc0.sht.alm2leg(alm=alm, **self._options(lmax, s, t))[..., 0]).real

    def spectrum(self, correlation: NDArray, s: int, t: int, lmax: int) -> NDArray:
        """`2 pi int xi(theta) d^l_st(theta) dcos(theta)`: the inverse of `correlation`."""
        leg = np.outer(_mixing(s, t).conj(), correlation * self.weights)[..., None]
        alm = np.zeros((len(leg), lmax + 1), complex)
        ducc0.sht.leg2alm(leg=leg, alm=alm, **self._options(lmax, s, t))
        return alm[0].real / _norm(lmax)

    def _options(self, lmax: int, s: int, t: int) -> dict:
        order, start = np.array([abs(s)], np.uint64), np.zeros(1, np.uint64)
        return {"lmax": lmax, "theta": self.theta, "spin": abs(t), "mval": order, "mstart": start}


def _norm(lmax: int) -> NDArray:
    return np.sqrt((2 * np.arange(lmax + 1) + 1) / (4 * np.pi))


def _mixing(s: int, t: int) -> NDArray:
    """The combination of ducc0's maps at m = |s| and spin |t| that is d_st."""
    sign = 1.0
    if s < 0:
        sign, t = (-1.0) ** (s - t), -t
    if t == 0:
        return np.array([sign], complex)
    return -sign * (np.array([1, -1j]) if t > 0 else (-1.0) ** t * np.array([1, 1j]))
