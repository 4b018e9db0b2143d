"""The work of a run's tasks: reconstructing one sky, and one draw of each bias."""

from collections import defaultdict
from collections.abc import Callable
from contextvars import Context
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchlens.analysis.config import Config
from torchlens.analysis.keys import Keys
from torchlens.analysis.reconstruction import Reconstruction
from torchlens.analysis.skies import Callback, UserSkies
from torchlens.analysis.store import Result, Store, Task, digest
from torchlens.calibration.agreement import Calibrator
from torchlens.errors import InputError
from torchlens.estimators.forecast import Forecast
from torchlens.estimators.local_response import sky_moments
from torchlens.estimators.realisation import (
    CALIBRATED_ERROR,
    Partners,
    Realisation,
    n1_draw,
    rdn0_terms,
    residual_b_power,
)
from torchlens.estimators.recipe import PAPER_STEPS
from torchlens.estimators.reconstructor import Prepared
from torchlens.estimators.split_algebra import Subset, disjoint, mean_spectrum, subsets
from torchlens.model.cleaned import TwinMocks, extra_noise, measured_extra_noise, with_twins
from torchlens.model.mocks import Mocks, noise_colour
from torchlens.model.wiener import Filtered
from torchlens.sphere import resize, spectrum
from torchlens.sphere.memory import free_memory

# Enough for temperature alone, and for a MAP that steps with each sky's own curvature.
QUICK_STEPS = 3
# Of the free memory, for one filtered sky. The seven solutions of four splits then take under a tenth.
KEPT_SHARE = 0.004


def for_a_run(config: Config) -> Config:
    """A run needs no `pairs = true` to use partitions, and has no other use for that key."""
    return config.model_copy(update={"pairs": config.reconstruction.partitions is not None})


