"""The estimators less their mean fields: what a mask or uneven noise gives them without any lensing."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.ndimage import uniform_filter1d
from torch import Tensor

from torchlens import progress
from torchlens.estimators.estimate import Iteration
from torchlens.estimators.posterior import Posterior
from torchlens.estimators.recipe import Recipe
from torchlens.estimators.response import reciprocal
from torchlens.estimators.split_algebra import Legs
from torchlens.model.mocks import Mocks
from torchlens.model.noise import IsotropicNoise
from torchlens.model.random import Key
from torchlens.sphere import almxfl, resize, spectrum
from torchlens.sphere.pixels import Sampler

# What the pixel filter may leave in a QE, as a share of the QE's own noise.
QE_ERROR = 5e-3
# Its mean field's simulations may be this many times rougher: their scatter leaves far more in the mean.
ROUGHER = 10
# How many multipoles are averaged to tell a mean field from the scatter of its simulations.
SMOOTHING = 9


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
        posterior = self.posterior
        raw = posterior.quadratic(legs, QE_ERROR)
        if isinstance(mean_field, Tensor):
            given, mean = resize(torch.atleast_2d(mean_field), posterior.lmax_phi), torch.zeros_like(raw)
            mean[: len(given)] = almxfl(given, posterior.qe_response[: len(given)])
        elif mean_field and self.anisotropic:
            mean = self._mean(
                ("QE", legs.noise),
                self.sims,
                lambda key: self._mocks.simulator.gaussian_sky(key, "lensed", self._mocks.lmax),
                lambda estimators, simulated: estimators.posterior.quadratic(simulated, ROUGHER * QE_ERROR),
                posterior.qe_response**2 * posterior.qe.n0(1),
            )
        else:
            return raw, None
        return raw - mean, mean

    def maximum(
        self, legs: Legs, recipe: Recipe, mean_field: bool | Tensor
    ) -> tuple[Tensor, Tensor | None, tuple[Iteration, ...]]:
        """The MAP, the mean that has been taken from it after the iteration, and the history."""
        phi, history = self._iterate(legs, recipe, mean_field)
        if mean_field is not True or not self.anisotropic or not self.map_sims:
            return phi, None, history
        posterior, rows = self.posterior, recipe.rows
        mean = self._mean(
            ("MAP", legs.noise, recipe),
            self.map_sims,
            lambda key: self._mocks.simulator.lensed_sky(key)[0],
            lambda estimators, simulated: estimators._iterate(simulated, recipe, True)[0],
            (posterior.priors * posterior.qe_variances * posterior.qe_response)[rows],
        )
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
        raw, mean = self.quadratic(legs, mean_field)
        start = almxfl(raw[recipe.rows], self.posterior.qe_variances[recipe.rows])
        del raw
        return self.posterior.maximum(legs, start, None if mean is None else mean[recipe.rows], recipe)

    def _mean(
        self,
        name: tuple,
        count: int,
        draw: Callable[[Key], Tensor],
        estimate: Callable[["Estimators", Legs], Tensor],
        power: NDArray,
    ) -> Tensor:
        """The mean estimate, of roughly this power, over skies observed with `name[1]` times the noise.

        Each is paired with the estimate from the same sky seen whole, which has no mean but, away from
        the edges, much the same scatter. What scatter is left is Wiener-filtered out of the mean.
        """
        if name in self._means:
            return self._means[name]
        kind, share, noise, whole = name[0], name[1], self.posterior.noise, self._whole_sky
        total, squares = torch.zeros(()), torch.zeros(())
        with progress.task(f"Simulating the {kind}'s mean field", count, announce=True) as advance:
            for index in range(count):
                key = ("mean field", kind, index)
                sky = draw(key)
                found = estimate(self, Legs(self._mocks.observed(sky, key, share), share))
                plain = whole.posterior.noise.weigh(almxfl(resize(sky, noise.lmax), noise.transfer))
                found -= self._cut(estimate(whole, Legs(plain, 0.0)), power)
                total, squares = total + found, squares + spectrum(found)
                advance(1, "")
        mean = total / count
        signal = spectrum(mean).cpu().numpy()
        scatter = (squares.cpu().numpy() / count - signal) / (count - 1)
        excess = uniform_filter1d(signal * reciprocal(scatter), SMOOTHING)
        self._means[name] = almxfl(mean, 1 - 1 / np.maximum(excess, 1))
        return self._means[name]

    def _cut(self, alm: Tensor, power: NDArray) -> Tensor:
        """A full-sky estimate cut to the observed sky; whitened first, so that no L swamps another."""
        noise, sampler, root = self.posterior.noise, self._sampler, np.sqrt(power)
        seen = noise.mask > 0 if noise.experiment.pixel_filter else noise.mask**2
        maps = sampler.synthesis(almxfl(alm, reciprocal(root))[..., None, :]).mul_(seen * noise.area)
        return almxfl(sampler.adjoint(maps)[..., 0, :], root)

    @cached_property
    def _whole_sky(self) -> "Estimators":
        """The estimators for the whole sky at the mean depth."""
        posterior, noise = self.posterior, self.posterior.noise
        curves = noise.power / noise.window**2
        experiment = noise.experiment.replace(
            **dict.fromkeys(("ivar", "mask", "filter", "stripes")),
            **{"noise_curve_t": curves[0], "noise_curve_p": curves[-1], "knee_t": 0, "knee_p": 0},
        )
        even = IsotropicNoise(experiment, noise.engine.on(noise.engine.patch.all_rings), None)
        return Estimators(Posterior(posterior.theory, even, posterior.settings), 0, 0)

    @cached_property
    def _sampler(self) -> Sampler:
        noise = self.posterior.noise
        return noise.experiment.sampler(noise.engine, noise.pixels, self.posterior.lmax_phi, window=False)

    @cached_property
    def _mocks(self) -> Mocks:
        return Mocks(self.posterior.theory, self.posterior.noise)
