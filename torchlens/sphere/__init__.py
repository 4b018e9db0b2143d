"""Spin transforms and exact deflection on the sphere, batched, each with its adjoint."""

import torch
from numpy.typing import ArrayLike
from torch import Tensor

import torchlens.source  # noqa: F401 (its digest must be of the code as it is loaded)
from torchlens.errors import InputError
from torchlens.sphere.alm import almxfl, dot, lmax_of, n_alm, resize, spectrum
from torchlens.sphere.autograd import keeping_graphs
from torchlens.sphere.engines import Engine, get_engine
from torchlens.sphere.grid import Grid
from torchlens.sphere.transform import Transform

__all__ = [
    "Engine",
    "Grid",
    "Transform",
    "almxfl",
    "deflection",
    "dot",
    "get_engine",
    "lmax_of",
    "n_alm",
    "resize",
    "rings",
    "spectrum",
]


def rings(
    grid: Grid,
    lmax: int,
    *,
    weighted: bool = False,
    device: str | torch.device | None = None,
    engine: str | None = None,
    precision: str = "single",
) -> Transform:
    """Synthesis on a grid; if `weighted`, times the quadrature weights, so the adjoint is analysis."""
    return get_engine(device, engine, precision).rings(grid, checked_lmax(lmax), weighted)


def deflection(
    grid: Grid,
    lmax: int,
    phi: ArrayLike | Tensor,
    curl: ArrayLike | Tensor | None = None,
    *,
    device: str | torch.device | None = None,
    engine: str | None = None,
    precision: str = "single",
) -> Transform:
    """Synthesis at the grid's points deflected by a lensing potential, planned once for many calls."""
    chosen = get_engine(device, engine, precision)
    return chosen.deflection(grid, checked_lmax(lmax), *checked_potentials(chosen, phi, curl))


@keeping_graphs()
def checked_potentials(
    engine: Engine, phi: ArrayLike | Tensor, curl: ArrayLike | Tensor | None = None
) -> list[Tensor]:
    """phi, and the curl if there is one, on the engine and with their graphs."""
    potentials = [engine.tensor(alm, complex=True) for alm in (phi, curl) if alm is not None]
    if any(alm.shape != potentials[0].shape or alm.ndim != 1 for alm in potentials):
        raise InputError("phi and curl must each be one alm, of the same length.")
    if not all(alm.isfinite().all() for alm in potentials):
        raise InputError("The potential has NaN or infinite coefficients.")
    return potentials


def checked_lmax(lmax: int) -> int:
    if lmax < 4 or lmax != int(lmax):
        raise InputError(f"lmax must be an integer of at least 4, not {lmax}.")
    return int(lmax)
