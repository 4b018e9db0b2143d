import os
import sys
from importlib.util import find_spec

import pytest
import torch
from hypothesis import settings

# Without a card the compiled kernels run in the emulator, unless Triton's interpreter is asked for.
if not torch.cuda.is_available() and find_spec("triton") and not os.environ.get("TRITON_INTERPRET"):
    import emulator
    from torchlens.sphere.engines import triton as engine

    emulator.install()
    engine.INTERPRETED = True  # only lets the engine take the CPU: its tiles stay those of a card


class AbsentEngines:
    """Skips the tests of an engine whose library is not installed, as on ARM machines."""

    @staticmethod
    def find_spec(name, *_):
        for module, library in (("harmonics", "torch_harmonics"), ("triton", "triton")):
            if name == f"torchlens.sphere.engines.{module}" and not find_spec(library):
                pytest.skip(f"{library} is not installed", allow_module_level=True)


sys.meta_path.insert(0, AbsentEngines)
collect_ignore = [] if find_spec("triton") else ["kernels"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=15, database=None)
settings.load_profile("seeded")


@pytest.fixture
def one_thread():
    """Finite differences need the same rounding on every call, and ducc0's threads add up in any order."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
