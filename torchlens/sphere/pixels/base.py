"""What every pixelisation offers, and the operator from the sky's alm to its pixel values."""

import math
from abc import ABC, abstractmethod

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from torchlens.errors import InputError
from torchlens.sphere.engines.base import Engine


class Pixels(ABC):
    """A pixelisation. Two are equal if their arrays lie on the sphere in the same way."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """Of one plane."""

    @property
    @abstractmethod
    def area(self) -> NDArray[np.float64]:
        """Steradians of each pixel, broadcastable to `shape`: the quadrature weights, if there are any."""

    @property
    @abstractmethod
    def lmax(self) -> int:
        """The highest multipole that the grid can carry."""

    @abstractmethod
    def angles(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Colatitude and longitude of the pixel centres, each broadcastable to `shape`."""

    @abstractmethod
    def footprint(self, seen: NDArray[np.bool_]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The colatitudes, and roughly the longitudes, at which this plane has a True."""

    @abstractmethod
    def window(self, lmax: int, spin: int = 0) -> NDArray[np.float64]:
        """The isotropic pixel window of spin 0 or 2: averaging over pixels multiplies power by its square."""

    @abstractmethod
    def sampler(
        self, engine: Engine, lmax: int, pixel_window: bool, keep: NDArray[np.bool_] | None = None
    ) -> "Sampler":
        """Synthesis on only those rings on which the plane `keep` has a True."""

    def wrap(self, maps: ArrayLike | Tensor) -> NDArray:
        """The maps as users of this pixelisation hold them."""
        return on_host(maps)

    def check(self, shape: tuple[int, ...], what: str = "Maps") -> None:
        """Refuse arrays whose last axes are not one plane."""
        if tuple(shape[-len(self.shape) :]) != self.shape:
            raise InputError(f"{what} of shape {tuple(shape)} do not fit {self}, with planes {self.shape}.")


class Sampler(ABC):
    """Maps of a band-limited sky on some of a pixelisation's rings, and the exact adjoint.

    `shape` is that of one plane without the other rings; the rest keep their order. Alm are
    `(..., c, n_alm)` and maps `(..., c, *shape)`, with the conventions of `Transform`: (E, B) gives
    (Q, U) in the COSMO convention.
    """

    def __init__(
        self, pixels: Pixels, engine: Engine, lmax: int, starts: NDArray, keep: NDArray[np.bool_] | None
    ) -> None:
        """Ring i begins at `starts[i]` on the first axis of a plane."""
        self.pixels, self.engine, self.lmax = pixels, engine, lmax
        used = np.ones(len(starts), bool)
        if keep is not None:
            keep = on_host(keep).astype(bool, copy=False)
            pixels.check(keep.shape, "Weights")
            rows = keep.reshape(-1, pixels.shape[0], int(np.prod(pixels.shape[1:])))
            used = np.logical_or.reduceat(rows.any(axis=(0, 2)), starts)
        if not used.any():
            raise InputError("No pixel has any weight: the mask or the inverse variance is zero everywhere.")
        self.rings = np.flatnonzero(used)
        edges = np.append(starts, pixels.shape[0])[np.flatnonzero(np.diff(used, prepend=False, append=False))]
        self._runs = [slice(*run) for run in edges.reshape(-1, 2).tolist()]
        self._lengths = [run.stop - run.start for run in self._runs]
        self._axis = -len(pixels.shape)
        self.shape = (sum(self._lengths), *pixels.shape[1:])

    def take(self, maps: ArrayLike | Tensor) -> Tensor:
        """Whole maps cut to these rings, on the engine's device. The result may share their memory."""
        whole = maps if isinstance(maps, Tensor) else np.asarray(maps)
        self.pixels.check(whole.shape)
        parts = [self.engine.tensor(whole[self._index(run)]) for run in self._runs]
        return joined(parts, self._axis)

    def put(self, maps: Tensor) -> Tensor:
        """Whole maps, with zeros on the other rings."""
        self._check(maps)
        if self.shape == self.pixels.shape:
            return maps
        whole = maps.new_zeros(*maps.shape[: self._axis], *self.pixels.shape)
        for run, part in zip(self._runs, maps.split(self._lengths, self._axis), strict=True):
            whole[self._index(run)] = part
        return whole

    @property
    def area(self) -> NDArray[np.float64]:
        """Of the pixels on these rings, broadcastable to `shape`."""
        area = self.pixels.area
        return area if area.size == 1 else area[self.rings]

    @property
    def spans(self) -> list[slice]:
        """Where the runs of these rings lie in a flattened whole plane."""
        row = math.prod(self.shape[1:])
        return [slice(run.start * row, run.stop * row) for run in self._runs]

    @abstractmethod
    def synthesis(self, alm: Tensor, spin: int = 0) -> Tensor:
        """The maps of these coefficients, through the pixel window if that was asked for."""

    @abstractmethod
    def adjoint(self, maps: Tensor, spin: int = 0) -> Tensor:
        """The adjoint of `synthesis`, for the plain sum over pixels and `alm.dot`."""

    def without_stripes(self, maps: Tensor, kx: float, ky: float) -> Tensor:
        """The orthogonal projection that removes the Fourier modes with |l_x| < kx or |l_y| < ky."""
        raise InputError(f"Fourier stripes can be removed only from CAR maps, not from {self.pixels}.")

    def _index(self, run: slice) -> tuple:
        return (..., run, *[slice(None)] * (len(self.shape) - 1))

    def _check(self, maps: Tensor) -> None:
        if tuple(maps.shape[self._axis :]) != self.shape:
            raise InputError(f"Maps on these rings have planes {self.shape}, not shape {tuple(maps.shape)}.")


def on_host(values: ArrayLike | Tensor) -> NDArray:
    return values.numpy(force=True) if isinstance(values, Tensor) else np.asarray(values)


def joined(parts: list[Tensor], axis: int) -> Tensor:
    """`torch.cat` that does not copy a single part."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)


def check_window_spin(spin: int) -> None:
    if spin not in (0, 2):
        raise InputError(f"Pixel windows are defined for spins 0 and 2, not {spin}.")
