"""Interpolation from an oversampled equiangular grid with 8 x 8 taps, and its adjoint, in Numba.

Points are stored as 32-bit fractions of pi (colatitude) and of the sky's period in longitude, since float32
angles would cost 1e-3 in phase at l = 5000, and their rotation as tan(gamma / 2). The kernels work on
one band of the grid, `(planes, rows, columns)`, and on the runs of consecutive points that lie in it.
"""

from functools import cache
from typing import Any, NamedTuple

import numba
import numpy as np
from numpy.typing import NDArray
from scipy.special import spherical_in

from torchlens.sphere.engines.simd import LANES, fma, lane, load, multiply, splat, store, total

TAPS = LANES
HALO = TAPS // 2
OVERSAMPLING = 1.35
PIECE_BITS = 6  # the weights are quadratic on each of 64 pieces of a cell
ONE = 2**32

# Threads are the caller's: Numba's own pool would compete with torch's.
kernel = numba.njit(cache=True, nogil=True, error_model="numpy", fastmath={"contract"})
inline = numba.njit(forceinline=True, error_model="numpy", fastmath={"contract"})


class Points(NamedTuple):
    theta: NDArray[np.uint32]
    phi: NDArray[np.uint32]
    half_tangent: NDArray[np.float32]


class Window(NamedTuple):
    """Where a band lies in the grid, and which points it serves."""

    ntheta: int
    nphi: int
    first_row: int
    runs: NDArray[np.int64]  # start and stop of each
    weights: NDArray[np.float32]


def deconvolution(frequency: NDArray) -> NDArray[np.float64]:
    """The factor on a mode of so many radians per cell: one over a Kaiser-Bessel window's transform."""
    beta = 0.99 * np.pi * TAPS * (1 - 0.5 / OVERSAMPLING)
    return spherical_in(0, beta) / spherical_in(0, np.sqrt(beta**2 - (TAPS * frequency / 2) ** 2))


@cache
def weight_table() -> NDArray[np.float32]:
    """`(piece, power, tap)`: the weights that best reproduce the deconvolved modes, by least squares."""
    frequency = np.linspace(-1, 1, 101)[:, None] * np.pi / OVERSAMPLING
    modes = deconvolution(frequency) * np.exp(1j * frequency * (np.arange(TAPS) - HALO + 1))
    nodes = (1 + np.polynomial.chebyshev.chebpts1(3)) / 2
    fractions = (np.arange(2**PIECE_BITS)[:, None] + nodes).ravel() / 2**PIECE_BITS
    weights = np.linalg.lstsq(modes, np.exp(1j * frequency * fractions))[0].real.T.reshape(-1, 3, TAPS)
    return np.linalg.solve(np.vander(nodes, increasing=True), weights).astype(np.float32)


@inline
def _row(theta: int, ntheta: int) -> int:
    """The first tap's row, in fixed point. Rows lie at half cells, HALO of them beyond each pole."""
    return np.int64(theta) * ntheta + ONE // 2  # type: ignore[return-value]


@inline
def _angle(y: float, x: float) -> float:
    """arctan2, by its series for the small angles of lensing."""
    if abs(y) < 0.02 * x:
        t = y / x
        return t + t**3 * (t * t / 5 - 1 / 3)
    return np.arctan2(y, x)


@inline
def _geodesic(sin: float, cos: float, south: float, east: float) -> tuple[float, float, float]:
    """From a point with this sin and cos of theta: the changes in theta and phi, and tan(gamma / 2)."""
    square = south * south + east * east
    if square < 1e-4:
        sinc, versine = 1 - square / 6 * (1 - square / 20), 0.5 - square / 24
    else:
        length = np.sqrt(square)
        sinc, versine = np.sin(length) / length, (1 - np.cos(length)) / square
    along = 1 - square * versine
    x, y, z = along * sin + sinc * south * cos, sinc * east, along * cos - sinc * south * sin
    radius = np.sqrt(x * x + y * y)
    twist = sinc * cos - versine * south * sin
    real, imaginary = sin + twist * south, twist * east  # radius * exp(i gamma)
    half_tangent = imaginary / (radius + real + 1e-300) if real >= 0 else (radius - real) / imaginary
    polar = _angle(radius * cos - z * sin, radius * sin + z * cos)
    return polar, _angle(y, x), min(max(half_tangent, -1e15), 1e15)


