"""Compare the conditioning of lensing covariances: `python scripts/validate_lensing_covariance.py DIR`.

The true covariance is that of many small QE skies. Each trial draws a few simulations and one data
vector from it, conditions their covariance, and fits the lensing amplitude.
"""

import argparse
from pathlib import Path

import healpy as hp
import numpy as np
from scipy.special import ndtr

import torchlens as tl
from torchlens.bandpowers.lensing_covariance import SCHEMES, condition_lensing

SHRINK, NSIDE = 32, 64
EDGES = SHRINK * np.array(
    [2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 14, 16, 18, 20, 23, 26, 29, 32, 36, 40, 45, 50, 56, 62, 69, 77]
)
CASES = ("RDN0", "no RDN0", "masked")


def skies(folder, case, count):
    """The simulations' band powers, the fiducial ones, their Gaussian variance and their multipoles."""
    folder = folder.absolute() / case.replace(" ", "-")
    folder.mkdir(parents=True, exist_ok=True)
    experiment = {"preset": "so-t"}
    if case == "masked":
        theta, _ = hp.pix2ang(NSIDE, np.arange(12 * NSIDE**2))
        mask = np.sin(np.clip((np.radians(70) - theta) / np.radians(15), 0, 1) * np.pi / 2) ** 2
        hp.write_map(folder / "mask.fits", mask, dtype=np.float32, overwrite=True)
        experiment |= {"mask": str(folder / "mask.fits"), "filter": "isotropic", "pixel_window": False}
    run = {"simulations": count, "rdn0_simulations": 2 * (case != "no RDN0"), "n1_simulations": 0}
    config = {"output": str(folder), "shrink": SHRINK, "estimators": ["qe"], "experiment": experiment}
    result = tl.run(config | {"run": run | {"bins": EDGES.tolist(), "noise": "model"}})
    bands = result.estimators["qe"]
    gaussian = 2 * (bands.fiducial + bands.n0 + bands.n1) ** 2 / np.diff(result.edges**2)
    return bands.simulations, bands.fiducial, gaussian, SHRINK * result.multipoles


def compare(simulations, fiducial, gaussian, multipoles, samples, trials):
    """Rows of: scheme, extra scatter, reported error and coverage, in units of the true error."""
    root = np.linalg.cholesky(truth := np.cov(simulations.T))
    sigma = (fiducial @ np.linalg.solve(truth, fiducial)) ** -0.5
    random, bins, found = np.random.default_rng(0), len(truth), []
    for _ in range(trials):
        raw = np.cov(root @ random.standard_normal((bins, samples)))
        matrices = [
            condition_lensing(raw, samples, gaussian, multipoles, scheme, fiducial) for scheme in SCHEMES
        ]
        matrices.insert(1, raw * (samples - 1) / (samples - bins - 2))
        weights = np.array([np.linalg.solve(matrix, fiducial) for matrix in matrices])
        fisher = weights @ fiducial
        # The data's scatter through given weights needs no sampling.
        found.append([np.linalg.norm(weights @ root, axis=1) / fisher, fisher**-0.5])
    actual, reported = np.swapaxes(found, 0, 1) / sigma
    covered = 100 * (2 * ndtr(reported / actual) - 1)
    for index, name in enumerate([SCHEMES[0], "none, Hartlap", *SCHEMES[1:]]):
        scatter = np.sqrt(np.mean(actual[:, index] ** 2) - 1)
        errors = (
            np.array([(actual[:, index] ** 2).std() / (2 * scatter), covered[:, index].std()]) / trials**0.5
        )
        coverage = f"{covered[:, index].mean():.1f} ± {errors[1]:.1f}"
        yield name, f"{scatter:.2f} ± {errors[0]:.3f}", f"{np.median(reported[:, index]):.2f}", coverage


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--skies", type=int, default=1000)
    parser.add_argument("--simulations", type=int, default=50)
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    options = parser.parse_args()
    print("| Skies | Scheme | Extra scatter | Reported error | Coverage, % |")
    for case in options.cases:
        saved = options.folder / f"{case}-{options.skies}.npz"
        if not saved.exists():
            np.savez(saved, *skies(options.folder, case, options.skies))
        with np.load(saved) as arrays:
            for row in compare(*arrays.values(), options.simulations, options.trials):
                print(f"| {case} | {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
