"""HEALPix in RING order, and its pixel window."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from torchlens.errors import InputError
from torchlens.sphere.alm import almxfl
from torchlens.sphere.autograd import keeping_graphs
from torchlens.sphere.engines.base import Engine
from torchlens.sphere.grid import Grid
from torchlens.sphere.pixels.base import Pixels, Sampler, check_window_spin

# Enough terms, and Gauss nodes along a pixel's side, for a window up to l = WINDOW_REACH nside.
WINDOW_REACH, TERMS, NODES = 10, 36, 10
# Finer grids have the same pixel shapes, up to terms in 1 / nside that these three determine.
COARSE_NSIDES = (8, 16, 32)


@dataclass(frozen=True, repr=False)
class Healpix(Pixels):
    nside: int

    def __post_init__(self) -> None:
        if self.nside < 1 or self.nside != int(self.nside):
            raise InputError(f"nside must be a positive integer, not {self.nside}.")
        object.__setattr__(self, "nside", int(self.nside))

    def __repr__(self) -> str:
        return f"HEALPix nside {self.nside}"

    @property
    def shape(self) -> tuple[int, ...]:
        return (12 * self.nside**2,)

    @property
    def area(self) -> NDArray[np.float64]:
        return np.array([4 * np.pi / self.shape[0]])

    @property
    def lmax(self) -> int:
        return 3 * self.nside - 1

    def angles(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        return Grid.healpix(self.nside).angles()

    def footprint(self, seen: NDArray[np.bool_]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        grid, count = Grid.healpix(self.nside), 8 * self.nside
        rings, longitudes = (
            np.flatnonzero(np.logical_or.reduceat(seen, grid.ringstart)),
            np.zeros(count, bool),
        )
        for start, nphi, phi0 in zip(grid.ringstart[rings], grid.nphi[rings], grid.phi0[rings], strict=True):
            turns = phi0 / (2 * np.pi) + np.flatnonzero(seen[start : start + nphi]) / nphi
            longitudes[np.rint(count * turns).astype(int) % count] = True
        return grid.theta[rings], np.linspace(0, 2 * np.pi, count, endpoint=False)[longitudes]

    def window(self, lmax: int, spin: int = 0) -> NDArray[np.float64]:
        """The root of the mean of `d^l_ss` over the pairs of points that share a pixel.

        With t = sin^2(separation / 2), `d^l_ss = (1 - t)^s 2F1(s - l, s + l + 1; 1; t)`, so all l
        follow from the moments of t.
        """
        check_window_spin(spin)
        if lmax > WINDOW_REACH * self.nside:
            raise InputError(f"{self} is too coarse for a pixel window up to l = {lmax}. Use a larger nside.")
        ell = np.arange(lmax + 1.0)
        term, power = 1.0 * (ell >= spin), np.zeros(lmax + 1)
        for k, moment in enumerate(_moments(self.nside)[spin // 2]):
            power += moment * term
            term *= (spin + k - ell) * (spin + k + ell + 1) / ((k + 1) * self.nside) ** 2
        return np.sqrt(power)

    def sampler(
        self, engine: Engine, lmax: int, pixel_window: bool, keep: NDArray[np.bool_] | None = None
    ) -> Sampler:
        return HealpixSampler(self, engine, lmax, pixel_window, keep)


class HealpixSampler(Sampler):
    def __init__(
        self, pixels: Healpix, engine: Engine, lmax: int, pixel_window: bool, keep: NDArray[np.bool_] | None
    ) -> None:
        grid = Grid.healpix(pixels.nside)
        super().__init__(pixels, engine, lmax, grid.ringstart, keep)
        self._transform = engine.rings(grid if self.shape == pixels.shape else grid.select(self.rings), lmax)
        self._windows = {spin: engine.tensor(pixels.window(lmax, spin)) for spin in (0, 2) if pixel_window}

    @keeping_graphs()
    def synthesis(self, alm: Tensor, spin: int = 0) -> Tensor:
        return self._transform.synthesis(self._smoothed(self.engine.tensor(alm, complex=True), spin), spin)

    def adjoint(self, maps: Tensor, spin: int = 0) -> Tensor:
        return self._smoothed(self._transform.adjoint(maps, spin), spin)

    def _smoothed(self, alm: Tensor, spin: int) -> Tensor:
        if not self._windows:
            return alm
        check_window_spin(spin)
        return almxfl(alm, self._windows[spin])


@cache
def _moments(nside: int) -> NDArray[np.float64]:
    """The means of `(1 - t)^s (t nside^2)^k` over pairs of points in a pixel, for s = 0 and 2."""
    if nside > max(COARSE_NSIDES):
        known = np.array([_moments(coarse)[0] for coarse in COARSE_NSIDES])
        plain = np.polyval(np.polyfit(1 / np.array(COARSE_NSIDES), known, 2), 1 / nside)
    else:
        scaled, weights = _separations(nside)
        plain = np.empty(TERMS)
        for k in range(TERMS):
            plain[k] = weights.sum()
            weights *= scaled
    padded = np.append(plain, [0, 0])
    return np.array([plain, plain - 2 * padded[1:-1] / nside**2 + padded[2:] / nside**4])


def _separations(nside: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """`t nside^2` and the quadrature weights of pairs of points, in one pixel of every shape.

    A pixel is a square standing on its corner in the equal-area plane of `ring`, counted from the
    pole, and `offset`, in half pixels from the central meridian of a quadrant.
    """
    cap = [(i, j, 2 if j else 1) for i in range(1, nside + 1) for j in range(i - 1, -1, -2)]
    belt = [(i, 0, nside if i < 2 * nside else nside / 2) for i in range(nside + 1, 2 * nside + 1)]
    centre_ring, centre_offset, copies = np.array(cap + belt).T[..., None]
    nodes, node_weights = np.polynomial.legendre.leggauss(NODES)
    ring = centre_ring + np.add.outer(nodes, nodes).ravel() / 2
    offset = centre_offset + np.subtract.outer(nodes, nodes).ravel() / 2
    z = np.where(ring < nside, 1 - (ring / nside) ** 2 / 3, (4 - 2 * ring / nside) / 3)
    xy = np.sqrt(1 - z**2) * np.exp(0.25j * np.pi * offset / np.minimum(ring, nside))
    a, b = np.triu_indices(NODES**2)
    chord_squared = np.abs(xy[:, a] - xy[:, b]) ** 2 + (z[:, a] - z[:, b]) ** 2
    point_weights = np.outer(node_weights, node_weights).ravel()
    weights = copies * point_weights[a] * point_weights[b] * np.where(a == b, 1, 2)
    return chord_squared * nside**2 / 4, weights / weights.sum()
