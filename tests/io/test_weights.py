import healpy as hp
import numpy as np
import pytest
from pixell import enmap

from torchlens.errors import InputError
from torchlens.io import read_mask, read_weights, write_map
from torchlens.sphere.pixels import Healpix, pixels_of

PIXELS = Healpix(8)
IVAR = np.random.default_rng(0).uniform(1, 2, size=(3, 768)) * 100
IVAR[:, :50] = 0
VARIANCE = np.where(IVAR > 0, 1 / np.maximum(IVAR, 1), hp.UNSEEN)
COVARIANCE = ["I_STOKES", "Q_STOKES", "U_STOKES", "HITS", "II_COV", "IQ_COV", "QQ_COV", "QU_COV", "UU_COV"]


@pytest.fixture
def save(tmp_path):
    def write(maps, cards=None, **options):
        if isinstance(maps, enmap.ndmap):
            enmap.write_map(str(tmp_path / "weights.fits"), maps, extra=cards or {})
        else:
            cards = list((cards or {}).items())
            hp.write_map(tmp_path / "weights.fits", maps, overwrite=True, extra_header=cards, **options)
        return tmp_path / "weights.fits"

    return write


def sphere(degrees, variant="fejer1"):
    return enmap.zeros(*enmap.fullsky_geometry(res=np.radians(degrees), variant=variant))


def on(pixels, function):
    theta, phi = pixels.angles()
    return pixels.wrap(function(np.sin(theta) * np.cos(phi) + 0.3 * np.cos(theta)).astype(float))


@pytest.mark.parametrize(
    ("maps", "written", "options"),
    [
        (IVAR, {"cards": {"POLCCONV": "IAU"}}, {}),
        (IVAR * 1e12, {}, {"units": "K"}),
        (IVAR * 1e12, {"column_units": "1/K^2"}, {}),
        (IVAR, {"column_units": "uK"}, {"units": "uK"}),
        (IVAR * 1e6, {"column_units": "(mK_CMB)^(-2)", "column_names": ["WEI_I", "WEI_Q", "WEI_U"]}, {}),
        (IVAR[[0, 1, 1, 1, 0, 2]], {}, {}),
        (IVAR[::-1], {"column_names": ["A", "B", "C"]}, {"columns": ["C", "B", "A"]}),
        (VARIANCE, {}, {"variance": True}),
        (
            VARIANCE[[1, 2, 0, 1, 0, 1, 1, 0, 2]] * np.where(IVAR[0] > 0, 1e-12, 1),
            {"column_names": COVARIANCE, "column_units": ["K"] * 3 + [""] + ["Kcmb^2"] * 5},
            {"variance": True},
        ),
    ],
)
def test_weights_in_every_form(save, maps, written, options):
    path = save(maps, **written)
    np.testing.assert_allclose(read_weights(path, "TP", PIXELS, **options), IVAR)
    np.testing.assert_allclose(read_weights(path, "T", **options), IVAR[0])
    expected = np.where(IVAR[0] > 0, 1 / VARIANCE[1:].mean(0), 0)
    np.testing.assert_allclose(read_weights(path, "P", PIXELS, **options), expected)


@pytest.mark.parametrize(
    ("fields", "cards", "weight_of", "factors"),
    [
        ("T", {}, None, 1),
        ("TP", {}, None, [1, 0.5, 0.5]),
        ("P", {}, None, 1),
        ("P", {"TELESCOP": "act"}, None, 0.5),
        ("P", {}, "temperature", 0.5),
        ("TP", {}, "polarization", [2, 1, 1]),
    ],
)
def test_one_plane_of_weights(save, fields, cards, weight_of, factors):
    weights = read_weights(save(IVAR[0], cards), fields, PIXELS, weight_of=weight_of)
    np.testing.assert_allclose(weights, np.multiply.outer(factors, IVAR[0]))


