"""The estimators less their mean fields: what a mask or uneven noise gives them without any lensing."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from scipy.ndimage import uniform_filter1d
from torch import Tensor

from torchlens import progress
from torchlens.estimators.estimate import Iteration
from torchlens.estimators.posterior import Posterior
from torchlens.estimators.recipe import Recipe
from torchlens.estimators.response import reciprocal
from torchlens.estimators.split_algebra import Legs
from torchlens.model.random import Key
from torchlens.model.simulation import Simulator
from torchlens.sphere import almxfl, resize, spectrum

# What the pixel filter may leave in a QE, in posterior standard deviations per mode.
QE_ERROR = 1e-3
# The same in one simulation of a mean field, whose own scatter is a thousand times that.
SIMULATION_ERROR = 3e-3
X = {"inner": "unlensed"}


class Estimators:
    """A mean field is simulated when first needed, with seeds of its own, and then serves every sky.

    Noise drops out of a cross-only mean field, so its simulations have none, and serve every subset.
    `mean_field` is True for that, False for none, or the mean of the normalised QE's potential.
    """

    def __init__(self, posterior: Posterior, sims: int, map_sims: int) -> None:
        self.posterior, self.sims, self.map_sims = posterior, sims, map_sims
        noise = posterior.noise
        self.anisotropic = noise.experiment.stripes is not None or not (
            noise.coverage is None or noise.coverage.uniform
        )
        self._means: dict[tuple, Tensor] = {}

    def quadratic(self, legs: Legs, mean_field: bool | Tensor) -> tuple[Tensor, Tensor | None]:
        """The raw QE, gradient and curl, and the mean that has been taken from it."""
        raw, mean = self.posterior.quadratic(legs, QE_ERROR), None
        if isinstance(mean_field, Tensor):
            given = almxfl(resize(mean_field, self.posterior.lmax_phi), self.posterior.qe_response[0])
            mean = torch.stack([given, torch.zeros_like(given)])
        elif mean_field and self.anisotropic:
            mean = self._gaussian_mean("lensed", legs.noise)
        return (raw, None) if mean is None else (raw.sub_(mean), mean)

    def maximum(
        self, legs: Legs, recipe: Recipe, mean_field: bool | Tensor
    ) -> tuple[Tensor, Tensor | None, tuple[Iteration, ...]]:
        """The MAP, the mean that has been taken from it after the iteration, and the history."""
        phi, history = self._iterate(legs, recipe, mean_field)
        if mean_field is not True or not self.anisotropic or not self.map_sims:
            return phi, None, history

        def one(key: Key) -> Tensor:
            sky, truth = self._simulator.lensed_sky(key)
            found = self._iterate(self._observed(sky, key, legs.noise), recipe, True)[0]
            # The input averages to zero, and without it the mean scatters much less.
            return found - self._seen(resize(truth, self.posterior.lmax_phi))

        mean = self._mean(("MAP", legs.noise, recipe), self.map_sims, one)
        return phi - mean, mean, history

    def _iterate(
        self, legs: Legs, recipe: Recipe, mean_field: bool | Tensor
    ) -> tuple[Tensor, tuple[Iteration, ...]]:
        raw, mean = self.quadratic(legs, mean_field)
        if mean is not None and mean_field is True:
            mean = self._gaussian_mean(X["inner"], legs.noise)
        start = almxfl(raw[0], self.posterior.qe_variance)
        return self.posterior.maximum(legs, start, None if mean is None else mean[0], recipe)

    def _gaussian_mean(self, kind: str, noise: float) -> Tensor:
        """The mean gradient at no deflection, of the filter with lensed or unlensed spectra."""
        simulator = self._simulator

        def one(key: Key) -> Tensor:
            legs = self._observed(simulator.gaussian_sky(key, kind, simulator.lmax), key, noise)
            if kind == "lensed":
                return self.posterior.quadratic(legs, SIMULATION_ERROR)
            return self.posterior.gradient(legs, None, SIMULATION_ERROR)

        return self._mean(("QE" if kind == "lensed" else "gradient", noise), self.sims, one)

    def _mean(self, name: tuple, count: int, one: Callable[[Key], Tensor]) -> Tensor:
        """The mean over simulations, Wiener-filtered against their own scatter so that it adds least noise."""
        if name not in self._means:
            total, power = torch.zeros(()), torch.zeros(())
            with progress.task(f"Simulating the {name[0]} mean field", count, announce=True) as advance:
                for index in range(count):
                    found = one(("mean field", name[0], index))
                    total, power = total + found, power + spectrum(found)
                    advance(1, "")
            mean = total / count
            signal = spectrum(mean).cpu().numpy()
            scatter = (power.cpu().numpy() / count - signal) / (count - 1)
            excess = uniform_filter1d(signal * reciprocal(scatter), 9)
            self._means[name] = almxfl(mean, np.maximum(1 - reciprocal(excess), 0))
        return self._means[name]

    def _observed(self, sky: Tensor, key: Key, noise: float) -> Legs:
        model, simulator = self.posterior.noise, self._simulator
        data = simulator.observe(sky, key, model.experiment.common_beam(simulator.lmax), noise)
        return Legs(model.reduce(data)[None], noise)

    def _seen(self, phi: Tensor) -> Tensor:
        """Roughly what the MAP recovers of a potential: its Wiener-filtered convergence where the sky is seen."""
        noise, lmax = self.posterior.noise, self.posterior.lmax_phi
        sampler, ell = self._sampler, np.arange(lmax + 1.0)
        kappa = almxfl(phi, ell * (ell + 1) * self.posterior.wiener_weight(False))[None]
        masked = sampler.adjoint(sampler.synthesis(kappa) * noise.mask * noise.area)[0]
        return almxfl(masked, reciprocal(ell * (ell + 1)) * (ell > 1))

    @cached_property
    def _sampler(self):
        noise = self.posterior.noise
        return noise.pixels.sampler(noise.engine, self.posterior.lmax_phi, False, noise.coverage.mask > 0)

    @cached_property
    def _simulator(self) -> Simulator:
        noise = self.posterior.noise
        return Simulator(self.posterior.theory, noise.experiment, noise.engine, noise.pixels)
