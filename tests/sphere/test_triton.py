"""The triton engine against ducc0 in double precision: on the card if there is one, else in the emulator."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch

from torchlens.errors import InputError, ResourceError
from torchlens.sphere import Grid, almxfl, dot, get_engine, n_alm
from torchlens.sphere.engines import triton as module
from torchlens.sphere.transform import n_components
from torchlens_kernels import points

CARD = torch.cuda.is_available()
DEVICE = torch.device("cuda" if CARD else "cpu")
TOLERANCE = {"single": 2e-5, "double": 1e-9}
LMAX = 13


def grid_of(theta, nphi, phi0):
    theta, nphi, phi0 = (np.array(values) for values in np.broadcast_arrays(theta, nphi, phi0))
    return Grid(theta, nphi, phi0, np.linspace(0.5, 1.5, theta.size))


RANDOM = np.random.default_rng(0)
GRIDS = {
    "gauss": Grid.gauss_legendre(LMAX),
    "aliased healpix": Grid.healpix(3),
    "healpix": Grid.healpix(17),
    "car with poles": grid_of(np.linspace(np.pi, 0, 19), 36, -np.pi),
    "shuffled band": Grid.healpix(8).select(RANDOM.permutation(np.arange(9, 27))),
    "ragged": grid_of(
        [0.3, 0.3, 0.3, np.pi - 0.3, 2.9, np.pi / 2], [1, 31, 31, 2, 7, 40], RANDOM.normal(size=6)
    ),
    "one ring": grid_of([2.0], 5, 9.0),
}
CASES = [(name, (2 * index) % 5 % 4, 1 + index % 3) for index, name in enumerate(GRIDS)]
CASES += [("car with poles", spin, 2) for spin in (0, 2, 3)]


@pytest.fixture(autouse=True)
def poisoned_memory():
    """Fills `torch.empty` with NaN, so that an output left unwritten fails."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(params=TOLERANCE)
def engine(request):
    return get_engine(DEVICE, "triton", request.param)


def reference():
    return get_engine("cpu", "ducc", "double")


def inputs(grid, lmax, spin, batch, step=0.3):
    """Alm, maps and a displacement that both precisions hold exactly."""
    random, shape = torch.Generator().manual_seed(spin), (batch, n_components(spin))
    return (
        torch.randn(*shape, n_alm(lmax), generator=random, dtype=torch.complex64),
        torch.randn(*shape, grid.npix, generator=random),
        torch.randn(2, grid.npix, generator=random) * step,
    )


def error(found, true):
    assert found.device.type == DEVICE.type and found.shape == true.shape
    return float((found.cpu() - true).norm() / true.norm())


def assert_matches(engine, make, alm, maps, spin, curl=True):
    ours, true, tolerance = make(engine), make(reference()), TOLERANCE[engine.precision]
    synthesised, adjoint = ours.synthesis(alm, spin), ours.adjoint(maps, spin, curl)
    assert error(synthesised, true.synthesis(alm, spin)) < tolerance
    assert error(adjoint, true.adjoint(maps, spin, curl)) < tolerance
    gap = (synthesised.cpu().double() * maps).sum() - dot(adjoint.cpu().cdouble(), alm.cdouble()).sum()
    assert abs(gap) < 20 * torch.finfo(engine.real).eps * synthesised.double().norm().cpu() * np.log2(
        alm.numel()
    )
    return ours, true


@pytest.mark.parametrize(("name", "spin", "batch"), CASES)
def test_rings(engine, name, spin, batch):
    alm, maps, _ = inputs(GRIDS[name], LMAX, spin, batch)
    assert_matches(engine, lambda e: e.rings(GRIDS[name], LMAX, weighted=batch != 2), alm, maps, spin)


@pytest.mark.parametrize(("name", "spin", "batch"), CASES)
def test_deflection_and_its_gradient(engine, name, spin, batch):
    alm, maps, step = inputs(GRIDS[name], LMAX, spin, batch)
    ours, true = assert_matches(engine, lambda e: e.displaced(GRIDS[name], LMAX, step), alm, maps, spin)
    assert error(ours.gradient(alm, maps, spin), true.gradient(alm, maps, spin)) < TOLERANCE[engine.precision]


@pytest.mark.parametrize(("spin", "batch"), [(1, 2), (2, 1), (3, 2)])
def test_fields_without_curl(engine, spin, batch):
    alm, maps, _ = inputs(GRIDS["ragged"], LMAX, spin, batch)
    alm[:, 1] = 0
    assert_matches(engine, lambda e: e.rings(GRIDS["ragged"], LMAX), alm, maps, spin, curl=False)


