"""Several frequencies or arrays, from the config to the results."""

import re
import tomllib
from pathlib import Path

import healpy as hp
import numpy as np
import pytest
import torch

import torchlens as tl
from skies import apart, cap
from torchlens.analysis.config import load_config, parse_config
from torchlens.analysis.measurement import Measuring
from torchlens.analysis.reconstruction import Reconstruction
from torchlens.analysis.results import read_results
from torchlens.io import read_splits, write_alm, write_map
from torchlens.model.coadd import simulate_channels

K, PIXELS = 100, tl.Healpix(32)
THEORY, BASE = tl.Theory.planck2018().shrunk(K), tl.Experiment.preset("s4-p")
OWN = {"f090": {"beam_fwhm": 2.2, "noise_t": 2.0, "lmax": 3000}, "f150": {"noise_t": 1.5, "knee_p": 300}}
EXPERIMENTS = {name: BASE.replace(**own).shrunk(K) for name, own in OWN.items()}


def names(channel, count=2):
    return [f"{channel}_{index}.fits" for index in range(count)]


def configure(experiment="", tables="", own=OWN, count=2, estimator="qe-cross"):
    text = f"shrink = {K}\nestimators = '{estimator}'\n[experiment]\npreset = 's4-p'\n{experiment}\n"
    for name, keys in own.items():
        keys = ({"splits": names(name, count)} if count else {}) | keys
        text += f"[channels.{name}]\n" + "".join(f"{key} = {value!r}\n" for key, value in keys.items())
    Path("c.toml").write_text(text + tables)


def read(channel):
    return read_splits(names(channel), "P").values


def stored(estimator="qe-cross"):
    return read_results("out/reconstruction.h5").estimates[estimator].phi


def expected(splits, experiment, **options):
    return tl.Reconstructor(THEORY, experiment).quadratic(splits, **options).phi.cpu()


def test_simulated_channels_share_a_sky_and_give_the_map_of_the_python_api(run):
    configure()
    run("simulate c.toml")
    printed = run("reconstruct c.toml")
    assert re.search(r"f150 1 .*f150_1\.fits: alm to l = 40", printed) and "Correlation with" in printed
    levels = re.findall(r"([\d.]+) uK arcmin assumed, ([\d.]+) measured", printed)
    assert len(levels) == 3  # the co-add's would be higher if the channels shared their noise
    np.testing.assert_allclose(*np.array(levels, float).T, rtol=0.06)
    splits, experiment = tl.coadd({name: (read(name), one) for name, one in EXPERIMENTS.items()})
    assert apart(stored(), expected(splits, experiment)) < 1e-4

    sky = tl.simulate(THEORY, experiment, 2)
    np.testing.assert_allclose(hp.read_alm("out/true_kappa_alm.fits"), sky.kappa.cpu(), rtol=1e-6)
    noise = tl.sphere.spectrum((splits - sky.splits).mean(0)).cpu().numpy() / experiment.noise_power(40)
    assert noise[:, 2:].mean() == pytest.approx(2, rel=0.15)

    again = Reconstruction(parse_config(read_results("out/reconstruction.h5").config))
    assert apart(again.estimate("qe-cross").phi.cpu(), stored()) < 1e-6


def test_without_splits_the_data_and_the_forecast_are_the_coadds(run):
    configure(
        "beam = 'absent.txt'", own={"f090": OWN["f090"], "f150": OWN["f150"] | {"beam_fwhm": 1}}, count=0
    )
    experiment = tl.coadd_weights(EXPERIMENTS, 4).experiment
    run("reconstruct c.toml")
    assert apart(stored(), expected(tl.simulate(THEORY, experiment).splits, experiment)) < 1e-4
    assert "out/f150_split3.fits" in run("simulate c.toml")
    assert "f090, f150" in run("forecast c.toml --curves n0.txt")
    big_l, _, n0 = np.loadtxt("n0.txt").T[:3]
    found = n0 / (big_l * (big_l + 1) / 2) ** 2
    np.testing.assert_allclose(found, tl.Forecast(THEORY, experiment).n0("qe-cross")[2:], rtol=1e-5)
    for option in ("--noise 3", "--lmax 2000"):
        assert "[channels.f090]" in run(f"forecast c.toml {option}", fails=True)


