"""Conditioning of the sample covariance of lensing band powers."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from torchlens.bandpowers.arrays import bin_centres, count, real_array, symmetric_matrix
from torchlens.bandpowers.bands import REACH, definite, polynomials, smooth_bands
from torchlens.errors import InputError, choose

SCHEMES = ("none", "diagonal", "moderate", "deep")
DEFAULT = "deep"


def condition_lensing(
    covariance: ArrayLike,
    n_samples: int,
    gaussian_variance: ArrayLike,
    multipoles: ArrayLike,
    scheme: str = DEFAULT,
) -> NDArray:
    """Condition the sample covariance `(bins, bins)` of `n_samples` simulations.

    `gaussian_variance` is `2 (C + N)^2 / modes` of each bin, up to a smooth factor, and `multipoles` are
    the bin centres on the real sky. Every scheme but `none` gives a positive-definite matrix.
    """
    scheme = choose("conditioning scheme", scheme, SCHEMES)
    raw, n_samples = symmetric_matrix(covariance), count(n_samples, "simulations", 2)
    gaussian, centres = real_array(gaussian_variance, "The Gaussian variance", 1), bin_centres(multipoles)
    if not len(raw) == len(gaussian) == len(centres):
        raise InputError(
            f"The bins do not match: the covariance has {len(raw)}, the Gaussian variance "
            f"{len(gaussian)} and the multipoles {len(centres)}."
        )
    if scheme == "none":
        return raw
    if min(raw.diagonal().min(), gaussian.min()) <= 0:
        raise InputError("Every bin needs a positive variance, both in the simulations and in theory.")
    sigma = np.sqrt(raw.diagonal())
    if scheme == "diagonal":
        return np.diag(sigma**2)
    local = definite(smooth_bands(raw / np.outer(sigma, sigma), centres, REACH))
    if scheme == "moderate":
        return local * np.outer(sigma, sigma)
    basis = polynomials(np.arange(len(raw)), 3)
    ratio = raw.diagonal() / gaussian
    factor = np.exp(basis @ (basis.T @ np.log(ratio)))
    sigma = np.sqrt(gaussian * factor * np.mean(ratio / factor))
    return local * np.outer(sigma, sigma)
