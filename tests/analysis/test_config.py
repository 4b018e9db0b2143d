import dataclasses
import re
import tomllib
from pathlib import Path

import pytest

from torchlens import ESTIMATORS, Experiment, InputError
from torchlens.analysis.config import SECTIONS, ExperimentSection, load_config, parse_config
from torchlens.analysis.template import PRESET_NAMES, template
from torchlens.model.experiment import PRESETS

PRESET = '[experiment]\npreset = "so-t"\n'


def parse(text):
    return parse_config(tomllib.loads(text))


def test_templates_cover_the_presets_and_load_with_their_examples_too():
    assert set(PRESET_NAMES) == set(PRESETS)
    for name in PRESETS:
        config = parse(template(name.upper()))
        assert (config.experiment.preset, config.data, config.estimators) == (name, None, list(ESTIMATORS))
    examples = parse(re.sub(r"^#(?=\S)", "", template("s4-p", 4), flags=re.MULTILINE))
    assert (examples.shrink, len(examples.data.splits), examples.experiment.arguments["lmax"]) == (4, 4, 2500)


def test_every_experiment_field_is_a_key():
    names = {item.name for item in dataclasses.fields(Experiment) if item.init}
    assert names - set(ExperimentSection.model_fields) == {"shrink"}


def test_the_manual_lists_every_key_that_is_not_an_experiment_field():
    manual = "".join(page.read_text(encoding="utf-8") for page in Path(__file__).parents[2].glob("docs/*.md"))
    keys = {key for section in SECTIONS for key in section.model_fields}
    keys -= {item.name for item in dataclasses.fields(Experiment)}
    assert [key for key in keys if f"`{key}`" not in manual and f"`[{key}]`" not in manual] == []


def test_paths_are_relative_to_the_file_which_may_come_from_notepad(tmp_path):
    text = f'{PRESET}beam = "b.txt"\nmask = "/m.fits"\n[data]\nsplits = ["~/a.fits", "~b.fits"]\n'
    (tmp_path / "c.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    config = load_config(tmp_path / "c.toml")
    assert (config.output, config.experiment.beam) == (tmp_path / "out", [tmp_path / "b.txt"])
    assert config.experiment.mask == Path("/m.fits")
    assert config.data.splits == [Path.home() / "a.fits", tmp_path / "~b.fits"]


def test_any_letter_case_and_overrides(tmp_path):
    text = (
        'Estimators = ["QE", "Map-Cross", "qe"]\nDevice = "CUDA"\n[Experiment]\nPreset = "S4-P"\nLMAX = 900'
    )
    (tmp_path / "c.toml").write_text(text)
    config = load_config(tmp_path / "c.toml", device=None)
    assert (config.estimators, config.device) == (["qe", "map-cross"], "cuda")
    assert config.experiment.arguments.items() >= {"lmax": 900, "fields": "P", "noise_t": 1.0}.items()
    assert load_config(tmp_path / "c.toml", device="cpu").device == "cpu"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (f"estimator = 'qe'\n{PRESET}", "Did you mean 'estimators'"),
        (f"estimators = ['qe', 'map_cross']\n{PRESET}", "estimators: .* Did you mean 'map-cross'"),
        (f"estimators = []\n{PRESET}", "estimators: .*at least 1"),
        (f"engine = 'duck'\n{PRESET}", "Did you mean 'ducc'"),
        (f"shrink = 0\n{PRESET}", "shrink: .* 1, not 0"),
        (f"output = 3\n{PRESET}", "output: .*file name"),
        ("[experiment]\npreset = 's4p'", r"\[experiment\] preset: .* Did you mean 's4-p'"),
        ("[experimnt]\npreset = 's4-p'", "Did you mean 'experiment'"),
        ("experiment = 's4-p'", "should be a table"),
        (f"{PRESET}beam_fwmh = 1", r"\[experiment\]: .* Did you mean 'beam_fwhm'"),
        (f"{PRESET}lmax = 2500.5", r"\[experiment\] lmax: .*integer"),
        (f"{PRESET}noise_t = nan", "noise_t: .*finite"),
        (f"{PRESET}shrink = 16", "'shrink' belongs at the top"),
        (f"{PRESET}splits = ['a']", r"'splits' belongs under \[data\]"),
        (f"{PRESET}lmax = 900\nLmax = 800", "twice"),
        (f"{PRESET}ivar = 'a'\nvariance = 'b'", "not both"),
        (f"{PRESET}[data]\nunits = 'K'", r"\[data\] splits: A value is missing"),
        (f"{PRESET}[theory]\nlensed = 'a'", "need a `file`"),
        (f"{PRESET}[theory]\nfile = 'a'\ncamb = {{}}", "not both"),
        ("", "Give a `preset`"),
        ("[experiment]\nfields = 't'", "or else `lmax`"),
    ],
)
def test_mistakes_are_named(text, words):
    with pytest.raises(InputError, match=words):
        parse(text)


def test_everything_that_counts_the_splits_must_agree():
    assert parse(PRESET).n_splits == 4
    assert parse(f"{PRESET}beam = ['a', 'b', 'c']\nivar = 'd'").n_splits == 3
    with pytest.raises(InputError, match=r"3 in `\[experiment\] ivar`, but 2 in `\[data\] splits`"):
        _ = parse(f"{PRESET}ivar = ['a', 'b', 'c']\n[data]\nsplits = ['a', 'b']").n_splits