def test_masked_maps_with_their_own_conventions_and_bad_pixels(run):
    mask, base = cap(PIXELS, 0.7), BASE.shrunk(K).replace(pixel_window=True)
    ivar = tl.scan_ivar(base, PIXELS)
    hp.write_map("mask.fits", mask)
    hp.write_map("ivar.fits", ivar)
    own = {"a": {"ivar": "ivar.fits"}, "b": {"beam_fwhm": 2.0}}
    configure("mask = 'mask.fits'", own=own)
    run("simulate c.toml")
    a, b = read("a"), read("b")
    b[1, 0, mask.argmax()] = np.nan
    for name, split in zip(names("b"), b, strict=True):
        hp.write_map(name, split * [[1e-6], [-1e-6]], column_names=["Q", "U"], overwrite=True)
    top = "mask = 'mask.fits'\npixel_window = true"
    configure(top, own=own)
    assert re.search(r"Channel b: .*b_0\.fits.*`\[channels\.b\] units`", run("check c.toml", fails=True))
    own["b"] |= {"units": "K", "polarization": "iau"}
    configure(top, "[reconstruction]\nmean_field = false", own)
    run("reconstruct c.toml")
    base = base.replace(mask=mask)
    coadd = tl.coadd([(a, base.replace(ivar=ivar)), (b, base.replace(beam_fwhm=2.0 * K))])
    assert apart(stored(), expected(*coadd, mean_field=False)) < 1e-3

    hp.write_map("ivar.fits", 1000 * ivar, overwrite=True)
    assert re.search(r"Channel a: .*ivar\.fits: It means P noise", run("check c.toml", fails=True))


def test_delensing_is_measured_on_the_b_modes_that_the_estimators_leave_out(run):
    configure("lmin_b = 1500", "[reconstruction]\ndelens = true", estimator="qe")
    run("simulate c.toml")
    run("reconstruct c.toml")
    results = read_results("out/reconstruction.h5")
    assert results.estimates["qe"].delensed().lmin_b == 15
    assert results.b_power["qe"]["observed"].sum() == pytest.approx(THEORY.lensed["bb"][:15].sum(), rel=0.5)

    own = {"t": {"fields": "T"}, "p": {"fields": "P", "lmin": 800}}
    configure("fields = 'TP'", "[reconstruction]\ndelens = true", own, estimator="qe")
    run("simulate c.toml --overwrite")
    assert "The co-add has no polarisation below l = 8" in run("reconstruct c.toml --overwrite")


def test_a_cleaned_leg_goes_with_the_coadd(run):
    configure()
    run("simulate c.toml")
    tables = f"[cleaned]\nsplits = {names('f150')}\nnoise_t = 1.5\n"
    configure(tables=tables)
    assert "needs its `beam`" in run("check c.toml", fails=True)
    configure(tables=tables + "beam_fwhm = 1.0")
    run("reconstruct c.toml")
    splits, experiment = tl.coadd({name: (read(name), one) for name, one in EXPERIMENTS.items()})
    rec = tl.Reconstructor(THEORY, experiment, cleaned={"noise_t": 1.5 * K, "beam_fwhm": 1.0 * K})
    assert apart(stored(), rec.quadratic(rec.prepare(splits, cleaned=read("f150"))).phi.cpu()) < 1e-4


def test_a_fault_names_its_channel_and_file(run):
    configure()
    run("simulate c.toml")
    Path("f150_0.fits").unlink()
    assert re.search(r"Channel f150: .*f150_0\.fits: cannot be read", run("check c.toml", fails=True))
    configure(own={"f090": OWN["f090"], "f150": OWN["f150"] | {"lmax": 3000}})
    write_alm("f150_0.fits", read("f090")[1], shrink=K)
    message = run("check c.toml", fails=True)
    assert re.search(r"f090_1\.fits \(channel f090\) and .*f150_0\.fits \(channel f150\) hold", message)

    assert "no torchlens simulation" in run("simulate c.toml --overwrite", fails=True)
    Path("f150_0.fits").unlink()
    run("simulate c.toml --overwrite")
    configure(own={"f090": OWN["f090"] | {"lmax": 3500}, "f150": OWN["f150"]})
    assert "Lower `[channels.f090] lmax`" in run("check c.toml", fails=True)
    frames = {"f090": "galactic", "f150": "equatorial"}
    configure(own={name: {"lmax": 3000, "frame": frame} for name, frame in frames.items()})
    assert re.search(r"galactic in .*f090_0.* equatorial in .*f150_0", run("check c.toml", fails=True))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[channel.a]", "Did you mean 'channels'"),
        ("[channels.a]\nbeam_fwmh = 1", r"\[channels.a\]: .* Did you mean 'beam_fwhm'"),
        ("[channels.a]\nLmax = 1.5", r"\[channels.a\] lmax: .*integer"),
        ("[channels.a]\nseed = 1", r"belongs under \[simulation\]"),
        ("[channels.a]\npreset = 'so-t'", r"belongs under \[experiment\]"),
        ("[channels]\nsplits = ['a']", "should be a table"),
        ("[[channels]]\nsplits = ['a']", "should be a table"),
        ("[channels]", "at least 1"),
        ("[channels.'../a']", "file names"),
        ("[channels.a]\nivar = 'a'\nvariance = 'b'", r"\[channels.a\]: .*not both"),
        ("ivar = 'a'\n[channels.a]\nnoise_t = 1", "sets the noise"),
        ("[channels.a]\nfields = 'T'", "all channels together"),
        ("[channels.a]\n[data]\nsplits = ['a']", "not both"),
        ("[channels.a]\nsplits = ['a']\n[channels.b]", r"\[channels.b\] has no `splits`"),
        (
            "[channels.a]\nsplits = 'a'\n[channels.b]\nsplits = ['b', 'c']",
            r"1 in `\[channels.a\] splits`, but 2",
        ),
    ],
)
def test_mistakes_are_named(text, words):
    with pytest.raises(tl.InputError, match=words):
        _ = parse_config(tomllib.loads(f"[experiment]\npreset = 's4-p'\n{text}")).n_splits


