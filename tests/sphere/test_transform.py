"""The reference engine against outside and direct evaluations, and the checks on input."""

import healpy as hp
import numpy as np
import pytest
import torch

from sphere.exact import AWKWARD, error, field, planes, random_alm, random_maps, travel
from torchlens.errors import InputError, ResourceError
from torchlens.sphere import Grid, almxfl, deflection, get_engine, n_alm, rings

REFERENCE = {"engine": "ducc", "precision": "double"}
LMAX = 7
every_spin = pytest.mark.parametrize("spin", range(4))


@every_spin
def test_synthesis_matches_healpy(spin):
    nside, lmax = 8, 30
    alm = random_alm(lmax, spin)
    alm[:, : lmax + 1].imag.zero_()
    if spin:
        expected = hp.alm2map_spin(alm.numpy(), nside, spin, lmax)
    else:
        expected = [hp.alm2map(alm[0].numpy(), nside)]
    found = rings(Grid.healpix(nside), lmax, **REFERENCE).synthesis(alm, spin)
    assert error(found, np.array(expected)) < 1e-12


def test_weighted_adjoint_is_healpys_analysis():
    grid = Grid.healpix(8)
    maps = random_maps(grid, 0, (3,))[:, 0]
    analysis = rings(grid, 16, weighted=True, **REFERENCE)
    found = torch.cat([analysis.adjoint(maps[:1]), analysis.adjoint(maps[1:], 2)])
    assert error(found, hp.map2alm(maps.numpy(), lmax=16, iter=0)) < 1e-12


@every_spin
def test_synthesis_matches_a_direct_sum(spin):
    alm = random_alm(LMAX, spin)
    expected = planes(field(alm, LMAX, spin, *AWKWARD.angles()), spin)
    assert error(rings(AWKWARD, LMAX, **REFERENCE).synthesis(alm, spin), expected) < 1e-12


@every_spin
@pytest.mark.parametrize("size", [1e-3, 0.05, 3.0])
@pytest.mark.parametrize(("precision", "tolerance"), [("double", 1e-10), ("single", 1e-5)])
def test_deflection_matches_a_direct_sum_at_the_moved_points(precision, tolerance, size, spin):
    alm, step = random_alm(LMAX, spin), (size * random_maps(AWKWARD, 1)).float().double()
    theta, phi, rotation = travel(*AWKWARD.angles(), torch.complex(*step).numpy())
    expected = planes(rotation**spin * field(alm, LMAX, spin, theta, phi), spin)
    found = get_engine("cpu", "ducc", precision).displaced(AWKWARD, LMAX, step).synthesis(alm, spin)
    assert error(found, expected) < tolerance


def test_deflection_follows_the_gradient_of_phi_and_the_curl():
    grid, alm, potentials = Grid.healpix(2), random_alm(LMAX, 2), 0.01 * random_alm(5, 1, seed=2)
    ell = np.arange(6.0)
    step = field(almxfl(potentials, np.sqrt(ell * (ell + 1))), 5, 1, *grid.angles())
    theta, phi, rotation = travel(*grid.angles(), step)
    found = deflection(grid, LMAX, *potentials, **REFERENCE).synthesis(alm, 2)
    assert error(found, planes(rotation**2 * field(alm, LMAX, 2, theta, phi), 2)) < 1e-10


@every_spin
def test_gradient_matches_a_finite_difference(spin):
    alm, maps, step = (
        random_alm(LMAX, spin),
        random_maps(AWKWARD, spin),
        0.3 * random_maps(AWKWARD, 1, seed=2),
    )
    *moved, rotation = travel(*AWKWARD.angles(), torch.complex(*step).numpy())

    def product(nudge):
        theta, phi, further = travel(*moved, nudge / rotation)
        values = (rotation * further) ** spin * field(alm, LMAX, spin, theta, phi)
        return (planes(values, spin) * maps.numpy()).sum(0)

    expected = np.array([(product(nudge) - product(-nudge)) / 2e-5 for nudge in (1e-5, 1e-5j)])
    found = get_engine(**REFERENCE).displaced(AWKWARD, LMAX, step).gradient(alm, maps, spin)
    assert error(found, expected) < 1e-8


