"""Curved-sky CMB lensing reconstruction in PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from torchlens.errors import ConvergenceError, InputError, ResourceError, TorchlensError
from torchlens.progress import progress_bars

if TYPE_CHECKING:
    from torchlens import bandpowers, sphere
    from torchlens.analysis.export import export
    from torchlens.analysis.report import report
    from torchlens.analysis.run import run
    from torchlens.bandpowers.result import BandPowers, Measurement, read_bandpowers
    from torchlens.estimators.estimate import Estimate, Pairs
    from torchlens.estimators.forecast import Forecast
    from torchlens.estimators.reconstructor import Reconstructor
    from torchlens.model.coadd import coadd, coadd_weights
    from torchlens.model.experiment import Experiment
    from torchlens.model.layers import LensLayer, MapLayer, WienerLayer
    from torchlens.model.scan import scan_ivar
    from torchlens.model.simulation import Sky, simulate
    from torchlens.model.theory import Theory
    from torchlens.sphere.pixels import Car, Healpix

__version__ = "0.4.0"
__all__ = [
    "ESTIMATORS",
    "BandPowers",
    "Car",
    "ConvergenceError",
    "Estimate",
    "Experiment",
    "Forecast",
    "Healpix",
    "InputError",
    "LensLayer",
    "MapLayer",
    "Measurement",
    "Pairs",
    "Reconstructor",
    "ResourceError",
    "Sky",
    "Theory",
    "TorchlensError",
    "WienerLayer",
    "agreement",
    "bandpowers",
    "coadd",
    "coadd_weights",
    "export",
    "progress_bars",
    "read_bandpowers",
    "report",
    "run",
    "scan_ivar",
    "simulate",
    "sphere",
]

ESTIMATORS = ("qe", "qe-cross", "map", "map-cross")

# These import torch, which takes seconds, so they are loaded on first use.
_LAZY = {
    "analysis.export": ("export",),
    "analysis.report": ("report",),
    "analysis.run": ("run",),
    "bandpowers.result": ("BandPowers", "Measurement", "read_bandpowers"),
    "calibration.agreement": ("agreement",),
    "estimators.estimate": ("Estimate", "Pairs"),
    "estimators.forecast": ("Forecast",),
    "estimators.reconstructor": ("Reconstructor",),
    "model.coadd": ("coadd", "coadd_weights"),
    "model.experiment": ("Experiment",),
    "model.layers": ("LensLayer", "MapLayer", "WienerLayer"),
    "model.scan": ("scan_ivar",),
    "model.simulation": ("Sky", "simulate"),
    "model.theory": ("Theory",),
    "sphere.pixels": ("Car", "Healpix"),
}


def __getattr__(name: str) -> Any:
    if name in ("sphere", "io", "bandpowers"):
        return import_module(f"torchlens.{name}")
    for module, names in _LAZY.items():
        if name in names:
            return getattr(import_module(f"torchlens.{module}"), name)
    raise AttributeError(f"module 'torchlens' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
