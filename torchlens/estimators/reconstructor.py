"""The public face of the estimators."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from torchlens import ESTIMATORS, progress
from torchlens.errors import InputError, choose
from torchlens.estimators.cost import Cost, estimate_memory, reduction_memory, seconds_needed
from torchlens.estimators.estimate import Estimate, Pairs
from torchlens.estimators.mean_field import QE_ERROR, Estimators
from torchlens.estimators.posterior import CONVERGED, Posterior, Settings
from torchlens.estimators.recipe import Recipe
from torchlens.estimators.response import reciprocal
from torchlens.estimators.split_algebra import Legs, checked_subset, legs, subsets
from torchlens.model.apodisation import require_apodised
from torchlens.model.beams import on_common_beam
from torchlens.model.experiment import Experiment
from torchlens.model.noise import noise_model
from torchlens.model.splits import Data, inspected
from torchlens.model.theory import Theory
from torchlens.model.wiener import Filtered
from torchlens.sphere import almxfl, get_engine, lmax_of
from torchlens.sphere.memory import require_memory
from torchlens.sphere.pixels import Pixels


@dataclass(frozen=True, eq=False)
class Prepared(Data):
    """Splits, with the estimators for their pixels."""

    estimators: Estimators = field(repr=False)
    filtered: Filtered | None = field(default=None, repr=False)

    def prefiltered(self) -> "Prepared":
        """With each split through the QE's filter, if that takes a solve, so that no subset repeats it."""
        if self.filtered is not None or not self.noise.experiment.pixel_filter:
            return self
        filtered = self.estimators.posterior.undeflected().filter(self.weighted, QE_ERROR)
        return replace(self, filtered=replace(filtered, state=None))


Splits = Prepared | ArrayLike | Tensor
MeanField = bool | ArrayLike | Tensor


