"""How closely the filters are solved, and how fast the MAP converges."""

from itertools import pairwise

import numpy as np
import pytest

import torchlens as tl
from skies import cap, small
from torchlens.estimators.estimate import Iteration
from torchlens.estimators.hessian import Hessian
from torchlens.estimators.recipe import Recipe
from torchlens.estimators.response import reciprocal
from torchlens.estimators.split_algebra import legs
from torchlens.model.random import white_alm
from torchlens.sphere import dot, spectrum


def masked(preset, fraction, shrink=40):
    mask = cap(tl.Healpix(64), fraction)
    theory, experiment = small(preset, shrink, mask=mask, pixel_window=True)
    rec = tl.Reconstructor(theory, experiment, whole_sphere=True)
    data = rec.prepare(tl.simulate(theory, experiment, 2).splits)
    return rec, data, data.estimators.posterior


def rms(alm, weight, posterior):
    squares = spectrum(alm).cpu().numpy() * weight / posterior.noise.sky_fraction
    return np.average(squares, weights=posterior.modes) ** 0.5


def history(*gradients):
    return [Iteration(n + 1, 0.5, 0.01, gradient, 1.0, (1,), 0.0) for n, gradient in enumerate(gradients)]


@pytest.mark.parametrize("preset", ["s4-p", "act-t"])
def test_a_solve_leaves_about_the_error_that_it_is_asked_for(preset):
    _, data, posterior = masked(preset, 0.4)
    form, coadd = posterior.undeflected(), legs(data.weighted, data.weights, (0, 1), False).data
    rough, exact = (form.gradient(form.filter(coadd, error))[0] for error in (0.05, 1e-3))
    assert 0.2 < rms(rough - exact, reciprocal(posterior.qe_response[0]), posterior) / 0.05 < 2


def test_the_hessian_is_symmetric_and_on_average_the_isotropic_one():
    _, data, posterior = masked("s4-p", 1.0)
    coadd = legs(data.weighted, data.weights, (0, 1), False).data
    slopes = posterior.mixing.slopes(posterior.undeflected().filter(coadd, 0.01).sky[:, 0])
    response = posterior.curvatures - reciprocal(posterior.priors)
    hessian = Hessian(
        posterior.mixing, "unlensed", slopes, np.sqrt(reciprocal(posterior.curvatures)), response
    )
    a, b = (white_alm((name,), 2, posterior.mixing.reach, posterior.noise.engine) for name in "ab")
    applied = hessian.forward(a)
    np.testing.assert_allclose((dot(a, applied) / dot(a, a)).cpu(), 1, atol=0.1)
    assert abs(hessian.dot(b, applied) - hessian.dot(a, hessian.forward(b))) < 1e-4 * hessian.dot(a, a)


@pytest.mark.parametrize("curl", [False, True])
def test_a_skys_own_hessian_does_in_three_steps_what_five_do_without_it(curl):
    rec, data, posterior = masked("s4-p", 0.4)
    options = {"mean_field": False, "curl": curl, "fiducial": True}
    top, own = rec.iterative(data, steps=7, **options), rec.iterative(data, steps=3, **options)
    posterior.has_hessian = False
    plain = rec.iterative(data, steps=5, **options)
    distances = [rms(one.phi_wiener - top.phi_wiener, posterior.curvature, posterior) for one in (own, plain)]
    assert distances[0] < distances[1]


def test_a_deep_survey_of_temperature_and_polarisation_converges_steadily():
    theory = tl.Theory.planck2018().shrunk(32)
    experiment = tl.Experiment.preset("s4-p", fields="TP", lmax_t=3000).shrunk(32)
    splits = tl.simulate(theory, experiment, 1).splits
    rec = tl.Reconstructor(theory, experiment)
    steps = rec.iterative(splits, cross=False, tolerance=0.02, fiducial=True).history
    assert all(after.gradient < before.gradient for before, after in pairwise(steps))


def test_no_map_is_returned_while_its_gradient_grows():
    assert Recipe.named("fast").finished(history(0.5, 0.2, 0.1, 0.05, 0.04))
    assert not Recipe.named("fast").finished(history(0.5, 0.2, 0.1, 0.05, 0.06))
    with pytest.raises(tl.ConvergenceError, match=r"rose from 0\.1 to 0\.4"):
        Recipe.named("fast", steps=4).finished(history(0.5, 0.2, 0.1, 0.4))


def test_a_stalled_gradient_tightens_all_later_solves():
    error = Recipe.named("fast").gradient_error
    assert error([1.0, 0.5, 0.5, 0.1]) < 0.5 * error([1.0, 0.5, 0.3, 0.1])
