"""Sparse separable operators: the folding, doubling, padding and transposing between two FFTs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from torchlens_kernels.launch import kernel, launch, ranks, tile, upload


class Sparse(NamedTuple):
    """A matrix, as `out[target] += weight * in[source]`."""

    target: np.ndarray
    source: np.ndarray
    weight: np.ndarray

    def adjoint(self) -> "Sparse":
        return Sparse(self.source, self.target, self.weight.conj())

    def layers(self, targets: np.ndarray, stride: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """Parts with at most one source for each of the sorted targets: its offset (or -1) and weight."""
        rank, place = ranks(self.target), np.searchsorted(targets, self.target)
        offsets = np.full((rank.max(initial=-1) + 1, targets.size), -1)
        weights = np.zeros(offsets.shape, complex)
        offsets[rank, place], weights[rank, place] = self.source * stride, self.weight
        return list(zip(offsets, weights, strict=True))


@kernel
def _apply(
    out: tl.tensor,
    source: tl.tensor,
    places: tl.tensor,
    offsets: tl.tensor,
    weights: tl.tensor,
    n_terms: tl.int32,
    n_rows: tl.int32,
    n_columns: tl.int32,
    out_width: tl.int32,
    source_height: tl.int32,
    source_width: tl.int32,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each term's table lists its rows, then its columns. An element's offset is their sum."""
    across = (n_columns + COLUMNS - 1) // COLUMNS
    row = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    item = tl.program_id(1).to(tl.int64)
    part = tl.arange(0, 2)[None, None, :]
    source += 2 * item * source_height * source_width
    in_rows, in_columns = row < n_rows, column < n_columns
    re = tl.full((ROWS, COLUMNS), 0, out.dtype.element_ty)
    im = re
    term = 0
    while term < n_terms:
        i, j = term * (n_rows + n_columns) + row, term * (n_rows + n_columns) + n_rows + column
        down, along = tl.load(offsets + i, in_rows, -1), tl.load(offsets + j, in_columns, -1)
        a_re, a_im = tl.load(weights + 2 * i, in_rows, 0), tl.load(weights + 2 * i + 1, in_rows, 0)
        b_re, b_im = tl.load(weights + 2 * j, in_columns, 0), tl.load(weights + 2 * j + 1, in_columns, 0)
        present = (down >= 0) & (along >= 0)
        x_re, x_im = tl.split(tl.load(source + 2 * (down + along)[:, :, None] + part, present[:, :, None], 0))
        w_re, w_im = a_re * b_re - a_im * b_im, a_re * b_im + a_im * b_re
        re += w_re * x_re - w_im * x_im
        im += w_re * x_im + w_im * x_re
        term += 1
    at = (item * n_rows + row) * out_width + tl.load(places + column, in_columns, 0)
    tl.store(out + 2 * at[:, :, None] + part, tl.join(re, im), (in_rows & in_columns)[:, :, None])


class Separable:
    """`X -> sum A X B^T` over terms (A, B), or the same on the transpose of X, for a complex batch.

    With `columns`, only those columns of the result exist, and it is written into a given tensor.
    """

    def __init__(
        self,
        terms: Sequence[tuple[Sparse, Sparse]],
        source: tuple[int, int],
        target: tuple[int, int],
        like: Tensor,
        transposed: bool = False,
        columns: np.ndarray | None = None,
    ) -> None:
        self.source, self.target, self.transposed = source, target, transposed
        self._terms = terms
        columns = np.arange(target[1]) if columns is None else np.sort(columns)
        down, along = (1, source[1]) if transposed else (source[1], 1)
        tables = [
            [np.concatenate(pair) for pair in zip(row_layer, column_layer, strict=True)]
            for a, b in terms
            for row_layer in a.layers(np.arange(target[0]), down)
            for column_layer in b.layers(columns, along)
        ]
        self.places = upload(columns, like.device, torch.int64)
        self.offsets = upload(np.array([table[0] for table in tables]), like.device, torch.int64)
        self.weights = upload(np.array([table[1] for table in tables]), like.device, like.dtype)

    def adjoint(self, columns: np.ndarray | None = None) -> "Separable":
        pairs = [(b, a) if self.transposed else (a, b) for a, b in self._terms]
        terms = [(a.adjoint(), b.adjoint()) for a, b in pairs]
        return Separable(terms, self.target, self.source, self.weights, self.transposed, columns)

    def __call__(self, values: Tensor, out: Tensor | None = None) -> Tensor:
        out = values.new_empty(len(values), *self.target) if out is None else out
        shape = self.target[0], len(self.places)
        # A warp on 4 x 8 elements reads and writes whole memory sectors of a transpose.
        rows, columns = tile(
            (64, 8) if self.transposed else (8, 64), [min(256, triton.next_power_of_2(n)) for n in shape]
        )
        launch(
            _apply,
            (triton.cdiv(shape[0], rows) * triton.cdiv(shape[1], columns), len(values)),
            *(out, values.contiguous(), self.places, self.offsets, self.weights),
            *(len(self.offsets), *shape, self.target[1], *self.source),
            ROWS=rows,
            COLUMNS=columns,
        )
        return out
