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
from torchlens.bandpowers.realised_n0 import realised_n0
from torchlens.estimators.response import reciprocal
from torchlens.model.simulation import convergence
from torchlens.sphere import almxfl


@dataclass(frozen=True)
class Plan:
    skies: Sequence[Task]
    draws: Sequence[Task]  # of the data's RDN0
    n1: Sequence[Task]


class Collected:
    """One estimator's results over all tasks."""

    def __init__(self, job: Measuring, plan: Plan, name: str) -> None:
        self.job, self.plan, self.name = job, plan, name
        self.posterior = job.work.data.estimators.posterior
        self.mean_field = MeanField(self._map(task) for task in plan.skies) if job.has_mean_field else None
        first, second = job.shared[f"{name}/moments"]
        self.inputs = self._stack(plan.skies, "input")
        # Of the sky over which the modes of the estimate are spread.
        self.sky_fraction = float(np.average(first**2 * reciprocal(second), weights=self.posterior.prior > 0))
        self.factor, error = normalisation(
            self._stack(plan.skies, f"{name}/cross") * reciprocal(first),
            self.inputs,
            self._stack(plan.skies, f"{name}/power") * reciprocal(second),
            self.sky_fraction,
        )
        self._scale, self._error = reciprocal(second) / self.factor**2, 2 * error / self.factor

    def spectra(self) -> list[Spectra]:
        """Of the potential, and of the curl if the estimator has one."""
        job, plan, name, scale = self.job, self.plan, self.name, self._scale
        data = self._raw(job.data, None) * scale
        skies = np.array([self._raw(task, task.index) for task in plan.skies]) * scale
        shape = (0, 2, *data.shape)
        draws, sky_draws, realised = np.zeros(shape), np.zeros(shape), np.ones_like(skies)
        if plan.draws:
            draws, sky_draws = (self._stack(tasks, f"{name}/rdn0") for tasks in (plan.draws, plan.skies))
            realised = self._realised()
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
                realised=realised[:, row],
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
        return convergence(almxfl(alm[0], 1 / self.factor))

    def mean_field_kappa(self) -> Tensor | None:
        """All that was taken from the QE, or what was taken from the MAP after its iteration."""
        if self.mean_field is None:
            return None
        return convergence(almxfl((self.mean_field.mean() + self._removed)[0], 1 / self.factor))

    def convergence(self) -> NDArray:
        rows = [self._load(task, f"{self.name}/distances") for task in (self.job.data, *self.plan.skies)]
        return np.array([row[:, : min(row.shape[1] for row in rows)] for row in rows])

    def _raw(self, task: Task, index: int | None) -> NDArray:
        raw = self._load(task, f"{self.name}/raw")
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

    def _realised(self) -> NDArray:
        noise, partners = self.posterior.noise, self.job.partners[self.name]
        powers = self._stack(self.plan.skies, f"{self.name}/filtered") / noise.sky_fraction
        form = self.posterior.settings.variant.forms(partners.assumed, noise.components)[0]
        return realised_n0(powers, partners.filtered_power, form, noise.components, self.posterior.lmax_phi)

    def _map(self, task: Task) -> Tensor:
        return torch.from_numpy(self._load(task, f"{self.name}/map"))

    def _load(self, task: Task, name: str) -> NDArray:
        return self.job.store.load(task, [name])[name]

    def _stack(self, tasks: Sequence[Task], name: str) -> NDArray:
        return np.array([self._load(task, name) for task in tasks])
