"""The one reader of text tables. NumPy parses the rows; this finds where they begin and what names them."""

import gzip
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from torchlens.errors import InputError

L_NAMES = ("l", "ell", "ells", "el", "multipole", "multipoles")
# A spreadsheet's #N/A or #DIV/0! is a missing value. As a comment, it would take its row with it.
MISSING = r"N/A|DIV/0!|VALUE!|REF!|NUM!|NAME\?|NULL!"
COMMENT = re.compile(rf"#(?!{MISSING}).*")
VALUE = re.compile(rf"[-+]?(\.?\d[\d.]*([ed][-+]?\d+)?|nan|inf|n/?a|#({MISSING}))", re.IGNORECASE)
# What surrounds the names in "# columns: [ell] [TT]", "# 1:l 2:TT" and "l TT (uK^2)".
LABEL = re.compile(r"^[#%!\s]*([A-Za-z ]+:\s)?|\b\d+:")
UNIT = re.compile(r"\s+(\[.*?\]|\(.*?\))")


@dataclass(frozen=True)
class Table:
    rows: NDArray[np.float64]
    names: list[str]  # empty strings if no heading names the columns
    headings: list[list[str]]  # the cells of each line above the rows


def read_table(path: Path) -> Table:
    """Rows of numbers under any titles and comments, one of which may name the columns."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig", errors="replace") as file:
        lines = [line.rstrip() for line in file]
    if any("\0" in line for line in lines):
        raise InputError("It has NUL bytes, so it is not UTF-8 text. Save it as that.")
    contents = [COMMENT.sub("", line).rstrip(" \t,;") for line in lines]
    first = next((index for index, content in enumerate(contents) if _is_row(content)), None)
    if first is None:
        raise InputError("It holds no rows of numbers.")
    rows = _parsed({number: text for number, text in enumerate(contents[first:], first + 1) if text})
    headings = [_heading(line) for line in lines[:first]]
    width = rows.shape[1]
    # A comment may have as many words as there are columns, so it names them only if l is among them.
    plain = [cells for cells, content in zip(headings, contents, strict=False) if content]
    candidates = [*plain, *(cells for cells in headings if l_column(cells) is not None)]
    names = next((cells for cells in reversed(candidates) if len(cells) == width), [""] * width)
    for cells in [] if any(names) else plain:
        # Between blanks, one name may have several words.
        if l_column(cells) is not None and (len(cells) < width or _separator(contents[first])):
            raise InputError(f"The header names {', '.join(cells)}, but the rows have {width} columns.")
    if any(names) and not names[0]:  # the row numbers that pandas and R write
        return Table(rows[:, 1:], names[1:], headings)
    return Table(rows, names, headings)


def l_column(names: list[str]) -> int | None:
    return next((index for index, name in enumerate(names) if name.lower() in L_NAMES), None)


def _is_row(content: str) -> bool:
    """Also true of a damaged row, which must be refused and not pass for a title."""
    words = re.findall(r"""[^\s,;"']+""", content)
    values = [bool(VALUE.fullmatch(word)) for word in words]
    return bool(words) and l_column(words) is None and (values[0] or 2 * sum(values) >= len(words))


def _separator(line: str) -> str | None:
    """None stands for white space. With semicolons, a decimal comma is refused instead of making a column."""
    return next((mark for mark in ";," if mark in line), None)


def _cells(line: str, separator: str | None) -> list[str]:
    return [str(cell).strip() for cell in _load([line], separator, str)[0]]


def _load(lines: list[str], separator: str | None, dtype: type = float) -> NDArray:
    return np.loadtxt(lines, dtype, comments=None, delimiter=separator, quotechar='"', ndmin=2)


def _heading(line: str) -> list[str]:
    text = LABEL.sub("", line).rstrip(" \t,;")
    if text.startswith("["):
        return re.findall(r"\[(.*?)\]", text)
    text = UNIT.sub("", text)
    return [cell.strip('"') for cell in _cells(text, _separator(text))] if text.strip() else []


def _parsed(lines: dict[int, str]) -> NDArray[np.float64]:
    """The rows, from their text by line number."""
    separator = _separator(next(iter(lines.values())))
    try:
        return _load(list(lines.values()), separator)
    except ValueError:
        _explain(lines, separator)
        raise


def _explain(lines: dict[int, str], separator: str | None) -> None:
    """NumPy's own message counts rows and not lines, and advises on its arguments."""
    first = min(lines)
    width = len(_cells(lines[first], separator))
    for number, line in lines.items():
        cells = _cells(line, separator)
        for cell in cells:
            if number == first and not cells[0]:
                raise InputError(
                    f"Line {number} begins with an empty cell. If the first column is an index, save the "
                    "table without one."
                )
            if not _is_number(cell):
                raise InputError(
                    f"Line {number} has {cell[:40]!r} for a number. Write numbers as in 1234.5 or 1.2e3, "
                    "and begin comments with #."
                )
        if len(cells) != width:
            raise InputError(f"Line {number} has {len(cells)} columns, but line {first} has {width}.")


def _is_number(cell: str) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return cell.isascii() and "_" not in cell
