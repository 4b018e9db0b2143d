"""Curves in l that describe an experiment, given as arrays or as files."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchlens.errors import InputError

Curve = NDArray | str | os.PathLike
Column = int | str
# The curves that are power spectra, and the field of each.
POWERS = {"noise_curve_t": "T", "noise_curve_p": "P", "foreground_t": "T", "foreground_p": "P"}


def checked_curve(
    name: str, source: Any, lmax: int, lmin: int | None = None, column: Column | None = None
) -> NDArray:
    """Finite values from l = 0 to at least lmax. What lies outside `lmin` to `lmax` is never refused."""
    from torchlens.io.curves import at_every_l, read_curve, read_noise_curve

    label = _label(name, source)
    if isinstance(source, str | os.PathLike):
        reader = "read_noise_curve" if name in POWERS else "read_curve"
        option = f"`{name}_column` in a config, or with `column` of torchlens.io.{reader}"
        if name in POWERS:
            source = read_noise_curve(source, POWERS[name], lmin, lmax, column=column, option=option)
        else:
            source = read_curve(source, column, lmin=lmin, lmax=lmax, option=option)
    curve = np.array(source, dtype=float)
    if curve.ndim != 1:
        raise InputError(f"The {label} must be one array of values from l = 0.")
    if curve.size <= lmax:
        raise InputError(f"The {label} is too short: it ends at l = {curve.size - 1}, and lmax is {lmax}.")
    if not np.isfinite(curve).all():
        try:
            curve = at_every_l(np.arange(curve.size), curve, lmin, lmax)
        except InputError as error:
            raise InputError(f"{label}: {error}") from None
    if name in POWERS:
        negative = np.flatnonzero(curve[: lmax + 1] < 0)
        if (negative := negative[negative >= (lmin or 2)]).size:
            raise InputError(f"The {label} must not be negative, but is at l = {negative[0]}.")
        curve = np.maximum(curve, 0)
    return curve


def checked_beams(source: Any, lmax: int, columns: Sequence[Column] | None = None) -> NDArray:
    """A row for each beam, scaled to 1 on large scales unless it is a transfer function that rises.

    `columns` has one for all files or one for each, or takes several beams from one file.
    """
    one = isinstance(source, str | os.PathLike) or (
        len(source) and isinstance(source[0], float | int | np.number)
    )
    items = [source] if one else list(source)
    if not items:
        raise InputError("The list of beams is empty.")
    chosen: Sequence[Column | None] = columns or [None]
    rows = []
    for index in range(max(len(items), len(chosen))):
        item = items[index % len(items)]
        beam = checked_curve("beam", item, lmax, column=chosen[index % len(chosen)])
        first, peak = beam[np.argmax(beam != 0)], beam[: lmax + 1].max()
        if first > 0.99 * peak > 0:
            if first != 1 and _starts_late(beam):
                raise InputError(
                    f"The {_label('beam', item)} is already falling at its first l, so it cannot be "
                    "normalised. Extend it to l = 0."
                )
            beam = beam / first
        elif peak > 1.1:
            raise InputError(
                f"The {_label('beam', item)} neither peaks at its lowest l nor stays below 1: normalise it."
            )
        rows.append(beam)
    return np.array([row[: min(map(len, rows))] for row in rows])


def _starts_late(beam: NDArray) -> bool:
    """Below a file's first row the curve is constant. A Gaussian loses thrice as much in the next octave."""
    start = max(int(np.argmax(beam != beam[0])) - 1, 0)
    return start > 2 and beam[min(2 * start, beam.size - 1)] < 0.995 * beam[0]


def range_in_use(field: str, settings: Mapping[str, Any]) -> tuple[int, int] | None:
    """The first and last l of the field "T" or "P" under these keywords of an Experiment; None if unused."""
    if field not in settings["fields"]:
        return None
    components = {"T": "t", "P": "eb"}[field]
    return (
        min(settings.get(f"lmin_{component}") or settings["lmin"] for component in components),
        max(settings.get(f"lmax_{component}") or settings["lmax"] for component in components),
    )


def read_curves(keys: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, NDArray | None]:
    """The curves whose files and columns these config keys give. Those of a field not in use are None."""
    curves: dict[str, NDArray | None] = {}
    for name in ("beam", *POWERS):
        source, column = keys.get(name), keys.get(f"{name}_column")
        if source is None:
            if column is not None:
                raise InputError(f"`{name}_column` needs a file in `{name}`.")
        elif name == "beam":
            curves[name] = checked_beams(source, settings["lmax"], column)
        elif limits := range_in_use(POWERS[name], settings):
            curves[name] = checked_curve(name, source, limits[1], limits[0], column)
        else:
            curves[name] = None
    return curves


def _label(name: str, source: Any) -> str:
    return f"{name} in {source}" if isinstance(source, str | os.PathLike) else name
