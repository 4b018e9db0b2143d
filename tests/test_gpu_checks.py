"""The verdicts of scripts/gpu_checks.sh, with a shell script in the place of Python."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "scripts/gpu_checks.sh"


@pytest.fixture
def check(tmp_path):
    def run(*arguments, machine="H100", step="echo 1 passed"):
        python = tmp_path / "python"
        python.write_text(
            "#!/bin/bash\n"
            f'[[ $2 == zipfile ]] && exec "{sys.executable}" "$@"\n'
            f'if [[ $1 == -c ]]; then echo "{machine}"; else {step}; fi\n'
        )
        python.chmod(0o755)
        environment = {"PATH": os.environ["PATH"], "PYTHON": str(python)}
        command = [SCRIPT, *arguments]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    return run


def test_the_steps_see_the_wheels_and_the_reference(check, tmp_path):
    with zipfile.ZipFile(tmp_path / "extra-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("extra.py", "unpacked\n")
    step = 'cat "${PYTHONPATH##*:}/extra.py"; echo "$TORCHLENS_REFERENCE" "$@"'
    result = check("--wheels", ".", "--reference", ".", "out", step=step)
    assert result.returncode == 0 and result.stdout.count(": passed") == 7
    printed = (tmp_path / "out/tests.txt").read_text().split()
    assert printed[:2] == ["unpacked", str(tmp_path)] and "tests/estimators/test_reference.py" in printed
    assert "--masks wide deep" in (tmp_path / "out/masked.txt").read_text()


@pytest.mark.parametrize(
    ("name", "step", "verdict", "status"),
    [
        ("tests", "echo SKIPPED [1] no pixell", "FAILED, with skipped tests", 1),
        ("tests", "exit 124", "FAILED, stopped", 1),
        ("masked", "exit 1", "FAILED", 1),
        ("masked", "exit 124", "stopped", 0),
    ],
)
def test_only_a_measurement_may_be_incomplete(check, name, step, verdict, status):
    result = check("out", name, step=step)
    assert f"{name}: {verdict}" in result.stdout and result.returncode == status


@pytest.mark.parametrize(
    ("arguments", "machine", "words"),
    [
        (["out"], "no card", "sees no card"),
        (["out", "test"], "H100", "no step 'test'"),
        (["--wheels", "absent", "out"], "H100", "needs a folder"),
        (["--wheels", ".", "out"], "H100", "cannot be unpacked"),
    ],
)
def test_mistakes_are_refused_before_any_step(check, arguments, machine, words):
    result = check(*arguments, machine=machine)
    assert result.returncode == 2 and words in result.stderr and not result.stdout
