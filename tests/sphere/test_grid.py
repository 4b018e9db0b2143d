import healpy as hp
import numpy as np
import pytest

from sphere.exact import error, random_alm
from torchlens.errors import InputError
from torchlens.sphere import Grid, rings
from torchlens.sphere.alm import degrees


@pytest.mark.parametrize("spin", range(4))
@pytest.mark.parametrize(("lmax", "thinned"), [(4, False), (37, False), (37, True), (256, True)])
def test_gauss_legendre_analysis_inverts_synthesis(lmax, thinned, spin):
    grid, alm = Grid.gauss_legendre(lmax, thinned), random_alm(lmax, spin)
    maps = rings(grid, lmax, engine="ducc", precision="double").synthesis(alm, spin)
    found = rings(grid, lmax, weighted=True, engine="ducc", precision="double").adjoint(maps, spin)
    alm[:, : lmax + 1].imag.zero_()
    assert error(found, alm * (degrees(lmax, alm.device) >= spin)) < 1e-11


def test_thinning_saves_pixels():
    assert Grid.gauss_legendre(1000, thinned=True).npix < 0.85 * Grid.gauss_legendre(1000).npix


@pytest.mark.parametrize("nside", [1, 3, 8])
def test_healpix_is_in_ring_order(nside):
    grid = Grid.healpix(nside)
    np.testing.assert_allclose(grid.angles(), hp.pix2ang(nside, np.arange(12 * nside**2)), atol=1e-14)
    assert grid.weights @ grid.nphi == pytest.approx(4 * np.pi)


def test_select_keeps_the_pixels_of_its_rings():
    grid = Grid.healpix(4)
    keep = grid.theta > 1
    expected = np.array(grid.angles())[:, np.repeat(keep, grid.nphi)]
    np.testing.assert_array_equal(grid.select(keep).angles(), expected)


@pytest.mark.parametrize("make", [Grid.healpix, Grid.gauss_legendre])
def test_size_zero_is_refused(make):
    with pytest.raises(InputError, match="not 0"):
        make(0)
