"""Paired skies: the same CMB and noise, lensed by potentials of different power."""

from dataclasses import replace

import h5py
import numpy as np
import pytest

import torchlens as tl
from skies import small
from torchlens.bandpowers.blinding import blinded_result
from torchlens.io import write_alm

K, NAMES = 100, ["qe-cross", "map"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """By amplitude: the result, the blinded one, and all that the blinded file holds."""
    folder, (theory, experiment), found = tmp_path_factory.mktemp("paired"), small("s4-p", K), {}
    paths = [folder / f"split{index}.fits" for index in range(4)]
    section = {
        "simulations": 4,
        "rdn0_simulations": 3,
        "n1_simulations": 0,
        "noise": "model",
        "report": False,
    }
    section["bins"] = [200, 600, 1200, 2000, 3000]
    config = {"output": folder, "shrink": K, "estimators": NAMES, "experiment": {"preset": "s4-p"}}
    config |= {"data": {"splits": paths}, "reconstruction": {"curl": True, "steps": 3}, "run": section}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("torchlens.estimators.n1.MULTIPOLES", 4)
        for amplitude in (0.8, 1.2):
            sky = tl.simulate(replace(theory, phi=amplitude * theory.phi), experiment)
            for path, split in zip(paths, sky.splits, strict=True):
                write_alm(path, split, overwrite=True)
            plain, blind = tl.run(config), tl.run(config | {"run": section | {"blind": "secret"}})
            found[amplitude] = plain, blind, contents(folder / "bandpowers.h5")
    return found


def contents(path):
    def visit(name, item):
        found.update({f"{name}:{key}": value for key, value in item.attrs.items()})
        if isinstance(item, h5py.Dataset):
            found[name] = item[()]

    found = {}
    with h5py.File(path) as file:
        visit("", file)
        file.visititems(visit)
    return found


def test_only_the_band_powers_differ_between_the_skies(runs):
    (low, _, first), (high, _, second) = runs.values()
    assert not low.simulated  # nothing in these files says so
    assert (high.curls["qe-cross"].rdn0 > 1.1 * low.curls["qe-cross"].rdn0).all()  # what there is to hide
    differ = {
        name for name in first if np.asarray(first[name]).tobytes() != np.asarray(second[name]).tobytes()
    }
    groups = [f"{kind}/{name}" for kind in ("estimators", "curls") for name in NAMES]
    differ = {name for name in differ if not name.startswith("agreement/")}
    assert differ == {":key", *(f"{group}/{term}" for group in groups for term in ("values", "raw"))}
    # The splits' EE is shown over its fit, and nothing of their BB, which is nearly all lensing.
    assert (first["agreement/P/fitted"] == 1).all() and list(low.agreement) == ["P"]
    assert abs(first["agreement/P:gain"] - second["agreement/P:gain"]) < 0.3 * first["agreement/P:gain_error"]
    for _, blind, _ in runs.values():
        for bands in (*blind.estimators.values(), *blind.curls.values()):
            np.testing.assert_array_equal(bands.raw, bands.values + bands.bias)


def test_the_offset_is_the_same_for_every_sky(runs):
    for name in NAMES:
        first, second = (blind[name].values - plain[name].values for plain, blind, _ in runs.values())
        np.testing.assert_allclose(first, second, rtol=1e-6)
        assert 0.01 < np.abs(first / runs[0.8][0][name].fiducial).max() < 0.4


def test_n1_does_not_tell_the_offset_from_the_sky(runs, monkeypatch):
    """To first order a sky's amplitude adds its N1, to the curl too."""
    monkeypatch.setattr("torchlens.bandpowers.blinding.BLIND_TILT", 0)
    result = runs[0.8][0]
    bands, curl = result["qe-cross"], result.curls["qe-cross"]
    shape = bands.fiducial + bands.analytic_n1
    sky = {
        "estimators": replace(bands, values=bands.fiducial + 0.2 * shape),
        "curls": replace(curl, values=0.2 * curl.analytic_n1),
    }
    blind = blinded_result(
        replace(result, **{kind: {"qe-cross": one} for kind, one in sky.items()}), "secret"
    )
    apparent = (blind["qe-cross"].values - bands.fiducial) / shape
    assert np.ptp(apparent) < 1e-9 < abs(apparent[0] - 0.2)
    assert np.abs(blind.curls["qe-cross"].values / curl.analytic_n1).max() < 1e-9
