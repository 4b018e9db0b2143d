"""The ducc and harmonics engines against the reference, ducc in double precision."""

import tracemalloc
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sphere.exact import AWKWARD, error, random_alm, random_maps
from torchlens.errors import ResourceError
from torchlens.sphere import Grid, almxfl, dot, get_engine, rings

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
REFERENCE = get_engine("cpu", "ducc", "double")
SINGLE = get_engine("cpu", "ducc", "single")
TOLERANCE = {"single": 1e-5, "double": 1e-10}
OTHERS = [("cpu", "ducc", "single"), (DEVICE, "harmonics", "single"), (DEVICE, "harmonics", "double")]
GRIDS = {
    "gauss": Grid.gauss_legendre(50),
    "thinned": Grid.gauss_legendre(64, thinned=True),
    "coarse": Grid.gauss_legendre(20),
    "healpix": Grid.healpix(6),
    "cap": Grid.healpix(64).select(np.arange(3)),
    "awkward": AWKWARD,
}
every_spin = pytest.mark.parametrize("spin", range(4))


def assert_same(transform, reference, spin):
    alm, maps = random_alm(reference.lmax, spin, (2,)), random_maps(reference.grid, spin, (2,))
    engine = transform.engine
    own_alm, own_maps = engine.tensor(alm.clone(), complex=True), engine.tensor(maps.clone())
    for found, expected in [
        (transform.synthesis(own_alm, spin), reference.synthesis(alm, spin)),
        (transform.adjoint(own_maps, spin), reference.adjoint(maps, spin)),
        (transform.gradient(own_alm, own_maps, spin), reference.gradient(alm, maps, spin)),
    ]:
        assert (found.device, found.real.dtype) == (engine.device, engine.real)
        assert error(found, expected) < TOLERANCE[engine.precision]
    assert error(own_alm, alm) == error(own_maps, maps) == 0


def displaced(engine, grid, lmax, size):
    return engine.displaced(grid, lmax, engine.tensor((size * random_maps(grid, 1, seed=2)).float()))


@every_spin
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("grid", ["gauss", "coarse", "healpix"])
@pytest.mark.parametrize("choice", OTHERS, ids="-".join)
def test_rings_match_the_reference(choice, grid, weighted, spin):
    pair = [engine.rings(GRIDS[grid], 45, weighted) for engine in (get_engine(*choice), REFERENCE)]
    assert_same(*pair, spin)


@pytest.mark.parametrize("spin", [0, 2])
@pytest.mark.parametrize("choice", OTHERS, ids="-".join)
def test_deflection_by_a_potential_matches_the_reference(choice, spin):
    potentials = (1e-5 * random_alm(30, 1)).to(torch.complex64)
    pair = [
        engine.deflection(GRIDS["gauss"], 45, *engine.tensor(potentials, complex=True))
        for engine in (get_engine(*choice), REFERENCE)
    ]
    assert_same(*pair, spin)


@every_spin
@pytest.mark.parametrize(
    ("grid", "lmax", "size"),
    [
        ("thinned", 64, 0.01),
        ("healpix", 4, 1.0),
        ("healpix", 129, 2.0),
        ("awkward", 100, 0.0),
        ("awkward", 100, 1e-4),
        ("cap", 320, 1e-3),  # few bands, and those without the high orders
    ],
)
def test_planned_deflection_matches_the_reference(grid, lmax, size, spin):
    assert_same(*(displaced(engine, GRIDS[grid], lmax, size) for engine in (SINGLE, REFERENCE)), spin)


@pytest.mark.parametrize("slope", [0, -2])
@pytest.mark.parametrize(("grid", "lmax"), [("healpix", 4), ("thinned", 65), ("awkward", 200)])
def test_planned_deflection_without_curl_matches_the_reference(grid, lmax, slope):
    planned, reference = (displaced(engine, GRIDS[grid], lmax, 1e-3) for engine in (SINGLE, REFERENCE))
    colour = np.outer([1, 0], np.arange(1.0, lmax + 2) ** slope)
    alm, maps = almxfl(random_alm(lmax, 2), colour), random_maps(GRIDS[grid], 2)
    assert error(planned.synthesis(alm, 2), reference.synthesis(alm, 2)) < 1e-5
    assert error(planned.gradient(alm, maps, 2), reference.gradient(alm, maps, 2)) < 1e-5
    found = planned._adjoint(maps.float()[None], 2, curl=False)[0]
    assert error(almxfl(found, colour[0]), almxfl(reference.adjoint(maps, 2), colour)) < 1e-5


