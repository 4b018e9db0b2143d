import gzip
import shutil
import tracemalloc

import healpy as hp
import numpy as np
import pytest
import torch
from astropy.io import fits
from pixell import curvedsky, enmap

from torchlens.errors import InputError
from torchlens.io import formats, read_mask, read_potential, read_split, read_splits, write_alm, write_map
from torchlens.sphere import get_engine
from torchlens.sphere.pixels import Healpix, pixels_of

LMAX, NSIDE = 12, 16
ELL, M = hp.Alm.getlm(LMAX)
ALM = np.random.default_rng(0).normal(size=(3, ELL.size, 2)) @ [1, 1j]
ALM = np.where(M == 0, ALM.real, ALM) * (ELL >= 2)
IQU = hp.alm2map(ALM, NSIDE)
FLIP_U = np.array([1, 1, -1])
STOKES = {"CTYPE3": "STOKES", "CRPIX3": 1.0, "CRVAL3": 1.0, "CDELT3": 1.0}
PLANCK = [
    "I_STOKES",
    "Q_STOKES",
    "U_STOKES",
    "HITS",
    "II_COV",
    "IQ_COV",
    "IU_COV",
    "QQ_COV",
    "QU_COV",
    "UU_COV",
]


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "CHUNK", 2500)
    return tmp_path / "split.fits"


def healpix(path, maps=IQU, cards=None, **options):
    hp.write_map(path, maps, extra_header=list((cards or {}).items()), **{"dtype": np.float64} | options)
    return path


def car(variant="fejer1"):
    return curvedsky.alm2map(
        ALM, enmap.zeros(*enmap.fullsky_geometry(shape=(30, 60), dims=(3,), variant=variant))
    )


def saved(path, maps, cards):
    enmap.write_map(str(path), maps, extra=cards)
    return path


@pytest.mark.parametrize(
    ("maps", "options"),
    [
        (IQU, {}),
        (IQU, {"dtype": np.float32, "fits_IDL": False}),
        (hp.reorder(IQU, r2n=True), {"nest": True}),
        (hp.reorder(IQU, r2n=True), {"nest": True, "partial": True}),
        (IQU * FLIP_U[:, None], {"cards": {"POLCCONV": "IAU"}}),
        (IQU * 1e-6, {"column_units": "K_CMB"}),
        (IQU * 1e-6, {"column_units": ["Kcmb", "", ""]}),
        (IQU * 1e-3, {"column_units": "mK, thermodynamic"}),
        (IQU, {"column_units": "muK", "column_names": ["Temperature", "Q-POLARISATION", "U-Polarization"]}),
        (IQU[::-1], {"column_names": ["StokesU", "q", "T"]}),
        ([*IQU, *np.ones((7, IQU.shape[1]))], {"column_names": PLANCK}),
        ([*IQU, *np.ones((7, IQU.shape[1]))], {}),
        ([*IQU, *np.ones((2, IQU.shape[1]))], {"column_names": [*PLANCK[:3], "TMASK", "I_STOKES_INP"]}),
    ],
)
@pytest.mark.parametrize("suffix", [".fits", ".fits.gz"])
def test_one_sky_in_every_healpix_form(path, maps, options, suffix):
    path = healpix(path.with_suffix(suffix), maps, **options)
    for fields, rows in (("TP", slice(3)), ("t", slice(1)), ("P", slice(1, 3))):
        split = read_split(path, fields)
        np.testing.assert_allclose(split.values, IQU[rows], rtol=1e-7)
    assert split.values.dtype == options.get("dtype", np.float64)
    assert (split.pixels, split.units_stated) == (Healpix(NSIDE), "column_units" in options)


@pytest.mark.parametrize("partial", [False, True])
def test_bad_pixels_are_nan(path, partial):
    maps, expected = IQU.copy(), IQU.copy()
    maps[:, 100:2000] = hp.UNSEEN
    maps[1, :6] = np.nan, np.inf, hp.UNSEEN * 1.00001, -hp.UNSEEN, hp.UNSEEN * 1e-6, -999
    expected[:, 100:2000] = expected[1, :6] = np.nan
    healpix(path, maps, {"BAD_DATA": -999}, partial=partial, dtype=np.float32)
    np.testing.assert_allclose(read_split(path, "TP").values, expected, rtol=1e-7)


