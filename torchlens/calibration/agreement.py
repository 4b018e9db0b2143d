"""What the splits' spectra say of the model, and the corrections that follow."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchlens.calibration.bands import field_bands
from torchlens.calibration.comparison import Comparison, require_cmb
from torchlens.calibration.gain import GainFit
from torchlens.calibration.spectra import Expected, SplitSpectra, inverse_variance
from torchlens.errors import InputError
from torchlens.estimators.posterior import Posterior
from torchlens.estimators.realisation import CALIBRATED_ERROR
from torchlens.estimators.reconstructor import Prepared
from torchlens.estimators.settings import Settings
from torchlens.model.splits import about_cleaned
from torchlens.sphere import almxfl

SIGNIFICANT = 3.0  # standard deviations of a gain that is taken out of a map
CREDIBLE = 2.5  # the factor by which the power of a simulation's CMB may be off


@dataclass(frozen=True, eq=False)
class FieldAgreement:
    """Of T or of P. Bands are of T or E, as ratios to the fiducial CMB, at multipoles of the real sky."""

    gain: float  # of the maps: the root of the CMB's power over the fiducial
    gain_error: float  # zero if the sky is too small to measure it
    foreground: NDArray | None  # C_l, if one was measured
    foreground_level: float  # D_l in uK^2 at `quoted_at`, of that or else of the experiment's
    quoted_at: int
    multipoles: NDArray
    measured: NDArray
    errors: NDArray
    fitted: NDArray
    splits: NDArray  # each split's cross-spectrum with the others, `(splits, bands)`
    split_powers: NDArray  # the amplitude of that, over the fiducial CMB's and the foregrounds'

    @property
    def miscalibrated(self) -> bool:
        return abs(self.gain - 1) > SIGNIFICANT * self.gain_error

    @property
    def blinded(self) -> "FieldAgreement":
        """Over the fit, which takes up how much lensing has smoothed the peaks."""
        curves = {
            name: getattr(self, name) / self.fitted for name in ("measured", "errors", "splits", "fitted")
        }
        return replace(self, **curves)


@dataclass(frozen=True, eq=False)
class Agreement:
    fields: dict[str, FieldAgreement]

    @property
    def foregrounds(self) -> dict[str, Any]:
        """The changes that `Experiment.replace` needs, if any."""
        curves = {f"foreground_{name.lower()}": one.foreground for name, one in self.fields.items()}
        return {key: curve for key, curve in curves.items() if curve is not None}

    @property
    def gains(self) -> dict[str, float]:
        """Those that clearly differ from 1, by field."""
        return {name: one.gain for name, one in self.fields.items() if one.miscalibrated}

    def calibrated(self, data: Prepared) -> Prepared:
        return divided(data, self.gains)


def agreement(data: Prepared) -> Agreement:
    """Set the cross-spectra of prepared splits against the fiducial ones.

    Raises an InputError that gives the likely cause, unless a gain and smooth foregrounds reconcile them.
    """
    if not isinstance(data, Prepared):
        raise InputError("Pass the result of `Reconstructor.prepare`.")
    posterior = data.estimators.posterior
    comparison = Comparison(posterior.theory, posterior.qe_filter, data)
    comparison.require_agreement("P" if _resists_sources(posterior.settings) else "TP")
    if (twins := data.twins) is not None:
        with about_cleaned(data.n_splits):
            require_cmb(posterior.theory, twins)
    return _summarised(comparison)


def _resists_sources(settings: Settings) -> bool:
    """Whether bright sources in T leave the estimate unbiased."""
    variant = settings.variant
    hardened = bool({"sources", "profile"} & set(variant.harden))
    return hardened or settings.cleaned is not None or "T" not in (variant.field_pair or "T")


def _summarised(comparison: Comparison) -> Agreement:
    fields, spectra = {}, comparison.spectra
    for name, shape in comparison.shapes.items():
        bands, fit = shape.bands, comparison.gains[name]
        power = fit.power(spectra)
        foreground = comparison.foreground(name)
        peaks = ~bands.is_b
        fields[name] = FieldAgreement(
            gain=power**0.5,
            gain_error=fit.error(spectra) / (2 * power**0.5),
            foreground=foreground,
            foreground_level=bands.quoted(bands.foreground[0] if foreground is None else foreground),
            quoted_at=bands.quoted_at,
            multipoles=bands.multipoles[peaks],
            measured=(shape.measured / bands.expected)[peaks],
            errors=(np.sqrt(shape.variance) / bands.expected)[peaks],
            fitted=(shape.best.bands / bands.expected)[peaks],
            splits=np.array([bands.observed(one) / bands.expected for one in spectra.with_others])[:, peaks],
            split_powers=comparison.split_powers[name][0],
        )
    return Agreement(fields)


def divided(data: Prepared, gains: dict[str, float]) -> Prepared:
    """The splits, and any cleaned twins, with T and P divided by these gains."""
    factors = np.array([1 / gains.get("T" if c == "t" else "P", 1.0) for c in data.noise.components])
    if (factors == 1).all():
        return data
    rows = np.resize(factors, data.weighted.shape[1])
    weighted = almxfl(data.weighted, np.outer(rows, np.ones(data.noise.lmax + 1)))
    # The filter mixes T with E, so its solution can only be scaled as a whole.
    known = data.filtered if np.ptp(factors) == 0 else None
    return replace(
        data, weighted=weighted, filtered=known and known.mixed(factors[0] * np.eye(data.n_splits))
    )


class Calibrator:
    """Divides every sky of a run by its own gains, so that the simulations hold the scatter of that fit."""

    def __init__(self, posterior: Posterior, n_splits: int) -> None:
        self._posterior, expected = posterior, Expected.of(posterior.theory, posterior.qe_filter)
        bands = field_bands(posterior.theory, posterior.noise, expected)
        self.fits = {one.field: GainFit(one, n_splits, one.foreground) for one in bands}

    def __call__(self, data: Prepared) -> Prepared:
        if not any(fit.usable for fit in self.fits.values()):
            return data
        data, posterior = data.prefiltered(CALIBRATED_ERROR), self._posterior
        found = data.filtered or posterior.undeflected().filter(data.weighted, CALIBRATED_ERROR)
        spectra = SplitSpectra.of(posterior.qe_filter, inverse_variance(found, data.noise.lmax), data.weights)
        del found
        powers = {name: fit.power(spectra) for name, fit in self.fits.items()}
        for name, power in powers.items():
            if not 1 / CREDIBLE < power < CREDIBLE:
                raise InputError(
                    f"In {name}, its splits share {power:.2g} times the power of the fiducial CMB."
                )
        return divided(data, {name: power**0.5 for name, power in powers.items()})

    @property
    def derivatives(self) -> dict[str, NDArray]:
        """Of the fitted power of T (`tt`) and of P (`ee`, `bb`), in those lensed spectra."""
        return {
            pair: row for fit in self.fits.values() if fit.usable for pair, row in fit.derivatives.items()
        }
