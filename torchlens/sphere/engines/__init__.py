"""The three back ends, and the choice between them."""

from functools import cache
from importlib import import_module

import torch

from torchlens.errors import ResourceError, choose
from torchlens.sphere.engines.base import DTYPES, Engine

# Class and remedy, by module. Modules are imported on demand, since their libraries are optional.
ENGINES = {
    "ducc": ("DuccEngine", "Install ducc0."),
    "harmonics": ("HarmonicsEngine", "Install the 'harmonics' extra (x86-64 Linux), or use device='cpu'."),
    "triton": ("TritonEngine", "Install a CUDA build of torch, which brings Triton."),
}


def get_engine(
    device: str | torch.device | None = None, engine: str | None = None, precision: str = "single"
) -> Engine:
    """The engine for a device. By default: `triton` on a CUDA card if there is one, else `ducc`."""
    name = None if engine is None else choose("engine", engine, ENGINES)
    if device is None:
        device = "cuda" if torch.cuda.is_available() and name != "ducc" else "cpu"
    found = _existing(device)
    name = name or {"cpu": "ducc", "cuda": "triton"}.get(found.type, "harmonics")
    return _engine(name, found, choose("precision", precision, DTYPES))


def _existing(name: str | torch.device) -> torch.device:
    try:
        return torch.zeros(1, device=name).add(1).device
    except (RuntimeError, AssertionError, ImportError) as error:
        cards = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
        if str(name) in cards or (cards and str(name) == "cuda"):  # busy, full, or unknown to this torch
            cause = str(error).partition("\n")[0]
            raise ResourceError(
                f"The card {str(name)!r} cannot be used ({cause}). Try device='cpu'."
            ) from error
        raise ResourceError(
            f"There is no device {str(name)!r}. This machine has: {', '.join(['cpu', *cards])}."
        ) from error


@cache
def _engine(name: str, device: torch.device, precision: str) -> Engine:
    kind, remedy = ENGINES[name]
    try:
        module = import_module(f"{__name__}.{name}")
    except ImportError as error:
        raise ResourceError(f"The {name} engine cannot be loaded ({error}). {remedy}") from error
    return getattr(module, kind)(device, precision)
