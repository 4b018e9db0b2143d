"""The user's own simulations: files that follow a pattern, or a Python function."""

import re
import runpy
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchlens.analysis.channels import within
from torchlens.analysis.config import Config, Conventions
from torchlens.analysis.reconstruction import Reconstruction
from torchlens.analysis.store import digest, file_digest
from torchlens.errors import InputError
from torchlens.estimators.reconstructor import Prepared
from torchlens.io import read_potential, read_splits
from torchlens.io.files import reading
from torchlens.model.experiment import Experiment
from torchlens.sphere import lmax_of, resize

Callback = Callable[[int], Any]
FIELD = re.compile(r"\{(sim|split)(?::(\d{0,2}d))?\}")
CHANNEL = "{channel}"


def filled(pattern: Path, **numbers: int) -> Path:
    return Path(FIELD.sub(lambda match: format(numbers[match[1]], match[2] or ""), str(pattern)))


def _read_like(config: Config, experiment: Experiment, frame: str | None, paths: list[Path]) -> Any:
    """The splits of a simulation, with the conventions of the data."""
    options = config.data.given(*Conventions.model_fields) if config.data else {}
    splits = read_splits(
        paths, experiment.fields, lmax=experiment.lmax, precision=config.precision, **options
    )
    wanted = {"shrink": config.shrink, "pixel_window": bool(experiment.pixel_window), "frame": frame}
    for name, value in wanted.items():
        if len({getattr(splits, name), value} - {None}) > 1:
            raise InputError(f"{paths[0]} has {name} = {getattr(splits, name)}, and the data {value}.")
    return splits.values


