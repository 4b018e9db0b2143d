"""One sky, saved by healpy and pixell in every form, through the command."""

from functools import cache
from itertools import product
from pathlib import Path

import healpy as hp
import numpy as np
import pytest
from astropy.io import fits

import torchlens as tl
from torchlens.analysis import reconstruction
from torchlens.estimators import mean_field

enmap, curvedsky = pytest.importorskip("pixell.enmap"), pytest.importorskip("pixell.curvedsky")

SHRINK, LMAX, NSIDE, STEP = 50, 40, 32, np.radians(3)
IAU = np.array([1, 1, -1])
ROUNDING = 2e-5  # of single precision, in a map that is quadratic in the data
NORTH = np.arange(12 * NSIDE**2) < 8 * NSIDE**2
# Where the masked filter stops depends on rounding, so it is converged, which takes double precision.
MASKED = {
    "top": "precision = 'double'",
    "experiment": "mask = 'mask.fits'",
    "tables": "[reconstruction]\nmean_field = false",
}
PLANCK = "I_STOKES Q_STOKES U_STOKES HITS II_COV IQ_COV IU_COV QQ_COV QU_COV UU_COV"


@cache
def alms():
    experiment = tl.Experiment.preset("so-tp", lmax=SHRINK * LMAX).shrunk(SHRINK)
    sky = tl.simulate(tl.Theory.planck2018().shrunk(SHRINK), experiment, n_splits=2)
    return sky.splits.numpy(force=True).astype(complex)


def healpix(alm):
    return hp.alm2map(alm, NSIDE)


def car(alm, variant="fejer1"):
    shape, wcs = enmap.fullsky_geometry(res=STEP, variant=variant)
    return curvedsky.alm2map(alm, enmap.zeros((3, *shape), wcs), spin=[0, 2])


def save_healpix(name, maps, **options):
    hp.write_map(name, maps, **{"dtype": np.float32, "overwrite": True} | options)


def save_each(save, suffix="fits"):
    for index, alm in enumerate(alms()):
        save(f"s{index}.{suffix}", alm)


@pytest.fixture
def setup(run):
    def write(experiment="", top="", tables="", splits=2, suffix="fits"):
        Path("c.toml").write_text(
            f"{top}\nshrink = {SHRINK}\nestimators = 'qe-cross'\n[experiment]\npreset = 'so-tp'\n"
            f"lmax = {SHRINK * LMAX}\npixel_window = false\n{experiment}\n"
            f"[data]\nsplits = {[f's{index}.{suffix}' for index in range(splits)]}\n{tables}"
        )

    return write


@pytest.fixture
def kappa(run, setup, monkeypatch):
    monkeypatch.setattr(reconstruction, "draw", lambda *_, **__: None)  # which would take most of the time
    monkeypatch.setattr(mean_field, "QE_ERROR", 1e-6)

    def reconstruct(save, suffix="fits", **settings):
        save_each(save, suffix)
        setup(suffix=suffix, **settings)
        run("reconstruct c.toml --overwrite")
        return hp.read_alm("out/qe-cross_kappa_alm.fits")

    return reconstruct


@pytest.fixture
def clean(kappa):
    return kappa(lambda name, alm: hp.write_alm(name, list(alm), overwrite=True))


def assert_same(found, expected):
    assert np.linalg.norm(found - expected) < ROUNDING * np.linalg.norm(expected)


def test_healpix_forms(kappa, clean):
    def nested(alm):
        return hp.reorder(healpix(alm), r2n=True)

    def iau(name, alm):
        save_healpix(name, healpix(alm) * IAU[:, None], extra_header=[("POLCCONV", "IAU")])

    for save, settings in [
        (lambda name, alm: save_healpix(name, healpix(alm)), {}),
        (lambda name, alm: save_healpix(name, healpix(alm), dtype=float), {"suffix": "fits.gz"}),
        (lambda name, alm: save_healpix(name, nested(alm), nest=True), {}),
        (lambda name, alm: np.save(name, nested(alm)), {"suffix": "npy", "tables": "ordering = 'nested'"}),
        (iau, {}),
        (lambda name, alm: save_healpix(name, 1e-6 * healpix(alm), column_units="K_CMB"), {}),
        (lambda name, alm: save_healpix(name, healpix(alm), partial=True), {}),
    ]:
        assert_same(kappa(save, **settings), clean)


@pytest.mark.parametrize("variant", ["fejer1", "CC"])
def test_car_forms(kappa, clean, variant):
    for rows, columns, swapped in product((1, -1), (1, -1), (False, True)):
        convention = "IAU" if (rows == columns) == swapped else "COSMO"

        def save(name, alm, rows=rows, columns=columns, swapped=swapped, convention=convention):
            maps = car(alm, variant)[:, ::rows, ::columns] * IAU[:, None, None] ** (convention == "IAU")
            if swapped:
                maps = enmap.ndmap(np.swapaxes(maps, 1, 2), maps.wcs.swapaxes(0, 1))
            enmap.write_map(name, maps, extra={"POLCCONV": convention})

        assert_same(kappa(save), clean)


