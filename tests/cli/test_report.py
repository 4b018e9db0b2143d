from dataclasses import replace

import numpy as np
import sacc
import yaml

from finished import K, folder, result, with_settings  # noqa: F401
from torchlens.bandpowers.exported import read_exported

# ruff: noqa: F811


def test_both_commands_need_a_finished_run(run, folder):
    for command in ("report", "export"):
        assert "finished `torchlens run`" in run(f"{command} nowhere", fails=True)
    assert "Choose from: qe-cross, map" in run("export out --estimator map-cross", fails=True)
    (folder / "bandpowers.h5").write_text("damaged")
    assert "cannot be read" in run("report out", fails=True)


def test_sacc_reads_the_same_numbers(run, folder, result):
    printed = run("export out --estimator qe-cross")
    assert "not blinded" in printed and "SIMULATED" in printed and "no Hartlap factor" in printed
    bands, data = result["qe-cross"], sacc.Sacc.load_fits(str(folder / "export" / "qe-cross_sacc.fits"))
    *found, indices = data.get_ell_cl("cl_00", "ck", "ck", return_cov=True, return_ind=True)
    for values, expected in zip(found, (result.multipoles, bands.values, bands.covariance), strict=True):
        np.testing.assert_array_equal(values, expected)
    window = data.get_bandpower_windows(indices)
    np.testing.assert_array_equal(window.weight.T, result.windows)
    np.testing.assert_allclose(result.signal[window.values] @ window.weight, bands.fiducial)
    assert data.get_tracer("ck").quantity == "cmb_convergence"
    assert [data.metadata[key] for key in ("blinded", "hartlap_applied", "shrink")] == [False, False, K]
    assert (
        data.metadata["simulated"] and read_exported(folder / "export" / "qe-cross_likelihood.npz").simulated
    )
    (options,) = yaml.safe_load(printed.split("For Cobaya:")[1])["likelihood"].values()
    assert options == {"file": str(folder / "export" / "qe-cross_likelihood.npz")}
    assert "--overwrite" in run("export out", fails=True)


def test_an_export_says_what_it_is_and_what_it_lacks(run, folder, result):
    config, model = with_settings(result, "run", covariance="none"), result.model | {"curl": True}
    replace(result, blinded=True, config=config, model=model).save(folder / "bandpowers.h5")
    printed = run("export out --estimator map")
    assert "BLINDED" in printed and "is raw" in printed and "map has no linear corrections" in printed
    assert sacc.Sacc.load_fits(str(folder / "export" / "map_sacc.fits")).metadata["blinded"] is True
    found = read_exported(folder / "export" / "map_likelihood.npz")
    assert found.blinded and found.n_samples == 4 and not found.prediction.fiducial
