"""An estimate's response to its input, from simulations that are too few to average their noise away.

Most of a MAP's noise is also in the QE of the same sky, whose response is known. So that noise is fitted
along with the input, and drops out.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import softmax
from torch import Tensor

from torchlens.estimators.posterior import Posterior
from torchlens.estimators.response import covariance, reciprocal
from torchlens.estimators.variant import Variant
from torchlens.model.lensed_gradient import LensedGradient
from torchlens.model.simulation import Simulator
from torchlens.sphere import almxfl, spectrum

# The response is measured in up to this many bands, of equal width in sqrt(L) and with at least these modes.
BANDS, BAND_MODES = 14, 40
# The true response over a model's changes over this share of the range of sqrt(L). It also has an offset at
# all L, with this share of the variance of those changes.
SMOOTHNESS, COMMON = 0.3, 0.5
# How large those changes may be, as an rms.
SPREADS = np.geomspace(0.01, 0.32, 11)
# No band is trusted further than this, since one sky's own spectra move them all together.
LEAST_ERROR = 0.005
# A lower correction can only be the noise of a few modes, and a map must not be divided by it.
LEAST_CORRECTION = 0.3


@dataclass(frozen=True, eq=False)
class Trial:
    """The spectra of a simulation's estimate, its input and its QE's noise, `(3, 3, L)`."""

    spectra: NDArray
    steps: float  # that the MAP took

    @classmethod
    def of(cls, estimate: Tensor, truth: Tensor, noise: Tensor, steps: float) -> "Trial":
        fields = torch.stack([estimate, truth, noise])
        return cls(np.array([spectrum(fields, one).cpu().numpy() for one in fields]), steps)


class QeNoise:
    """What is left of a raw QE of the whole sky when its mean response to the input is taken out."""

    def __init__(self, posterior: Posterior) -> None:
        qe, theory, lmax = posterior.qe, posterior.theory, posterior.noise.lmax
        # The mean response follows the gradient spectra. Only that of T differs enough to matter.
        sky = theory.matrix("lensed", qe.components, lmax)
        if "t" in qe.components:
            reach = _lmax_sky(posterior) + 1
            phi = theory.phi[:reach]
            sky[:, 0, 0] = LensedGradient(theory.unlensed["tt"][:reach], phi, lmax).gradient(phi)
        cause, filters = Variant().forms(sky, qe.components)[0], [[one, one] for one in qe.filters]
        self.response = covariance(qe.forms[0], cause, filters, qe.components, qe.lmax_phi)[0]

    def __call__(self, raw: Tensor, phi: Tensor) -> Tensor:
        """Normalised, as a potential."""
        return almxfl(raw, reciprocal(self.response)) - phi


def correction(trials: Sequence[Trial], posterior: Posterior, model: NDArray, at: NDArray) -> NDArray:
    """The true response over the `model`'s, at the multipoles `at` of the trials' sky.

    It is smooth, and stays near 1 where the trials say little.
    """
    if not trials:
        return np.ones(len(at))
    big_l, spectra = np.arange(model.size), np.mean([trial.spectra for trial in trials], 0)
    simulated = (model > 0) & (big_l <= _lmax_sky(posterior))
    modes = len(trials) * posterior.noise.sky_fraction * posterior.modes * simulated
    scale = np.array([reciprocal(model), np.ones_like(model), np.ones_like(model)])
    # A smooth divisor, since one of a few noisy modes would bias the ratio.
    power = np.convolve(np.pad(spectra[1, 1] * big_l**4.0, 2, "edge"), np.ones(5), "valid")
    whitened = spectra * scale * scale[:, None] * big_l**4.0 * reciprocal(power)
    starts = _bands(modes)
    counts = np.add.reduceat(modes, starts)
    sums = np.add.reduceat(whitened * modes, starts, -1).transpose(2, 0, 1)
    inverse = np.linalg.pinv(sums[:, 1:, 1:], hermitian=True)
    fit = (inverse @ sums[:, 1:, :1])[..., 0]
    left = np.maximum(sums[:, 0, 0] - (fit * sums[:, 0, 1:]).sum(1), 0)
    variance = left / np.maximum(counts - 2, 1) * inverse[:, 0, 0] + LEAST_ERROR**2

    centres = np.add.reduceat(modes * np.sqrt(big_l / big_l[-1]), starts) / counts
    wanted = np.clip(np.sqrt(at / big_l[-1]), centres[0], centres[-1])
    return np.maximum(1 + _smoothed(centres, fit[:, 0] - 1, variance, wanted), LEAST_CORRECTION)


def _smoothed(positions: NDArray, values: NDArray, variance: NDArray, wanted: NDArray) -> NDArray:
    """The mean of a Gaussian process, averaged over its possible rms by how well each explains the values."""

    def kernel(others: NDArray) -> NDArray:
        apart = np.sqrt(5) * np.abs(others[:, None] - positions) / SMOOTHNESS
        return COMMON + (1 + apart + apart**2 / 3) * np.exp(-apart)

    covariances = SPREADS[:, None, None] ** 2 * kernel(positions) + np.diag(variance)
    weighted = np.linalg.inv(covariances) @ values
    odds = softmax(-(weighted @ values + np.linalg.slogdet(covariances)[1]) / 2)
    return kernel(wanted) @ (odds * SPREADS**2 @ weighted)


def _lmax_sky(posterior: Posterior) -> int:
    """Where the simulated sky and its potential end."""
    noise = posterior.noise
    return Simulator(posterior.theory, noise.experiment, noise.engine, noise.pixels).lmax_sky


def _bands(modes: NDArray) -> list[int]:
    starts, below = [0], np.cumsum(modes) - modes
    for edge in (modes.size * (np.arange(1, BANDS) / BANDS) ** 2).astype(int):
        if min(below[edge] - below[starts[-1]], modes.sum() - below[edge]) >= BAND_MODES:
            starts.append(edge)
    return starts
