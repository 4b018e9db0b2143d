"""Surveys that are not presets. `scripts/validate_surveys.py` has many more."""

import numpy as np
import pytest

import torchlens as tl
from skies import cap, correlation
from torchlens.sphere import almxfl

SHRINK = 40
MASK = cap(tl.Healpix(64), 0.4)


def reconstructed(mask=None, **changes):
    """The sky and the default co-add MAP of `s4-p` with these changes, which are at full size."""
    theory = tl.Theory.planck2018().shrunk(SHRINK)
    experiment = tl.Experiment.preset("s4-p", **changes).shrunk(SHRINK)
    if mask is not None:
        experiment = experiment.replace(mask=mask, pixel_window=True)
    sky = tl.simulate(theory, experiment, 1)
    rec = tl.Reconstructor(theory, experiment, mean_field_sims=4, map_mean_field_sims=0)
    return sky, rec, rec.iterative(sky.splits, cross=False, fiducial=True)


def cg_steps(estimate):
    return sum(step.cg_steps[0] for step in estimate.history)


@pytest.mark.parametrize(
    "changes",
    [{"lmax": 2000}, {"lmin": 300}, {"fields": "TP", "lmax_t": 3000}, {"fields": "TP", "lmax": 3000}],
    ids=str,
)
def test_a_full_sky_converges_in_about_the_steps_of_the_preset(changes):
    sky, rec, found = reconstructed(**changes)
    assert cg_steps(found) <= 3 * cg_steps(reconstructed()[2])
    assert found.history[-1].gradient == min(step.gradient for step in found.history)
    assert rec.iterative(sky.splits, cross=False, tolerance=0.02, fiducial=True).history[-1].distance <= 0.02


def test_temperature_above_lmax_does_not_swamp_a_masked_estimate():
    """At lmax it is 4000 times the noise, and the mask's edge scatters it into the band."""
    changes, found = {"fields": "T", "lmin": 100, "lmax": 2000}, []
    for mask in (MASK, None):
        sky, _, estimate = reconstructed(mask, **changes)
        weight = np.arange(51.0) ** 2
        found.append(correlation(almxfl(estimate.phi_wiener, weight), almxfl(sky.phi, weight)))
    assert found[0] > 0.7 * np.sqrt(0.4) * found[1]
