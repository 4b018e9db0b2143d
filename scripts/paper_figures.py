"""Figures 1, 2, 3 and 5 of Legrand et al. (2025), with their numbers.

    python scripts/paper_figures.py FOLDER             # a small sky
    python scripts/paper_figures.py FOLDER --full      # the real one; add --workers N for N GPUs

The work is kept in FOLDER, so a rerun resumes.
"""

import argparse
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

import torchlens as tl
from torchlens.analysis.executors import Executor
from torchlens.analysis.inputs import healpix_for
from torchlens.analysis.store import Store, Task, digest
from torchlens.bandpowers.binning import to_kappa
from torchlens.bandpowers.mean_field import MeanField
from torchlens.model.simulation import Simulator
from torchlens.sphere import almxfl, get_engine, resize, spectrum

COLOURS = {"act-t": "#d9730d", "so-t": "#7b4fa6", "so-tp": "#3d9be0", "s4-p": "#12857a"}
BANDS = np.array([200, 500, 1000, 1500, 2000, 3000])
NARROW = [2, *range(100, 3001, 100)]
CORRELATED = [2, *range(120, 3001, 120)]
MEAN_FIELD_LMAX = 12


def survey(preset, shrink):
    return tl.Theory.planck2018().shrunk(shrink), tl.Experiment.preset(preset).shrunk(shrink)


@dataclass
class Noiseless:
    """The skies that `run` simulates, with no noise."""

    preset: str
    shrink: int

    def __call__(self, index):
        theory, experiment = survey(self.preset, self.shrink)
        sky, phi = Simulator(theory, experiment, get_engine(), None).lensed_sky(("run", 0, index))
        return almxfl(sky, experiment.common_beam(experiment.lmax)), resize(phi, experiment.lmax)


def isotropic(options, preset, bins, noiseless=False):
    """As in the paper, no RDN0 is subtracted."""
    run = {"simulations": options.skies, "rdn0_simulations": 0, "n1_simulations": 0, "noise": "model"}
    config = {"shrink": options.shrink, "experiment": {"preset": preset}, "run": run | {"bins": bins}}
    config["output"] = options.folder / (preset + "-noiseless" * noiseless)
    if noiseless:
        config |= {
            "estimators": "map",
            "simulation": {"n_splits": 1},
            "reconstruction": {"mean_field": False},
        }
    skies = Noiseless(preset, options.shrink) if noiseless else None
    return tl.run(config, simulations=skies, workers=options.workers)


def in_bands(result, values):
    """The mean over the modes of each band, in units of the signal."""
    real, modes = result.shrink * result.multipoles, np.diff(result.edges**2)
    weights = modes * ((real >= BANDS[:-1, None]) & (real < BANDS[1:, None]))
    return values / result["map"].fiducial @ (weights / weights.sum(1, keepdims=True)).T


def line(label, values, errors=None):
    cells = [f"{v:8.3f}" + ("" if errors is None else f" +- {errors[i]:5.3f}") for i, v in enumerate(values)]
    print(f"  {label:<34}" + "".join(f"{cell:<18}" for cell in cells), flush=True)


def bias_table(result, noiseless):
    def error(bands):
        return np.sqrt((in_bands(result, np.diag(bands.errors["bias"])) ** 2).sum(0))

    cross, clean = result["map-cross"], noiseless["map"]
    for label, bands in (("co-add MAP", result["map"]), ("cross-only MAP", cross), ("noiseless MAP", clean)):
        line(label, in_bands(result, bands.bias), error(bands))
    # The skies are the same, so most of their scatter cancels.
    scatter = (
        in_bands(result, cross.simulations - clean.simulations).std(0, ddof=1) / len(cross.simulations) ** 0.5
    )
    reference = in_bands(result, clean.bias)
    scale = cross.errors["normalisation"] / np.abs(cross.values - cross.fiducial)
    scatter = np.hypot(scatter, in_bands(result, scale * (cross.bias + cross.fiducial)))
    line("cross-only / noiseless", in_bands(result, cross.bias) / reference, scatter / reference)
    for name in tl.ESTIMATORS:
        bands = result[name]
        measured = in_bands(result, bands.bias)
        ratio = in_bands(result, bands.analytic_n0 + bands.analytic_n1) / measured
        line(f"{name}: predicted / measured", ratio, np.abs(ratio * error(bands) / measured))
    for kind in ("qe", "map"):
        ratios = [error_ratio(result, kind, np.arange(len(cross.simulations)))]
        draws = np.random.default_rng(0).integers(len(cross.simulations), size=(200, len(cross.simulations)))
        ratios += [error_ratio(result, kind, chosen) for chosen in draws]
        means = in_bands(result, np.array(ratios) * cross.fiducial)
        line(f"{kind}: cross-only / co-add error", means[0], means[1:].std(0))