class Reconstructor:
    """The four lensing estimators for one theory and experiment.

    Filters, responses and mean fields are made when first needed, and then serve every sky.
    """

    def __init__(
        self,
        theory: Theory,
        experiment: Experiment,
        *,
        lmax_unlensed: int | None = None,
        lmax_phi: int | None = None,
        device: str | torch.device | None = None,
        engine: str | None = None,
        precision: str = "single",
        gradient_spectra: bool = False,
        mean_field_sims: int = 32,
        map_mean_field_sims: int = 8,
    ) -> None:
        experiment.require_same_sky(theory)
        lmax = experiment.lmax
        self.theory, self.experiment = theory, experiment
        self.settings = Settings(
            _whole("lmax_unlensed", lmax_unlensed, experiment.lmax_unlensed, lmax, 2 * lmax + 500),
            _whole("lmax_phi", lmax_phi, lmax, 4, 2 * lmax),
            gradient_spectra,
        )
        self.sims = (
            _whole("mean_field_sims", mean_field_sims, 0, 2, 10**5),
            map_mean_field_sims
            and _whole("map_mean_field_sims, unless 0,", map_mean_field_sims, 0, 2, 10**5),
        )
        theory.require("unlensed", self.settings.lmax_unlensed, "lmax_unlensed")
        theory.require("phi", self.settings.lmax_phi, "lmax_phi")
        for kind in ("lensed", "gradient")[: 1 + gradient_spectra]:
            theory.require(kind, lmax, "the QE")
        self.engine = get_engine(device, engine, precision)
        self._last: tuple[Pixels | None, NDArray | None, Estimators] | None = None

    def prepare(self, splits: Splits, like: Prepared | None = None) -> Prepared:
        """Check the splits and reduce them to alm. Every method takes the result in place of them.

        With `like` they are a simulation of those data, and lose the same bad pixels.
        """
        if isinstance(splits, Prepared):
            if splits.estimators.posterior.settings is not self.settings:
                raise InputError("These splits were prepared by another Reconstructor.")
            return splits
        items, pixels, bad = inspected(splits, self.experiment)
        self.experiment.weights(len(items))
        self._require_memory(reduction_memory(self.engine, self.experiment, pixels, len(items)))
        if like is not None:
            like.require_match(len(items), pixels, bad)
        estimators = self._estimators(pixels, bad) if like is None else like.estimators
        posterior = estimators.posterior
        weighted = []
        with progress.task("Transforming splits", len(items)) as advance:
            for item in items:
                weighted.append(posterior.noise.reduce(item))
                advance(1, "")
        data = Prepared(torch.stack(weighted), posterior.noise, estimators)
        del weighted
        data.check_power(self.theory)
        data.check_independence()
        beams = self.experiment.beams(self.experiment.lmax)
        if len(beams) > 1:
            for item, split, beam in zip(items, data.weighted, beams, strict=True):
                split[:] = on_common_beam(item, split, beam, posterior.qe_filter)
        return data

    def quadratic(
        self,
        splits: Splits,
        cross: bool = True,
        *,
        subset: Sequence[int] | None = None,
        mean_field: MeanField = True,
    ) -> Estimate:
        """The QE of the potential and its curl, from all splits or a `subset` of their indices."""
        estimators, chosen = self._legs(splits, cross, subset, None)
        posterior = estimators.posterior
        raw, mean = estimators.quadratic(chosen, self._given(mean_field))
        phi, curl = almxfl(raw, reciprocal(posterior.qe_response))
        mean = None if mean is None else almxfl(mean[0], reciprocal(posterior.qe_response[0]))
        return Estimate(phi, almxfl(raw[0], posterior.qe_variance), posterior.qe_response[0], curl, mean)

    def iterative(
        self,
        splits: Splits,
        cross: bool = True,
        recipe: str = "fast",
        *,
        subset: Sequence[int] | None = None,
        tolerance: float | None = None,
        steps: int | None = None,
        mean_field: MeanField = True,
    ) -> Estimate:
        """The MAP. It stops within `tolerance` of the maximum, or after exactly `steps` steps."""
        plan = Recipe.named(recipe, tolerance, steps)
        estimators, chosen = self._legs(splits, cross, subset, plan.oversampling)
        require_apodised(estimators.posterior.noise, self.theory)
        phi, mean, history = estimators.maximum(chosen, plan, self._given(mean_field))
        weight = estimators.posterior.wiener_weight
        mean = None if mean is None else almxfl(mean, reciprocal(weight))
        return Estimate(almxfl(phi, reciprocal(weight)), phi, weight, None, mean, history)

    def estimate(
        self,
        splits: Splits,
        estimator: str,
        *,
        subset: Sequence[int] | None = None,
        mean_field: MeanField = True,
        **iteration: Any,
    ) -> Estimate:
        """One of `qe`, `qe-cross`, `map` and `map-cross`. The MAP takes the keywords of `iterative`."""
        kind, _, cross = choose("estimator", estimator, ESTIMATORS).partition("-")
        if kind == "qe":
            return self.quadratic(splits, bool(cross), subset=subset, mean_field=mean_field)
        return self.iterative(splits, bool(cross), subset=subset, mean_field=mean_field, **iteration)

    def pairs(
        self, splits: Splits, estimator: str = "map", *, partitions: int | None = None, **options: Any
    ) -> Pairs:
        """The cross-only `qe` or `map` of every pair of splits, or of the halves of balanced partitions."""
        name = choose("estimator", estimator, ESTIMATORS).removesuffix("-cross") + "-cross"
        data = self.prepare(splits).prefiltered()
        chosen, estimates = subsets(data.n_splits, partitions) or [(0,)], {}
        with progress.task("Pairs", len(chosen)) as advance:
            for subset in chosen:
                estimates[subset] = self.estimate(data, name, subset=subset, **options)
                advance(1, "")
        return Pairs(estimates, data.weights)

    def gradient(
        self,
        splits: Splits,
        phi: ArrayLike | Tensor,
        cross: bool = True,
        *,
        subset: Sequence[int] | None = None,
    ) -> Tensor:
        """The gradient of the quadratic term of ln L at phi, with the Wiener filter converged."""
        potential = self._potential(phi, "phi")
        estimators, chosen = self._legs(splits, cross, subset, Recipe.named("paper").oversampling)
        return estimators.posterior.gradient(chosen, potential, CONVERGED[self.engine.precision])[0]

    def cost(self, splits: Splits, estimators: Iterable[str] = ESTIMATORS, pairs: bool = False) -> Cost:
        """Rough peak memory and time of making these estimates, scaled from one timed transform."""
        data = self.prepare(splits)
        names = [choose("estimator", name, ESTIMATORS) for name in estimators]
        count = data.n_splits if any("cross" in name for name in names) else 1
        grid = Recipe.named("fast").oversampling if any("map" in name for name in names) else None
        if grid:
            require_apodised(data.noise, self.theory)
        memory = max(
            reduction_memory(self.engine, self.experiment, data.noise.pixels, data.n_splits),
            estimate_memory(self.engine, self.experiment, self.settings, count, grid) + data.weighted.nbytes,
        )
        return Cost(memory, seconds_needed(data.estimators, data.n_splits, names, pairs))

    def _legs(
        self, splits: Splits, cross: bool, subset: Sequence[int] | None, grid: float | None
    ) -> tuple[Estimators, Legs]:
        data = self.prepare(splits)
        indices = checked_subset(subset, data.n_splits)
        count = len(indices) if cross else 1
        self._require_memory(estimate_memory(self.engine, self.experiment, self.settings, count, grid))
        return data.estimators, legs(data.weighted, data.weights, indices, cross, data.filtered)

    def _estimators(self, pixels: Pixels | None, bad: NDArray | None) -> Estimators:
        """The estimators for data on these pixels, with zero weight on the bad ones."""
        if self._last is None or self._last[0] != pixels or not np.array_equal(self._last[1], bad):  # type: ignore[arg-type]
            experiment = self.experiment
            if bad is not None and experiment.coverage is not None and pixels is not None:
                experiment = experiment.replace(mask=pixels.wrap(experiment.coverage.mask * ~bad))
            noise = noise_model(self.theory, experiment, self.engine, pixels)
            self._last = pixels, bad, Estimators(Posterior(self.theory, noise, self.settings), *self.sims)
        return self._last[2]

    def _potential(self, values: ArrayLike | Tensor, name: str) -> Tensor:
        alm = self.engine.tensor(values, complex=True)
        if alm.ndim != 1 or lmax_of(alm) < 2 or not alm.isfinite().all():
            raise InputError(f"{name} must be one healpy alm of finite numbers.")
        return alm

    def _given(self, mean_field: MeanField) -> bool | Tensor:
        return mean_field if isinstance(mean_field, bool) else self._potential(mean_field, "mean_field")

    def _require_memory(self, needed: int) -> None:
        remedy = "Lower lmax, use fewer splits or single precision, or run on a larger machine."
        require_memory(needed, self.engine.device, "This reconstruction", remedy)


def _whole(name: str, value: int | None, default: int, least: int, most: int) -> int:
    if value is None:
        return default
    if not isinstance(value, int | np.integer) or not least <= value <= most:
        raise InputError(f"{name} must be a whole number from {least} to {most}, not {value!r}.")
    return int(value)
