"""The Monte Carlo correction of an estimator's response, from its cross-spectra with the input."""

import numpy as np
from numpy.typing import NDArray
from scipy.interpolate import BSpline

from torchlens.errors import InputError

PIECES, DEGREE = 6, 2
# Where the simulations say little, one coefficient of the spline stays this close to the next.
STIFFNESS = 0.1
# No mask or mismatch of theory changes a response by more than this factor.
CREDIBLE = 3.0


def normalisation(
    cross: NDArray, true: NDArray, power: NDArray, sky_fraction: float
) -> tuple[NDArray, NDArray]:
    """The smooth factor `<C(estimate, input)> / <C(input)>` at each L, and its Monte Carlo error.

    The arguments have a row for each simulation; `power` is the estimate's own spectrum.
    """
    big_l, signal = np.arange(cross.shape[1]), true.mean(0)
    used = (big_l >= 2) & (signal > 0) & (power.mean(0) > 0)
    ratio = cross.mean(0)[used] / signal[used]
    # The signal's own scatter cancels in the ratio, which leaves the noise's, and a little from the mask.
    scatter = np.maximum(power.mean(0)[used] / signal[used] - np.minimum(ratio, 1) ** 2, 0) + 0.05
    scatter = np.convolve(np.pad(scatter, 2, "edge"), np.ones(5) / 5, "valid")
    weights = len(cross) * (2 * big_l[used] + 1) * sky_fraction / scatter

    # Knots crowd towards low L, where a mask and the prior change the response fastest.
    position = np.sqrt(big_l / big_l[-1])
    knots = np.pad(np.linspace(0, 1, PIECES + 1), DEGREE, "edge")
    basis = BSpline.design_matrix(position, knots, DEGREE).toarray()
    steps = np.diff(np.eye(basis.shape[1]), axis=0) / STIFFNESS
    moments = basis[used].T * weights
    fit = basis @ np.linalg.solve(moments @ basis[used] + steps.T @ steps, moments)
    factor = fit @ ratio

    typical = np.average(ratio, weights=weights)
    if not 1 / CREDIBLE < typical < CREDIBLE:
        remedy = "Check that each potential belongs to its splits, and is not a convergence."
        if abs(typical - 1) * np.sqrt(weights.sum()) < 4:
            remedy = "They are too few to measure that: raise `[run] simulations`."
        raise InputError(
            f"The simulations' estimates respond to their input potentials {typical:.2g} times as much as "
            f"they should. {remedy}"
        )
    residuals = (cross[:, used] - factor[used] * true[:, used]) / signal[used]
    error = (residuals @ fit.T).std(0, ddof=1) / np.sqrt(len(cross))
    return np.clip(factor, typical / CREDIBLE, typical * CREDIBLE), error
