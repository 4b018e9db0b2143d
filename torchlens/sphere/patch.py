"""The part of the sphere that holds a survey, so that the cost of a transform follows its area.

Two things are left out. Rings far from the survey are not computed. And a survey that spans less than half
of the longitudes is taken to repeat K times round the pole, with a gap between the copies. Such a sky has
only every K-th order m, and its maps need only one wedge of each ring.
"""

import math
from dataclasses import dataclass, replace
from functools import lru_cache

import ducc0
import numpy as np
from numpy.typing import NDArray
from scipy.special import erf

from torchlens.sphere.grid import Grid

TURN = 2 * np.pi
# A grid keeps its full weight for this many radians of phase at its band limit beyond the survey, and
# loses it over as many again.
PAD = 50.0
# The window of a zone falls over this many widths of its Gaussian edge, and adds this many inverse widths
# to the band limit.
FALL, SPREAD = 10.0, 4.0
# The rings of a zone are worth choosing if they are less than this share of all.
WORTH_A_ZONE = 0.9
# One copy of a repeating sky fades out across the gaps, and within this angle to the north and the south.
OUTSKIRTS = 0.25
# The share of a gap that is left untouched on each side.
FLAT = 0.15


def _rise(x: NDArray) -> NDArray:
    """From 0 to 1 as x goes from 0 to 1. It and its mirror image add up to 1."""
    return np.sin(np.pi / 2 * np.clip(x, 0, 1)) ** 2


@dataclass(frozen=True)
class Zone:
    """The rings between two colatitudes, and a `margin` beyond each over which a window falls to zero."""

    north: float = 0.0
    south: float = np.pi
    margin: float = 0.0

    def widened(self, angle: float, margin: float) -> "Zone":
        """A side that would come near a pole takes it in, since a window must be flat there."""
        north, south = self.north - angle, self.south + angle
        north, south = (
            north if north > 1.5 * margin else 0.0,
            south if south < np.pi - 1.5 * margin else np.pi,
        )
        if south - north > WORTH_A_ZONE * np.pi:
            return Zone()
        return Zone(north, south, margin)

    def for_series(self, lmax: int, reach: float) -> "Zone":
        """For a Fourier series in theta that must hold within `reach` of the zone.

        A wider margin takes more rings, and a narrower one closer rings. This one makes their number least.
        """
        return self.widened(reach, math.sqrt(FALL * SPREAD * (self.south - self.north) / (2 * lmax)))

    def band_limit(self, lmax: int) -> int:
        """In theta, of a field times the window."""
        return lmax + (math.ceil(FALL * SPREAD / self.margin) if self.margin else 0)

    def depth(self, theta: NDArray) -> NDArray:
        """How far into the margin: 0 at its outer edge, and 1 or more in the zone."""
        if not self.margin:
            return np.ones_like(theta)
        return 1 + np.minimum(theta - self.north, self.south - theta) / self.margin

    def window(self, theta: NDArray) -> NDArray:
        """1 in the zone and 0 beyond its margins, with a spectrum that falls like a Gaussian."""
        edges = [(self.north > 0, theta - self.north), (self.south < np.pi, self.south - theta)]
        window = np.ones_like(theta)
        for inside in (inside for exists, inside in edges if exists):
            window *= (1 + erf(FALL * (inside / self.margin + 0.5) / math.sqrt(2))) / 2
        return window * (self.depth(theta) > 0)


@dataclass(frozen=True)
class Patch:
    """A zone, and the longitudes from `west` to `west + width`. By default it is the whole sphere."""

    zone: Zone = Zone()
    west: float = 0.0
    width: float = TURN
    repeats: int = 1

    @staticmethod
    def around(theta: NDArray, phi: NDArray, gap: float) -> "Patch":
        """The one with these colatitudes and longitudes whose copies are at least the angle `gap` apart."""
        zone, phi = Zone(float(theta.min()), float(theta.max())), np.sort(phi % TURN)
        spaces = np.diff(phi, append=phi[0] + TURN)
        width, radius = TURN - spaces.max(), min(math.sin(zone.north), math.sin(zone.south))
        if math.sin(gap / 2) >= radius:
            return Patch(zone)
        repeats = int(TURN / (width + 2 * math.asin(math.sin(gap / 2) / radius)))
        if repeats < 2:
            return Patch(zone)
        return Patch(zone, float(phi[spaces.argmax()] + spaces.max()) % TURN, float(width), repeats)

    @property
    def unrepeated(self) -> "Patch":
        """The same rings, whole."""
        return Patch(self.zone)

    @property
    def all_rings(self) -> "Patch":
        """The same longitudes, from pole to pole."""
        return replace(self, zone=Zone())

    def cut(self, grid: Grid, lmax: int) -> Grid:
        """One wedge of the rings of a quadrature grid that lie near the patch. The outer ones are tapered."""
        return _cut(grid, self.zone.widened(PAD / lmax, PAD / lmax), self.repeats)

    def along(self, phi: NDArray) -> NDArray:
        """1 on the patch's longitudes, and 0 on those of its copies. Turned copies of it add up to 1."""
        gap = TURN / self.repeats - self.width
        east = (phi - self.west + gap) % TURN
        inside = np.minimum(east, self.width + 2 * gap - east) / gap
        return _rise((inside - FLAT) / (1 - 2 * FLAT))

    def across(self, theta: NDArray) -> NDArray:
        """1 on the colatitudes of a repeating patch, and 0 beyond its outskirts and at the poles."""
        north, south = self.zone.north, self.zone.south
        outside = np.maximum(
            (north - theta) / min(OUTSKIRTS, north), (theta - south) / min(OUTSKIRTS, np.pi - south)
        )
        return _rise((1 - outside) / (1 - 2 * FLAT))


@lru_cache(maxsize=64)
def _cut(grid: Grid, zone: Zone, wedges: int) -> Grid:
    if not zone.margin and wedges == 1:
        return grid
    taper = _rise(zone.depth(grid.theta))
    rings = grid.select(taper > 0)
    nphi = np.array([ducc0.fft.good_size(-(-int(count) // wedges), True) for count in rings.nphi])
    weights = rings.weights * taper[taper > 0] * rings.nphi / (wedges * nphi)
    return Grid(rings.theta, nphi, rings.phi0, weights, wedges)