def test_gradient_on_rings_reaches_spin_4(engine):
    alm, maps, _ = inputs(GRIDS["car with poles"], LMAX, 3, 1)
    found, true = (
        e.rings(GRIDS["car with poles"], LMAX).gradient(alm, maps, 3) for e in (engine, reference())
    )
    assert error(found, true) < TOLERANCE[engine.precision]


def test_analysis_inverts_synthesis_on_a_thinned_grid(engine):
    lmax = 150
    grid = engine.lensing_grid(lmax)
    assert np.unique(grid.nphi).size > 1
    alm = almxfl(inputs(grid, lmax, 2, 1)[0], 1.0 * (np.arange(lmax + 1) >= 2))
    alm[..., : lmax + 1].imag.zero_()
    found = engine.rings(grid, lmax, weighted=True).adjoint(engine.rings(grid, lmax).synthesis(alm, 2), 2)
    assert error(found, alm) < TOLERANCE[engine.precision]


def test_points_that_land_on_or_cross_a_pole(engine):
    grid = grid_of([0.25, np.pi - 0.25], 8, 0.1)
    south = torch.tensor([0.25, 0.25 + 1e-7, 0.25 - 1e-7, 0.5, 0.0, 1e-20, 3.0, 7.0])
    step = torch.stack([torch.cat([-south, south]), torch.zeros(16)])
    step[1, [1, 9]] = 1e-7
    alm, maps, _ = inputs(grid, LMAX, 2, 1)
    # Along a meridian the field continues through the pole, where ducc0's own angles are singular.
    circle = np.concatenate([0.25 - south.numpy(), np.pi - 0.25 + south.double().numpy()])
    theta, turned = np.arccos(np.cos(circle)), np.sin(circle) < 0
    moved = grid_of(theta, 1, grid.angles()[1] + np.pi * turned)
    ours, true = engine.displaced(grid, LMAX, step), reference().rings(moved, LMAX)
    kept = (step[1] == 0).numpy()
    assert (
        error(ours.synthesis(alm, 2)[..., kept], true.synthesis(alm, 2)[..., kept])
        < TOLERANCE[engine.precision]
    )
    assert error(ours.synthesis(alm, 2), true.synthesis(alm, 2)) < 2e-5
    gradient = true.gradient(alm, maps, 2) * torch.tensor(np.where(turned, -1, 1))
    assert error(ours.gradient(alm, maps, 2), gradient) < 2e-5


def test_no_displacement_is_the_ring_transform_at_the_poles_too(engine):
    grid = GRIDS["car with poles"]
    alm, _, step = inputs(grid, LMAX, 1, 1, step=0)
    found = engine.displaced(grid, LMAX, step).synthesis(alm, 1)
    assert error(found, reference().rings(grid, LMAX).synthesis(alm, 1)) < TOLERANCE[engine.precision]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_nan_displacement_spoils_only_its_pixel(engine):
    alm, _, step = inputs(GRIDS["gauss"], LMAX, 0, 1)
    step[0, 5], step[1, 9] = torch.nan, torch.inf
    found = engine.displaced(GRIDS["gauss"], LMAX, step).synthesis(alm)
    assert found[0, 0].isnan().nonzero().ravel().tolist() == [5, 9]


@pytest.mark.parametrize("spin", [0, 2])
def test_at_the_largest_size_that_this_machine_can_run(engine, spin):
    lmax = 4500 if CARD else 47
    grid = engine.lensing_grid(lmax)
    alm, maps, step = inputs(grid, lmax, spin, 2, step=3 / lmax)
    assert_matches(engine, lambda e: e.rings(grid, lmax), alm, maps, spin)
    ours, true = assert_matches(engine, lambda e: e.displaced(grid, lmax, step), alm, maps, spin)
    red = almxfl(alm, 1 / (np.arange(lmax + 1) + 10))
    found, expected = ours.gradient(red, maps, spin), true.gradient(red, maps, spin)
    for pixels in (slice(None), slice(int(grid.ringstart[3]))):
        assert (
            error(found[:, pixels], expected[:, pixels]) < {"single": 1e-4, "double": 1e-8}[engine.precision]
        )
    healpix = Grid.healpix(2048 if CARD else 16)
    alm, maps, _ = inputs(healpix, lmax, spin, 1)
    assert_matches(engine, lambda e: e.rings(healpix, lmax), alm, maps, spin)


