"""The filter against the textbook form, x = C D^+ B^+ Cov^-1 d, with dense matrices."""

import pytest
import torch

import reference
import torchlens as tl
from skies import cap, small
from torchlens.model.fields import Lensing, diagonal, multiply
from torchlens.sphere import lmax_of, n_alm, resize

PIXELS = tl.Healpix(8)


def packed(alm):
    """Real coordinates in which `sphere.dot` is the plain one."""
    zonal = lmax_of(alm) + 1
    rest = 2**0.5 * alm[..., zonal:]
    return torch.cat([alm[..., :zonal].real, rest.real, rest.imag], -1).flatten(1)


def dense(operator, count, lmax):
    rows = torch.eye(count * (lmax + 1) ** 2, dtype=torch.float64).unflatten(1, (count, -1))
    real, imaginary = rows[..., lmax + 1 :].chunk(2, -1)
    image = operator(torch.cat([rows[..., : lmax + 1], torch.complex(real, imaginary) / 2**0.5], -1))
    return (packed(image) if image.is_complex() else image.flatten(1)).T


@pytest.mark.parametrize("fields", ["T", "P", "TP"])
@pytest.mark.parametrize("masked", [False, True])
def test_a_dense_solve(fields, masked):
    theory, experiment = small(
        "so-tp", 250, fields=fields, lmin=4, lmin_b=6, lmax_e=11, knee_t=5.0, knee_p=3.0
    )
    if masked:
        experiment = experiment.replace(
            pixel_window=True, mask=cap(PIXELS, 0.6), ivar=tl.scan_ivar(experiment, PIXELS)
        )
    sky = tl.simulate(theory, experiment, 2, precision="double", device="cpu")
    data = tl.Reconstructor(theory, experiment, precision="double", device="cpu").prepare(sky.splits)
    noise, wiener = data.noise, data.estimators.posterior.map_filter
    count, lmax, top = len(noise.components), noise.lmax, wiener.lmax_sky
    lensing = Lensing(noise.engine, noise.components, top, lmax, 2 * top, sky.phi)
    found = wiener.solve(data.weighted, lensing, 1e-9)

    def by_degree(curves):
        return dense(lambda alm: multiply(diagonal(curves), alm), count, lmax)

    prior = dense(lambda alm: multiply(wiener.spectra, alm), count, top)
    beam, deflect = by_degree(noise.transfer), dense(lensing, count, top)
    if masked:
        seen = (noise.weights > 0).expand(count, -1).flatten()
        observe = dense(noise.synthesis, count, lmax)[seen]
        covariance = observe @ by_degree(noise.nuisance) @ observe.T
        covariance += torch.diag(1 / noise.weights.expand(count, -1).flatten()[seen])
        values = torch.cat([noise.cleaned(split) for split in sky.splits]).flatten(1)[:, seen]
    else:
        observe = by_degree(1.0 * noise.used)
        covariance, values = by_degree(noise.power), packed(sky.splits)
    response = observe @ beam @ deflect
    weighted = torch.linalg.solve(covariance + response @ prior @ response.T, values.T).T
    for result, expected in (
        (found.sky, weighted @ response @ prior),
        (found.residual, weighted @ observe @ beam),
    ):
        assert (packed(result) - expected).norm() < 1e-7 * expected.norm()


@pytest.mark.parametrize("name", ["s4-p", "act-t", "s4-p-masked"])
def test_the_reference(name):
    """The stored x of so-tp is no test: near l = 100 it has a thousand times the power of its prior."""
    case = reference.load(name)
    rec = case.reconstructor(precision="double")
    data = rec.prepare(case["input/maps" if "masked" in name else "input/splits"])
    posterior, phi = data.estimators.posterior, rec.engine.tensor(case["input/phi"], complex=True)
    lensing = posterior.lensing(posterior.map_filter, phi)
    found = posterior.map_filter.solve(data.weighted.mean(0)[None], lensing, 1e-5).sky[0]
    expected = torch.as_tensor(case["map/wiener"]).view(-1, n_alm(lmax_of(found)))
    assert reference.worst_error(resize(found[: len(expected)], 200), resize(expected, 200)) < 1e-3


@pytest.mark.parametrize(("preset", "k", "gain"), [("s4-p", 40, 2), ("act-t", 30, 3)])
def test_blobs_take_out_most_steps_of_a_masked_solve(preset, k, gain):
    theory, experiment = small(preset, k, mask=cap(tl.Healpix(64), 0.4), pixel_window=False)
    data = tl.Reconstructor(theory, experiment).prepare(tl.simulate(theory, experiment, 1).splits)
    posterior = data.estimators.posterior
    wiener, lensing = posterior.map_filter, posterior.lensing(posterior.map_filter, None)
    steps = wiener.solve(data.weighted, lensing, 1e-3).steps[0]
    wiener.preconditioner.blobs = None
    assert wiener.solve(data.weighted, lensing, 1e-3).steps[0] > gain * steps
