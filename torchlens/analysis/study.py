"""The study of Balkenhol & Reichardt (2022) as a resumable run: surveys, and fits with every scheme."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchlens import bandpowers
from torchlens.analysis.executors import Executor
from torchlens.analysis.store import Result, Store, Task, digest, file_digest
from torchlens.bandpowers.arrays import MIN_SPLITS, count, positive
from torchlens.bandpowers.conditioning import SCHEMES, SplitEstimate
from torchlens.bandpowers.cosmology import PARAMETERS, THETA, Cosmology, ThetaModel
from torchlens.bandpowers.cross import FlatPatch
from torchlens.bandpowers.likelihood import Covariance, Likelihood
from torchlens.bandpowers.survey import EDGES, LABELS, PIXEL_ARCMIN, Survey, exact_covariance, taper
from torchlens.errors import ConvergenceError, InputError
from torchlens.model.theory import Theory
from torchlens.source import running_code

MATRICES = ("noise_variance", "sample_variance")
SUBSETS = ("TT", "TE", "EE", "TT,TE", "TT,EE", "TE,EE")
ALL = ",".join(LABELS.names)
FITTED = ("true", *SCHEMES[1:])  # as in the paper, nothing is fitted with the raw matrix
CHECKED = "moderate"  # the scheme with which Cobaya fits the first survey
CAMB = {"lens_potential_accuracy": 1}  # enough for changes from the bundled spectra
KINDS = ("couplings", "model", "cobaya", "survey", "fits")


class Variant(NamedTuple):
    """One way to analyse a survey."""

    splits: int
    depth: float
    spectra: str = ALL
    width: int = 50
    late: bool = False  # whether the bins are widened only after conditioning


@dataclass(frozen=True)
class Settings:
    """The first of `splits` and of `depths` are the main case, which also gets subsets and wider bins."""

    surveys: int = 600
    splits: tuple[int, ...] = (30, 50, 100)
    depths: tuple[float, ...] = (10.0, 6.4, 2.0)
    simulations: int = 300
    lmax: int = EDGES[-1]
    seed: int = 0
    cobaya: bool = False

    def __post_init__(self) -> None:
        count(self.surveys, "surveys", 4)
        count(self.simulations, "simulations", 10)
        for n in self.splits:
            positive(count(n, "splits", MIN_SPLITS), "The number of splits", 300)
        for depth in self.depths:
            positive(depth, "The depth")
        if not self.cases or len(set(self.cases)) < len(self.cases) or self.seed < 0:
            raise InputError("Give some splits and depths, each once, and a seed that is not negative.")
        if self.lmax not in range(600, 4501, 100):
            raise InputError(f"lmax must be a multiple of 100 from 600 to 4500, not {self.lmax}.")

    @property
    def cases(self) -> list[tuple[int, float]]:
        return [(n, float(depth)) for depth in self.depths for n in self.splits]

    @property
    def edges(self) -> tuple[int, ...]:
        return tuple(range(EDGES[0], self.lmax + 1, 50))

    @property
    def variants(self) -> list[Variant]:
        main, *others = (Variant(*case) for case in self.cases)
        wide = (main._replace(width=100, late=late) for late in (False, True))
        return [main, *others, *(main._replace(spectra=s) for s in SUBSETS), *wide]


class Study:
    """The job of every task. Its heavy parts are built on first use."""

    def __init__(self, settings: Settings, store: Store, device: str | None = None) -> None:
        self.settings, self.store, self.device = settings, store, device

    def __reduce__(self) -> tuple[type, tuple]:
        return Study, (self.settings, self.store, self.device)

    @cached_property
    def tasks(self) -> dict[str, list[Task]]:
        s, lensed = self.settings, dict(self.lensed)
        # A run's tasks use none of the package `bandpowers`, so `running_code` leaves it out.
        own = [Path(__file__), *sorted(Path(bandpowers.__file__).parent.glob("*.py"))]
        code = digest(running_code(), [file_digest(path) for path in own])
        surveys = digest(code, lensed, s.edges, s.cases, s.simulations, s.seed)
        model = digest(code, lensed, s.edges, CAMB)
        fits = digest(surveys, model)
        counts = (1, 1, s.cobaya, s.surveys, s.surveys)
        keys = (model, model, fits, surveys, fits)
        return {
            kind: [Task(kind, index, key) for index in range(n)]
            for kind, n, key in zip(KINDS, counts, keys, strict=True)
        }

    def __call__(self, task: Task) -> Result:
        if task.kind == "couplings":
            return {"couplings": self.survey.couplings()}
        if task.kind == "model":
            return {"theta": self.cosmology.theta_model().terms, "derivatives": self.cosmology.derivatives()}
        return {"survey": self._survey, "fits": self._fits, "cobaya": self._cobaya}[task.kind](task.index)

    @cached_property
    def lensed(self) -> dict[str, NDArray]:
        return dict(Theory.planck2018().lensed)

    @cached_property
    def survey(self) -> Survey:
        return Survey(self.lensed, self.settings.edges, self.device)

    @cached_property
    def cosmology(self) -> Cosmology:
        patch = FlatPatch(np.outer(taper(), taper()), PIXEL_ARCMIN, self.settings.edges, "TE", device="cpu")
        return Cosmology(patch.couple, self.settings.lmax, CAMB, anchor=self.lensed)

    @cached_property
    def model(self) -> Result:
        return self.store.load(self.tasks["model"][0])

    @cached_property
    def truths(self) -> list[tuple[Covariance, ThetaModel]]:
        """For each variant, the true covariance and the model."""
        couplings, truths = self.store.load(self.tasks["couplings"][0])["couplings"], []
        for variant in self.settings.variants:
            weights = self._weights(variant.width)
            select = np.kron(np.eye(3), weights)[LABELS.entries(variant.spectra, len(weights))]
            matrix = select @ exact_covariance(couplings, variant.splits, variant.depth) @ select.T
            model = ThetaModel(self.cosmology.settings[THETA], self.model["theta"] @ select.T)
            truths.append((Covariance(matrix, variant.spectra), model))
        return truths

    def measurements(self, index: int) -> dict[tuple[int, float], SplitEstimate]:
        """Those of one survey, by case."""
        found = self.store.load(self.tasks["survey"][index])
        rows, columns = np.triu_indices(size := found["signal"].size)
        place = np.zeros((size, size), int)
        place[rows, columns] = place[columns, rows] = range(len(rows))
        noise, sample = (found[name].astype(float)[..., place] for name in MATRICES)
        centres, powers, signal = self.survey.bins.centres, found["band_powers"], found["signal"]
        return {
            case: SplitEstimate(
                LABELS,
                centres,
                case[0],
                self.settings.simulations,
                powers[i],
                noise[i],
                sample,
                signal,
                found["noise"][i],
            )
            for i, case in enumerate(self.settings.cases)
        }

    def _weights(self, width: int) -> NDArray:
        modes = self.survey.bins.modes
        weights = np.eye(len(modes) * 50 // width).repeat(width // 50, axis=1) * modes
        return weights / weights.sum(1, keepdims=True)

    def _survey(self, index: int) -> Result:
        found = self.survey.run((self.settings.seed, index), self.settings.cases, self.settings.simulations)
        rows, columns = np.triu_indices(found["signal"].size)
        return found | {name: found[name][..., rows, columns].astype(np.float32) for name in MATRICES}

    def _fits(self, index: int) -> Result:
        measurements, negative, theta = self.measurements(index), [], []
        conditioned: dict[Variant, list[Covariance]] = {}
        found: dict[str, Any] = {}
        for variant, (truth, model) in zip(self.settings.variants, self.truths, strict=True):
            measured, key = measurements[variant[:2]], variant._replace(spectra=ALL)
            if variant.width != 50:
                measured = measured.rebinned(self._weights(variant.width))
            if variant.late:
                widen = np.kron(np.eye(3), self._weights(variant.width))
                narrow = conditioned[Variant(*variant[:2])]
                conditioned[key] = [Covariance(widen @ c.matrix @ widen.T, ALL, c.scheme) for c in narrow]
            if key not in conditioned:
                conditioned[key] = [measured.covariance(scheme) for scheme in SCHEMES]
            matrices = [c if variant == key else c.keep(variant.spectra) for c in conditioned[key]]
            data = measured.band_powers.ravel()[LABELS.entries(variant.spectra, len(measured.multipoles))]
            likelihoods = [Likelihood(data, covariance) for covariance in (truth, *matrices[1:])]
            negative.append([covariance.negative / len(data) for covariance in matrices])
            theta.append([_theta(model, likelihood) for likelihood in likelihoods])
            if not found:
                linear = [each.fit(model.terms[0], self.model["derivatives"]) for each in likelihoods]
                found = {
                    "eigenvalues": [np.linalg.eigvalsh(covariance.matrix) for covariance in matrices],
                    "chi2": [model.chi2(likelihood) for likelihood in likelihoods],
                    "parameters": [(fit.values, fit.errors) for fit in linear],
                    "variances": measured.raw.diagonal() / truth.matrix.diagonal(),
                }
        return {
            name: np.array(values)
            for name, values in (found | {"negative": negative, "theta": theta}).items()
        }

    def _cobaya(self, _: int) -> Result:
        """The first survey's minimum by Cobaya, as the change of each parameter."""
        measured = self.measurements(0)[self.settings.cases[0]]
        likelihood = Likelihood(measured.band_powers, measured.covariance(CHECKED))
        fit = self.cosmology.fit(likelihood, derivatives=self.model["derivatives"])
        return {"change": fit.values - [self.cosmology.settings[name] for name in PARAMETERS]}


