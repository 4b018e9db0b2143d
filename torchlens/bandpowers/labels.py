"""Names of spectra: `TT`, `TE`, `EE`, or with frequencies `T90xE150`."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from torchlens.errors import InputError

Names = str | Sequence[str]
NAME = re.compile(r"([TEB])([TEB])|([TEB][\w.]*?)x([TEB][\w.]*)")


@dataclass(frozen=True)
class Labels:
    """Spectrum s is that of the fields `pairs[s]`. A data vector holds all bins of one, then of the next."""

    names: tuple[str, ...]
    fields: tuple[str, ...]
    pairs: tuple[tuple[int, int], ...]

    @classmethod
    def of(cls, spectra: Names) -> "Labels":
        given = spectra.replace(",", " ").split() if isinstance(spectra, str) else list(map(str, spectra))
        names = tuple(name.upper() if len(name) == 2 else name for name in given)
        legs = [_legs(name) for name in names]
        if not legs or len(set(map(frozenset, legs))) < len(legs):
            raise InputError(f"Name each spectrum once, and at least one, not {', '.join(names) or 'none'}.")
        fields = tuple(dict.fromkeys(itertools.chain(*legs)))
        return cls(names, fields, tuple((fields.index(a), fields.index(b)) for a, b in legs))

    @property
    def legs(self) -> NDArray[np.intp]:
        """The first and the second field of every spectrum, `(2, spectra)`."""
        return np.array(self.pairs).T

    def matrix(self, values: NDArray, purpose: str) -> NDArray:
        """`(fields, fields, ...)` from `(spectra, ...)`, which must hold every pair of the fields."""
        held = set(map(frozenset, self.pairs))
        every = itertools.combinations_with_replacement(range(len(self.fields)), 2)
        missing = [spectrum_name(self.fields[a], self.fields[b]) for a, b in every if {a, b} not in held]
        if missing:
            raise InputError(
                f"{purpose} needs every spectrum of its fields, and {', '.join(missing)} "
                f"{'is' if len(missing) == 1 else 'are'} missing. Give them all, and keep some afterwards."
            )
        matrix = np.empty((len(self.fields), len(self.fields), *values.shape[1:]))
        first, second = self.legs
        matrix[first, second] = matrix[second, first] = values
        return matrix

    def entries(self, kept: Names, bins: int | Sequence[int]) -> NDArray[np.intp]:
        """Where some of these spectra lie in the data vector. `bins` counts those of all, or of each."""
        names = Labels.of(kept).names
        if unknown := [name for name in names if name not in self.names]:
            raise InputError(f"There is no spectrum {unknown[0]}, only {', '.join(self.names)}.")
        owners = np.repeat(self.names, bins)
        return np.concatenate([np.flatnonzero(owners == name) for name in names])


def spectrum_name(first: str, second: str) -> str:
    return first + second if len(first + second) == 2 else f"{first}x{second}"


def labels_for(spectra: Names | None, count: int) -> Labels:
    """The labels of `count` spectra. One alone needs no name."""
    if spectra is None and count > 1:
        raise InputError(f"Name the {count} spectra in their order, such as TT,TE,EE or T90xT90,T90xT150.")
    labels = Labels.of("TT" if spectra is None else spectra)
    if len(labels.names) != count:
        raise InputError(f"There are band powers of {count} spectra, but {len(labels.names)} names.")
    return labels


def _legs(name: str) -> list[str]:
    if not (match := NAME.fullmatch(name)):
        raise InputError(f"{name!r} is not the name of a spectrum, such as TT, TE or T90xE150.")
    return [leg for leg in match.groups() if leg]
