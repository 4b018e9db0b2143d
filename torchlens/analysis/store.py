"""Results of tasks in HDF5 files, found again by a key that covers all they depend on."""

import io
import json
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import quote, unquote

import h5py
import numpy as np

from torchlens.analysis.digests import digest, file_digest
from torchlens.errors import InputError, ResourceError, TorchlensError
from torchlens.hdf5 import opened_hdf5
from torchlens.writing import PARTIAL, PathLike, atomic

__all__ = ["Result", "Store", "Task", "UnusableResult", "digest", "file_digest"]

FORMAT_VERSION = 1
SMALL = 2**20  # bytes up to which `has` checks every number
ABANDONED = 600  # seconds without a write, after which a writer is taken for dead
HEARTBEAT = 20  # seconds
PLAN, RUNNING = "plan.json", "running-"
UNPLANNED = "null"

Result = dict[str, np.ndarray]


@dataclass(frozen=True)
class Task:
    """One piece of work. `key` is a digest of all that it depends on; `inputs` are small arguments.

    `parts` has the names and keys of results that are quicker made together, but are each stored and
    found again alone. The array `NAME/...` belongs to the part NAME, and any other to the task itself.
    """

    kind: str
    index: int
    key: str
    inputs: tuple = field(default=(), compare=False)
    parts: dict[str, str] = field(default_factory=dict, compare=False)

    @property
    def stored(self) -> dict[str | None, "Task"]:
        """A plain task for each of its files: those of the parts by name, and its own under None."""
        files: dict[str | None, Task] = {
            name: Task(f"{self.kind}.{name}", self.index, key) for name, key in self.parts.items()
        }
        return files | {None: Task(self.kind, self.index, self.key)}

    def part_of(self, array: str) -> str | None:
        name = array.partition("/")[0]
        return name if name in self.parts else None

    def __str__(self) -> str:
        return f"{self.kind} {self.index}"


class UnusableResult(TorchlensError):
    """A result is missing or damaged, and a rerun computes it."""


