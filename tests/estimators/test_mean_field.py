import healpy as hp
import numpy as np
import pytest
import torch

import torchlens as tl
from skies import apart, cap, small
from torchlens.sphere import almxfl, dot

PIXELS = tl.Healpix(32)


@pytest.mark.parametrize(("route", "cross"), [("pixel", True), ("isotropic", True), ("isotropic", False)])
def test_the_mean_of_unrelated_skies_is_removed(route, cross):
    theory, experiment = small("act-t", 60, pixel_window=False, filter=None)
    mask = cap(PIXELS, 0.7) * (np.arange(PIXELS.shape[0]) % 97 > 0)
    experiment = experiment.replace(mask=mask, ivar=tl.scan_ivar(experiment, PIXELS), filter=route)
    rec, count = tl.Reconstructor(theory, experiment), 16 if route == "pixel" else 48
    found = [rec.quadratic(tl.simulate(theory, experiment, 2, seed).splits, cross) for seed in range(count)]
    whitening = np.sqrt(found[0].response)
    mean = almxfl(found[0].mean_field, whitening)
    left = [float(dot(almxfl(one.phi, whitening), mean) / dot(mean, mean)) for one in found]
    assert np.std(left) / count**0.5 < 0.1 and abs(np.mean(left)) < 0.2  # it would be 1


def test_the_masked_map_is_as_good_as_the_full_skys_away_from_the_edge(capsys):
    pixels = tl.Healpix(64)
    theory, experiment = small("s4-p", 40, pixel_window=False)
    splits = tl.simulate(theory, experiment.replace(mask=np.ones(pixels.shape)), 2)
    masked = tl.Reconstructor(
        theory, experiment.replace(mask=cap(pixels, 0.4)), mean_field_sims=8, map_mean_field_sims=2
    )
    found = masked.iterative(splits.splits, fiducial=True)
    assert "MAP's mean field: 2/2" in capsys.readouterr().err
    assert found.mean_field.any() and found.history[-1].gradient < 0.3 * found.history[0].gradient
    inner, ell = cap(pixels, 0.33) > 0, np.arange(101)

    def quality(estimate):
        maps = [
            hp.alm2map(almxfl(phi, ell * (ell + 1.0)).cpu().numpy(), 64)[inner]
            for phi in (estimate.phi_wiener, splits.phi)
        ]
        return np.corrcoef(maps)[0, 1]

    whole = tl.Reconstructor(theory, experiment).iterative(splits.splits, fiducial=True)
    assert quality(found) > 0.97 * quality(whole)
    masked.iterative(splits.splits, subset=[1, 0], fiducial=True)
    assert not capsys.readouterr().err  # the simulations are reused


def test_a_mean_field_can_be_passed_instead(capsys):
    theory, experiment = small("s4-p", 80, pixel_window=False, mask=cap(PIXELS, 0.6))
    splits = tl.simulate(theory, experiment, 2).splits
    first = tl.Reconstructor(theory, experiment, mean_field_sims=4, map_mean_field_sims=0)
    qe, expected = first.quadratic(splits), first.iterative(splits)
    capsys.readouterr()
    rec = tl.Reconstructor(theory, experiment)
    torch.testing.assert_close(
        rec.quadratic(splits, mean_field=False).phi - qe.mean_field, qe.phi, rtol=1e-3, atol=1e-9
    )
    assert apart(rec.iterative(splits, mean_field=qe.mean_field.cpu().numpy()).phi, expected.phi) < 1e-3
    assert not capsys.readouterr().err
