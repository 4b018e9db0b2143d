"""The theta stage of the planned deflection: Legendre sums on equiangular rings, and oversampling.

Legs are Fourier modes in phi, `(planes, rings, orders)`, for a few orders m of one parity. Continued
over the poles, order m of a spin-s field is a sine series in theta if m + s is odd, else a cosine series.

A field that is needed only in a zone is multiplied by its window. It then vanishes before the ends of a
shorter span of theta, where either series will do.
"""

import math

import ducc0
import numpy as np
from numpy.typing import NDArray

from torchlens.sphere.alm import order_start
from torchlens.sphere.engines.stencil import HALO, OVERSAMPLING, TAPS, deconvolution, kernel
from torchlens.sphere.patch import Zone

# A zone's span is a whole number of these parts of the sphere. Its rings then keep their mirror images,
# with which they share their Legendre functions.
SLABS = 16


def fast_length(least: float) -> int:
    return 2 * ducc0.fft.good_size(int(np.ceil(max(least, 2 * TAPS) / 2)), True)


def _floats(values: NDArray) -> NDArray:
    """Real and imaginary parts side by side, which NumPy scales faster than complex numbers."""
    return values.view(values.real.dtype)


def _fourier(values: NDArray, odd: int, kind: int) -> NDArray:
    """In place along theta, to (kind 2) or from (kind 3) the series. Row i is k = i + odd."""
    (ducc0.fft.dst if odd else ducc0.fft.dct)(_floats(values), kind, axes=[1], out=_floats(values))
    return values


@kernel
def _hessian(
    value: NDArray, slope: NDArray, bend: NDArray, m: NDArray, theta: NDArray, legs: NDArray
) -> None:
    """The legs of `-eth^2 psi`, from those of psi and of its first and second theta derivatives."""
    for i in range(len(theta)):
        cot, csc = 1 / np.tan(theta[i]), 1 / np.sin(theta[i])
        for j in range(len(m)):
            turn = m[j] * csc
            legs[0, i, j] = cot * slope[0, i, j] - bend[0, i, j] - turn * turn * value[0, i, j]
            legs[1, i, j] = 2j * turn * (cot * value[0, i, j] - slope[0, i, j])


@kernel
def _hessian_adjoint(value: NDArray, slope: NDArray, m: NDArray, theta: NDArray, legs: NDArray) -> None:
    """That of the second derivative is just `-legs[0]`."""
    for i in range(len(theta)):
        cot, csc = 1 / np.tan(theta[i]), 1 / np.sin(theta[i])
        for j in range(len(m)):
            turn = m[j] * csc
            twisted = 2j * turn * legs[1, i, j]
            value[0, i, j] = -turn * turn * legs[0, i, j] - cot * twisted
            slope[0, i, j] = cot * legs[0, i, j] + twisted


