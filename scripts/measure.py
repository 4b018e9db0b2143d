"""Timing, peak memory and tables for the scripts beside this file. Linux only."""

import time
from pathlib import Path

import numpy as np
import torch

from torchlens.sphere import spectrum

GIB = 2**30


def hardware():
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), "CPU")
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    return f"{cpu}, {torch.get_num_threads()} threads; {card}; torch {torch.__version__}"


def measured(work, device="cpu", repeats=1):
    """The result, the best time in seconds, and the peak GiB: on the card, or of the whole process."""
    on_card = torch.device(device).type == "cuda"
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    if on_card:
        torch.cuda.reset_peak_memory_stats()
    times = []
    for _ in range(repeats):
        result = None
        if on_card:
            torch.cuda.synchronize()
        start = time.perf_counter()
        result = work()
        if on_card:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    host = 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return result, min(times), (torch.cuda.max_memory_allocated() if on_card else host) / GIB


def relative_error(found, expected):
    found, expected = torch.as_tensor(found).cpu(), torch.as_tensor(expected).cpu()
    return float((found - expected).norm() / expected.norm())


def distances(a, b, curvature, shrink):
    """Between two potentials, in posterior standard deviations, for kL below 200, 500, 1000 and above."""
    squares = spectrum(torch.as_tensor(a).cpu() - torch.as_tensor(b).cpu()).numpy() * curvature
    ell = np.arange(squares.size)
    band = np.where(ell < 2, -1, np.digitize(shrink * ell, [200, 500, 1000]))
    return [np.average(squares[band == b], weights=2 * ell[band == b] + 1) ** 0.5 for b in range(4)]


def header(*names):
    print(f"\n| {' | '.join(names)} |\n|{'---|' * len(names)}", flush=True)


def row(*cells):
    def text(cell):
        if isinstance(cell, list):
            return ", ".join(map(text, cell))
        if isinstance(cell, float):
            return f"{cell:.3g}" if cell < 1000 else f"{cell:.0f}"
        return str(cell)

    print(f"| {' | '.join(map(text, cells))} |", flush=True)
