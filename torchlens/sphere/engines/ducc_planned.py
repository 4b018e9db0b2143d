"""Single-precision deflection on the CPU, planned once (Reinecke, Belkner and Carron 2023).

Synthesis has two stages. For a few orders m at a time, ducc0's Legendre sums on an equiangular grid
are deconvolved and oversampled in theta. Then, for one band of rings at a time, they are transformed
in phi and interpolated. So the oversampled map never exists whole, and polar bands, which have no
high orders, are short. In a sky that repeats K times, order m is mode m / K of a wedge.
"""

import math
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache

import ducc0
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchlens.sphere.engines import stencil
from torchlens.sphere.engines.base import Engine
from torchlens.sphere.engines.equiangular import Equiangular, fast_length
from torchlens.sphere.engines.stencil import HALO, OVERSAMPLING, TAPS, deconvolution
from torchlens.sphere.grid import Grid
from torchlens.sphere.patch import Zone
from torchlens.sphere.transform import Transform, n_components

ORDERS = 32  # in one Legendre call
ROWS = 64  # of a band, which shares TAPS - 1 with the next
HEIGHT = ROWS - TAPS + 1
BLOCK = 2**17  # points in one step of the plan


def _parallel(function: Callable, items: Iterable) -> list:
    threads = torch.get_num_threads()
    return list((map if threads == 1 else _pool(threads, os.getpid()).map)(function, items))


@lru_cache(maxsize=1)
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    """Kept, since on a small sky starting threads costs as much as the work. A forked child needs its own."""
    return ThreadPoolExecutor(threads)


