"""The posterior of the lensing potential under one noise model: its gradient, the QE and the maximum."""

import math
import time
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from torchlens import progress
from torchlens.errors import ConvergenceError
from torchlens.estimators.bilinear import Bilinear
from torchlens.estimators.estimate import Iteration
from torchlens.estimators.recipe import FINE_GRID, Recipe
from torchlens.estimators.response import Delensing, reciprocal, response
from torchlens.estimators.split_algebra import Legs
from torchlens.model.fields import Lensing, power
from torchlens.model.noise import Noise
from torchlens.model.theory import Theory
from torchlens.model.wiener import WienerFilter, isotropic_filter
from torchlens.solvers.lbfgs import ascend
from torchlens.sphere import almxfl, dot, spectrum

# The error, in posterior standard deviations per mode, of a gradient that counts as converged.
CONVERGED = {"single": 1e-5, "double": 1e-7}
# Where the bands in which convergence is judged begin, as fractions of lmax_phi.
BANDS = (0, 1 / 20, 1 / 8, 1 / 4)
# A rough filter keeps this share of its resistance to a shift of the sky. That outweighs the true curvature
# at the lowest few L, where it would make the steps overshoot unless the initial Hessian allows for it.
DRAG = 2e-5
# No sound estimate is this many times the prior's amplitude, in any band.
RUNAWAY = 5.0
NO_MAXIMUM = (
    "Check the noise level, the beam and the mask. A cross-only loss need not have a maximum where "
    "noise dominates: use more splits, a lower lmax, or the QE."
)


@dataclass(frozen=True)
class Settings:
    lmax_unlensed: int
    lmax_phi: int
    gradient_spectra: bool