def _theta(model: ThetaModel, likelihood: Likelihood) -> tuple[float, float]:
    """The change of theta_MC and its error, or NaN where the likelihood peaks outside the range."""
    try:
        fit = model.fit(likelihood)
    except ConvergenceError:
        return np.nan, np.nan
    return fit.values[0] - model.centre, fit.errors[0]


def run_study(
    folder: Path,
    settings: Settings,
    *,
    workers: int | None = None,
    scheduler: str | None = None,
    shard: tuple[int, int] | None = None,
    device: str | None = None,
) -> Study | None:
    """Do the tasks that `folder` lacks. Returns the study, or None while other shards have work left."""
    store = Store(folder)
    study, executor = Study(settings, store, device), Executor(store, workers, scheduler, shard, device)
    # The plan of the study would make all results of a lensing run stale.
    if any(not path.name.startswith(KINDS) for path in store.tasks.glob("[!.]*.h5")):
        raise InputError(f"{folder} holds a run of another kind. Choose another folder.")
    tasks = study.tasks
    with executor:
        store.plan(every := [task for kind in tasks.values() for task in kind])
        executor.run(study, tasks["couplings"] + tasks["model"], shared=True)
        for kind in ("survey", "fits", "cobaya"):
            executor.run(study, tasks[kind])
    return study if all(store.has(task) for task in every if task.kind != "survey") else None
