"""The splits' spectra against the model's, and the faults of the data or the settings that they show."""

from functools import cached_property
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from torchlens.calibration.bands import field_bands
from torchlens.calibration.gain import GainFit
from torchlens.calibration.shape import Shape
from torchlens.calibration.sources import bright_peaks
from torchlens.calibration.spectra import Expected, SplitSpectra, filtered, inverse_variance
from torchlens.errors import SplitError
from torchlens.model.fields import mixed
from torchlens.model.splits import Data
from torchlens.model.theory import Theory
from torchlens.model.wiener import WienerFilter

# The CMB's power may be off by this factor, and a split's by this share of the others'.
GAIN_RANGE, SPLIT_RANGE = 1.4, 0.2
SURE = 4.5  # standard deviations by which either must be exceeded
BEAM_CHI2 = 12.0  # that another beam must gain: one sound sky in 2000 gives this
# Other foregrounds replace the model's if they beat those by the first, and the best beam by the second.
# Real maps have foregrounds, so they win a close contest.
FOREGROUND_CHI2 = 6.0, -2.0
# On a small sky, a beam is also wrong if it beats the stated one by the first and foregrounds by the second.
GROSS_BEAM_CHI2 = 40.0, 4.0
# Shares of a band's power: foregrounds that are ignored, and an error in stated ones that is refused.
NEGLIGIBLE, WRONG_FOREGROUND = 0.02, 0.4
# A misfit is gross if it is this improbable even with this relative error on every band.
GROSS_PTE, GROSS_ERROR = 1e-7, 0.07
PEAKS = 1000  # the multipole at which the CMB must outweigh the foregrounds
MISREAD = (
    "Check the pixel ordering, the units, `shrink`, and that the mask is 1 on the observed sky and in the "
    "frame of the maps. A difference of two maps has no sky."
)


