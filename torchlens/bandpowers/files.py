"""Plain arrays in NumPy's files and in text."""

import gzip
import itertools
import re
import zipfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from torchlens.errors import InputError
from torchlens.io.files import reading

NUMBER = re.compile(r"\s*[-+]?(\.?\d|nan\b|inf\b)", re.IGNORECASE)


def read_array(source: str, name: str) -> NDArray:
    """A .npy file, a text table, or from a .npz its only array, that of this `name`, or `file.npz:key`."""
    path, _, key = source.rpartition(":") if ".npz:" in source else (source, "", "")
    with reading(path, ValueError, zipfile.BadZipFile) as file:
        if file.suffix.lower() not in (".npy", ".npz"):
            return _table(file)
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


def _table(file: Path) -> NDArray:
    with (gzip.open if file.suffix == ".gz" else open)(file, "rt", encoding="utf-8-sig") as text:
        lines = [line for line in text if line.strip() and not line.lstrip().startswith("#")]
    rows = list(itertools.dropwhile(lambda line: not NUMBER.match(line), lines))
    if not rows:
        raise InputError("It holds no rows of numbers.")
    if lines[0].startswith(","):
        raise InputError("Its first column is an index. Save the table without one.")
    table = np.loadtxt(
        rows, delimiter=next((mark for mark in ";," if mark in rows[0].split("#")[0]), None), ndmin=2
    )
    numbered = len(table) > 1 and np.array_equal(table[0], range(table.shape[1]))  # as pandas names columns
    return table[numbered:]
