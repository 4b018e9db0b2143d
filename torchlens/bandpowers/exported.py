"""One estimator's likelihood as a file that a sampler can read without torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from torchlens.bandpowers.prediction import Prediction
from torchlens.errors import InputError
from torchlens.writing import PathLike

FORMAT_VERSION = 1
BY_SPECTRUM = ("fiducial", "normalisation", "bias")


@dataclass(frozen=True, eq=False, repr=False)
class Exported:
    estimator: str
    key: str
    blinded: bool
    edges: NDArray
    values: NDArray
    covariance: NDArray  # with no Hartlap factor
    n_samples: int  # of a raw covariance; 0 if it is conditioned
    obstacle: str  # why the prediction has no corrections, if it has none
    prediction: Prediction
    simulated: bool = False

    def save(self, path: Path) -> None:
        table: dict[str, Any] = {"format_version": FORMAT_VERSION} | vars(self) | vars(self.prediction)
        del table["prediction"]
        for part in BY_SPECTRUM:
            table |= {f"{part}/{name}": values for name, values in table.pop(part).items()}
        np.savez(path, **table)


def read_exported(path: PathLike) -> Exported:
    """A `NAME_likelihood.npz`."""
    remedy = "Give a `*_likelihood.npz` that `torchlens export` wrote."
    try:
        with Path(path).expanduser().open("rb") as raw, np.lib.npyio.NpzFile(raw) as file:
            table: dict[str, Any] = {
                name: value if value.ndim else value.item() for name, value in file.items()
            }
        if (found := table.pop("format_version")) == FORMAT_VERSION:
            parts = {
                part: {
                    key[len(part) + 1 :]: table.pop(key) for key in list(table) if key.startswith(f"{part}/")
                }
                for part in BY_SPECTRUM
            }
            prediction = Prediction(table.pop("windows"), table.pop("shrink"), table.pop("kind"), **parts)
            return Exported(**table, prediction=prediction)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. {remedy}") from None
    except (BadZipFile, AttributeError, KeyError, TypeError, ValueError):
        raise InputError(f"{path} is damaged or of another format. {remedy}") from None
    raise InputError(f"{path} has format version {found}, and this torchlens reads {FORMAT_VERSION}.")
