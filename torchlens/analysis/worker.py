"""What a process does with one task, whether it is the caller's own or a worker of a cluster."""

import gc
import pickle
import threading
from collections.abc import Callable

from torchlens import progress
from torchlens.analysis.store import Result, Store, Task
from torchlens.errors import TorchlensError

Job = Callable[[Task], Result]

_turn = threading.Lock()  # a joined cluster's workers may have several threads
_jobs: dict[tuple[str, bytes], Job] = {}


def perform(store: Store, job: Job, task: Task) -> None:
    try:
        if not store.has(task):  # another run may have got here first
            with progress.unlogged():
                rest = store.remainder(task)
                store.compute(rest, lambda: job(rest))
    except TorchlensError as error:
        error.prefix = f"Task {task}: "
        raise
    except Exception as error:
        error.add_note(f"In task {task}.")
        raise


def serve(run: str, pickled: bytes, pickled_task: bytes) -> None:
    """Perform a task with this worker's one live job.

    A new run gets a new copy even of an equal job, since the files that it reads may have changed.
    """
    with _turn:
        if (run, pickled) not in _jobs:
            _jobs.clear()
            gc.collect()  # two jobs may not fit on the card
            _jobs[run, pickled] = pickle.loads(pickled)
        store, task = pickle.loads(pickled_task)
        perform(store, _jobs[run, pickled], task)
