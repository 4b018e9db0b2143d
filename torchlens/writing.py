"""Writes that happen whole or not at all. They stand outside `torchlens.io`, which imports torch."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from torchlens.errors import InputError, ResourceError

PathLike = str | os.PathLike[str]
PARTIAL = ".partial-"  # starts the name of a file that is being written


@contextmanager
def atomic(path: PathLike, overwrite: bool = False) -> Iterator[Path]:
    """A path to write to, beside `path` and with its suffix. It becomes `path` only if the block succeeds."""
    target = Path(path).expanduser()
    taken = InputError(f"{path} exists already. Choose another name, or ask to overwrite it.")
    if os.path.lexists(target) and not overwrite:
        raise taken
    # The writer creates the file, so that it gets ordinary permissions.
    temporary = target.parent / f"{PARTIAL}{secrets.token_hex(6)}{''.join(target.suffixes[-2:])}"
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


def _rename_unless_taken(source: Path, target: Path) -> None:
    try:
        target.hardlink_to(source)
    except OSError:  # either the name is taken, or there are no hard links here: claiming it tells which
        target.touch(exist_ok=False)
        source.replace(target)