class Store:
    """The results under `folder/tasks`. Any number of processes may use it at once, with no locks."""

    def __init__(self, folder: PathLike) -> None:
        self.folder = Path(folder).expanduser().absolute()  # workers have their own working directory
        self.tasks = self.folder / "tasks"
        self._plan = UNPLANNED
        self._markers: list[Path] = []

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return type(self), (self.folder,)  # a job that holds a store stays small, and the same

    def path(self, task: Task) -> Path:
        return self.tasks / quote(f"{task.kind}-{task.index:05d}-{task.key}.h5", safe="")

    def paths(self, task: Task) -> list[Path]:
        """With those of its parts."""
        return [self.path(one) for one in task.stored.values()]

    def has(self, task: Task) -> bool:
        """Whether a whole result is there. Damage to the numbers of a large one shows only at `load`."""
        try:
            for one in task.stored.values():
                with self._open(one) as file:
                    if file.id.get_filesize() <= SMALL:
                        for name in file:
                            _checked(file[name])
        except UnusableResult:
            return False
        return True

    def remainder(self, task: Task) -> Task:
        """The task without the parts that are there already."""
        missing = {name: key for name, key in task.parts.items() if not self.has(task.stored[name])}
        return replace(task, parts=missing)

    def seconds(self, task: Task) -> float:
        """How long the task took."""
        total = 0.0
        for one in task.stored.values():
            with self._open(one) as file:
                total += float(file.attrs["seconds"])
        return total

    def load(self, task: Task, names: Iterable[str] | None = None) -> Result:
        """The arrays with these names, or all. A damaged file is removed, so that a rerun replaces it."""
        wanted, result = None if names is None else list(names), {}
        for part, one in task.stored.items():
            if wanted is None or part in map(task.part_of, wanted):
                with self._open(one, discard=True) as file:
                    for name in file:
                        if wanted is None or unquote(name) in wanted:
                            result[unquote(name)] = _checked(file[name])
        # An unknown name is a KeyError, and no damage.
        return result if wanted is None else {name: result[name] for name in wanted}

    def save(self, task: Task, result: Result, seconds: float) -> None:
        files = task.stored
        if task.parts and self.has(files[None]):  # it came with other parts
            del files[None]
        for part, one in files.items():
            arrays = {name: value for name, value in result.items() if task.part_of(name) == part}
            self._write(one, arrays, seconds / len(files))

    def _write(self, task: Task, result: Result, seconds: float) -> None:
        # HDF5 can crash when a write fails, so the file is built in memory. From format 1.10 on it has
        # checksums of all its structure, except strings of variable length.
        image = io.BytesIO()
        with h5py.File(image, "w", libver=("v110", "v110"), track_order=True) as file:
            file.attrs.update(format_version=FORMAT_VERSION, seconds=seconds, task=_identity(task))
            for name, value in result.items():
                dataset = file.create_dataset(quote(name, safe=""), data=(array := np.asarray(value)))
                dataset.attrs["digest"] = np.bytes_(digest(array))
        with atomic(self.path(task), overwrite=True) as partial:
            partial.write_bytes(image.getbuffer())

    def compute(self, task: Task, compute: Callable[[], Result]) -> Result:
        """Compute, time and save."""
        start = time.perf_counter()
        result = {name: np.asarray(value) for name, value in compute().items()}
        self.save(task, result, time.perf_counter() - start)
        return result

    def obtain(self, task: Task, compute: Callable[[], Result]) -> Result:
        """The saved result, or else a new one, which is saved."""
        with suppress(UnusableResult):
            return self.load(task)
        return self.compute(task, compute)

    def plan(self, tasks: Iterable[Task]) -> None:
        """Record every task of the run, those given to `obtain` too: all other results count as stale."""
        self._plan = json.dumps([(task.kind, int(task.index), task.key, task.parts) for task in tasks])
        for path in (*self._markers, self.tasks / PLAN):
            self._record(path)

    def planned(self) -> list[Task]:
        """The latest plan, without the tasks' inputs."""
        try:
            return _read_plan(self.tasks / PLAN)
        except (FileNotFoundError, NotADirectoryError):
            raise InputError(f"{self.folder} is not the output folder of a run.") from None

    @contextmanager
    def in_use(self) -> Iterator[Path]:
        """Keep a marker file fresh. It holds this run's plan, whose results are not stale for any other."""
        marker, ended = self.tasks / f"{RUNNING}{secrets.token_hex(6)}.json", threading.Event()

        def refresh() -> None:
            while not ended.wait(HEARTBEAT):
                with suppress(OSError, ResourceError):  # a task will report a full disk
                    if not marker.exists():  # pruned while this process was suspended
                        self._record(marker)
                    marker.touch()

        self._record(marker)
        self._markers.append(marker)
        (heart := threading.Thread(target=refresh, daemon=True)).start()
        try:
            yield marker
        finally:
            ended.set()
            heart.join()
            self._markers.remove(marker)
            marker.unlink(missing_ok=True)

    def runs(self) -> dict[Path, float]:
        """The markers of the runs that may be going on, with the seconds since each was refreshed."""
        ages = {path: _age(status) for path, status in statuses(self.tasks.glob(f"{RUNNING}*")).items()}
        return {path: age for path, age in ages.items() if age <= ABANDONED}

    def stale(self, tasks: Iterable[Task]) -> dict[Path, int]:
        """The files that neither these tasks nor a live run use, with their sizes in bytes."""
        # Listed before the markers are read, so that a run which starts meanwhile loses no new result.
        results = statuses(self.tasks.glob(f"*-{5 * '[0-9]'}*-*.h5"))
        used = list(tasks)
        for marker in self.runs():
            with suppress(FileNotFoundError):
                if marker.read_text() == UNPLANNED:  # that run may yet need any of them
                    results.clear()
                else:
                    used += _read_plan(marker)
        for task in used:
            for path in self.paths(task):
                results.pop(path, None)
        patterns = (f"{PARTIAL}*", f"*/{PARTIAL}*", f"tasks/{RUNNING}*")
        passing = statuses(path for pattern in patterns for path in self.folder.glob(pattern))
        left = {path: status for path, status in passing.items() if _age(status) > ABANDONED}
        return {path: status.st_size for path, status in sorted((results | left).items())}

    def _record(self, path: Path) -> None:
        with atomic(path, overwrite=True) as partial:
            partial.write_text(self._plan)

    @contextmanager
    def _open(self, task: Task, discard: bool = False) -> Iterator[h5py.File]:
        path = self.path(task)
        try:
            with opened_hdf5(path) as file:
                version = file.attrs["format_version"]
                if version == FORMAT_VERSION:
                    if file.attrs["task"] != _identity(task):
                        raise ValueError("it belongs to another task")
                    yield file
                    return
        except FileNotFoundError:
            raise UnusableResult(f"{path} is missing. Run again to compute it.") from None
        except (OSError, KeyError, ValueError, RuntimeError) as error:
            if getattr(error, "errno", None):  # the system's fault, and the file may well be good
                raise ResourceError(f"{path} cannot be read: {error}") from error
            if discard:
                with suppress(OSError):
                    path.unlink()
            raise UnusableResult(f"{path} was damaged ({error}). Run again to recompute it.") from error
        raise InputError(f"{path} has format version {version}, and this torchlens reads {FORMAT_VERSION}.")


def statuses(paths: Iterable[Path]) -> dict[Path, os.stat_result]:
    """Of those that exist: beside a live run, files come and go."""
    found = {}
    for path in paths:
        with suppress(FileNotFoundError):
            found[path] = path.stat()
    return found


def _age(status: os.stat_result) -> float:
    return max(time.time() - status.st_mtime, 0)


def _read_plan(path: Path) -> list[Task]:
    try:
        entries = json.loads(path.read_text())
        return [Task(kind, index, key, (), *parts) for kind, index, key, *parts in entries]
    except (ValueError, TypeError):
        raise InputError(f"{path} is damaged. Run again to rewrite it.") from None


def _identity(task: Task) -> np.bytes_:
    return np.bytes_(digest(task.kind, task.index, task.key))


def _checked(dataset: h5py.Dataset) -> np.ndarray:
    array = dataset[...]
    if np.bytes_(digest(array)) != dataset.attrs["digest"]:
        raise ValueError(f"the checksum of {unquote(dataset.name[1:])} is wrong")
    return array
