import healpy as hp
import numpy as np
import pytest

from torchlens import Experiment, InputError, Theory
from torchlens.analysis.config import parse_config
from torchlens.analysis.inputs import healpix_for, load_experiment, load_theory, observed
from torchlens.io import write_alm, write_map
from torchlens.model.curves import range_in_use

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
        with pytest.raises(InputError, match=r"n\.txt.*curve of T.*noise_curve_t_column"):
            load_experiment(config, None, None, None)


def test_keys_choose_the_columns_of_curves(tmp_path):
    ell = np.arange(0, 3101, 100)
    np.savetxt(tmp_path / "b.txt", np.c_[ell, np.exp(-ell / 1e3), np.exp(-ell / 2e3)], header="ell f090 f150")
    np.savetxt(tmp_path / "n.txt", np.c_[ell, 0 * ell + 1e-5, 2e-5 * (ell > 500)], header="l a b")
    keys = {"fields": "TP", "beam": "b.txt", "beam_column": "F150"}
    for name, column in [
        ("noise_curve_t", "a"),
        ("noise_curve_p", 1),
        ("foreground_t", "b"),
        ("foreground_p", 2),
    ]:
        keys |= {name: "n.txt", f"{name}_column": column}
    experiment = load_experiment(configured(tmp_path, **keys), None, None, None)
    assert experiment.beams(60)[:, 40] == pytest.approx([np.exp(-1)])
    np.testing.assert_allclose(experiment.noise_power(60) / SHRINK**2, 1e-5)
    np.testing.assert_allclose(experiment.foreground_power(60)[:, [5, 40]] / SHRINK**2, [[0, 2e-5]] * 3)
    for key in [key for key in keys if key.endswith("_column")]:
        with pytest.raises(InputError, match=rf"\.txt: .*there are: (f090, f150|a, b)\..*`{key}`"):
            load_experiment(configured(tmp_path, **keys | {key: None}), None, None, None)
    each = configured(tmp_path, beam="b.txt", beam_column=["f090", "f150"])
    assert each.n_splits == 2
    assert load_experiment(each, None, None, None).beams(60)[:, 40] == pytest.approx(np.exp([-2, -1]))
    with pytest.raises(InputError, match="`beam_column` needs a file"):
        load_experiment(configured(tmp_path, beam_column=1), None, None, None)

    shared = {"shrink": SHRINK, "experiment": {"preset": "act-t", "beam": "b.txt", "beam_column": "f090"}}
    channels = {"a": {}, "b": {"beam_column": "f150"}, "c": {"beam_fwhm": 0}}
    config = parse_config(shared | {"channels": channels}, tmp_path)
    beams = [load_experiment(config.channel(name), None, None, None).beams(60)[0, 40] for name in channels]
    assert beams == pytest.approx(np.exp([-2, -1, 0]))
    tables = {
        "cleaned": {"beam": "b.txt", "beam_column": "f150"},
        "reconstruction": {"profile": "b.txt", "profile_column": "f090"},
    }
    settings = parse_config(shared | tables, tmp_path).settings
    assert [settings["profile"][40], settings["cleaned"]["beam"][0, 40]] == pytest.approx(np.exp([-2, -1]))


def test_curves_are_judged_only_on_the_multipoles_and_fields_in_use(tmp_path):
    ell = np.arange(5001)
    inside = (ell >= 40) & (ell <= 3000)
    np.savetxt(tmp_path / "b.txt", np.where(ell <= 3000, np.exp(-ell / 2e3), 5 * np.sin(ell)))
    np.savetxt(tmp_path / "n.txt", np.where(inside, 1e-5, -1))
    config = configured(tmp_path, beam="b.txt", noise_curve_t="n.txt", noise_curve_p="absent.txt")
    experiment = load_experiment(config, None, None, None)
    assert experiment.beams(60)[0, 40] == pytest.approx(np.exp(-1))
    np.testing.assert_allclose(experiment.noise_power(60) / SHRINK**2, 1e-5)
    with pytest.raises(InputError, match=r"n\.txt must not be negative, but is at l = 3001"):
        load_experiment(configured(tmp_path, noise_curve_t="n.txt", lmax=3100), None, None, None)
    given = Experiment.preset("act-t", noise_curve_t=np.where(inside, 1e-5, np.inf))
    np.testing.assert_allclose(given.noise_power(3000), 1e-5)
    settings = configured(tmp_path, fields="TP", lmax_t=2000, lmin_e=60, lmin_b=200).experiment.arguments
    assert [range_in_use(field, settings) for field in "TP"] == [(40, 2000), (60, 3000)]


def test_a_beam_is_not_normalised_where_it_has_already_fallen(tmp_path):
    table = np.c_[np.arange(3001), 7 * hp.gauss_beam(np.radians(3 / 60), 3000)]
    np.savetxt(tmp_path / "b.txt", table[30:])
    beam = Experiment.preset("act-t", beam=tmp_path / "b.txt").common_beam(3000)
    np.testing.assert_allclose(beam, table[:, 1] / 7, rtol=1e-4)
    np.savetxt(tmp_path / "b.txt", table[500:])
    with pytest.raises(InputError, match=r"b\.txt is already falling"):
        Experiment.preset("act-t", beam=tmp_path / "b.txt")


def test_one_file_may_hold_the_alm_of_all_splits(tmp_path):
    alms = [hp.map2alm(values, 60, iter=0) for values in np.random.default_rng(0).normal(size=(4, NPIX))]
    hp.write_alm(tmp_path / "a.fits", alms)
    config = configured(tmp_path, {"splits": ["a.fits"] * 2, "columns": [[3], [1]]})
    found = observed(config, load_theory(config))
    np.testing.assert_allclose(found.splits[:, 0], [alms[3], alms[1]], rtol=1e-6)
    assert len(found.descriptions) == 2


def test_the_whole_sky_is_never_more_than_the_whole_sky():
    for nside in range(1, 25):
        fraction = Experiment.preset("act-t", ivar=np.ones(12 * nside**2)).coverage.sky_fraction
        assert 1 - 1e-12 < fraction <= 1
