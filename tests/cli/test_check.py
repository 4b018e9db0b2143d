"""`check` against the two commands for which it answers, and `reconstruct` over its earlier results."""

from pathlib import Path

import pytest
from astropy.io import fits

import torchlens as tl
from torchlens.analysis.results import read_results

CROSS = "estimators = 'qe-cross'"


@pytest.mark.parametrize(
    ("command", "settings", "words"),
    [
        ("run", {"tables": "[simulation]\nn_splits = 2"}, "four splits"),
        ("run", {"tables": "[simulation]\nn_splits = 17"}, "`[reconstruction] partitions`"),
        ("run", {"tables": "[run]\nbins = [100, 9000]"}, "past lmax_phi"),
        ("run", {"tables": "[run]\nsim_callback = 'absent.py:make'"}, "absent.py"),
        (
            "run",
            {"experiment": "lmax = 500", "preset": "act-t", "tables": "[run]\nsimulations = 4"},
            "cannot measure",
        ),
        ("reconstruct", {"tables": "[reconstruction]\npartitions = 1"}, "pairs = true"),
    ],
)
def test_check_says_which_command_would_refuse_and_why(run, configure, command, settings, words):
    configure(CROSS, **settings)
    error, printed = run(f"{command} c.toml", fails=True).removeprefix("Error: "), run("check c.toml")
    assert words in error and f"`{command}` would refuse this config: {error}" in printed
    assert printed.count("would refuse") == 1 and f"for `{command}`" not in printed
    assert not Path("out").exists()


def test_check_times_both_commands_and_knows_the_memory(run, configure, monkeypatch):
    configure(CROSS)
    printed = run("check c.toml")
    assert all(words in printed for words in ("for `reconstruct`", "for `run`", "Disk", "SIMULATED"))
    assert "refuse" not in printed
    monkeypatch.setattr("torchlens.analysis.check.estimate_memory", lambda *_: 2**60)
    assert "GiB are free" in run("check c.toml", fails=True)


@pytest.mark.parametrize("command", ["check", "reconstruct", "run"])
@pytest.mark.parametrize(
    ("splits", "tables", "words"),
    [
        (1000, "", "the limit is 64"),
        (40, "", "780 pairs"),
        (40, "[reconstruction]\npartitions = 61", "at most 60"),
    ],
)
def test_too_many_splits_are_refused_before_any_is_read(run, configure, command, splits, tables, words):
    configure(f"{CROSS}\npairs = true", tables=tables, splits=splits)
    assert words in run(f"{command} c.toml", fails=True)


def test_overwriting_keeps_only_what_is_of_the_same_inputs(run, configure, monkeypatch):
    def reconstruct(top, tables="", fails=False):
        configure(top, "lmax = 2000", tables)
        printed = run("reconstruct c.toml --overwrite", fails)
        found = read_results("out/reconstruction.h5")
        assert found.simulated
        mapped = {path.name.partition("_")[0] for path in Path("out").glob("*.fits")}
        assert mapped - {"map-cross"} == set(found.estimates)
        return printed, found

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr("torchlens.analysis.reconstruction.draw", lambda path, *_, **__: path.touch())
    _, first = reconstruct(
        "estimators = ['qe', 'map']\npairs = true", "[reconstruction]\nsteps = 1\ndelens = true"
    )
    Path("out/map-cross_kappa_map.fits").write_text("mine")
    printed, found = reconstruct(CROSS, "[reconstruction]\nsteps = 2")
    assert list(found.estimates) == ["qe", "qe-cross"] and list(found.pairs) == ["qe"]
    assert (found.estimates["qe"].b_template() == first.estimates["qe"].b_template()).all()
    assert "Kept qe, pairs/qe" in printed and printed.count("Removed") == 4
    assert fits.getval("out/qe_b_template_alm.fits", "SIMDATA", 1)

    reconstruct("estimators = 'qe'")
    assert not Path("out/qe_b_template_alm.fits").exists()
    monkeypatch.setattr(tl.Reconstructor, "iterative", interrupt)
    assert list(reconstruct("estimators = 'map'", "[simulation]\nseed = 1", fails=True)[1].estimates) == [
        "qe",
        "qe-cross",
    ]
    assert list(
        reconstruct("estimators = ['qe', 'map']", "[simulation]\nseed = 1", fails=True)[1].estimates
    ) == ["qe"]
    assert not Path("out/reconstruction.png").exists()
    assert Path("out/map-cross_kappa_map.fits").read_text() == "mine"


def test_reconstruct_shows_no_power_of_a_blinded_analysis(run, configure):
    configure(
        "estimators = 'map'",
        "lmax = 2000",
        "[reconstruction]\ndelens = true\nsteps = 1\n[run]\nblind = 'a'",
        2,
    )
    run("simulate c.toml")
    printed = run("reconstruct c.toml")
    assert "SIMULATED" in printed and not any(
        words in printed for words in ("B power", "distance", "Correlation")
    )
