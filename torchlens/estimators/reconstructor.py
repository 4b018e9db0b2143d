"""The public face of the estimators."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from torchlens import ESTIMATORS, progress
from torchlens.errors import InputError, choose
from torchlens.estimators.cost import Cost, estimate_memory, reduction_memory, seconds_needed
from torchlens.estimators.delensing import LargeScaleB, delens, unmeasurable, without_large_b
from torchlens.estimators.estimate import Delensed, Estimate, Pairs, of_maximum
from torchlens.estimators.mean_field import QE_ERROR, Estimators
from torchlens.estimators.posterior import CONVERGED, Posterior
from torchlens.estimators.recipe import Recipe
from torchlens.estimators.response import reciprocal
from torchlens.estimators.settings import (
    CURL_PRIOR,
    Settings,
    checked_curl_prior,
    checked_variant,
    require_keywords,
    whole,
)
from torchlens.estimators.split_algebra import Legs, Subset, checked_subset, legs, subsets
from torchlens.model.apodisation import require_apodised
from torchlens.model.beams import on_common_beam
from torchlens.model.cleaned import checked_cleaned, described, extra_noise, with_twins
from torchlens.model.curves import Curve
from torchlens.model.experiment import Experiment
from torchlens.model.noise import Noise, noise_model
from torchlens.model.random import Key
from torchlens.model.splits import Data, about_cleaned, inspected, inspected_twins
from torchlens.model.theory import Theory
from torchlens.model.wiener import Filtered, WienerFilter
from torchlens.sphere import almxfl, get_engine, lmax_of
from torchlens.sphere.alm import repeated
from torchlens.sphere.copies import copied, one_copy, one_potential
from torchlens.sphere.memory import require_memory
from torchlens.sphere.patch import Patch
from torchlens.sphere.pixels import Pixels


@dataclass(frozen=True, eq=False)
class Prepared(Data):
    """Splits, with the estimators for their pixels."""

    estimators: Estimators = field(repr=False)
    filtered: Filtered | None = field(default=None, repr=False)
    # By `cross` and subset. Not an argument, so that `replace` never carries them to other data.
    shelves: dict[bool, dict[Subset, list[Tensor]]] = field(default_factory=dict, init=False, repr=False)

    @property
    def twins(self) -> Data | None:
        """The cleaned splits, as their own filter sees them."""
        noise = self.estimators.posterior.cleaned_noise
        if noise is None:
            return None
        return Data(noise.reweighted(self.weighted[:, len(noise.components) :], self.noise), noise)

    def prefiltered(self, error: float = QE_ERROR) -> "Prepared":
        """With each split through the QE's filter, if that takes a solve, so that no subset repeats it."""
        if self.filtered is not None or not self.noise.experiment.pixel_filter:
            return self
        filtered = self.estimators.posterior.undeflected().filter(self.weighted, error)
        return replace(self, filtered=replace(filtered, state=None))

    def sharing(self, estimators: Collection[str]) -> "Prepared":
        """For making all these estimates: a QE and the MAP that starts from it then compute it once."""
        other = replace(self)
        for cross, suffix in ((False, ""), (True, "-cross")):
            if f"qe{suffix}" in estimators and f"map{suffix}" in estimators:
                other.shelves[cross] = {}
        return other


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
        field_pair: str | None = None,
        gradient_lmax: int | None = None,
        harden: str | Iterable[str] = (),
        profile: Curve | None = None,
        cleaned: Mapping[str, Any] | None = None,
        curl: bool = False,
        curl_prior: float | ArrayLike = CURL_PRIOR,
        mean_field_sims: int = 12,
        map_mean_field_sims: int = 2,
        whole_sphere: bool = False,
    ) -> None:
        experiment.require_same_sky(theory)
        lmax = experiment.lmax
        self.theory, self.experiment = theory, experiment
        lmax_unlensed = whole("lmax_unlensed", lmax_unlensed, experiment.lmax_unlensed, lmax, 2 * lmax + 500)
        lmax_phi = whole("lmax_phi", lmax_phi, lmax, 4, 2 * lmax)
        self.sims = (
            whole("mean_field_sims", mean_field_sims, 0, 2, 10**5),
            map_mean_field_sims and whole("map_mean_field_sims, unless 0,", map_mean_field_sims, 0, 2, 10**5),
        )
        theory.require("unlensed", lmax_unlensed, "lmax_unlensed", experiment.components)
        theory.require("phi", lmax_phi, "lmax_phi")
        for kind in ("lensed", "gradient")[: 1 + gradient_spectra]:
            theory.require(kind, lmax, "the QE", experiment.components)
        self.settings = Settings(
            lmax_unlensed,
            lmax_phi,
            gradient_spectra,
            checked_variant(experiment, field_pair, gradient_lmax, harden, profile),
            None if cleaned is None else checked_cleaned(cleaned, experiment),
            bool(curl),
            checked_curl_prior(curl_prior, theory, lmax_phi),
        )
        # The isotropic filter is not local, so it would mix the copies of a field.
        patch = experiment.patch if experiment.pixel_filter and not whole_sphere else Patch()
        self.engine = get_engine(device, engine, precision).on(patch)
        self._last: tuple[Pixels | None, NDArray | None, Estimators] | None = None

    def prepare(
        self,
        splits: Splits,
        like: Prepared | None = None,
        *,
        cleaned: ArrayLike | Tensor | None = None,
        seed: int | Key | None = None,
    ) -> Prepared:
        """Check the splits and reduce them to alm. Every method takes the result in place of them.

        `cleaned` has a foreground-cleaned twin of each split, for the gradient leg. A simulation without
        foregrounds may give a `seed` instead, for the noise that cleaning adds.
        With `like` they are a simulation of those data, and lose the same bad pixels.
        """
        if isinstance(splits, Prepared):
            if splits.estimators.posterior.settings is not self.settings:
                raise InputError("These splits were prepared by another Reconstructor.")
            if cleaned is not None:
                raise InputError("Prepare the splits and their cleaned twins in one call.")
            return splits
        stated = self.settings.cleaned
        if (cleaned is not None) if stated is None else (cleaned is None and seed is None):
            raise InputError(
                "A cleaned gradient leg needs both `Reconstructor(..., cleaned={...})`, with the noise and "
                "beam where they are not the data's, and `prepare(splits, cleaned=cleaned_splits)`."
            )
        items, pixels, bad = inspected(splits, self.experiment)
        twins: Sequence = ()
        if cleaned is not None:
            with about_cleaned(len(items)):
                twins, bad = inspected_twins(cleaned, self.experiment, len(items), pixels, bad)
        self.experiment.weights(len(items))
        self._require_memory(reduction_memory(self.engine, self.experiment, pixels, len(items) + len(twins)))
        if like is not None:
            like.require_match(len(items), pixels, bad)
        estimators = self._estimators(pixels, bad) if like is None else like.estimators
        posterior = estimators.posterior
        weighted = self._reduced(items, self.experiment, None, posterior.qe_filter)
        if stated is not None and cleaned is None:
            key = seed if isinstance(seed, tuple) else ("sky", whole("seed", seed, 0, 0, 2**63))
            extra, shares = extra_noise(stated, self.experiment), 1 / self.experiment.weights(len(items))
            weighted = with_twins(weighted, posterior.noise, extra, key, shares)
        elif stated is not None:
            own = described(stated, self.experiment)
            with about_cleaned(len(items)):
                own.weights(len(items))
                reduced = self._reduced(twins, own, posterior.cleaned_noise, posterior.qe_filter)
            weighted = torch.cat([weighted, reduced], 1)
        return Prepared(weighted, posterior.noise, estimators)

    def quadratic(
        self,
        splits: Splits,
        cross: bool = True,
        *,
        subset: Sequence[int] | None = None,
        mean_field: MeanField = True,
    ) -> Estimate:
        """The QE of the potential and its curl, from all splits or a `subset` of their indices."""
        data = self.prepare(splits)
        given = self._given(mean_field)
        raw, mean = data.estimators.quadratic(self._legs(data, cross, subset, None), given)
        posterior = data.estimators.posterior
        delens = self._delens(data, subset, almxfl(raw[0], posterior.qe_variance), None, given is not False)
        phi, curl = one_potential(self.engine, almxfl(raw, reciprocal(posterior.qe_response)))
        means = (
            (None, None)
            if mean is None
            else one_potential(self.engine, almxfl(mean, reciprocal(posterior.qe_response)))
        )
        wiener = almxfl(phi, posterior.qe_response[0] * posterior.qe_variance)
        return Estimate(
            phi, wiener, posterior.qe_response[0], curl, means[0], curl_mean_field=means[1], delens=delens
        )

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
        curl: bool | None = None,
        fiducial: bool = False,
    ) -> Estimate:
        """The MAP. It stops within `tolerance` of the maximum, or after exactly `steps` steps.

        With `curl`, by default the Reconstructor's, it is the joint maximum in the potential and the curl.
        With `fiducial` it is divided by the analytic response of Eq. 6, and not by the measured one.
        """
        plan = replace(
            Recipe.named(recipe, tolerance, steps), curl=bool(self.settings.curl if curl is None else curl)
        )
        self.settings.require_map()
        data = self.prepare(splits)
        chosen, given = self._legs(data, cross, subset, plan.oversampling), self._given(mean_field)
        require_apodised(data.noise, self.theory)
        maximum, mean, history = data.estimators.maximum(chosen, plan, given)
        del chosen
        response = data.estimators.posterior.wiener_weights(plan.curl)
        if not fiducial:
            weights = data.weights[list(checked_subset(subset, data.n_splits))]
            response[0] = data.estimators.map_response(weights, cross, plan, len(history), given)
        delens = self._delens(data, subset, maximum, plan, given is not False)
        return of_maximum(self.engine, maximum, mean, response, history, delens)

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
        require_keywords(iteration, "subset")
        kind, _, cross = choose("estimator", estimator, ESTIMATORS).partition("-")
        if kind == "qe":
            return self.quadratic(splits, bool(cross), subset=subset, mean_field=mean_field)
        return self.iterative(splits, bool(cross), subset=subset, mean_field=mean_field, **iteration)

    def pairs(
        self, splits: Splits, estimator: str = "map", *, partitions: int | None = None, **options: Any
    ) -> Pairs:
        """The cross-only `qe` or `map` of every pair of splits, or of the halves of balanced partitions."""
        require_keywords(options, "partitions")
        name = choose("estimator", estimator, ESTIMATORS).removesuffix("-cross") + "-cross"
        data = self.prepare(splits).prefiltered()
        chosen, estimates = subsets(data.n_splits, partitions) or [(0,)], {}
        with progress.task("Pairs", len(chosen)) as advance:
            for subset in chosen:
                estimates[subset] = replace(self.estimate(data, name, subset=subset, **options), delens=None)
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
        potential = copied(self.engine, self._potential(phi, "phi"))
        data = self.prepare(splits)
        chosen = self._legs(data, cross, subset, Recipe.named("paper").oversampling)
        found = data.estimators.posterior.gradient(chosen, potential, CONVERGED[self.engine.precision])
        return one_copy(self.engine, found[0])

    def large_scale_b(self, splits: ArrayLike | Tensor) -> LargeScaleB:
        """The B modes below those that delensing uses, whose `power(template)` is what a template leaves."""
        if reason := unmeasurable(self.experiment):
            raise InputError(reason)
        if isinstance(splits, Prepared):
            raise InputError("Pass the splits themselves: prepared ones may have lost their large-scale B.")
        data = self._all_b.prepare(splits)
        return LargeScaleB.of(
            data, data.estimators.posterior, without_large_b(self.experiment).limits("b")[0]
        )

    def cost(self, splits: Splits, estimators: Iterable[str] = ESTIMATORS, pairs: bool = False) -> Cost:
        """Rough peak memory and time of making these estimates, scaled from one timed transform."""
        data = self.prepare(splits)
        names = [choose("estimator", name, ESTIMATORS) for name in estimators]
        count = data.n_splits if any("cross" in name for name in names) else 1
        grid = Recipe.named("fast").oversampling if any("map" in name for name in names) else None
        if grid:
            self.settings.require_map()
            require_apodised(data.noise, self.theory)
        memory = max(
            reduction_memory(self.engine, self.experiment, data.noise.pixels, data.n_splits),
            estimate_memory(self.engine, self.experiment, self.settings, count, grid) + data.weighted.nbytes,
        )
        return Cost(memory, seconds_needed(data.estimators, data.n_splits, names, pairs))

    @cached_property
    def _all_b(self) -> "Reconstructor":
        engine, experiment = self.engine, self.experiment.replace(lmin_b=None)
        limits: dict[str, Any] = {"lmax_unlensed": experiment.lmax, "lmax_phi": 4}
        return Reconstructor(
            self.theory,
            experiment,
            **limits,
            device=engine.device,
            engine=engine.name,
            precision=engine.precision,
            whole_sphere=True,
        )

    def _reduced(self, items: Sequence, own: Experiment, model: Noise | None, wiener: WienerFilter) -> Tensor:
        """`N^-1 d` on the filter's beam, of splits with `own` beams and perhaps a noise `model` too."""
        noise, reduced = wiener.noise, []
        with progress.task("Transforming splits", len(items)) as advance:
            for item in items:
                reduced.append(noise.reduce(item))
                advance(1, "")
        weighted = torch.stack(reduced)
        del reduced
        data = Data(weighted, noise) if model is None else Data(model.reweighted(weighted, noise), model)
        data.check_power(self.theory)
        data.check_independence()
        beams = own.beams(noise.lmax)
        if len(beams) > 1 or not np.array_equal(beams[0], noise.experiment.common_beam(noise.lmax)):
            beams = np.broadcast_to(beams, (len(items), noise.lmax + 1))
            for item, split, beam in zip(items, weighted, beams, strict=True):
                split[:] = on_common_beam(item, split, beam, wiener)
        return weighted

    def _legs(self, data: Prepared, cross: bool, subset: Sequence[int] | None, grid: float | None) -> Legs:
        indices = checked_subset(subset, data.n_splits)
        count = len(indices) if cross else 1
        self._require_memory(estimate_memory(self.engine, self.experiment, self.settings, count, grid))
        chosen = legs(data.weighted, data.weights, indices, cross, data.filtered)
        if cross in data.shelves:
            chosen.shelf = data.shelves[cross].setdefault(indices, [])
        return chosen

    def _delens(
        self,
        data: Prepared,
        subset: Sequence[int] | None,
        found: Tensor,
        plan: Recipe | None,
        mean_field: bool,
    ) -> Callable[[], Delensed]:
        """What delenses later, and until then holds only the co-add. A QE has no `plan`."""
        coadd = legs(data.weighted, data.weights, checked_subset(subset, data.n_splits), False)
        return cache(partial(delens, data.estimators, coadd, found, plan, mean_field))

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
        if isinstance(mean_field, bool):
            return mean_field
        rows = self.engine.tensor(mean_field, complex=True)
        if rows.ndim == 2 and len(rows) == 2:
            rows = torch.stack([self._potential(row, "Each row of mean_field") for row in rows])
        else:
            rows = self._potential(rows, "mean_field")
        return repeated(rows, self.engine.patch.repeats)

    def _require_memory(self, needed: int) -> None:
        remedy = "Lower lmax, use fewer splits or single precision, or run on a larger machine."
        require_memory(needed, self.engine.device, "This reconstruction", remedy)
