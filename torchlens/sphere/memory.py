"""How much memory a device has left, so that a job too large is refused before it starts."""

import torch

from torchlens.errors import ResourceError
from torchlens.host_memory import free_on_host, workers

GIB = 2**30
LESS_MEMORY = "Lower lmax, use fewer splits or single precision, or run on a larger machine."


def free_memory(device: torch.device) -> int:
    """Bytes that this process can still allocate."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return free_on_host()


def require_memory(needed: float, device: torch.device, job: str, remedy: str) -> None:
    free = free_memory(device)
    if needed > free:
        if device.type != "cuda" and workers() > 1:
            remedy = f"That is one worker's share, so start fewer than {workers()}. {remedy}"
        raise ResourceError(
            f"{job} needs about {needed / GIB:.1f} GiB on {device}, "
            f"and {free / GIB:.1f} GiB are free. {remedy}"
        )
