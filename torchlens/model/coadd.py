"""Several frequencies or arrays as one set of splits and one experiment."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchlens.errors import InputError
from torchlens.model.channel_maps import PixelWeights
from torchlens.model.channels import HarmonicWeights, Weights, by_name, channel
from torchlens.model.experiment import Experiment
from torchlens.model.splits import inspected
from torchlens.model.theory import Theory
from torchlens.sphere import get_engine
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
            one = pair[1]
            splits[name], pixels[name], bad = inspected(pair[0], one)
            if bad is not None and one.coverage is not None:
                one = one.replace(mask=one.coverage.pixels.wrap(one.coverage.mask * ~bad))
            experiments[name] = one
    weights = coadd_weights(experiments, max(map(len, splits.values()), default=1), pixels=pixels, **backend)
    if check and theory is None:
        theory = Theory.planck2018().shrunk(weights.experiment.shrink)
    return Coadd(weights.apply(splits, theory if check else None), weights.experiment)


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
    kind = HarmonicWeights if bare else PixelWeights
    return kind(channels, int(n_splits), grids, get_engine(device, engine, precision))
