"""The TOML config: its keys, their types, and errors that say what to change."""

import dataclasses
import os
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self, get_type_hints

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    create_model,
    model_validator,
)

from torchlens import ESTIMATORS
from torchlens.errors import InputError, choose
from torchlens.estimators.variant import CONTAMINANTS, FIELD_PAIRS
from torchlens.io.files import PathLike, reading
from torchlens.model.cleaned import BEAM, NOISE
from torchlens.model.curves import checked_curve, read_curves
from torchlens.model.experiment import COMPONENTS, PRESETS, Experiment
from torchlens.sphere.engines import ENGINES
from torchlens.sphere.engines.base import DTYPES


def _one_of(what: str, valid: Iterable[str]) -> AfterValidator:
    return AfterValidator(lambda name: choose(what, name, valid))


def _beside_config(path: Path, info: ValidationInfo) -> Path:
    return (info.context or Path()) / os.path.expanduser(path)  # noqa: PTH111 (pathlib raises on "~name.fits")


ONE_OR_MORE = (
    Field(min_length=1),
    BeforeValidator(lambda value: value if isinstance(value, list) else [value]),
)
File = Annotated[Path, AfterValidator(_beside_config)]
Files = Annotated[list[File], *ONE_OR_MORE]
Column = int | str
Columns = Annotated[list[Column], *ONE_OR_MORE]
Count = Annotated[int, Field(ge=1)]
# What would take the place of each key, if it were left beside it.
DISPLACED = {
    "beam_fwhm": ["beam", "beam_column"],
    "noise_t": ["noise_p", "noise_curve_t", "noise_curve_t_column", "noise_curve_p", "noise_curve_p_column"],
    "noise_p": ["noise_curve_p", "noise_curve_p_column"],
    "ivar": ["variance"],
    "variance": ["ivar"],
}
MULTIPOLES = ("lmax_unlensed", "lmax_phi")


