"""Masks and weights brought from their own grid to that of the splits."""

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from torchlens.errors import InputError
from torchlens.io.formats import chunks
from torchlens.sphere.pixels import Car, Healpix, Pixels
from torchlens.sphere.pixels.car import TOLERANCE


def cut(planes: NDArray, source: Pixels, target: Pixels) -> NDArray:
    """Planes on another cut of the same CAR pixels, in any direction; zero outside the source."""
    if isinstance(source, Car) and isinstance(target, Car):
        rows, columns = _overlaps(source, target)
        same_size = source.nphi == target.nphi and np.isclose(abs(source.dtheta), abs(target.dtheta))
        if same_size and all(np.diff(matrix.indptr).max() == 1 for matrix in (rows, columns)):
            return np.stack([_apply(plane, rows, columns) for plane in planes])
    raise InputError(f"Weights must be on the splits' pixels, {target}, but these are on {source}.")


def resample_mask(mask: NDArray, source: Pixels, target: Pixels) -> NDArray:
    """A binary mask keeps the pixels that it covers entirely. An apodised one is averaged or interpolated."""
    binary = bool(((mask == 0) | (mask == 1)).all())
    if isinstance(source, Car) and isinstance(target, Car):
        mean = _apply(mask, *_overlaps(source, target))
        if binary:
            return (mean > 1 - 1e-5).astype(mask.dtype)
        return np.minimum(_apply(mask, *_overlaps(source, target, interpolate=True)), 1) * (mean > 0)
    if isinstance(source, Healpix) and isinstance(target, Healpix):
        coarse, fine = sorted([source.nside, target.nside])
        if fine % coarse == 0:
            return _resample_healpix(mask, source.nside, target.nside, binary)
    raise InputError(f"A mask on {source} does not fit splits on {target}. Reproject it to their pixels.")


def _resample_healpix(mask: NDArray, old: int, new: int, binary: bool) -> NDArray:
    import healpy

    out = np.empty(12 * new**2, mask.dtype)
    for face in range(12):
        source, target = (healpy.xyf2pix(nside, *np.ogrid[:nside, :nside], face) for nside in (old, new))
        if old > new:
            blocks = mask[source].reshape(new, old // new, new, old // new)
            out[target] = blocks.min((1, 3)) if binary else blocks.mean((1, 3))
            continue
        values = mask[source].repeat(new // old, 0).repeat(new // old, 1)
        if not binary:  # steps at the old pixels' edges would leak power to high l
            kept = values > 0
            values[kept] = healpy.get_interp_val(mask, *healpy.pix2ang(new, target[kept]))
        out[target] = values
    return out


def _apply(plane: NDArray, rows: scipy.sparse.csr_array, columns: scipy.sparse.csr_array) -> NDArray:
    rows, columns = rows.astype(plane.dtype), columns.astype(plane.dtype)
    out = np.empty((rows.shape[0], columns.shape[0]), plane.dtype)
    for part in chunks(out):
        out[part] = (columns @ (rows[part] @ plane).T).T
    return out


def _overlaps(
    source: Car, target: Car, interpolate: bool = False
) -> tuple[scipy.sparse.csr_array, scipy.sparse.csr_array]:
    """The share of each target row that each source row covers, and the same for columns.

    Widening a finer target to the source's size makes that a linear interpolation.
    """
    height, width = (
        max(abs(ratio), interpolate) for ratio in (target.dtheta / source.dtheta, target.dphi / source.dphi)
    )
    edges = np.clip(target.theta + np.array([[-0.5], [0.5]]) * height * abs(source.dtheta), 0, np.pi)
    y = np.sort((edges - source.theta0) / source.dtheta, axis=0)
    x = (target.angles()[1] - source.phi0) / source.dphi + np.array([[-0.5], [0.5]]) * width
    return _shares(y, source.ny, None), _shares(x, source.nx, source.nphi)


def _shares(intervals: NDArray, size: int, period: int | None) -> scipy.sparse.csr_array:
    """Intervals, `(2, n)`, against cells of width one centred on 0 to size - 1."""
    start, stop = intervals[..., None] + 0.5
    cells = np.floor(start).astype(int) + np.arange(int((stop - start).max()) + 2)
    shares = np.minimum(stop, cells + 1) - np.maximum(start, cells)
    shares[shares < TOLERANCE * np.minimum(stop - start, 1)] = 0
    shares /= shares.sum(1, keepdims=True)
    cells = cells if period is None else cells % period
    inside = (shares > 0) & (cells >= 0) & (cells < size)
    return scipy.sparse.csr_array((shares[inside], (inside.nonzero()[0], cells[inside])), (len(cells), size))
