"""The figures of docs/calibration.md.

python scripts/validate_calibration.py mistakes    what `run` makes of the mistakes that analysts make
python scripts/validate_calibration.py sound       whether any sound sky is refused
python scripts/validate_calibration.py scatter     what fitting the gain costs in the amplitude's error
python scripts/validate_calibration.py cost        the time that the comparison takes
"""

import argparse
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import healpy as hp
import numpy as np
from footprints import survey
from measure import hardware, header, measured, row

import torchlens as tl
from torchlens.analysis.inputs import healpix_for
from torchlens.io import write_map

COSTED = (
    ("full", "s4-p", 16),
    ("full", "s4-p", 1),
    ("wide", "s4-p", 4),
    ("wide", "so-t", 3),
    ("deep", "s4-p", 2),
)


def power_law(shrink, level, slope):
    """C_l on the small sky, for D_l = level (l / 3000)^slope on the real one."""
    ell = np.maximum(np.arange(8000 // shrink) * shrink, 1.0)
    return 2 * np.pi * shrink**2 * level * (ell / 3000) ** slope / (ell * (ell + 1))


def foregrounds(shrink, level=22.0):
    """Sources and clusters in the proportions of 150 GHz, and a hundredth of the sources' power in P."""
    sources = power_law(shrink, level / 2, 2)
    return {"foreground_t": sources + power_law(shrink, level / 2, 0.7), "foreground_p": sources / 100}


def foreground_files(folder, level):
    """The keys of [experiment] that state those."""
    for key, curve in foregrounds(1, level).items():
        np.savetxt(folder / f"{key}.txt", np.column_stack([np.arange(curve.size), curve]))
    return {key: folder / f"{key}.txt" for key in ("foreground_t", "foreground_p")}


class Mistakes:
    """Each method gives the maps, changes to [experiment], and the mask, of one sky with one mistake."""

    def __init__(self, preset, shrink, seed):
        self.theory = tl.Theory.planck2018().shrunk(shrink)
        self.real = tl.Experiment.preset(preset, pixel_window=True)
        self.experiment, self.seed = self.real.shrunk(shrink), seed
        self.pixels, self.random = healpix_for(self.experiment.lmax), np.random.default_rng(seed)
        self.maps = self.sky(seed)
        self.galaxy = np.abs(np.cos(self.pixels.angles()[0])) < 0.3

    def sky(self, seed, theory=None, **changes):
        experiment = self.experiment.replace(**changes)
        return tl.simulate(theory or self.theory, experiment, seed=seed, pixels=self.pixels).splits.numpy()

    def rotated(self, maps):
        """From Galactic to equatorial coordinates."""
        planes = maps[0] if len(maps) == 1 else np.vstack([0 * maps[:1], maps])
        return np.atleast_2d(hp.Rotator(coord="GC").rotate_map_pixel(planes))[-len(maps) :]

    def with_galaxy(self):
        """Under the mask the maps hold emission that is thirty times as bright as the CMB."""
        return self.maps + 30 * self.sky(self.seed + 2000)[0] * self.galaxy

    def none(self):
        return self.maps, {}

    def calibration_5_percent_high(self):
        return 1.05 * self.maps, {}

    def beam_squared(self):
        return self.maps, {"beam_fwhm": 2**0.5 * self.real.beam_fwhm}

    def fwhm_doubled(self):
        return self.maps, {"beam_fwhm": 2 * self.real.beam_fwhm}

    def fwhm_in_degrees(self):
        return self.maps, {"beam_fwhm": self.real.beam_fwhm / 60}

    def pixel_window_wrongly_false(self):
        return self.maps, {"pixel_window": False}

    def one_split_in_another_frame(self):
        return [*self.maps[:3], self.rotated(self.maps[3])], {}

    def one_split_of_another_sky(self):
        return [*self.maps[:3], self.sky(self.seed + 1000)[3]], {}

    def nested_labelled_ring(self):
        return self.maps[..., hp.nest2ring(self.pixels.nside, np.arange(self.maps.shape[-1]))], {}

    def mask_inverted(self):
        return self.with_galaxy(), {"mask": self.galaxy}

    def mask_in_another_frame(self):
        return self.with_galaxy(), {"mask": self.rotated(1.0 * self.galaxy[None])[0] < 0.5}

    def shrink_left_on(self):
        whole = self.real.replace(lmin=2, lmax=self.experiment.lmax)
        return tl.simulate(
            tl.Theory.planck2018(), whole, seed=self.seed, pixels=self.pixels
        ).splits.numpy(), {}

    def bright_sources(self):
        """One in 30 square degrees of the real sky, as bright in its pixel as 5 times the map's rms."""
        sources = np.zeros(self.maps.shape[1:], np.float32)
        places = self.random.integers(sources.shape[1], size=max(1375 // self.experiment.shrink**2, 2))
        sources[:, places] = 5 * self.maps.std()
        return self.maps + sources, {}

    def difference_of_two_arrays(self):
        noiseless = self.sky(self.seed, noise_t=1e-4 * self.experiment.noise_t)
        return self.maps - noiseless, {}

    def foregrounds_not_stated(self):
        return self.sky(self.seed, **foregrounds(self.experiment.shrink)), {}


MISTAKES = [name for name in vars(Mistakes) if name[0] != "_"][4:]


def amplitude(arguments, preset, folder, maps, changes):
    """Of the cross-only QE, with its error; or the message of a refusal."""
    pixels, paths = healpix_for(tl.Experiment.preset(preset).lmax // arguments.shrink), []
    for index, split in enumerate(maps):
        paths.append(folder / f"split{index}.fits")
        write_map(paths[-1], split, pixels, overwrite=True)
    if "mask" in changes:
        write_map(folder / "mask.fits", changes["mask"].astype(np.float32), pixels, units="", overwrite=True)
        changes = {"mask": folder / "mask.fits"}
    config = {"output": folder / "out", "shrink": arguments.shrink, "estimators": ["qe-cross"]}
    config |= {"experiment": {"preset": preset, "pixel_window": True} | changes, "data": {"splits": paths}}
    config["run"] = {"simulations": 12, "rdn0_simulations": 12, "n1_simulations": 0, "report": False}
    try:
        return tl.run(config)["qe-cross"].amplitude()
    except tl.InputError as error:
        return str(error).replace(f"{folder}/", "")


def mistakes(arguments):
    header("preset", "mistake", "refused", "shift of the others, in errors", "a refusal")
    for preset in arguments.presets:
        found = {name: [] for name in arguments.only or MISTAKES}
        for seed in range(arguments.skies):
            with tempfile.TemporaryDirectory() as folder:
                sky = Mistakes(preset, arguments.shrink, seed)
                right = amplitude(arguments, preset, Path(folder), *sky.none())
                if isinstance(right, str):
                    raise SystemExit(f"The sky without a mistake was refused: {right}")
                for name, results in found.items():
                    result = amplitude(arguments, preset, Path(folder), *getattr(sky, name)())
                    results.append(result if isinstance(result, str) else (result[0] - right[0]) / right[1])
        for name, results in found.items():
            refusals = [result for result in results if isinstance(result, str)]
            shifts = [f"{result:+.2f}" for result in results if not isinstance(result, str)]
            message = refusals[0].split(": ", 1)[-1].split(". ")[0] if refusals else ""
            row(preset, name.replace("_", " "), f"{len(refusals)} of {len(results)}", shifts, message)


def differing(theory, random):
    """Spectra that are 3% off, in amplitude or from end to end, and up to 20% off in the lensing power."""
    scale, tilt = 0.03 * np.array([[1, 0], [-1, 0], [0, 1], [0, -1]])[random.integers(4)]
    factor = 1 + scale + tilt * (np.minimum(np.arange(theory.phi.size) * theory.shrink, 3000) / 1500 - 1)
    unlensed = {pair: cl * factor[: cl.size] for pair, cl in theory.unlensed.items()}
    return replace(theory, unlensed=unlensed, phi=random.uniform(0.8, 1.2) * theory.phi)


def sound(arguments):
    header("sky", "preset", "footprint", "foregrounds", "found", "gain", "verdict")
    refused = 0
    for seed in range(arguments.skies):
        random = np.random.default_rng(seed)
        preset = ("so-t", "s4-p", "act-t", "so-tp")[seed % 4]
        footprint = ("full", "wide", "full", "deep", "wide")[seed % 5]
        shrink = arguments.shrink // (2 if footprint == "deep" else 1)
        changes = {"beam_fwhm": random.uniform(1, 3), "lmin": int(random.integers(30, 600))}
        changes["noise_t"] = tl.Experiment.preset(preset).noise_t * random.uniform(0.7, 2)
        theory, experiment = survey(footprint.replace("full", "wide"), shrink, seed, preset, **changes)
        if footprint == "full":
            experiment = experiment.replace(ivar=None)
        level = random.choice([0, 5, 22])
        # The noise is not the model's either.
        true = experiment.replace(knee_t=random.uniform(0, 1500) / shrink, **foregrounds(shrink, level))
        splits = tl.simulate(differing(theory, random), true, seed=seed).splits
        try:
            fields = tl.agreement(tl.Reconstructor(theory, experiment).prepare(splits)).fields.values()
            cells = [one.foreground_level for one in fields], [one.gain for one in fields], "passed"
        except tl.InputError as error:
            refused, cells = refused + 1, ("", "", error)
        row(seed, preset, footprint, level, *cells)
    print(f"\n{refused} of {arguments.skies} refused")


def scatter(arguments):
    """The same simulations with and without the fit, under the weights of the second."""
    header("preset", "foregrounds", "rms amplitude without the fit", "ratio with it")
    for preset, level in ((preset, level) for preset in arguments.presets for level in (0, 22)):
        with tempfile.TemporaryDirectory() as folder:
            experiment, found = {"preset": preset} | foreground_files(Path(folder), level), []
            config = {"output": folder, "shrink": arguments.shrink, "estimators": ["qe-cross"]}
            run = {
                "simulations": arguments.skies,
                "rdn0_simulations": 2,
                "n1_simulations": 0,
                "report": False,
            }
            for calibrate in (False, True):
                tables = {"experiment": experiment, "reconstruction": {"calibrate": calibrate}, "run": run}
                found.append(tl.run(config | tables)["qe-cross"])
        plain, fitted = (found[0].amplitude(bands.simulations)[0] for bands in found)
        draws = np.random.default_rng(0).integers(len(plain), size=(200, len(plain)))
        error = (fitted[draws].std(1) / plain[draws].std(1)).std()
        row(preset, level, plain.std(), f"{fitted.std() / plain.std():.2f} +- {error:.2f}")


def cost(_):
    print(hardware())
    header("survey", "shrink", "prepare, s", "agreement, s", "its peak, GiB", "first cross-only QE, s")
    for footprint, preset, shrink in COSTED:
        if footprint == "full":
            theory, experiment = (
                tl.Theory.planck2018().shrunk(shrink),
                tl.Experiment.preset(preset).shrunk(shrink),
            )
        else:
            theory, experiment = survey(footprint, shrink, 7, preset)
        rec, splits = tl.Reconstructor(theory, experiment), tl.simulate(theory, experiment).splits
        data, preparing, _ = measured(partial(rec.prepare, splits))
        del splits
        _, comparing, peak = measured(partial(tl.agreement, data))
        row(
            f"{footprint} {preset}",
            shrink,
            preparing,
            comparing,
            peak,
            measured(partial(rec.quadratic, data))[1],
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parts = parser.add_subparsers(required=True)
    for function, skies in ((mistakes, 3), (sound, 100), (scatter, 100)):
        command = parts.add_parser(function.__name__)
        command.set_defaults(function=function)
        command.add_argument("--skies", type=int, default=skies)
        command.add_argument("--shrink", type=int, default=25)
        if function is not sound:
            command.add_argument("--presets", nargs="+", default=["so-t", "s4-p"])
        if function is mistakes:
            command.add_argument("--only", nargs="+", choices=MISTAKES)
    parts.add_parser("cost").set_defaults(function=cost)
    arguments = parser.parse_args()
    arguments.function(arguments)
