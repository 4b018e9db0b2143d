"""The N1 bias on the flat sky (Kesden, Cooray and Kamionkowski 2003).

In I, Q, U lensing moves every map alike, so T, P and TP are one formula in matrices. With `V(l) = l C(l)`
it couples two modes by `f(a, b) = (a + b) . [V(a) + V(b)]`, and the estimator weighs them by
a symmetric w, which at best is `F(a) f(a, b) F(b) / 2`. For `a + b = a' + b' = L`,

    R^2 N1 = 2 int_a int_a' C^phi(a' - a) tr[w(a, b)^T f(-a, a') w(a', b') f(-b, b')]

Each term of that is a convolution, which is done by FFT on a lattice.
"""

from itertools import product

import numpy as np
from numpy.typing import NDArray
from scipy import fft
from scipy.interpolate import CubicSpline

from torchlens.estimators.response import Quadratic, reciprocal

STEPS = 80  # of the lattice, from l = 0 to lmax
MULTIPOLES = 40  # at which N1 is computed


def n1(estimator: Quadratic, curl: bool = False) -> NDArray:
    """The normalised N1 at each L, interpolated as a share of 1 / R_L."""
    big_l, lattice = np.arange(estimator.lmax_phi + 1), Lattice(estimator)
    nodes = np.unique(np.rint(2 + (estimator.lmax_phi - 2) * np.linspace(0, 1, MULTIPOLES) ** 1.5))
    bias, response = np.transpose([lattice.integrals(node + 0.5, curl) for node in nodes])
    return CubicSpline(nodes, bias * reciprocal(response))(big_l) * reciprocal(estimator.response[int(curl)])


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
        modes = np.array(np.meshgrid(x + wavenumber / 2, y, indexing="ij"))
        v = modes[:, None, None] * self._stokes(self._estimator.weights, modes)
        coupling, w = wavenumber * (v + _partner(v))[int(curl)], self._weights(modes, wavenumber, curl)
        left, right = _times(v, w), _times(w, _partner(v))
        of_w, of_left, of_right = map(self._transform, (w, left, right))
        total = 0.0
        for i, j in product(range(2), repeat=2):
            of_both = self._transform(_times(left[i], _partner(v[j])))
            total += np.vdot(of_left[i], self._kernel[i, j] * of_right[j]).real
            total -= np.vdot(of_w, self._kernel[i, j] * of_both).real
        cell = (self._spacing / (2 * np.pi)) ** 2
        return 4 * cell**2 * total, cell * np.vdot(w, coupling)

    def _weights(self, modes: NDArray, wavenumber: float, curl: bool) -> NDArray:
        estimator, length = self._estimator, np.hypot(*modes)
        shares = estimator.mixture[: 1 if curl else None, int(wavenumber)]
        inside, total = (length > 2) & (length < self._edge), np.zeros(())
        filters = [inside * self._stokes(filter, modes) for filter in estimator.filters]
        for share, form in zip(shares, estimator.forms, strict=False):
            for term in form:
                legs = self._stokes(term.left, modes), self._stokes(term.right, modes)
                left, right = map(_times, legs, filters)
                slope = wavenumber * modes[int(curl)] if term.gradient else 1
                total = total + share * _times(left.swapaxes(0, 1), _partner(slope * right))
        return (total + _partner(total).swapaxes(0, 1)) / 2

    def _transform(self, values: NDArray) -> NDArray:
        return fft.fft(fft.rfft(values, self._size), self._size, axis=-2)

    def _stokes(self, matrix: NDArray, modes: NDArray) -> NDArray:
        """A matrix in T, E, B at each l, as one in I, Q, U at each mode: `(c, c, x, y)`."""
        c, ell = matrix.shape[-1], np.hypot(*modes) - 0.5
        rows, known = matrix[2:].reshape(-1, c * c).T, np.arange(2, len(matrix))
        values = np.reshape([np.interp(ell, known, row) for row in rows], (c, c, *ell.shape))
        if c == 1:
            return values
        angle, rotation = 2 * np.arctan2(modes[1], modes[0]), np.zeros_like(values)
        rotation[0, 0] = 1
        rotation[-2:, -2:] = [[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]
        return _times(_times(rotation, values), rotation.swapaxes(0, 1))


def _partner(values: NDArray) -> NDArray:
    """At the other mode of each pair."""
    return values[..., ::-1, ::-1]


def _times(a: NDArray, b: NDArray) -> NDArray:
    return np.einsum("...abxy,...bcxy->...acxy", a, b)
