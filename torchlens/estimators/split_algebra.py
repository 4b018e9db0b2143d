"""The algebra of splits: which combinations of them enter an estimate, and which estimates a spectrum."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import combinations, groupby
from math import comb

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchlens.errors import InputError
from torchlens.model.fields import mixed
from torchlens.model.wiener import Filtered
from torchlens.sphere import spectrum

Subset = tuple[int, ...]


@dataclass
class Legs:
    """Data whose gradients add up to an estimator's: that of the first, less those of the others."""

    data: Tensor  # a batch of N^-1 d
    noise: float  # the noise power that does not cancel in that sum, in units of the co-add's
    filtered: Callable[[], Filtered] | None = None  # gives them as the QE filters them, with no solve
    shelf: list[Tensor] | None = None  # where their raw QE waits between its two uses


def legs(
    splits: Tensor, weights: NDArray, subset: Subset, cross: bool, filtered: Filtered | None = None
) -> Legs:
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
    rows = rows @ np.eye(len(weights))[list(subset)]
    return Legs(mixed(rows, splits), noise, None if filtered is None else partial(filtered.mixed, rows))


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


def disjoint(chosen: Iterable[Subset], weights: NDArray) -> dict[tuple[Subset, Subset], float]:
    """Each two subsets that share no split, with their share of a cross-only spectrum."""
    weight = {one: sum(weights[i] * weights[j] for i, j in combinations(one, 2)) for one in sorted(chosen)}
    shares = {(a, b): weight[a] * weight[b] for a, b in combinations(weight, 2) if not set(a) & set(b)}
    if not shares:
        raise InputError(f"A cross-only spectrum needs at least four splits, and there are {len(weights)}.")
    total = sum(shares.values())
    return {pair: share / total for pair, share in shares.items()}


def mean_spectrum(maps: dict[Subset, Tensor], shares: dict[tuple[Subset, Subset], float]) -> Tensor:
    """The sum of the cross-spectra with these shares. Partners of one map are added first, which is cheap."""
    terms = []
    for one, group in groupby(shares, key=lambda pair: pair[0]):
        terms.append(
            spectrum(maps[one], torch.stack([shares[pair] * maps[pair[1]] for pair in group]).sum(0))
        )
    return torch.stack(terms).sum(0)


def cross_only_spectrum(maps: dict[Subset, Tensor], weights: NDArray) -> Tensor:
    """The weighted mean of the cross-spectra of estimates that share no split (Eq. 18-20)."""
    return mean_spectrum(maps, disjoint(maps, weights))
