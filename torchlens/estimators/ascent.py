"""The way from the QE to the maximum of the posterior."""

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchlens import progress
from torchlens.errors import ConvergenceError
from torchlens.estimators.estimate import Iteration
from torchlens.estimators.hessian import Hessian
from torchlens.estimators.posterior import Posterior
from torchlens.estimators.recipe import START_ERROR, Recipe
from torchlens.estimators.response import reciprocal
from torchlens.estimators.split_algebra import Legs
from torchlens.model.fields import Lensing, multiply
from torchlens.model.unlensing import Unlensing
from torchlens.solvers.lbfgs import ascend
from torchlens.sphere import almxfl, dot, spectrum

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


class Ascent:
    """One MAP. It ascends in the potential over its isotropic posterior standard deviation, `sigma`.

    If the recipe has the curl, that is a second row of the points and the result. `mean_field` is the raw
    QE's, and is taken from every gradient too.
    """

    def __init__(self, posterior: Posterior, legs: Legs, recipe: Recipe, mean_field: Tensor | None) -> None:
        self.posterior, self.legs, self.rows = posterior, legs, recipe.rows
        self.on_pixels = recipe.secant and posterior.noise.experiment.pixel_filter
        self.recipe = recipe.for_pixel_filter(posterior.has_hessian) if self.on_pixels else recipe
        self.mean_field = None if mean_field is None else mean_field[self.rows]
        big_l, wiener = np.arange(posterior.lmax_phi + 1), posterior.map_filter
        drag = DRAG * wiener.leverage / 2 * big_l * (big_l + 1) * (recipe.secant and not wiener.in_data_space)
        self.sigma = np.sqrt(reciprocal(posterior.curvatures[self.rows] + drag)) * (posterior.prior > 0)
        self.prior_share = self.sigma**2 * reciprocal(posterior.priors[self.rows])
        self.history: list[Iteration] = []
        self._lensed: Tensor | None = None  # the QE's Wiener-filtered sky, until the first solve
        self._state: Any = None
        self._cg_steps: tuple[int, ...] = ()

    def maximum(self, qe_error: float) -> tuple[Tensor, tuple[Iteration, ...]]:
        """From the Wiener-filtered QE. The paper's recipe filters that to `qe_error`."""
        recipe, history = self.recipe, self.history
        start, initial = self._start(qe_error)
        steps = ascend(
            self._uphill,
            start,
            self._mean_product,
            recipe.length,
            recipe.secant,
            initial,
            self._least_curvature,
        )
        del start
        with progress.task("MAP steps", recipe.steps) as advance:
            try:
                while not history or not recipe.finished(history):
                    clock = time.perf_counter()
                    step = next(steps)
                    left = spectrum(step.remaining).cpu().numpy()
                    sizes = self._worst_band(left), self._worst_band(left * self.prior_share), step.slope
                    seconds = time.perf_counter() - clock
                    history.append(Iteration(len(history) + 1, *sizes, step.length, self._cg_steps, seconds))
                    advance(1, f"distance {sizes[0]:.3f}")
            except ConvergenceError as error:
                raise ConvergenceError(f"{error} {NO_MAXIMUM}") from None
        return almxfl(step.point, self.sigma), tuple(history)

    def _start(self, qe_error: float) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """The first point, and the first guess of the inverse Hessian."""
        posterior, rows = self.posterior, self.rows
        raw = self._quadratic(qe_error)[rows]
        if self.mean_field is not None:
            raw = raw - self.mean_field
        if not self.recipe.newton:
            return almxfl(raw, posterior.qe_variances[rows] * reciprocal(self.sigma)), torch.clone
        assert self._lensed is not None
        mixing, root = posterior.mixing, np.sqrt(posterior.qe_variances[rows])
        slopes = mixing.slopes(self._lensed[:, -2])
        lensed = Hessian(mixing, "lensed", slopes, root, posterior.qe_response[rows])
        start = almxfl(lensed.inverse(almxfl(raw, root)), root * reciprocal(self.sigma))
        response = (posterior.curvatures - reciprocal(posterior.priors))[rows]
        return start, Hessian(mixing, "unlensed", slopes, self.sigma, response).inverse

    def _quadratic(self, qe_error: float) -> Tensor:
        """The raw QE. A start needs only a rough filter, whose sky then starts the MAP's own."""
        posterior, legs = self.posterior, self.legs
        if not self.on_pixels:
            return posterior.quadratic(legs, qe_error)
        form = posterior.undeflected()
        filtered = form.filter(legs.data, START_ERROR) if legs.filtered is None else legs.filtered()
        if form.cleaned is None:
            self._lensed = filtered.sky
        return form.gradient(filtered)

    def _uphill(self, point: Tensor) -> Tensor:
        posterior, history = self.posterior, self.history
        size = self._worst_band(spectrum(point).cpu().numpy() * self.sigma**2 * reciprocal(posterior.prior))
        if not size < RUNAWAY:
            raise ConvergenceError(
                f"The iteration diverged: the potential is {size:.3g} times its prior's size."
            )
        form = posterior.deflected(almxfl(point, self.sigma), self.recipe.oversampling)
        if self._lensed is not None:
            self._state, self._lensed = self._delensed(self._lensed, form.lensing), None
        error = self.recipe.gradient_error([step.gradient / posterior.scatter for step in history])
        filtered = form.filter(self.legs.data, error, self._state)
        self._state, self._cg_steps = filtered.state, tuple(filtered.steps)
        gradient = form.gradient(filtered)[self.rows]
        if self.mean_field is not None:
            gradient = gradient - almxfl(self.mean_field, posterior.qe.gain[self.rows])
        return almxfl(gradient, self.sigma).sub_(almxfl(point, self.prior_share))

    def _delensed(self, sky: Tensor, lensing: Lensing) -> Tensor:
        """The unknowns of the MAP's filter that roughly give this lensed sky."""
        unlensed = Unlensing(lensing, lensing.components, self.posterior.noise.lmax)(sky)
        return multiply(self.posterior.map_filter.design.unwhiten.mT, unlensed)

    def _least_curvature(self, step: Tensor) -> float:
        """Half of the prior's. The data add to that, so less can only come from a gradient's error."""
        return self._mean_product(step, almxfl(step, self.prior_share)) / 2

    def _mean_product(self, a: Tensor, b: Tensor) -> float:
        return float(dot(a, b).sum()) / (self.posterior.modes.sum() * self.posterior.noise.sky_fraction)

    def _worst_band(self, squares: NDArray) -> float:
        """The root of the largest mean over the observed modes of a band."""
        lmax, modes = self.posterior.lmax_phi, self.posterior.modes
        # A band needs a few multipoles for its mean to be steady.
        edges = sorted({0, *(edge for edge in (int(band * lmax) for band in BANDS) if edge > 4)})
        means = np.add.reduceat(squares * modes, edges, -1) * reciprocal(np.add.reduceat(modes, edges))
        return math.sqrt(means.max() / self.posterior.noise.sky_fraction)
