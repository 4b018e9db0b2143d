"""The splits of the data, cleaned once on load: uK, RING, COSMO, and NaN in bad pixels."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from torchlens.errors import InputError, choose
from torchlens.io import conventions
from torchlens.io.columns import Columns, find_column, letters_of, listing, select
from torchlens.io.files import PathLike
from torchlens.io.formats import Contents, chunks, has_stokes, opened
from torchlens.io.unweighting import remove_weights
from torchlens.sphere.alm import lmax_of, n_alm
from torchlens.sphere.memory import require_memory
from torchlens.sphere.pixels import Car, Pixels

# Rounding makes a few pixels exactly zero. More than this share were masked, or never observed.
CHANCE_ZEROS = 1e-3
POTENTIAL = re.compile(r"(ALM_?)?(PHI|P|PLM|POTENTIAL)(_?A?LM)?", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Split:
    """One file's components in use, and what was understood of it. None means that nothing says."""

    path: Path
    values: NDArray  # (components, *pixels.shape), a pixell map for CAR; or alm, (components, n_alm)
    pixels: Pixels | None
    units: str  # of the file; if they are not stated, uK is assumed and the power must confirm it
    units_stated: bool
    polarization: str | None  # of the file; None for temperature
    frame: str | None
    pixel_window: bool | None
    shrink: int | None
    description: str


@dataclass(frozen=True, eq=False)
class Splits:
    """All the splits as one array, what they have in common, and each one's record."""

    values: NDArray
    pixels: Pixels | None
    frame: str | None
    pixel_window: bool | None
    shrink: int | None
    files: tuple[Split, ...]


def read_split(path: PathLike, fields: str, **options: Any) -> Split:
    """One file, with the options of `read_splits`."""
    return read_splits([path], fields, **options).files[0]


def read_splits(
    paths: Sequence[PathLike],
    fields: str,
    *,
    units: str | None = None,
    polarization: str | None = None,
    frame: str | None = None,
    ordering: str | None = None,
    columns: Columns | Sequence[Columns] | None = None,
    lmax: int | None = None,
    precision: str | None = None,
) -> Splits:
    """Files of maps or of alm, of one grid and frame, read into one array.

    `units`, `polarization`, `frame` and `ordering` state what a header does not. Alm are cut to `lmax`,
    and refused if they end below it. Values are single unless a file is double or `precision` says.
    `columns` chooses the columns, planes or HDUs: one list for all files, or a list for each.
    """
    if not paths:
        raise InputError("`[data] splits` lists no file.")
    values: NDArray = np.empty(0)
    files: list[Split] = []
    for number, (path, chosen) in enumerate(zip(paths, _for_each(columns, len(paths)), strict=True)):
        with opened(path, ordering) as contents:
            letters = "TEB" if contents.pixels is None else "IQU"
            wanted = letters_of(fields, letters)
            planes = select(contents.names, letters, wanted, chosen, "`[data] columns`")
            contents.narrow(planes)
            remove_weights(contents, planes)
            split, factors = _understand(Path(path), contents, planes, wanted, units, polarization, frame)
            shape, dtype = (
                (len(paths), len(planes), *_shape(contents, lmax)),
                _dtype(contents, planes, precision),
            )
            if not files:
                remedy = "Downgrade the maps, or use fewer fields."
                require_memory(
                    dtype.itemsize * np.prod(shape, dtype=float),
                    torch.device("cpu"),
                    "Reading the splits",
                    remedy,
                )
                values = np.zeros(shape, dtype)
            elif (split.pixels, shape) != (files[0].pixels, values.shape):
                raise InputError(
                    f"The splits must share one grid, but this is {_grid(split.pixels, shape)} and "
                    f"{files[0].path} is {_grid(files[0].pixels, values.shape)}."
                )
            values = values.astype(np.result_type(values, dtype), copy=False)
            _fill(contents, planes, factors, values[number])
            files.append(split)
    pixels = files[0].pixels
    values = values if pixels is None else pixels.wrap(values)
    files = [replace(split, values=one) for split, one in zip(files, values, strict=True)]
    _check_distinct(files)
    frame = conventions.common("The splits", "frame", {split.frame: split.path for split in files})
    window = conventions.common(
        "The splits", "pixel window", {split.pixel_window: split.path for split in files}
    )
    if any(split.pixel_window is None for split in files):
        window = None
    conventions.common("The splits", "shrink", {split.shrink or 1: split.path for split in files})
    return Splits(values, pixels, frame, window, files[0].shrink, tuple(files))


def read_potential(
    path: PathLike, lmax: int, column: int | str | None = None, *, option: str = "`column`"
) -> NDArray:
    """The alm of a lensing potential, cut to `lmax`. Among several alm it is PHI, or else `column` says."""
    with opened(path) as contents:
        if contents.pixels is not None:
            raise InputError("Expected the alm of one potential, as healpy.write_alm saves it.")
        plane = _potential(contents.names, option) if column is None else find_column(contents.names, column)
        contents.narrow([plane])
        if contents.header.get("QUANTITY") == "kappa" or "KAPPA" in contents.names[plane].upper():
            raise InputError("It holds a convergence. Divide it by L (L + 1) / 2 to make the potential.")
        if contents.lmax < lmax:
            raise InputError(
                f"The alm end at L = {contents.lmax}, below {lmax}. Lower `[reconstruction] lmax_phi`."
            )
        alm = np.zeros((1, n_alm(lmax)), complex)
        _fill(contents, [plane], [1.0], alm)
    return alm[0]


