"""Where results go, and making sure that they can before any long work."""

import itertools
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

from torchlens.analysis.config import Config
from torchlens.errors import InputError, ResourceError

RESULTS, FIGURE, TRUTH = "reconstruction.h5", "reconstruction.png", "true_kappa_alm.fits"
BANDPOWERS, REPORT = "bandpowers.h5", "report.html"
MAPS, SIMULATIONS, EXPORT = "maps", "simulations", "export"
DELENSING = ("delensed", "b_template")


def estimator_file(folder: Path, estimator: str, kind: str) -> Path:
    return folder / f"{estimator}_{kind}_alm.fits"


def kappa_files(folder: Path, estimator: str) -> tuple[Path, Path]:
    return estimator_file(folder, estimator, "kappa"), folder / f"{estimator}_kappa_map.fits"


def delensing_files(config: Config, estimator: str) -> dict[str, Path]:
    """Those that the config asks for: of the `delensed` T and E, and of the `b_template`."""
    kinds = DELENSING[:1] if config.experiment.arguments["fields"] == "T" else DELENSING
    return {
        kind: estimator_file(config.output, estimator, kind) for kind in kinds if config.reconstruction.delens
    }


def reconstruction_files(config: Config) -> list[Path]:
    maps = [path for name in config.estimators for path in kappa_files(config.output, name)]
    maps += [path for name in config.estimators for path in delensing_files(config, name).values()]
    return [config.output / RESULTS, *maps, config.output / FIGURE]


def require_writable(paths: Iterable[Path], overwrite: bool, instead: str = "another `output`") -> None:
    """Refuse names that are taken and folders that cannot be written, and leave nothing behind."""
    for path in paths:
        if path.is_dir():
            raise InputError(f"{path} is a folder, so that result cannot be written.")
        if os.path.lexists(path) and not overwrite:
            raise InputError(f"{path} exists already. Pass --overwrite, or choose {instead}.")
        folder = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
        try:
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise ResourceError(f"Results cannot be written in {folder}: {error.strerror}.") from error


def unused(path: Path) -> Path:
    """The path, numbered if it is taken."""
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return next(name for name in itertools.chain([path], numbered) if not os.path.lexists(name))
