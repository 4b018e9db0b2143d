"""Errors that name their file, and writes that happen whole or not at all."""

import os
import secrets
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from torchlens.errors import InputError, ResourceError

PathLike = str | os.PathLike[str]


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
def atomic(path: PathLike, overwrite: bool = False) -> Iterator[Path]:
    """A path to write to, beside `path` and with its suffix. It becomes `path` only if the block succeeds."""
    target = Path(path).expanduser()
    taken = InputError(f"{path} exists already. Choose another name, or ask to overwrite it.")
    if os.path.lexists(target) and not overwrite:
        raise taken
    # The writer creates the file, so that it gets ordinary permissions.
    temporary = target.parent / f".partial-{secrets.token_hex(6)}{''.join(target.suffixes[-2:])}"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
        with temporary.open("rb+") as written:
            os.fsync(written.fileno())  # a network file system reports a full disk only now
        try:
            if overwrite:
                temporary.replace(target)
            else:
                _rename_unless_taken(temporary, target)
        except FileExistsError:
            raise taken from None
    except OSError as error:
        raise ResourceError(f"{path} cannot be written: {error.strerror or error}.") from error
    finally:
        with suppress(OSError):
            temporary.unlink()


def release(table: Any) -> None:
    """Without this, astropy copies all of a table HDU's columns when it is closed or collected."""
    for column in table.columns:
        del column.array


def _rename_unless_taken(source: Path, target: Path) -> None:
    try:
        target.hardlink_to(source)
    except OSError:  # either the name is taken, or there are no hard links here: claiming it tells which
        target.touch(exist_ok=False)
        source.replace(target)