class Measuring:
    """A job for the executor. Each process that gets it reads the inputs itself, once."""

    def __init__(
        self, config: Config, callback: Callback | None = None, work: Reconstruction | None = None
    ) -> None:
        """`work` has the config's inputs, if they have been read already."""
        self.config, self.user = config, UserSkies(config, callback)
        self.store = Store(config.output)
        if work is not None:
            self.work = work
        self.keys = Keys.of(self.work)
        self.measured_noise = (config.run.noise or ("splits" if config.n_splits > 1 else "model")) == "splits"
        self.draws = (
            config.run.simulations if config.run.rdn0_simulations is None else config.run.rdn0_simulations
        )
        anisotropic = self.work.data.estimators.anisotropic or self.user.exist
        self.has_mean_field = anisotropic and config.reconstruction.mean_field is not False

        self.setup = Task("setup", 0, self._noise_key, parts=self._parts())
        depends = self.keys.data, self.draws > 0
        self.data = Task("data", 0, digest(self.keys.model, self.keys.data), parts=self._parts(*depends))

    def sky(self, index: int, contents: str | None) -> Task:
        """A simulation of our own, or the user's with these contents."""
        which, keep = (self._noise_key, self.config.run.sim_seed, contents), self.config.run.keep_kappa
        parts = self._parts(*which, keep or self.has_mean_field, self.draws > 0)
        return Task("sky", index, digest(which, keep), (contents,), parts)

    def rdn0(self, index: int) -> Task:
        which = self._noise_key, self.config.run.sim_seed, self.keys.data
        return Task("rdn0", index, digest(which), parts=self._parts(*which))

    def n1(self, index: int) -> Task:
        return Task("n1", index, digest(self.keys.model, self.config.run.sim_seed))

    def _parts(self, *depends: Any) -> dict[str, str]:
        """Each estimator's results are stored apart, so that adding or changing one spares the others."""
        return {name: digest(self.keys.spectra[name], depends) for name in self.config.estimators}

    @property
    def _noise_key(self) -> str:
        return digest(self.keys.model, self.keys.data if self.measured_noise else None)

    def __getstate__(self) -> dict[str, Any]:
        cached = {name for name, item in vars(Measuring).items() if isinstance(item, cached_property)}
        return {name: value for name, value in vars(self).items() if name not in cached}

    def __call__(self, task: Task) -> Result:
        if task.kind == "contents":
            return {"digest": np.array(self.user.contents(task.index).encode())}
        # Before anything is saved under a key, make sure that this process read what the key describes.
        if "work" not in vars(self) and Keys.of(self.work) != self.keys:
            del self.work
            raise InputError("An input file has changed since the run began. Run again.")
        work: Callable[[Task], Result] = getattr(self, f"_{task.kind}")
        return work(task)

    @cached_property
    def work(self) -> Reconstruction:
        return Reconstruction(for_a_run(self.config))

    @property
    def options(self) -> dict[str, Any]:
        """The MAP's normalisation depends on where it stops, so all skies stop after the same steps."""
        quick = self.work.experiment.fields == "T" or self.work.data.estimators.posterior.has_hessian
        steps = QUICK_STEPS if quick else PAPER_STEPS
        options = self.work.options
        return (
            options
            if "tolerance" in options or options["recipe"].lower() != "fast"
            else {"steps": steps} | options
        )

    def shares(self, name: str) -> dict[tuple[Subset, Subset], float]:
        """The pairs of subsets whose cross-spectra make up this estimator's spectrum."""
        data, whole = self.work.data, tuple(range(self.config.n_splits))
        if not name.endswith("cross"):
            return {(whole, whole): 1.0}
        return disjoint(subsets(data.n_splits, self.config.reconstruction.partitions), data.weights)

    def _setup(self, task: Task) -> Result:
        """What all skies share: the noise, the analytic curves, and the mean field inside the estimators."""
        rec, data, result = self.work.reconstructor, self.work.data, {}
        if self.measured_noise:
            result["colour"] = noise_colour(rec.theory, self._observed)
        if (cleaned := rec.settings.cleaned) is not None:
            result["cleaning"] = (
                measured_extra_noise(rec.theory, self._observed, result["colour"])
                if self.measured_noise
                else extra_noise(cleaned, data.noise.experiment)
            )
        forecast = Forecast.of(data.estimators.posterior, data.n_splits)
        moments = cache(lambda iterative: sky_moments(data.estimators.posterior, iterative))
        given = self.options["mean_field"]
        mean = cache(lambda cross: rec.quadratic(data, cross, mean_field=given))
        for name in task.parts:
            iterative = name.startswith("map")
            if iterative and "b" in data.noise.components:
                result[f"{name}/residual"] = residual_b_power(data.estimators.posterior)
            curls = (False,) if iterative and not rec.settings.curl else (False, True)
            result[f"{name}/n0"] = np.nan_to_num([forecast.n0(name, curl) for curl in curls], posinf=0)
            result[f"{name}/n1"] = np.array([forecast.n1(name, curl) for curl in curls])
            result[f"{name}/moments"] = moments(iterative)
            found = mean(name.endswith("cross"))
            if found.mean_field is not None and found.curl_mean_field is not None:
                rows = torch.stack([found.mean_field, found.curl_mean_field])
                guess = rows if iterative and rec.settings.curl else rows[0]
                result[f"{name}/mean_field"] = guess.numpy(force=True)
        return result

    def _data(self, task: Task) -> Result:
        measure = partial(self._measure, list(task.parts), self._observed, None, None, keep=True)
        # An empty context has no progress bars, which would show how the data's MAP converges.
        return measure() if self.config.run.blind is None else Context().run(measure)

    def _sky(self, task: Task) -> Result:
        index, (contents,) = task.index, task.inputs
        rec, data, keep = self.work.reconstructor, self.work.data, self.config.run.keep_kappa
        if contents is None:
            key = ("run", self.config.run.sim_seed, index)
            sky, phi = self._whole_skies.simulator.lensed_sky(key)
            data = replace(data, weighted=self._whole_skies.splits(sky, key, data.weights))
            phi = resize(phi, rec.settings.lmax_phi)
            del sky
        else:
            data, phi = self.user.sky(self.work, index, contents)
            if "cleaning" in self.shared:
                key = ("run", self.config.run.sim_seed, index)
                twinned = with_twins(data.plain, data.noise, self.shared["cleaning"], key, 1 / data.weights)
                data = replace(data, weighted=twinned)
        try:
            data = self._calibrated(data)
        except InputError as error:
            raise InputError(f"Simulation {index + self.config.run.first_sim}: {error}") from None
        result = self._measure(list(task.parts), data, phi, index, keep or self.has_mean_field)
        return (
            result | {"input": spectrum(phi).cpu().numpy()} | ({"phi": phi.numpy(force=True)} if keep else {})
        )

    def _rdn0(self, task: Task) -> Result:
        return {
            f"{name}/rdn0": self._draw(name, task.index, partial(self._realised_data, name))
            for name in task.parts
        }

    def _n1(self, task: Task) -> Result:
        key = ("n1", self.config.run.sim_seed, task.index)
        return {"n1": n1_draw(self.work.data.estimators.posterior, self._mocks, key)}

    def _measure(
        self, names: list[str], sky: Prepared, phi: Tensor | None, index: int | None, keep: bool
    ) -> Result:
        """These estimators' raw spectra of one sky: the data, or the simulation `index` lensed by phi."""
        rec, result = self.work.reconstructor, dict[str, Any]()
        # The co-add takes only solutions that the sky came with, or it would depend on the other estimators.
        crossed = any(name.endswith("cross") for name in names)
        coadd, splits = (
            sky.sharing(names),
            (sky.prefiltered(CALIBRATED_ERROR) if crossed else sky).sharing(names),
        )
        for name in names:
            data = splits if name.endswith("cross") else coadd
            shares, weights = self.shares(name), defaultdict[Subset, float](float)
            for pair, share in shares.items():
                for subset in pair:
                    weights[subset] += share / 2
            options = self.options | {"mean_field": self.shared.get(f"{name}/mean_field", False)}
            maps, potentials, distances = {}, {}, []
            for subset in weights:
                found = rec.estimate(data, name, subset=subset, fiducial=True, **options)
                maps[subset] = torch.stack([alm for alm in (found.phi, found.curl) if alm is not None])
                if found.history:
                    both = [alm for alm in (found.phi_wiener, found.curl_wiener) if alm is not None]
                    potentials[subset] = torch.stack(both).squeeze(0)
                    distances.append([step.distance for step in found.history])
                del found
            mean = torch.stack([weight * maps[subset] for subset, weight in weights.items()]).sum(0)
            part = {
                "raw": mean_spectrum(maps, shares),
                "power": spectrum(mean[0]),
                "map": mean if keep else None,
            }
            del maps
            if distances:
                part["distances"] = torch.tensor([[*row[: min(map(len, distances))]] for row in distances])
            if phi is not None and index is not None:
                part["cross"] = spectrum(mean[0], phi)
            elif self.draws:
                part |= {f"potential/{subset}": alm for subset, alm in potentials.items()}
            if potentials or self.draws:
                result |= self._realised(name, index, data, potentials)
            result |= {
                f"{name}/{key}": value.numpy(force=True) for key, value in part.items() if value is not None
            }
        return result

    def _realised(
        self, name: str, index: int | None, data: Prepared, potentials: dict[Subset, Tensor]
    ) -> Result:
        """The spectra of a sky's filtered fields, and a simulation's own draw of RDN0."""
        shares, delensed = self.shares(name), {}

        def realise(subset: Subset) -> Realisation:
            found = Realisation(data, subset, potentials.get(subset))
            delensed[subset] = found.delensed()
            return found

        drawn = {f"{name}/rdn0": self._draw(name, index, realise)} if self.draws and index is not None else {}
        for subset in {subset for pair in shares for subset in pair} - set(delensed):
            realise(subset)
        count = len(data.noise.components)
        filtered = np.zeros((data.noise.lmax + 1, count, count))
        for (a, b), share in shares.items():
            for row in range(count):
                filtered[:, row] += share * spectrum(delensed[b], delensed[a][row]).cpu().numpy().T
        return drawn | {f"{name}/filtered": (filtered + filtered.mT) / 2}

    def _realised_data(self, name: str, subset: Subset) -> Realisation:
        """Every draw filters the same data, so a solution is kept if there is ample room for it."""
        data = self._prefiltered if name.endswith("cross") else self._observed
        if (name, subset) in self._solved:
            return Realisation(data, subset, *self._solved[name, subset])
        engine, potential = self.work.reconstructor.engine, None
        if name.startswith("map"):
            (stored,) = self.store.load(self.data, [f"{name}/potential/{subset}"]).values()
            potential = engine.tensor(stored, complex=True)
        found = Realisation(data, subset, potential)
        if any(found.filtered.steps) and found.filtered.sky.nbytes < KEPT_SHARE * free_memory(engine.device):
            self._solved[name, subset] = potential, replace(found.filtered, state=None)
        return found

    def _draw(self, name: str, index: int, realise: Callable[[Subset], Realisation]) -> NDArray:
        """A draw's scatter is that of its simulations, so each takes one pair of subsets, in turn."""
        pairs, key = list(self.shares(name)), ("rdn0", self.config.run.sim_seed, index)
        return rdn0_terms(realise, pairs[index % len(pairs)], self.partners[name], key)

    @cached_property
    def _solved(self) -> dict[tuple[str, Subset], tuple[Tensor | None, Filtered]]:
        return {}

    @cached_property
    def _prefiltered(self) -> Prepared:
        return self._observed.prefiltered(CALIBRATED_ERROR)

    @cached_property
    def _observed(self) -> Prepared:
        return self._calibrated(self.work.data)

    def _calibrated(self, sky: Prepared) -> Prepared:
        return sky if self.calibrator is None else self.calibrator(sky)

    @cached_property
    def calibrator(self) -> Calibrator | None:
        data, section = self.work.data, self.config.reconstruction
        wanted = section.calibrate and section.compare_spectra
        return Calibrator(data.estimators.posterior, data.n_splits) if wanted else None

    @cached_property
    def shared(self) -> Result:
        return self.store.obtain(self.setup, lambda: self._setup(self.setup))

    @cached_property
    def partners(self) -> dict[str, Partners]:
        posterior = self.work.data.estimators.posterior
        return {
            name: Partners(posterior, self._mocks, name, self.shared.get(f"{name}/residual"))
            for name in self.config.estimators
        }

    @cached_property
    def _whole_skies(self) -> Mocks:
        return self._mocks.unrepeated()

    @cached_property
    def _mocks(self) -> Mocks:
        model = self.work.reconstructor.theory, self.work.data.noise, self.shared.get("colour")
        return TwinMocks(*model, self.shared["cleaning"]) if "cleaning" in self.shared else Mocks(*model)