def test_masked_healpix_forms(kappa):
    def filled(value, **options):
        return lambda name, alm: save_healpix(name, np.where(NORTH, healpix(alm), value), **options)

    def unlabelled(name, alm):
        save_healpix(name, hp.reorder(healpix(alm), r2n=True), nest=True)
        fits.delval(name, "ORDERING", 1)

    def planck(name, alm):
        variance = (SHRINK * 6e-6 / hp.nside2resol(NSIDE, arcmin=True)) ** 2
        others = np.where(NORTH, variance * np.c_[[1, 1, 0, 0, 2, 0, 2]], hp.UNSEEN)
        maps = hp.reorder([*np.where(NORTH, 1e-6 * healpix(alm), hp.UNSEEN), *others], r2n=True)
        units = ["Kcmb"] * 3 + [""] + ["Kcmb^2"] * 6
        save_healpix(name, maps, nest=True, coord="G", column_names=PLANCK.split(), column_units=units)

    save_healpix("mask.fits", NORTH)
    whole = kappa(filled(1e3), **MASKED)
    assert_same(kappa(filled(hp.UNSEEN, partial=True), **MASKED), whole)
    assert_same(kappa(unlabelled, **MASKED | {"tables": f"ordering = 'nested'\n{MASKED['tables']}"}), whole)
    save_healpix("mask.fits", np.ones(NORTH.size))
    assert_same(kappa(filled(0), **MASKED), whole)
    assert_same(kappa(planck, **MASKED | {"experiment": "variance = 's0.fits'"}), whole)


def test_a_car_band_is_the_masked_sphere(kappa):
    def rows(part):
        return lambda name, alm: enmap.write_map(name, car(alm)[:, part], extra={"POLCCONV": "COSMO"})

    mask = 0 * car(alms()[0])[0]
    mask[10:45] = 1
    enmap.write_map("mask.fits", mask)
    whole = kappa(rows(np.s_[:]), **MASKED)
    for part in (np.s_[10:45], np.s_[47:7:-1]):
        assert_same(kappa(rows(part), **MASKED), whole)


@pytest.mark.parametrize(
    ("third", "words"),
    [
        (lambda a, _: 1e-6 * a, ["theory plus noise", "`[data] units`"]),
        (lambda a, _: a * IAU[:, None], ["B power", "`[data] polarization`"]),
        (lambda a, _: a, ["s0.fits and", "`[data] splits`"]),
        (lambda a, _: a * (1 + 1e-5), ["s0.fits and", "same map", "`[data] splits`"]),
        (lambda a, b: (a + b) / 2, ["co-add", "`[data] splits`"]),
        (lambda a, _: np.where(NORTH, a, np.nan), ["NaN", "`[experiment] mask`"]),
        (lambda a, _: a * NORTH, ["zeros", "`[experiment] mask`"]),
    ],
)
def test_an_ambiguous_split_is_named_with_its_remedy(run, setup, third, words):
    save_each(lambda name, alm: save_healpix(name, healpix(alm)))
    save_healpix("s2.fits", third(*map(healpix, alms())))
    setup(splits=3)
    message = run("reconstruct c.toml", fails=True)
    assert all(part in message for part in ["s2.fits", *words]), message
    assert "s1.fits" not in message


def test_a_tapered_split_is_named(run, setup):
    taper = np.clip(np.linspace(3, -1, NORTH.size), 0, 1)
    save_healpix("mask.fits", taper)
    save_healpix("s0.fits", healpix(alms()[0]))
    save_healpix("s1.fits", healpix(alms()[1]) * taper)
    setup("mask = 'mask.fits'")
    assert "s1.fits: Split 1 is already tapered" in run("check c.toml", fails=True)


def test_a_car_band_needs_its_convention_and_a_mask(run, setup):
    save_each(lambda name, alm: enmap.write_map(name, car(alm)[:, 10:45]))
    for tables, remedy in (("", "`[data] polarization`"), ("polarization = 'cosmo'", "a mask or an ivar")):
        setup(tables=tables)
        message = run("check c.toml", fails=True)
        assert "s0.fits: " in message
        assert remedy in message


@pytest.mark.parametrize(
    ("experiment", "words"),
    [
        ("noise_curve_t = 'kelvin.txt'", ["kelvin.txt", "noise_curve_t"]),
        ("ivar = 'ivar.fits'", ["ivar.fits", "weight_units"]),
        (
            "ivar = 'ivar.fits'\nmask = 'mask.fits'",
            ["equatorial in", "ivar.fits", "galactic in", "mask.fits"],
        ),
    ],
)
def test_noise_and_masks_that_do_not_fit_the_splits(run, setup, experiment, words):
    save_each(lambda name, alm: save_healpix(name, healpix(alm)))
    np.savetxt("kelvin.txt", [[ell, np.radians(6e-6 / 60) ** 2] for ell in (0, 3000)])
    save_healpix("ivar.fits", np.full(NORTH.size, 1e3), coord="C")
    save_healpix("mask.fits", NORTH, coord="G")
    setup(experiment)
    message = run("check c.toml", fails=True)
    assert all(part in message for part in words), message
