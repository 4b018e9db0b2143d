"""Spectra from CAMB, as the keyword arguments of `Theory`. CAMB is imported only when it is used."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from torchlens.errors import InputError

PAIRS = ("tt", "ee", "bb", "te")  # in the order of CAMB's columns
DEFAULT_LMAX = 6000  # enough for every preset
GRADIENT_COLUMNS = [0, 1, 2, 4]  # T grad T, E grad E, B grad B and T grad E


def by_pair(columns: NDArray) -> dict[str, NDArray]:
    return dict(zip(PAIRS, columns.T, strict=True))


def run_camb(params: Any) -> dict[str, Any]:
    """Scalar spectra for a `CAMBparams`, or for the arguments of `camb.set_params`."""
    import camb

    try:
        if isinstance(params, Mapping):
            # Lensing moves power from far smaller scales than CAMB's own default reaches.
            accuracy = max(4, params.get("lmax", DEFAULT_LMAX) // 600)
            params = camb.set_params(**{"lmax": DEFAULT_LMAX, "lens_potential_accuracy": accuracy, **params})
        if not isinstance(params, camb.CAMBparams):
            raise InputError(f"CAMB takes a CAMBparams or a dict for camb.set_params, not {params!r}.")
        if not (params.WantCls and params.WantScalars and params.DoLensing):
            raise InputError("The CAMB parameters must have WantCls, WantScalars and DoLensing set.")
        results = camb.get_results(params)
    except (camb.CAMBError, camb.CAMBValueError, camb.CAMBUnknownArgumentError, TypeError) as error:
        raise InputError(f"CAMB refused the parameters: {error}") from error
    lmax = len(results.get_lensed_scalar_cls()) - 1
    units = {"CMB_unit": "muK", "raw_cl": True}
    return {
        "unlensed": by_pair(results.get_unlensed_scalar_cls(lmax, **units)),
        "lensed": by_pair(results.get_lensed_scalar_cls(lmax, **units)),
        "gradient": by_pair(results.get_lensed_gradient_cls(lmax, **units)[:, GRADIENT_COLUMNS]),
        "phi": results.get_lens_potential_cls(lmax, raw_cl=True)[:, 0],
    }
