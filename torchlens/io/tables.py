"""Text tables of functions of l, and the beams and noise curves among them."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from torchlens.errors import InputError
from torchlens.io.columns import find_column, listing
from torchlens.io.files import PathLike, reading

L_NAMES = ("l", "ell", "ells", "el", "multipole", "multipoles")
LARGEST_L = 1_000_000
NOISE_NAMES = {
    field: re.compile(rf"(^|[\W_])(n_?l?)?({letters})($|[\W_])", re.IGNORECASE)
    for field, letters in (("T", "tt?|temp|temperature"), ("P", "ee?|pp?|pol|polari[sz]ation"))
}
STARTS_WITH_NUMBER = re.compile(r"""[\s,;|"']*[-+]?\.?\d""")


@dataclass(frozen=True)
class Table:
    """Rows in order of l. `names` are empty strings if there is no header."""

    columns: NDArray[np.float64]
    names: list[str]
    l_column: int

    @property
    def ell(self) -> NDArray[np.float64]:
        return self.columns[self.l_column]


def read_table(path: Path) -> Table:
    """Numbers under any title or comments, one of which may name the columns."""
    headings: list[list[str]] = []
    rows: list[list[float]] = []
    with path.open(encoding="utf-8-sig", errors="replace") as lines:
        for number, line in enumerate(lines, 1):
            if "\0" in line:
                raise InputError("This is not a UTF-8 text table. Save it as one.")
            content = re.split("[#%!]|//", line)[0]
            if not rows and not STARTS_WITH_NUMBER.match(content):
                headings.append(_cells(line.strip().lstrip("#%!/")))
            elif cells := _cells(content):
                rows.append(_numbers(cells, number))
                if len(cells) != len(rows[0]):
                    raise InputError(f"Line {number} has {len(cells)} columns, but the first {len(rows[0])}.")
    if len(rows) < 2 or len(rows[0]) < 2:
        raise InputError("Expected a row for each multipole, with l in the first column and values after it.")
    columns = np.array(rows).T
    names, l_column = [""] * len(columns), 0
    for heading in headings:
        found = [i for i, name in enumerate(heading) if name.lower() in L_NAMES]
        if len(heading) == len(columns) and found:
            names, l_column = heading, found[0]
    table = Table(columns[:, np.argsort(columns[l_column])], names, l_column)
    steps = np.diff(table.ell)
    if not (table.ell[0] >= 0 and table.ell[-1] <= LARGEST_L and np.median(steps) >= 0.5):
        raise InputError(f"The first column must hold the multipoles l, from 0 to at most {LARGEST_L}.")
    if not steps.all():
        raise InputError(f"l = {table.ell[steps.argmin()]:g} has two rows.")
    return table


def _cells(line: str) -> list[str]:
    """One separator to a line, so that a decimal comma is refused instead of making another column."""
    separator = next((mark for mark in ";|," if mark in line), None)
    cells = [cell.strip().strip("\"'") for cell in line.split(separator)]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _numbers(cells: list[str], line: int) -> list[float]:
    numbers = []
    for cell in cells:
        try:
            numbers.append(float(cell.lower().replace("d", "e")))  # Fortran's exponent
        except ValueError:
            raise InputError(
                f"Line {line} has {cell[:40]!r} for a number. Write numbers as in 1234.5 or 1.2e3, "
                "and begin comments with #."
            ) from None
    return numbers


def _only_curve(table: Table) -> int:
    """The column after l, if l comes first or follows only an unnamed row number; or the only other one."""
    before = table.names[: table.l_column]
    if len(table.names) == 2:
        return 1 - table.l_column
    if any(before) or len(before) + 1 == len(table.names):
        raise InputError(
            f"Cannot tell which of {listing(table.names)} is the curve. Put l first and the curve second."
        )
    return table.l_column + 1


def read_curve(
    path: PathLike, column: int | str | None = None, *, lmin: int | None = None, lmax: int | None = None
) -> NDArray[np.float64]:
    """A beam or noise curve from l = 0 to the file's last l, as it stands: nothing is normalised.

    `column` is a name or an index from 0, by default the one after l. Missing l are interpolated, and
    those below the first row take its value. A file that does not cover `lmin` to `lmax` is refused.
    """
    with reading(path) as file:
        table = read_table(file)
        index = _only_curve(table) if column is None else find_column(table.names, column)
        if index == table.l_column:
            raise InputError(f"Column {column} holds l. Columns are counted from 0.")
        return _at_every_l(table, index, lmin, lmax)


def read_noise_curve(
    path: PathLike, field: str, lmin: int | None = None, lmax: int | None = None
) -> NDArray[np.float64]:
    """As `read_curve`, for the `field` "T" or "P" of a table that may hold the noise of both."""
    with reading(path) as file:
        table = read_table(file)
        named = {
            key: [i for i, name in enumerate(table.names) if pattern.search(name)]
            for key, pattern in NOISE_NAMES.items()
        }
        if len(named[field]) == 1:
            return _at_every_l(table, named[field][0], lmin, lmax)
        # Where a table has several curves, temperature's comes first by custom.
        if any(named.values()) or (field == "P" and len(table.names) > 2):
            raise InputError(
                f"Cannot tell which column is the noise of {field}; there are: {listing(table.names)}. "
                "Name them in a header, as in '# l TT EE BB', or keep only l and that curve."
            )
        return _at_every_l(table, _only_curve(table), lmin, lmax)


def _at_every_l(table: Table, index: int, lmin: int | None, lmax: int | None) -> NDArray[np.float64]:
    from scipy.interpolate import PchipInterpolator

    # Dividing by l or by a vanishing beam leaves NaN or inf at the ends.
    finite = np.flatnonzero(np.isfinite(table.columns[index]))
    if finite.size < 2 or np.diff(finite).max() > 1:
        raise InputError("The curve has NaN or infinite values.")
    ell, values = table.ell[finite], table.columns[index, finite]
    if lmax is not None and ell[-1] < lmax:
        raise InputError(f"The curve ends at l = {ell[-1]:g}. Extend it to {lmax}, or lower `lmax`.")
    if lmin is not None and ell[0] > max(lmin, 2):
        raise InputError(f"The curve starts at l = {ell[0]:g}. Extend it to {lmin}, or raise `lmin`.")
    wanted = np.maximum(np.arange(int(ell[-1]) + 1), ell[0])
    if np.isin(wanted, ell).all():
        return np.interp(wanted, ell, values)
    if values.min() > 0:  # beams and noise span decades
        return np.exp(PchipInterpolator(ell, np.log(values))(wanted))
    return PchipInterpolator(ell, values)(wanted)
