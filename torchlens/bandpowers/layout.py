"""Which bins of which spectra a data vector holds. Spectra need not have the same bins."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.fft import idct
from scipy.linalg import block_diag

from torchlens.bandpowers.arrays import bin_centres, real_array
from torchlens.bandpowers.labels import Labels, Names
from torchlens.errors import InputError

TOUCHING = 1 / 3  # of a bin's width. Edges are known only as the midpoints of centres


@dataclass(frozen=True, eq=False)
class Layout:
    """The bin centres of each spectrum, in the order of the data vector."""

    centres: tuple[NDArray, ...]

    @classmethod
    def of(cls, multipoles: Any, spectra: Names | None, size: int) -> "Layout":
        """From the centres that all spectra share, or each one's own: as lists, or end to end."""
        lists = _lists(multipoles)
        named = len(lists) if spectra is None else len(Labels.of(spectra).names)
        layout = cls(tuple(lists * named if len(lists) == 1 else lists))
        if len(layout.centres) != named:
            raise InputError(f"There are bins of {len(lists)} spectra, but {named} names.")
        if sum(layout.counts) != size:
            raise InputError(
                f"The bins do not match: the covariance has {size}, and the spectra have "
                f"{' + '.join(map(str, layout.counts))}. If it holds several spectra, name them, and if "
                "their bins differ, give those of each."
            )
        return layout

    @property
    def counts(self) -> list[int]:
        return [len(centres) for centres in self.centres]

    @property
    def spans(self) -> list[slice]:
        ends = np.cumsum(self.counts)
        return [slice(end - bins, end) for end, bins in zip(ends, self.counts, strict=True)]

    @cached_property
    def overlapping(self) -> NDArray:
        """Pairs of bins that cover some of the same multipoles, as each does with itself."""
        return self._overlap > TOUCHING

    @cached_property
    def distant(self) -> NDArray:
        """Pairs of bins that neither overlap nor touch."""
        return self._overlap < -TOUCHING

    @cached_property
    def cosines(self) -> NDArray:
        """A basis from the smoothest column to the roughest. The first is flat across all spectra."""
        columns = block_diag(*(idct(np.eye(bins), axis=0, norm="ortho") for bins in self.counts))
        columns[:, 0] = 1
        waves = np.concatenate([np.arange(bins) for bins in self.counts])
        return columns[:, np.argsort(waves, kind="stable")]

    @cached_property
    def _overlap(self) -> NDArray:
        """As a fraction of the narrower bin. That of bins with a gap between them is negative."""
        edges = [edges_between(centres) for centres in self.centres]
        low, high = np.concatenate([e[:-1] for e in edges]), np.concatenate([e[1:] for e in edges])
        shared = np.minimum.outer(high, high) - np.maximum.outer(low, low)
        return shared / np.minimum.outer(high - low, high - low)


def edges_between(centres: NDArray) -> NDArray:
    """Halfway from each centre to the next. A lone bin is one multipole wide."""
    if len(centres) == 1:
        return centres + np.array([-0.5, 0.5])
    middles = (centres[1:] + centres[:-1]) / 2
    return np.r_[2 * centres[0] - middles[0], middles, 2 * centres[-1] - middles[-1]]


def _lists(multipoles: Any) -> list[NDArray]:
    if isinstance(multipoles, list | tuple) and any(np.iterable(item) for item in multipoles):
        return [bin_centres(centres) for centres in multipoles]
    values = real_array(multipoles, "The bin centres", 1)
    parts = np.split(values, 1 + np.flatnonzero(np.diff(values) < 0))
    if len(parts) > 1 and min(map(len, parts)) == 1:  # more likely out of order than a spectrum of one bin
        parts = [values]
    return [bin_centres(centres) for centres in parts]
