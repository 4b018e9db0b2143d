"""The plate carree (CAR) grids of ACT and SO: evenly spaced rows and columns, described by a WCS."""

import math
from functools import cached_property
from typing import Any

import ducc0
import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.interpolate import CubicSpline
from torch import Tensor

from torchlens.errors import InputError, ResourceError
from torchlens.sphere.engines.base import Engine
from torchlens.sphere.pixels.base import Pixels, Sampler, check_window_spin, on_host
from torchlens.sphere.pixels.car_sampler import CarSampler

# Positions that differ by less than this many pixels are the same: headers round their numbers.
TOLERANCE = 0.01
LONGITUDES = ("RA---CAR", "GLON-CAR", "ELON-CAR")


class Car(Pixels):
    """Pixel (y, x) lies at colatitude `theta0 + y dtheta` and longitude `phi0 + x dphi`.

    Either step may be negative. A whole ring has `nphi` pixels. `quadrature` names the rule that the
    rows belong to, and is None for others, such as those of a downgraded Clenshaw-Curtis map.
    """

    def __init__(self, shape: tuple[int, ...], wcs: Any) -> None:
        if len(shape) < 2 or min(shape[-2:]) < 1:
            raise InputError(f"A CAR map has shape (..., ny, nx), not {tuple(shape)}.")
        self.wcs, self.ny, self.nx = wcs.deepcopy(), int(shape[-2]), int(shape[-1])
        (dphi, ddec), (phi_ref, _), (x_ref, y_ref) = _linear_axes(self.wcs.wcs)
        self.nphi = round(2 * np.pi / abs(dphi))
        if abs(2 * np.pi / abs(dphi) - self.nphi) > TOLERANCE:
            raise InputError(
                f"360 degrees are {2 * np.pi / abs(dphi):.3f} pixels of this CAR map, not a whole number. "
                "Reproject it onto a cut of pixell's fullsky_geometry."
            )
        if self.nx > self.nphi:
            raise InputError(
                f"This CAR map has {self.nx} columns, but {self.nphi} go round the sky. Cut off the rest."
            )
        self.dphi = math.copysign(2 * np.pi / self.nphi, dphi)
        self.phi0 = (phi_ref - x_ref * self.dphi) % (2 * np.pi)
        self.theta0, self.dtheta = np.pi / 2 + y_ref * ddec, -ddec
        self.quadrature: str | None = None
        self._snap_to_quadrature()
        ends = self.theta0 + np.array([0, self.ny - 1]) * self.dtheta
        if np.abs(ends - np.pi / 2).max() > np.pi / 2 + TOLERANCE * abs(self.dtheta):
            raise InputError("This CAR map has rows beyond a pole. Cut them off.")

    def _snap_to_quadrature(self) -> None:
        steps, halves = np.pi / abs(self.dtheta), 2 * self.theta0 / abs(self.dtheta)
        if max(abs(steps - round(steps)), abs(halves - round(halves))) < TOLERANCE:
            self.dtheta = math.copysign(np.pi / round(steps), self.dtheta)
            self.theta0 = round(halves) * abs(self.dtheta) / 2
            self.quadrature = "Fejer-1" if round(halves) % 2 else "Clenshaw-Curtis"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Car) or (self.shape, self.nphi) != (other.shape, other.nphi):
            return False
        turn = math.remainder(self.phi0 - other.phi0, 2 * np.pi)
        shift = max(abs(turn / self.dphi), np.abs((self.theta - other.theta) / self.dtheta).max())
        return self.dphi == other.dphi and bool(shift < TOLERANCE)

    def __hash__(self) -> int:
        return hash((self.shape, self.nphi))

    def __repr__(self) -> str:
        first, last = 90 - np.degrees(self.theta[[0, -1]])
        left = math.degrees(math.remainder(self.phi0, 2 * np.pi))
        right = left + math.degrees((self.nx - 1) * self.dphi)
        return (
            f"CAR {self.ny} x {self.nx} ({60 * math.degrees(abs(self.dtheta)):.3g}' rows, "
            f"{self.quadrature or 'no quadrature'}, latitude {first:.6g} to {last:.6g}, "
            f"longitude {left:.6g} to {right:.6g})"
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.ny, self.nx)

    @cached_property
    def theta(self) -> NDArray[np.float64]:
        return np.clip(self.theta0 + self.dtheta * np.arange(self.ny), 0, np.pi)

    @property
    def area(self) -> NDArray[np.float64]:
        step = abs(self.dtheta)
        if self.quadrature is None:
            top, bottom = np.clip([self.theta - step / 2, self.theta + step / 2], 0, np.pi)
            rings = 2 * np.pi * (np.cos(top) - np.cos(bottom))
        else:
            name, poles = ("F1", 0) if self.quadrature == "Fejer-1" else ("CC", 1)
            weights = ducc0.sht.get_gridweights(name, round(np.pi / step) + poles)
            rings = weights[(self.theta / step + 0.25).astype(int)]
        return rings[:, None] / self.nphi

    @property
    def lmax(self) -> int:
        return min(round(np.pi / abs(self.dtheta)) - 1, (self.nphi - 1) // 2)

    @property
    def extent(self) -> tuple[float, float]:
        """Height and width in radians of the flat rectangle of the same area, which sets l_y and l_x."""
        half = abs(self.dtheta) / 2
        top, bottom = max(self.theta.min() - half, 0), min(self.theta.max() + half, np.pi)
        return bottom - top, self.nx * abs(self.dphi) * (np.cos(top) - np.cos(bottom)) / (bottom - top)

    def angles(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        return self.theta[:, None].copy(), (self.phi0 + self.dphi * np.arange(self.nx)[None]) % (2 * np.pi)

    def footprint(self, seen: NDArray[np.bool_]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        return self.theta[seen.any(1)], self.angles()[1][0, seen.any(0)]

    def window(self, lmax: int, spin: int = 0) -> NDArray[np.float64]:
        """The root mean square of the two-dimensional window over directions and the map's area."""
        check_window_spin(spin)
        groups = np.linspace(0, self.ny, min(self.ny, 128), endpoint=False).astype(int)
        area = self.area[:, 0]
        weights = np.add.reduceat(area, groups)
        width = self.dphi * np.sqrt(np.add.reduceat(area * np.sin(self.theta) ** 2, groups) / weights)
        # The window is smooth, so a few wavenumbers serve for all l.
        k = np.linspace(0, lmax + 1, 64 * (1 + lmax // max(self.lmax, 1)))
        wave = k[:, None, None] * np.exp(0.5j * np.pi * (np.arange(24)[:, None] + 0.5) / 24) / (2 * np.pi)
        power = (np.sinc(wave.real * self.dtheta) * np.sinc(wave.imag * width)) ** 2
        smooth = CubicSpline(k, power.mean(1) @ weights / weights.sum())
        ell = np.arange(lmax + 1.0)
        return np.sqrt(smooth(np.sqrt(np.maximum(ell * (ell + 1) - spin**2, 0)))) * (ell >= spin)

    def sampler(
        self, engine: Engine, lmax: int, pixel_window: bool, keep: NDArray[np.bool_] | None = None
    ) -> Sampler:
        return CarSampler(self, engine, lmax, pixel_window, keep)

    def wrap(self, maps: ArrayLike | Tensor) -> NDArray:
        try:
            from pixell.enmap import ndmap
        except ImportError as error:
            raise ResourceError("CAR maps need pixell. Install torchlens with the 'car' extra.") from error
        return ndmap(on_host(maps), self.wcs)


def _linear_axes(wcs: Any) -> tuple[list[float], list[float], list[float]]:
    """Step and reference value in radians, and reference index, of longitude and then latitude."""
    kinds = [str(kind) for kind in wcs.ctype]
    if len(kinds) != 2 or kinds[0] not in LONGITUDES:
        raise InputError(
            f"The map's axes are {kinds}, but only the CAR projection, with longitude along the rows "
            "(['RA---CAR', 'DEC--CAR']), has rings. Reproject it with pixell."
        )
    try:
        matrix = np.radians(wcs.get_cdelt()[:, None] * wcs.get_pc())
    except ValueError as error:
        raise InputError(f"The map's WCS is not valid: {' '.join(str(error).split())}") from error
    steps = np.diag(matrix)
    sheared = np.abs(matrix - np.diag(steps)).max() > 1e-9 * np.abs(steps).min()
    if sheared or abs(wcs.crval[1]) > 1e-9 or wcs.lonpole % 360 != 0 or wcs.latpole < 0:
        raise InputError(
            "This CAR map is rotated (by CRVAL2, LONPOLE, LATPOLE or its matrix), so its rows are not "
            "rings of constant latitude. Reproject it onto a cut of pixell's fullsky_geometry."
        )
    return steps.tolist(), np.radians(wcs.crval).tolist(), (wcs.crpix - 1).tolist()
