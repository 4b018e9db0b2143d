"""The report's plots. Each is a small SVG of its own, so that the page can reflow them."""

import io
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib import rc_context, ticker
from matplotlib.figure import Figure
from numpy.typing import NDArray

from torchlens.analysis.figure import COLOURS, style
from torchlens.analysis.report_maps import data_uri
from torchlens.bandpowers.result import Measurement

SIZE = (4.8, 3.6)  # inches
MARGINS = {"left": 0.145, "right": 0.965, "bottom": 0.13, "top": 0.86}
# Text is left to the browser, which is quicker and sharper. With a fixed salt, a page is reproducible.
SVG: Any = {"svg.fonttype": "none", "svg.hashsalt": "torchlens"}
GREY, BLUE, GREEN, RED, PINK, ORANGE = "#555555", "#0072b2", "#009e73", "#d55e00", "#cc79a7", "#e69f00"
SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
POWER = "convergence power"


@dataclass(frozen=True)
class Plot:
    image: str  # a data URI
    caption: str


def power_of_ten(exponent: int) -> str:
    return f"10{str(exponent).translate(SUPERSCRIPTS)}"


class Plots:
    """Multipoles are those of the real sky."""

    def __init__(self, result: Measurement) -> None:
        self.result, self._x = result, result.shrink * result.multipoles
        self._used = np.arange(result.edges[0], result.edges[-1])

    def spectrum(self) -> Plot:
        result, axes = self.result, self._by_multipole(POWER, log=True)
        signal = result.signal[self._used]
        axes.plot(result.shrink * self._used, signal, color="black", linewidth=1, label="fiducial")
        self._points(axes, {name: (bands.values, bands.sigma) for name, bands in result.estimators.items()})
        axes.set_ylim(signal.min() / 3, signal.max() * 3)
        return _finished(axes, "Band powers")

    def ratio(self) -> Plot:
        axes, every = self._by_multipole("band power / fiducial"), self.result.estimators
        axes.axhline(1, color="black", linewidth=1)
        self._points(axes, {name: (b.values / b.fiducial, b.sigma / b.fiducial) for name, b in every.items()})
        # The last bins' errors would flatten all others.
        reach = 5 * max(np.median(bands.sigma / bands.fiducial) for bands in every.values())
        reach += max(np.median(np.abs(bands.values / bands.fiducial - 1)) for bands in every.values())
        axes.set_ylim(np.clip(axes.get_ylim(), 1 - reach, 1 + reach))
        return _finished(axes, "Over the fiducial; far points are cut off")

    def biases(self, name: str) -> Plot:
        bands, axes = self.result[name], self._by_multipole(POWER, log=True)
        self._curve(axes, bands.fiducial, "fiducial", "black")
        if self.result.has_rdn0:
            self._curve(axes, bands.n0, "MC N0", BLUE)
        self._curve(axes, bands.analytic_n0, "analytic N0", BLUE, "--")
        if self.result.has_rdn0 and not self.result.blinded:
            axes.plot(self._x, bands.rdn0, "x", color=RED, markersize=5, label="RDN0")
        if not np.array_equal(bands.n1, bands.analytic_n1):
            self._signed(axes, bands.n1, "MC N1", GREEN)
        self._curve(axes, np.abs(bands.analytic_n1), "analytic N1", GREEN, "--")
        self._signed(axes, bands.residual, "residual", PINK)
        axes.set_ylim(bottom=max(axes.get_ylim()[0], min(bands.fiducial.min(), bands.sigma.min()) / 300))
        return _finished(axes, f"{name}: biases")

    def errors(self, name: str) -> Plot:
        bands, axes = self.result[name], self._by_multipole("MC error / band-power error")
        terms = {
            "rdn0": ("RDN0", RED),
            "n0": ("N0", BLUE),
            "n1": ("N1", GREEN),
            "residual": ("residual", PINK),
        }
        terms |= {"mean_field": ("mean field", GREY), "normalisation": ("norm.", ORANGE)}
        for term, (label, colour) in (terms | {"total": ("total", "black")}).items():
            if bands.errors[term].any():
                self._curve(axes, bands.errors[term] / bands.sigma, label, colour)
        axes.set_ylim(bottom=0)
        return _finished(axes, f"{name}: Monte Carlo errors")

    def normalisation(self) -> Plot:
        axes = self._by_multipole("Monte Carlo / analytic response")
        axes.axhline(1, color="black", linewidth=1)
        for name, factor in self.result.normalisation.items():
            axes.plot(self.result.shrink * self._used, factor[self._used], **style(name))
        return _finished(axes, "Maps are divided by it, and spectra twice")

    def mean_field(self) -> Plot | None:
        powers = {name: b.mean_field for name, b in self.result.estimators.items() if b.mean_field.any()}
        if not powers:
            return None
        axes, fiducial = self._by_multipole(POWER, log=True), self.result[next(iter(powers))].fiducial
        self._curve(axes, fiducial, "fiducial", "black")
        for name, power in powers.items():
            self._signed(axes, power, name, COLOURS[name])
        return _finished(axes, "Its power; open points are negative")

    def noise(self) -> Plot | None:
        result = self.result
        if result.noise_colour is None:
            return None
        axes, names = _axes("CMB multipole", "measured / model noise power"), ("T", "EB", "TEB")
        axes.axhline(1, color="black", linewidth=1)
        for name, ratio in zip(names[len(result.noise_colour) - 1], result.noise_colour, strict=True):
            colour = {"T": RED, "E": BLUE, "B": GREEN}[name]
            axes.plot(result.shrink * np.arange(2, ratio.size), ratio[2:], color=colour, label=name)
        return _finished(axes, "From the differences of the splits")

    def cmb(self, field: str) -> Plot:
        found, name = self.result.agreement[field], "TT" if field == "T" else "EE"
        axes = _axes("CMB multipole", f"{name} / {'fit' if self.result.blinded else 'fiducial'}")
        axes.axhline(1, color="black", linewidth=1)
        lines = axes.plot(found["multipoles"], found["splits"].T, color=ORANGE, linewidth=0.6)
        lines[0].set_label("each split")
        options = {"fmt": "o", "markersize": 2, "linewidth": 0.8, "color": BLUE, "label": "all splits"}
        axes.errorbar(found["multipoles"], found["measured"], found["errors"], **options)
        axes.plot(found["multipoles"], found["fitted"], color=RED, label="fit")
        reach = 6 * np.median(found["errors"]) + 0.02
        axes.set_ylim(found["fitted"].min() - reach, found["fitted"].max() + reach)
        return _finished(axes, f"The splits' {name} cross-spectra")

    def curl(self) -> Plot | None:
        if not self.result.curls:
            return None
        axes = self._by_multipole("curl band power / error")
        axes.axhline(0, color="black", linewidth=1)
        self._points(axes, {name: (b.values / b.sigma, 1.0) for name, b in self.result.curls.items()})
        return _finished(axes, "Debiased as the convergence is")

    def convergence(self, name: str) -> Plot:
        distances, axes = self.result.convergence[name], _axes("step", "distance to the maximum", log=True)
        steps, skies = np.arange(1, distances.shape[-1] + 1), np.concatenate(distances[1:])
        band = {"color": COLOURS[name], "alpha": 0.3, "linewidth": 3}
        axes.fill_between(steps, skies.min(0), skies.max(0), label="all simulations", **band)
        axes.plot(steps, np.median(skies, 0), ".-", color=COLOURS[name], label="their median")
        if not self.result.blinded:
            lines = axes.plot(steps, distances[0].T, ".-", color="black", linewidth=0.8)
            lines[0].set_label("data")
        axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
        return _finished(axes, name)

    def correlations(self, name: str) -> Plot:
        bands = self.result[name]
        figure, sigma = Figure(figsize=(SIZE[0], 2.55)), np.sqrt(bands.raw_covariance.diagonal())
        matrices = {"raw": bands.raw_covariance / np.outer(sigma, sigma), "conditioned": bands.correlation}
        ticks = np.unique(np.rint(np.linspace(0, len(sigma) - 1, 4)).astype(int))
        labels = [f"{value:.0f}" for value in self._x[ticks]]
        for left, (title, matrix) in zip((0.1, 0.51), matrices.items(), strict=True):
            axes = figure.add_axes((left, 0.19, 0.35, 0.66))
            image = axes.imshow(matrix, "RdBu_r", vmin=-1, vmax=1, origin="lower", interpolation="none")
            axes.set_title(title, fontsize=10, y=1)
            axes.set_xticks(ticks, labels, fontsize=9)
            axes.set_yticks(ticks, labels, fontsize=9)
            axes.yaxis.set_visible(title == "raw")
            axes.set_xlabel("L")
        figure.colorbar(image, figure.add_axes((0.89, 0.19, 0.025, 0.66)), ticks=[-1, 0, 1])
        return Plot(_svg(figure), name)

    def _by_multipole(self, label: str, log: bool = False) -> Any:
        """The axis goes as the root of L, on which the default bins are about evenly spaced."""
        axes, (low, high) = _axes("L", label, log), self.result.shrink * self.result.edges[[0, -1]]
        axes.set_xscale("function", functions=(lambda x: np.sqrt(np.maximum(x, 0)), np.square))
        axes.set_xlim(0.7 * low, 1.03 * high)
        ticks = [tick for tick in (10, 100, 250, 500, 1000, 2000, 3000, 5000) if 0.7 * low <= tick <= high]
        if len(ticks) > 2:
            axes.set_xticks(ticks)
        return axes

    def _points(self, axes: Any, points: Mapping[str, tuple[NDArray, NDArray | float]]) -> None:
        """Side by side within each bin."""
        widths = self.result.shrink * np.diff(self.result.edges)
        for index, (name, (values, sigma)) in enumerate(points.items()):
            x = self._x + 0.14 * widths * (index - (len(points) - 1) / 2)
            options = {"markersize": 3, "linewidth": 1, "color": COLOURS[name], "label": name}
            axes.errorbar(x, values, sigma, fmt="s" if "cross" in name else "o", **options)

    def _curve(self, axes: Any, values: NDArray, label: str, colour: str, dashes: str = "-") -> None:
        marker = ("s" if dashes == "-" else "d") if len(values) == 1 else ""
        shown = np.where(values > 0, values, np.nan)
        axes.plot(self._x, shown, dashes, marker=marker, markersize=5, color=colour, label=label, lw=1.3)

    def _signed(self, axes: Any, values: NDArray, label: str, colour: str) -> None:
        """For a logarithmic axis: open points are negative."""
        options = {"color": colour, "markersize": 4}
        axes.plot(self._x[values > 0], values[values > 0], "o", label=label, **options)
        axes.plot(self._x[values < 0], -values[values < 0], "o", markerfacecolor="none", **options)


