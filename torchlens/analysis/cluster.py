"""Dask clusters: starting a local one, joining one, and handing it tasks."""

import logging
import os
import queue
import signal
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from multiprocessing import resource_tracker
from pathlib import Path
from secrets import token_hex
from typing import Any

import cloudpickle
import cryptography  # noqa: F401 (Dask makes its keys with it: if it is missing, say so before any work)
import dask
import distributed
from dask.system import CPU_COUNT
from distributed.utils import silence_logging_cmgr

from torchlens import __version__
from torchlens.analysis.store import Store, Task
from torchlens.analysis.worker import Job
from torchlens.errors import InputError, ResourceError
from torchlens.host_memory import WORKERS
from torchlens.progress import Advance
from torchlens.source import LOADED

LOOPBACK = "127.0.0.1"
THREADS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
UNFIT = "unfit worker"  # tags a plain RuntimeError, since such a worker may lack our own classes
RESUME = "Finished tasks are saved: run again to resume."

# Dask expects short tasks. Ours may hold the GIL, and so miss every heartbeat, for as long as they like.
SETTINGS: dict[str, Any] = {
    "distributed.scheduler.worker-ttl": None,
    "distributed.scheduler.allowed-failures": 2,
    "distributed.scheduler.worker-saturation": 1.0,  # no task waits behind a long one
    "distributed.scheduler.unknown-task-duration": "1 minute",
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
    "distributed.diagnostics.nvml": False,
    "distributed.comm.timeouts.tcp": "10 minutes",
    "distributed.admin.tick.limit": "1 day",
    "distributed.deploy.lost-worker-timeout": "10 minutes",
}


def environments(workers: int, device: str | None) -> list[dict[str, str]]:
    """The variables that give each local worker a card of its own, if it is to use one."""
    kind, _, number = (device or "cuda").partition(":")
    if number and workers > 1 and kind == "cuda":
        raise InputError(
            f"Each worker takes a GPU of its own, so they cannot all use {device}. "
            "Ask for cuda, and choose the cards with CUDA_VISIBLE_DEVICES."
        )
    cards = _cards() if kind == "cuda" and not number else []
    if 0 < len(cards) < workers:
        raise ResourceError(
            f"{workers} workers need {workers} GPUs, and this process sees {len(cards)}. "
            "Ask for fewer, or for the device cpu."
        )
    return [{"CUDA_VISIBLE_DEVICES": cards[index]} if cards else {} for index in range(workers)]


def _cards() -> list[str]:
    import torch

    count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return [str(name).strip() for name in (visible.split(",") if visible else range(count))][:count]


@contextmanager
def started(variables: Sequence[dict[str, str]]) -> Iterator[distributed.Client]:
    """A cluster on this machine, with one worker for each set of environment variables."""
    listening = {
        "host": LOOPBACK,
        "protocol": "tls://",  # other users of the machine can reach the loopback too
        "security": distributed.Security.temporary(),
        "dashboard": False,
        "dashboard_address": f"{LOOPBACK}:0",
    }
    scheduler = {"cls": distributed.Scheduler, "options": listening | {"port": 0}}
    options = listening | {"nthreads": 1, "memory_limit": 0, "silence_logs": logging.CRITICAL}
    workers = {
        index: {"cls": _Nanny, "options": options | {"env": env | {WORKERS: str(len(variables))}}}
        for index, env in enumerate(variables)
    }
    with ExitStack() as stack:
        stack.enter_context(dask.config.set(SETTINGS | {"distributed.scheduler.no-workers-timeout": "5m"}))
        stack.enter_context(_environment({}))  # a nanny changes it whenever it restarts its worker
        with _environment(_thread_limits(len(workers))), _interrupts_held():
            try:
                cluster = distributed.SpecCluster(
                    workers, scheduler, security=listening["security"], silence_logs=logging.CRITICAL
                )
            except (RuntimeError, OSError) as error:
                raise ResourceError(
                    f"The workers did not start ({error.__cause__ or error!r}). A script that starts them "
                    'must do so under `if __name__ == "__main__":`.'
                ) from error
            stack.enter_context(cluster)
        client = stack.enter_context(_Client(cluster, set_as_default=False))
        try:
            yield client
        except BaseException:
            for nanny in list(cluster.workers.values()):  # rather than wait for tasks that nobody wants
                nanny.close_gracefully()
                if pid := nanny.pid:
                    with suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
            raise


