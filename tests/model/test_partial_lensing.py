import numpy as np
import pytest
from camb.correlations import lensed_cls

import torchlens as tl
from torchlens.model.partial_lensing import PartialLensing

PAIRS = ("tt", "ee", "bb", "te")


def errors(found, expected, lmin=2):
    """The worst relative error of each spectrum; that of TE is over sqrt(TT EE)."""
    scale = {**expected, "te": np.sqrt(expected["tt"] * expected["ee"])}
    ell = np.arange(lmin, found["tt"].size)
    return {pair: (abs(found[pair][ell] - expected[pair][ell]) / scale[pair][ell]).max() for pair in PAIRS}


@pytest.fixture(scope="module")
def small():
    theory = tl.Theory.planck2018().shrunk(8)
    return theory, PartialLensing(theory.unlensed, theory.phi, "teb", 500)


def test_the_whole_potential_gives_cambs_lensed_spectra():
    theory = tl.Theory.planck2018()
    found = PartialLensing(theory.unlensed, theory.phi, "teb", 4000)(theory.phi)
    # By default CAMB leaves out large angles, which moves its lowest B modes. The next test has them all.
    assert max(errors(found, theory.lensed, lmin=500).values()) < 3e-4


def test_a_residual_potential_gives_what_camb_makes_of_it(small):
    theory, lens = small
    ell = np.arange(theory.phi.size)
    left = theory.phi * (0.1 + 0.9 * ell**2 / (ell**2 + 100**2))
    factor = np.maximum(ell * (ell + 1.0), 1)
    unlensed = np.array([theory.unlensed[pair] * factor for pair in PAIRS]).T / (2 * np.pi)
    lensed = lensed_cls(unlensed, left * factor**2 / (2 * np.pi), lmax_lensed=500, theta_max=None)
    expected = dict(zip(PAIRS, 2 * np.pi * lensed.T / factor[:501], strict=True))
    assert max(errors(lens(left), expected).values()) < 2e-3


def test_no_potential_leaves_the_spectra_unlensed(small):
    theory, lens = small
    for pair, cl in lens(0 * theory.phi).items():
        np.testing.assert_allclose(cl, theory.unlensed[pair][:501], rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize(("components", "pairs"), [("t", {"tt"}), ("eb", {"ee", "bb"})])
def test_fewer_components_give_the_same_spectra(small, components, pairs):
    theory, lens = small
    found, expected = (
        PartialLensing(theory.unlensed, theory.phi, components, 500)(theory.phi),
        lens(theory.phi),
    )
    assert set(found) == pairs
    for pair in pairs:
        np.testing.assert_array_equal(found[pair], expected[pair])
