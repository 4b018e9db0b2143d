"""What the commands print. Nothing is parsed as markup, since much of it is the user's own text."""

from collections.abc import Iterable, Sequence
from dataclasses import astuple, fields
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

from torchlens.analysis.channels import Channels
from torchlens.analysis.figure import band_means
from torchlens.analysis.outputs import RESULTS, reconstruction_files
from torchlens.analysis.reconstruction import Reconstruction
from torchlens.cli.tasks import duration
from torchlens.estimators.estimate import Iteration
from torchlens.model.experiment import ARCMIN
from torchlens.sphere.memory import GIB, free_memory

if TYPE_CHECKING:
    from torchlens.analysis.check import Check
    from torchlens.analysis.run import Run

NOISE_MISMATCH = 1.3  # a filter this far from the measured level loses precision


def say(text: str) -> None:
    print(text, flush=True)


def _line(label: str, text: str) -> None:
    say(f"{label:<12} {text}")


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for title in header:
        grid.add_column(title, justify="right")
    for row in rows:
        grid.add_row(*row)
    Console(markup=False, emoji=False, highlight=False, width=100).print(grid)
    say("")


def inputs(work: Reconstruction) -> None:
    config, experiment, data, engine = work.config, work.experiment, work.data, work.reconstructor.engine
    _line("Theory", str(config.theory.file or ("Planck 2018" if config.theory.camb is None else "CAMB")))
    ranges = (f"{c.upper()} {'-'.join(map(str, experiment.limits(c)))}" for c in experiment.components)
    beam = f"{experiment.beam_fwhm:g}' FWHM" if experiment.beam is None else "from file"
    beam = "of the co-add" if work.channels else beam
    _line("Experiment", f"multipoles {', '.join(ranges)}; beam {beam}")
    if config.shrink > 1:
        _line(
            "Small sky", f"shrunk by {config.shrink}: only for splits simulated that way, never for real ones"
        )
    if work.simulated:
        _line("Data", "SIMULATED" + ("" if config.split_files else ", since the config names no `splits`"))
    if work.channels is not None:
        coadd(work.channels)
    for index, (source, description) in enumerate(work.descriptions.items()):
        _line(f"Split {index}" if config.data else f"{data.n_splits} splits", f"{source}: {description}")
    for index, (source, description) in enumerate(work.cleaned_descriptions.items()):
        _line(f"Cleaned {index}", f"{source}: {description}")
    if experiment.split_weights is not None:
        _line("Weights", ", ".join(f"{weight:.3f}" for weight in experiment.weights(data.n_splits)))
    kind, window = "pixel" if experiment.pixel_filter else "isotropic", experiment.pixel_window
    maps = "" if work.pixels is None else f"; maps {'include' if window else 'do not include'} a pixel window"
    _line("Sky", f"fraction {data.sky_fraction:.3f}; {kind} filter{maps}")
    _noise("Noise", data.assumed_levels, data.noise_levels)
    if (twins := data.twins) is not None:
        _noise("Cleaned", twins.assumed_levels, twins.noise_levels)
    _agreement(work)
    settings = work.reconstructor.settings
    variant = settings.variant
    options = [
        variant.field_pair and f"{variant.field_pair} only",
        variant.harden and f"hardened against {', '.join(variant.harden)}",
        variant.gradient_lmax and f"gradient leg to l = {variant.gradient_lmax}",
        settings.curl and "the MAP has a curl",
    ]
    if any(options):
        _line("Options", "; ".join(str(option) for option in options if option))
    _line("Engine", f"{engine.name} on {engine.device}, {engine.precision} precision\n")


def _agreement(work: Reconstruction) -> None:
    for name, found in work.agreement.fields.items():
        gain = f"{found.gain:.3f} +- {found.gain_error:.3f} against the fiducial CMB"
        gain = gain if found.gain_error else "too few modes to measure it"
        _line(f"Gain {name}", gain + ("; the splits are divided by it" if name in work.gains else ""))
        level = f"D_l = {found.foreground_level:.3g} uK^2 at l = {found.quoted_at}"
        source = (
            "as stated" if found.foreground is None else "measured; they go into the filter and simulations"
        )
        _line(f"Foregr. {name}", f"{level}, {source}" if found.foreground_level else "none")
        if work.data.n_splits > 2:
            powers = ", ".join(f"{power:.3f}" for power in found.split_powers)
            _line(f"Splits {name}", f"each shares {powers} of the expected power with the others")


def coadd(channels: Channels) -> None:
    for name, found in channels.findings.items():
        for index, (source, description) in enumerate(found.descriptions.items()):
            _line(f"{name} {index}", f"{source}: {description}")
        _noise(name, found.assumed, found.measured)
    names, kept = ", ".join(channels.weights.channels), channels.weights.efficiency
    _line("Co-add", f"{names}; it keeps {kept:.1%} of their summed weight")


