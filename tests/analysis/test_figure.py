import healpy as hp
import numpy as np
import pytest
import torch

from torchlens import Experiment
from torchlens.analysis.figure import _best_observed, band_means, cut_patch


def test_bands_are_in_multipoles_of_the_real_sky_and_weigh_modes():
    means = band_means(np.arange(8.0), shrink=100)
    assert means == pytest.approx({range(200, 500): 67 / 21, range(500, 700): 238 / 39})


def test_the_patch_has_north_up_and_east_left():
    x, y, z = hp.pix2vec(8, np.arange(768))
    north, east, ahead = (
        cut_patch(torch.from_numpy(hp.map2alm(values, 4)), (np.pi / 2, 0.0), 1.0, size=5)
        for values in (z, y, x)
    )
    np.testing.assert_allclose(
        [north[-1, 2], east[2, 0], ahead[2, 2]], np.sin([0.5, 0.5, np.pi / 2]), atol=1e-3
    )


def test_the_patch_lies_on_the_observed_sky():
    centre, mask = hp.ang2vec(2.2, 4.0), np.zeros(hp.nside2npix(32))
    mask[hp.query_disc(32, centre, 0.3)] = 1
    found = _best_observed(Experiment.preset("act-t", mask=mask), 0.3)
    assert hp.ang2vec(*found) @ centre > np.cos(0.08)
