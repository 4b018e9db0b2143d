"""Hashes of content, which are the same in every process and on every machine."""

import hashlib
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np

from torchlens.writing import PathLike

LENGTH = 32  # hexadecimal digits
BLOCK = 2**18  # elements of a strided array that are copied at once


def digest(*parts: Any) -> str:
    """A hash of nested dicts, lists, dataclasses, text, numbers, arrays and tensors.

    A tuple counts as a list, a path as its text, a NumPy scalar as a number and a tensor as an array.
    The order of a dict and the memory layout of an array do not count.
    """
    state = hashlib.sha256()
    for piece in _pieces(parts):
        state.update(piece)
    return state.hexdigest()[:LENGTH]


def file_digest(path: PathLike) -> str:
    with Path(path).expanduser().open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:LENGTH]


def _pieces(value: Any) -> Iterator[Any]:
    """Each value starts with its type and length, so no two values give the same bytes."""
    torch = sys.modules.get("torch")  # there are no tensors unless it is loaded
    if torch is not None and isinstance(value, torch.Tensor):
        value = value.numpy(force=True)
    elif isinstance(value, np.generic):
        value = value.item()
    elif isinstance(value, os.PathLike):
        value = os.fspath(value)

    if value is None or isinstance(value, bool | int | float | complex):
        yield f"number {value!r};".encode()
    elif isinstance(value, str):
        yield f"text {len(value)};{value}".encode(errors="surrogatepass")
    elif isinstance(value, list | tuple):
        yield f"list {len(value)};".encode()
        for item in value:
            yield from _pieces(item)
    elif isinstance(value, Mapping):
        yield b"dict;"
        yield from _pieces(sorted(value.items(), key=lambda item: digest(item[0])))
    elif is_dataclass(value) and not isinstance(value, type):
        yield f"class {type(value).__name__};".encode()
        yield from _pieces({item.name: getattr(value, item.name) for item in fields(value)})
    elif isinstance(value, np.ndarray) and value.dtype.kind in "biufcSU":
        if isinstance(value, np.ma.MaskedArray):
            yield b"masked;"
            yield from _pieces(np.ma.getmaskarray(value))
        yield from _array_pieces(np.asarray(value))
    else:
        raise TypeError(f"There is no digest of a {type(value).__name__}: {value!r:.60}")


def _array_pieces(array: np.ndarray) -> Iterator[Any]:
    dtype = array.dtype.newbyteorder("<")
    yield f"array {dtype.str} {array.shape};".encode()
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    for block in np.nditer(array, flags, op_dtypes=[dtype], order="C", buffersize=BLOCK):
        yield np.ascontiguousarray(block).view(np.uint8)
