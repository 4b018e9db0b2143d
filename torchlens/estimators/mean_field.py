"""The estimators less their mean fields: what a mask or uneven noise gives them without any lensing."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchlens import progress
from torchlens.estimators.ascent import Ascent
from torchlens.estimators.estimate import Iteration
from torchlens.estimators.map_response import MapResponse
from torchlens.estimators.posterior import Posterior
from torchlens.estimators.recipe import Recipe
from torchlens.estimators.response import reciprocal
from torchlens.estimators.split_algebra import Legs
from torchlens.estimators.templates import denoised, templates
from torchlens.estimators.trials import QeNoise, Trial
from torchlens.model.mocks import Mocks
from torchlens.model.noise import IsotropicNoise
from torchlens.model.random import Key
from torchlens.sphere import almxfl, resize, spectrum
from torchlens.sphere.pixels import Sampler

# What the pixel filter may leave in a QE, as a share of the QE's own noise.
QE_ERROR = 5e-3
# Its mean field's simulations may be this many times rougher: their scatter leaves far more in the mean.
ROUGHER = 10


class Estimators:
    """A mean field is simulated when first needed, with seeds of its own, and then serves every sky.

    Noise drops out of a cross-only mean field, so its simulations have none, and serve every subset.
    `mean_field` is True for that, False for none, or the mean of the normalised QE's potential, with
    that of its curl as an optional second row.
    """

    def __init__(self, posterior: Posterior, sims: int, map_sims: int) -> None:
        self.posterior, self.sims, self.map_sims = posterior, sims, map_sims
        coverage, stripes = posterior.noise.coverage, posterior.noise.experiment.stripes
        self.anisotropic = coverage is not None and (stripes is not None or not coverage.uniform)
        self._map_response = MapResponse(posterior)
        self._means: dict[tuple, Tensor] = {}
        self._trials: dict[tuple[float, Recipe], dict[Key, Trial]] = {}
        self._narrower: dict[int, Estimators] = {}

    def quadratic(self, legs: Legs, mean_field: bool | Tensor) -> tuple[Tensor, Tensor | None]:
        """The raw QE, gradient and curl, and the mean that has been taken from it."""
        raw, mean = self.posterior.quadratic(legs, QE_ERROR), self._qe_mean(legs, mean_field)
        return raw if mean is None else raw - mean, mean

    def _qe_mean(self, legs: Legs, mean_field: bool | Tensor) -> Tensor | None:
        posterior = self.posterior
        if isinstance(mean_field, Tensor):
            given = resize(torch.atleast_2d(mean_field), posterior.lmax_phi)
            return almxfl(torch.cat([given, torch.zeros_like(given)])[:2], posterior.qe_response)
        if mean_field and self.anisotropic:
            draw = partial(self._quadratic_draw, legs.noise)
            return self._mean(("QE", legs.noise), self.sims, draw, self._qe_scatter)
        return None

    def maximum(
        self, legs: Legs, recipe: Recipe, mean_field: bool | Tensor
    ) -> tuple[Tensor, Tensor | None, tuple[Iteration, ...]]:
        """The MAP, the mean that has been taken from it after the iteration, and the history."""
        phi, history = self._iterate(legs, recipe, mean_field)
        if not self._simulates_map(mean_field):
            return phi, None, history
        draw = partial(self._maximum_draw, legs.noise, recipe)
        scatter = np.sqrt(reciprocal(self.posterior.curvatures[recipe.rows]))
        mean = self._mean(("MAP", legs.noise, recipe), self.map_sims, draw, scatter)
        return phi - mean, mean, history

    def map_response(
        self, weights: NDArray, cross: bool, recipe: Recipe, steps: int, mean_field: bool | Tensor
    ) -> NDArray:
        """W_L of a `maximum` of splits with these weights that took so many steps."""
        share = 0.0 if cross else float(1 / weights.sum())
        trials = list(self._trials[share, recipe].values()) if self._simulates_map(mean_field) else []
        splits = tuple(sorted(weights.tolist())) if cross else (float(weights.sum()),)
        fixed = replace(recipe, steps=steps, tolerance=None)
        return self._map_response.response(splits, cross, fixed, trials)

    def with_lmin_b(self, lmin_b: int) -> "Estimators":
        """The same estimators without the B modes below this multipole."""
        if lmin_b not in self._narrower:
            old = self.posterior
            noise = old.noise.of(old.noise.experiment.replace(lmin_b=lmin_b))
            self._narrower[lmin_b] = Estimators(
                Posterior(old.theory, noise, old.settings), self.sims, self.map_sims
            )
        return self._narrower[lmin_b]

    def _simulates_map(self, mean_field: bool | Tensor) -> bool:
        return mean_field is True and self.anisotropic and self.map_sims > 0

    def _iterate(
        self, legs: Legs, recipe: Recipe, mean_field: bool | Tensor
    ) -> tuple[Tensor, tuple[Iteration, ...]]:
        """From the Wiener-filtered QE, whose mean field is also taken from every gradient."""
        return Ascent(self.posterior, legs, recipe, self._qe_mean(legs, mean_field)).maximum(QE_ERROR)

    def _mean(self, name: tuple, count: int, draw: Callable[[Key], Tensor], scale: NDArray) -> Tensor:
        """The mean of some draws, whose scatter at each L is roughly in proportion to `scale`."""
        if name not in self._means:
            total, squares = torch.zeros(()), torch.zeros(())
            with progress.task(f"Simulating the {name[0]}'s mean field", count, announce=True) as advance:
                for index in range(count):
                    found = almxfl(draw(("mean field", name[0], index)), reciprocal(scale))
                    total, squares = total + found, squares + spectrum(found)
                    advance(1, "")
            mean = total / count
            error = (squares / count - spectrum(mean)).cpu().numpy() / (count - 1)
            shapes = templates(self.posterior.noise, self._sampler)
            self._means[name] = almxfl(denoised(mean, error, shapes), scale)
        return self._means[name]

    def _quadratic_draw(self, share: float, key: Key) -> Tensor:
        """The QE of a Gaussian sky with this share of the noise, less that of the same sky seen whole.

        The second has no mean but, away from the edges, much the same scatter.
        """
        sky = self._mocks.simulator.gaussian_sky(key, "lensed", self._mocks.lmax)
        simulated = Legs(self._mocks.observed(sky, key, share), share)
        found = self.posterior.quadratic(simulated, ROUGHER * QE_ERROR)
        return found.sub_(self._cut(self._seen_whole(sky), self._qe_scatter, self._support))

    def _maximum_draw(self, share: float, recipe: Recipe, key: Key) -> Tensor:
        """The mean MAP of two skies with opposite potentials, which would be most of the scatter of one.

        Half their difference has no mean field, and is kept as a trial of the MAP's response.
        """
        found, quadratic, steps = [], [], 0
        for side, sign in enumerate((1, -1)):
            sky, phi = self._mocks.simulator.lensed_sky((*key, side), key, sign)
            simulated = Legs(self._mocks.observed(sky, (*key, side), share), share)
            quadratic.append(self._control(sky, (*key, side), share))
            del sky
            maximum, history = self._iterate(simulated, recipe, True)
            found.append(maximum)
            steps += len(history)
        odd = torch.atleast_2d(found[1] - found[0])[0] / 2
        trial = self._trial(odd, (quadratic[1] - quadratic[0]) / 2, phi, steps / 2)
        self._trials.setdefault((share, recipe), {})[key] = trial
        return (found[0] + found[1]) / 2

    def _trial(self, maximum: Tensor, quadratic: Tensor, phi: Tensor, steps: float) -> Trial:
        """Against the convergence on the observed sky, with the noise of the `_control`."""
        posterior, noise = self.posterior, self.posterior.noise
        phi, big_l = resize(phi, posterior.lmax_phi), np.arange(posterior.lmax_phi + 1.0)
        weight = noise.mask if noise.experiment.pixel_filter else self._support
        truth = self._cut(phi, reciprocal(big_l * (big_l + 1)), weight)
        scatter = np.sqrt(posterior.qe.n0(1)[0])
        return Trial.of(maximum, truth, self._cut(self._qe_noise(quadratic, phi), scatter, weight), steps)

    def _control(self, sky: Tensor, key: Key, share: float) -> Tensor:
        """The raw QE of a sky seen whole, with the noise that it has where it is observed."""
        if not share:
            return self._seen_whole(sky)[0]
        noise = self._mocks.observed(0 * sky, key, share)
        return self._seen_whole(sky, self._whole_sky.noise.reweighted(noise, self.posterior.noise))[0]

    def _seen_whole(self, sky: Tensor, added: Tensor | float = 0.0) -> Tensor:
        """The raw QE of a sky without a mask, with something added to its `N^-1 d`."""
        noise, whole = self.posterior.noise, self._whole_sky
        plain = whole.noise.weigh(almxfl(resize(sky, noise.lmax), noise.transfer))
        return whole.quadratic(Legs(plain.add_(added), 0.0), QE_ERROR)

    def _cut(self, alm: Tensor, root: NDArray, weight: Tensor) -> Tensor:
        """Fields times a weight on the sky; whitened by `root` first, so that no L swamps another."""
        maps = self._sampler.synthesis(almxfl(alm, reciprocal(root))[..., None, :])
        return almxfl(self._sampler.adjoint(maps.mul_(weight * self.posterior.noise.area))[..., 0, :], root)

    @property
    def _support(self) -> Tensor:
        """How much of a QE's noise each pixel has."""
        noise = self.posterior.noise
        return noise.mask > 0 if noise.experiment.pixel_filter else noise.mask**2

    @cached_property
    def _qe_noise(self) -> QeNoise:
        return QeNoise(self._whole_sky)

    @cached_property
    def _qe_scatter(self) -> NDArray:
        """The rms of the raw QE's noise at each L."""
        return np.sqrt(self.posterior.qe_response**2 * self.posterior.qe.n0(1))

    @cached_property
    def _whole_sky(self) -> Posterior:
        """The posterior for the whole sky at the mean depth."""
        posterior, noise = self.posterior, self.posterior.noise
        curves = noise.assumed / noise.window**2
        experiment = noise.experiment.replace(
            **dict.fromkeys(("ivar", "mask", "filter", "stripes", "foreground_t", "foreground_p")),
            **{"noise_curve_t": curves[0], "noise_curve_p": curves[-1], "knee_t": 0, "knee_p": 0},
        )
        even = IsotropicNoise(experiment, noise.engine, None)
        return Posterior(posterior.theory, even, posterior.settings)

    @cached_property
    def _sampler(self) -> Sampler:
        noise = self.posterior.noise
        return noise.experiment.sampler(noise.engine, noise.pixels, self.posterior.lmax_phi, window=False)

    @cached_property
    def _mocks(self) -> Mocks:
        return Mocks(self.posterior.theory, self.posterior.noise)
