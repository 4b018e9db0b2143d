import errno
import os
import pickle
import subprocess
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from typer.testing import CliRunner

from torchlens.analysis import store as module
from torchlens.analysis.status import read_status
from torchlens.analysis.store import Store, Task, UnusableResult, digest, file_digest
from torchlens.cli.commands import app
from torchlens.cli.tasks import parse_shard
from torchlens.errors import InputError, ResourceError
from toy_tasks import tasks, until

TASK = Task("n0/map-cross", 3, digest("settings"))
RESULT = {
    "phi": np.arange(6, dtype=np.complex64) * 1j,
    "phi/curl": np.arange(6.0).reshape(2, 3).T,
    "scalar": np.array(2),
    "none": np.zeros((0, 3), np.float32),
    "flags": np.array([True, False]),
}


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path)


def same(found, expected):
    return list(found) == list(expected) and all(
        found[name].dtype == array.dtype and np.array_equal(found[name], array)
        for name, array in expected.items()
    )


def age(path, seconds):
    os.utime(path, (time.time() - seconds,) * 2)


@dataclass
class Beam:
    fwhm: float


def test_different_values_have_different_digests():
    zeros = np.zeros(4)
    values = [None, "None", False, 0, 0.0, 0j, "0", "", [], {}, [[]], [None], 0.1, np.float32(0.1)]
    values += [["a", "b"], ["ab"], ["ab", ""], [["a"], "b"], [["a", "b"]], {"a": "b"}, {"b": "a"}, {1: 1}]
    values += [{"1": 1}, Beam(1.0), Beam(2.0), {"fwhm": 1.0}, zeros, zeros.reshape(2, 2), zeros.astype(int)]
    values += [zeros.view(np.complex128), zeros.tolist(), zeros[:0], np.array(0.0), np.eye(4)[3]]
    values += [np.ma.array(zeros, mask=mask) for mask in np.eye(4)]
    assert len({digest(value) for value in values}) == len(values)


def test_equal_content_has_one_digest():
    array = np.arange(600_000.0).reshape(1000, -1)
    for other in (np.asfortranarray(array), array.astype(">f8"), torch.tensor(array, requires_grad=True)):
        assert digest(other) == digest(array)
    assert digest(array[::-1, ::2]) == digest(array[::-1, ::2].copy())
    assert digest({"a": (np.int64(1),), "b": Path("c")}) == digest({"b": "c", "a": [1]})
    changed = array.copy()
    changed[-1, -1] += 1
    assert digest(changed) != digest(array)


def test_digests_never_change(tmp_path):
    """Or every stored result would be computed again. The file's is the published SHA-256 of "abc"."""
    (tmp_path / "file").write_text("abc")
    assert file_digest(tmp_path / "file") == "ba7816bf8f01cfea414140de5dae2223"
    assert digest({"a": [1, 2.5, None, "é"]}, Beam(1.4), np.arange(3.0)) == "5a06677e578c70c86102bfd38ac69d57"


@pytest.mark.parametrize("value", [{1}, object(), print, Beam, np.array([None])])
def test_unknown_types_have_no_digest(value):
    with pytest.raises(TypeError):
        digest([value])


NAMES = st.text("a/%. é", max_size=3).map("phi{}".format)


@given(st.dictionaries(NAMES, arrays.arrays("c8", arrays.array_shapes(min_dims=0))))
def test_any_names_and_shapes_come_back(tmp_path_factory, result):
    store = Store(tmp_path_factory.getbasetemp() / "any")
    store.save(TASK, result, 1)
    assert digest(store.load(TASK)) == digest(result)


def test_a_result_is_found_by_its_key_alone(store):
    assert not store.has(TASK)
    store.save(TASK, RESULT, 2.5)
    assert same(store.load(replace(TASK, inputs=(1,))), RESULT)
    assert same(store.load(TASK, ["phi/curl"]), {"phi/curl": RESULT["phi/curl"]})
    assert store.seconds(TASK) == 2.5
    with pytest.raises(KeyError, match="other"):
        store.load(TASK, ["other"])
    changed = replace(TASK, key=digest("other settings"))
    assert same(store.obtain(changed, lambda: {"new": np.ones(1)}), {"new": np.ones(1)})
    assert same(store.obtain(TASK, pytest.fail), RESULT)
    store.path(TASK).replace(store.path(changed))
    assert not store.has(changed)


def test_parts_are_stored_and_found_alone(store):
    one, both = (
        replace(TASK, parts={name: digest(name) for name in names}) for names in (["phi"], ["phi", "scalar"])
    )
    store.save(one, {name: RESULT[name] for name in ("phi/curl", "flags")}, 2)
    assert store.has(one) and not store.has(both) and list(store.remainder(both).parts) == ["scalar"]
    store.save(store.remainder(both), {name: RESULT[name] for name in ("scalar", "flags")}, 3)
    assert same(store.load(both), {name: RESULT[name] for name in ("phi/curl", "scalar", "flags")})
    store.plan([both])
    assert read_status(store).kinds[TASK.kind].seconds == [5]
    assert list(store.stale([one])) == [store.path(both.stored["scalar"])]
    store.path(both.stored["phi"]).unlink()
    assert same(store.load(both, ["scalar"]), {"scalar": RESULT["scalar"]})
    assert read_status(store).kinds[TASK.kind].left == 1


def test_damage_anywhere_is_never_read_as_good(store):
    store.save(TASK, RESULT, 2.5)
    good, noticed = store.path(TASK).read_bytes(), 0
    for place in range(0, len(good), 23):
        store.path(TASK).write_bytes(good[:place])
        assert not store.has(TASK)
        store.path(TASK).write_bytes(good[:place] + bytes([good[place] ^ 4]) + good[place + 1 :])
        if store.has(TASK):  # the byte is padding
            assert same(store.load(TASK), RESULT)
        else:
            noticed += 1
    assert noticed > 50


