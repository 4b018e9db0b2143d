"""Deflected points: their plan, interpolation from the oversampled grid, and its adjoint.

A point is a cell of the grid, `row << 16 | column`, and a fraction of a cell in each direction. It
reads the `width x width` values from its cell on, weighted by `2^(beta (sqrt(1 - z^2) - 1))`.
"""

# Kernels grow tuples at compile time, which mypy takes for a change of type.
# mypy: disable-error-code="assignment, misc"

import math
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from torchlens_kernels.launch import kernel, launch, tile, upload

PI = tl.constexpr(math.pi)


class Window(NamedTuple):
    width: int
    beta: float
    tile: int  # cells whose points are spread together: with the window, at most 32

    @property
    def margin(self) -> int:
        """By how many cells the grid starts before theta = 0 and phi = 0."""
        return self.width // 2 - 1

    def spectrum(self, cycles_per_cell: np.ndarray) -> np.ndarray:
        nodes, weights = np.polynomial.legendre.leggauss(96)
        z, root = np.sin(nodes * np.pi / 2), np.cos(nodes * np.pi / 2)
        profile = weights * root * np.exp2(self.beta * (root - 1)) * np.pi * self.width / 4
        return np.cos(np.pi * self.width * np.outer(cycles_per_cell, z)) @ profile


WINDOWS = {torch.float32: Window(8, 23.5, 24), torch.float64: Window(14, 41.125, 18)}


@triton.jit
def _angle(cos: tl.tensor, sin: tl.tensor) -> tl.tensor:
    """atan2 in float64, which the interpreter lacks: a guess good to 0.08, and a series for the rest."""
    guess = (1 - cos / (tl.abs(cos) + tl.abs(sin))) * (PI / 2)
    guess = tl.where(sin < 0, -guess, guess)
    c, s = tl.cos(guess), tl.sin(guess)
    tangent = (sin * c - cos * s) / (cos * c + sin * s)
    series = tangent * 0
    for k in tl.static_range(13, 0, -2):
        series = 1 / k - tangent * tangent * series
    return guess + tangent * series


