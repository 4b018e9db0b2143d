"""The posterior of the lensing potential under one noise model: its gradient, curvature and QE."""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from torchlens.estimators.bilinear import Bilinear, Term
from torchlens.estimators.hessian import Mixing
from torchlens.estimators.recipe import FINE_GRID
from torchlens.estimators.response import Delensing, Quadratic, reciprocal
from torchlens.estimators.settings import Settings
from torchlens.estimators.split_algebra import Legs
from torchlens.model.cleaned import as_filtered
from torchlens.model.fields import Lensing, diagonal, power
from torchlens.model.noise import Noise, PixelNoise
from torchlens.model.theory import Theory
from torchlens.model.wiener import WienerFilter

# The error, over its own noise, of a gradient that counts as converged.
CONVERGED = {"single": 1e-5, "double": 1e-7}
# Lensing B over the noise, above which the curvature is mostly that of the B modes that a potential makes.
WORTH_A_HESSIAN = 2.0


class Posterior:
    """Curves with two rows are of the potential and the curl."""

    def __init__(self, theory: Theory, noise: Noise, settings: Settings) -> None:
        self.theory, self.noise, self.settings = theory, noise, settings
        self.lmax_phi = settings.lmax_phi
        self.prior = theory.phi[: self.lmax_phi + 1]
        self.priors = np.array([self.prior, settings.curl_prior])
        self.modes = (2.0 * np.arange(self.lmax_phi + 1) + 1) * (self.prior > 0)
        self._delensings: dict[bool, Delensing] = {}
        self._filters: dict[tuple[Noise, str], WienerFilter] = {}

    @cached_property
    def cleaned_noise(self) -> Noise | None:
        """What the filter of the gradient leg assumes, if that leg has splits of its own."""
        noise, cleaned = self.noise, self.settings.cleaned
        return None if cleaned is None else noise.of(as_filtered(cleaned, noise.experiment))

    @property
    def qe_filter(self) -> WienerFilter:
        return self._filter(self.noise, "lensed")

    @property
    def map_filter(self) -> WienerFilter:
        return self._filter(self.noise, "unlensed")

    @cached_property
    def qe(self) -> Quadratic:
        """The QE, as it would be if the noise were isotropic."""
        return self._isotropic("lensed", "gradient" if self.settings.gradient_spectra else "lensed")

    @property
    def qe_response(self) -> NDArray:
        """R_L of the gradient and the curl."""
        return self.qe.response

    @cached_property
    def curvatures(self) -> NDArray:
        """1 / C_L + R_L on unlensed spectra: the inverse of the posterior's variance."""
        unlensed = self._isotropic("unlensed", "unlensed")
        response = replace(unlensed, variant=replace(unlensed.variant, harden=())).response
        return (reciprocal(self.priors) + np.maximum(self.qe.gain * response, 0)) * (self.prior > 0)

    @property
    def curvature(self) -> NDArray:
        return self.curvatures[0]

    @cached_property
    def has_hessian(self) -> bool:
        """Whether a sky's own curvature is modelled: for deep polarisation under the pixel filter."""
        noise = self.noise
        if not isinstance(noise, PixelNoise) or "b" not in noise.components or not self.qe.optimal:
            return False
        return bool(
            (self.theory.lensed["bb"][: noise.lmax + 1] * noise.inverse_power[-1]).max() > WORTH_A_HESSIAN
        )

    @cached_property
    def mixing(self) -> Mixing:
        assert isinstance(self.noise, PixelNoise)
        return Mixing(self.theory, self.noise, self.lmax_phi)

    @property
    def qe_variances(self) -> NDArray:
        """What turns the raw QE into the Wiener-filtered one."""
        weighted = self.priors * self.qe.gain
        return weighted / (1 + weighted * self.qe_response)

    @property
    def qe_variance(self) -> NDArray:
        return self.qe_variances[0]

    @property
    def wiener_weight(self) -> NDArray:
        return self.wiener_weights(self.settings.curl)[0]

    def wiener_weights(self, curl: bool) -> NDArray:
        """W_L, the fiducial response of the maximum to the true potential (Eq. 6) and any curl."""
        delensing = self.delensing(curl)
        return delensing.weight(delensing.steps(cross=False)[-1])

    def delensing(self, curl: bool, depth: NDArray | float | None = None) -> Delensing:
        """The analytic QE and MAP: those that all callers share, or for `depth` times the inverse noise."""
        if depth is None:
            if curl not in self._delensings:
                self._delensings[curl] = self.delensing(curl, 1.0)
            return self._delensings[curl]
        noise, cleaned = self.noise, self.cleaned_noise
        reach = max(noise.experiment.lmax_sky, self.settings.lmax_unlensed)
        return Delensing(
            self.theory,
            depth * noise.inverse_power,
            noise.components,
            self.lmax_phi,
            min(self.theory.lmax("unlensed"), reach),
            self.priors[1] if curl else None,
            variant=self.settings.variant,
            cleaned=None if cleaned is None else depth * cleaned.inverse_power,
            foreground=noise.foreground,
        )

    def lensing(self, wiener: WienerFilter, phi: Tensor | None, oversampling: float = FINE_GRID) -> Lensing:
        noise, lmax = self.noise, wiener.lmax_sky
        # Without deflection the product of the legs is band-limited, and this grid is exact for it.
        exact = noise.lmax + (self.lmax_phi + 1) // 2
        grid = exact if phi is None else max(int(oversampling * lmax), self.lmax_phi)
        return Lensing(noise.engine, noise.components, lmax, noise.lmax, grid, phi)

    def undeflected(self) -> Bilinear:
        """The raw QE: the gradient at no deflection, with lensed spectra."""
        qe, terms = self.qe, [Term()]
        if not qe.variant.symmetric or qe.variant.harden or self.settings.gradient_spectra:
            unweigh = power(self.qe_filter.spectra, -1)  # from the Wiener-filtered sky back to r
            terms = [
                Term(product.left, product.right @ unweigh, product.gradient, share)
                for form, share in zip(qe.forms, qe.mixture, strict=True)
                for product in form
            ]
        return self._bilinear("lensed", self.lensing(self.qe_filter, None), terms)

    def deflected(self, phi: Tensor | None, oversampling: float = FINE_GRID) -> Bilinear:
        """The gradient of the quadratic term of ln L at phi, whose second row may be a curl."""
        self.settings.require_map()
        variant, components, term = self.settings.variant, self.noise.components, Term()
        if not self.qe.optimal:
            term = Term(scale=self.qe.gain)
        if variant.gradient_lmax is not None:
            cut = variant.cut(self.settings.lmax_unlensed)
            term = replace(term, right=diagonal(np.tile(cut, (len(components), 1))))
        if variant.field_pair is not None:  # EB: the unlensed sky has no B for the gradient leg
            term = replace(term, left=self.qe.forms[0][0].left)
        return self._bilinear("unlensed", self.lensing(self.map_filter, phi, oversampling), [term])

    def quadratic(self, legs: Legs, error: float) -> Tensor:
        if legs.shelf:
            return legs.shelf.pop()
        form = self.undeflected()
        raw = form.gradient(form.filter(legs.data, error) if legs.filtered is None else legs.filtered())
        if legs.shelf is not None:
            legs.shelf.append(raw)
        return raw

    def gradient(self, legs: Legs, phi: Tensor | None, error: float) -> Tensor:
        form = self.deflected(phi)
        return form.gradient(form.filter(legs.data, error))

    @cached_property
    def scatter(self) -> float:
        """The rms noise of the gradient, in posterior standard deviations."""
        return math.sqrt(
            max(1 - np.average(reciprocal(self.prior * self.curvature), weights=self.modes), 1e-12)
        )

    def _amplification(self, wiener: WienerFilter) -> float:
        """The error of a gradient, over its own noise, that a unit residual of this filter leaves.

        That noise is the data's, of unit chi^2 in each mode, times the slope of the sky. The error of a solve
        for x enters in the same way, which gives 1. A solve for r has no lag to cancel the errors that
        imitate a shift of the sky, which are the worst case.
        """
        if not wiener.in_data_space:
            return 1.0
        big_l = np.arange(self.lmax_phi + 1)
        shift = np.average(big_l * (big_l + 1) * reciprocal(self.curvature), weights=2 * big_l + 1)
        return max(1.0, math.sqrt(shift * wiener.leverage / 2) / self.scatter)

    def _isotropic(self, kind: str, weights: str) -> Quadratic:
        matrices = (
            self.theory.matrix(name, self.noise.components, self.noise.lmax) for name in (kind, weights)
        )
        return replace(self.delensing(curl=False).start, spectra=next(matrices), weights=next(matrices))

    def _filter(self, noise: Noise, kind: str) -> WienerFilter:
        if (noise, kind) not in self._filters:
            theory = self.theory
            if self.settings.variant.field_pair is not None:  # each field is filtered by itself
                lensed, unlensed = ({**cl, "te": 0 * cl["te"]} for cl in (theory.lensed, theory.unlensed))
                theory = replace(theory, lensed=lensed, unlensed=unlensed)
            lmax = noise.lmax if kind == "lensed" else self.settings.lmax_unlensed
            self._filters[noise, kind] = WienerFilter(noise, theory, kind, lmax)
        return self._filters[noise, kind]

    def _bilinear(self, kind: str, lensing: Lensing, terms: list[Term]) -> Bilinear:
        cleaned = None if self.cleaned_noise is None else self._filter(self.cleaned_noise, kind)
        wiener = self._filter(self.noise, kind)
        return Bilinear(wiener, lensing, self.lmax_phi, self._amplification(wiener), tuple(terms), cleaned)
