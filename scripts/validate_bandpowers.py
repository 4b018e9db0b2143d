"""Are the band powers of `run` unbiased, and do their errors cover? On small skies.

    python scripts/validate_bandpowers.py FOLDER [mismatch] [coverage] [masked] [temperature]

Many data skies share one set of simulations. The work is kept in FOLDER, so a rerun resumes.
"""

import argparse
from pathlib import Path

import numpy as np
from scipy import stats

import torchlens as tl
from torchlens.io import write_alm, write_map
from torchlens.model.partial_lensing import PartialLensing

LOUDER = 1.3  # the data's noise power over the experiment's
BINS = [50, 100, 200, 300, 450, 600, 800, 1000, 1300, 1600, 2000, 2500, 3000]


def survey(preset, shrink, **changes):
    return tl.Theory.planck2018().shrunk(shrink), tl.Experiment.preset(preset).shrunk(shrink).replace(
        **changes
    )


def analyse(folder, preset, shrink, splits, estimators=tl.ESTIMATORS, experiment=None, **run):
    paths = [folder / f"split{index}.fits" for index in range(len(splits))]
    for path, split in zip(paths, splits, strict=True):
        (write_alm if split.is_complex() else write_map)(path, split, overwrite=True)
    config = {"output": folder, "shrink": shrink, "estimators": list(estimators), "data": {"splits": paths}}
    config["experiment"] = {"preset": preset} | (experiment or {})
    return tl.run(
        config | {"run": {"noise": "model", "n1_simulations": 0, "bins": BINS, "report": False} | run}
    )


def mean_amplitude(results, name, values):
    """Its error has the scatter of the skies, and that of the simulations and draws which they share."""
    bands = results[0][name]
    found = np.array([bands.amplitude(values(result[name]))[0] for result in results])
    sigma = bands.amplitude()[1]
    shared = np.linalg.norm(bands.amplitude(np.diag(bands.errors["total"]))[0])
    error = np.hypot(max(found.std(ddof=1), sigma) / np.sqrt(len(found)), shared)
    return f"{found.mean():.3f} +- {error:.3f} (scatter {found.std(ddof=1):.3f}, stated {sigma:.3f})"


def loud_sky(options, seed):
    theory, experiment = survey("s4-p", options.shrink)
    return tl.simulate(theory, experiment.replace(noise_t=experiment.noise_t * LOUDER**0.5), seed=seed).splits


def loud_results(options, name="loud", estimators=tl.ESTIMATORS, skies=1):
    run = {"simulations": options.simulations * (1 + (skies > 1)), "rdn0_simulations": options.draws}
    return [
        analyse(options.folder / name, "s4-p", options.shrink, loud_sky(options, seed), estimators, **run)
        for seed in range(options.skies * skies)
    ]


def mismatch(options):
    print(f"Amplitudes of {options.skies} skies with {LOUDER} times the simulations' noise power")
    results = loud_results(options)
    for name in tl.ESTIMATORS:
        print(f"  {name:<10} with RDN0:        {mean_amplitude(results, name, lambda b: b.values)}")
        print(f"  {'':<10} simulations alone: {mean_amplitude(results, name, lambda b: b.raw - b.bias)}")


def coverage(options):
    """The covariance of one loud sky, whose simulations have the noise of its splits, against all of them."""
    crosses = ["qe-cross", "map-cross"]
    run = {"simulations": options.simulations, "rdn0_simulations": options.draws, "noise": "splits"}
    default = analyse(
        options.folder / "default", "s4-p", options.shrink, loud_sky(options, 0), crosses, **run
    )
    print(f"Noise measured from the splits, over the model's: {default.noise_colour[:, 2:].mean(1).round(3)}")
    every = loud_results(options)
    cases = [(name, "estimators", every) for name in crosses]
    many = loud_results(options, "loud-qe", crosses[:1], 8)
    for name, kind, results in [*cases, (crosses[0], "estimators", many), (crosses[0], "curls", many)]:
        stated = getattr(default, kind)[name]
        found = [getattr(result, kind)[name] for result in results]
        deviations = np.array([bands.values - bands.fiducial for bands in found])
        if kind == "estimators":
            amplitudes, sigma = stated.amplitude(deviations + stated.fiducial)
            scatter = amplitudes.std(ddof=1)
            print(f"  {name}, {len(found)} skies: amplitudes scatter by {scatter:.3f}; stated {sigma:.3f}")
        for label, covariance in (("splits", stated.covariance), ("model", found[0].covariance)):
            chi2 = (deviations * np.linalg.solve(covariance, deviations.T).T).sum(1)
            inside = (np.abs(deviations) < np.sqrt(np.diag(covariance))).mean()
            low = (stats.chi2.sf(chi2, len(covariance)) < 0.05).sum()
            chi2 /= len(covariance)
            print(
                f"  {name} {kind}, {len(found)} skies, noise = {label}: {inside:.1%} within 1 sigma; "
                f"chi2 per bin {chi2.mean():.2f} +- {stats.sem(chi2):.2f}; {low} with PTE under 0.05"
            )


