"""The figures of docs/likelihood.md.

python scripts/validate_likelihood.py linear              the corrections against direct recomputation
python scripts/validate_likelihood.py camb FILE           an exported likelihood under Cobaya's CAMB
"""

import argparse
import logging
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from cobaya.model import get_model
from cobaya.theory import Theory
from measure import header, row

import torchlens as tl
from torchlens.bandpowers.binning import Bins, bin_edges, to_kappa
from torchlens.bandpowers.corrections import Shifts, obstacle, prediction
from torchlens.bandpowers.expectation import described
from torchlens.model.partial_lensing import PartialLensing
from torchlens.model.theory import PLANCK_2018

LIKELIHOOD = "torchlens.likelihood.Lensing"
OTHER = PLANCK_2018 | {
    "H0": 66.4,
    "omch2": 0.1224,
    "As": 2.16e-9,
    "ns": 0.973,
}  # each about two of Planck's errors


def spectra_of(theory, kind):
    return {**getattr(theory, kind), "pp": theory.phi}


def forecast_run(theory, preset, names):
    """A full-size result with forecasts in place of simulations, for 40% of the sky."""
    forecast = tl.Forecast(theory, tl.Experiment.preset(preset))
    posterior, lmax = forecast._posterior, forecast.lmax_phi
    bins = Bins.weighted(bin_edges(None, lmax), forecast.signal, posterior.qe_response[0])
    config = {"run": {"rdn0_simulations": 1}, "reconstruction": {}}
    arrays = bins.edges, bins.multipoles, bins.windows, forecast.signal * to_kappa(lmax)
    result = tl.Measurement("", "", config, 1, False, 0.4, *arrays, model=described(posterior))
    for name in names:
        n0, coadd = (np.nan_to_num(forecast.n0(kind), posinf=0) for kind in (name, name.split("-")[0]))
        sigma = np.sqrt(bins.gaussian_variance(forecast.signal + coadd, 0.4))
        result.estimators[name] = SimpleNamespace(n0=bins(n0), residual=0, sigma=sigma)
    return result, bins


def linear(arguments):
    """The direct values are on the full sphere, with no splines and no linearisation."""
    other, base = (tl.Theory.from_camb(values | {"lmax": 5000}) for values in (OTHER, PLANCK_2018))
    header("preset", "estimator", "seconds", "correction, sigma", "its error, sigma", "worst bin, sigma")
    for preset in arguments.presets:
        result, bins = forecast_run(base, preset, arguments.estimators)
        for name, bands in result.estimators.items():
            if obstacle(result, name):
                continue
            start = time.process_time()
            predicted = prediction(result, name)
            seconds, shifts = time.process_time() - start, Shifts(result, name)
            true = spectra_of(other, predicted.kind)
            changes = {key: true[key][: cl.size] - cl for key, cl in shifts.sky.fiducial.items()}
            plain, (scale, bias) = bins(other.phi[: result.signal.size]), shifts.gaussian(changes)
            direct = plain * (1 + scale) ** 2 + bias + shifts.n1(changes)
            whole, left = ((direct - model) / bands.sigma for model in (plain, predicted(true)))
            row(preset, name, seconds, np.linalg.norm(whole), np.linalg.norm(left), np.abs(left).max())


class Scaled(Theory):
    """Planck's spectra with A times the potential's power and `cmb` times the CMB's, lensed consistently."""

    params = {"A": None, "cmb": None}  # noqa: RUF012

    def initialize(self):
        self.fiducial = theory = tl.Theory.planck2018()
        lens = PartialLensing(theory.unlensed, 1.5 * theory.phi, "teb", theory.lmax("lensed"))
        changes = [lens(amplitude * theory.phi) for amplitude in (0.5, 1, 1.5)]
        self.curves = {
            pair: np.polyfit([-0.5, 0, 0.5], [found[pair] - changes[1][pair] + cl for found in changes], 2)
            for pair, cl in theory.lensed.items()
        }

    def theory(self, A, cmb):
        lensed = {pair: cmb * np.polyval(curve, A - 1) for pair, curve in self.curves.items()}
        unlensed = {pair: cmb * cl for pair, cl in self.fiducial.unlensed.items()}
        return tl.Theory(unlensed, lensed, A * self.fiducial.phi)

    def calculate(self, state, want_derived=True, **values):
        state["theory"] = self.theory(**values)

    def get_Cl(self, **_):
        return spectra_of(self.current_state["theory"], "lensed")

    def get_unlensed_Cl(self, **_):
        return self.current_state["theory"].unlensed


def camb(arguments):
    header("CAMB's accuracy", "seconds", "-2 ln L", "band powers over the fiducial, first and last")
    for accuracy in (5, 1):
        options = {"file": str(arguments.file), "lens_potential_accuracy": accuracy}
        info = {"likelihood": {LIKELIHOOD: options}, "theory": {"camb": None}, "params": PLANCK_2018}
        with get_model(info, debug=logging.ERROR) as model:
            start, likelihood = time.process_time(), model.likelihood[LIKELIHOOD]
            chi2, seconds = -2 * model.loglike({}, return_derived=False), time.process_time() - start
            fiducial = likelihood.prediction(spectra_of(tl.Theory.planck2018(), likelihood.prediction.kind))
            row(
                accuracy,
                seconds,
                chi2,
                " ".join(f"{r:.4f}" for r in (likelihood.band_powers() / fiducial)[[0, -1]]),
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parts = parser.add_subparsers(required=True)
    commands = {function: parts.add_parser(function.__name__) for function in (linear, camb)}
    for function, command in commands.items():
        command.set_defaults(function=function)
    commands[linear].add_argument("--presets", nargs="+", default=["act-t", "so-tp", "s4-p"])
    commands[linear].add_argument("--estimators", nargs="+", default=["qe", "map-cross"])
    commands[camb].add_argument("file", type=Path)
    arguments = parser.parse_args()
    arguments.function(arguments)
