"""The CPU engine, on ducc0. In double precision it is the reference for the others."""

import ducc0
import numpy as np
import torch
from torch import Tensor

from torchlens.errors import InputError
from torchlens.sphere.alm import n_alm
from torchlens.sphere.engines.base import Engine
from torchlens.sphere.grid import Grid
from torchlens.sphere.transform import Transform

EPSILON = {"single": 3e-6, "double": 1e-11}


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
        maps = torch.empty(*alm.shape[:2], self.grid.npix, dtype=self.engine.real)
        ducc0.sht.synthesis(alm=alm.numpy(), map=maps.numpy(), spin=spin, **self.options)
        return maps

    def _adjoint(self, maps: Tensor, spin: int) -> Tensor:
        alm = torch.empty(*maps.shape[:2], n_alm(self.lmax), dtype=self.engine.complex)
        ducc0.sht.adjoint_synthesis(map=maps.numpy(), alm=alm.numpy(), spin=spin, **self.options)
        return alm


class DuccDeflection(Transform):
    def __init__(self, engine: Engine, grid: Grid, lmax: int, displacement: Tensor) -> None:
        super().__init__(engine, grid, lmax)
        angles = ducc0.misc.get_deflected_angles(
            deflect=displacement.T.double().numpy(), calc_rotation=True, **geometry(grid)
        )
        self.gamma = torch.from_numpy(angles[:, 2]).to(engine.real)
        self.options = {
            "loc": angles[:, :2],
            "lmax": lmax,
            "epsilon": EPSILON[engine.precision],
            "nthreads": torch.get_num_threads(),
        }

    def _rotated(self, field: Tensor, spin: int) -> Tensor:
        if spin == 0:
            return field
        cos, sin = torch.cos(spin * self.gamma), torch.sin(spin * self.gamma)
        return torch.stack([cos * field[0] - sin * field[1], sin * field[0] + cos * field[1]])

    def _synthesis(self, alm: Tensor, spin: int) -> Tensor:
        maps = [ducc0.sht.synthesis_general(alm=one.numpy(), spin=spin, **self.options) for one in alm]
        return torch.stack([self._rotated(torch.from_numpy(one), spin) for one in maps])

    def _adjoint(self, maps: Tensor, spin: int) -> Tensor:
        alm = [
            ducc0.sht.adjoint_synthesis_general(
                map=self._rotated(one, -spin).numpy(), spin=spin, **self.options
            )
            for one in maps
        ]
        return torch.from_numpy(np.stack(alm))


class DuccEngine(Engine):
    name = "ducc"

    def __init__(self, device: torch.device, precision: str) -> None:
        if device.type != "cpu":
            raise InputError(f"The ducc engine runs on the CPU, not on {device}. Use engine='triton' there.")
        super().__init__(device, precision)

    def rings(self, grid: Grid, lmax: int, weighted: bool = False) -> Transform:
        return DuccRings(self, grid, lmax, weighted)

    def displaced(self, grid: Grid, lmax: int, displacement: Tensor) -> Transform:
        return DuccDeflection(self, grid, lmax, displacement)
