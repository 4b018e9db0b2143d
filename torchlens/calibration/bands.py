"""The spectra of one field, T or P, in bands and as ratios to the fiducial CMB."""

from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.polynomial import Polynomial
from numpy.typing import NDArray

from torchlens.calibration.spectra import Expected, SplitSpectra
from torchlens.model.fields import spin_fields
from torchlens.model.noise import Noise
from torchlens.model.theory import Theory

# A band has at least this many modes, and this width on the real sky, which resolves the acoustic peaks.
BAND_MODES, BAND_WIDTH = 60, 50
PIVOT = 3000  # the multipole of the real sky at which foregrounds are quoted
LEAK_SCATTER = 0.5


def effective_sky(noise: Noise) -> float:
    """The fraction of the sphere that would have as many modes, if it were observed evenly."""
    coverage = noise.coverage
    if coverage is None:
        return 1.0
    area, weight = coverage.pixels.area, coverage.mask
    if not noise.experiment.pixel_filter:
        weight = weight**2
    elif coverage.ivar is not None:  # between the weights of modes that are all signal and all noise
        weight = weight * np.sqrt(coverage.ivar[-1] / np.maximum(area, 1e-30))
    return float(
        np.sum(area * weight, dtype=float) ** 2 / np.sum(area * weight**2, dtype=float) / (4 * np.pi)
    )


def _edges(ell: NDArray, modes: NDArray, width: float) -> list[int]:
    edges, total = [0], np.concatenate([[0], np.cumsum(modes)])
    for index in range(len(ell)):
        enough = min(total[index] - total[edges[-1]], total[-1] - total[index]) >= BAND_MODES
        if enough and min(index - edges[-1], len(ell) - index) >= width:
            edges.append(index)
    return [*edges, len(ell)]


class Bands:
    """The bands of T, or those of E and then those of B."""

    def __init__(self, theory: Theory, noise: Noise, expected: Expected, rows: slice) -> None:
        self.theory, self.rows, self.components = theory, rows, noise.components[rows]
        self.field = "T" if self.components == "t" else "P"
        ell = np.arange(noise.lmax + 1)
        self.ell = theory.shrink * ell  # of the real sky
        self.modes = (2 * ell + 1) * effective_sky(noise)
        self.cmb = np.array([theory.lensed[2 * c][ell] for c in self.components])
        used = noise.used[rows] & (self.cmb > 0)
        self.noise = (
            used * noise.power[rows] / np.where(used, noise.transfer[rows] * noise.window[rows], 1) ** 2
        )
        self._isotropic = not noise.experiment.pixel_filter
        self.foreground = noise.foreground[rows]
        self.total = np.where(used, self.cmb + self.foreground + self.noise, 1.0)

        windows, owners = [], []
        for row, kept in enumerate(map(np.flatnonzero, used)):
            for low, high in pairwise(_edges(kept, self.modes[kept], BAND_WIDTH / theory.shrink)):
                band, window = kept[low:high], np.zeros_like(self.cmb)
                window[row, band] = self.modes[band] * self.cmb[row, band] / self.total[row, band] ** 2
                if window.any():
                    windows.append(window / (window * self.cmb).sum())
                    owners.append(self.components[row])
        self.windows, self.owners = np.array(windows), np.array(owners)
        self.is_b = self.owners == "b"
        self.multipoles = self(self.cmb * self.ell)
        self._simulations, self._kept = expected.simulations, self._kept_power(noise, expected)
        self.expected = self.observed(expected.power)

    def __call__(self, spectra: NDArray) -> NDArray:
        """Of a spectrum on the sky: one for each of this field's components, or one for both."""
        return (self.windows * spectra).sum((1, 2))

    def observed(self, spectra: NDArray) -> NDArray:
        """Of the measured spectra of all components, with the mask's share divided out."""
        return self(spectra[self.rows]) / self._kept

    @property
    def kept_curve(self) -> tuple[NDArray, NDArray]:
        """The multipoles of T's or E's bands, and the share of their power that the mask leaves."""
        return self.multipoles[~self.is_b], self._kept[~self.is_b]

    def power_law(self, slope: float) -> NDArray:
        """C_l for `l (l + 1) C_l / 2 pi = (l / 3000)^slope` uK^2 on the real sky."""
        ell = np.maximum(self.ell, 1)
        return (
            2 * np.pi * self.theory.shrink**2 * (ell / PIVOT) ** slope / (ell * (ell + 1.0)) * (self.ell > 0)
        )

    @property
    def quoted_at(self) -> int:
        return int(self.ell[self.ell <= PIVOT][-1])

    def quoted(self, foreground: NDArray) -> float:
        """Its D_l on the real sky, in uK^2, at l = 3000 or else at lmax."""
        index = self.quoted_at // self.theory.shrink
        return float(foreground[index] / self.power_law(0)[index])

    @cached_property
    def leaked(self) -> NDArray:
        """The power that a hard mask couples into each band, which only the isotropic filter lets through."""
        return np.maximum(self.expected - 1.5, 0) * self._isotropic

    def model_variance(self, foreground: NDArray) -> NDArray:
        """Of each band, for the model's CMB and noise with this foreground. Leaked power has few modes."""
        return self._variance(self.total - self.foreground + foreground) + (LEAK_SCATTER * self.leaked) ** 2

    def variance(self, spectra: SplitSpectra) -> NDArray:
        """Of the data's cross-spectrum less the expected one, allowing for any power that the model lacks."""
        total, cross = self.observed(spectra.total), self.observed(spectra.cross)
        square = total**2 + (total - cross) ** 2 / max(len(spectra.weights) - 1, 1)
        variance = self._variance(self.total) * np.maximum(square / self(self.total) ** 2, 1)
        variance += (LEAK_SCATTER * self.leaked) ** 2
        if not self._simulations:
            return variance
        return variance + self._variance(self.cmb) * np.maximum(self.expected, 1) ** 2 / self._simulations

    def pair_variance(self, first: NDArray, second: NDArray, cross: NDArray) -> NDArray:
        """Of the cross-spectrum of two maps, from their bands' powers and its own."""
        return self._variance(self.total) * (first * second + cross**2) / (2 * self(self.total) ** 2)

    def _variance(self, power: NDArray) -> NDArray:
        return 2 * ((self.windows * power) ** 2 / self.modes).sum((1, 2))

    def _kept_power(self, noise: Noise, expected: Expected) -> NDArray:
        """The share of a smooth spectrum that the mask and the filter leave in each band."""
        kept = np.ones(len(self.windows))
        if not expected.simulations or noise.coverage is None:
            return kept
        if self._isotropic:
            return (
                kept * np.sum(noise.coverage.mask**2 * noise.coverage.pixels.area, dtype=float) / (4 * np.pi)
            )
        found, weights = self(expected.power[self.rows]), self._variance(self.cmb) ** -0.5
        for component in set(self.owners):
            own = self.owners == component
            ell, degree = self.multipoles[own], min(own.sum() // 4, 3)
            curve = Polynomial.fit(ell, np.log(found[own]), degree, (0, self.ell[-1]), w=weights[own])
            kept[own] = np.exp(curve(ell))
        return kept


def field_bands(theory: Theory, noise: Noise, expected: Expected) -> list[Bands]:
    """Of T, of P, or of both."""
    return [Bands(theory, noise, expected, rows) for _, rows in spin_fields(noise.components)]
