"""The engine for any torch device: torch-harmonics on full Gauss-Legendre grids, ducc0 for the rest.

torch-harmonics has no spin above 1, so spin fields are built from its scalar transform. With
c = cos(theta/2) and s = sin(theta/2), the raising operator is a sum of angular momenta,

    -eth = c^2 exp(-i phi) L_+ - 2 c s L_z - s^2 exp(i phi) L_-,

and so eth^n is a sum of 2n + 1 scalar fields, whose orders are shifted by n, n - 1, ..., -n. Nothing is
divided by sin(theta): the poles are as accurate as the equator, and one table serves every spin.
"""

import inspect
from functools import lru_cache

import numpy as np
import torch
import torch_harmonics
from torch import Tensor

from torchlens.errors import ResourceError
from torchlens.sphere.alm import degrees, orders
from torchlens.sphere.engines.base import Engine, without_tf32
from torchlens.sphere.engines.ducc import DuccEngine
from torchlens.sphere.grid import Grid
from torchlens.sphere.memory import require_memory
from torchlens.sphere.transform import Transform

MAX_LMAX = 1900  # above it the Legendre recurrence of torch-harmonics underflows
HOST = torch.device("cpu")
REMEDY = "Use engine='triton' on a CUDA card, or engine='ducc' on the CPU."


@lru_cache(maxsize=4)
def _scalar_synthesis(engine: Engine, nlat: int, nlon: int, lmax: int) -> torch.nn.Module:
    job = f"At lmax {lmax} the harmonics engine's table"
    if lmax > MAX_LMAX:
        raise ResourceError(f"{job} would be wrong: it underflows above {MAX_LMAX}. {REMEDY}")
    entries = nlat * (lmax + 1) ** 2
    require_memory(entries * engine.real.itemsize, engine.device, job, REMEDY)
    require_memory(3 * entries * 8, HOST, job, REMEDY)  # it is built there in float64, and copied twice
    module = torch_harmonics.InverseRealSHT(nlat, nlon, lmax + 1, lmax + 1, grid="legendre-gauss")
    # torch-harmonics keeps copies of its last 20 tables, and has no public way to drop them.
    cached = inspect.getclosurevars(torch_harmonics.legendre._precompute_legpoly).nonlocals["cached_func"]
    cached.cache_clear()
    return module.to(engine.device, engine.real)


@lru_cache(maxsize=16)
def _ladder(engine: Engine, lmax: int, spin: int) -> Tensor:
    """`(2 spin + 1, l, m)`: the factors on a_lm, m = -lmax..lmax, in the scalar fields of a spin field."""
    ell, m = np.ogrid[: lmax + 1, -lmax : lmax + 1]
    terms = np.where((abs(m) <= ell) & (ell >= spin), -1.0, 0.0)[None]
    for n in range(spin):
        order = m + np.arange(n, -n - 1, -1)[:, None, None]
        terms = -terms / np.sqrt(np.maximum((ell - n) * (ell + n + 1), 1))
        raised = np.zeros((len(terms) + 2, *terms.shape[1:]))
        raised[:-2] += terms * np.sqrt(np.maximum((ell - order) * (ell + order + 1), 0))
        raised[1:-1] -= terms * 2 * order
        raised[2:] -= terms * np.sqrt(np.maximum((ell + order) * (ell - order + 1), 0))
        terms = raised
    return engine.tensor(terms)


def _mirrored(alm: Tensor) -> Tensor:
    """`(-1)^m conj(a)` along a last axis of m >= 0: a real field's coefficients at -m."""
    return alm.conj() * (1 - 2 * (torch.arange(alm.shape[-1], device=alm.device) % 2))


def _join(parts: Tensor) -> Tensor:
    """A complex field's coefficients at m = -lmax..lmax, from its two real parts', `(..., 2, l, m)`."""
    real, imaginary = parts.unbind(-3)
    negative = _mirrored(real - 1j * imaginary)[..., 1:].flip(-1)
    return torch.cat([negative, real + 1j * imaginary], -1)


def _split(alm: Tensor) -> Tensor:
    """The inverse of `_join`, and its adjoint."""
    lmax = alm.shape[-1] // 2
    positive, negative = alm[..., lmax:], _mirrored(alm[..., : lmax + 1].flip(-1))
    return torch.stack([(positive + negative) / 2, (positive - negative) / 2j], -3)


