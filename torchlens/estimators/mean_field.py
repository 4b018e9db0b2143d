"""The estimators less their mean fields: what a mask or uneven noise gives them without any lensing."""

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchlens import progress
from torchlens.estimators.ascent import Ascent
from torchlens.estimators.estimate import Iteration
from torchlens.estimators.posterior import Posterior
from torchlens.estimators.recipe import Recipe
from torchlens.estimators.response import reciprocal
from torchlens.estimators.split_algebra import Legs
from torchlens.estimators.templates import denoised, templates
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
        self._means: dict[tuple, Tensor] = {}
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
        if mean_field is not True or not self.anisotropic or not self.map_sims:
            return phi, None, history
        draw = partial(self._maximum_draw, legs.noise, recipe)
        scatter = np.sqrt(reciprocal(self.posterior.curvatures[recipe.rows]))
        mean = self._mean(("MAP", legs.noise, recipe), self.map_sims, draw, scatter)
        return phi - mean, mean, history

    def with_lmin_b(self, lmin_b: int) -> "Estimators":
        """The same estimators without the B modes below this multipole."""
        if lmin_b not in self._narrower:
            old = self.posterior
            noise = old.noise.of(old.noise.experiment.replace(lmin_b=lmin_b))
            self._narrower[lmin_b] = Estimators(
                Posterior(old.theory, noise, old.settings), self.sims, self.map_sims
            )
        return self._narrower[lmin_b]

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
        noise, whole, error = self.posterior.noise, self._whole_sky, ROUGHER * QE_ERROR
        sky = self._mocks.simulator.gaussian_sky(key, "lensed", self._mocks.lmax)
        found = self.posterior.quadratic(Legs(self._mocks.observed(sky, key, share), share), error)
        plain = whole.noise.weigh(almxfl(resize(sky, noise.lmax), noise.transfer))
        return found.sub_(self._cut(whole.quadratic(Legs(plain, 0.0), error)))

    def _maximum_draw(self, share: float, recipe: Recipe, key: Key) -> Tensor:
        """The mean MAP of two skies with opposite potentials, which would be most of the scatter of one."""
        found = []
        for side, sign in enumerate((1, -1)):
            sky = self._mocks.simulator.lensed_sky((*key, side), key, sign)[0]
            simulated = Legs(self._mocks.observed(sky, (*key, side), share), share)
            del sky
            found.append(self._iterate(simulated, recipe, True)[0])
        return (found[0] + found[1]) / 2

    def _cut(self, alm: Tensor) -> Tensor:
        """A full-sky QE cut to the observed sky; whitened first, so that no L swamps another."""
        noise, sampler, root = self.posterior.noise, self._sampler, self._qe_scatter
        seen = noise.mask > 0 if noise.experiment.pixel_filter else noise.mask**2
        maps = sampler.synthesis(almxfl(alm, reciprocal(root))[..., None, :]).mul_(seen * noise.area)
        return almxfl(sampler.adjoint(maps)[..., 0, :], root)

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
