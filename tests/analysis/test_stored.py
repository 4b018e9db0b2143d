"""Files as the release that introduced each format version wrote them. They are never written again."""

import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

import torchlens as tl
from torchlens.analysis.results import read_results
from torchlens.analysis.store import Store, Task

STORED = Path(__file__).parent / "stored"


def test_a_reconstruction_of_format_1_opens_whole():
    found = read_results(STORED / "reconstruction-1.h5")
    assert found.version == "0.1.0" and len(found.estimates["map-cross"].history) == 2
    assert found.simulated
    with h5py.File(STORED / "reconstruction-1.h5") as file:
        for name, estimate in found.estimates.items():
            for field in set(file[name]) - {"history"}:
                np.testing.assert_array_equal(getattr(estimate, field), file[name][field])
        np.testing.assert_allclose(found.pairs["map"].spectrum(), file["pairs/map/spectrum"], rtol=1e-5)


def test_band_powers_of_format_1_open_whole(tmp_path):
    found = tl.read_bandpowers(shutil.copy(STORED / "bandpowers-1.h5", tmp_path / "bandpowers.h5"))
    assert found["qe"].amplitude() == pytest.approx((0.9806, 0.6856), abs=1e-4) and found.simulated
    with h5py.File(tmp_path / "bandpowers.h5") as file:
        assert all(getattr(found, name) is not None for name in file)
        for name, bands in found.estimators.items():
            for field in set(file["estimators"][name]) - {"errors"}:
                np.testing.assert_array_equal(getattr(bands, field), file["estimators"][name][field])


def test_files_that_are_open_elsewhere_are_read(tmp_path):
    store, task = Store(tmp_path), Task("sky", 0, "key")
    store.save(task, {"numbers": np.arange(3)}, 1)
    paths = [shutil.copy(STORED / f"{name}-1.h5", tmp_path) for name in ("bandpowers", "reconstruction")]
    paths.append(store.path(task))

    def read():
        assert tl.read_bandpowers(paths[0]).estimators and read_results(paths[1]).estimates
        assert store.load(task)["numbers"].tolist() == [0, 1, 2]

    for mode in ("r", "r+"):
        with h5py.File(paths[0], mode), h5py.File(paths[1], mode), h5py.File(paths[2], mode):
            read()
    script = "import h5py, sys; _ = [h5py.File(p, 'r+') for p in sys.argv[1:]]; print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", script, *paths], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        assert other.stdout.readline()
        read()
        other.communicate(b"\n")
