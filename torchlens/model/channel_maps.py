"""The co-add of channels that have a mask or an ivar."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import minimize
from torch import Tensor

from torchlens.errors import InputError
from torchlens.model.channels import Weights, check_channel
from torchlens.model.experiment import Experiment
from torchlens.model.fields import spin_fields
from torchlens.model.noise import IsotropicNoise, noise_model
from torchlens.model.splits import Data
from torchlens.model.theory import Theory
from torchlens.sphere.pixels import Pixels

# Channels may lose this much of their area, such as each other's source holes, to the common mask.
AREA_LOST = 0.1
SAMPLE = 20000  # pixels that stand for the depth maps while the weights are chosen


def _red_noise(experiment: Experiment, lmax: int) -> NDArray:
    """What the noise has besides that of independent pixels."""
    return np.maximum(experiment.noise_power(lmax) - experiment.white_power()[:, None], 0)


class PixelWeights(Weights):
    """Under a mask, where a filter in l would carry the edge into the data: a weighted sum in each pixel.

    Channels with one beam and white noise form a group, within which the weights follow the depth. Each
    group has one gain for the whole sky. So the co-add has one beam, the weighted mean, right up to the
    edge, and its red noise stays isotropic.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        channels = self.channels
        self.settings |= self._shared("pixel_window", "stripes")
        pixels = self._same("pixels", [one.pixels for one in channels.values()])
        first = channels[next(iter(channels))]
        self._shared("fields")
        self._same("filter", ["pixel" if one.pixel_filter else "isotropic" for one in channels.values()])
        limits = {
            c: self._same(f"range of {c.upper()} under a mask", [one.limits(c) for one in channels.values()])
            for c in first.components
        }
        top = max(one.lmax_sky for one in channels.values())
        self.used = first.ranges(top)
        mask = self._common_mask(pixels)
        self.observed = mask > 0
        self.pixel_area = np.broadcast_to(pixels.area, pixels.shape)[self.observed]
        self.area = mask[self.observed] * self.pixel_area

        groups: dict[Any, list] = {}
        red = {name: self.variances[name].sum() * _red_noise(one, top) for name, one in channels.items()}
        for name, one in channels.items():
            groups.setdefault((name,) if red[name].any() else one.beams(top).tobytes(), []).append(name)
        self.groups, self.shares = list(groups.values()), dict[Any, NDArray]()
        variances = np.array(np.broadcast_arrays(*map(self._merge, self.groups)))
        reds = np.array([red[group[0]] for group in self.groups])
        beams = np.array(np.broadcast_arrays(*(channels[group[0]].beams(top) for group in self.groups)))
        common = np.average(beams, 1, self.settings["split_weights"] if beams.shape[1] > 1 else None)
        self.gains, self.efficiency = self._best_gains(common, variances, reds)

        ivar = self._plane(1 / np.tensordot(self.gains.astype(np.float32) ** 2, variances, 1))
        maps = {"ivar": pixels.wrap(ivar), "mask": pixels.wrap(mask), "filter": first.filter}
        self.experiment = self._describe(limits, np.tensordot(self.gains, beams, 1), **maps)
        white, rest = self.experiment.white_power(), np.tensordot(self.gains**2, reds, 1)
        curves = {
            f"noise_curve_{'p' if spin else 't'}": white[part][0] + rest[part].mean(0)
            for spin, part in spin_fields(first.components)
            if rest[part].any()
        }
        self.experiment = self.experiment.replace(**curves) if curves else self.experiment
        self.noise = IsotropicNoise(self.experiment, self.engine, pixels)

    def _common_mask(self, pixels: Pixels) -> NDArray:
        masks = {name: one.coverage.mask for name, one in self.channels.items() if one.coverage is not None}
        mask = np.minimum.reduce(list(masks.values()))
        for name, own in masks.items():
            kept = ((mask > 0) * pixels.area).sum() / ((own > 0) * pixels.area).sum()
            if kept < 1 - AREA_LOST:
                raise InputError(
                    f"A co-add has only the sky that all channels see, which is {kept:.0%} of channel "
                    f"{name}'s. To accept that, give them all the mask of that area."
                )
        return mask

    def _merge(self, group: list) -> NDArray:
        """Set the shares within a group, and return its variance on the observed pixels."""
        weights = {}
        for name in group:
            one = self.channels[name]
            assert one.coverage is not None
            if one.coverage.ivar is None:
                ivar = np.outer(1 / one.white_power(), self.pixel_area)
            else:
                ivar = one.coverage.ivar[:, self.observed]
            weights[name] = (ivar / self.variances[name].sum()).astype(np.float32)
        total = np.sum(np.broadcast_arrays(*weights.values()), 0)
        self.shares |= {name: weights[name] / total for name in group[1:]}
        return 1 / total

    def _best_gains(self, beams: NDArray, variances: NDArray, reds: NDArray) -> tuple[NDArray, float]:
        """The groups' gains that keep the most of each mode's b^2 / N, and that share."""
        sample = np.random.default_rng(0).integers(len(self.area), size=SAMPLE)
        powers = variances[..., sample] * self.pixel_area[sample]

        def weight(gains: NDArray) -> NDArray:
            white = 1 / np.average(1 / np.tensordot(gains**2, powers, 1), 1, self.area[sample])
            return ((gains @ beams) ** 2 / (white[:, None] + np.tensordot(gains**2, reds, 1)))[self.used]

        alone = np.eye(len(beams))
        modes = 2 * np.nonzero(self.used)[1] + 1
        worth = modes / modes.sum() / sum(map(weight, alone))
        start = max([alone.mean(0), *alone], key=lambda gains: worth @ weight(gains))
        best = minimize(lambda gains: -worth @ weight(gains), start, bounds=[(1e-6, None)] * len(beams))
        return best.x / best.x.sum(), float(-best.fun)

    def _plane(self, values: NDArray) -> NDArray:
        """Whole planes from the observed pixels."""
        planes = np.zeros((len(values), *self.observed.shape), np.float32)
        planes[:, self.observed] = values
        return planes

    def _combine(self, splits: dict[Any, Sequence], theory: Theory | None) -> Tensor:
        engine, noise = self.engine, self.noise
        if theory is not None:
            for name, one in self.channels.items():
                own = noise_model(theory, one, engine, one.pixels)
                check_channel(
                    name, Data(torch.stack([own.reduce(split) for split in splits[name]]), own), theory
                )
        shape = self.n_splits, len(noise.components), *self.observed.shape
        total = torch.zeros(shape, dtype=engine.real, device=engine.device)
        for gain, (first, *others) in zip(self.gains, self.groups, strict=True):
            for out, split in zip(total, splits[first], strict=True):
                out.add_(engine.tensor(split), alpha=gain)
            for name in others:
                share = engine.tensor(self._plane(self.shares[name]))
                for out, split, base in zip(total, splits[name], splits[first], strict=True):
                    # The difference has no sky. Uneven shares would carry its offset and dipole past lmin.
                    difference = noise.cleaned(engine.tensor(split) - engine.tensor(base))[0]
                    out.addcmul_(share, noise.sampler.put(difference), value=gain)
        return total.masked_fill_(torch.as_tensor(~self.observed, device=engine.device), 0)
