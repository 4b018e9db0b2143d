"""How much of an estimate a mask and an uneven depth leave, taking the sky as patches of even depth."""

import numpy as np
from numpy.typing import NDArray

from torchlens.estimators.posterior import Posterior
from torchlens.estimators.response import reciprocal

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
    area = np.broadcast_to(coverage.pixels.area, coverage.mask.shape) / (4 * np.pi)
    if not noise.experiment.pixel_filter:
        return np.outer([np.sum(area * coverage.mask**n) for n in (2, 4)], np.ones(posterior.lmax_phi + 1))

    seen = (coverage.mask > 0) & (area > 0)
    area, depth = area[seen], coverage.mask[seen].astype(float)
    if coverage.ivar is not None:
        ivar = coverage.ivar[-1][seen] / area
        depth *= ivar * (area @ depth) / (area @ (ivar * depth))
    deepest = np.percentile(depth, 99)
    level = np.digitize(
        depth, np.geomspace(max(depth.min(), SHALLOWEST * deepest), deepest, LEVELS + 1)[1:-1]
    )
    areas, totals = np.bincount(level, area), np.bincount(level, area * depth)
    fiducial = reciprocal(_response(posterior, 1.0, iterative))
    local = [_response(posterior, d, iterative) * fiducial for d in totals[areas > 0] / areas[areas > 0]]
    return np.array([areas[areas > 0] @ np.array(local) ** n for n in (1, 2)])


def _response(posterior: Posterior, depth: float, iterative: bool) -> NDArray:
    """R_L of the QE, or W_L of the MAP, where the pixels have `depth` times their mean weight."""
    noise = posterior.noise
    delensing = posterior.delensing(
        posterior.settings.curl, noise.assumed / (noise.assumed + noise.white * (1 / depth - 1))
    )
    return (delensing.weight(delensing.steps(cross=False)[-1]) if iterative else delensing.start.response)[0]
