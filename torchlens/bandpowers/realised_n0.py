"""What a sky's filtered spectra say of its Gaussian bias, and of the curvature of its posterior.

Only ratios between skies are needed, so the integrals are done on a small sphere, and a mask's share cancels.
Spectra have shape `(skies, l, c, c)`, and results `(skies, gradient and curl, L)`.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from torchlens.estimators.curvature import Curvature
from torchlens.estimators.response import covariance, reciprocal
from torchlens.estimators.variant import Form, Product
from torchlens.model.fields import padded

LMAX = 250  # of the small sphere
# No sky that the fiducial spectra can describe has a curvature that differs from theirs by this factor.
CREDIBLE = 3.0


class SmallSphere:
    """Each of its multipoles stands for k of a sky that has this lmax."""

    def __init__(self, lmax: int, lmax_phi: int) -> None:
        self.k, self._big_l = -(-(lmax + 1) // LMAX), np.arange(lmax_phi + 1)
        self.lmax_phi = max(lmax_phi // self.k, 2)

    def coarse(self, matrix: NDArray) -> NDArray:
        """The mean over each k multipoles."""
        starts = np.arange(0, len(matrix), self.k)
        modes = 2 * np.arange(starts[-1] + self.k)[:, None, None] + 1
        return np.add.reduceat(padded(matrix, len(modes) - 1) * modes, starts) / np.add.reduceat(
            modes, starts
        )

    def fine(self, ratios: NDArray) -> NDArray:
        """Smooth curves at this sphere's L, as curves at the sky's. It is L + 1/2 that shrinks."""
        nodes = self.k * (np.arange(2, self.lmax_phi + 1) + 0.5) - 0.5
        return np.apply_along_axis(lambda row: np.interp(self._big_l, nodes, row[2:]), -1, ratios)


def realised_n0(
    powers: NDArray, partners: NDArray, form: Form, components: str, lmax_phi: int
) -> tuple[NDArray, NDArray]:
    """The Gaussian power of the estimator `form` on each sky, and on each sky paired with a simulation.

    Both are over that on the simulations alone, whose filtered spectra are `partners`.
    """
    sphere = SmallSphere(len(partners) - 1, lmax_phi)
    form = tuple(Product(sphere.coarse(one.left), sphere.coarse(one.right), one.gradient) for one in form)

    def n0(power: NDArray) -> NDArray:
        return covariance(form, form, [[sphere.coarse(power)] * 2] * 2, components, sphere.lmax_phi)

    unit = reciprocal(n0(partners))
    own, apart = (unit * np.array([n0(power - other) for power in powers]) for other in (0, partners))
    return sphere.fine(own), sphere.fine((own + 1 - apart) / 2)


def realised_curvature(powers: NDArray, simulated: NDArray, curvature: Curvature) -> NDArray:
    """Each sky's curvature over that of a sky with the filtered spectra `simulated`."""
    sphere = SmallSphere(len(simulated) - 1, curvature.lmax_phi)
    cut = curvature.variant.gradient_lmax
    small = replace(
        curvature,
        unlensed=sphere.coarse(curvature.unlensed),
        filter=sphere.coarse(curvature.filter),
        lmax_phi=sphere.lmax_phi,
        variant=replace(curvature.variant, gradient_lmax=cut and max(cut // sphere.k, 2)),
    )
    unit = reciprocal(small(sphere.coarse(simulated)))
    ratios = np.array([np.where(unit > 0, unit * small(sphere.coarse(power)), 1) for power in powers])
    return sphere.fine(np.clip(ratios, 1 / CREDIBLE, CREDIBLE))


def completed_rdn0(own: NDArray, paired: NDArray, terms: NDArray, lmax: int) -> tuple[NDArray, NDArray]:
    """The RDN0 that each sky's spectra predict, and the term of second order that RDN0 lacks.

    `own` and `paired` are those of `realised_n0` for the data and then the simulations, whose mean `4 C(ds)`
    and `2 C(ss')` are `terms`. The second-order term is that beyond the simulations' mean.
    """
    with_data, alone = terms
    mean, big_l = paired[1:].mean(0), np.arange(alone.shape[-1])
    # A mask, and the modes that a deflection takes out of the band, change the partners' spectra from the
    # isotropic ones. The draws show by how much the skies' really differ from them.
    ratios = with_data * reciprocal(2 * alone * mean)
    weights = np.sqrt(2 * big_l + 1) * (ratios > 0) * (big_l <= lmax)
    line = np.vander(np.minimum(big_l / lmax, 1), 2)
    gain = np.array(
        [
            line @ np.linalg.lstsq(w[:, None] * line, w * row)[0]
            for w, row in zip(weights, ratios, strict=True)
        ]
    )
    second = alone * gain * (gain * own - 2 * paired)
    second -= second[1:].mean(0)
    return with_data * np.where(mean > 0, paired * reciprocal(mean), 1) - alone + second, second
