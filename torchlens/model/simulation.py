"""Simulated skies, and their splits."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchlens.errors import InputError
from torchlens.model.experiment import Experiment
from torchlens.model.fields import Lensing, by_spin, diagonal, multiply, power
from torchlens.model.random import Key, white_alm, white_pixels
from torchlens.model.theory import Theory
from torchlens.sphere import Engine, almxfl, get_engine, lmax_of, resize
from torchlens.sphere.memory import require_memory
from torchlens.sphere.pixels import Pixels, Sampler

OVERSAMPLING = 1.1


def convergence(phi: Tensor) -> Tensor:
    """kappa = L (L + 1) phi / 2."""
    ell = np.arange(lmax_of(phi) + 1.0)
    return almxfl(phi, ell * (ell + 1) / 2)


@dataclass(frozen=True)
class Sky:
    splits: Any  # a tensor; a pixell map if only that can carry the geometry
    phi: Tensor  # up to the experiment's lmax
    pixels: Pixels | None

    @property
    def kappa(self) -> Tensor:
        return convergence(self.phi)


class Simulator:
    """Each field has its own random stream, so one seed is the same sky in every experiment.

    `colour`, of shape `(components, lmax + 1)`, multiplies the experiment's noise power.
    """

    def __init__(
        self,
        theory: Theory,
        experiment: Experiment,
        engine: Engine,
        pixels: Pixels | None,
        colour: NDArray | None = None,
    ) -> None:
        experiment.require_same_sky(theory)
        self.theory, self.experiment, self.engine, self.pixels = theory, experiment, engine, pixels
        self.components, self.coverage = experiment.components, experiment.coverage
        self.lmax_sky = min(experiment.lmax_sky, *map(theory.lmax, ("unlensed", "lensed")))
        # A mask couples the sky above lmax into the band, so such maps must hold it.
        self.lmax = experiment.lmax if self.coverage is None else self.lmax_sky
        beyond = ((0, 0), (0, self.lmax - experiment.lmax))
        self.colour = None if colour is None else np.pad(colour, beyond, "edge")

    def gaussian_sky(self, key: Key, kind: str, lmax: int) -> Tensor:
        """A batch of one sky with the `unlensed` spectra, or with the `lensed` ones and the foregrounds."""
        sky = self.gaussian_cmb(key, kind, lmax)
        return self.with_foregrounds(sky, key) if kind == "lensed" else sky

    def gaussian_cmb(self, key: Key, kind: str, lmax: int) -> Tensor:
        rows = ["teb".index(component) for component in self.components]
        root = power(self.theory.matrix(kind, "teb", lmax), 0.5)[:, rows]
        count = np.flatnonzero(root.any(axis=(0, 1)))[-1] + 1
        return multiply(root[:, :, :count], white_alm((*key, "cmb"), count, lmax, self.engine))

    def with_foregrounds(self, sky: Tensor, key: Key) -> Tensor:
        """Add Gaussian foregrounds, if the experiment has any, to a batch of one sky."""
        lmax = lmax_of(sky)
        root = np.sqrt(self.experiment.foreground_power(lmax))
        if not root.any():
            return sky
        return sky + almxfl(white_alm((*key, "foregrounds"), len(root), lmax, self.engine), root)

    def lensed_sky(self, key: Key, lens: Key | None = None, sign: int = 1) -> tuple[Tensor, Tensor]:
        """A batch of one lensed sky, and its potential: `sign` times that of the key `lens` if given."""
        lmax = self.lmax_sky
        white = white_alm((*(lens or key), "phi"), 1, lmax, self.engine)[0, 0]
        phi = almxfl(white, sign * np.sqrt(self.theory.phi))
        lensing = Lensing(self.engine, self.components, lmax, self.lmax, int(OVERSAMPLING * lmax), phi)
        return self.with_foregrounds(lensing(self.gaussian_sky(key, "unlensed", lmax)), key), phi

    def observe(self, sky: Tensor, key: Key, beam: NDArray, noise: float) -> Tensor:
        """The data of a sky, `(components, ...)`, with `noise` times the co-add's noise power."""
        count, lmax = len(self.components), self.lmax
        white = self.experiment.white_power()[:, None]
        smooth = self.experiment.noise_power(lmax) - (0 if self.coverage is None else white)
        smooth = noise * np.maximum(smooth, 0) * (np.arange(lmax + 1) >= 2)
        if self.colour is not None:
            smooth *= self.colour
        alm = almxfl(sky, beam)
        if smooth.any():
            draw = white_alm((*key, "noise"), count, lmax, self.engine)
            # Noise is added to pixels, so their window must not smooth it.
            multiply(diagonal(np.sqrt(smooth) / self.experiment.windows(self.pixels, lmax)), draw, alm)
        if self.pixels is None:
            return alm[0]
        maps = by_spin(self._sampler.synthesis, alm, self.components)[0]
        if self.coverage is not None and noise:
            draw = white_pixels((*key, "pixels"), count, self._sampler.spans, self.engine).view(maps.shape)
            maps.addcmul_(self._coloured(draw), self._pixel_scatter, value=noise**0.5)
        return self._sampler.put(maps)

    def _coloured(self, draw: Tensor) -> Tensor:
        """White pixels with their power times `colour`. They are not yet scaled by the depth."""
        if self.colour is None or self.pixels is None:
            return draw
        sampler, gain = self._bare_sampler, np.sqrt(self.colour)
        root = self.engine.tensor(np.sqrt(sampler.area))
        alm = by_spin(sampler.adjoint, (draw * root)[None], self.components)
        change = by_spin(sampler.synthesis, almxfl(alm, gain - 1), self.components)[0]
        return draw.add_(change.mul_(root))

    @cached_property
    def _bare_sampler(self) -> Sampler:
        # A ring has noise all the way round, which its copies would add up.
        engine = self.engine.on(self.engine.patch.unrepeated)
        return self.experiment.sampler(engine, self.pixels, self.experiment.lmax, window=False)

    @cached_property
    def _sampler(self) -> Sampler:
        return self.experiment.sampler(self.engine, self.pixels, self.lmax)

    @cached_property
    def _pixel_scatter(self) -> Tensor:
        assert self.coverage is not None
        if self.coverage.ivar is not None:
            return self._sampler.take(self.coverage.ivar).rsqrt().nan_to_num_(posinf=0.0)
        ivar = np.multiply.outer(1 / self.experiment.white_power(), self._sampler.area)
        return self.engine.tensor(ivar).rsqrt().nan_to_num_(posinf=0.0)


