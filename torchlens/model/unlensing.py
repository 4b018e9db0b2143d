"""The inverse of lensing, closely enough for a preconditioner."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from torchlens.model.fields import Lensing, by_spin
from torchlens.sphere import almxfl, lmax_of


class Unlensing:
    """`D^+ J`, from these components of a lensed sky up to `lmax`. J is the deflection's Jacobian.

    The adjoint alone would leave the sky times the magnification, which mixes scales as much as lensing does.
    """

    def __init__(self, lensing: Lensing, components: str, lmax: int) -> None:
        assert lensing.phi is not None
        self.engine, self.components = lensing.engine, components
        self.lensed, self.unlensed = self.engine.rings(lensing.grid, lmax, weighted=True), lensing.unlensed
        ell = np.arange(lmax_of(lensing.phi) + 1.0)
        divergence = almxfl(lensing.phi, -ell * (ell + 1))[None]
        self.jacobian = self.engine.rings(lensing.grid, len(ell) - 1).synthesis(divergence).add_(1)

    def __call__(self, alm: Tensor) -> Tensor:
        return self._through(self.lensed.synthesis, self.unlensed.adjoint, alm)

    def adjoint(self, alm: Tensor) -> Tensor:
        return self._through(self.unlensed.synthesis, self.lensed.adjoint, alm)

    def _through(self, to_map: Callable, to_alm: Callable, alm: Tensor) -> Tensor:
        def one(field: Tensor, spin: int) -> Tensor:
            return to_alm(to_map(field, spin).mul_(self.jacobian), spin)

        batches = self.engine.batches(len(alm), 4 * self.jacobian.nbytes)
        return torch.cat([by_spin(one, alm[batch], self.components) for batch in batches])
