"""Reading HDF5 files that others may have open."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py


@contextmanager
def opened_hdf5(path: Path) -> Iterator[h5py.File]:
    """Through a Python file, so that HDF5 neither takes a lock nor objects to another's."""
    with path.open("rb") as raw, h5py.File(raw, "r") as file:
        yield file
