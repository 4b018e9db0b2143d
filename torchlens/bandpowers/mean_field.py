"""The mean field from two disjoint sets of simulations, one for each leg of a spectrum (Eq. 22-23)."""

from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchlens.sphere import spectrum


class MeanField:
    """Even simulations make one set and odd ones the other. Only their two sums are held."""

    def __init__(self, maps: Iterable[Tensor]) -> None:
        self._sums: list[Tensor] = []
        self._counts = [0, 0]
        for index, alm in enumerate(maps):
            if index < 2:
                self._sums.append(torch.zeros_like(alm, dtype=torch.complex128))
            self._sums[index % 2] += alm
            self._counts[index % 2] += 1

    def halves(self, alm: Tensor | None = None, index: int | None = None) -> list[Tensor]:
        """Both means, without `alm` if that is the simulation `index`, which must not correct itself."""
        own = [index is not None and index % 2 == half for half in range(2)]
        return [
            (total - alm) / (count - 1) if mine and alm is not None else total / count
            for total, count, mine in zip(self._sums, self._counts, own, strict=True)
        ]

    def mean(self, alm: Tensor | None = None, index: int | None = None) -> Tensor:
        return torch.stack(self.halves(alm, index)).mean(0)

    def bias(self, alm: Tensor, index: int | None = None) -> NDArray:
        """`C(a, b) - C(a - first, b - second)`, summed over a sky's pairs of maps, whose mean is `alm`."""
        first, second = self.halves(alm, index)
        return (spectrum(alm, first + second) - spectrum(first, second)).numpy()

    def power(self, removed: Tensor | float = 0.0) -> tuple[NDArray, NDArray]:
        """The spectrum of the mean field plus what was `removed`, and its variance times the modes."""
        first, second = (half + removed for half in self.halves())
        signal, noise = spectrum(first, second).numpy(), spectrum(first - second).numpy() / 2
        return signal, noise * (noise + 2 * np.maximum(signal, 0))
