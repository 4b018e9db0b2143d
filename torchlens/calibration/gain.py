"""The gain of each field, from the acoustic peaks in the splits' cross-spectra."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from torchlens.calibration.bands import PIVOT, Bands
from torchlens.calibration.spectra import SplitSpectra
from torchlens.estimators.response import covariance, reciprocal
from torchlens.estimators.variant import Variant
from torchlens.model.fields import diagonal

# Foregrounds are marginalised as these powers of l in D_l. Two follow any mixture of sources and clusters,
# and a third would cost T most of its precision. In P, B shows them clear of the CMB.
SLOPES = {"T": (2.0, 0.6), "P": (2.0, 0.6, -0.6)}
B_SHAPE = 0.1  # the share of the lensing B power that its shape is trusted to
USELESS = 0.07  # a sky so small that the power of its CMB is this uncertain is not calibrated
COARSE_LMAX = 150  # of the small sphere on which the response is weighed


class GainFit:
    """The power of the CMB over the fiducial, at the multipoles that carry the response to lensing.

    It is linear in the spectra, so it undoes a gain exactly, and an error of the beam's width to first order.
    In T such an error looks too much like a `foreground` to fit both, so with one the beam is trusted.
    """

    def __init__(self, bands: Bands, n_splits: int, foreground: NDArray) -> None:
        self.bands, peaks = bands, ~bands.is_b
        temperature = bands.field == "T"
        # The noise of a single split does not cancel, and hides any foregrounds.
        smooth = [bands(bands.noise)] if n_splits == 1 else []
        if foreground.any() or smooth or not temperature:
            smooth += [bands(bands.power_law(slope)) for slope in SLOPES[bands.field]]
        factors = [1.0 * peaks]
        if not (temperature and smooth):
            factors.append(peaks * (bands.multipoles**2 - _pivot(bands) ** 2) / PIVOT**2)
        if not temperature:  # B has an amplitude of its own, which is the lensing's
            factors.append(1.0 * bands.is_b)

        self._variance = bands.model_variance(foreground) + (B_SHAPE * bands.is_b) ** 2
        # Simulated bands are weighed by their smooth model, since their own scatter would bias the fit.
        templates = np.array([*factors, *smooth])
        scale = (templates**2 @ (1 / self._variance))[:, None] ** -0.5
        weights = scale * templates / self._variance
        model = scale * np.array([*(factor * bands.expected for factor in factors), *smooth])
        self._weights = scale[0] * (np.linalg.pinv(weights @ model.T, 1e-10) @ weights)[0]
        self._determined = peaks.sum() > len(templates)

    @cached_property
    def usable(self) -> bool:
        return bool(self._determined and self._weights**2 @ self._variance < USELESS**2)

    def power(self, spectra: SplitSpectra) -> float:
        return float(self._weights @ self.bands.observed(spectra.cross)) if self.usable else 1.0

    def error(self, spectra: SplitSpectra) -> float:
        return float(np.sqrt(self._weights**2 @ self.bands.variance(spectra))) if self.usable else 0.0

    @property
    def derivatives(self) -> dict[str, NDArray]:
        """Of `power`, in the lensed spectra at each l."""
        rows = np.tensordot(self._weights, self.bands.windows, 1)
        return {2 * component: row for component, row in zip(self.bands.components, rows, strict=True)}


def _pivot(bands: Bands) -> float:
    """The multipole at which another beam must keep its power, to leave the QE's amplitude as it is."""
    k = -(-bands.ell.size // COARSE_LMAX)
    ell, weights = bands.ell[::k], diagonal(k**2 * bands.cmb[:, ::k])
    filter = diagonal((bands.windows.any(0) / (k**2 * bands.total))[:, ::k])
    (form,) = Variant().forms(weights, bands.components)

    def response(factor: NDArray) -> NDArray:
        scaled = factor[:, None, None] * filter
        return covariance(form, form, [[scaled] * 2] * 2, bands.components, ell.size - 1)[0]

    # It is quadratic in the factor on the maps, so the difference is exact.
    plain, square = response(np.ones(ell.size)), (ell / ell[-1]) ** 2
    slope = (response(1 + square) - response(1 - square)) / 4
    ratio = np.maximum(plain, 0) * k**6 * bands.theory.phi[::k][: ell.size]
    information = (2 * np.arange(ell.size) + 1) * (ratio / (1 + ratio)) ** 2
    return float(ell[-1] * np.sqrt(np.average(slope * reciprocal(plain), weights=information)))
