"""Small skies and masks for the tests."""

import numpy as np
import torch

import torchlens as tl


def small(preset, k, **changes):
    """The shrunk theory and experiment. The changes apply to the small sky."""
    return tl.Theory.planck2018().shrunk(k), tl.Experiment.preset(preset).shrunk(k).replace(**changes)


def cap(pixels, fraction):
    """A binary mask that keeps a tilted cap."""
    theta, phi = pixels.angles()
    height = 0.8 * np.sin(theta) * np.cos(phi) + 0.6 * np.cos(theta)
    return pixels.wrap((height > 1 - 2 * fraction).astype(np.float32))


def car(resolution, variant="fejer1", band=None):
    from pixell import enmap

    step = np.radians(resolution)
    if band is None:
        return tl.Car(*enmap.fullsky_geometry(res=step, variant=variant))
    return tl.Car(*enmap.band_geometry(np.radians(band), res=step, variant=variant))


def apart(found, expected):
    """The rms difference of two potentials over the rms of the second, with equal weight for each mode."""
    difference, power = (tl.sphere.spectrum(alm.cpu())[2:] for alm in (found - expected, expected))
    modes = 2 * torch.arange(2, len(power) + 2) + 1
    return float(((modes * difference / power).sum() / modes.sum()).sqrt())


def correlation(a, b):
    """Of two convergence alm."""
    dot = tl.sphere.dot
    return float(dot(a, b) / (dot(a, a) * dot(b, b)).sqrt())


def sources(k, level):
    """C_l, on a sky shrunk by k, of sources whose D_l is `level` uK^2 at l = 3000."""
    return np.full(8000 // k, k**2 * 2 * np.pi * level / 3000**2)
