"""Files to and from arrays and pixelisations. A file is understood, or refused with the cause and remedy."""

from torchlens.io.curves import read_curve, read_noise_curve
from torchlens.io.files import atomic
from torchlens.io.spectra import Spectra, read_spectra
from torchlens.io.splits import Split, Splits, read_potential, read_split, read_splits
from torchlens.io.weights import common_frame, read_mask, read_weights
from torchlens.io.write import write_alm, write_map

__all__ = [
    "Spectra",
    "Split",
    "Splits",
    "atomic",
    "common_frame",
    "read_curve",
    "read_mask",
    "read_noise_curve",
    "read_potential",
    "read_spectra",
    "read_split",
    "read_splits",
    "read_weights",
    "write_alm",
    "write_map",
]
