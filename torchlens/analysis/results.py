"""The result file, `reconstruction.h5`: writing it one estimate at a time, and reading it."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import h5py
import torch
from numpy.typing import NDArray

from torchlens import ESTIMATORS, __version__
from torchlens.bandpowers.result import names_no_splits
from torchlens.errors import InputError
from torchlens.estimators.estimate import Delensed, Estimate, Iteration, Pairs
from torchlens.hdf5 import opened_hdf5
from torchlens.io import atomic
from torchlens.io.files import PathLike, reading

FORMAT_VERSION = 1
# What each kind of estimate is divided by: its label, and the comment on its FITS card.
NORMALISATION = {
    "qe": ("fiducial", "analytic response"),
    "map": ("measured", "response measured on simulations"),
}
ALM = ("phi", "phi_wiener", "curl", "mean_field", "curl_wiener", "curl_mean_field")
DELENSED = ("t", "e", "b_template")


@dataclass(frozen=True)
class Results:
    version: str  # of the package that wrote the file
    config: dict[str, Any]
    normalisation: dict[str, str]
    estimates: dict[str, Estimate]
    pairs: dict[str, Pairs]
    # Of each estimator that delensed B: the `observed`, `residual` and `predicted` C_l.
    b_power: dict[str, dict[str, NDArray]] = field(default_factory=dict)
    simulated: bool = False  # whether the data are known to be a simulation


class ResultFile:
    """Each addition replaces the file with a whole copy, so it always holds just what has finished.

    `keys` has a digest of the inputs of each group that there could be. With `overwrite`, an earlier
    file's groups that have these keys stay until they are made again. Its others go with the first addition.
    """

    def __init__(
        self,
        path: Path,
        config: dict[str, Any],
        overwrite: bool,
        keys: Mapping[str, str] | None = None,
        simulated: bool = False,
    ) -> None:
        self.path, self.config, self.overwrite = path, config, overwrite
        self.keys, self.simulated = keys or {}, simulated
        self.saved: list[str] = []
        self.kept: list[str] = []  # of the earlier file
        with suppress(OSError, KeyError), opened_hdf5(path) as file:  # there may be none, or a damaged one
            self.kept = [
                name for name, key in self.keys.items() if name in file and file[name].attrs.get("key") == key
            ]

    def add_estimate(self, name: str, estimate: Estimate) -> None:
        with self._new_group(name) as group:
            _write(group, estimate)

    def add_delensed(self, name: str, delensed: Delensed, b_power: dict[str, NDArray]) -> None:
        with self._new_group(f"{name}/delensed") as group:
            group.attrs["lmin_b"] = delensed.lmin_b
            for key in DELENSED:
                if (alm := getattr(delensed, key)) is not None:
                    group[key] = alm.numpy(force=True)
            for key, power in b_power.items():
                group[f"b_power/{key}"] = power

    def add_pairs(self, kind: str, pairs: Pairs) -> None:
        with self._new_group(f"pairs/{kind}") as group:
            group.attrs["split_weights"] = pairs.weights
            for subset, estimate in pairs.estimates.items():
                _write(group.create_group("-".join(map(str, subset))), estimate)
            with suppress(InputError):  # too few splits
                group["spectrum"] = pairs.spectrum().numpy(force=True)

    @contextmanager
    def _new_group(self, name: str) -> Iterator[Any]:
        kept = [other for other in self.kept if other != name]
        with (
            atomic(self.path, self.overwrite or bool(self.saved)) as partial,
            # Nobody else has this copy, and many cluster file systems cannot lock.
            h5py.File(partial, "w", locking=False) as file,
        ):
            file.attrs.update(format_version=FORMAT_VERSION, version=__version__)
            file.attrs.update(config=json.dumps(self.config), simulated=self.simulated)
            for held in (*kept, *self.saved):
                if held not in file:  # a delensed group comes with its estimator's
                    with opened_hdf5(self.path) as earlier:
                        earlier.copy(held, file, held)
            group = file.create_group(name)
            if name in self.keys:
                group.attrs["key"] = self.keys[name]
            yield group
        self.kept = kept
        self.saved.append(name)


def _write(group: Any, estimate: Estimate) -> None:
    group.attrs["normalisation"] = NORMALISATION["map" if estimate.history else "qe"][0]
    group["response"] = estimate.response
    if estimate.curl_response is not None:
        group["curl_response"] = estimate.curl_response
    for name in ALM:
        if (alm := getattr(estimate, name)) is not None:
            group[name] = alm.numpy(force=True)
    for item in fields(Iteration) if estimate.history else ():
        group[f"history/{item.name}"] = [getattr(step, item.name) for step in estimate.history]


def read_results(path: PathLike) -> Results:
    """Everything in a `reconstruction.h5`, on the CPU."""
    with reading(path, KeyError) as name, opened_hdf5(name) as file:
        if (found := file.attrs.get("format_version")) != FORMAT_VERSION:
            raise InputError(
                f"Its format version is {found}, and this torchlens reads version {FORMAT_VERSION}."
            )
        groups = {estimator: file[estimator] for estimator in ESTIMATORS if estimator in file}
        config = json.loads(file.attrs["config"])
        return Results(
            file.attrs["version"],
            config,
            {estimator: group.attrs["normalisation"] for estimator, group in groups.items()},
            {estimator: _read(group) for estimator, group in groups.items()},
            {kind: _read_pairs(group) for kind, group in file.get("pairs", {}).items()},
            {
                estimator: {key: power[()] for key, power in group["delensed/b_power"].items()}
                for estimator, group in groups.items()
                if "delensed/b_power" in group
            },
            bool(file.attrs.get("simulated", names_no_splits(config))),
        )


def _read(group: Any) -> Estimate:
    parts: dict[str, Any] = {name: torch.from_numpy(group[name][()]) for name in ALM if name in group}
    columns = {name: column[()].tolist() for name, column in group.get("history", {}).items()}
    columns["cg_steps"] = list(map(tuple, columns.get("cg_steps", [])))
    history = tuple(map(Iteration, *(columns.get(item.name, []) for item in fields(Iteration))))
    parts |= {name: group[name][()] for name in ("response", "curl_response") if name in group}
    if "delensed" in group:
        stored = group["delensed"]
        t, e, b = (torch.from_numpy(stored[key][()]) if key in stored else None for key in DELENSED)
        delensed = Delensed(t, e, b, int(stored.attrs["lmin_b"]))
        parts["delens"] = lambda: delensed
    return Estimate(history=history, **parts)


def _read_pairs(group: Any) -> Pairs:
    subsets = {tuple(map(int, name.split("-"))): name for name in group if name != "spectrum"}
    return Pairs(
        {subset: _read(group[subsets[subset]]) for subset in sorted(subsets)}, group.attrs["split_weights"]
    )
