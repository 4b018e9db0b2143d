"""Several frequencies or arrays as one set of splits and one experiment."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchlens.errors import InputError
from torchlens.model.channel_maps import PixelWeights
from torchlens.model.channels import HarmonicWeights, Weights, by_name, channel
from torchlens.model.experiment import Experiment
from torchlens.model.simulation import Simulator, Sky
from torchlens.model.splits import inspected
from torchlens.model.theory import Theory
from torchlens.sphere import get_engine, resize
from torchlens.sphere.pixels import Pixels


class Coadd(NamedTuple):
    splits: Tensor  # alm, or maps if the channels have a mask or an ivar
    experiment: Experiment


def coadd(
    channels: Mapping[Any, tuple[Any, Experiment]] | Sequence[tuple[Any, Experiment]],
    *,
    theory: Theory | None = None,
    check: bool = True,
    **backend: Any,
) -> Coadd:
    """Co-add `(splits, experiment)` pairs, split by split. `backend` is as for `coadd_weights`.

    Each channel's power is checked against the theory, by default the bundled one.
    """
    splits, experiments, pixels = {}, {}, {}
    for name, pair in by_name(channels).items():
        with channel(name):
            if not isinstance(pair, Sequence) or len(pair) != 2 or not isinstance(pair[1], Experiment):
                raise InputError("It must be a pair of its splits and its Experiment.")
            splits[name], pixels[name], experiments[name] = without_bad_pixels(*pair)
    weights = coadd_weights(experiments, max(map(len, splits.values()), default=1), pixels=pixels, **backend)
    if check and theory is None:
        theory = Theory.planck2018().shrunk(weights.experiment.shrink)
    return Coadd(weights.apply(splits, theory if check else None), weights.experiment)


def without_bad_pixels(splits: Any, experiment: Experiment) -> tuple[Sequence, Pixels | None, Experiment]:
    """The splits as a sequence, their pixels, and the experiment with their bad pixels masked."""
    items, pixels, bad = inspected(splits, experiment)
    if bad is not None and (coverage := experiment.coverage) is not None:
        experiment = experiment.replace(mask=coverage.pixels.wrap(coverage.mask * ~bad))
    return items, pixels, experiment


def coadd_weights(
    experiments: Mapping[Any, Experiment] | Sequence[Experiment],
    n_splits: int,
    *,
    pixels: Pixels | Mapping[Any, Pixels | None] | None = None,
    device: str | torch.device | None = None,
    engine: str | None = None,
    precision: str = "single",
) -> Weights:
    """The co-add without its data: `.experiment`, and `.apply(splits)` for the data and for simulations.

    Full-sky maps need their `pixels`, for all channels or by name.
    """
    channels = by_name(experiments)
    if not channels or not all(isinstance(one, Experiment) for one in channels.values()):
        raise InputError("A co-add needs one channel or more, each with an Experiment.")
    if not isinstance(n_splits, int | np.integer) or n_splits < 1:
        raise InputError(f"n_splits must be a whole number of at least 1, not {n_splits!r}.")
    bare = [name for name, one in channels.items() if one.coverage is None]
    if 0 < len(bare) < len(channels):
        raise InputError(f"Channel {bare[0]} has no mask or ivar, but others have. Give it the mask too.")
    given = pixels if isinstance(pixels, Mapping) else dict.fromkeys(channels, pixels)
    grids = {name: given.get(name) or one.pixels for name, one in channels.items()}
    shared = int(n_splits), grids, get_engine(device, engine, precision)
    if not bare:
        return PixelWeights(channels, *shared)
    # The result keeps the B modes below lmin_b, as any splits do: delensing is measured on them.
    lows = {
        name: (one.limits("e")[0], one.limits("b")[0]) for name, one in channels.items() if one.fields != "T"
    }
    lmin_b = min((b for _, b in lows.values()), default=0)
    widened = {name: channels[name].replace(lmin_b=e) for name, (e, b) in lows.items() if e < b == lmin_b}
    weights = HarmonicWeights(channels | widened, *shared)
    if widened:
        weights.experiment = weights.experiment.replace(lmin_b=lmin_b)
    return weights


def simulate_channels(theory: Theory, weights: Weights, seed: int) -> Iterator[tuple[Any, Sky]]:
    """The sky that `simulate` makes for the co-add, as each channel sees it, with noise of its own."""
    whole, engine, count = weights.experiment, weights.engine, weights.n_splits
    for kind in ("unlensed", "lensed", "phi"):
        theory.require(kind, whole.lmax_sky, "a simulation")
    sky, phi = Simulator(theory, whole, engine, whole.pixels).lensed_sky(("sky", seed))
    for number, (name, one) in enumerate(weights.channels.items()):
        simulator = Simulator(theory, one, engine, weights.pixels[name])
        rows = [whole.components.index(component) for component in one.components]
        own, beams = resize(sky[:, rows], simulator.lmax), one.beams(simulator.lmax)
        splits = [
            simulator.observe(own, ("channel", seed, number, index), beams[index % len(beams)], 1 / share)
            for index, share in enumerate(one.weights(count))
        ]
        yield name, Sky(torch.stack(splits), resize(phi, whole.lmax), simulator.pixels)
