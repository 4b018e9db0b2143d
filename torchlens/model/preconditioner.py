"""Approximate inverses of the Wiener filter's system, as sums over kinds of modes.

The isotropic inverse is right where the sky is observed at its mean depth. It is too small, by up to the
signal-to-noise ratio, for skies that the data cannot see: under the mask, outside the ranges or inside the
stripes. Each kind gets a term of its own.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchlens.model.blobs import Blobs, Term
from torchlens.model.design import Design
from torchlens.model.fields import Lensing, multiply, power, spin_fields
from torchlens.model.noise import Noise, PixelNoise
from torchlens.model.slip import slip_at
from torchlens.model.stripes import stripe_terms
from torchlens.model.unlensing import Unlensing
from torchlens.sphere import resize

# The share of a mode's power above a range that `Unlensing` may leave inside it.
SPILL = 0.003


class Preconditioner:
    def __init__(self, noise: Noise, design: Design) -> None:
        self.components, self.design = noise.components, design
        self.blobs = Blobs(noise, design) if isinstance(noise, PixelNoise) else None
        self.stripes = stripe_terms(noise, design) if isinstance(noise, PixelNoise) else []

    def at(self, lensing: Lensing) -> Callable[[Tensor], Tensor]:
        design = self.design
        observed = [*self.stripes, *([] if self.blobs is None else self.blobs.observed_terms)]
        # For stripes alone, undoing the deflection costs more time than it saves.
        if lensing.phi is None or not design.sharp.any():
            return self._sum(lensing, self._isotropic(0), observed)
        # Lensing moves any unlensed mode near a sharp end into the range. The unseen ones are lensed modes.
        isotropic = self._isotropic(1)
        unlensed = self._sum(lensing, isotropic, [])
        observed.append(partial(multiply, self._isotropic(SPILL) - isotropic))
        moved = [part for _, part in spin_fields(self.components) if design.sharp[part].any()]
        term = self._unlensed(observed, lensing, slice(moved[0].start, moved[-1].stop))
        return lambda residual: _added([term], residual, unlensed(residual))

    def _isotropic(self, share: float) -> NDArray:
        """The inverse on the full sky, if this share of the data's weight went on above the sharp ends."""
        design, matrix = self.design, self.design.undeflected
        stiffness = design.prior + design.twins + matrix.mT @ (design.level + design.precision) @ matrix
        stiffness += design.sky.mT @ (share * design.sharp * design.beyond) @ design.sky
        return np.linalg.inv(stiffness) - design.twins

    def _unlensed(self, terms: list[Term], lensing: Lensing, part: slice) -> Term:
        """The sum of terms that lie on the observed sky, with these components' deflection undone."""
        # A compact pattern has a monopole and a dipole, which only the nuisance field can hold.
        whole = np.concatenate([self.design.nuisance[:2], self.design.sky[2:]])
        colour, whiten = whole[:, part], (whole.mT @ power(whole @ whole.mT, -1))[:, :, part]
        unlensing = Unlensing(lensing, self.components[part], len(whole) - 1)

        def term(residual: Tensor, out: Tensor) -> None:
            pull = multiply(whiten.mT, residual)
            pull = multiply(colour.mT, unlensing.adjoint(pull).sub_(pull), residual.clone())
            found = _added(terms, pull, torch.zeros_like(residual))
            del pull
            sky = multiply(colour, found)
            multiply(whiten, unlensing(sky).sub_(sky), out.add_(found))

        return term

    def _sum(self, lensing: Lensing, isotropic: NDArray, terms: list[Term]) -> Callable[[Tensor], Tensor]:
        """Of the isotropic inverse, these terms, and those that lie on the unlensed sky."""
        design, top = self.design, len(isotropic) - 1
        slip, misfit = slip_at(design, lensing)
        terms = terms + ([] if self.blobs is None else self.blobs.terms(lensing))
        if design.twins.any():
            terms.append(self._below_lmin(misfit))

        if slip is None:
            return lambda residual: _added(terms, residual, multiply(isotropic, residual))
        # In the isotropic term the sky's slip is cancelled. In the others the nuisance field follows the sky.
        sky, nuisance = (part[: slip.lmax + 1] for part in (-design.beam @ design.sky, design.nuisance))

        def mended(residual: Tensor) -> Tensor:
            pull = slip.adjoint(residual)

            def pulled(part: NDArray) -> Tensor:
                return resize(multiply(part.mT, pull), top).add_(residual)

            hidden = _added(terms, pulled(nuisance), torch.zeros_like(residual))
            out = multiply(isotropic, pulled(sky))
            field = multiply(sky, out, multiply(nuisance, hidden))
            out += hidden
            del hidden
            return out.add_(resize(slip(field), top))

        return mended

    def _below_lmin(self, misfit: NDArray) -> Term:
        """Skies below lmin, which their twins cancel but for a slip of this chi^2."""
        design = self.design
        count = np.flatnonzero(design.twins.any(axis=(1, 2)))[-1] + 1
        # From each twin to the unlensed sky that it cancels, and on to all the unknowns.
        observed = design.nuisance @ design.twins
        whitened = design.sky.mT @ power(design.sky @ design.sky.mT, -1) @ power(design.beam, -1) @ observed
        energy = (whitened**2).sum(1) + (misfit[:, :, None] * observed**2).sum(1)
        null = (whitened - design.twins) @ power(energy[:, :, None] * np.eye(energy.shape[1]), -0.5)

        def term(residual: Tensor, out: Tensor) -> None:
            multiply(null, multiply(null[:count].mT, residual), out)

        return term


def _added(terms: list[Term], residual: Tensor, out: Tensor) -> Tensor:
    for term in terms:
        term(residual, out)
    return out
