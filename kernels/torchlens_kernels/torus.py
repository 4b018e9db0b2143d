"""From the modes on equiangular rings to an oversampled grid that is ready for interpolation.

Continued over the poles, `F_m(-theta) = (-1)^(m+s) F_m(theta)` is a Fourier series in theta. Two
neighbouring orders have opposite parities, so they share one line through the FFTs in theta. Those of
a sky that repeats an even number of times do not, and have a line each.
"""

import math

import numpy as np
import torch
from torch import Tensor

from torchlens_kernels.points import WINDOWS, FineGrid
from torchlens_kernels.recurrence import padded_rings, signed_orders
from torchlens_kernels.rings import fast_length, mirror_pairs
from torchlens_kernels.separable import Separable, Sparse

OVERSAMPLING = 1.5


def equiangular(reach: int) -> np.ndarray:
    """Colatitudes that determine a field of this band limit in theta. None is a pole."""
    count = fast_length(reach + 1)
    return (np.arange(count) + 0.5) * np.pi / count


def fine_grid(lmax: int, reach: int, span: tuple[float, float], repeats: int, dtype: torch.dtype) -> FineGrid:
    """Rows over a span of colatitude with a margin, and columns: an even number of the spreading's tiles."""
    window = WINDOWS[dtype]

    def tiled(least: float) -> int:
        return 2 * window.tile * fast_length(least / (2 * window.tile))

    circle = tiled(max(OVERSAMPLING * (2 * lmax + 1), 2 * reach + 1))
    top, bottom = (math.floor(theta / (2 * np.pi) * circle) for theta in span)
    columns = tiled(OVERSAMPLING * (2 * (lmax // repeats) + 1))
    return FineGrid(circle, top, bottom - top + window.width, columns, repeats)


class Torus:
    """For the field itself, or for its covariant derivative along "theta" or "phi".

    The field is multiplied by `taper` on the rings of `equiangular(reach)`, and has modes only where that is
    not zero. `reach` is the band limit of the product in theta.
    """

    def __init__(
        self,
        lmax: int,
        reach: int,
        taper: np.ndarray,
        grid: FineGrid,
        spin: int,
        derivative: str | None,
        like: Tensor,
    ) -> None:
        real, rings = like.dtype.to_real(), np.flatnonzero(taper)
        window, theta = WINDOWS[real], equiangular(reach)
        north, slots = mirror_pairs(theta[rings], real)
        m = signed_orders(np.arange(0, lmax + 1, grid.repeats), spin)
        mode = m // grid.repeats
        line = (mode - mode.min()) // (1 + grid.repeats % 2)
        n_lines, coarse = int(line.max()) + 1, 2 * theta.size
        height, fine, columns = grid.height, grid.circle, grid.columns
        circle, places = np.append(theta[rings], -theta[rings]), np.append(rings, coarse - 1 - rings)
        slots, row = np.tile(slots, 2), grid.top + np.arange(height) - window.margin

        doubling = []
        for parity in (1, -1):
            at = np.flatnonzero((m + spin) % 2 == (parity < 0))
            sign = np.where(circle > 0, 1.0, parity) * np.tile(taper[rings], 2)
            factors = [(np.ones(at.size), sign)]
            if derivative == "phi":  # i (m + s cos) / sin
                factors = [
                    (1j * m[at], sign / np.sin(circle)),
                    (np.full(at.size, 1j * spin), sign / np.tan(circle)),
                ]
            doubling += [(Sparse(line[at], at, a), Sparse(places, slots, b)) for a, b in factors]
        half = 0.5 * np.exp(-2j * np.pi * mode * window.margin / columns) / window.spectrum(mode / columns)
        mirrored = half * (-1.0) ** (m + spin + bool(derivative))
        splitting = [
            (Sparse(np.arange(height), rows % fine, np.ones(height)), Sparse(mode % columns, line, weights))
            for rows, weights in ((row, half), (-row, mirrored))
        ]
        k = np.arange(-reach, reach + 1)
        gain = np.exp(-1j * k * theta[0]) / (coarse * window.spectrum(k / fine))
        padding = (
            Sparse(np.arange(n_lines), np.arange(n_lines), np.ones(n_lines)),
            Sparse(k % fine, k % coarse, 1j * k * gain if derivative == "theta" else gain),
        )
        self.stages = [
            Separable(doubling, (m.size, 2 * padded_rings(north.size, real)), (n_lines, coarse), like),
            Separable([padding], (n_lines, coarse), (n_lines, fine), like),
            Separable(splitting, (n_lines, fine), (height, columns), like, transposed=True),
        ]
        self.adjoints = [stage.adjoint() for stage in self.stages]

    def synthesis(self, values: Tensor) -> Tensor:
        for stage, forward in zip(self.stages, (True, False, False), strict=True):
            values = stage(values)
            values = _fourier(values, forward)
        return values.contiguous()

    def adjoint(self, values: Tensor) -> Tensor:
        for stage, forward in zip(self.adjoints[::-1], (True, True, False), strict=True):
            values = _fourier(values, forward)
            values = stage(values)
        return values


def _fourier(values: Tensor, forward: bool) -> Tensor:
    """Unnormalised, so that each direction is the other's adjoint."""
    return torch.fft.fft(values) if forward else torch.fft.ifft(values, norm="forward")
