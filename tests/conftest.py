import os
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

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=15, database=None)
settings.load_profile("seeded")


@pytest.fixture
def one_thread():
    """Finite differences need the same rounding on every call, and ducc0's threads add up in any order."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
