"""The co-add holds the sky through the beam, and the noise, that its experiment states."""

import numpy as np
import pytest
import torch

import torchlens as tl
from skies import cap, car, correlation, small
from sphere.exact import error
from torchlens.model.simulation import Simulator
from torchlens.sphere import almxfl, get_engine, resize, spectrum

ENGINE = get_engine("cpu")
HEALPIX, CAR = tl.Healpix(32), car(2, band=(-70, 50))
THEORY, BASE = small("so-tp", 50, lmin=4, pixel_window=True)  # lmax 60
BEAM = BASE.beams(80)[0]
SKY = Simulator(THEORY, BASE, ENGINE, None).gaussian_sky(("test",), "lensed", 80)


def observed(experiment, name, pixels=None, signal=1, noise=1, sky=SKY, count=2, theory=THEORY):
    """Splits of one sky, with the noise of the channel of this name."""
    simulator = Simulator(theory, experiment, ENGINE, pixels or experiment.pixels)
    first = "teb".index(experiment.components) if sky is SKY else 0
    sky = signal * resize(sky[:, first : first + len(experiment.components)], simulator.lmax)
    beams = np.broadcast_to(experiment.beams(simulator.lmax), (count, simulator.lmax + 1))
    splits = [
        simulator.observe(sky, (name, index), beam.copy(), noise / weight)
        for index, (beam, weight) in enumerate(zip(beams, experiment.weights(count), strict=True))
    ]
    return torch.stack(splits) if pixels is None else pixels.wrap(torch.stack(splits))


def coadded(channels, pixels=None, **options):
    pairs = {name: (observed(one, name, pixels, **options), one) for name, one in channels.items()}
    return tl.coadd(pairs, check=not options, device="cpu")


FULL_SKY = {
    "wide": BASE.replace(beam_fwhm=250.0, noise_t=150.0, lmin=2, lmax=45, split_weights=(1, 3)),
    "red": BASE.replace(beam=[BEAM, BEAM**3], knee_t=30.0, knee_p=10.0, lmin=10, split_weights=(2, 1)),
    "t only": BASE.replace(fields="T", noise_t=500.0, beam=0.5 * BEAM * np.arange(81) ** 0.1, lmax=55),
}


def masked(pixels):
    """Two arrays with one beam and unlike depths, and a channel with a beam for each split and no ivar."""
    ivar, mask = tl.scan_ivar(BASE, pixels), cap(pixels, 0.7)
    tilt = np.exp(1.5 * np.cos(pixels.angles()[0]))
    return {
        "north": BASE.replace(ivar=ivar * tilt, mask=mask, split_weights=(1, 2)),
        "south": BASE.replace(ivar=ivar / tilt, mask=mask * cap(pixels, 0.68)),
        "wide": BASE.replace(beam=[BEAM**3, BEAM**4], mask=mask, noise_t=200.0, knee_p=40.0),
    }


@pytest.mark.parametrize("pixels", [None, HEALPIX, car(2)], ids=["alm", "healpix", "car"])
def test_the_full_sky_keeps_its_signal(pixels):
    splits, experiment = coadded(FULL_SKY, pixels, noise=0)
    assert (experiment.fields, experiment.lmin, experiment.lmax) == ("TP", 2, 60)
    expected = almxfl(resize(SKY, 60), experiment.common_beam(60)).expand(2, -1, -1)
    assert max(map(error, splits.unbind(1), expected.unbind(1))) < 3e-4


@pytest.mark.parametrize("pixels", [None, HEALPIX], ids=["alm", "healpix"])
def test_the_full_sky_has_the_stated_noise_in_independent_splits(pixels):
    splits, experiment = coadded(FULL_SKY, pixels, signal=0)
    splits = almxfl(splits, experiment.noise_power(60) ** -0.5)
    total = sum(weight * split for weight, split in zip(experiment.weights(2), splits, strict=True))
    for band in (slice(2, 30), slice(30, 46), slice(46, 61)):
        modes = 2 * np.arange(61)[band] + 1
        power, cross = (np.average(s[:, band], 1, modes) for s in (spectrum(total), spectrum(*splits)))
        sigma = np.sqrt(2 / modes.sum())
        assert abs(power - 1).max() < 3 * sigma and abs(cross).max() < 5 * sigma


