"""The GPU engine, on the kernels of torchlens_kernels. Data never leaves the card."""

from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from torchlens.errors import InputError, ResourceError
from torchlens.sphere.alm import n_alm
from torchlens.sphere.engines.base import Engine
from torchlens.sphere.engines.ducc import DuccEngine
from torchlens.sphere.grid import Grid
from torchlens.sphere.memory import GIB, free_memory
from torchlens.sphere.patch import Zone
from torchlens.sphere.transform import Transform, n_components
from torchlens_kernels.launch import INTERPRETED
from torchlens_kernels.legendre import Legendre
from torchlens_kernels.points import FineGrid, Pixels, Points
from torchlens_kernels.recurrence import table_bytes
from torchlens_kernels.rings import Rings, mirror_pairs
from torchlens_kernels.torus import Torus, equiangular, fine_grid

MAX_LMAX = 16383  # a cell of the oversampled grid is two 16-bit numbers
MAX_PIXELS = 2**31 - 1
MAX_BATCH = 4096
BATCH_BYTES = 2 * GIB  # past this much work the card is full, and a larger batch only takes memory
TABLE_SHARE = 1 / 3  # of the card: each sky of a run at lmax 4000 goes through 18 GiB of tables
MAX_TABLES = 256
TOLERANCE = {"single": 2e-5, "double": 1e-9}

T = TypeVar("T")


def held_bytes(value: object) -> int:
    """The size of all tensors that an object refers to."""
    if isinstance(value, Tensor):
        return value.nbytes
    members = value if isinstance(value, list) else getattr(value, "__dict__", {}).values()
    return sum(held_bytes(member) for member in members)


