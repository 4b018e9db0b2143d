"""The bands of a correlation matrix: the entries at one lag from its diagonal."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

REACH = 100.0  # bins further apart in l than this are taken as uncorrelated


def near_pairs(multipoles: NDArray, reach: float) -> Iterator[tuple[NDArray, NDArray]]:
    """For each lag, the rows and columns of the pairs of bins that are within reach."""
    for lag in range(1, len(multipoles)):
        # Centres weighted by their modes miss the nominal spacing by a little.
        rows = np.flatnonzero(multipoles[lag:] - multipoles[:-lag] <= 1.02 * reach)
        if rows.size == 0:
            return
        yield rows, rows + lag


def smooth_bands(correlation: NDArray, multipoles: NDArray, reach: float, degree: int = 0) -> NDArray:
    """A unit diagonal, a polynomial in the bin fitted along each band within reach, and zero beyond."""
    smooth = np.eye(len(multipoles))
    for rows, columns in near_pairs(multipoles, reach):
        basis = polynomials(rows, degree + 1)
        smooth[rows, columns] = smooth[columns, rows] = basis @ (basis.T @ correlation[rows, columns])
    return smooth


def polynomials(x: NDArray, terms: int, weight: NDArray | float = 1.0) -> NDArray:
    """Orthonormal columns that span `weight` times the first powers of x, at most one for each point."""
    scaled = (x - x.mean()) / (np.ptp(x) or 1)
    powers = np.vander(scaled, min(terms, len(x)), increasing=True)
    return np.linalg.qr((weight * powers.T).T)[0]


def definite(correlation: NDArray, floor: float = 0.2) -> NDArray:
    """Correlations `(..., n, n)`, scaled towards the identity until no eigenvalue is below the floor."""
    identity, lowest = np.eye(correlation.shape[-1]), np.linalg.eigvalsh(correlation)[..., :1, None]
    return identity + (correlation - identity) * (1 - floor) / (1 - np.minimum(lowest, floor))
