"""A mean field from few simulations: most of it is the survey's own weights, filtered in L.

The estimators are local, so a stretch of the mask's edge, or of a slope in depth, has the same mean field
wherever it lies. A few numbers for each L then describe it, and all the sky's modes measure them together.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchlens.estimators.response import reciprocal
from torchlens.model.noise import Noise
from torchlens.sphere import almxfl, spectrum
from torchlens.sphere.pixels import Sampler

# Spectra are summed over this many multipoles to each side, or over this share of L if that is more.
HALF_WIDTH, HALF_SHARE = 4, 0.05


def templates(noise: Noise, sampler: Sampler) -> Tensor:
    """The alm of some functions of the mask and the depth, `(count, n_alm)`."""
    assert noise.coverage is not None
    mask, area, ivar = noise.mask, noise.area, noise.coverage.ivar
    seen = mask > 0
    depth = seen.to(mask.dtype) if ivar is None else torch.where(seen, sampler.take(ivar[-1]) / area, 0)
    depth /= depth[seen].mean()
    if noise.experiment.pixel_filter:
        planes = [seen, (mask * depth).sqrt(), mask * depth]
    else:
        planes = [mask, mask**2, torch.where(seen, mask**2 / depth, 0)]
    found = [sampler.adjoint((plane * area)[None]) for plane in planes]
    if noise.experiment.stripes is not None:  # they shear the sky along the map's axes
        found.append(sampler.adjoint(torch.stack([planes[1] * area, 0 * mask]), 2))
    return torch.cat(found)


def denoised(mean: Tensor, scatter: NDArray, templates: Tensor) -> Tensor:
    """Its fit by the templates, and the rest Wiener-filtered against the power `scatter` of its error.

    The mean should be whitened, so that the fit changes slowly with L.
    """
    gram = np.array([_summed(spectrum(templates, one).cpu().numpy()) for one in templates]).T
    inverse = np.linalg.pinv(gram, 1e-6, hermitian=True)
    fit = torch.zeros_like(mean)
    for row, out in zip(torch.atleast_2d(mean), torch.atleast_2d(fit), strict=True):
        overlaps = _summed(spectrum(templates, row).cpu().numpy())
        for template, factor in zip(templates, np.einsum("lab,bl->al", inverse, overlaps), strict=True):
            out += almxfl(template, factor)
    rest = mean - fit
    excess = _summed(spectrum(rest).cpu().numpy()) * reciprocal(_summed(scatter))
    return fit + almxfl(rest, 1 - 1 / np.maximum(excess, 1))


def _summed(spectra: NDArray) -> NDArray:
    """Over the modes near each L, from L = 2 on."""
    big_l = np.arange(spectra.shape[-1])
    half = np.maximum(HALF_WIDTH, HALF_SHARE * big_l).astype(int)
    # From the top down, since the templates' power falls by many orders.
    above = np.cumsum((spectra * (2 * big_l + 1))[..., ::-1], -1)[..., ::-1]
    above = np.concatenate([above, 0 * above[..., :1]], -1)
    first, stop = np.maximum(big_l - half, 2), np.minimum(big_l + half + 1, big_l.size)
    return (above[..., first] - above[..., stop]) * (big_l > 1)
