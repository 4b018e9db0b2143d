"""A finished run for other codes: each estimator as a SACC file, and as a likelihood for Cobaya."""

from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from torchlens.analysis.outputs import EXPORT, require_writable
from torchlens.analysis.report import finished_run
from torchlens.bandpowers.corrections import obstacle, prediction
from torchlens.bandpowers.exported import Exported
from torchlens.bandpowers.prediction import Prediction
from torchlens.bandpowers.result import Measurement
from torchlens.bandpowers.self_calibration import self_calibrated
from torchlens.errors import ResourceError, choose
from torchlens.writing import PathLike, atomic

TRACER, DATA_TYPE = "ck", "cl_00"


def export(folder: PathLike, estimators: str | Iterable[str] = (), *, overwrite: bool = False) -> list[Path]:
    """Write `export/NAME_sacc.fits` and `export/NAME_likelihood.npz` in a run's folder, and return them.

    By default that is for every estimator of the run.
    """
    if find_spec("sacc") is None:
        raise ResourceError("Exporting needs the package sacc, which the extra `likelihood` installs.")
    folder, result = finished_run(folder)
    asked = [estimators] if isinstance(estimators, str) else list(estimators) or result.estimators
    files = {
        name: (folder / EXPORT / f"{name}_sacc.fits", folder / EXPORT / f"{name}_likelihood.npz")
        for name in (choose("estimator of this run", name, result.estimators) for name in asked)
    }
    paths = [path for pair in files.values() for path in pair]
    require_writable(paths, overwrite, "another estimator")
    # All the work comes first, so that an interruption leaves nothing that stands in a second try's way.
    likelihoods = {name: to_likelihood(result, name) for name in files}
    for name, (sacc_file, likelihood_file) in files.items():
        with atomic(sacc_file, overwrite) as partial:
            to_sacc(result, name).save_fits(str(partial))
        with atomic(likelihood_file, overwrite) as partial:
            likelihoods[name].save(partial)
    return paths


def to_sacc(result: Measurement, name: str) -> Any:
    """A `sacc.Sacc` of one estimator. They share a sky, and a run has no covariance between them."""
    import sacc

    bands, run, big_l = result[name], result.config["run"], np.arange(result.signal.size)
    data = sacc.Sacc()
    data.add_tracer("Map", TRACER, quantity="cmb_convergence", spin=0, ell=big_l, beam=np.ones(big_l.size))
    window = sacc.BandpowerWindow(big_l, result.windows.T)
    data.add_ell_cl(DATA_TYPE, TRACER, TRACER, result.multipoles, bands.values, window=window)
    data.add_covariance(bands.covariance)
    data.metadata |= {
        "creator": f"torchlens {result.version}",
        "run": result.key,
        "estimator": name,
        "blinded": result.blinded,
        "simulated": result.simulated,
        "hartlap_applied": False,
        "conditioning": run["covariance"],
        "simulations": run["simulations"],
        "sky_fraction": result.sky_fraction,
        "shrink": result.shrink,
    }
    return data


def to_likelihood(result: Measurement, name: str) -> Exported:
    bands, reason = result[name], obstacle(result, name)
    return Exported(
        estimator=name,
        key=result.key,
        blinded=result.blinded,
        simulated=result.simulated,
        edges=result.edges,
        values=bands.values,
        covariance=bands.covariance,
        n_samples=len(bands.simulations) * (result.config["run"]["covariance"] == "none"),
        obstacle=reason or "",
        prediction=Prediction(result.windows, result.shrink)
        if reason
        else self_calibrated(prediction(result, name), result.model),
    )
