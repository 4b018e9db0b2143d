import ducc0
import healpy as hp
import numpy as np
import pytest
import torch
from pixell import curvedsky, enmap, wcsutils
from scipy.special import eval_legendre

from torchlens.errors import InputError
from torchlens.sphere import dot, get_engine, n_alm
from torchlens.sphere.pixels import Car, Healpix, pixels_of

LMAX = 20
ENGINE = get_engine("cpu", "ducc", "double")


def sky(*batch, lmax=LMAX, seed=0):
    rng = np.random.default_rng(seed)
    alm = rng.normal(size=(*batch, n_alm(lmax), 2)) @ [1, 1j]
    alm[..., : lmax + 1] = alm[..., : lmax + 1].real
    return alm


def full(variant, degrees=5):
    return enmap.zeros(*enmap.fullsky_geometry(res=np.radians(degrees), variant=variant))


def across_180():
    patch = full("fejer1")[8:20, 30:50].copy()
    patch.wcs.wcs.crval[0] += 180
    return patch


GEOMETRIES = {
    "cc": full("cc"),
    "fejer1": full("fejer1"),
    "north first": full("cc")[::-1],
    "eastwards": full("fejer1")[:, ::-1],
    "both reversed": full("fejer1")[20:3:-1, 60:10:-1],
    "band": full("cc")[5:22],
    "across 180": across_180(),
    "downgraded": enmap.downgrade(full("cc", 2.5), 2),
    "odd rings": enmap.zeros(*enmap.fullsky_geometry(shape=(22, 45))),
}
PIXELS = {name: pixels_of(plane) for name, plane in GEOMETRIES.items()} | {"healpix": Healpix(8)}


def at_points(alm, spin, theta, phi):
    """The field at any colatitude: past a pole the point comes down the other side."""
    theta, phi = np.broadcast_arrays(theta, phi)
    folded = np.arccos(np.cos(theta))
    loc = np.stack([folded, (phi + np.pi * (np.sin(theta) < -1e-12)) % (2 * np.pi)], -1).reshape(-1, 2)
    lmax = hp.Alm.getlmax(alm.shape[-1])
    values = ducc0.sht.synthesis_general(alm=alm, spin=spin, lmax=lmax, loc=loc, epsilon=1e-12)
    return values.reshape(-1, *theta.shape)


def iqu(sampler, alm):
    return torch.cat([sampler.synthesis(alm[:1], 0), sampler.synthesis(alm[1:], 2)])


def gappy(pixels):
    theta = np.broadcast_to(pixels.angles()[0], pixels.shape)
    return np.sin(9 * theta) > -0.3


def test_healpix_synthesis_is_healpys():
    alm = sky(3)
    maps = iqu(Healpix(8).sampler(ENGINE, LMAX, False), alm)
    np.testing.assert_allclose(maps, hp.alm2map(alm, 8), atol=1e-10)
    np.testing.assert_allclose(Healpix(8).angles(), hp.pix2ang(8, np.arange(768)), atol=1e-12)


@pytest.mark.parametrize("name", GEOMETRIES)
def test_car_synthesis_is_pixells(name):
    plane, pixels, alm = GEOMETRIES[name], PIXELS[name], sky(3)
    maps = pixels.wrap(iqu(pixels.sampler(ENGINE, LMAX, False), alm))
    np.testing.assert_allclose(
        maps, curvedsky.alm2map(alm, enmap.zeros((3, *plane.shape), plane.wcs)), atol=1e-8
    )
    assert wcsutils.equal(maps.wcs, plane.wcs)
    (dec, ra), (theta, phi) = plane.posmap(), pixels.angles()
    assert np.abs(np.pi / 2 - theta - dec).max() < 1e-12
    assert np.abs(np.exp(1j * phi) - np.exp(1j * ra)).max() < 1e-12


