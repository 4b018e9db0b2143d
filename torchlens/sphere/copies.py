"""Between a whole sky and the repeating one that agrees with it on a patch."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from torchlens.sphere.alm import almxfl, lmax_of, repeated, repeats_of
from torchlens.sphere.engines.base import Engine
from torchlens.sphere.grid import Grid
from torchlens.sphere.patch import OUTSKIRTS, Patch

# Of the grid, for the band limit that the window adds.
OVERSAMPLING = 1.05


def one_copy(engine: Engine, alm: Tensor) -> Tensor:
    """Healpy alm of scalar fields, `(..., n_alm)`, kept on the engine's patch and faded out around it.

    On a patch that does not repeat they are returned as they are.
    """
    patch, lmax = engine.patch, lmax_of(alm)
    if patch.repeats == 1:
        return alm
    around = engine.on(Patch(patch.zone.widened(OUTSKIRTS, 0.0)))
    grid = around.lensing_grid(int(OVERSAMPLING * lmax) + 8)
    maps = (around if repeats_of(alm) == 1 else engine).rings(grid, lmax).synthesis(alm[..., None, :])
    maps *= _window(engine.whole, patch, grid)
    return around.rings(grid, lmax, weighted=True).adjoint(maps)[..., 0, :]


def one_potential(engine: Engine, alm: Tensor) -> Tensor:
    """`one_copy` of estimated potentials. It is their convergence that vanishes away from the data."""
    if engine.patch.repeats == 1:
        return alm
    big_l = np.arange(lmax_of(alm) + 1.0)
    laplacian = np.maximum(big_l * (big_l + 1), 1)
    kept = big_l > 1
    return almxfl(one_copy(engine, almxfl(alm, kept * laplacian)), kept / laplacian)


def copied(engine: Engine, alm: Tensor) -> Tensor:
    """The repeating scalar fields that equal these whole ones on the engine's patch."""
    return repeated(one_copy(engine, alm), engine.patch.repeats)


@lru_cache(maxsize=2)
def _window(engine: Engine, patch: Patch, grid: Grid) -> Tensor:
    """At the pixels of a lensing grid, whose rings all start at longitude 0."""
    along = {n: patch.along(2 * np.pi / n * np.arange(n)).astype(np.float32) for n in set(grid.nphi)}
    across = patch.across(grid.theta).astype(np.float32)
    rings = [factor * along[n] for factor, n in zip(across, grid.nphi, strict=True)]
    return torch.from_numpy(np.concatenate(rings)).to(engine.device)
