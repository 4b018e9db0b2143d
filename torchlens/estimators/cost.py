"""What a reconstruction will take: counts of its arrays and of its transforms."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from torchlens.estimators.mean_field import Estimators
from torchlens.estimators.recipe import COARSE_GRID, PAPER_STEPS
from torchlens.estimators.settings import Settings
from torchlens.model.experiment import Experiment
from torchlens.model.fields import by_spin
from torchlens.sphere import Engine, n_alm
from torchlens.sphere.pixels import Pixels

# Typical CG steps for each split: over a whole MAP, and in one QE. By fields, and pixel filter or not.
MAP_STEPS = {
    ("P", False): 6,
    ("T", False): 8,
    ("TP", False): 12,
    ("P", True): 7,
    ("T", True): 25,
    ("TP", True): 25,
}
QE_STEPS = {"P": 15, "T": 35, "TP": 40}


@dataclass(frozen=True)
class Cost:
    memory: int  # bytes on the device
    seconds: float


def reduction_memory(engine: Engine, experiment: Experiment, pixels: Pixels | None, n_splits: int) -> int:
    """Bytes needed to turn splits into alm."""
    alm = 2 * n_alm(experiment.lmax, engine.patch.repeats)
    maps = 0 if pixels is None else math.prod(pixels.shape)
    return len(experiment.components) * ((2 * n_splits + 4) * alm + 4 * maps) * engine.real.itemsize


def estimate_memory(
    engine: Engine, experiment: Experiment, settings: Settings, n_legs: int, grid: float | None
) -> int:
    """Bytes for a MAP on a lensing grid oversampled by `grid`, or for the QE if that is None."""
    count, lmax = len(experiment.components), settings.lmax_unlensed
    rings = engine.lensing_grid(int(grid * lmax) if grid else experiment.lmax + settings.lmax_phi // 2)
    n_legs *= 1 if settings.cleaned is None else 2
    potentials = 4 if grid is None else (4 + 2 * PAPER_STEPS) * (1 + settings.curl)
    vectors = count * n_legs * (4 if grid is None else 7) + potentials
    reals = (8 if count > 1 else 6) * rings.npix
    if experiment.pixel_filter and experiment.pixels is not None:
        vectors += 8 * count * n_legs
        reals += 3 * count * math.prod(experiment.pixels.shape)
    reals += 2 * n_alm(lmax, engine.patch.repeats) * vectors
    return reals * engine.real.itemsize + engine.workspace(rings, lmax)


def seconds_needed(estimators: Estimators, n_splits: int, names: list[str], pairs: bool) -> float:
    """Scaled from one ring transform, and one weighting by the noise, timed on this machine."""
    noise, settings = estimators.posterior.noise, estimators.posterior.settings
    engine, experiment = noise.engine, noise.experiment
    alm = engine.zeros((1, len(noise.components)), noise.lmax) + 1
    rings = engine.rings(engine.lensing_grid(int(COARSE_GRID * settings.lmax_unlensed)), noise.lmax)
    transform = _timed(lambda: by_spin(rings.synthesis, alm, noise.components))
    weighing = _timed(lambda: noise.weigh(alm)) + 2 * transform * experiment.pixel_filter

    def qe(legs: int) -> float:
        return (
            legs * (4 * transform + experiment.pixel_filter * QE_STEPS[experiment.fields] * weighing)
            + 2 * transform
        )

    def maximum(legs: int) -> float:
        steps = MAP_STEPS[experiment.fields, experiment.pixel_filter] + PAPER_STEPS
        return (
            qe(legs) + legs * steps * (4.5 * transform + weighing) + PAPER_STEPS * (5 * legs + 4) * transform
        )

    jobs = [(name.startswith("map"), name.endswith("cross")) for name in names]
    total = sum((maximum if iterative else qe)(n_splits if cross else 1) for iterative, cross in jobs)
    if pairs:
        total += math.comb(n_splits, 2) * sum(
            (maximum if kind else qe)(2) for kind in {job[0] for job in jobs}
        )
    if estimators.anisotropic:
        total += len({cross for _, cross in jobs}) * estimators.sims * (qe(1) + 10 * transform)
        total += (
            sum(iterative for iterative, _ in jobs) * estimators.map_sims * 2 * (maximum(1) + 10 * transform)
        )
    return total * (1 if settings.cleaned is None else 2)


def _timed(work: Callable[[], Tensor]) -> float:
    """The second call, since the first builds tables. Reading a value waits for a GPU."""
    for _ in range(2):
        start = time.perf_counter()
        work().flatten()[0].item()
    return time.perf_counter() - start
