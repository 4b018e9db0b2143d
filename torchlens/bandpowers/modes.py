"""Harmonic modes sorted into bins, so that band powers are dot products."""

import itertools

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchlens.bandpowers.arrays import form_factor
from torchlens.errors import InputError
from torchlens.sphere import Engine

CHUNK = 64  # products are summed this many at a time in the engine's precision, and from there in float64


class ModeBins:
    """Half-open bins of modes. The mode at `multipoles[k]` stands for `copies[k]` of those on the sky."""

    def __init__(
        self, multipoles: NDArray, copies: NDArray, edges: NDArray, form: str, engine: Engine
    ) -> None:
        multipoles, copies = (array.ravel() for array in np.broadcast_arrays(multipoles, copies))
        inside = np.flatnonzero((multipoles >= edges[0]) & (multipoles < edges[-1]))
        bin_of = np.digitize(multipoles[inside], edges) - 1
        sizes = np.bincount(bin_of, minlength=len(edges) - 1)
        if not sizes.all():
            low, high = edges[sizes.argmin() :][:2]
            raise InputError(f"No mode has a multipole from {low:g} to {high:g}. Use wider bins.")
        self.modes = np.bincount(bin_of, copies[inside])
        self.centres = np.bincount(bin_of, (copies * multipoles)[inside]) / self.modes
        # Each bin is padded to whole chunks, with modes of no weight.
        chunks = -(-sizes // CHUNK)
        self.starts = CHUNK * np.append(0, chunks.cumsum())
        order = np.argsort(bin_of, kind="stable")
        inside, bin_of = inside[order], bin_of[order]
        places = np.arange(len(inside)) + (self.starts[1:] - CHUNK * chunks - sizes.cumsum() + sizes)[bin_of]
        self.index, self.weights = np.zeros(self.starts[-1], np.int64), np.zeros(self.starts[-1])
        self.index[places] = inside
        self.weights[places] = copies[inside] * form_factor(multipoles[inside], form) / self.modes[bin_of]
        self._index = torch.as_tensor(self.index, device=engine.device)
        self._roots = engine.tensor(np.sqrt(self.weights))
        self._bin_of_chunk = torch.as_tensor(np.arange(len(sizes)).repeat(chunks), device=engine.device)

    def take(self, modes: Tensor) -> Tensor:
        """The binned ones of `(..., n_modes)`, in order and times the root of their weight."""
        rows = [row.index_select(0, self._index) for row in modes.reshape(-1, modes.shape[-1])]
        return torch.stack(rows).mul_(self._roots).view(*modes.shape[:-1], -1)

    def mean(self, power: NDArray) -> NDArray:
        """The band powers of modes with this power."""
        return np.add.reduceat(power.ravel()[self.index] * self.weights, self.starts[:-1])

    def dot(self, first: Tensor, second: Tensor) -> Tensor:
        """Band powers `(..., bins)` of taken modes, with any real and imaginary parts side by side."""
        sums = (first * second).unflatten(-1, (len(self._bin_of_chunk), -1)).sum(-1).double()
        return sums.new_zeros(*sums.shape[:-1], len(self.modes)).index_add_(-1, self._bin_of_chunk, sums)

    def gram(self, fields: Tensor, pairs: tuple[tuple[int, int], ...]) -> Tensor:
        """Band powers `(..., n, n, pairs, bins)` of all pairs of maps, from `(..., fields, n, taken)`.

        In float64: the covariance rests on their small differences.
        """
        *batch, _, n, size = fields.shape
        parts = size // self.starts[-1]
        powers = fields.new_empty(*batch, len(pairs), len(self.modes), n, n, dtype=torch.float64)
        for index, (start, stop) in enumerate(itertools.pairwise((parts * self.starts).tolist())):
            modes = fields[..., start:stop].double()
            for row, (a, b) in enumerate(pairs):
                powers[..., row, index, :, :] = modes[..., a, :, :] @ modes[..., b, :, :].mT
        return powers.movedim((-4, -3), (-2, -1)).contiguous()
