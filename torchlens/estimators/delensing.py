"""Delensing: the unlensed sky under an estimate's potential, and the B modes that lensing makes of it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from torchlens.errors import InputError
from torchlens.estimators.estimate import NO_B_MODES, Delensed
from torchlens.estimators.mean_field import Estimators
from torchlens.estimators.posterior import Posterior
from torchlens.estimators.recipe import COARSE_GRID, Recipe
from torchlens.estimators.response import reciprocal
from torchlens.estimators.split_algebra import Legs, legs
from torchlens.model.experiment import Experiment
from torchlens.model.fields import Lensing
from torchlens.model.random import white_alm
from torchlens.model.splits import Data
from torchlens.sphere import almxfl, lmax_of, resize, spectrum
from torchlens.sphere.copies import one_copy, one_potential

# By default a template is for the B modes below this multipole of the real sky.
LMIN_B = 200
# Of the unlensed sky, in standard deviations of the posterior for each mode.
SKY_ERROR = 7e-3
# The same of the large-scale B modes, which are a small share of all that the filter solves for.
B_ERROR = 2e-3
# Simulations that measure how much B power the pixel filter keeps.
B_SIMS = 8


def without_large_b(experiment: Experiment) -> Experiment:
    """The experiment whose estimates delens. A template would partly copy any B mode that went into it."""
    lmin_b = -(-LMIN_B // experiment.shrink)
    if "b" not in experiment.components or experiment.lmin_b is not None or experiment.lmin >= lmin_b:
        return experiment
    return experiment.replace(lmin_b=lmin_b)


def unmeasurable(experiment: Experiment) -> str | None:
    """Why the data cannot show what a template leaves, if they cannot."""
    lmin_b, coverage = without_large_b(experiment).limits("b")[0], experiment.coverage
    if "b" not in experiment.components:
        return NO_B_MODES
    if lmin_b <= experiment.lmin:
        return f"No B modes lie between lmin = {experiment.lmin} and lmin_b = {lmin_b}."
    if coverage is not None and coverage.sky_fraction < 1 - 1e-6 and not experiment.pixel_filter:
        return "A mask leaks E into B, so measuring the B power needs filter = 'pixel'."
    return None


def delens(
    estimators: Estimators, coadd: Legs, potentials: Tensor, recipe: Recipe | None, mean_field: bool
) -> Delensed:
    """Under the Wiener-filtered `potentials` of a MAP, or of the QE if there is no recipe.

    If the large-scale B modes went into those, the co-add is reconstructed again without them.
    """
    noise = estimators.posterior.noise
    if (experiment := without_large_b(noise.experiment)) is not noise.experiment:
        estimators = estimators.with_lmin_b(experiment.limits("b")[0])
        coadd = Legs(estimators.posterior.noise.reweighted(coadd.data, noise), coadd.noise)
        if recipe is None:
            potentials = almxfl(
                estimators.quadratic(coadd, mean_field)[0][0], estimators.posterior.qe_variance
            )
        else:
            potentials = estimators.maximum(coadd, recipe, mean_field)[0]
    posterior = estimators.posterior
    noise, wiener = posterior.noise, posterior.map_filter
    lensing = posterior.lensing(wiener, potentials, COARSE_GRID)
    sky = wiener.solve(coadd.data[:, : len(noise.components)], lensing, SKY_ERROR).sky
    # Cutting out one copy of a repeating sky gives it a monopole and a dipole.
    sky = almxfl(one_copy(noise.engine, sky), np.arange(wiener.lmax_sky + 1) > 1)
    fields, template = dict(zip(noise.components, resize(sky[0], noise.lmax), strict=True)), None
    if "b" in fields:  # on the whole sphere, since the edges of a patch would leak E into the large-scale B
        phi = one_potential(noise.engine, potentials)
        whole = Lensing(noise.engine.whole, "eb", wiener.lmax_sky, noise.lmax, lensing.lmax_grid, phi)
        template = whole(sky[:, -2:])[0, 1].clone()
    return Delensed(fields.get("t"), fields.get("e"), template, noise.experiment.limits("b")[0])


@dataclass(frozen=True, eq=False)
class LargeScaleB:
    """The B modes of the data that delensing leaves out of the reconstruction, and so can be tested on."""

    modes: Tensor  # of the splits' mean, and then of their contrasts
    kept: NDArray  # the share of B power that the mask and the filter leave
    noise: NDArray  # the power that the contrasts do not take out
    observe: Callable[[ArrayLike | Tensor], Tensor]  # the same modes, of a sky with these beam-free B

    @classmethod
    def of(cls, data: Data, posterior: Posterior, lmin_b: int) -> "LargeScaleB":
        """Filtering E and B jointly keeps the E modes that a mask would leak out of B."""
        noise, wiener = data.noise, posterior.qe_filter
        scale = reciprocal(wiener.lensed_filter[:lmin_b, -1, -1])

        def modes(weighted: Tensor) -> Tensor:
            residual = wiener.solve(weighted, posterior.lensing(wiener, None), B_ERROR).residual
            return almxfl(resize(residual[:, -1], lmin_b - 1), scale)

        def observe(template: ArrayLike | Tensor) -> Tensor:
            alm = noise.engine.tensor(template, complex=True)
            if alm.ndim != 1 or lmax_of(alm) < lmin_b - 1 or not alm.isfinite().all():
                raise InputError(
                    f"The template must be one healpy alm of finite numbers, to l = {lmin_b - 1}."
                )
            only_b = noise.transfer * np.array([[c == "b"] for c in noise.components])
            return modes(noise.weigh(almxfl(resize(alm, noise.lmax), only_b)[None]))[0]

        chosen = legs(data.plain, data.weights, tuple(range(data.n_splits)), data.n_splits > 1)
        level = chosen.noise * reciprocal(noise.inverse_power[-1, :lmin_b])
        kept = np.ones(lmin_b)
        if noise.experiment.pixel_filter:
            draws = white_alm(("large-scale B",), B_SIMS, noise.lmax, noise.engine)[0]
            skies = almxfl(draws, np.sqrt(posterior.theory.lensed["bb"]))
            seen = spectrum(torch.stack([observe(sky) for sky in skies])).sum(0)
            kept = (seen / spectrum(skies).sum(0)[:lmin_b]).nan_to_num(0, 0).cpu().numpy()
        return cls(modes(chosen.data), kept, level, observe)

    def power(self, template: ArrayLike | Tensor | None = None) -> NDArray:
        """C_l of the beam-free B less the template, without noise bias. It is zero below lmin."""
        mean = self.modes[0] if template is None else self.modes[0] - self.observe(template)
        powers = spectrum(torch.cat([mean[None], self.modes[1:]])).cpu().numpy()
        return (powers[0] - powers[1:].sum(0)) * reciprocal(self.kept) - self.noise
