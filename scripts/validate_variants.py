"""Foreground bias, the curl and delensing, on simulated small skies. Errors are those of the mean."""

import argparse
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import torchlens as tl
from torchlens.model.experiment import ARCMIN
from torchlens.model.fields import Lensing
from torchlens.model.random import white_alm
from torchlens.model.simulation import Simulator, convergence
from torchlens.sphere import Grid, almxfl, get_engine, resize, spectrum

EDGES = (40, 200, 500, 1000, 2000)  # in multipoles of the real sky
RESIDUE = 0.05  # the share of the sources' amplitude that cleaning leaves
ENGINE = get_engine("cpu")


def small(preset: str, shrink: int) -> tuple[tl.Theory, tl.Experiment]:
    return tl.Theory.planck2018().shrunk(shrink), tl.Experiment.preset(preset).shrunk(shrink)


def bands(values: NDArray | Tensor, weights: NDArray, shrink: int) -> NDArray:
    """The weighted mean over the modes of each band."""
    ell = np.arange(len(weights))
    inside = np.array([(ell * shrink >= low) & (ell * shrink < high) for low, high in pairwise(EDGES)])
    modes = inside * (2 * ell + 1) * weights
    return modes @ np.asarray(values)[: len(ell)] / modes.sum(1)


def amplitude(found: Tensor, truth: Tensor, power: NDArray, shrink: int) -> NDArray:
    """The cross-spectrum with the truth over the truth's spectrum, whose mean is `power`."""
    whiten = np.divide(1, power, out=np.zeros_like(power), where=power > 0)
    cross, auto = (spectrum(alm, truth).numpy() * whiten for alm in (found, truth))
    return bands(cross, power > 0, shrink) / bands(auto, power > 0, shrink)


def row(label: str, draws: Iterable[NDArray]) -> None:
    values = np.array(list(draws))
    errors = values.std(0, ddof=1) / np.sqrt(len(values))
    print(f"| {label} |", *(f"{v:.4f} +- {e:.4f} |" for v, e in zip(values.mean(0), errors, strict=True)))


def poisson_sources(kappa: Tensor, experiment: tl.Experiment, seed: int) -> Tensor:
    """Beam-convolved: one per 30 square arcmin, with the power of 15 uK arcmin, and a density 1 + 4 kappa."""
    shrink, lmax = experiment.shrink, experiment.lmax
    grid = Grid.gauss_legendre(4 * lmax)
    rings, density = ENGINE.rings(grid, lmax), 1 / (30 * (shrink * ARCMIN) ** 2)
    area = np.repeat(grid.weights, grid.nphi)
    mean = density * area * np.maximum(1 + 4 * rings.synthesis(kappa[None])[0].numpy(), 0)
    flux = 15 * shrink * ARCMIN / np.sqrt(density)
    counts = np.random.default_rng(seed).poisson(mean) - density * area
    return almxfl(rings.adjoint(flux * counts[None]), experiment.common_beam(lmax))


def with_sources(rec: tl.Reconstructor, name: str, sky: tl.Sky, sources: Tensor) -> Tensor:
    """The mean estimate over both signs of the sources, which cancels their chance product with the CMB."""
    estimates = []
    for sign in (1, -1):
        data = rec.prepare(sky.splits, seed=0)
        added = sign * data.noise.weigh(sources[None])
        data.plain.add_(added)
        data.weighted[:, 1:] += RESIDUE * added
        estimates.append(rec.estimate(data, name, steps=5).phi)
    return (estimates[0] + estimates[1]) / 2


