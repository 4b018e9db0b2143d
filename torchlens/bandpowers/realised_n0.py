"""How RDN0 would differ from sky to sky, from each sky's spectra alone.

The data's spectrum has RDN0 taken off, which removes most of the correlation between bins. The skies that
give its covariance must be treated alike, and running hundreds of simulations for each is out of reach.
"""

import numpy as np
from numpy.typing import NDArray

from torchlens.estimators.response import covariance, reciprocal
from torchlens.estimators.variant import Form, Product

LMAX = 250  # of the small sphere on which the integrals are done: only their ratios are needed


def realised_n0(powers: NDArray, simulated: NDArray, form: Form, components: str, lmax_phi: int) -> NDArray:
    """Each sky's `<C(ds)>` over that of the mean sky: `(skies, gradient and curl, L)`.

    `powers` holds the spectra of each filtered sky, `(skies, l, c, c)`, `simulated` those expected of the
    simulations that it is paired with, and `form` is the estimator.
    """
    k = -(-len(simulated) // LMAX)
    starts, modes = np.arange(0, len(simulated), k), 2 * np.arange(len(simulated))[:, None, None] + 1

    def coarse(matrix: NDArray) -> NDArray:
        return np.add.reduceat(matrix * modes, starts) / np.add.reduceat(modes, starts)

    form = tuple(Product(coarse(one.left), coarse(one.right), one.gradient) for one in form)
    other, lmax = coarse(simulated), max(lmax_phi // k, 2)

    def bilinear(power: NDArray) -> NDArray:
        sums = (coarse(power) + sign * other for sign in (1, -1))
        plus, minus = (covariance(form, form, [[both] * 2] * 2, components, lmax) for both in sums)
        return (plus - minus)[:, 2:]

    mean, small, big_l = (
        reciprocal(bilinear(powers.mean(0))),
        k * np.arange(2, lmax + 1),
        np.arange(lmax_phi + 1),
    )
    ratios = (np.where(mean > 0, bilinear(power) * mean, 1) for power in powers)
    return np.array([[np.interp(big_l, small, row) for row in ratio] for ratio in ratios])
