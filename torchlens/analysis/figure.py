"""How estimates compare with the truth, in numbers and in a figure."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ducc0
import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from torchlens.estimators.estimate import Estimate, Iteration
from torchlens.io import atomic
from torchlens.model.experiment import Experiment
from torchlens.model.simulation import convergence
from torchlens.sphere import lmax_of, resize, spectrum

# In multipoles of the real sky.
BAND_EDGES = (2, 200, 500, 1000, 2000)
LMAX_SHOWN = 700
PATCH_DEGREES = 6.0
COLOURS = {"qe": "#e69f00", "qe-cross": "#d55e00", "map": "#56b4e9", "map-cross": "#0072b2"}


@dataclass(frozen=True)
class Summary:
    """What the table and the figure need of an estimate, so that its maps can be freed."""

    shown: Tensor  # the Wiener-filtered convergence on large scales
    power: NDArray  # of the convergence, by L
    correlation: NDArray | None  # with the truth, by L
    history: tuple[Iteration, ...]
    seconds: float

    @classmethod
    def of(cls, estimate: Estimate, truth: Tensor | None, shrink: int, seconds: float) -> "Summary":
        kappa = estimate.kappa.cpu()
        power, correlation = spectrum(kappa).numpy(), None
        if truth is not None:
            both = min(lmax_of(kappa), lmax_of(truth))
            kappa, truth = resize(kappa, both), resize(truth, both)
            norm = np.sqrt(power[: both + 1] * spectrum(truth).numpy())
            correlation = spectrum(kappa, truth).numpy() / np.where(norm > 0, norm, np.inf)
        lmax = min(max(LMAX_SHOWN // shrink, 8), lmax_of(kappa))
        shown = convergence(resize(estimate.phi_wiener.cpu(), lmax))
        return cls(shown, power, correlation, estimate.history, seconds)


def band_means(
    values: NDArray, shrink: int, edges: NDArray | tuple[int, ...] = BAND_EDGES
) -> dict[range, float]:
    """Means over the modes of each band that has any. Bands are in multipoles of the real sky."""
    ell = np.arange(len(values))
    means = {}
    for low, high in itertools.pairwise([*edges, np.inf]):
        inside = ell[(ell >= 2) & (ell * shrink >= low) & (ell * shrink < high)]
        if inside.size:
            band = range(int(low), int(min(high, ell[-1] * shrink)))
            means[band] = float(np.average(values[inside], weights=2 * inside + 1))
    return means


def draw(
    path: Path,
    summaries: Mapping[str, Summary],
    truth: Tensor | None,
    experiment: Experiment,
    overwrite: bool = False,
    *,
    simulated: bool = False,
    blind: bool = False,
) -> None:
    """A patch of each convergence map, above the correlations, the spectra and the iterations.

    For a `blind` analysis it has only the patches, each on its own unstated scale.
    """
    from matplotlib.figure import Figure

    shrink, maps = experiment.shrink, {name: summary.shown for name, summary in summaries.items()}
    lmax = lmax_of(next(iter(maps.values())))
    if truth is not None and not blind:
        maps = {"truth": resize(truth, lmax), **maps}
    figure = Figure(figsize=(14, 3.6 if blind else 7.2), layout="constrained")
    rows = figure.add_gridspec(1 if blind else 2)
    top = figure.add_subfigure(rows[0])

    side = np.radians(min(PATCH_DEGREES * shrink, 100))
    centre = _best_observed(experiment, side / 2)
    patches = {name: cut_patch(alm, centre, side) for name, alm in maps.items()}
    limit = 3 * max(patch.std() for patch in patches.values())
    panels = top.subplots(1, len(maps), squeeze=False)[0]
    for axes, (name, patch) in zip(panels, patches.items(), strict=True):
        scale = 3 * patch.std() if blind else limit
        image = axes.imshow(patch, origin="lower", cmap="RdBu_r", vmin=-scale, vmax=scale)
        axes.set(title=name, xticks=[], yticks=[])
    top.suptitle(
        f"{'Simulated data. ' if simulated else ''}Convergence to L = {lmax}, estimates Wiener-filtered: "
        f"{np.degrees(side):.0f}° around longitude {np.degrees(centre[1]):.0f}°, "
        f"latitude {90 - np.degrees(centre[0]):.0f}°"
    )
    if not blind:
        top.colorbar(image, ax=panels, label=r"$\kappa$", shrink=0.7, pad=0.01)
        _draw_curves(figure.add_subfigure(rows[1]), summaries, truth, shrink)
    with atomic(path, overwrite) as partial:
        figure.savefig(partial, format="png", dpi=110)


def _draw_curves(bottom: Any, summaries: Mapping[str, Summary], truth: Tensor | None, shrink: int) -> None:
    powers = {name: s.power for name, s in summaries.items()}
    plots = {"Power of the convergence, noise included": powers}
    if truth is not None:
        powers["truth"] = spectrum(truth).numpy()[: min(map(len, powers.values()))]
        plots["Correlation with the truth"] = {
            name: s.correlation for name, s in summaries.items() if s.correlation is not None
        }
    histories = {name: s.history for name, s in summaries.items() if s.history}
    panels = bottom.subplots(1, len(plots) + bool(histories), squeeze=False)[0]
    for axes, (title, curves) in zip(panels, plots.items(), strict=False):
        for name, curve in curves.items():
            means = band_means(curve, shrink, np.linspace(0, len(curve) * shrink, 21)[:-1])
            axes.plot([(band.start + band.stop) / 2 for band in means], list(means.values()), **style(name))
        axes.set(title=title, xlabel="L" if shrink == 1 else f"{shrink} L")
    panels[0].set_yscale("log")
    panels[0].legend()
    for name, history in histories.items():
        steps, distances = zip(*((item.step, item.distance) for item in history), strict=True)
        panels[-1].semilogy(steps, distances, marker="o", **style(name))
        panels[-1].set(title="Distance to the maximum, in posterior sigmas", xlabel="step")
        panels[-1].xaxis.get_major_locator().set_params(integer=True)


def style(name: str) -> dict[str, str]:
    return {"label": name, "color": COLOURS.get(name, "black"), "linestyle": "--" if "cross" in name else "-"}


def _directions(theta: NDArray | float, phi: NDArray | float) -> NDArray:
    return ducc0.healpix.ang2vec(np.stack(np.broadcast_arrays(theta, phi), axis=-1))


def _best_observed(experiment: Experiment, radius: float) -> tuple[float, float]:
    """Colatitude and longitude of a point with much observed sky around it."""
    coverage = experiment.coverage
    if coverage is None:
        return np.pi / 2, 0.0
    observed = np.flatnonzero(coverage.mask > coverage.mask.max() / 2)
    sample = np.unravel_index(np.random.default_rng(0).choice(observed, 2000), coverage.mask.shape)
    theta, phi, area = (
        np.broadcast_to(values, coverage.mask.shape)[sample]
        for values in (*coverage.pixels.angles(), coverage.pixels.area)
    )
    vectors = _directions(theta, phi)
    best = np.argmax((vectors @ vectors.T > np.cos(radius)) @ area)
    return theta[best], phi[best]


def cut_patch(alm: Tensor, centre: tuple[float, float], side: float, size: int = 256) -> NDArray:
    """The field in a stereographic projection, north up and east left."""
    theta, phi = centre
    middle, north = _directions(theta, phi), _directions(theta - np.pi / 2, phi)
    steps = np.linspace(-1, 1, size) * np.tan(side / 4)
    plane = steps[:, None, None] * north + steps[:, None] * np.cross(middle, north)
    points = 2 * plane + (1 - (plane**2).sum(-1, keepdims=True)) * middle
    where = ducc0.healpix.vec2ang(points.reshape(-1, 3))
    coefficients = alm.numpy().astype(complex)[None]
    values = ducc0.sht.synthesis_general(alm=coefficients, spin=0, lmax=lmax_of(alm), loc=where, epsilon=1e-4)
    return values.reshape(size, size)
