"""Whether a mask is smooth enough for a MAP whose filter does not know of it."""

import numpy as np

from torchlens.errors import InputError
from torchlens.model.experiment import ARCMIN
from torchlens.model.noise import Noise
from torchlens.model.theory import Theory
from torchlens.sphere import spectrum

# The taper must span this many radians of phase at lmax, and may leak E into B by this chi^2 per mode.
RESOLVED, LEAKAGE = 6.0, 0.8


def require_apodised(noise: Noise, theory: Theory) -> None:
    """The MAP would explain whatever the edge leaks by a deflection, and end up worse than the QE."""
    if noise.experiment.pixel_filter or noise.sky_fraction > 1 - 1e-6:
        return
    ell, mask = np.arange(noise.lmax + 1), noise.mask
    power = spectrum(noise.sampler.adjoint((mask * noise.area)[None])[0]).cpu().numpy()
    # Both integrals are those of a linear ramp of this width.
    taper = float((mask * (1 - mask) * noise.area).sum())
    width = np.sqrt(6 * max(taper, 0) / ((2 * ell + 1) * ell * (ell + 1) @ power))
    needed = RESOLVED / noise.lmax
    if "b" in noise.components:
        leaked = 4 * theory.lensed["ee"][ell] * noise.inverse_power[-1] @ (1 / np.maximum(ell, 1))
        needed = max(needed, np.sqrt(leaked / LEAKAGE) / noise.lmax)
    if width < needed:
        raise InputError(
            f"The mask tapers over about {width / ARCMIN:.0f} arcmin, and a MAP with filter = 'isotropic' "
            f"needs {needed / ARCMIN:.0f}. Use filter = 'pixel', a wider apodisation, or only the QE."
        )
