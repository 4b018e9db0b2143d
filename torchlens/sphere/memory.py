"""How much memory a device has left, so that a job too large is refused before it starts."""

import os
from pathlib import Path

import torch

from torchlens.errors import ResourceError

GIB = 2**30


def free_memory(device: torch.device) -> int:
    """Bytes that this process can still allocate."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    status = Path("/proc/self/status")
    if not status.exists():  # not Linux
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([_field(Path("/proc/meminfo"), "MemAvailable"), *_job_limits(_field(status, "VmRSS"))])


def _field(file: Path, name: str) -> int:
    return 1024 * int(file.read_text().split(f"{name}:")[1].split()[0])


def _job_limits(used: int) -> list[int]:
    """What is left under each control group's cap: Slurm and containers limit memory that way."""
    membership, root = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
    files = []
    for line in membership.read_text().splitlines():
        _, controller, name = line.split(":", 2)
        if controller in ("", "memory"):
            group = Path(name.lstrip("/"))
            cap = "memory.limit_in_bytes" if controller else "memory.max"
            files += [root / controller / folder / cap for folder in (group, *group.parents)]
    caps = [file.read_text().strip() for file in files if file.exists()]
    return [int(cap) - used for cap in caps if cap.isdigit()]


def require_memory(needed: float, device: torch.device, job: str, remedy: str) -> None:
    free = free_memory(device)
    if needed > free:
        raise ResourceError(
            f"{job} needs about {needed / GIB:.1f} GiB on {device}, "
            f"and {free / GIB:.1f} GiB are free. {remedy}"
        )
