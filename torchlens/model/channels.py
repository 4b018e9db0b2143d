"""The weights that co-add several frequencies or arrays, and the experiment that describes the result.

Split i of the co-add is made of split i of each channel and nothing else, so the splits stay independent.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import combinations
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchlens.errors import InputError, SplitError
from torchlens.model.experiment import COMPONENTS, Experiment
from torchlens.model.noise import IsotropicNoise
from torchlens.model.splits import Data, inspected
from torchlens.model.theory import Theory
from torchlens.sphere import Engine, almxfl, n_alm, resize
from torchlens.sphere.pixels import Pixels
from torchlens.sphere.pixels.base import on_host


def by_name(values: Any) -> dict[Any, Any]:
    """Channels in a list are named by their index."""
    return dict(values) if isinstance(values, Mapping) else dict(enumerate(values))


@contextmanager
def channel(name: object) -> Iterator[None]:
    """Say which channel an error is about."""
    try:
        yield
    except SplitError as error:
        raise SplitError(
            error.cause, error.splits, f"Channel {name}: {error.finding}", error.remedy
        ) from None
    except InputError as error:
        raise InputError(f"Channel {name}: {error}") from None


class Weights(ABC):
    experiment: Experiment  # of the co-add
    efficiency: float  # its mean weight for each mode, over the sum of the channels'

    def __init__(
        self, channels: dict[Any, Experiment], n_splits: int, pixels: dict[Any, Pixels | None], engine: Engine
    ) -> None:
        self.channels, self.n_splits, self.pixels, self.engine = channels, n_splits, pixels, engine
        shares = {}
        for name, one in channels.items():
            with channel(name):
                one.require_room(pixels[name])
                shares[name] = one.weights(n_splits)
        self.depth = {name: 1 / one.white_power().mean() for name, one in channels.items()}
        common = 1 / sum(self.depth[name] / share for name, share in shares.items())
        common /= np.sum(common)
        # What each split adds to a channel's noise power, once all channels weight their splits alike.
        self.variances = {name: common**2 / share for name, share in shares.items()}
        unequal = any(one.split_weights is not None for one in channels.values())
        self.settings: dict[str, Any] = self._shared("shrink", "foreground_t", "foreground_p") | {
            "split_weights": tuple(common.tolist()) if unequal else None
        }

    def apply(self, splits: Any, theory: Theory | None = None) -> Tensor:
        """Co-add each channel's splits. Given a theory, first check them as a Reconstructor would."""
        given = by_name(splits)
        if given.keys() != self.channels.keys():
            raise InputError(f"The weights are for the channels {list(self.channels)}, not {list(given)}.")
        for name, one in self.channels.items():
            with channel(name):
                given[name], pixels, bad = inspected(given[name], one)
                if (len(given[name]), pixels) != (self.n_splits, self.pixels[name]):
                    raise InputError(
                        f"It has {len(given[name])} splits as {pixels or 'alm'}, but the co-add needs "
                        f"{self.n_splits} as {self.pixels[name] or 'alm'}."
                    )
                if bad is not None:
                    raise InputError(f"{bad.sum()} pixels outside its mask are NaN, infinite or UNSEEN.")
        for a, b in combinations(given, 2) if theory is not None else ():
            if np.array_equal(on_host(given[a][0]), on_host(given[b][0]), equal_nan=True):
                raise InputError(f"Channels {a} and {b} hold the same data, but each needs noise of its own.")
        return self._combine(given, theory)

    @abstractmethod
    def _combine(self, splits: dict[Any, Sequence], theory: Theory | None) -> Tensor: ...

    def _shared(self, *settings: str) -> dict[str, Any]:
        """Settings that all channels must have in common."""
        return {
            key: self._same(key, [getattr(one, key) for one in self.channels.values()]) for key in settings
        }

    def _same(self, what: str, values: list) -> Any:
        if not all(np.array_equal(value, values[0]) for value in values):
            found = ", ".join(
                f"{name} has {value}" for name, value in zip(self.channels, values, strict=True)
            )
            raise InputError(f"These channels must have the same {what} to be co-added, but {found}.")
        return values[0]

    def _describe(self, limits: dict[str, tuple[int, int]], beam: NDArray, **more: Any) -> Experiment:
        """The co-add, given the range of each of its components."""
        fields = next(key for key, value in COMPONENTS.items() if set(value) == set(limits))
        lmin, lmax = min(low for low, _ in limits.values()), max(high for _, high in limits.values())
        for c, (low, high) in limits.items():
            more |= {f"lmin_{c}": low} if low > lmin else {}
            more |= {f"lmax_{c}": high} if high < lmax else {}
        beam[..., 0] = 1  # or Experiment might rescale it
        return Experiment(fields=fields, lmin=lmin, lmax=lmax, beam=beam, **self.settings, **more)