def test_the_noise_of_every_split_adds_up_to_the_stated_curve():
    weights, total = tl.coadd_weights(FULL_SKY, 2, device="cpu"), 0
    silent = {name: observed(one, name, signal=0, noise=0) for name, one in FULL_SKY.items()}
    for name, one in FULL_SKY.items():
        for index, share in enumerate(one.weights(2)):
            splits = silent[name].clone()
            splits[index] = almxfl(splits[index] + 1, np.sqrt(one.noise_power(one.lmax) / share))
            total += weights.experiment.weights(2) ** 2 @ spectrum(
                weights.apply(silent | {name: splits})
            ).numpy().swapaxes(0, 1)
    np.testing.assert_allclose(total[:, 2:], weights.experiment.noise_power(60)[:, 2:], rtol=1e-5)


def test_white_channels_add_their_weights():
    channels = [BASE, BASE.replace(beam_fwhm=200.0, noise_t=200.0)]
    experiment = tl.coadd_weights(channels, 4).experiment
    weights = [one.common_beam(60) ** 2 / one.noise_power(60) for one in (experiment, *channels)]
    np.testing.assert_allclose(weights[0][:, 4:], (weights[1] + weights[2])[:, 4:])
    assert np.ptp(experiment.noise_curve_t) < 1e-12 * experiment.noise_curve_t[0]


@pytest.mark.parametrize("pixels", [HEALPIX, CAR], ids=["healpix", "car"])
def test_a_masked_sky_keeps_its_signal_to_the_edge(pixels):
    channels = masked(pixels)
    pairs = {name: (observed(one, name, noise=0), one) for name, one in channels.items()}
    for (splits, one), junk in zip(pairs.values(), (np.nan, -1.6375e30, np.inf), strict=True):
        splits[..., torch.as_tensor(one.coverage.mask == 0)] = junk
    hole = tuple(np.argwhere(channels["south"].coverage.mask)[100])
    pairs["wide"][0][(1, 2, *hole)] = np.nan
    splits, experiment = tl.coadd(pairs, check=False, device="cpu")
    mask = experiment.coverage.mask
    assert not mask[hole] and mask.sum() == channels["south"].coverage.mask.sum() - 1
    expected = observed(experiment, "any", noise=0) * torch.as_tensor(mask)
    assert max(map(error, splits.unbind(1), expected.unbind(1))) < 1e-5


@pytest.mark.parametrize("pixels", [HEALPIX, CAR], ids=["healpix", "car"])
def test_a_masked_sky_has_the_stated_noise(pixels):
    splits, experiment = coadded(masked(pixels), signal=0)
    coverage, ell = experiment.coverage, np.arange(2, 81)
    red = (
        (experiment.noise_power(80) - experiment.white_power()[:, None])[:, 2:] @ (2 * ell + 1) / (4 * np.pi)
    )
    seen = coverage.mask > 0
    variance = 1 / coverage.ivar[:, seen] + red[:, None]
    whitened = splits.numpy()[..., seen] / np.sqrt(variance)
    total = np.tensordot(experiment.weights(2), whitened, 1)
    assert red[1] > 0.05 * variance[1].mean() and not red[0]
    for part in np.array_split(total, 3, 1):  # by latitude, along which the arrays' shares change
        assert abs((part**2).mean(1) - 1).max() < 3.5 * np.sqrt(2 / part.shape[1])
    assert abs(np.corrcoef(*whitened.reshape(2, -1))[0, 1]) < 3 / np.sqrt(total.size)


def test_arrays_with_one_beam_add_their_ivar_and_may_have_offsets():
    channels = [one.replace(split_weights=None) for one in list(masked(HEALPIX).values())[:2]]
    weights = tl.coadd_weights(channels, 2, device="cpu")
    coverage = weights.experiment.coverage
    np.testing.assert_allclose(coverage.ivar, sum(one.ivar for one in channels) * coverage.mask, rtol=1e-5)
    splits = [observed(one, index) for index, one in enumerate(channels)]
    expected = weights.apply(splits)
    splits[1][:, 0] += torch.as_tensor(1000 + 3000 * np.cos(HEALPIX.angles()[0]))
    assert error(weights.apply(splits), expected) < 1e-3


