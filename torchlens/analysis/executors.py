"""Where tasks run: in this process, or on a Dask cluster."""

from collections.abc import Callable, Iterable
from typing import Self

from torchlens import progress
from torchlens.analysis.store import Result, Store, Task
from torchlens.errors import InputError, TorchlensError

Job = Callable[[Task], Result]


class Executor:
    """Computes the tasks that a store lacks."""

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
        if shard is not None and not 0 <= shard[0] < shard[1]:
            raise InputError(f"There is no shard {shard[0]}/{shard[1]}: I/N needs 0 <= I < N.")
        self.store, self.shard = store, shard

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def run(self, job: Job, tasks: Iterable[Task], shared: bool = False) -> None:
        """Compute and save the missing tasks: this shard's, or all if they are `shared`."""
        index, count = (0, 1) if shared or self.shard is None else self.shard
        missing = [task for task in list(tasks)[index::count] if not self.store.has(task)]
        with progress.task("Tasks", len(missing)) as advance, progress.unlogged():
            for task in missing:
                try:
                    self.store.compute(task, lambda task=task: job(task))
                except TorchlensError as error:
                    error.args = (f"Task {task}: {error}",)
                    raise
                advance(1, str(task))
