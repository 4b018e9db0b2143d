"""The estimators with their mean fields taken out: what a mask or uneven noise gives without any lensing."""

from collections.abc import Callable

import torch
from torch import Tensor

from torchlens import progress
from torchlens.estimators.estimate import Iteration
from torchlens.estimators.posterior import Posterior
from torchlens.estimators.recipe import Recipe
from torchlens.estimators.split_algebra import Legs
from torchlens.model.simulation import Simulator
from torchlens.sphere import almxfl, resize

QE_TOLERANCE = 0.01


class Estimators:
    def __init__(self, posterior: Posterior, sims: int, map_sims: int) -> None:
        self.posterior, self.sims, self.map_sims = posterior, sims, map_sims

    def quadratic(self, legs: Legs, given: bool | Tensor) -> tuple[Tensor, Tensor | None]:
        return self.posterior.quadratic(legs, QE_TOLERANCE), None

    def maximum(
        self, legs: Legs, recipe: Recipe, given: bool | Tensor
    ) -> tuple[Tensor, Tensor | None, tuple[Iteration, ...]]:
        start = almxfl(self.quadratic(legs, given)[0][0], self.posterior.qe_variance)
        phi, history = self.posterior.maximum(legs, start, None, recipe)
        return phi, None, history
