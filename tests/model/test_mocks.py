from dataclasses import replace

import numpy as np
import pytest

import torchlens as tl
from skies import cap, car, small
from torchlens.model.mocks import Mocks, noise_colour


def on(pixels):
    depth = 1 + 0.8 * np.cos(pixels.angles()[1]) + np.zeros(pixels.shape)
    ivar = pixels.wrap(depth * pixels.area / small("s4-p", 30)[1].white_power()[0])
    return {"ivar": ivar, "mask": cap(pixels, 0.7), "pixel_window": True}


@pytest.mark.parametrize("coverage", [dict, lambda: on(tl.Healpix(128)), lambda: on(car(0.75))])
def test_simulations_get_the_noise_of_the_splits(coverage):
    theory, experiment = small("s4-p", 30, **coverage())
    true = experiment.replace(knee_p=60.0, slope_p=1.0)
    data = tl.Reconstructor(theory, experiment).prepare(tl.simulate(theory, true).splits)
    colour, ell = noise_colour(theory, data), np.arange(50, 120)
    # The red noise is even, so uneven weights favour it over the white: by the mean square of the depth.
    depth = (
        (experiment.ivar / experiment.pixels.area)[experiment.mask > 0] if experiment.pixels else np.ones(1)
    )
    area = (
        np.broadcast_to(experiment.pixels.area, experiment.mask.shape)[experiment.mask > 0]
        if experiment.pixels
        else None
    )
    excess = np.average(depth**2, weights=area) / np.average(depth, weights=area) ** 2
    np.testing.assert_allclose(colour[:, ell] / (1 + excess * 60 / ell), 1, atol=0.1)

    mocks = Mocks(theory, data.noise, colour)
    sky = mocks.simulator.lensed_sky(("test",))[0]
    simulated = replace(data, weighted=mocks.splits(sky, ("test",), data.weights))
    ratio = simulated.difference_power[:, ell] / data.difference_power[:, ell]
    np.testing.assert_allclose(ratio.mean(1), 1, atol=0.04)
