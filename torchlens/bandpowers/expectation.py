"""What an estimator that was built and debiased for the fiducial spectra measures on a sky with others.

A prime marks the true sky. With g the response over the fiducial one, the mean raw spectrum is
`g^2 (C' + N0' + N1')`. The run takes off the data's RDN0, and a bias that is fixed at the fiducial.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.interpolate import CubicSpline

from torchlens.estimators.curvature import Curvature
from torchlens.estimators.n1 import Lattice
from torchlens.estimators.posterior import Posterior
from torchlens.estimators.response import Delensing, Quadratic, covariance, reciprocal
from torchlens.estimators.variant import Form, Variant
from torchlens.model.fields import diagonal
from torchlens.model.lensed_gradient import LensedGradient
from torchlens.model.partial_lensing import PartialLensing
from torchlens.model.theory import Theory, spectra_matrix
from torchlens.model.wiener import isotropic_filter

Changes = Mapping[str, NDArray]  # of some of tt, ee, bb, te and pp, the potential's spectrum
ITERATIONS = 5
STRONGEST = 1.5  # of the true potentials, over the fiducial
N1_STEPS, N1_MULTIPOLES = 48, 14


def described(posterior: Posterior) -> dict[str, Any]:
    """All that the isotropic estimators depend on, as arrays and plain values."""
    qe, theory = posterior.qe, posterior.theory
    size = min(qe.potential.size, theory.lmax("unlensed") + 1)
    spectra = {
        kind: {pair: cl[:size] for pair, cl in getattr(theory, kind).items()}
        for kind in ("unlensed", "lensed")
    }
    return {
        "theory": spectra | {"phi": qe.potential},
        "components": qe.components,
        "inverse_noise": qe.inverse_noise,
        "weights": qe.weights,
        "cleaned": qe.cleaned,
        "foreground": qe.foreground,
        "variant": asdict(qe.variant),
        "curl": posterior.settings.curl,
        "lmax_unlensed": posterior.settings.lmax_unlensed,
        "own_curvature": True,  # whether the MAP's band powers follow each sky's, which 0.3.0's did not
    }


@dataclass(frozen=True, eq=False)
class Misled(Quadratic):
    """The estimator `built`, whose filter assumes the spectra `filtering`, on a sky that has others."""

    built: Quadratic = field(kw_only=True)
    filtering: NDArray = field(kw_only=True)

    @classmethod
    def on(cls, built: Quadratic, filtering: NDArray, *sky: NDArray) -> "Misled":
        """`sky` is the true spectra, their response to lensing, and the potential's spectrum."""
        same = built.lmax_phi, built.variant, built.cleaned, built.foreground
        spectra, weights, potential = sky
        return cls(
            built.components, built.inverse_noise, spectra, weights, potential, *same,
            built=built, filtering=filtering,
        )  # fmt: skip

    @property
    def optimal(self) -> bool:
        return False

    @cached_property
    def forms(self) -> list[Form]:
        return self.built.forms

    @cached_property
    def mixture(self) -> NDArray:
        return self.built.mixture

    @property
    def _assumed(self) -> NDArray:
        return self.filtering


