"""The algebra of splits: which combinations of them enter an estimate, and which estimates a spectrum."""

from dataclasses import dataclass
from itertools import combinations
from math import comb

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchlens.errors import InputError
from torchlens.sphere import spectrum

Subset = tuple[int, ...]


@dataclass
class Legs:
    """Data whose gradients add up to an estimator's: that of the first, less those of the others."""

    data: Tensor  # a batch of N^-1 d
    noise: float  # the noise power that does not cancel in that sum, in units of the co-add's

    def signed_(self, residual: Tensor) -> Tensor:
        residual[1:].neg_()
        return residual


def legs(splits: Tensor, weights: NDArray, subset: Subset, cross: bool) -> Legs:
    """The co-add of a subset, or its sum over pairs i != j with weights w_i w_j (Eq. 10).

    The matrix of pair weights is the square of one mean less those of n - 1 contrasts. A contrast holds
    no signal, so it needs few steps of the filter.
    """
    w = weights[list(subset)]
    if not cross:
        rows, noise = w[None] / w.sum(), float(1 / w.sum())
    elif len(subset) < 2:
        raise InputError("A cross-only estimate needs at least two splits. Use cross=False for a single map.")
    else:
        pairs = np.outer(w, w) - np.diag(w**2)
        pairs /= pairs.sum()
        mean = pairs.sum(1)
        values, vectors = np.linalg.eigh(np.outer(mean, mean) - pairs)
        rows, noise = np.vstack([mean, (vectors[:, 1:] * np.sqrt(values[1:])).T]), 0.0
    data = splits.new_zeros(len(rows), *splits.shape[1:])
    for row, out in zip(rows, data, strict=True):
        for share, index in zip(row, subset, strict=True):
            out.add_(splits[index], alpha=share)
    return Legs(data, noise)


def checked_subset(subset: object, n_splits: int) -> Subset:
    if subset is None:
        return tuple(range(n_splits))
    indices = np.atleast_1d(np.asarray(subset))
    valid = indices.dtype.kind in "iu" and indices.ndim == 1 and len(set(indices)) == len(indices) > 0
    if not valid or indices.min() < 0 or indices.max() >= n_splits:
        raise InputError(f"subset must list different splits from 0 to {n_splits - 1}, not {subset!r}.")
    return tuple(indices.tolist())


def subsets(n_splits: int, partitions: int | None) -> list[Subset]:
    """Every pair of splits, or both halves of a number of balanced partitions."""
    if partitions is None:
        return list(combinations(range(n_splits), 2))
    half = n_splits // 2
    possible = comb(n_splits, half) // (2 if 2 * half == n_splits else 1)
    if half < 2 or not 1 <= partitions <= possible:
        raise InputError(
            f"{n_splits} splits have {possible * (half > 1)} balanced partitions, not {partitions}."
        )
    # A fixed shuffle spreads them evenly over the splits, and is the same for data and simulations.
    shuffle, halves = np.random.default_rng(0), dict[Subset, None]()
    while len(halves) < 2 * partitions:
        order = shuffle.permutation(n_splits).tolist()
        halves |= {tuple(sorted(order[:half])): None, tuple(sorted(order[half:])): None}
    return sorted(halves)


def cross_only_spectrum(maps: dict[Subset, Tensor], weights: NDArray) -> Tensor:
    """The weighted mean of the cross-spectra of estimates that share no split (Eq. 18-20)."""
    weight = {one: sum(weights[i] * weights[j] for i, j in combinations(one, 2)) for one in maps}
    terms, total = [], 0.0
    for one in maps:
        others = [other for other in maps if other > one and not set(one) & set(other)]
        if others:
            partner = torch.stack([weight[other] * maps[other] for other in others]).sum(0)
            terms.append(weight[one] * spectrum(maps[one], partner))
            total += weight[one] * sum(weight[other] for other in others)
    if not terms:
        raise InputError(f"A cross-only spectrum needs at least four splits, and there are {len(weights)}.")
    return torch.stack(terms).sum(0) / total