def error_ratio(result, kind, chosen=slice(None)):
    return result[f"{kind}-cross"].simulations[chosen].std(0) / result[kind].simulations[chosen].std(0)


def figure_1(results, noiseless):
    figure = Figure((8, 5), layout="constrained")
    axes = figure.subplots()
    for preset, result in results.items():
        big_l, unit, colour = result.shrink * result.multipoles, result.shrink**-2.0, COLOURS[preset]
        for name, marker, style in (("map", "o", "-"), ("map-cross", "s", ":")):
            bands = result[name]
            label = preset if name == "map" else None
            axes.errorbar(big_l, unit * bands.bias, unit * bands.errors["bias"], fmt=marker, ms=3, c=colour)
            axes.plot(big_l, unit * (bands.analytic_n0 + bands.analytic_n1), style, c=colour, label=label)
        axes.plot(big_l, unit * noiseless[preset]["map"].bias, "--", c=colour, lw=1)
    axes.plot(big_l, unit * bands.fiducial, "k", label="signal")
    for style, label in (("o-", "co-add MAP"), ("s:", "cross-only MAP"), ("--", "co-add MAP, no noise")):
        axes.plot([], [], style, c="grey", ms=3, label=label)
    axes.set(yscale="log", xlabel="$L$", ylabel=r"bias of $C_L^{\kappa\kappa}$", ylim=(5e-10, 2e-6))
    figure.legend(loc="outside right upper", frameon=False)
    return figure


def figure_2(results):
    figure = Figure((8, 4), layout="constrained")
    axes = figure.subplots()
    for preset, result in results.items():
        for kind, style in (("map", "-"), ("qe", "--")):
            big_l, label = result.shrink * result.multipoles, f"{preset}, {kind.upper()}"
            axes.plot(big_l, error_ratio(result, kind), style, c=COLOURS[preset], label=label)
    axes.axhline(1, c="k", lw=0.5)
    axes.set(xlabel="$L$", ylabel="band-power error, cross-only / co-add")
    figure.legend(loc="outside right upper", frameon=False)
    return figure


def figure_3(results):
    figure = Figure((11, 3.2), layout="constrained")
    for axes, (preset, result) in zip(
        figure.subplots(1, len(results), squeeze=False)[0], results.items(), strict=True
    ):
        coadd, cross = (np.corrcoef(result[name].simulations.T) for name in ("map", "map-cross"))
        high = np.triu_indices(len(coadd) - 8, 1)
        means = [f"{matrix[8:, 8:][high].mean():.2f}" for matrix in (coadd, cross)]
        print(f"{preset}: mean correlation above L = 960 is {means[0]} (co-add), {means[1]} (cross-only)")
        both = np.tril(coadd, -1) + np.triu(cross)
        image = axes.imshow(both, "RdBu_r", vmin=-1, vmax=1, origin="lower", extent=(0, 3000, 0, 3000))
        axes.set(title=preset, xlabel="$L$")
    figure.colorbar(image, label="above: co-add MAP\nbelow: cross-only MAP")
    return figure


