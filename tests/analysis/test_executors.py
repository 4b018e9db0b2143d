"""In this process, on real local clusters, and in drivers that are killed."""

import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress

import dask
import distributed
import psutil
import pytest
import torch

import toy_tasks
from torchlens import progress
from torchlens.analysis import cluster
from torchlens.analysis.executors import Executor
from torchlens.analysis.store import Store
from torchlens.errors import InputError, ResourceError, SplitError
from toy_tasks import Toy, assert_undisturbed, tasks, until


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path)


@pytest.fixture
def toy(tmp_path):
    return Toy(tmp_path)


def run(store, job, wanted, **options):
    with Executor(store, **options) as executor:
        executor.run(job, wanted)


def starts(toy, wanted):
    return [len(toy.noted(str(task))) for task in wanted]


def test_a_rerun_does_only_what_is_missing_or_cut_short(store, toy):
    run(store, toy, tasks(3) * 2)
    os.truncate(store.path(tasks(3)[1]), 9000)
    run(store, toy, tasks(5))
    assert starts(toy, tasks(5)) == [1, 2, 1, 1, 1]
    assert toy.noted("built") == [os.getpid()]
    assert_undisturbed(store, tasks(5))


def test_shards_share_out_the_full_list(store, toy):
    run(store, toy, tasks(2))
    run(store, toy, tasks(7), shard=(1, 3))
    assert starts(toy, tasks(7)) == [1, 1, 0, 0, 1, 0, 0]
    for index in (0, 2):
        run(store, toy, tasks(7), shard=(index, 3))
    assert starts(toy, tasks(7)) == [1] * 7
    with Executor(store, shard=(2, 3)) as executor:
        executor.run(toy, tasks(2, "needed"), shared=True)
    assert_undisturbed(store, tasks(7) + tasks(2, "needed"))


def test_a_log_has_one_line_for_each_task(store, capsys):
    def job(_):
        with progress.task("Inner") as advance:
            advance(1, "step")
        return {}

    with progress.progress_bars():
        run(store, job, tasks(2))
    assert capsys.readouterr().err.strip().splitlines() == ["Tasks: 1/2 toy 0", "Tasks: 2/2 toy 1"]


@pytest.mark.parametrize(
    "options",
    [
        {"workers": 0},
        {"workers": 1, "scheduler": "127.0.0.1:1"},
        {"scheduler": " "},
        {"shard": (2, 2)},
        {"shard": (-1, 2)},
        {"workers": 2, "device": "cuda:1"},
    ],
)
def test_bad_options_are_refused(store, options):
    with pytest.raises(InputError):
        Executor(store, **options)


@pytest.mark.parametrize(
    ("visible", "count", "device", "cards"),
    [
        (None, 4, None, ["0", "1"]),
        ("5, GPU-ab,7", 3, "cuda", ["5", "GPU-ab"]),
        ("", 0, None, [None, None]),
        ("3", 1, "cpu", [None, None]),
    ],
)
def test_each_worker_gets_a_card(monkeypatch, visible, count, device, cards):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "")
    if visible is None:
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert [env.get("CUDA_VISIBLE_DEVICES") for env in cluster.environments(2, device)] == cards


