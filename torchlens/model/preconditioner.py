"""Approximate inverses of the Wiener filter's system, as sums over kinds of modes.

The isotropic inverse is right where the sky is observed at its mean depth. It is too small, by up to the
signal-to-noise ratio, for two kinds of sky that the data cannot see. Each gets a term of its own.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchlens.model.design import Design
from torchlens.model.fields import Lensing, multiply, power
from torchlens.model.noise import Noise, PixelNoise
from torchlens.sphere import Transform, almxfl, resize, spectrum
from torchlens.sphere.wigner import Angles

# Adds its share of the preconditioned residual to its second argument.
Term = Callable[[Tensor, Tensor], None]

# Blobs are made where the signal-to-noise ratio exceeds this, in widths that differ by this factor.
SIGNAL_DOMINATED, WIDTH_RATIO = 3.0, 1.7
# A component whose ratio never reaches this, such as lensing B, converges well enough without them.
WORTH_BLOBS = 30.0
# By spin: the narrowest blob's multipole over the last signal-dominated one; the share of the prior that
# the blobs add up to; and a and n in a blob's weight, (1 + a chi^2)^-n. Found by trial.
TUNING = {0: (0.5, 1.0, 0.5, 2), 2: (0.3, 0.3, 0.15, 1)}
# The share of a field's lensing that is left after deflecting it back by minus the deflection, in power.
SECOND_ORDER = 0.01
# Deflecting back is worth its transforms when lensing makes a mode's chi^2 this many times its prior's.
WORTH_REVERSING = 3.0


class Preconditioner:
    def __init__(self, noise: Noise, design: Design) -> None:
        self.noise, self.design = noise, design
        matrix = design.undeflected
        stiffness = np.eye(matrix.shape[2]) + matrix.mT @ (design.level + design.precision) @ matrix
        self.isotropic = design.prior @ np.linalg.inv(stiffness)
        self.blobs = _blobs(noise, design) if isinstance(noise, PixelNoise) else None

    def at(self, lensing: Lensing) -> Callable[[Tensor], Tensor]:
        terms = [] if self.blobs is None else self.blobs.terms(lensing)
        if self.design.free.any():
            terms.append(self._below_lmin(lensing))

        def apply(residual: Tensor) -> Tensor:
            out = multiply(self.isotropic, residual)
            for term in terms:
                term(residual, out)
            return out

        return apply

    def _below_lmin(self, lensing: Lensing) -> Term:
        """Skies whose lensed image lies below lmin, where the nuisance field cancels it."""
        design = self.design
        lmax = max(int(np.flatnonzero(design.free.any(axis=(1, 2)))[-1]), 4)
        # From each free unknown to the unlensed sky that cancels it, and on to all the unknowns.
        sky = power(design.beam, -1) @ design.nuisance @ design.free
        whitened = design.sky.mT @ power(design.sky @ design.sky.mT, -1) @ sky
        null, energy = whitened - design.free, (whitened**2).sum(1)
        reverse = None
        if lensing.phi is not None:
            # Lensing spreads such a sky into the band, by the deflection times its gradient.
            ell, matrix = np.arange(len(sky)), design.undeflected
            potential = spectrum(lensing.phi).cpu().numpy()[: len(ell)]
            big_l = ell[: len(potential)]
            spread = (2 * big_l + 1) * big_l * (big_l + 1) * potential / (8 * np.pi)
            absorb = self.isotropic @ matrix.mT @ design.level @ design.beam
            seen = design.beam @ design.level @ design.beam
            unabsorbed = seen - design.beam @ design.level @ matrix @ absorb

            def misfit(weight: NDArray) -> NDArray:
                total = np.diag(np.tensordot(spread, weight[big_l], 1))
                return (ell * (ell + 1))[:, None] * (total @ sky**2)

            if (misfit(seen) > WORTH_REVERSING * energy).any():
                reverse = lensing.reversed(lmax)
            energy = energy + misfit(seen if reverse is None else unabsorbed + SECOND_ORDER * seen)
        scale = power(energy[:, :, None] * np.eye(energy.shape[1]), -0.5)
        null, sky = null @ scale, (sky @ scale)[: lmax + 1]

        def term(residual: Tensor, out: Tensor) -> None:
            amplitude = multiply(null[: lmax + 1].mT, residual)
            if reverse is not None:
                pull = multiply(absorb.mT, residual)
                multiply(sky.mT, reverse.adjoint(pull) - resize(pull, lmax), amplitude)
                low = multiply(sky, amplitude)
                multiply(absorb, reverse(low).sub_(resize(low, len(null) - 1)), out)
            multiply(null, amplitude, out)

        return term


@dataclass(frozen=True)
class Blob:
    """A Gaussian bump of one width in T, or the compact pattern of pure E or B that derives from one."""

    shape: NDArray  # in l, scaled so that the blobs of all widths and places add up to the prior
    footprint: NDArray  # smooths the data's weights into the blob's chi^2, over that of the prior
    fading: list[float]
    rings: Transform


@dataclass(frozen=True)
class Blobs:
    """Skies hidden by the mask, or by shallow noise: Jacobi's method on blobs of all widths and places."""

    noise: PixelNoise
    moments: Tensor  # the alm of the weights of each component
    lifts: list[NDArray]  # from a component of the observed sky to the unknowns
    blobs: list[list[Blob]]

    def terms(self, lensing: Lensing) -> list[Term]:
        moments = self.moments
        if lensing.phi is not None:  # blobs lie on the unlensed sky, where the mask's edge has moved
            moments = lensing.unlensed.adjoint(lensing.lensed.synthesis(moments))
        planes = moments.expand(len(self.blobs), -1, -1) if len(moments) == 1 else moments
        weighted = [
            [(blob, weights) for blob in blobs if (weights := self._weights(blob, plane, level)) is not None]
            for blobs, plane, level in zip(self.blobs, planes, 1 / self.noise.white[:, 0], strict=True)
        ]
        return [self._term(lift, blobs) for lift, blobs in zip(self.lifts, weighted, strict=True) if blobs]

    def _weights(self, blob: Blob, moments: Tensor, level: float) -> Tensor | None:
        """How much freer the blob is at each place than at the mean depth."""
        engine, grid, lmax = self.noise.engine, blob.rings.grid, len(blob.footprint) - 1
        seen = engine.rings(grid, lmax).synthesis(almxfl(resize(moments, lmax), blob.footprint)).abs_()
        a, n = blob.fading
        freedom = (1 + a * seen) ** -n - (1 + a * blob.footprint[0] * level) ** -n
        if freedom.max() * blob.footprint[0] * level < 0.1:
            return None
        return freedom.clamp_(min=0).mul_(engine.tensor(np.repeat(grid.weights, grid.nphi)))

    @staticmethod
    def _term(lift: NDArray, blobs: list[tuple[Blob, Tensor]]) -> Term:
        def term(residual: Tensor, out: Tensor) -> None:
            # Down and up a pyramid, so that wide blobs never touch long arrays.
            sources = [multiply(lift[: blobs[0][0].rings.lmax + 1].mT, residual)]
            for blob, _ in blobs[1:]:
                sources.append(resize(sources[-1], blob.rings.lmax))
            total = torch.zeros_like(sources[-1])
            for blob, weights in reversed(blobs):
                maps = blob.rings.synthesis(almxfl(sources.pop(), blob.shape)).mul_(weights)
                total = almxfl(blob.rings.adjoint(maps), blob.shape).add_(resize(total, blob.rings.lmax))
            multiply(lift, total, out)

        return term


