"""The layers against the estimators' operators, and their backward against finite differences."""

import numpy as np
import pytest
import torch
from torch.autograd import gradcheck

import torchlens as tl
from skies import cap, car, small
from sphere.exact import error, random_alm
from torchlens.model.fields import Lensing
from torchlens.sphere import almxfl, dot

PIXELS = tl.Healpix(8)
pytestmark = pytest.mark.usefixtures("one_thread")
DOUBLE = {"precision": "double", "device": "cpu"}


def survey(name):
    fields, _, pixels = name.partition("-")
    theory, experiment = small("so-tp", 250, fields=fields, lmin=4, lmin_b=6, lmax_e=11, knee_t=5.0)
    if pixels == "healpix":
        experiment = experiment.replace(mask=cap(PIXELS, 0.7), ivar=tl.scan_ivar(experiment, PIXELS) / 100)
    if pixels == "car":
        experiment = experiment.replace(mask=cap(car(10, band=(-60, 40)), 0.8), stripes=(1, 1), noise_t=2e4)
    experiment = experiment.replace(pixel_window=True)
    return theory, experiment, tl.simulate(theory, experiment, 2, **DOUBLE)


def along(operator, *inputs):
    """A random projection of the outputs, as a function of a step in a random direction for each input.

    Each direction has the input's size but its own phases, so m = 0 gets imaginary parts too.
    """

    def noise(like, seed):
        return torch.randn(like.shape, dtype=like.dtype, generator=torch.manual_seed(seed)).to(like.device)

    def loss(steps):
        moved = [x + step * noise(x, 7) * x.abs() for x, step in zip(inputs, steps, strict=True)]
        return sum((out * noise(out, 8)).real.sum() for out in operator(*moved))

    return loss, torch.zeros(len(inputs), dtype=torch.float64, requires_grad=True)


def gradients(layer, *inputs):
    leaves = [x.clone().requires_grad_() for x in inputs]
    return torch.autograd.grad(layer(*leaves).sky.abs().square().sum(), leaves)


@pytest.mark.parametrize("kind", ["healpix", "car"])
def test_maps(kind):
    pixels = PIXELS if kind == "healpix" else car(15, band=(-50, 30))
    layer, alm = tl.MapLayer("TP", 6, pixels, pixel_window=True, **DOUBLE), random_alm(6, 0, (2, 3))[:, :, 0]
    maps = layer(alm)
    assert maps.shape == (2, 3, *pixels.shape)
    assert float(dot(layer.adjoint(maps), alm).sum()) == pytest.approx(float(maps.square().sum()))
    inputs = alm.requires_grad_(), maps.requires_grad_()
    assert gradcheck(lambda a, m: (layer(a), layer.adjoint(m)), inputs, fast_mode=True, atol=1e-12, rtol=1e-6)


def test_lensing_with_a_potential_for_each_item():
    layer, alm = tl.LensLayer("TP", 8, 6, **DOUBLE), random_alm(8, 0, (2, 3))[:, :, 0]
    phi, curl = (1e-3 * random_alm(7, 1, (2,), seed=2)).unbind(1)
    lensed = layer(alm, phi, curl)
    assert error(lensed[1], layer(alm, phi[1], curl[1])[1]) < 1e-12 < 1e-3 < error(lensed, layer(alm, phi))
    assert error(layer(alm, phi[0]), Lensing(layer.engine, "teb", 8, 6, 9, phi[0])(alm)) < 1e-12

    def both(alm, lensed, *potentials):
        return layer(alm, *potentials), layer.adjoint(lensed, *potentials)

    assert gradcheck(*along(both, alm, lensed, phi, curl), atol=0, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "engine"),
    [("P", "ducc"), ("TP", "ducc"), ("P-healpix", "ducc"), ("T-car", "ducc"), ("T", "harmonics")],
)
def test_the_filter_and_its_gradient(name, engine):
    theory, experiment, sky = survey(name)
    layer = tl.WienerLayer(theory, experiment, engine=engine, **DOUBLE)
    data = tl.Reconstructor(theory, experiment, engine=engine, **DOUBLE).prepare(sky.splits)
    posterior = data.estimators.posterior
    lensing = posterior.lensing(posterior.map_filter, sky.phi, 1.2)
    expected, found = posterior.map_filter.solve(data.weighted, lensing, 1e-9), layer(sky.splits, sky.phi)
    assert max(error(found.sky, expected.sky), error(found.residual, expected.residual)) < 1e-6

    def whitened(*inputs):
        return [part / size.norm() for part, size in zip(layer(*inputs), found, strict=True)]

    inputs = sky.splits[:1], sky.phi, sky.phi.conj() / 3
    # Even on one thread, ducc0's ring transforms of one input can differ in their last bit.
    assert gradcheck(*along(whitened, *inputs), eps=1e-4, atol=0, rtol=1e-5, nondet_tol=1e-11, fast_mode=True)