def simulate(
    theory: Theory,
    experiment: Experiment,
    n_splits: int = 4,
    seed: int = 0,
    *,
    pixels: Pixels | None = None,
    device: str | torch.device | None = None,
    engine: str | None = None,
    precision: str = "single",
) -> Sky:
    """A lensed sky, and splits of it with independent noise.

    The splits are alm, or maps if the experiment has an ivar or a mask or `pixels` is given.
    """
    for name, value, least in (("n_splits", n_splits, 1), ("seed", seed, 0)):
        if not isinstance(value, int | np.integer) or value < least:
            raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    pixels = pixels or experiment.pixels
    chosen = get_engine(device, engine, precision).on(experiment.patch.unrepeated)
    simulator = Simulator(theory, experiment, chosen, pixels)
    for kind in ("unlensed", "lensed", "phi"):
        theory.require(kind, experiment.lmax_sky, "a simulation", experiment.components)
    experiment.require_room(pixels)
    lmax, count = experiment.lmax_sky, len(experiment.components)
    size = experiment.lmax**2 if pixels is None else math.prod(pixels.shape)
    needed = chosen.workspace(chosen.lensing_grid(int(OVERSAMPLING * lmax)), lmax)
    needed += count * ((n_splits + 2) * size + 6 * lmax**2) * chosen.real.itemsize
    require_memory(needed, chosen.device, "This simulation", "Lower lmax or n_splits.")

    weights = experiment.weights(n_splits)
    beams = np.broadcast_to(experiment.beams(simulator.lmax), (n_splits, simulator.lmax + 1))
    sky, phi = simulator.lensed_sky(("sky", int(seed)))
    splits: Any = None
    for index, (beam, weight) in enumerate(zip(beams, weights, strict=True)):
        split = simulator.observe(sky, ("sky", int(seed), index), beam.copy(), 1 / weight)
        if splits is None:
            splits = split.new_empty(n_splits, *split.shape)
        splits[index] = split
    if pixels is not None and experiment.pixels is None and len(pixels.shape) == 2:
        splits = pixels.wrap(splits)
    return Sky(splits, resize(phi, experiment.lmax), pixels)