@pytest.mark.parametrize("variant", ["cc", "fejer1"])
@pytest.mark.parametrize("steps", [(1, 1), (1, -1), (-1, 1), (-1, -1), "latitude first"])
def test_one_sky_in_every_car_axis_order(path, variant, steps):
    maps = car(variant)
    if steps == "latitude first":
        maps = enmap.ndmap(np.asarray(maps).swapaxes(1, 2), maps.wcs.swapaxes(0, 1))
    else:
        maps = maps[:, :: steps[0], :: steps[1]]
    split = read_split(saved(path, maps, {"POLCCONV": "COSMO"}), "TP")
    assert pixels_of(split.values) == split.pixels and split.frame == "equatorial"
    sampler = split.pixels.sampler(get_engine("cpu", "ducc", "double"), LMAX, False)
    weighted = sampler.take(split.values * split.pixels.area)
    alm = torch.cat([sampler.adjoint(weighted[:1], 0), sampler.adjoint(weighted[1:], 2)])
    np.testing.assert_allclose(alm, ALM, atol=1e-9)


@pytest.mark.parametrize(
    ("cards", "options"),
    [
        (STOKES | {"POLCCONV": "IAU"}, {}),
        (STOKES | {"POLCCONV": "IAU"}, {"polarization": "IAU"}),
        ({"POLCONV": "iau"}, {}),
        (STOKES, {}),
        ({}, {"polarization": "iau"}),
    ],
)
def test_u_of_an_iau_car_map_is_flipped_once(path, cards, options):
    saved(path, car() * FLIP_U[:, None, None] * 1e-3, cards | {"BUNIT": "mK"})
    split = read_split(path, "P", **options)
    np.testing.assert_allclose(split.values, car()[1:], atol=1e-12)
    assert "IAU, U flipped" in split.description


def test_an_unlabelled_car_map_needs_a_convention_only_for_polarisation(path):
    np.testing.assert_array_equal(read_split(saved(path, car(), {}), "T").values, car()[:1])
    with pytest.raises(InputError, match=r"split.fits: .*POLCCONV.*`\[data\] polarization`"):
        read_split(path, "P")


@pytest.mark.parametrize("shape", [(4,), (2, 3)])
def test_a_stack_of_car_maps_needs_columns(path, shape):
    stack = enmap.ndmap(np.random.default_rng(0).normal(size=(*shape, 30, 60)), car().wcs)
    with pytest.raises(InputError, match="columns"):
        read_split(saved(path, stack, {}), "T")
    np.testing.assert_array_equal(read_split(path, "T", columns=[3]).values[0], stack.reshape(-1, 30, 60)[3])


def test_alm_files(path):
    hp.write_alm(path, list(ALM))
    np.save(path.with_suffix(".npy"), ALM)
    for file in (path, path.with_suffix(".npy")):
        split = read_split(file, "TP")
        assert split.pixels is None and not split.units_stated
        np.testing.assert_array_equal(split.values, ALM)
        cut = read_split(file, "P", lmax=7, units="mK", precision="single").values
        assert cut.dtype == np.complex64
        np.testing.assert_allclose(cut, 1e3 * ALM[1:, ELL <= 7], rtol=1e-6)
        with pytest.raises(InputError, match="end at l = 12"):
            read_split(file, "T", lmax=13)
    with pytest.raises(InputError, match="mixed for good"):
        read_split(path, "P", polarization="iau")
    hp.write_alm(path, ALM[0], mmax=5, overwrite=True)
    np.testing.assert_array_equal(read_split(path, "T").values[0], ALM[0] * (M <= 5))


def test_npy_maps_are_ring(path):
    np.save(path.with_suffix(".npy"), IQU[1:].astype(">f4"))
    np.testing.assert_array_equal(read_split(path.with_suffix(".npy"), "P").values, IQU[1:].astype("f4"))


@pytest.mark.parametrize(("write", "values"), [(write_alm, ALM), (write_map, IQU), (write_map, car())])
@pytest.mark.parametrize(("fields", "rows"), [("T", slice(1)), ("P", slice(1, 3)), ("TP", slice(3))])
def test_our_files_say_everything(path, write, values, fields, rows):
    write(path, values[rows], frame="galactic", pixel_window=True, shrink=8)
    split = read_split(path, fields)
    np.testing.assert_array_equal(split.values, values[rows])
    assert (split.units_stated, split.frame, split.pixel_window, split.shrink) == (True, "galactic", True, 8)
    if fields != "TP":
        with pytest.raises(InputError, match="Cannot tell which column"):
            read_split(path, "TP")


