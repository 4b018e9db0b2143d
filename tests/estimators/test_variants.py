"""Field pairs, hardening and asymmetric legs, against sums over every mode of a tiny sky."""

import numpy as np
import pytest
import torch

import torchlens as tl
from skies import apart, cap, correlation, small
from torchlens.estimators.n1 import Lattice
from torchlens.model.cleaned import extra_noise, with_twins
from torchlens.model.fields import Lensing, by_spin, multiply, power
from torchlens.model.random import white_alm
from torchlens.model.simulation import Simulator
from torchlens.sphere import Grid, almxfl, dot, n_alm, resize, spectrum
from torchlens.sphere.alm import degrees

LMAX = 9
PROFILE = np.exp(-0.01 * np.arange(LMAX + 1) ** 2)
NOISIER = {"noise_t": 6000.0, "noise_p": 3000.0}
VARIANTS = [
    *({"field_pair": pair} for pair in ("TT", "TE", "EE", "TB", "EB")),
    {"harden": ["sources", "mask"], "profile": PROFILE},
    {"field_pair": "EB", "harden": "mask"},
    {"gradient_lmax": 6, "harden": "sources"},
    {"cleaned": NOISIER},
    {"cleaned": NOISIER, "harden": "mask", "profile": PROFILE},
]
variants = pytest.mark.parametrize("options", VARIANTS, ids=lambda options: "+".join(options))


def tiny(options):
    """T, E and B of like power, with T and E strongly correlated, so that no term hides behind another."""
    ell = np.arange(40.0)
    cl = 20 / (1 + ell) ** 1.5
    spectra = {"tt": 2 * cl, "ee": cl, "bb": 0.2 * cl, "te": 0.9 * cl * np.cos(ell / 3)}
    theory = tl.Theory(spectra | {"bb": 0 * cl}, spectra, 1e-3 / (1 + ell) ** 4)
    experiment = tl.Experiment(fields="TP", noise_t=3000.0, noise_p=2000.0, beam_fwhm=300.0, lmax=LMAX)
    settings = options | {"lmax_unlensed": LMAX}
    rec = tl.Reconstructor(theory, experiment, precision="double", **settings)
    return rec._estimators(None, None), tl.Forecast(theory, experiment, **settings)


def every_mode(components):
    """Skies whose outer products add up to unit power in these components."""
    unit = torch.eye(n_alm(LMAX), dtype=torch.complex128)
    modes = torch.cat([unit[: LMAX + 1], unit[LMAX + 1 :] / 2**0.5, 1j * unit[LMAX + 1 :] / 2**0.5])
    return torch.cat([modes[:, None] * torch.eye(3)[row, :, None] for row in components])


def mean_change(posterior, skies, changes):
    """How the mean raw estimate moves, to first order, when each of the skies changes so."""
    noise, form = posterior.noise, posterior.undeflected()

    def total(batch):
        batch = torch.cat([0 * batch[:1], batch])
        return -form.gradient(form.filter(noise.weigh(almxfl(batch, noise.transfer)), 1e-9))

    return (total(skies + changes) - total(skies - changes)) / 2


@variants
def test_the_exact_mean_has_unit_response_to_lensing_and_none_to_contaminants(options):
    estimators, forecast = tiny(options)
    posterior = estimators.posterior
    engine, variant = posterior.noise.engine, posterior.settings.variant
    fields = white_alm(("cause",), 2, LMAX, engine)[0] * (degrees(LMAX, engine.device) > 1)
    lensed_components = range(2 if "B" in options.get("field_pair", "") else 3)
    skies = multiply(
        power(posterior.theory.matrix("lensed", "teb", LMAX), 0.5), every_mode(lensed_components)
    )
    rings = [engine.rings(Grid.gauss_legendre(2 * LMAX), LMAX, weighted) for weighted in (False, True)]

    def modulated(alm):
        maps = by_spin(rings[0].synthesis, alm, "teb") * rings[0].synthesis(fields[:1])
        return by_spin(rings[1].adjoint, maps, "teb")

    forth, back = (
        Lensing(engine, "teb", LMAX, LMAX, 2 * LMAX, step * fields)(skies) for step in (1e-5, -1e-5)
    )
    lensed = (forth - back) / 2e-5
    response = np.array([forecast.response("qe", curl) for curl in (False, True)])
    for found, row, field in zip(mean_change(posterior, skies, lensed), response, fields, strict=True):
        assert apart(found, almxfl(field, row)) < 1e-5

    for name in variant.harden:
        shape = PROFILE if name == "profile" else np.ones(LMAX + 1)
        cause = (skies, modulated(skies))
        if name != "mask":
            cause = [almxfl(alm, shape) for alm in (every_mode([0]), modulated(every_mode([0])))]
        plain = tiny({key: options[key] for key in options.keys() - {"harden", "profile"}})[0].posterior
        before, after = (spectrum(mean_change(one, *cause)[0])[2:] for one in (plain, posterior))
        assert (after < 1e-16 * before).all()