def test_more_workers_than_cards_are_refused(store, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(ResourceError, match="3 workers need 3 GPUs, and this process sees 2"):
        Executor(store, workers=3)


def test_no_cluster_starts_for_nothing(store, toy, monkeypatch):
    run(store, toy, tasks(2))
    monkeypatch.delattr(cluster, "started")
    run(store, toy, tasks(2), workers=2, device="cpu")
    assert starts(toy, tasks(2)) == [1, 1]


class TestLocalCluster:
    """One cluster of two serves all these, so each also shows that it outlives the faults before."""

    @pytest.fixture(scope="class")
    @classmethod
    def executor(cls, tmp_path_factory):
        # Limits of a user's own, which the tests' tasks exceed.
        strict = {"distributed.scheduler.worker-ttl": "500ms", "distributed.worker.memory.terminate": 1e-6}
        with pytest.MonkeyPatch.context() as patch, dask.config.set(strict):
            patch.setattr(cluster, "_cards", lambda: ["4", "6"])
            patch.setattr(cluster, "CPU_COUNT", 7)
            patch.delenv("OMP_NUM_THREADS", raising=False)
            with Executor(Store(tmp_path_factory.mktemp("out")), workers=2) as executor:
                yield executor
            assert "OMP_NUM_THREADS" not in os.environ

    def test_each_worker_keeps_one_job_and_one_card(self, executor, toy):
        first, second = tasks(6, "first", {0: "meet", 1: "meet"}), tasks(6, "second")
        executor.run(toy, first)
        executor.run(toy, second)
        assert_undisturbed(executor.store, first + second)
        assert len(toy.noted("built")) == len(set(toy.noted("built")) - {os.getpid()}) == 2
        found = {tuple(executor.store.load(task)["environment"]) for task in first}
        assert found == {(b"4", b"3", b"2"), (b"6", b"3", b"2")}
        processes = map(psutil.Process, [os.getpid(), *toy.noted("built")])
        sockets = [s for process in processes for s in process.net_connections() if s.status == "LISTEN"]
        assert {s.laddr.ip for s in sockets} == {"127.0.0.1"}

    def test_more_workers_than_tasks_and_a_silent_worker(self, executor, toy):
        executor.run(toy, wanted := tasks(1, "silent", {0: "hold the GIL"}))
        executor.run(toy, tasks(2, "after", {0: "meet", 1: "meet"}))
        assert len(toy.noted("built")) == 2  # neither was restarted
        assert starts(toy, wanted) == [1]
        assert_undisturbed(executor.store, wanted)

    def test_errors_arrive_as_themselves(self, executor, toy):
        with pytest.raises(SplitError, match=r"^Task refused 5: Split 1 is in K\. Say so\.$") as caught:
            executor.run(toy, wanted := tasks(6, "refused", {5: "refuse"}))
        assert caught.value.splits == (1,)
        assert sum(map(executor.store.has, wanted)) >= 4
        with pytest.raises(ZeroDivisionError, match="In task bug 0"):
            executor.run(toy, tasks(1, "bug", {0: "bug"}))

    def test_a_killed_worker_and_a_truncated_result(self, executor, toy):
        executor.run(toy, wanted := tasks(8, "killed", {4: "die once"}))
        os.truncate(executor.store.path(wanted[1]), 9000)
        executor.run(toy, wanted)
        assert starts(toy, wanted) == [1, 2, 1, 1, 2, 1, 1, 1]
        assert_undisturbed(executor.store, wanted)

    def test_a_task_that_always_kills_its_worker(self, executor, toy):
        with pytest.raises(ResourceError, match="Task deadly 1: its worker died 3 times"):
            executor.run(toy, wanted := tasks(4, "deadly", {1: "die"}))
        executor.run(toy, tasks(4, "deadly"))
        assert starts(toy, wanted) == [1, 4, 1, 1]
        assert_undisturbed(executor.store, wanted)

    def test_workers_that_are_slow_to_end_fail_nothing(self, executor, toy, monkeypatch):
        async def slowly(process, **options):
            await kill(process, **options)
            raise TimeoutError  # as Dask does, with no message, if a killed process outlasts its patience

        executor.run(toy, tasks(2, "last", {0: "meet", 1: "meet"}))
        kill = distributed.nanny.WorkerProcess.kill
        monkeypatch.setattr(distributed.nanny.WorkerProcess, "kill", slowly)
        executor.dismiss()
        assert not any(map(psutil.pid_exists, toy.noted("built")))


def test_a_full_disk_loses_nothing(store, toy):
    with pytest.raises(ResourceError, match=r"Task toy 3: .* cannot be written"):
        run(store, toy, tasks(4, faults={3: "fill the disk"}), workers=1, device="cpu")
    assert set(store.tasks.iterdir()) == set(map(store.path, tasks(3)))
    run(store, toy, tasks(4))
    assert starts(toy, tasks(4)) == [1, 1, 1, 2]
    assert_undisturbed(store, tasks(4))


class TestJoinedCluster:
    @pytest.fixture
    def other(self):
        with distributed.LocalCluster(
            n_workers=1,
            threads_per_worker=2,
            processes=False,
            protocol="tcp://",
            host="127.0.0.1",
            dashboard_address=None,
        ) as other:
            yield other

    def test_each_run_builds_its_job_once(self, store, toy, other):
        for count in (4, 8):
            run(store, toy, tasks(count), scheduler=other.scheduler_address)
        assert len(toy.noted("built")) == 2
        assert_undisturbed(store, tasks(8))

    def test_workers_must_have_this_code_and_folder(self, store, toy, other, monkeypatch):
        with Executor(store, scheduler=other.scheduler_address) as executor:
            with monkeypatch.context() as patch, pytest.raises(ResourceError, match=r"needs torchlens 0\.0"):
                patch.setattr(cluster, "__version__", "0.0")
                executor.run(toy, tasks(1))
            with monkeypatch.context() as patch, pytest.raises(ResourceError, match="with the code edited"):
                patch.setattr(cluster, "LOADED", "edited")
                executor.run(toy, tasks(1))
            for marker in store.runs():  # as a node sees a folder of that name on its own disk
                marker.unlink()
            with pytest.raises(ResourceError, match="does not see"):
                executor.run(toy, tasks(1))
        assert starts(toy, tasks(1)) == [0]

    def test_a_lost_scheduler(self, store, toy, other):
        def lose():
            until(lambda: toy.noted("toy 0"))
            for stream in list(other.scheduler.client_comms.values()):
                other.loop.add_callback(stream.abort)

        (thread := threading.Thread(target=lose)).start()
        with pytest.raises(ResourceError, match="scheduler was lost"):
            run(store, toy, tasks(1, faults={0: "wait"}), scheduler=other.scheduler_address)
        toy.note("go")
        thread.join()

    def test_no_workers(self, store, toy, other):
        other.scale(0)
        until(lambda: not other.scheduler.workers)
        other.scheduler.no_workers_timeout = 0.1
        with pytest.raises(ResourceError, match="There has been no worker"):
            run(store, toy, tasks(1), scheduler=other.scheduler_address)

    @pytest.mark.parametrize("scheme", ["", "tls://", "tpc://"])
    def test_an_address_that_does_not_answer(self, store, toy, scheme):
        with socket.socket() as closed, dask.config.set({"distributed.comm.timeouts.connect": "200ms"}):
            closed.bind(("127.0.0.1", 0))
            with pytest.raises(ResourceError, match="No Dask scheduler answers"):
                run(store, toy, tasks(1), scheduler=f"{scheme}127.0.0.1:{closed.getsockname()[1]}")


@contextmanager
def driver(folder, *options):
    """A run of eight tasks, whose fourth waits for the note "go"."""
    with subprocess.Popen(
        [sys.executable, toy_tasks.__file__, folder, *options],
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.parametrize(
    ("send", "stop"), [(os.kill, signal.SIGKILL), (os.kill, signal.SIGTERM), (os.killpg, signal.SIGINT)]
)
def test_a_stopped_driver_leaves_no_worker_and_resumes(store, toy, send, stop):
    with driver(store.folder, "--workers=1") as process:
        until(lambda: toy.noted("toy 3"))
        send(process.pid, stop)
        _, said = process.communicate(timeout=60)  # ends only when no worker holds the pipe
    if stop != signal.SIGKILL:
        assert process.returncode == 128 + stop
        assert [line[:6] for line in said.splitlines() if line and not line.startswith("Tasks")] == ["Error:"]
        assert not store.runs()
    run(store, toy, tasks(8))
    assert starts(toy, tasks(8)) == [1, 1, 1, 2, 1, 1, 1, 1]
    assert_undisturbed(store, tasks(8))


def test_two_runs_on_one_folder(store, toy):
    with driver(store.folder, "--workers=1") as first, driver(store.folder) as second:
        until(lambda: len(toy.noted("toy 3")) == 2)
        assert len(store.runs()) == 2
        toy.note("go")
        assert first.wait(60) == second.wait(60) == 0
    assert_undisturbed(store, tasks(8))
    assert set(store.tasks.iterdir()) == {store.tasks / "plan.json", *map(store.path, tasks(8))}