@pytest.mark.parametrize("name", PIXELS)
@pytest.mark.parametrize("spin", [0, 2])
@pytest.mark.parametrize("window", [False, True])
def test_kept_rings_are_those_of_the_whole_map_and_the_adjoint_is_exact(name, spin, window):
    pixels, alm = PIXELS[name], torch.from_numpy(sky(2, 1, 1 + spin // 2))
    keep = gappy(pixels)
    part = pixels.sampler(ENGINE, LMAX, window, keep)
    whole = pixels.sampler(ENGINE, LMAX, window).synthesis(alm, spin)
    maps = part.synthesis(alm, spin)
    assert np.prod(part.shape) == keep.sum() < keep.size
    np.testing.assert_allclose(maps, part.take(whole.numpy()), atol=1e-10)
    np.testing.assert_allclose(part.put(maps), whole.numpy() * keep, atol=1e-10)
    other = torch.from_numpy(np.random.default_rng(1).normal(size=maps.shape))
    np.testing.assert_allclose(dot(alm, part.adjoint(other, spin)).sum(), (maps * other).sum(), rtol=1e-11)


@pytest.mark.parametrize("name", ["cc", "fejer1", "north first", "odd rings"])
def test_area_is_an_exact_quadrature(name):
    pixels, alm = PIXELS[name], sky(1, lmax=10)
    sampler = pixels.sampler(ENGINE, 10, False)
    analysed = sampler.adjoint(sampler.synthesis(alm) * torch.from_numpy(pixels.area))
    np.testing.assert_allclose(analysed, alm, atol=1e-12)


def test_area_of_cut_and_downgraded_maps():
    np.testing.assert_allclose(PIXELS["band"].area, PIXELS["cc"].area[5:22])
    assert PIXELS["downgraded"].quadrature is None
    np.testing.assert_allclose(PIXELS["downgraded"].area[1:, 0], GEOMETRIES["downgraded"].pixsizemap()[1:, 0])


@pytest.mark.parametrize("name", ["cc", "both reversed", "downgraded", "odd rings"])
@pytest.mark.parametrize(("spin", "lmax"), [(0, 12), (2, 28), (2, 45)])
def test_car_window_is_the_mean_over_the_pixel(name, spin, lmax):
    pixels, alm = PIXELS[name], sky(1 + spin // 2, lmax=lmax)
    nodes, weights = np.polynomial.legendre.leggauss(8)
    theta, phi = (angle[..., None, None] for angle in pixels.angles())
    values = at_points(alm, spin, theta + pixels.dtheta * nodes[:, None] / 2, phi + pixels.dphi * nodes / 2)
    mean = values @ weights @ weights / 4
    for precision, error in (("double", 1e-8), ("single", 1e-5)):
        maps = pixels.sampler(get_engine("cpu", "ducc", precision), lmax, True).synthesis(alm, spin)
        np.testing.assert_allclose(maps, mean, atol=error * mean.std())


@pytest.mark.parametrize("name", ["fejer1", "band"])
@pytest.mark.parametrize("spin", [0, 2])
def test_isotropic_car_window_is_the_loss_of_power(name, spin):
    pixels, ell = PIXELS[name], 30
    modes = np.zeros((ell + 1, 1 + spin // 2, n_alm(ell)), complex)
    m = np.arange(ell + 1)
    modes[m, 0, hp.Alm.getidx(ell, ell, m)] = 1
    # A real mode with m > 0 has the power of both m and -m.
    power = [
        (pixels.sampler(ENGINE, ell, window).synthesis(modes, spin).numpy() ** 2 * pixels.area).sum()
        for window in (True, False)
    ]
    assert pixels.window(ell, spin)[ell] == pytest.approx(np.sqrt(power[0] / power[1]), abs=1e-3)


@pytest.mark.parametrize("nside", [4, 256])
def test_healpix_window_is_that_of_averaged_subpixels(nside):
    """The mean of P_l over pairs of subpixels, extrapolated in their size."""
    ell = np.array([nside, 2 * nside, 3 * nside - 1])
    # A Fibonacci lattice covers a face evenly. Two thirds of the faces are polar ones.
    lattice = (np.outer([1, 377], np.arange(610)) % 610 + 0.5) / 610
    x, y = np.indices((nside, nside)).reshape(2, -1) if nside < 32 else (lattice * nside).astype(int)
    nested = np.concatenate([hp.xyf2pix(nside, x, y, face, nest=True) for face in (0, 1, 4)])[:, None]

    def power(side):
        points = np.stack(hp.pix2vec(nside * side, nested * side**2 + np.arange(side**2), nest=True), -1)
        counts, edges = np.histogram(points @ points.mT, 50_000)
        cosines = (edges[1:] + edges[:-1])[counts > 0] / 2
        return eval_legendre(ell[:, None], cosines) @ counts[counts > 0] / counts.sum()

    expected = np.sqrt((4 * power(8) - power(4)) / 3)
    np.testing.assert_allclose(Healpix(nside).window(ell[-1])[ell], expected, atol=5e-4)


def test_healpix_window_of_polarisation_is_that_of_the_flat_wavenumber():
    ell = np.arange(48.0)
    t, p = Healpix(16).window(47, 0), Healpix(16).window(47, 2)
    # For small pixels d^l_22 is P_l with l(l+1) - 4 in place of l(l+1).
    expected = np.exp(np.interp(ell * (ell + 1) - 4, ell * (ell + 1), np.log(t)))
    np.testing.assert_allclose(p[2:], expected[2:], atol=2e-4)
    assert np.abs(p - t)[2:].min() > 4e-4
    assert not p[:2].any()


def test_healpix_sampler_applies_the_window():
    alm, pixels = sky(3), Healpix(8)
    smoothed = [hp.almxfl(one, pixels.window(LMAX, spin)) for one, spin in zip(alm, (0, 2, 2), strict=True)]
    np.testing.assert_allclose(
        iqu(pixels.sampler(ENGINE, LMAX, True), alm), hp.alm2map(smoothed, 8), atol=1e-10
    )


@pytest.mark.parametrize("name", ["cc", "band", "both reversed"])
def test_stripes_are_those_of_the_flat_fft(name):
    plane, pixels = GEOMETRIES[name], PIXELS[name]
    maps = np.random.default_rng(0).normal(size=(2, *plane.shape))
    ly, lx = enmap.laxes(plane.shape, plane.wcs)
    filtered = np.fft.ifft2(np.fft.fft2(maps) * (np.abs(ly)[:, None] >= 5.1) * (np.abs(lx) >= 7.3)).real
    whole = pixels.sampler(ENGINE, LMAX, False)
    np.testing.assert_allclose(whole.without_stripes(whole.take(maps), 7.3, 5.1), filtered, atol=1e-12)

    part = pixels.sampler(ENGINE, LMAX, False, gappy(pixels))
    raw = part.take(maps)
    clean = part.without_stripes(raw, 7.3, 5.1)
    np.testing.assert_allclose(part.without_stripes(part.take(filtered), 7.3, 5.1), clean, atol=1e-5)
    np.testing.assert_allclose((clean * raw).sum(), (clean**2).sum(), rtol=1e-12)
    assert (clean**2).sum() > 0.2 * (raw**2).sum()


def test_pixels_compare_by_value():
    assert pixels_of(torch.zeros(3, 768)) == pixels_of(np.zeros(768)) == Healpix(8) != Healpix(4)
    assert len({*PIXELS.values(), pixels_of(full("cc"))}) == len(PIXELS)
    assert pixels_of(full("cc")[3:9]) != pixels_of(full("cc")[4:10])
    assert pixels_of(full("cc")[:, 3:9]) != pixels_of(full("cc")[:, 4:10])


def test_the_act_grid_with_its_rounded_header():
    shape, wcs = enmap.band_geometry(np.radians([-63, 23]), res=np.radians(0.5 / 60), variant="cc")
    wcs.wcs.cdelt = [-0.00833333333333, 0.00833333333333]
    pixels = Car(shape, wcs)
    assert (pixels.shape, pixels.nphi, pixels.lmax) == ((10320, 43200), 43200, 21599)
    assert "Clenshaw-Curtis" in str(pixels)
    assert pixels.area.sum() * 43200 == pytest.approx(enmap.area(shape, wcs), rel=1e-6)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("ctype", ["RA---TAN", "DEC--TAN"], "only the CAR projection"),
        ("crval", [0, 20], "rotated"),
        ("pc", [[0.8, 0.6], [-0.6, 0.8]], "rotated"),
        ("cdelt", [-4.9, 5], "whole number"),
        ("cdelt", [-6, 5], "72 columns"),
        ("crpix", [1, 30], "beyond a pole"),
    ],
)
def test_maps_without_rings_are_refused(field, value, message):
    plane = full("cc")
    setattr(plane.wcs.wcs, field, value)
    with pytest.raises(InputError, match=message):
        pixels_of(plane)


def test_other_bad_input():
    sampler = Healpix(2).sampler(ENGINE, 5, False)
    for call, message in [
        (lambda: pixels_of(np.zeros((36, 72))), "pixell ndmap"),
        (lambda: Healpix(2).sampler(ENGINE, 5, False, np.zeros(48, bool)), "No pixel"),
        (lambda: Healpix(2).window(100), "too coarse"),
        (lambda: sampler.take(np.zeros(12)), "do not fit"),
        (lambda: sampler.without_stripes(torch.zeros(48), 1, 1), "only from CAR"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
