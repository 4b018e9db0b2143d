"""The uneven depth of a satellite that scans as Planck did."""

import numpy as np
from numpy.typing import NDArray

from torchlens.errors import InputError
from torchlens.model.experiment import Experiment
from torchlens.sphere.pixels import Pixels

# The line of sight circles a spin axis, which follows the Sun round the ecliptic and nods about it.
OPENING, NOD = np.radians(85.0), np.radians(7.5)
# The north ecliptic pole in Galactic colatitude and longitude.
POLE = np.radians([60.19, 96.38])
FOCAL_PLANE = np.radians(1.5)


def scan_ivar(experiment: Experiment, pixels: Pixels) -> NDArray:
    """An `ivar` in Galactic coordinates, deepest at the ecliptic poles, with the experiment's mean depth."""
    if experiment.ivar is not None:
        raise InputError("This experiment has an ivar already.")
    theta, phi = pixels.angles()
    height = np.cos(theta) * np.cos(POLE[0]) + np.sin(theta) * np.sin(POLE[0]) * np.cos(phi - POLE[1])
    hits = np.interp(np.arcsin(np.clip(height, -1, 1)), *_hits_by_latitude())
    depth = np.broadcast_to(hits * pixels.area, pixels.shape)
    depth = depth * np.broadcast_to(pixels.area, pixels.shape).sum() / depth.sum()
    planes = np.multiply.outer(1 / experiment.white_power(), depth).astype(np.float32)
    return pixels.wrap(planes if experiment.fields == "TP" else planes[0])


def _hits_by_latitude() -> tuple[NDArray, NDArray]:
    """Over many years the pattern depends on ecliptic latitude alone."""
    spin, nod, detector = np.meshgrid(
        np.linspace(0, np.pi, 2000), np.linspace(-np.pi / 2, np.pi / 2, 101), np.linspace(-1, 1, 7)
    )
    tilt, opening = NOD * np.sin(nod), OPENING + FOCAL_PLANE * detector
    height = np.cos(opening) * np.sin(tilt) + np.sin(opening) * np.cos(tilt) * np.cos(spin)
    edges = np.radians(np.linspace(-90, 90, 91))
    counts = np.histogram(np.arcsin(height), edges)[0]
    return (edges[1:] + edges[:-1]) / 2, counts / np.diff(np.sin(edges))
