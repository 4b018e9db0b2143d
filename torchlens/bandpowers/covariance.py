"""Estimates of the covariance of band powers. Equations are those of Balkenhol & Reichardt (2022)."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from torchlens.bandpowers.arrays import MIN_SPLITS, count, real_array
from torchlens.bandpowers.labels import Labels, Names, labels_for
from torchlens.errors import InputError


def noise_covariance(cross: ArrayLike) -> NDArray:
    """Eq. 3: the part of the covariance of the mean cross band powers that is due to noise, unbiased.

    `cross[a, b]` holds the band powers of splits a and b: `(N, N, bins)` or `(N, N, spectra, bins)`.
    Entries with a = b are ignored, and `[a, b]` is averaged with `[b, a]`. The result is square, over all
    bins of one spectrum and then of the next, and may have negative eigenvalues.
    """
    return split_moments(checked_cross(cross))[2]


def checked_cross(cross: Any) -> NDArray:
    """`(N, N, spectra, bins)`, with zeros for auto-spectra that are not all there."""
    values = real_array(cross, "The cross band powers", finite=False)
    if values.ndim not in (3, 4) or values.shape[0] != values.shape[1]:
        raise InputError(
            "Cross band powers need the shape (splits, splits, bins) or (splits, splits, spectra, bins), "
            f"not {values.shape}."
        )
    n = len(values)
    if n < MIN_SPLITS:
        raise InputError(f"The noise covariance needs at least four splits, and there are {n}.")
    same = np.eye(n, dtype=bool)
    if not np.isfinite(values[same]).all():
        values[same] = 0
    empty = ~(same | np.nan_to_num(values).reshape(n, n, -1).any(-1))
    if empty.any() and not empty[~same].all():
        a, b = np.argwhere(empty)[0]
        raise InputError(
            f"Splits {a} and {b} have no cross band powers. Fill both [a, b] and [b, a] for every pair."
        )
    return real_array(values, "The cross band powers").reshape(n, n, -1, values.shape[-1])


def split_moments(cross: Any) -> tuple[Any, Any, Any]:
    """The mean cross band powers, the co-add's noise by the auto-spectra, and Eq. 3: of arrays or tensors."""
    n, own = len(cross), list(range(len(cross)))
    autos = cross[own, own].sum(0)
    mean = (cross.sum((0, 1)) - autos) / (n * (n - 1))
    deviations = ((cross + cross.swapaxes(0, 1)) / 2 - mean).reshape(n, n, -1)
    deviations[own, own] *= 0
    sums, every = deviations.sum(1), deviations.reshape(n * n, -1)
    covariance = 2 * (2 * sums.T @ sums - every.T @ every) / (n * (n - 1) * (n - 2) * (n - 3))
    return mean, (autos / n - mean) / n, (covariance + covariance.T) / 2


def sample_covariance(simulations: ArrayLike) -> NDArray:
    """The unbiased covariance of band powers `(simulations, bins)` or `(simulations, spectra, bins)`."""
    values = checked_simulations(simulations)
    return np.atleast_2d(np.cov(values.reshape(len(values), -1), rowvar=False))


def checked_simulations(simulations: Any) -> NDArray:
    values = real_array(simulations, "The simulated band powers")
    if values.ndim not in (2, 3) or len(values) < 2:
        raise InputError(
            "Simulated band powers need the shape (simulations, bins) or (simulations, spectra, bins), with "
            f"two simulations or more, not {values.shape}."
        )
    return values.reshape(len(values), -1, values.shape[-1])


def analytic_covariance(
    signal: ArrayLike,
    noise: ArrayLike,
    modes: ArrayLike,
    spectra: Names | None = None,
    n_splits: int | None = None,
) -> NDArray:
    """Eq. 2, for band powers `(bins,)` or `(spectra, bins)` of the signal and of the co-add's noise.

    `modes` is the effective number in each bin. With `n_splits` this is the covariance of the mean of
    their cross-spectra, and without it that of the co-add's own.
    """
    signal, noise = (
        np.atleast_2d(real_array(values, f"The {name}'s band powers"))
        for name, values in (("signal", signal), ("noise", noise))
    )
    modes = real_array(modes, "The numbers of modes", 1)
    if signal.shape != noise.shape or signal.shape[1:] != modes.shape:
        raise InputError(
            f"The bins do not match: the signal has shape {signal.shape}, the noise {noise.shape} and the "
            f"modes {modes.shape}."
        )
    labels = labels_for(spectra, len(signal))
    signal, noise = (labels.matrix(values, "The analytic covariance") for values in (signal, noise))
    if modes.min() <= 0 or min(signal.diagonal().min(), noise.diagonal().min()) < 0:
        raise InputError("Every bin needs some modes, and no auto-spectrum can be negative.")
    n_splits = None if n_splits is None else count(n_splits, "splits", 2)
    return from_blocks(wick(signal, noise, labels, n_splits)[..., None] * np.diag(1 / modes))


def wick(
    signal: NDArray, noise: NDArray, labels: Labels, n_splits: int | None, product: Callable = np.multiply
) -> NDArray:
    """`C^AC C^BD + C^AD C^BC` for every two spectra AB and CD, from `(fields, fields, ...)`.

    Leaving out the auto-spectra of splits raises the noise-noise term by N / (N - 1).
    """
    a, b = labels.legs[..., None]
    c, d = labels.legs

    def paired(power: NDArray) -> NDArray:
        return product(power[a, c], power[b, d]) + product(power[a, d], power[b, c])

    return paired(signal + noise) + (0 if n_splits is None else paired(noise) / (n_splits - 1))


def from_blocks(blocks: NDArray) -> NDArray:
    """A matrix from `(spectra, spectra, bins, bins)`."""
    return blocks.swapaxes(1, 2).reshape(len(blocks) * blocks.shape[-1], -1)


def to_blocks(matrix: NDArray, bins: int) -> NDArray:
    return matrix.reshape(-1, bins, len(matrix) // bins, bins).swapaxes(1, 2)