def check_channel(name: object, data: Data, theory: Theory) -> None:
    """The sum would hide a channel in the wrong units or polarisation convention."""
    with channel(name):
        data.noise.experiment.require_same_sky(theory)
        theory.require("lensed", data.noise.lmax, "checking the splits")
        data.check_power(theory)
        data.check_independence()


class HarmonicWeights(Weights):
    """On the full sky: each mode of each split over its beam, weighted by its channel's b^2 / N."""

    efficiency = 1.0

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        lmax, top = (max(getattr(one, key) for one in self.channels.values()) for key in ("lmax", "lmax_sky"))
        self.noises, self.factors, total = {}, {}, {c: np.zeros(lmax + 1) for c in "teb"}
        for name, one in self.channels.items():
            with channel(name):
                noise = self.noises[name] = IsotropicNoise(one, self.engine, self.pixels[name])
            beams = np.where(noise.used, one.beams(one.lmax)[:, None], 1)
            relative = 1 / (self.variances[name][:, None, None] / beams**2).sum(0)
            self.factors[name] = relative / beams  # on N^-1 d
            for c, weight in zip(one.components, relative * noise.level, strict=True):
                total[c][: one.lmax + 1] += weight

        # With this beam, channels of white noise give white noise.
        power = sum(self.depth[name] * one.common_beam(top) ** 2 for name, one in self.channels.items())
        beam, ell = np.sqrt(power / sum(self.depth.values())), np.arange(lmax + 1)
        limits = {c: _one_range(c, weight) for c, weight in total.items() if weight.any()}
        unlike = (total["e"] * total["b"] > 0) & ~np.isclose(total["e"], total["b"], rtol=1e-9, atol=0)
        if unlike.any():
            raise InputError(
                f"At l = {unlike.argmax()}, E and B come from different channels, but an experiment has one "
                "noise curve for both. Change lmin_e, lmin_b, lmax_e or lmax_b so that the channels agree."
            )
        curves = {
            f"noise_curve_{kind}": np.interp(ell, used, beam[used] ** 2 / weight[used])
            for kind, weight in (("t", total["t"]), ("p", np.maximum(total["e"], total["b"])))
            if (used := np.flatnonzero(weight)).size
        }
        self.experiment = self._describe(limits, beam, **curves)
        self.scale = np.array([beam[ell] / np.where(total[c] > 0, total[c], np.inf) for c in limits])

    def _combine(self, splits: dict[Any, Sequence], theory: Theory | None) -> Tensor:
        components, lmax = self.experiment.components, self.experiment.lmax
        shape = self.n_splits, len(components), n_alm(lmax)
        total = torch.zeros(shape, dtype=self.engine.complex, device=self.engine.device)
        for name, noise in self.noises.items():
            data = Data(torch.stack([noise.reduce(split) for split in splits[name]]), noise)
            if theory is not None:
                check_channel(name, data, theory)
            first = components.index(noise.components)
            rows = slice(first, first + len(noise.components))
            factors = self.factors[name] * self.scale[rows, : noise.lmax + 1]
            total[:, rows] += resize(almxfl(data.weighted, factors), lmax)
        return total


def _one_range(component: str, weight: NDArray) -> tuple[int, int]:
    low, high = np.flatnonzero(weight)[[0, -1]].tolist()
    if not weight[low:high].all():
        gap = low + weight[low:high].argmin()
        raise InputError(f"No channel has {component.upper()} at l = {gap}: their ranges must leave no gap.")
    return low, high
