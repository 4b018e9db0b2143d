"""The cross-spectra of splits, and what the fiducial sky would give in their place.

The splits go through the QE's filter, which fills the mask and so keeps its edges from coupling multipoles.
Undoing the isotropic part of that filter leaves beam-free spectra in uK^2 sr.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchlens import progress
from torchlens.model.fields import Lensing, multiply, power
from torchlens.model.mocks import Mocks
from torchlens.model.theory import Theory
from torchlens.model.wiener import Filtered, WienerFilter, isotropic_filter
from torchlens.sphere import resize, spectrum

# The error of each filtered mode, over its rms. That of a power is its square.
TOLERANCE = 0.03
# Under a mask, so many noiseless skies stand for the fiducial one.
SIMULATIONS = 3


def filtered(wiener: WienerFilter, weighted: Tensor) -> Filtered:
    """A batch of `N^-1 d` through the QE's filter."""
    noise = wiener.noise
    undeflected = Lensing(noise.engine, noise.components, noise.lmax, noise.lmax, noise.lmax, None)
    return wiener.solve(weighted, undeflected, TOLERANCE)


def inverse_variance(found: Filtered, lmax: int) -> Tensor:
    """The inverse-variance-filtered maps, less the error that the solver knows it has left."""
    return found.residual if found.lag is None else found.residual - resize(found.lag, lmax)


def _beam_free(wiener: WienerFilter, maps: Tensor) -> Tensor:
    return multiply(power(isotropic_filter(wiener.spectra, wiener.noise.inverse_power), -1), maps)


@dataclass(frozen=True, eq=False)
class SplitSpectra:
    """Curves are of each component, `(c, l)`. A single split is crossed with itself."""

    weights: NDArray  # each split's share of the co-add
    with_others: NDArray  # of each split with the co-add of the others, `(splits, c, l)`
    autos: NDArray  # of each split with itself
    total: NDArray  # of the co-add with itself
    te: NDArray | None

    @classmethod
    def of(cls, wiener: WienerFilter, maps: Tensor, weights: NDArray) -> "SplitSpectra":
        """From the inverse-variance-filtered splits."""
        splits = _beam_free(wiener, maps)
        coadd = torch.stack([weight * split for weight, split in zip(weights, splits, strict=True)]).sum(0)
        with_others, autos, te = [], [], []
        for weight, split in zip(weights, splits, strict=True):
            others = split if len(splits) == 1 else (coadd - weight * split) / (1 - weight)
            with_others.append(spectrum(split, others).numpy(force=True))
            autos.append(spectrum(split).numpy(force=True))
            if wiener.noise.components == "teb":
                te.append(weight * spectrum(split[0], others[1]).numpy(force=True))
        total = spectrum(coadd).numpy(force=True)
        return cls(weights, np.array(with_others), np.array(autos), total, np.sum(te, 0) if te else None)

    @property
    def cross(self) -> NDArray:
        """The mean over all pairs of different splits."""
        pairs = self.weights * (1 - self.weights) if len(self.weights) > 1 else self.weights
        return np.average(self.with_others, 0, pairs)


@dataclass(frozen=True, eq=False)
class Expected:
    """The spectra of the fiducial CMB alone, measured as the splits' are."""

    power: NDArray
    simulations: int  # that it is the mean of, or 0 if it is exact

    @classmethod
    def of(cls, theory: Theory, wiener: WienerFilter) -> "Expected":
        noise = wiener.noise
        if noise.coverage is None or (noise.coverage.uniform and noise.experiment.stripes is None):
            return cls(np.diagonal(wiener.lensed, 0, 1, 2).T, 0)
        mocks, powers = Mocks(theory, noise), []
        with progress.task("Simulating the spectra", SIMULATIONS) as advance:
            for index in range(SIMULATIONS):
                key = ("expected spectra", index)
                sky = mocks.simulator.gaussian_cmb(key, "lensed", mocks.lmax)
                maps = inverse_variance(filtered(wiener, mocks.observed(sky, key, 0.0)), noise.lmax)
                powers.append(spectrum(_beam_free(wiener, maps)[0]).numpy(force=True))
                advance(1, "")
        return cls(np.mean(powers, 0), SIMULATIONS)
