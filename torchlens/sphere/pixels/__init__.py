"""How a user's map array lies on the sphere: HEALPix or CAR."""

import math

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from torchlens.errors import InputError
from torchlens.sphere.pixels.base import Pixels, Sampler
from torchlens.sphere.pixels.car import Car
from torchlens.sphere.pixels.healpix import Healpix

__all__ = ["Car", "Healpix", "Pixels", "Sampler", "pixels_of"]


def pixels_of(maps: ArrayLike | Tensor) -> Pixels:
    """A pixell map is CAR; a bare array or tensor is HEALPix in RING order, by its last axis."""
    shape = tuple(maps.shape if isinstance(maps, Tensor) else np.shape(maps))
    if hasattr(maps, "wcs"):
        return Car(shape, maps.wcs)
    nside = math.isqrt(shape[-1] // 12) if shape else 0
    if nside < 1 or 12 * nside**2 != shape[-1]:
        raise InputError(
            f"An array of shape {shape} is not a HEALPix map, whose last axis has 12 nside^2 pixels. "
            "Give a CAR map as a pixell ndmap, which carries its WCS."
        )
    return Healpix(nside)
