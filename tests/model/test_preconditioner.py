"""The filter's slow modes: below lmin, under 1/f noise, at a sharp end of a range, and in stripes."""

import numpy as np
import pytest
import torch

import torchlens as tl
from skies import apart, cap, car, small
from torchlens.model import design
from torchlens.model.random import white_alm
from torchlens.model.slip import slip_at
from torchlens.model.wiener import DataSystem, SkySystem
from torchlens.sphere import resize, spectrum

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


def require_symmetric_and_positive(system, count, lmax):
    vectors = torch.cat([white_alm(("probe", i), count, lmax, system.noise.engine) for i in range(4)])
    products = torch.stack([system.dot(vectors, one[None]) for one in system.precondition(vectors)])
    assert (products - products.T).norm() < 1e-10 * products.norm()
    assert torch.linalg.eigvalsh(products).min() > 0


@pytest.mark.parametrize("lmax_t", [None, 20])
def test_it_is_symmetric_and_positive(lmax_t):
    _, wiener, lensing = deflected("so-tp", 80, "double", lmin=4, knee_t=30.0, knee_p=10.0, lmax_t=lmax_t)
    assert slip_at(wiener.design, lensing)[0] is not None
    assert lmax_t is None or wiener.design.sharp[0]
    require_symmetric_and_positive(SkySystem(wiener, lensing), wiener.design.sky.shape[2], wiener.lmax_sky)


def test_that_of_the_data_space_is_too():
    theory, experiment = small("s4-p", 80, fields="TP", lmax_t=37, lmin_b=4)
    sky = tl.simulate(theory, experiment, 1, precision="double")
    posterior = (
        tl.Reconstructor(theory, experiment, precision="double").prepare(sky.splits).estimators.posterior
    )
    wiener = posterior.map_filter
    require_symmetric_and_positive(DataSystem(wiener, posterior.lensing(wiener, sky.phi)), 3, experiment.lmax)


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


@pytest.mark.parametrize("changes", [{"lmax": 50}, {"fields": "T", "lmax": 90, "lmax_t": 60}], ids=str)
def test_a_sharp_end_has_terms(changes, monkeypatch):
    steps = []
    for sharp in (design.SHARP, np.inf):
        monkeypatch.setattr(design, "SHARP", sharp)
        data, wiener, lensing = deflected("s4-p", 40, **changes)
        steps.append(wiener.solve(data.weighted, lensing, 5e-2).steps[0])
    assert steps[1] > 2.5 * steps[0]


def test_stripes_have_a_term():
    pixels = car(2, band=[-60, 20])
    theory, experiment = small("act-t", 40, mask=cap(pixels, 0.8), stripes=(3, 2), pixel_window=True)
    data = tl.Reconstructor(theory, experiment).prepare(tl.simulate(theory, experiment, 1).splits)
    posterior = data.estimators.posterior
    wiener, lensing = posterior.qe_filter, posterior.lensing(posterior.qe_filter, None)
    steps = wiener.solve(data.weighted, lensing, 2e-2).steps[0]
    wiener.preconditioner.stripes = []
    assert wiener.solve(data.weighted, lensing, 2e-2).steps[0] > 1.5 * steps


def test_a_rough_solve_of_temperature_leaves_the_lowest_multipoles_right():
    data, wiener, lensing = deflected("so-t", 40)
    found = [wiener.solve(data.weighted, lensing, tolerance) for tolerance in (0.3, 3e-3)]
    rough, exact = (lensing.gradient(one.residual, one.sky, 8, one.lag)[0] for one in found)
    variance = data.estimators.posterior.curvature[2:9] * data.noise.sky_fraction
    assert (spectrum(rough - exact).cpu().numpy()[2:] / variance).mean() < 2**2
