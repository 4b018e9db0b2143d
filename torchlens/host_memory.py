"""The host's memory that this process may still take. It imports no torch, so that a cluster's driver can."""

import os
from collections.abc import Iterator
from pathlib import Path

WORKERS = "TORCHLENS_WORKERS"  # the variable that says how many processes share the machine and the job
PROC, GROUPS = Path("/proc"), Path("/sys/fs/cgroup")
# By version of control groups: the file with the cap, and the entries of what cannot be reclaimed.
ACCOUNTS = {
    "": ("memory.max", ("anon", "shmem")),
    "memory": ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
}


def workers() -> int:
    given = os.environ.get(WORKERS, "")
    return max(int(given), 1) if given.isdecimal() else 1


def free_on_host() -> int:
    """Workers all check before any of them allocates, so none may count on more than an equal share."""
    if not (PROC / "self/status").exists():  # not Linux
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // workers()
    own = _kilobytes("self/status", "VmRSS")
    machine = _kilobytes("meminfo", "MemTotal"), _kilobytes("meminfo", "MemAvailable")
    return max(min(min(left, total // workers() - own) for total, left in (machine, *_job_limits())), 0)


def _kilobytes(file: str, name: str) -> int:
    """In bytes."""
    return 1024 * int((PROC / file).read_text().split(f"{name}:")[1].split()[0])


def _job_limits() -> Iterator[tuple[int, int]]:
    """Each control group's cap, and what all its processes leave of it. Slurm and containers set those."""
    for line in (PROC / "self/cgroup").read_text().splitlines():
        _, controller, name = line.split(":", 2)
        if controller not in ACCOUNTS:
            continue
        group, (limit, held) = Path(name.lstrip("/")), ACCOUNTS[controller]
        for folder in (GROUPS / controller / part for part in (group, *group.parents)):
            if (cap := _text(folder / limit)).isdigit():
                usage = dict(row.split() for row in _text(folder / "memory.stat").splitlines())
                yield int(cap), int(cap) - sum(int(usage.get(entry, 0)) for entry in held)


def _text(file: Path) -> str:
    return file.read_text().strip() if file.exists() else ""