@kernel
def deflect(
    rings: NDArray, displacement: NDArray, points: Points, repeats: int, ntheta: int, top: int, height: int
) -> NDArray:
    """Fill in the points of rings given as (theta, phi0, nphi, ringstart, spacing).

    Returns band, start and stop of each run of points, for bands of `height` rows from the row `top` on.
    """
    runs = np.empty((int(rings[:, 2].sum()), 3), np.int64)
    count = 0
    for ring in range(len(rings)):
        theta, phi0, nphi, start = rings[ring, 0], rings[ring, 1], int(rings[ring, 2]), int(rings[ring, 3])
        sin, cos, spacing, first_row = np.sin(theta), np.cos(theta), rings[ring, 4], -height
        for p in range(start, start + nphi):
            south, east = np.float64(displacement[0, p]), np.float64(displacement[1, p])
            polar, azimuthal, points.half_tangent[p] = _geodesic(sin, cos, south, east)
            points.theta[p] = min(np.rint(abs(theta + polar) * (ONE / np.pi)), ONE - 1)
            phi = phi0 + (p - start) * spacing + azimuthal
            points.phi[p] = np.int64(np.rint(phi * (repeats * ONE / (2 * np.pi)))) & (ONE - 1)
            row = (_row(points.theta[p], ntheta) >> 32) - top
            if not first_row <= row < first_row + height:
                runs[count, 0], runs[count, 1] = row // height, p
                first_row = row // height * height
                count += 1
            runs[count - 1, 2] = p + 1
    return runs[:count].copy()


@inline
def _weights(table: NDArray, position: int) -> Any:
    piece = ONE >> PIECE_BITS
    at = 3 * TAPS * ((position & (ONE - 1)) >> (32 - PIECE_BITS))
    x = splat(np.float32(position & (piece - 1)) * np.float32(1 / piece))
    return fma(fma(load(table, at + 2 * TAPS), x, load(table, at + TAPS)), x, load(table, at))


@inline
def _stencil(band: NDArray, window: Window, points: Points, p: int) -> tuple:
    """The offset of a point's first tap in a plane, and its weights down and across."""
    row, column = _row(points.theta[p], window.ntheta), np.int64(points.phi[p]) * window.nphi
    offset = ((row >> 32) - window.first_row) * band.shape[2] + (column >> 32)
    return offset, _weights(window.weights, row), _weights(window.weights, column)


@inline
def _gather(band: NDArray, plane: int, stencil: tuple) -> Any:
    offset, down, across = stencil
    offset += plane * band.shape[1] * band.shape[2]
    columns = multiply(splat(lane(down, 0)), load(band, offset))
    for tap in range(1, TAPS):
        columns = fma(splat(lane(down, tap)), load(band, offset + tap * band.shape[2]), columns)
    return total(multiply(columns, across))


@inline
def _scatter(band: NDArray, plane: int, stencil: tuple, value: Any) -> None:
    offset, down, across = stencil
    offset += plane * band.shape[1] * band.shape[2]
    columns = multiply(splat(value), across)
    for tap in range(TAPS):
        at = offset + tap * band.shape[2]
        store(band, at, fma(splat(lane(down, tap)), columns, load(band, at)))


@inline
def _rotated(real: Any, imaginary: Any, half_tangent: Any, spin: int) -> tuple:
    """A value times exp(i spin gamma)."""
    one = np.float32(1)
    sin = (half_tangent + half_tangent) / (one + half_tangent * half_tangent)
    cos = one - half_tangent * sin
    for _ in range(spin):
        real, imaginary = cos * real - sin * imaginary, sin * real + cos * imaginary
    return real, imaginary


@kernel
def interpolate(band: NDArray, window: Window, points: Points, spin: int, maps: NDArray) -> None:
    for run in range(len(window.runs)):
        for p in range(np.uint64(window.runs[run, 0]), np.uint64(window.runs[run, 1])):
            stencil = _stencil(band, window, points, p)
            real = _gather(band, 0, stencil)
            if spin:
                real, maps[1, p] = _rotated(real, _gather(band, 1, stencil), points.half_tangent[p], spin)
            maps[0, p] = real


@kernel
def spread(band: NDArray, window: Window, points: Points, spin: int, maps: NDArray) -> None:
    """Add the adjoint of `interpolate` to the band."""
    for run in range(len(window.runs)):
        for p in range(np.uint64(window.runs[run, 0]), np.uint64(window.runs[run, 1])):
            stencil = _stencil(band, window, points, p)
            real = maps[0, p]
            if spin:
                real, imaginary = _rotated(real, maps[1, p], -points.half_tangent[p], spin)
                _scatter(band, 1, stencil, imaginary)
            _scatter(band, 0, stencil, real)


@kernel
def contract(band: NDArray, window: Window, points: Points, spin: int, maps: NDArray, out: NDArray) -> None:
    """Add `maps . gradient` to out. The planes are the components' theta and then phi derivatives."""
    for run in range(len(window.runs)):
        for p in range(np.uint64(window.runs[run, 0]), np.uint64(window.runs[run, 1])):
            stencil = _stencil(band, window, points, p)
            if spin:
                real, imaginary = _rotated(maps[0, p], maps[1, p], -points.half_tangent[p], spin)
                south = real * _gather(band, 0, stencil) + imaginary * _gather(band, 1, stencil)
                east = real * _gather(band, 2, stencil) + imaginary * _gather(band, 3, stencil)
            else:
                south, east = maps[0, p] * _gather(band, 0, stencil), maps[0, p] * _gather(band, 1, stencil)
            south, east = _rotated(south, east, points.half_tangent[p], 1)
            out[0, p] += south
            out[1, p] += east
