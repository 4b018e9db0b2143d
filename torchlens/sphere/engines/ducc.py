"""The CPU engine, on ducc0. In double precision it is the reference for the others.

Large arrays come from NumPy, which asks for huge pages: they fault in several times faster than torch's.
"""

from typing import TYPE_CHECKING

import ducc0
import numpy as np
import torch
from torch import Tensor

from torchlens.errors import InputError
from torchlens.sphere.alm import n_alm, order_start, repeated, repeating, with_all_orders
from torchlens.sphere.engines.base import Engine
from torchlens.sphere.grid import Grid
from torchlens.sphere.transform import Transform

if TYPE_CHECKING:
    from torchlens.sphere.engines.ducc_planned import PlannedDeflection

EPSILON = 1e-11


def geometry(grid: Grid) -> dict:
    return {
        "theta": grid.theta,
        "phi0": grid.phi0,
        "nphi": grid.nphi.astype(np.uint64),
        "ringstart": grid.ringstart.astype(np.uint64),
        "nthreads": torch.get_num_threads(),
    }


class DuccRings(Transform):
    def __init__(self, engine: Engine, grid: Grid, lmax: int, weighted: bool) -> None:
        super().__init__(engine, grid, lmax)
        self.options = geometry(grid) | {"lmax": lmax, "ringfactor": grid.weights if weighted else None}

    def _synthesis(self, alm: Tensor, spin: int) -> Tensor:
        maps = np.empty((*alm.shape[:2], self.grid.npix), alm.numpy().real.dtype)
        ducc0.sht.synthesis(alm=alm.numpy(), map=maps, spin=spin, **self.options)
        return torch.from_numpy(maps)

    def _adjoint(self, maps: Tensor, spin: int) -> Tensor:
        alm = np.empty((*maps.shape[:2], self.n_alm), np.result_type(maps.numpy(), np.complex64))
        ducc0.sht.adjoint_synthesis(map=maps.numpy(), alm=alm, spin=spin, **self.options)
        return torch.from_numpy(alm)


class RepeatingRings(Transform):
    """The two stages of ducc0's transform, with Legendre sums for only every K-th order.

    On one wedge of a ring those orders are consecutive modes. On a whole ring they have zeros between them.
    """

    def __init__(self, engine: Engine, grid: Grid, lmax: int, weighted: bool) -> None:
        super().__init__(engine, grid, lmax)
        # Past the turning point m = l sin(theta) the harmonics decay over l^(1/3) orders: here to 1e-16.
        mmax = min(lmax, int(lmax * np.sin(grid.theta).max() + 12 * lmax ** (1 / 3) + 16))
        m, self.fourier = np.arange(0, mmax + 1, self.repeats), geometry(grid)
        self.legendre = {
            "lmax": lmax,
            "mval": m.astype(np.uint64),
            "mstart": order_start(m, lmax, self.repeats).astype(np.uint64),
            "theta": self.fourier.pop("theta"),
            "nthreads": self.fourier["nthreads"],
        }
        self.fourier |= {"phi0": grid.phi0 * grid.wedges, "ringfactor": grid.weights if weighted else None}
        self.stride, self.modes = self.repeats // grid.wedges, m[-1] // grid.wedges + 1

    def _synthesis(self, alm: Tensor, spin: int) -> Tensor:
        maps = np.empty((*alm.shape[:2], self.grid.npix), alm.numpy().real.dtype)
        legs = np.zeros((alm.shape[1], self.grid.theta.size, self.modes), alm.numpy().dtype)
        for one, out in zip(alm.numpy(), maps, strict=True):
            ducc0.sht.alm2leg(alm=one, leg=legs[..., :: self.stride], spin=spin, **self.legendre)
            ducc0.sht.leg2map(leg=legs, map=out, **self.fourier)
        return torch.from_numpy(maps)

    def _adjoint(self, maps: Tensor, spin: int) -> Tensor:
        alm = np.zeros((*maps.shape[:2], self.n_alm), np.result_type(maps.numpy(), np.complex64))
        legs = np.empty((maps.shape[1], self.grid.theta.size, self.modes), alm.dtype)
        for one, out in zip(maps.numpy(), alm, strict=True):
            ducc0.sht.map2leg(map=one, leg=legs, mmax=self.modes - 1, **self.fourier)
            ducc0.sht.leg2alm(leg=legs[..., :: self.stride], alm=out, spin=spin, **self.legendre)
        return torch.from_numpy(alm)


