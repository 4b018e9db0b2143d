"""What `reconstruct` and `run` would make of a config, by their own checks. Inputs are read once."""

from collections.abc import Iterator
from contextlib import contextmanager

from torchlens.analysis import reconstruction, run
from torchlens.analysis.config import Config
from torchlens.analysis.measurement import for_a_run
from torchlens.analysis.outputs import reconstruction_files, require_writable
from torchlens.errors import InputError, TorchlensError
from torchlens.estimators.cost import Timings, estimate_memory
from torchlens.estimators.recipe import Recipe
from torchlens.estimators.split_algebra import subsets
from torchlens.sphere.memory import LESS_MEMORY, require_memory

COMMANDS = ("reconstruct", "run")


class Check:
    """Raises if neither command would take the config."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.refusals: dict[str, TorchlensError] = {}  # by command
        self.run: run.Run | None = None
        with self._noting("reconstruct"):
            require_writable(reconstruction_files(config), overwrite=True)
            reconstruction.check_settings(config)
        with self._noting("run"):
            run.check_settings(config)
        self.work = reconstruction.Reconstruction(
            for_a_run(config) if "reconstruct" in self.refusals else config
        )
        crossed = any(name.endswith("cross") for name in config.estimators)
        if "reconstruct" not in self.refusals:
            with self._noting("reconstruct"):
                self._require_memory(config.n_splits if crossed else 1)
        if "run" not in self.refusals:
            with self._noting("run"):
                planned = run.Run(config, work=self.work)
                planned.require_disk()
                self._require_memory(max(map(len, self._subsets())) if crossed else 1)
                self.run = planned

    def seconds(self) -> dict[str, float]:
        """Roughly, of each command that takes the config, on one device and from the start."""
        config, found = self.config, {}
        timings = Timings(self.work.data.estimators, config.n_splits)
        if "reconstruct" not in self.refusals:
            found["reconstruct"] = timings.reconstruction(
                config.estimators, self._subsets() if config.pairs else []
            )
        if self.run is not None:
            job = self.run.job
            chosen = {name: {one for pair in job.shares(name) for one in pair} for name in config.estimators}
            counts = config.run.simulations, job.draws, config.run.n1_simulations
            found["run"] = timings.run(chosen, job.options.get("steps"), *counts)
        return found

    def _subsets(self) -> list[tuple[int, ...]]:
        return subsets(self.config.n_splits, self.config.reconstruction.partitions)

    def _require_memory(self, legs: int) -> None:
        """As an estimate from so many splits will, when it starts."""
        rec, section = self.work.reconstructor, self.config.reconstruction
        iterative = any(name.startswith("map") for name in self.config.estimators)
        grid = Recipe.named(section.recipe, section.tolerance).oversampling if iterative else None
        needed = estimate_memory(rec.engine, rec.experiment, rec.settings, legs, grid)
        require_memory(needed, rec.engine.device, "This reconstruction", LESS_MEMORY)

    @contextmanager
    def _noting(self, command: str) -> Iterator[None]:
        try:
            yield
        except TorchlensError as error:
            self.refusals[command] = error
        if len(self.refusals) == len(COMMANDS):
            first, second = (self.refusals[name] for name in COMMANDS)
            if str(first) == str(second):
                raise first
            raise InputError(f"`reconstruct` would refuse this: {first} So would `run`: {second}")
