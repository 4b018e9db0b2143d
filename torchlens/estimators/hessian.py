"""The curvature of the posterior for one polarised sky, in the approximation of Gauss and Newton.

A potential is measured by the B modes that it makes of the sky's E modes. So the curvature follows those E
modes and the depth from place to place, and falls to the prior's where nothing is observed:

    H = 1 / C_L + J^+ F J + (the isotropic response of the other pairs of fields)

J takes a potential to the B modes of `grad phi . grad E`, and F is their local inverse variance. That needs
no deflection and only the signal-dominated multipoles, so it costs a small part of a step of the filter.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchlens.estimators.response import Quadratic, reciprocal
from torchlens.estimators.variant import Variant
from torchlens.model.noise import PixelNoise
from torchlens.model.theory import Theory
from torchlens.model.wiener import MAX_STEPS, isotropic_filter
from torchlens.solvers.cg import System, conjugate_gradients
from torchlens.sphere import almxfl, dot, resize, spectrum

# The share of the sky's squared gradient that J keeps.
KEPT = 0.95
# How closely H is inverted. It is itself only this near the true curvature.
INVERSE_ERROR = 0.1
# The least share of the response that stays isotropic, which keeps the steps short under the mask.
LEAST_REST = 0.05


@dataclass(frozen=True, eq=False)
class Weighting:
    """F for one filter, at the mean depth and from place to place, and the response that J leaves out."""

    root: NDArray
    local: Tensor
    modelled: NDArray  # the mean of J^+ F J, for the potential and the curl


class Mixing:
    """What the curvatures of all skies have in common, for one survey."""

    def __init__(self, theory: Theory, noise: PixelNoise, lmax_phi: int) -> None:
        self.theory, self.noise, self.lmax_phi = theory, noise, lmax_phi
        ell, signal = np.arange(noise.lmax + 1.0), theory.lensed["ee"][: noise.lmax + 1]
        ratio = signal * noise.inverse_power[-2]
        slopes = np.cumsum(ell**3 * signal * ratio / (1 + ratio))
        self.lmax = lmax = max(int(np.searchsorted(slopes, KEPT * slopes[-1])), 4)
        self.reach, engine = min(lmax, lmax_phi), noise.engine
        # The products must not alias, or a rigid shift would make B modes.
        grid = engine.lensing_grid(lmax + self.reach // 2 + 1)
        self.sky, self.potential = engine.rings(grid, lmax, weighted=True), engine.rings(grid, self.reach)
        self.scalar = engine.rings(engine.lensing_grid(lmax), lmax)
        self.weightings = {kind: self._weighting(kind) for kind in ("lensed", "unlensed")}

    def slopes(self, e_modes: Tensor) -> tuple[Tensor, Tensor]:
        """The two derivatives of the polarisation, from the Wiener-filtered E of a batch of legs.

        The contrasts' power is taken out, as it is from the gradient, so that noise does not shorten a step.
        """
        e_modes, ell = resize(e_modes, self.lmax), np.arange(self.lmax + 1.0)
        power = spectrum(e_modes).cpu().numpy()
        signal = np.clip(1 - power[1:].sum(0) * reciprocal(power[0]), 0, 1)
        rings = self.noise.engine.rings(self.sky.grid, self.lmax)
        raised, lowered = (
            _complex(rings.synthesis(_two_rows(almxfl(e_modes[:1], np.sqrt(signal * ladder) / 2)), spin))
            for spin, ladder in ((3, ((ell - 2) * (ell + 3)).clip(0)), (1, ((ell + 2) * (ell - 1)).clip(0)))
        )
        return raised.neg_(), lowered

    def _weighting(self, kind: str) -> Weighting:
        noise, ell = self.noise, np.arange(self.lmax + 1)
        spectra, inverse = self.theory.matrix(kind, "eb", self.lmax), noise.inverse_power[-2:, ell]
        weights = isotropic_filter(spectra, inverse)[:, 1, 1]
        pair = Quadratic("eb", inverse, spectra, spectra, self.theory.phi, self.lmax_phi, Variant("EB"))

        moments = noise.sampler.adjoint(noise.weights[-1:, None])[0] * float(noise.white[-1, 0])
        taper = np.cos(np.pi / 2 * ell / len(ell)) ** 2
        depth = self.scalar.synthesis(almxfl(resize(moments, self.lmax), taper)).clamp_(min=0)
        # The sky's own share of the variance of B does not change with the depth.
        own = float(np.average(spectra[:, 1, 1] * weights, weights=ell * weights + 1e-30))
        grid = self.scalar.grid
        local = depth / (1 - own + own * depth) * noise.engine.tensor(np.repeat(grid.weights, grid.nphi))
        return Weighting(np.sqrt(weights), local, pair.response)


class Hessian(System):
    """H in the potential over `sigma`, whose rows are those of the potential and any curl.

    `response` is the isotropic one that is in `sigma`. Above the reach of J the Hessian is 1.
    """

    def __init__(
        self, mixing: Mixing, kind: str, slopes: tuple[Tensor, Tensor], sigma: NDArray, response: NDArray
    ) -> None:
        self.mixing, self.weighting, self.slopes = mixing, mixing.weightings[kind], slopes
        sigma, big_l = np.atleast_2d(sigma), np.arange(mixing.lmax_phi + 1.0)
        modelled = np.minimum(self.weighting.modelled[: len(sigma)], (1 - LEAST_REST) * response)
        self.deflection, self.rest = sigma * np.sqrt(big_l * (big_l + 1)), 1 - sigma**2 * modelled

    def inverse(self, gradient: Tensor) -> Tensor:
        low = resize(torch.atleast_2d(gradient), self.mixing.reach)[None]
        zero, tolerance = torch.zeros_like(low), INVERSE_ERROR * self.dot(low, low).sqrt()
        found = conjugate_gradients(self, zero, zero.clone(), low.clone(), tolerance, MAX_STEPS).value
        return gradient + resize(found - low, self.mixing.lmax_phi).reshape(gradient.shape)

    def forward(self, p: Tensor) -> Tensor:
        mixing, root, (raised, lowered) = self.mixing, self.weighting.root, self.slopes
        shift = _complex(mixing.potential.synthesis(_two_rows(almxfl(p[0], self.deflection)), 1))
        made = _planes((shift.conj() * raised).addcmul_(shift, lowered))
        del shift
        b_modes = mixing.scalar.synthesis(almxfl(mixing.sky.adjoint(made, 2)[1:], root))
        del made
        b_modes = almxfl(mixing.scalar.adjoint(b_modes.mul_(self.weighting.local)), root)
        pull = _complex(mixing.sky.synthesis(torch.cat([torch.zeros_like(b_modes), b_modes]), 2))
        pull = _planes((pull.conj() * raised).addcmul_(lowered.conj(), pull))
        found = mixing.potential.adjoint(pull, 1)[: len(self.rest)]
        return almxfl(p, self.rest).add_(almxfl(found, self.deflection))

    def backward(self, p: Tensor, image: Tensor) -> Tensor:
        return image

    def dot(self, a: Tensor, b: Tensor) -> Tensor:
        return dot(a, b).sum(1)


def _two_rows(alm: Tensor) -> Tensor:
    """With no curl, unless there is one."""
    return alm if len(alm) == 2 else torch.cat([alm, torch.zeros_like(alm)])


def _complex(planes: Tensor) -> Tensor:
    return torch.complex(planes[0], planes[1])


def _planes(field: Tensor) -> Tensor:
    return torch.stack([field.real, field.imag])
