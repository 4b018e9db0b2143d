import healpy as hp
import numpy as np
import pytest
import torch

import torchlens as tl
from skies import apart, cap, small
from torchlens.sphere import resize

PIXELS = tl.Healpix(64)
THEORY, EXPERIMENT = small("s4-p", 40, pixel_window=False)
ALM = tl.simulate(THEORY, EXPERIMENT, device="cpu").splits.numpy()
MAPS = tl.simulate(THEORY, EXPERIMENT, pixels=PIXELS, device="cpu").splits.numpy()


def changed(values, index, value):
    values = values.copy()
    values[index] = value
    return values


@pytest.mark.parametrize(
    "splits",
    [
        torch.from_numpy(ALM),
        list(ALM),
        [[np.array(component) for component in split] for split in ALM],
        ALM.astype(">c16"),
        resize(torch.from_numpy(ALM), 130),
        ALM[::-1],
        MAPS,
        np.asfortranarray(MAPS.astype(">f8")),
    ],
)
def test_every_container_gives_the_same_map(splits):
    rec = tl.Reconstructor(THEORY, EXPERIMENT)
    assert apart(rec.quadratic(splits).phi, rec.quadratic(ALM).phi) < 2e-4


@pytest.mark.parametrize(
    ("splits", "words"),
    [
        (ALM[0], r"shape \(n_splits, 2"),
        (ALM[:, :1], "components E, B"),
        (ALM[..., :-1], "not a healpy alm"),
        (MAPS[..., :-1], "not a HEALPix map"),
        (ALM[:0], "must be an array"),
        (None, "must be an array"),
        (["a.fits", "b.fits"], "shape"),
        ([ALM[0], MAPS[0]], "one shape"),
        (resize(torch.from_numpy(ALM), 90), "end at l = 90"),
        (MAPS[..., : 12 * 16**2], "carries multipoles up to 47"),
        (changed(ALM, (2, 1, 77), np.nan), "Split 2 .* NaN"),
        (changed(MAPS, (3, 0, 5), hp.UNSEEN), "Split 3 has 1 pixels .* mask"),
        (ALM[:1], "at least two splits"),
        (ALM[[0, 1, 0]], "Splits 0 and 2 are the same"),
        (changed(ALM, 3, ALM.mean(0)), "Split 3 .* co-add"),
        (ALM * 1e-6, "must be in uK"),
        (changed(ALM, 1, ALM[1] * 1e3), "Split 1 .* must be in uK"),
        (MAPS * np.array([[1], [-1]]), "sign of U"),
    ],
)
def test_bad_splits_are_named(splits, words):
    with pytest.raises(tl.InputError, match=words):
        tl.Reconstructor(THEORY, EXPERIMENT).quadratic(splits)


@pytest.mark.parametrize(
    ("changes", "splits", "words"),
    [
        ({"pixel_window": None}, MAPS, "pixel_window"),
        ({"mask": cap(PIXELS, 0.5)}, ALM, "as maps"),
        ({"mask": cap(tl.Healpix(128), 0.5)}, MAPS, "nside 128"),
        ({"split_weights": [1, 2]}, ALM, "2 split_weights, but there are 4"),
    ],
)
def test_splits_that_do_not_fit_the_experiment(changes, splits, words):
    with pytest.raises(tl.InputError, match=words):
        tl.Reconstructor(THEORY, EXPERIMENT.replace(**changes)).prepare(splits)


@pytest.mark.parametrize("route", ["alm", "pixel", "isotropic"])
def test_noise_is_measured_from_split_differences(route):
    theory, assumed = small("so-tp", 30, pixel_window=True, split_weights=[1, 2, 3], knee_t=40.0)
    actual = assumed.replace(noise_t=1.2 * assumed.noise_t)
    if route != "alm":
        coverage = {"mask": cap(PIXELS, 0.5), "filter": route}
        assumed, actual = assumed.replace(**coverage), actual.replace(**coverage)
    if route == "pixel":
        assumed, actual = (one.replace(ivar=tl.scan_ivar(one, PIXELS)) for one in (assumed, actual))
    data = tl.Reconstructor(theory, assumed).prepare(tl.simulate(theory, actual, 3).splits)
    for field in "TP":
        assert data.noise_levels[field] / data.assumed_levels[field] == pytest.approx(1.2, rel=0.03)


@pytest.mark.parametrize("masked", [False, True])
def test_splits_with_their_own_beams_end_up_with_one_signal(masked):
    theory, experiment = small("act-t", 30, pixel_window=False, split_weights=[1, 2])
    beams = [experiment.replace(beam_fwhm=fwhm).common_beam(133) for fwhm in (75.0, 95.0)]
    experiment = experiment.replace(beam=beams, **{"mask": cap(PIXELS, 0.5)} if masked else {})
    splits = tl.simulate(theory, experiment.replace(noise_t=1e-3), 2).splits

    def contrast(assumed):
        weighted = tl.Reconstructor(theory, assumed).prepare(splits).weighted
        return (weighted[0] - weighted[1]).norm()

    # Next to a mask, the wider beam has seen sky that no split shows.
    assert contrast(experiment) < (0.07 if masked else 1e-4) * contrast(experiment.replace(beam=beams[0]))


def test_the_filter_s_floor_under_the_noise_does_not_change_the_measured_level():
    theory, experiment = small("s4-p", 40, fields="TP", lmax=60, pixel_window=True, mask=cap(PIXELS, 0.5))
    experiment = experiment.replace(ivar=tl.scan_ivar(experiment, PIXELS))
    data = tl.Reconstructor(theory, experiment).prepare(tl.simulate(theory, experiment, 4).splits)
    assert data.noise.assumed[0, -1] > 10 * data.noise.power[0, -1]
    assert data.assumed_levels["T"] == pytest.approx(experiment.noise_t)
    assert data.noise_levels["T"] == pytest.approx(experiment.noise_t, rel=0.05)