def test_a_large_result_heals_at_load(store):
    result = {"small": np.ones(3), "large": np.arange(module.SMALL, dtype=np.float32)}
    for heal in (False, True):
        store.save(TASK, result, 1)
        with store.path(TASK).open("r+b") as file:
            file.seek(module.SMALL)
            file.write(b"rot")
        assert store.has(TASK)
        assert same(store.load(TASK, ["small"]), {"small": np.ones(3)})
        if heal:
            store.obtain(TASK, lambda: result)
        else:
            with pytest.raises(UnusableResult, match=r"checksum of large.*Run again"):
                store.load(TASK)
            assert not store.has(TASK)
    assert same(store.load(TASK), result)


def test_a_full_disk_keeps_the_old_file_and_leaves_no_other(store, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    store.save(TASK, RESULT, 1)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ResourceError, match="No space left"):
        store.save(TASK, {}, 1)
    assert list(store.tasks.iterdir()) == [store.path(TASK)]
    assert same(store.load(TASK), RESULT)


def test_a_file_that_may_be_good_is_never_removed(store, monkeypatch):
    def failing(*_, **__):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    store.save(TASK, RESULT, 1)
    with monkeypatch.context() as patch, pytest.raises(ResourceError, match="cannot be read"):
        patch.setattr(h5py, "File", failing)
        store.load(TASK)
    with monkeypatch.context() as patch, pytest.raises(InputError, match="format version 1"):
        patch.setattr(module, "FORMAT_VERSION", 0)
        store.obtain(TASK, dict)
    assert same(store.load(TASK), RESULT)


def test_stale_files_are_those_that_no_run_uses(store):
    for task in (old := tasks(3)):
        store.save(task, RESULT, 1)
    for name in (".partial-dead.h5", "running-dead.json", "mine.h5", ".partial-live.h5"):
        (store.tasks / name).write_text("12345")
        age(store.tasks / name, 0 if "live" in name else 3600)
    expected = {store.tasks / ".partial-dead.h5": 5, store.tasks / "running-dead.json": 5}
    expected[store.path(old[2])] = store.path(old[2]).stat().st_size
    other = Store(store.folder)
    with other.in_use():
        assert not store.stale([]).keys() & set(map(store.path, old))
        other.plan(old[1:2])
        store.plan(old[:1])
        assert store.stale(old[:1]) == expected
    assert store.stale(old[:1]).keys() == {*expected, store.path(old[1])}
    assert all(map(store.has, old))


def test_a_run_keeps_its_marker_fresh(store, monkeypatch):
    monkeypatch.setattr(module, "HEARTBEAT", 0.01)
    store.plan(tasks(100))
    with store.in_use() as marker:
        age(marker, 3600)
        until(store.runs)
        assert pickle.dumps(store) == pickle.dumps(Store(store.folder))
    assert not store.runs()


def test_time_left_follows_recent_throughput(store):
    """Two at once, after a pause that follows a start with one."""
    store.plan(tasks(106) + tasks(1, "later"))
    ends = [90_000, 89_900, 200, 200, 100, 100]
    for task, ago in zip(tasks(6), ends, strict=True):
        store.save(task, {}, 100)
        age(store.path(task), ago)
    found = read_status(store)
    assert found.seconds_left == pytest.approx(100 * 100 / 2, rel=0.01)
    assert found.untimed == ["later"]


def status(*arguments):
    done = CliRunner().invoke(app, ["status", *map(str, arguments)])
    return done.exit_code, " ".join(done.output.split())


def test_status_and_prune(store):
    assert status(store.folder) == (1, f"Error: {store.folder} is not the output folder of a run.")
    for task in tasks(3) + tasks(2, "old"):
        store.save(task, RESULT, 200)
    os.truncate(store.path(tasks(3)[2]), 100)
    assert status(store.folder, "--prune")[0] == 1  # with no plan, nothing is known to be stale
    store.plan(tasks(5))
    code, said = status(store.folder)
    assert code == 0
    for words in ("toy 2/5, 3 min each", "stopped", "about 5 min, at 2.0 tasks at once", "kB are stale"):
        assert words in said
    assert all(map(store.has, tasks(2, "old")))
    with store.in_use():
        _, said = status(store.folder, "--prune")
    assert "Deleted 2 stale files" in said and "a run at work" in said and "are stale" not in said
    assert [store.has(task) for task in tasks(2) + tasks(2, "old")] == [True, True, False, False]
    store.plan(tasks(2))
    assert "all tasks done Time left none" in status(store.folder)[1]
    (store.tasks / "plan.json").write_text("[[")
    assert "is damaged" in status(store.folder, "--prune")[1]


def test_status_waits_for_neither_torch_nor_dask(store):
    store.plan(tasks(1))
    command = [sys.executable, "-X", "importtime", "-m", "torchlens", "status", store.folder]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, check=True)
    assert "0/1" in done.stdout
    assert not {line.split("|")[-1].strip() for line in done.stderr.splitlines()} & {"torch", "dask"}


def test_shards_are_parsed():
    assert [parse_shard(text) for text in (None, "0/1", " 3 / 16")] == [None, (0, 1), (3, 16)]
    for text in ("", "3", "4/4", "0/0", "-1/4", "/4", "1/2/3", "0.5/2"):
        with pytest.raises(InputError, match="I/N"):
            parse_shard(text)