class Comparison:
    """Making one filters every split. `wiener` is the QE's filter."""

    def __init__(self, theory: Theory, wiener: WienerFilter, data: Data) -> None:
        self.noise, self._all = data.noise, tuple(range(data.n_splits))
        maps = inverse_variance(filtered(wiener, data.plain), self.noise.lmax)
        self.spectra = SplitSpectra.of(wiener, maps, data.weights)
        halves = np.array([data.weights * (np.array(self._all) % 2 == half) for half in (0, 1)])
        halves = halves[halves.any(1)][[0, -1]]
        self._halves = mixed(halves / halves.sum(1, keepdims=True), maps)
        del maps
        bands = field_bands(theory, self.noise, Expected.of(theory, wiener))
        self.shapes = {one.field: Shape(one, self.spectra) for one in bands}
        self.gains = {}
        for one in bands:
            measured = not self._given(one.field) and self._foreground_change(one.field) > 0
            foreground = self.shapes[one.field].best.foreground if measured else one.foreground
            self.gains[one.field] = GainFit(one, data.n_splits, foreground)

    def require_agreement(self, without_sources: str) -> None:
        """Refuse data that no gain and no foreground reconcile with the model.

        `without_sources` has the fields, of T and P, that must not hold bright sources either.
        """
        for field in self.shapes:
            self._check_splits(field)
        for field in self.shapes:
            # The edges of a mask that leaks look like sources, and the mean field takes care of them.
            if field in without_sources and not self.shapes[field].bands.leaked.any():
                self._check_sources(field)
            self._check_foreground(field)
            self._check_shape(field)
        if self.spectra.te is not None:
            self._check_te(self.spectra.te)

    def foreground(self, field: str) -> NDArray | None:
        """Its C_l once the gain is taken out, if there clearly is one and the experiment states none."""
        if self._given(field) or not self._foreground_change(field):
            return None
        power = self.gains[field].power(self.spectra)
        return self.shapes[field].fit(power=power).foreground / power

    def _given(self, field: str) -> bool:
        return getattr(self.noise.experiment, f"foreground_{field.lower()}") is not None

    def _foreground_change(self, field: str) -> float:
        """The most by which they differ from the model's, as a share of a band's power; 0 if not clearly."""
        if len(self._all) == 1:  # it cannot be told from the noise
            return 0.0
        shape, bands = self.shapes[field], self.shapes[field].bands
        change = bands(shape.best.foreground - shape.best.power * bands.foreground) / bands(bands.total)
        gained = np.subtract([shape.stated.chi2, shape.stated_with_beam.chi2], shape.best.chi2)
        most = float(np.abs(change).max())
        return most if (gained > FOREGROUND_CHI2).all() and most > NEGLIGIBLE else 0.0

    @cached_property
    def split_powers(self) -> dict[str, tuple[NDArray, NDArray]]:
        """Each split's cross-power with the others, over the model's with its foregrounds, and the error."""
        found, spectra = {}, self.spectra
        for field, shape in self.shapes.items():
            bands = shape.bands
            model = ~bands.is_b * (bands.expected + bands(shape.best.foreground))
            weights = model / shape.variance / (model**2 / shape.variance).sum()
            total, rows = bands.observed(spectra.total), []
            for share, auto, cross in zip(spectra.weights, spectra.autos, spectra.with_others, strict=True):
                own, both = bands.observed(auto), bands.observed(cross)
                others = own
                if share < 1:
                    others = (total - share**2 * own - 2 * share * (1 - share) * both) / (1 - share) ** 2
                rows.append((weights @ both, np.sqrt(weights**2 @ bands.pair_variance(own, others, both))))
            powers, errors = np.transpose(rows)
            found[field] = powers, errors
        return found

    def _check_splits(self, field: str) -> None:
        powers, errors = self.split_powers[field]
        if len(powers) < 3:  # neither of two can be singled out
            return
        index = int(np.abs(powers - np.median(powers)).argmax())
        others = np.delete(powers, index).mean()
        if abs(powers[index] - others) > SPLIT_RANGE * abs(others) + SURE * errors[index]:
            raise SplitError(
                "spectra",
                (index,),
                f"In {field}, split {index} shares {powers[index]:.2f} of the expected power with the other "
                f"splits, and they share {others:.2f}.",
                "It is of another sky, or has another frame, pixel ordering, polarisation convention or gain "
                "than they have.",
            )

    def _check_sources(self, field: str) -> None:
        spin, rows = (0 if field == "T" else 2), self.shapes[field].bands.rows
        height, kurtosis = bright_peaks(self.noise, self._halves[:, rows], spin)
        if kurtosis > 1:
            self._refuse(
                f"The filtered {field} maps have compact features of up to {height:.0f} times their rms, "
                "which would be taken for lensing.",
                "Mask or subtract bright sources and clusters"
                + (', or set `harden = "sources"`. ' if field == "T" else ". ")
                + "If there are none, check that the mask is 1 on the observed sky, is in the frame of the "
                "maps, and covers their edges.",
            )

    def _check_foreground(self, field: str) -> None:
        shape, key = self.shapes[field], f"foreground_{field.lower()}"
        nearest = np.where(shape.bands.is_b, np.inf, np.abs(shape.bands.multipoles - PEAKS)).argmin()
        ratio = shape.bands(shape.best.foreground)[nearest]
        if ratio > 1 and self._foreground_change(field):
            self._refuse(
                f"Near l = {shape.bands.multipoles[nearest]:.0f}, the splits share smooth power in {field} "
                f"that is {ratio:.2g} times the fiducial CMB's.",
                "If that is not the Galaxy, they are misread. " + MISREAD,
            )
        if self._given(field) and self._foreground_change(field) > WRONG_FOREGROUND:
            stated, found = map(shape.bands.quoted, (shape.bands.foreground[0], shape.best.foreground))
            self._refuse(
                f"The foregrounds in {field} have D_l = {found:.3g} uK^2 at l = {shape.bands.quoted_at}, but "
                f"`{key}` has {stated:.3g}.",
                f"`{key}` must be plain C_l in uK^2 sr, without the beam. Leave it out to have it measured.",
            )

    def _check_shape(self, field: str) -> None:
        shape = self.shapes[field]
        bands, best, freed = shape.bands, shape.best, shape.best_with_beam
        peaks = ~bands.is_b
        allowed = float(np.clip(best.power, 1 / GAIN_RANGE, GAIN_RANGE))
        if shape.fit(power=allowed).chi2 - best.chi2 > SURE**2:
            self._refuse(
                f"In {field}, the splits share {best.power:.2g} times the power of the fiducial CMB.",
                "If that is not their calibration, they are misread or hold no common sky. " + MISREAD,
            )
        misfit = (shape.measured - freed.bands) ** 2 / (shape.variance + (GROSS_ERROR * freed.bands) ** 2)
        gross = stats.chi2.sf(misfit[peaks].sum(), peaks.sum()) < GROSS_PTE
        gained = np.subtract([shape.stated.chi2, best.chi2], shape.stated_with_beam.chi2)
        if gross or best.chi2 - freed.chi2 > BEAM_CHI2 or (gained > GROSS_BEAM_CHI2).all():
            ratios = (shape.measured / bands.expected)[peaks]
            thirds = [part for part in np.array_split(np.arange(peaks.sum()), 3) if part.size]
            listed = ", ".join(
                f"{ratios[part].mean():.2f} near l = {bands.multipoles[part].mean():.0f}" for part in thirds
            )
            cause = (
                f"The stated beam is probably too {'wide' if freed.damping > 0 else 'narrow'}. Check that "
                "`beam_fwhm` is in arcminutes, that a beam file holds b_l and not its square, and "
                "`pixel_window`. If they are right, give a theory that fits these maps."
            )
            self._refuse(
                f"In {field}, the splits' cross-spectrum over the fiducial one is {listed}, which no gain or "
                "foreground explains.",
                f"Unless the beam or the theory is far off, they are misread. {MISREAD}" if gross else cause,
            )

    def _check_te(self, te: NDArray) -> None:
        t, p = self.shapes["T"].bands, self.shapes["P"].bands
        ell, spectra = np.arange(te.size), self.spectra
        used = self.noise.used[:2].all(0)
        scale = np.sqrt(np.prod([np.interp(one.ell, *one.kept_curve) for one in (t, p)], 0))
        model = used * scale * t.theory.lensed["te"][ell]
        model *= np.sqrt(max(self.shapes["T"].best.power * self.shapes["P"].best.power, 0))
        weights = t.modes * model / np.where(used, scale**2 * t.total[0] * p.total[0], 1)
        if not weights.any():
            return
        found = weights @ te / (weights @ model)
        error = np.sqrt(weights**2 @ (spectra.total[0] * spectra.total[1] / t.modes)) / (weights @ model)
        if abs(found - 1) > GAIN_RANGE - 1 + SURE * error:
            self._refuse(
                f"The splits' TE spectrum is {found:.2f} times what their T and E imply.",
                "Check the signs of Q and U, and that temperature and polarisation are of one sky and frame.",
            )

    def _refuse(self, finding: str, remedy: str) -> NoReturn:
        raise SplitError("spectra", self._all, finding, remedy)


def require_cmb(theory: Theory, data: Data) -> None:
    """The checks of a channel, or of cleaned splits, whose foregrounds are not the data's."""
    noise = data.noise.of(data.noise.experiment.replace(foreground_t=None, foreground_p=None))
    wiener = WienerFilter(noise, theory, "lensed", noise.lmax)
    Comparison(theory, wiener, Data(noise.reweighted(data.plain, data.noise), noise)).require_agreement("")
