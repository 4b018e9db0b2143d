import healpy as hp
import numpy as np
import pytest

from torchlens import InputError, Theory
from torchlens.analysis.config import parse_config
from torchlens.analysis.inputs import healpix_for, load_experiment, load_theory, observed
from torchlens.io import write_alm, write_map

NSIDE, SHRINK = 32, 50
NPIX = hp.nside2npix(NSIDE)


def configured(folder, data=None, **experiment):
    table = {"shrink": SHRINK, "experiment": {"preset": "act-t", **experiment}, "data": data}
    return parse_config(table, folder)


def test_the_default_grid_is_the_coarsest_with_lmax_up_to_twice_nside():
    assert [healpix_for(lmax).nside for lmax in (3000, 4096, 4097)] == [2048, 2048, 4096]


def test_shrink_applies_to_theory_and_curves(tmp_path):
    ell = np.arange(4001)
    np.savetxt(tmp_path / "beam.txt", np.c_[ell, 7 * np.exp(-ell / 2000)])
    np.savetxt(tmp_path / "noise.txt", np.c_[ell, 1e-5 * (1 + ell / 1000)])
    config = configured(tmp_path, beam="beam.txt", noise_curve_t="noise.txt")
    experiment = load_experiment(config, None, None, None)
    assert experiment.lmax == 60
    assert experiment.beams(60)[0, 40] == pytest.approx(np.exp(-1))
    assert experiment.noise_power(60)[0, 40] == pytest.approx(3e-5 * SHRINK**2)
    np.testing.assert_array_equal(load_theory(config).phi, Theory.planck2018().shrunk(SHRINK).phi)


@pytest.mark.parametrize(("key", "power"), [("ivar", 1), ("variance", -1)])
def test_weights_of_splits_are_summed_where_all_have_any_and_are_not_shrunk(tmp_path, key, power):
    planes = np.outer([0.01, 0.03], np.linspace(1, 2, NPIX))
    expected = planes.sum(0) * (np.arange(NPIX) >= 3000)
    stored = planes**power
    stored[0, :2000], stored[1, 1000:3000] = 0, hp.UNSEEN
    for name, plane in zip("ab", stored, strict=True):
        hp.write_map(tmp_path / f"{name}.fits", plane, dtype=float)
    hp.write_map(tmp_path / "mask.fits", 1.0 * (np.arange(NPIX // 4) < NPIX // 8), dtype=float)
    config = configured(tmp_path, mask="mask.fits", **{key: ["a.fits", "b.fits"]})
    experiment = load_experiment(config, None, None, True)
    np.testing.assert_allclose(experiment.coverage.ivar[0], expected, rtol=1e-6)
    np.testing.assert_allclose(experiment.weights(2), [0.25, 0.75], rtol=1e-6)
    assert experiment.coverage.sky_fraction == pytest.approx(0.5 - 3000 / NPIX, abs=0.02)


def load(folder, kind, header, **experiment):
    values = np.random.default_rng(0).normal(size=NPIX)
    if kind == "alm":
        write_alm(folder / "a.fits", hp.map2alm(values, 70, iter=0), **header)
    else:
        write_map(folder / "a.fits", values, **header)
    config = configured(folder, {"splits": "a.fits"}, **experiment)
    return observed(config, load_theory(config))


@pytest.mark.parametrize(("header", "key"), [(True, None), (False, None), (None, True), (False, False)])
def test_the_pixel_window_comes_from_the_header_or_the_config(tmp_path, header, key):
    found = load(tmp_path, "map", {"pixel_window": header}, pixel_window=key)
    assert found.experiment.pixel_window is bool(header or key)


@pytest.mark.parametrize(
    ("kind", "header", "experiment", "words"),
    [
        ("map", {}, {}, "Set `.experiment. pixel_window`"),
        ("map", {"pixel_window": True}, {"pixel_window": False}, "says otherwise"),
        ("map", {"pixel_window": False}, {"pixel_window": True}, "says otherwise"),
        ("alm", {}, {"pixel_window": True}, "pixel window is unknown"),
        ("alm", {}, {"mask": "mask.fits"}, "needs the splits as maps"),
        ("alm", {"shrink": 1}, {}, "shrunk by 1, but the config has shrink = 50"),
        ("alm", {}, {"lmax": 4000}, "end at l = 70"),
    ],
)
def test_files_that_contradict_the_config(tmp_path, kind, header, experiment, words):
    with pytest.raises(InputError, match=rf"a\.fits.*{words}"):
        load(tmp_path, kind, header, **experiment)


@pytest.mark.parametrize("header", ["l TT EE BB", "ell N_T N_P error", "L nltt nlee nlbb", ""])
def test_polarisation_never_takes_the_noise_of_temperature(tmp_path, header):
    np.savetxt(tmp_path / "n.txt", [[ell, 1e-5, 2e-5, 3e-5] for ell in (0, 4000)], header=header)
    config = configured(tmp_path, fields="TP", noise_curve_t="n.txt", noise_curve_p="n.txt")
    if header:
        power = load_experiment(config, None, None, None).noise_power(60)[:, 40]
        assert power / SHRINK**2 == pytest.approx([1e-5, 2e-5, 2e-5])
    else:
        with pytest.raises(InputError, match=r"n\.txt.*noise of P"):
            load_experiment(config, None, None, None)
