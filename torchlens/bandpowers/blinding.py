"""Hiding the amplitude of a result."""

import hashlib
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from torchlens.bandpowers.result import BandPowers

BLIND_AMPLITUDE, BLIND_TILT = 0.2, 0.05


def blinded(bands: BandPowers, multipoles: NDArray, phrase: str) -> BandPowers:
    """With a secret amplitude and tilt added, the same for every estimator. The covariance still holds."""
    words = np.frombuffer(hashlib.sha256(phrase.encode()).digest()[:8], "<u4") / 2**31 - 1
    shift = bands.fiducial * (BLIND_AMPLITUDE * words[0] + BLIND_TILT * words[1] * np.log(multipoles / 300))
    values = bands.values + shift
    # The normalisation's error is in proportion to the deviation, and RDN0 follows the lensing B modes.
    errors = bands.errors | {"normalisation": np.zeros_like(values)}
    return replace(bands, values=values, raw=values + bands.bias, rdn0=bands.n0, errors=errors)