class Tables:
    """Keeps the most recently used tables that fit in a budget, and always the last one."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.kept: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()

    @property
    def nbytes(self) -> int:
        return sum(size for _, size in self.kept.values())

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self.kept:
            table = make()
            size = held_bytes(table)
            while self.kept and (self.nbytes + size > self.budget or len(self.kept) >= MAX_TABLES):
                self.kept.popitem(last=False)
            self.kept[key] = table, size
        self.kept.move_to_end(key)
        return self.kept[key][0]


class TritonTransform(Transform):
    """A Legendre stage on the colatitudes `theta`, then a stage from its modes to the pixels."""

    engine: "TritonEngine"

    def __init__(
        self, engine: "TritonEngine", grid: Grid, lmax: int, theta: np.ndarray, scratch: int
    ) -> None:
        if lmax > MAX_LMAX or grid.npix > MAX_PIXELS:
            raise InputError(
                f"The triton engine takes lmax up to {MAX_LMAX} and {MAX_PIXELS} pixels, "
                f"not {lmax} and {grid.npix}. Use engine='ducc'."
            )
        super().__init__(engine, grid, lmax)
        self.theta, self.scratch = theta, scratch

    def _legendre(self, spin: int) -> Legendre:
        engine, m = self.engine, np.arange(0, self.lmax + 1, self.repeats)
        return engine.tables.get(
            (Legendre, self.theta.tobytes(), self.lmax, spin, self.repeats),
            lambda: Legendre(
                mirror_pairs(self.theta, engine.real)[0],
                m,
                self.lmax,
                spin,
                engine.device,
                engine.real,
                self.repeats,
            ),
        )

    def _synthesis(self, alm: Tensor, spin: int) -> Tensor:
        maps = alm.new_empty(len(alm), n_components(spin), self.grid.npix, dtype=self.engine.real)
        for part in self.engine.batches(len(alm), self.scratch):
            self._to_pixels(self._legendre(spin).synthesis(alm[part]), spin, maps[part])
        return maps

    def _adjoint(self, maps: Tensor, spin: int, curl: bool = True) -> Tensor:
        parts = self.engine.batches(len(maps), self.scratch)
        alm = [self._legendre(spin).adjoint(self._to_modes(maps[part], spin), curl) for part in parts]
        return alm[0] if len(alm) == 1 else torch.cat(alm)

    def _adjoint_without_curl(self, maps: Tensor, spin: int) -> Tensor:
        return self._adjoint(maps, spin, curl=False)

    @abstractmethod
    def _to_pixels(self, modes: Tensor, spin: int, maps: Tensor) -> None: ...

    @abstractmethod
    def _to_modes(self, maps: Tensor, spin: int) -> Tensor: ...


class TritonRings(TritonTransform):
    def __init__(self, engine: "TritonEngine", grid: Grid, lmax: int, weighted: bool) -> None:
        # Columns, modes, and three copies of the lines in a convolution of both lengths.
        repeats = engine.patch.repeats
        scratch = (
            4 * n_alm(lmax, repeats) + 4 * grid.theta.size * (2 * lmax // grid.wedges + 1) + 3 * grid.npix
        )
        super().__init__(engine, grid, lmax, grid.theta, scratch * engine.complex.itemsize)
        self.weighted = weighted

    def _rings(self, spin: int) -> Rings:
        grid, scalar = self.grid, spin == 0
        return self.engine.tables.get(
            (Rings, grid, self.lmax, scalar, self.repeats),
            lambda: Rings(
                grid.theta,
                grid.nphi,
                grid.phi0,
                grid.weights,
                self.lmax,
                scalar,
                self.engine.like,
                self.repeats,
                grid.wedges,
            ),
        )

    def _to_pixels(self, modes: Tensor, spin: int, maps: Tensor) -> None:
        self._rings(spin).synthesis(modes, maps, self.weighted)

    def _to_modes(self, maps: Tensor, spin: int) -> Tensor:
        return self._rings(spin).adjoint(maps, self.weighted)


class TritonDeflection(TritonTransform):
    def __init__(self, engine: "TritonEngine", grid: Grid, lmax: int, displacement: Tensor) -> None:
        self.zone = engine.zone(grid, lmax, displacement)
        theta, self.fine, scratch = engine.deflection_layout(lmax, self.zone)
        super().__init__(engine, grid, lmax, theta, scratch)
        if displacement.shape != (2, grid.npix):
            raise InputError(f"A displacement needs shape (2, {grid.npix}), not {tuple(displacement.shape)}.")
        pixels = engine.tables.get(
            (Pixels, grid), lambda: Pixels(grid.theta, grid.nphi, grid.phi0, grid.wedges, engine.device)
        )
        self.points = Points(pixels, displacement, self.fine)

    def _torus(self, spin: int, derivative: str | None = None) -> Torus:
        reach, key = self.zone.band_limit(self.lmax), (self.fine, spin, derivative)
        return self.engine.tables.get(
            (Torus, self.lmax, self.zone, *key),
            lambda: Torus(self.lmax, reach, self.zone.window(equiangular(reach)), *key, self.engine.like),
        )

    def _to_pixels(self, modes: Tensor, spin: int, maps: Tensor) -> None:
        self.points.interpolate(self._torus(spin).synthesis(modes), spin, maps)

    def _to_modes(self, maps: Tensor, spin: int) -> Tensor:
        return self._torus(spin).adjoint(self.points.spread(maps, spin))

    def _gradient(self, alm: Tensor, maps: Tensor, spin: int) -> Tensor:
        """Both derivatives from one Legendre stage. They are taken on the modes, so the poles are regular."""
        total = maps.new_zeros(2, self.grid.npix)
        for part in self.engine.batches(len(alm), self.scratch + maps[0].nbytes):
            modes, legs = self._legendre(spin).synthesis(alm[part]), torch.empty_like(maps[part])
            for component, derivative in zip(total, ("theta", "phi"), strict=True):
                self.points.interpolate(self._torus(spin, derivative).synthesis(modes), spin, legs)
                component += legs.mul_(maps[part]).sum((0, 1))
        cos, sin = self.points.rotation
        return torch.stack([cos * total[0] - sin * total[1], sin * total[0] + cos * total[1]])


class TritonEngine(Engine):
    name = "triton"

    def __init__(self, device: torch.device, precision: str) -> None:
        if device.type != "cuda" and not (device.type == "cpu" and INTERPRETED):
            raise InputError(
                f"The triton engine runs on a CUDA card, not on {device}. Use engine='ducc' on the CPU, "
                "or set TRITON_INTERPRET=1 to step through the kernels there, slowly."
            )
        super().__init__(device, precision)
        self.like = torch.empty(0, dtype=self.complex, device=device)
        card = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 4 * GIB
        self.tables = Tables(int(TABLE_SHARE * card))
        self._check()

    def rings(self, grid: Grid, lmax: int, weighted: bool = False) -> Transform:
        return TritonRings(self, grid, int(lmax), weighted)

    def _displaced(self, grid: Grid, lmax: int, displacement: Tensor) -> Transform:
        return TritonDeflection(self, grid, int(lmax), displacement)

    def deflection_layout(self, lmax: int, zone: Zone) -> tuple[np.ndarray, FineGrid, int]:
        """The rings of the Legendre sums, the oversampled grid, and the bytes for each map in a batch.

        Those hold the modes, and the lines or the grid before, in and after their FFT.
        """
        reach, repeats = zone.band_limit(lmax), self.patch.repeats
        theta, modes = equiangular(reach), 2 * (lmax // repeats) + 1
        theta = theta[zone.window(theta) > 0]
        fine = fine_grid(lmax, reach, (zone.north, zone.south), repeats, self.real)
        largest = max(fine.height * fine.columns, modes // (1 + repeats % 2) * fine.circle)
        return theta, fine, (modes * theta.size + 3 * largest) * self.complex.itemsize

    def workspace(self, grid: Grid, lmax: int) -> int:
        """The plan, the tables of a spin field and of the displacement, and the scratch for two maps."""
        plan = grid.npix * (8 + 4 * self.real.itemsize)
        sorting = grid.npix * 36
        theta, _, scratch = self.deflection_layout(lmax, self.zone(grid, lmax))
        counts = [mirror_pairs(rings, self.real)[0].size for rings in (theta, grid.theta, grid.theta)]
        tables = [table_bytes(count, lmax, self.real, self.patch.repeats) for count in counts]
        kept = max(min(sum(tables), self.tables.budget), *tables)
        to_build = max(kept - self.tables.nbytes, 0)  # those already built are not in the free memory
        return plan + to_build + max(sorting, 2 * scratch)

    def batches(self, count: int, bytes_each: int) -> Iterator[slice]:
        """Even numbers of items while they last, since two maps share one recurrence."""
        size = min(MAX_BATCH, max(2, BATCH_BYTES // max(1, bytes_each)), count)
        if size > 1 and size * bytes_each > GIB // 16:  # asking takes longer than a small transform
            size = min(size, free_memory(self.device) // (2 * bytes_each))
        start = 0
        while start < count:
            stop = start + max(1, min(size, count - start) // 2 * 2)
            yield slice(start, stop)
            start = stop

    def release(self) -> None:
        """Give the tables, and all that torch has cached, back to the card for another process."""
        self.tables.kept.clear()
        if self.device.type == "cuda":
            torch.backends.cuda.cufft_plan_cache[self.device].clear()
            torch.cuda.empty_cache()

    def _check(self) -> None:
        """Compare with ducc0 once, so that an untested card or compiler gives an error, not a wrong map."""
        lmax, spin, grid = 7, 2, Grid.gauss_legendre(7)
        random = torch.Generator().manual_seed(0)
        alm = torch.randn(2, 2, n_alm(lmax), generator=random, dtype=torch.complex128, device="cpu")
        maps = torch.randn(2, 2, grid.npix, generator=random, dtype=torch.float64, device="cpu")
        without_curl = torch.stack([alm[:, 0], 0 * alm[:, 1]], 1)

        def apply(engine: Engine) -> list[Tensor]:
            rings, moved = engine.rings(grid, lmax), engine.displaced(grid, lmax, maps[0] / 4)
            synthesised = [rings.synthesis(alm, spin), moved.synthesis(without_curl, spin)]
            return [*synthesised, rings.adjoint(maps, spin), moved.adjoint(maps, spin, curl=False)]

        try:
            results = apply(self), apply(DuccEngine(torch.device("cpu"), "double"))
        except Exception as error:  # Triton reports what a machine lacks with errors of many kinds
            raise ResourceError(
                f"The triton engine cannot start on {self.device} ({type(error).__name__}: {error}). Triton "
                "needs a C compiler (set CC), Python's headers, a writable TRITON_CACHE_DIR and a card of "
                "compute capability 8.0 or more. Otherwise use engine='ducc'."
            ) from error
        errors = [(found.cpu() - true).norm() / true.norm() for found, true in zip(*results, strict=True)]
        worst = float(torch.stack(errors).max())
        if not worst < TOLERANCE[self.precision]:
            raise ResourceError(
                f"The triton engine differs from ducc0 by {worst:.1e} on {self.device}, so this card or "
                "version of Triton gives wrong results. Use engine='ducc' or engine='harmonics'."
            )