def test_arrays_of_any_layout_and_batch_shape_are_taken():
    transform, alm = rings(AWKWARD, LMAX, **REFERENCE), random_alm(LMAX, 2, (3, 2))
    from_fits = alm.numpy().astype(">c16")[::-1]
    from_fits.flags.writeable = False
    maps = transform.synthesis(from_fits, 2)
    assert maps.shape == (3, 2, 2, AWKWARD.npix)
    assert torch.equal(maps[0, 1], transform.synthesis(alm[2, 1], 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: t.synthesis(np.zeros(36)), r"shape \(\.\.\., 1, 36\)"),
        (lambda t: t.synthesis(np.zeros((1, 36)), 2), r"shape \(\.\.\., 2, 36\)"),
        (lambda t: t.synthesis(np.zeros((0, 1, 36))), "need shape"),
        (lambda t: t.synthesis(np.zeros((2, 36)), 4), "spin must be 0 to 3"),
        (lambda t: t.synthesis(np.zeros((2, 36)), -2), "spin must be 0 to 3"),
        (lambda t: t.synthesis("alm.fits"), "array of numbers"),
        (lambda t: t.adjoint(np.zeros((1, 13))), r"shape \(\.\.\., 1, 12\)"),
        (lambda t: t.adjoint(np.zeros((1, 12), complex)), "must be real"),
        (lambda t: t.gradient(np.zeros((2, 1, 36)), np.zeros((3, 1, 12))), "batch shape"),
        (lambda t: rings(t.grid, 3), "at least 4"),
        (lambda t: rings(t.grid, 7.5), "integer"),
        (lambda t: rings(t.grid, 7, engine="duck"), "Did you mean 'ducc'"),
        (lambda t: rings(t.grid, 7, precision="half"), "single, double"),
        (lambda t: rings(t.grid, 7, engine="ducc", device="meta"), "runs on the CPU"),
        (lambda t: deflection(t.grid, 7, np.full(36, np.nan)), "NaN"),
        (lambda t: deflection(t.grid, 7, np.zeros(36), np.full(36, np.inf)), "infinite"),
        (lambda t: deflection(t.grid, 7, np.zeros(35)), "not a healpy alm"),
        (lambda t: deflection(t.grid, 7, np.zeros(36), np.zeros(28)), "same length"),
        (lambda t: t.engine.displaced(t.grid, 7, torch.zeros(2, 11)), r"shape \(2, 12\)"),
        (lambda t: t.engine.displaced(t.grid, 7, torch.full((2, 12), np.nan)), "finite"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call(rings(Grid.healpix(1), LMAX, engine="ducc"))


@pytest.mark.parametrize("device", ["cuda:99", "gpu"])
def test_missing_device_is_named(device):
    with pytest.raises(ResourceError, match="This machine has: cpu"):
        rings(AWKWARD, LMAX, device=device)


@pytest.mark.parametrize("precision", ["single", "double"])
def test_a_gradient_adds_to_an_earlier_one(precision):
    grid, random = Grid.gauss_legendre(7), torch.Generator().manual_seed(0)
    alm = torch.randn(2, 2, n_alm(7), generator=random, dtype=torch.complex64)
    maps = torch.randn(2, 2, grid.npix, generator=random)
    moved = get_engine("cpu", "ducc", precision).displaced(grid, 7, maps[0] / 10)
    total = moved.gradient(alm[0], maps[0], 2)
    moved.gradient(alm[1], maps[1], 2, plus=total)
    torch.testing.assert_close(total, moved.gradient(alm, maps, 2))
    with pytest.raises(InputError, match="earlier gradient"):
        moved.gradient(alm, maps, 2, plus=total[:, 1:])
