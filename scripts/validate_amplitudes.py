"""The amplitudes of docs/likelihood.md: paired skies, from FITS files through `run` and Cobaya.

python scripts/validate_amplitudes.py FOLDER CASE --skies N

Skies of one seed differ only in their spectra, so their differences have little scatter. Each seed has
simulations of its own, so that the errors include theirs. FOLDER keeps the amplitudes, and a rerun adds more.
"""

import argparse
import logging
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from cobaya.model import get_model
from footprints import survey
from measure import header, row
from scipy.optimize import minimize_scalar
from validate_calibration import foreground_files, foregrounds
from validate_likelihood import LIKELIHOOD, Scaled

import torchlens as tl
from torchlens.analysis.export import to_likelihood
from torchlens.io import write_alm, write_map
from torchlens.sphere import spectrum

# The keys of [experiment]. The masked survey has the wide footprint, with holes and uneven depth.
CASES = {name: {"preset": name} for name in ("act-t", "so-t", "so-tp", "s4-p")}
CASES["masked"] = {"preset": "so-t", "noise_t": 8.0, "beam_fwhm": 2.0, "lmin": 300}
# The potential's power and the CMB's over the fiducial, the foregrounds in uK^2 at l = 3000, and whether the
# config states them. Foregrounds add a scatter that only the last two skies share.
SKIES = {
    "fiducial": (1, 1, 0, False),
    "potential": (1.2, 1, 0, False),
    "cmb": (1, 1.05, 0, False),
    "foregrounds": (1, 1, 22, False),
    "stated": (1, 1, 22, True),
}
PAIRS = [(sky, "fiducial") for sky in ("potential", "cmb", "foregrounds")] + [("foregrounds", "stated")]


class Case:
    def __init__(self, name, shrink, folder):
        self.shrink, self.folder, self.theory, keys = shrink, folder, Scaled({}), dict(CASES[name])
        self.experiment = tl.Experiment.preset(keys.pop("preset"), **keys).shrunk(shrink)
        self.keys, self.likelihoods = CASES[name], {}
        if name == "masked":
            self.experiment = survey("wide", shrink, 0, self.keys["preset"], **keys)[1]
            write_map(folder / "ivar.fits", self.experiment.ivar, self.experiment.pixels, units="")
            self.keys = self.keys | {"ivar": folder / "ivar.fits", "pixel_window": False}

    def run(self, sky, seed, estimators, stated):
        paths = [self.folder / f"split{index}.fits" for index in range(4)]
        for path, split in zip(paths, sky.splits, strict=True):
            if sky.pixels is None:
                write_alm(path, split, overwrite=True)
            else:
                write_map(path, split, sky.pixels, overwrite=True)
        run = {"simulations": 4, "rdn0_simulations": 3, "n1_simulations": 0, "sim_seed": seed}
        config = {"output": self.folder / "out", "shrink": self.shrink, "estimators": estimators}
        config |= {"experiment": self.keys | stated, "data": {"splits": paths}}
        return tl.run(config | {"run": run | {"report": False}})

    def amplitudes(self, seed, estimators, skies):
        """For each of these SKIES and each estimator, freed of the cosmic variance of the sky's potential."""
        found = np.zeros((len(skies), len(estimators)))
        for index, (potential, cmb, level, stated) in enumerate(map(SKIES.get, skies)):
            experiment = self.experiment.replace(**foregrounds(self.shrink, level))
            sky = tl.simulate(self.theory.theory(potential, cmb).shrunk(self.shrink), experiment, seed=seed)
            result = self.run(sky, seed, estimators, foreground_files(self.folder, level) if stated else {})
            luck = result.windows @ (spectrum(sky.kappa).numpy() - potential * result.signal)
            for column, name in enumerate(estimators):
                found[index, column] = self.best(result, name, result[name].values - luck, cmb)
        return found

    def best(self, result, name, values, cmb):
        """The corrections are made once. Four simulations give no covariance, so it is a Gaussian one."""
        if name not in self.likelihoods:
            coadd = name.removesuffix("-cross")
            forecast = tl.Forecast(tl.Theory.planck2018().shrunk(self.shrink), self.experiment)
            big_l = np.arange(result.signal.size)
            error = np.nan_to_num(forecast.error(coadd), posinf=0) * (big_l * (big_l + 1) / 2) ** 2
            covariance = np.diag(result.windows**2 @ error**2)
            self.likelihoods[name] = replace(to_likelihood(result, name), covariance=covariance)
        likelihood, file = self.likelihoods[name], self.folder / "likelihood.npz"
        prediction = replace(likelihood.prediction, windows=result.windows)
        replace(likelihood, values=values, prediction=prediction).save(file)
        info = {"likelihood": {LIKELIHOOD: {"file": str(file)}}, "theory": {"scaled": self.theory}}
        info["params"] = {"A": {"prior": {"min": -1, "max": 3}}, "cmb": cmb}
        with get_model(info, debug=logging.ERROR) as model:
            return minimize_scalar(lambda value: -model.logpost([value]), bounds=(-1, 3), method="bounded").x


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--estimators", nargs="+", default=list(tl.ESTIMATORS))
    parser.add_argument("--shrink", type=int, default=25)
    parser.add_argument("--skies", type=int, default=12)
    parser.add_argument("--foregrounds", action="store_true", help="only that pair, in a FOLDER of its own")
    arguments = parser.parse_args()
    names, found = arguments.estimators, []
    skies = ["fiducial", "foregrounds"] if arguments.foregrounds else list(SKIES)
    arguments.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        case = Case(arguments.case, arguments.shrink, Path(scratch))
        for seed in range(arguments.skies):
            file = arguments.folder / f"{arguments.case}_{arguments.shrink}_{'_'.join(names)}_{seed}.npy"
            if not file.exists():
                np.save(file, case.amplitudes(seed, names, skies))
            found.append(np.load(file))

    def mean(values):
        return f"{values.mean():.3f} ± {values.std(ddof=1) / len(values) ** 0.5:.3f}"

    pairs = [pair for pair in PAIRS if set(pair) <= set(skies)]
    header("case", "estimator", "skies", "fiducial", *(f"1 + {sky} - {other}" for sky, other in pairs))
    for name, amplitudes in zip(names, np.transpose(found, (2, 1, 0)), strict=True):
        of = dict(zip(skies, amplitudes, strict=True))
        paired = [1 + of[sky] - of[other] for sky, other in pairs]
        row(arguments.case, name, len(found), *map(mean, [of["fiducial"], *paired]))


if __name__ == "__main__":
    main()
