"""Skies hidden by the mask, or by shallow noise: Jacobi's method on blobs of all widths and places."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchlens.model.design import Design
from torchlens.model.fields import Lensing, multiply
from torchlens.model.noise import PixelNoise
from torchlens.sphere import Transform, almxfl, n_alm, resize
from torchlens.sphere.alm import expand, repeating
from torchlens.sphere.wigner import Angles

# Adds its share of the preconditioned residual to its second argument.
Term = Callable[[Tensor, Tensor], object]


class Tuning(NamedTuple):
    finest: float  # the narrowest blob's band limit over the last signal-dominated multipole
    ratio: float  # of the band limits of one blob and the next
    oversampling: float  # of the grid of their places
    taper: float  # of a blob whose signal-to-noise ratio is 1
    strength: float  # the share of the prior that the blobs add up to
    fading: tuple[float, float]  # a and n in a blob's weight, (1 + a chi^2)^-n


# By spin. Found by trial.
TUNING = {0: Tuning(1.35, 2.0, 1.25, 2.0, 1.0, (0.35, 2.0)), 2: Tuning(0.85, 2.3, 1.0, 7.0, 0.2, (0.3, 0.7))}
# Blobs are made where the signal-to-noise ratio exceeds this, down to this band limit.
SIGNAL_DOMINATED, WIDEST = 3.0, 4
# A component whose ratio never reaches this, such as lensing B, converges well enough without them.
WORTH_BLOBS = 30.0
# Blobs that reach this share of a sharp end of the range lie on the observed sky, where that end is. Undoing
# their deflection leaks this share of their power.
NEAR_END, LEAK = 0.75, 1e-4
# Blobs taper off towards lmax. Where the ratio there is above this, one of concentric rings covers this last
# share of the band, with this strength.
WORTH_RINGS, RING_WIDTH, RING_STRENGTH = 60.0, 0.4, 0.4


@dataclass(frozen=True)
class Blob:
    """A band-limited bump of one width in T, or the compact pattern of pure E or B that derives from one."""

    shape: (
        Tensor  # at each coefficient, scaled so that the blobs of all widths and places add up to the prior
    )
    index: Tensor  # of those coefficients among the narrowest blob's
    footprint: NDArray  # smooths the data's weights into the blob's chi^2, over that of the prior
    fading: tuple[float, float]
    rings: Transform
    observed: bool  # whether it lies on the observed sky rather than on the unlensed one


class Blobs:
    def __init__(self, noise: PixelNoise, design: Design) -> None:
        self.noise = noise
        self.blobs = [
            _blobs_of(noise, row, design.observed_precision[row, : noise.lmax + 1], design.sharp[row])
            for row in range(len(noise.components))
        ]
        self.lifts = np.split(design.lift, len(self.blobs), axis=2)
        # The square of a blob has twice its band limit. Cut any lower, it rings far into the mask.
        reach = max((len(blob.footprint) - 1 for blobs in self.blobs for blob in blobs), default=0)
        sampler = noise.sampler
        if reach > noise.lmax:
            sampler = noise.experiment.sampler(noise.engine, noise.pixels, reach, window=False)
        moments = sampler.adjoint(noise.weights[:, None])
        self.observed_terms = self._terms(moments, observed=True)
        self.moments = resize(moments, noise.lmax)

    def terms(self, lensing: Lensing) -> list[Term]:
        """Of the blobs on the unlensed sky, where the mask's edge has moved."""
        moments = self.moments
        if lensing.phi is not None:
            moments = lensing.unlensed.adjoint(lensing.lensed.synthesis(moments))
        return self._terms(moments, observed=False)

    def _terms(self, moments: Tensor, observed: bool) -> list[Term]:
        planes = moments.expand(len(self.blobs), -1, -1) if len(moments) == 1 else moments
        terms = []
        for lift, blobs, plane, white in zip(
            self.lifts, self.blobs, planes, self.noise.white[:, 0], strict=True
        ):
            chosen = [blob for blob in blobs if blob.observed == observed]
            weights = [self._weights(blob, plane, 1 / white) for blob in chosen]
            weighted = [(blob, each) for blob, each in zip(chosen, weights, strict=True) if each is not None]
            if weighted:
                terms.append(self._term(lift, blobs[0].rings.lmax, weighted))
        return terms

    def _weights(self, blob: Blob, moments: Tensor, level: float) -> Tensor | None:
        """How much freer the blob is at each place than at the mean depth."""
        engine, grid, lmax = self.noise.engine, blob.rings.grid, len(blob.footprint) - 1
        seen = engine.rings(grid, lmax).synthesis(almxfl(resize(moments, lmax), blob.footprint)).abs_()
        seen += blob.observed * LEAK * blob.footprint[0] * level
        a, n = blob.fading
        freedom = (1 + a * seen) ** -n - (1 + a * blob.footprint[0] * level) ** -n
        if freedom.max() * blob.footprint[0] * level < 0.1:
            return None
        return freedom.clamp_(min=0).mul_(engine.tensor(np.repeat(grid.weights, grid.nphi)))

    @staticmethod
    def _term(lift: NDArray, lmax: int, blobs: list[tuple[Blob, Tensor]]) -> Term:
        def term(residual: Tensor, out: Tensor) -> None:
            source = multiply(lift[: lmax + 1].mT, residual)
            total = torch.zeros_like(source)
            for blob, weights in blobs:
                maps = blob.rings.synthesis(source.index_select(-1, blob.index).mul_(blob.shape))
                total.index_add_(-1, blob.index, blob.rings.adjoint(maps.mul_(weights)).mul_(blob.shape))
            multiply(lift, total, out)

        return term


