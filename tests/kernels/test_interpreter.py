"""Triton's interpreter, in which the kernels take wider tiles, must be chosen before they are imported."""

import os
import subprocess
import sys


def test_the_engine_passes_its_own_check_in_the_interpreter():
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    program = "from torchlens.sphere import get_engine; get_engine('cpu', 'triton')"
    result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
