"""Errors that name their file, and writes that happen whole or not at all."""

import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torchlens.errors import InputError
from torchlens.writing import PathLike, atomic

__all__ = ["PathLike", "atomic", "open_fits", "reading", "release"]


@contextmanager
def reading(path: PathLike, *faults: type[Exception]) -> Iterator[Path]:
    """Put the file's name on every complaint about it. `faults` are what a library raises for a bad file."""
    unreadable: tuple[type[Exception], ...] = (OSError, EOFError, zlib.error, *faults)
    try:
        yield Path(path).expanduser()
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except unreadable as error:
        cause = getattr(error, "strerror", None) or f"It is damaged, cut short or of another format ({error})"
        raise InputError(f"{path}: cannot be read. {cause}.") from error


@contextmanager
def open_fits(file: Path) -> Iterator[Any]:
    """The HDUs. Within `reading`, whatever astropy finds wrong with them is an InputError."""
    from astropy.io import fits
    from astropy.utils.exceptions import AstropyWarning

    with warnings.catch_warnings():
        # astropy only warns of a file cut short, and would go on without its last HDUs.
        warnings.simplefilter("ignore", AstropyWarning)
        warnings.filterwarnings("error", "File may have been truncated|Error validating header")
        try:
            with fits.open(file, decompress_in_memory=True) as hdus:
                yield hdus
        except (TypeError, LookupError, fits.VerifyError, AstropyWarning) as error:
            raise OSError(str(error)) from error


def release(table: Any) -> None:
    """Without this, astropy copies all of a table HDU's columns when it is closed or collected."""
    for column in table.columns:
        del column.array
