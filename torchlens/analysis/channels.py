"""From the [channels] of a config to one experiment and one set of splits."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from torchlens.analysis.config import Config
from torchlens.analysis.digests import digest
from torchlens.analysis.inputs import (
    Observed,
    check_noise,
    naming_splits,
    observed,
    simulated,
    to_simulate,
)
from torchlens.calibration.comparison import require_cmb
from torchlens.errors import InputError
from torchlens.io.conventions import common, parse_frame
from torchlens.model.channels import Weights
from torchlens.model.coadd import coadd_weights, without_bad_pixels
from torchlens.model.noise import noise_model
from torchlens.model.splits import Data
from torchlens.model.theory import Theory
from torchlens.sphere import get_engine


@dataclass(frozen=True)
class Findings:
    """What was understood of one channel's files, and its noise in uK arcmin."""

    descriptions: dict[str, str]
    assumed: dict[str, float]
    measured: dict[str, float]


@dataclass(frozen=True)
class Channels:
    weights: Weights
    frame: str | None
    findings: dict[str, Findings] = field(default_factory=dict)  # none if the data are simulated

    @property
    def layout(self) -> list[Any]:
        """What the weights take from the splits' files: their pixels, their window and the good ones."""
        return [
            (repr(self.weights.pixels[name]), one.pixel_window, one.coverage and one.coverage.mask > 0)
            for name, one in self.weights.channels.items()
        ]


@contextmanager
def within(config: Config, name: str) -> Iterator[Config]:
    """The config of one channel alone. A complaint about it names the channel, and its table."""
    try:
        yield config.channel(name)
    except InputError as error:
        table, message = f"[channels.{name}]", str(error)
        for key in (config.channels or {})[name].given():
            message = message.replace(f"`[experiment] {key}`", f"`{table} {key}`")
        message = message.replace("[data]", table).replace("under [experiment]", f"under {table}")
        raise InputError(f"Channel {name}: {message}") from None


def load_data(config: Config, theory: Theory) -> tuple[Observed, Channels | None]:
    """The splits of [data], the co-add of those of [channels], or else one simulation."""
    if config.channels is None:
        return observed(config, theory), None
    if not config.split_files:
        channels = channels_to_simulate(config)
        experiment = channels.weights.experiment
        found = simulated(config, theory, (experiment, experiment.pixels))
        return replace(found, frame=channels.frame), channels
    parts, findings = {}, {}
    for name in config.channels:
        with within(config, name) as own:
            parts[name], findings[name] = _checked(own, theory)
    _require_distinct(parts)
    frames = {part.frame: f"{next(iter(part.descriptions))} (channel {name})" for name, part in parts.items()}
    frame = common("The channels", "frame", frames)
    weights = _weights(config, {name: (part.experiment, part.pixels) for name, part in parts.items()})
    splits = weights.apply({name: part.splits for name, part in parts.items()})
    found = Observed(weights.experiment, splits, weights.experiment.pixels, frame, {})
    return found, Channels(weights, frame, findings)


def channels_to_simulate(config: Config) -> Channels:
    """The co-add of channels whose splits are not read."""
    parts, frames = {}, {}
    for name, section in (config.channels or {}).items():
        with within(config, name) as own:
            parts[name] = to_simulate(own)
            frames[section.frame and parse_frame(section.frame)] = f"[channels.{name}]"
    return Channels(_weights(config, parts), common("The channels", "frame", frames))


def _weights(config: Config, parts: dict[str, tuple[Any, Any]]) -> Weights:
    """From each channel's experiment and pixels."""
    experiments, pixels = ({name: part[index] for name, part in parts.items()} for index in range(2))
    return coadd_weights(experiments, config.n_splits, pixels=pixels, **config.backend)


def _checked(config: Config, theory: Theory) -> tuple[Observed, Findings]:
    """One channel, through all the checks of [data]: the sum would hide its faults."""
    found = observed(config, theory)
    theory.require("lensed", found.experiment.lmax, "checking the splits")
    with naming_splits(config):
        splits, pixels, experiment = without_bad_pixels(found.splits, found.experiment)
        noise = noise_model(theory, experiment, get_engine(**config.backend), pixels)
        data = Data(torch.stack([noise.reduce(split) for split in splits]), noise)
        data.check_power(theory)
        data.check_independence()
    check_noise(config, data)
    if config.reconstruction.compare_spectra:
        with naming_splits(config):
            require_cmb(theory, data)
    findings = Findings(found.descriptions, data.assumed_levels, data.noise_levels)
    return replace(found, experiment=experiment), findings


def _require_distinct(parts: dict[str, Observed]) -> None:
    """By the values of each component, since one file may well hold several channels."""
    seen: dict[str, str] = {}
    shared = min(part.experiment.lmax for part in parts.values()) + 1  # the alm that all have, at m = 0
    for name, part in parts.items():
        for path, split in zip(part.descriptions, np.asarray(part.splits), strict=True):
            place = f"{path} (channel {name})"
            for values in split[:, :shared] if part.pixels is None else split:
                if values.any() and (first := seen.setdefault(digest(values), place)) != place:
                    raise InputError(f"{first} and {place} hold the same data, but each needs its own noise.")
