"""What a person reads of a run: one self-contained HTML page, and a text table for each estimator."""

import json
import math
from collections.abc import Iterator, Mapping
from importlib.resources import files
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchlens.analysis.outputs import BANDPOWERS, MAPS, REPORT
from torchlens.bandpowers.result import BandPowers, Measurement, read_bandpowers
from torchlens.errors import InputError
from torchlens.writing import PathLike, atomic

# A test fails if so small a PTE, or one so near 1, comes up.
UNLIKELY = 0.005
TERMS = {
    "raw": "raw",
    "rdn0": "RDN0",
    "n0": "MC N0",
    "analytic_n0": "analytic N0",
    "n1": "N1",
    "analytic_n1": "analytic N1",
    "residual": "residual",
    "mean_field": "mean field",
}


def finished_run(folder: PathLike) -> tuple[Path, Measurement]:
    """A run's output folder and its result, given that folder or its `bandpowers.h5`."""
    path = Path(folder).expanduser()
    file = path if path.is_file() else path / BANDPOWERS
    if not file.exists():
        raise InputError(f"There is no {file}. Give the `output` folder of a finished `torchlens run`.")
    return file.parent, read_bandpowers(file)


def report(folder: PathLike) -> Path:
    """Write the tables and `report.html` from the `bandpowers.h5` in a run's folder. Returns the page."""
    return write_report(*finished_run(folder))


def write_report(folder: Path, result: Measurement) -> Path:
    for name in result.estimators:
        _write(folder / f"bandpowers_{name}.txt", _text_table(result, name))
    _write(folder / REPORT, _page(result, folder))
    return folder / REPORT


def _write(path: Path, text: str) -> None:
    with atomic(path, overwrite=True) as partial:
        partial.write_text(text, "utf-8", "backslashreplace")


def _terms(result: Measurement, bands: BandPowers) -> dict[str, NDArray]:
    """A blinded result holds only stand-ins for the data's raw spectrum and RDN0."""
    hidden = ("raw", "rdn0") if result.blinded else ()
    return {term: getattr(bands, term) for term in TERMS if term not in hidden}


def _text_table(result: Measurement, name: str) -> str:
    bands = result[name]
    columns = {"L_min": result.edges[:-1], "L_max": result.edges[1:] - 1, "L": result.multipoles}
    columns |= {"value": bands.values, "error": bands.sigma, "fiducial": bands.fiducial}
    columns |= _terms(result, bands)
    if name in result.curls:
        columns |= {"curl": result.curls[name].values, "curl_error": result.curls[name].sigma}
    lines = ["#" + " ".join(f"{title:>14}" for title in columns)[1:]]
    lines.append(f"# {'BLINDED ' * result.blinded}{name} band powers of [L(L+1)]^2 C_L / 4; run {result.key}")
    if result.simulated:
        lines.append("# The data are SIMULATED.")
    if result.shrink > 1:
        lines.append(f"# Multipoles and powers are those of a sky shrunk by {result.shrink}.")
    lines += [" ".join(f"{value:14.8g}" for value in row) for row in zip(*columns.values(), strict=True)]
    return "\n".join(lines) + "\n"


def _page(result: Measurement, folder: Path) -> str:
    from jinja2 import Environment, StrictUndefined
    from matplotlib import style

    from torchlens.analysis.report_maps import Pictures
    from torchlens.analysis.report_plots import Plots, power_of_ten

    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = environment.from_string(files(__package__).joinpath("report.html.jinja").read_text("utf-8"))
    every = result.estimators
    exponent = math.floor(math.log10(max(bands.fiducial.max() for bands in every.values()))) - 1
    with style.context("default"):  # whatever the user's own settings
        return template.render(
            result=result,
            title=folder.resolve().name,
            names=list(every),
            plots=Plots(result),
            pictures=Pictures(result, folder / MAPS),
            unit=power_of_ten(exponent),
            band_table=_band_table(result, 10.0**exponent),
            term_tables={name: _term_table(result, bands, 10.0**exponent) for name, bands in every.items()},
            unlikely=UNLIKELY,
            config="\n".join(_toml(result.config)),
        )


def _band_table(result: Measurement, unit: float) -> dict[str, list[str]]:
    fiducial = next(iter(result.estimators.values())).fiducial
    return {
        "L": _ranges(result),
        "mean L": [f"{value:.0f}" for value in result.shrink * result.multipoles],
        "fiducial": _cells(fiducial / unit),
    } | {name: _cells(b.values / unit, b.sigma / unit) for name, b in result.estimators.items()}


def _term_table(result: Measurement, bands: BandPowers, unit: float) -> dict[str, list[str]]:
    table = {"L": _ranges(result)}
    for term, values in _terms(result, bands).items():
        if values.any() and (result.has_rdn0 or term not in ("rdn0", "n0")):
            table[TERMS[term]] = _cells(values / unit, bands.errors.get(term, 0 * values) / unit)
    return table | {"total MC error": _cells(bands.errors["total"] / unit, digits=2)}


def _ranges(result: Measurement) -> list[str]:
    edges = result.shrink * result.edges
    return [f"{low}\N{EN DASH}{high - 1}" for low, high in pairwise(edges)]


def _cells(values: NDArray, errors: NDArray | None = None, digits: int = 4) -> list[str]:
    """Each value to the second digit of its error, or else to so many digits."""

    def cell(value: float, error: float) -> str:
        scale, count = (error, 2) if error > 0 else (abs(value) or 1, digits)
        places = min(max(count - 1 - math.floor(math.log10(scale)), 0), 8)
        return f"{value:.{places}f}" + f" ± {error:.{places}f}" * bool(error > 0)

    return list(map(cell, values, np.zeros_like(values) if errors is None else errors))


def _toml(table: Mapping[str, Any], path: str = "") -> Iterator[str]:
    tables = {key: value for key, value in table.items() if isinstance(value, dict)}
    for key, value in table.items():
        if key not in tables:
            yield f"{key} = {json.dumps(value, ensure_ascii=False)}"
    for key, value in tables.items():
        if value:
            yield f"\n[{path}{key}]"
            yield from _toml(value, f"{path}{key}.")
