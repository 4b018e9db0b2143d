"""Timing, peak memory and tables for the scripts beside this file. Linux only.

On a busy machine, set CPU_TIME=1 and use one thread: times are then the process's own.
"""

import os
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from torchlens.sphere import spectrum

GIB = 2**30
CPU_TIME = bool(os.environ.get("CPU_TIME"))
STATUS, RESET_PEAK = Path("/proc/self/status"), Path("/proc/self/clear_refs")
KNOWS_PEAK = RESET_PEAK.exists()  # not in every container


def now(device):
    """Seconds, once the device has done its work."""
    if torch.device(device).type == "cuda":
        torch.cuda.synchronize()
    return time.process_time() + sum(os.times()[2:4]) if CPU_TIME else time.perf_counter()


def hardware():
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), "CPU")
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    threads = f"{torch.get_num_threads()} threads{', CPU time' * CPU_TIME}"
    return f"{cpu}, {threads}; {card}; torch {torch.__version__}"


def measured(work, device="cpu", repeats=1):
    """The result, the best time in seconds, and the peak GiB: on the card, or of the whole process."""
    on_card = torch.device(device).type == "cuda"
    if KNOWS_PEAK:
        RESET_PEAK.write_text("5")
    if on_card:
        torch.cuda.reset_peak_memory_stats()
    times = []
    for _ in range(repeats):
        result = None
        start = now(device)
        result = work()
        times.append(now(device) - start)
    host = 1024 * int(STATUS.read_text().split("VmHWM:")[1].split()[0]) if KNOWS_PEAK else np.nan
    return result, min(times), (torch.cuda.max_memory_allocated() if on_card else host) / GIB


class Stopwatch(ExitStack):
    """While entered, charges time to the innermost running function of `{stage: [(owner, name), ...]}`.

    All other time goes to the stage None. The functions must run on the calling thread.
    """

    def __init__(self, stages, device):
        super().__init__()
        self.stages, self.device = stages, device
        self.seconds, self.calls, self.running = Counter(), Counter(), [None]

    def __enter__(self):
        for stage, functions in self.stages.items():
            for owner, name in functions:
                self.enter_context(patch.object(owner, name, self._timed(stage, getattr(owner, name))))
        self.callback(self._lap)
        self._last = now(self.device)
        return self

    def _timed(self, stage, function):
        def timed(*arguments, **options):
            self._lap()
            self.calls[stage] += 1
            self.running.append(stage)
            try:
                return function(*arguments, **options)
            finally:
                self._lap()
                self.running.pop()

        return timed

    def _lap(self):
        before, self._last = self._last, now(self.device)
        self.seconds[self.running[-1]] += self._last - before


def relative_error(found, expected):
    found, expected = torch.as_tensor(found).cpu(), torch.as_tensor(expected).cpu()
    return float((found - expected).norm() / expected.norm())


def distances(a, b, curvature, shrink):
    """Between two potentials, in posterior standard deviations, for kL below 200, 500, 1000 and above."""
    squares = spectrum(torch.as_tensor(a).cpu() - torch.as_tensor(b).cpu()).numpy() * curvature
    ell = np.arange(squares.size)
    band = np.where(ell < 2, -1, np.digitize(shrink * ell, [200, 500, 1000]))
    filled = np.unique(band[2:])  # a tiny sky has no L in the first
    return [np.average(squares[band == b], weights=2 * ell[band == b] + 1) ** 0.5 for b in filled]


def header(*names):
    print(f"\n| {' | '.join(names)} |\n|{'---|' * len(names)}", flush=True)


def row(*cells):
    def text(cell):
        if isinstance(cell, list):
            return ", ".join(map(text, cell))
        if isinstance(cell, float):
            return f"{cell:.3g}" if abs(cell) < 1000 else f"{cell:.0f}"
        return str(cell)

    print(f"| {' | '.join(map(text, cells))} |", flush=True)