@pytest.mark.parametrize(
    ("written", "options", "message", "remedy"),
    [
        ({"cards": {"ORDERING": ""}}, {}, "no ORDERING", {"ordering": "ring"}),
        ({"column_names": ["A", "B", "C"]}, {}, "A, B, C", {"columns": ["a", 1, "C"]}),
        ({"column_names": ["I", "Q_090", "Q_150"]}, {}, "Q and U", {"columns": [1, 2]}),
        ({"column_units": "uKelvins"}, {}, "not understood", {"units": "uK"}),
        ({"cards": {"POLCCONV": "HEALPIX"}}, {}, "not understood", {"polarization": "cosmo"}),
        ({"cards": {"COORDSYS": "sky"}}, {}, "not understood", {"frame": "equatorial"}),
        ({"column_units": "uK"}, {"units": "K"}, "says 'uK'", {"units": "uK_CMB"}),
        ({"coord": "G"}, {"frame": "equatorial"}, "says 'G'", {"frame": "galactic"}),
    ],
)
def test_an_ambiguous_file_names_the_option_that_settles_it(path, written, options, message, remedy):
    healpix(path, **written)
    with pytest.raises(InputError, match=rf"split.fits: .*{message}.*`\[data\] {next(iter(remedy))}`"):
        read_split(path, "P", **options)
    np.testing.assert_array_equal(read_split(path, "P", **remedy).values, IQU[1:])


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ({"column_units": "MJy/sr"}, "convert"),
        ({"column_units": "K_RJ"}, "convert"),
        ({"column_units": "uK^-2"}, "a weight"),
        ({"cards": {"NSIDE": 8}}, "3072 pixels"),
        ({"cards": {"NSIDE": 8}, "partial": True}, "pixel numbers"),
        ({"maps": IQU * np.array([[1], [0], [0]])}, "only zeros"),
    ],
)
def test_files_that_are_no_cmb_map(path, written, message):
    with pytest.raises(InputError, match=f"split.fits: .*{message}"):
        read_split(healpix(path, **written), "TP")


@pytest.mark.parametrize(("write", "values"), [(write_alm, ALM), (write_map, IQU), (write_map, car())])
def test_damaged_files(path, write, values):
    write(path, values)
    whole = path.read_bytes()
    packed = gzip.compress(whole)
    for damaged in (
        b"",
        b"l,b\n1,2\n",
        whole[:2000],
        whole[:3000],
        whole[:-3000],
        packed[: len(packed) // 2],
    ):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match=r"split.fits: cannot be read"):
            read_split(path, "P")


def test_a_malformed_card_of_no_concern_is_passed_over(path):
    healpix(path, cards={"OBSERVER": "somebody"})
    path.write_bytes(path.read_bytes().replace(b"'somebody'", b"some body "))
    np.testing.assert_array_equal(read_split(path, "TP").values, IQU)


def test_splits_fill_one_array(path):
    paths = [
        healpix(path, cards={"PIXWIN": True}, dtype=np.float32),
        healpix(
            path.with_name("b.fits"), hp.reorder(2e-6 * IQU, r2n=True), nest=True, column_units="K", coord="C"
        ),
    ]
    splits = read_splits(paths, "P")
    np.testing.assert_allclose(splits.values, [IQU[1:], 2 * IQU[1:]], rtol=1e-7)
    assert (splits.values.dtype, splits.frame, splits.pixel_window) == (np.float64, "equatorial", None)
    assert all(np.shares_memory(split.values, splits.values) for split in splits.files)


def test_reading_needs_little_memory_besides_the_result(path):
    maps = np.random.default_rng(0).normal(size=(10, 12 * 64**2))
    paths = [healpix(path.with_name(f"{i}.fits"), maps + i, nest=True, column_names=PLANCK) for i in range(2)]
    read_split(paths[0], "T")  # the imports
    tracemalloc.start()
    size = read_splits(paths, "TP").values.nbytes
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.3 * size


def test_splits_that_do_not_belong_together(path):
    healpix(path, coord="G")
    others = {
        "same data": shutil.copy(path, path.with_name("copy.fits")),
        "shrink": healpix(path.with_name("small.fits"), 2 * IQU, {"SHRINK": 4}),
        "one grid": healpix(path.with_name("coarse.fits"), hp.ud_grade(IQU, 8)),
        "galactic in .* equatorial in": healpix(path.with_name("c.fits"), 2 * IQU, {"COORDSYS": "CELESTIAL"}),
    }
    for message, other in [*others.items(), ("same data", path)]:
        with pytest.raises(InputError, match=message):
            read_splits([path, other], "T")