@pytest.mark.parametrize(("spin", "batch"), [(2, 2), (0, 1)])
def test_the_smallest_band_limit_under_large_displacements(engine, spin, batch):
    grid = GRIDS["ragged"]
    alm, maps, step = inputs(grid, 4, spin, batch, step=1)
    assert_matches(engine, lambda e: e.rings(grid, 4), alm, maps, spin)
    alm[:, 1:] = 0
    assert_matches(engine, lambda e: e.displaced(grid, 4, step), alm, maps, spin, curl=False)


def test_a_wrong_kernel_fails_the_first_use(monkeypatch):
    spectrum = points.Window.spectrum
    monkeypatch.setattr(points.Window, "spectrum", lambda *arguments: 1.001 * spectrum(*arguments))
    with pytest.raises(ResourceError, match="differs from ducc0"):
        module.TritonEngine(DEVICE, "single")


def test_a_machine_without_a_compiler_gets_a_remedy(monkeypatch):
    monkeypatch.setattr(points, "launch", Mock(side_effect=RuntimeError("Failed to find C compiler.")))
    with pytest.raises(ResourceError, match=r"Failed to find C compiler.*set CC"):
        module.TritonEngine(DEVICE, "single")


def test_the_cpu_is_refused_outside_the_interpreter(monkeypatch):
    monkeypatch.setattr(module, "INTERPRETED", False)
    with pytest.raises(InputError, match="CUDA card"):
        module.TritonEngine(torch.device("cpu"), "single")


def test_bad_sizes_are_refused(engine):
    with pytest.raises(InputError, match="lmax up to"):
        engine.rings(GRIDS["gauss"], module.MAX_LMAX + 1)
    with pytest.raises(InputError, match="displacement needs shape"):
        engine.displaced(GRIDS["gauss"], LMAX, torch.zeros(2, 3))


@pytest.mark.parametrize(("free", "sizes"), [(100, [4, 2, 1]), (3, [2, 2, 2, 1]), (0, [1] * 7)])
def test_batches_fit_the_free_memory(engine, monkeypatch, free, sizes):
    monkeypatch.setattr(module, "free_memory", lambda _: free * module.GIB)
    assert [len(range(7)[part]) for part in engine.batches(7, module.GIB // 2)] == sizes


def test_tables_keep_to_their_budget():
    tables = module.Tables(budget=100)
    first = tables.get("first", lambda: [torch.zeros(10)])
    tables.get("second", lambda: [torch.zeros(10)])
    assert tables.get("first", list) is first
    tables.get("third", lambda: [torch.zeros(10)])
    assert list(tables.kept) == ["first", "third"] and tables.nbytes == 80


def test_an_h100_keeps_the_tables_of_a_run_from_sky_to_sky():
    tables = module.Tables(int(module.TABLE_SHARE * 78 * module.GIB))
    make = Mock(return_value=[torch.empty(2 * module.GIB, dtype=torch.uint8, device="meta")])
    for key in [*range(10), *range(10)]:
        tables.get(key, make)
    assert make.call_count == 10


def test_released_tables_are_built_again(engine):
    alm, _, _ = inputs(GRIDS["gauss"], LMAX, 2, 1)
    rings = engine.rings(GRIDS["gauss"], LMAX)
    before = rings.synthesis(alm, 2)
    engine.release()
    assert engine.tables.nbytes == 0
    assert torch.equal(rings.synthesis(alm, 2), before)


def test_numpy_integers_serve_as_spin_and_lmax():
    engine, grid = module.TritonEngine(DEVICE, "single"), GRIDS["ragged"]
    alm, maps, step = inputs(grid, 5, 2, 1)
    for kind in (np.int64, np.int32, int):  # the last finds the tables that the first left
        assert_matches(engine, lambda e, kind=kind: e.rings(grid, kind(5)), alm, maps, kind(2))
        assert_matches(engine, lambda e, kind=kind: e.displaced(grid, kind(5), step), alm, maps, kind(2))


def test_workspace_covers_a_deflection(engine):
    lmax = 2000 if CARD else 31
    engine.tables.kept.clear()
    grid = engine.lensing_grid(lmax)
    alm, _, step = (values.to(DEVICE) for values in inputs(grid, lmax, 2, 2))
    alm = engine.tensor(alm, complex=True)
    if CARD:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    workspace = engine.workspace(grid, lmax)
    transform = engine.displaced(grid, lmax, step)
    maps = transform.synthesis(alm, 2)
    held = module.held_bytes(transform.points) + engine.tables.nbytes
    used = torch.cuda.max_memory_allocated() - before - maps.nbytes if CARD else held
    assert used < workspace
    assert engine.workspace(grid, lmax) < workspace  # the tables are not asked for twice