def _blobs(noise: PixelNoise, design: Design) -> Blobs:
    matrix = design.undeflected
    inverse = power(matrix @ matrix.mT, -1)
    precision = np.diagonal(inverse + design.precision, axis1=1, axis2=2).T[:, : noise.lmax + 1]
    blobs = [
        _blobs_of(noise, 0 if component == "t" else 2, precision[row], noise.level[row])
        for row, component in enumerate(noise.components)
    ]
    lifts = np.split(matrix.mT @ inverse, len(blobs), axis=2)
    return Blobs(noise, noise.sampler.adjoint(noise.weights[:, None]), lifts, blobs)


def _blobs_of(noise: PixelNoise, spin: int, precision: NDArray, level: NDArray) -> list[Blob]:
    """From narrow to wide, for a component of the observed sky with this prior precision."""
    ell = np.arange(len(precision), dtype=float)
    dominated = np.flatnonzero((precision > 0) & (level > SIGNAL_DOMINATED * precision))
    narrowest, strength, *fading = TUNING[spin]
    finest = narrowest * dominated.max(initial=0)
    if finest <= 1 or (level[dominated] / precision[dominated]).max() < WORTH_BLOBS:
        return []
    scales = finest / WIDTH_RATIO ** np.arange(np.log(finest) / np.log(WIDTH_RATIO))[:, None]
    derivative = np.sqrt(np.abs((ell - 1) * ell * (ell + 1) * (ell + 2))) if spin else 1
    shapes = (precision > 0) * derivative * np.exp(-ell * (ell + 1) / (2 * scales**2))
    modes = (2 * ell + 1) / (4 * np.pi)
    norms = (shapes**2 * precision) @ modes
    shapes = shapes[norms > 0] / np.sqrt(norms[norms > 0, None])
    shares = shapes**2 * precision
    density = 1 / shares.max(1)
    density /= shares @ (modes * (density @ shares))
    blobs = []
    for shape, count in zip(shapes, density, strict=True):
        # Cutting a blob short makes it ring, which is harmless only below the noise.
        audible = np.flatnonzero(count * shape**2 * level > 0.3)
        if audible.size:
            lmax = max(int(audible[-1]), 4)
            angles = Angles(2 * lmax + noise.lmax)
            profile = angles.correlation(shape[: lmax + 1], 0, spin) ** 2
            footprint = angles.spectrum(profile, 0, 0, min(2 * lmax, noise.lmax))
            rings = noise.engine.rings(noise.engine.lensing_grid(lmax), lmax)
            blobs.append(Blob(shape * np.sqrt(strength * count), footprint, fading, rings))
    return sorted(blobs, key=lambda blob: -blob.rings.lmax)
