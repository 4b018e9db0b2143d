"""Seeded wide and deep surveys on HEALPix, with holes and uneven depth, for the scripts beside this file."""

import healpy as hp
import numpy as np

import torchlens as tl
from torchlens.sphere.patch import Patch

# Sources in a square degree of the real sky, and the radius to which they are cut, in arcmin.
SOURCES, RADIUS = 0.3, 5.0


def wide(theta, phi, random):
    """About 40% of the sky: a band of declination less the Galaxy, four times deeper in some places."""
    south, north = np.radians(np.array([150, 70]) + random.uniform(-4, 4, 2))
    galactic = np.cos(theta) * np.cos(1.1) + np.sin(theta) * np.sin(1.1) * np.cos(phi - random.uniform(0, 6))
    mask = (theta < south) & (theta > north) & (np.abs(galactic) > 0.3 + 0.05 * np.sin(7 * phi))
    return mask, 1 + 0.6 * np.sin(3 * phi + random.uniform(0, 6)) * np.cos(5 * theta)


def deep(theta, phi, random):
    """About 4% of the sky: 100 by 28 degrees near declination -56, five times shallower at its corners."""
    centre, (height, width) = np.radians(146 + random.uniform(-3, 3)), random.uniform(0.95, 1.05, 2)
    y = (theta - centre) / np.radians(14 * height)
    x = ((phi - random.uniform(0, 6)) % (2 * np.pi) - np.pi) / np.radians(50 * width)
    return np.maximum(abs(x), abs(y)) < 1, 1.6 * np.exp(-0.8 * np.minimum(x**2 + y**2, 2))


def crowded(theta, phi, random):
    """A strip along the equator, whose copies are as close as they may be on a sky shrunk by 8."""
    mask = (abs(theta - np.pi / 2) < 0.2) & ((phi - random.uniform(0, 6)) % (2 * np.pi) < np.radians(95.5))
    return mask, np.ones_like(theta)


FOOTPRINTS = {"wide": wide, "deep": deep, "crowded": crowded}


def survey(name, shrink, seed=0, preset="s4-p", **changes):
    """The theory and the experiment, on maps without a pixel window. `changes` are of the real sky."""
    experiment = tl.Experiment.preset(preset, pixel_window=False, **changes).shrunk(shrink)
    pixels, random = tl.Healpix(2 ** int(np.ceil(np.log2(experiment.lmax / 2)))), np.random.default_rng(seed)
    mask, depth = FOOTPRINTS[name](*(angle.astype(np.float32) for angle in pixels.angles()), random)
    for direction in random.normal(size=(int(41253 * SOURCES / shrink**2), 3)):
        centre = direction / np.linalg.norm(direction)
        mask[hp.query_disc(pixels.nside, centre, np.radians(RADIUS * shrink / 60))] = False
    depth *= mask / depth[mask].mean()
    ivar = np.multiply.outer(pixels.area[0] / experiment.white_power(), depth).astype(np.float32)
    return tl.Theory.planck2018().shrunk(shrink), experiment.replace(ivar=ivar if len(ivar) == 3 else ivar[0])


def on_car(experiment):
    """The ivar of a HEALPix field, moved in longitude onto a CAR map of 2' pixels that just holds it."""
    from pixell import enmap

    patch, step = Patch.around(*experiment.coverage.footprint, 0.0), np.radians(2 * experiment.shrink / 60)
    declinations = np.pi / 2 - np.array([patch.zone.south, patch.zone.north])
    band = enmap.band_geometry(declinations, res=step, variant="fejer1")
    pixels = tl.Car(*enmap.slice_geometry(*band, np.s_[:, : int(patch.width / step)]))
    theta, phi = np.meshgrid(pixels.theta, patch.west + step * np.arange(pixels.nx), indexing="ij")
    nearest = hp.ang2pix(experiment.pixels.nside, theta, phi)
    return pixels.wrap((experiment.ivar[nearest] * pixels.area / experiment.pixels.area).astype(np.float32))


def on_observed_pixels(alm, experiment):
    """The values of a scalar field there."""
    nside = experiment.pixels.nside
    return hp.alm2map(np.asarray(alm.cpu(), complex), nside)[experiment.coverage.mask > 0]


def distances(a, b, curvature, experiment, edges=(2, 200, 500, 1000)):
    """Between two potentials on the observed pixels, in posterior standard deviations, in bands of kL."""
    ell, found = np.arange(len(curvature)), []
    band = np.where(ell < 2, 0, np.digitize(experiment.shrink * ell, edges))
    for index in np.unique(band[band > 0]):
        values = on_observed_pixels(tl.sphere.almxfl(a - b, np.sqrt(curvature) * (band == index)), experiment)
        found.append(float(np.sqrt(4 * np.pi * np.mean(values**2) / (2 * ell[band == index] + 1).sum())))
    return found
