"""LCDM fits to CMB band powers: theta_MC alone, and five parameters with CAMB and Cobaya."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.polynomial import polynomial
from numpy.typing import ArrayLike, NDArray

from torchlens.bandpowers.likelihood import Fit, Likelihood
from torchlens.errors import ConvergenceError, InputError, ResourceError, choose
from torchlens.model.camb import PAIRS, by_pair
from torchlens.model.theory import PLANCK_2018

THETA = "cosmomc_theta"
# Half the steps of the derivatives: about the errors of the paper's survey, far above CAMB's rounding.
STEPS = {THETA: 1e-5, "ombh2": 2e-4, "omch2": 3e-3, "As": 2e-11, "ns": 1e-2}
PARAMETERS = tuple(STEPS)
FIDUCIAL = {THETA: 0.0104092} | {name: value for name, value in PLANCK_2018.items() if name != "H0"}
THETA_RANGE = 6.4e-5  # either way, as in the paper
MARGIN = 400  # multipoles above the bins from which a mask brings power


@dataclass(frozen=True)
class ThetaModel:
    """Band powers as a polynomial in `(theta_MC - centre) / THETA_RANGE`, constant term first."""

    centre: float
    terms: NDArray

    def chi2(self, likelihood: Likelihood) -> NDArray:
        """The coefficients of chi^2, a polynomial in the same variable."""
        rows = likelihood.whitened(self.terms[0], -self.terms[1:])
        powers = np.add.outer(range(len(rows)), range(len(rows)))
        return np.bincount(powers.ravel(), (rows @ rows.T).ravel())

    def fit(self, likelihood: Likelihood) -> Fit:
        """The peak of the likelihood in theta_MC, and the curvature there."""
        chi2 = self.chi2(likelihood)
        turns = polynomial.polyroots(polynomial.polyder(chi2))
        candidates = np.append(turns[np.isreal(turns) & (np.abs(turns) < 1)].real, [-1, 1])
        best = min(candidates, key=lambda x: polynomial.polyval(x, chi2))
        if abs(best) == 1:
            raise ConvergenceError(
                f"The likelihood has no peak within {THETA_RANGE} of theta_MC = {self.centre}."
            )
        lowest, curvature = (polynomial.polyval(best, polynomial.polyder(chi2, order)) for order in (0, 2))
        variance = 2 * THETA_RANGE**2 / (curvature * likelihood.slope(float(lowest)))
        return Fit(np.array([self.centre + THETA_RANGE * best]), np.array([[variance]]), float(lowest))


class Cosmology:
    """Band powers of LCDM by CAMB. `couple` makes them of lensed C_l, under the keys `tt ee bb te`.

    `lmax` is the bins' last. `camb` overrides Planck 2018 and adds arguments of `camb.set_params`. With
    `anchor`, the model at those parameters is these spectra, and CAMB gives only the changes from them.
    """

    def __init__(
        self,
        couple: Callable[[Mapping[str, NDArray]], ArrayLike],
        lmax: int,
        camb: Mapping[str, Any] | None = None,
        anchor: Mapping[str, NDArray] | None = None,
    ) -> None:
        self.couple, self.lmax, self.anchor = couple, int(lmax) + MARGIN, anchor
        self.settings = {**FIDUCIAL, "lmax": self.lmax, "lens_potential_accuracy": 4, **(camb or {})}

    def band_powers(self, **parameters: float) -> NDArray:
        """As one vector."""
        return (self._run(parameters) if parameters else self._centre) + self._offset

    def theta_model(self) -> ThetaModel:
        """A quartic through five runs of CAMB."""
        nodes, centre = np.cos(np.pi * (np.array([0, 1, 3, 4]) + 0.5) / 5), self.settings[THETA]
        values = [self.band_powers(**{THETA: centre + THETA_RANGE * node}) for node in nodes]
        return ThetaModel(centre, polynomial.polyfit([0, *nodes], [self.band_powers(), *values], 4))

    def derivatives(self, parameters: Sequence[str] = PARAMETERS) -> NDArray:
        """Of the band powers, for `Likelihood.fit`: two runs of CAMB each."""
        rows = []
        for name in (choose("parameter", name, PARAMETERS) for name in parameters):
            up, down = (
                self.band_powers(**{name: self.settings[name] + sign * STEPS[name]}) for sign in (1, -1)
            )
            rows.append((up - down) / (2 * STEPS[name]))
        return np.array(rows)

    def cobaya_input(self, likelihood: Likelihood, parameters: Sequence[str] = PARAMETERS) -> dict[str, Any]:
        """Cobaya's input but for its sampler, with wide flat priors and the optical depth fixed."""
        names = [choose("parameter", name, PARAMETERS) for name in parameters]

        def log_likelihood(_self: Any) -> float:
            spectra = _self.provider.get_Cl(ell_factor=False, units="muK2")
            return likelihood.log(self._binned(spectra) + self._offset)

        def free(centre: float, step: float) -> dict[str, Any]:
            return {
                "prior": {"min": centre - 25 * step, "max": centre + 25 * step},
                "ref": centre,
                "proposal": step,
            }

        requires = {"Cl": dict.fromkeys(PAIRS, self.lmax)}
        return {
            "likelihood": {"band_powers": {"external": log_likelihood, "requires": requires}},
            "theory": {"camb": {"extra_args": {k: v for k, v in self.settings.items() if k not in FIDUCIAL}}},
            "params": {
                name: free(self.settings[name], STEPS[name]) if name in names else self.settings[name]
                for name in FIDUCIAL
            },
        }

    def fit(
        self,
        likelihood: Likelihood,
        parameters: Sequence[str] = PARAMETERS,
        derivatives: NDArray | None = None,
    ) -> Fit:
        """Cobaya's minimum, from the fiducial parameters on. The errors are those of the linearised model."""
        try:
            import cobaya
        except ModuleNotFoundError:
            raise ResourceError("This fit needs Cobaya, which the extra `likelihood` installs.") from None
        names = [choose("parameter", name, PARAMETERS) for name in parameters]
        linear = likelihood.fit(
            self.band_powers(), self.derivatives(names) if derivatives is None else derivatives
        )
        minimiser = {"covmat": linear.covariance, "covmat_params": names, "best_of": 1, "ignore_prior": True}
        info = self.cobaya_input(likelihood, names) | {"sampler": {"minimize": minimiser}}
        try:
            minimum = cobaya.run(info, debug=30)[1].products()["minimum"]
        except cobaya.LoggedError as error:
            raise ConvergenceError(f"Cobaya found no minimum: {error}") from error
        best = {name: float(minimum[name]) for name in names}
        return Fit(
            np.array(list(best.values())), linear.covariance, likelihood.chi2(self.band_powers(**best))
        )

    def _run(self, parameters: dict[str, float]) -> NDArray:
        import camb

        try:
            results = camb.get_results(camb.set_params(**self.settings | parameters))
        except (camb.CAMBError, ValueError, TypeError) as error:
            raise InputError(f"CAMB refused the parameters: {error}") from error
        return self._binned(by_pair(results.get_lensed_scalar_cls(CMB_unit="muK", raw_cl=True)))

    def _binned(self, spectra: Mapping[str, NDArray]) -> NDArray:
        return np.ravel(self.couple({pair: spectra[pair][: self.lmax + 1] for pair in PAIRS}))

    @cached_property
    def _centre(self) -> NDArray:
        return self._run({})

    @cached_property
    def _offset(self) -> NDArray | float:
        return 0.0 if self.anchor is None else np.ravel(self.couple(self.anchor)) - self._centre
