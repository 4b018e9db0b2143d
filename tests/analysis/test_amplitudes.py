"""From files to the amplitude, on paired skies: the same CMB, potential and noise, rescaled."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

import torchlens as tl
from skies import cap, small, sources
from torchlens.analysis.export import to_likelihood
from torchlens.io import write_alm, write_map
from torchlens.model.partial_lensing import PartialLensing
from torchlens.sphere import spectrum

BINS = [100, 400, 800, 1300, 2000]
SKIES = 3  # each pair scatters by 3%


@pytest.fixture(autouse=True)
def rough_n1(monkeypatch):
    """The analytic N1 is only shown beside the results, and would take most of these tests' time."""
    monkeypatch.setattr("torchlens.estimators.n1.MULTIPOLES", 4)


def measured(folder, preset, k, splits, estimators, pixels=None, keys=(), **run):
    paths = [folder / f"split{index}.fits" for index in range(4)]
    for path, split in zip(paths, splits, strict=True):
        if pixels is None:
            write_alm(path, split, overwrite=True)
        else:
            write_map(path, split, pixels, overwrite=True)
    run = {"simulations": 4, "rdn0_simulations": 3, "n1_simulations": 0, "bins": BINS, "report": False} | run
    tables = {"experiment": {"preset": preset, **dict(keys)}, "data": {"splits": paths}, "run": run}
    return tl.run({"output": folder, "shrink": k, "estimators": estimators, **tables})


def amplitude(result, name, values):
    """Four bands are weighed by their Gaussian errors, which a few simulations would not give."""
    bands = result[name]
    weights = bands.fiducial * np.diff(result.edges**2) / (bands.fiducial + bands.analytic_n0) ** 2
    return weights @ values / (weights @ bands.fiducial)


def predicted_change(result, name, factor):
    """Of the band powers, by the likelihood, if the lensing power is this factor times the fiducial."""
    predict, theory = to_likelihood(result, name).prediction, tl.Theory.planck2018()
    spectra = getattr(theory, predict.kind) | {"pp": theory.phi}
    other = spectra | {"pp": factor * theory.phi}
    if predict.kind == "lensed":
        lens = PartialLensing(theory.unlensed, other["pp"], "eb", theory.lmax("lensed"))
        before, after = lens(theory.phi), lens(other["pp"])
        other |= {pair: spectra[pair] + after[pair] - before[pair] for pair in ("ee", "bb")}
    return predict(other) - predict(spectra)


def paired(folder, k, estimators, mask=None, factor=1.5):
    """The amplitude that each estimator gives skies with more lensing power, over the true one."""
    theory, experiment = small("s4-p", k)
    options, changes = {"noise": "model"}, dict.fromkeys(estimators, 0)
    if mask is not None:
        experiment = experiment.replace(mask=mask, pixel_window=False)
        write_map(folder / "mask.fits", mask, experiment.pixels, units="")
        options["keys"] = {"mask": folder / "mask.fits", "pixel_window": False}
    for seed, (power, sign) in product(range(SKIES), ((1, -1), (factor, 1))):
        sky = tl.simulate(replace(theory, phi=power * theory.phi), experiment, seed=seed)
        result = measured(folder, "s4-p", k, sky.splits, estimators, sky.pixels, **options)
        luck = result.windows @ (spectrum(sky.kappa).numpy() - power * result.signal)
        for name in estimators:
            changes[name] += sign * amplitude(result, name, result[name].values - luck) / SKIES
    expected = {name: amplitude(result, name, predicted_change(result, name, factor)) for name in estimators}
    return {name: (1 + (factor - 1) * changes[name] / expected[name]) / factor for name in estimators}


def test_every_estimator_follows_the_lensing_power(tmp_path):
    found = paired(tmp_path, 50, list(tl.ESTIMATORS))
    assert found == pytest.approx(dict.fromkeys(found, 1), abs=0.05)


def test_so_does_a_masked_sky(tmp_path):
    found = paired(tmp_path, 50, ["qe-cross"], cap(tl.Healpix(64), 0.6))
    assert found == pytest.approx(dict.fromkeys(found, 1), abs=0.05)


def test_a_gain_or_a_slightly_wrong_beam_leaves_the_amplitude(tmp_path):
    k, names = 40, ["qe-cross", "map"]
    splits = tl.simulate(*small("so-t", k)).splits
    right = measured(tmp_path, "so-t", k, splits, names)
    brighter = measured(tmp_path, "so-t", k, 1.05 * splits, names)
    narrow = measured(tmp_path, "so-t", k, splits, names[:1], keys={"beam_fwhm": 1.0})
    assert brighter.agreement["T"]["gain"] == pytest.approx(1.05 * right.agreement["T"]["gain"], rel=1e-4)
    for name in names:
        assert (np.abs(brighter[name].values - right[name].values) < 0.01 * right[name].sigma).all()
    assert abs(amplitude(right, names[0], narrow[names[0]].values - right[names[0]].values)) < 0.03

    # So the likelihood must not expect a brighter CMB to change the band powers, though a tilt still does.
    predict, theory = to_likelihood(right, "qe-cross").prediction, tl.Theory.planck2018()
    ell = np.arange(theory.lmax("lensed") + 1)
    plain, bright, rough = (
        predict({"tt": factor * theory.lensed["tt"], "pp": theory.phi})
        for factor in (1, 1.05, 1 + 0.05 * np.cos(ell / 400))
    )
    np.testing.assert_allclose(bright, plain, rtol=1e-6)
    assert np.abs(rough / plain - 1).max() > 0.005


def test_measured_foregrounds_give_the_amplitude_of_stated_ones(tmp_path):
    k, names = 30, ["qe-cross"]
    splits = tl.simulate(*small("so-t", k, foreground_t=sources(k, 22))).splits
    np.savetxt(tmp_path / "sources.txt", np.column_stack([np.arange(8000), sources(1, 22)]))
    stated = measured(
        tmp_path,
        "so-t",
        k,
        splits,
        names,
        keys={"foreground_t": tmp_path / "sources.txt"},
    )
    found = measured(tmp_path, "so-t", k, splits, names, report=True)
    assert found.agreement["T"]["foreground_level"] == pytest.approx(22, rel=0.2)
    bands = found["qe-cross"]
    assert abs(amplitude(found, "qe-cross", bands.values - stated["qe-cross"].values)) < 0.05
    np.testing.assert_allclose(bands.bias, stated["qe-cross"].bias, rtol=0.1)
    assert "at multipole 3000" in (tmp_path / "report.html").read_text()


def test_a_split_of_another_sky_is_named(tmp_path):
    first, other = (tl.simulate(*small("so-t", 50), seed=seed).splits for seed in (0, 1))
    with pytest.raises(tl.InputError, match=r"^\S*split1\.fits: In T, split 1 shares .* another sky"):
        measured(tmp_path, "so-t", 50, [first[0], other[1], *first[2:]], ["qe-cross"])
    assert not (tmp_path / "tasks").exists()
