"""Simulated splits as files, and finding their true convergence again."""

import hashlib
import itertools
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchlens import __version__, progress
from torchlens.analysis.channels import channels_to_simulate
from torchlens.analysis.config import Config
from torchlens.analysis.inputs import load_theory, simulated
from torchlens.analysis.outputs import TRUTH, require_writable
from torchlens.errors import InputError
from torchlens.io import read_split, write_alm, write_map
from torchlens.model.coadd import simulate_channels
from torchlens.model.experiment import Experiment
from torchlens.model.simulation import Sky

SKY_CARD = "SKYID"  # the same in the splits of one simulated sky and in its truth
SIMULATED: dict[str, Any] = {"SIMDATA": (True, "made from simulated data")}


def write_simulation(config: Config, overwrite: bool = False) -> list[Path]:
    """Write the splits, to the paths that the config gives if it does, and then the true convergence."""
    default = [config.output / f"split{index}.fits" for index in range(config.n_splits)]
    sections = [config.channel(name).data for name in config.channels or ()] or [config.data]
    groups = [section.splits if section else default for section in sections]
    paths, truth = [path for group in groups for path in group], config.output / TRUTH
    key = "`[channels] splits`" if config.channels else "`[data] splits`"
    if len({path.resolve() for path in (*paths, truth)}) <= len(paths):
        raise InputError(f"{key} names one file twice.")
    for path in paths:
        if path.suffix.lower() == ".npy":
            raise InputError(f"Simulations are written as FITS, so {path} needs another suffix.")
        if path.is_file() and _sky_of(path) is None:
            raise InputError(
                f"{path} exists and is no torchlens simulation, so not even --overwrite replaces it. "
                f"Name other files in {key}, or remove {'those keys' if config.channels else 'that table'}."
            )
    require_writable(paths, overwrite, f"other {key}" if config.split_files else "another `output`")
    require_writable([truth], overwrite)

    for group, (sky, experiment, frame) in zip(groups, _skies(config), strict=True):
        kappa = sky.kappa.numpy(force=True)
        cards = {
            "CREATOR": f"torchlens {__version__}",
            **SIMULATED,
            "SEED": config.simulation.seed,
            SKY_CARD: (hashlib.sha256(kappa.tobytes()).hexdigest()[:16], "shared with the true convergence"),
        }
        write = write_alm if sky.pixels is None else partial(write_map, pixels=sky.pixels)
        shared: dict[str, Any] = {
            "frame": frame,
            "shrink": config.shrink,
            "cards": cards,
            "overwrite": overwrite,
        }
        with progress.task("Writing splits", len(group)) as advance:
            for path, split in zip(group, sky.splits, strict=True):
                write(path, split, pixel_window=bool(experiment.pixel_window), **shared)
                advance(1, "")
    write_alm(truth, kappa, names=["KAPPA"], units="", **shared)
    return [*paths, truth]


def _skies(config: Config) -> Iterator[tuple[Sky, Experiment, str | None]]:
    """The sky as the experiment sees it, or as each channel does, and its frame."""
    theory = load_theory(config)
    if config.channels is None:
        made = simulated(config, theory)
        assert made.sky is not None
        yield made.sky, made.experiment, made.frame
        return
    channels = channels_to_simulate(config)
    for name, sky in simulate_channels(theory, channels.weights, config.simulation.seed):
        yield sky, channels.weights.channels[name], channels.frame


def is_simulated(config: Config) -> bool:
    """Whether the data are simulated here, or any split is one that `write_simulation` made."""
    return not config.split_files or any(map(_sky_of, config.split_files))


def stored_truth(config: Config) -> Tensor | None:
    """The true convergence, if `write_simulation` made it together with the config's splits."""
    path = config.output / TRUTH
    if not config.split_files or not path.is_file():
        return None
    skies = {_sky_of(split) for split in config.split_files}
    if len(skies - {None}) > 1:
        raise InputError("The splits are simulations of different skies. Run `torchlens simulate` again.")
    if None in skies or skies != {_sky_of(path)}:
        return None
    return torch.from_numpy(read_split(path, "T", columns=[0]).values[0])


def _sky_of(path: Path) -> str | None:
    from astropy.io import fits

    try:
        with fits.open(path) as hdus:
            cards = (hdu.header.get(SKY_CARD) for hdu in itertools.islice(hdus, 2))
            return next(filter(None, cards), None)
    except OSError:  # not FITS
        return None
