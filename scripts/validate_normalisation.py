"""How closely the maps follow the true convergence, with the fiducial response and with the measured one.

python scripts/validate_normalisation.py response                      # all cases
python scripts/validate_normalisation.py response --only so-t wide-t --pairs 16
python scripts/validate_normalisation.py time --shrink 4

`response` gives <C(estimate, input)> / <C(input)> in bands of the real sky's L, with the input cut to the
observed sky. Skies come in pairs with the same CMB and noise and opposite potentials, whose seeds are not
those of the measurement. `time` gives the process time of a first estimate, and the measurement's part of it.
"""

import argparse
from dataclasses import replace

import footprints
import numpy as np
import torch
import validate_surveys
from measure import Stopwatch, hardware, header, row

import torchlens as tl
from torchlens.estimators.mean_field import Estimators
from torchlens.estimators.response import reciprocal
from torchlens.model.experiment import PRESETS
from torchlens.model.mocks import Mocks
from torchlens.model.simulation import convergence
from torchlens.sphere import almxfl, resize, spectrum

EDGES = (40, 200, 500, 1000, 2000, 3000)
DEEP_T = {"noise_t": 1.5, "beam_fwhm": 1.0, "lmax": 4000}
GROUND_T = {"noise_t": 4.0, "lmin": 500, "lmax": 3500, "knee_t": 2000}
# The preset, the changes to it, and any footprint.
SURVEYS = {
    "act-t": ("act-t", {}, None),
    "so-t": ("so-t", {}, None),
    "so-tp": ("so-tp", {}, None),
    "s4-p": ("s4-p", {}, None),
    "deep-t": ("so-t", DEEP_T, None),
    "ground-t": ("so-t", GROUND_T, None),
    "shallow-p": ("s4-p", {"noise_t": 2.5, "beam_fwhm": 2.0, "lmax": 3000}, None),
    "low-tp": ("so-tp", {"noise_t": 4.0, "beam_fwhm": 5.0, "lmin": 30, "lmax": 1500}, None),
    "wide-t": ("so-t", {}, "wide"),
    "wide-tp": ("so-tp", {"noise_t": 3.0}, "wide"),
    "wide-p": ("s4-p", {}, "wide"),
    "field-p": ("s4-p", {}, "deep"),
    "stripes-t": ("act-t", {"stripes": (90, 50)}, "car-wide"),
    "tapered-t": ("act-t", {}, "tapered"),
}
# The estimator's name and keywords.
SETTINGS = {
    "map": ("map", {}),
    "map-cross": ("map-cross", {}),
    "pair": ("map-cross", {"subset": (0, 1)}),
    "one-step": ("map", {"steps": 1}),
    "paper": ("map", {"recipe": "paper"}),
    "given": ("map", {"mean_field": None}),  # the QE's, so that no MAP is simulated under the mask
    "qe": ("qe", {}),
}


def survey(name, shrink):
    preset, changes, footprint = SURVEYS[name]
    if footprint in footprints.FOOTPRINTS:
        return footprints.survey(footprint, shrink, preset=preset, **changes)
    if footprint == "car-wide":
        return validate_surveys.small(footprint, PRESETS[preset] | changes, shrink)
    experiment = tl.Experiment.preset(preset, **changes).shrunk(shrink)
    if footprint == "tapered":  # a hemisphere, whose edge is 1 degree of the real sky wide
        theta = tl.Healpix(2 ** int(np.ceil(np.log2(experiment.lmax / 2)))).angles()[0]
        mask = np.sin(np.pi / 2 * np.clip((theta - np.pi / 2) / np.radians(shrink), 0, 1)) ** 2
        experiment = experiment.replace(mask=mask, filter="isotropic", pixel_window=False)
    return tl.Theory.planck2018().shrunk(shrink), experiment


def observed(kappa, experiment, engine):
    """The convergence times the mask, or times its square under the isotropic filter."""
    if experiment.coverage is None:
        return kappa
    sampler = experiment.pixels.sampler(engine, tl.sphere.lmax_of(kappa), False)
    weight = experiment.coverage.mask ** (1 if experiment.pixel_filter else 2) * experiment.pixels.area
    return sampler.adjoint(sampler.synthesis(kappa[None]) * sampler.take(weight))[0]