def _noise(label: str, assumed_levels: dict[str, float], levels: dict[str, float]) -> None:
    for field, assumed in assumed_levels.items():
        text = f"{assumed:.3g} uK arcmin assumed"
        if field in levels:
            text += f", {levels[field]:.3g} measured from split differences"
            if not 1 / NOISE_MISMATCH < levels[field] / assumed < NOISE_MISMATCH:
                text += " (these disagree: the noise and the ivar must be the co-add's)"
        _line(f"{label} {field}", text)


def cost(found: "Check") -> None:
    config, work = found.config, found.work
    device = work.reconstructor.engine.device
    needed, free = work.reconstructor.cost(work.data, config.estimators).memory, free_memory(device)
    _line("Estimators", ", ".join(config.estimators) + (", and pairs" if config.pairs else ""))
    _line("Memory", f"about {needed / GIB:.2f} GiB on {device}, where {free / GIB:.1f} GiB are free")
    times = " and ".join(f"{duration(seconds)} for `{name}`" for name, seconds in found.seconds().items())
    _line("Time", f"roughly {times}, on one device, scaled from one timed transform")
    taken = any(path.exists() for path in reconstruction_files(config))
    _line(
        "Output",
        f"{config.output}{'; it has results already, so pass --overwrite to `reconstruct`' if taken else ''}",
    )
    if found.run is not None:
        plan(found.run)
    for name, error in found.refusals.items():
        say(f"\n`{name}` would refuse this config: {error}")


def plan(run: "Run") -> None:
    job, (total, more) = run.job, run.disk()
    noise = "noise from the splits' differences" if job.measured_noise else "the experiment's noise"
    source = "of your own" if job.user.exist else f"with {noise}"
    _line("Simulations", f"{run.config.run.simulations} {source}; {job.draws} for RDN0")
    _line("Disk", f"about {decimal(total)} in {run.config.output}, {decimal(more)} of it still to write\n")


def earlier(work: Reconstruction) -> None:
    if work.kept:
        say(f"Kept {', '.join(work.kept)}, of the same inputs")
    for path in work.removed:
        say(f"Removed {path}, of an earlier reconstruction")


def saved(work: Reconstruction, name: str) -> None:
    summary = work.summaries.get(name)
    took = "" if summary is None else f" after {summary.seconds:.1f} s"
    say(f"{name}: saved in {work.config.output / RESULTS}{took}")
    if summary is None and work.data.n_splits < 4:
        say(f"{name}: no spectrum, since a cross-only spectrum needs four splits")
    if work.config.run.blind is not None:  # the steps and the B power follow the lensing amplitude
        return
    if summary is not None and summary.history:
        table([item.name.replace("_", " ") for item in fields(Iteration)], map(_step, summary.history))
    if work.b_power.get(name):
        _b_power(work, name)


def _b_power(work: Reconstruction, name: str) -> None:
    powers, shrink = work.b_power[name], work.config.shrink
    ell = np.arange(work.experiment.lmin, len(powers["predicted"]))
    if ell.size:
        means = {
            key: np.average(cl[ell], weights=2 * ell + 1) / (shrink * ARCMIN) ** 2
            for key, cl in powers.items()
        }
        listed = ", ".join(f"{key} {mean:.3g}" for key, mean in means.items())
        say(f"{name}: B power at l = {ell[0]}-{ell[-1]}, in (uK arcmin)^2: {listed}")
    if reason := work.unmeasurable:
        say(f"{name}: the B power is not measured. {reason}")


def _step(item: Iteration) -> list[str]:
    return [
        f"{value:.3f}" if isinstance(value, float) else str(value).strip("(,)") for value in astuple(item)
    ]


def correlations(work: Reconstruction) -> None:
    shrink = work.config.shrink
    means = {
        name: band_means(s.correlation, shrink)
        for name, s in work.summaries.items()
        if s.correlation is not None
    }
    if not means or work.config.run.blind is not None:
        return
    multipole = "L" if shrink == 1 else f"{shrink} L"
    say(f"Correlation with the true convergence, in bands of {multipole}")
    bands = [f"{band.start}-{band.stop}" for band in next(iter(means.values()))]
    rows = (
        [name, *(f"{value:.3f}" for value in values.values()), f"{work.summaries[name].seconds:.1f}"]
        for name, values in means.items()
    )
    table(["estimator", *bands, "seconds"], rows)


def written(paths: Iterable[Path]) -> None:
    for path in paths:
        say(f"Wrote {path}")
