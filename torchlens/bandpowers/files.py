"""Band powers, covariances and bins, in NumPy's files and in text."""

import math
import zipfile

import numpy as np
from numpy.typing import NDArray

from torchlens.errors import InputError
from torchlens.io.files import reading
from torchlens.io.tables import read_table

OUTLIER = 6  # standard deviations from the other simulations, in most bins


def read_array(source: str, name: str) -> NDArray:
    """A .npy file, a text table, or from a .npz its only array, that of this `name`, or `file.npz:key`.

    `name` also says what to expect. For "multipoles", rows of low, high and centre give the centres.
    """
    values = _stored(source, name)
    if name == "multipoles" and _holds_ranges(values):
        return np.median(values, axis=1)
    return values


def read_edges(source: str) -> NDArray:
    """Bin edges, from a list of them or from a row for each bin: low, high, and optionally the centre."""
    values = _stored(source, "edges")
    with reading(source):
        if not np.isfinite(values).all():
            raise InputError("The bins must be finite numbers.")
        if not _holds_ranges(values):
            if values.size < 2 or values.size != max(values.shape):
                raise InputError("Expected a list of bin edges, or a row for each bin: low, high, centre.")
            return values.ravel()
        low, high = values.min(1), values.max(1)
        # A bin either ends where the next begins or, as in PSpipe, includes its last multipole.
        gaps = low[1:] - high[:-1]
        step = 0 if gaps.size and gaps[0] == 0 else 1
        if (uneven := np.flatnonzero(gaps != step)).size:
            raise InputError(
                f"One bin ends at {high[uneven[0]]:g} and the next begins at {low[uneven[0] + 1]:g}. "
                "Bins must follow each other with no gap or overlap."
            )
        return np.append(low, high[-1] + step)


def _holds_ranges(values: NDArray) -> bool:
    """Whether each row is a bin. Several spectra's bins may follow each other, so rows need not all rise."""
    if values.ndim != 2 or values.shape[1] not in (2, 3):
        return False
    if len(values) == 1:
        return values.shape[1] == 3 and values[0, 0] < values[0, 2] < values[0, 1]
    return bool(np.mean(values[1:].min(1) >= values[:-1].max(1)) >= 0.5)


def _stored(source: str, name: str) -> NDArray:
    path, _, key = source.rpartition(":") if ".npz:" in source else (source, "", "")
    with reading(path, ValueError, zipfile.BadZipFile) as file:
        if file.suffix.lower() not in (".npy", ".npz"):
            rows = read_table(file).rows
            return rows[1:] if _has_numeric_header(rows, name) else rows
        with file.open("rb") as opened:
            stored = np.load(opened)
            if isinstance(stored, np.ndarray):
                return stored
            key = key or (stored.files[0] if len(stored.files) == 1 else name)
            if key not in stored:
                raise InputError(
                    f"It holds {', '.join(stored)} and no {key}. Name one, as in {file.name}:NAME."
                )
            return stored[key]


def _has_numeric_header(rows: NDArray, name: str) -> bool:
    """Whether the first row labels the columns, by their numbers or by their bins' centres."""
    first, rest = rows[0], rows[1:]
    if not rest.size or not _could_be_labels(first):
        return False
    if name == "covariance":
        return len(rest) == len(first)
    if name == "cross":
        return math.isqrt(len(rest)) ** 2 == len(rest)
    if np.array_equal(first, range(len(first))):  # as pandas names columns
        return True
    if name in ("multipoles", "edges"):
        return False
    if len(first) > 2 and _are_round(first) and not any(map(_are_round, rest[:10])):
        return True
    if name != "simulations" or len(rest) < 3:
        return False
    far = np.abs(first - rest.mean(0)) > OUTLIER * rest.std(0, ddof=1)
    if far.mean() <= 0.5 and (not _are_even(first) or _are_even(rest[0])):
        return False
    if not _are_round(first):
        raise InputError(
            f"The first row, which begins with {first[0]:g}, is unlike the other simulations. If it is a "
            "header of bin centres, begin it with #."
        )
    return True


def _could_be_labels(row: NDArray) -> bool:
    """They rise, but begin again with each spectrum."""
    return bool(row.min() >= 0 and 2 * np.sum(np.diff(row) > 0) >= len(row) - 1)


def _are_even(row: NDArray) -> bool:
    steps = np.diff(row)
    return bool(steps.size > 3 and np.ptp(steps) < 0.02 * steps.mean())


def _are_round(row: NDArray) -> bool:
    return bool((2 * row == np.round(2 * row)).all())
