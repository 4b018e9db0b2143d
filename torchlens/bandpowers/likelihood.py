"""A covariance with its rule for negative eigenvalues, and the Gaussian likelihood of band powers."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.linalg import solve_triangular

from torchlens.bandpowers.arrays import count, real_array, symmetric_matrix
from torchlens.bandpowers.labels import Labels, Names
from torchlens.errors import InputError, choose

CORRECTIONS = ("none", "hartlap", "sellentin-heavens")
REPLACEMENT = 1e6  # of a negative eigenvalue, in units of the largest
SINGULAR = 1e-11  # eigenvalues of the correlation matrix below this are rounding errors of zero


class Covariance:
    """A symmetric `matrix`. Directions in which it is not positive get a variance so large as to drop out.

    `scheme` says how it was conditioned. `n_samples` is given only for the raw sample covariance of that
    many simulations, the one case in which the likelihood's corrections hold. `bins` counts those of each
    spectrum, where they differ.
    """

    def __init__(
        self,
        matrix: ArrayLike,
        spectra: Names | None = None,
        scheme: str = "none",
        n_samples: int | None = None,
        bins: Sequence[int] | None = None,
    ) -> None:
        self.matrix, self.scheme = symmetric_matrix(matrix), scheme
        self.labels = None if spectra is None else Labels.of(spectra)
        self.n_samples = None if n_samples is None else count(n_samples, "simulations", 2)
        self.bins = _counted(bins, self.labels, len(self.matrix))
        if self.matrix.diagonal().max() <= 0:
            raise InputError("The covariance has no positive variance.")
        if n_samples is not None and scheme != "none":
            raise InputError("A conditioned matrix is not a sample covariance: leave out n_samples.")

    def __repr__(self) -> str:
        return (
            f"Covariance({len(self.matrix)} band powers, {self.scheme}, {self.negative} negative eigenvalues)"
        )

    def keep(self, spectra: Names) -> "Covariance":
        """The covariance of only these spectra, in this order."""
        if self.labels is None:
            raise InputError("This covariance was given no names of spectra.")
        kept = self.labels.entries(spectra, self.bins)
        bins = [self.bins[self.labels.names.index(name)] for name in Labels.of(spectra).names]
        return Covariance(self.matrix[np.ix_(kept, kept)], spectra, self.scheme, self.n_samples, bins)

    @cached_property
    def correlation(self) -> NDArray:
        return self.matrix / np.outer(self._scale, self._scale)

    @cached_property
    def negative(self) -> int:
        """How many eigenvalues are negative or zero. The count does not depend on the units of any bin."""
        if self._cholesky is not None:
            return 0
        return max(1, int((np.linalg.eigvalsh(self.correlation) < SINGULAR).sum()))

    @property
    def eigenvalues(self) -> NDArray:
        """In increasing order, before any is replaced."""
        return self._eigen[0]

    @property
    def inverse(self) -> NDArray:
        """With the negative eigenvalues replaced. Rebuilding the matrix to invert it would lose precision."""
        root = self.whiten(np.eye(len(self.matrix)))
        return root @ root.T

    def whiten(self, vectors: NDArray) -> NDArray:
        """Vectors along the last axis, in a basis in which their dot products are `a C^-1 b`."""
        if self._cholesky is not None:
            flat = (vectors / self._scale).reshape(-1, len(self.matrix))
            return solve_triangular(self._cholesky, flat.T, lower=True).T.reshape(vectors.shape)
        values, basis = self._eigen
        replaced = (np.arange(len(values)) < self.negative) | (values <= 0)
        return vectors @ basis / np.sqrt(np.where(replaced, REPLACEMENT * values[-1], values))

    @cached_property
    def _scale(self) -> NDArray:
        return np.sqrt(np.abs(self.matrix.diagonal()) + (self.matrix.diagonal() == 0))

    @cached_property
    def _cholesky(self) -> NDArray | None:
        try:
            root = np.linalg.cholesky(self.correlation)
        except np.linalg.LinAlgError:
            return None
        return root if root.diagonal().min() ** 2 > SINGULAR else None

    @cached_property
    def _eigen(self) -> tuple[NDArray, NDArray]:
        return np.linalg.eigh(self.matrix)


def _counted(bins: Sequence[int] | None, labels: Labels | None, size: int) -> list[int]:
    spectra = 1 if labels is None else len(labels.names)
    if bins is None:
        if size % spectra:
            raise InputError(
                f"{spectra} spectra cannot share {size} bins evenly. Count each one's as `bins`."
            )
        return [size // spectra] * spectra
    counts = [count(number, "bins", 1) for number in bins]
    if sum(counts) != size or (labels is not None and len(counts) != spectra):
        raise InputError(f"`bins` must have a count for each spectrum, and add up to {size}, not {counts}.")
    return counts


@dataclass(frozen=True)
class Fit:
    """Best-fitting parameters, with their covariance from the curvature of the likelihood there."""

    values: NDArray
    covariance: NDArray
    chi2: float

    @property
    def errors(self) -> NDArray:
        return np.sqrt(self.covariance.diagonal())


class Likelihood:
    """Eq. 6, for band powers `(bins,)` or `(spectra, bins)`.

    The `correction` for a covariance with `n_samples` is by default `sellentin-heavens`, which
    marginalises over the true covariance; `hartlap` removes the bias of the inverse.
    """

    def __init__(
        self, band_powers: ArrayLike, covariance: Covariance | ArrayLike, correction: str | None = None
    ) -> None:
        self.covariance = covariance if isinstance(covariance, Covariance) else Covariance(covariance)
        self.band_powers = self._vector(band_powers, "The band powers")
        samples, size = self.covariance.n_samples, self.band_powers.size
        default = "none" if samples is None else "sellentin-heavens"
        self.correction = choose("correction", correction or default, CORRECTIONS)
        if samples is None and self.correction != "none":
            raise InputError(
                f"The {self.correction} correction holds only for the raw sample covariance of simulations: "
                "give that as Covariance(matrix, n_samples=...)."
            )
        least = size + (3 if self.correction == "hartlap" else 1)
        if samples is not None and samples < least:
            raise InputError(
                f"A raw covariance of {size} band powers needs {least} simulations, not {samples}. "
                "Condition it, or use fewer bins."
            )

    def chi2(self, model: ArrayLike) -> float:
        """Without any correction."""
        return float(np.sum(self.covariance.whiten(self.band_powers - self._vector(model, "The model")) ** 2))

    def log(self, model: ArrayLike) -> float:
        """ln L, which is zero for a model equal to the data."""
        chi2, samples = self.chi2(model), self.covariance.n_samples or 0
        if self.correction == "sellentin-heavens":
            return -samples / 2 * float(np.log1p(chi2 / (samples - 1)))
        return -self.slope(chi2) * chi2 / 2

    def slope(self, chi2: float) -> float:
        """`d(-2 ln L) / d chi2`, by which the correction scales the curvature."""
        samples = self.covariance.n_samples or 0
        if self.correction == "hartlap":
            return (samples - self.band_powers.size - 2) / (samples - 1)
        return 1.0 if self.correction == "none" else samples / (samples - 1 + chi2)

    def fit(self, model: ArrayLike, derivatives: ArrayLike) -> Fit:
        """The best p for the band powers `model + p @ derivatives`, with one derivative to a parameter."""
        residual, *columns = self.whitened(model, derivatives)
        lengths = np.linalg.norm(columns, axis=1)  # parameters can be as unlike as A_s and H_0
        if not lengths.all() or np.linalg.matrix_rank(basis := columns / lengths[:, None]) < len(lengths):
            raise InputError("These band powers cannot tell the parameters apart.")
        solver = np.linalg.pinv(basis) / lengths
        values = residual @ solver
        chi2 = float(np.sum((residual - values @ np.array(columns)) ** 2))
        return Fit(values, solver.T @ solver / self.slope(chi2), chi2)

    def whitened(self, model: ArrayLike, terms: ArrayLike) -> NDArray:
        """The residual from the model, and then each of the terms, as `Covariance.whiten` gives them."""
        terms = np.atleast_2d(real_array(terms, "The derivatives"))
        rows = [self._vector(term, "Each derivative") for term in terms]
        return self.covariance.whiten(np.array([self.band_powers - self._vector(model, "The model"), *rows]))

    def _vector(self, values: ArrayLike, what: str) -> NDArray:
        vector, size = real_array(values, what), len(self.covariance.matrix)
        labels = self.covariance.labels
        if vector.size != size or (labels and vector.ndim > 1 and len(vector) != len(labels.names)):
            raise InputError(
                f"The bins do not match: the covariance has {size}. {what} cannot have shape {vector.shape}."
            )
        return vector.ravel()
