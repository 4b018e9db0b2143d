"""The N1 bias on the flat sky (Kesden, Cooray and Kamionkowski 2003).

In I, Q, U lensing moves every map alike, so T, P and TP are one formula in matrices. With `V(l) = l C(l)`
it couples two modes by `f(a, b) = (a + b) . [V(a) + V(b)]`, and the estimator weighs them by
a symmetric w, which at best is `F(a) f(a, b) F(b) / 2`. For `a + b = a' + b' = L`,

    R^2 N1 = 2 int_a int_a' C^phi(a' - a) tr[w(a, b)^T f(-a, a') w(a', b') f(-b, b')]

Each term of that is a convolution, which is done by FFT on a lattice.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import reduce

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import fft
from scipy.interpolate import CubicSpline

from torchlens.estimators.response import Quadratic, reciprocal

STEPS = 80  # of the lattice, from l = 0 to lmax
MULTIPOLES = 40  # at which N1 is computed
THREADS = 8  # at most, since each holds up to 0.1 GiB


def n1(estimator: Quadratic, curl: bool = False) -> NDArray:
    """The normalised N1 at each L, interpolated as a share of 1 / R_L."""
    big_l, lattice = np.arange(estimator.lmax_phi + 1), Lattice(estimator)
    nodes = np.unique(np.rint(2 + (estimator.lmax_phi - 2) * np.linspace(0, 1, MULTIPOLES) ** 1.5))
    normalisation = reciprocal(estimator.response[int(curl)])
    with ThreadPoolExecutor(min(torch.get_num_threads(), THREADS)) as pool:
        bias, response = np.transpose(list(pool.map(lambda node: lattice.integrals(node + 0.5, curl), nodes)))
    return CubicSpline(nodes, bias * reciprocal(response))(big_l) * normalisation


class Lattice:
    """Pairs of modes `L / 2 + q` and `L / 2 - q`, with L along x. Multipole l is wavenumber l + 1/2."""

    def __init__(self, estimator: Quadratic, steps: int = STEPS) -> None:
        self._estimator, self._steps = estimator, steps
        self._edge = len(estimator.spectra)
        self._spacing = self._edge / steps
        # The padding keeps the convolution from wrapping round.
        reach = min(int(estimator.potential.size / self._spacing) + 1, 2 * steps)
        self._size = fft.next_fast_len(2 * steps + reach, real=True)
        axis = fft.fftfreq(self._size, 1 / (self._size * self._spacing))
        k = np.array(np.meshgrid(axis, axis, indexing="ij"))
        length, ell = np.hypot(*k), np.arange(estimator.potential.size)
        convergence = np.interp(length - 0.5, ell, (ell * (ell + 1.0)) ** 2 * estimator.potential, right=0)
        # The deflection's correlation function, with the modes that a real transform leaves out.
        self._kernel = fft.rfft2(k[:, None] * k * convergence * reciprocal(length**4)).real / self._size**2
        self._kernel[..., 1 : (self._size + 1) // 2] *= 2

    def integrals(self, wavenumber: float, curl: bool) -> tuple[float, float]:
        """`R^2 N1` and R."""
        y = (np.arange(-self._steps, self._steps) + 0.5) * self._spacing
        x = y[np.abs(y) < self._edge - wavenumber / 2 + self._spacing]
        modes = Modes(np.array(np.meshgrid(x + wavenumber / 2, y, indexing="ij")), self._edge)
        v = modes.vectors[:, None, None] * modes.stokes(modes.at(self._estimator.weights))
        coupling, w = wavenumber * (v + _partner(v))[int(curl)], self._weights(modes, wavenumber, curl)
        left, right = _times(v, w), _times(w, _partner(v))
        of_w, of_left, of_right = map(self._transform, (w, left, right))
        total = 0.0
        for pairs in ([(0, 0)], [(1, 1)], [(0, 1), (1, 0)]):  # the kernel is symmetric
            kernel, both = self._kernel[pairs[0]], [_times(left[i], _partner(v[j])) for i, j in pairs]
            total += sum(np.vdot(of_left[i], kernel * of_right[j]).real for i, j in pairs)
            total -= np.vdot(of_w, kernel * self._transform(reduce(np.add, both))).real
        cell = (self._spacing / (2 * np.pi)) ** 2
        return 4 * cell**2 * total, cell * np.vdot(w, coupling)

    def _weights(self, modes: "Modes", wavenumber: float, curl: bool) -> NDArray:
        estimator, length = self._estimator, modes.length
        shares = estimator.mixture[: 1 if curl else None, int(wavenumber)]
        inside, total = (length > 2) & (length < self._edge), np.zeros(())
        filters = [inside * modes.at(filter) for filter in estimator.filters]
        for share, form in zip(shares, estimator.forms, strict=False):
            for term in form:
                legs = modes.at(term.left), modes.at(term.right)
                left, right = map(modes.stokes, map(_times, legs, filters))
                slope = wavenumber * modes.vectors[int(curl)] if term.gradient else 1
                total = total + share * _times(left.swapaxes(0, 1), _partner(slope * right))
        return (total + _partner(total).swapaxes(0, 1)) / 2

    def _transform(self, values: NDArray) -> NDArray:
        out = np.zeros((*values.shape[:-2], self._size, self._size // 2 + 1), complex)
        np.fft.rfft(values, self._size, out=out[..., : values.shape[-2], :])
        return fft.fft(out, axis=-2, overwrite_x=True)


class Modes:
    """Wave vectors `(2, x, y)`, at which curves of `size` multipoles are wanted."""

    def __init__(self, vectors: NDArray, size: int) -> None:
        self.vectors, self.length = vectors, np.sqrt((vectors**2).sum(0))
        ell = np.clip(self.length - 0.5, 2, size - 1)
        self._below = ell.astype(int)
        self._beyond = ell - self._below
        x, y = vectors / self.length
        self._cos, self._sin = x * x - y * y, 2 * x * y

    def at(self, matrix: NDArray) -> NDArray:
        """A matrix at each l, as one at each mode: `(c, c, x, y)`."""
        curves = matrix.transpose(1, 2, 0)
        slopes = np.diff(curves, append=0.0).take(self._below, 2)
        return curves.take(self._below, 2) + self._beyond * slopes

    def stokes(self, values: NDArray) -> NDArray:
        """Turn such a matrix from T, E, B to I, Q, U, in place."""
        for rows in (values, values.swapaxes(0, 1)) if len(values) > 1 else ():
            e, b = rows[-2:]
            rows[-2], rows[-1] = self._cos * e - self._sin * b, self._sin * e + self._cos * b
        return values


def _partner(values: NDArray) -> NDArray:
    """At the other mode of each pair."""
    return values[..., ::-1, ::-1]


def _times(a: NDArray, b: NDArray) -> NDArray:
    return np.einsum("...abxy,...bcxy->...acxy", a, b)
