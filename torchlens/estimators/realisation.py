"""The biases of a lensing spectrum that are found by pairing a sky with simulations: RDN0 and N1."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchlens.estimators.bilinear import Bilinear
from torchlens.estimators.posterior import Posterior
from torchlens.estimators.recipe import COARSE_GRID
from torchlens.estimators.reconstructor import Prepared
from torchlens.estimators.response import reciprocal
from torchlens.estimators.split_algebra import Subset, legs
from torchlens.model.fields import Lensing, diagonal, multiply, power
from torchlens.model.mocks import Mocks
from torchlens.model.random import Key, white_alm
from torchlens.model.wiener import Filtered, isotropic_filter
from torchlens.sphere import almxfl, resize, spectrum
from torchlens.sphere.alm import repeated

# What a filter may leave in a gradient, as a share of its noise, where simulations calibrate the result.
CALIBRATED_ERROR = 0.03


def residual_b_power(posterior: Posterior) -> NDArray:
    """The B power that the co-add MAP leaves in the delensed sky, and that the cross-only MAP does."""
    delensing = posterior.delensing(posterior.settings.curl)
    return np.array([delensing.steps(cross)[-1].spectra[:, -1, -1] for cross in (False, True)])


class Partners:
    """The Gaussian skies that one estimator pairs with a realisation. Cross-only ones have no noise.

    RDN0 is wrong by the product of the differences between their filtered spectra and the data's, in E and
    in B. So for the MAP they get the B power that the data have at their maximum: the `residual` lensing,
    and the noise, less the share of both that the fit has absorbed.
    """

    def __init__(
        self, posterior: Posterior, mocks: Mocks, name: str, residual: NDArray | None = None
    ) -> None:
        noise, theory, iterative = posterior.noise, posterior.theory, name.startswith("map")
        kind, lmax = ("unlensed", posterior.settings.lmax_unlensed) if iterative else ("lensed", mocks.lmax)
        self.mocks, self.noise = mocks, float(not name.endswith("cross"))
        self.spectra = theory.matrix(kind, noise.components, lmax)
        self.assumed = theory.matrix(kind, noise.components, noise.lmax)
        self._foreground = noise.foreground
        self._share = noise.power * reciprocal(noise.assumed)  # of the noise that the filter assumes
        self._inverse, self._gain = noise.inverse_power, np.ones_like(noise.power)
        if iterative and residual is not None:
            self._gain[-1] = (
                (1 + self.assumed[:, -1, -1] * self._inverse[-1]) / (1 + residual[0] * self._inverse[-1])
            ) ** 2
            # Foregrounds are added whole, so the share of them that the fit absorbs comes off here.
            absorbed = (1 - self._gain[-1]) * noise.foreground[-1]
            left = self._gain[-1] * residual[1 - int(self.noise)]
            self.spectra[: noise.lmax + 1, -1, -1] = np.maximum(left - absorbed, 0)
            self.mocks = mocks.recoloured(self._gain)

    def observed(self, key: Key, lensing: Lensing) -> Tensor:
        root, engine = power(self.spectra, 0.5), lensing.engine
        sky = multiply(root, white_alm((*key, "cmb"), root.shape[-1], len(root) - 1, engine))
        sky = sky if lensing.phi is None else lensing(sky)
        return self.mocks.observed(self.mocks.simulator.with_foregrounds(sky, key), key, self.noise)

    @property
    def filtered_power(self) -> NDArray:
        """Their spectra after an isotropic filter, `(l, c, c)`."""
        filter = isotropic_filter(self.assumed, self._inverse)
        noise = diagonal(self.noise * self._gain * self._share * reciprocal(self._inverse) + self._foreground)
        return filter @ (self.spectra[: len(filter)] + noise) @ filter


class Realisation:
    """One sky's co-add of some splits, filtered at a fixed deflection: its own MAP, or none for the QE.

    `filtered` is that of an earlier one with the same arguments, and spares the solve.
    """

    def __init__(
        self, data: Prepared, subset: Subset, potential: Tensor | None, filtered: Filtered | None = None
    ) -> None:
        posterior = data.estimators.posterior
        if potential is None:
            self.form, self.response = posterior.undeflected(), posterior.qe_response
        else:
            potential = repeated(potential, data.noise.engine.patch.repeats)
            self.form = posterior.deflected(potential, COARSE_GRID)
            weights = posterior.wiener_weights(curl=potential.ndim == 2)
            self.response = weights * reciprocal(posterior.priors[: len(weights)] * (1 - weights))
        if filtered is None:
            chosen = legs(data.weighted, data.weights, subset, False, data.filtered)
            known = chosen.filtered if potential is None else None
            filtered = self.form.filter(chosen.data, CALIBRATED_ERROR) if known is None else known()
        self.filtered = filtered

    def delensed(self) -> Tensor:
        """The inverse-variance-filtered sky in the unlensed frame, whose spectra set the Gaussian bias."""
        filtered, lensing = self.filtered, self.form.lensing
        residual = lensing.adjoint(filtered.residual)
        return resize(residual if filtered.lag is None else residual - filtered.lag, lensing.lensed.lmax)[0]

    def with_simulations(self, partners: Partners, key: Key) -> Tensor:
        """The normalised estimates from this sky and a simulation, and from that and a second one."""
        simulated = torch.cat([partners.observed((*key, index), self.form.lensing) for index in range(2)])
        filtered = joined(self.filtered, self.form.filter(simulated, CALIBRATED_ERROR))
        estimates = torch.stack([symmetrised(self.form, filtered, 1, other) for other in (0, 2)])
        return almxfl(estimates, reciprocal(self.response))


def rdn0_terms(
    realise: Callable[[Subset], Realisation], pair: tuple[Subset, Subset], partners: Partners, key: Key
) -> NDArray:
    """`4 C(ds)` and `2 C(ss')`, whose difference is one draw of RDN0: `(2, gradient and curl, L)`.

    A cross-only spectrum pairs disjoint subsets. Each sees the same noiseless skies through its own
    deflection, so that no noise meets itself, in the data's legs or in the lenses.
    """
    estimates = [realise(subset).with_simulations(partners, key) for subset in dict.fromkeys(pair)]
    return spectrum(estimates[0], estimates[-1]).cpu().numpy() * np.array([4, 2])[:, None, None]


def n1_draw(posterior: Posterior, mocks: Mocks, key: Key) -> NDArray:
    """The QE's N1, gradient and curl: what sharing a potential adds to `2 C(ss')`, for skies without noise.

    The second sky is lensed by both potentials, which cancels much of the scatter of N0.
    """
    first, second, form = (*key, 0), (*key, 1), posterior.undeflected()
    pairs = (first, first), (second, first), (second, second)
    skies = [mocks.observed(mocks.simulator.lensed_sky(cmb, lens)[0], key, 0.0) for cmb, lens in pairs]
    filtered = form.filter(torch.cat(skies), CALIBRATED_ERROR)
    shared, apart = (spectrum(symmetrised(form, filtered, 0, other)).cpu().numpy() for other in (1, 2))
    return 2 * (shared - apart) * reciprocal(posterior.qe_response) ** 2


def symmetrised(form: Bilinear, filtered: Filtered, a: int, b: int) -> Tensor:
    """`[g(a, b) + g(b, a)] / 2` for two items of a batch, as a difference of squares."""
    unit = np.eye(len(filtered.sky))
    return form.gradient(filtered.mixed(np.array([unit[a] + unit[b], unit[a] - unit[b]]) / 2))


def joined(first: Filtered, second: Filtered) -> Filtered:
    lag = None if first.lag is None or second.lag is None else torch.cat([first.lag, second.lag])
    sky, residual = torch.cat([first.sky, second.sky]), torch.cat([first.residual, second.residual])
    return Filtered(sky, residual, None, first.steps + second.steps, lag)