def foregrounds(shrink: int, count: int) -> None:
    """The bias is measured against sources of the same power that do not follow the lensing."""
    theory, experiment = small("act-t", shrink)
    settings: dict[str, dict[str, Any]] = {
        "plain": {},
        "hardened": {"harden": "sources"},
        "cleaned leg, 10 uK arcmin": {"cleaned": {}},
        "cleaned leg, 25 uK arcmin": {"cleaned": {"noise_t": 25.0 * shrink}},
        "gradient_lmax = 2000": {"gradient_lmax": 2000 // shrink},
    }
    signal = theory.phi[: experiment.lmax + 1]
    recs = {label: tl.Reconstructor(theory, experiment, device="cpu", **s) for label, s in settings.items()}
    biases: dict[tuple[str, str], list[NDArray]] = {}
    for seed in range(count):
        sky = tl.simulate(theory, experiment, 2, seed, device="cpu")
        kappa, iterate = convergence(sky.phi), seed < count // 4
        sources, unrelated = (poisson_sources(share * kappa, experiment, seed) for share in (1, 0))
        for label, rec in recs.items():
            for name in ["qe-cross"] + ["map-cross"] * (iterate and label != "hardened"):
                change = with_sources(rec, name, sky, sources) - with_sources(rec, name, sky, unrelated)
                biases.setdefault((name, label), []).append(amplitude(change, sky.phi, signal, shrink))
    print("Bias of the cross-spectrum with the true potential, as a share of it")
    for (name, label), draws in sorted(biases.items(), key=lambda item: item[0][0], reverse=True):
        row(f"{name}, {label}", draws)
    print("N0 of qe over the plain one's, and the signal-to-noise of its spectrum on this small sky")
    plain = tl.Forecast(theory, experiment).n0("qe")
    for label, options in settings.items():
        forecast = tl.Forecast(theory, experiment, **options)
        ratios = bands(np.r_[0, 0, forecast.n0("qe")[2:] / plain[2:]], signal > 0, shrink)
        print(
            f"| {label} |", *(f"{ratio:.2f} |" for ratio in ratios), f"{forecast.signal_to_noise('qe'):.2f} |"
        )


def curl(shrink: int, count: int) -> None:
    theory, experiment = small("s4-p", shrink)
    rec, lmax = tl.Reconstructor(theory, experiment, device="cpu"), experiment.lmax
    simulator, signal = Simulator(theory, experiment, ENGINE, None), theory.phi[: lmax + 1]
    predicted = tl.Forecast(theory, experiment, curl=True).n0("map", curl=True)
    rows: dict[str, list[NDArray]] = {}
    for seed in range(count):
        key, reach = ("curl", seed), experiment.lmax_sky
        unlensed = simulator.gaussian_sky(key, "unlensed", reach)
        phi, pattern = almxfl(white_alm(key, 2, reach, ENGINE)[0], np.sqrt(theory.phi))
        null = None
        for share in (0, 0.01, 0.1):
            lensing = Lensing(ENGINE, "eb", reach, lmax, 2 * reach, torch.stack([phi, share**0.5 * pattern]))
            sky, beam = lensing(unlensed), experiment.common_beam(lmax)
            splits = [simulator.observe(sky, (*key, index), beam, 4.0) for index in range(4)]
            estimate = rec.iterative(splits, curl=True)
            assert estimate.curl is not None
            truth, found = resize(pattern, lmax), {}
            found[f"potential, curl at {share}"] = amplitude(estimate.phi, resize(phi, lmax), signal, shrink)
            if null is None:
                null, noise = estimate.curl, np.r_[0, 0, spectrum(estimate.curl).numpy()[2:] / predicted[2:]]
                found["no curl: amplitude of one at 0.01"] = amplitude(null, 0.1 * truth, signal, shrink)
                found["no curl: power over the co-add's N0"] = bands(noise, signal > 0, shrink)
            else:
                change = estimate.curl - null
                found[f"curl at {share}"] = amplitude(change, share**0.5 * truth, signal, shrink)
            for label, values in found.items():
                rows.setdefault(label, []).append(values)
    print("Recovered amplitudes. The curl's spectrum is given as a share of the potential's")
    for label in sorted(rows):
        row(label, rows[label])


def delensing(shrink: int, count: int) -> None:
    theory, experiment = small("s4-p", shrink)
    experiment = experiment.replace(lmin_b=-(-200 // shrink))
    rec, forecast = tl.Reconstructor(theory, experiment, device="cpu"), tl.Forecast(theory, experiment)
    left: dict[str, list[NDArray]] = {name: [] for name in ("qe", "map")}
    predicted = {name: forecast.residual_b(name) for name in left}
    ell = np.arange(len(predicted["qe"]))
    modes = (2 * ell + 1) * (ell >= experiment.lmin)
    lensed = modes @ theory.lensed["bb"][ell]
    for seed in range(count):
        splits = tl.simulate(theory, experiment, 4, seed, device="cpu").splits
        data, b_modes = rec.prepare(splits), rec.large_scale_b(splits)
        for name, draws in left.items():
            residual = modes @ b_modes.power(rec.estimate(data, name).b_template())
            draws.append(np.array([residual / lensed, residual / (modes @ predicted[name])]))
    print("Residual B power at l = 40 to 200: over the lensed theory, and over the prediction")
    for name, draws in left.items():
        row(f"{name}, predicted {modes @ predicted[name] / lensed:.4f}", draws)


if __name__ == "__main__":
    checks = {check.__name__: check for check in (foregrounds, curl, delensing)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=checks)
    parser.add_argument("--shrink", type=int, default=16)
    parser.add_argument("--skies", type=int, default=16)
    arguments = parser.parse_args()
    print("Bands of L on the real sky:", ", ".join(f"{low}-{high}" for low, high in pairwise(EDGES)))
    checks[arguments.check](arguments.shrink, arguments.skies)
