"""Skies inside the Fourier stripes that are cut from CAR maps."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from torchlens.model.blobs import Term
from torchlens.model.design import Design
from torchlens.model.fields import diagonal, multiply, spin_fields
from torchlens.model.noise import PixelNoise

# The share of a stripe's power that the mask and lensing scatter out of the stripes, where the data see it.
LEAK = 0.1
# The signal-to-noise ratio above which a field's stripes are worth their transforms.
WORTH_A_TERM = 30.0


def stripe_terms(noise: PixelNoise, design: Design) -> list[Term]:
    """One for each field that needs it."""
    stripes = noise.experiment.stripes
    if stripes is None:
        return []
    precision = design.observed_precision[:, : noise.lmax + 1]
    level = noise.level * (precision > 0)
    precision = np.where(precision > 0, precision, 1)
    # The variance of a mode in the stripes, less what the isotropic term gives it.
    variance = 1 / (precision + LEAK * level) - 1 / (precision + level)
    lift = design.lift @ diagonal(np.sqrt(variance) / noise.window, len(design.lift) - 1)
    return [
        _term(noise, spin, lift[:, :, part], stripes)
        for spin, part in spin_fields(noise.components)
        if (level / precision)[part].max() > WORTH_A_TERM
    ]


def _term(noise: PixelNoise, spin: int, lift: NDArray, stripes: tuple[float, float]) -> Term:
    # Times the area, the adjoint is analysis. The stripes are orthogonal without it.
    sampler, weights = noise.sampler, noise.area / noise.area.mean().sqrt()

    def term(residual: Tensor, out: Tensor) -> None:
        maps = sampler.synthesis(multiply(lift[: noise.lmax + 1].mT, residual), spin).mul_(weights)
        maps -= sampler.without_stripes(maps, *stripes)
        multiply(lift, sampler.adjoint(maps.mul_(weights), spin), out)

    return term
