"""What each estimator would give for an experiment, without maps: response, biases and signal-to-noise."""

from itertools import combinations
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from torchlens import ESTIMATORS
from torchlens.errors import InputError, choose
from torchlens.estimators.delensing import without_large_b
from torchlens.estimators.estimate import NO_B_MODES
from torchlens.estimators.n1 import n1
from torchlens.estimators.posterior import Posterior
from torchlens.estimators.reconstructor import Reconstructor
from torchlens.estimators.response import Quadratic
from torchlens.model.experiment import Experiment
from torchlens.model.noise import IsotropicNoise
from torchlens.model.theory import Theory
from torchlens.sphere.pixels import Pixels

MAX_SPLITS = 64
# Where R_L / L(L+1) is below this share of its peak, as far past the beam, it is lost in rounding.
ROUNDING = 1e-9


class Forecast:
    """Analytic curves for `qe`, `qe-cross`, `map` and `map-cross`, of the potential from L = 0 to lmax_phi.

    The noise is taken as isotropic, at its mean depth. The sky fraction, and the pixels whose window the
    maps have, are by default those of the experiment's mask and ivar. The other keywords are the settings of
    `Reconstructor`.
    """

    def __init__(
        self,
        theory: Theory,
        experiment: Experiment,
        *,
        sky_fraction: float | None = None,
        n_splits: int = 4,
        pixels: Pixels | None = None,
        **settings: Any,
    ) -> None:
        # The settings, and their checks, are those of the estimators that are forecast.
        rec = Reconstructor(theory, experiment, device="cpu", **settings)
        noise = IsotropicNoise(experiment, rec.engine, pixels or experiment.pixels)
        self._describe(Posterior(theory, noise, rec.settings), sky_fraction, n_splits)

    @classmethod
    def of(cls, posterior: Posterior, n_splits: int) -> Self:
        """Of estimators that exist already, with which it shares its curves."""
        forecast = cls.__new__(cls)
        forecast._describe(posterior, None, n_splits)
        return forecast

    def _describe(self, posterior: Posterior, sky_fraction: float | None, n_splits: int) -> None:
        self.sky_fraction = posterior.noise.sky_fraction if sky_fraction is None else sky_fraction
        if not 0 < self.sky_fraction <= 1:
            raise InputError(f"The sky fraction must be above 0 and at most 1, not {sky_fraction!r}.")
        if not isinstance(n_splits, int | np.integer) or not 1 <= n_splits <= MAX_SPLITS:
            raise InputError(f"A forecast takes from 1 to {MAX_SPLITS} splits, not {n_splits!r}.")
        self.experiment, self.n_splits, self.lmax_phi = (
            posterior.noise.experiment,
            n_splits,
            posterior.lmax_phi,
        )
        self.theory, self.signal, self._posterior = posterior.theory, posterior.prior, posterior
        self._n1: dict[tuple[Quadratic, bool], NDArray] = {}

    def response(self, name: str, curl: bool = False) -> NDArray:
        """R_L, on partly delensed spectra for the MAP. It is zero where the data say nothing."""
        values, big_l = self._estimator(name, curl).response[int(curl)], np.arange(self.lmax_phi + 1)
        if _name(name).startswith("map"):
            values = values * self._posterior.qe.gain[int(curl)]
        deflection = values / np.maximum(big_l * (big_l + 1), 1)
        return np.where((big_l >= 2) & (deflection > ROUNDING * deflection.max()), values, 0.0)

    def n0(self, name: str, curl: bool = False) -> NDArray:
        """The Gaussian bias of the normalised spectrum. It is infinite where there is no response."""
        values = self._estimator(name, curl).n0(0 if _is_cross(name) else 1)[int(curl)]
        return np.where(self.response(name, curl) > 0, values, np.inf)

    def n1(self, name: str, curl: bool = False) -> NDArray:
        """The bias of first order in the potential's spectrum, or for the MAP in what delensing leaves."""
        key = self._estimator(name, curl), curl
        if key not in self._n1:
            self._n1[key] = n1(*key)
        return np.where(self.response(name, curl) > 0, self._n1[key], 0.0)

    def error(self, name: str) -> NDArray:
        """The Gaussian standard deviation of the measured spectrum at each L, sample variance included."""
        # The splits' noise limits delensing too, so the scatter is always that on the co-add's spectra.
        coadd = _name(name).removesuffix("-cross")
        if _is_cross(name) and self.n_splits < 4:
            raise InputError(f"A cross-only spectrum needs at least four splits, not {self.n_splits}.")
        estimator, known = self._estimator(coadd), self.response(coadd) > 0
        sky, n0 = self.signal + self.n1(coadd), estimator.n0(1)[0]
        if _is_cross(name):
            # N0 is a quadratic in the noise power, whose terms are those with no, one and two noise legs.
            neither = estimator.n0(0)[0]
            one = (n0 - estimator.n0(-1)[0]) / 2
            parts = np.array([sky + neither, one, n0 - neither - one])
            square = (parts * (_scatter(self.experiment.weights(self.n_splits)) @ parts)).sum(0)
        else:
            square = (sky + n0) ** 2
        modes = (2 * np.arange(self.lmax_phi + 1) + 1) * self.sky_fraction
        return np.sqrt(np.where(known, 2 * square / modes, np.inf))

    def signal_to_noise(self, name: str, lmin: int = 2, lmax: int | None = None) -> float:
        """Of the amplitude of the spectrum, from the multipoles lmin to lmax."""
        lmax = self.lmax_phi if lmax is None else lmax
        if not 0 <= lmin <= lmax <= self.lmax_phi:
            raise InputError(f"The range {lmin} to {lmax} is not within 0 to lmax_phi = {self.lmax_phi}.")
        big_l = np.arange(self.lmax_phi + 1)
        return float(np.linalg.norm((self.signal / self.error(name))[(big_l >= lmin) & (big_l <= lmax)]))

    def residual_b(self, name: str) -> NDArray:
        """C_l of the B modes less this estimator's template, without noise, for l below those it uses."""
        if "b" not in self.experiment.components:
            raise InputError(NO_B_MODES)
        old, experiment = self._posterior, without_large_b(self.experiment)
        posterior, iterative = (
            Posterior(old.theory, old.noise.of(experiment), old.settings),
            "map" in _name(name),
        )
        if iterative:
            old.settings.require_map()
        delensing = posterior.delensing(iterative and old.settings.curl)
        step = delensing.steps(cross=False)[-1] if iterative else delensing.start
        # The MAP's residual is its posterior variance, but the QE's Wiener weight does not allow for N1.
        return delensing.residual_b(step, 0.0 if iterative else n1(step))[: experiment.limits("b")[0]]

    def _estimator(self, name: str, curl: bool = False) -> Quadratic:
        posterior = self._posterior
        if _name(name).startswith("qe"):
            return posterior.qe
        posterior.settings.require_map()
        return posterior.delensing(curl or posterior.settings.curl).steps(_is_cross(name))[-1]


def _name(name: str) -> str:
    return choose("estimator", name, ESTIMATORS)


def _is_cross(name: str) -> bool:
    return _name(name).endswith("-cross")


def _scatter(weights: NDArray) -> NDArray:
    """How products of the powers with no, one and two noise legs enter a cross-only spectrum's variance.

    The spectrum is a quadratic form M in the pairs' maps. If they have the covariance S, its variance is
    `2 tr(M S M S)` for each mode. For the co-add every entry would be 1.
    """
    splits = np.array(list(combinations(range(len(weights)), 2)))
    members = np.eye(len(weights))[splits].sum(1)
    pair = weights[splits].prod(1)
    form = np.outer(pair, pair) * (members @ members.T == 0)
    form /= form.sum()
    covariances = np.ones_like(form), members / weights @ members.T / 4, np.diag(1 / pair) / 2
    products = [form @ covariance for covariance in covariances]
    return np.array([[np.vdot(a, b.T) for a in products] for b in products])
