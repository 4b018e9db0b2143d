"""Alm in the layout of the Legendre sums: `(chunk, row, map, column)`, a row for each order and degree.

One function serves order m in the north and -m in the south, so a map has four real columns. In a
scalar, or a field without curl, the south follows from the north and two are enough.
"""

import triton
import triton.language as tl
from torch import Tensor

from torchlens_kernels.launch import kernel, launch, tile
from torchlens_kernels.recurrence import Recurrence


@kernel
def _exchange(
    alm: tl.tensor,
    columns: tl.tensor,
    steps: tl.tensor,
    orders: tl.tensor,
    opposite: tl.tensor,
    owners: tl.tensor,
    first_block: tl.tensor,
    n_rows: tl.int32,
    lmax: tl.int32,
    spin: tl.int32,
    repeats: tl.int32,
    n_alm: tl.int32,
    SCALAR: tl.constexpr,
    MAPS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    ADJOINT: tl.constexpr,
) -> None:
    """Fill the columns from alm, or the reverse.

    Order m has `-(G + iC)` and order -m has `-(-1)^m (G* + iC*)`; the south has `(-1)^(l+s)` more.
    """
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    item = tl.program_id(1).to(tl.int64)
    inside = row < n_rows
    order = tl.load(owners + row // BLOCK, inside, 0)
    signed = tl.load(orders + order)
    m = tl.abs(signed)
    rank = row - BLOCK * tl.load(first_block + order)
    ell = tl.maximum(m, spin) + rank
    live = inside & (ell <= lmax)
    norm = tl.sqrt(tl.load(steps + 2 * row, live, 0))
    size = 2 * n_alm.to(tl.int64)
    alm += item * (1 if SCALAR else 2) * size + m // repeats * (2 * lmax + 2 - repeats - m) + 2 * ell
    columns += ((item // MAPS) * n_rows * MAPS + item % MAPS) * WIDTH
    own = columns + row * (MAPS * WIDTH)
    flip, south = 1 - 2 * (m & 1), 1 - 2 * ((ell + spin) & 1)
    if SCALAR and ADJOINT:
        tl.store(alm, norm * tl.load(own, live, 0), live)
        tl.store(alm + 1, norm * tl.load(own + 1, live, 0), live & (m > 0))
    elif SCALAR:
        norm = tl.where(m > 0, 2 * norm, norm)
        re, im = tl.load(alm, live, 0), tl.load(alm + 1, live & (m > 0), 0)
        tl.store(own[:, None] + tl.arange(0, 2), norm[:, None] * tl.join(re, im), inside[:, None])
    elif ADJOINT:
        live &= signed >= 0
        both = live & (m > 0)
        other = columns + (BLOCK * tl.load(first_block + tl.load(opposite + order)) + rank) * (MAPS * WIDTH)
        plus_re, plus_im = tl.load(own, live, 0), tl.load(own + 1, live, 0)
        minus_re, minus_im = tl.load(other, both, 0), tl.load(other + 1, both, 0)
        norm = tl.where(m > 0, -0.5 * norm, -norm)
        if WIDTH == 4:
            plus_re += south * tl.load(other + 2, both, 0)
            plus_im += south * tl.load(other + 3, both, 0)
            minus_re += south * tl.load(own + 2, live, 0)
            minus_im += south * tl.load(own + 3, live, 0)
            tl.store(alm + size, norm * (plus_im + flip * minus_im), live)
            tl.store(alm + size + 1, norm * (flip * minus_re - plus_re), both)
        tl.store(alm, norm * (plus_re + flip * minus_re), live)
        tl.store(alm + 1, norm * (plus_im - flip * minus_im), both)
    else:
        g_re, g_im = tl.load(alm, live, 0), tl.load(alm + 1, live & (m > 0), 0)
        c_re, c_im = tl.load(alm + size, live, 0), tl.load(alm + size + 1, live & (m > 0), 0)
        side = tl.where(signed < 0, -1, 1)
        here, there = -norm * tl.where(signed < 0, flip, 1), -norm * south * tl.where(signed < 0, 1, flip)
        re = tl.join(here * (g_re - side * c_im), there * (g_re + side * c_im))
        im = tl.join(here * (c_re + side * g_im), there * (c_re - side * g_im))
        tl.store(own[:, None] + tl.arange(0, 4), tl.reshape(tl.join(re, im), (ROWS, 4)), inside[:, None])


def exchange(table: Recurrence, alm: Tensor, columns: Tensor, adjoint: bool) -> None:
    rows = tile(256, min(2**15, triton.next_power_of_2(table.n_rows)))
    launch(
        _exchange,
        (triton.cdiv(table.n_rows, rows), len(alm)),
        *(alm, columns, table.steps, table.orders, table.opposite, table.owners, table.first_block),
        *(table.n_rows, table.lmax, table.spin, table.repeats, table.n_alm),
        SCALAR=table.spin == 0,
        MAPS=columns.shape[2],
        WIDTH=columns.shape[3],
        BLOCK=table.block,
        ROWS=rows,
        ADJOINT=adjoint,
    )
