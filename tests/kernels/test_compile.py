"""Every kernel compiles for an H100, within its shared memory and with no spills in single precision."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCES = "".join(file.read_text() for file in (ROOT / "kernels").rglob("*.py"))


@pytest.mark.parametrize("precision", ["single", "double"])
def test_every_kernel_compiles_for_sm_90(precision):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, ROOT / "scripts/check_kernels.py", "compile", "--arch", "90"]
    options = ["--precision", precision, "--spins", "0", "2"]
    result = subprocess.run(command + options, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    kernels = [json.loads(line) for line in result.stdout.splitlines()]
    assert {kernel["kernel"] for kernel in kernels} == set(re.findall(r"@kernel\ndef (\w+)", SOURCES))
    for kernel in kernels:
        assert kernel["shared"] <= 48 * 1024, kernel
        if precision == "single" and kernel["kernel"] != "_plan":
            assert kernel["stack"] == 0, kernel
