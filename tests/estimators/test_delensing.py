import pickle

import numpy as np
import pytest
import torch

import torchlens as tl
from skies import apart, cap, correlation, small
from torchlens.model.fields import Lensing
from torchlens.model.partial_lensing import PartialLensing
from torchlens.model.random import white_alm
from torchlens.model.simulation import Simulator
from torchlens.sphere import almxfl, get_engine, lmax_of, spectrum


def total(power):
    return (2 * np.arange(len(power)) + 1) @ power


def test_the_map_removes_more_b_than_the_qe_and_about_as_much_as_predicted():
    theory, experiment = small("s4-p", 40, lmin_b=20)
    rec, forecast = tl.Reconstructor(theory, experiment), tl.Forecast(theory, experiment)
    left = {"qe": 0, "map": 0}
    for seed in range(3):
        splits = tl.simulate(theory, experiment, 2, seed).splits
        for name in left:
            template = rec.estimate(splits, name, fiducial=True).b_template()
            left[name] += total(rec.large_scale_b(splits).power(template)) / 3
    assert left["map"] < 0.85 * left["qe"]
    for name, power in left.items():
        assert power == pytest.approx(total(forecast.residual_b(name)), rel=0.15)  # three standard errors


@pytest.mark.parametrize("name", ["qe", "map"])
def test_large_scale_b_takes_no_part_even_if_the_estimate_used_it(name):
    theory, experiment = small("s4-p", 50)
    rec, splits = tl.Reconstructor(theory, experiment), tl.simulate(theory, experiment, 2).splits
    changed = almxfl(splits, np.array([np.ones(81), np.where(np.arange(81) < 4, -1, 1)]))
    first, second = (rec.estimate(one, name) for one in (splits, changed))
    assert apart(first.phi, second.phi) > 0.01
    assert first.delensed().lmin_b == 4 and lmax_of(first.b_template()) == 80
    assert apart(first.b_template(), second.b_template()) < 1e-5
    narrower = tl.Reconstructor(theory, experiment.replace(lmin_b=4)).estimate(splits, name)
    assert apart(first.b_template(), narrower.b_template()) < 1e-3


def test_delensed_t_and_e_are_closer_to_the_unlensed_sky():
    theory, experiment = small("s4-p", 50, fields="TP", lmin_b=4)
    rec, splits = tl.Reconstructor(theory, experiment), tl.simulate(theory, experiment, 1).splits
    truth = Simulator(theory, experiment, rec.engine, None).gaussian_sky(("sky", 0), "unlensed", 80)[0]
    found = rec.quadratic(splits, cross=False).delensed()
    for alm, lensed, unlensed in zip((found.t, found.e), splits[0], truth, strict=False):
        band = (
            (np.arange(81) > 20)
            * (np.arange(81) < 50)
            / spectrum(unlensed).sqrt().clamp(min=1e-9).cpu().numpy()
        )
        after, before = (1 - correlation(almxfl(one, band), almxfl(unlensed, band)) for one in (alm, lensed))
        assert after < 0.4 * before


def test_the_measured_b_power_has_no_noise_bias_and_no_leak_from_a_mask():
    pixels = tl.Healpix(32)
    theory, experiment = small("s4-p", 80, lmin_b=25, noise_t=150.0, pixel_window=False)
    truth = Simulator(theory, experiment, get_engine(), None).lensed_sky(("sky", 0))[0][0, 1]
    expected = total(spectrum(truth)[:25].cpu().numpy() * (np.arange(25) > 1))
    for count, mask in ((1, None), (3, None), (3, cap(pixels, 0.7))):
        chosen = experiment.replace(mask=mask)
        modes = tl.Reconstructor(theory, chosen).large_scale_b(tl.simulate(theory, chosen, count).splits)
        assert total(modes.power()) == pytest.approx(expected, rel=0.25)
        assert abs(total(modes.power(truth))) < 0.2 * expected


def test_a_curl_makes_the_b_power_that_is_predicted():
    theory, engine = tl.Theory.planck2018().shrunk(40), get_engine("cpu", None, "double")
    unlensed, curl = {pair: cl[:81] for pair, cl in theory.unlensed.items()}, 0.1 * theory.phi[:81]
    predicted = PartialLensing(unlensed, curl, "eb", 60)(0 * curl, curl)["bb"]
    found = 0
    for seed in range(12):
        e, omega = almxfl(white_alm((seed,), 2, 80, engine)[0], np.sqrt([unlensed["ee"], curl]))
        lensing = Lensing(engine, "eb", 80, 60, 100, torch.stack([0 * omega, omega]))
        found += spectrum(lensing(torch.stack([e, 0 * e])[None])[0, 1]).numpy() / 12
    assert total(found[:15]) == pytest.approx(total(predicted[:15]), rel=0.15)


def test_what_cannot_delens_says_why():
    theory, experiment = small("act-t", 100)
    rec, splits = tl.Reconstructor(theory, experiment), tl.simulate(theory, experiment, 2).splits
    estimate = rec.quadratic(splits)
    assert estimate.delensed() is estimate.delensed() and estimate.delensed().e is None
    for call in (
        estimate.b_template,
        lambda: rec.large_scale_b(splits),
        lambda: tl.Forecast(theory, experiment).residual_b("qe"),
    ):
        with pytest.raises(tl.InputError, match="only T"):
            call()
    with pytest.raises(tl.InputError, match="no data to delens"):
        pickle.loads(pickle.dumps(estimate)).delensed()
