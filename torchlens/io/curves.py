"""Beams, noise curves and other functions of l, from text, FITS or .npy."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from torchlens.errors import InputError
from torchlens.io.columns import find_column
from torchlens.io.files import PathLike, open_fits, reading
from torchlens.io.tables import l_column, read_table

LARGEST_L = 1_000_000
FIELD_NAMES = {
    field: re.compile(rf"(^|[\W_])([nc]_?l?)?({letters})($|[\W_])", re.IGNORECASE)
    for field, letters in (("T", "tt?|temp|temperature"), ("P", "ee?|pp?|pol|polari[sz]ation"))
}
HEALPY_NAMES = {"GRADIENT": "EE", "CURL": "BB", "G-T": "TE", "C-T": "TB", "C-G": "EB"}
ERROR_NAMES = re.compile("err|sigma|uncert|eigen|std", re.IGNORECASE)
ERROR_MODE = 0.05  # of the beam's peak, at most
SAME = 1e-3  # columns that agree this well are one curve, as are healpy's Gaussian beams of T, E and B


@dataclass(frozen=True)
class Column:
    name: str
    ell: NDArray[np.float64]
    values: NDArray[np.float64]
    holds_l: bool = False


def read_curve(
    path: PathLike,
    column: int | str | None = None,
    *,
    lmin: int | None = None,
    lmax: int | None = None,
    option: str = "`column`",
) -> NDArray[np.float64]:
    """A beam or any other curve from l = 0 to the file's last l, as it stands: nothing is normalised.

    `column` is a name or an index from 0, and is needed if the file holds several curves. Missing l are
    interpolated, and those below the first row take its value. A file that does not cover `lmin` to `lmax`
    is refused. Errors give `option` as the way to choose a column.
    """
    with reading(path, ValueError) as file:
        columns = _columns(file)
        if column is None:
            chosen = _only(columns, _without_errors(columns), "the curve", option)
        else:
            chosen = _named(columns, column)
        return at_every_l(chosen.ell, chosen.values, lmin, lmax)


def read_noise_curve(
    path: PathLike,
    field: str,
    lmin: int | None = None,
    lmax: int | None = None,
    *,
    column: int | str | None = None,
    option: str = "`column`",
) -> NDArray[np.float64]:
    """As `read_curve`, for the `field` "T" or "P" of a table that may hold the power of both."""
    with reading(path, ValueError) as file:
        columns = _columns(file)
        if column is None:
            chosen = _only(columns, _of_field(columns, field), f"the curve of {field}", option)
        else:
            chosen = _named(columns, column)
        return at_every_l(chosen.ell, chosen.values, lmin, lmax)


def at_every_l(ell: NDArray, values: NDArray, lmin: int | None, lmax: int | None) -> NDArray[np.float64]:
    """From l = 0 to the last usable l. The values need to be finite only from `lmin` to `lmax`."""
    from scipy.interpolate import PchipInterpolator

    ell, values = _finite_part(ell, values, lmin, lmax)
    if lmax is not None and ell[-1] < lmax:
        raise InputError(f"The curve ends at l = {ell[-1]:g}. Extend it to {lmax}, or lower `lmax`.")
    if lmin is not None and ell[0] > max(lmin, 2):
        raise InputError(f"The curve starts at l = {ell[0]:g}. Extend it to {lmin}, or raise `lmin`.")
    wanted = np.maximum(np.arange(int(ell[-1]) + 1), ell[0])
    if np.isin(wanted, ell).all():
        return np.interp(wanted, ell, values)
    curve = PchipInterpolator(ell, values)(wanted)
    positive = values > 0
    if positive.sum() > 1:  # beams and noise span decades
        between = np.interp(wanted, ell, positive) == 1
        curve[between] = np.exp(PchipInterpolator(ell[positive], np.log(values[positive]))(wanted[between]))
    return curve


def _finite_part(
    ell: NDArray, values: NDArray, lmin: int | None, lmax: int | None
) -> tuple[NDArray, NDArray]:
    """Dividing by l or by a vanishing beam leaves NaN or inf at the ends."""
    finite = np.isfinite(values)
    if finite.sum() < 2:
        raise InputError("The curve needs finite values at two multipoles or more.")
    low = ell[finite][0] if lmin is None else max(lmin, 2)
    high = ell[finite][-1] if lmax is None else lmax
    bad = ell[~finite]
    if (in_use := bad[(bad >= low) & (bad <= high)]).size:
        raise InputError(f"The curve is NaN or infinite at l = {in_use[0]:g}.")
    keep = (ell > bad[bad < low].max(initial=-1)) & (ell < bad[bad >= low].min(initial=ell[-1] + 1))
    if keep.sum() < 2:
        raise InputError(f"The curve is NaN or infinite next to l = {low:g}.")
    return ell[keep], values[keep]


def by_multipole(rows: NDArray, index: int) -> NDArray:
    """The rows in order of the multipoles in this column."""
    rows = rows[np.argsort(rows[:, index])]
    ell = rows[:, index]
    steps = np.diff(ell)
    if not (steps.size and ell[0] >= 0 and ell[-1] <= LARGEST_L and np.median(steps) >= 0.5):
        raise InputError(
            "Expected a row for each multipole. The first column, or the one named l, must hold the "
            f"multipoles, from 0 to at most {LARGEST_L}."
        )
    if not steps.all():
        raise InputError(f"l = {ell[steps.argmin()]:g} has two rows.")
    return rows


def _columns(file: Path) -> list[Column]:
    if {".fits", ".fit"} & {suffix.lower() for suffix in file.suffixes[-2:]}:
        return _fits_columns(file)
    if file.suffix.lower() == ".npy":
        stored = np.load(file)
        if stored.ndim not in (1, 2) or stored.dtype.kind not in "iuf":
            raise InputError(
                f"Expected a curve or a table of real numbers, not {stored.dtype}{stored.shape}."
            )
        rows = stored.reshape(len(stored), -1).astype(float)
        names = [""] * rows.shape[1]
    else:
        table = read_table(file)
        rows, names = table.rows, table.names
    return _table_columns(rows, names, (l_column(names) or 0) if len(names) > 1 else None)


def _fits_columns(file: Path) -> list[Column]:
    """Of all tables and one-dimensional images. If there are several, a name begins with its HDU's."""
    tables = []
    with open_fits(file) as hdus:
        for number, hdu in enumerate(hdus):
            if hdu.data is None or (hdu.is_image and hdu.data.ndim > 1):
                continue
            if "NSIDE" in hdu.header and "ORDERING" in hdu.header:  # Planck keeps beams beside their maps
                continue
            arrays = {"": hdu.data} if hdu.is_image else {name: hdu.data[name] for name in hdu.columns.names}
            arrays = {name: np.ravel(values) for name, values in arrays.items() if values.dtype.kind in "iuf"}
            if len({values.size for values in arrays.values()}) == 1:
                tables.append((hdu.name or str(number), list(arrays), np.array([*arrays.values()], float).T))
    if not tables:
        raise InputError("There is no curve in this FITS file. Save one as healpy.write_cl does.")
    columns = []
    for label, names, rows in tables:
        full = [f"{label}/{name}".rstrip("/") for name in names] if len(tables) > 1 else names
        columns += _table_columns(rows, full, l_column(names))
    return columns


