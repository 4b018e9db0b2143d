"""T, E and B as one tensor, `(batch, components, n_alm)`, and the operators that act on all of it."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchlens.sphere import Engine, Grid, almxfl, lmax_of, resize
from torchlens.sphere.alm import expand, zeros


def spin_fields(components: str) -> list[tuple[int, slice]]:
    """The spin of each field, and which components it has."""
    count = len(components)
    return [(0, slice(0, 1))] * ("t" in components) + [(2, slice(count - 2, count))] * ("e" in components)


def by_spin(operator: Callable[[Tensor, int], Tensor], values: Tensor, components: str) -> Tensor:
    """Apply `operator(field, spin)` to each spin field."""
    parts = [operator(values[:, part], spin) for spin, part in spin_fields(components)]
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


def diagonal(curves: NDArray, lmax: int | None = None) -> NDArray:
    """`(c, l)` curves as a matrix at each l, `(l, c, c)`, padded with zeros up to lmax."""
    return padded(curves.T[:, :, None] * np.eye(len(curves)), curves.shape[1] - 1 if lmax is None else lmax)


def padded(matrix: NDArray, lmax: int) -> NDArray:
    return np.pad(matrix[: lmax + 1], ((0, max(lmax + 1 - len(matrix), 0)), (0, 0), (0, 0)))


def power(matrix: NDArray, exponent: float) -> NDArray:
    """A power of the symmetric matrix at each l. Null directions stay null."""
    values, vectors = np.linalg.eigh(matrix)
    positive = values > 1e-14 * values[:, -1:]
    values = np.where(positive, values, 1) ** exponent * positive
    # Components that do not couple, or that are not there, must stay exactly so.
    return (vectors * values[:, None]) @ vectors.mT * (matrix != 0)


def factor(covariance: NDArray) -> NDArray:
    """L with `L L^T = covariance`, without the columns that are zero at every l."""
    root = power(covariance, 0.5)
    return root[:, :, root.any(axis=(0, 1))]


def multiply(matrix: NDArray, alm: Tensor, out: Tensor | None = None) -> Tensor:
    """Apply a matrix at each l, `(lmax + 1, rows, components)`, up to its lmax; add to `out` if given."""
    lmax = len(matrix) - 1
    if out is None:
        out = zeros(alm, (len(alm), matrix.shape[1]), lmax)
    for column in np.flatnonzero(matrix.any(axis=(0, 1))):
        source = resize(alm[:, column], lmax)
        for row in np.flatnonzero(matrix[:, :, column].any(0)):
            out[:, row].addcmul_(source, expand(matrix[:, row, column], source))
    return out


def mixed(rows: NDArray, batch: Tensor) -> Tensor:
    """A linear combination of the batch's items for each row."""
    out = batch.new_zeros(len(rows), *batch.shape[1:])
    for row, item in zip(*np.nonzero(rows), strict=True):
        out[row].add_(batch[item], alpha=rows[row, item])
    return out


class Lensing:
    """The operator D: unlensed alm up to `lmax_in` to lensed alm up to `lmax_out`, through a grid.

    `phi` is the potential, or it and the curl potential as two rows. Without one D only changes the band
    limit.
    """

    def __init__(
        self, engine: Engine, components: str, lmax_in: int, lmax_out: int, lmax_grid: int, phi: Tensor | None
    ) -> None:
        self.engine, self.components, self.lmax_grid = engine, components, lmax_grid
        self.potentials = None if phi is None else phi.reshape(-1, phi.shape[-1])
        self.phi = None if self.potentials is None else self.potentials[0]
        self.grid: Grid = engine.lensing_grid(lmax_grid)
        self.lensed = engine.rings(self.grid, lmax_out, weighted=True)
        self.unlensed = (
            engine.rings(self.grid, lmax_in)
            if self.potentials is None
            else engine.deflection(self.grid, lmax_in, *self.potentials)
        )

    def __call__(self, alm: Tensor) -> Tensor:
        return self._through(self.unlensed.synthesis, self.lensed.adjoint, alm, self.lensed.lmax)

    def adjoint(self, alm: Tensor, b_modes: bool = True) -> Tensor:
        """A caller with no use for unlensed B modes may say so, and then must not read them."""
        to_alm = partial(self.unlensed.adjoint, curl=b_modes)
        return self._through(self.lensed.synthesis, to_alm, alm, self.unlensed.lmax)

    def gradient(self, residual: Tensor, sky: Tensor, lmax: int, lag: Tensor | None = None) -> Tensor:
        """The derivative of `sum <residual, D sky>` in the potential and its curl: `(2, n_alm)`.

        It is exact up to terms of relative size deflection^2 and deflection / l.

        A rigid shift of the sky changes no likelihood, so the gradient vanishes faster towards L = 0
        than that of an unconverged filter, whose error would swamp it there. Taking out the filter's
        `lag`, on the unlensed sky, restores that symmetry.
        """
        total, area = None, None if lag is None else self._source_area()
        for batch in self._batches(len(sky)):
            for spin, part in spin_fields(self.components):
                maps = self.lensed.synthesis(residual[batch, part], spin)
                if lag is not None and area is not None:
                    maps.addcmul_(self.unlensed.synthesis(lag[batch, part], spin), area, value=-1)
                total = self.unlensed.gradient(sky[batch, part], maps, spin, plus=total)
                del maps
        assert total is not None
        alm, ell = self.engine.rings(self.grid, lmax).adjoint(total, 1), np.arange(lmax + 1.0)
        return alm.mul_(expand(np.sqrt(ell * (ell + 1)), alm))

    def product(self, residual: Tensor, sky: Tensor, lmax: int) -> Tensor:
        """The alm of `sum residual * D sky`: the same as `gradient`, for a modulation of the sky."""
        total = torch.zeros((), device=sky.device)
        for batch in self._batches(len(sky)):
            for spin, part in spin_fields(self.components):
                if sky[batch, part].any():
                    maps = self.lensed.synthesis(residual[batch, part], spin)
                    total = total + maps.mul_(self.unlensed.synthesis(sky[batch, part], spin)).sum((0, 1))
        return self.engine.rings(self.grid, lmax).adjoint(total.expand(1, self.grid.npix))[0]

    def _source_area(self) -> Tensor:
        """The area that each pixel covers on the unlensed sky: its own times 1 - 2 kappa."""
        assert self.phi is not None
        ell = np.arange(lmax_of(self.phi) + 1.0)
        jacobian = almxfl(self.phi, -ell * (ell + 1))[None]
        jacobian[0, 0] = np.sqrt(4 * np.pi)
        return self.engine.rings(self.grid, len(ell) - 1, weighted=True).synthesis(jacobian)

    def _through(self, to_map: Callable, to_alm: Callable, alm: Tensor, lmax: int) -> Tensor:
        if self.phi is None:
            return resize(alm, lmax)
        out = zeros(alm, alm.shape[:2], lmax)
        for batch in self._batches(len(alm)):
            for spin, part in spin_fields(self.components):
                out[batch, part] = to_alm(to_map(alm[batch, part], spin), spin)
        return out

    def _batches(self, count: int) -> list[slice]:
        return list(self.engine.batches(count, 4 * self.grid.npix * self.engine.real.itemsize))