@dataclass
class Twins:
    """A sky with noise whose variance varies tenfold, less its twin with the same noise made even."""

    preset: str
    shrink: int

    @cached_property
    def setting(self):
        theory, experiment = survey(self.preset, self.shrink)
        experiment, pixels = experiment.replace(pixel_window=False), healpix_for(experiment.lmax)
        # Deep at two poles, as under Planck's scan, and along two rings between them.
        variance = 10 ** (np.sin(2 * pixels.angles()[0]) ** 2)
        variance /= variance.mean()
        ivar = pixels.area / experiment.white_power()[0]
        twins = [experiment.replace(ivar=ivar / shape) for shape in (variance, np.ones_like(variance))]
        return theory, twins, tl.Reconstructor(theory, experiment)

    def __call__(self, task):
        theory, twins, rec = self.setting
        maps = []
        for experiment in twins:
            data = rec.prepare(tl.simulate(theory, experiment, seed=task.index).splits)
            pairs = [found.phi for found in rec.pairs(data, steps=5).estimates.values()]
            coadds = rec.quadratic(data, False).phi, rec.iterative(data, False, steps=5).phi
            maps.append(resize(torch.stack([*coadds, torch.stack(pairs).mean(0)]), MEAN_FIELD_LMAX))
        return {"difference": (maps[0] - maps[1]).numpy(force=True)}


def figure_5(options):
    figure, store = Figure((9, 3.6), layout="constrained"), Store(options.folder / "mean-field")
    big_l, names = np.arange(MEAN_FIELD_LMAX + 1), ("QE", "MAP", "cross-only MAP")
    for axes, preset in zip(figure.subplots(1, 2), ("act-t", "s4-p"), strict=True):
        job = Twins(preset, options.shrink)
        tasks = [Task(preset, index, digest(job, tl.__version__)) for index in range(options.twins)]
        with Executor(store, options.workers) as executor:
            executor.run(job, tasks)
        maps = torch.from_numpy(np.array([store.load(task)["difference"] for task in tasks]))
        field = MeanField(maps)
        signal, variance = field.power()
        # The pattern is the same on any sphere, so its power is the variance of kappa in each multipole.
        unit = to_kappa(MEAN_FIELD_LMAX) * (2 * big_l + 1) / (4 * np.pi)
        without = np.array([spectrum(*field.halves(alm, i)).numpy() @ unit for i, alm in enumerate(maps)])
        total, error = signal @ unit, without.std(0) * np.sqrt(len(maps) - 1)
        print(f"{preset}: variance of the mean field's kappa at L <= {MEAN_FIELD_LMAX}")
        for row, name in enumerate(names):
            print(f"  {name:<16} {total[row]:.3g} +- {error[row]:.2g}")
            errors = (unit * np.sqrt(variance[row] / (2 * big_l + 1)))[2::2]
            axes.errorbar(
                big_l[2::2] + 0.1 * row, (unit * signal[row])[2::2], errors, fmt="o-", ms=3, label=name
            )
        limit = max(total[2], 0) + 2 * error[2]
        print(
            f"  MAP over cross-only: {total[1] / total[2]:.0f}, and above {total[1] / limit:.0f} at 2 sigma"
        )
        axes.set_yscale("symlog", linthresh=10 ** np.floor(np.log10(error[2])))
        axes.set(
            title=preset,
            xlabel="$L$ on this sphere",
            ylabel=r"mean field, $(2L+1) C_L^{\kappa\kappa} / 4\pi$",
        )
    axes.legend(frameon=False)
    return figure


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shrink", type=int, default=25)
    parser.add_argument("--full", dest="shrink", action="store_const", const=1, help="the real sky")
    parser.add_argument("--skies", type=int, default=50, help="the paper has 200")
    parser.add_argument("--twins", type=int, default=96, help="pairs of skies for Figure 5")
    parser.add_argument(
        "--presets", nargs="*", default=list(COLOURS), choices=COLOURS, help="for Figures 1-3"
    )
    parser.add_argument("--workers", type=int)
    options = parser.parse_args()

    figures = {}
    if options.presets:
        results, noiseless = {}, {}
        for preset in options.presets:
            results[preset], noiseless[preset] = (
                isotropic(options, preset, NARROW, off) for off in (False, True)
            )
            print(f"{preset}, in bands with the edges {BANDS.tolist()}; biases in units of C_L")
            bias_table(results[preset], noiseless[preset])
        wider = {preset: isotropic(options, preset, CORRELATED) for preset in options.presets}
        figures |= {1: figure_1(results, noiseless), 2: figure_2(wider), 3: figure_3(wider)}
    if options.twins:
        figures[5] = figure_5(options)
    for number, figure in figures.items():
        figure.savefig(options.folder / f"legrand-{number}.png", dpi=100)


if __name__ == "__main__":
    main()