@variants
def test_n0_is_the_variance_on_gaussian_skies(options):
    estimators, forecast = tiny(options)
    posterior, count = estimators.posterior, 120
    noise, form = posterior.noise, posterior.undeflected()
    root = power(posterior.theory.matrix("lensed", "teb", LMAX), 0.5)
    skies, draws = white_alm(("n0",), 6 * count, LMAX, noise.engine).view(2, count, 3, -1)
    signal = noise.weigh(almxfl(multiply(root, skies), noise.transfer))
    for name, share in (("qe", 1.0), ("qe-cross", 0.0)):
        data = signal + noise.weigh(almxfl(draws, np.sqrt(share * noise.power)))
        if "cleaned" in options:
            extra = extra_noise(options["cleaned"], noise.experiment)
            data = with_twins(data, noise, extra, ("n0",), np.full(count, share))
        filtered = form.filter(data, 1e-9)
        raw = torch.stack([form.gradient(filtered.mixed(row[None])) for row in np.eye(count)])
        for curl in (False, True):
            variance = forecast.n0(name, curl)[2:] * forecast.response(name, curl)[2:] ** 2
            ratios = np.average(
                spectrum(raw[:, int(curl)]).numpy()[:, 2:] / variance, 1, np.arange(5, 2 * LMAX + 2, 2)
            )
            assert abs(ratios.mean() - 1) < 4 * ratios.std() / count**0.5 < 0.25


@pytest.mark.parametrize(
    "options",
    [
        {"field_pair": "TE"},
        {"harden": ["sources", "mask"]},
        {"cleaned": {"noise_t": 150.0}, "gradient_lmax": 200},
    ],
)
def test_the_flat_weights_of_n1_have_the_curved_skys_response(options):
    forecast = tl.Forecast(*small("so-tp", 10), **options)
    _, response = Lattice(forecast._estimator("qe"), steps=100).integrals(60.5, curl=False)
    assert response == pytest.approx(forecast.response("qe")[60], rel=0.03)


def test_tt_of_all_fields_is_the_qe_of_temperature():
    theory, experiment = small("so-tp", 60)
    splits = tl.simulate(theory, experiment, 2).splits
    found = tl.Reconstructor(theory, experiment, field_pair="tt").quadratic(splits)
    assert (
        apart(
            found.phi, tl.Reconstructor(theory, experiment.replace(fields="T")).quadratic(splits[:, :1]).phi
        )
        < 1e-4
    )


def test_the_pixel_filter_on_the_whole_sky_is_the_isotropic_one():
    theory, experiment = small("so-tp", 200, pixel_window=False, lmin=2)
    maps = tl.simulate(theory, experiment, 2, pixels=tl.Healpix(16)).splits
    options = {"harden": ["sources", "mask"], "gradient_lmax": 12, "cleaned": {"noise_t": 2000.0}}
    recs = (
        tl.Reconstructor(theory, experiment.replace(mask=mask), **options) for mask in (None, np.ones(3072))
    )
    expected, found = (rec.quadratic(rec.prepare(maps, cleaned=maps.flip(0)), False).phi for rec in recs)
    assert apart(found, expected) < 0.02


def test_cleaned_splits_on_their_own_beam_with_bad_pixels_of_their_own():
    pixels = tl.Healpix(32)
    theory, experiment = small("act-t", 80, pixel_window=False, mask=cap(pixels, 0.8))
    wider = {"beam_fwhm": 1.1 * experiment.beam_fwhm}
    faint = experiment.replace(noise_t=1e-2)
    maps, twins = (tl.simulate(theory, one, 1).splits for one in (faint, faint.replace(**wider)))
    bad = experiment.coverage.mask.argmax()
    twins[0, 0, bad] = torch.nan
    rec = tl.Reconstructor(theory, experiment, cleaned=wider)
    data = rec.prepare(maps, cleaned=twins)
    assert data.noise.coverage.mask[bad] == 0
    same = data.plain
    assert float((data.weighted[:, 1:] - same).norm() / same.norm()) < 0.01


