"""What an engine is: a device, a precision, and a maker of transforms."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from typing import ClassVar, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from torchlens.errors import InputError
from torchlens.sphere.alm import almxfl, lmax_of, n_alm, repeating
from torchlens.sphere.autograd import KEEP_GRAPHS, keeping_graphs, tracked
from torchlens.sphere.grid import Grid
from torchlens.sphere.memory import free_memory
from torchlens.sphere.patch import Patch, Zone
from torchlens.sphere.transform import Transform

DTYPES = {"single": (torch.float32, torch.complex64), "double": (torch.float64, torch.complex128)}
# Lensing seldom moves a point by this many radians of phase at the band limit.
REACH = 24.0


@contextmanager
def without_tf32() -> Iterator[None]:
    """Many GPU containers and programs turn on TF32, whose matrix products are good to only 1e-3.

    Autocast, under which a user's model may call a layer, would be worse still.
    """
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "ieee"
    try:
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            yield
    finally:
        matmul.fp32_precision = before


class Engine(ABC):
    name: ClassVar[str]

    def __init__(self, device: torch.device, precision: str) -> None:
        self.device, self.precision = device, precision
        self.real, self.complex = DTYPES[precision]
        self.patch, self.whole = Patch(), self

    def on(self, patch: Patch) -> Self:
        """This engine for skies that matter only on the patch. The two share their tables."""
        other = copy(self)
        other.patch = patch
        return other

    def zeros(self, batch: tuple[int, ...], lmax: int) -> Tensor:
        """Alm as this engine's transforms take them."""
        repeats = self.patch.repeats
        values = torch.zeros(*batch, n_alm(lmax, repeats), dtype=self.complex, device=self.device)
        return repeating(values, repeats)

    @abstractmethod
    def rings(self, grid: Grid, lmax: int, weighted: bool = False) -> Transform:
        """Synthesis on the grid; if `weighted`, times the quadrature weights, so the adjoint is analysis.

        Callers ask again for the same grid and lmax: an engine keeps any costly table itself.
        """

    @abstractmethod
    def _displaced(self, grid: Grid, lmax: int, displacement: Tensor) -> Transform: ...

    def displaced(self, grid: Grid, lmax: int, displacement: Tensor) -> Transform:
        """Synthesis at the grid's points moved along geodesics by a `(2, npix)` spin-1 map.

        Spin fields are carried back to the grid's own basis: `exp(i s gamma) S_s(alm)(n')`.
        """
        with keeping_graphs():
            displacement = self.tensor(displacement)
        transform = self._displaced(grid, lmax, displacement.detach())
        transform.displacement = displacement if tracked(displacement) else None
        return transform

    def deflection(self, grid: Grid, lmax: int, phi: Tensor, curl: Tensor | None = None) -> Transform:
        """Synthesis at the points deflected by the gradient of phi and the curl of `curl`."""
        potentials = torch.stack([phi, torch.zeros_like(phi) if curl is None else curl])
        ell = np.arange(lmax_of(phi) + 1.0)
        deflection = almxfl(potentials, np.sqrt(ell * (ell + 1)))
        return self.displaced(grid, lmax, self.rings(grid, lmax_of(phi)).synthesis(deflection, 1))

    def lensing_grid(self, lmax: int) -> Grid:
        """The grid with exact quadrature up to lmax, near the patch, on which this engine is fastest."""
        return self.patch.cut(Grid.gauss_legendre(lmax, thinned=True), lmax)

    def zone(self, grid: Grid, lmax: int, displacement: Tensor | None = None) -> Zone:
        """The rings that a deflection must compute. Its reach goes in steps, so that tables serve again."""
        if self.patch.zone == Zone():
            return Zone()
        steps = 1 if displacement is None else float(displacement.abs().max().nan_to_num(0, 0)) * lmax / REACH
        # The interpolation reads some cells further still.
        reach = (max(math.ceil(steps), 1) * math.sqrt(2) * REACH + 12) / lmax
        return Zone(float(grid.theta.min()), float(grid.theta.max())).for_series(lmax, reach)

    def workspace(self, grid: Grid, lmax: int) -> int:
        """Bytes on the device that one planned deflection needs besides its input and output."""
        return (10 * grid.npix + 80 * n_alm(lmax, self.patch.repeats)) * self.real.itemsize

    def batches(self, count: int, bytes_each: int) -> Iterator[slice]:
        """Slices of a batch that fit in the free memory. A CPU gains nothing from more than one item."""
        size = 1 if self.device.type == "cpu" else max(1, free_memory(self.device) // (2 * bytes_each))
        return (slice(start, start + size) for start in range(0, count, size))

    def tensor(self, values: ArrayLike | Tensor, complex: bool = False) -> Tensor:
        """The values on this device in this precision, copied only if need be. See `keeping_graphs`."""
        if not isinstance(values, Tensor):
            array = np.asarray(values)
            if array.dtype.kind not in "biufc":
                raise InputError(f"Expected an array of numbers, not of {array.dtype}.")
            # torch takes neither FITS byte order, nor negative strides, nor read-only memory.
            values = torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
        if values.is_complex() and not complex:
            raise InputError("Maps must be real.")
        if not KEEP_GRAPHS.get():
            values = values.detach()
        elif unpack_dual(values).tangent is not None:
            raise InputError("The transforms have no forward-mode derivatives. Use backward.")
        return values.to(self.device, self.complex if complex else self.real).resolve_conj()