def _blobs_of(noise: PixelNoise, row: int, precision: NDArray, sharp: bool) -> list[Blob]:
    """From narrow to wide, for a component of the observed sky with this prior precision."""
    component, level = noise.components[row], noise.level[row]
    spin, end = 0 if component == "t" else 2, noise.experiment.limits(component)[1]
    ell, tuning, engine = np.arange(len(precision), dtype=float), TUNING[spin], noise.engine
    ratio = np.divide(level, precision, out=np.zeros_like(level), where=precision > 0)
    finest = tuning.finest * np.flatnonzero(ratio > SIGNAL_DOMINATED).max(initial=0)
    if sharp:  # a blob that lmax cuts off is not compact
        finest = min(finest, noise.lmax + 1)
    if finest <= WIDEST or ratio.max() < WORTH_BLOBS:
        return []
    limits = finest / tuning.ratio ** np.arange(np.log(finest / WIDEST) / np.log(tuning.ratio))[:, None]
    modes, height = (2 * ell + 1) / (4 * np.pi), np.sqrt(np.maximum(1 - ell * (ell + 1) / limits**2, 0))
    # The exponential of a semicircle is nearly the most compact function of its band limit. Its tails
    # fall with the taper, and must stay near the noise.
    taper = tuning.taper + 0.4 * np.log1p((height * ratio) @ modes / (height @ modes))
    strengths = np.ones(len(limits))
    if sharp and ratio[-1] > WORTH_RINGS:
        half = RING_WIDTH * noise.lmax / 2
        height = np.vstack([np.sqrt(np.maximum(1 - ((noise.lmax + 1 - ell) / half - 1) ** 2, 0)), height])
        limits, taper = np.vstack([[noise.lmax], limits]), np.append(0.4 * np.log1p(ratio[-1]), taper)
        strengths = np.append(RING_STRENGTH, strengths)
    derivative = np.sqrt(np.abs((ell - 1) * ell * (ell + 1) * (ell + 2))) if spin else 1
    shapes = (precision > 0) * derivative * np.expm1(taper[:, None] * height)
    norms = (shapes**2 * precision) @ modes
    limits, shapes = limits[norms > 0, 0], shapes[norms > 0] / np.sqrt(norms[norms > 0, None])
    shares = shapes**2 * precision
    density = 1 / shares.max(1)
    density /= shares @ (modes * (density @ shares))
    density *= strengths[norms > 0]
    limits = np.minimum(limits, noise.lmax).astype(int).tolist()
    repeats, blobs = engine.patch.repeats, []
    places = repeating(torch.arange(n_alm(limits[0], repeats), device=engine.device), repeats)
    for lmax, shape, count in zip(limits, shapes, density, strict=True):
        observed = sharp and lmax > NEAR_END * end
        reach = 2 * lmax if observed else min(2 * lmax, noise.lmax)
        angles = Angles(2 * lmax + reach)
        profile = angles.correlation(shape[: lmax + 1], 0, spin) ** 2
        footprint = angles.spectrum(profile, 0, 0, reach)
        rings = engine.rings(engine.lensing_grid(int(tuning.oversampling * lmax)), lmax)
        index = resize(places, lmax)
        scaled = expand(shape * np.sqrt(tuning.strength * count), torch.empty_like(index, dtype=engine.real))
        blobs.append(Blob(scaled, index, footprint, tuning.fading, rings, observed))
    return blobs
