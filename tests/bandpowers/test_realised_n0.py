from dataclasses import replace

import healpy as hp
import numpy as np
import pytest

import torchlens as tl
from skies import small
from torchlens.bandpowers.realised_n0 import completed_rdn0, realised_curvature, realised_n0
from torchlens.estimators.curvature import Curvature
from torchlens.estimators.response import covariance
from torchlens.estimators.variant import Variant
from torchlens.io import write_alm
from torchlens.model.fields import padded


def tilted(power, slope):
    return power * (1.05 + slope * np.linspace(-1, 1, len(power)))[:, None, None]


@pytest.mark.parametrize(("preset", "settings"), [("so-t", {"gradient_lmax": 400}), ("s4-p", {})])
def test_the_small_sphere_gives_the_ratios_of_the_whole_one(preset, settings):
    curvature = Curvature.of(tl.Forecast(*small(preset, 5), **settings)._posterior)
    fiducial, components, lmax = curvature.filter, curvature.components, curvature.lmax_phi
    power, form = tilted(fiducial, 0.1), Variant().forms(padded(curvature.unlensed, lmax), components)[0]
    h = realised_curvature(power[None], fiducial, curvature)[0]
    np.testing.assert_allclose(h[:, 10:], curvature(power)[:, 10:] / curvature(fiducial)[:, 10:], atol=0.005)
    own, plain = (
        covariance(form, form, [[cl] * 2] * 2, components, lmax)[:, 10:] for cl in (power, fiducial)
    )
    found = realised_n0(power[None], fiducial, form, components, lmax)[0][0, :, 10:]
    np.testing.assert_allclose(found, own / plain, atol=0.01)


def test_rdn0_gains_its_second_order_term_whatever_the_masks_share():
    curvature = Curvature.of(tl.Forecast(*small("so-t", 60))._posterior)
    partners, lmax = curvature.filter, curvature.lmax_phi
    form = Variant().forms(padded(curvature.unlensed, lmax), "t")[0]

    def n0(power):
        return covariance(form, form, [[power] * 2] * 2, "t", lmax)

    data, simulated = tilted(partners, 0.2), 0.9 * partners
    terms = np.array([1.8 * n0(partners), n0(partners)])
    ratios = realised_n0(0.7 * np.array([data, simulated, simulated]), partners, form, "t", lmax)
    realised, second = completed_rdn0(*ratios, terms, lmax)
    rise = n0(data) - n0(simulated)
    np.testing.assert_allclose((realised[0] - realised[1])[:, 2:], rise[:, 2:], rtol=1e-6)
    np.testing.assert_allclose(second[0, :, 2:], (n0(data - partners) - 0.01 * terms[1])[:, 2:], rtol=1e-6)


def test_a_temperature_map_and_its_band_powers_ignore_the_cmbs_amplitude(tmp_path, monkeypatch):
    """A fixed normalisation reads 5% more CMB power as 9% less lensing, and scales the map with the CMB."""
    monkeypatch.setattr("torchlens.estimators.n1.MULTIPOLES", 4)
    theory, experiment = small("so-t", 40)
    louder = replace(theory, unlensed={pair: 1.15 * cl for pair, cl in theory.unlensed.items()})
    path, found = tmp_path / "data.fits", np.zeros((2, 3, 2))
    config = {"output": tmp_path, "shrink": 40, "estimators": ["map"], "data": {"splits": [path]}}
    config |= {"experiment": {"preset": "so-t"}, "reconstruction": {"calibrate": False}}
    config["run"] = {"simulations": 8, "rdn0_simulations": 2, "report": False, "covariance": "diagonal"}
    config["run"]["bins"] = [80, 400, 800, 1600]
    for index, seed in np.ndindex(2, 3):
        sky = tl.simulate((theory, louder)[index], experiment, n_splits=1, seed=seed)
        write_alm(path, sky.splits[0], overwrite=True)
        amplitude = tl.run(config)["map"].amplitude()[0]
        kappa = hp.read_alm(tmp_path / "maps" / "map_kappa_alm.fits")
        # The noise of a well normalised map stays as it is where the CMB outweighs the instrument's.
        found[index, seed] = amplitude, np.sqrt(hp.alm2cl(kappa.astype(complex))[20:50].mean())
    plain, loud = found.mean(1)
    assert abs(loud[0] - plain[0]) < 0.08
    assert loud[1] / plain[1] == pytest.approx(1, abs=0.03)
