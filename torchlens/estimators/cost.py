"""What a reconstruction will take: counts of its arrays and of its transforms."""

import math
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from torchlens.estimators.mean_field import Estimators
from torchlens.estimators.recipe import COARSE_GRID, PAPER_STEPS
from torchlens.estimators.settings import Settings
from torchlens.estimators.split_algebra import Subset, subsets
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
ROUGH = 0.6  # the share of those steps that a filter takes where simulations calibrate it
OVERHEAD = 1.25  # of a task of a run over its transforms: random numbers, sums and spectra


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


class Timings:
    """Seconds, scaled from one ring transform, and one weighting by the noise, timed on this machine."""

    def __init__(self, estimators: Estimators, n_splits: int) -> None:
        noise, settings = estimators.posterior.noise, estimators.posterior.settings
        engine, experiment = noise.engine, noise.experiment
        self.estimators, self.n_splits = estimators, n_splits
        alm = engine.zeros((1, len(noise.components)), noise.lmax) + 1
        rings = engine.rings(engine.lensing_grid(int(COARSE_GRID * settings.lmax_unlensed)), noise.lmax)
        twins = 1 if settings.cleaned is None else 2
        self._transform = twins * _timed(lambda: by_spin(rings.synthesis, alm, noise.components))
        weighing = twins * _timed(lambda: noise.weigh(alm))
        self._filter = 0.0  # the QE's, of one split
        if experiment.pixel_filter:
            weighing += 2 * self._transform
            self._filter = QE_STEPS[experiment.fields] * weighing
        self._observe = weighing + (0 if noise.pixels is None else 2 * self._transform)
        self._cg_step = 4.5 * self._transform + weighing
        self._cg_steps = MAP_STEPS[experiment.fields, experiment.pixel_filter]

    def reconstruction(self, names: Sequence[str], pairs: Sequence[Subset]) -> float:
        """One map of each estimator, and the cross-only estimates of these `pairs` or halves."""
        total = sum(self._estimate(name, self.n_splits if name.endswith("cross") else 1) for name in names)
        for kind in {name.removesuffix("-cross") for name in names}:
            total += sum(self._estimate(kind, len(subset)) for subset in pairs)
        if self.estimators.anisotropic:
            skies = 2 * self.estimators.map_sims * sum(name.startswith("map") for name in names)
            total += skies * (self._estimate("map", 1) + self._lensed_sky)
        return total + self._mean_fields(names)

    def run(
        self, subsets: Mapping[str, Collection[Subset]], steps: int | None, skies: int, draws: int, n1: int
    ) -> float:
        """Of all its tasks. `subsets` has those from which each estimator's spectrum is made."""
        rough = ROUGH * self._filter
        sky, draw = self._lensed_sky + self.n_splits * self._observe, 0.0
        if any(name.endswith("cross") for name in subsets):
            sky += self.n_splits * rough
        for name, chosen in subsets.items():
            cross, iterative = name.endswith("cross"), name.startswith("map")
            solve = self._cg_steps * self._cg_step if iterative else rough
            for subset in chosen:
                sky += self._estimate(name, len(subset) if cross else 1, steps, filtered=cross)
                if iterative or (draws and not cross):  # the sky's own filtered spectra
                    sky += solve
            # Two partners are observed and filtered, and four gradients made, for each side of the spectrum.
            partner = self._observe + solve + (self._cg_step if iterative else 0)
            draw += (2 if cross else 1) * (2 * partner + 4 * 4 * self._transform)
        total = (skies + 1) * sky + ((skies + draws) * draw if draws else 0)
        if any(name.startswith("qe") for name in subsets):
            total += n1 * (3 * (self._lensed_sky + self._observe + rough) + 4 * 4 * self._transform)
        return OVERHEAD * total + self._mean_fields(subsets)

    def _estimate(self, name: str, legs: int, steps: int | None = None, filtered: bool = False) -> float:
        """`filtered` legs have been through the QE's filter already."""
        total = legs * (4 * self._transform + (0 if filtered else self._filter)) + 2 * self._transform
        if name.startswith("map"):
            steps = steps or PAPER_STEPS
            total += (
                legs * (self._cg_steps + steps) * self._cg_step + steps * (5 * legs + 4) * self._transform
            )
        return total

    def _mean_fields(self, names: Iterable[str]) -> float:
        """The QE's: one for the co-add, and one for the cross-only estimators."""
        kinds = {name.endswith("cross") for name in names if self.estimators.anisotropic}
        return len(kinds) * self.estimators.sims * (self._estimate("qe", 1) + self._lensed_sky)

    @property
    def _lensed_sky(self) -> float:
        return 10 * self._transform


def seconds_needed(estimators: Estimators, n_splits: int, names: list[str], pairs: bool) -> float:
    return Timings(estimators, n_splits).reconstruction(names, subsets(n_splits, None) if pairs else [])


def _timed(work: Callable[[], Tensor]) -> float:
    """The second call, since the first builds tables. Reading a value waits for a GPU."""
    for _ in range(2):
        start = time.perf_counter()
        work().flatten()[0].item()
    return time.perf_counter() - start
