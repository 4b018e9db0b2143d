from functools import cache

import numpy as np
import pytest
import torch

import torchlens as tl
from torchlens.estimators.forecast import _scatter
from torchlens.estimators.n1 import Lattice
from torchlens.estimators.split_algebra import cross_only_spectrum, subsets

THEORY = tl.Theory.planck2018()


def small(preset="s4-p", k=40, changes=None, **options):
    experiment = tl.Experiment.preset(preset, **changes or {}).shrunk(k)
    return tl.Forecast(THEORY.shrunk(k), experiment, **options)


shared = cache(small)


def direct_n1(estimator, wavenumber, steps, curl):
    """R^2 N1 and R as plain sums over pairs of modes, with the textbook couplings of T, E and B."""
    edge, c = len(estimator.spectra), len(estimator.components)
    axis = (np.arange(-steps, steps) + 0.5) * edge / steps
    q = (axis[:, None] + 1j * axis).ravel()  # vectors as complex numbers
    a, b = wavenumber / 2 + q, wavenumber / 2 - q
    inside = (np.minimum(abs(a), abs(b)) > 2) & (np.maximum(abs(a), abs(b)) < edge)
    a, b, rows = a[inside], b[inside], ["teb".index(name) for name in estimator.components]

    def at(matrix, modes):
        columns = matrix[2:].reshape(-1, c * c).T
        values = [np.interp(abs(modes) - 0.5, np.arange(2, edge), column) for column in columns]
        return np.stack(values, -1).reshape(*modes.shape, c, c)

    def coupling(one, two, turn=1):
        angle = 2 * np.angle(one / two)
        cos, sin, zero = np.cos(angle), np.sin(angle), 0 * angle
        rotation = np.array([[1 + zero, zero, zero], [zero, cos, sin], [zero, -sin, cos]])
        rotation = np.moveaxis(rotation[np.ix_(rows, rows)], (0, 1), (-2, -1))
        first, second = (((turn * (one + two)).conj() * x).real[..., None, None] for x in (one, two))
        return first * at(estimator.weights, one) @ rotation + second * rotation @ at(estimator.weights, two)

    f = coupling(a, b, 1j if curl else 1)
    w = at(estimator.filters[0], a) @ f @ at(estimator.filters[0], b) / 2
    k, ell = abs(a - a[:, None]), np.arange(estimator.potential.size)
    potential = np.interp(k - 0.5, ell, (ell * (ell + 1.0)) ** 2 * estimator.potential, right=0)
    potential /= np.maximum(k, 1) ** 4
    legs = coupling(-a[:, None], a), coupling(-b[:, None], b)
    cell = (edge / steps / (2 * np.pi)) ** 2
    bias = np.einsum("mn,mab,mnac,ncd,mnbd", potential, w, legs[0], w, legs[1], optimize=True)
    return 2 * cell**2 * bias, cell * (w * f).sum()


@pytest.mark.parametrize("curl", [False, True])
@pytest.mark.parametrize("fields", ["T", "P", "TP"])
def test_n1_by_fft_equals_the_direct_sum(fields, curl):
    estimator = small("so-tp", changes={"fields": fields, "lmax_b": 2000})._estimator("qe")
    for wavenumber in (9.5, 60.5):
        found = Lattice(estimator, steps=10).integrals(wavenumber, curl)
        np.testing.assert_allclose(found, direct_n1(estimator, wavenumber, 10, curl), rtol=1e-9)


@pytest.mark.parametrize("curl", [False, True])
def test_the_lattice_has_the_response_and_the_n1_of_a_finer_one(curl):
    forecast = shared("so-t", 8)
    lattice = Lattice(forecast._estimator("qe"), steps=160)
    for big_l in (13, 50, 120, 260):
        bias, response = lattice.integrals(big_l + 0.5, curl)
        assert response / forecast.response("qe", curl)[big_l] == pytest.approx(1, abs=0.02)
        assert bias / response**2 / forecast.n1("qe", curl)[big_l] == pytest.approx(1, abs=0.03)


# (N0 + N1) / C_L measured on 38 simulated s4-p skies shrunk by 16, in bands of 16 L.
SIMULATED_BIAS = {"map": [0.088, 0.40, 1.52, 4.2, 16.1], "map-cross": [0.027, 0.112, 0.375, 0.94, 2.56]}


