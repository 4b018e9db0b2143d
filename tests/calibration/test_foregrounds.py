import numpy as np
import pytest
import torch

import torchlens as tl
from skies import apart, small, sources
from torchlens.sphere import spectrum

K = 40


def test_foregrounds_are_common_to_the_splits_and_pass_through_the_beam():
    theory, experiment = small("act-t", K)
    power = sources(K, 30)
    plain, more = (
        tl.simulate(theory, one).splits for one in (experiment, experiment.replace(foreground_t=power))
    )
    added, ell = (more - plain)[:, 0], np.arange(2, experiment.lmax + 1)
    assert (added - added[0]).norm() < 1e-3 * added.norm()
    ratio = spectrum(added[0]).numpy()[ell] / (power[ell] * experiment.common_beam(ell[-1])[ell] ** 2)
    assert np.average(ratio, weights=2 * ell + 1) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("masked", [False, True])
def test_the_filter_counts_them_as_noise(masked):
    maps = {"mask": np.ones(12 * 64**2, np.float32), "pixel_window": False} if masked else {}
    theory, experiment = small("so-t", K, **maps)
    power, lmax = sources(K, 22)[: experiment.lmax + 1], experiment.lmax
    noise = experiment.noise_power(lmax)[0]
    total = noise + power * experiment.common_beam(lmax) ** 2
    shared = experiment.replace(foreground_t=power)
    splits = tl.simulate(theory, shared).splits
    as_noise = experiment.replace(noise_curve_t=total)
    found, expected, without = (
        tl.Reconstructor(theory, one).quadratic(splits).phi for one in (shared, as_noise, experiment)
    )
    assert apart(found, expected) < 0.01 < 0.1 < apart(found, without)


def test_they_stay_in_the_bias_of_a_cross_only_spectrum():
    theory, experiment = small("so-t", K, foreground_t=sources(K, 22))
    unlensed = tl.Theory(theory.lensed, theory.lensed, 0 * theory.phi + 1e-30, shrink=K)
    rec, ell = tl.Reconstructor(theory, experiment), np.arange(2, experiment.lmax + 1)
    found = torch.stack(
        [rec.pairs(tl.simulate(unlensed, experiment, seed=seed).splits, "qe").spectrum() for seed in range(6)]
    )
    n0, without = (
        tl.Forecast(theory, one).n0("qe-cross") for one in (experiment, experiment.replace(foreground_t=None))
    )
    assert np.average(found.mean(0).numpy()[ell] / n0[ell], weights=2 * ell + 1) == pytest.approx(1, abs=0.05)
    assert (n0[ell] > 1.2 * without[ell]).all()
