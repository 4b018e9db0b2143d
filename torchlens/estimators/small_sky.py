"""The survey at its mean depth on a small, whole sky, where a MAP costs little and responds alike."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from torchlens.estimators.ascent import Ascent
from torchlens.estimators.curvature import Curvature
from torchlens.estimators.posterior import Posterior
from torchlens.estimators.recipe import Recipe
from torchlens.estimators.response import reciprocal
from torchlens.estimators.split_algebra import Legs, legs
from torchlens.estimators.trials import QeNoise, Trial, correction
from torchlens.model.mocks import Mocks
from torchlens.model.noise import noise_model
from torchlens.sphere import get_engine, resize
from torchlens.sphere.pixels import Healpix

# Each range of multipoles keeps at least this many.
LEAST_RANGE = 6
# What the filter may leave in a QE that only starts a MAP or cancels its noise, as a share of that noise.
ROUGH_QE_ERROR = 0.05

Weights = tuple[float, ...]  # the shares of some splits in the co-add of all; none for a sky without noise


def analytic_response(posterior: Posterior, cross: bool, curl: bool) -> NDArray:
    """W_L of Eq. 6, allowing for the mean field that delensing induces, which adds to the curvature."""
    curvature, weight = Curvature.of(posterior), posterior.wiener_weights(curl)[0]
    mean_field = curvature.mean_field(posterior.noise.foreground if cross else None)[0]
    return weight * reciprocal(1 - weight * np.minimum(mean_field * reciprocal(curvature.response[0]), 0.5))


def shrinkage(posterior: Posterior, lmax: float) -> int:
    """The factor that brings the survey nearest to this lmax, and leaves none of its ranges empty."""
    experiment, cut = posterior.noise.experiment, posterior.settings.variant.gradient_lmax
    limits = [experiment.limits(component) for component in experiment.components]
    widths = [high - low for low, high in limits] + [posterior.lmax_phi]
    if cut is not None:
        widths.append(cut - min(low for low, _ in limits[:2]))
    return max(min(round(experiment.lmax / lmax), min(widths) // LEAST_RANGE), 1)


class SmallSky:
    """On a sphere k times smaller, and always on the CPU, so that no result depends on the engine."""

    def __init__(self, real: Posterior, k: int) -> None:
        self.k, self.posterior = k, _shrunk(real, k)
        self._mocks = Mocks(self.posterior.theory, self.posterior.noise)
        self._qe_noise = QeNoise(self.posterior)

    def trial(self, weights: Weights, cross: bool, recipe: Recipe, index: int) -> Trial:
        """One sky's MAP. An index is the same sky whatever the splits and the recipe."""
        posterior, key = self.posterior, ("response", index)
        sky, phi = self._mocks.simulator.lensed_sky(key)
        if weights:
            shares = np.array(weights)
            chosen = legs(self._mocks.splits(sky, key, shares), shares, tuple(range(len(shares))), cross)
        else:
            chosen = Legs(self._mocks.observed(sky, key, 0.0), 0.0)
        chosen.shelf = []
        ascent, phi = Ascent(posterior, chosen, recipe, None), resize(phi, posterior.lmax_phi)
        maximum, history = ascent.maximum(ROUGH_QE_ERROR)
        noise = self._qe_noise(posterior.quadratic(chosen, ROUGH_QE_ERROR)[0], phi)
        return Trial.of(maximum[0] if recipe.curl else maximum, phi, noise, len(history))

    def correction(self, trials: list[Trial], cross: bool, curl: bool, lmax_phi: int) -> NDArray:
        """The response of the trials over the analytic one, at each L of the real sky."""
        model = analytic_response(self.posterior, cross, curl)
        return correction(trials, self.posterior, model, np.arange(lmax_phi + 1) / self.k)


def _shrunk(posterior: Posterior, k: int) -> Posterior:
    """With the same kind of filter and estimator."""
    noise, settings = posterior.noise, posterior.settings
    real, power = noise.experiment, noise.experiment.noise_power(noise.lmax)
    experiment = real.replace(
        **dict.fromkeys(("ivar", "mask", "filter", "stripes", "split_weights")),
        **{"noise_curve_t": power[0], "noise_curve_p": power[-1], "knee_t": 0, "knee_p": 0},
        beam=real.common_beam(noise.lmax) * noise.window[-1],
        pixel_window=False,
    ).shrunk(k)
    if real.pixel_filter:  # its MAP takes another path
        experiment = experiment.replace(mask=np.ones(Healpix(-(-experiment.lmax // 2)).shape))

    variant, cleaned, theory = settings.variant, None, posterior.theory.shrunk(k)
    if variant.gradient_lmax is not None:
        variant = replace(variant, gradient_lmax=variant.gradient_lmax // k)
    if posterior.cleaned_noise is not None:
        twins = k**2 * posterior.cleaned_noise.experiment.noise_power(noise.lmax)[:, ::k]
        cleaned = {"noise_curve_t": twins[0], "noise_curve_p": twins[-1]}
    lmax_phi = settings.lmax_phi // k
    settings = replace(
        settings,
        lmax_unlensed=settings.lmax_unlensed // k,
        lmax_phi=lmax_phi,
        variant=variant,
        cleaned=cleaned,
        curl_prior=float(k) ** 6 * settings.curl_prior[::k] * (theory.phi[: lmax_phi + 1] > 0),
    )
    engine = get_engine("cpu", "ducc", "single")
    return Posterior(theory, noise_model(theory, experiment, engine, experiment.pixels), settings)
