from itertools import permutations

import numpy as np
import pytest
import torch

import torchlens as tl
from skies import small
from torchlens.estimators.response import reciprocal
from torchlens.estimators.split_algebra import legs
from torchlens.sphere import almxfl, dot, spectrum


@pytest.mark.parametrize("preset", ["act-t", "s4-p", "so-tp"])
@pytest.mark.parametrize("cross", [False, True])
@pytest.mark.parametrize(("amplitude", "tolerance"), [(0, 1e-6), (1, 2e-3)])
def test_a_finite_difference_of_the_loss(preset, cross, amplitude, tolerance):
    """Away from zero they differ by the square of the deflection, which is 0.02 radians on this sky."""
    theory, experiment = small(preset, 60, split_weights=[1, 2, 3])
    sky = tl.simulate(theory, experiment, 3, precision="double")
    rec = tl.Reconstructor(theory, experiment, precision="double")
    data, phi = rec.prepare(sky.splits), amplitude * sky.phi
    posterior, weights = data.estimators.posterior, data.weights
    pairs = list(permutations(range(3), 2)) + [(i, i) for i in range(3) if not cross]
    beam_free = almxfl(sky.splits, 1 / experiment.common_beam(experiment.lmax))

    def loss(at):
        """The quadratic term of Eq. 3, or of Eq. 11."""
        lensing = posterior.lensing(posterior.map_filter, at)
        filtered = posterior.map_filter.solve(data.weighted, lensing, 1e-9).residual
        terms = [float(dot(beam_free[i], filtered[j]).sum()) for i, j in pairs]
        return -np.average(terms, weights=[weights[i] * weights[j] for i, j in pairs]) / 2

    gradient = rec.gradient(data, phi, cross)
    step = 1e-3 * almxfl(gradient, reciprocal(posterior.curvature))
    assert (loss(phi + step) - loss(phi - step)) / 2 == pytest.approx(
        float(dot(gradient, step)), rel=tolerance
    )


def test_a_rough_filter_leaves_the_lowest_multipoles_right():
    theory, experiment = small("s4-p", 10)
    sky = tl.simulate(theory, experiment, 1)
    data = tl.Reconstructor(theory, experiment).prepare(sky.splits)
    posterior, chosen = data.estimators.posterior, legs(data.weighted, data.weights, (0,), False)
    exact, lensing = (
        posterior.gradient(chosen, sky.phi, 1e-4)[0],
        posterior.lensing(posterior.map_filter, sky.phi),
    )
    rough = posterior.map_filter.solve(chosen.data, lensing, 0.3)
    errors = [
        spectrum(lensing.gradient(rough.residual, rough.sky, 400, lag)[0] - exact)[2:5].cpu()
        / torch.tensor(posterior.curvature[2:5])
        for lag in (rough.lag, None)
    ]
    assert errors[0].max() < 0.3**2 and errors[1].mean() > 100 * errors[0].mean()
