"""Band powers of the convergence, and their window functions."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from torchlens.errors import InputError

# On the real sky. They widen with L, as the signal-to-noise of a multipole falls.
EDGES = (8, 20, 40, 70, 110, 160, 220, 300, 400, 500, 625, 750, 900, 1100, 1300, 1550, 1800, 2100, 2500, 3000)
MAX_BINS = 200


def to_kappa(lmax: int) -> NDArray:
    """What turns the potential's spectrum into the convergence's."""
    big_l = np.arange(lmax + 1.0)
    return (big_l * (big_l + 1) / 2) ** 2


def bin_edges(given: Sequence[int] | Path | None, lmax: int, shrink: int = 1) -> NDArray:
    """Edges in this sky's multipoles, from those on the real sky. A bin includes only its lower edge."""
    if given is None:
        edges = np.unique(np.clip(-(-np.array(EDGES) // shrink), 2, lmax + 1))
        return edges if len(edges) > 1 else np.array([2, lmax + 1])
    if isinstance(given, Path):
        from torchlens.bandpowers.files import read_edges

        stored = [int(edge) for edge in np.ceil(read_edges(str(given)))]
        try:
            return bin_edges(stored, lmax, shrink)
        except InputError as error:
            raise InputError(f"{given}: {error}") from None
    if len(given) > MAX_BINS + 1 or (np.diff(given) <= 0).any() or given[0] < 2:
        raise InputError(f"`[run] bins` must be rising edges from 2 up, of at most {MAX_BINS} bins.")
    edges = np.maximum(-(-np.array(given) // shrink), 2)
    if edges[-1] > lmax + 1:
        raise InputError(f"`[run] bins` end at {given[-1]}, past lmax_phi = {lmax * shrink}.")
    if (np.diff(edges) == 0).any():
        raise InputError(f"With shrink = {shrink}, one of `[run] bins` holds no multipole. Widen it.")
    return edges


@dataclass(frozen=True, eq=False)
class Bins:
    """A band power is `windows @ C_L^kappa`: a mean over its bin, with inverse-variance weights."""

    edges: NDArray
    windows: NDArray  # (bins, lmax + 1), each row adding up to 1

    @classmethod
    def weighted(cls, edges: NDArray, signal: NDArray, response: NDArray) -> "Bins":
        """For a potential with the spectrum `signal`, and noise `1 / response`."""
        big_l = np.arange(len(signal))
        inside = (big_l >= edges[:-1, None]) & (big_l < edges[1:, None])
        inverse = np.maximum(response, 0) / (1 + signal * response) / np.maximum(to_kappa(big_l[-1]), 1)
        windows = inside * (2 * big_l + 1) * inverse**2
        if not windows.any(1).all():
            raise InputError("One of `[run] bins` lies where these data say nothing of the potential.")
        return cls(edges, windows / windows.sum(1, keepdims=True))

    @property
    def multipoles(self) -> NDArray:
        return self.windows @ np.arange(self.windows.shape[1])

    def __call__(self, spectra: NDArray) -> NDArray:
        """The convergence's band powers, from spectra of the potential along the last axis."""
        return spectra @ self._operator.T

    def gaussian_variance(self, power: NDArray, sky_fraction: float) -> NDArray:
        """Of the band powers of a Gaussian field with this spectrum."""
        return 2 * power**2 / (2 * np.arange(power.shape[-1]) + 1) @ self._operator.T**2 / sky_fraction

    @property
    def _operator(self) -> NDArray:
        return self.windows * to_kappa(self.windows.shape[1] - 1)
