"""Grids of rings of constant latitude, each with evenly spaced pixels."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import ducc0
import numpy as np
from numpy.typing import NDArray

from torchlens.errors import InputError

# Few distinct ring lengths keep nearly all the saving of a thinned grid and let its FFTs be batched.
RING_LENGTHS = 8


@dataclass(frozen=True, eq=False)
class Grid:
    """Rings stored one after another; pixel j of a ring lies at longitude phi0 + 2 pi j / nphi.

    Rings may come in any order and need not be symmetric about the equator. `weights` is the
    quadrature weight of one pixel of each ring. Grids compare by identity, so that engines can keep
    their tables for one.

    With `wedges` = K, the pixels of a ring are K times closer and so cover only 1 / K of it.
    """

    theta: NDArray[np.float64]
    nphi: NDArray[np.int64]
    phi0: NDArray[np.float64]
    weights: NDArray[np.float64]
    wedges: int = 1

    @cached_property
    def ringstart(self) -> NDArray[np.int64]:
        return np.cumsum(self.nphi) - self.nphi

    @cached_property
    def npix(self) -> int:
        return int(self.nphi.sum())

    def select(self, rings: NDArray) -> "Grid":
        """The grid of some of the rings, by index or boolean mask."""
        return Grid(self.theta[rings], self.nphi[rings], self.phi0[rings], self.weights[rings], self.wedges)

    def angles(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Colatitude and longitude of every pixel."""
        ring = np.repeat(np.arange(self.theta.size), self.nphi)
        step = np.arange(self.npix) - self.ringstart[ring]
        return self.theta[ring], self.phi0[ring] + 2 * np.pi * step / (self.wedges * self.nphi[ring])

    @staticmethod
    @lru_cache(maxsize=16)
    def gauss_legendre(lmax: int, thinned: bool = False) -> "Grid":
        """lmax + 1 rings that integrate the product of two fields of band limit lmax exactly.

        A thinned grid has shorter rings towards the poles, where high m have no support.
        """
        if lmax < 1:
            raise InputError(f"A Gauss-Legendre grid needs lmax >= 1, not {lmax}.")
        theta = ducc0.misc.GL_thetas(lmax + 1)
        mmax = np.full(lmax + 1, float(lmax))
        if thinned:
            # Past the turning point m = l sin(theta) the harmonics decay over l^(1/3) orders.
            needed = lmax * np.sin(theta) + 10 * lmax ** (1 / 3) + 4
            step = lmax / RING_LENGTHS
            mmax = np.minimum(np.ceil(needed / step) * step, lmax)
        nphi = np.array([ducc0.fft.good_size(2 * int(m) + 1, True) for m in mmax])
        weights = ducc0.misc.GL_weights(lmax + 1, 1) / nphi
        return Grid(theta, nphi, np.zeros(lmax + 1), weights)

    @staticmethod
    @lru_cache(maxsize=16)
    def healpix(nside: int) -> "Grid":
        """HEALPix in RING order. Its weights are the pixel area, which is no exact quadrature."""
        if nside < 1:
            raise InputError(f"nside must be at least 1, not {nside}.")
        rings = ducc0.healpix.Healpix_Base(nside, "RING").sht_info()
        weights = np.full(rings["theta"].size, np.pi / (3 * nside**2))
        return Grid(rings["theta"], rings["nphi"].astype(np.int64), rings["phi0"], weights)
