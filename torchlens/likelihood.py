"""The Cobaya likelihood `torchlens.likelihood.Lensing`. It does not import torch."""

from dataclasses import replace
from typing import Any

import numpy as np
from cobaya.likelihood import Likelihood
from cobaya.log import LoggedError
from numpy.typing import NDArray

from torchlens.bandpowers import likelihood
from torchlens.bandpowers.exported import Exported, read_exported
from torchlens.errors import InputError


class Lensing(Likelihood):
    """One estimator's band powers from `torchlens export`, against the spectra of a theory code."""

    type = "CMB"
    speed = 3000
    file: str | None = None
    # Only the bins that lie wholly within these multipoles of the real sky are used.
    lmin: int = 0
    lmax: int | None = None
    correct_cmb: bool = True  # false holds the CMB's spectra at the fiducial ones
    correct_potential: bool = True
    lens_potential_accuracy: float = 5  # CAMB's is raised to this

    def initialize(self) -> None:
        if self.file is None:
            raise LoggedError(self.log, "Set `file` to a `*_likelihood.npz` that `torchlens export` wrote.")
        try:
            self._load(read_exported(self.file))
        except InputError as error:
            raise LoggedError(self.log, "%s", error) from None

    def _load(self, found: Exported) -> None:
        whole, edges = found.prediction, found.prediction.shrink * found.edges
        self.bins = (edges[:-1] >= self.lmin) & (
            edges[1:] - 1 <= (np.inf if self.lmax is None else self.lmax)
        )
        if not self.bins.any():
            raise InputError(f"No bin lies within `lmin` and `lmax`. Their edges are {edges.tolist()}.")
        if found.obstacle and (self.correct_cmb or self.correct_potential):
            raise InputError(
                f"{self.file} has no linear corrections: {found.obstacle}. To go without them, set "
                "`correct_cmb` and `correct_potential` to false."
            )
        kept = [
            name for name in whole.fiducial if (self.correct_potential if name == "pp" else self.correct_cmb)
        ]
        self.prediction = replace(whole, fiducial={name: whole.fiducial[name] for name in kept})
        matrix, samples = found.covariance[np.ix_(self.bins, self.bins)], found.n_samples or None
        covariance = likelihood.Covariance(matrix, n_samples=samples)
        self.gaussian = likelihood.Likelihood(found.values[self.bins], covariance)
        self.mpi_info("%d band powers of %s, from run %s.", self.bins.sum(), found.estimator, found.key)
        if found.blinded:
            self.mpi_warning("These band powers are BLINDED.")
        if found.simulated:
            self.mpi_warning("These band powers are of SIMULATED data.")

    def get_requirements(self) -> dict[str, dict[str, int]]:
        cmb = self.prediction.lmax
        if self.prediction.kind == "lensed" or len(cmb) == 1:
            return {"Cl": cmb}
        return {"Cl": {"pp": cmb.pop("pp")}, "unlensed_Cl": cmb}

    def initialize_with_provider(self, provider: Any) -> None:
        """Cobaya sets CAMB's accuracy to 1, which loses too much of the potential's power."""
        super().initialize_with_provider(provider)
        settings = getattr(provider.requirement_providers["Cl"], "extra_args", None) or {}
        if 0 < (settings.get("lens_potential_accuracy") or 0) < self.lens_potential_accuracy:
            settings["lens_potential_accuracy"] = self.lens_potential_accuracy
            self.mpi_info("Raised CAMB's lens_potential_accuracy to %g.", self.lens_potential_accuracy)

    def band_powers(self) -> NDArray:
        """Those that the current theory predicts, in the bins that are used."""
        spectra = self.provider.get_Cl(ell_factor=False, units="muK2")
        if "unlensed_Cl" in self.get_requirements():
            spectra = self.provider.get_unlensed_Cl(ell_factor=False, units="muK2") | {"pp": spectra["pp"]}
        return self.prediction(spectra)[self.bins]

    def logp(self, **_: Any) -> float:
        model = self.band_powers()
        return self.gaussian.log(model) if np.isfinite(model).all() else -np.inf
