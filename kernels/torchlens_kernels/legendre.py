"""The Legendre stage: alm to each ring's Fourier modes `F_m(theta)`, and its adjoint.

The modes are complex, of shape `(batch, order, hemisphere, ring)`. The field is
`sum F_m exp(i m phi)`: real plus i times imaginary for a spin field, and its real part for a scalar.

A program is one warp. A thread keeps the recurrence and the sums of several rings in registers, which
the tuples below stand for. Without a curl, sums over even and odd degrees give both hemispheres from
half the products.
"""

# Kernels grow tuples at compile time, which mypy takes for a change of type.
# mypy: disable-error-code="assignment, misc"

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchlens_kernels.columns import exchange
from torchlens_kernels.launch import kernel, launch
from torchlens_kernels.recurrence import NEVER, WARP, Recurrence

GROUP = tl.constexpr(4)  # degrees whose columns a warp loads or stores at once


@triton.jit
def _rings(versines: tl.tensor, entries: tl.tensor, RINGS: tl.constexpr) -> tl.tuple:
    """A thread's t, entry blocks and zero state, and the first block that the warp needs."""
    t, entry, zero = (), (), ()
    earliest = tl.full(entries.shape, NEVER, tl.int32)
    for r in tl.static_range(RINGS):
        t += (tl.load(versines + r * WARP),)
        entry += (tl.load(entries + r * WARP).to(tl.int32),)
        zero += (tl.full(entries.shape, 0, t[0].dtype),)
        earliest = tl.minimum(earliest, entry[r])
    return t, entry, zero, tl.min(earliest)