def test_one_weight_for_each_beam_loses_little():
    channels = [
        BASE.replace(mask=cap(HEALPIX, 0.7), beam_fwhm=fwhm, noise_t=n) for fwhm, n in ((110, 400), (70, 500))
    ]
    weights = tl.coadd_weights(channels, 2)
    found, *parts = (
        one.common_beam(60) ** 2 / one.noise_power(60) for one in (weights.experiment, *channels)
    )
    kept = np.average((found / sum(parts))[:, 4:], 1, 2 * np.arange(4, 61) + 1).mean()
    assert 0.995 < kept < 1 and weights.efficiency == pytest.approx(kept, abs=1e-5)


@pytest.mark.parametrize("mask", [None, cap(tl.Healpix(64), 0.8)], ids=["alm", "masked"])
def test_reconstruction_beats_the_best_channel(mask):
    theory, base = small("s4-p", 40, noise_t=200.0, mask=mask, pixel_window=True)
    channels = [base, base.replace(beam_fwhm=90.0, noise_t=170.0), base.replace(noise_t=220.0)]
    sky, phi = Simulator(theory, base, ENGINE, base.pixels).lensed_sky(("lensed",))
    pairs = [(observed(one, index, sky=sky, theory=theory), one) for index, one in enumerate(channels)]
    truth, scores = almxfl(resize(phi, 100), np.arange(40.0) ** 2), []
    for splits, experiment in (*pairs, tl.coadd(pairs, device="cpu")):
        estimate = tl.Reconstructor(theory, experiment, device="cpu").quadratic(splits, mean_field=False)
        scores.append(correlation(almxfl(estimate.phi, np.arange(40.0) ** 2), truth))
    assert scores[-1] > 1.15 * max(scores[:-1])


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({"lmax": 20}, {"lmin": 30}, "No channel has T at l = 21"),
        ({}, {"lmin_b": 20}, "E and B come from different channels"),
        ({}, {"shrink": 3}, "same shrink"),
        ({}, {"split_weights": (1, 1, 1)}, "Channel 1: The experiment has 3 split_weights"),
        ({"mask": cap(HEALPIX, 0.7)}, {}, "Channel 1 has no mask"),
        *[
            ({"mask": cap(HEALPIX, 0.7)}, {"mask": cap(HEALPIX, 0.7)} | change, message)
            for change, message in [
                ({"lmax_t": 50}, "same range of T"),
                ({"fields": "T"}, "same fields"),
                ({"pixel_window": False}, "same pixel_window"),
                ({"filter": "isotropic"}, "same filter"),
                ({"mask": cap(CAR, 0.7)}, "same pixels"),
                ({"mask": cap(HEALPIX, 0.35)}, "50% of channel 0's"),
            ]
        ],
    ],
)
def test_experiments_that_do_not_go_together(first, second, message):
    with pytest.raises(tl.InputError, match=message):
        tl.coadd_weights([BASE.replace(**first), BASE.replace(**second)], 2)


@pytest.mark.parametrize("mask", [None, cap(HEALPIX, 0.7)], ids=["alm", "masked"])
def test_a_faulty_channel_is_named(mask):
    experiment = BASE.replace(mask=mask)
    good, other = observed(experiment, "a"), observed(experiment, "b")
    for splits, message in [
        (1e-6 * other, "Channel f150: Split 0 has .* must be in uK"),
        (other[[0, 0]], "Channel f150: Splits 0 and 1 are the same"),
        (other[:1], "Channel f150: It has 1 splits"),
        (other[:, :2], "Channel f150: Fields TP need"),
        (good.numpy(), "f090 and f150 hold the same data"),
    ]:
        with pytest.raises(tl.InputError, match=message):
            tl.coadd({"f090": (good, experiment), "f150": (splits, experiment)})
    for channels in ([], [good, other], [(experiment, good)]):
        with pytest.raises(tl.InputError, match="Experiment"):
            tl.coadd(channels)


def test_polarisation_with_one_plane_of_ivar_or_none():
    base = BASE.replace(fields="P", mask=cap(HEALPIX, 0.7))
    ivar = tl.scan_ivar(base, HEALPIX)
    channels = {"a": base.replace(ivar=ivar), "b": base, "c": base.replace(ivar=ivar, beam_fwhm=150.0)}
    splits, experiment = coadded(channels, noise=0)
    assert error(splits, observed(experiment, "any", noise=0) * torch.as_tensor(base.mask)) < 1e-5
    assert 2.5 < base.white_power()[0] / experiment.white_power()[0] < 3.1