def test_whatever_a_channel_reads_is_in_the_keys_of_a_run(run):
    def changed():
        before, after = keys[-1], Measuring(load_config("c.toml")).keys
        keys.append(after)
        return [name for name in ("model", "data") if getattr(before, name) != getattr(after, name)]

    ell = np.arange(6001)
    np.savetxt("beam.txt", np.column_stack([ell, np.exp(-((ell / 9000) ** 2))]))
    own = {"f090": OWN["f090"], "f150": OWN["f150"] | {"beam": "beam.txt"}}
    configure(tables="[simulation]\nnside = 32", own=own)
    run("simulate c.toml")
    keys, splits = [Measuring(load_config("c.toml")).keys], read("f150")
    assert changed() == []
    np.savetxt("beam.txt", np.column_stack([ell, np.exp(-((ell / 9001) ** 2))]))
    assert changed() == ["model"]
    configure(own=own | {"f090": OWN["f090"] | {"noise_t": 2.01}})
    assert changed() == ["model"]
    for window, names_changed in ((True, ["data"]), (False, ["model", "data"])):
        for name, split in zip(names("f150"), splits, strict=True):
            write_map(name, 1.01 * split, PIXELS, pixel_window=window, overwrite=True)
        assert changed() == names_changed


def test_a_run_coadds_the_users_simulations_as_the_data_and_serves_nothing_stale(run, monkeypatch):
    monkeypatch.setattr("torchlens.estimators.n1.MULTIPOLES", 4)  # it is only shown beside the results
    weights = tl.coadd_weights(EXPERIMENTS, 2)

    def sky(number):
        skies = dict(simulate_channels(THEORY, weights, 100 + number))
        return {name: one.splits for name, one in skies.items()}, skies["f090"].phi

    def save(prefix, splits):
        for channel, own in splits.items():
            for name, split in zip(names(prefix + channel), own, strict=True):
                write_alm(name, split, overwrite=True)

    def measure(lines="", simulations=None):
        tables = "[run]\nsimulations = 4\nrdn0_simulations = 0\nn1_simulations = 0\n"
        tables += "report = false\nnoise = 'model'\n"
        configure(tables=tables + lines, estimator="qe")
        return tl.run("c.toml", simulations=simulations)["qe"]

    skies = [sky(number) for number in range(5)]
    save("", skies[4][0])
    for number, (splits, phi) in enumerate(skies[:4]):
        save(f"sim{number}", splits)
        hp.write_alm(f"phi{number}.fits", phi.cpu().numpy())
    files = "sim_splits = 'sim{sim}{channel}_{split}.fits'\nsim_phi = 'phi{sim}.fits'"
    first = measure(files)
    np.testing.assert_allclose(measure(simulations=skies.__getitem__).values, first.values, rtol=1e-4)

    save("", {"f150": skies[0][0]["f150"]})
    assert (measure(files).values != first.values).all()
    save("", skies[0][0])
    work = Measuring(load_config("c.toml"))
    assert torch.allclose(
        work.user.sky(work.work, 0, work.user.contents(0))[0].weighted, work.work.data.weighted
    )

    save("sim3", {"f150": 1e-6 * skies[3][0]["f150"]})
    with pytest.raises(tl.InputError, match=r"Simulation 3: Channel f150: .* uK"):
        measure(files)
    with pytest.raises(tl.InputError, match=r"needs a \{channel\} field"):
        measure(files.replace("{channel}", ""))
    with pytest.raises(tl.InputError, match="a dict with those of each of f090, f150"):
        measure(simulations=lambda number: tl.simulate(THEORY, weights.experiment, 2, number))