def _potential(names: list[str], option: str) -> int:
    named = [index for index, name in enumerate(names) if len(names) == 1 or POTENTIAL.fullmatch(name)]
    if len(named) != 1:
        raise InputError(
            f"Cannot tell which alm is the potential; there are: {listing(names)}. "
            f"Choose one with {option}, by name or counted from 0."
        )
    return named[0]


def _for_each(columns: Any, count: int) -> Sequence[Columns | None]:
    if columns is None or all(np.ndim(column) == 0 for column in columns):
        return [columns] * count
    if len(columns) != count:
        raise InputError(f"`[data] columns` has {len(columns)} lists, but there are {count} splits.")
    return columns


def _shape(contents: Contents, lmax: int | None) -> tuple[int, ...]:
    if contents.pixels is not None:
        return contents.pixels.shape
    if lmax is not None and contents.lmax < lmax:
        raise InputError(f"The alm end at l = {contents.lmax}, below {lmax}. Lower `[experiment] lmax`.")
    return (n_alm(contents.lmax if lmax is None else lmax),)


def _dtype(contents: Contents, planes: list[int], precision: str | None) -> np.dtype:
    double = any(contents.double[plane] for plane in planes)
    if precision is not None:
        double = choose("precision", precision, ("single", "double")) == "double"
    return np.result_type("f8" if double else "f4", "c8" if contents.pixels is None else "f4")


def _grid(pixels: Pixels | None, shape: tuple[int, ...]) -> str:
    return str(pixels or f"alm to l = {lmax_of(torch.empty(shape[-1], device='meta'))}")


def _understand(
    path: Path,
    contents: Contents,
    planes: list[int],
    wanted: str,
    units: str | None,
    polarization: str | None,
    frame: str | None,
) -> tuple[Split, list[float]]:
    """The record, as yet without values, and the factor that takes each plane to uK and COSMO."""
    header = contents.header
    written = [contents.units[plane] or contents.units[0] for plane in planes]
    found = conventions.units_of(written, "`[data] units`", units)
    if any(unit is not None and unit[1] != 1 for unit in found):
        raise InputError(
            "Its units are those of a variance or a weight. Check `[data] splits` and `columns`."
        )
    names = [unit[0] if unit else "uK" for unit in found]
    factors = [conventions.MICROKELVINS[name] for name in names]
    convention = _polarization(contents, polarization) if len(wanted) > 1 else None
    if convention == "iau":
        factors[-1] *= -1
    frame, unit = conventions.frame_of(header, frame), ", ".join(dict.fromkeys(names))
    window, shrink = header.get(conventions.PIXEL_WINDOW_CARD), header.get(conventions.SHRINK_CARD)
    window, shrink = window if isinstance(window, bool) else None, shrink if isinstance(shrink, int) else None
    parts = [
        str(contents.pixels or f"alm to l = {contents.lmax}"),
        contents.note,
        f"{' '.join(wanted)} from {' '.join(contents.names[plane] or f'#{plane}' for plane in planes)}",
        unit if all(found) else "uK assumed",
        {"iau": "IAU, U flipped", "cosmo": "COSMO", None: ""}[convention],
        frame or "frame not stated",
        {True: "with pixel window", False: "no pixel window", None: ""}[window],
        "" if shrink in (None, 1) else f"shrunk by {shrink}",
    ]
    description = "; ".join(filter(None, parts))
    known = (unit, all(found), convention, frame, window, shrink)
    return Split(path, np.empty(0), contents.pixels, *known, description), factors


def _polarization(contents: Contents, stated: str | None) -> str:
    convention = conventions.polarization_of(contents.header, stated)
    if contents.pixels is None and convention == "iau":
        raise InputError(
            "E and B made from IAU maps without flipping U are mixed for good. Make them again from COSMO "
            "maps; if they were, remove POLCCONV or `[data] polarization`."
        )
    if convention is not None or not isinstance(contents.pixels, Car):
        return convention or "cosmo"  # HEALPix defines its own convention
    if has_stokes(contents.header):
        return "iau"  # as the FITS standard defines that axis
    raise InputError(
        "This CAR map has no POLCCONV, and the wrong sign of U would mix E and B. Set `[data] polarization`: "
        '"cosmo" if pixell simulated it, or read it from a labelled file and saved it again; "iau" if it '
        "holds the values of an ACT release unchanged."
    )


def _fill(contents: Contents, planes: list[int], factors: list[float], out: NDArray) -> None:
    contents.read(planes, out)
    for plane, factor in zip(out, factors, strict=True):
        if factor != 1:
            plane *= factor
        if contents.pixels is None and not np.isfinite(plane).all():
            raise InputError("The alm have NaN or infinite coefficients.")
        if contents.pixels is None:
            continue
        if not any((np.abs(plane[rows]) > 0).any() for rows in chunks(plane)):
            raise InputError(
                "A component in use has only zeros and bad pixels. Check `fields` and `columns`."
            )
        if plane.size - np.count_nonzero(plane) > max(CHANCE_ZEROS * plane.size, 1):
            plane[plane == 0] = np.nan


def _check_distinct(files: list[Split]) -> None:
    """By their values, which finds a copy as well as a second name for one file."""
    for first, second in combinations(files, 2):
        a, b = (np.asarray(split.values).ravel() for split in (first, second))
        if all(np.allclose(a[part], b[part], rtol=1e-6, atol=0, equal_nan=True) for part in chunks(a)):
            raise InputError(
                f"{first.path} and {second.path} hold the same data, but the cross-only estimators need "
                "independent noise. List each split once in `[data] splits`."
            )
