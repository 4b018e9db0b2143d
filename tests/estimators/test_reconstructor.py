import healpy as hp
import numpy as np
import pytest
import torch

import torchlens as tl
from skies import apart, cap, correlation, small
from torchlens.model.simulation import convergence
from torchlens.sphere import dot, spectrum

CARD = torch.cuda.is_available()
THEORY, EXPERIMENT = small("s4-p", 80)
SPLITS = tl.simulate(THEORY, EXPERIMENT, device="cpu").splits


def test_the_map_beats_the_qe_and_all_are_normalised():
    theory, experiment = small("s4-p", 20)
    sky, rec = tl.simulate(theory, experiment), tl.Reconstructor(theory, experiment)
    found = {name: rec.estimate(sky.splits, name) for name in tl.ESTIMATORS}
    for suffix in ("", "-cross"):
        quality = [
            correlation(convergence(found[kind + suffix].phi_wiener), sky.kappa) for kind in ("qe", "map")
        ]
        assert quality[1] > 1.05 * quality[0]
    for estimate in found.values():
        amplitude = spectrum(estimate.phi, sky.phi)[5:50] / spectrum(sky.phi)[5:50]
        assert float(amplitude.mean()) == pytest.approx(1, abs=0.05)
    ell = np.arange(201)
    kappa = hp.almxfl(found["map"].phi.cpu().numpy(), ell * (ell + 1) / 2)
    np.testing.assert_allclose(found["map"].kappa.cpu(), kappa, rtol=1e-5)


def test_gradient_spectra_change_weights_and_response_together():
    theory, experiment = small("so-tp", 15)
    splits = tl.simulate(theory, experiment).splits
    plain, other = (
        tl.Reconstructor(theory, experiment, gradient_spectra=g).quadratic(splits) for g in (False, True)
    )
    assert 0.003 < apart(other.phi, plain.phi) < 0.2
    assert float(dot(other.kappa, plain.kappa) / dot(plain.kappa, plain.kappa)) == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("engine", ["harmonics", "triton"])
@pytest.mark.parametrize("masked", [False, True])
def test_the_gpu_engines_give_the_cpus_map(engine, masked):
    """On a card at lmax 200, and in the emulator at lmax 15."""
    theory, experiment = small("so-tp", 15 if CARD else 200)
    options = {"steps": 5 if CARD else 2 - masked, "mean_field": False}
    if masked:
        mask = cap(tl.Healpix(128 if CARD else 8), 0.7)
        experiment = experiment.replace(fields="TP" if CARD else "P", mask=mask, pixel_window=True)
    splits = tl.simulate(theory, experiment, 2, device="cpu").splits
    exact = tl.Reconstructor(theory, experiment, device="cpu", precision="double")
    data = exact.prepare(splits)
    rec = tl.Reconstructor(theory, experiment, device="cuda" if CARD else "cpu", engine=engine)
    found = rec.iterative(splits, **options)
    assert found.phi.device.type == ("cuda" if CARD else "cpu")
    squares = spectrum(found.phi_wiener.cpu() - exact.iterative(data, **options).phi_wiener).numpy()
    modes = 2 * np.arange(squares.size) + 1
    assert np.average(squares * data.estimators.posterior.curvature, weights=modes) < 0.01**2


def test_inputs_are_left_alone_and_results_repeat():
    splits, rec = SPLITS.clone(), tl.Reconstructor(THEORY, EXPERIMENT, device="cpu")
    data = rec.prepare(splits)
    first = rec.iterative(data)
    assert torch.equal(splits, SPLITS) and torch.equal(rec.iterative(data).phi, first.phi)


def test_a_diverging_iteration_returns_no_map():
    """Noise far above what the filter assumes leaves the cross-only loss without a maximum."""
    theory, experiment = small("act-t", 80)
    splits = tl.simulate(theory, experiment.replace(noise_t=10 * experiment.noise_t), 2).splits
    for recipe in ("fast", "paper"):
        with pytest.raises(tl.ConvergenceError, match=r"diverged.*need not have a maximum"):
            tl.Reconstructor(theory, experiment).iterative(splits, recipe=recipe)


def test_running_out_of_steps_returns_no_map(monkeypatch):
    monkeypatch.setattr("torchlens.estimators.recipe.MAX_STEPS", 3)
    with pytest.raises(tl.ConvergenceError, match="did not converge in 3 steps"):
        tl.Reconstructor(THEORY, EXPERIMENT).iterative(SPLITS)


def test_a_job_too_large_is_refused_before_it_starts(monkeypatch):
    rec = tl.Reconstructor(THEORY, EXPERIMENT)
    data = rec.prepare(SPLITS)
    cost = rec.cost(data)
    assert cost.seconds > 0 and cost.memory > rec.cost(data, ["qe"]).memory
    monkeypatch.setattr("torchlens.sphere.memory.free_memory", lambda device: cost.memory // 2)
    with pytest.raises(tl.ResourceError, match="GiB are free"):
        rec.iterative(data)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"device": "cuda:99"}, "no device 'cuda:99'"),
        ({"engine": "duck"}, "Did you mean 'ducc'"),
        ({"precision": "half"}, "Unknown precision"),
        ({"lmax_unlensed": 40}, "lmax_unlensed must be"),
        ({"lmax_unlensed": 300}, "spectra are too short"),
        ({"mean_field_sims": 1}, "mean_field_sims"),
        ({"map_mean_field_sims": 1}, "unless 0"),
    ],
)
def test_bad_settings(options, words):
    with pytest.raises(tl.TorchlensError, match=words):
        tl.Reconstructor(THEORY, EXPERIMENT, **options)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (
            lambda rec: tl.Reconstructor(tl.Theory.planck2018(), EXPERIMENT),
            "shrunk by 1 and the experiment by 80",
        ),
        (lambda rec: rec.iterative(SPLITS, recipe="papr"), "Did you mean 'paper'"),
        (lambda rec: rec.iterative(SPLITS, tolerance=0.1, steps=3), "not both"),
        (lambda rec: rec.estimate(SPLITS, "qe", mean_feild=False), "Did you mean 'mean_field'"),
        (lambda rec: rec.estimate(SPLITS, "map", Steps=2), "Did you mean 'steps'"),
        (lambda rec: rec.pairs(SPLITS, "qe", partition=1), "Did you mean 'partitions'"),
        (lambda rec: rec.pairs(SPLITS, subset=(0, 1)), "Unknown keyword 'subset'"),
        (lambda rec: rec.quadratic(SPLITS, subset=[1, 1]), "different splits"),
        (lambda rec: rec.quadratic(SPLITS, subset=[0, 4]), "from 0 to 3"),
        (lambda rec: rec.pairs(SPLITS[:1], "qe"), "two splits"),
        (lambda rec: rec.gradient(SPLITS, SPLITS[0]), "one healpy alm"),
        (lambda rec: rec.gradient(SPLITS, SPLITS[0, 0] * np.nan), "finite"),
        (lambda rec: rec.quadratic(tl.Reconstructor(THEORY, EXPERIMENT).prepare(SPLITS)), "another"),
    ],
)
def test_bad_calls(call, words):
    with pytest.raises(tl.InputError, match=words):
        call(tl.Reconstructor(THEORY, EXPERIMENT))
