"""Tables for the recurrence in degree of the spin-weighted Legendre functions.

With `sY_lm = sqrt(A_l) u_l exp(i m phi)` and `t = cos(theta) - 1`, one degree up is

    d += (A_l t + E_l) u;   u += d

This difference form keeps its accuracy at the poles. It starts from seeds that were computed in
float64: one where a ring's function first matters, and in single precision more along the way.
"""

import math

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from torchlens_kernels.launch import kernel, launch, tile, upload

WARP = tl.constexpr(32)
NEVER = tl.constexpr(32767)  # the entry block of a function that stays negligible
SCALE = tl.constexpr(2.0**-256)

RINGS_PER_THREAD = {torch.float32: 8, torch.float64: 4}
DEGREES_PER_SEED = {torch.float32: 256, torch.float64: 2**15}
NEGLIGIBLE_BITS = {torch.float32: 30, torch.float64: 60}


@kernel
def _seed(
    seeds: tl.tensor,
    entries: tl.tensor,
    starts: tl.tensor,
    scales: tl.tensor,
    steps: tl.tensor,
    versines: tl.tensor,
    first_block: tl.tensor,
    first_seed: tl.tensor,
    n_orders: tl.int32,
    n_rings: tl.int32,
    ORDERS: tl.constexpr,
    RINGS: tl.constexpr,
    BLOCK: tl.constexpr,
    RESTART: tl.constexpr,
    BITS: tl.constexpr,
) -> None:
    """Run the recurrence in float64 on `u SCALE^scale`, and keep its state where the sums restart."""
    lane = tl.arange(0, ORDERS * RINGS)
    order = tl.minimum(tl.program_id(0) * ORDERS + lane // RINGS, n_orders - 1).to(tl.int64)
    ring = tl.program_id(1) * RINGS + lane % RINGS
    first = tl.load(first_block + order)
    count = tl.load(first_block + order + 1) - first
    spare = tl.load(first_block + n_orders)
    seeds += tl.load(first_seed + order) * 2 * n_rings + ring
    t = tl.load(versines + ring)
    u = tl.load(starts + order * n_rings + ring)
    d = u
    scale = tl.load(scales + order * n_rings + ring)
    entry = tl.full(lane.shape, NEVER, tl.int32)
    block, end = 0, tl.max(count)
    while block < end:
        u0, d0 = tl.where(scale == 0, u, 0), tl.where(scale == 0, d, 0)
        step = steps + tl.where(block < count, first + block, spare) * (2 * BLOCK)
        for k in tl.static_range(BLOCK):
            d += (tl.load(step + 2 * k) * t + tl.load(step + (2 * k + 1))) * u
            u += d
        size = tl.abs(u) + tl.abs(d)
        entry = tl.where((scale == 0) & (size * (1 << BITS) > 1), tl.minimum(entry, block), entry)
        keep = (block < count) & ((entry == block) | ((entry < block) & (block % RESTART == 0)))
        seed = seeds + (block // RESTART) * 2 * n_rings
        tl.store(seed, u0, keep)
        tl.store(seed + n_rings, d0, keep)
        shrink = (scale > 0) & (size > 1)
        u = tl.where(shrink, u * SCALE, u)
        d = tl.where(shrink, d * SCALE, d)
        scale -= shrink.to(tl.int32)
        block += 1
    tl.store(entries + order * n_rings + ring, tl.where(entry < count, entry, NEVER).to(tl.int16))


def signed_orders(m: np.ndarray, spin: int) -> np.ndarray:
    """The orders of a field's Fourier modes: a scalar is real, so it needs no negative ones."""
    return np.stack([m, -m], 1)[np.stack([m >= 0, m > 0], 1)] if spin else m


def padded_rings(count: int, dtype: torch.dtype) -> int:
    """The number of northern rings that the kernels work on: whole tiles."""
    size = WARP.value * tile(RINGS_PER_THREAD[dtype], 1)
    return triton.cdiv(count, size) * size


def table_bytes(count: int, lmax: int, dtype: torch.dtype, repeats: int = 1) -> int:
    """The size of a spin field's `Recurrence` on this many northern rings, to a few per cent."""
    degrees = lmax + 1 - abs(signed_orders(np.arange(0, lmax + 1, repeats), 2))
    seeds = int(np.ceil(degrees / DEGREES_PER_SEED[dtype]).sum())
    each_ring = 2 * dtype.itemsize * seeds + 2 * degrees.size
    return padded_rings(count, dtype) * each_ring + 2 * dtype.itemsize * int((degrees + 16).sum())


def _half_steps(size: int) -> np.ndarray:
    """The smooth solution of `h(n) h(n - 1) = n`."""
    h = [np.sqrt(2 / np.arccos(np.longdouble(-1)))]
    for n in range(1, size):
        h.append(n / h[-1])
    return np.array(h, dtype=np.float64)


class Recurrence:
    """What generates `sY_lm(theta)` up to lmax, for the orders +-m and colatitudes up to pi / 2.

    Each order owns whole blocks of rows, a row for each degree from `max(|m|, spin)`. Spare blocks
    of zeros follow the last. Tiles of rings are skipped together, so theta should fall steadily.
    The alm hold every order that is a multiple of `repeats`.
    """

    def __init__(
        self,
        theta: np.ndarray,
        m: np.ndarray,
        lmax: int,
        spin: int,
        device: torch.device,
        dtype: torch.dtype,
        repeats: int = 1,
    ) -> None:
        self.repeats, self.n_alm = repeats, int(np.arange(lmax + 1, 0, -repeats).sum())
        self.lmax, self.spin, self.device, self.dtype = lmax, spin, device, dtype
        # A function grows too little in 32 degrees for its seed to underflow float32.
        self.block = tile(32, 32 if lmax > 256 else 8)
        self.restart = DEGREES_PER_SEED[dtype] // self.block
        self.rings_per_thread = tile(RINGS_PER_THREAD[dtype], 1)
        self.n_rings = padded_rings(theta.size, dtype)
        orders = signed_orders(m, spin)
        self.n_orders = orders.size
        self.orders_per_program = tile(1, min(256, triton.next_power_of_2(orders.size)))
        blocks = np.maximum(lmax - np.maximum(abs(orders), spin), 0) // self.block + 1
        seeds = (blocks - 1) // self.restart + 1
        owners = np.append(np.repeat(np.arange(orders.size), blocks), [orders.size - 1] * 2)
        self.orders = upload(orders, device, torch.int64)
        self.opposite = upload(np.arange(orders.size) + np.sign(orders * spin), device, torch.int64)
        # Without a curl, the south's coefficients are the north's up to (-1)^row and these signs.
        sign = (-1) ** (orders + np.maximum(abs(orders), spin) + spin)
        self.south_signs = upload(np.stack([sign, -sign if spin else sign], 1), device, dtype)
        self.owners = upload(owners, device, torch.int64)
        self.first_block = upload(np.append(0, np.cumsum(blocks)), device, torch.int64)
        self.first_seed = upload(np.cumsum(seeds) - seeds, device, torch.int64)
        self.n_rows = owners.size * self.block

        half = upload(np.pad(theta, (0, self.n_rings - theta.size)) / 2, device, torch.float64)
        steps, versines = self._steps(), -2 * half.sin() ** 2
        self.steps, self.versines = steps.to(dtype), versines.to(dtype)
        self.seeds = torch.empty(int(seeds.sum()), 2, self.n_rings, dtype=dtype, device=device)
        self.entries = torch.empty(orders.size, self.n_rings, dtype=torch.int16, device=device)
        rings = WARP.value * min(4, self.rings_per_thread)
        launch(
            _seed,
            (triton.cdiv(orders.size, self.orders_per_program), self.n_rings // rings),
            *(self.seeds, self.entries, *self._starts(orders, half, steps), steps, versines),
            *(self.first_block, self.first_seed, orders.size, self.n_rings),
            ORDERS=self.orders_per_program,
            RINGS=rings,
            BLOCK=self.block,
            RESTART=self.restart,
            BITS=NEGLIGIBLE_BITS[dtype],
        )

    def _steps(self) -> Tensor:
        """(A, E) of every row. This A makes the recurrence's third coefficient 1."""
        spin, m = self.spin, self.orders[self.owners, None]
        rows = torch.arange(self.n_rows, device=self.device).view(-1, self.block)
        ell = rows + (m.abs().clamp(min=spin) - self.block * self.first_block[self.owners, None])
        h = upload(_half_steps(2 * (self.lmax + spin) + 3 * self.block + 1), self.device, torch.float64)
        a = (2 * ell + 1) * h[ell] ** 2 / (h[ell - m] * h[ell + m] * h[ell - spin] * h[ell + spin])
        e = (a - 2) + a * (m * spin) / (ell * (ell + 1)).clamp(min=1)
        return torch.stack([a, e], -1).mul_((ell <= self.lmax)[..., None]).view(-1, 2)

    def _starts(self, m: np.ndarray, half: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
        """u at each order's lowest degree, as a mantissa and a power of SCALE."""
        powers, lgamma = abs(np.stack([m + self.spin, m - self.spin])), np.vectorize(math.lgamma)
        norms = lgamma(powers.sum(0) + 2) - lgamma(powers + 1).sum(0)
        table = np.stack([*powers, norms, (-1.0) ** np.maximum(m, -self.spin)])
        sines, cosines, norm, sign = upload(table, self.device, torch.float64)[..., None]
        a = steps[self.block * self.first_block[:-1], :1].clamp(min=1e-30)
        logs = (sines * half.sin().clamp(min=1e-300).log()).addcmul_(cosines, half.cos().log())
        logs += (norm - (4 * math.pi * a).log()) / 2
        scales = (logs / math.log(SCALE.value)).floor_().clamp_(min=0)
        return logs.sub_(scales, alpha=math.log(SCALE.value)).exp_().mul_(sign), scales.int()
