"""Harmonic coefficients in healpy's order: m >= 0, m-major, lmax inclusive, on the last axis.

A sky that repeats K times in longitude has only every K-th order m. Its alm leave out the others, and are
tensors of a type that knows K. Users see only plain tensors, with every order.
"""

import math
from functools import cache, lru_cache
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from torchlens.errors import InputError

Orders = TypeVar("Orders", Tensor, NDArray)
NUMPY_TYPES = {torch.complex64: np.complex64, torch.complex128: np.complex128}


@cache
def _kind(repeats: int) -> type[Tensor]:
    """torch gives the result of every operation the type of its arguments, and refuses to mix two."""
    return Tensor if repeats == 1 else type(f"Repeating{repeats}", (Tensor,), {"repeats": repeats})


def repeating(values: Tensor, repeats: int) -> Tensor:
    """The same memory, as the alm of a sky that repeats so many times. With 1 it is a plain tensor."""
    return values if repeats_of(values) == repeats else values.as_subclass(_kind(repeats))


def repeats_of(alm: Tensor) -> int:
    return getattr(alm, "repeats", 1)


def n_alm(lmax: int, repeats: int = 1) -> int:
    count = lmax // repeats + 1
    return count * (lmax + 1) - repeats * count * (count - 1) // 2


def lmax_of(alm: Tensor) -> int:
    size, repeats = alm.shape[-1] if alm.ndim else 0, repeats_of(alm)
    count = (math.isqrt(8 * repeats * size + (repeats - 2) ** 2) + repeats - 2) // (2 * repeats)  # of orders
    lmax = (size + repeats * count * (count - 1) // 2) // max(count, 1) - 1
    if lmax < 0 or n_alm(lmax, repeats) != size:
        raise InputError(f"{size} coefficients are not a healpy alm with mmax = lmax.")
    return lmax


def order_start(m: Orders, lmax: int, repeats: int = 1) -> Orders:
    """Where (l = 0, m) would be stored."""
    return m // repeats * (2 * lmax + 2 - repeats - m) // 2


def orders(lmax: int, device: torch.device, repeats: int = 1) -> Tensor:
    """The m of every coefficient."""
    m = torch.arange(0, lmax + 1, repeats, device=device, dtype=torch.int32)
    return m.repeat_interleave(lmax + 1 - m, output_size=n_alm(lmax, repeats))


@lru_cache(maxsize=16)
def degrees(lmax: int, device: torch.device, repeats: int = 1) -> Tensor:
    """The l of every coefficient."""
    starts = order_start(orders(lmax, device, repeats).long(), lmax, repeats)
    return (torch.arange(len(starts), device=device) - starts).int()


@lru_cache(maxsize=16)
def _positions(part: tuple[int, int], within: tuple[int, int], device: torch.device) -> Tensor:
    """Where the coefficients of one alm lie in a larger one. Each is given by its lmax and its repeats."""
    lmax, repeats = part
    return (order_start(orders(lmax, device, repeats).long(), *within) + degrees(lmax, device, repeats)).int()


def expand(fl: ArrayLike | Tensor, like: Tensor) -> Tensor:
    """A function of l, `(..., n_l)`, at each coefficient of `like`; zero past its end."""
    lmax, device = lmax_of(like), like.device
    values = fl if isinstance(fl, Tensor) else torch.tensor(fl)
    # A blocking upload would wait for all the work queued on a card.
    values = values.to(device, like.dtype.to_real(), non_blocking=device.type == "cuda")[..., : lmax + 1]
    values = torch.nn.functional.pad(values, (0, lmax + 1 - values.shape[-1]))
    ell = degrees(lmax, device, repeats_of(like))
    rows = [row.index_select(0, ell) for row in values.reshape(-1, lmax + 1)]
    return (rows[0] if len(rows) == 1 else torch.stack(rows)).view(*values.shape[:-1], -1)


def almxfl(alm: Tensor, fl: ArrayLike | Tensor) -> Tensor:
    """Multiply by a function of l, whose leading axes broadcast against those of alm."""
    return alm * expand(fl, alm)


def zeros(like: Tensor, batch: tuple[int, ...], lmax: int) -> Tensor:
    """Alm of the same kind as `like`, with other leading axes and another band limit."""
    shape = *batch, n_alm(lmax, repeats_of(like))
    if like.device.type != "cpu" or like.dtype not in NUMPY_TYPES:
        return like.new_zeros(shape)
    # NumPy asks for huge pages, which fault in several times faster than torch's.
    return repeating(torch.from_numpy(np.zeros(shape, NUMPY_TYPES[like.dtype])), repeats_of(like))


def resize(alm: Tensor, lmax: int) -> Tensor:
    """Truncate, or pad with zeros. Returns alm itself if it has that lmax."""
    old, repeats = lmax_of(alm), repeats_of(alm)
    if old == lmax:
        return alm
    index = _positions((min(old, lmax), repeats), (max(old, lmax), repeats), alm.device)
    if lmax < old:
        return alm[..., index]
    out = zeros(alm, alm.shape[:-1], lmax)
    out[..., index] = alm
    return out


def repeated(alm: Tensor, repeats: int) -> Tensor:
    """The sum of so many copies of a whole sky, turned by equal steps of longitude."""
    if repeats == 1:
        return alm
    lmax = lmax_of(alm)
    return repeating(alm[..., _positions((lmax, repeats), (lmax, 1), alm.device)].mul_(repeats), repeats)


def with_all_orders(alm: Tensor) -> Tensor:
    """The same sky, repeating or not, as a healpy alm."""
    lmax, repeats = lmax_of(alm), repeats_of(alm)
    if repeats == 1:
        return alm
    plain = repeating(alm, 1)
    out = zeros(plain, alm.shape[:-1], lmax)
    out[..., _positions((lmax, repeats), (lmax, 1), alm.device)] = plain
    return out


def scale_pairs(alm: Tensor, factor: float) -> Tensor:
    """Multiply the coefficients with m > 0, each of which stands for the pair m and -m."""
    scaled = alm * factor
    zonal = slice(lmax_of(alm) + 1)
    scaled[..., zonal] = alm[..., zonal]
    return scaled


def _products(a: Tensor, b: Tensor) -> Tensor:
    """Re(a conj(b)), with m > 0 counted twice."""
    products = torch.addcmul(a.real * b.real, a.imag, b.imag)
    products[..., lmax_of(a) + 1 :] *= 2
    return repeating(products, 1)


def dot(a: Tensor, b: Tensor) -> Tensor:
    """The inner product sum_l (2l+1) C_l^ab along the last axis, in float64."""
    return _products(a, b).sum(-1, dtype=torch.float64) / repeats_of(a)


def spectrum(a: Tensor, b: Tensor | None = None) -> Tensor:
    """The cross-spectrum C_l^ab, or the power of a, in float64. Of a repeating sky, one copy counts."""
    lmax, repeats = lmax_of(a), repeats_of(a)
    a = a.to(torch.complex128)  # squares of a potential underflow float32
    products = _products(a, a if b is None else b.to(a.dtype))
    total = products.new_zeros(*products.shape[:-1], lmax + 1)
    total.index_add_(-1, degrees(lmax, a.device, repeats), products)
    return total / (repeats * (2 * torch.arange(lmax + 1, device=a.device) + 1))
