"""Lensing moves the sky but not the nuisance field, so patterns in which the two cancel slip apart.

A preconditioner that is built without deflection takes those patterns to be unseen. Their slip,
`(D - 1)` of one of the two parts, is seen, unless other unknowns take it up.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from torchlens.model.design import Design
from torchlens.model.fields import Lensing, multiply
from torchlens.sphere import resize, spectrum

# The share of a slip's power that is left when the sky takes it up, because that is deflected in turn.
SECOND_ORDER = 0.01
# Above this variance of a mode's phase, what is left gathers where the deflection peaks. Found by trial.
SMALL_PHASE = 0.001
# A slip's chi^2 over that of the prior: what makes mending worth its transforms, and what may then be left.
WORTH_MENDING, HARMLESS = 3.0, 1.0


@dataclass(frozen=True)
class Slip:
    """From a field on the observed sky to the unknowns that best make up `(D - 1)` of it."""

    lensing: Lensing
    absorb: NDArray  # from the observed sky to the unknowns

    @property
    def lmax(self) -> int:
        return self.lensing.unlensed.lmax

    def __call__(self, field: Tensor) -> Tensor:
        return multiply(self.absorb, self.lensing(field).sub_(resize(field, len(self.absorb) - 1)))

    def adjoint(self, residual: Tensor) -> Tensor:
        pull = multiply(self.absorb.mT, residual)
        return self.lensing.adjoint(pull).sub_(resize(pull, self.lmax))


def slip_at(design: Design, lensing: Lensing) -> tuple[Slip | None, NDArray]:
    """The slip, if it is worth mending, and the chi^2 left for a unit mode of each l and component."""
    level, ell = design.level, np.arange(len(design.level))
    if lensing.potentials is None or not design.nuisance.any():
        return None, np.zeros(level.shape[:2])
    # A field of large scale slips by the deflection times its gradient, so with the deflection's spectrum.
    potential = spectrum(lensing.potentials).sum(0).cpu().numpy()[: len(ell)]
    big_l, slope = ell[: len(potential)], (ell * (ell + 1))[:, None]
    spread = (2 * big_l + 1) * big_l * (big_l + 1) * potential / (8 * np.pi)

    def misfits(weight: NDArray) -> NDArray:
        """For a unit gradient, from the deflection at and above each L."""
        each = spread[:, None] * np.diagonal(weight[big_l], axis1=1, axis2=2)
        return each[::-1].cumsum(0)[::-1]

    sky, seen = design.beam @ design.sky, misfits(level)
    signal, nuisance = ((part**2).sum(2) for part in (sky, design.nuisance))
    # Where both have a mode, it can cancel up to the smaller of their priors. A twin has no prior.
    alone = np.where(signal > 0, np.minimum(signal, nuisance), nuisance)
    alone[design.beyond.any(2)] = 0  # a slip of such fine patterns is not small, so this cannot mend it
    gradients = slope * np.where((design.nuisance @ design.twins).any(2), signal, alone)
    if (gradients * seen[0]).max() <= WORTH_MENDING:
        return None, slope * seen[0]
    lmax = max(_last(gradients * seen[0] > HARMLESS), 4)
    reach = max(_last(gradients.max(0) * seen > HARMLESS), 4)
    top = min(lmax + reach, len(ell) - 1)
    potentials = resize(lensing.potentials, min(top, len(potential) - 1))
    grid = min(lmax + top, lensing.lmax_grid)

    # What the sky takes up slips again, so the nuisance field is preferred wherever it has the power.
    again = np.minimum(SECOND_ORDER + spread.sum() * slope, 1)[:, :, None]
    both = sky + design.nuisance
    absorb = np.linalg.solve(
        design.prior + again * sky.mT @ level @ sky + both.mT @ level @ both, both.mT @ level
    )
    # On a zone, the taper of its outer rings would pass for a slip.
    engine = lensing.engine.on(lensing.engine.patch.all_rings)
    moved = Lensing(engine, lensing.components, lmax, top, grid, potentials)
    peaks = np.maximum(spread.sum() * slope / SMALL_PHASE, 1)
    return Slip(moved, absorb[: top + 1]), peaks * slope * _landed(level - level @ both @ absorb, spread)


def _last(holds: NDArray) -> int:
    """The highest multipole at which this holds for any component."""
    return int(np.flatnonzero(holds.any(1))[-1])


def _landed(weight: NDArray, spread: NDArray) -> NDArray:
    """The weight that the slip of each l meets: it lands near l + L and l - L. Shaped `(l, c)`."""
    rows, pad = np.diagonal(weight, axis1=1, axis2=2).T, len(spread) - 1
    kernel = np.concatenate([spread[:0:-1], spread]) / 2
    mirrored = np.pad(np.pad(rows, ((0, 0), (pad, 0)), "reflect"), ((0, 0), (0, pad)))
    return np.array([np.convolve(row, kernel, "valid") for row in mirrored]).T
