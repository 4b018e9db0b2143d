"""`torchlens forecast`: noise curves and signal-to-noise, as tables, a text file and a figure."""

from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from torchlens.analysis.template import PRESET_NAMES
from torchlens.cli.commands import Overwrite, app, plain_errors
from torchlens.errors import InputError, choose

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from torchlens.analysis.config import Config
    from torchlens.estimators.forecast import Forecast

SURVEY = {"fields": "TP", "lmin": 40, "lmax": 3000}  # without a preset or a config
MULTIPOLES = (10, 40, 100, 200, 500, 1000, 1500, 2000, 3000)  # of the real sky
UNITS = "as convergence power [L(L+1)]^2 C_L / 4"
Curves = dict[str, dict[str, "NDArray"]]  # by kind and estimator


@app.command()
@plain_errors()
def forecast(
    source: Annotated[
        str | None, typer.Argument(help=f"A TOML config or a preset: {', '.join(PRESET_NAMES)}.")
    ] = None,
    beam: Annotated[float | None, typer.Option(help="FWHM in arcmin.")] = None,
    noise: Annotated[float | None, typer.Option(help="The co-add's depth in T, in uK arcmin.")] = None,
    noise_p: Annotated[float | None, typer.Option(help="In Q and U; sqrt(2) --noise by default.")] = None,
    sky_fraction: Annotated[float | None, typer.Option(help="By default the mask's, or 1.")] = None,
    fields: Annotated[str | None, typer.Option(help="T, P or TP.")] = None,
    lmin: Annotated[int | None, typer.Option(help="The lowest CMB multipole.")] = None,
    lmax: Annotated[int | None, typer.Option(help="The highest CMB multipole.")] = None,
    splits: Annotated[int | None, typer.Option(min=1, help="By default the config's, or 4.")] = None,
    curves: Annotated[Path | None, typer.Option(help="Write the curves to this text file.")] = None,
    figure: Annotated[Path | None, typer.Option(help="Draw them in this PNG, PDF or SVG file.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Predict noise curves and signal-to-noise, without simulations."""
    from torchlens.analysis.outputs import require_writable
    from torchlens.cli import show

    outputs = [path for path in (curves, figure) if path is not None]
    if figure is not None and figure.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise InputError(f"The name of the figure must end in .png, .pdf or .svg, and {figure} does not.")
    if len({path.resolve() for path in outputs}) < len(outputs):
        raise InputError("--curves and --figure name the same file.")
    require_writable(outputs, overwrite, "another name")
    options = dict(beam_fwhm=beam, noise_t=noise, noise_p=noise_p, fields=fields, lmin=lmin, lmax=lmax)
    config = _config(source, {key: value for key, value in options.items() if value is not None})
    found = _forecast(config, sky_fraction, splits)
    measurable = [name for name in config.estimators if found.n_splits >= 4 or "cross" not in name]
    values: Curves = {
        "signal": {"signal": _convergence(found.signal)},
        "N0": {name: _convergence(found.n0(name)) for name in config.estimators},
        "N1": {name: _convergence(found.n1(name)) for name in config.estimators},
        "error": {name: _convergence(found.error(name)) for name in measurable},
    }
    _print(found, values)
    if config.reconstruction.delens and "b" in found.experiment.components:
        _print_delensing(found, config.estimators)
    if curves is not None:
        _write(curves, found, values, overwrite)
    if figure is not None:
        _draw(figure, found, values, overwrite)
    show.written(outputs)


def _config(source: str | None, changes: dict[str, Any]) -> "Config":
    from torchlens.analysis.config import load_config, overridden, parse_config

    table: dict[str, Any]
    if source is None:
        if "beam_fwhm" not in changes or not changes.keys() & {"noise_t", "noise_p"}:
            raise InputError(f"Give a preset ({', '.join(PRESET_NAMES)}), a config, or --beam and --noise.")
        table = {"experiment": SURVEY}
    elif Path(source).suffix or Path(source).is_file():
        table = load_config(source).model_dump(exclude_none=True)
    else:
        table = {"experiment": {"preset": choose("preset", source, PRESET_NAMES)}}
    if table["experiment"].keys() & {"ivar", "variance"} and changes.keys() & {"noise_t", "noise_p"}:
        raise InputError("The config's ivar or variance sets the noise, so --noise and --noise-p cannot.")
    for name, own in table.get("channels", {}).items():
        if clash := changes.keys() & {"beam_fwhm", "noise_t", "noise_p", *own}:
            raise InputError(f"An option cannot set `{min(clash)}` for channels. Change [channels.{name}].")
    return parse_config(table | {"experiment": overridden(table["experiment"], changes)})


def _forecast(config: "Config", sky_fraction: float | None, splits: int | None) -> "Forecast":
    from torchlens.analysis.channels import channels_to_simulate, load_data
    from torchlens.analysis.inputs import load_theory, to_simulate
    from torchlens.cli import show
    from torchlens.estimators.forecast import Forecast

    theory, channels = load_theory(config), None
    if config.split_files:  # only the splits can tell their pixel window
        data, channels = load_data(config, theory)
        experiment, pixels = data.experiment, data.pixels
    elif config.channels:
        channels = channels_to_simulate(config)
        experiment, pixels = channels.weights.experiment, None
    else:
        experiment, pixels = to_simulate(config)
    if channels is not None:
        show.coadd(channels)
    return Forecast(
        theory,
        experiment,
        sky_fraction=sky_fraction,
        n_splits=splits or config.n_splits,
        pixels=pixels,
        **config.settings,
    )


def _convergence(potential: "NDArray") -> "NDArray":
    """From L = 2."""
    import numpy as np

    big_l = np.arange(2, potential.size)
    return (big_l * (big_l + 1) / 2) ** 2 * potential[2:]


def _survey(found: "Forecast") -> str:
    from torchlens.model.experiment import ARCMIN

    experiment = found.experiment
    depths = dict(zip(experiment.components, experiment.white_power() ** 0.5 / ARCMIN, strict=True))
    noise = ", ".join(f"{field} {depths[c]:.3g}" for c, field in (("t", "T"), ("e", "P")) if c in depths)
    beam = "tabulated beam" if experiment.beam is not None else f"{experiment.beam_fwhm:g}' beam"
    small = f"; sky shrunk by {experiment.shrink}" if experiment.shrink > 1 else ""
    return (
        f"{noise} uK arcmin; {beam}; multipoles {experiment.lmin}-{experiment.lmax}; "
        f"sky fraction {found.sky_fraction:.3g}; {found.n_splits} splits{small}"
    )


def _print(found: "Forecast", values: Curves) -> None:
    from torchlens.analysis.figure import BAND_EDGES
    from torchlens.cli.show import say, table

    shrink, top = found.experiment.shrink, found.lmax_phi
    say(f"{_survey(found)}\n")
    multipoles = sorted({min(max(big_l // shrink, 2), top) for big_l in MULTIPOLES})
    for kind in ("N0", "N1"):
        columns = values["signal"] | values[kind]
        say(f"{kind}, {UNITS}")
        rows = ([str(big_l), *(f"{cl[big_l - 2]:.2e}" for cl in columns.values())] for big_l in multipoles)
        table(["L", *columns], rows)
    edges = sorted({min(max(edge // shrink, 2), top + 1) for edge in BAND_EDGES} | {top + 1})
    bands = {f"{low}-{high - 1}": (low, high - 1) for low, high in pairwise(edges)} | {"all": (2, top)}
    say("Signal-to-noise of the spectrum, in bands of L")
    table(
        ["estimator", *bands],
        (
            [name, *(f"{found.signal_to_noise(name, *band):.1f}" for band in bands.values())]
            for name in values["error"]
        ),
    )
    if len(values["error"]) < len(values["N0"]):
        say("A cross-only spectrum needs at least four splits.")


def _print_delensing(found: "Forecast", names: list[str]) -> None:
    from torchlens.cli.show import say, table

    left = {name: found.residual_b(name) for name in names}
    size = len(left[names[0]])
    if size > 2:
        lensed = found.theory.lensed["bb"][:size].sum()
        say(f"Share of the lensing B power below l = {size} that the template leaves")
        table(["estimator", "left"], ([name, f"{cl.sum() / lensed:.3f}"] for name, cl in left.items()))


def _write(path: Path, found: "Forecast", values: Curves, overwrite: bool) -> None:
    import numpy as np

    from torchlens.io import atomic

    columns = {"L": np.arange(2, found.lmax_phi + 1)} | values["signal"]
    columns |= {f"{kind}_{name}": cl for kind in ("N0", "N1", "error") for name, cl in values[kind].items()}
    header = f"{' '.join(columns)}\n{_survey(found)}\nAll are given {UNITS}."
    with atomic(path, overwrite) as partial:
        formats = ["%d"] + ["%.6e"] * (len(columns) - 1)
        np.savetxt(partial, np.column_stack(list(columns.values())), fmt=formats, header=header)


def _draw(path: Path, found: "Forecast", values: Curves, overwrite: bool) -> None:
    import numpy as np
    from matplotlib.figure import Figure

    from torchlens.analysis.figure import style
    from torchlens.io import atomic

    big_l, signal = np.arange(2, found.lmax_phi + 1), values["signal"]["signal"]
    figure = Figure(figsize=(13, 4.8), layout="constrained")
    figure.suptitle(_survey(found))
    *biases, total = figure.subplots(1, 3)
    for axes, kind in zip(biases, ("N0", "N1"), strict=True):
        for name, cl in (values["signal"] | values[kind]).items():
            axes.semilogy(big_l, cl, **style(name))
        axes.set(title=kind, xlabel="L", ylabel="$[L(L+1)]^2 C_L / 4$")
    for name, error in values["error"].items():
        total.plot(big_l, np.cumsum((signal / error) ** 2) ** 0.5, **style(name))
    total.set(title="Signal-to-noise up to L", xlabel="L")
    figure.legend(*biases[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    with atomic(path, overwrite) as partial:
        figure.savefig(partial, dpi=110)
