import logging
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from cobaya.log import LoggedError
from cobaya.model import get_model
from cobaya.theory import Theory
from scipy.optimize import minimize_scalar

import torchlens as tl
from finished import folder, result, with_settings  # noqa: F401
from torchlens.analysis.export import to_likelihood
from torchlens.bandpowers.corrections import Shifts
from torchlens.model.theory import PLANCK_2018

# ruff: noqa: F811

NAME, THEORY, EXPORTED = "torchlens.likelihood.Lensing", tl.Theory.planck2018(), {}


class Scaled(Theory):
    params = {"A": None, "cmb": None}  # noqa: RUF012

    def calculate(self, state, want_derived=True, **values):
        state["values"] = values

    def get_Cl(self, kind="lensed", **_):
        values = self.current_state["values"]
        return {pair: values["cmb"] * cl for pair, cl in getattr(THEORY, kind).items()} | {
            "pp": values["A"] * THEORY.phi
        }

    def get_unlensed_Cl(self, **_):
        return self.get_Cl("unlensed")


@pytest.fixture
def saved(result, tmp_path):
    """The likelihood of a run that fitted no gains, which would take out the CMB's amplitude."""

    def save(name="qe-cross", **changes):
        if name not in EXPORTED:
            model = {key: value for key, value in result.model.items() if key != "calibration"}
            EXPORTED[name] = to_likelihood(replace(result, model=model), name)
        replace(EXPORTED[name], **changes).save(tmp_path / "likelihood.npz")
        return str(tmp_path / "likelihood.npz")

    return save


def model(file, cmb=1.0, **options):
    info = {"likelihood": {NAME: {"file": file, **options}}, "theory": {"scaled": Scaled}}
    return get_model(
        info | {"params": {"A": {"prior": {"min": 0, "max": 2}}, "cmb": cmb}}, debug=logging.ERROR
    )


def best(model):
    return minimize_scalar(lambda amplitude: -model.logpost([amplitude]), bounds=(0, 2), method="bounded").x


@pytest.mark.parametrize(("name", "cmb"), [("qe-cross", 1.03), ("map", 0.97)])
def test_cobaya_recovers_the_amplitude_of_a_sky_with_other_spectra(result, saved, name, cmb):
    shifts = Shifts(result, name)
    changes = {key: (0.2 if key == "pp" else cmb - 1) * cl for key, cl in shifts.sky.fiducial.items()}
    scale, bias = shifts.gaussian(changes)
    values = 1.2 * result[name].fiducial * (1 + scale) ** 2 + bias + shifts.n1(changes)
    file = saved(name, values=values)
    plain = best(model(file, cmb, correct_cmb=False, correct_potential=False))
    assert plain == pytest.approx(result[name].amplitude(values)[0], abs=1e-4)
    assert abs(best(model(file, cmb)) - 1.2) < 0.15 * abs(plain - 1.2)
    assert best(model(file, cmb, correct_cmb=False)) == best(model(file))


def test_it_is_gaussian_in_the_bins_asked_for_unless_the_covariance_is_raw(result, saved):
    bands = result["qe-cross"]
    assert model(saved()).loglike([1], return_derived=False) == pytest.approx(-bands.chi2 / 2)
    deviation = (bands.values - bands.fiducial)[1:3]
    chi2 = deviation @ np.linalg.solve(bands.covariance[1:3, 1:3], deviation)
    for samples, expected in ((0, -chi2 / 2), (20, -10 * np.log1p(chi2 / 19))):
        found = model(saved(n_samples=samples), lmin=250, lmax=999).loglike([1], return_derived=False)
        assert found == pytest.approx(expected)


def test_it_runs_with_camb_and_without_torch(result, saved):
    options = {"file": saved("map", blinded=True), "lens_potential_accuracy": 2}
    info = {"likelihood": {NAME: options}, "theory": {"camb": None}, "params": PLANCK_2018}
    program = f"""
import sys, cobaya
model = cobaya.get_model({info})
model.loglike({{}})
assert "torch" not in sys.modules and model.theory["camb"].extra_args["lens_potential_accuracy"] == 2
print(*model.likelihood["{NAME}"].band_powers())
"""
    root = Path(tl.__file__).parents[1]
    printed = subprocess.run([sys.executable, "-c", program], cwd=root, capture_output=True, text=True)
    assert "BLINDED" in printed.stdout, printed.stderr
    found = np.array(printed.stdout.splitlines()[-1].split(), float)
    np.testing.assert_allclose(found, result["map"].fiducial, rtol=0.02)


def test_bad_settings_and_files_name_their_cause(folder, saved, tmp_path):
    np.savez(tmp_path / "newer.npz", format_version=2)
    np.savez(tmp_path / "other.npz", values=[1])
    cases = [
        (None, {}, "Set `file`"),
        (tmp_path / "none.npz", {}, "No such file"),
        (folder / "bandpowers.h5", {}, "another format"),
        (tmp_path / "other.npz", {}, "another format"),
        (tmp_path / "newer.npz", {}, "format version 2"),
        (saved(obstacle="for a reason"), {"lmin": 1200}, "No bin lies"),
        (saved(obstacle="for a reason"), {}, "no linear corrections: for a reason"),
    ]
    for file, options, cause in cases:
        with pytest.raises(LoggedError, match=cause):
            model(file and str(file), **options)
