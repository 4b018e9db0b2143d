"""From a config to the theory, the experiment and the splits, read from files or simulated."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchlens.analysis.config import Config, Conventions
from torchlens.errors import InputError, SplitError
from torchlens.io import Splits, common_frame, read_mask, read_splits, read_weights
from torchlens.model.curves import read_curves
from torchlens.model.experiment import Experiment
from torchlens.model.simulation import Sky, simulate
from torchlens.model.splits import Data
from torchlens.model.theory import Theory
from torchlens.sphere.pixels import Healpix, Pixels, pixels_of

# Foregrounds or a cautious filter put the assumed noise a few times off; only a misread file does this.
GROSS_MISMATCH = 10
REMEDIES = {
    "bad pixels": "Pixels that are not listed, and areas of exact zeros, count too. Set `[experiment] mask` "
    "or `ivar`, so that they can have zero weight.",
    "units": 'Set `[data] units` to "K", "mK" or "uK", or correct the header if it states them. If they are '
    "right, check the beam, the noise and `weight_units` under [experiment].",
    "polarization": 'The sign of U may be wrong: set `[data] polarization` to "iau" or "cosmo", or correct '
    "POLCCONV if the header has it. If it is right, the noise is far above that under [experiment].",
    "shared noise": "List only independent splits in `[data] splits`.",
}


@dataclass(frozen=True)
class Observed:
    """Splits with the experiment that describes them."""

    experiment: Experiment
    splits: Any
    pixels: Pixels | None
    frame: str | None
    descriptions: dict[str, str]  # what was understood of each file
    sky: Sky | None = None  # if they were simulated here


def healpix_for(lmax: int) -> Healpix:
    """The coarsest usual grid on which analysis to lmax is accurate: lmax <= 2 nside."""
    return Healpix(2 ** ((lmax - 1).bit_length() - 1))


def load_theory(config: Config) -> Theory:
    section = config.theory
    if section.file is not None:
        theory = Theory.from_file(section.file, lensed=section.lensed, form=section.form)
    else:
        theory = Theory.planck2018() if section.camb is None else Theory.from_camb(section.camb)
    if theory.lmax("lensed") < 8 * config.shrink:
        raise InputError(f"shrink = {config.shrink} leaves too few multipoles of the spectra.")
    return theory.shrunk(config.shrink)


def load_experiment(
    config: Config, pixels: Pixels | None, frame: str | None, window: bool | None
) -> Experiment:
    """The shrunk experiment, with its weights on `pixels`, or on their own if that is None."""
    section, shrink = config.experiment, config.shrink
    arguments: dict[str, Any] = dict(section.arguments, pixel_window=window)
    arguments |= read_curves(section.given(), arguments)
    ordering, weight_files = (
        config.data.ordering if config.data else None,
        section.ivar or section.variance or [],
    )
    frame = frame or common_frame([*weight_files, *filter(None, [section.mask])], ordering)
    options: dict[str, Any] = {"frame": frame, "ordering": ordering}
    reading: dict[str, Any] = dict(options, units=section.weight_units, columns=section.weight_columns)
    reading.update(variance=not section.ivar, weight_of=section.weight_of)
    planes = []
    for path in weight_files:
        planes.append(read_weights(path, arguments["fields"], pixels, **reading))
        pixels = pixels_of(planes[0])
    if section.mask is not None:
        arguments["mask"] = read_mask(section.mask, pixels, column=section.mask_column, **options)
    if planes:
        ivar, weights = (planes[0], None) if len(planes) == 1 else _coadded(planes, arguments["mask"])
        # The file is that of the small sky already, so undo what shrunk() will do to it.
        ivar *= shrink**2
        arguments |= {"ivar": ivar, "split_weights": arguments["split_weights"] or weights}
    experiment = Experiment(**arguments)
    try:
        return experiment.shrunk(shrink)
    except InputError as error:
        raise InputError(f"With shrink = {shrink}: {error}") from None


def _coadded(planes: list[NDArray], mask: NDArray | None) -> tuple[NDArray, list[float]]:
    """The co-add's inverse variance where every split has weight, and each split's share of it."""
    common = np.logical_and.reduce([np.asarray(plane) > 0 for plane in planes])
    shares = np.array(
        [np.sum(plane * (common if mask is None else common * mask), dtype=float) for plane in planes]
    )
    if not shares.all():
        raise InputError("No pixel inside the mask has weight in every split.")
    return sum(planes[1:], planes[0]) * common, (shares / shares.sum()).tolist()


def to_simulate(config: Config) -> tuple[Experiment, Pixels | None]:
    """A simulation has pixels if there are weights, an nside or a pixel window, and is otherwise alm."""
    section, nside = config.experiment, config.simulation.nside
    pixels: Pixels | None = Healpix(nside) if nside else None
    frame, window = config.data.frame if config.data else None, section.arguments["pixel_window"]
    if window is None and (pixels or section.given("ivar", "variance", "mask")):
        window = True  # as in real maps
    experiment = load_experiment(config, pixels, frame, window)
    return experiment, experiment.pixels or pixels or (healpix_for(experiment.lmax) if window else None)


def simulated(
    config: Config, theory: Theory, survey: tuple[Experiment, Pixels | None] | None = None
) -> Observed:
    (experiment, pixels), frame = survey or to_simulate(config), config.data.frame if config.data else None
    sky = simulate(
        theory, experiment, config.n_splits, config.simulation.seed, pixels=pixels, **config.backend
    )
    description = f"seed {config.simulation.seed}; {pixels or f'alm to l = {experiment.lmax}'}"
    return Observed(experiment, sky.splits, pixels, frame, {"simulation": description}, sky)


def observed(config: Config, theory: Theory) -> Observed:
    """The splits of [data], or one simulation if there is no such table."""
    if config.data is None:
        return simulated(config, theory)
    arguments, options = config.experiment.arguments, config.data.given()
    lmax = max(arguments["lmax"] // config.shrink, 2)
    splits = read_splits(
        options.pop("splits"), arguments["fields"], lmax=lmax, precision=config.precision, **options
    )
    first, window = splits.files[0].path, arguments["pixel_window"]
    if splits.shrink not in (None, config.shrink):
        raise InputError(
            f"{first} is of a sky shrunk by {splits.shrink}, but the config has shrink = {config.shrink}."
        )
    if splits.pixels is None and config.experiment.given("ivar", "variance", "mask"):
        raise InputError(f"{first} holds alm, but an ivar or a mask needs the splits as maps.")
    if splits.pixels is None and (window or splits.pixel_window):
        raise InputError(
            f"{first} holds alm, whose pixel window is unknown. Divide it out of them or multiply the "
            "beam by it, and remove `[experiment] pixel_window`."
        )
    if len({window, splits.pixel_window} - {None}) > 1:
        raise InputError(
            f"The header of {first} says that it {'includes its' if splits.pixel_window else 'has no'} pixel "
            "window, but `[experiment] pixel_window` says otherwise. Remove that key."
        )
    window = splits.pixel_window if window is None else window
    if splits.pixels is not None and window is None:
        raise InputError(
            f"{first} does not say whether it includes its pixel window. Set `[experiment] pixel_window`: "
            "true for real maps, false for maps from alm2map."
        )
    experiment = load_experiment(config, splits.pixels, splits.frame, window)
    return Observed(experiment, splits.values, splits.pixels, splits.frame, _descriptions(splits))


def _descriptions(splits: Splits) -> dict[str, str]:
    """One for each split, even if a file holds several."""
    names = [str(file.path) for file in splits.files]
    if len(set(names)) < len(names):
        names = [f"{name} (split {index})" for index, name in enumerate(names)]
    return {name: file.description for name, file in zip(names, splits.files, strict=True)}


def cleaned_splits(config: Config, data: Observed) -> Observed | None:
    """The splits of [cleaned], which must lie on the sky as those of [data] do."""
    section, experiment = config.cleaned, data.experiment
    if section is None or section.splits is None:
        return None
    options = (config.data or section).given(*Conventions.model_fields) | section.given(
        *Conventions.model_fields
    )
    lmax, paths = experiment.lmax, section.splits
    try:
        splits = read_splits(paths, experiment.fields, lmax=lmax, precision=config.precision, **options)
    except InputError as error:
        raise InputError(str(error).replace("`[data] ", "`[cleaned] ")) from None
    for what, own, other in (
        ("pixels", splits.pixels or "alm", data.pixels or "alm"),
        ("frame", splits.frame, data.frame),
        ("pixel_window", splits.pixel_window, bool(experiment.pixel_window)),
        ("shrink", splits.shrink, config.shrink),
    ):
        if own is not None and other is not None and own != other:
            raise InputError(f"{paths[0]} and the data must have the same {what}, not {own} and {other}.")
    return Observed(experiment, splits.values, splits.pixels, splits.frame, _descriptions(splits))


def check_noise(config: Config, data: Data) -> None:
    """Refuse a file of noise or weights that the differences of the splits contradict."""
    section = config.experiment
    weights = section.ivar or section.variance
    for field, measured in data.noise_levels.items():
        assumed, key = data.assumed_levels[field], f"noise_curve_{field.lower()}"
        if 1 / GROSS_MISMATCH < measured / assumed < GROSS_MISMATCH:
            continue
        if path := getattr(section, key):
            remedy = f"`[experiment] {key}` must be plain N_l in uK^2 sr, with the beam not divided out."
        elif weights:
            path = weights[0]
            remedy = "Check `[experiment] weight_units`, and whether it is an `ivar` or a `variance`."
        else:
            continue
        raise InputError(
            f"{path}: It means {field} noise of {assumed:.3g} uK arcmin, but the differences of the splits "
            f"show {measured:.3g}. {remedy}"
        )


@contextmanager
def naming_splits(config: Config) -> Iterator[None]:
    """Put the files of [data], and the key that settles it, on a complaint about the splits."""
    try:
        yield
    except InputError as error:
        twins = (config.cleaned and config.cleaned.splits) or []
        of_twins = isinstance(error, SplitError) and error.splits[0] >= config.n_splits
        if config.data is None and not of_twins:  # a simulation or a co-add has no files
            raise
        paths = (config.data.splits if config.data else twins) + twins
        if not isinstance(error, SplitError):  # it is about the pixels, which all share
            raise InputError(f"{paths[0]}: {error}") from None
        files = " and ".join(str(paths[index]) for index in error.splits)
        table = "[cleaned]" if of_twins else "[data]"
        remedy = REMEDIES.get(error.cause, error.remedy).replace("[data]", table)
        raise InputError(f"{files}: {error.finding} {remedy}") from None
