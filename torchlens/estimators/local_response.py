"""How much of an estimate a mask and an uneven depth leave, taking the sky as patches of even depth."""

import numpy as np
from numpy.typing import NDArray

from torchlens.estimators.posterior import Posterior
from torchlens.estimators.response import reciprocal
from torchlens.model.coverage import Coverage

# Depths are grouped in this many levels, down to this share of the deepest.
LEVELS, SHALLOWEST = 8, 1e-3


def sky_moments(posterior: Posterior, iterative: bool) -> NDArray:
    """The mean over the sphere of the local response over the fiducial one, and of its square: `(2, L)`.

    They divide a cross-spectrum with the true potential, and a power spectrum. With the isotropic filter
    they are the means of mask^2 and mask^4.
    """
    noise, coverage = posterior.noise, posterior.noise.coverage
    if coverage is None:
        return np.ones((2, posterior.lmax_phi + 1))
    if not noise.experiment.pixel_filter:
        area = np.broadcast_to(coverage.pixels.area, coverage.mask.shape) / (4 * np.pi)
        return np.outer([np.sum(area * coverage.mask**n) for n in (2, 4)], np.ones(posterior.lmax_phi + 1))
    area, _, depth = _observed(coverage)
    areas, local = _levels(posterior, depth, area, iterative, posterior.settings.curl)
    return np.array([areas @ local**n for n in (1, 2)])


def mean_response(posterior: Posterior, curl: bool) -> NDArray:
    """The response of a MAP to the observed potential, over that of a whole sky at the mean depth.

    The observed potential is the true one times the mask, or times its square under the isotropic filter.
    """
    noise, coverage = posterior.noise, posterior.noise.coverage
    if coverage is None or coverage.uniform:
        return np.ones(posterior.lmax_phi + 1)
    area, mask, depth = _observed(coverage)
    if noise.experiment.pixel_filter:
        areas, local = _levels(posterior, depth, area * mask, True, curl)
        return areas @ local / (area @ mask**2)
    # The mask scales the data, and so the gradient and the curvature by its square.
    areas, squares = _grouped(mask**2, area * mask**2)
    weight, squares = posterior.wiener_weights(curl)[0], squares[:, None]
    return areas @ (squares / (1 - weight + weight * squares)) / (area @ mask**4)


def _observed(coverage: Coverage) -> tuple[NDArray, NDArray, NDArray]:
    """Of each observed pixel: its share of the sphere, its mask, and its weight over the mean one."""
    area = np.broadcast_to(coverage.pixels.area, coverage.mask.shape) / (4 * np.pi)
    seen = (coverage.mask > 0) & (area > 0)
    area, mask = area[seen], coverage.mask[seen].astype(float)
    if coverage.ivar is None:
        return area, mask, mask
    depth = mask * coverage.ivar[-1][seen] / area
    return area, mask, depth * (area @ mask) / (area @ depth)


def _levels(
    posterior: Posterior, depth: NDArray, area: NDArray, iterative: bool, curl: bool
) -> tuple[NDArray, NDArray]:
    """The area at each level of depth, and the response there over the fiducial one: `(levels, L)`."""
    areas, depths = _grouped(depth, area)
    fiducial = reciprocal(_response(posterior, None, iterative, curl))
    return areas, np.array([_response(posterior, one, iterative, curl) * fiducial for one in depths])


def _grouped(depth: NDArray, area: NDArray) -> tuple[NDArray, NDArray]:
    """The area and the mean depth of each level that has pixels."""
    deepest = np.percentile(depth, 99)
    level = np.digitize(
        depth, np.geomspace(max(depth.min(), SHALLOWEST * deepest), deepest, LEVELS + 1)[1:-1]
    )
    areas, totals = np.bincount(level, area), np.bincount(level, area * depth)
    return areas[areas > 0], totals[areas > 0] / areas[areas > 0]


def _response(posterior: Posterior, depth: float | None, iterative: bool, curl: bool) -> NDArray:
    """R_L of the QE, or W_L of the MAP: the fiducial one, or where pixels have `depth` times their weight."""
    noise = posterior.noise
    gain = None if depth is None else noise.assumed / (noise.assumed + noise.white * (1 / depth - 1))
    delensing = posterior.delensing(curl, gain)
    return (delensing.weight(delensing.steps(cross=False)[-1]) if iterative else delensing.start.response)[0]