@dataclass(frozen=True, eq=False)
class Band:
    """Some rows of the fine grid. Its legs are `(parity of the mode, planes, rows, mode // 2)`."""

    rows: slice
    nphi: int
    filter: NDArray[np.float32]  # for each mode that the band has

    def shape(self, planes: int) -> tuple[int, ...]:
        return 2, planes, self.rows.stop - self.rows.start, (len(self.filter) + 1) // 2

    def blank(self, planes: int) -> NDArray:
        """Values with their halo in phi. An odd number of cache lines to a row avoids conflicts."""
        return np.zeros((*self.shape(planes)[1:3], (self.nphi + TAPS + 15) // 32 * 32 + 16), np.float32)

    def synthesis(self, legs: NDArray) -> NDArray:
        values = self.blank(legs.shape[1])
        ring, modes = self._views(values)
        for parity in (0, 1):
            factor = self.filter[parity::2]
            np.multiply(legs[parity, ..., : len(factor)], factor, out=modes[..., parity::2])
        ring[..., 0] = modes[..., 0].real
        ducc0.fft.r2r_fftpack(ring, [2], real2hermitian=False, forward=False, out=ring)
        values[..., : HALO - 1] = ring[..., 1 - HALO :]
        values[..., HALO - 1 + self.nphi :][..., :HALO] = ring[..., :HALO]
        return values

    def adjoint(self, values: NDArray, legs: NDArray) -> None:
        ring, modes = self._views(values)
        ring[..., 1 - HALO :] += values[..., : HALO - 1]
        ring[..., :HALO] += values[..., HALO - 1 + self.nphi :][..., :HALO]
        ducc0.fft.r2r_fftpack(ring, [2], real2hermitian=True, forward=True, out=ring)
        modes[..., 0] = ring[..., 0].copy()
        for parity in (0, 1):
            factor = self.filter[parity::2]
            np.multiply(modes[..., parity::2], factor, out=legs[parity, ..., : len(factor)])
            legs[parity, ..., len(factor) :] = 0

    def _views(self, values: NDArray) -> tuple[NDArray, NDArray]:
        """The rings, and their modes: FFTPACK's order is a complex array less the imaginary part at m = 0."""
        modes = values[..., HALO - 2 :][..., : 2 * len(self.filter)].view(np.complex64)
        return values[..., HALO - 1 :][..., : self.nphi], modes


@lru_cache(maxsize=8)
def _layout(lmax: int, zone: Zone, repeats: int) -> tuple[Equiangular, list[Band]]:
    equiangular, bands = Equiangular(lmax, zone, repeats), []
    rings = equiangular.top + np.arange(-HALO, equiangular.fine + HALO)
    sines = np.abs(np.sin((rings + 0.5) * np.pi / equiangular.ntheta))
    for first in range(0, equiangular.fine + 1, HEIGHT):
        rows = slice(first, min(first + ROWS, len(sines)))
        # Past the turning point m = l sin(theta) the harmonics decay over l^(1/3) orders.
        mmax = min(lmax, int(lmax * sines[rows].max() + 6 * lmax ** (1 / 3) + 4)) // repeats
        nphi = fast_length(2 * OVERSAMPLING * mmax)
        bands.append(Band(rows, nphi, deconvolution(2 * np.pi / nphi * np.arange(mmax + 1)).astype("f4")))
    return equiangular, bands


class PlannedDeflection(Transform):
    @staticmethod
    def workspace(engine: Engine, grid: Grid, lmax: int) -> int:
        """Bytes of the points, of the legs of a gradient's four planes, and of each thread's arrays."""
        equiangular, bands = _layout(lmax, engine.zone(grid, lmax), engine.patch.repeats)
        legs = 8 * sum(math.prod(band.shape(4)) for band in bands)
        scratch = max(16 * ROWS * max(band.nphi for band in bands), 96 * ORDERS * equiangular.fine)
        return 13 * grid.npix + legs + torch.get_num_threads() * scratch

    def __init__(self, engine: Engine, grid: Grid, lmax: int, displacement: Tensor) -> None:
        super().__init__(engine, grid, lmax)
        self.equiangular, bands = _layout(lmax, engine.zone(grid, lmax, displacement), self.repeats)
        ntheta, top = self.equiangular.ntheta, self.equiangular.top
        self.points = stencil.Points(*(np.empty(grid.npix, kind) for kind in ("u4", "u4", "f4")))
        spacing = 2 * np.pi / (grid.wedges * grid.nphi)
        rings = np.stack([grid.theta, grid.phi0, grid.nphi, grid.ringstart, spacing], axis=1, dtype=float)
        blocks = np.split(rings, np.flatnonzero(np.diff(grid.ringstart // BLOCK)) + 1)
        shared = (displacement.contiguous().numpy(), self.points, self.repeats, ntheta, top, HEIGHT)
        runs = np.concatenate(_parallel(lambda block: stencil.deflect(block, *shared), blocks))
        runs = runs[np.argsort(runs[:, 0], kind="stable")]
        cuts = np.searchsorted(runs[:, 0], np.arange(1, len(bands)))
        self.windows = {
            band: stencil.Window(
                ntheta, band.nphi, top + band.rows.start, own[:, 1:].copy(), stencil.weight_table()
            )
            for band, own in zip(bands, np.split(runs, cuts), strict=True)
            if len(own)
        }
        # Orders of one parity share their symmetry in theta.
        orders = self.repeats * np.arange(max(len(band.filter) for band in self.windows))
        self.chunks = [
            orders[first + parity : first + 2 * ORDERS : 2]
            for first in range(0, len(orders), 2 * ORDERS)
            for parity in (0, 1)
            if first + parity < len(orders)
        ]

    def _synthesis(self, alm: Tensor, spin: int) -> Tensor:
        maps = np.empty((*alm.shape[:2], self.grid.npix), np.float32)
        legs = self._legs(alm.shape[1])
        for one, out in zip(alm.numpy(), maps, strict=True):
            self._to_legs(one, spin, legs)
            self._from_bands(legs, stencil.interpolate, spin, out)
        return torch.from_numpy(maps)

    def _gradient(self, alm: Tensor, maps: Tensor, spin: int) -> Tensor:
        total = np.full((2, self.grid.npix), 0, np.float32)
        return self._add_gradient(alm, maps, spin, torch.from_numpy(total))

    def _add_gradient(self, alm: Tensor, maps: Tensor, spin: int, total: Tensor) -> Tensor:
        """Both derivatives come from one Legendre stage, and are regular at the poles."""
        legs = self._legs(2 * alm.shape[1])
        for one, weight in zip(alm.numpy(), maps.numpy(), strict=True):
            self._to_legs(one, spin, legs, gradient=True)
            self._from_bands(legs, stencil.contract, spin, weight, total.numpy())
        return total

    def _adjoint(self, maps: Tensor, spin: int, curl: bool = True) -> Tensor:
        """Without `curl`, spin 2 leaves that component zero and takes half the Legendre sums."""
        alm = np.full((*maps.shape[:2], self.n_alm), 0, np.complex64)
        legs = self._legs(maps.shape[1])
        for one, out in zip(maps.numpy(), alm, strict=True):
            self._to_bands(one, spin, legs)
            self._from_legs(legs, spin, out if curl or spin != 2 else out[:1])
        return torch.from_numpy(alm)

    def _adjoint_without_curl(self, maps: Tensor, spin: int) -> Tensor:
        return (
            self._adjoint(maps, spin, curl=False) if spin == 2 else super()._adjoint_without_curl(maps, spin)
        )

    def _legs(self, planes: int) -> dict[Band, NDArray]:
        """Room for every band's legs, in one allocation so that it gets huge pages."""
        ends = np.cumsum([math.prod(band.shape(planes)) for band in self.windows])
        parts = np.split(np.empty(ends[-1], np.complex64), ends[:-1])
        return {
            band: part.reshape(band.shape(planes)) for band, part in zip(self.windows, parts, strict=True)
        }

    def _to_legs(self, alm: NDArray, spin: int, legs: dict[Band, NDArray], gradient: bool = False) -> None:
        rings, components = self.equiangular, len(alm)
        if spin == 2 and not alm[1].any():
            alm = alm[:1]

        def task(m: NDArray) -> None:
            coarse, odd = rings.legs(alm, m, spin), int(m[0] + spin) % 2
            fine = rings.blank(2 * components if gradient else components, m)
            if gradient:
                rings.refine(rings.eastward(coarse, m, spin), 1 - odd, fine[components:])
            rings.refine(coarse, odd, fine[:components], derivative=gradient)
            for shared, stored in _overlaps(fine, m // self.repeats, legs):
                stored[:] = shared

        _parallel(task, self.chunks)

    def _from_legs(self, legs: dict[Band, NDArray], spin: int, alm: NDArray) -> None:
        rings = self.equiangular

        def task(m: NDArray) -> None:
            fine = rings.blank(n_components(spin), m)
            for shared, stored in _overlaps(fine, m // self.repeats, legs):
                shared += stored
            rings.legs_adjoint(rings.coarsen(fine, int(m[0] + spin) % 2), m, spin, alm)

        _parallel(task, self.chunks)

    def _from_bands(self, legs: dict[Band, NDArray], kernel: Callable, spin: int, *maps: NDArray) -> None:
        def task(band: Band) -> None:
            kernel(band.synthesis(legs[band]), self.windows[band], self.points, spin, *maps)

        _parallel(task, legs)

    def _to_bands(self, maps: NDArray, spin: int, legs: dict[Band, NDArray]) -> None:
        def task(band: Band) -> None:
            values = band.blank(len(maps))
            stencil.spread(values, self.windows[band], self.points, spin, maps)
            band.adjoint(values, legs[band])

        _parallel(task, legs)


def _overlaps(fine: NDArray, m: NDArray, legs: dict[Band, NDArray]) -> Iterable[tuple[NDArray, NDArray]]:
    """Views of what a chunk of modes and each band have in common."""
    first, parity = divmod(int(m[0]), 2)
    for band, stored in legs.items():
        if first < stored.shape[3]:
            stored = stored[parity, :, :, first : first + len(m)]
            yield fine[:, band.rows, : stored.shape[2]], stored
