"""The reconstruction that a config describes: load it, make each estimate, and write the results."""

import inspect
import math
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from torchlens import ESTIMATORS, __version__, progress
from torchlens.analysis.channels import load_data
from torchlens.analysis.config import MULTIPOLES, Config, parse_config
from torchlens.analysis.earlier import clear_estimator
from torchlens.analysis.figure import Summary, draw
from torchlens.analysis.inputs import check_noise, cleaned_splits, healpix_for, load_theory, naming_splits
from torchlens.analysis.keys import Keys
from torchlens.analysis.outputs import FIGURE, RESULTS, delensing_files, kappa_files
from torchlens.analysis.results import NORMALISATION, ResultFile
from torchlens.analysis.simulation import SIMULATED, is_simulated, stored_truth
from torchlens.calibration.agreement import Agreement, agreement, divided
from torchlens.errors import InputError
from torchlens.estimators.delensing import unmeasurable
from torchlens.estimators.estimate import Delensed, Estimate
from torchlens.estimators.forecast import MAX_SPLITS, Forecast
from torchlens.estimators.recipe import Recipe
from torchlens.estimators.reconstructor import Reconstructor
from torchlens.estimators.split_algebra import subsets
from torchlens.io import read_potential, write_alm, write_map
from torchlens.model.apodisation import require_apodised
from torchlens.sphere import get_engine, lmax_of, resize
from torchlens.sphere.pixels import Sampler

MAX_SUBSETS = 120  # each takes a reconstruction. These are the pairs of 16 splits


def require_few_subsets(config: Config) -> None:
    """Of the pairs or halves of splits that a cross-only spectrum needs."""
    count, partitions = config.n_splits, config.reconstruction.partitions
    if partitions is None and math.comb(count, 2) > MAX_SUBSETS:
        raise InputError(
            f"{count} splits have {math.comb(count, 2)} pairs, each with its own reconstruction, and the "
            f"limit is {MAX_SUBSETS}. Set `[reconstruction] partitions`, for example to 3, to use halves of "
            "the splits instead."
        )
    if partitions is not None and 2 * partitions > MAX_SUBSETS:
        raise InputError(
            f"`[reconstruction] partitions` may be at most {MAX_SUBSETS // 2}, not {partitions}."
        )


def check_settings(config: Config) -> None:
    """The mistakes that need no data to be seen."""
    if config.n_splits > MAX_SPLITS:
        raise InputError(
            f"There are {config.n_splits} splits, and the limit is {MAX_SPLITS}. Co-add them into fewer."
        )
    section, crosses = config.reconstruction, {"cross" in name for name in config.estimators}
    Recipe.named(section.recipe, section.tolerance, section.steps)
    get_engine(**config.backend)
    if config.pairs:
        require_few_subsets(config)
        crosses.add(True)
    if config.n_splits < 2 and True in crosses:
        raise InputError(
            "Cross-only estimators and pairs need at least two splits. "
            'For one, set estimators = ["qe", "map"].'
        )
    if section.partitions is not None:
        if not config.pairs:
            raise InputError("`[reconstruction] partitions` needs `pairs = true`.")
        subsets(config.n_splits, section.partitions)
    if config.cleaned is not None and bool(config.cleaned.splits) != bool(config.split_files):
        raise InputError(
            "`[cleaned] splits` and the data's `splits` go together. Without either, both are simulated."
        )
    if isinstance(section.mean_field, Path) and len(crosses) > 1:
        raise InputError(
            "The co-add and the cross-only estimators have different mean fields, so one file in "
            "`[reconstruction] mean_field` cannot serve both. List `estimators` of one kind."
        )


