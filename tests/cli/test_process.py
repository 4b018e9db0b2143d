"""What only a process of its own can show."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import torchlens

ROOT = Path(__file__).parents[2]
ENVIRONMENT = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "kernels")])}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [("--help", "reconstruct"), ("--version", torchlens.__version__), ("init so-t", 'preset = "so-t"')],
)
def test_quick_commands_import_nothing_heavy(arguments, words):
    command = [sys.executable, "-X", "importtime", "-m", "torchlens", *arguments.split()]
    done = subprocess.run(command, capture_output=True, text=True, env=ENVIRONMENT, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert words in done.stdout
    assert "typer" in imported
    assert not imported & {"torch", "numpy", "matplotlib"}


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_work_cleanly(configure, stop):
    configure("estimators = ['qe', 'map-cross']\npairs = true", tables="[simulation]\nn_splits = 12")
    with subprocess.Popen(
        [sys.executable, "-m", "torchlens", "reconstruct", "c.toml"],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=ENVIRONMENT,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # background jobs ignore it
    ) as process:
        assert any(line.startswith("qe: saved") for line in process.stdout)
        process.send_signal(stop)
        rest = process.stdout.read()
    assert process.returncode == 128 + stop
    assert rest.splitlines()[-1].startswith("Error: ")
    assert "Traceback" not in rest
    assert Path("out/reconstruction.h5").exists()
    assert not list(Path("out").glob(".*"))


@pytest.mark.parametrize(
    ("task", "arguments", "passed"),
    [
        ("", ["a b.toml", "--overwrite"], ["--overwrite", "a b.toml"]),
        ("1", ["a.toml", "b.toml"], ["b.toml"]),
        ("2", ["a.toml", "b.toml"], None),
        ("", ["a.toml", "b.toml"], None),
        ("", [], None),
    ],
)
def test_the_batch_script_picks_its_config(tmp_path, task, arguments, passed):
    stand_in = tmp_path / "torchlens"
    stand_in.write_text("#!/bin/sh\nprintf '%s\\n' \"$@\"\n")
    stand_in.chmod(0o755)
    environment = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "SLURM_ARRAY_TASK_ID": task}
    command = ["bash", ROOT / "scripts" / "reconstruct.slurm", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    expected = (2, []) if passed is None else (0, ["reconstruct", "--device=cuda", *passed])
    assert (done.returncode, done.stdout.splitlines()) == expected
