"""A whole run: plan its tasks, have them done, and write the band powers and maps."""

import shutil
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchlens import __version__, progress
from torchlens.analysis import reconstruction
from torchlens.analysis.collection import Collected, Plan
from torchlens.analysis.config import Config, load_config, parse_config
from torchlens.analysis.earlier import clear_run, require_own
from torchlens.analysis.executors import Executor
from torchlens.analysis.measurement import Measuring, for_a_run
from torchlens.analysis.outputs import (
    BANDPOWERS,
    MAPS,
    SIMULATIONS,
    estimator_file,
    kappa_files,
    require_writable,
)
from torchlens.analysis.report import write_report
from torchlens.analysis.simulation import SIMULATED
from torchlens.analysis.skies import Callback
from torchlens.analysis.store import Task, digest
from torchlens.bandpowers.binning import Bins, bin_edges, to_kappa
from torchlens.bandpowers.blinding import blinded_result, with_simulated_errors
from torchlens.bandpowers.debiasing import debiased
from torchlens.bandpowers.expectation import described
from torchlens.bandpowers.lensing_covariance import DEFAULT, SCHEMES
from torchlens.bandpowers.result import BandPowers, Measurement
from torchlens.errors import InputError, ResourceError, choose
from torchlens.estimators.forecast import Forecast
from torchlens.model.simulation import convergence
from torchlens.sphere import n_alm
from torchlens.sphere.memory import GIB
from torchlens.writing import PathLike

# A MAP that stops this close to its maximum is converged to 0.3% in band power.
CONVERGED = 0.002
# The simulations must measure the response to this, or its estimate may well come out as incredible.
RESPONSE_ERROR = 0.25
FILE_OVERHEAD = 20_000  # bytes


def check_settings(config: Config) -> None:
    """The mistakes that need no data to be seen."""
    section, tolerance = config.run, config.reconstruction.tolerance
    crossed = any(name.endswith("cross") for name in config.estimators)
    if config.n_splits < 4 and crossed:
        raise InputError(
            f"A cross-only spectrum needs at least four splits, and there are {config.n_splits}. "
            'Set estimators = ["qe", "map"].'
        )
    reconstruction.check_settings(for_a_run(config))
    if crossed:
        reconstruction.require_few_subsets(config)
    if section.noise == "splits" and config.n_splits < 2:
        raise InputError('One split cannot show its noise. Set `[run] noise = "model"`.')
    if tolerance is not None and tolerance > CONVERGED and any("map" in name for name in config.estimators):
        raise InputError(
            "In a run, the data and the simulations must stop alike. Give `[reconstruction] steps`, or a "
            f"`tolerance` of at most {CONVERGED}."
        )
    for name in ("rdn0_simulations", "n1_simulations"):
        if getattr(section, name) == 1:
            raise InputError(f"`[run] {name}` must be 0, for none, or at least 2.")
    require_writable([config.output / BANDPOWERS], overwrite=True)
    require_own(config)


