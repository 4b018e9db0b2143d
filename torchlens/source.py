"""A digest of the code and the bundled data on which the numbers of a task depend."""

import hashlib
from collections.abc import Iterator
from fnmatch import fnmatchcase
from importlib.util import find_spec
from pathlib import Path

from torchlens.errors import ResourceError

PACKAGES = ("torchlens", "torchlens_kernels")
# These schedule tasks, or make something of their results on every run. All else counts, new files too.
NOT_NUMERICAL = {
    "torchlens": "*",
    "torchlens/cli": "*",
    "torchlens/bandpowers": "*",
    "torchlens/analysis": "check cluster collection earlier executors export figure outputs report* results "
    "run status store study* template worker",
    "torchlens/estimators": "cost",
    "torchlens/io": "write",
    "torchlens/sphere": "memory",
}


def numerical_files() -> Iterator[tuple[str, Path]]:
    """Each with its name inside the installation, which is the same on every machine."""
    for spec in filter(None, map(find_spec, PACKAGES)):
        package = Path(str(spec.origin)).parent
        for path in [*package.rglob("*.py"), *package.rglob("data/*.*")]:
            name = path.relative_to(package.parent)
            exempt = NOT_NUMERICAL.get(name.parent.as_posix(), "").split()
            # An editor's copies and locks have names that no module has.
            if path.stem.isidentifier() and not any(fnmatchcase(path.stem, stem) for stem in exempt):
                yield name.as_posix(), path


def source_digest() -> str:
    """Of the files as they are now."""
    state = hashlib.sha256()
    for name, path in sorted(numerical_files()):
        state.update(name.encode() + hashlib.sha256(path.read_bytes()).digest())
    return state.hexdigest()[:16]


LOADED = source_digest()


def running_code() -> str:
    """The digest of the code that this process runs. After an edit it may be running either version."""
    if source_digest() != LOADED:
        raise ResourceError("The source of torchlens has changed since it was imported. Restart Python.")
    return LOADED
