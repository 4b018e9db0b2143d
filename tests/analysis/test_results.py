import dataclasses
from itertools import combinations

import h5py
import numpy as np
import pytest
import torch

from torchlens import Estimate, InputError, Pairs, __version__
from torchlens.analysis import results
from torchlens.analysis.results import ResultFile, read_results
from torchlens.estimators.estimate import Iteration

HISTORY = (Iteration(1, 2.5, 0.3, 1.5, 0.5, (3, 1), 0.25), Iteration(2, 0.1, 0.05, 0.2, 1.25, (4, 2), 0.5))


def estimate(seed, **parts):
    alm = torch.randn(3, 66, dtype=torch.complex64, generator=torch.Generator().manual_seed(seed))
    return Estimate(alm[0], alm[1], np.arange(11.0), **({"curl": alm[2]} | parts))


def assert_same(a, b):
    for item in dataclasses.fields(Estimate):
        first, second = getattr(a, item.name), getattr(b, item.name)
        if isinstance(first, torch.Tensor | np.ndarray):
            torch.testing.assert_close(first, second, rtol=0, atol=0)
        else:
            assert first == second


def test_what_is_written_is_read(tmp_path):
    config = {"output": 'a "b"\n\u00e9', "shrink": 3}
    made = {"qe": estimate(0), "map": estimate(1, curl=None, mean_field=estimate(2).phi, history=HISTORY)}
    pairs = Pairs({pair: estimate(sum(pair)) for pair in combinations(range(4), 2)}, np.arange(1, 5) / 10)
    file = ResultFile(tmp_path / "r.h5", config, overwrite=False)
    for name, one in made.items():
        file.add_estimate(name, one)
    file.add_pairs("qe", pairs)
    file.add_pairs("map", Pairs({(0, 1): made["map"]}, np.ones(2) / 2))

    found = read_results(file.path)
    assert (found.config, found.version) == (config, __version__)
    assert found.normalisation == {"qe": "fiducial", "map": "measured"}
    for name, one in made.items():
        assert_same(found.estimates[name], one)
    assert_same(found.pairs["map"].estimates[0, 1], made["map"])
    torch.testing.assert_close(found.pairs["qe"].spectrum(), pairs.spectrum(), rtol=0, atol=0)
    with h5py.File(file.path) as raw:
        np.testing.assert_array_equal(raw["pairs/qe/spectrum"], pairs.spectrum())
        assert "spectrum" not in raw["pairs/map"]


def test_an_interrupted_write_leaves_what_had_finished(tmp_path, monkeypatch):
    def interrupted(group, _):
        group["phi"] = np.zeros(3)
        raise KeyboardInterrupt

    file = ResultFile(tmp_path / "r.h5", {}, overwrite=False)
    file.add_estimate("qe", estimate(0))
    monkeypatch.setattr(results, "_write", interrupted)
    with pytest.raises(KeyboardInterrupt):
        file.add_estimate("map", estimate(1))
    assert list(tmp_path.iterdir()) == [file.path]
    assert list(read_results(file.path).estimates) == ["qe"]


def test_another_run_is_replaced_only_if_asked_and_then_whole(tmp_path):
    path = tmp_path / "r.h5"
    ResultFile(path, {}, overwrite=False).add_estimate("qe", estimate(0))
    with pytest.raises(InputError, match="exists"):
        ResultFile(path, {}, overwrite=False).add_estimate("map", estimate(1))
    ResultFile(path, {}, overwrite=True).add_estimate("map", estimate(1))
    assert list(read_results(path).estimates) == ["map"]


def test_other_files_are_refused(tmp_path):
    path = tmp_path / "r.h5"
    with h5py.File(path, "w") as file:
        file.attrs["format_version"] = 2
    with pytest.raises(InputError, match="format version is 2"):
        read_results(path)
    path.write_text("no HDF5")
    with pytest.raises(InputError, match=r"r\.h5: cannot be read"):
        read_results(path)