class UserSkies:
    """Simulation `index` is the user's number `first_sim + index`."""

    def __init__(self, config: Config, callback: Callback | None) -> None:
        section = config.run
        self.config, self._given = config, callback
        sources = [section.sim_splits, section.sim_callback, callback]
        if sum(source is not None for source in sources) > 1:
            raise InputError("Give the simulations as `[run] sim_splits` or as one callback, not both.")
        if (section.sim_splits is None) != (section.sim_phi is None):
            raise InputError("`[run] sim_splits` and `sim_phi`, the input potentials, need each other.")
        self.exist, self.in_files = any(source is not None for source in sources), bool(section.sim_splits)
        if section.sim_splits and section.sim_phi:
            if "{split" in str(section.sim_phi) or len(section.sim_splits) not in (1, config.n_splits):
                raise InputError("Give one `[run] sim_phi`, and one `sim_splits` or one for each split.")
            named = [CHANNEL in str(path) for path in (*section.sim_splits, section.sim_phi)]
            if named != [bool(config.channels)] * len(section.sim_splits) + [False]:
                raise InputError(
                    f"`[run] sim_splits` needs a {CHANNEL} field if there are [channels], and only then: "
                    "simulations are co-added as the data are. `sim_phi` takes none."
                )
            if len({*self.files(0), *self.files(1)}) < 2 * len(self.files(0)):
                raise InputError(
                    "`[run] sim_splits` and `sim_phi` must name different files for each simulation and "
                    'split, as in "sims/sky{sim:04d}_split{split}.fits".'
                )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_callback"}

    def files(self, index: int) -> list[Path]:
        """The splits, channel by channel, and then the potential."""
        section, count = self.config.run, self.config.n_splits
        assert section.sim_splits and section.sim_phi
        patterns = [*(section.sim_splits * count)[:count], section.sim_phi]
        *splits, phi = (
            filled(path, sim=section.first_sim + index, split=i) for i, path in enumerate(patterns)
        )
        names = self.config.channels or [CHANNEL]
        return [*(Path(str(path).replace(CHANNEL, name)) for name in names for path in splits), phi]

    def stamp(self, index: int) -> str:
        """What changes whenever the files may have, so that they need not be read again to tell."""
        stamps = []
        for path in self.files(index):
            with reading(path) as name:
                found = name.stat()
            stamps.append((str(path), found.st_size, found.st_mtime_ns, found.st_ctime_ns))
        return digest(stamps, self.config.run.sim_phi_column)

    def contents(self, index: int) -> str:
        if self.in_files:
            return digest([file_digest(path) for path in self.files(index)], self.config.run.sim_phi_column)
        return digest(self._called(index)[1])

    def sky(self, work: Reconstruction, index: int, contents: str) -> tuple[Prepared, torch.Tensor]:
        """The splits, checked and reduced as the data's were, and the input potential."""
        rec, number = work.reconstructor, self.config.run.first_sim + index
        if self.in_files:
            (splits, phi), found = self._read(work, index), self.contents(index)
        else:
            (splits, phi), arrays = self._called(index)
            found = digest(arrays)
        if found != contents:
            raise InputError(
                f"Simulation {number} has changed since the run began. A callback must give the same "
                "numbers whenever it is called with the same one."
            )
        try:
            phi = rec.engine.tensor(phi, complex=True)
            if phi.ndim != 1 or lmax_of(phi) < rec.settings.lmax_phi or not phi.isfinite().all():
                raise InputError(f"The potential must be one finite alm up to L = {rec.settings.lmax_phi}.")
            if work.channels is not None:
                splits = work.channels.weights.apply(splits, rec.theory)
            return rec.prepare(splits, like=work.data, seed=index), resize(phi, rec.settings.lmax_phi)
        except InputError as error:
            source = self.files(index)[0] if self.in_files and not work.channels else f"Simulation {number}"
            raise InputError(f"{source}: {error}") from None

    def _read(self, work: Reconstruction, index: int) -> tuple[Any, Any]:
        (*paths, potential), count = self.files(index), self.config.n_splits
        lmax, column = work.reconstructor.settings.lmax_phi, self.config.run.sim_phi_column
        phi, splits = read_potential(potential, lmax, column, option="`[run] sim_phi_column`"), {}
        if work.channels is None:
            return _read_like(self.config, work.experiment, work.frame, paths), phi
        for number, (name, experiment) in enumerate(work.channels.weights.channels.items()):
            with within(self.config, name) as own:
                splits[name] = _read_like(own, experiment, work.frame, paths[number * count :][:count])
        return splits, phi

    def _called(self, index: int) -> tuple[tuple[Any, Any], list[Any]]:
        """What the callback returns, and the same as plain arrays."""
        found = self._callback(self.config.run.first_sim + index)
        pair = (found.splits, found.phi) if hasattr(found, "phi") else found
        if not isinstance(pair, tuple | list) or len(pair) != 2 or not hasattr(pair[0], "__iter__"):
            raise InputError("The callback must return `(splits, phi)`, or a sky from `tl.simulate`.")
        names, given = list(self.config.channels or ()), pair[0]
        if set(names) != set(given if isinstance(given, Mapping) else ()):
            wanted = f"a dict with those of each of {', '.join(names)}" if names else "an array or a list"
            raise InputError(f"The callback's splits must be {wanted}, as the data's are.")
        groups = [given[name] for name in names] or [given]
        if not all(hasattr(group, "__iter__") for group in groups):
            raise InputError("The callback must give each channel's splits as an array or a list.")
        items = [*(split for group in groups for split in group), pair[1]]
        return (pair[0], pair[1]), [
            item if isinstance(item, torch.Tensor) else np.asarray(item) for item in items
        ]

    @cached_property
    def _callback(self) -> Callback:
        if self._given is not None:
            return self._given
        path, _, name = str(self.config.run.sim_callback).rpartition(":")
        if not path.endswith(".py") or not name.isidentifier():
            raise InputError('`[run] sim_callback` must name a file and a function, as in "sims.py:make".')
        with reading(path) as file:
            function = runpy.run_path(str(file)).get(name)
        if not callable(function):
            raise InputError(f"{path} has no function {name}.")
        return function