@pytest.mark.parametrize("name", SIMULATED_BIAS)
def test_the_maps_bias_is_near_that_of_simulations(name):
    forecast, edges = shared("s4-p", 16), -(-np.array([200, 500, 1000, 1500, 2000, 3000]) // 16)
    bias = np.split(forecast.n0(name) + forecast.n1(name), edges)[1:-1]
    found = [(b / cl).mean() for b, cl in zip(bias, np.split(forecast.signal, edges)[1:-1], strict=True)]
    np.testing.assert_allclose(found, SIMULATED_BIAS[name], rtol=0.15)


@pytest.mark.parametrize("gradient_spectra", [False, True])
def test_the_responses_are_those_that_normalise_the_estimates(gradient_spectra):
    forecast, theory = small(gradient_spectra=gradient_spectra), THEORY.shrunk(40)
    rec = tl.Reconstructor(theory, forecast.experiment, device="cpu", gradient_spectra=gradient_spectra)
    splits = rec.prepare(tl.simulate(theory, forecast.experiment, 2, device="cpu").splits)
    np.testing.assert_allclose(forecast.response("qe"), rec.quadratic(splits).response)
    ratio = forecast.signal * forecast.response("map")
    for name in ("map", "map-cross"):
        np.testing.assert_allclose(
            ratio / (1 + ratio), rec.estimate(splits, name, steps=1, fiducial=True).response
        )


@pytest.mark.parametrize("n", [4, 5, 9])
def test_equal_splits_cost_a_factor_for_each_noise_leg(n):
    factors = np.cumprod([1, *(n / (n - np.arange(4)))])
    np.testing.assert_allclose(_scatter(np.full(n, 1 / n)), factors[np.add.outer(range(3), range(3))])


def test_unequal_splits_scatter_as_random_pair_maps_do():
    weights, parts, lmax = np.array([0.1, 0.15, 0.2, 0.25, 0.3]), np.array([1.0, 2.0, 1.5]), 100
    random, size, scaled = np.random.default_rng(0), (lmax + 1) * (lmax + 2) // 2, []

    def field(power):
        alm = random.normal(size=(size, 2)) @ [1, 1j] / 2**0.5
        alm[: lmax + 1] = alm[: lmax + 1].real * 2**0.5
        return torch.as_tensor(alm * power**0.5)

    for _ in range(60):
        sky, legs = field(parts[0]), [field(parts[1] / 4 / w) for w in weights]
        maps = {
            (i, j): sky + legs[i] + legs[j] + field(parts[2] / 2 / (weights[i] * weights[j]))
            for i, j in subsets(5, None)
        }
        scaled.append(
            (cross_only_spectrum(maps, weights).numpy() - parts[0]) ** 2 * (np.arange(lmax + 1) + 0.5)
        )
    assert np.mean(scaled) == pytest.approx(parts @ _scatter(weights) @ parts, rel=0.06)  # 3 sigma


@pytest.mark.parametrize("name", ["qe", "map"])
def test_cross_only_has_less_bias_and_more_variance(name):
    four, many, cross = shared(), shared(n_splits=40), f"{name}-cross"
    assert np.all(four.n0(cross)[2:] < 0.8 * four.n0(name)[2:])
    assert np.all(four.error(cross)[2:] > many.error(cross)[2:])
    assert np.all(many.error(cross)[2:] > four.error(name)[2:])
    np.testing.assert_allclose(many.error(cross)[2:], four.error(name)[2:], rtol=0.02)


def test_the_signal_to_noise_counts_modes():
    forecast, ell = shared(), np.arange(5, 31)
    share = forecast.signal[ell] / (forecast.signal + forecast.n0("map") + forecast.n1("map"))[ell]
    assert forecast.signal_to_noise("MAP", 5, 30) == pytest.approx(((ell + 0.5) @ share**2) ** 0.5)
    assert small(sky_fraction=0.25).signal_to_noise("qe") == pytest.approx(forecast.signal_to_noise("qe") / 2)


def test_a_mask_gives_the_sky_fraction_and_the_pixel_window():
    mask = np.arange(12 * 64**2) < 3 * 64**2
    plain, windowed = (small("so-t", changes={"mask": mask, "pixel_window": on}) for on in (False, True))
    assert plain.sky_fraction == pytest.approx(0.25)
    assert np.all(windowed.n0("qe")[2:] > plain.n0("qe")[2:])


@pytest.mark.parametrize("changes", [{"beam_fwhm": 40.0}, {"lmax_t": 1000}])
def test_multipoles_out_of_reach_have_infinite_noise_and_add_nothing(changes):
    forecast = small("act-t", changes=changes)
    for name in tl.ESTIMATORS:
        assert np.all(forecast.n0(name) > 0)
        assert np.isinf(forecast.n0(name)[60:]).all()
        assert 0 < forecast.signal_to_noise(name) == pytest.approx(forecast.signal_to_noise(name, lmax=60))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: small(sky_fraction=40), "sky fraction"),
        (lambda: small(sky_fraction=float("nan")), "sky fraction"),
        (lambda: small(n_splits=1000), "splits"),
        (lambda: small(lmax_phi=1000), "lmax_phi"),
        (lambda: small(n_splits=2).signal_to_noise("qe-cross"), "four splits"),
        (lambda: shared().signal_to_noise("qe", lmax=101), "lmax_phi = 100"),
        (lambda: small(harden="mask").n0("map"), "Only the QE"),
        (lambda: shared().n1("mapcross"), "Did you mean 'map-cross'"),
        (lambda: tl.Forecast(THEORY, shared().experiment), "shrunk"),
    ],
)
def test_bad_arguments_are_named(call, words):
    with pytest.raises(tl.InputError, match=words):
        call()
