"""The settings that estimators and their forecasts share, and their checks."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from torchlens.errors import InputError, choose
from torchlens.estimators.variant import CONTAMINANTS, FIELD_PAIRS, Variant
from torchlens.model.curves import Curve, checked_curve
from torchlens.model.experiment import Experiment
from torchlens.model.theory import Theory

# The default prior of the curl, as a share of the potential's: about the most that lens-lens coupling gives.
CURL_PRIOR = 0.01
MAP_KEYWORDS = ("recipe", "tolerance", "steps", "curl", "fiducial")


@dataclass(frozen=True, eq=False)
class Settings:
    lmax_unlensed: int
    lmax_phi: int
    gradient_spectra: bool
    variant: Variant
    cleaned: dict[str, Any] | None  # the noise and beam of the gradient leg's splits, where they differ
    curl: bool
    curl_prior: NDArray = field(repr=False)

    def require_map(self) -> None:
        """Refuse what only the QE can do."""
        if self.variant.harden:
            raise InputError(
                "Only the QE can be hardened: ask for the estimators qe and qe-cross alone. "
                "For a MAP that resists foregrounds, use cleaned splits in its gradient leg."
            )
        if self.variant.field_pair not in (None, "EB"):
            raise InputError(
                f"The MAP takes the field pair EB or all fields, not {self.variant.field_pair}: ask for the "
                "estimators qe and qe-cross alone. For a MAP of temperature, set fields = 'T'."
            )


def checked_variant(
    experiment: Experiment,
    field_pair: str | None,
    gradient_lmax: int | None,
    harden: str | Iterable[str],
    profile: Curve | None,
) -> Variant:
    fields = experiment.components.upper()
    if field_pair is not None:
        field_pair = choose("field pair", field_pair, FIELD_PAIRS)
        if not set(field_pair) <= set(fields):
            raise InputError(f"The field pair {field_pair} needs more than the fields {experiment.fields}.")
    if gradient_lmax is not None:
        lmin = min(experiment.limits(component)[0] for component in experiment.components[:2])
        gradient_lmax = whole("gradient_lmax", gradient_lmax, 0, lmin + 1, experiment.lmax)
    if not isinstance(harden, Iterable):
        raise InputError(f"harden must name some of {', '.join(CONTAMINANTS)}, not {harden!r}.")
    names = {choose("contaminant", name, CONTAMINANTS) for name in np.atleast_1d(harden)}  # type: ignore[call-overload]
    if profile is not None:
        names.add("profile")
    elif "profile" in names:
        raise InputError("Hardening against a profile needs `profile`, its curve in l.")
    if names - {"mask"} and ("T" not in fields or field_pair not in (None, "TT")):
        raise InputError(
            "Sources are unpolarised, so only an estimator that has TT is hardened against them."
        )
    shape = None
    if profile is not None:
        shape = checked_curve("profile", profile, experiment.lmax, experiment.lmin)[: experiment.lmax + 1]
        if not (peak := np.abs(shape[experiment.ranges(experiment.lmax)[0]]).max()):
            raise InputError("The profile is zero at every multipole that is used.")
        shape = shape / peak
    harden = tuple(name for name in CONTAMINANTS if name in names)
    return Variant(None if fields == "T" else field_pair, gradient_lmax, harden, shape)


def checked_curl_prior(prior: float | ArrayLike, theory: Theory, lmax_phi: int) -> NDArray:
    """C_L of the curl potential, from itself or from its share of the gradient potential's."""
    values, phi = np.asarray(prior), theory.phi[: lmax_phi + 1]
    if values.dtype.kind in "iuf" and (values.ndim == 0 or (values.ndim == 1 and len(values) > lmax_phi)):
        values = values * phi if values.ndim == 0 else values[: lmax_phi + 1] * (phi > 0)
        if np.all((values[phi > 0] > 0) & (values[phi > 0] <= phi[phi > 0])):
            return values
    raise InputError(
        "curl_prior must be a share of the potential's spectrum, above 0 and at most 1, or such a C_L from "
        f"L = 0 to {lmax_phi}."
    )


def require_keywords(given: Iterable[str], *others: str) -> None:
    """Refuse any but the MAP's keywords and these others. A QE ignores the MAP's, so one loop serves both."""
    valid = ("mean_field", *MAP_KEYWORDS, *others)
    for name in given:
        if (meant := choose("keyword", name, valid)) != name:
            raise InputError(f"Unknown keyword {name!r}. Did you mean {meant!r}?")


def whole(name: str, value: int | None, default: int, least: int, most: int) -> int:
    if value is None:
        return default
    if not isinstance(value, int | np.integer) or not least <= value <= most:
        raise InputError(f"{name} must be a whole number from {least} to {most}, not {value!r}.")
    return int(value)
