"""Maps saved as weights times the sky, which SPT-3G's software marks with WEIGHTED = T."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from torchlens.errors import InputError
from torchlens.io.columns import components, listing
from torchlens.io.formats import Contents

MATRIX = (("TT", "TQ", "TU"), ("TQ", "QQ", "QU"), ("TU", "QU", "UU"))
# The determinant over the product of the diagonal. Below this, too few angles saw the pixel.
SINGULAR = 1e-6


@dataclass(frozen=True)
class Unweighted:
    """One component of `W^-1 (W m)`, worked out for the rows that are asked for."""

    contents: Contents
    maps: list[NDArray]
    weights: list[list[NDArray]]
    component: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.maps[0].shape

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> NDArray:
        maps = self._values(self.maps, rows)
        matrix = np.array([self._values(row, rows) for row in self.weights])
        if len(maps) == 1:
            numerator, determinant = maps[0], matrix[0, 0]
        else:  # Cramer's rule
            cofactors = np.cross(matrix[self.component - 2], matrix[self.component - 1], axis=0)
            numerator, determinant = (cofactors * maps).sum(0), (cofactors * matrix[self.component]).sum(0)
        diagonal = matrix.diagonal()
        seen = (diagonal > 0).all(-1) & (determinant > SINGULAR * diagonal.prod(-1))
        return np.divide(numerator, determinant, out=np.full_like(numerator, np.nan), where=seen)

    def _values(self, planes: list[NDArray], rows: slice) -> NDArray:
        return np.array([self.contents.cleaned(plane[rows]) for plane in planes], float)


def remove_weights(contents: Contents, planes: Sequence[int]) -> None:
    """If the header says that they are weighted, have these planes read as plain maps."""
    if contents.pixels is None or str(contents.header.get("WEIGHTED")).upper() not in ("T", "TRUE", "1"):
        return
    names = [name.rpartition("/")[2].upper().replace("I", "T") for name in contents.names]
    weights = {name: names.index(name) for row in MATRIX for name in row if names.count(name) == 1}
    found = components(contents.names, "IQU")
    letters = "I" if weights.keys() == {"TT"} else "IQU"
    maps = [found[letter] for letter in letters if letter in found]
    needed = [row[: len(letters)] for row in MATRIX[: len(letters)]]
    complete = len(maps) == len(letters) and all(name in weights for row in needed for name in row)
    if not complete or not set(planes) <= set(maps):
        raise InputError(
            "The header says WEIGHTED = T, so the maps must be divided by their weights. That needs T with "
            f"TT, or T, Q, U with TT, TQ, TU, QQ, QU, UU; there are: {listing(contents.names)}."
        )
    stored = [contents.planes[index] for index in maps]
    matrix = [[contents.planes[weights[name]] for name in row] for row in needed]
    for plane in planes:
        contents.planes[plane] = Unweighted(contents, stored, matrix, maps.index(plane))
    contents.note = ", ".join(filter(None, [contents.note, "divided by its weights"]))