@pytest.mark.parametrize("spin", [0, 2])
def test_planned_gradient_of_a_red_field_is_accurate_on_the_poles(spin):
    poles, lmax = AWKWARD.select(np.array([1, 2])), 300
    alm, maps = almxfl(random_alm(lmax, spin), 1 / np.arange(1.0, lmax + 2) ** 2), random_maps(poles, spin)
    pair = [displaced(engine, poles, lmax, 0.0).gradient(alm, maps, spin) for engine in (SINGLE, REFERENCE)]
    assert error(*pair) < 1e-4


@pytest.mark.parametrize("size", [None, 0.01, 2.0], ids=["rings", "lensed", "scrambled"])
@pytest.mark.parametrize("choice", [("cpu", "ducc", "double"), *OTHERS], ids="-".join)
@given(
    lmax=st.integers(4, 24),
    spin=st.integers(0, 3),
    grid=st.sampled_from(list(GRIDS)),
    seed=st.integers(0, 99),
)
def test_adjoint_identity(choice, size, lmax, spin, grid, seed):
    engine, grid = get_engine(*choice), GRIDS[grid]
    transform = engine.rings(grid, lmax, True) if size is None else displaced(engine, grid, lmax, size)
    alm, maps = random_alm(lmax, spin, seed=seed), random_maps(grid, spin, seed=seed + 100)
    forward, backward = transform.synthesis(alm, spin).cpu(), transform.adjoint(maps, spin).cpu()
    mismatch = abs((forward * maps).sum() - dot(alm, backward).sum()) / forward.norm()
    assert mismatch < {"single": 2e-6, "double": 1e-13}[engine.precision]


def test_planned_deflection_does_not_depend_on_the_threads(monkeypatch):
    grid, results = Grid.gauss_legendre(300), []
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        transform = displaced(SINGLE, grid, 150, 0.02)
        results.append(transform.adjoint(transform.synthesis(random_alm(150, 2), 2), 2))
    assert torch.equal(*results)
    reference = displaced(REFERENCE, grid, 150, 0.02)
    assert error(results[0], reference.adjoint(reference.synthesis(random_alm(150, 2), 2), 2)) < 1e-5


def test_workspace_counts_what_a_planned_deflection_allocates(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    grid, lmax = SINGLE.lensing_grid(460), 400
    alm, maps = random_alm(lmax, 2), random_maps(grid, 2)
    displaced(SINGLE, AWKWARD, lmax, 0.0).gradient(alm, random_maps(AWKWARD, 2), 2)  # compiles
    tracemalloc.start()
    output = displaced(SINGLE, grid, lmax, 1e-3).gradient(alm, maps, 2)
    peak = tracemalloc.get_traced_memory()[1] - output.nbytes
    tracemalloc.stop()
    assert peak <= SINGLE.workspace(grid, lmax) < 1.3 * peak


def test_harmonics_lenses_on_a_grid_of_its_library():
    engine = get_engine(DEVICE, "harmonics")
    assert type(engine.rings(engine.lensing_grid(100), 90).scalar).__module__.startswith("torch_harmonics")


def test_harmonics_refuses_sizes_that_it_gets_wrong():
    with pytest.raises(ResourceError, match=r"underflows above 1900.*'triton'.*'ducc'"):
        rings(Grid.gauss_legendre(1901), 1901, device=DEVICE, engine="harmonics")


def test_harmonics_refuses_a_table_that_does_not_fit(monkeypatch):
    monkeypatch.setattr("torchlens.sphere.memory.free_memory", lambda device: 2**30)
    with pytest.raises(ResourceError, match=r"table needs about 4\.0 GiB.*'triton'.*'ducc'"):
        rings(Grid.gauss_legendre(1024), 1024, device=DEVICE, engine="harmonics")


def test_harmonics_keeps_only_recent_tables():
    def table(lmax):
        return rings(GRIDS["gauss"], lmax, device=DEVICE, engine="harmonics").scalar

    first = weakref.ref(table(4))
    assert table(4) is first()
    for lmax in range(5, 10):
        table(lmax)
    assert first() is None
