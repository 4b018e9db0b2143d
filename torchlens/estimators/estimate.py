"""What the estimators return."""

from dataclasses import dataclass, field

from numpy.typing import NDArray
from torch import Tensor

from torchlens.estimators.split_algebra import Subset, cross_only_spectrum
from torchlens.model.simulation import convergence


@dataclass(frozen=True)
class Iteration:
    """One step of the MAP. Sizes are root mean squares over modes, in posterior standard deviations."""

    step: int
    distance: float  # the estimated way left to the maximum, in the band of L where it is longest
    share: float  # the same over the prior's standard deviation: a share of the signal
    gradient: float
    length: float  # of the step, as a multiple of the quasi-Newton one
    cg_steps: tuple[int, ...]  # of the mean of the splits, then of each contrast
    seconds: float


@dataclass(frozen=True, eq=False)
class Estimate:
    """Healpy-ordered alm of a lensing estimate."""

    phi: Tensor  # divided by the fiducial response
    phi_wiener: Tensor  # the posterior maximum, or the Wiener-filtered QE
    response: NDArray = field(repr=False)  # R_L of the QE, or W_L of the MAP
    curl: Tensor | None = None
    mean_field: Tensor | None = None  # what was subtracted from phi
    history: tuple[Iteration, ...] = ()

    @property
    def kappa(self) -> Tensor:
        return convergence(self.phi)


@dataclass(frozen=True, eq=False)
class Pairs:
    """Estimates from subsets of the splits, by their indices."""

    estimates: dict[Subset, Estimate]
    weights: NDArray = field(repr=False)

    def spectrum(self) -> Tensor:
        """The raw cross-only C_L of the potential: with N0 and N1, and not corrected for a mask."""
        return cross_only_spectrum({one: found.phi for one, found in self.estimates.items()}, self.weights)