def _thread_limits(workers: int) -> dict[str, str]:
    """An equal share of the cores, or less where the user has set less."""
    share, limit = max(CPU_COUNT // workers, 1), os.environ.get("OMP_NUM_THREADS", "")
    return dict.fromkeys(THREADS, str(min(share, int(limit) or share) if limit.isdecimal() else share))


@contextmanager
def _environment(changes: dict[str, str]) -> Iterator[None]:
    """Libraries read their thread limits as they load, so a worker must inherit them from this process."""
    names = {*changes, *dask.config.get("distributed.nanny.pre-spawn-environ"), "PYTHONHASHSEED"}
    before = {name: os.environ[name] for name in names if name in os.environ}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name in names:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextmanager
def _interrupts_held() -> Iterator[None]:
    """Threads and processes started inside never see Ctrl-C, which leaves it to the caller to end them."""
    resource_tracker.ensure_running()  # starting it lifts the block
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def joined(address: str) -> Iterator[distributed.Client]:
    with silence_logging_cmgr(logging.CRITICAL):
        try:
            client = _Client(address, set_as_default=False)
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise ResourceError(f"No Dask scheduler answers at {address!r}: {error}") from error
        with client:
            yield client


class _Nanny(distributed.Nanny):
    async def close(self, *arguments: Any, **options: Any) -> str:
        # On a busy machine a killed worker can take longer to go than Dask waits. No work is lost by that.
        with suppress(TimeoutError):
            await super().close(*arguments, **options)
        return "OK"


class _Client(distributed.Client):
    def start(self, **options: Any) -> None:
        try:
            super().start(**options)
        except BaseException:
            self.close()  # left half open, it blocks the interpreter's exit for a minute
            raise


def distribute(
    client: distributed.Client, store: Store, marker: Path, job: Job, tasks: Sequence[Task], advance: Advance
) -> None:
    """Return once all tasks are saved, or raise at the first that fails."""
    # As bytes, which the scheduler passes on without importing what they need.
    pickled = [cloudpickle.dumps((store, task)) for task in tasks]
    keys = [f"torchlens-{token_hex(16)}" for _ in tasks]
    futures = client.map(_entry(str(marker), cloudpickle.dumps(job)), pickled, key=keys)
    pending = dict(zip(futures, tasks, strict=True))
    try:
        for future in _as_they_end(client, futures, advance):
            if future.cancelled():
                raise ResourceError(f"The Dask scheduler was lost. {RESUME}")
            if future.status == "error":
                # A dying worker takes with it the tasks that waited there, so blame the first.
                failed = next(other for other in pending if other.status == "error")
                raise _explained(failed.exception().with_traceback(failed.traceback()), pending[failed])
            advance(1, str(pending.pop(future)))
            future.release()  # or Dask would repeat the task if its worker died
    finally:
        for future in pending:
            future.release()
    list(store.tasks.iterdir())  # makes NFS forget that the results were missing


def _entry(marker: str, job: bytes) -> Callable[[bytes], None]:
    """A closure is sent whole, so it can report even from a worker with another torchlens, or none."""

    def enter(task: bytes) -> None:
        worker = f"A worker on {socket.gethostname()}"
        try:
            version, code = import_module("torchlens").__version__, import_module("torchlens.source").LOADED
            found = f"{version} with the code {code}"
        except (ImportError, AttributeError):
            found = "missing or older"
        if found != (needed := f"{__version__} with the code {LOADED}"):
            raise RuntimeError(UNFIT, f"{worker} needs torchlens {needed}, and its own is {found}.")
        if not Path(marker).exists():
            folder = Path(marker).parents[1]
            raise RuntimeError(UNFIT, f"{worker} does not see {folder}. It must be on a shared file system.")
        import_module("torchlens.analysis.worker").serve(marker, job, task)

    return enter


def _as_they_end(client: distributed.Client, futures: Sequence[Any], advance: Advance) -> Iterator[Any]:
    """Also says when workers come and go, since a batch queue can keep them for hours."""
    ended: queue.SimpleQueue[Any] = queue.SimpleQueue()
    for future in futures:
        future.add_done_callback(ended.put)
    left, workers = len(futures), None
    while left:
        try:
            yield ended.get(timeout=1)
            left -= 1
        except queue.Empty:
            with suppress(OSError):  # a lost scheduler also ends the futures
                before, workers = workers, len(client.nthreads())
                if workers != before:
                    advance(0, f"workers: {workers}" if workers else "waiting for workers")


def _explained(error: BaseException, task: Task) -> BaseException:
    if isinstance(error, distributed.KilledWorker):
        deaths = f"its worker died {error.allowed_failures + 1} times"
        return ResourceError(f"Task {task}: {deaths}, as happens when memory runs out. {RESUME}")
    if isinstance(error, distributed.scheduler.NoWorkerError):
        return ResourceError(f"There has been no worker for {error.timeout:.0f} s. {RESUME}")
    if isinstance(error, RuntimeError) and error.args[:1] == (UNFIT,):
        return ResourceError(error.args[1])
    return error
