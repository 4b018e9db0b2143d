"""Spectra from CAMB, as the keyword arguments of `Theory`. CAMB is imported only when it is used."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchlens.errors import InputError

PAIRS = ("tt", "ee", "bb", "te")  # in the order of CAMB's columns
DEFAULT_LMAX = 6000  # enough for every preset
GRADIENT_COLUMNS = [0, 1, 2, 4]  # T grad T, E grad E, B grad B and T grad E
# Lensing draws on the unlensed sky up to REACH multipoles higher. The bundled spectra continue a file's
# that far, or to their own end, and all but the file's last MARGIN multipoles are then good to 1%.
REACH, TEMPLATE_LMAX, MARGIN = 2500, 8000, 500
CAMB_1_SPARE = 1000  # multipoles more to compute, since its last lensed and gradient ones are off by percents
JOIN = 300  # multipoles, one acoustic period


def by_pair(columns: NDArray) -> dict[str, NDArray]:
    return dict(zip(PAIRS, columns.T, strict=True))


def run_camb(params: Any) -> dict[str, Any]:
    """Scalar spectra for a `CAMBparams`, or for the arguments of `camb.set_params`."""
    import camb

    if not isinstance(params, Mapping | camb.CAMBparams):
        raise InputError(f"CAMB takes a CAMBparams or a dict for camb.set_params, not {params!r}.")
    try:
        if isinstance(params, Mapping):
            # Lensing moves power from far smaller scales than CAMB's own default reaches.
            accuracy = max(4, params.get("lmax", DEFAULT_LMAX) // 600)
            params = camb.set_params(**{"lmax": DEFAULT_LMAX, "lens_potential_accuracy": accuracy, **params})
        if not (params.WantCls and params.WantScalars and params.DoLensing):
            raise ValueError("WantCls, WantScalars and DoLensing must be set")
        spare = CAMB_1_SPARE if camb.__version__.startswith("1.") else 0
        params = params.copy()
        params.max_l += spare
        results = camb.get_results(params)
    except KeyError as error:  # CAMB 1's word for an unknown name
        raise InputError(f"CAMB refused the parameters: {error} is not in allowed values.") from error
    except (camb.CAMBError, camb.baseconfig.CAMBFortranError, ValueError, TypeError) as error:
        raise InputError(f"CAMB refused the parameters: {error}") from error
    lmax = len(results.get_lensed_scalar_cls()) - 1 - spare
    units = {"CMB_unit": "muK", "raw_cl": True}
    return {
        "unlensed": by_pair(results.get_unlensed_scalar_cls(lmax, **units)),
        "lensed": by_pair(results.get_lensed_scalar_cls(lmax, **units)),
        "gradient": by_pair(results.get_lensed_gradient_cls(lmax, **units)[:, GRADIENT_COLUMNS]),
        "phi": results.get_lens_potential_cls(lmax, raw_cl=True)[:, 0],
    }


def read_camb(path: str | os.PathLike, lensed: str | os.PathLike | None, form: str | None) -> dict[str, Any]:
    """The unlensed spectra and potential of one file, with the lensed spectra of another or computed."""
    from torchlens.io import read_spectra
    from torchlens.io.files import reading

    found = read_spectra(path, form)
    if found.unlensed is None or found.phi is None:
        fault = "lensed spectra" if found.unlensed is None else "no lensing potential"
        raise InputError(
            f"{path}: It holds {fault}. Give CAMB's lenspotentialCls or scalCls file, or CLASS's "
            "cl.dat, and any file of lensed spectra as `lensed`."
        )
    if lensed is None:
        with reading(path):
            spectra: dict[str, NDArray] | None = _lens(found.unlensed, found.phi)
    else:
        spectra = read_spectra(lensed, "class" if str(form).lower() == "class" else None).lensed
    if spectra is None:
        raise InputError(f"{lensed}: It holds unlensed spectra. Give CAMB's lensedCls file, or none.")
    notes = dict.fromkeys(("unlensed", "phi"), f"They are from {path}.")
    notes["lensed"] = f"They are from {lensed}." if lensed else f"They were computed from {path}."
    return {"unlensed": found.unlensed, "lensed": spectra, "phi": found.phi, "notes": notes}


def _lens(unlensed: Mapping[str, NDArray], phi: NDArray) -> dict[str, NDArray]:
    from camb.correlations import lensed_cls

    from torchlens.model.theory import Theory

    last = min(int(np.cumprod(np.isfinite(cl)).sum()) for cl in (*unlensed.values(), phi)) - 1
    if last < 2000:  # the template cannot stand in for the acoustic peaks
        raise InputError(
            f"The spectra end at l = {last}, and lensing them needs l = 2000 or a lensedCls file."
        )
    top = max(last, min(last + REACH, TEMPLATE_LMAX))
    template = Theory.planck2018()

    def continued(own: NDArray, model: NDArray) -> NDArray:
        """The file's curve, and then the template's, scaled to its last multipoles."""
        if top == last:
            return own[: last + 1]
        end = slice(last - JOIN, last + 1)
        factor = np.linalg.norm(own[end]) / np.linalg.norm(model[end]) if model[end].any() else 0
        return np.r_[own[: last + 1], factor * model[last + 1 : top + 1]]

    ell = np.maximum(np.arange(top + 1.0), 1)
    scale = ell * (ell + 1) / (2 * np.pi)
    columns = np.stack([scale * continued(unlensed[pair], template.unlensed[pair]) for pair in PAIRS], axis=1)
    deflection = scale * ell * (ell + 1) * continued(phi, template.phi)
    lensed = lensed_cls(columns, deflection, top, min(last - MARGIN, top - REACH))
    return by_pair(lensed / scale[: len(lensed), None])