class HarmonicsRings(Transform):
    def __init__(self, engine: Engine, grid: Grid, lmax: int, weighted: bool) -> None:
        super().__init__(engine, grid, lmax)
        self.shape = (grid.theta.size, int(grid.nphi[0]))
        self.scalar = _scalar_synthesis(engine.whole, *self.shape, lmax)
        self.weights = engine.tensor(grid.weights if weighted else np.ones(grid.theta.size))[:, None]
        self.index = degrees(lmax, engine.device).long() * (lmax + 1) + orders(lmax, engine.device)

    def _synthesis(self, alm: Tensor, spin: int) -> Tensor:
        return torch.cat([self._synthesize(alm[part], spin) for part in self._batches(alm, spin)])

    def _adjoint(self, maps: Tensor, spin: int) -> Tensor:
        return torch.cat([self._transpose(maps[part], spin) for part in self._batches(maps, spin)])

    def _batches(self, values: Tensor, spin: int) -> list[slice]:
        each = 16 * (2 * spin + 1) * self.grid.npix * self.engine.real.itemsize
        return list(self.engine.batches(len(values), each))

    @without_tf32()
    def _synthesize(self, alm: Tensor, spin: int) -> Tensor:
        square = alm.new_zeros(*alm.shape[:2], self.lmax + 1, self.lmax + 1)
        square.flatten(-2)[..., self.index] = alm
        square[..., 0].imag.zero_()
        if spin == 0:
            return (self.scalar(square) * self.weights).flatten(-2)
        terms = _ladder(self.engine.whole, self.lmax, spin) * _join(square)[:, None]
        terms = torch.stack([term.roll(spin - j, -1) for j, term in enumerate(terms.unbind(1))], 1)
        field = (torch.complex(*self.scalar(_split(terms)).unbind(2)) * self._basis(spin)).sum(1)
        return torch.stack([field.real, field.imag], 1).flatten(-2)

    def _transpose(self, maps: Tensor, spin: int) -> Tensor:
        maps = maps.unflatten(-1, self.shape)
        if spin == 0:
            square = self._scalar_adjoint(maps * self.weights)
        else:
            fields = torch.complex(*maps.unbind(1))[:, None] * self._basis(spin).conj()
            terms = _join(self._scalar_adjoint(torch.stack([fields.real, fields.imag], 2)))
            terms = torch.stack([term.roll(j - spin, -1) for j, term in enumerate(terms.unbind(1))], 1)
            square = _split((_ladder(self.engine.whole, self.lmax, spin) * terms).sum(1))
        return square.flatten(-2)[..., self.index]

    @without_tf32()
    def _scalar_adjoint(self, maps: Tensor) -> Tensor:
        """With the table of the synthesis: torch-harmonics' own analysis would hold a second one."""
        modes = torch.view_as_real(torch.fft.rfft(maps)[..., : self.lmax + 1])
        return torch.complex(*torch.einsum("...kmc,mkl->c...lm", modes, self.scalar.pct))

    def _basis(self, spin: int) -> Tensor:
        """`(2 spin + 1, rings, pixels)`: the factor on each scalar field, times the weights."""
        j, half = np.arange(2 * spin + 1)[:, None, None], self.grid.theta[:, None] / 2
        polar = self.engine.tensor(np.cos(half) ** (2 * spin - j) * np.sin(half) ** j)
        phase = np.exp(2j * np.pi * (j - spin) * np.arange(self.shape[1]) / self.shape[1])
        return polar * self.weights * self.engine.tensor(phase, complex=True)


class OnHost(Transform):
    """A transform of the ducc engine, for tensors on another device."""

    def __init__(self, engine: Engine, host: Transform) -> None:
        super().__init__(engine, host.grid, host.lmax)
        self.host = host

    def _synthesis(self, alm: Tensor, spin: int) -> Tensor:
        return self.host._synthesis(alm.cpu(), spin).to(self.engine.device)

    def _adjoint(self, maps: Tensor, spin: int) -> Tensor:
        return self.host._adjoint(maps.cpu(), spin).to(self.engine.device)

    def _gradient(self, alm: Tensor, maps: Tensor, spin: int) -> Tensor:
        return self.host._gradient(alm.cpu(), maps.cpu(), spin).to(self.engine.device)


def _in_library(grid: Grid, lmax: int) -> bool:
    """Whether this is a full Gauss-Legendre grid whose rings are long enough for every order."""
    if grid.theta.size < 2 or grid.phi0.any() or np.ptp(grid.nphi) or grid.nphi[0] <= 2 * lmax:
        return False
    return np.allclose(grid.theta, Grid.gauss_legendre(grid.theta.size - 1).theta, rtol=0, atol=1e-14)


class HarmonicsEngine(Engine):
    name = "harmonics"

    def __init__(self, device: torch.device, precision: str) -> None:
        super().__init__(device, precision)
        self.host = DuccEngine(HOST, precision)

    def rings(self, grid: Grid, lmax: int, weighted: bool = False) -> Transform:
        if self.patch.repeats == 1 and _in_library(grid, lmax):
            return HarmonicsRings(self, grid, lmax, weighted)
        return OnHost(self, self.host.on(self.patch).rings(grid, lmax, weighted))

    def _displaced(self, grid: Grid, lmax: int, displacement: Tensor) -> Transform:
        return OnHost(self, self.host.on(self.patch).displaced(grid, lmax, displacement))

    def lensing_grid(self, lmax: int) -> Grid:
        return self.patch.cut(Grid.gauss_legendre(lmax), lmax)

    def workspace(self, grid: Grid, lmax: int) -> int:
        """The scalar fields of a spin-2 ring transform, and the plan if it shares their device."""
        plan = self.host.on(self.patch).workspace(grid, lmax) if self.device == HOST else 0
        return 80 * grid.npix * self.real.itemsize + plan
