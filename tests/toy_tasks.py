"""A cheap job that misbehaves on request, and a driver for a process of its own. Neither needs torch."""

import ctypes
import os
import resource
import signal
import sys
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from torchlens.analysis.executors import Executor
from torchlens.analysis.store import Store, Task, digest
from torchlens.errors import SplitError
from torchlens.host_memory import WORKERS


def tasks(count, kind="toy", faults=None):
    return [Task(kind, i, digest(kind, i), ((faults or {}).get(i),)) for i in range(count)]


def numbers(task):
    return np.random.default_rng(task.index).normal(size=2000)


def assert_undisturbed(store, wanted):
    for task in wanted:
        np.testing.assert_array_equal(store.load(task)["sky/numbers"], numbers(task))


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.02)


@dataclass
class Toy:
    """Notes in the folder `notes` each time that it builds its state or starts a task."""

    notes: Path

    def note(self, name):
        with (self.notes / name).open("a") as file:
            print(os.getpid(), file=file)

    def noted(self, name):
        """The processes that did."""
        path = self.notes / name
        return [int(line) for line in path.read_text().split()] if path.exists() else []

    @cached_property
    def state(self):
        self.note("built")
        return np.array(
            [os.environ.get(name, "") for name in ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", WORKERS)], "S"
        )

    def __call__(self, task):
        state, (fault,) = self.state, task.inputs
        self.note(str(task))
        _, unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
        if fault == "die" or (fault == "die once" and len(self.noted(str(task))) == 1):
            os.kill(os.getpid(), signal.SIGKILL)
        elif fault == "refuse":
            raise SplitError("units", (1,), "Split 1 is in K.", "Say so.")
        elif fault == "bug":
            raise ZeroDivisionError
        elif fault == "wait":
            until((self.notes / "go").exists)
        elif fault == "meet":  # returns only if two run at once
            self.note("met")
            until(lambda: len(self.noted("met")) >= 2)
        elif fault == "hold the GIL":
            ctypes.PyDLL(None).sleep(6)  # Dask always bears 5 s of silence
        elif fault == "fill the disk":  # from now on, writes fail part of the way through
            resource.setrlimit(resource.RLIMIT_FSIZE, (4096, unlimited))
        return {"sky/numbers": numbers(task), "environment": state}


if __name__ == "__main__":
    import toy_tasks  # a class of __main__ would be pickled whole
    from torchlens import progress_bars
    from torchlens.cli.commands import app, main, plain_errors
    from torchlens.cli.tasks import Scheduler, Workers

    @app.command()
    @plain_errors()
    def toy(folder: Path, workers: Workers = None, scheduler: Scheduler = None):
        store, wanted = Store(folder), tasks(8, faults={3: "wait"})
        store.plan(wanted)
        with progress_bars(), Executor(store, workers, scheduler, device="cpu") as executor:
            executor.run(toy_tasks.Toy(folder), wanted)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    sys.argv.insert(1, "toy")
    main()
