from dataclasses import replace

import numpy as np
import pytest

import torchlens as tl
from finished import K, folder, result, with_settings  # noqa: F401
from skies import small
from torchlens.analysis.export import to_likelihood
from torchlens.bandpowers import corrections
from torchlens.bandpowers.binning import Bins
from torchlens.bandpowers.corrections import Shifts, obstacle, prediction
from torchlens.bandpowers.expectation import Expectation, described
from torchlens.model.lensed_gradient import LensedGradient

# ruff: noqa: F811

THEORY = tl.Theory.planck2018()


def forecast(fields="P", k=K, **settings):
    experiment = tl.Experiment.preset("s4-p").replace(fields=fields, lmax=2000).shrunk(k)
    return tl.Forecast(THEORY.shrunk(k), experiment, **settings)


def stored(result, folder, made):
    replace(result, model=described(made._posterior)).save(folder / "other.h5")
    return tl.read_bandpowers(folder / "other.h5")


def scaled(shifts, factor, names=("tt", "ee", "bb", "te")):
    return {name: factor * shifts.sky.fiducial[name] for name in names}


@pytest.mark.parametrize(
    "settings",
    [{}, {"fields": "T", "harden": "sources", "gradient_lmax": 30}, {"field_pair": "EB"}],
)
def test_a_qe_scales_with_the_sky_and_its_n1_with_the_potential(folder, result, settings):
    made = forecast(**settings)
    shifts, n1 = (
        Shifts(stored(result, folder, made), "qe-cross"),
        Bins(result.edges, result.windows)(made.n1("qe")),
    )
    np.testing.assert_allclose(shifts.sky({}).scale[2:], made.response("qe")[2:], rtol=1e-9)
    np.testing.assert_allclose(shifts.gaussian(scaled(shifts, 0.1)), [[0.1] * 4, [0] * 4], atol=1e-9)
    by_potential = shifts.n1(scaled(shifts, 0.21, ["pp"]))
    np.testing.assert_allclose(
        by_potential, 0.21 * n1, atol=0.15 * 0.21 * np.abs(n1).max()
    )  # a coarser lattice
    np.testing.assert_allclose(shifts.n1(scaled(shifts, 0.1)), by_potential, rtol=1e-6)


def test_without_rdn0_the_gaussian_bias_follows_the_sky(result):
    shifts = Shifts(replace(result, config=with_settings(result, "run", rdn0_simulations=0)), "qe-cross")
    level = result["qe-cross"].n0 + result["qe-cross"].residual
    np.testing.assert_allclose(shifts.gaussian(scaled(shifts, 0.1))[1], 0.21 * level, rtol=1e-6)


def test_the_map_is_the_forecasts_and_calibrates_itself(result):
    made, sky = forecast(), Expectation(result.model, "map", result.signal.size - 1, False)
    base = sky({})
    np.testing.assert_allclose(base.scale[2:], 1)
    np.testing.assert_allclose(base.n0[2:], made.n0("map")[2:], rtol=0.02)
    # The curvature takes out the QE's rise of 1%, and leaves the loss to the B modes that delensing misses.
    rise = sky({"ee": 0.01 * sky.fiducial["ee"]}).scale[2:] - 1
    assert np.all((rise < 0) & (rise > -0.01 * (1 - made._posterior.wiener_weight[2:])))
    # More lensing leaves more B, which lowers the curvature a little where E is noisy.
    more = sky({"pp": 0.2 * sky.fiducial["pp"]}).scale[2:] - 1
    assert np.abs(more[:24]).max() < 0.005 and 0 < more[24:].min() < more.max() < 0.01


