"""The Wiener filter at a fixed deflection (Eq. 5 of Legrand et al. 2025).

    (C^-1 + D^+ B^+ N^-1 B D) x = D^+ B^+ N^-1 d,      r = B^+ N^-1 (d - B D x)

It is solved in whitened variables, for x or for r. Either way the norm of the residual bounds the error
of r in units of its own scatter, so a tolerance is that error per mode, whatever the preconditioner.
"""

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchlens.model.fields import Lensing, diagonal, factor, multiply, padded, power
from torchlens.model.noise import IsotropicNoise, Noise
from torchlens.model.preconditioner import Preconditioner
from torchlens.model.theory import Theory
from torchlens.solvers.cg import System, conjugate_gradients
from torchlens.sphere import dot

MAX_STEPS = 5000


@dataclass
class Filtered:
    sky: Tensor  # x, the Wiener-filtered sky
    residual: Tensor  # r, the inverse-variance-filtered data
    state: Tensor | None  # from which a solve at a nearby deflection can start
    steps: list[int]


def isotropic_filter(spectra: NDArray, inverse_noise: NDArray) -> NDArray:
    """`(C + N / b^2)^-1` at each l, on the components that are used there."""
    root = np.sqrt(inverse_noise.T)
    outer = root[:, :, None] * root[:, None]
    return outer * np.linalg.inv(np.eye(len(inverse_noise)) + outer * spectra[: len(root)])


class WienerFilter:
    """For a sky with the theory's spectra of one `kind`, up to `lmax_sky`."""

    def __init__(self, noise: Noise, theory: Theory, kind: str, lmax_sky: int) -> None:
        self.noise, self.lmax_sky = noise, lmax_sky
        self.spectra = theory.matrix(kind, noise.components, lmax_sky)
        self.lensed = theory.matrix("lensed", noise.components, noise.lmax)
        self.modes = noise.sky_fraction * (noise.lmax + 1) ** 2
        # Unlensed T below lmin is seen only through lensing, which makes the system for x slow. That
        # for r is slow where lensing B modes stand far above the noise.
        in_data_space = isinstance(noise, IsotropicNoise) and "t" in noise.components
        self._system = _DataSystem(self) if in_data_space else _SkySystem(self)

    def solve(
        self, data: Tensor, lensing: Lensing, tolerance: float, start: Tensor | None = None
    ) -> Filtered:
        """Filter a batch of `N^-1 d`. `start`, an earlier state, is overwritten."""
        noise = self.noise
        if isinstance(noise, IsotropicNoise) and not lensing.deflects:
            residual = multiply(isotropic_filter(self.spectra, noise.inverse_power) @ _unweigh(noise), data)
            return Filtered(multiply(self.spectra, residual), residual, None, [0] * len(data))
        self._system.lensing = lensing
        try:
            return self._system.solve(data, tolerance, start)
        finally:
            del self._system.lensing  # a plan is large

    def observed_sky(self, filtered: Filtered, lensing: Lensing) -> Tensor:
        """The beam-convolved sky plus the nuisance field, as the pixel filter found them."""
        assert isinstance(self._system, _SkySystem) and filtered.state is not None
        return self._system.observed(filtered.state, lensing)


def _unweigh(noise: Noise) -> NDArray:
    """From `N^-1 d` to `d / b`."""
    return diagonal(noise.used / np.where(noise.used, noise.level * noise.transfer, 1))


class _Whitened(System):
    lensing: Lensing

    def __init__(self, wiener: WienerFilter) -> None:
        self.noise, self.modes = wiener.noise, wiener.modes
        self.b_modes = "b" in self.noise.components and bool(wiener.spectra[:, -1, -1].any())

    @abstractmethod
    def solve(self, data: Tensor, tolerance: float, start: Tensor | None) -> Filtered: ...

    def dot(self, a: Tensor, b: Tensor) -> Tensor:
        return dot(a, b).sum(1) / self.modes


class _SkySystem(_Whitened):
    """`(1 + G^+ N^-1 G) z = G^+ N^-1 d`, where `G z = B D C^1/2 z_sky + V^1/2 z_nuisance`."""

    def __init__(self, wiener: WienerFilter) -> None:
        super().__init__(wiener)
        noise, lmax = self.noise, wiener.lmax_sky
        sky, nuisance = factor(wiener.spectra), factor(diagonal(noise.nuisance, lmax))
        self.sky = np.concatenate([sky, 0 * nuisance], 2)
        self.nuisance = np.concatenate([0 * sky, nuisance], 2)
        self.beam = diagonal(noise.transfer)
        self.preconditioner = Preconditioner(noise, padded(self.beam, lmax) @ self.sky + self.nuisance)

    def solve(self, data: Tensor, tolerance: float, start: Tensor | None) -> Filtered:
        # The image is kept as N^-1 (G z - d), so that r needs no further deflection.
        image = -data if start is None else self.forward(start).sub_(data)
        descent = self.backward(start, image).neg_()
        value = torch.zeros_like(descent) if start is None else start
        found = conjugate_gradients(self, value, image, descent, tolerance, MAX_STEPS)
        return Filtered(multiply(self.sky, value), multiply(-self.beam, image), value, found.steps)

    def forward(self, p: Tensor) -> Tensor:
        return self.noise.weigh(self.observed(p, self.lensing))

    def observed(self, z: Tensor, lensing: Lensing) -> Tensor:
        """G z."""
        sky = multiply(self.beam, lensing(multiply(self.sky, z)))
        return multiply(self.nuisance[: self.noise.lmax + 1], z, sky)

    def backward(self, p: Tensor | None, image: Tensor) -> Tensor:
        delensed = self.lensing.adjoint(multiply(self.beam, image), self.b_modes)
        return multiply(
            self.nuisance.mT, image, multiply(self.sky.mT, delensed, None if p is None else p.clone())
        )

    def precondition(self, residual: Tensor) -> Tensor:
        return self.preconditioner(residual)


class _DataSystem(_Whitened):
    """`W (N / b^2 + D C D^+) W u = W d / b`, where `r = W u` and W is the root of the QE's filter."""

    def __init__(self, wiener: WienerFilter) -> None:
        super().__init__(wiener)
        noise, self.spectra = self.noise, wiener.spectra
        self.root = power(isotropic_filter(wiener.lensed, noise.inverse_power), 0.5)
        self.white_noise = self.root @ power(diagonal(noise.inverse_power), -1) @ self.root

    def solve(self, data: Tensor, tolerance: float, start: Tensor | None) -> Filtered:
        descent = multiply(self.root @ _unweigh(self.noise), data)
        if start is None:
            value, image = torch.zeros_like(data), multiply(0 * self.spectra, data)
        else:
            value, image = start, self.forward(start)
            descent -= self.backward(value, image)
        found = conjugate_gradients(self, value, image, descent, tolerance, MAX_STEPS)
        return Filtered(image, multiply(self.root, value), value, found.steps)

    def forward(self, p: Tensor) -> Tensor:
        return multiply(self.spectra, self.lensing.adjoint(multiply(self.root, p), self.b_modes))

    def backward(self, p: Tensor, image: Tensor) -> Tensor:
        return multiply(self.white_noise, p, multiply(self.root, self.lensing(image)))