class Reconstruction:
    """Making one reads and checks every input, and keeps only the splits' alm."""

    def __init__(self, config: Config) -> None:
        check_settings(config)
        self.config, section = config, config.reconstruction
        theory = load_theory(config)
        found, self.channels = load_data(config, theory)
        self.experiment, self.pixels, self.frame = found.experiment, found.pixels, found.frame
        self.descriptions, self.simulated = found.descriptions, is_simulated(config)
        self._true_kappa = stored_truth(config) if found.sky is None else found.sky.kappa.cpu()
        own = section.given("mean_field_sims", "map_mean_field_sims", "whole_sphere")
        build = partial(Reconstructor, theory, **config.settings, **own, **config.backend)
        self.reconstructor = build(experiment=self.experiment)
        iterative = any(name.startswith("map") for name in config.estimators)
        if iterative:
            self.reconstructor.settings.require_map()
        self.options = section.given("recipe", "tolerance", "steps", "mean_field", "curl")
        if isinstance(section.mean_field, Path):
            lmax, option = self.reconstructor.settings.lmax_phi, "`[reconstruction] mean_field_column`"
            self.options["mean_field"] = read_potential(
                section.mean_field, lmax, section.mean_field_column, option=option
            )
        twins = cleaned_splits(config, found)
        self.cleaned_descriptions = twins.descriptions if twins else {}
        others: dict[str, Any] = {"cleaned": twins.splits if twins else None, "seed": config.simulation.seed}
        with naming_splits(config):
            self.data = self.reconstructor.prepare(found.splits, **others)
            measured = section.delens and not self.unmeasurable
            self._large_scale_b = self.reconstructor.large_scale_b(found.splits) if measured else None
        if self.channels is None:  # else each has had this check
            check_noise(config, self.data)
        if iterative:
            require_apodised(self.data.noise, theory)
        with naming_splits(config):
            self.agreement = agreement(self.data) if section.compare_spectra else Agreement({})
        if self.agreement.foregrounds:
            self.experiment = self.experiment.replace(**self.agreement.foregrounds)
            self.reconstructor = build(experiment=self.experiment)
            self.data = self.reconstructor.prepare(found.splits, **others)
        self.gains = self.agreement.gains if section.calibrate else {}
        self.data = divided(self.data, self.gains)
        if self._large_scale_b is not None:
            modes = self._large_scale_b.modes / self.gains.get("P", 1.0)
            self._large_scale_b = replace(self._large_scale_b, modes=modes)
        # What `write` did with the results that were there: HDF5 groups, and FITS files.
        self.kept: list[str] = []
        self.removed: list[Path] = []
        self.summaries: dict[str, Summary] = {}
        self.b_power: dict[str, dict[str, NDArray]] = {}

    @property
    def unmeasurable(self) -> str | None:
        """Why the data cannot show what a template leaves, if they cannot."""
        experiment = self.experiment
        if self.channels and self.pixels is None and (experiment.lmin_e or 0) > experiment.lmin:
            return f"The co-add has no polarisation below l = {experiment.lmin_e}."
        return unmeasurable(experiment)

    @cached_property
    def truth(self) -> Tensor | None:
        """The true convergence of the observed sky, if it is known."""
        coverage = self.experiment.coverage
        if self._true_kappa is None or coverage is None:
            return self._true_kappa
        sampler = self._sampler
        values = sampler.synthesis(resize(self._true_kappa, sampler.lmax)[None])
        masked = sampler.adjoint(values * sampler.take(coverage.mask * coverage.pixels.area))[0].cpu()
        return resize(masked, min(sampler.lmax, lmax_of(self._true_kappa)))

    def estimate(self, name: str) -> Estimate:
        """One estimate, whose summary is kept."""
        start = time.perf_counter()
        with progress.task(name):
            estimate = self.reconstructor.estimate(self.data, name, **self.options)
        self.summaries[name] = Summary.of(
            estimate, self.truth, self.config.shrink, time.perf_counter() - start
        )
        return estimate

    def write(self, overwrite: bool = False) -> Iterator[str]:
        """Save each estimate, any pairs and the figure. Yields each HDF5 group once it is saved.

        With `overwrite`, earlier results stay only if this config would make the same.
        """
        config, keys = self.config, Keys.of(self).maps
        groups = keys | {f"pairs/{kind}": keys[f"{kind}-cross"] for kind in ("qe", "map")}
        results = ResultFile(
            config.output / RESULTS, self.resolved_config(), overwrite, groups, self.simulated
        )
        for name in config.estimators:
            estimate = self.estimate(name)
            if overwrite:
                self._clear(name, keys)
            results.add_estimate(name, estimate)
            key = {"INPUTKEY": (keys[name], "of code, settings and data")}
            cards = self.cards(name, estimate.mean_field is not None) | key
            cards |= {
                f"GAIN_{field}": (gain, "the splits were divided by it") for field, gain in self.gains.items()
            }
            self.write_kappa(estimate.kappa, *kappa_files(config.output, name), cards, overwrite)
            if config.reconstruction.delens:
                with progress.task(f"Delensing with {name}"):
                    delensed = estimate.delensed()
                    self.b_power[name] = self._b_power(name, delensed)
                results.add_delensed(name, delensed, self.b_power[name])
                self._write_delensed(name, delensed, key, overwrite)
                del delensed
            del estimate
            yield name
        for kind in dict.fromkeys(name.removesuffix("-cross") for name in config.estimators if config.pairs):
            options = self.options | config.reconstruction.given("partitions")
            results.add_pairs(kind, self.reconstructor.pairs(self.data, kind, **options))
            yield results.saved[-1]
        self.kept = results.kept
        self.removed = [path for path in self.removed if not path.exists()]
        self.draw(config.output / FIGURE, overwrite)

    def draw(self, path: Path, overwrite: bool = False) -> None:
        labels = {"simulated": self.simulated, "blind": self.config.run.blind is not None}
        draw(path, self.summaries, self.truth, self.experiment, overwrite, **labels)

    def _clear(self, name: str, keys: dict[str, str]) -> None:
        """Before this estimate is saved: its earlier files, and those of other inputs."""
        folder = self.config.output
        (folder / FIGURE).unlink(missing_ok=True)
        for other in ESTIMATORS:
            self.removed += clear_estimator(folder, other, None if other == name else keys[other])

    def resolved_config(self) -> dict[str, Any]:
        """The config with the preset, the defaults and what the files said filled in."""
        config, engine = self.config, self.reconstructor.engine
        table = config.model_dump(exclude_none=True)
        table |= {"device": str(engine.device), "engine": engine.name}
        table["experiment"] |= config.experiment.arguments
        experiments = [(table["experiment"], self.experiment)]
        if self.channels is not None:
            experiments = [
                (table["channels"][name], one) for name, one in self.channels.weights.channels.items()
            ]
        for section, one in experiments:
            section |= {key: getattr(one, key) for key in ("pixel_window", "split_weights")}
        table["simulation"]["n_splits"] = config.n_splits
        keywords, settings = inspect.signature(Reconstructor).parameters, self.reconstructor.settings
        table["reconstruction"] = (
            {key: keywords[key].default for key, _ in config.reconstruction if key in keywords}
            | table["reconstruction"]
            | {key: getattr(settings, key) * config.shrink for key in MULTIPOLES}
        )
        return parse_config(table).model_dump(mode="json", exclude_none=True)

    def cards(self, name: str, mean_field: bool) -> dict[str, Any]:
        """What the header of an estimator's map says."""
        return {
            "ESTIMATE": (name, "the estimator"),
            "NORMALIZ": NORMALISATION[name.removesuffix("-cross")],
            "MEANFLD": (mean_field, "whether a mean field was subtracted"),
            "NSPLITS": self.data.n_splits,
        }

    def write_kappa(
        self, kappa: Tensor, alm_file: Path, map_file: Path | None, cards: dict[str, Any], overwrite: bool
    ) -> None:
        quantity = ("kappa", "L (L + 1) phi / 2, not filtered")
        cards = self._origin | {"QUANTITY": quantity} | cards
        shared: dict[str, Any] = {"names": ["KAPPA"], "units": "", "frame": self.frame, "pixel_window": False}
        shared |= {"shrink": self.config.shrink, "overwrite": overwrite}
        write_alm(alm_file, kappa, cards=cards | {"LMAX": lmax_of(kappa)}, **shared)
        if map_file is not None:
            sampler = self._sampler
            values = sampler.synthesis(resize(kappa.to(sampler.engine.device), sampler.lmax)[None])
            write_map(map_file, values, sampler.pixels, cards=cards | {"LMAX": sampler.lmax}, **shared)

    def _b_power(self, name: str, delensed: Delensed) -> dict[str, NDArray]:
        if delensed.b_template is None:
            return {}
        forecast = Forecast(
            self.reconstructor.theory, self.experiment, pixels=self.pixels, **self.config.settings
        )
        found, modes = {"predicted": forecast.residual_b(name)}, self._large_scale_b
        if modes is None:
            return found
        return {"observed": modes.power(), "residual": modes.power(delensed.b_template)} | found

    def _write_delensed(self, name: str, delensed: Delensed, key: dict[str, Any], overwrite: bool) -> None:
        contents = {"delensed": {"T": delensed.t, "E": delensed.e}, "b_template": {"B": delensed.b_template}}
        for kind, path in delensing_files(self.config, name).items():
            fields = {field: alm for field, alm in contents[kind].items() if alm is not None}
            cards = self._origin | key | {"ESTIMATE": (name, "the estimator")}
            cards["QUANTITY"] = (kind, "beam-free, Wiener-filtered")
            if delensed.b_template is not None:
                cards["LMIN_B"] = (delensed.lmin_b, "the data's B modes below this took no part")
            labels: dict[str, Any] = {
                "frame": self.frame,
                "pixel_window": False,
                "shrink": self.config.shrink,
            }
            alm = torch.stack(list(fields.values()))
            write_alm(path, alm, names=list(fields), cards=cards, overwrite=overwrite, **labels)

    @property
    def _origin(self) -> dict[str, Any]:
        return {"CREATOR": f"torchlens {__version__}", **(SIMULATED if self.simulated else {})}

    @cached_property
    def _sampler(self) -> Sampler:
        lmax = self.reconstructor.settings.lmax_phi
        pixels = self.pixels or healpix_for(lmax)
        return pixels.sampler(self.reconstructor.engine.whole, min(lmax, pixels.lmax), pixel_window=False)