@kernel
def _plan(
    cells: tl.tensor,
    tiles: tl.tensor,
    details: tl.tensor,
    displacement: tl.tensor,
    angles: tl.tensor,
    lengths: tl.tensor,
    starts: tl.tensor,
    n_rings: tl.int32,
    longest: tl.int32,
    npix: tl.int32,
    wedges: tl.int32,
    repeats: tl.int32,
    circle: tl.int32,
    top: tl.int32,
    last: tl.int32,
    fine: tl.int32,
    TILE: tl.constexpr,
    RINGS: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    """Move each pixel along its geodesic, in float64 and in the frame where it has phi = 0."""
    across = (longest + PIXELS - 1) // PIXELS
    thread = tl.arange(0, RINGS * PIXELS)
    ring = tl.program_id(0) // across * RINGS + thread // PIXELS
    step = tl.program_id(0) % across * PIXELS + thread % PIXELS
    nphi = tl.load(lengths + ring, ring < n_rings, 1)
    live = (ring < n_rings) & (step < nphi)
    pixel = tl.load(starts + ring, live, 0) + step
    sin, cos = tl.load(angles + 3 * ring, live, 1), tl.load(angles + 3 * ring + 1, live, 0)
    down = tl.load(displacement + pixel, live, 0).to(tl.float64)
    east = tl.load(displacement + npix + pixel, live, 0).to(tl.float64)

    half = tl.sqrt(down * down + east * east) / 2
    ratio = tl.where(half == 0, 1, tl.sin(half) / tl.where(half == 0, 1, half))
    sinc, versine = ratio * tl.cos(half), ratio * ratio / 2  # sin(a) / a and (1 - cos a) / a^2
    radial = 1 - 4 * half * half * versine
    x, y, z = radial * sin + sinc * down * cos, sinc * east, radial * cos - sinc * down * sin
    rho = tl.sqrt(x * x + y * y)
    at_pole = rho == 0
    x, y = tl.where(at_pole, 1, x / tl.where(at_pole, 1, rho)), y / tl.where(at_pole, 1, rho)
    # The new e_phi = (-y, x, 0), projected on the parallel transports of the old e_phi and e_theta.
    bend = versine * (east * x - down * cos * y) - sinc * sin * y
    cos_gamma, sin_gamma = x - east * bend, cos * y + down * bend

    row = _angle(z, rho) * circle / (2 * PI) - top
    turns = (tl.load(angles + 3 * ring + 2, live, 0) + _angle(x, y)) / (2 * PI)
    turns = (turns + step.to(tl.float64) / (nphi * wedges)) * repeats
    column = (turns - tl.floor(turns)) * fine
    # A NaN displacement must spoil its own pixel only, and stay inside the grid.
    i = tl.minimum(tl.maximum(tl.where(row == row, row, 0).to(tl.int32), 0), last)
    j = tl.minimum(tl.maximum(tl.where(column == column, column, 0).to(tl.int32), 0), fine - 1)
    tl.store(cells + pixel, (i << 16) | j, live)
    tl.store(tiles + pixel, i // TILE * (fine // TILE) + j // TILE, live)
    four = tl.join(tl.join(row - i, cos_gamma), tl.join(column - j, sin_gamma))
    tl.store(
        details + 4 * pixel[:, None] + tl.arange(0, 4), tl.reshape(four, (RINGS * PIXELS, 4)), live[:, None]
    )


@triton.jit
def _window(tap: tl.tensor, fraction: tl.tensor, WIDTH: tl.constexpr, BETA: tl.constexpr) -> tl.tensor:
    """Zero unless 0 <= tap < WIDTH."""
    x = tap - (WIDTH // 2 - 1) - fraction
    square = WIDTH * WIDTH / 4 - x * x
    return tl.exp2(tl.where(square <= 0, -2000, tl.sqrt(tl.abs(square)) * (2 * BETA / WIDTH) - BETA))


@triton.jit
def _halves(values: tl.tensor) -> tl.tuple:
    """The nearest TF32 number, and the rest."""
    high = ((values.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return high, values - high


@triton.jit
def _product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """A matrix product at full precision. Triton's "tf32x3" spends most of its time on infinities."""
    if a.dtype == tl.float32:
        a_high, a_low = _halves(a)
        b_high, b_low = _halves(b)
        product = tl.dot(a_low, b_high, input_precision="tf32")
        product = tl.dot(a_high, b_low, product, input_precision="tf32")
        product = tl.dot(a_high, b_high, product, input_precision="tf32")
    else:
        product = tl.dot(a, b, input_precision="ieee", out_dtype=tl.float64)
    return product


@triton.jit
def _rotated(re: tl.tensor, im: tl.tensor, cos: tl.tensor, sin: tl.tensor, SPIN: tl.constexpr) -> tl.tuple:
    for _ in tl.static_range(SPIN):
        re, im = cos * re - sin * im, sin * re + cos * im
    return re, im


@triton.jit
def _point(cells: tl.tensor, details: tl.tensor, pixel: tl.tensor) -> tl.tuple:
    """Row, column, their fractions, and the cosine and sine of the basis's rotation."""
    cell = tl.load(cells + pixel)
    down, cos = tl.load(details + 4 * pixel), tl.load(details + 4 * pixel + 2)
    east, sin = tl.load(details + 4 * pixel + 1), tl.load(details + 4 * pixel + 3)
    return cell >> 16, cell & 0xFFFF, down, east, cos, sin


@kernel
def _interpolate(
    maps: tl.tensor,
    grid: tl.tensor,
    cells: tl.tensor,
    details: tl.tensor,
    npix: tl.int32,
    height: tl.int32,
    fine: tl.int32,
    SPIN: tl.constexpr,
    WIDTH: tl.constexpr,
    BETA: tl.constexpr,
    POINTS: tl.constexpr,
) -> None:
    pixel = tl.program_id(0).to(tl.int64) * POINTS + tl.arange(0, POINTS)
    item = tl.program_id(1).to(tl.int64)
    i, j, down, east, cos, sin = _point(cells, details, tl.minimum(pixel, npix - 1))
    line = grid + 2 * (item * height + i)[:, None] * fine + tl.arange(0, 2)[None, :]
    columns, weights = (), ()
    for tap in tl.static_range(WIDTH):
        columns += (2 * tl.where(j + tap < fine, j + tap, j + tap - fine)[:, None],)
        weights += (_window(tap, east, WIDTH, BETA)[:, None],)
    total = tl.full((POINTS, 2), 0, down.dtype)
    for row in range(WIDTH):
        along = weights[0] * tl.load(line + columns[0])
        for tap in tl.static_range(1, WIDTH):
            along += weights[tap] * tl.load(line + columns[tap])
        total += _window(row, down, WIDTH, BETA)[:, None] * along
        line += 2 * fine
    re, im = tl.split(total)
    re, im = _rotated(re, im, cos, sin, SPIN)
    maps += item * (2 if SPIN > 0 else 1) * npix + pixel
    tl.store(maps, re, pixel < npix)
    if SPIN > 0:
        tl.store(maps + npix, im, pixel < npix)


@kernel
def _spread(
    maps: tl.tensor,
    grid: tl.tensor,
    cells: tl.tensor,
    details: tl.tensor,
    by_tile: tl.tensor,
    bounds: tl.tensor,
    npix: tl.int32,
    height: tl.int32,
    fine: tl.int32,
    colour: tl.int32,
    SPIN: tl.constexpr,
    WIDTH: tl.constexpr,
    BETA: tl.constexpr,
    TILE: tl.constexpr,
    PATCH: tl.constexpr,
    POINTS: tl.constexpr,
) -> None:
    """Add `Wy^T diag(v) Wx` of one tile's points to the grid. Patches of one colour do not overlap."""
    across = fine // TILE
    tile_row = tl.program_id(0) // (across // 2) * 2 + colour // 2
    tile_column = tl.program_id(0) % (across // 2) * 2 + colour % 2
    item = tl.program_id(1).to(tl.int64)
    maps += item * (2 if SPIN > 0 else 1) * npix
    side = tl.arange(0, PATCH)
    rows, columns = tile_row * TILE + side, tile_column * TILE + side
    start = tl.load(bounds + tile_row * across + tile_column)
    end = tl.load(bounds + tile_row * across + tile_column + 1)
    if start < end:
        patch_re = tl.full((PATCH, PATCH), 0, grid.dtype.element_ty)
        patch_im = patch_re
        place = start + tl.arange(0, POINTS)
        following = tl.load(by_tile + tl.minimum(place, end - 1))
        while start < end:
            pixel = following.to(tl.int64)
            following = tl.load(by_tile + tl.minimum(place + POINTS, end - 1))
            i, j, down, east, cos, sin = _point(cells, details, pixel)
            re = tl.load(maps + pixel, place < end, 0)
            left = _window(rows.to(re.dtype)[:, None] - i.to(re.dtype)[None, :], down[None, :], WIDTH, BETA)
            right = _window(
                columns.to(re.dtype)[None, :] - j.to(re.dtype)[:, None], east[:, None], WIDTH, BETA
            )
            if SPIN > 0:
                re, im = _rotated(re, tl.load(maps + npix + pixel, place < end, 0), cos, -sin, SPIN)
                patch_im += _product(left, right * im[:, None])
            patch_re += _product(left, right * re[:, None])
            start += POINTS
            place += POINTS
        reached = side < TILE + WIDTH - 1
        inside = ((reached & (rows < height))[:, None] & reached[None, :])[:, :, None]
        at = (item * height + rows)[:, None] * fine + tl.where(columns < fine, columns, columns - fine)[
            None, :
        ]
        patch = grid + 2 * at[:, :, None] + tl.arange(0, 2)[None, None, :]
        tl.store(patch, tl.load(patch, inside, 0) + tl.join(patch_re, patch_im), inside)


class Pixels:
    """A grid's rings on the device."""

    def __init__(
        self, theta: np.ndarray, nphi: np.ndarray, phi0: np.ndarray, wedges: int, device: torch.device
    ) -> None:
        self.wedges = wedges
        self.angles = upload(np.stack([np.sin(theta), np.cos(theta), phi0], 1), device, torch.float64)
        self.lengths = upload(nphi, device, torch.int32)
        self.starts = upload(np.cumsum(nphi) - nphi, device, torch.int64)
        self.longest = int(nphi.max())


class FineGrid(NamedTuple):
    """The oversampled grid. Its columns span one of the sky's `repeats` periods in longitude."""

    circle: int  # rows that would go round a whole meridian
    top: int  # the first of those rows that the grid has, not counting the window's margin
    height: int
    columns: int
    repeats: int


class Points:
    """The pixels moved by a `(2, npix)` displacement, placed on an oversampled grid."""

    def __init__(self, pixels: Pixels, displacement: Tensor, grid: FineGrid) -> None:
        self.shape, self.npix = (grid.height, grid.columns), displacement.shape[1]
        self.window, fine = WINDOWS[displacement.dtype], grid.columns
        last = grid.height - self.window.width
        self.tile = tile(self.window.tile, fine // 2 if fine <= 256 else self.window.tile)
        self.tiles = last // self.tile + 1, fine // self.tile
        self.cells = displacement.new_empty(self.npix, dtype=torch.int32)
        self.details = displacement.new_empty(self.npix, 4)
        tiles, n_rings = torch.empty_like(self.cells), len(pixels.lengths)
        rings, steps = tile(
            (1, 128), [min(256, triton.next_power_of_2(n)) for n in (n_rings, pixels.longest)]
        )
        launch(
            _plan,
            (triton.cdiv(n_rings, rings) * triton.cdiv(pixels.longest, steps),),
            *(self.cells, tiles, self.details, displacement.contiguous()),
            *(pixels.angles, pixels.lengths, pixels.starts, n_rings, pixels.longest, self.npix),
            *(pixels.wedges, grid.repeats, grid.circle, grid.top, last, fine),
            TILE=self.tile,
            RINGS=rings,
            PIXELS=steps,
        )
        tiles, by_tile = tiles.sort(stable=True)
        every = torch.arange(math.prod(self.tiles) + 1, dtype=torch.int32, device=tiles.device)
        self.by_tile, self.bounds = by_tile.int(), torch.searchsorted(tiles, every)

    @property
    def rotation(self) -> tuple[Tensor, Tensor]:
        """cos(gamma) and sin(gamma)."""
        return self.details[:, 2], self.details[:, 3]

    def interpolate(self, grid: Tensor, spin: int, maps: Tensor) -> None:
        """Fill `maps` with the grid's values at the points, times `exp(i s gamma)`."""
        points = tile(128, min(2**15, triton.next_power_of_2(self.npix)))
        launch(
            _interpolate,
            (triton.cdiv(self.npix, points), len(maps)),
            *(maps, grid, self.cells, self.details, self.npix, *self.shape),
            SPIN=spin,
            WIDTH=self.window.width,
            BETA=self.window.beta,
            POINTS=points,
            num_stages=1,
        )

    def spread(self, maps: Tensor, spin: int) -> Tensor:
        """The adjoint of `interpolate`."""
        grid = maps.new_zeros(len(maps), *self.shape, dtype=maps.dtype.to_complex())
        for colour in range(4):
            launch(
                _spread,
                ((self.tiles[0] + 1 - colour // 2) // 2 * (self.tiles[1] // 2), len(maps)),
                *(maps, grid, self.cells, self.details, self.by_tile, self.bounds),
                *(self.npix, *self.shape, colour),
                SPIN=spin,
                WIDTH=self.window.width,
                BETA=self.window.beta,
                TILE=self.tile,
                PATCH=triton.next_power_of_2(self.tile + self.window.width - 1),
                POINTS=tile(16, 1024),
                num_warps=1 if maps.dtype == torch.float32 else 4,
                num_stages=1,
            )
        return grid
