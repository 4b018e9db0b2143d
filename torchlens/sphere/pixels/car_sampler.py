"""Synthesis on a CAR map, through its two-dimensional pixel window."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import scipy.sparse
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from torchlens.errors import InputError
from torchlens.sphere.alm import orders
from torchlens.sphere.autograd import keeping_graphs
from torchlens.sphere.engines.base import Engine, without_tf32
from torchlens.sphere.grid import Grid
from torchlens.sphere.pixels.base import Sampler, check_window_spin, joined

if TYPE_CHECKING:
    from torchlens.sphere.pixels.car import Car

FILTER_ERROR = {"single": 1e-6, "double": 1e-10}
# Closer than this to the rings' Nyquist frequency the filter gets long, and extra rings are cheaper.
FILTER_BAND = 0.85 * np.pi


class CarSampler(Sampler):
    """The engine works on whole rings, north to south and eastwards; they are cut and turned to the map's.

    The pixel window is the mean over a pixel's range of longitude and of colatitude. The first is a
    factor on each m, and the second a short filter across rings.
    """

    pixels: "Car"

    def __init__(
        self, pixels: "Car", engine: Engine, lmax: int, pixel_window: bool, keep: NDArray[np.bool_] | None
    ) -> None:
        super().__init__(pixels, engine, lmax, np.arange(pixels.ny), keep)
        self._flips = [axis for axis, step in ((-2, pixels.dtheta), (-1, pixels.dphi)) if step < 0]
        self._stripes: dict[float, Tensor] = {}
        self._across_ring: Tensor | None = None
        theta, repeats = np.sort(pixels.theta[self.rings]), engine.patch.repeats
        if pixel_window:
            theta, matrix = _row_means(theta, abs(pixels.dtheta), lmax, FILTER_ERROR[engine.precision])
            self._mean, self._spread = _RowMixer(matrix, engine), _RowMixer(matrix.T.tocsr(), engine)
            by_order = engine.tensor(np.sinc(np.arange(lmax + 1) / pixels.nphi))
            self._across_ring = by_order[orders(lmax, engine.device, repeats)]
        # A ring past a pole is its mirror image turned by pi, where spins 0 and 2 keep their sign.
        theta = np.where(np.abs(theta - np.pi) < 1e-12, np.pi, (theta + np.pi) % (2 * np.pi) - np.pi)
        west = pixels.phi0 + min(pixels.dphi, 0) * (pixels.nx - 1)
        phi0 = (west + np.pi * (theta < 0)) % (2 * np.pi)
        weights = np.sin(np.abs(theta)) * abs(pixels.dtheta * pixels.dphi)
        wedges = repeats if pixels.nphi % repeats == 0 and pixels.nx * repeats <= pixels.nphi else 1
        self._nphi = pixels.nphi // wedges
        grid = Grid(np.abs(theta), np.full(theta.size, self._nphi), phi0, weights, wedges)
        self._transform = engine.rings(grid, lmax)

    @keeping_graphs()
    def synthesis(self, alm: Tensor, spin: int = 0) -> Tensor:
        alm = self.engine.tensor(alm, complex=True)
        if alm.ndim < 2 or alm.shape[-1] != self._transform.n_alm:
            raise InputError(
                f"Alm need shape (..., c, {self._transform.n_alm}) here, not {tuple(alm.shape)}."
            )
        return self._in_batches(self._synthesis, alm, 2, spin)

    @keeping_graphs()
    def adjoint(self, maps: Tensor, spin: int = 0) -> Tensor:
        maps = self.engine.tensor(maps)
        self._check(maps)
        return self._in_batches(self._adjoint, maps, 3, spin)

    def _in_batches(
        self, apply: Callable[[Tensor, int], Tensor], values: Tensor, axes: int, spin: int
    ) -> Tensor:
        """Whole rings can be many times the size of a patch, so hold few of them at once."""
        if self._across_ring is not None:
            check_window_spin(spin)
        flat = values.reshape(-1, *values.shape[-axes:])
        each = 6 * self._transform.grid.npix * self.engine.real.itemsize
        result = joined([apply(flat[part], spin) for part in self.engine.batches(len(flat), each)], 0)
        return result.reshape(*values.shape[:-axes], *result.shape[1:])

    def _synthesis(self, alm: Tensor, spin: int) -> Tensor:
        if self._across_ring is not None:
            alm = alm * self._across_ring
        maps = self._transform.synthesis(alm, spin).unflatten(-1, (-1, self._nphi))
        maps = maps[..., : self.pixels.nx]
        if self._across_ring is not None:
            maps = self._mean(maps)
        return maps.flip(self._flips) if self._flips else maps.contiguous()

    def _adjoint(self, maps: Tensor, spin: int) -> Tensor:
        if self._flips:
            maps = maps.flip(self._flips)
        if self._across_ring is not None:
            maps = self._spread(maps)
        if self.pixels.nx < self._nphi:
            maps = pad(maps, (0, self._nphi - self.pixels.nx))
        alm = self._transform.adjoint(maps.flatten(-2), spin)
        return alm if self._across_ring is None else alm.mul_(self._across_ring)

    @without_tf32()
    def without_stripes(self, maps: Tensor, kx: float, ky: float) -> Tensor:
        """The modes are those of the whole map's FFT, however few of its rings are kept."""
        self._check(maps)
        if kx > 0:
            modes = torch.fft.rfft(maps)
            modes[..., : math.ceil(kx * self.pixels.extent[1] / (2 * np.pi))] = 0
            maps = torch.fft.irfft(modes, self.pixels.nx)
        if ky > 0:
            if ky not in self._stripes:
                self._stripes[ky] = self.engine.tensor(self._horizontal_stripes(ky))
            maps = maps - self._stripes[ky] @ (self._stripes[ky].T @ maps)
        return maps

    def _horizontal_stripes(self, ky: float) -> NDArray[np.float64]:
        """Orthonormal columns that span the waves with |l_y| < ky on the kept rings."""
        count = min(math.ceil(ky * self.pixels.extent[0] / (2 * np.pi)), self.pixels.ny)
        phase = 2 * np.pi * np.outer(self.rings, np.arange(count)) / self.pixels.ny
        basis, size, _ = np.linalg.svd(np.hstack([np.cos(phase), np.sin(phase)]), full_matrices=False)
        return basis[:, size > 1e-6 * size[0]]


