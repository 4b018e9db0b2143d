"""From the raw spectra of the data and of the simulations to band powers and their covariance."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from torchlens.bandpowers.binning import Bins
from torchlens.bandpowers.lensing_covariance import condition_lensing
from torchlens.bandpowers.result import BandPowers


@dataclass(frozen=True, eq=False)
class Spectra:
    """Normalised spectra of the potential, or of the curl, along the last axis."""

    signal: NDArray  # fiducial
    data: NDArray  # less the mean field, as are the skies
    skies: NDArray  # a row for each simulation
    inputs: NDArray
    # `4 C(ds)` and `2 C(ss')` of each draw, `(draws, 2, L)`. Sky i has the data's draw i. Both may be empty.
    data_draws: NDArray
    sky_draws: NDArray
    realised: NDArray  # the RDN0 that each sky's own spectra predict
    n1_draws: NDArray
    analytic_n0: NDArray
    analytic_n1: NDArray
    mean_field: NDArray
    mean_field_variance: NDArray  # times the number of modes
    normalisation_error: NDArray  # relative, in power


def debiased(spectra: Spectra, bins: Bins, sky_fraction: float, scheme: str, shrink: int) -> BandPowers:
    """The data less their RDN0, less whatever that leaves of the simulations' bias.

    N1 only splits that remainder into its known part and the rest, so its error does not reach the result.
    """
    raw, skies, fiducial = bins(spectra.data), bins(spectra.skies), bins(spectra.signal)
    excess, analytic_n0 = skies - bins(spectra.inputs), bins(spectra.analytic_n0)
    if len(spectra.data_draws):
        draws, sky_draws = (bins(d[:, 0] - d[:, 1]) for d in (spectra.data_draws, spectra.sky_draws))
        skies = skies - bins(spectra.realised - spectra.realised.mean(0))
    else:
        draws, sky_draws = analytic_n0[None], np.broadcast_to(analytic_n0, skies.shape)
    n1_draws = bins(spectra.n1_draws if len(spectra.n1_draws) else spectra.analytic_n1[None])
    left = excess - sky_draws
    rdn0, n1 = draws.mean(0), n1_draws.mean(0)
    values = raw - rdn0 - left.mean(0)

    errors = {"rdn0": _error(draws), "n0": _error(sky_draws), "n1": _error(n1_draws), "bias": _error(excess)}
    errors["residual"] = np.hypot(_error(left), errors["n1"])
    errors["mean_field"] = np.sqrt(
        bins.gaussian_variance(np.sqrt(spectra.mean_field_variance / 2), sky_fraction)
    )
    # At the fiducial spectrum an error of the normalisation cancels against the residual.
    errors["normalisation"] = bins.windows @ spectra.normalisation_error * np.abs(values - fiducial)
    errors["total"] = _error(draws, left)

    simulations = skies - excess.mean(0)
    covariance = np.atleast_2d(np.cov(simulations.T))
    total = spectra.skies.mean(0)
    gaussian = bins.gaussian_variance(np.maximum(total, spectra.signal + spectra.analytic_n0), sky_fraction)
    conditioned = condition_lensing(
        covariance, len(skies), gaussian, shrink * bins.multipoles, scheme, fiducial
    )
    return BandPowers(
        values=values,
        fiducial=fiducial,
        covariance=conditioned + np.diag(errors["total"] ** 2),
        raw_covariance=covariance,
        simulations=simulations,
        raw=raw,
        rdn0=rdn0,
        n0=sky_draws.mean(0),
        n1=n1,
        residual=left.mean(0) - n1,
        mean_field=bins(spectra.mean_field),
        analytic_n0=analytic_n0,
        analytic_n1=bins(spectra.analytic_n1),
        errors=errors,
    )


def _error(*samples: NDArray) -> NDArray:
    """Of the sum of the means of several samples, whose rows share their random numbers."""
    parts = np.zeros((max(map(len, samples)), samples[0].shape[1]))
    for rows in samples:
        parts[: len(rows)] += (rows - rows.mean(0)) / np.sqrt(max(len(rows) * (len(rows) - 1), 1))
    return np.sqrt((parts**2).sum(0))
