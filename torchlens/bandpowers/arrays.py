"""Checks of the plain arrays that come from any pipeline."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchlens.errors import InputError, choose

MIN_SPLITS = 4
ASYMMETRY = 1e-4  # of the entries' own scale: wide enough for single precision and for rounded text


def real_array(values: Any, what: str, ndim: int | None = None, finite: bool = True) -> NDArray[np.float64]:
    """A float64 copy on the host, of a list, an array or a tensor."""
    if hasattr(values, "detach"):
        values = values.numpy(force=True)
    try:
        array = np.ma.filled(np.asanyarray(values).astype(float, casting="same_kind"), np.nan)
    except (TypeError, ValueError) as error:
        raise InputError(f"{what} must be an array of real numbers.") from error
    if array.size == 0 or ndim not in (None, array.ndim):
        need = {None: "hold some numbers", 0: "be one number", 1: "be a list", 2: "be a matrix"}[ndim]
        raise InputError(f"{what} must {need}, and cannot have the shape {array.shape}.")
    if finite and not np.isfinite(array).all():
        where = tuple(np.argwhere(~np.isfinite(array))[0].tolist())
        raise InputError(f"{what} must be finite, but entry {where} is {array[where]}.")
    return np.asarray(array)


def symmetric_matrix(values: Any, what: str = "The covariance") -> NDArray[np.float64]:
    matrix = real_array(values, what, 2)
    if matrix.shape[0] != matrix.shape[1]:
        raise InputError(f"{what} must be square, not of shape {matrix.shape}.")
    scale = np.sqrt(np.abs(matrix.diagonal()))
    excess = np.abs(matrix - matrix.T) > ASYMMETRY * np.maximum(np.outer(scale, scale), np.abs(matrix))
    if excess.any():
        i, j = np.argwhere(excess)[0]
        raise InputError(
            f"{what} is not symmetric: entry ({i}, {j}) is {matrix[i, j]:.6g}, "
            f"and ({j}, {i}) is {matrix[j, i]:.6g}."
        )
    return (matrix + matrix.T) / 2


def bin_centres(values: Any) -> NDArray[np.float64]:
    centres = real_array(values, "The bin centres", 1)
    if centres[0] <= 0 or (np.diff(centres) <= 0).any():
        raise InputError("The bin centres of a spectrum must be positive and increasing.")
    return centres


def count(value: Any, what: str, least: int) -> int:
    if not isinstance(value, int | np.integer) or value < least:
        raise InputError(f"The number of {what} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def bin_edges(values: Any) -> NDArray[np.float64]:
    edges = real_array(values, "The bin edges", 1)
    if len(edges) < 2 or edges[0] < 2 or (np.diff(edges) <= 0).any():
        raise InputError("The bin edges must be two or more increasing multipoles, from 2 up.")
    return edges


def form_factor(multipoles: NDArray, form: str) -> NDArray:
    """What C_l is multiplied by in band powers of the form `Dl` or `Cl`."""
    scaled = choose("form of band powers", form, ("Dl", "Cl")) == "Dl"
    return multipoles * (multipoles + 1) / (2 * np.pi) if scaled else np.ones(np.shape(multipoles))


def positive(value: Any, what: str, most: float = np.inf) -> float:
    number = float(real_array(value, what, 0))
    if not 0 < number <= most:
        raise InputError(f"{what} must be above 0{f' and at most {most:g}' * (most < np.inf)}, not {value}.")
    return number
