"""One tiny finished run, which the tests of all that is made from a run share."""

import shutil
from functools import cache

import pytest

import torchlens as tl

K = 50


@cache
def _made(base):
    run = {"simulations": 4, "rdn0_simulations": 2, "n1_simulations": 2, "bins": [100, 300, 600, 1000, 1500]}
    config = {"output": base / "finished", "shrink": K, "estimators": ["qe-cross", "map"], "run": run}
    tl.run(config | {"experiment": {"preset": "s4-p", "lmax": 2000}})
    return config["output"]


@pytest.fixture
def folder(tmp_path_factory, tmp_path):
    """A copy of its output, without the tasks."""
    made = _made(tmp_path_factory.getbasetemp())
    return shutil.copytree(made, tmp_path / "out", ignore=shutil.ignore_patterns("tasks"))


@pytest.fixture
def result(folder):
    return tl.read_bandpowers(folder / "bandpowers.h5")


def with_settings(result, table, **settings):
    return result.config | {table: result.config[table] | settings}