def _axes(xlabel: str, ylabel: str, log: bool = False) -> Any:
    axes = Figure(figsize=SIZE).subplots(gridspec_kw=MARGINS)
    axes.set(xlabel=xlabel, ylabel=ylabel, yscale="log" if log else "linear")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#eeeeee")
    axes.set_axisbelow(True)
    return axes


def _finished(axes: Any, caption: str) -> Plot:
    if axes.get_yscale() == "log":  # with plain text for labels, as typesetting them takes most of the time
        low, high = np.log10(axes.get_ylim())
        if math.floor(high) - math.ceil(low) < 1:
            low, high = np.log10(axes.set_ylim(10.0 ** math.floor(low), 10.0 ** math.ceil(high)))
        exponents = range(math.ceil(low), math.floor(high) + 1, 1 + int(high - low) // 8)
        axes.set_yticks([10.0**exponent for exponent in exponents], map(power_of_ten, exponents))
        axes.minorticks_off()
    else:
        axes.ticklabel_format(axis="y", useOffset=False)
    spacing = {"columnspacing": 0.9, "handlelength": 1.4, "handletextpad": 0.4, "labelspacing": 0.2}
    columns = 5 if len(axes.get_legend_handles_labels()[1]) == 5 else 4
    axes.legend(
        loc="lower center", bbox_to_anchor=(0.43, 1), ncols=columns, frameon=False, fontsize=9, **spacing
    )
    return Plot(_svg(axes.figure), caption)


def _svg(figure: Figure) -> str:
    file = io.BytesIO()
    with rc_context(SVG):
        figure.savefig(file, format="svg", metadata={"Date": None})
    return data_uri("svg+xml", file.getvalue())