class ReferenceDeflection(Transform):
    """Double precision, by plain ducc0 calls."""

    @staticmethod
    def workspace(engine: Engine, grid: Grid, lmax: int) -> int:
        """Bytes of the angles, of a gradient's legs, and of ducc0's sorted points and oversampled grid."""
        return 88 * grid.npix + 80 * lmax**2

    def __init__(self, engine: Engine, grid: Grid, lmax: int, displacement: Tensor) -> None:
        super().__init__(engine, grid, lmax)
        spacing = 2 * np.pi / (grid.wedges * grid.nphi)
        self.angles = ducc0.misc.get_deflected_angles(
            deflect=displacement.numpy().T, calc_rotation=True, dphi=spacing, **geometry(grid)
        )
        self.angles[:, 1] %= 2 * np.pi  # ducc0 wraps only once, which is too little for some phi0
        self.options = {
            "loc": self.angles[:, :2],
            "lmax": lmax,
            "epsilon": EPSILON,
            "nthreads": torch.get_num_threads(),
        }

    def _rotate(self, field: np.ndarray, spin: int) -> np.ndarray:
        """Multiply by exp(i spin gamma), in place."""
        if spin:
            rotated = np.exp(1j * spin * self.angles[:, 2])
            rotated *= field[0] + 1j * field[1]
            field[0], field[1] = rotated.real, rotated.imag
        return field

    def _synthesis(self, alm: Tensor, spin: int) -> Tensor:
        maps = np.empty((*alm.shape[:2], self.grid.npix))
        for one, out in zip(with_all_orders(repeating(alm, self.repeats)).numpy(), maps, strict=True):
            self._rotate(ducc0.sht.synthesis_general(alm=one, map=out, spin=spin, **self.options), spin)
        return torch.from_numpy(maps)

    def _adjoint(self, maps: Tensor, spin: int) -> Tensor:
        alm = np.empty((*maps.shape[:2], n_alm(self.lmax)), complex)
        for one, out in zip(maps.numpy(), alm, strict=True):
            field = self._rotate(one.copy(), -spin)
            ducc0.sht.adjoint_synthesis_general(map=field, alm=out, spin=spin, **self.options)
        return repeating(repeated(torch.from_numpy(alm), self.repeats), 1).div_(self.repeats)


class DuccEngine(Engine):
    name = "ducc"

    def __init__(self, device: torch.device, precision: str) -> None:
        if device.type != "cpu":
            raise InputError(f"The ducc engine runs on the CPU, not on {device}. Use engine='triton' there.")
        super().__init__(device, precision)

    def rings(self, grid: Grid, lmax: int, weighted: bool = False) -> Transform:
        return (DuccRings if self.patch.repeats == 1 else RepeatingRings)(self, grid, lmax, weighted)

    def _displaced(self, grid: Grid, lmax: int, displacement: Tensor) -> Transform:
        # The kernels check no bounds.
        if displacement.shape != (2, grid.npix) or not displacement.sum().isfinite():
            raise InputError(f"The displacement must be finite and of shape (2, {grid.npix}).")
        return self._deflection()(self, grid, lmax, displacement)

    def workspace(self, grid: Grid, lmax: int) -> int:
        return self._deflection().workspace(self, grid, lmax)

    def _deflection(self) -> "type[ReferenceDeflection | PlannedDeflection]":
        if self.precision == "double":
            return ReferenceDeflection
        from torchlens.sphere.engines.ducc_planned import PlannedDeflection  # imports Numba

        return PlannedDeflection
