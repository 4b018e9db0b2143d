"""Backward against finite differences of forward."""

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck

from sphere.exact import AWKWARD, error, random_alm, random_maps
from torchlens import InputError, sphere
from torchlens.sphere import Grid, get_engine

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LMAX, GRID = 5, Grid.gauss_legendre(5)
# With atol = 0 the fast mode compares one random projection of the Jacobian, to this relative error.
STRICT = {"fast_mode": True, "atol": 0, "rtol": 1e-6, "nondet_tol": 1e-12}
pytestmark = pytest.mark.usefixtures("one_thread")
every_spin = pytest.mark.parametrize("spin", range(4))


def backend(engine, precision="double"):
    return {"engine": engine, "device": "cpu" if engine == "ducc" else DEVICE, "precision": precision}


def leaves(spin, size, grid=GRID, lmax=LMAX):
    """Alm, maps, and two potentials that deflect by about `size` radians."""
    phi, curl = size / lmax**2 * random_alm(lmax, 1, seed=3)
    return [
        x.requires_grad_() for x in (random_alm(lmax, spin, (2,)), random_maps(grid, spin, (2,)), phi, curl)
    ]


def deflected(spin, options, grid=GRID, lmax=LMAX):
    def operator(alm, maps, phi, curl):
        lens = sphere.deflection(grid, lmax, phi, curl, **options)
        return lens.synthesis(alm, spin), lens.adjoint(maps, spin)

    return operator


def pulled_back(operator, inputs):
    """The gradient in every input of one fixed linear function of the outputs."""
    outputs, random = operator(*inputs), torch.manual_seed(5)
    kinds = [torch.complex64 if out.is_complex() else torch.float32 for out in outputs]
    grads = [
        torch.randn(o.shape, dtype=k, generator=random).to(o) for o, k in zip(outputs, kinds, strict=True)
    ]
    return torch.autograd.grad(outputs, inputs, grads)


@every_spin
@pytest.mark.parametrize("engine", ["ducc", "harmonics"])
def test_rings(engine, spin):
    rings = sphere.rings(GRID, LMAX, weighted=spin > 1, **backend(engine))

    def operator(alm, maps):
        without_curl = rings.adjoint(maps, spin, curl=False)
        return (
            rings.synthesis(alm, spin),
            rings.adjoint(maps, spin),
            without_curl,
            rings.gradient(alm, maps, spin),
        )

    assert gradcheck(operator, leaves(spin, 0)[:2], **STRICT | {"atol": 1e-14})


@every_spin
@pytest.mark.parametrize(("engine", "size"), [("ducc", 0), ("ducc", 1e-3), ("ducc", 1), ("harmonics", 0.03)])
def test_deflections_of_any_size(engine, size, spin):
    operator = deflected(spin, backend(engine), AWKWARD)
    assert gradcheck(operator, leaves(spin, size, AWKWARD), **STRICT | {"atol": 1e-14})


def test_every_entry_of_the_jacobian():
    """Among them the imaginary parts at m = 0, and l < spin."""
    grid = AWKWARD.select(np.array([1, 4]))
    alm, maps, phi, curl = leaves(2, 0.3, grid, 4)
    assert gradcheck(deflected(2, backend("ducc"), grid, 4), (alm[0], maps[0], phi, curl), atol=1e-7, rtol=0)


def test_the_triton_engine():
    rings, lens = sphere.rings(GRID, LMAX, **backend("triton")), deflected(2, backend("triton"))
    inputs = [x.detach() for x in leaves(2, 0.1)]

    def loss(scales):
        """One direction in every input, since the emulator is slow."""
        field, back = lens(*(x * scale for x, scale in zip(inputs, scales, strict=True)))
        return (rings.adjoint(field, 2) * back).real.sum()

    scales = torch.ones(4, dtype=torch.float64, requires_grad=True)
    assert gradcheck(loss, scales, check_undefined_grad=False, **STRICT)


@pytest.mark.parametrize("spin", [0, 3])
def test_triton_has_the_same_jacobian(spin):
    inputs = leaves(spin, 0.3)
    found, expected = (pulled_back(deflected(spin, backend(name)), inputs) for name in ("triton", "ducc"))
    assert max(map(error, found, expected)) < 1e-9


@every_spin
def test_single_precision_has_the_same_jacobian(spin):
    grid, lmax = Grid.gauss_legendre(40, thinned=True), 32
    inputs = leaves(spin, 0.03, grid, lmax)
    found, expected = (
        pulled_back(deflected(spin, backend("ducc", precision), grid, lmax), inputs)
        for precision in ("single", "double")
    )
    assert max(map(error, found, expected)) < 3e-5


@pytest.mark.parametrize(("spin", "size"), [(0, 0), (2, 0), (1, 0.5), (3, 0.5)])
def test_second_derivatives(spin, size):
    torch.manual_seed(0)
    assert gradgradcheck(deflected(spin, backend("ducc")), leaves(spin, size), **STRICT | {"atol": 1e-10})


def test_only_what_needs_a_graph_gets_one():
    alm, maps, phi, _ = leaves(2, 0.01)
    fixed, free = (sphere.deflection(GRID, LMAX, potential) for potential in (phi.detach(), phi))
    assert fixed.displacement is None and not fixed.synthesis(alm.detach(), 2).requires_grad
    assert fixed.synthesis(alm, 2).requires_grad and free.adjoint(maps.detach().numpy(), 2).requires_grad
    assert free.gradient(alm.detach(), maps.detach(), 2).requires_grad
    with torch.no_grad():
        results = free.synthesis(alm, 2), free.adjoint(maps, 2, curl=False), free.gradient(alm, maps, 2)
    assert not any(result.requires_grad for result in results)
    assert not get_engine().tensor(maps).requires_grad


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_forward_mode_is_refused():
    alm = random_alm(LMAX, 0)
    with forward_ad.dual_level(), pytest.raises(InputError, match="forward-mode"):
        sphere.rings(GRID, LMAX).synthesis(forward_ad.make_dual(alm, alm))


def test_the_alm_helpers():
    def helpers(alm, curve):
        longer = sphere.resize(sphere.almxfl(alm, curve), LMAX + 2)
        return sphere.spectrum(longer), sphere.dot(alm, sphere.resize(longer, LMAX))

    curve = torch.arange(1, LMAX + 2, dtype=torch.float64).requires_grad_()
    assert gradcheck(helpers, (leaves(2, 0)[0], curve), **STRICT)


def test_autocast_leaves_the_precision_alone():
    rings, maps = sphere.rings(GRID, LMAX, engine="harmonics"), random_maps(GRID, 0)
    with torch.autocast(DEVICE):
        found = rings.synthesis(rings.adjoint(maps))
    assert error(found, rings.synthesis(rings.adjoint(maps))) == 0