@pytest.mark.parametrize(
    ("maps", "written", "message"),
    [
        (IVAR * 1e12, {}, "weight_units"),
        (IVAR, {"column_units": "uK"}, "unit of a map.*weight_units"),
        (VARIANCE, {"column_units": "uK^2"}, r"`\[experiment\] variance`"),
        (IVAR - 120, {}, "negative nowhere"),
        (np.ones(192), {}, "nside 8, but these are on HEALPix nside 4"),
        (IVAR, {"coord": "G"}, "Rotate"),
    ],
)
def test_wrong_weights(save, maps, written, message):
    with pytest.raises(InputError, match=f"weights.fits: .*{message}"):
        read_weights(save(maps, **written), "T", PIXELS, frame="equatorial")


def test_car_weights_on_another_cut(save):
    weights = sphere(5, "cc") + np.random.default_rng(0).uniform(50, 60, size=(37, 72))
    patch = weights[30:2:-1, 60:5:-1]
    path = save(weights[10:], {"BUNIT": "uK-2"})
    weights[:10] = 0
    read = read_weights(path, "T", pixels_of(patch))
    np.testing.assert_array_equal(read, patch)
    assert pixels_of(read) == pixels_of(patch)
    with pytest.raises(InputError, match="splits' pixels"):
        read_weights(path, "T", pixels_of(sphere(5)))


@pytest.mark.parametrize("nside", [2, 8, 32])
def test_binary_healpix_masks(save, nside):
    mask = np.random.default_rng(0).random(12 * nside**2) > 0.1
    path = save(hp.reorder(mask, r2n=True), nest=True, dtype=np.uint8)
    np.testing.assert_array_equal(read_mask(path, PIXELS), hp.ud_grade(mask.astype(float), 8) == 1)


@pytest.mark.parametrize("source", [sphere(2.5), sphere(3, "cc")[::-1, ::-1], sphere(10, "cc"), sphere(7.5)])
def test_binary_car_masks_keep_only_what_they_cover(save, source):
    source = source + (np.random.default_rng(0).random(source.shape) > 0.05)
    target = sphere(5, "cc")[:30]
    # All edges lie on multiples of a quarter of a degree.
    offsets = np.radians(np.arange(-2.375, 2.5, 0.25))
    dec, ra = target.posmap()[..., None, None]
    points = np.broadcast_arrays(np.clip(dec + offsets[:, None], -1.57, 1.57), ra + offsets)
    y, x = np.rint(source.sky2pix(np.reshape(points, (2, -1)))).astype(int)
    expected = source[y, x % source.shape[1]].reshape(*target.shape, -1).min(-1)
    np.testing.assert_array_equal(read_mask(save(source), pixels_of(target)), expected)
    assert 0.3 < expected.mean() < 0.95


@pytest.mark.parametrize(
    ("source", "target"),
    [
        (Healpix(16), Healpix(48)),
        (Healpix(64), Healpix(16)),
        (pixels_of(sphere(4)), pixels_of(sphere(1.5, "cc")[5:-5, ::-1])),
        (pixels_of(sphere(1, "cc")), pixels_of(sphere(2.5)[3:50])),
    ],
)
def test_apodised_masks_stay_smooth(save, source, target):
    def taper(height):
        return np.maximum(height, 0) ** 3 / 1.2

    mask = read_mask(save(on(source, taper)), target)
    np.testing.assert_allclose(mask, on(target, taper), atol=4e-3)
    assert not mask[on(target, lambda height: height < -0.1) > 0].any()


def test_masks_that_need_a_word(save, tmp_path):
    masks = 1.0 * (IVAR > 150)
    with pytest.raises(InputError, match=r"GAL20, GAL40, GAL60.*mask_column"):
        read_mask(path := save(masks, column_names=["GAL20", "GAL40", "GAL60"]))
    np.testing.assert_array_equal(read_mask(path, column="gal40"), masks[1])
    np.testing.assert_array_equal(read_mask(save(np.where(masks[[0, 0, 0]], 1, hp.UNSEEN))), masks[0])
    for maps, message in [
        (IVAR[0], "from 0 to 200"),
        (0 * IVAR[0], "no pixel"),
        (sphere(30) + 1, "Reproject"),
    ]:
        with pytest.raises(InputError, match=message):
            read_mask(save(maps), PIXELS)
    write_map(tmp_path / "galactic.fits", sphere(30) + 1, frame="galactic")
    with pytest.raises(InputError, match="Rotate"):
        read_mask(tmp_path / "galactic.fits", frame="equatorial")
