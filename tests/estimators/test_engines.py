"""The variants that have code of their own give the CPU's result on the GPU engines."""

import pytest
import torch

import torchlens as tl
from skies import apart, small

CARD = torch.cuda.is_available()
SHRINK = 15 if CARD else 300  # lmax 200 on a card, and 10 in the emulator
engines = pytest.mark.parametrize("engine", ["harmonics", "triton"])


def both(engine, fields, **settings):
    """The splits, and Reconstructors on this engine and on ducc."""
    theory, experiment = small("so-tp", SHRINK, fields=fields)
    own = {"device": "cuda" if CARD else "cpu", "engine": engine}
    exact = {"device": "cpu", "precision": "double"}
    sky = tl.simulate(theory, experiment, 2, device="cpu")
    return sky, [tl.Reconstructor(theory, experiment, **settings, **backend) for backend in (own, exact)]


@engines
def test_a_hardened_qe(engine):
    sky, recs = both(engine, "T", harden=["sources", "mask"])
    found, expected = (rec.quadratic(sky.splits).phi.cpu() for rec in recs)
    assert apart(found, expected) < 1e-4


@engines
def test_the_gradient_in_the_potential_and_the_curl(engine):
    sky, recs = both(engine, "P", curl=True)
    gradients = []
    for rec in recs:
        data = rec.prepare(sky.splits)
        potentials = rec.engine.tensor(torch.stack([sky.phi, 0.3 * sky.phi.conj()]), complex=True)
        chosen = rec._legs(data, True, None, 1.2)
        gradients.append(data.estimators.posterior.gradient(chosen, potentials, 1e-2).cpu())
    assert gradients[0].shape == potentials.shape
    assert max(map(apart, *gradients)) < 1e-4
