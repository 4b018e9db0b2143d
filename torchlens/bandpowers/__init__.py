"""Band powers: their estimation from splits, their covariance and its conditioning, and fits to them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchlens.bandpowers.advice import Advice, advise, noise_spectra
    from torchlens.bandpowers.conditioning import SCHEMES, SplitEstimate, condition, measure
    from torchlens.bandpowers.cosmology import Cosmology
    from torchlens.bandpowers.covariance import analytic_covariance, noise_covariance, sample_covariance
    from torchlens.bandpowers.cross import FlatPatch, MaskedSky
    from torchlens.bandpowers.lensing_covariance import condition_lensing
    from torchlens.bandpowers.likelihood import Covariance, Fit, Likelihood

__all__ = [
    "SCHEMES",
    "Advice",
    "Cosmology",
    "Covariance",
    "Fit",
    "FlatPatch",
    "Likelihood",
    "MaskedSky",
    "SplitEstimate",
    "advise",
    "analytic_covariance",
    "condition",
    "condition_lensing",
    "measure",
    "noise_covariance",
    "noise_spectra",
    "sample_covariance",
]

# Searched in this order: the last three import torch, which work on plain arrays does not need.
_MODULES = ("covariance", "likelihood", "conditioning", "lensing_covariance", "cross", "cosmology", "advice")


def __getattr__(name: str) -> Any:
    for module in _MODULES if name in __all__ else ():
        if hasattr(found := import_module(f"{__name__}.{module}"), name):
            return getattr(found, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