class _RowMixer:
    """A sparse matrix times the rows of every plane, in one pass and never in reduced precision."""

    def __init__(self, matrix: scipy.sparse.csr_array, engine: Engine) -> None:
        self.columns = torch.tensor(matrix.indices, dtype=torch.int64, device=engine.device)
        self.starts = torch.tensor(matrix.indptr[:-1], dtype=torch.int64, device=engine.device)
        self.weights = engine.tensor(matrix.data)

    def __call__(self, maps: Tensor) -> Tensor:
        rows = maps.reshape(-1, maps.shape[-1])
        plane = torch.arange(len(rows) // maps.shape[-2], device=maps.device)[:, None]
        mixed = embedding_bag(
            (self.columns + plane * maps.shape[-2]).ravel(),
            rows.contiguous(),
            (self.starts + plane * len(self.columns)).ravel(),
            mode="sum",
            per_sample_weights=self.weights.repeat(len(plane)),
        )
        return mixed.view(*maps.shape[:-2], -1, maps.shape[-1])


def _row_means(
    theta: NDArray[np.float64], height: float, lmax: int, error: float
) -> tuple[NDArray[np.float64], scipy.sparse.csr_array]:
    """Colatitudes of rings, and the matrix that takes them to the means over rows centred on `theta`."""
    per_row = math.ceil(lmax * height / FILTER_BAND)
    step = height / per_row
    taps = _box_filter(per_row, lmax * step, error)
    centres = np.rint((theta - theta[0]) / step).astype(int)
    needed, columns = np.unique(centres[:, None] + np.arange(taps.size) - taps.size // 2, return_inverse=True)
    starts = taps.size * np.arange(theta.size + 1)
    matrix = scipy.sparse.csr_array((np.tile(taps, theta.size), columns.ravel(), starts))
    return theta[0] + step * needed, matrix


def _box_filter(width: int, band: float, error: float) -> NDArray[np.float64]:
    """The shortest even filter that is the mean over `width` samples, for frequencies up to `band`."""
    frequency = band * np.cos(np.linspace(0, np.pi / 2, 400))
    wanted = np.sinc(frequency * width / (2 * np.pi))
    for reach in range(1, 200):
        waves = np.cos(np.outer(frequency, np.arange(reach + 1)))
        half = np.linalg.lstsq(waves, wanted)[0]
        if np.abs(waves @ half - wanted).max() < error:
            break
    return np.concatenate([half[:0:-1] / 2, half[:1], half[1:] / 2])
