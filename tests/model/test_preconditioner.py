"""The deflected pixel filter of a sky with a nuisance field: modes below lmin, or 1/f noise."""

import pytest
import torch

import torchlens as tl
from skies import apart, cap, small
from torchlens.model.random import white_alm
from torchlens.model.slip import slip_at
from torchlens.model.wiener import SkySystem
from torchlens.sphere import resize

MASK = cap(tl.Healpix(32), 0.4)


def deflected(preset, k, precision="single", **changes):
    theory, experiment = small(preset, k, mask=MASK, pixel_window=False, **changes)
    sky = tl.simulate(theory, experiment, 1, precision=precision)
    data = tl.Reconstructor(theory, experiment, precision=precision).prepare(sky.splits)
    posterior = data.estimators.posterior
    return data, posterior.map_filter, posterior.lensing(posterior.map_filter, sky.phi, 1.2)


@pytest.mark.parametrize("changes", [{}, {"lmin": 4}, {"knee_t": 75.0}])
def test_deflection_adds_few_steps(changes):
    data, wiener, lensing = deflected("act-t", 40, **changes)
    flat = data.estimators.posterior.lensing(wiener, None)
    steps, without = (wiener.solve(data.weighted, one, 1e-2).steps[0] for one in (lensing, flat))
    assert steps < 2 * without


def test_it_is_symmetric_and_positive():
    data, wiener, lensing = deflected("so-tp", 80, "double", lmin=4, knee_t=30.0, knee_p=10.0)
    assert slip_at(wiener.design, lensing)[0] is not None
    system, shape = SkySystem(wiener, lensing), wiener.design.sky.shape
    vectors = torch.cat(
        [white_alm(("probe", i), shape[2], shape[0] - 1, data.noise.engine) for i in range(4)]
    )
    products = torch.stack([system.dot(vectors, one[None]) for one in system.precondition(vectors)])
    assert (products - products.T).norm() < 1e-10 * products.norm()
    assert torch.linalg.eigvalsh(products).min() > 0


def test_single_precision_holds_the_modes_below_lmin():
    """Both filters get the same data, since the fit of those modes to a map has rounding of its own."""
    theory, experiment = small("act-t", 50, lmin=6, mask=MASK, pixel_window=False)
    sky = tl.simulate(theory, experiment, 1)
    weighted, skies = tl.Reconstructor(theory, experiment).prepare(sky.splits).weighted, []
    for precision in ("single", "double"):
        posterior = (
            tl.Reconstructor(theory, experiment, precision=precision).prepare(sky.splits).estimators.posterior
        )
        wiener, engine = posterior.map_filter, posterior.noise.engine
        lensing = posterior.lensing(wiener, engine.tensor(sky.phi, complex=True))
        skies.append(resize(wiener.solve(engine.tensor(weighted, complex=True), lensing, 1e-5).sky[0, 0], 5))
    assert apart(*skies) < 1e-3
