"""Results of delensalot, plancklens and lenspyx on small skies, kept outside the project."""

import os
from functools import cache
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

import torchlens as tl
from torchlens.sphere import spectrum

FOLDER = Path(os.environ.get("TORCHLENS_REFERENCE", Path(__file__).parents[2] / "shared" / "reference"))
PAIRS = ("tt", "ee", "bb", "te")


def path(name):
    if not (FOLDER / name).exists():
        # Whoever names the folder, as CI does, expects the comparison to be made.
        stop = pytest.fail if "TORCHLENS_REFERENCE" in os.environ else pytest.skip
        stop(f"{name} is not in {FOLDER}; set TORCHLENS_REFERENCE to the folder that has it")
    return FOLDER / name


class Case:
    def __init__(self, name):
        self.arrays = {}
        with h5py.File(path(f"{name}.h5")) as file:
            self.attrs = dict(file.attrs)
            file.visititems(lambda key, x: self.arrays.update({key: x[:]}) if hasattr(x, "shape") else None)
        spectra = {kind: {p: self[f"theory/{kind}/{p}"] for p in PAIRS} for kind in ("unlensed", "lensed")}
        self.theory = tl.Theory(**spectra, phi=self["theory/phi"])
        settings = {k: self.attrs[k] for k in ("fields", "noise_t", "noise_p", "beam_fwhm", "lmin", "lmax")}
        if "input/ivar" in self.arrays:
            settings |= {"ivar": self["input/ivar"], "mask": self["input/mask"], "pixel_window": False}
        self.experiment = tl.Experiment(**settings)

    def __getitem__(self, key):
        return self.arrays[key]

    def reconstructor(self, **options):
        limits = {key: self.attrs[key] for key in ("lmax_unlensed", "lmax_phi")}
        return tl.Reconstructor(self.theory, self.experiment, **limits, **options)

    def distances(self, a, b):
        """In posterior standard deviations: overall, and in the bands of kL that end at 200, 500, 1000."""
        power = spectrum(torch.as_tensor(a).cpu() - torch.as_tensor(b).cpu()).numpy()[2:]
        ell = np.arange(2, power.size + 2)
        squares = power * (1 / self["theory/phi"][ell] + self["map/response_unlensed"][ell])
        band = np.digitize(self.attrs["shrink"] * ell, [200, 500, 1000])
        chosen = [band >= 0, *(band == index for index in range(4))]
        return np.sqrt([np.average(squares[where], weights=2 * ell[where] + 1) for where in chosen])


load = cache(Case)


def worst_error(found, expected):
    """The largest relative rms error at any L >= 2."""
    found, expected = torch.as_tensor(found).cpu(), torch.as_tensor(expected).cpu()
    return float((spectrum(found - expected) / spectrum(expected))[..., 2:].max().sqrt())