class Equiangular:
    """A coarse grid that just resolves lmax, and a fine one. Both have rings at half cells.

    The fine grid would have `ntheta` rings from pole to pole, and starts at ring `top` of them.
    """

    def __init__(self, lmax: int, zone: Zone, repeats: int) -> None:
        self.lmax, self.repeats, reach = lmax, repeats, zone.band_limit(lmax)
        slabs = SLABS if zone.margin else 1
        first = max(math.floor((zone.north - zone.margin) / np.pi * slabs), 0)
        count = min(math.ceil((zone.south + zone.margin) / np.pi * slabs), slabs) - first
        coarse = fast_length((reach + 1) / slabs)
        fine = max(fast_length(OVERSAMPLING * lmax / slabs), coarse)
        self.coarse, self.fine, self.ntheta, self.top = (
            count * coarse,
            count * fine,
            slabs * fine,
            first * fine,
        )
        self.theta = (first * coarse + np.arange(self.coarse) + 0.5) * np.pi / (slabs * coarse)
        self.stretch = slabs / count  # the wavenumber of the series' first term
        window = zone.window(self.theta)
        inside = np.flatnonzero(window)
        self.rings, self.window = slice(inside[0], inside[-1] + 1), window[inside, None]
        k = np.arange(self.coarse if zone.margin else lmax + 1)
        self.filter = (deconvolution(np.pi / self.fine * k[:, None]) / (2 * self.coarse)).astype(np.float32)
        ell = np.arange(lmax + 1.0)
        self.to_potential = (ell > 1) / np.sqrt(np.maximum((ell - 1) * ell * (ell + 1) * (ell + 2), 1))

    def legs(self, alm: NDArray, m: NDArray, spin: int) -> NDArray:
        """On the coarse grid. A spin-2 alm may lack its curl component, which is then zero."""
        legs = np.empty((2 if spin else 1, self.coarse, len(m)), np.complex64)
        if len(alm) == len(legs):
            ducc0.sht.alm2leg(alm=alm, leg=legs[:, self.rings], **self._options(m, spin, self._start(m)))
            return self._windowed(legs)
        # Derivatives of a scalar potential take half the Legendre sums, but need double precision.
        potential = np.empty((len(m), self.lmax + 1), complex)
        for row, order, start in zip(potential, m, self._start(m), strict=True):
            row[order:] = alm[0, start + order : start + self.lmax + 1] * self.to_potential[order:]
        value, odd = np.empty((1, *legs.shape[1:]), complex), int(m[0]) % 2
        ducc0.sht.alm2leg(alm=potential.reshape(1, -1), leg=value[:, self.rings], **self._options(m, 0))
        slope = self._differentiated(_fourier(self._windowed(value) * (0.5 / self.coarse), odd, 2), odd)
        bend = _fourier(self._differentiated(slope, 1 - odd), odd, 3)
        _hessian(value, _fourier(slope, 1 - odd, 3), bend, m, self.theta, legs)
        return legs

    def legs_adjoint(self, legs: NDArray, m: NDArray, spin: int, alm: NDArray) -> None:
        """Writes these orders into alm. Overwrites legs."""
        if len(alm) == len(legs):
            ducc0.sht.leg2alm(
                leg=self._windowed(legs)[:, self.rings], alm=alm, **self._options(m, spin, self._start(m))
            )
            return
        (value, slope), odd = np.empty((2, 1, *legs.shape[1:]), complex), int(m[0]) % 2
        _hessian_adjoint(value, slope, m, self.theta, legs)
        series = self._differentiated(_fourier(legs[:1].astype(complex), odd, 2), odd)
        series += _fourier(slope, 1 - odd, 2)
        value -= _fourier(self._differentiated(series, 1 - odd), odd, 3) * (0.5 / self.coarse)
        potential = np.empty((len(m), self.lmax + 1), complex)
        value = self._windowed(value)[:, self.rings]
        ducc0.sht.leg2alm(leg=value, alm=potential.reshape(1, -1), **self._options(m, 0))
        for row, order, start in zip(potential, m, self._start(m), strict=True):
            alm[0, start + order : start + self.lmax + 1] = row[order:] * self.to_potential[order:]

    def _start(self, m: NDArray) -> NDArray:
        return order_start(m, self.lmax, self.repeats)

    def _windowed(self, legs: NDArray) -> NDArray:
        """In place."""
        if self.window.min() < 1:
            legs[:, : self.rings.start] = legs[:, self.rings.stop :] = 0
            _floats(legs)[:, self.rings] *= self.window.astype(legs.real.dtype)
        return legs

    def _differentiated(self, series: NDArray, odd: int) -> NDArray:
        """The series of the theta derivative, which has the other parity."""
        k = self.stretch * np.arange(1, series.shape[1], dtype=series.real.dtype)[:, None]
        out = np.zeros_like(series)
        if odd:
            np.multiply(_floats(series)[:, :-1], k, out=_floats(out)[:, 1:])
        else:
            np.multiply(_floats(series)[:, 1:], -k, out=_floats(out)[:, :-1])
        return out

    def _options(self, m: NDArray, spin: int, start: NDArray | None = None) -> dict:
        """For ducc0. By default the alm has a row of every l for each order."""
        start = np.arange(len(m)) * (self.lmax + 1) if start is None else start
        orders = {"mval": m.astype(np.uint64), "mstart": start.astype(np.uint64)}
        return orders | {"lmax": self.lmax, "spin": spin, "theta": self.theta[self.rings]}

    def blank(self, planes: int, m: NDArray) -> NDArray:
        """Legs on the fine grid, with a halo beyond each pole."""
        return np.zeros((planes, self.fine + 2 * HALO, len(m)), np.complex64)

    def refine(self, legs: NDArray, odd: int, padded: NDArray, derivative: bool = False) -> None:
        """Fill a `blank` with the deconvolved legs, or their theta derivative. Overwrites legs."""
        series, inner = _fourier(legs, odd, 2), padded[:, HALO:-HALO]
        if derivative:
            series, odd = self._differentiated(series, odd), 1 - odd
        modes = slice(len(self.filter) - odd)
        np.multiply(_floats(series)[:, modes], self.filter[odd:], out=_floats(inner)[:, modes])
        _fourier(inner, odd, 3)
        padded[:, :HALO] = (-1) ** odd * inner[:, :HALO][:, ::-1]
        padded[:, -HALO:] = (-1) ** odd * inner[:, -HALO:][:, ::-1]

    def coarsen(self, padded: NDArray, odd: int) -> NDArray:
        """The adjoint of `refine`, in place."""
        inner = padded[:, HALO:-HALO]
        inner[:, :HALO] += (-1) ** odd * padded[:, :HALO][:, ::-1]
        inner[:, -HALO:] += (-1) ** odd * padded[:, -HALO:][:, ::-1]
        series = _fourier(inner, odd, 2)[:, : self.coarse]
        _floats(series)[:, : len(self.filter) - odd] *= self.filter[odd:]
        series[:, len(self.filter) - odd :] = 0
        return _fourier(series, odd, 3)

    def eastward(self, legs: NDArray, m: NDArray, spin: int) -> NDArray:
        """The covariant derivative `(d/dphi + i s cos(theta)) / sin(theta)`, on the coarse grid."""
        east = legs * (1j * m).astype(np.complex64)
        if spin:
            connection = (spin * np.cos(self.theta)).astype(np.float32)[:, None]
            _floats(east)[0] -= connection * _floats(legs)[1]
            _floats(east)[1] += connection * _floats(legs)[0]
        _floats(east)[:] /= np.sin(self.theta).astype(np.float32)[:, None]
        return east
