"""Simulated splits as files, and finding their true convergence again."""

import hashlib
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchlens import __version__, progress
from torchlens.analysis.config import Config
from torchlens.analysis.inputs import load_theory, simulated
from torchlens.analysis.outputs import TRUTH, require_writable
from torchlens.errors import InputError
from torchlens.io import read_split, write_alm, write_map

SKY_CARD = "SKYID"  # the same in the splits of one simulated sky and in its truth


def write_simulation(config: Config, overwrite: bool = False) -> list[Path]:
    """Write the splits, to the paths of [data] if there is one, and then the true convergence."""
    default = [config.output / f"split{index}.fits" for index in range(config.n_splits)]
    paths, truth = config.data.splits if config.data else default, config.output / TRUTH
    if len({path.resolve() for path in (*paths, truth)}) <= len(paths):
        raise InputError("`[data] splits` names one file twice.")
    for path in paths:
        if path.suffix.lower() == ".npy":
            raise InputError(f"Simulations are written as FITS, so {path} needs another suffix.")
        if path.is_file() and _sky_of(path) is None:
            raise InputError(
                f"{path} exists and is no torchlens simulation, so not even --overwrite replaces it. "
                "Name other files in `[data] splits`, or remove that table."
            )
    require_writable(paths, overwrite, "other `[data] splits`" if config.data else "another `output`")
    require_writable([truth], overwrite)

    made = simulated(config, load_theory(config))
    assert made.sky is not None
    kappa = made.sky.kappa.numpy(force=True)
    cards = {
        "CREATOR": f"torchlens {__version__}",
        "SEED": config.simulation.seed,
        SKY_CARD: (hashlib.sha256(kappa.tobytes()).hexdigest()[:16], "shared with the true convergence"),
    }
    write = write_alm if made.pixels is None else partial(write_map, pixels=made.pixels)
    window = bool(made.experiment.pixel_window)
    shared: dict[str, Any] = {
        "frame": made.frame,
        "shrink": config.shrink,
        "cards": cards,
        "overwrite": overwrite,
    }
    with progress.task("Writing splits", len(paths)) as advance:
        for path, split in zip(paths, made.splits, strict=True):
            write(path, split, pixel_window=window, **shared)
            advance(1, "")
    write_alm(truth, kappa, names=["KAPPA"], units="", **shared)
    return [*paths, truth]


def stored_truth(config: Config) -> Tensor | None:
    """The true convergence, if `write_simulation` made it together with the splits of [data]."""
    path = config.output / TRUTH
    if config.data is None or not path.is_file():
        return None
    skies = {_sky_of(split) for split in config.data.splits}
    if len(skies - {None}) > 1:
        raise InputError("The splits are simulations of different skies. Run `torchlens simulate` again.")
    if None in skies or skies != {_sky_of(path)}:
        return None
    return torch.from_numpy(read_split(path, "T", columns=[0]).values[0])


def _sky_of(path: Path) -> str | None:
    from astropy.io import fits

    try:
        with fits.open(path) as hdus:
            return hdus[-1].header.get(SKY_CARD)
    except OSError:  # not FITS
        return None
