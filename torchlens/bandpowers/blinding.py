"""Hiding the amplitude of a result, and every term that follows it.

Lensing adds to the CMB's power, most of all in B. So the data's RDN0 follows the amplitude, in the curl too,
and so do its Monte Carlo error and the steps of the data's MAP.
"""

import hashlib
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from torchlens.bandpowers.debiasing import Spectra
from torchlens.bandpowers.result import BandPowers, Measurement

BLIND_AMPLITUDE, BLIND_TILT = 0.2, 0.05


def with_simulated_errors(debias: Callable[[Spectra], BandPowers], spectra: Spectra) -> BandPowers:
    """The data's band powers, with the Monte Carlo errors that a fiducial sky in their place would have."""
    bands, count = debias(spectra), len(spectra.data_draws)
    if not count:
        return bands
    # Draw i of the data shares `C(ss')` with that of sky i. For its `C(ds)` it takes the next sky's, less
    # the scatter that comes from that sky's spectra, since the data are the same in every draw.
    rows = np.arange(count) % len(spectra.sky_draws)
    mixed = np.roll(spectra.sky_draws[:, 0] - (spectra.realised - spectra.realised.mean(0)), -1, 0)
    stand_in = debias(replace(spectra, data_draws=np.stack([mixed[rows], spectra.sky_draws[rows, 1]], 1)))
    return replace(bands, errors=stand_in.errors, covariance=stand_in.covariance)


def blinded_result(result: Measurement, phrase: str) -> Measurement:
    """Of a result whose band powers are `with_simulated_errors`."""
    multipoles = result.shrink * result.multipoles
    convergence = {name: distances.copy() for name, distances in result.convergence.items()}
    for distances in convergence.values():
        distances[0] = np.nan
    return replace(
        result,
        blinded=True,
        estimators={name: blinded(bands, multipoles, phrase) for name, bands in result.estimators.items()},
        curls={name: _blinded_curl(curl, result[name]) for name, curl in result.curls.items()},
        convergence=convergence,
    )


def blinded(bands: BandPowers, multipoles: NDArray, phrase: str) -> BandPowers:
    """With a secret amplitude and tilt added, the same for every estimator.

    The amplitude brings its N1, as a sky's would. Otherwise the shape of N1 would tell the two apart.
    """
    words = np.frombuffer(hashlib.sha256(phrase.encode()).digest()[:8], "<u4") / 2**31 - 1
    amplitude, tilt = BLIND_AMPLITUDE * words[0], BLIND_TILT * words[1] * np.log(multipoles / 300)
    return _shifted(bands, amplitude * (bands.fiducial + bands.analytic_n1) + tilt * bands.fiducial)


def _blinded_curl(curl: BandPowers, bands: BandPowers) -> BandPowers:
    """Less the N1 of the amplitude that was measured, so that a sound null test is null for any."""
    excess = bands.amplitude()[0] - 1
    response = bands.amplitude(bands.fiducial + bands.analytic_n1)[0]
    return _shifted(curl, -excess / response * curl.analytic_n1)


def _shifted(bands: BandPowers, shift: NDArray) -> BandPowers:
    """With the simulations' N0 for the data's. The normalisation's error goes as the true deviation."""
    values = bands.values + shift
    errors = bands.errors | {"normalisation": np.zeros_like(values)}
    return replace(bands, values=values, raw=values + bands.bias, rdn0=bands.n0, errors=errors)
