"""How RDN0 would differ from sky to sky, from each sky's spectra alone.

The data's spectrum has RDN0 taken off, which removes most of the correlation between bins. The skies that
give its covariance must be treated alike, and running hundreds of simulations for each is out of reach.
"""

import numpy as np
from numpy.typing import NDArray

from torchlens.estimators.response import gradient_variance, reciprocal

LMAX = 250  # of the small sphere on which the integrals are done: only their ratios are needed


def realised_n0(
    powers: NDArray, simulated: NDArray, weights: NDArray, components: str, lmax_phi: int
) -> NDArray:
    """Each sky's `<C(ds)>` over that of the mean sky: `(skies, gradient and curl, L)`.

    `powers` holds the spectra of each filtered sky, `(skies, l, c, c)`, `simulated` those expected of the
    simulations that it is paired with, and `weights` those in the Wiener-filtered leg.
    """
    k = -(-len(simulated) // LMAX)
    starts, modes = np.arange(0, len(simulated), k), 2 * np.arange(len(simulated))[:, None, None] + 1

    def coarse(matrix: NDArray) -> NDArray:
        return np.add.reduceat(matrix * modes, starts) / np.add.reduceat(modes, starts)

    other, root, lmax = coarse(simulated), coarse(weights), max(lmax_phi // k, 2)

    def bilinear(power: NDArray) -> NDArray:
        plus, minus = (gradient_variance(coarse(power) + s * other, root, components, lmax) for s in (1, -1))
        return (plus - minus)[:, 2:]

    mean, small, big_l = (
        reciprocal(bilinear(powers.mean(0))),
        k * np.arange(2, lmax + 1),
        np.arange(lmax_phi + 1),
    )
    ratios = (np.where(mean > 0, bilinear(power) * mean, 1) for power in powers)
    return np.array([[np.interp(big_l, small, row) for row in ratio] for ratio in ratios])
