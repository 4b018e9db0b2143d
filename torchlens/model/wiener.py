"""The Wiener filter at a fixed deflection (Eq. 5 of Legrand et al. 2025).

    (C^-1 + D^+ B^+ N^-1 B D) x = D^+ B^+ N^-1 d,      r = B^+ N^-1 (d - B D x)

It is solved in whitened variables, for x or for r. Tolerances are absolute: the error per mode in the
norm of the system, whose square is the excess chi^2.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchlens.model.design import Design
from torchlens.model.fields import Lensing, diagonal, mixed, multiply, power, spin_fields
from torchlens.model.noise import IsotropicNoise, Noise
from torchlens.model.preconditioner import Preconditioner
from torchlens.model.theory import Theory
from torchlens.model.unlensing import Unlensing
from torchlens.solvers.cg import Solution, System, conjugate_gradients
from torchlens.sphere import dot

MAX_STEPS = 3000
# The chi^2 of an E mode that only lensing brings into its range, above which the system for x is slow.
SHARP_EDGE = 2.5
# Lensing B over the noise, above which the system for r gains time by delensing in its preconditioner.
WORTH_DELENSING = 1.2
# More than the share of its first residual that a solve loses to rounding.
ROUNDING = 1e-5


@dataclass
class Filtered:
    sky: Tensor  # x, the Wiener-filtered sky
    residual: Tensor  # r, the inverse-variance-filtered data
    state: Any  # from which a solve at a nearby deflection can start
    steps: list[int]
    # D^+ r - C^-1 x, which an exact solution would not have. Data-space solutions never do.
    lag: Tensor | None = None

    def mixed(self, rows: NDArray) -> "Filtered":
        """What the filter would give for these linear combinations of its batch."""
        lag = None if self.lag is None else mixed(rows, self.lag)
        return Filtered(mixed(rows, self.sky), mixed(rows, self.residual), None, [0] * len(rows), lag)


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
        self.b_modes = "b" in noise.components and bool(self.spectra[:, -1, -1].any())
        self.lensed = lensed = theory.matrix("lensed", noise.components, noise.lmax)
        self.lensed_filter = isotropic_filter(lensed, noise.inverse_power)
        # Modes outside the ranges are seen only through lensing. Where they stand far above the noise, as T
        # below lmin always does, the system for x is slow.
        self.in_data_space = isinstance(noise, IsotropicNoise) and (
            "t" in noise.components or self._edge_chi2(theory.phi) > SHARP_EDGE
        )

        ell = np.arange(noise.lmax + 1)
        slopes = np.diagonal(lensed, 0, 1, 2).T @ ((2 * ell + 1) * ell * (ell + 1) / (4 * np.pi))
        errors = np.diagonal(self.lensed_filter, 0, 1, 2).T if self.in_data_space else noise.inverse_power
        # The power of r times grad x that a unit error of the solution can cause.
        self.leverage = sum(
            slopes[part].sum() * errors[part].max() for _, part in spin_fields(noise.components)
        )

    def solve(
        self, data: Tensor, lensing: Lensing, tolerance: float, start: Tensor | None = None
    ) -> Filtered:
        """Filter a batch of `N^-1 d`. `start`, an earlier state, is overwritten."""
        noise = self.noise
        if isinstance(noise, IsotropicNoise) and lensing.phi is None:
            residual = multiply(
                isotropic_filter(self.spectra, noise.inverse_power) @ unweighting(noise), data
            )
            return Filtered(multiply(self.spectra, residual), residual, None, [0] * len(data))
        system = (DataSystem if self.in_data_space else SkySystem)(self, lensing)
        return system.solve(data, tolerance, start)

    @cached_property
    def design(self) -> Design:
        return Design(self.noise, self.spectra)

    @cached_property
    def preconditioner(self) -> Preconditioner:
        return Preconditioner(self.noise, self.design)

    def _edge_chi2(self, potential: NDArray) -> float:
        """Roughly, that of the E modes at the ends of their range when they are deflected."""
        big_l, ends = np.arange(len(potential)), np.array(self.noise.experiment.limits("e"))
        variance = (2 * big_l + 1) * big_l * (big_l + 1) @ potential / (8 * np.pi)
        moved = np.minimum(variance * ends * (ends - 1), 1)
        return float((moved * self.spectra[ends, -2, -2] * self.noise.inverse_power[-2, ends]).max())


def unweighting(noise: Noise) -> NDArray:
    """From `N^-1 d` to `d / b`."""
    return diagonal(noise.used / np.where(noise.used, noise.level * noise.transfer, 1))


class Whitened(System):
    def __init__(self, wiener: WienerFilter, lensing: Lensing) -> None:
        self.wiener, self.noise, self.lensing = wiener, wiener.noise, lensing

    @abstractmethod
    def solve(self, data: Tensor, tolerance: float, start: Tensor | None) -> Filtered: ...

    def dot(self, a: Tensor, b: Tensor) -> Tensor:
        return dot(a, b).sum(1) / (self.noise.sky_fraction * (self.noise.lmax + 1) ** 2)


class SkySystem(Whitened):
    """`(1 + G^+ N^-1 G) z = G^+ N^-1 d`, with G and the prior of `Design`."""

    def __init__(self, wiener: WienerFilter, lensing: Lensing) -> None:
        super().__init__(wiener, lensing)
        self.design, self.band = wiener.design, slice(self.noise.lmax + 1)

    def solve(self, data: Tensor, tolerance: float, start: Tensor | None) -> Filtered:
        # The image is kept as N^-1 (G z - d), so that r needs no further deflection.
        image = -data if start is None else self.forward(start).sub_(data)
        value = multiply(0 * self.design.sky.mT, data) if start is None else start
        descent = self.backward(value, image).neg_()
        rounds = not isinstance(self.noise, IsotropicNoise) and (
            ROUNDING**2 * self.dot(descent, descent).max() > tolerance**2
        )
        # A start that is left as it is would resist every new deflection, so each takes one step.
        found = conjugate_gradients(self, value, image, descent, tolerance, MAX_STEPS, min_steps=1)
        if rounds:
            found = self._refined(found, tolerance)
        residual = multiply(-self.design.to_residual, image)
        lag = multiply(self.design.unwhiten, found.residual)
        return Filtered(multiply(self.design.sky, value), residual, value, found.steps, lag)

    def _refined(self, found: Solution, tolerance: float) -> Solution:
        """With its true residual. The solver's keeps the rounding of its first, far larger, values.

        Weakly held modes take that up in full, so a solve goes on if it exceeds the tolerance.
        """
        value, image = found.value, found.image
        left = self.backward(value, image).neg_()
        drift = found.residual.sub_(left)
        drifted = self.dot(drift, drift) > tolerance**2
        if not drifted.any():
            return Solution(value, image, left, found.steps)
        limits = torch.where(drifted, tolerance, torch.inf)
        more = conjugate_gradients(self, value, image, left, limits, MAX_STEPS)
        return Solution(value, image, more.residual, np.add(found.steps, more.steps).tolist())

    def observed(self, z: Tensor) -> Tensor:
        """G z."""
        sky = multiply(self.design.beam[self.band], self.lensing(multiply(self.design.sky, z)))
        return multiply(self.design.nuisance[self.band], z, sky)

    def forward(self, p: Tensor) -> Tensor:
        observed = self.observed(p)
        return multiply(self.design.precision[self.band], observed, self.noise.weigh(observed))

    def backward(self, p: Tensor, image: Tensor) -> Tensor:
        design = self.design
        delensed = self.lensing.adjoint(multiply(design.beam[self.band], image), self.wiener.b_modes)
        return multiply(
            design.nuisance.mT, image, multiply(design.sky.mT, delensed, multiply(design.prior, p))
        )

    def precondition(self, residual: Tensor) -> Tensor:
        return self._preconditioner(residual)

    @cached_property
    def _preconditioner(self) -> Callable[[Tensor], Tensor]:
        return self.wiener.preconditioner.at(self.lensing)


class DataSystem(Whitened):
    """`W (N / b^2 + D C D^+) W u = W d / b`, where `r = W u` and W is the root of the QE's filter."""

    def __init__(self, wiener: WienerFilter, lensing: Lensing) -> None:
        super().__init__(wiener, lensing)
        self.spectra, self.root = wiener.spectra, power(wiener.lensed_filter, 0.5)
        self.white_noise = self.root @ power(diagonal(self.noise.inverse_power), -1) @ self.root

    def solve(self, data: Tensor, tolerance: float, start: Tensor | None) -> Filtered:
        descent = multiply(self.root @ unweighting(self.noise), data)
        if start is None:
            value, image = torch.zeros_like(data), multiply(0 * self.spectra, data)
        else:
            value, image = start, self.forward(start)
            descent -= self.backward(value, image)
        found = conjugate_gradients(self, value, image, descent, tolerance, MAX_STEPS)
        return Filtered(image, multiply(self.root, value), value, found.steps)

    def forward(self, p: Tensor) -> Tensor:
        return multiply(self.spectra, self.lensing.adjoint(multiply(self.root, p), self.wiener.b_modes))

    def backward(self, p: Tensor, image: Tensor) -> Tensor:
        return multiply(self.white_noise, p, multiply(self.root, self.lensing(image)))

    def precondition(self, residual: Tensor) -> Tensor:
        return self._preconditioner(residual)

    @cached_property
    def _preconditioner(self) -> Callable[[Tensor], Tensor]:
        """W takes lensing B for noise. Where that is far off, E and B are filtered on the unlensed sky."""
        noise, lensed = self.noise, self.wiener.lensed[:, -2:, -2:]
        if self.lensing.phi is None or "b" not in noise.components:
            return super().precondition
        if (lensed[:, 1, 1] * noise.inverse_power[-1]).max() < WORTH_DELENSING:
            return super().precondition
        # Lensing carries modes past the ranges' upper ends, and they must keep their weight there.
        ell, ends = np.arange(len(self.spectra)), [noise.experiment.limits(c)[1] for c in "eb"]
        rows = zip(noise.inverse_power[-2:], ends, strict=True)
        extended = np.array([row[np.minimum(ell, end)] for row, end in rows])
        unlensed = isotropic_filter(self.spectra[:, -2:, -2:], extended)
        unwhiten = power(self.wiener.lensed_filter, -0.5)[:, -2:]
        # What is left is T, given E.
        polarised = unwhiten.mT @ isotropic_filter(lensed, noise.inverse_power[-2:]) @ unwhiten
        rest = np.eye(len(noise.components)) - polarised
        unlensing = Unlensing(self.lensing, "eb", noise.lmax)

        def delensed(residual: Tensor) -> Tensor:
            filtered = multiply(unlensed, unlensing(multiply(unwhiten, residual)))
            return multiply(rest, residual, multiply(unwhiten.mT, unlensing.adjoint(filtered)))

        return delensed
