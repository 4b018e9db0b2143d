"""Slow and obvious twins of the transforms, and what the sphere's tests share."""

import math

import numpy as np
import torch

from torchlens.sphere import Grid, n_alm

# Rings on, beside and far from the poles, out of order, with odd lengths and offsets.
AWKWARD = Grid(
    theta=np.array([1.1, 0.0, np.pi, 1e-4, 2.9, np.pi / 2]),
    nphi=np.array([7, 5, 4, 9, 1, 40]),
    phi0=np.array([0.3, 0.0, 1.0, -2.0, 6.0, 0.01]),
    weights=np.arange(1.0, 7.0),
)


def error(found, expected):
    """The rms difference, relative to the rms of what is expected."""
    found, expected = (torch.as_tensor(values).cpu() for values in (found, expected))
    assert found.shape == expected.shape
    return float((found - expected).norm() / expected.norm())


def random_alm(lmax, spin, batch=(), seed=0):
    """Exact in single precision, and not zero where a transform must ignore them."""
    shape = (*batch, 2 if spin else 1, n_alm(lmax))
    return torch.randn(shape, dtype=torch.complex64, generator=torch.manual_seed(seed)).to(torch.complex128)


def random_maps(grid, spin, batch=(), seed=1):
    return torch.randn(*batch, 2 if spin else 1, grid.npix, generator=torch.manual_seed(seed)).double()


def spin_harmonic(spin, ell, m, theta, phi):
    """Goldberg's sum, with the Condon-Shortley phase."""
    f = math.factorial
    norm = f(ell + m) * f(ell - m) * (2 * ell + 1) / (4 * np.pi * f(ell + spin) * f(ell - spin))
    total = sum(
        (-1) ** (ell - r - spin + m)
        * math.comb(ell - spin, r)
        * math.comb(ell + spin, r + spin - m)
        * np.cos(theta / 2) ** (2 * r + spin - m)
        * np.sin(theta / 2) ** (2 * ell - 2 * r - spin + m)
        for r in range(max(0, m - spin), min(ell - spin, ell + m) + 1)
    )
    return math.sqrt(norm) * total * np.exp(1j * m * phi)


def field(alm, lmax, spin, theta, phi):
    """The complex field at any points, summed one harmonic at a time."""
    total = np.zeros(len(theta), complex)
    for ell in range(spin, lmax + 1):
        for m in range(-ell, ell + 1):
            a = alm[:, abs(m) * (2 * lmax + 1 - abs(m)) // 2 + ell].numpy()
            a = a if m > 0 else a.real if m == 0 else (-1) ** m * a.conj()
            total += (-(a[0] + 1j * a[1]) if spin else a[0]) * spin_harmonic(spin, ell, m, theta, phi)
    return total


def planes(values, spin):
    return np.stack([values.real, values.imag] if spin else [values.real])


def _frame(theta, phi):
    """The radial unit vector, and e_theta + i e_phi."""
    radial = np.stack([np.sin(theta) * np.cos(phi), np.sin(theta) * np.sin(phi), np.cos(theta)])
    south = np.stack([np.cos(theta) * np.cos(phi), np.cos(theta) * np.sin(phi), -np.sin(theta)])
    return radial, south + 1j * np.stack([-np.sin(phi), np.cos(phi), 0 * phi])


def travel(theta, phi, step):
    """Follow a complex step along its geodesic: theta, phi, and exp(i gamma) by parallel transport."""
    radial, basis = _frame(theta, phi)
    length, heading = abs(step), np.exp(1j * np.angle(step))
    tangent = (heading.conj() * basis).real
    x, y, z = np.cos(length) * radial + np.sin(length) * tangent
    theta, phi = np.arctan2(np.hypot(x, y), z), np.arctan2(y, x)
    arrival = ((np.cos(length) * tangent - np.sin(length) * radial) * _frame(theta, phi)[1]).sum(0)
    return theta, phi, heading / arrival
