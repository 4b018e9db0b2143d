"""Conditioning of the sample covariance of lensing band powers."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from torchlens.bandpowers.arrays import bin_centres, count, real_array, symmetric_matrix
from torchlens.bandpowers.bands import REACH, definite, polynomials, smooth_bands
from torchlens.bandpowers.binning import to_kappa
from torchlens.bandpowers.layout import Layout, edges_between
from torchlens.bandpowers.shared_modes import separate
from torchlens.errors import InputError, choose
from torchlens.model.theory import Theory

SCHEMES = ("none", "diagonal", "moderate", "deep")
DEFAULT = "deep"
TERMS = 3  # of the polynomials in the bin
CHANCE = 2.5  # standard deviations
FLOOR = 0.05  # the least share of the variance that is a bin's own
LENGTHS = np.r_[1e-3, np.geomspace(0.03, 5, 16)]  # of a mask's correlations, over the narrowest bin's width


def condition_lensing(
    covariance: ArrayLike,
    n_samples: int,
    gaussian_variance: ArrayLike,
    multipoles: ArrayLike,
    scheme: str = DEFAULT,
    signal: ArrayLike | None = None,
) -> NDArray:
    """Condition the sample covariance `(bins, bins)` of `n_samples` simulations.

    `gaussian_variance` is `2 (C + N)^2 / modes` of each bin, up to a smooth factor, and `multipoles` are
    the bin centres on the real sky. `signal` is the expected band powers, by default Planck's convergence.
    Every scheme but `none` gives a positive-definite matrix.
    """
    scheme = choose("conditioning scheme", scheme, SCHEMES)
    raw, n_samples = symmetric_matrix(covariance), count(n_samples, "simulations", 2)
    gaussian, centres = real_array(gaussian_variance, "The Gaussian variance", 1), bin_centres(multipoles)
    expected = _planck_kappa(centres) if signal is None else real_array(signal, "The signal", 1)
    if not len(raw) == len(gaussian) == len(centres) == len(expected):
        raise InputError(
            f"The bins do not match: the covariance has {len(raw)}, the Gaussian variance "
            f"{len(gaussian)}, the multipoles {len(centres)} and the signal {len(expected)}."
        )
    if scheme == "none":
        return raw
    if min(raw.diagonal().min(), gaussian.min()) <= 0:
        raise InputError("Every bin needs a positive variance, both in the simulations and in theory.")
    sigma = np.sqrt(raw.diagonal())
    if scheme == "diagonal":
        return np.diag(sigma**2)
    if scheme == "moderate":
        scale = np.outer(sigma, sigma)
        return scale * definite(smooth_bands(raw / scale, centres, REACH))
    return _deep(raw, n_samples, gaussian, centres, expected)


def _planck_kappa(centres: NDArray) -> NDArray:
    phi = Theory.planck2018().phi
    return np.interp(centres, np.arange(len(phi)), phi * to_kappa(len(phi) - 1))


def _deep(raw: NDArray, n_samples: int, gaussian: NDArray, centres: NDArray, signal: NDArray) -> NDArray:
    """Modes that stand out are set aside, since their shapes need not be smooth in units of the errors."""

    def local(matrix: NDArray) -> NDArray:
        scale = _scale(matrix, n_samples, gaussian)
        return np.linalg.cholesky(scale * _smooth_model(matrix / scale, centres, 0))

    # A calibration scales the signal, or the signal and N0 together.
    total = np.sqrt(gaussian * centres * np.diff(edges_between(centres)))
    parts = separate(raw, Layout((centres,)), local, [signal, total], n_samples - 1)
    scale, terms = _scale(parts.rest, n_samples, gaussian), min(TERMS, len(raw) // 3)
    # Each mode taken from the sample adds 1 / n to a fit's variance (Dodelson and Schneider 2013).
    model = (1 + terms / n_samples) * _smooth_model(parts.rest / scale, centres, terms)
    return scale * _shrunk(parts.rest / scale, model, n_samples) + parts.modes


def _scale(matrix: NDArray, n_samples: int, gaussian: NDArray) -> NDArray:
    """The product of the errors of every two bins."""
    sigma = np.sqrt(gaussian * _smooth_factor(matrix.diagonal() / gaussian, n_samples))
    return np.outer(sigma, sigma)


def _smooth_factor(ratios: NDArray, n_samples: int) -> NDArray:
    """A quadratic in the bin through the logarithms, and whatever of a bin's excess is not chance."""
    basis = polynomials(np.arange(len(ratios)), TERMS)
    smooth = basis @ (basis.T @ np.log(ratios))
    return np.maximum(np.exp(smooth), ratios * np.exp(-CHANCE * np.sqrt(2 / (n_samples - 1))))


def _smooth_model(sample: NDArray, centres: NDArray, terms: int) -> NDArray:
    """The likeliest of a mask's short-range correlations, plus `terms` smooth modes across all bins.

    The latter come from the scatter of N0 and of the normalisation from sky to sky.
    """
    bins = len(sample)
    roots = np.linalg.cholesky(_couplings(centres))
    inverses = np.linalg.inv(roots)
    white = inverses @ sample @ inverses.mT
    basis = np.linalg.qr(inverses @ polynomials(np.arange(bins), terms))[0]
    powers, turn = np.linalg.eigh(basis.mT @ white @ basis)
    level = (np.trace(white, axis1=1, axis2=2) - powers.sum(1)) / (bins - terms)
    level = np.maximum(level, FLOOR)[:, None]
    excess = np.maximum(powers / level, 1)
    costs = 2 * np.log(np.diagonal(roots, axis1=1, axis2=2)).sum(1) + bins * np.log(level[:, 0])
    best = np.argmin(costs + np.sum(np.log(excess) + powers / level / excess, axis=1))
    shapes = roots[best] @ basis[best] @ turn[best]
    return level[best] * (roots[best] @ roots[best].T + shapes * (excess[best] - 1) @ shapes.T)


def _couplings(centres: NDArray) -> NDArray:
    """The correlations of bins whose multipoles have `exp(-|L - L'| / length)`, for a range of lengths."""
    if len(centres) == 1:
        return np.ones((1, 1, 1))
    edges = edges_between(centres)
    x = np.abs(edges[:, None] - edges) / (np.diff(edges).min() * LENGTHS[:, None, None])
    covariance = -np.diff(np.diff(x + np.expm1(-x), axis=1), axis=2)
    sigma = np.sqrt(np.diagonal(covariance, axis1=1, axis2=2))
    return covariance / (sigma[:, :, None] * sigma[:, None])


def _shrunk(sample: NDArray, model: NDArray, n_samples: int) -> NDArray:
    """The model, moved towards the sample as far as they differ by more than chance (James and Stein)."""
    bins, misfit = len(sample), np.linalg.solve(model, sample - model)
    chance = bins * (bins + 1) / (n_samples - 1)
    weight = min(1 - chance / max(np.sum(misfit * misfit.T), chance), n_samples / (n_samples + bins))
    return model + weight * (sample - model)
