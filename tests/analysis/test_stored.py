"""Files as the release that introduced each format version wrote them. They are never written again."""

import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

import torchlens as tl
from torchlens.analysis.results import read_results

STORED = Path(__file__).parent / "stored"


def test_a_reconstruction_of_format_1_opens_whole():
    found = read_results(STORED / "reconstruction-1.h5")
    assert found.version == "0.1.0" and len(found.estimates["map-cross"].history) == 2
    with h5py.File(STORED / "reconstruction-1.h5") as file:
        for name, estimate in found.estimates.items():
            for field in set(file[name]) - {"history"}:
                np.testing.assert_array_equal(getattr(estimate, field), file[name][field])
        np.testing.assert_allclose(found.pairs["map"].spectrum(), file["pairs/map/spectrum"], rtol=1e-5)


def test_band_powers_of_format_1_open_whole(tmp_path):
    found = tl.read_bandpowers(shutil.copy(STORED / "bandpowers-1.h5", tmp_path / "bandpowers.h5"))
    assert found["qe"].amplitude() == pytest.approx((0.9806, 0.6856), abs=1e-4)
    with h5py.File(tmp_path / "bandpowers.h5") as file:
        assert all(getattr(found, name) is not None for name in file)
        for name, bands in found.estimators.items():
            for field in set(file["estimators"][name]) - {"errors"}:
                np.testing.assert_array_equal(getattr(bands, field), file["estimators"][name][field])
