"""The derivatives of band powers in the true spectra, by finite differences in a basis of splines."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy.interpolate import BSpline

from torchlens import progress
from torchlens.bandpowers.binning import to_kappa
from torchlens.bandpowers.expectation import Changes, Expectation
from torchlens.bandpowers.prediction import Prediction
from torchlens.bandpowers.result import Measurement
from torchlens.errors import InputError
from torchlens.estimators.response import reciprocal
from torchlens.estimators.variant import Variant

LMAX = 200  # of the small sphere on which the integrals are done
STEP, DEGREE = 1e-3, 2
# The response follows the acoustic peaks, so its splines are this many real-sky multipoles apart.
SPACING = 100
# N1 is smaller and dearer, and the potential's spectrum has no peaks: these many pieces serve.
N1_PIECES, POTENTIAL_PIECES = 3, 8
PAIRS = {"t": ("tt",), "eb": ("ee", "bb"), "teb": ("tt", "ee", "bb", "te")}
LEAST_STEPS = 3


def obstacle(result: Measurement, name: str) -> str | None:
    """Why the corrections would be wrong for this estimator, if they would."""
    model, steps = result.model, result.config["reconstruction"].get("steps", LEAST_STEPS)
    if not model:
        return "this result does not hold its fiducial spectra and noise"
    if name.startswith("qe"):
        return None
    if not model.get("own_curvature"):
        return "this MAP's band powers do not follow the data's spectra, and `run` must collect them again"
    if model["curl"] or model.get("cleaned") is not None or not Variant(**model["variant"]).symmetric:
        return "they do not describe a MAP with a curl, a field pair, a gradient cut or cleaned splits"
    return f"they describe a MAP of at least {LEAST_STEPS} steps" if steps < LEAST_STEPS else None


def _further_shrink(result: Measurement) -> int:
    """It is odd, so that every l + 1/2 of the smaller sky is one of the run's."""
    most = max(min((len(result.model["weights"]) - 1) // LMAX, (result.signal.size - 1) // 8), 1)
    return most - 1 + most % 2


class Shifts:
    """How an estimator's band powers move when the spectra change, on the run's sky shrunk by a further k."""

    def __init__(self, result: Measurement, name: str, k: int = 1) -> None:
        lmax_phi, bands = result.signal.size - 1, result[name]
        self.sky = Expectation(result.model, name, lmax_phi, result.has_rdn0, k)
        self._result, self._base = result, self.sky({})
        self._big_l = np.arange(lmax_phi + 1)[self.sky.multipoles]
        self._last = int(np.searchsorted(self._big_l[:-1], result.edges[-1] - 1))
        self._units = reciprocal(self._base.scale) ** 2 * to_kappa(self._big_l.size - 1) / k**2
        self._base_n1 = self._base.n1(self._last)
        # The model gives the relative change of N0, and the simulations its size, mask and all.
        self._level = (bands.n0 + bands.residual) * reciprocal(self._binned(self._base.n0 * self._units))

    def gaussian(self, changes: Changes) -> NDArray:
        """Two rows: the relative change of the response, and the change of N0 less RDN0."""
        found, base, result = self.sky(changes), self._base, self._result
        rise = (found.scale - base.scale) * reciprocal(base.scale)
        if "pp" in changes:
            rise -= self.sky.shortfall(found.sky) - self.sky.shortfall(base.sky)
        scale = self._binned(rise, result.signal)
        bias = self._level * self._binned((found.n0 - base.n0) * self._units)
        return np.array([scale / (result.windows @ result.signal), bias])

    def n1(self, changes: Changes) -> NDArray:
        return self._binned((self.sky(changes).n1(self._last) - self._base_n1) * self._units)

    def _binned(self, curve: NDArray, factor: NDArray | float = 1.0) -> NDArray:
        """As ratios and as convergence power, the curves are smooth, and flat at low L."""
        windows = self._result.windows
        return windows @ (factor * np.interp(np.arange(windows.shape[1]), self._big_l[2:], curve[2:]))


def prediction(result: Measurement, name: str) -> Prediction:
    """What this estimator's band powers should be, for any theory near the fiducial."""
    if (reason := obstacle(result, name)) is not None:
        raise InputError(f"There are no linear corrections for {name}: {reason}.")
    lmax, lmax_phi = len(result.model["weights"]) - 1, result.signal.size - 1
    k = _further_shrink(result)
    shifts, full = Shifts(result, name, k), Expectation(result.model, name, lmax_phi, result.has_rdn0)

    def derivative(of: Callable[[Changes], NDArray], spectrum: str, top: int, pieces: int) -> NDArray:
        """The slopes along each spline, times the least-squares fit of the splines to a change."""
        envelope, small = (_envelope(sky, spectrum) for sky in (full, shifts.sky))
        splines = _splines(envelope.size, top, pieces, spectrum == "pp")
        slopes = [of({spectrum: STEP * small * spline}) / STEP for spline in splines[shifts.sky.multipoles].T]
        inverse = reciprocal(envelope[: top + 1])
        return np.stack(slopes, -1) @ np.linalg.pinv(splines[: top + 1] * (inverse > 0)[:, None]) * inverse

    # The unlensed sky has no B modes to speak of.
    pairs = [pair for pair in PAIRS[result.model["components"]] if pair != "bb" or not full.iterative]
    predicted = Prediction(result.windows, result.shrink, full.kind)
    with progress.task(f"Corrections of {name}", len(pairs) + 1) as advance:
        for spectrum in (*pairs, "pp"):
            top, fine, coarse = lmax, min(-(-lmax * result.shrink // SPACING), lmax // k // 2), N1_PIECES
            if spectrum == "pp":
                top, fine, coarse = max(lmax, lmax_phi), POTENTIAL_PIECES, POTENTIAL_PIECES
            predicted.fiducial[spectrum] = full.fiducial[spectrum][: top + 1]
            predicted.normalisation[spectrum], bias = derivative(shifts.gaussian, spectrum, top, fine)
            predicted.bias[spectrum] = bias + derivative(shifts.n1, spectrum, top, coarse)
            advance(1, spectrum)
    return predicted


def _envelope(sky: Expectation, spectrum: str) -> NDArray:
    """What a change is relative to. TE has zeros, so it takes its bound."""
    fiducial = sky.fiducial
    return np.sqrt(fiducial["tt"] * fiducial["ee"]) if spectrum == "te" else fiducial[spectrum]


def _splines(size: int, top: int, pieces: int, crowded: bool) -> NDArray:
    """`(size, splines)`. They add up to 1 and are constant above `top`; `crowded` towards low multipoles."""
    position = np.minimum(np.arange(size) / top, 1) ** (0.5 if crowded else 1)
    knots = np.pad(np.linspace(0, 1, pieces + 1), DEGREE, "edge")
    return BSpline.design_matrix(position, knots, DEGREE).toarray()