def test_a_foreground_that_one_leg_lacks_adds_no_term_of_second_order():
    theory, experiment = small("act-t", 50)
    sky, rec = tl.simulate(theory, experiment, 2), tl.Reconstructor(theory, experiment, cleaned={})
    foreground = almxfl(white_alm(("foreground",), 1, 60, rec.engine), np.full(61, 0.1))
    data = [rec.prepare(sky.splits + a * foreground, cleaned=sky.splits) for a in (1, -1, 0)]
    for estimate in (lambda one: rec.quadratic(one).phi, lambda one: rec.gradient(one, sky.phi)):
        plus, minus, clean = map(estimate, data)
        assert apart((plus + minus) / 2, clean) < 1e-3 * apart(plus, clean)
    assert (
        apart(rec.iterative(data[2]).phi, tl.Reconstructor(theory, experiment).iterative(sky.splits).phi)
        < 1e-4
    )


@pytest.mark.parametrize(
    "options", [{"field_pair": "EB"}, {"gradient_lmax": 50}, {"cleaned": {"noise_p": 120.0}}]
)
def test_the_map_beats_its_qe_and_is_normalised(options):
    theory, experiment = small("s4-p", 40)
    sky, rec = tl.simulate(theory, experiment, 2), tl.Reconstructor(theory, experiment, **options)
    data, whiten = rec.prepare(sky.splits, seed=0), np.r_[0, 0, theory.phi[2:31] ** -0.5]
    qe, found, truth = (
        almxfl(phi, whiten) for phi in (rec.quadratic(data).phi, rec.iterative(data).phi, sky.phi)
    )
    assert 1 - correlation(found, truth) < 0.85 * (1 - correlation(qe, truth))
    assert float(dot(found, truth) / dot(truth, truth)) == pytest.approx(1, abs=0.05)


def test_an_injected_curl_is_recovered_and_none_is_found_without_one():
    theory, experiment = small("s4-p", 40)
    rec, lmax, reach = tl.Reconstructor(theory, experiment), experiment.lmax, experiment.lmax_sky
    simulator, key = Simulator(theory, experiment, rec.engine, None), ("curl",)
    phi, curl = almxfl(white_alm(key, 2, reach, rec.engine)[0], np.sqrt([theory.phi, 0.05 * theory.phi]))
    n0 = tl.Forecast(theory, experiment).n0("map", curl=True)
    truth = almxfl(resize(curl, lmax), n0**-0.5)
    for amplitude in (0, 1):
        lensing = Lensing(rec.engine, "eb", reach, lmax, 2 * reach, torch.stack([phi, amplitude * curl]))
        sky = lensing(simulator.gaussian_sky(key, "unlensed", reach))
        split = simulator.observe(sky, key, experiment.common_beam(lmax), 1.0)
        found = almxfl(rec.iterative([split], cross=False, curl=True, fiducial=True).curl, n0**-0.5)
        error = float(dot(truth, truth)) ** -0.5
        assert abs(float(dot(found, truth)) * error**2 - amplitude) < 3 * error < 0.15
        assert float(spectrum(found - amplitude * truth)[2:].mean()) == pytest.approx(1, abs=0.15)
    assert rec.iterative([split], cross=False, steps=1, fiducial=True).curl is None


@pytest.mark.parametrize(
    ("preset", "options", "words"),
    [
        ("s4-p", {"field_pair": "TE"}, "needs more than"),
        ("s4-p", {"field_pair": "BE"}, "Choose from"),
        ("s4-p", {"harden": "sources"}, "unpolarised"),
        ("act-t", {"harden": True}, "must name"),
        ("act-t", {"harden": "source"}, "Did you mean 'sources'"),
        ("act-t", {"harden": "profile"}, "needs `profile`"),
        ("act-t", {"profile": np.ones(5)}, "too short"),
        ("act-t", {"profile": np.zeros(99)}, "zero"),
        ("act-t", {"gradient_lmax": 2000}, "gradient_lmax"),
        ("act-t", {"cleaned": np.ones(3)}, "go to `prepare`"),
        ("act-t", {"cleaned": {"noise": 3}}, "Did you mean 'noise_"),
        ("act-t", {"cleaned": {"noise_t": -3}}, "cleaned splits"),
        ("act-t", {"cleaned": {}}, "needs both"),
        ("act-t", {"curl_prior": 0}, "curl_prior"),
        ("act-t", {"harden": "mask"}, "Only the QE can be hardened"),
        ("so-tp", {"field_pair": "TT"}, "EB or all fields"),
    ],
)
def test_bad_options_are_refused(preset, options, words):
    theory, experiment = small(preset, 100)
    with pytest.raises(tl.InputError, match=words):
        tl.Reconstructor(theory, experiment, **options).iterative(tl.simulate(theory, experiment, 2).splits)
