"""Harmonic coefficients in healpy's order: m >= 0, m-major, lmax inclusive, on the last axis."""

import math
from functools import lru_cache

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from torchlens.errors import InputError


def n_alm(lmax: int) -> int:
    return (lmax + 1) * (lmax + 2) // 2


def lmax_of(alm: Tensor) -> int:
    size = alm.shape[-1] if alm.ndim else 0
    lmax = (math.isqrt(8 * size + 1) - 3) // 2
    if lmax < 0 or n_alm(lmax) != size:
        raise InputError(f"{size} coefficients are not a healpy alm with mmax = lmax.")
    return lmax


def _start(m: Tensor, lmax: int) -> Tensor:
    """Where (l = 0, m) would be stored."""
    return m * (2 * lmax + 1 - m) // 2


def orders(lmax: int, device: torch.device) -> Tensor:
    """The m of every coefficient."""
    m = torch.arange(lmax + 1, device=device, dtype=torch.int32)
    return m.repeat_interleave(lmax + 1 - m, output_size=n_alm(lmax))


@lru_cache(maxsize=8)
def _positions(lmax: int, within: int, device: torch.device) -> Tensor:
    """Where the coefficients up to lmax lie in an alm that goes up to `within`."""
    return (_start(orders(lmax, device).long(), within) + degrees(lmax, device)).int()


@lru_cache(maxsize=8)
def degrees(lmax: int, device: torch.device) -> Tensor:
    """The l of every coefficient."""
    return (torch.arange(n_alm(lmax), device=device) - _start(orders(lmax, device).long(), lmax)).int()


def expand(fl: ArrayLike | Tensor, like: Tensor) -> Tensor:
    """A function of l, `(..., n_l)`, at each coefficient of `like`; zero past its end."""
    lmax = lmax_of(like)
    values = fl if isinstance(fl, Tensor) else torch.tensor(fl)
    # A blocking upload would wait for all the work queued on a card.
    values = values.to(like.device, like.real.dtype, non_blocking=like.is_cuda)[..., : lmax + 1]
    values = torch.nn.functional.pad(values, (0, lmax + 1 - values.shape[-1]))
    rows = [row.index_select(0, degrees(lmax, like.device)) for row in values.reshape(-1, lmax + 1)]
    return (
        rows[0].view(*values.shape[:-1], -1)
        if len(rows) == 1
        else torch.stack(rows).view(*values.shape[:-1], -1)
    )


def almxfl(alm: Tensor, fl: ArrayLike | Tensor) -> Tensor:
    """Multiply by a function of l, whose leading axes broadcast against those of alm."""
    return alm * expand(fl, alm)


def resize(alm: Tensor, lmax: int) -> Tensor:
    """Truncate, or pad with zeros. Returns alm itself if it has that lmax."""
    old = lmax_of(alm)
    if old == lmax:
        return alm
    index = _positions(min(old, lmax), max(old, lmax), alm.device)
    if lmax < old:
        return alm[..., index]
    out = alm.new_zeros(*alm.shape[:-1], n_alm(lmax))
    out[..., index] = alm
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
    return products


def dot(a: Tensor, b: Tensor) -> Tensor:
    """The inner product sum_l (2l+1) C_l^ab along the last axis, in float64."""
    return _products(a, b).sum(-1, dtype=torch.float64)


def spectrum(a: Tensor, b: Tensor | None = None) -> Tensor:
    """The cross-spectrum C_l^ab, or the power of a, in float64."""
    lmax = lmax_of(a)
    a = a.to(torch.complex128)  # squares of a potential underflow float32
    products = _products(a, a if b is None else b.to(a.dtype))
    total = products.new_zeros(*products.shape[:-1], lmax + 1)
    total.index_add_(-1, degrees(lmax, a.device), products)
    return total / (2 * torch.arange(lmax + 1, device=a.device) + 1)
