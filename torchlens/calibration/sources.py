"""Bright compact features in the filtered maps, whose four-point function would be taken for lensing."""

import numpy as np
import torch
from torch import Tensor

from torchlens.calibration.bands import effective_sky
from torchlens.model.noise import Noise
from torchlens.sphere import almxfl

# A Gaussian sky has next to no peak of this many times its rms.
BRIGHT = 6.0
# The local rms is that over this many resolution elements on a side.
NEIGHBOURHOOD = 12


def bright_peaks(noise: Noise, halves: Tensor, spin: int) -> tuple[float, float]:
    """The highest peak over the rms, and the kurtosis of all bright ones over its Gaussian error.

    `halves` is one field of the inverse-variance-filtered co-adds of two halves of the splits. That filter
    is the matched one for sources. A peak must show in both halves, since cross-only ignores it otherwise.
    """
    engine, lmax = noise.engine, noise.lmax
    grid, low = engine.lensing_grid(5 * lmax // 4), max(2 * lmax // NEIGHBOURHOOD, 2)
    rings, coarse = engine.rings(grid, lmax), engine.rings(grid, low, weighted=True)

    def integral(values: Tensor) -> float:
        return float(coarse.adjoint(values)[0, 0].real) / np.sqrt(4 * np.pi) / engine.patch.repeats

    first, second = (rings.synthesis(half, spin) for half in halves / halves.abs().max())
    whole = (first + second).square_().mean(0, keepdim=True).div_(4)
    common = first.mul_(second).sum(0, keepdim=True)
    del first, second
    taper = np.exp(-4 * (np.arange(low + 1) / low) ** 2)
    local = engine.rings(grid, low).synthesis(almxfl(coarse.adjoint(whole), taper))
    fraction = effective_sky(noise)
    # Near an edge the local mean is diluted, and a source raises its own, so it is never under the mean.
    heights = common.div_(local.clamp_(min=integral(whole) / fraction))
    # The modulus of Q and U has a longer tail than one Gaussian.
    bright = torch.where(heights > BRIGHT**2 + 2 * spin, heights**2, 0)
    return float(heights.max().sqrt()), integral(bright) / np.sqrt(24 * fraction) * lmax