@dataclass(frozen=True, eq=False)
class Outcome:
    """The estimate is `scale` times the potential. `n0` is the Gaussian power that RDN0 leaves in it."""

    sky: Misled
    scale: NDArray
    n0: NDArray

    def n1(self, lmax: int) -> NDArray:
        """In the same units, on a coarse lattice, and constant as a share of 1 / R_L above lmax."""
        lattice = Lattice(self.sky, min(N1_STEPS, len(self.sky.spectra) // 2))
        nodes = np.unique(np.rint(2 + max(lmax - 2, 1) * np.linspace(0, 1, N1_MULTIPOLES) ** 1.5))
        bias, response = np.transpose([lattice.integrals(node + 0.5, False) for node in nodes])
        share = CubicSpline(nodes, bias * reciprocal(response))(np.minimum(np.arange(self.scale.size), lmax))
        return self.scale**2 * share * reciprocal(self.sky.response[0])


class Expectation:
    """Of one estimator, on the sky of the run shrunk by a further odd k."""

    def __init__(self, model: Mapping[str, Any], name: str, lmax_phi: int, rdn0: bool, k: int = 1) -> None:
        self.iterative, self._cross, self._rdn0 = name.startswith("map"), name.endswith("cross"), rdn0
        # It is l + 1/2 that shrinks, so this sky's multipoles stand for the run's from an offset.
        self.multipoles = kept = slice(offset := k // 2, None, k)
        stored = model["theory"]
        unlensed, lensed = (
            {p: cl[offset:] for p, cl in stored[kind].items()} for kind in ("unlensed", "lensed")
        )
        self._theory = theory = Theory(unlensed, lensed, stored["phi"][offset:]).shrunk(k)
        variant, cleaned = Variant(**model["variant"]), model.get("cleaned")
        variant = replace(
            variant,
            harden=tuple(variant.harden),
            gradient_lmax=variant.gradient_lmax and (variant.gradient_lmax - offset) // k,
            profile=None if variant.profile is None else variant.profile[kept],
        )
        weights = k**2 * model["weights"][kept]
        self._components, self._lmax = model["components"], len(weights) - 1
        self._lmax_unlensed = (model.get("lmax_unlensed", len(model["weights"]) - 1) - offset) // k
        self._foreground = k**2 * model.get("foreground", 0 * model["inverse_noise"])[:, kept]
        self._built = Quadratic(
            self._components,
            model["inverse_noise"][:, kept] / k**2,
            self._matrix(theory.lensed),
            weights,
            theory.phi,
            (lmax_phi - offset) // k,
            variant,
            None if cleaned is None else cleaned[:, kept] / k**2,
            self._foreground,
        )
        self.kind = "unlensed" if self.iterative else "lensed"
        self.fiducial = {**getattr(theory, self.kind), "pp": theory.phi}

    def __call__(self, changes: Changes) -> Outcome:
        true = {name: cl + changes.get(name, 0) for name, cl in self.fiducial.items()}
        return self._map(true) if self.iterative else self._qe(true)

    def shortfall(self, sky: Misled) -> NDArray:
        """The share of this sky's response that its lensed TT overstates, since it follows C^{T grad T}."""
        if "t" not in self._components:
            return np.zeros(sky.lmax_phi + 1)
        lens, weights = self._temperature, sky.weights.copy()
        weights[:, 0, 0] += lens.gradient(sky.potential) - lens(sky.potential)["tt"]
        return (sky.response[0] - replace(sky, weights=weights).response[0]) * reciprocal(sky.response[0])

    @cached_property
    def _temperature(self) -> LensedGradient:
        return LensedGradient(self._theory.unlensed["tt"], STRONGEST * self._theory.phi, self._lmax)

    def _qe(self, true: Changes) -> Outcome:
        built, spectra = self._built, self._matrix(true)
        sky = Misled.on(built, built._assumed, spectra, built.weights + spectra - built.spectra, true["pp"])
        response = sky.response[0]
        # RDN0 follows the sky's spectra, so neither need be computed.
        n0 = 0 * response if self._rdn0 else response**2 * sky.n0(0 if self._cross else 1)[0]
        return Outcome(sky, response, n0)

    def _map(self, true: Changes) -> Outcome:
        """The maximum is the QE of the sky that it has delensed, times the variance `1 / (1 / C_L + R - M)`.

        The run divides it by what that would respond if R and M had both changed as the curvature did, by h.
        """
        (sky, power), (base, unit) = self._iterated(true), self._simulated
        prior, response = self._theory.phi[: unit.size], np.maximum(sky.response[0], 0)
        h = np.where(unit > 0, self._curvature(power)[0] * unit, 1)
        assumed = h * np.maximum(base.response[0], 0)
        actual, taken = (1 + prior * np.maximum(one - h * self._mean_field, 0) for one in (response, assumed))
        units = taken / actual * reciprocal(assumed)
        return Outcome(sky, units * response, 0 * units if self._rdn0 else units**2 * self._power(power))

    def _iterated(self, true: Changes) -> tuple[Misled, NDArray]:
        """The QE that describes the MAP of this sky, and the spectra of the filtered sky.

        The maximum's other modes absorb some of the data, which is as if the filter allowed for the lensing
        of the true sky by the maximum's variance.
        """
        built, weight, left = self._delensed
        prior, known, unlensed = self._theory.phi, slice(weight.size), self._matrix(self._theory.unlensed)
        variance = prior.copy()
        variance[known] *= 1 - weight
        lens = PartialLensing(true, np.maximum(prior, true["pp"]), self._components, self._lmax)
        for _ in range(ITERATIONS):
            filtering = unlensed + self._matrix(lens(variance)) - self._matrix(true)
            spectra = self._matrix(lens(left))
            sky = Misled.on(built, filtering, spectra, spectra, left)
            data, response = self._filtered(spectra, filtering), np.maximum(sky.response[0], 0)
            variance[known] = prior[known] / (1 + prior[known] * np.maximum(response - self._mean_field, 0))
            weight, left = variance[known] * response, true["pp"].copy()
            left[known] = (1 - weight) ** 2 * left[known] + variance[known] ** 2 * self._power(data)
        # In N1 the other modes are removed through the curvature, R - M, and so more than they are delensed.
        left[known] += ((variance * reciprocal(prior))[known] ** 2 - (1 - weight) ** 2) * true["pp"][known]
        return replace(sky, potential=left), data

    def _power(self, data: NDArray) -> NDArray:
        """The Gaussian power of the MAP's gradient, for filtered data with these spectra."""
        built = self._delensed[0]
        (form,) = built.forms
        return covariance(form, form, [[data, data]] * 2, self._components, built.lmax_phi)[0]

    def _filtered(self, spectra: NDArray, assumed: NDArray) -> NDArray:
        filter = isotropic_filter(assumed, self._built.inverse_noise)
        if self._cross:
            return filter @ (spectra + diagonal(self._foreground)) @ filter
        return filter @ (spectra - assumed) @ filter + filter

    @cached_property
    def _delensed(self) -> tuple[Quadratic, NDArray, NDArray]:
        """At the fiducial: the QE that describes the MAP, its W_L, and the potential that it leaves."""
        theory, qe = self._theory, self._built
        delensing = Delensing(
            theory, qe.inverse_noise, qe.components, qe.lmax_phi, theory.lmax("phi"), foreground=qe.foreground
        )
        step = delensing.steps(cross=False)[-1]
        return step, delensing.weight(step)[0], delensing.left(step, self._cross)[0]

    @cached_property
    def _curvature(self) -> Curvature:
        qe, unlensed = self._built, self._theory.matrix("unlensed", self._components, self._lmax_unlensed)
        filter = isotropic_filter(unlensed, qe.inverse_noise)
        return Curvature(qe.components, unlensed, filter, qe.lmax_phi, qe.variant)

    @cached_property
    def _simulated(self) -> tuple[Misled, NDArray]:
        """Of the fiducial sky: its QE, and the reciprocal of its filtered spectra's H."""
        sky, power = self._iterated(self.fiducial)
        return sky, reciprocal(self._curvature(power)[0])

    @cached_property
    def _mean_field(self) -> NDArray:
        return self._curvature.mean_field(self._foreground if self._cross else None)[0]

    def _matrix(self, spectra: Changes) -> NDArray:
        return spectra_matrix(spectra, self._components, self._lmax)