def test_the_filter_on_the_triton_engine():
    """Both engines take the same few steps, so they agree far below the tolerance."""
    theory, experiment = small("s4-p", 500)
    sky, card = tl.simulate(theory, experiment, 1, **DOUBLE), "cuda" if torch.cuda.is_available() else "cpu"
    found, expected = (
        gradients(tl.WienerLayer(theory, experiment, tolerance=0.1, **options), sky.splits, sky.phi)
        for options in (DOUBLE | {"engine": "triton", "device": card}, DOUBLE)
    )
    assert max(map(error, found, expected)) < 1e-7


@pytest.mark.parametrize("name", ["P", "T"])
def test_the_likelihoods_gradient_is_the_estimators(name):
    """ln L = -d^+ Cov^-1 d / 2, up to the terms that the estimators neglect."""
    theory, experiment = small("so-tp", 40, fields=name)
    sky = tl.simulate(theory, experiment, 1)
    phi, beam = sky.phi.clone().requires_grad_(), experiment.common_beam(experiment.lmax)
    residual = tl.WienerLayer(theory, experiment, oversampling=2)(sky.splits, phi).residual
    (-dot(almxfl(sky.splits, 1 / beam), residual).sum() / 2).backward()
    phi.grad[experiment.lmax + 1 :] /= 2
    assert error(phi.grad, tl.Reconstructor(theory, experiment).gradient(sky.splits, sky.phi, False)) < 5e-3


def test_single_precision_at_any_scale_and_whatever_is_under_the_mask():
    theory, experiment, sky = survey("P-healpix")
    expected = gradients(tl.WienerLayer(theory, experiment, **DOUBLE), sky.splits, sky.phi)
    hidden = torch.as_tensor(experiment.coverage.mask == 0)
    found = gradients(
        tl.WienerLayer(theory, experiment), 1e-9 * sky.splits.masked_fill(hidden, np.nan), sky.phi
    )
    assert error(1e9 * found[0], expected[0]) < 1e-3 and error(1e18 * found[1], expected[1]) < 1e-3
    assert not found[0][..., hidden].any()


def test_the_graph_does_not_grow_with_the_steps():
    theory, experiment, sky = survey("P-healpix")
    sizes, steps = [], []
    for tolerance in (0.1, 1e-11):
        layer, saved = tl.WienerLayer(theory, experiment, tolerance=tolerance, **DOUBLE), []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x, to=saved: to.append(x.nbytes) or x, lambda x: x
        ):
            layer(sky.splits.requires_grad_(), sky.phi.requires_grad_())
        sizes.append(sum(saved))
        steps.append(layer.steps[0])
    assert sizes[0] == sizes[1] > 0 and steps[1] > 5 * steps[0]


def test_refusals():
    theory, experiment, sky = survey("P")
    layer, phi = tl.WienerLayer(theory, experiment), sky.phi.requires_grad_()
    masked, maps = experiment.replace(mask=cap(PIXELS, 0.7)), torch.ones(1, 2, *PIXELS.shape)
    for message, call in {
        "first derivatives": lambda: torch.autograd.grad(
            layer(sky.splits, phi).sky.real.sum(), phi, create_graph=True
        ),
        "share one shape": lambda: layer(sky.splits, torch.stack([phi] * 3)),
        "needs a phi": lambda: layer(sky.splits, curl=phi),
        "NaN or infinite": lambda: layer(sky.splits, phi * np.nan),
        "takes alm": lambda: layer(maps),
        "Mask them": lambda: tl.WienerLayer(theory, masked)(maps * np.nan),
        "filter = 'pixel'": lambda: tl.WienerLayer(theory, masked.replace(filter="isotropic")),
        "lmax_sky": lambda: tl.WienerLayer(theory, experiment, lmax_sky=8),
        "batch of shape": lambda: tl.LensLayer("P", 12, 12)(sky.splits[0], phi),
    }.items():
        with pytest.raises(tl.InputError, match=message):
            call()


def test_the_estimators_make_no_graph():
    theory, experiment, sky = survey("P")
    rec = tl.Reconstructor(theory, experiment)
    assert not rec.gradient(sky.splits.requires_grad_(), sky.phi.requires_grad_()).requires_grad
