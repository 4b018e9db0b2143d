"""Figures 1-4 of Balkenhol & Reichardt (2022), from the covariance study."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.polynomial import polynomial
from numpy.typing import NDArray
from scipy.special import ndtr

from torchlens.analysis.study import FITTED, Variant
from torchlens.analysis.study_tables import Findings, bootstrap, scatter
from torchlens.bandpowers.conditioning import SCHEMES
from torchlens.bandpowers.cosmology import THETA_RANGE
from torchlens.writing import atomic

COLOURS = dict(
    zip(("true", *SCHEMES), ("black", "black", "#009e73", "#0072b2", "#d55e00", "#cc79a7"), strict=True)
)
TWO_SIGMA = ndtr(np.arange(-2, 3))
CONDITIONED = list(enumerate(FITTED[1:]))


def write_findings(folder: Path, findings: Findings) -> list[Path]:
    paths = [folder / "study.md", *(folder / f"figure{number}.png" for number in range(1, 5))]
    with atomic(paths[0], overwrite=True) as partial:
        partial.write_text(findings.markdown(), encoding="utf-8")
    for path, draw in zip(paths[1:], (_eigenvalues, _likelihoods, _shifts, _scatter), strict=True):
        figure = Figure(figsize=(9 if draw is _likelihoods else 5.5, 4), layout="constrained")
        draw(figure, findings)
        with atomic(path, overwrite=True) as partial:
            figure.savefig(partial, dpi=80)
    return paths


def _title(variant: Variant, splits: bool = True) -> str:
    return f"{variant.splits} splits, " * splits + f"{variant.depth:g} μK arcmin"


def _by_splits(findings: Findings) -> list[Variant]:
    return [Variant(n, findings.settings.depths[0]) for n in sorted(findings.settings.splits)]


def _band(axes: Axes, x: NDArray, curves: NDArray, scheme: str) -> None:
    middle, spread = curves.mean(0), curves.std(0)
    axes.plot(x, middle, color=COLOURS[scheme], label=scheme, linewidth=1.2)
    axes.fill_between(x, middle - spread, middle + spread, color=COLOURS[scheme], alpha=0.15, linewidth=0)


def _whiskers(axes: Axes, x: NDArray, levels: NDArray, scheme: str) -> None:
    """`levels` are at -2 to 2 sigma, `(5, len(x))`."""
    axes.vlines(x, levels[0], levels[4], color=COLOURS[scheme], linewidth=1)
    axes.vlines(x, levels[1], levels[3], color=COLOURS[scheme], linewidth=3.5)
    axes.plot(x, levels[2], "o", color=COLOURS[scheme], markerfacecolor="white", markersize=5, label=scheme)


def _eigenvalues(figure: Figure, findings: Findings) -> None:
    axes, ratios = figure.subplots(), findings.eigenvalues
    for index, scheme in enumerate(SCHEMES):
        _band(axes, np.arange(ratios.shape[-1]) + 1, ratios[:, index], scheme)
    for limit in (0.8, 1.2):
        axes.axhline(limit, color="grey", linestyle=":")
    axes.set(xlabel="Eigenvalue, in increasing order", ylabel="|Estimated| / true", ylim=(0, 1.5))
    axes.set_title(_title(findings.settings.variants[0]))
    axes.legend(loc="lower right")


def _likelihoods(figure: Figure, findings: Findings) -> None:
    panels, main = figure.subplot_mosaic("ac;ac;bc"), findings.settings.variants[0]
    chi2, theta = (findings.found[name][findings.kept[main]] for name in ("chi2", "theta"))
    offsets = np.linspace(-3, 3, 60) * np.median(theta[:, 0, 0, 1])
    places = (theta[:, 0, :, :1] + np.append(offsets, 0)) / THETA_RANGE
    values = polynomial.polyval(places, chi2.transpose(2, 0, 1)[..., None], tensor=False)
    curves = (values[..., -1:] - values[..., :-1]) / 2
    for index, scheme in enumerate(FITTED):
        _band(panels["a"], 100 * offsets, curves[:, index], scheme)
        _band(panels["b"], 100 * offsets, curves[:, index] / curves[:, 0], scheme)
    panels["a"].set(ylabel=r"$\ln L - \ln L_{max}$", title=_title(main), xticklabels=[])
    panels["a"].legend()
    panels["b"].set(xlabel=r"$100\,\theta_{MC}$ from the best fit", ylabel="Over true")
    cases = _by_splits(findings)
    levels = np.array([np.quantile(findings.errors[case], TWO_SIGMA, axis=0) for case in cases])
    for index, scheme in CONDITIONED:
        _whiskers(panels["c"], np.arange(len(cases)) + 0.12 * (index - 1.5), levels[..., index].T, scheme)
    panels["c"].axhline(1, color="grey", linestyle=":")
    panels["c"].set_xticks(range(len(cases)), [str(case.splits) for case in cases])
    panels["c"].set(xlabel="Splits", ylabel="Reported / true error (68%, 95%)", title=_title(main, False))


def _shifts(figure: Figure, findings: Findings) -> None:
    cases, x = _by_splits(findings), np.linspace(-1.5, 1.5, 300)
    rows = figure.subplots(len(cases), sharex=True, sharey=True, squeeze=False)[::-1, 0]
    for axes, case in zip(rows, cases, strict=True):
        for index, scheme in CONDITIONED:
            shifts, colour = findings.shifts[case][:, index], COLOURS[scheme]
            width = max(float(scatter(shifts)) * len(shifts) ** -0.2, 0.01)
            density = np.exp(-0.5 * ((x[:, None] - shifts) / width) ** 2).mean(1) / (
                width * np.sqrt(2 * np.pi)
            )
            axes.plot(x, density, color=colour, label=scheme, linewidth=1.2)
            levels = np.quantile(shifts, TWO_SIGMA)
            for low, high in (levels[[0, 4]], levels[[1, 3]]):
                axes.fill_between(
                    x, density, where=(x > low) & (x < high), color=colour, alpha=0.1, linewidth=0
                )
        axes.set(ylabel="Density", xlim=x[[0, -1]])
        axes.text(0.02, 0.8, f"{case.splits} splits", transform=axes.transAxes)
    rows[0].set_xlabel(r"Shift of $\theta_{MC}$ / $\sigma$")
    rows[-1].set_title(_title(cases[0], False))
    rows[-1].legend(fontsize="small", loc="upper right")


def _scatter(figure: Figure, findings: Findings) -> None:
    axes, cases = figure.subplots(), _by_splits(findings)
    splits = np.array([case.splits for case in cases])
    values, errors = np.transpose([bootstrap(scatter, findings.shifts[case]) for case in cases], (1, 2, 0))
    x = np.linspace(0.9 * splits[0], 1.1 * splits[-1])
    for index, scheme in CONDITIONED:
        levels = values[index] + np.arange(-2, 3)[:, None] * errors[index]
        _whiskers(axes, splits + 0.01 * splits[-1] * (index - 1.5), levels, scheme)
        if len(splits) > 1:
            line = polynomial.polyfit(1 / splits, values[index], 1)
            axes.plot(x, polynomial.polyval(1 / x, line), ":", color=COLOURS[scheme])
    axes.set(xlabel="Splits", ylabel=r"Extra scatter / $\sigma$", title=_title(cases[0], False), ylim=0)
    axes.legend(title="Dotted: a + b / splits")