def _table_columns(rows: NDArray, names: list[str], l_index: int | None) -> list[Column]:
    """Without a column of l, the rows count from l = 0, as healpy's arrays do."""
    if l_index is None:
        ell = np.arange(len(rows), dtype=float)
    else:
        rows = by_multipole(rows, l_index)
        ell = rows[:, l_index]
    return [Column(name, ell, rows[:, index], index == l_index) for index, name in enumerate(names)]


def _named(columns: list[Column], column: int | str) -> Column:
    chosen = columns[find_column([one.name for one in columns], column)]
    if chosen.holds_l:
        raise InputError(f"Column {column} holds l. Columns are counted from 0.")
    return chosen


def _curves(columns: list[Column]) -> list[Column]:
    return [one for one in columns if not (one.holds_l or ERROR_NAMES.search(one.name))]


def _without_errors(columns: list[Column]) -> list[Column]:
    """ACT's beams are followed by their error modes, which are small and not positive throughout."""
    curves = _curves(columns)
    if not curves or curves[0].name:
        return curves
    limit = ERROR_MODE * np.nan_to_num(curves[0].values, posinf=0).max()
    others = [one for one in curves[1:] if (one.values > 0).all() or (np.abs(one.values) > limit).any()]
    return [curves[0], *others]


def _of_field(columns: list[Column], field: str) -> list[Column]:
    """Those named for the field; else any, unless a name shows that they are another field's."""
    curves = _curves(columns)
    names = [HEALPY_NAMES.get(one.name.rpartition("/")[2], one.name) for one in curves]
    if any(pattern.search(name) for pattern in FIELD_NAMES.values() for name in names):
        return [one for one, name in zip(curves, names, strict=True) if FIELD_NAMES[field].search(name)]
    return curves


def _only(columns: list[Column], candidates: list[Column], what: str, option: str) -> Column:
    if candidates and all(_same(candidates[0], other) for other in candidates[1:]):
        return candidates[0]
    names = [one.name or str(index) for index, one in enumerate(columns) if not one.holds_l]
    listed = ", ".join(names if len(names) <= 40 else [*names[:39], "...", names[-1]])
    raise InputError(
        f"Cannot tell which column is {what}; there are: {listed}. Choose one, by name or counted from 0, "
        f"with {option}."
    )


def _same(first: Column, second: Column) -> bool:
    if not np.array_equal(first.ell, second.ell):
        return False
    used = first.ell >= 2
    return np.allclose(first.values[used], second.values[used], rtol=SAME, atol=0, equal_nan=True)