def test_several_alm_in_one_file(path):
    potential = ALM[0, ELL <= 7]
    hp.write_alm(path, [*ALM, 2 * ALM[0]])
    with pytest.raises(InputError, match=r"4 unnamed.*columns"):
        read_split(path, "T")
    with pytest.raises(InputError, match=r"which alm is the potential.*4 unnamed"):
        read_potential(path, 7)
    np.testing.assert_array_equal(read_potential(path, 7, 3), 2 * potential)
    hp.write_alm(path.with_name("phi.fits"), potential)
    with fits.open(path) as hdus, fits.open(path.with_name("phi.fits")) as short:
        del hdus[4]
        hdus.append(short[1].copy())
        for hdu, name in zip(hdus[1:], ["ALM_T_F090", "ALM_T_F150", "ALM_B", "PHI"], strict=True):
            hdu.name = name
        hdus.writeto(named := path.with_name("named.fits"))
    with pytest.raises(InputError, match="ALM_T_F090, ALM_T_F150, ALM_B, PHI"):
        read_split(named, "T")
    np.testing.assert_array_equal(read_split(named, "T", columns=["alm_t_f150"], lmax=LMAX).values, ALM[1:2])
    np.testing.assert_array_equal(read_potential(named, 7), potential)


def table(name, cards=(), **columns):
    header = fits.Header({"NSIDE": NSIDE, "ORDERING": "RING"} | dict(cards))
    return fits.BinTableHDU(np.rec.fromarrays(columns.values(), names=list(columns)), header, name=name)


def images(path, planes, cards):
    header = car().wcs.to_header()
    header.update(cards)
    hdus = [fits.ImageHDU(np.asarray(values), header, name) for name, values in planes.items()]
    fits.HDUList([fits.PrimaryHDU(), *hdus]).writeto(path, overwrite=True)
    return path


def test_maps_in_several_hdus(path):
    beam = fits.BinTableHDU(np.rec.fromarrays([np.ones(50)], names="T"))
    hdus = [table("A", T=IQU[0]), table("B", {"PIXWIN": True}, T=IQU[1]), beam]
    fits.HDUList([fits.PrimaryHDU(), *hdus]).writeto(path)
    for read in (lambda: read_split(path, "T"), lambda: read_mask(path)):
        with pytest.raises(InputError, match=r"A/T, B/T\."):
            read()
    split = read_split(path, "T", columns=["b/t"])
    np.testing.assert_array_equal(split.values, IQU[1:2])
    assert split.pixel_window
    for planes in (dict(zip("UQT", car()[::-1], strict=True)), {"IVAR": car() ** 2, "MAP": car()}):
        np.testing.assert_array_equal(
            read_split(images(path, planes, {"POLCCONV": "COSMO"}), "TP").values, car()
        )


def weighted(maps):
    """T, Q, U and their weights from five angles a pixel. The first pixel has none, and the second one."""
    rng = np.random.default_rng(0)
    angle, hits = rng.uniform(0, 7, (2, 5, maps[0].size))
    hits[:, 0] = hits[1:, 1] = 0
    pointing = np.array([np.ones_like(angle), np.cos(angle), np.sin(angle)])
    matrix = np.einsum("iap,jap,ap->ijp", pointing, pointing, hits).reshape(3, 3, *maps.shape[1:])
    planes = dict(zip("TQU", (matrix * np.asarray(maps)).sum(1), strict=True))
    return planes | {"TQU"[i] + "TQU"[j]: matrix[i, j] for i, j in zip(*np.triu_indices(3), strict=True)}


@pytest.mark.parametrize("maps", [IQU, car()], ids=["healpix", "car"])
def test_weighted_maps_are_divided_by_their_weights(path, maps):
    def save(planes):
        cards = {"WEIGHTED": True, "POLCCONV": "IAU", "BUNIT": "mK_CMB"}
        if maps.ndim == 3:
            return images(path, planes, cards)
        table("MAP", cards, **planes).writeto(path, overwrite=True)
        return path

    planes, expected = weighted(1e-3 * (maps.T * FLIP_U).T), np.array(maps)
    expected.reshape(3, -1)[:, :2] = np.nan
    for fields, rows in (("TP", slice(3)), ("T", slice(1)), ("P", slice(1, 3))):
        split = read_split(save(planes), fields)
        np.testing.assert_allclose(split.values, expected[rows], atol=1e-8)
    assert "divided by its weights" in split.description
    split = read_split(save({"T": 1e-3 * maps[0] * planes["TT"], "TT": planes["TT"]}), "T")
    np.testing.assert_allclose(split.values.ravel(), [np.nan, *maps[0].ravel()[1:]])
    for kept in (["T"], ["T", "Q", "U", "TT", "QQ", "UU"]):
        with pytest.raises(InputError, match=r"split\.fits: .*WEIGHTED"):
            read_split(save({name: planes[name] for name in kept}), "T")
