"""Inverse variances and masks, on the splits' pixels."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from torchlens.errors import InputError, choose
from torchlens.io import conventions
from torchlens.io.columns import Columns, find_column, letters_of, listing, select
from torchlens.io.files import PathLike
from torchlens.io.formats import Contents, opened
from torchlens.io.regrid import cut, resample_mask
from torchlens.sphere.pixels import Pixels

# In uK arcmin. Weights of no stated unit that imply noise outside this range are not in uK.
PLAUSIBLE_NOISE = (0.03, 3e4)
RINGING = 0.05  # how far smoothing in harmonic space may leave a mask outside 0 to 1


def read_weights(
    path: PathLike,
    fields: str,
    pixels: Pixels | None = None,
    *,
    variance: bool = False,
    units: str | None = None,
    columns: Columns | None = None,
    weight_of: str | None = None,
    frame: str | None = None,
    ordering: str | None = None,
) -> NDArray:
    """Inverse variance in uK^-2, zero in bad pixels: one plane for T or P, and I, Q, U for TP.

    A file of one plane belongs to `weight_of`, "temperature" or "polarization", and the variance of
    Q and U is twice that of I. By default it is temperature's, unless only P is used and the file is
    not ACT's. `units` is K, mK or uK, and `frame` that of the splits.
    """
    wanted, power = letters_of(fields, "IQU"), 2 if variance else -2
    with opened(path, ordering, strict=False) as contents:
        own = _pixels(contents, frame)
        single = len(contents.names if columns is None else columns) == 1
        if single:
            planes = [find_column(contents.names, columns[0]) if columns else 0]
        else:
            planes = select(contents.names, "IQU", wanted, columns, "`[experiment] weight_columns`", True)
        if units is not None:
            units = f"{conventions.parse_units(units)[0]}^{power}"
        found = conventions.units_of(
            [contents.units[i] for i in planes], "`[experiment] weight_units`", units, _squared_unit
        )
        values = np.empty((len(planes), *own.shape), "f8" if contents.double[planes[0]] else "f4")
        contents.read(planes, values)
        for plane, unit in zip(values, found, strict=True):
            _to_inverse_variance(plane, unit, power, own)
        if single:
            values = _for_fields(values, wanted, _is_temperatures(contents, wanted, weight_of))
        elif wanted == "QU":  # the inverse of their mean variance
            total = values.sum(0, keepdims=True)
            values = np.divide(2 * values[:1] * values[1:], total, out=total, where=total > 0)
        if pixels is not None and pixels != own:
            values = cut(values, own, pixels)
    return (pixels or own).wrap(values if len(values) > 1 else values[0])


def common_frame(paths: Sequence[PathLike], ordering: str | None = None) -> str | None:
    """The one frame, if any, that these files state. It stands in where the splits state none."""
    frames = {}
    for path in paths:
        with opened(path, ordering, strict=False) as contents:
            frames[conventions.frame_of(contents.header, None, "any")] = path
    return conventions.common("Masks and weights", "frame", frames)


def _pixels(contents: Contents, frame: str | None) -> Pixels:
    """Those of a file that must lie in the splits' frame."""
    if contents.pixels is None:
        raise InputError("Weights and masks must be maps, not alm.")
    own = conventions.frame_of(contents.header, None, frame)
    if frame is not None and own not in (None, conventions.parse_frame(frame)):
        raise InputError(f"Its frame is {own}, but that of the splits is {frame}. Rotate it to theirs.")
    return contents.pixels


def _squared_unit(text: str) -> tuple[str, int]:
    unit = conventions.parse_units(text)
    if abs(unit[1]) != 2:
        raise InputError(f"{text!r} is the unit of a map or its rms, not of a variance or its inverse.")
    return unit


def _to_inverse_variance(plane: NDArray, unit: tuple[str, int] | None, power: int, pixels: Pixels) -> None:
    if unit is not None and unit[1] != power:
        option = "variance" if unit[1] > 0 else "ivar"
        raise InputError(f"Its unit is {unit[0]}^{unit[1]}. Give it as `[experiment] {option}`.")
    plane[np.isnan(plane)] = 0
    # Resampling leaves values a rounding error below zero.
    if plane.min() < -1e-6 * plane.max() or plane.max() <= 0:
        raise InputError("Weights must be positive somewhere and negative nowhere. Is this a map of the sky?")
    np.maximum(plane, 0, out=plane)
    if unit is not None:
        plane *= conventions.MICROKELVINS[unit[0]] ** power
    if power > 0:
        np.reciprocal(plane, out=plane, where=plane > 0)
    if unit is None:
        depth = plane.sum(dtype=float) / np.broadcast_to(pixels.area, plane.shape).sum(where=plane > 0)
        noise = 60 * np.degrees(depth**-0.5)
        if not PLAUSIBLE_NOISE[0] < noise < PLAUSIBLE_NOISE[1]:
            raise InputError(
                f"It states no unit, and in uK would mean noise of {noise:.2g} uK arcmin. "
                'Set `[experiment] weight_units` to "K", "mK" or "uK".'
            )


def _is_temperatures(contents: Contents, wanted: str, stated: str | None) -> bool:
    if stated is not None:
        return choose("weight_of", stated, ("temperature", "polarization")) == "temperature"
    return "I" in wanted or str(contents.header.get("TELESCOP")).lower() == "act"


def _for_fields(plane: NDArray, wanted: str, of_temperature: bool) -> NDArray:
    factors = {"I": [2], "QU": [1], "IQU": [2, 1, 1]}[wanted]
    return np.multiply.outer(np.array(factors, plane.dtype) / (2 if of_temperature else 1), plane[0])


def read_mask(
    path: PathLike,
    pixels: Pixels | None = None,
    *,
    column: int | str | None = None,
    frame: str | None = None,
    ordering: str | None = None,
) -> NDArray:
    """One plane from 0 to 1 on `pixels`, by default its own. `frame` is that of the splits.

    Bad and absent pixels are masked. A binary mask of another resolution stays binary, and keeps
    only the pixels that it covers entirely.
    """
    with opened(path, ordering, strict=False) as contents:
        own = _pixels(contents, frame)
        planes = [0 if column is None else find_column(contents.names, column)]
        values = np.empty((1, *own.shape), np.float32)
        contents.read(planes, values)
        for other in range(1, len(contents.names) if column is None else 0):
            copy = np.empty_like(values)
            contents.read([other], copy)
            if not np.array_equal(values, copy, equal_nan=True):
                raise InputError(
                    f"It holds different masks: {listing(contents.names)}. "
                    "Choose one with `[experiment] mask_column`, by name or counted from 0."
                )
        mask = values[0]
        mask[np.isnan(mask)] = 0
        if mask.min() < -RINGING or mask.max() > 1 + RINGING:
            raise InputError(
                f"A mask runs from 0 (cut) to 1 (kept), not from {mask.min():.3g} to {mask.max():.3g}."
            )
        np.clip(mask, 0, 1, out=mask)
        if pixels is not None and pixels != own:
            mask = resample_mask(mask, own, pixels)
        if not mask.any():
            raise InputError("The mask keeps no pixel of the splits.")
    return (pixels or own).wrap(mask)
