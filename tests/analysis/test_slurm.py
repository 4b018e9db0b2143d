"""The scripts for Slurm, against stand-ins for its commands."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from torchlens.analysis.store import Store
from toy_tasks import Toy, assert_undisturbed, tasks

ROOT = Path(__file__).parents[2]


@pytest.fixture
def script(tmp_path):
    def run(*command, **stand_ins):
        for name, body in stand_ins.items():
            (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
            (tmp_path / name).chmod(0o755)
        path = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
        environment = os.environ | path | {"PYTHONPATH": os.pathsep.join(sys.path)}
        return subprocess.run(
            command, capture_output=True, text=True, env=environment, cwd=tmp_path, timeout=120
        )

    (tmp_path / "a b.toml").touch()
    return run


SBATCH = """
echo "$@" >> submitted
last=0
while [[ $1 == --* ]]; do [[ $1 != --array=* ]] || last=${1##*-}; shift; done
for index in $(seq 0 $last); do SLURM_ARRAY_TASK_ID=$index bash "$@"; done
echo '77;cluster'
"""


def test_the_array_is_followed_by_a_collection(script, tmp_path):
    stand_ins = {"sbatch": SBATCH, "torchlens": '(IFS=,; echo "$*") >> ran'}
    command = ("bash", ROOT / "scripts" / "run.slurm")
    assert script(*command, "a b.toml", "2", "--account=cmb", **stand_ins).returncode == 0
    for arguments in ([], ["a b.toml"], ["a b.toml", "0"], ["missing.toml", "2"]):
        assert script(*command, *arguments).returncode == 2
    array, collection = (tmp_path / "submitted").read_text().splitlines()
    assert "--account=cmb --array=0-1" in array
    assert "--account=cmb --dependency=afterany:77 " in collection
    assert (tmp_path / "ran").read_text().splitlines() == [
        f"run,--device=cuda,{shard}--,{tmp_path / 'a b.toml'}"
        for shard in ("--shard=0/2,", "--shard=1/2,", "")
    ]


def test_the_jobs_of_dask_do_the_tasks_and_are_cancelled(script, tmp_path):
    # The toy driver takes the place of `torchlens run`, and each job runs here.
    (tmp_path / "launch.py").write_text(f"""
import runpy, subprocess, sys, toy_tasks
call = subprocess.call
subprocess.call = lambda command, env: call([sys.executable, toy_tasks.__file__, ".", *command[5:]], env=env)
runpy.run_path({str(ROOT / "scripts" / "dask_slurm.py")!r}, run_name="__main__")
""")
    (toy := Toy(tmp_path)).note("go")
    done = script(
        *(sys.executable, "launch.py", "a b.toml", "--jobs=1", "--cpus=3", "--account=cmb"),
        *("--interface=lo", f"--keys={tmp_path}"),
        sbatch='cp "$1" job.sh; bash job.sh &> job.log & echo "Submitted batch job $!"',
        scancel='echo "$1" > cancelled',
    )
    assert done.returncode == 0, done.stderr
    assert_undisturbed(store := Store(tmp_path), tasks(8))
    assert store.load(tasks(1)[0])["environment"][1] == b"3"
    assert len(toy.noted("built")) == 1
    job = (tmp_path / "job.sh").read_text()
    for words in ("-A cmb", "--gpus-per-node=1", "--cpus-per-task=3", "--nthreads 1", "tls://127.0.0.1"):
        assert words in job
    assert (tmp_path / "cancelled").exists()
    assert not list(tmp_path.glob(".dask*"))


def test_a_refused_job_is_reported(script, tmp_path):
    done = script(
        *(sys.executable, ROOT / "scripts" / "dask_slurm.py", "a b.toml", "--interface=lo", "--keys=."),
        sbatch="echo Invalid account >&2; exit 1",
    )
    assert done.returncode == 1
    assert "Invalid account" in done.stderr
    assert "Traceback" not in done.stderr
    assert not list(tmp_path.glob(".dask*"))
