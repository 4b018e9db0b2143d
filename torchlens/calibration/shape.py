"""Whether a field's spectrum is that of some real cosmology, times a gain, plus foregrounds."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import lsq_linear, minimize_scalar

from torchlens.calibration.bands import PIVOT, Bands
from torchlens.calibration.spectra import SplitSpectra

# Any foreground is a sum of these powers of l in D_l, none of them negative.
SLOPES = (2.0, 1.0, 0.0, -0.6)
NOT_RISING = 6.0  # uK^2: the rms of the parts that do not rise with l, which can pass for a wrong beam
# The rms by which real cosmologies differ from a fiducial one: in the tilt, in the damping at l = 3000, in
# the peaks' positions, and in their smoothing by lensing.
TILT, DAMPING, SHIFT, SMOOTHING = 0.02, 0.02, 0.005, 0.15
TRANSFER = 0.05  # of the power on large scales, which making a map can lose
# What that leaves of each band: everywhere, among the first peaks, and in B.
ROUGHNESS, FIRST_PEAKS, ROUGH_B = 0.004, 0.02, 0.2
FIRST_PEAKS_END = 1000
WIDEST_BEAM = 3.0  # e-folds of power at lmax, within which another beam is sought


@dataclass(frozen=True, eq=False)
class Fit:
    chi2: float
    bands: NDArray  # the best model
    power: float  # of the CMB, over the fiducial
    damping: float  # the coefficient of (l / 3000)^2 in its logarithm, from a wrong beam
    foreground: NDArray  # C_l


class Shape:
    def __init__(self, bands: Bands, spectra: SplitSpectra) -> None:
        self.bands, self._single = bands, len(spectra.weights) == 1
        self.measured, self.variance = bands.observed(spectra.cross), bands.variance(spectra)
        rough = ROUGHNESS + FIRST_PEAKS * np.exp(-((bands.multipoles / FIRST_PEAKS_END) ** 2))
        rough = np.where(bands.is_b, ROUGH_B, rough) * np.maximum(self.measured, bands.expected)
        self._sigma = np.sqrt(self.variance + rough**2)

    @cached_property
    def best(self) -> Fit:
        """With the stated beam, and any foregrounds."""
        return self.fit()

    @cached_property
    def best_with_beam(self) -> Fit:
        return self._with_beam(None)

    @cached_property
    def stated(self) -> Fit:
        """With the stated beam and foregrounds."""
        return self.fit(foreground=self.bands.foreground[0])

    @cached_property
    def stated_with_beam(self) -> Fit:
        return self._with_beam(self.bands.foreground[0])

    def _with_beam(self, foreground: NDArray | None) -> Fit:
        reach = WIDEST_BEAM * (PIVOT / self.bands.multipoles.max()) ** 2
        found = minimize_scalar(
            lambda damping: self.fit(damping, foreground).chi2,
            bounds=(-reach, reach),
            options={"xatol": 1e-3},
        )
        return self.fit(found.x, foreground)

    def fit(self, damping: float = 0.0, foreground: NDArray | None = None, power: float | None = None) -> Fit:
        """The shape of the `foreground`, and the CMB's `power`, are fitted unless they are given."""
        bands = self.bands
        peaks = ~bands.is_b * bands.expected * np.exp(damping * (bands.multipoles / PIVOT) ** 2)
        laws = np.array([bands.power_law(slope) for slope in SLOPES])
        stated = 0.0 if foreground is None else bands(foreground)  # the gain applies to it too
        terms = {
            "power": [peaks + stated] if power is None else [],
            "lensing": [bands.is_b * bands.expected] if bands.is_b.any() else [],
            "noise": [bands(bands.noise)] if self._single else [],
            "foreground": list(map(bands, laws)) if foreground is None else [],
            "tolerated": list(peaks * self._tolerated),
        }
        names = np.array([name for name, rows in terms.items() for _ in rows])
        design = np.array([row for rows in terms.values() for row in rows]).T
        known = (power or 0.0) * (peaks + stated)
        precision = 1.0 * (names == "tolerated")
        precision[names == "foreground"] = np.less_equal(SLOPES, 0) / NOT_RISING if foreground is None else []
        priors = np.diag(precision)[precision > 0]
        system = np.vstack([design / self._sigma[:, None], priors])
        target = np.concatenate([(self.measured - known) / self._sigma, np.zeros(len(priors))])
        scale = np.linalg.norm(system, axis=0)
        lowest = np.where(np.isin(names, ("foreground", "noise", "lensing")), 0, -np.inf)
        found = lsq_linear(system / scale, target, (lowest, np.inf), "bvls")
        values = found.x / scale
        power = values[names == "power"].sum() if power is None else power
        return Fit(
            2 * found.cost,
            known + design @ values,
            power,
            damping,
            values[names == "foreground"] @ laws if foreground is None else power * foreground,
        )

    @cached_property
    def _tolerated(self) -> NDArray:
        """The relative changes of the bands that one standard deviation of each kind makes."""
        bands, ell = self.bands, self.bands.ell
        unlensed = np.array([bands.theory.unlensed[2 * c][: ell.size] for c in bands.components])
        changes = (
            TILT * bands.cmb * np.log(np.maximum(ell, 1) / FIRST_PEAKS_END),
            DAMPING * bands.cmb * (ell / PIVOT) ** 2,
            SHIFT * (np.gradient(bands.cmb, axis=1) * np.arange(ell.size) + 2 * bands.cmb),
            SMOOTHING * (bands.cmb - unlensed),
            TRANSFER * bands.cmb * np.exp(-((2 * ell / FIRST_PEAKS_END) ** 2)),
        )
        return np.array(list(map(bands, changes)))
