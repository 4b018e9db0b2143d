"""From the finished tasks of a run to its band powers and maps. Maps are read one sky at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchlens.analysis.measurement import Measuring
from torchlens.analysis.store import Task
from torchlens.bandpowers.debiasing import Spectra
from torchlens.bandpowers.mean_field import MeanField
from torchlens.bandpowers.normalisation import normalisation
from torchlens.bandpowers.realised_n0 import completed_rdn0, realised_curvature, realised_n0
from torchlens.estimators.curvature import Curvature
from torchlens.estimators.response import reciprocal
from torchlens.model.simulation import convergence
from torchlens.sphere import almxfl


@dataclass(frozen=True)
class Plan:
    skies: Sequence[Task]
    draws: Sequence[Task]  # of the data's RDN0
    n1: Sequence[Task]


class Collected:
    """One estimator's results over all tasks. Arrays of all skies have the data first."""

    def __init__(self, job: Measuring, plan: Plan, name: str) -> None:
        self.job, self.plan, self.name = job, plan, name
        self.posterior = job.work.data.estimators.posterior
        self.mean_field = MeanField(self._map(task) for task in plan.skies) if job.has_mean_field else None
        first, second = job.shared[f"{name}/moments"]
        self.inputs = self._stack(plan.skies, "input")
        # Of the sky over which the modes of the estimate are spread.
        self.sky_fraction = float(np.average(first**2 * reciprocal(second), weights=self.posterior.prior > 0))
        self._tasks, self._iterative = [job.data, *plan.skies], name.startswith("map")
        self._response, self._noise = self._own_curvature()
        response = self._response[1:, 0]
        self.factor, error = normalisation(
            self._stack(plan.skies, f"{name}/cross") * reciprocal(first) / response,
            self.inputs,
            self._stack(plan.skies, f"{name}/power") * reciprocal(second) / response**2,
            self.sky_fraction,
        )
        local = self.factor
        if self._iterative and job.work.data.estimators.anisotropic:
            # A MAP fills in a taper, and reaches past an edge. So what it responds beyond the whole sky's is
            # a gain in area, which enters its power once and not squared.
            local = np.minimum(local, self._analytic[0])
        self._scale, self._error = reciprocal(second) / (self.factor * local), 2 * error / self.factor

    def spectra(self) -> list[Spectra]:
        """Of the potential, and of the curl if the estimator has one."""
        job, plan, name, scale = self.job, self.plan, self.name, self._scale
        raw = np.array([self._raw(task) for task in self._tasks]) * scale / self._response**2
        data, skies = raw[0], raw[1:]
        shape = (0, 2, *data.shape)
        draws, sky_draws, realised = np.zeros(shape), np.zeros(shape), np.zeros_like(skies)
        if plan.draws:
            draws, sky_draws, realised = self._rdn0()
        n1 = self._stack(plan.n1, "n1") if plan.n1 and name.startswith("qe") else np.zeros(shape)[:, 0]
        mean_field = np.zeros((2, *data.shape)) if self.mean_field is None else self._mean_field_power()
        return [
            Spectra(
                signal=self.posterior.prior * (row == 0),
                data=data[row],
                skies=skies[:, row],
                inputs=self.inputs * (row == 0),
                data_draws=draws[:, :, row] * scale,
                sky_draws=sky_draws[:, :, row] * scale,
                realised=realised[:, row] * scale,
                n1_draws=n1[:, row] * scale,
                analytic_n0=job.shared[f"{name}/n0"][row],
                analytic_n1=job.shared[f"{name}/n1"][row],
                mean_field=mean_field[0][row] * scale,
                mean_field_variance=mean_field[1][row] * scale**2,
                normalisation_error=self._error,
            )
            for row in range(len(data))
        ]

    def kappa(self, task: Task) -> Tensor:
        """The convergence of the data or of a simulation, less the mean field and fully normalised."""
        alm = self._map(task)
        if self.mean_field is not None:
            alm = alm - self.mean_field.mean(alm, task.index if task.kind == "sky" else None).to(alm.dtype)
        return self._normalised(alm, task)

    def mean_field_kappa(self) -> Tensor | None:
        """All that was taken from the QE, or what was taken from the MAP after its iteration."""
        if self.mean_field is None:
            return None
        return self._normalised(self.mean_field.mean() + self._removed, self.job.data)

    def convergence(self) -> NDArray:
        rows = [self._load(task, f"{self.name}/distances") for task in self._tasks]
        return np.array([row[:, : min(row.shape[1] for row in rows)] for row in rows])

    def _normalised(self, alm: Tensor, task: Task) -> Tensor:
        response = self.factor * self._response[self._tasks.index(task), 0]
        return convergence(almxfl(alm[0], 1 / response))

    def _raw(self, task: Task) -> NDArray:
        raw, index = self._load(task, f"{self.name}/raw"), task.index if task.kind == "sky" else None
        return raw if self.mean_field is None else raw - self.mean_field.bias(self._map(task), index)

    def _mean_field_power(self) -> NDArray:
        assert self.mean_field is not None
        return np.array(self.mean_field.power(self._removed))

    @cached_property
    def _removed(self) -> Tensor:
        """The first guess at the QE's mean field, which the tasks subtracted."""
        removed, guess = torch.zeros_like(self._map(self.job.data)), f"{self.name}/mean_field"
        if guess in self.job.shared and self.name.startswith("qe"):
            rows = torch.from_numpy(np.atleast_2d(self.job.shared[guess]))
            removed[: len(rows)] = rows
        return removed

    def _own_curvature(self) -> tuple[NDArray, NDArray]:
        """Each sky's response over the simulations', and what brings its RDN0 to that response.

        The MAP is `g / (1 / C_L + H)`. A sky with h times the simulations' curvature H has a gradient that
        responds about h times as much. RDN0 is the power of that gradient over the fiducial R_L squared.
        """
        if not self._iterative:
            ones = np.ones((len(self._tasks), 2, self.posterior.lmax_phi + 1))
            return ones, ones
        weight, filtered = self.posterior.wiener_weights(self.posterior.settings.curl), self._filtered
        h = realised_curvature(filtered, filtered[1:].mean(0), Curvature.of(self.posterior))[:, : len(weight)]
        prior = self._analytic * (1 - weight)  # its share of 1 / C_L + H
        return h / (prior + (1 - prior) * h), (self._analytic / h) ** 2

    @cached_property
    def _analytic(self) -> NDArray:
        """The MAP's response `R / (1 / C_L + R - M)` on a whole sky, over the W_L that its tasks took."""
        posterior = self.posterior
        weight = posterior.wiener_weights(posterior.settings.curl)
        common = posterior.noise.foreground if self.name.endswith("cross") else None
        induced = posterior.priors * posterior.qe.gain * Curvature.of(posterior).mean_field(common)
        return 1 / np.maximum(1 - (1 - weight) * induced[: len(weight)], 1 - weight)

    def _rdn0(self) -> tuple[NDArray, NDArray, NDArray]:
        """The data's draws, the simulations', and what the simulations' spectra predict of theirs."""
        plan, noise, partners = self.plan, self.posterior.noise, self.job.partners[self.name]
        draws, sky_draws = (self._stack(tasks, f"{self.name}/rdn0") for tasks in (plan.draws, plan.skies))
        form = self.posterior.settings.variant.forms(partners.assumed, noise.components)[0]
        powers, lmax_phi = self._filtered / noise.sky_fraction, self.posterior.lmax_phi
        ratios = realised_n0(powers, partners.filtered_power, form, noise.components, lmax_phi)
        own, paired = (ratio[:, : draws.shape[2]] for ratio in ratios)
        realised, second = completed_rdn0(own, paired, sky_draws.mean(0), noise.lmax)
        draws[:, 0] += second[0]
        sky_draws[:, 0] += second[1:]
        return draws * self._noise[0], sky_draws * self._noise[1:, None], (realised * self._noise)[1:]

    @cached_property
    def _filtered(self) -> NDArray:
        """Within the fields' ranges. Below lmin the pixel filter fits the mask's edges, and not the sky."""
        used = self.posterior.noise.used.T
        return self._stack(self._tasks, f"{self.name}/filtered") * used[:, :, None] * used[:, None]

    def _map(self, task: Task) -> Tensor:
        return torch.from_numpy(self._load(task, f"{self.name}/map"))

    def _load(self, task: Task, name: str) -> NDArray:
        return self.job.store.load(task, [name])[name]

    def _stack(self, tasks: Sequence[Task], name: str) -> NDArray:
        return np.array([self._load(task, name) for task in tasks])