class Run:
    """Making one reads and checks every input. Nothing is computed or written until `execute`."""

    def __init__(
        self,
        config: Config,
        simulations: Callback | None = None,
        work: reconstruction.Reconstruction | None = None,
    ) -> None:
        check_settings(config)
        self.config, section = config, config.run
        self.scheme = choose("`[run] covariance`", section.covariance or DEFAULT, SCHEMES)
        self.job = job = Measuring(config, simulations, work)
        self.work, posterior = job.work, job.work.data.estimators.posterior
        edges = bin_edges(section.bins, posterior.lmax_phi, config.shrink)
        self.bins = Bins.weighted(edges, posterior.prior, posterior.qe_response[0])
        if self.scheme == "none" and section.simulations < len(edges) + 2:
            raise InputError(f"A raw covariance of {len(edges) - 1} bins needs {len(edges) + 2} simulations.")
        count = section.simulations if job.user.in_files else 0
        self._contents = [Task("contents", index, job.user.stamp(index)) for index in range(count)]
        Forecast.of(posterior, config.n_splits)  # for its checks
        self._require_response()
        if job.user.exist:
            job.user.sky(self.work, 0, job.user.contents(0))

    def _require_response(self) -> None:
        """The normalisation is the simulations' cross-spectrum with their input, which needs some signal."""
        posterior, count = self.work.data.estimators.posterior, self.config.run.simulations
        modes = (2 * np.arange(posterior.lmax_phi + 1) + 1) * self.work.data.sky_fraction
        each = modes @ (posterior.prior * np.maximum(posterior.qe_response[0], 0))
        if count * each < RESPONSE_ERROR**-2:
            raise InputError(
                f"These data say so little of the potential that {count} simulations cannot measure the "
                f"estimators' response. That takes at least {np.ceil(RESPONSE_ERROR**-2 / each):.0f}. Raise "
                "`[run] simulations`, or use more multipoles or more sky."
            )

    def disk(self) -> tuple[int, int]:
        """Roughly, the bytes of all results, and those still to be written."""
        config, job, settings = self.config, self.job, self.work.reconstructor.settings
        alm, curve = n_alm(settings.lmax_phi) * self.work.data.weighted.itemsize, 8 * (settings.lmax_phi + 1)
        names, count, keep = config.estimators, config.run.simulations, config.run.keep_kappa
        maps = sum(2 if name.startswith("qe") or settings.curl else 1 for name in names)
        pairs = sum(len({s for pair in job.shares(name) for s in pair}) for name in names if "map" in name)
        small = len(names) * (FILE_OVERHEAD + (9 + len(self.work.experiment.components) ** 2) * curve)
        sky = small + alm * (maps * (job.has_mean_field or keep) + keep)
        # A FITS alm has an index column too, and a map up to three times the numbers.
        written = 1.5 * alm * (len(names) * 6 + keep * count * (len(names) + 1))
        tasks = (
            count * sky
            + (job.draws + config.run.n1_simulations) * small / 2
            + alm * (maps + pairs + len(names))
        )
        # Which results the user's skies need is known only once they are read, so then all count.
        if job.user.exist:
            paths = list(job.store.tasks.glob("*.h5"))
        else:
            paths = [path for task in self._plan().skies for path in job.store.paths(task)]
        done = sum(path.stat().st_size for path in paths if path.exists())
        return int(tasks + written), int(max(tasks - done, 0) + written)

    def require_disk(self) -> None:
        needed, output = self.disk()[1], self.config.output.absolute()
        free = shutil.disk_usage(next(path for path in (output, *output.parents) if path.exists())).free
        if needed > free:
            raise ResourceError(
                f"This run needs about {needed / GIB:.1f} GiB more in {output}, where {free / GIB:.1f} are "
                "free. Lower `[reconstruction] lmax_phi`, list fewer estimators or choose another `output`."
            )

    def execute(
        self, workers: int | None = None, scheduler: str | None = None, shard: tuple[int, int] | None = None
    ) -> Measurement | None:
        """Do what is missing and write the results. A shard does only its share, and returns None."""
        job, store = self.job, self.job.store
        self.require_disk()
        with Executor(store, workers, scheduler, shard, self.config.device) as executor:
            if workers or scheduler:
                self._vacate_card()
            executor.run(job, self._contents, shared=True)
            plan = self._plan()
            # RDN0 and skies alternate, so that an early estimate of the time left has seen both.
            rest = sorted([*plan.skies, *plan.draws, *plan.n1], key=lambda task: task.index)
            store.plan([*self._contents, job.setup, job.data, *rest])
            executor.run(job, [job.setup], shared=True)
            executor.run(job, [job.data], shared=True)
            for tasks in [rest] if shard is None else [plan.skies, plan.draws, plan.n1]:
                executor.run(job, tasks)
            executor.dismiss()  # the maps are made on the first worker's card
            return None if shard is not None else self._collect(plan)

    def _vacate_card(self) -> None:
        """Reading the data left tables on the card that a worker is about to use."""
        engine = self.work.reconstructor.engine
        if hasattr(engine, "release"):
            engine.release()

    def _plan(self) -> Plan:
        job, section = self.job, self.config.run
        contents = list(self._sky_contents())
        if job.user.exist and len(set(contents)) < len(contents):
            raise InputError("Some of the simulations are the same. Each needs its own sky and noise.")
        skies = [job.sky(index, one) for index, one in enumerate(contents)]
        draws = [job.rdn0(index) for index in range(job.draws)]
        count = section.n1_simulations * any(name.startswith("qe") for name in self.config.estimators)
        return Plan(skies, draws, [job.n1(index) for index in range(count)])

    def _sky_contents(self) -> Iterator[str | None]:
        user, count = self.job.user, self.config.run.simulations
        if user.in_files:
            yield from (self.job.store.load(task)["digest"].item().decode() for task in self._contents)
        elif user.exist:  # only its output can tell whether a function has changed
            with progress.task("Checking the simulations", count) as advance:
                for index in range(count):
                    yield user.contents(index)
                    advance(1, "")
        else:
            yield from [None] * count

    def _collect(self, plan: Plan) -> Measurement:
        config, job, bins, work = self.config, self.job, self.bins, self.work
        posterior, phrase = work.data.estimators.posterior, config.run.blind
        resolved = work.resolved_config()
        resolved["reconstruction"] |= {key: job.options[key] for key in ("steps",) if key in job.options}
        resolved["run"] |= {"rdn0_simulations": job.draws, "covariance": self.scheme}
        resolved["run"]["noise"] = "splits" if job.measured_noise else "model"
        result = Measurement(
            version=__version__,
            key=digest(job.data, plan, bins.edges, self.scheme)[:16],
            config=resolved,
            shrink=config.shrink,
            blinded=False,
            simulated=work.simulated,
            sky_fraction=work.data.sky_fraction,
            edges=bins.edges,
            multipoles=bins.multipoles,
            windows=bins.windows,
            signal=posterior.prior * to_kappa(posterior.lmax_phi),
            noise_colour=job.shared.get("colour"),
            model=described(posterior)
            | {"calibration": job.calibrator.derivatives if job.calibrator else {}},
            agreement={
                name: asdict(one if phrase is None else one.blinded)
                for name, one in work.agreement.fields.items()
            },
        )
        collected = []
        with progress.task("Collecting", len(config.estimators)) as advance:
            for name in config.estimators:
                collected.append(found := Collected(job, plan, name))
                result.estimators[name], *curl = self._band_powers(found)
                result.curls.update((name, rows) for rows in curl)
                result.normalisation[name] = found.factor
                if name.startswith("map"):
                    result.convergence[name] = found.convergence()
                advance(1, name)
        if phrase is not None:
            result = blinded_result(result, phrase)
        self._write(result, collected, plan)
        return result

    def _band_powers(self, found: Collected) -> list[BandPowers]:
        """Of the convergence, and of the curl if there is one."""
        debias = partial(
            debiased,
            bins=self.bins,
            sky_fraction=found.sky_fraction,
            scheme=self.scheme,
            shrink=self.config.shrink,
        )
        if self.config.run.blind is None:
            return [debias(spectra) for spectra in found.spectra()]
        return [with_simulated_errors(debias, spectra) for spectra in found.spectra()]

    def _write(self, result: Measurement, collected: list[Collected], plan: Plan) -> None:
        """An earlier result stays whole until this one is known, and goes before its first file appears."""
        config = self.config
        require_own(config)  # hours may have passed
        clear_run(config.output)
        with progress.task("Writing maps", len(collected)) as advance:
            for found in collected:
                self._write_maps(found, result.key)
                advance(1, found.name)
        cards = SIMULATED | {"RUNKEY": result.key}
        for task in plan.skies if config.run.keep_kappa else ():
            kappa = convergence(torch.from_numpy(self.job.store.load(task, ["phi"])["phi"]))
            self.work.write_kappa(kappa, self._simulation_file("input", task), None, cards, True)
        result.save(config.output / BANDPOWERS)
        if config.run.report:
            write_report(config.output, result)

    def _write_maps(self, found: Collected, key: str) -> None:
        name, folder, write = found.name, self.config.output / MAPS, self.work.write_kappa
        cards = self.work.cards(name, found.mean_field is not None) | {"RUNKEY": key}
        cards["NORMALIZ"] = ("monte carlo", "analytic response times Monte Carlo correction")
        write(found.kappa(self.job.data), *kappa_files(folder, name), cards, True)
        mean_field, path = found.mean_field_kappa(), estimator_file(folder, name, "mean_field")
        if mean_field is not None:
            write(mean_field, path, None, cards, True)
        for task in found.plan.skies if self.config.run.keep_kappa else ():
            write(found.kappa(task), self._simulation_file(name, task), None, cards | SIMULATED, True)

    def _simulation_file(self, name: str, task: Task) -> Path:
        number = task.index + self.config.run.first_sim * self.job.user.exist
        return self.config.output / SIMULATIONS / f"{name}_kappa_alm_{number:04d}.fits"


def run(
    config: PathLike | dict[str, Any],
    *,
    simulations: Callback | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    shard: tuple[int, int] | None = None,
    device: str | None = None,
) -> Measurement | None:
    """From splits to debiased band powers, as `torchlens run` does. `config` is a file or its tables.

    `simulations(number)` returns `(splits, phi)` of the user's own simulation with that number.
    """
    if isinstance(config, dict):
        settings = parse_config(config | ({} if device is None else {"device": device}), Path.cwd())
    else:
        settings = load_config(config, device=device)
    return Run(settings, simulations).execute(workers, scheduler, shard)
