import numpy as np
import pytest

import reference
import torchlens as tl
from torchlens.estimators.response import Delensing
from torchlens.model.camb import by_pair
from torchlens.model.noise import IsotropicNoise
from torchlens.sphere import get_engine


def delensing(theory, experiment):
    inverse_noise = IsotropicNoise(experiment, get_engine("cpu"), None).inverse_power
    return Delensing(theory, inverse_noise, experiment.components, experiment.lmax, experiment.lmax_sky)


@pytest.mark.parametrize("name", ["act-t", "so-tp", "s4-p"])
def test_response_and_n0_equal_the_reference(name):
    case = reference.load(name)
    limits = {key: case.attrs[key] for key in ("lmax_phi", "lmax_unlensed")}
    forecast = tl.Forecast(case.theory, case.experiment, **limits)
    for curl in (False, True):
        for found, key, tolerance in [
            (forecast.response("qe", curl), "response", 1e-5),
            (forecast.n0("qe", curl), "n0", 1e-4),
            (forecast.n0("qe-cross", curl), "n0_cross", 1e-4),
        ]:
            np.testing.assert_allclose(found[2:], case[f"qe/{key}"][int(curl), 2:], rtol=tolerance)


@pytest.fixture(scope="module")
def full_size():
    """The reference's theory, and its biases."""
    with np.load(reference.path("planck2018_spectra.npz")) as file:
        theory = tl.Theory(by_pair(file["unlensed"]), by_pair(file["lensed"]), file["phi"])
    with np.load(reference.path("biases.npz")) as file:
        return theory, dict(file)


@pytest.mark.parametrize("name", ["act-t", "so-t", "so-tp", "s4-p"])
def test_every_iteration_of_n0_equals_the_reference(full_size, name):
    theory, biases = full_size
    steps = delensing(theory, tl.Experiment.preset(name)).steps(cross=False)
    found = np.array([step.n0(1)[0] for step in steps])
    np.testing.assert_allclose(found[:, 2:], biases[f"{name}/n0"][:, 2:], rtol=0.01)


@pytest.mark.parametrize("name", ["act-t", "so-t", "s4-p"])
def test_n1_equals_the_reference(full_size, name):
    theory, biases = full_size
    theory = tl.Theory(theory.unlensed, theory.lensed, theory.phi[:2501])
    found = tl.Forecast(theory, tl.Experiment.preset(name), lmax_phi=2500).n1("qe")
    np.testing.assert_allclose(found[biases["n1_L"]], biases[f"{name}/n1"], rtol=0.1)


@pytest.fixture(scope="module")
def small():
    return tl.Theory.planck2018().shrunk(32), tl.Experiment.preset("so-tp").shrunk(32)


def test_n0_is_a_quadratic_in_the_noise_that_ends_at_the_inverse_response(small):
    qe = delensing(*small).start
    np.testing.assert_allclose((3 * qe.n0(0) - qe.n0(-1) + qe.n0(2))[:, 2:] / 3, qe.n0(1)[:, 2:], rtol=1e-8)


def test_each_step_leaves_fewer_b_modes_and_noiseless_data_fewest(small):
    coadd, cross = (delensing(*small).steps(cross) for cross in (False, True))
    b_modes = [step.spectra[2:, 2, 2].sum() for step in (*coadd, cross[-1])]
    assert np.all(np.diff(b_modes) < 0)


def test_the_iteration_is_the_same_each_time(small):
    first, second = (delensing(*small).steps(cross=True)[-1].response for _ in range(2))
    np.testing.assert_array_equal(first, second)
