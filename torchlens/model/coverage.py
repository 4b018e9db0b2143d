"""Where a survey looked and how deeply: its mask and inverse variance."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from torchlens.errors import InputError
from torchlens.sphere.pixels import pixels_of


class Coverage:
    """The cleaned planes, and their averages.

    `mask` is one plane. `ivar` is None, or has one plane for all components or one for each; it is zero
    wherever any plane was bad. `depth` is each component's mean inverse noise power on the observed sky.
    """

    def __init__(self, ivar: Any, mask: Any, components: str) -> None:
        given = [pixels_of(plane) for plane in (ivar, mask) if plane is not None]
        if given[0] != given[-1]:
            raise InputError(f"The ivar is on {given[0]} and the mask on {given[1]}. They must share pixels.")
        self.pixels = given[0]
        self.ivar: NDArray | None = None
        self.depth: NDArray | None = None
        self.mask = np.ones(self.pixels.shape, np.float32)
        if mask is not None:
            self.mask = self._planes("mask", mask, (1,))[0]
            if self.mask.max() > 1.001:
                raise InputError(f"The mask must lie between 0 and 1, but reaches {self.mask.max():.3g}.")
        if ivar is not None:
            self.ivar = self._planes("ivar", ivar, {"t": (1,), "eb": (1, 2), "teb": (3,)}[components])
            self.mask = self.mask * (self.ivar > 0).all(0)
        observed = self._total(self.mask * self.pixels.area)
        if observed == 0:
            raise InputError("The mask and the ivar leave no pixel with any weight.")
        self.sky_fraction = min(observed / (4 * np.pi), 1.0)  # the areas' sum may round up
        if self.ivar is not None:
            depth = np.array([self._total(plane * self.mask) / observed for plane in self.ivar])
            self.depth = np.resize(depth, len(components))
            if "e" in components:  # Q and U both feed E and B
                self.depth[-2:] = self.depth[-2:].mean()

    @cached_property
    def footprint(self) -> tuple[NDArray, NDArray]:
        """The colatitudes and the longitudes that are observed."""
        return self.pixels.footprint(self.mask > 0)

    @property
    def uniform(self) -> bool:
        """Whether every direction is observed alike, so that there is no mean field."""
        if self.sky_fraction < 0.9999 or self.mask.min() < 1:
            return False
        if self.ivar is None or self.depth is None:
            return True
        pairs = zip(self.ivar, self.depth, strict=False)
        return all(np.allclose(plane, depth * self.pixels.area, rtol=1e-3, atol=0) for plane, depth in pairs)

    def _planes(self, name: str, values: Any, counts: tuple[int, ...]) -> NDArray:
        array = values.detach().cpu().numpy() if isinstance(values, torch.Tensor) else np.ma.filled(values, 0)
        planes = np.asarray(array, dtype=np.float32).reshape(-1, *self.pixels.shape)
        if len(planes) not in counts:
            expected = " or ".join(map(str, counts))
            raise InputError(f"The {name} has {len(planes)} planes, but these fields need {expected}.")
        planes = np.where(np.abs(planes) < BAD, planes, np.float32(0))
        if planes.min() < -1e-3 * planes.max():
            raise InputError(f"The {name} has negative values, down to {planes.min():.3g}.")
        return np.maximum(planes, 0, out=planes)

    @staticmethod
    def _total(values: NDArray) -> float:
        return float(values.sum(dtype=np.float64))


# Anything this large, such as HEALPix's UNSEEN, marks a bad pixel. NaN fails the comparison too.
BAD = 1e29
