"""Field pairs, hardening and asymmetric legs, against sums over every mode of a tiny sky."""

import numpy as np
import pytest
import torch

import torchlens as tl
from skies import apart, cap, small
from torchlens.estimators.split_algebra import legs
from torchlens.model.cleaned import extra_noise
from torchlens.model.fields import Lensing, by_spin, multiply, power
from torchlens.model.random import white_alm
from torchlens.sphere import Grid, almxfl, n_alm, resize, spectrum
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
    skies = multiply(power(posterior.theory.matrix("lensed", "teb", LMAX), 0.5), every_mode(range(3)))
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
        filtered = form.filter(estimators.with_twins(data, ("n0",), np.full(count, share)), 1e-9)
        raw = torch.stack([form.gradient(filtered.mixed(row[None])) for row in np.eye(count)])
        for curl in (False, True):
            variance = forecast.n0(name, curl)[2:] * forecast.response(name, curl)[2:] ** 2
            ratios = np.average(
                spectrum(raw[:, int(curl)]).numpy()[:, 2:] / variance, 1, np.arange(5, 2 * LMAX + 2, 2)
            )
            assert abs(ratios.mean() - 1) < 4 * ratios.std() / count**0.5 < 0.25
