"""A theory's band powers, with linear corrections for its distance from the fiducial. Needs only NumPy."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from torchlens.bandpowers.binning import to_kappa
from torchlens.errors import InputError


@dataclass(frozen=True, eq=False, repr=False)
class Prediction:
    """`(windows @ C_L^kappa) (1 + normalisation @ dC)^2 + bias @ dC`, with dC the theory less the fiducial.

    The dicts are by spectrum: `pp`, and those of `tt ee bb te` that matter. Curves are of the run's sky.
    """

    windows: NDArray
    shrink: int
    kind: str = "lensed"  # the CMB spectra that the corrections take: `unlensed` for the MAP
    fiducial: dict[str, NDArray] = field(default_factory=dict)
    normalisation: dict[str, NDArray] = field(default_factory=dict)  # dlnR_b / dC_l, or the MAP's dlnW_b
    bias: dict[str, NDArray] = field(default_factory=dict)  # dN1_b / dC_l, and any N0 that RDN0 misses

    @property
    def lmax(self) -> dict[str, int]:
        """The spectra that it takes, and to which multipole of the real sky."""
        sizes = {"pp": self.windows.shape[1]} | {name: cl.size for name, cl in self.fiducial.items()}
        return {name: (size - 1) * self.shrink for name, size in sizes.items()}

    def __call__(self, spectra: Mapping[str, NDArray]) -> NDArray:
        """From plain C_l of the real sky, from l = 0 and in uK^2, with `pp` that of the potential."""
        small = {}
        for name, lmax in self.lmax.items():
            if name not in spectra or len(spectra[name]) <= lmax:
                raise InputError(f"The band powers need the spectrum {name} from l = 0 to {lmax}.")
            power = 6 if name == "pp" else 2
            small[name] = float(self.shrink) ** power * np.asarray(spectra[name])[: lmax + 1 : self.shrink]
        changes = {name: small[name] - cl for name, cl in self.fiducial.items()}
        scale, bias = (
            sum(matrices[name] @ change for name, change in changes.items())
            for matrices in (self.normalisation, self.bias)
        )
        size = self.windows.shape[1]
        return self.windows @ (to_kappa(size - 1) * small["pp"][:size]) * (1 + scale) ** 2 + bias