def test_the_linear_form_is_the_direct_one_for_shifted_peaks(result):
    predicted, shifts = prediction(result, "qe-cross"), Shifts(result, "qe-cross")
    fiducial, ell = {**THEORY.lensed, "pp": THEORY.phi}, np.arange(THEORY.phi.size)
    np.testing.assert_allclose(predicted(fiducial), result["qe-cross"].fiducial, rtol=1e-12)
    true = {name: 1.02 * np.interp(1.003 * ell, ell, cl) for name, cl in THEORY.lensed.items()}
    true["pp"] = THEORY.phi * (1.03 + 0.02 * np.tanh(ell / 500))
    small = tl.Theory(true, true, true["pp"]).shrunk(K)
    changes = {
        name: {**small.lensed, "pp": small.phi}[name][: cl.size] - cl
        for name, cl in shifts.sky.fiducial.items()
    }
    plain, (scale, bias) = Bins(result.edges, result.windows)(small.phi[:41]), shifts.gaussian(changes)
    np.testing.assert_allclose(
        predicted(true) - plain, plain * scale * (2 + scale) + bias + shifts.n1(changes), rtol=0.03
    )
    with pytest.raises(tl.InputError, match="the spectrum ee from l = 0 to 2000"):
        predicted(true | {"ee": true["ee"][:2000]})


def test_a_further_shrunk_sky_gives_the_same_shifts(result):
    made = forecast(k=5)
    bins = Bins.weighted(10 * result.edges, made.signal, made.response("qe"))
    fine = {"edges": bins.edges, "windows": bins.windows, "signal": made.signal * corrections.to_kappa(400)}
    larger, found = replace(result, model=described(made._posterior), shrink=5, **fine), []
    for k in (1, 3):
        shifts = Shifts(larger, "qe-cross", k)
        changes = {
            name: cl * np.arange(800)[shifts.sky.multipoles][: cl.size] / 4000
            for name, cl in shifts.sky.fiducial.items()
        }
        found.append([shifts.gaussian(changes)[0], shifts.n1(changes)])
    np.testing.assert_allclose(*found, rtol=0.05)


def test_maps_that_the_model_does_not_describe_are_refused(folder, result):
    assert obstacle(result, "map") is None
    assert obstacle(stored(result, folder, forecast("T")), "map") is None
    assert "3 steps" in obstacle(
        replace(result, config=with_settings(result, "reconstruction", steps=2)), "map"
    )
    for settings, cause in (
        ({"curl": True}, "curl"),
        ({"field_pair": "EB"}, "pair"),
    ):
        other = stored(result, folder, forecast(**settings))
        assert obstacle(other, "qe-cross") is None
        with pytest.raises(tl.InputError, match=cause):
            prediction(other, "map")


def test_a_map_that_did_not_follow_the_curvature_is_exported_without_corrections(folder, result):
    added = ("own_curvature", "lmax_unlensed", "foreground")
    replace(result, model={key: result.model[key] for key in result.model.keys() - added}).save(
        folder / "old.h5"
    )
    old = tl.read_bandpowers(folder / "old.h5")
    exported = to_likelihood(old, "map")
    assert "collect them again" in exported.obstacle and not exported.prediction.normalisation
    changes = scaled(Shifts(old, "qe-cross"), 0.1)
    np.testing.assert_array_equal(*(Shifts(one, "qe-cross").gaussian(changes) for one in (old, result)))


@pytest.mark.parametrize("name", ["qe-cross", "map-cross", "map"])
def test_foregrounds_are_in_the_gaussian_bias_of_cross_only_spectra_too(name):
    theory, experiment = small("so-t", K, foreground_t=np.full(61, 0.2))
    made = tl.Forecast(theory, experiment)
    found = Expectation(described(made._posterior), name, made.lmax_phi, False)({})
    np.testing.assert_allclose(found.n0[2:] / found.scale[2:] ** 2, made.n0(name)[2:], rtol=0.05)


def test_the_gradient_spectrum_is_cambs_and_lowers_the_response_of_temperature(folder, result):
    theory = THEORY.shrunk(5)
    lens, band = LensedGradient(theory.unlensed["tt"], theory.phi, 600), slice(20, 601)
    expected = theory.gradient["tt"][band] / theory.lensed["tt"][band]
    np.testing.assert_allclose(
        lens.gradient(theory.phi)[band] / lens(theory.phi)["tt"][band], expected, atol=0.003
    )
    shifts = Shifts(stored(result, folder, forecast("T")), "qe-cross")
    scale = shifts.gaussian(scaled(shifts, 0.2, ["pp"]))[0]
    assert np.all((scale < 0) & (scale > -0.005))