def responses(rec, settings, pairs):
    """For each setting, the fiducial and the measured response in bands, and the error of either."""
    experiment = rec.experiment
    data = rec.prepare(tl.simulate(rec.theory, experiment, device="cpu").splits)
    mocks, big_l = Mocks(rec.theory, data.noise).unrepeated(), np.arange(rec.settings.lmax_phi + 1)
    band = np.digitize(experiment.shrink * big_l, EDGES)
    shape = (big_l * (big_l + 1.0)) ** 2 * rec.theory.phi[big_l]
    weights = np.array([(band == b) * (2 * big_l + 1) * (shape > 0) for b in range(1, len(EDGES))])
    weights = weights[weights.any(1)] / np.where(shape > 0, shape, 1)
    crosses, powers = {setting: [] for setting in settings}, []
    for index in range(pairs):
        found, key = dict.fromkeys(settings, 0), ("normalisation", index)
        for sign in (-1, 1):
            sky, phi = mocks.simulator.lensed_sky(key, None, sign)
            data = replace(data, weighted=mocks.splits(sky, key, data.weights))
            for setting in settings:
                found[setting] += sign / 2 * both_maps(rec, data, *SETTINGS[setting])
        truth = observed(convergence(resize(phi, rec.settings.lmax_phi)), experiment, rec.engine.whole)
        powers.append(weights @ spectrum(truth).numpy())
        for setting in settings:
            crosses[setting].append(spectrum(found[setting], truth).numpy() @ weights.T)
    for setting, cross in crosses.items():
        ratios = np.sum(cross, 0) / np.sum(powers, 0)
        scatter = (np.array(cross)[:, 1] - ratios[1] * np.array(powers)) / np.mean(powers, 0)
        yield setting, *ratios, scatter.std(0, ddof=1) / np.sqrt(pairs)


def both_maps(rec, data, name, options):
    """The convergence as `fiducial=True` gives it, and as the default does."""
    if "mean_field" in options:
        options = {"mean_field": rec.quadratic(data, name.endswith("cross")).mean_field}
    found, posterior = rec.estimate(data, name, **options), data.estimators.posterior
    fiducial = found.response if name.startswith("qe") else posterior.wiener_weight
    return torch.stack([almxfl(found.kappa, found.response * reciprocal(fiducial)), found.kappa])


def timed(rec, splits, setting):
    """The seconds of a first estimate without the measurement, and those of the measurement."""
    stages = [(Estimators, "map_response"), (Estimators, "_trial"), (Estimators, "_control")]
    name, options = SETTINGS[setting]
    with Stopwatch({"measurement": stages}, "cpu") as watch:
        rec.estimate(splits, name, **options)
    return watch.seconds[None], watch.seconds["measurement"]


def figures(values):
    return " ".join(f"{value:.3f}" for value in values)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=("response", "time"))
    parser.add_argument("--only", nargs="+", choices=SURVEYS, default=list(SURVEYS))
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=["map", "map-cross"])
    parser.add_argument("--shrink", type=int, default=16)
    parser.add_argument("--pairs", type=int, default=8)
    args = parser.parse_args()
    print(hardware())
    if args.part == "response":
        header("Survey", "Setting", "Fiducial", "Measured", "Error")
    else:
        header("Survey", "Setting", "Seconds", "Measurement", "Share")
        tiny = survey("so-tp", 100)
        tl.Reconstructor(*tiny, device="cpu").iterative(tl.simulate(*tiny).splits)  # loads the kernels
    for name in args.only:
        case = survey(name, args.shrink)
        if args.part == "response":
            for setting, *found in responses(
                tl.Reconstructor(*case, device="cpu"), args.settings, args.pairs
            ):
                row(name, setting, *map(figures, found))
            continue
        splits = tl.simulate(*case, device="cpu").splits
        for setting in args.settings:
            seconds, extra = timed(tl.Reconstructor(*case, device="cpu"), splits, setting)
            row(name, setting, seconds, extra, f"{extra / seconds:.0%}")


if __name__ == "__main__":
    main()
