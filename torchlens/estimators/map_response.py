"""What a MAP is divided by, so that on the observed sky it follows the true potential one to one.

Analytic curves take the survey's depth and the MAP's mean curvature into account. What they miss, such as
the number of steps, the noise of the splits and the edges of the mask, is measured on simulations.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from torchlens import progress
from torchlens.errors import ConvergenceError
from torchlens.estimators.local_response import mean_response
from torchlens.estimators.posterior import Posterior
from torchlens.estimators.recipe import Recipe
from torchlens.estimators.small_sky import SmallSky, Weights, analytic_response, shrinkage
from torchlens.estimators.trials import Trial, correction

# The small sky has this share of the data's lmax, within these limits. The lower gives 1.5% in a band.
SHARE, LEAST, MOST = 1 / 4, 200, 360
# The lower limit beside the simulations of a mean field, which measure all but the splits' noise.
LEAST_BESIDE = 100
# Data with a lower lmax have too few modes to show an error of the analytic response, or to measure it.
TOO_SMALL = 90
# Further small skies, to stand in for any whose iteration diverges.
SPARES = 3


class MapResponse:
    """Each response is measured once, with seeds of its own."""

    def __init__(self, posterior: Posterior) -> None:
        self.posterior = posterior
        self._models: dict[tuple[bool, bool], NDArray] = {}
        self._local: dict[bool, NDArray] = {}  # by `curl`
        self._skies: dict[int, SmallSky] = {}
        self._factors: dict[tuple, NDArray] = {}

    def response(self, weights: Weights, cross: bool, recipe: Recipe, trials: Sequence[Trial]) -> NDArray:
        """W_L of the MAP of splits with these weights, after the recipe's number of steps.

        `trials` are the simulations of its mean field, if there are any. The cross-only ones have no noise.
        """
        model, beside = self._model(cross, recipe.curl), bool(trials)
        response = model * self._factor(weights, cross, recipe, beside)
        if not trials:
            return response
        theirs = replace(recipe, steps=round(np.mean([trial.steps for trial in trials])))
        expected = model * self._factor(() if cross else weights, cross, theirs, beside)
        return response * correction(trials, self.posterior, expected, np.arange(model.size))

    def _model(self, cross: bool, curl: bool) -> NDArray:
        if curl not in self._local:
            self._local[curl] = mean_response(self.posterior, curl)
        if (cross, curl) not in self._models:
            self._models[cross, curl] = analytic_response(self.posterior, cross, curl) * self._local[curl]
        return self._models[cross, curl]

    def _factor(self, weights: Weights, cross: bool, recipe: Recipe, beside: bool) -> NDArray:
        """The response on the small sky over the analytic one there."""
        key, lmax = (weights, cross, recipe, beside), self.posterior.noise.lmax
        if lmax < TOO_SMALL:
            return np.ones(self.posterior.lmax_phi + 1)
        if key not in self._factors:
            least = LEAST_BESIDE if beside else LEAST
            k = shrinkage(self.posterior, min(max(SHARE * lmax, least), MOST))
            if k not in self._skies:
                self._skies[k] = SmallSky(self.posterior, k)
            sky, trials = self._skies[k], list[Trial]()
            count = max(round((least * k / lmax) ** 2), 1)
            with progress.task("Measuring the MAP's response"), progress.unlogged():
                # A cross-only loss may have no maximum on one sky, and yet on the data.
                for index in range(count + SPARES):
                    with suppress(ConvergenceError):
                        trials.append(sky.trial(weights, cross, recipe, index))
                    if len(trials) == count:
                        break
            self._factors[key] = sky.correction(trials, cross, recipe.curl, self.posterior.lmax_phi)
        return self._factors[key]
