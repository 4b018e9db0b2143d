"""What an earlier command left in the output folder.

A file counts as ours only if it has both a name that torchlens gives and the text that it writes there.
"""

import mmap
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from torchlens import ESTIMATORS
from torchlens.analysis.config import Config
from torchlens.analysis.outputs import DELENSING, EXPORT, MAPS, SIMULATIONS, estimator_file, kappa_files
from torchlens.errors import InputError

# Patterns of names, in which NAME is an estimator, and what such a file holds.
RESULT = {
    r"bandpowers\.h5": "format_version",
    rf"{MAPS}/NAME_(kappa_alm|kappa_map|mean_field_alm)\.fits": "RUNKEY",
}
REPORTED = {r"report\.html": " · torchlens ", r"bandpowers_NAME\.txt": "band powers of [L(L+1)]^2"}
SIMULATED = {rf"{SIMULATIONS}/(NAME|input)_kappa_alm_\d{{4,}}\.fits": "RUNKEY"}
EXPORTED = {rf"{EXPORT}/NAME_sacc\.fits": "torchlens ", rf"{EXPORT}/NAME_likelihood\.npz": "obstacle.npy"}
HEADERS = 8 * 2880  # bytes at the start of a FITS file that hold our cards


def require_own(config: Config) -> None:
    """Refuse a run that would replace somebody else's file."""
    marks = RESULT | (REPORTED if config.run.report else {}) | (SIMULATED if config.run.keep_kappa else {})
    for path, mark in _named(config.output, marks, config.estimators):
        if not _holds(path, mark):
            raise InputError(
                f"{path} is not a file that `torchlens run` wrote, or is damaged, and the run would replace "
                "it. Move it, or choose another `output`."
            )


def clear_run(folder: Path) -> None:
    """Remove all that was made from a run's tasks. The result goes first, so no rest looks finished."""
    for path, mark in _named(folder, RESULT | REPORTED | SIMULATED | EXPORTED, ESTIMATORS):
        if _holds(path, mark):
            path.unlink(missing_ok=True)
    for name in (SIMULATIONS, EXPORT):
        with suppress(OSError):  # it is not there, or not empty
            (folder / name).rmdir()


def clear_estimator(folder: Path, name: str, unless: str | None = None) -> list[Path]:
    """Remove the FITS files that `reconstruct` made of one estimator, `unless` they carry this key."""
    files = [*kappa_files(folder, name), *(estimator_file(folder, name, kind) for kind in DELENSING)]
    removed = []
    for path in filter(Path.is_file, files):
        with path.open(encoding="latin-1") as file:
            header = file.read(HEADERS)
        own = "CREATOR = 'torchlens " in header and "RUNKEY" not in header
        if own and (unless is None or unless not in header):
            path.unlink()
            removed.append(path)
    return removed


def _named(folder: Path, marks: dict[str, str], estimators: Iterable[str]) -> Iterator[tuple[Path, str]]:
    """The files that have one of these names, and what each should hold."""
    for pattern, mark in marks.items():
        inside, _, name = pattern.replace("NAME", f"({'|'.join(estimators)})").rpartition("/")
        for path in sorted((folder / inside).glob("*")):
            if re.fullmatch(name, path.name):
                yield path, mark


def _holds(path: Path, text: str) -> bool:
    if not path.is_file() or not path.stat().st_size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
        return contents.find(text.encode()) >= 0
