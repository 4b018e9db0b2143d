"""A run divides each sky by its fitted gains, so the theory that predicts it must be divided by its own."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchlens.bandpowers.prediction import Prediction
from torchlens.estimators.response import reciprocal

# The power of each field's gain that each spectrum has, in units of 2.
SCALED = ({"tt": 1.0, "te": 0.5}, {"ee": 1.0, "bb": 1.0, "te": 0.5})
# Lenses of this real-sky multipole and above smooth the acoustic peaks. Larger ones only move them about.
SMOOTHING_FROM = 100


def self_calibrated(predicted: Prediction, model: Mapping[str, Any]) -> Prediction:
    """The corrections with each gain projected out, if the run of this `Measurement.model` fitted any."""
    matrices = {name: dict(getattr(predicted, name)) for name in ("normalisation", "bias")}
    for shares in SCALED:
        fit = {pair: row for pair, row in model.get("calibration", {}).items() if pair in shares}
        if predicted.kind == "unlensed" and fit:
            fit = _through_lensing(fit, model["theory"], predicted)
        for name, corrected in matrices.items() if fit else ():
            plain = getattr(predicted, name)
            slope = sum(plain[p] @ predicted.fiducial[p] * share for p, share in shares.items() if p in plain)
            for pair, row in fit.items():
                corrected[pair] = corrected[pair] - np.outer(slope, row)
    return replace(predicted, normalisation=matrices["normalisation"], bias=matrices["bias"])


def _through_lensing(
    fit: dict[str, NDArray], theory: Mapping[str, Any], predicted: Prediction
) -> dict[str, NDArray]:
    """Derivatives in the lensed spectra, as ones in the unlensed spectrum and in the potential's.

    The fit ignores the amplitude of B, and lensing changes the others in proportion to the potential's power.
    """
    pair = "tt" if "tt" in fit else "ee"
    row, potential = fit[pair], predicted.fiducial["pp"]
    lensed, unlensed = (theory[kind][pair][: row.size] for kind in ("lensed", "unlensed"))
    big_l = np.arange(potential.size)
    weights = (
        (2 * big_l + 1) * big_l * (big_l + 1) * -np.expm1(-((predicted.shrink * big_l / SMOOTHING_FROM) ** 2))
    )
    return {
        pair: row * lensed * reciprocal(unlensed),
        "pp": row @ (lensed - unlensed) * weights / (weights @ potential),
    }