def masked(options):
    """Half the sky, with holes, a depth that varies threefold, and louder noise than the simulations'."""
    shrink, folder = options.masked_shrink, options.folder / "masked"
    theory, experiment = survey("s4-p", shrink, pixel_window=False)
    pixels = tl.Healpix(64)
    theta, phi = pixels.angles()
    holes = np.cos(5 * theta) * np.cos(4 * phi) > 0.97
    mask = ((np.abs(np.cos(theta) + 0.2) < 0.5) & ~holes).astype(np.float32)
    ivar = pixels.area / experiment.white_power()[0] * (1 + 0.5 * np.cos(phi))
    files = {"mask": folder / "mask.fits", "ivar": folder / "ivar.fits"}
    for path, plane, units in zip(files.values(), (mask, ivar), ("", "uK^-2"), strict=True):
        write_map(path, plane, units=units, overwrite=True)
    files["pixel_window"] = False
    observed = experiment.replace(mask=mask, ivar=ivar / LOUDER)
    run = {"bins": BINS[1::2], "rdn0_simulations": options.draws // 2}
    for estimators, count in ((["qe-cross"], 3), (["map-cross"], 1)):
        run["simulations"] = count * options.simulations // 2
        for amplitude in (1.0, 1.3)[: 1 + (count > 1)]:
            seeds, true = range(count * options.skies), stronger(theory, amplitude)
            skies = (tl.simulate(true, observed, seed=seed).splits for seed in seeds)
            results = [analyse(folder, "s4-p", shrink, sky, estimators, files, **run) for sky in skies]
            found = mean_amplitude(results, estimators[0], lambda bands: bands.values)
            print(f"Masked, {len(results)} skies with amplitude {amplitude}: {estimators[0]} gives {found}")


def stronger(theory, amplitude):
    phi, lmax = amplitude * theory.phi, theory.lmax("lensed")
    lensed = theory.lensed if amplitude == 1 else PartialLensing(theory.unlensed, phi, "teb", lmax)(phi)
    return tl.Theory(theory.unlensed, lensed, phi, shrink=theory.shrink)


def temperature(options):
    """The same `act-t` skies with the experiment's noise and with more, and each kind of simulated noise."""
    theory, experiment = survey("act-t", options.shrink)
    names, run = ["qe-cross", "map-cross"], {"simulations": 8, "rdn0_simulations": 6}
    folder, louder = options.folder / "act-t", experiment.replace(noise_t=LOUDER**0.5 * experiment.noise_t)
    for noise in ("model", "splits"):
        changes = {name: [] for name in names}
        for seed in range(options.skies):
            skies = (tl.simulate(theory, one, seed=seed).splits for one in (experiment, louder))
            plain, loud = (
                analyse(folder, "act-t", options.shrink, s, names, noise=noise, **run) for s in skies
            )
            for name in names:
                changes[name].append(plain[name].amplitude(loud[name].values - plain[name].values)[0])
        for name, found in changes.items():
            print(f"act-t, noise = {noise}: {name} changes by {np.mean(found):.3f} +- {stats.sem(found):.3f}")


def main():
    checks = {check.__name__: check for check in (mismatch, coverage, masked, temperature)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("checks", nargs="*", default=list(checks))
    parser.add_argument("--shrink", type=int, default=25)
    parser.add_argument("--masked-shrink", type=int, default=40)
    parser.add_argument("--skies", type=int, default=12)
    parser.add_argument("--simulations", type=int, default=60)
    parser.add_argument("--draws", type=int, default=24)
    options = parser.parse_args()
    for name in options.checks:
        checks[name](options)


if __name__ == "__main__":
    main()
