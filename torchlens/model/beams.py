"""Bringing splits with their own beams to the co-add's, so that all hold the same signal."""

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from torchlens.model.fields import Lensing
from torchlens.model.noise import PixelNoise
from torchlens.model.wiener import SkySystem, WienerFilter
from torchlens.sphere import almxfl

INPAINTING_TOLERANCE = 0.05


def on_common_beam(
    split: ArrayLike | Tensor, weighted: Tensor, beam: NDArray, wiener: WienerFilter
) -> Tensor:
    """`N^-1 d` as it would be with the common beam, for a split with `beam` that reduces to `weighted`."""
    noise = wiener.noise
    change = noise.used * (noise.transfer / np.where(noise.used, beam, 1) - 1)
    if not isinstance(noise, PixelNoise):
        return weighted + almxfl(weighted, change)
    # Smoothing would carry the mask's sharp edge into the data, so the split's own sky fills the mask first.
    identity = Lensing(noise.engine, noise.components, noise.lmax, noise.lmax, noise.lmax, None)
    system = SkySystem(wiener, identity)
    state = system.solve(weighted[None], INPAINTING_TOLERANCE, None).state
    assert state is not None
    sky = system.observed(state)
    rest = torch.where(noise.mask > 0, noise.cleaned(split) - noise.synthesis(sky), 0)
    sky += almxfl(noise.adjoint(rest * noise.area), noise.window**-2)
    return weighted + noise.weigh(almxfl(sky, change))[0]