@triton.jit
def _reseed(
    u: tl.tuple,
    d: tl.tuple,
    entry: tl.tuple,
    seeds: tl.tensor,
    block: tl.tensor,
    live: tl.tensor,
    n_rings: tl.tensor,
    RESTART: tl.constexpr,
) -> tl.tuple:
    new_u, new_d = (), ()
    seeds += (block // RESTART) * 2 * n_rings
    lowest = tl.where(live, tl.where(block % RESTART == 0, 0, block), NEVER)
    for r in tl.static_range(len(u)):
        due = (lowest <= entry[r]) & (entry[r] <= block)
        new_u += (tl.load(seeds + r * WARP, due, u[r]),)
        new_d += (tl.load(seeds + n_rings + r * WARP, due, d[r]),)
    return new_u, new_d


@triton.jit
def _advance(u: tl.tuple, d: tl.tuple, t: tl.tuple, step: tl.tensor, leader: tl.tensor) -> tl.tuple:
    """The functions at the next GROUP degrees, and the state after them. Lanes hold A and E in turn."""
    values = ()
    for k in tl.static_range(GROUP):
        a, e = tl.gather(step, leader + 2 * k, 0), tl.gather(step, leader + (2 * k + 1), 0)
        values += (u,)
        new_u, new_d = (), ()
        for r in tl.static_range(len(u)):
            new_d += (tl.fma(tl.fma(a, t[r], e), u[r], d[r]),)
            new_u += (u[r] + new_d[r],)
        u, d = new_u, new_d
    return values, u, d


@kernel
def _synthesis(
    modes: tl.tensor,
    columns: tl.tensor,
    steps: tl.tensor,
    versines: tl.tensor,
    seeds: tl.tensor,
    entries: tl.tensor,
    opposite: tl.tensor,
    south_signs: tl.tensor,
    first_block: tl.tensor,
    first_seed: tl.tensor,
    n_orders: tl.int32,
    n_rings: tl.int32,
    n_rows: tl.int32,
    has_curl: tl.tensor,
    CURL: tl.constexpr,
    WIDTH: tl.constexpr,
    MAPS: tl.constexpr,
    ORDERS: tl.constexpr,
    RINGS: tl.constexpr,
    BLOCK: tl.constexpr,
    RESTART: tl.constexpr,
) -> None:
    """Sum over degree, for one order and one tile of rings."""
    if tl.load(has_curl) != CURL:
        return
    COLUMNS: tl.constexpr = MAPS * WIDTH
    thread = tl.arange(0, ORDERS * WARP)
    lane, leader = thread & (WARP - 1), thread & -WARP
    tiles = n_rings // (RINGS * WARP)
    order = tl.minimum(tl.program_id(0) // tiles * ORDERS + thread // WARP, n_orders - 1).to(tl.int64)
    ring = tl.program_id(0) % tiles * (RINGS * WARP) + lane
    chunk = tl.program_id(1).to(tl.int64)
    first = tl.load(first_block + order)
    count = tl.load(first_block + order + 1) - first
    seeds += tl.load(first_seed + order) * 2 * n_rings + ring
    steps += lane % (2 * GROUP)
    columns += chunk * n_rows * COLUMNS + lane % (GROUP * COLUMNS)

    t, entry, u, block = _rings(versines + ring, entries + order * n_rings + ring, RINGS)
    d, sums = u, ()
    for _ in tl.static_range(4 * MAPS):
        sums += u
    end = tl.max(count)
    while block < end:
        row = tl.where(block < count, (first + block) * BLOCK, n_rows - 2 * BLOCK)
        step_at, column_at = steps + 2 * row, columns + row * COLUMNS
        step, column = tl.load(step_at), tl.load(column_at)
        u, d = _reseed(u, d, entry, seeds, block, block < count, n_rings, RESTART)
        for _group in range(BLOCK // GROUP):
            step_at += 2 * GROUP
            column_at += GROUP * COLUMNS
            next_step, next_column = tl.load(step_at), tl.load(column_at)
            values, u, d = _advance(u, d, t, step, leader)
            for k in tl.static_range(GROUP):
                new = ()
                for c in tl.static_range(4 * MAPS):
                    if CURL == 0 and c // 2 % 2 != k % 2:
                        for r in tl.static_range(RINGS):
                            new += (sums[c * RINGS + r],)
                    else:
                        a = tl.gather(column, leader + (k * COLUMNS + c // 4 * WIDTH + c % (2 + 2 * CURL)), 0)
                        for r in tl.static_range(RINGS):
                            new += (tl.fma(a, values[k][r], sums[c * RINGS + r]),)
                sums = new
            step, column = next_step, next_column
        block += 1

    north_at = modes + (order * 2 * n_rings + ring) * 2
    south_at = modes + ((tl.load(opposite + order) * 2 + 1) * n_rings + ring) * 2
    signs = tl.join(tl.load(south_signs + 2 * order), tl.load(south_signs + 2 * order + 1))
    for i in tl.static_range(MAPS):
        item = (chunk * MAPS + i) * n_orders * n_rings * 4
        for r in tl.static_range(RINGS):
            north = tl.join(sums[4 * i * RINGS + r], sums[(4 * i + 1) * RINGS + r])
            south = tl.join(sums[(4 * i + 2) * RINGS + r], sums[(4 * i + 3) * RINGS + r])
            if CURL == 0:
                north, south = north + south, (north - south) * signs
            tl.store((north_at + item + 2 * r * WARP)[:, None] + tl.arange(0, 2), north)
            tl.store((south_at + item + 2 * r * WARP)[:, None] + tl.arange(0, 2), south)


@triton.jit
def _warp_sums(parts: tl.tuple, thread: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """Sum each part over the warp, and leave the i-th sum in lane i.

    In each round a lane keeps half of its parts and trades the rest. Part i arrives in place
    `i ^ (lane % COLUMNS)`, so the rounds within a degree need not choose.
    """
    for level in tl.static_range(5):
        if len(parts) == 1:
            parts = (parts[0] + tl.gather(parts[0], thread ^ (1 << level), 0),)
        else:
            halved = ()
            for i in tl.static_range(0, len(parts), 2):
                keep, trade = parts[i], parts[i + 1]
                if (1 << level) >= COLUMNS:
                    upper = (thread & (1 << level)) != 0
                    keep, trade = tl.where(upper, trade, keep), tl.where(upper, keep, trade)
                halved += (keep + tl.gather(trade, thread ^ (1 << level), 0),)
            parts = halved
    return parts[0]


@kernel
def _adjoint(
    modes: tl.tensor,
    columns: tl.tensor,
    steps: tl.tensor,
    versines: tl.tensor,
    seeds: tl.tensor,
    entries: tl.tensor,
    opposite: tl.tensor,
    south_signs: tl.tensor,
    first_block: tl.tensor,
    first_seed: tl.tensor,
    n_orders: tl.int32,
    n_rings: tl.int32,
    n_rows: tl.int32,
    WIDTH: tl.constexpr,
    MAPS: tl.constexpr,
    ORDERS: tl.constexpr,
    RINGS: tl.constexpr,
    BLOCK: tl.constexpr,
    RESTART: tl.constexpr,
) -> None:
    """Sum over all rings, for one order. An entry of `columns` belongs to one thread: no atomics."""
    COLUMNS: tl.constexpr = MAPS * WIDTH
    thread = tl.arange(0, ORDERS * WARP)
    lane, leader = thread & (WARP - 1), thread & -WARP
    order = tl.minimum(tl.program_id(0) * ORDERS + thread // WARP, n_orders - 1).to(tl.int64)
    chunk = tl.program_id(1).to(tl.int64)
    first = tl.load(first_block + order)
    count = tl.load(first_block + order + 1) - first
    mirror = tl.load(opposite + order)
    seeds += tl.load(first_seed + order) * 2 * n_rings
    steps += lane % (2 * GROUP)
    columns += chunk * n_rows * COLUMNS + lane
    owner = lane < GROUP * COLUMNS
    start, end = 0, tl.max(count)
    while start < n_rings:
        ring = start + lane
        t, entry, u, block = _rings(versines + ring, entries + order * n_rings + ring, RINGS)
        d, even, odd = u, (), ()
        for c in tl.static_range(COLUMNS):
            column = c ^ (lane % COLUMNS)
            south = column % WIDTH // 2
            line = (chunk * MAPS + column // WIDTH) * n_orders + tl.where(south == 1, mirror, order)
            at = modes + ((2 * line + south) * n_rings + ring) * 2 + column % 2
            for r in tl.static_range(RINGS):
                mode = tl.load(at + 2 * r * WARP)
                if WIDTH == 2:
                    other = tl.load(south_signs + 2 * order + column % 2)
                    other *= tl.load(at + ((mirror - order) * 2 + 1) * n_rings * 2 + 2 * r * WARP)
                    odd += (mode - other,)
                    mode += other
                even += (mode,)
        while block < end:
            row = tl.where(block < count, (first + block) * BLOCK, n_rows - 2 * BLOCK)
            step_at, column_at = steps + 2 * row, columns + row * COLUMNS
            step, total = tl.load(step_at), tl.load(column_at, owner, 0)
            u, d = _reseed(u, d, entry, seeds + ring, block, block < count, n_rings, RESTART)
            for group in range(BLOCK // GROUP):
                step_at += 2 * GROUP
                ahead = owner & (group < BLOCK // GROUP - 1)  # the next block may be another program's
                next_step, next_total = tl.load(step_at), tl.load(column_at + GROUP * COLUMNS, ahead, 0)
                values, u, d = _advance(u, d, t, step, leader)
                parts = ()
                for k in tl.static_range(GROUP):
                    data = odd if WIDTH == 2 and k % 2 == 1 else even
                    for c in tl.static_range(COLUMNS):
                        part = values[k][0] * data[c * RINGS]
                        for r in tl.static_range(1, RINGS):
                            part = tl.fma(values[k][r], data[c * RINGS + r], part)
                        parts += (part,)
                tl.store(column_at, total + _warp_sums(parts, thread, COLUMNS), owner)
                column_at += GROUP * COLUMNS
                step, total = next_step, next_total
            block += 1
        start += RINGS * WARP


class Legendre(Recurrence):
    """Both directions on a batch. Maps go through the recurrence in twos if their number is even."""

    def synthesis(self, alm: Tensor) -> Tensor:
        columns = torch.empty(self._columns(len(alm), True), dtype=self.dtype, device=self.device)
        exchange(self, alm, columns, adjoint=False)
        modes = alm.new_empty(len(alm), self.n_orders, 2 * self.n_rings)
        tiles = self.n_rings // (self.rings_per_thread * WARP.value)
        # Both forms start and the wrong one returns at once, so the host need not wait for this flag.
        has_curl = torch.view_as_real(alm)[:, 1:].any().int()
        for curl in range(alm.shape[1]):
            self._sum(_synthesis, tiles, modes, columns, has_curl, CURL=curl)
        return modes

    def adjoint(self, modes: Tensor, curl: bool = True) -> Tensor:
        columns = torch.zeros(self._columns(len(modes), curl), dtype=self.dtype, device=self.device)
        self._sum(_adjoint, 1, modes, columns)
        alm = modes.new_zeros(len(modes), 2 if self.spin else 1, self.n_alm)
        exchange(self, alm, columns, adjoint=True)
        return alm

    def _columns(self, batch: int, curl: bool) -> tuple[int, ...]:
        maps = 2 - batch % 2
        return batch // maps, self.n_rows, maps, 4 if self.spin and curl else 2

    def _sum(
        self,
        function: triton.JITFunction,
        tiles: int,
        modes: Tensor,
        columns: Tensor,
        *flags: Tensor,
        **form: int,
    ) -> None:
        launch(
            function,
            (triton.cdiv(self.n_orders, self.orders_per_program) * tiles, len(columns)),
            *(modes, columns, self.steps, self.versines, self.seeds, self.entries, self.opposite),
            *(self.south_signs, self.first_block, self.first_seed, self.n_orders, self.n_rings, self.n_rows),
            *flags,
            **form,
            WIDTH=columns.shape[3],
            MAPS=columns.shape[2],
            ORDERS=self.orders_per_program,
            RINGS=self.rings_per_thread,
            BLOCK=self.block,
            RESTART=self.restart,
            num_warps=1,
            num_stages=1,
        )
