"""Where tasks run: in this process, or on a Dask cluster."""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from torchlens import progress
from torchlens.analysis.store import Store, Task
from torchlens.analysis.worker import Job, perform
from torchlens.errors import InputError, ResourceError

__all__ = ["Executor", "Job"]


class Executor:
    """Computes the tasks that a store lacks: here, on `workers` local ones, or on a `scheduler`'s cluster.

    A job is small and picklable, and builds its heavy state on first use. A worker keeps one live copy.
    Shard `(i, n)` does every n-th task of a list, from the i-th on.
    """

    def __init__(
        self,
        store: Store,
        workers: int | None = None,
        scheduler: str | None = None,
        shard: tuple[int, int] | None = None,
        device: str | None = None,
    ) -> None:
        if workers is not None and scheduler is not None:
            raise InputError("Give either workers, to start a cluster, or a scheduler, to join one.")
        if workers is not None and workers < 1:
            raise InputError(f"A cluster needs at least one worker, not {workers}.")
        if scheduler is not None and not scheduler.strip():
            raise InputError("The scheduler's address is empty.")
        if shard is not None and not 0 <= shard[0] < shard[1]:
            raise InputError(f"There is no shard {shard[0]}/{shard[1]}: I/N needs 0 <= I < N.")
        self.store, self.scheduler, self.shard = store, scheduler, shard
        self._cluster = None if workers is None and scheduler is None else _import_cluster()
        self._environments = self._cluster.environments(workers, device) if self._cluster and workers else []
        self._stack, self._workers = ExitStack(), ExitStack()

    def __enter__(self) -> Self:
        self._marker: Path = self._stack.enter_context(self.store.in_use())
        self._stack.enter_context(self._workers)
        return self

    def __exit__(self, *failure: Any) -> None:
        vars(self).pop("_client", None)
        self._stack.__exit__(*failure)

    def run(self, job: Job, tasks: Iterable[Task], shared: bool = False) -> None:
        """Compute and save the missing tasks: this shard's, or all if they are `shared`."""
        index, count = (0, 1) if shared or self.shard is None else self.shard
        missing = [task for task in dict.fromkeys(list(tasks)[index::count]) if not self.store.has(task)]
        if not missing:
            return
        with progress.task("Tasks", len(missing)) as advance:
            if self._cluster is None:
                for task in missing:
                    perform(self.store, job, task)
                    advance(1, str(task))
            else:
                self._cluster.distribute(self._client, self.store, self._marker, job, missing, advance)

    def dismiss(self) -> None:
        """End the local workers, or leave the joined cluster. Later tasks get new ones."""
        vars(self).pop("_client", None)
        self._workers.close()

    @cached_property
    def _client(self) -> Any:
        cluster = _import_cluster()
        client = cluster.joined(self.scheduler) if self.scheduler else cluster.started(self._environments)
        return self._workers.enter_context(client)


def _import_cluster() -> Any:
    try:
        from torchlens.analysis import cluster
    except ModuleNotFoundError as error:
        raise ResourceError(f"A cluster needs {error.name}, which the extra `cluster` installs.") from None
    return cluster
