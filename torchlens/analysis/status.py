"""How far a run has come, read from its folder alone."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from statistics import fmean

from torchlens.analysis.store import Store, UnusableResult, statuses

WINDOW = 10  # mean task times over which throughput is measured


@dataclass
class Kind:
    """The tasks of one kind, and the seconds that each finished one took."""

    total: int = 0
    seconds: list[float] = field(default_factory=list)

    @property
    def left(self) -> int:
        return self.total - len(self.seconds)


@dataclass(frozen=True)
class Status:
    kinds: dict[str, Kind]
    concurrency: float  # tasks at work at once, of late
    silences: list[float]  # seconds since each live run's last sign of life
    used: int  # bytes
    stale: int

    @property
    def untimed(self) -> list[str]:
        """The kinds that `seconds_left` leaves out, since none of their tasks has finished."""
        return [name for name, kind in self.kinds.items() if not kind.seconds]

    @property
    def seconds_left(self) -> float:
        return sum(k.left * fmean(k.seconds) for k in self.kinds.values() if k.seconds) / self.concurrency


def read_status(store: Store) -> Status:
    tasks = list(dict.fromkeys(store.planned()))
    files = statuses(store.tasks.iterdir())
    kinds: dict[str, Kind] = defaultdict(Kind)
    spans = []
    for task in tasks:
        kinds[task.kind].total += 1
        if all(path in files for path in store.paths(task)):
            with suppress(UnusableResult):
                kinds[task.kind].seconds.append(seconds := store.seconds(task))
                end = max(files[path].st_mtime for path in store.paths(task))
                spans.append((end - seconds, end))
    used, stale = sum(file.st_size for file in files.values()), sum(store.stale(tasks).values())
    return Status(dict(kinds), _concurrency(spans), sorted(store.runs().values()), used, stale)


def _concurrency(spans: list[tuple[float, float]]) -> float:
    """Recent work over the time in which any was done, so that a pause between runs does not count."""
    if not spans:
        return 1
    reached = max(end for _, end in spans) - WINDOW * fmean(end - start for start, end in spans)
    work = busy = 0.0
    for start, end in sorted((max(start, reached), end) for start, end in spans if end > reached):
        work += end - start
        busy += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return work / busy if busy else 1
