import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torchlens as tl
from surveys import CENTRES, NAMES, NOISE, SIGNAL, draw, in_bins

bp = tl.bandpowers
MODES = np.full(len(CENTRES), 100)


@pytest.fixture(scope="module")
def survey():
    return draw(np.random.default_rng(0))


def apart(found, expected):
    scale = np.sqrt(expected.diagonal())
    return np.abs((found - expected) / np.outer(scale, scale)).max()


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(4, 8), st.integers(1, 4), st.integers(0, 99))
def test_eq_3_is_the_literal_triple_sum(n, bins, seed):
    cross = np.random.default_rng(seed).standard_normal((n, n, bins))
    both = (cross + cross.swapaxes(0, 1)) / 2
    d = both - both[~np.eye(n, dtype=bool)].mean(0)
    total = sum(np.outer(d[pair], d[pair]) for pair in itertools.permutations(range(n), 2))
    total += sum(2 * np.outer(d[i, a], d[i, b]) for i, a, b in itertools.permutations(range(n), 3))
    f = n**3 / ((n - 1) * (n - 2) * (n - 3))
    cross[range(n), range(n)] = np.nan
    np.testing.assert_allclose(bp.noise_covariance(torch.tensor(cross)), 2 * f / n**4 * total, atol=1e-12)


def test_eq_3_is_unbiased_with_four_splits_and_eq_2_is_the_scatter():
    random = np.random.default_rng(1)
    measured = [bp.measure(*draw(random, 4, modes=10, sims=2), CENTRES, NAMES) for _ in range(600)]
    truth = bp.analytic_covariance(in_bins(SIGNAL), in_bins(NOISE), MODES / 10, NAMES, 4)[::12, ::12]
    own = np.array([np.einsum("sbtb->bst", m.raw.reshape(3, 12, 3, 12)) for m in measured]).reshape(-1, 3, 3)
    assert (np.abs(own.mean(0) - truth) < 3.5 * own.std(0) / np.sqrt(len(own))).all()
    assert apart(np.cov(np.hstack([m.band_powers for m in measured])), truth) < 0.06


def test_diagonal_and_moderate_keep_what_the_paper_keeps(survey):
    measured = bp.measure(*survey, CENTRES, NAMES)
    lag = np.abs(np.subtract.outer(*[np.tile(range(12), 3)] * 2))
    own = np.kron(np.eye(3), np.ones((12, 12))) > 0
    np.testing.assert_allclose(measured.covariance("diagonal").matrix, measured.raw * (lag == 0))
    moderate, raw = measured.covariance("moderate"), measured.covariance("none")
    np.testing.assert_array_equal(moderate.matrix != 0, (lag == 0) | own & (lag <= 2))
    np.testing.assert_allclose(moderate.correlation.diagonal(2)[:10], raw.correlation.diagonal(2)[:10].mean())


def test_deep_schemes_find_the_truth_of_two_frequencies_with_shared_noise():
    model = {"signal": np.ones((2, 2)), "noise": np.array([[2.0, 1.2], [1.2, 3.0]])}
    names, random = ["T90xT90", "T90xT150", "T150xT150"], np.random.default_rng(2)
    measured = [bp.measure(*draw(random, 40, **model), CENTRES, names, form="Cl") for _ in range(20)]
    truth = bp.analytic_covariance(*map(in_bins, model.values()), MODES, names, 40)
    for scheme in ("deep", "deep-auto"):
        found = [each.covariance(scheme) for each in measured]
        assert not any(covariance.negative for covariance in found)
        # Without the shared noise, entries would be off by 0.4.
        assert apart(np.mean([covariance.matrix for covariance in found], axis=0), truth) < 0.15


def test_the_default_uses_auto_spectra_only_if_they_explain_the_scatter(survey):
    cross, simulations = survey
    assert bp.measure(cross, simulations, CENTRES, NAMES).covariance().scheme == "deep-auto"
    without = bp.measure(cross * (1 - np.eye(12))[..., None, None], simulations, CENTRES, NAMES)
    assert without.covariance().scheme.removesuffix("+modes") == "deep"
    with pytest.raises(tl.InputError, match="auto-spectra"):
        without.covariance("deep-auto")
    uneven = draw(np.random.default_rng(3), 30, noise_weight=2.0 * (np.arange(100) < 25))
    assert bp.measure(*uneven, CENTRES, NAMES).default_scheme == "deep"


def test_units_layout_and_very_few_splits_do_no_harm():
    cross, simulations = draw(np.random.default_rng(4), 4)
    for scheme in ("deep", "deep-auto"):
        found = bp.measure(cross, simulations, CENTRES, NAMES).covariance(scheme)
        flat = bp.measure(
            1e-12 * cross.reshape(4, 4, -1), 1e-12 * simulations.reshape(200, -1), CENTRES, NAMES
        )
        assert found.negative == 0
        assert apart(1e24 * flat.covariance(scheme).matrix, found.matrix) < 1e-9


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c, s: bp.noise_covariance(c[:3, :3]), "four splits"),
        (lambda c, s: bp.noise_covariance(c[:5]), "shape"),
        (lambda c, s: bp.noise_covariance(c * np.tri(12)[..., None, None]), "Fill both"),
        (lambda c, s: bp.noise_covariance(np.where(c > 3, np.inf, c)), "finite"),
        (lambda c, s: bp.noise_covariance(c + 0j), "real numbers"),
        (lambda c, s: bp.measure(c, s[..., 1:], CENTRES, NAMES), "bins do not match"),
        (lambda c, s: bp.measure(c, s, CENTRES), "Name the 3 spectra"),
        (lambda c, s: bp.measure(c, s, CENTRES, "TT,EE,TE"), "named in their order"),
        (lambda c, s: bp.measure(c, s, CENTRES, "TT,TE,ET"), "once"),
        (lambda c, s: bp.measure(c[:, :, :2], s[:, :2], CENTRES, "TT,TE").covariance(), "EE is missing"),
        (lambda c, s: bp.condition(np.tri(12), CENTRES), "not symmetric"),
        (lambda c, s: bp.condition(np.eye(36), CENTRES), "name them"),
        (lambda c, s: bp.condition(np.eye(12), CENTRES, "deep"), "not one matrix"),
        (lambda c, s: bp.condition(np.eye(12), CENTRES, "modrate"), "Did you mean"),
    ],
)
def test_bad_input_is_named(survey, call, message):
    with pytest.raises(tl.InputError, match=message):
        call(*survey)


def test_advice_asks_more_of_fewer_splits():
    options = {
        "edges": range(2000, 2601, 50),
        "noise": bp.noise_spectra(10),
        "sky_fraction": 0.1,
        "trials": 30,
    }
    few, many = (bp.advise(n, spectra="EE", correlation=0, tolerance=0.05, **options) for n in (8, 100))
    assert (few.scheme, few.enough, many.enough) == ("deep-auto", False, True)
    assert few.outcomes["diagonal"].inflation.min() > 1.15 > many.inflation
    with pytest.raises(tl.InputError, match="at least 4"):
        bp.advise(3, **options)
