"""The estimators' options, from the config to the files."""

import re
from pathlib import Path

import healpy as hp
import numpy as np

import torchlens as tl
from skies import apart, small
from torchlens.analysis.config import load_config
from torchlens.analysis.measurement import Measuring
from torchlens.analysis.results import read_results
from torchlens.io import read_splits, write_alm


def test_delensing_and_the_curl_are_written(run, configure):
    configure('estimators = "map-cross"', "lmin_b = 600", "[reconstruction]\ndelens = true\ncurl = true")
    printed = run("reconstruct c.toml")
    observed, residual, _ = map(
        float, re.search(r"observed (.*), residual (.*), predicted (.*)", printed).groups()
    )
    assert residual < 0.5 * observed
    theory, experiment = small("s4-p", 50, lmin_b=12)
    expected = tl.Reconstructor(theory, experiment).iterative(
        tl.simulate(theory, experiment).splits, curl=True
    )
    results = read_results("out/reconstruction.h5")
    found = results.estimates["map-cross"]
    assert apart(found.curl, expected.curl) < 1e-3 and apart(found.curl_wiener, expected.curl_wiener) < 1e-3
    np.testing.assert_allclose(found.curl_response, expected.curl_response)
    assert found.delensed().lmin_b == 12 and apart(found.b_template(), expected.b_template()) < 1e-3
    assert {len(power) for power in results.b_power["map-cross"].values()} == {12}
    np.testing.assert_allclose(hp.read_alm("out/map-cross_b_template_alm.fits"), found.b_template())
    np.testing.assert_allclose(hp.read_alm("out/map-cross_delensed_alm.fits"), found.delensed().e)
    assert "that the template leaves" in run("forecast c.toml")


def test_hardening_and_both_asymmetric_legs_are_as_in_python(run, configure):
    ell = np.arange(3001)
    profile = np.exp(-((ell / 2000) ** 2))
    np.savetxt("u.txt", np.column_stack([ell, profile]))
    configure(experiment="beam_fwhm = 4\nnoise_t = 20", splits=2, preset="act-t")
    run("simulate c.toml")
    for index in range(2):
        Path(f"s{index}.fits").rename(f"c{index}.fits")
    tables = "[reconstruction]\nharden = 'Mask'\nprofile = 'u.txt'\ngradient_lmax = 2000\n"
    tables += "[cleaned]\nsplits = ['c0.fits', 'c1.fits']\nnoise_t = 20\nbeam_fwhm = 4"
    configure("estimators = 'qe-cross'", tables=tables, splits=2, preset="act-t")
    run("simulate c.toml --overwrite")
    assert "hardened against profile, mask; gradient leg to l = 40" in run("reconstruct c.toml")
    options = {"harden": "mask", "profile": profile[::50], "gradient_lmax": 40}
    rec = tl.Reconstructor(*small("act-t", 50), cleaned={"noise_t": 1000.0, "beam_fwhm": 200.0}, **options)
    splits, twins = (read_splits([f"{kind}{i}.fits" for i in range(2)], "T").values for kind in "sc")
    expected = rec.quadratic(rec.prepare(splits, cleaned=twins)).phi
    assert apart(read_results("out/reconstruction.h5").estimates["qe-cross"].phi, expected.cpu()) < 1e-4

    keys = Measuring(load_config("c.toml")).keys
    for index, name in enumerate(("c0.fits", "c1.fits")):
        write_alm(name, 1.01 * twins[index], overwrite=True)
    assert Measuring(load_config("c.toml")).keys.data != keys.data

    Path("c1.fits").write_bytes(Path("c0.fits").read_bytes())
    assert re.search(r"c0\.fits and .*c1\.fits.*\[cleaned\] splits", run("check c.toml", fails=True))


def test_options_that_do_not_go_together_are_refused(run, configure):
    for tables, words in [
        ("[reconstruction]\nharden = ['mask']", "Only the QE can be hardened"),
        ("[reconstruction]\nfield_pair = 'EE'", "EB or all fields"),
        ("[cleaned]\nsplits = ['a.fits', 'b.fits']", "go together"),
        ("[cleaned]\nnoise_t = -1", "[cleaned]: noise_t"),
    ]:
        configure(tables=tables)
        assert words in run("check c.toml", fails=True)
