"""Removal of the temperature modes below lmin from a masked map, where the mask would couple them in."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchlens.sphere import Engine, Grid, get_engine
from torchlens.sphere.alm import degrees
from torchlens.sphere.pixels import Pixels

# The fit is dense, in this many multipoles at most. The pixel filter models any others below lmin.
MAX_FITTED = 64
# Combinations of modes with less than this share of their power on the observed sky are not fitted.
RIDGE = 1e-6


class LargeScales:
    """The least-squares fit of all modes with l < lmin, the monopole and dipole among them."""

    def __init__(self, pixels: Pixels, mask: NDArray, lmin: int, engine: Engine) -> None:
        self.lmax = lmax = min(lmin, MAX_FITTED) - 1
        self.sampler = pixels.sampler(engine, lmax, False, mask > 0)
        self.weights = self.sampler.take(mask * pixels.area.astype(np.float32))
        # Products of these modes see the weights only up to 2 lmax, so a tiny grid gives the normal matrix.
        exact, grid = get_engine("cpu", "ducc", "double"), Grid.gauss_legendre(2 * lmax + 1)
        moments = pixels.sampler(engine, max(2 * lmax, 4), False, mask > 0).adjoint(self.weights[None])
        smooth = exact.rings(grid, max(2 * lmax, 4), weighted=True).synthesis(moments)
        modes = exact.rings(grid, lmax)
        rows = [
            self._packed(modes.adjoint(smooth * modes.synthesis(self._unpacked(part))))
            for part in torch.eye((lmax + 1) ** 2, dtype=torch.float64).split(256)
        ]
        ell = degrees(lmax, exact.device)
        # The monopole and dipole can be vast, so nothing holds them back.
        ridge = RIDGE * (torch.cat([ell, ell[lmax + 1 :]]) > 1)
        values, vectors = torch.linalg.eigh(torch.cat(rows) + torch.diag(ridge))
        self.inverse = (vectors / values.clamp(min=RIDGE / 10) @ vectors.T).to(engine.device)

    def remove(self, maps: Tensor) -> Tensor:
        """From `(batch, 1, ...)` maps on the observed rings."""
        for _ in range(2):  # the second pass takes out the rounding of the first
            moments = self._packed(self.sampler.adjoint(maps * self.weights))
            maps = maps - self.sampler.synthesis(self._unpacked(moments.double() @ self.inverse))
        return maps

    def _packed(self, alm: Tensor) -> Tensor:
        """Real coefficients in an orthonormal basis."""
        zonal, rest = alm[:, 0, : self.lmax + 1], 2**0.5 * alm[:, 0, self.lmax + 1 :]
        return torch.cat([zonal.real, rest.real, rest.imag], 1)

    def _unpacked(self, packed: Tensor) -> Tensor:
        real, imaginary = packed[:, self.lmax + 1 :].chunk(2, 1)
        return torch.cat([packed[:, : self.lmax + 1], torch.complex(real, imaginary) / 2**0.5], 1)[:, None]
