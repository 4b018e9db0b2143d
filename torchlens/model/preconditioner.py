"""Approximate inverses of the Wiener filter's system, as sums over kinds of modes.

The isotropic inverse is right where the sky is observed at its mean depth. It is too small, by up to the
signal-to-noise ratio, for two kinds of sky that the data cannot see. Each gets a term of its own.
"""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchlens.model.blobs import Blobs, Term
from torchlens.model.design import Design
from torchlens.model.fields import Lensing, multiply, power
from torchlens.model.noise import Noise, PixelNoise
from torchlens.model.slip import slip_at
from torchlens.sphere import resize


class Preconditioner:
    def __init__(self, noise: Noise, design: Design) -> None:
        self.design, matrix = design, design.undeflected
        stiffness = design.prior + design.twins + matrix.mT @ (design.level + design.precision) @ matrix
        self.isotropic = np.linalg.inv(stiffness) - design.twins
        self.blobs = Blobs(noise, design) if isinstance(noise, PixelNoise) else None

    def at(self, lensing: Lensing) -> Callable[[Tensor], Tensor]:
        design, top = self.design, len(self.isotropic) - 1
        slip, misfit = slip_at(design, lensing)
        terms = [] if self.blobs is None else self.blobs.terms(lensing)
        if design.twins.any():
            terms.append(self._below_lmin(misfit))

        def add_terms(residual: Tensor, out: Tensor) -> Tensor:
            for term in terms:
                term(residual, out)
            return out

        if slip is None:
            return lambda residual: add_terms(residual, multiply(self.isotropic, residual))
        # In the isotropic term the sky's slip is cancelled. In the others the nuisance field follows the sky.
        sky, nuisance = (part[: slip.lmax + 1] for part in (-design.beam @ design.sky, design.nuisance))

        def mended(residual: Tensor) -> Tensor:
            pull = slip.adjoint(residual)

            def pulled(part: NDArray) -> Tensor:
                return resize(multiply(part.mT, pull), top).add_(residual)

            hidden = add_terms(pulled(nuisance), torch.zeros_like(residual))
            out = multiply(self.isotropic, pulled(sky))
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
