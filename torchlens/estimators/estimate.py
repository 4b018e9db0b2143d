"""What the estimators return."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from torchlens.errors import InputError
from torchlens.estimators.response import reciprocal
from torchlens.estimators.split_algebra import Subset, cross_only_spectrum
from torchlens.model.simulation import convergence
from torchlens.sphere import Engine, almxfl
from torchlens.sphere.copies import one_potential

NO_B_MODES = "B modes need the fields P or TP, and this experiment has only T."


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
class Delensed:
    """Beam-free, healpy-ordered alm up to lmax, of the fields that the experiment has."""

    t: Tensor | None  # the Wiener-filtered unlensed sky
    e: Tensor | None
    b_template: Tensor | None  # the B modes that the potential makes of that E
    lmin_b: int  # the data's B modes below this took no part


@dataclass(frozen=True, eq=False)
class Estimate:
    """Healpy-ordered alm of a lensing estimate."""

    phi: Tensor  # divided by the response
    phi_wiener: Tensor  # the posterior maximum, or the Wiener-filtered QE
    response: NDArray = field(repr=False)  # R_L of the QE, or W_L of the MAP
    curl: Tensor | None = None
    mean_field: Tensor | None = None  # what was subtracted from phi
    history: tuple[Iteration, ...] = ()
    # Of a MAP with the curl: its part of the maximum, and W_L.
    curl_wiener: Tensor | None = None
    curl_response: NDArray | None = field(default=None, repr=False)
    curl_mean_field: Tensor | None = None  # what was subtracted from the curl
    delens: Callable[[], Delensed] | None = field(default=None, repr=False)

    @property
    def kappa(self) -> Tensor:
        return convergence(self.phi)

    def delensed(self) -> Delensed:
        """The unlensed T and E, and the B template. They are solved for at the first call."""
        if self.delens is None:
            raise InputError(
                "This estimate is of a pair or was stored, and has no data to delens. Use one fresh from "
                "`quadratic` or `iterative`, or set `delens = true` in the config."
            )
        return self.delens()

    def b_template(self) -> Tensor:
        """The lensing B modes, beam-free and up to lmax. Subtract them below `delensed().lmin_b`."""
        template = self.delensed().b_template
        if template is None:
            raise InputError(NO_B_MODES)
        return template

    def __getstate__(self) -> dict[str, Any]:
        """The filter and the data stay behind."""
        return vars(self) | {"delens": None}


def of_maximum(
    engine: Engine,
    maximum: Tensor,
    mean: Tensor | None,
    response: NDArray,
    history: tuple[Iteration, ...],
    delens: Callable[[], Delensed],
) -> Estimate:
    """A MAP that has lost this `mean`. `response` has a row for the potential, and one for any curl."""
    rows, inverse = one_potential(engine, torch.atleast_2d(maximum)), reciprocal(response)
    normalised = almxfl(rows, inverse)
    means = (None, None) if mean is None else almxfl(one_potential(engine, torch.atleast_2d(mean)), inverse)
    found = Estimate(normalised[0], rows[0], response[0], None, means[0], history, delens=delens)
    if len(rows) == 1:
        return found
    return replace(
        found, curl=normalised[1], curl_wiener=rows[1], curl_response=response[1], curl_mean_field=means[1]
    )


@dataclass(frozen=True, eq=False)
class Pairs:
    """Estimates from subsets of the splits, by their indices."""

    estimates: dict[Subset, Estimate]
    weights: NDArray = field(repr=False)

    def spectrum(self) -> Tensor:
        """The raw cross-only C_L of the potential: with N0 and N1, and not corrected for a mask."""
        return cross_only_spectrum({one: found.phi for one, found in self.estimates.items()}, self.weights)
