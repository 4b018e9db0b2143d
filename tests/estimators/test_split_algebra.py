from itertools import combinations, permutations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchlens as tl
from skies import apart, small
from torchlens.estimators.split_algebra import legs, subsets
from torchlens.sphere import spectrum


@given(st.lists(st.floats(0.1, 10), min_size=2, max_size=8))
def test_the_legs_square_to_the_pair_weights(shares):
    weights = np.array(shares) / sum(shares)
    rows = legs(torch.eye(len(weights)).double(), weights, tuple(range(len(weights))), True).data.numpy()
    expected = np.outer(weights, weights) * (1 - np.eye(len(weights)))
    np.testing.assert_allclose(
        np.outer(rows[0], rows[0]) - rows[1:].T @ rows[1:], expected / expected.sum(), atol=1e-12
    )
    np.testing.assert_allclose(rows.sum(1), np.eye(len(weights))[0], atol=1e-9)  # the signal is in the mean


@pytest.mark.parametrize("n_splits", [4, 5])
def test_pairs_add_up_to_the_cross_only_qe_and_give_equation_18(n_splits):
    theory, experiment = small("so-tp", 60, split_weights=range(2, n_splits + 2))
    rec, w = tl.Reconstructor(theory, experiment), experiment.weights(n_splits)
    splits = tl.simulate(theory, experiment, n_splits).splits
    pairs = rec.pairs(splits, "QE")
    phi = {order: found.phi for pair, found in pairs.estimates.items() for order in permutations(pair)}
    mean = sum(w[i] * w[j] * phi[i, j] for i, j in phi) / (1 - w @ w)
    assert apart(mean, rec.quadratic(splits).phi) < 1e-4
    fours = list(permutations(range(n_splits), 4))
    literal = [spectrum(phi[four[:2]], phi[four[2:]]).cpu() for four in fours]
    expected = np.average(literal, axis=0, weights=[w[list(four)].prod() for four in fours])
    np.testing.assert_allclose(pairs.spectrum().cpu()[2:], expected[2:], rtol=1e-3)


def test_pair_maps_see_only_their_own_splits_and_give_equation_20():
    theory, experiment = small("s4-p", 80)
    rec, splits = tl.Reconstructor(theory, experiment), tl.simulate(theory, experiment).splits
    pairs = rec.pairs(splits, "map")
    assert list(pairs.estimates) == list(combinations(range(4), 2))
    phi = {pair: found.phi for pair, found in pairs.estimates.items()}
    assert apart(phi[1, 3], rec.iterative(splits[[3, 1]]).phi) < 1e-3
    expected = (
        spectrum(phi[0, 1], phi[2, 3]) + spectrum(phi[0, 2], phi[1, 3]) + spectrum(phi[0, 3], phi[1, 2])
    )
    torch.testing.assert_close(pairs.spectrum()[2:], expected[2:] / 3, rtol=1e-3, atol=0)
    with pytest.raises(tl.InputError, match="four splits"):
        rec.pairs(splits[:3], "qe").spectrum()


def test_balanced_partitions():
    assert subsets(4, 3) == list(combinations(range(4), 2))
    halves = subsets(7, 5)
    assert len(halves) == 10 and {len(half) for half in halves} == {3, 4}
    assert all(tuple(sorted(set(range(7)) - set(half))) in halves for half in halves)
    with pytest.raises(tl.InputError, match="10 balanced partitions"):
        subsets(6, 11)
