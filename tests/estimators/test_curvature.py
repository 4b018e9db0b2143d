import numpy as np
import pytest
import torch

import torchlens as tl
from skies import small
from torchlens.estimators.curvature import Curvature
from torchlens.estimators.realisation import Realisation
from torchlens.model.random import white_alm
from torchlens.sphere import almxfl, spectrum


@pytest.mark.parametrize(
    ("preset", "settings"), [("so-t", {}), ("so-tp", {}), ("so-t", {"gradient_lmax": 30})]
)
def test_the_curvature_is_the_derivative_of_the_gradient_on_that_sky(preset, settings):
    theory, experiment = small(preset, 60)
    rec = tl.Reconstructor(theory, experiment, precision="double", **settings)
    data = rec.prepare(1.2 * tl.simulate(theory, experiment).splits)
    posterior = data.estimators.posterior
    sigma = np.sqrt(posterior.prior)
    steps = [
        1e-3 * almxfl(white_alm(("step", i), 1, experiment.lmax, rec.engine)[0, 0], sigma) for i in range(4)
    ]
    origin = rec.gradient(data, 0 * steps[0], cross=False)
    slope = sum(spectrum(origin - rec.gradient(data, step, cross=False), step) for step in steps).numpy()
    filtered = Realisation(data, (0, 1, 2, 3), torch.zeros_like(origin)).delensed()
    power = np.array([spectrum(filtered, row).numpy() for row in filtered]).T
    expected = posterior.qe.gain[0] * Curvature.of(posterior)(power)[0] * sum(map(spectrum, steps)).numpy()
    modes, bands = 2 * np.arange(slope.size) + 1, [2, 15, 30]
    np.testing.assert_allclose(*(np.add.reduceat(modes * cl, bands) for cl in (slope, expected)), rtol=0.1)
