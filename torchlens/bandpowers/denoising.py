"""The default for a lone matrix: measure its noise, and remove that and nothing else."""

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import block_diag

from torchlens.bandpowers.arrays import form_factor
from torchlens.bandpowers.bands import definite, smooth_bands
from torchlens.bandpowers.labels import Labels
from torchlens.bandpowers.layout import Layout, edges_between
from torchlens.bandpowers.likelihood import Covariance
from torchlens.bandpowers.shared_modes import MOST_MODES, TINY, equivalent_samples, separate
from torchlens.errors import InputError
from torchlens.model.theory import Theory

AUTO = "auto"
# The noise of n samples adds bins / n to the variance of a fit (Dodelson and Schneider 2013).
HARMLESS = 0.02
ROUNDING = 1e-4  # of correlations, in a text file
FLOOR = 2.0  # the least variance, in units of its own error


def denoised(raw: Covariance, layout: Layout, reach: float) -> Covariance:
    """The local part, the shared modes and any further misfit beyond chance; or, if it is sound, `raw`."""
    matrix, size = raw.matrix, len(raw.matrix)
    if not matrix.diagonal().all():
        empty = np.flatnonzero(matrix.diagonal() == 0)[0]
        raise InputError(f"Band power {empty} has no variance. Leave it out, with its bin.")
    if not raw.negative and (_is_smooth(raw, layout) or _has_few_modes(raw, layout)):
        return raw
    signals = [] if raw.labels is None else _cmb_signals(raw.labels, layout)
    parts = separate(matrix, layout, lambda rest: local_root(rest, layout, reach), signals, cautious=True)
    if not raw.negative and size < HARMLESS * parts.samples:
        return raw
    inverse = np.linalg.inv(parts.root)
    white = definite(_shrunk(inverse @ parts.rest @ inverse.T, layout, parts.samples))
    names = None if raw.labels is None else raw.labels.names
    return Covariance(parts.root @ white @ parts.root.T + parts.modes, names, AUTO, bins=raw.bins)


def local_root(matrix: NDArray, layout: Layout, reach: float) -> NDArray:
    """A square root of the local part: the spectra's covariance in each bin, mixed by their mean bands."""
    sigma = np.sqrt(np.abs(matrix.diagonal()))
    correlation = matrix / np.outer(sigma, sigma)
    variances, basis = np.linalg.eigh(correlation * layout.overlapping)
    # A variance that is low by chance would dominate a fit. The rest of its row shows its error.
    rows = np.mean((basis.T @ (correlation * ~layout.overlapping)) ** 2, axis=1)
    errors = rows * np.sqrt(2 / max(rows.mean(), TINY))
    deviations = np.sqrt(np.maximum(variances, FLOOR * errors).clip(TINY))
    inverse = basis / deviations @ basis.T
    white, mixings = inverse @ correlation @ inverse, []
    for own, centres in zip(layout.spans, layout.centres, strict=True):
        steps = np.cumsum(np.minimum(np.diff(centres, prepend=0), reach))  # a neighbour is always in reach
        values, vectors = np.linalg.eigh(definite(smooth_bands(white[own, own], steps, reach)))
        mixings.append(vectors * np.sqrt(values) @ vectors.T)
    return sigma[:, None] * (basis * deviations @ basis.T) @ block_diag(*mixings)


def _is_smooth(raw: Covariance, layout: Layout) -> bool:
    """Partial correlations have the matrix's noise, while even a strong mode adds only 1 / bins to them."""
    return len(raw.matrix) < HARMLESS * equivalent_samples(Covariance(raw.inverse).correlation, layout)


def _has_few_modes(raw: Covariance, layout: Layout) -> bool:
    """Between the low and the high bins, noise has full rank, and modes of any shape have one each."""
    ell = np.concatenate(layout.centres)
    low = ell < np.median(ell)
    block = raw.correlation[np.ix_(low, layout.distant[low].all(0))]
    return block.size > 0 and 0 < np.linalg.matrix_rank(block, ROUNDING) < min(*block.shape, MOST_MODES + 1)


def _cmb_signals(labels: Labels, layout: Layout) -> list[NDArray]:
    """The shape of a calibration mode, as D_l and as C_l. A shape that the matrix lacks does no harm."""
    lensed = Theory.planck2018().lensed
    ell, signals = np.arange(len(lensed["tt"]), dtype=float), []
    letters = [field[0].lower() for field in labels.fields]
    kinds = [(letters[a] + letters[b]).replace("et", "te") for a, b in labels.pairs]
    for form in ("Dl", "Cl"):
        curves = [lensed.get(kind, 0 * ell) * form_factor(ell, form) for kind in kinds]
        signals.append(np.concatenate([_binned(*pair) for pair in zip(curves, layout.centres, strict=True)]))
    return signals


def _binned(curve: NDArray, centres: NDArray) -> NDArray:
    edges = edges_between(centres)
    return np.diff(np.interp(edges, np.arange(len(curve)) + 0.5, np.cumsum(curve))) / np.diff(edges)


def _shrunk(white: NDArray, layout: Layout, samples: float) -> NDArray:
    """The identity, moved towards `white` as far as they differ by more than chance (James and Stein)."""
    shrunk = np.eye(len(white))
    for region in (~layout.overlapping & ~layout.distant, layout.distant):
        misfit, chance = np.sum(white[region] ** 2), region.sum() / samples
        if misfit > chance:
            shrunk[region] = (1 - chance / misfit) * white[region]
    return shrunk
