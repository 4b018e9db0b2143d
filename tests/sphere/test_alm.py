import healpy as hp
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sphere.exact import random_alm
from torchlens.errors import InputError
from torchlens.sphere import almxfl, dot, lmax_of, n_alm, resize, spectrum
from torchlens.sphere.alm import degrees, orders

sizes = st.integers(0, 40)


def real_alm(lmax, seed=0):
    alm = random_alm(lmax, 2, seed=seed)
    alm[:, : lmax + 1].imag.zero_()
    return alm


@given(sizes)
def test_order_is_healpys(lmax):
    ell, m = hp.Alm.getlm(lmax)
    assert n_alm(lmax) == len(ell)
    assert lmax_of(torch.zeros(3, len(ell))) == lmax
    np.testing.assert_array_equal(degrees(lmax, torch.device("cpu")), ell)
    np.testing.assert_array_equal(orders(lmax, torch.device("cpu")), m)


@given(sizes, sizes)
def test_almxfl_broadcasts_and_is_zero_past_the_filter(lmax, length):
    alm, filters = real_alm(lmax), np.random.default_rng(0).normal(size=(2, length + 1))
    expected = [hp.almxfl(one, fl) for one, fl in zip(alm.numpy(), filters, strict=True)]
    np.testing.assert_allclose(almxfl(alm, filters), expected, rtol=1e-14)
    np.testing.assert_allclose(almxfl(alm, filters[0])[0], expected[0], rtol=1e-14)


@given(sizes, sizes)
def test_resize_matches_healpy(old, new):
    alm = real_alm(old)
    expected = [hp.resize_alm(one, old, old, new, new) for one in alm.numpy()]
    np.testing.assert_array_equal(resize(alm, new), expected)


@given(sizes)
def test_spectrum_and_dot_match_healpy(lmax):
    a, b = real_alm(lmax)
    cross = hp.alm2cl(a.numpy(), b.numpy())
    np.testing.assert_allclose(spectrum(a, b), cross, atol=1e-14)
    np.testing.assert_allclose(spectrum(a), hp.alm2cl(a.numpy()), atol=1e-14)
    assert float(dot(a, b)) == pytest.approx(cross @ (2 * np.arange(lmax + 1) + 1), abs=1e-11)


def test_spectrum_of_tiny_single_precision_alm_does_not_underflow():
    alm = real_alm(8)
    np.testing.assert_allclose(spectrum((1e-25 * alm).to(torch.complex64)), 1e-50 * spectrum(alm), rtol=1e-6)


@pytest.mark.parametrize("shape", [(), (0,), (7,), (6, 2)])
def test_other_lengths_are_no_alm(shape):
    with pytest.raises(InputError, match="not a healpy alm"):
        lmax_of(torch.zeros(shape))
