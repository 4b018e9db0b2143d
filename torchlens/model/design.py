"""How the unknowns of the Wiener filter make up the observed sky, at each l."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from torchlens.model.fields import diagonal, factor, power
from torchlens.model.noise import Noise

# A range that ends at a signal-to-noise ratio above this ends sharply.
SHARP = 8.0


class Design:
    """The observed sky is `G z = beam D (sky z) + nuisance z`, for whitened unknowns z.

    Below lmin the nuisance field stands in for the lensed sky. It is solved for as its difference from
    that sky, so that whatever lies under a mask is deflected as a whole. Its prior is then one on G z,
    `precision`, and those unknowns have no `prior` of their own. Where the unlensed sky has the same modes
    they are its `twins`.

    Matrices have shape `(l, rows, columns)` and reach the unlensed sky's lmax.
    """

    def __init__(self, noise: Noise, spectra: NDArray) -> None:
        lmax = len(spectra) - 1
        sky, nuisance = factor(spectra), factor(diagonal(noise.nuisance, lmax))
        self.sky = np.concatenate([sky, 0 * nuisance], 2)
        self.nuisance = np.concatenate([0 * sky, nuisance], 2)

        lmin = np.array([[noise.experiment.limits(component)[0]] for component in noise.components])
        has_sky = np.diagonal(spectra[: noise.lmax + 1], axis1=1, axis2=2).T > 0
        below = (np.arange(noise.lmax + 1) < lmin) & (noise.nuisance > 0)
        self.beam = diagonal(np.where(below, noise.experiment.common_beam(noise.lmax), noise.transfer), lmax)
        # From `N^-1 (d - G z)` to r. Below lmin that vanishes only at the solution, and the lag has it too.
        self.to_residual = self.beam[: noise.lmax + 1] * (np.arange(noise.lmax + 1) > 1)[:, None, None]
        self.precision = power(diagonal(below * noise.nuisance, lmax), -1)
        free = np.rint(self.nuisance.mT @ self.precision @ self.nuisance)
        self.prior = np.eye(self.sky.shape[2]) - free
        self.twins = np.rint(self.nuisance.mT @ (self.precision * diagonal(has_sky, lmax)) @ self.nuisance)
        self.level = diagonal(noise.level, lmax)
        # The data's weight above each range, if that went on as it ends.
        rows, ends = np.arange(len(lmin)), np.array([noise.experiment.limits(c)[1] for c in noise.components])
        last = (noise.level * noise.transfer**2)[rows, ends]
        self.sharp = last * spectra[ends, rows, rows] > SHARP
        self.beyond = diagonal(last[:, None] * (np.arange(lmax + 1) > ends[:, None]))
        # From a residual in z to one in the unlensed sky, C^-1 sky, except where that is far below the noise.
        # Lensing carries errors past the ends of the ranges, so this does not stop there.
        inverse = self.beam @ self.level @ self.beam + self.beyond
        self.unwhiten = np.linalg.solve(inverse @ spectra + 1e-3 * np.eye(len(lmin)), inverse @ self.sky)

    @property
    def undeflected(self) -> NDArray:
        """G at no deflection, without the twins."""
        return (self.beam @ self.sky + self.nuisance) @ (np.eye(self.sky.shape[2]) - self.twins)

    @cached_property
    def lift(self) -> NDArray:
        """From the observed sky to the smallest unknowns that make it up, at no deflection."""
        matrix = self.undeflected
        return matrix.mT @ power(matrix @ matrix.mT, -1)

    @cached_property
    def observed_precision(self) -> NDArray:
        """Of the prior of each component of the observed sky, given the others: `(c, l)`."""
        return np.diagonal(self.lift.mT @ self.prior @ self.lift + self.precision, axis1=1, axis2=2).T