class Posterior:
    def __init__(self, theory: Theory, noise: Noise, settings: Settings) -> None:
        self.theory, self.noise, self.settings = theory, noise, settings
        self.lmax_phi = settings.lmax_phi
        self.prior = theory.phi[: self.lmax_phi + 1]
        self._modes = (2.0 * np.arange(self.lmax_phi + 1) + 1) * (self.prior > 0)

    @cached_property
    def qe_filter(self) -> WienerFilter:
        return WienerFilter(self.noise, self.theory, "lensed", self.noise.lmax)

    @cached_property
    def map_filter(self) -> WienerFilter:
        return WienerFilter(self.noise, self.theory, "unlensed", self.settings.lmax_unlensed)

    @cached_property
    def qe_response(self) -> NDArray:
        """R_L of the gradient and the curl."""
        return self._response("lensed", "gradient" if self.settings.gradient_spectra else "lensed")

    @cached_property
    def curvature(self) -> NDArray:
        """1 / C_L + R_L on unlensed spectra: the inverse of the posterior's variance."""
        return (reciprocal(self.prior) + self._response("unlensed", "unlensed")[0]) * (self.prior > 0)

    @property
    def qe_variance(self) -> NDArray:
        """What turns the raw QE into the Wiener-filtered one."""
        return self.prior / (1 + self.prior * self.qe_response[0])

    @cached_property
    def wiener_weight(self) -> NDArray:
        """W_L, the fiducial response of the maximum to the true potential (Eq. 6), cross-only or not."""
        noise = self.noise
        lmax = min(self.theory.lmax("unlensed"), max(noise.experiment.lmax_sky, self.settings.lmax_unlensed))
        delensing = Delensing(self.theory, noise.inverse_power, noise.components, self.lmax_phi, lmax)
        ratio = self.prior * delensing.steps(cross=False)[-1].response[0]
        return ratio / (1 + ratio)

    def lensing(self, wiener: WienerFilter, phi: Tensor | None, oversampling: float = FINE_GRID) -> Lensing:
        noise, lmax = self.noise, wiener.lmax_sky
        # Without deflection the product of the legs is band-limited, and this grid is exact for it.
        exact = noise.lmax + (self.lmax_phi + 1) // 2
        grid = exact if phi is None else max(int(oversampling * lmax), self.lmax_phi)
        return Lensing(noise.engine, noise.components, lmax, noise.lmax, grid, phi)

    def undeflected(self) -> Bilinear:
        """The raw QE: the gradient at no deflection, with lensed spectra."""
        wiener, reweighting = self.qe_filter, None
        if self.settings.gradient_spectra:
            weights = self.theory.matrix("gradient", self.noise.components, self.noise.lmax)
            reweighting = weights @ power(wiener.spectra, -1)
        return Bilinear(wiener, self.lensing(wiener, None), self.lmax_phi, self._deflection, reweighting)

    def deflected(self, phi: Tensor | None, oversampling: float = FINE_GRID) -> Bilinear:
        """The gradient of the quadratic term of ln L at phi."""
        lensing = self.lensing(self.map_filter, phi, oversampling)
        return Bilinear(self.map_filter, lensing, self.lmax_phi, self._deflection)

    def quadratic(self, legs: Legs, error: float) -> Tensor:
        form = self.undeflected()
        return form.gradient(form.filter(legs.data, error) if legs.filtered is None else legs.filtered())

    def gradient(self, legs: Legs, phi: Tensor | None, error: float) -> Tensor:
        form = self.deflected(phi)
        return form.gradient(form.filter(legs.data, error))

    def maximum(
        self, legs: Legs, start: Tensor, mean_field: Tensor | None, recipe: Recipe
    ) -> tuple[Tensor, tuple[Iteration, ...]]:
        """Ascend in the potential over its posterior standard deviation, where the Hessian is near 1."""
        big_l, wiener = np.arange(self.lmax_phi + 1), self.map_filter
        drag = (
            DRAG * wiener.leverage / 2 * big_l * (big_l + 1)
            if recipe.secant and not wiener.in_data_space
            else 0
        )
        sigma = np.sqrt(reciprocal(self.curvature + drag)) * (self.prior > 0)
        prior_share = sigma**2 * reciprocal(self.prior)
        history: list[Iteration] = []
        state: Tensor | None = None
        cg_steps: tuple[int, ...] = ()

        def uphill(point: Tensor) -> Tensor:
            nonlocal state, cg_steps
            size = self._worst_band(spectrum(point).cpu().numpy() * prior_share)
            if not size < RUNAWAY:
                raise ConvergenceError(
                    f"The iteration diverged: the potential is {size:.3g} times its prior's size."
                )
            form = self.deflected(almxfl(point, sigma), recipe.oversampling)
            error = recipe.gradient_error(history[-1] if history else None)
            filtered = form.filter(legs.data, error, state)
            state, cg_steps = filtered.state, tuple(filtered.steps)
            gradient = form.gradient(filtered)[0]
            if mean_field is not None:
                gradient = gradient - mean_field
            return almxfl(gradient, sigma).sub_(almxfl(point, prior_share))

        def mean_product(a: Tensor, b: Tensor) -> float:
            return float(dot(a, b)) / (self._modes.sum() * self.noise.sky_fraction)

        steps = ascend(uphill, almxfl(start, reciprocal(sigma)), mean_product, recipe.length, recipe.secant)
        with progress.task("MAP steps", recipe.steps) as advance:
            try:
                while not history or not recipe.finished(history):
                    clock = time.perf_counter()
                    step = next(steps)
                    left = spectrum(step.remaining).cpu().numpy()
                    sizes = self._worst_band(left), self._worst_band(left * prior_share), step.slope
                    seconds = time.perf_counter() - clock
                    history.append(Iteration(len(history) + 1, *sizes, step.length, cg_steps, seconds))
                    advance(1, f"distance {sizes[0]:.3f}")
            except ConvergenceError as error:
                raise ConvergenceError(f"{error} {NO_MAXIMUM}") from None
        return almxfl(step.point, sigma), tuple(history)

    def _worst_band(self, squares: NDArray) -> float:
        """The root of the largest mean over the observed modes of a band."""
        # A band needs a few multipoles for its mean to be steady.
        edges = sorted({0, *(edge for edge in (int(band * self.lmax_phi) for band in BANDS) if edge > 4)})
        means = np.add.reduceat(squares * self._modes, edges) * reciprocal(
            np.add.reduceat(self._modes, edges)
        )
        return math.sqrt(means.max() / self.noise.sky_fraction)

    @cached_property
    def _deflection(self) -> float:
        """The posterior variance of the deflection, in a typical mode."""
        big_l = np.arange(self.lmax_phi + 1)
        return float(np.average(big_l * (big_l + 1) * reciprocal(self.curvature), weights=2 * big_l + 1))

    def _response(self, filtered: str, weights: str) -> NDArray:
        components, lmax = self.noise.components, self.noise.lmax
        filter = isotropic_filter(self.theory.matrix(filtered, components, lmax), self.noise.inverse_power)
        found = response(filter, self.theory.matrix(weights, components, lmax), components, self.lmax_phi)
        found[:, :2] = 0
        return found
