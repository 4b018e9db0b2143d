"""The noise that the filter assumes: the same in every direction, or pixel by pixel.

Data enter the estimators only as `N^-1 d`, in harmonic space. `reduce` makes that from a split, and
`weigh` from a model of the observed sky.
"""

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from torchlens.errors import InputError
from torchlens.model.coverage import BAD
from torchlens.model.experiment import Experiment
from torchlens.model.fields import by_spin, diagonal, multiply
from torchlens.model.large_scales import LargeScales
from torchlens.model.theory import Theory
from torchlens.solvers.cg import System, conjugate_gradients
from torchlens.sphere import Engine, almxfl, dot, resize
from torchlens.sphere.pixels import Pixels, Sampler

# Of the alm found from a whole map, relative to their norm.
ANALYSIS_ERROR = {"single": 5e-6, "double": 1e-13}
# The pixel filter trusts T to this signal-to-noise ratio at lmax, and no further.
TRUSTED = 7.0


class Noise(ABC):
    """Curves have shape `(components, lmax + 1)`."""

    level: NDArray  # what `weigh` multiplies by on the observed sky, on average
    nuisance: NDArray  # the power of an unlensed field that is fitted with the sky, and then dropped

    def __init__(self, experiment: Experiment, engine: Engine, pixels: Pixels | None) -> None:
        self.experiment, self.engine, self.pixels = experiment, engine, pixels
        self.components, self.lmax = experiment.components, experiment.lmax
        self.coverage = experiment.coverage
        self.used = experiment.ranges(self.lmax)
        self.transfer = self.used * experiment.common_beam(self.lmax)
        self.power = experiment.noise_power(self.lmax)
        self.white = experiment.white_power()[:, None]  # as the filter takes it
        self.window = experiment.windows(pixels, self.lmax)
        self.foreground = experiment.foreground_power(self.lmax)
        # By the filter, for which foregrounds are noise.
        self.assumed = self.power + self.foreground * (self.transfer * self.window) ** 2
        self.sky_fraction = 1.0 if self.coverage is None else self.coverage.sky_fraction

    @property
    def inverse_power(self) -> NDArray:
        """`b^2 / N_l` in the band and zero outside it: the isotropic equivalent of this noise."""
        return (self.transfer * self.window) ** 2 / np.where(self.used, self.assumed, 1)

    def of(self, experiment: Experiment) -> "Noise":
        """The same kind of model, on the same pixels, of another experiment."""
        return IsotropicNoise(experiment, self.engine, self.pixels)

    def observed(self, alm: Tensor) -> Tensor:
        """What `reduce` makes of a batch of beam-convolved skies."""
        if self.pixels is None:
            return self.weigh(alm)
        return torch.stack([self.reduce(self.sampler.put(maps)) for maps in self.synthesis(alm)])

    def reweighted(self, weighted: Tensor, other: "Noise") -> Tensor:
        """`N^-1 d` under this model, from that under another of the same pixels, weights and beam."""
        ratio = np.divide(self.level, other.level, out=np.zeros_like(self.level), where=other.level > 0)
        return almxfl(weighted, np.tile(ratio, (weighted.shape[-2] // len(ratio), 1)))

    @abstractmethod
    def weigh(self, alm: Tensor) -> Tensor:
        """`N^-1` of a batch of beam-convolved skies."""

    @abstractmethod
    def reduce(self, split: ArrayLike | Tensor) -> Tensor:
        """`N^-1` of one split, `(components, n_alm)`."""

    @abstractmethod
    def expected_power(self, sky: NDArray, noise: float) -> NDArray:
        """Roughly, the power after `reduce` of a sky with this power and `noise` times the co-add's."""

    @cached_property
    def sampler(self) -> Sampler:
        return self.experiment.sampler(self.engine, self.pixels, self.lmax)

    @cached_property
    def mask(self) -> Tensor:
        assert self.coverage is not None
        return self.sampler.take(self.coverage.mask)

    @cached_property
    def area(self) -> Tensor:
        """Of the pixels on the observed rings, in a shape that broadcasts."""
        return self.engine.tensor(self.sampler.area)

    def synthesis(self, alm: Tensor) -> Tensor:
        return by_spin(self.sampler.synthesis, alm, self.components)

    def adjoint(self, maps: Tensor) -> Tensor:
        return by_spin(self.sampler.adjoint, maps, self.components)

    def cleaned(self, split: ArrayLike | Tensor) -> Tensor:
        """A batch of one split on the observed rings: zero under the mask, and without T below lmin."""
        maps = self.sampler.take(split)[None]
        if self.coverage is None:
            return maps
        maps = torch.where((self.mask > 0) & (maps.abs() < BAD), maps, 0)
        if "t" in self.components:
            maps[:, :1] = self._large_scales.remove(maps[:, :1])
        return maps

    def _without_stripes(self, maps: Tensor) -> Tensor:
        stripes = self.experiment.stripes
        return maps if stripes is None else self.sampler.without_stripes(maps, *stripes)

    @cached_property
    def _large_scales(self) -> LargeScales:
        assert self.coverage is not None
        return LargeScales(
            self.coverage.pixels, self.coverage.mask, self.experiment.limits("t")[0], self.engine.whole
        )


class IsotropicNoise(Noise):
    """Diagonal in harmonic space. Maps are multiplied by the mask, if there is one, and transformed."""

    def __init__(self, experiment: Experiment, engine: Engine, pixels: Pixels | None) -> None:
        super().__init__(experiment, engine, pixels)
        self.level = self.used * self.window**2 / np.where(self.used, self.assumed, 1)
        self.nuisance = np.zeros_like(self.level)
        self.complete = (
            pixels is None or abs(np.broadcast_to(pixels.area, pixels.shape).sum() - 4 * np.pi) < 1e-3
        )
        if not self.complete and self.coverage is None:
            raise InputError(
                f"{pixels} covers only part of the sky, so the experiment needs a mask or an ivar."
            )

    def weigh(self, alm: Tensor) -> Tensor:
        return multiply(diagonal(self.level), alm)

    def reduce(self, split: ArrayLike | Tensor) -> Tensor:
        if self.pixels is None:
            alm = resize(self.engine.tensor(split, complex=True), self.lmax)[None]
            alm = self.weigh(alm)
            alm[..., : self.lmax + 1].imag.zero_()
            return alm[0]
        maps = self.cleaned(split)
        if self.coverage is not None:
            maps = self._without_stripes(maps * self.mask)
        return self.weigh(self._analysis(maps))[0]

    def expected_power(self, sky: NDArray, noise: float) -> NDArray:
        share = 1.0 if self.coverage is None else float((self.mask**2 * self.area).sum()) / (4 * np.pi)
        instrumental = self.power / np.where(self.used, self.assumed, 1)
        return share * self.level * (self.level * self.transfer**2 * sky + noise * instrumental)

    def _analysis(self, maps: Tensor) -> Tensor:
        """Least squares, since HEALPix has no exact quadrature; a patch is taken as zero outside itself."""
        moments = self.adjoint(maps * self.area)
        if not self.complete or self.sky_fraction < 1 - 1e-6:
            return almxfl(moments, self.window**-2)
        system = _Analysis(self)
        tolerance = ANALYSIS_ERROR[self.engine.precision] * system.dot(moments, moments).sqrt()
        zero = torch.zeros_like(moments)
        return conjugate_gradients(system, zero, zero.clone(), moments, tolerance, 200).value


class _Analysis(System):
    def __init__(self, noise: Noise) -> None:
        self.noise = noise

    def forward(self, p: Tensor) -> Tensor:
        return self.noise.adjoint(self.noise.synthesis(p).mul_(self.noise.area))

    def backward(self, p: Tensor, image: Tensor) -> Tensor:
        return image

    def dot(self, a: Tensor, b: Tensor) -> Tensor:
        return dot(a, b).sum(1)

    def precondition(self, residual: Tensor) -> Tensor:
        return almxfl(residual, self.noise.window**-2)


class PixelNoise(Noise):
    """White noise of its own variance in each pixel, infinite under the mask, plus isotropic red noise.

    The red noise, the foregrounds and the sky outside each component's range, make up the nuisance field.

    The sky above lmax is not in the model, but the mask's edges scatter it into the band. In T it can be
    thousands of times the noise, and would swamp the estimate. So the white noise of T has a floor.
    """

    def __init__(self, experiment: Experiment, engine: Engine, pixels: Pixels | None, theory: Theory) -> None:
        super().__init__(experiment, engine, pixels)
        assert self.coverage is not None
        self.theory, self._stated = theory, self.white
        beam = experiment.common_beam(self.lmax)
        last = theory.lensed["tt"][self.lmax] + self.foreground[0, -1]
        floor = last * (beam[-1] * self.window[0, -1]) ** 2 / TRUSTED
        self.white = np.maximum(self._stated, [[floor * (c == "t")] for c in self.components])
        raised = self.white > self._stated
        self.assumed = np.maximum(self.assumed, raised * self.white)
        self.level = self.window**2 / self.white
        self.ivar = self._stated_ivar()
        if raised.any():
            self.ivar = self.ivar * self._as_planes(self._stated / self.white)
        self.weights = self.ivar * self.mask
        outside = ~self.used * self._unused_sky(theory) * beam**2
        self.nuisance = outside + np.maximum(self.assumed - self.white, 0) / self.window**2
        self.nuisance[[c != "t" for c in self.components], :2] = 0

    def of(self, experiment: Experiment) -> Noise:
        return PixelNoise(experiment, self.engine, self.pixels, self.theory)

    def weigh(self, alm: Tensor) -> Tensor:
        out = torch.empty_like(alm)
        for batch in self.engine.batches(len(alm), 4 * len(self.components) * self.mask.nbytes):
            out[batch] = self._weighted(self.synthesis(alm[batch]))
        return out

    def reduce(self, split: ArrayLike | Tensor) -> Tensor:
        return self._weighted(self.cleaned(split))[0]

    def expected_power(self, sky: NDArray, noise: float) -> NDArray:
        stated, weights = self._stated, self._stated_ivar() * self.mask
        first = float(weights.sum(dtype=torch.float64)) / len(weights)
        second = float((weights**2 / self.area).sum(dtype=torch.float64)) / len(weights)
        white = float((weights * self.mask).sum(dtype=torch.float64)) / len(weights)
        relative = self.sky_fraction / (first * stated)  # from the mean plane to each component
        smooth = (self.transfer * self.window) ** 2 * sky + noise * (self.power - stated)
        gain = self.window * stated / self.white
        return gain**2 * relative * (4 * np.pi * relative * second * smooth + noise * white)

    def _stated_ivar(self) -> Tensor:
        assert self.coverage is not None
        if self.coverage.ivar is None:
            return self._as_planes(1 / self._stated) * self.area
        return self.sampler.take(self.coverage.ivar)

    def _as_planes(self, values: NDArray) -> Tensor:
        return self.engine.tensor(values).reshape(-1, *[1] * self.mask.ndim)

    def _weighted(self, maps: Tensor) -> Tensor:
        """`Y^+ N^-1` of maps, which it overwrites."""
        if self.experiment.stripes is None:
            return self.adjoint(maps.mul_(self.weights))
        # Stripes are cut from the masked map, so that values under the mask play no part.
        maps = self._without_stripes(maps.mul_(self.mask)).mul_(self.ivar * (self.mask > 0))
        return self.adjoint(self._without_stripes(maps).mul_(self.mask))

    def _unused_sky(self, theory: Theory) -> NDArray:
        """Power allowed outside the ranges. B gets that of E, to take up foregrounds and leakage."""
        ell = np.arange(self.lmax + 1)
        fitted = self._large_scales.lmax + 1 if "t" in self.components else 0
        spectra = theory.lensed
        return np.array(
            [
                spectra["tt"][np.maximum(ell, fitted)] if c == "t" else spectra["ee"][ell]
                for c in self.components
            ]
        )


def noise_model(theory: Theory, experiment: Experiment, engine: Engine, pixels: Pixels | None) -> Noise:
    if experiment.pixel_filter:
        return PixelNoise(experiment, engine, pixels, theory)
    return IsotropicNoise(experiment, engine, pixels)