def overridden(experiment: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """The keys of [experiment] with these changes, and without those that would undo them."""
    return experiment | dict.fromkeys(key for name in changes for key in DISPLACED.get(name, [])) | changes


def _channel_names(tables: dict[str, Any]) -> dict[str, Any]:
    for name in tables:
        if not re.fullmatch(r"[\w-]+", name):
            raise InputError(
                f"The name {name!r} goes into file names, so it takes only letters, digits, _ and -."
            )
    return tables


class Section(BaseModel):
    """A table whose keys may be in any letter case. None means that the user did not say."""

    model_config = ConfigDict(frozen=True, validate_default=True, allow_inf_nan=False)
    place: ClassVar[str]

    @model_validator(mode="before")
    @classmethod
    def _spell_keys(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        spelt = {}
        for key, value in table.items():
            homes = [section.place for section in SECTIONS if key.lower() in section.model_fields]
            if homes and key.lower() not in cls.model_fields:
                raise InputError(f"The key {key!r} belongs {homes[0]}.")
            name = choose("key", key, cls.model_fields)
            if name in spelt:
                raise InputError(f"The key {name!r} is given twice.")
            spelt[name] = value
        return spelt

    def given(self, *names: str) -> dict[str, Any]:
        """The settings that have a value, of these names or of all."""
        return {name: value for name, value in self if value is not None and (not names or name in names)}


class TheorySection(Section):
    place = "under [theory]"
    file: File | None = None
    lensed: File | None = None
    form: str | None = None
    camb: dict[str, Any] | None = None

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.file is not None and self.camb is not None:
            raise InputError("Give `file` or `camb`, not both.")
        if self.file is None and self.given("lensed", "form"):
            raise InputError("`lensed` and `form` need a `file` of unlensed spectra and the potential.")
        return self


class CurveFiles(Section):
    """The files of the beam and the noise, and which of their columns are meant."""

    beam: Files | None = None
    beam_column: Columns | None = None
    noise_curve_t: File | None = None
    noise_curve_t_column: Column | None = None
    noise_curve_p: File | None = None
    noise_curve_p_column: Column | None = None


class ExperimentFiles(CurveFiles):
    """The keys of [experiment] that are no plain Experiment field."""

    place = "under [experiment]"
    preset: Annotated[str, _one_of("preset", PRESETS)] | None = None
    fields: Annotated[str, _one_of("fields", COMPONENTS)] | None = None
    foreground_t: File | None = None
    foreground_t_column: Column | None = None
    foreground_p: File | None = None
    foreground_p_column: Column | None = None
    ivar: Files | None = None
    variance: Files | None = None
    weight_units: str | None = None
    weight_columns: Columns | None = None
    weight_of: str | None = None
    mask: File | None = None
    mask_column: Column | None = None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.ivar and self.variance:
            raise InputError("Give `ivar` or `variance`, not both.")
        if missing := [name for name in ("fields", "lmax") if name not in self.arguments]:
            raise InputError(f"Give a `preset` ({', '.join(PRESETS)}), or else `{'` and `'.join(missing)}`.")
        return self

    @property
    def arguments(self) -> dict[str, Any]:
        """The keywords of the Experiment on the real sky, with the ivar and the mask as file names."""
        defaults = {item.name: item.default for item in FIELDS if item.default is not dataclasses.MISSING}
        return defaults | PRESETS.get(self.preset or "", {}) | self.given(*(item.name for item in FIELDS))


FIELDS = [item for item in dataclasses.fields(Experiment) if item.init and item.name != "shrink"]
_PLAIN: dict[str, Any] = {
    item.name: (get_type_hints(Experiment)[item.name] | None, None)
    for item in FIELDS
    if item.name not in ExperimentFiles.model_fields
}
if TYPE_CHECKING:
    ExperimentSection = ExperimentFiles
else:
    ExperimentSection = create_model("ExperimentSection", __base__=ExperimentFiles, **_PLAIN)


class Conventions(Section):
    """What the headers of splits may leave out."""

    units: str | None = None
    polarization: str | None = None
    frame: str | None = None
    ordering: str | None = None
    columns: Annotated[list[Column] | list[list[Column]], *ONE_OR_MORE] | None = None


class DataSection(Conventions):
    place = "under [data]"
    splits: Files


class ChannelSection(ExperimentSection, Conventions):
    """One frequency or array. What is not stated is as under [experiment]."""

    place = "under [channels.NAME]"
    splits: Files | None = None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        """Replaces the check of [experiment], which is made of the two together."""
        if self.preset is not None:
            raise InputError("The key 'preset' belongs under [experiment].")
        return self


class CleanedSection(Conventions, CurveFiles):
    """Foreground-cleaned twins of the splits. What is not stated is as for the data."""

    place = "under [cleaned]"
    splits: Files | None = None
    noise_t: float | None = None
    noise_p: float | None = None
    beam_fwhm: float | None = None


class SimulationSection(Section):
    place = "under [simulation]"
    seed: Annotated[int, Field(ge=0)] = 0
    n_splits: Annotated[Count, Field(le=1000)] | None = None
    nside: Annotated[Count, Field(le=2**14)] | None = None


class ReconstructionSection(Section):
    place = "under [reconstruction]"
    recipe: str = "fast"
    tolerance: float | None = None
    steps: Count | None = None
    partitions: Count | None = None
    lmax_unlensed: Count | None = None
    lmax_phi: Count | None = None
    gradient_spectra: bool | None = None
    field_pair: Annotated[str, _one_of("field pair", FIELD_PAIRS)] | None = None
    gradient_lmax: Count | None = None
    harden: (
        Annotated[
            list[Annotated[str, _one_of("contaminant", CONTAMINANTS)]],
            BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
        ]
        | None
    ) = None
    profile: File | None = None
    profile_column: Column | None = None
    curl: bool | None = None
    curl_prior: float | None = None
    delens: bool = False
    mean_field: bool | File = True
    mean_field_column: Column | None = None
    mean_field_sims: int | None = None
    map_mean_field_sims: int | None = None
    whole_sphere: bool | None = None
    compare_spectra: bool = True
    calibrate: bool = True


class RunSection(Section):
    place = "under [run]"
    simulations: Annotated[int, Field(ge=4, le=10**5)] = 100
    rdn0_simulations: Annotated[int, Field(ge=0, le=10**5)] | None = None
    n1_simulations: Annotated[int, Field(ge=0, le=10**5)] = 32
    sim_seed: Annotated[int, Field(ge=0)] = 0
    noise: Annotated[str, _one_of("noise", ("splits", "model"))] | None = None
    sim_splits: Files | None = None
    sim_phi: File | None = None
    sim_phi_column: Column | None = None
    sim_callback: File | None = None
    first_sim: Annotated[int, Field(ge=0)] = 0
    bins: Annotated[list[Count], Field(min_length=2)] | File | None = None
    covariance: str | None = None
    blind: Annotated[str, Field(min_length=1)] | None = Field(default=None, exclude=True, repr=False)
    keep_kappa: bool = False
    report: bool = True


class Config(Section):
    place = "at the top of the file, above every [table]"
    output: File = Path("out")
    estimators: Annotated[
        list[Annotated[str, _one_of("estimator", ESTIMATORS)]],
        *ONE_OR_MORE,
        AfterValidator(lambda names: list(dict.fromkeys(names))),
    ] = list(ESTIMATORS)
    pairs: bool = False
    shrink: Count = 1
    device: Annotated[str, AfterValidator(str.lower)] | None = None
    engine: Annotated[str, _one_of("engine", ENGINES)] | None = None
    precision: Annotated[str, _one_of("precision", DTYPES)] = "single"
    theory: TheorySection = TheorySection.model_construct()
    experiment: ExperimentSection = Field(default={})  # type: ignore[assignment]
    data: DataSection | None = None
    channels: (
        Annotated[dict[str, ChannelSection], Field(min_length=1), AfterValidator(_channel_names)] | None
    ) = None
    cleaned: CleanedSection | None = None
    simulation: SimulationSection = SimulationSection.model_construct()
    reconstruction: ReconstructionSection = ReconstructionSection.model_construct()
    run: RunSection = RunSection.model_construct()

    @model_validator(mode="after")
    def _channels_fit(self) -> Self:
        if self.channels is None:
            return self
        if self.data is not None:
            raise InputError("Give [data] or [channels], not both. Each channel has its own `splits`.")
        bare = [name for name, section in self.channels.items() if section.splits is None]
        if 0 < len(bare) < len(self.channels):
            raise InputError(f"[channels.{bare[0]}] has no `splits`, but other channels have.")
        fields = self.experiment.arguments["fields"]
        if set(fields) != {letter for name in self.channels for letter in self._of(name).arguments["fields"]}:
            raise InputError(
                f"`[experiment] fields` is {fields}, but must be those of all channels together."
            )
        if self.cleaned and self.cleaned.splits and not self.cleaned.given(*BEAM):
            raise InputError(
                "With [channels], `[cleaned]` needs its `beam` or `beam_fwhm`: the co-add has its own."
            )
        return self

    def _of(self, name: str) -> ExperimentSection:
        """[experiment] as it is for one channel."""
        shared, own = (
            self.experiment.given(),
            (self.channels or {})[name].given(*ExperimentSection.model_fields),
        )
        weights = {"ivar", "variance"}
        if shared.keys() & weights and own.keys() & {"noise_t", "noise_p"} and not own.keys() & weights:
            raise InputError(
                f"[channels.{name}]: The ivar or variance of [experiment] sets the noise, so `noise_t` and "
                "`noise_p` cannot. Move it to the channels that it describes."
            )
        try:
            return ExperimentSection.model_validate(overridden(shared, own))
        except ValidationError as error:
            raise InputError(f"[channels.{name}]: {_explained(error.errors()[0])}") from None

    def channel(self, name: str) -> "Config":
        """The config of one channel alone. Its splits are by default those that `simulate` writes."""
        section, count = (self.channels or {})[name], self.n_splits
        default = [self.output / f"{name}_split{index}.fits" for index in range(count)]
        data = DataSection(splits=section.splits or default, **section.given(*Conventions.model_fields))
        return self.model_copy(
            update={"experiment": self._of(name), "data": data, "channels": None, "cleaned": None}
        )

    @property
    def split_files(self) -> list[Path]:
        """Those of [data] or of every channel. There are none if the data are a simulation."""
        sections = [self.data] if self.data else (self.channels or {}).values()
        return [path for section in sections for path in section.splits or []]

    @property
    def n_splits(self) -> int:
        """Every setting that counts the splits must agree. A single beam or ivar serves any number."""
        channels = {f"[channels.{name}]": section for name, section in (self.channels or {}).items()}
        lists = ("beam", "beam_column", "ivar", "variance", "split_weights", "splits")
        counts = {
            f"{table} {key}": len(items)
            for table, section in {"[experiment]": self.experiment, **channels}.items()
            for key, items in section.given(*lists).items()
            if len(items) > 1 or key == "splits"
        }
        if self.simulation.n_splits:
            counts["[simulation] n_splits"] = self.simulation.n_splits
        if self.data:
            counts["[data] splits"] = len(self.data.splits)
        if self.cleaned and self.cleaned.splits:
            counts["[cleaned] splits"] = len(self.cleaned.splits)
        if len(set(counts.values())) > 1:
            stated = ", but ".join(f"{count} in `{key}`" for key, count in counts.items())
            raise InputError(f"The number of splits is {stated}.")
        return next(iter(counts.values()), 4)

    @property
    def settings(self) -> dict[str, Any]:
        """What estimators and their forecasts share, with the multipoles of the small sky."""
        section, shrink = self.reconstruction, self.shrink
        parts = [one.arguments for one in [*map(self._of, self.channels or ())] or [self.experiment]]
        sky = {key: extreme(part[key] for part in parts) for key, extreme in (("lmin", min), ("lmax", max))}
        sky["fields"] = self.experiment.arguments["fields"]
        found = {key: value // shrink for key, value in section.given(*MULTIPOLES, "gradient_lmax").items()}
        found |= section.given("gradient_spectra", "field_pair", "harden", "curl", "curl_prior")
        if section.profile is not None:
            curve = checked_curve(
                "profile", section.profile, sky["lmax"], sky["lmin"], section.profile_column
            )
            found["profile"] = curve[::shrink]
        if self.cleaned is not None:
            given = self.cleaned.given(*NOISE, *BEAM)
            try:  # an Experiment knows how to shrink them
                given |= read_curves(self.cleaned.given(), sky)
                own = Experiment(**sky, noise_t=1.0, beam_fwhm=0.0).replace(**given).shrunk(shrink)
            except InputError as error:
                raise InputError(f"[cleaned]: {error}") from None
            found["cleaned"] = {key: getattr(own, key) for key in given}
        return found

    @property
    def backend(self) -> dict[str, Any]:
        return self.given("device", "engine", "precision")


SECTIONS: tuple[type[Section], ...] = (
    Config,
    TheorySection,
    ExperimentSection,
    DataSection,
    SimulationSection,
    ReconstructionSection,
    RunSection,
    CleanedSection,
    ChannelSection,
)


def load_config(path: PathLike, **overrides: Any) -> Config:
    """Read a config. Overrides that are not None replace its top-level keys."""
    with reading(path) as file:
        try:
            table = tomllib.loads(file.read_text(encoding="utf-8-sig"))
        except UnicodeDecodeError:
            raise InputError("It is not UTF-8 text. Save it as that.") from None
        except tomllib.TOMLDecodeError as error:
            raise InputError(f"It is not valid TOML: {error}.") from None
        overrides = {key: value for key, value in overrides.items() if value is not None}
        table = {key: value for key, value in table.items() if key.lower() not in overrides}
        return parse_config(table | overrides, file.absolute().parent)


def parse_config(table: dict[str, Any], folder: Path | None = None) -> Config:
    """A config from nested dicts, with paths relative to `folder`."""
    try:
        return Config.model_validate(table, context=folder)
    except ValidationError as error:
        raise InputError(_explained(error.errors()[0])) from None


def _explained(fault: Any) -> str:
    keys = [key for key in fault["loc"][:2] if isinstance(key, str)]
    if keys[:1] == ["channels"]:
        keys = [f"[{'.'.join(keys)}]", *fault["loc"][2:3]]
    elif keys and any(section.place == f"under [{keys[0]}]" for section in SECTIONS):
        keys[0] = f"[{keys[0]}]"
    wrong = {
        "model_type": "It should be a table",
        "dict_type": "It should be a table",
        "path_type": "It should be a file name in quotes",
    }
    if fault["type"] == "value_error":
        cause = str(fault["ctx"]["error"])
    elif fault["type"] == "missing":
        cause = "A value is missing."
    else:
        cause = f"{wrong.get(fault['type'], fault['msg'].replace('Input', 'It', 1))}, not {fault['input']!r}."
    return f"{' '.join(keys)}: {cause}" if keys else cause
