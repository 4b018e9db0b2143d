"""Estimates on a small field, whose sky repeats, against those that use the whole sphere.

On so small a sky they differ by a few per cent, mostly because the copies ring at the band limit.
"""

import numpy as np
import pytest
import torch

import torchlens as tl
from skies import car, small
from torchlens.sphere import almxfl, get_engine


def field(preset, pixels, **changes):
    """A tenth of the longitudes near the equator, across longitude 0, with a hole and uneven depth."""
    theory, experiment = small(preset, 25, pixel_window=True, **changes)
    theta, phi = np.broadcast_arrays(*pixels.angles())
    x, y = (phi + 0.2) % (2 * np.pi) - 0.3, theta - 1.7
    mask = (abs(x) < 0.3) & (abs(y) < 0.3) & (np.hypot(x, y) > 0.04)
    ivar = np.multiply.outer(1 / experiment.white_power(), mask * (1 + y) * pixels.area)
    return theory, experiment.replace(ivar=pixels.wrap(ivar))


def apart(found, expected, experiment, weight):
    """The relative rms difference on the observed pixels, after a filter in L."""
    seen = experiment.coverage.mask > 0
    sampler = experiment.pixels.sampler(get_engine(), len(weight) - 1, False)
    a, b = (sampler.synthesis(almxfl(alm, weight)[None])[0].cpu().numpy()[seen] for alm in (found, expected))
    assert type(found) is torch.Tensor and found.shape == expected.shape
    return np.std(a - b) / np.std(b)


@pytest.mark.parametrize(("preset", "on_car"), [("s4-p", False), ("act-t", True)])
def test_a_field_gives_what_the_whole_sphere_does(preset, on_car):
    theory, experiment = field(preset, car(1.0) if on_car else tl.Healpix(64))
    sky = tl.simulate(theory, experiment, 2)
    own, whole = (
        tl.Reconstructor(theory, experiment, whole_sphere=choice, mean_field_sims=4)
        for choice in (False, True)
    )
    assert own.prepare(sky.splits).weighted.numel() < 0.51 * whole.prepare(sky.splits).weighted.numel()
    big_l = np.arange(experiment.lmax + 1.0)
    kappa, mean = big_l**2 * (big_l > 4), own.quadratic(sky.splits).mean_field

    qes = [rec.quadratic(sky.splits, mean_field=mean) for rec in (own, whole)]
    assert apart(qes[0].phi, qes[1].phi, experiment, kappa) < 0.05
    assert apart(qes[0].curl, qes[1].curl, experiment, kappa) < 0.05
    options = {"mean_field": mean, "recipe": "paper", "steps": 2, "fiducial": True}
    maps = [rec.iterative(sky.splits, **options) for rec in (own, whole)]
    assert apart(maps[0].phi_wiener, maps[1].phi_wiener, experiment, kappa) < 0.05
    gradients = [rec.gradient(sky.splits, sky.phi) for rec in (own, whole)]
    assert apart(*gradients, experiment, (big_l > 4) / (1 + big_l**2)) < 0.05


def test_a_field_is_delensed_as_on_the_whole_sphere():
    theory, experiment = field("s4-p", tl.Healpix(64), lmin_b=8)
    splits = tl.simulate(theory, experiment, 2).splits
    recs = [
        tl.Reconstructor(theory, experiment, whole_sphere=choice, mean_field_sims=4)
        for choice in (False, True)
    ]
    mean = recs[0].quadratic(splits, False).mean_field
    own, whole = (rec.quadratic(splits, False, mean_field=mean).delensed() for rec in recs)
    assert apart(own.e, whole.e, experiment, np.ones(experiment.lmax + 1)) < 0.05
    modes = recs[0].large_scale_b(splits)
    # The field keeps almost nothing of the lowest l, whose power is mostly the solver's error.
    left = [modes.power(template) @ modes.kept for template in (own.b_template, whole.b_template, None)]
    assert left[0] == pytest.approx(left[1], rel=0.05) and left[1] < 0.8 * left[2]


def test_a_simulated_field_is_part_of_the_whole_sky():
    theory, experiment = field("s4-p", tl.Healpix(64))
    everywhere = experiment.replace(ivar=np.where(experiment.ivar > 0, experiment.ivar, 1))
    own, whole = (
        tl.simulate(theory, one, 1).splits[..., experiment.coverage.mask > 0]
        for one in (experiment, everywhere)
    )
    assert (own - whole).std() < 1e-3 * whole.std()
