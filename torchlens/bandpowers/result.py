"""What a run measures, and its file, `bandpowers.h5`."""

import io
import json
from dataclasses import dataclass, field, fields
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray
from scipy import stats

from torchlens.errors import InputError
from torchlens.hdf5 import opened_hdf5
from torchlens.io.files import reading
from torchlens.writing import PathLike, atomic

FORMAT_VERSION = 1


@dataclass(frozen=True, eq=False, repr=False)
class BandPowers:
    """Of one estimator's convergence, or of its curl: `values = raw - rdn0 - n1 - residual`.

    Every term is corrected for the mask and the normalisation, and `raw` for the mean field too.
    """

    values: NDArray
    fiducial: NDArray  # the theory through the windows; zero for the curl
    covariance: NDArray  # conditioned, with the Monte Carlo errors and with no Hartlap factor
    raw_covariance: NDArray  # the sample covariance of `simulations`
    simulations: NDArray  # (skies, bins), debiased as the data are
    raw: NDArray
    rdn0: NDArray  # the Monte Carlo N0 if RDN0 was turned off
    n0: NDArray  # Monte Carlo: the mean RDN0 of the simulations
    n1: NDArray  # Monte Carlo for the QE, analytic for the MAP
    residual: NDArray  # what n0 and n1 leave of the simulations' bias
    mean_field: NDArray  # its power
    analytic_n0: NDArray
    analytic_n1: NDArray
    # Monte Carlo errors of rdn0, n0, n1, residual, bias, mean_field and normalisation, and their total.
    errors: dict[str, NDArray]

    @property
    def bias(self) -> NDArray:
        """The simulations' mean raw spectrum less their input's."""
        return self.n0 + self.n1 + self.residual

    @property
    def sigma(self) -> NDArray:
        return np.sqrt(np.diag(self.covariance))

    @property
    def correlation(self) -> NDArray:
        return self.covariance / np.outer(self.sigma, self.sigma)

    @property
    def chi2(self) -> float:
        """Against the fiducial band powers."""
        deviation = (self.values - self.fiducial) / self.sigma
        return float(deviation @ np.linalg.solve(self.correlation, deviation))

    @property
    def pte(self) -> float:
        """The probability to exceed `chi2`. For the curl it is the null test."""
        return float(stats.chi2.sf(self.chi2, len(self.values)))

    def amplitude(self, values: NDArray | None = None) -> tuple[Any, float]:
        """The best multiple of the fiducial band powers, for these or other `values`, and its error."""
        if not self.fiducial.any():
            raise InputError("The curl has no fiducial spectrum, and so no amplitude.")
        weights = np.linalg.solve(self.correlation, self.fiducial / self.sigma) / self.sigma
        precision = float(weights @ self.fiducial)
        return (self.values if values is None else values) @ weights / precision, precision**-0.5


@dataclass(frozen=True, eq=False, repr=False)
class Measurement:
    """The band powers of every estimator. Multipoles are those of the sky that was run, small or real."""

    version: str  # of the package that made it
    key: str  # a digest of all its inputs, which its maps carry as RUNKEY
    config: dict[str, Any]
    shrink: int
    blinded: bool
    sky_fraction: float
    edges: NDArray
    multipoles: NDArray
    windows: NDArray  # (bins, L): a band power is `windows @ C_L^kappa`
    signal: NDArray  # the fiducial C_L^kappa
    estimators: dict[str, BandPowers] = field(default_factory=dict)
    curls: dict[str, BandPowers] = field(default_factory=dict)
    normalisation: dict[str, NDArray] = field(default_factory=dict)  # the Monte Carlo factor at each L
    # The MAP's distance to its maximum before each step, `(skies, maps, steps)`, with the data first.
    # Theirs is NaN if they are blinded.
    convergence: dict[str, NDArray] = field(default_factory=dict)
    noise_colour: NDArray | None = None  # the measured noise power over the model's, `(components, l)`
    # The fiducial spectra, the isotropic noise and the estimators' settings, for the likelihood.
    model: dict[str, Any] = field(default_factory=dict)
    simulated: bool = False  # whether the data are known to be a simulation
    # The splits' spectra against the fiducial ones: the fields of a `FieldAgreement`, for T and for P.
    agreement: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def has_rdn0(self) -> bool:
        return self.config["run"]["rdn0_simulations"] > 0

    def __getitem__(self, estimator: str) -> BandPowers:
        return self.estimators[estimator]

    def save(self, path: PathLike) -> None:
        image = io.BytesIO()  # HDF5 can crash on a full disk
        with h5py.File(image, "w", track_order=True) as file:
            file.attrs["format_version"] = FORMAT_VERSION
            _write(file, vars(self) | {"config": json.dumps(self.config)})
        with atomic(path, overwrite=True) as partial:
            partial.write_bytes(image.getbuffer())


def read_bandpowers(path: PathLike) -> Measurement:
    """Everything in a `bandpowers.h5`."""
    with reading(path, KeyError, TypeError) as name, opened_hdf5(name) as file:
        if (found := file.attrs.get("format_version")) != FORMAT_VERSION:
            raise InputError(f"Its format version is {found}, and this torchlens reads {FORMAT_VERSION}.")
        table = _read(file)
        for kind in ("estimators", "curls"):
            table[kind] = {estimator: BandPowers(**terms) for estimator, terms in table[kind].items()}
        table["config"] = json.loads(table["config"])
        table.setdefault("simulated", names_no_splits(table["config"]))
        return Measurement(
            **{item.name: table[item.name] for item in fields(Measurement) if item.name in table}
        )


def names_no_splits(config: dict[str, Any]) -> bool:
    """Of a stored config. It is all that a file without `simulated` says of that."""
    return not any(
        table.get("splits") for table in (config.get("data", {}), *config.get("channels", {}).values())
    )


def _write(group: Any, table: dict[str, Any]) -> None:
    for name, value in table.items():
        if isinstance(value, dict | BandPowers):
            _write(
                group.create_group(name, track_order=True), value if isinstance(value, dict) else vars(value)
            )
        elif isinstance(value, np.ndarray):
            group[name] = value
        elif value is not None:
            group.attrs[name] = value


def _read(group: Any) -> dict[str, Any]:
    table = {
        name: value.item() if isinstance(value, np.generic) else value for name, value in group.attrs.items()
    }
    return table | {
        name: _read(item) if isinstance(item, h5py.Group) else item[()] for name, item in group.items()
    }
