"""Foreground-cleaned splits: the data's sky and noise, plus independent and isotropic noise of their own.

That is what a constrained combination of frequencies is to the one of least variance.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchlens.errors import InputError, choose
from torchlens.model.experiment import Experiment
from torchlens.model.mocks import Mocks, noise_colour
from torchlens.model.noise import Noise
from torchlens.model.random import Key, white_alm
from torchlens.model.splits import Data
from torchlens.model.theory import Theory
from torchlens.sphere import almxfl

NOISE = ("noise_t", "noise_p", "noise_curve_t", "noise_curve_p")
BEAM = ("beam_fwhm", "beam")


def checked_cleaned(cleaned: Mapping[str, Any], experiment: Experiment) -> dict[str, Any]:
    """The noise and the beam that are stated of the cleaned splits, with any files read."""
    if not isinstance(cleaned, Mapping):
        raise InputError(
            "`cleaned` must be a dict with the noise or the beam of the cleaned splits, or an empty one if "
            "they are the data's. The splits themselves go to `prepare`."
        )
    given = {choose("key of cleaned", key, NOISE + BEAM): v for key, v in cleaned.items() if v is not None}
    own = described(given, experiment)
    return {key: getattr(own, key) for key in given}


def described(cleaned: Mapping[str, Any], experiment: Experiment) -> Experiment:
    """An even, whole sky with the cleaned splits' noise and beam; or the data's, where none is stated."""
    changes = dict.fromkeys(("ivar", "mask", "filter", "stripes")) | {"knee_t": 0, "knee_p": 0}
    curves = {} if cleaned.keys() & NOISE else _as_curves(experiment.noise_power(experiment.lmax))
    changes |= dict.fromkeys(NOISE + BEAM * bool(cleaned.keys() & BEAM)) | curves
    try:
        return experiment.replace(**changes | dict(cleaned))
    except InputError as error:
        raise InputError(f"For the cleaned splits: {error}") from None


def extra_noise(cleaned: Mapping[str, Any], experiment: Experiment) -> NDArray:
    """What cleaning adds to the co-add's N_l, once the splits are on the data's beam: `(c, lmax + 1)`."""
    own, lmax = described(cleaned, experiment), experiment.lmax
    used = experiment.ranges(lmax)
    ratio = experiment.common_beam(lmax) / np.where(used, own.common_beam(lmax), 1)
    return used * np.maximum(own.noise_power(lmax) * ratio**2 - experiment.noise_power(lmax), 0)


def as_filtered(cleaned: Mapping[str, Any], experiment: Experiment) -> Experiment:
    """The experiment that the cleaned splits' filter assumes."""
    power = experiment.noise_power(experiment.lmax) + extra_noise(cleaned, experiment)
    return experiment.replace(**_as_curves(power))


def measured_extra_noise(theory: Theory, data: Data, colour: NDArray) -> NDArray:
    """`extra_noise` as the differences of the twins show it, for data whose own noise has this colour."""
    noise = data.noise
    excess = noise_colour(theory, Data(data.weighted[:, len(noise.components) :], noise)) - colour
    # Uneven weights pass more of an isotropic noise than of the one that they are made for.
    own, isotropic = noise.expected_power(np.zeros(1), 1.0), noise.expected_power(np.ones(1), 0.0)
    unit = (noise.transfer * noise.window) ** 2 / np.where(noise.used, isotropic, 1)
    return np.maximum(excess, 0) * own * unit


def with_twins(weighted: Tensor, noise: Noise, extra: NDArray, key: Key, shares: Iterable[float]) -> Tensor:
    """A batch of simulated `N^-1 d`, with twins that also have their share of the `extra` noise power."""
    twins, root = weighted.clone(), np.sqrt(extra) / noise.window
    for index, share in enumerate(shares):
        if share and extra.any():
            draw = white_alm((*key, "cleaning", index), len(root), noise.lmax, noise.engine)
            twins[index] += noise.observed(almxfl(draw, share**0.5 * root))[0]
    return torch.cat([weighted, twins], 1)


class TwinMocks(Mocks):
    """Skies with their cleaned twins, as `Data.weighted` holds them."""

    def __init__(self, theory: Theory, noise: Noise, colour: NDArray | None, extra: NDArray) -> None:
        super().__init__(theory, noise, colour)
        self.extra = extra

    def observed(self, sky: Tensor, key: Key, noise: float) -> Tensor:
        return with_twins(super().observed(sky, key, noise), self.noise, self.extra, key, [noise])


def _as_curves(power: NDArray) -> dict[str, Any]:
    return {"noise_curve_t": power[0], "noise_curve_p": power[-2:].max(0), "knee_t": 0, "knee_p": 0}
