"""The operator that every engine supplies: harmonic coefficients to values at a grid's points."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from torchlens.errors import InputError
from torchlens.sphere.alm import almxfl, n_alm, repeating
from torchlens.sphere.autograd import keeping_graphs, tracked, transformed
from torchlens.sphere.grid import Grid

if TYPE_CHECKING:
    from torchlens.sphere.engines.base import Engine

MAX_SPIN = 3


def n_components(spin: int) -> int:
    """A scalar has one component; a spin field has (G, C) as alm and (real, imaginary) as maps."""
    return 2 if spin else 1


class Transform(ABC):
    """Synthesis at the points of a grid, which may be deflected, and its exact adjoint.

    Spin 0 is `sum a Y`, and spin s > 0 is `-sum (G + iC) sY`. Alm have shape `(..., c, n_alm)` and
    maps `(..., c, npix)`, with c = `n_components(spin)`. Synthesis ignores l < spin and the imaginary
    part at m = 0, and the adjoint returns zero there. The adjoint is for the plain sum over pixels and
    `alm.dot`. Inputs are never modified. Autograd follows the public methods.

    On an engine whose patch repeats, the alm are those of a repeating sky. Engines implement the underscored
    methods, on plain contiguous tensors with one batch axis, for spins up to MAX_SPIN + 1. Their adjoint
    sums over one copy of such a sky.
    """

    def __init__(self, engine: "Engine", grid: Grid, lmax: int) -> None:
        self.engine, self.grid, self.lmax = engine, grid, lmax
        self.repeats = engine.patch.repeats
        self.n_alm = n_alm(lmax, self.repeats)
        self.displacement: Tensor | None = None  # kept only if it has a graph

    def synthesis(self, alm: ArrayLike | Tensor, spin: int = 0) -> Tensor:
        """Maps of the fields with these coefficients."""
        flat, batch = self._alm(alm, spin)
        return transformed(self, flat, int(spin)).reshape(*batch, n_components(spin), self.grid.npix)

    def adjoint(self, maps: ArrayLike | Tensor, spin: int = 0, curl: bool = True) -> Tensor:
        """The adjoint of `synthesis`. Without `curl`, C is left zero, which can halve the work."""
        flat, batch = self._maps(maps, spin)
        if curl or tracked(flat, self.displacement):
            alm = transformed(self, flat, int(spin), adjoint=True)
            if not curl:
                alm[:, 1:] = 0
        else:
            alm = self._adjoint_without_curl(flat.detach(), int(spin))
        if self.repeats > 1:
            alm = repeating(alm.mul_(self.repeats), self.repeats)
        return alm.reshape(*batch, n_components(spin), self.n_alm)

    def gradient(
        self, alm: ArrayLike | Tensor, maps: ArrayLike | Tensor, spin: int = 0, *, plus: Tensor | None = None
    ) -> Tensor:
        """The vector field `sum maps * grad(synthesis(alm))`, summed over components and the batch.

        The gradient is the covariant one at the (deflected) points, carried back to the grid like the
        field itself. The result, `(2, npix)`, has the theta and phi components: a spin-1 map. It is added
        in place to an earlier result `plus`, if that is given.
        """
        flat_alm, batch = self._alm(alm, spin)
        flat_maps, other = self._maps(maps, spin)
        spin = int(spin)
        if batch != other:
            raise InputError(f"The alm have batch shape {batch} but the maps {other}.")
        if plus is None:
            return self._force(flat_alm, flat_maps, spin)
        if (plus.shape, plus.dtype, plus.device) != ((2, self.grid.npix), flat_maps.dtype, flat_maps.device):
            raise InputError("`plus` must be an earlier gradient on the same grid and engine.")
        if tracked(plus, flat_alm, flat_maps, self.displacement):
            return plus.add_(self._force(flat_alm, flat_maps, spin))
        return self._add_gradient(flat_alm.detach(), flat_maps.detach(), spin, plus.detach())

    def _force(self, alm: Tensor, maps: Tensor, spin: int) -> Tensor:
        if tracked(alm, maps, self.displacement):
            return self._from_ladder(partial(transformed, self), alm, maps, spin)
        return self._gradient(alm.detach(), maps.detach(), spin)

    @abstractmethod
    def _synthesis(self, alm: Tensor, spin: int) -> Tensor: ...

    @abstractmethod
    def _adjoint(self, maps: Tensor, spin: int) -> Tensor: ...

    def _adjoint_without_curl(self, maps: Tensor, spin: int) -> Tensor:
        alm = self._adjoint(maps, spin)
        alm[:, 1:] = 0
        return alm

    def _gradient(self, alm: Tensor, maps: Tensor, spin: int) -> Tensor:
        return self._from_ladder(self._synthesis, alm, maps, spin)

    def _add_gradient(self, alm: Tensor, maps: Tensor, spin: int, total: Tensor) -> Tensor:
        return total.add_(self._gradient(alm, maps, spin))

    def _from_ladder(self, synthesis: Callable, alm: Tensor, maps: Tensor, spin: int) -> Tensor:
        """The gradient from spins s + 1 and s - 1: `-(conj(r) eth f + r conj(ethbar f)) / 2`."""
        ell = np.arange(self.lmax + 1.0)
        total = maps.new_zeros(2, self.grid.npix)

        def stepped(f: Tensor, square: np.ndarray) -> Tensor:
            return repeating(almxfl(repeating(f, self.repeats), np.sqrt(np.maximum(square, 0))), 1)

        for part in self.engine.batches(len(alm), 6 * maps[0].nbytes):
            f, r = alm[part], maps[part]
            raised = stepped(f, (ell - spin) * (ell + spin + 1))
            if spin == 0:
                legs = synthesis(torch.cat([raised, torch.zeros_like(raised)], 1), 1)
                for leg, weight in zip(legs, r, strict=True):
                    total.addcmul_(leg, weight)
                continue
            _add_conjugate_products(total, r, synthesis(raised, spin + 1), -0.5)
            lowered = stepped(f, (ell + spin) * (ell - spin + 1))
            if spin == 1:  # spin 0 has the other sign convention, and one component to a map
                legs = -synthesis(lowered.reshape(-1, 1, f.shape[-1]), 0).reshape(r.shape)
            else:
                legs = synthesis(lowered, spin - 1)
            _add_conjugate_products(total, legs, r, 0.5)
        return total

    @keeping_graphs()
    def _alm(self, alm: ArrayLike | Tensor, spin: int) -> tuple[Tensor, tuple[int, ...]]:
        return _flatten(self.engine.tensor(alm, complex=True), spin, self.n_alm, "alm")

    @keeping_graphs()
    def _maps(self, maps: ArrayLike | Tensor, spin: int) -> tuple[Tensor, tuple[int, ...]]:
        return _flatten(self.engine.tensor(maps), spin, self.grid.npix, "maps")


def _flatten(values: Tensor, spin: int, size: int, what: str) -> tuple[Tensor, tuple[int, ...]]:
    values = repeating(values, 1)
    if spin not in range(MAX_SPIN + 1):
        raise InputError(f"The spin must be 0 to {MAX_SPIN}, not {spin}.")
    core = (n_components(spin), size)
    if values.shape[-2:] != core or values.numel() == 0:
        raise InputError(
            f"Spin-{spin} {what} need shape (..., {core[0]}, {size}) here, not {tuple(values.shape)}."
        )
    return values.reshape(-1, *core).contiguous(), tuple(values.shape[:-2])


def _add_conjugate_products(total: Tensor, a: Tensor, b: Tensor, factor: float) -> None:
    """total += factor * sum conj(a) b, on (real, imaginary) planes and without temporaries."""
    for (a_re, a_im), (b_re, b_im) in zip(a, b, strict=True):
        total[0].addcmul_(a_re, b_re, value=factor).addcmul_(a_im, b_im, value=factor)
        total[1].addcmul_(a_re, b_im, value=factor).addcmul_(a_im, b_re, value=-factor)
