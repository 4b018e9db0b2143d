"""Curves in l that describe an experiment, given as arrays or as files."""

import os
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchlens.errors import InputError

Curve = NDArray | str | os.PathLike


def checked_curve(name: str, source: Any, lmax: int, lmin: int | None = None) -> NDArray:
    if isinstance(source, str | os.PathLike):
        from torchlens.io import read_curve, read_noise_curve

        read = partial(read_noise_curve, field=name[-1].upper()) if "noise" in name else read_curve
        name, source = f"{name} in {source}", read(source, lmin=lmin, lmax=lmax)
    curve = np.array(source, dtype=float)
    if curve.ndim != 1 or not np.isfinite(curve).all():
        raise InputError(f"The {name} must be one array of finite values from l = 0.")
    if curve.size <= lmax:
        raise InputError(f"The {name} is too short: it ends at l = {curve.size - 1}, and lmax is {lmax}.")
    return curve


def checked_beams(source: Any, lmax: int) -> NDArray:
    """A row for each beam, scaled to 1 on large scales unless it is a transfer function that rises."""
    one = isinstance(source, str | os.PathLike) or (
        len(source) and isinstance(source[0], float | int | np.number)
    )
    rows = []
    for item in [source] if one else source:
        beam = checked_curve("beam", item, lmax)
        first = beam[np.argmax(beam != 0)]
        if first > 0.99 * beam.max() > 0:
            beam = beam / first
        elif beam.max() > 1.1:
            raise InputError("The beam neither peaks at its lowest l nor stays below 1: normalise it.")
        rows.append(beam)
    if not rows:
        raise InputError("The list of beams is empty.")
    return np.array([row[: min(map(len, rows))] for row in rows])
