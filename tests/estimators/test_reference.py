"""The estimators against delensalot, plancklens and lenspyx."""

import numpy as np
import pytest
import torch

from reference import load, worst_error
from torchlens.sphere import almxfl

cases = pytest.mark.parametrize("name", ["s4-p", "act-t", "so-tp"])
both = pytest.mark.parametrize(("cross", "key"), [(False, "coadd"), (True, "cross")])
maps = pytest.mark.parametrize(("subset", "key"), [(None, "coadd"), ((0, 1), "pair")])


@cases
@both
def test_quadratic(name, cross, key):
    case = load(name)
    found = case.reconstructor(precision="double").quadratic(case["input/splits"], cross)
    np.testing.assert_allclose(found.response[2:], case["qe/response"][0, 2:], rtol=1e-5)
    raw = almxfl(torch.stack([found.phi, found.curl]), case["qe/response"])
    assert worst_error(raw, case[f"qe/{key}"]) < 1e-4


@cases
@both
def test_gradient(name, cross, key):
    case = load(name)
    found = case.reconstructor(precision="double").gradient(case["input/splits"], case["input/phi"], cross)
    assert worst_error(found, case[f"map/gradient_{key}"][0]) < 1e-4


@both
def test_masked_gradient_in_single_precision(cross, key):
    case = load("s4-p-masked")
    found = case.reconstructor().gradient(case["input/maps"], case["input/phi"], cross)
    assert worst_error(found, case[f"map/gradient_{key}"][0]) < 1e-3


@cases
@maps
def test_the_papers_recipe(name, subset, key):
    case = load(name)
    rec = case.reconstructor(precision="double")
    found = rec.iterative(case["input/splits"], bool(subset), "paper", subset=subset, fiducial=True)
    assert [step.length for step in found.history] == [0.5] * 5
    overall, *bands = case.distances(found.phi_wiener, case[f"map/{key}/five_steps"])
    assert overall < 0.005 and max(bands) < 0.01


@cases
@maps
def test_the_defaults_are_as_close_to_the_maximum_as_delensalots(name, subset, key):
    case, maximum = load(name), load(name)[f"map/{key}/converged"]
    found = case.reconstructor().iterative(case["input/splits"], bool(subset), subset=subset, fiducial=True)
    allowed = np.maximum(case.distances(case[f"map/{key}/default"], maximum), 0.05)
    assert (case.distances(found.phi_wiener, maximum) <= allowed).all()


@cases
def test_a_tolerance_is_met(name):
    case = load(name)
    found = case.reconstructor().iterative(case["input/splits"][:2], tolerance=0.015, fiducial=True)
    assert case.distances(found.phi_wiener, case["map/pair/converged"]).max() < 0.015
