"""Transforms on a patch against those of the whole sphere."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchlens as tl
from sphere.exact import error, random_alm, random_maps
from torchlens.sphere import Grid, almxfl, dot, get_engine, lmax_of, n_alm, resize, spectrum
from torchlens.sphere.alm import repeated, repeating, with_all_orders
from torchlens.sphere.copies import copied, one_copy
from torchlens.sphere.patch import Patch, Zone

REFERENCE = get_engine("cpu", "ducc", "double")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCE = {"single": 1e-5, "double": 1e-6}
ZONES = {"south": Zone(2.1, 2.3), "equator": Zone(1.5, 1.8), "pole": Zone(0.0, 0.3)}


def rings_of(zone, repeats, wedges):
    theta = np.linspace(zone.north, zone.south, 5)
    return Grid(theta, np.array([7, 12, 12, 30, 9]), np.linspace(-1, 7, 5), np.arange(1.0, 6), wedges)


def whole_rings(grid):
    """The same rings all the way round, and which of their pixels the grid has."""
    own = np.concatenate([np.arange(grid.wedges * n) < n for n in grid.nphi])
    return Grid(grid.theta, grid.wedges * grid.nphi, grid.phi0, grid.weights), own


def assert_as_on_the_sphere(engine, zone, repeats, wedges, lmax, spin, deflected, curl=True):
    patch, grid = engine.on(Patch(zone, 0.0, 1.0, repeats)), rings_of(zone, repeats, wedges)
    whole, own = whole_rings(grid)
    alm = repeated(random_alm(lmax, spin), repeats)
    alm[1:] *= curl
    step = 8 / lmax * random_maps(whole, 1, seed=2).float()
    maps = random_maps(whole, spin) * torch.tensor(own)
    if deflected:
        found, expected = patch.displaced(grid, lmax, step[:, own]), REFERENCE.displaced(whole, lmax, step)
    else:
        found, expected = patch.rings(grid, lmax, True), REFERENCE.rings(whole, lmax, True)
    full, limit = with_all_orders(alm), TOLERANCE[engine.precision]
    assert error(found.synthesis(alm, spin), expected.synthesis(full, spin)[:, own]) < limit
    adjoint = repeated(expected.adjoint(maps, spin, curl), repeats)
    assert error(found.adjoint(maps[:, own], spin, curl), adjoint) < limit
    gradient = expected.gradient(full, maps, spin)[:, own]
    assert error(found.gradient(alm, maps[:, own], spin), gradient) < limit


@given(st.integers(0, 70), st.integers(1, 12))
def test_a_repeating_alm_knows_its_band_limit(lmax, repeats):
    assert lmax_of(repeating(torch.zeros(n_alm(lmax, repeats)), repeats)) == lmax


@pytest.mark.parametrize("repeats", [2, 3, 7])
def test_one_copy_of_a_repeating_sky_counts(repeats):
    a, b = (repeated(random_alm(30, 0, seed=seed)[0], repeats) for seed in range(2))
    whole_a, whole_b = with_all_orders(a), with_all_orders(b)
    assert dot(a, b) * repeats == pytest.approx(dot(whole_a, whole_b))
    assert error(spectrum(a, b) * repeats, spectrum(whole_a, whole_b)) < 1e-14
    for change in (lambda x: resize(x, 11), lambda x: resize(x, 41), lambda x: almxfl(x, np.arange(31.0))):
        assert torch.equal(with_all_orders(change(a)), change(whole_a))


@pytest.mark.parametrize("deflected", [False, True])
@pytest.mark.parametrize(("spin", "curl"), [(0, True), (1, True), (2, True), (2, False)])
@pytest.mark.parametrize(
    ("zone", "repeats", "wedges"), [("south", 3, 3), ("south", 4, 1), ("equator", 2, 2), ("pole", 1, 1)]
)
@pytest.mark.parametrize("precision", ["single", "double"])
def test_the_cpu_transforms_a_patch(precision, zone, repeats, wedges, spin, curl, deflected):
    engine = get_engine("cpu", "ducc", precision)
    assert_as_on_the_sphere(engine, ZONES[zone], repeats, wedges, 300, spin, deflected, curl)


@pytest.mark.parametrize(
    ("zone", "repeats", "wedges", "spin", "deflected"),
    [
        ("south", 3, 3, 2, True),
        ("pole", 4, 4, 0, True),
        ("equator", 3, 1, 2, False),
        ("south", 2, 2, 0, False),
    ],
)
def test_the_kernels_transform_a_patch(zone, repeats, wedges, spin, deflected):
    engine, lmax = get_engine(DEVICE, "triton"), 90
    assert engine.on(Patch(ZONES[zone])).zone(rings_of(ZONES[zone], 1, 1), lmax).margin
    assert_as_on_the_sphere(engine, ZONES[zone], repeats, wedges, lmax, spin, deflected)


@pytest.mark.parametrize("west", [0.3, 5.9])
def test_a_patch_is_found_round_a_field_anywhere(west):
    pixels = tl.Healpix(32)
    theta, phi = pixels.angles()
    seen = (abs(theta - 2.2) < 0.2) & ((phi - west) % (2 * np.pi) < 1.2)
    patch = Patch.around(*pixels.footprint(seen), 0.1)
    assert patch.repeats == 4
    assert patch.along(phi[seen]).min() == patch.across(theta[seen]).min() == 1
    turned = [patch.along(phi + copy * np.pi / 2) for copy in range(4)]
    assert np.allclose(sum(turned), 1)
    assert Patch.around(*pixels.footprint(seen), 0.5).repeats == 3
    assert Patch.around(*pixels.footprint(seen | (theta < 0.05)), 0.1).repeats == 1


def test_a_field_keeps_its_values_through_its_copies():
    engine, lmax = REFERENCE.on(Patch(Zone(1.9, 2.3), 5.5, 1.2, 3)), 200
    alm = almxfl(random_alm(lmax, 0)[0], np.exp(-((np.arange(lmax + 1) / 60) ** 2)))
    field = Grid(np.linspace(1.9, 2.3, 9), np.full(9, 30), np.full(9, 5.5), np.ones(9), 6)
    whole, own = whole_rings(field)
    values = [
        REFERENCE.rings(whole, lmax).synthesis(x[None]) for x in (alm, one_copy(engine, copied(engine, alm)))
    ]
    assert error(values[1][:, own], values[0][:, own]) < 2e-3
    assert values[1][0, 90:120].abs().max() < 2e-3 * values[0].std()
