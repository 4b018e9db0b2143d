from dataclasses import replace

import numpy as np
import pytest
import torch

import torchlens as tl
from skies import cap, small, sources
from torchlens.calibration.agreement import Calibrator
from torchlens.sphere import almxfl

K = 20
PIXELS = tl.Healpix(64)


def masked(preset, **changes):
    return small(preset, 30, mask=cap(PIXELS, 0.6), pixel_window=True, **changes)


def judged(theory, experiment, splits, **settings):
    return tl.agreement(tl.Reconstructor(theory, experiment, **settings).prepare(splits))


@pytest.mark.parametrize(
    "survey", [small("so-tp", K, noise_t=3.0 * K), masked("so-tp")], ids=["full", "masked"]
)
def test_the_gains_of_t_and_p_are_undone_exactly(survey):
    rec, splits = tl.Reconstructor(*survey), tl.simulate(*survey).splits
    plain = rec.prepare(splits)
    off = rec.prepare(splits * torch.tensor([1.1, 0.88, 0.88])[:, None])
    first, second = tl.agreement(plain), tl.agreement(off)
    assert not first.foregrounds and not second.foregrounds and first.calibrated(plain) is plain
    for field, gain in (("T", 1.1), ("P", 0.88)):
        assert second.fields[field].gain / first.fields[field].gain == pytest.approx(gain, rel=3e-3)
        assert second.fields[field].miscalibrated

    calibrator = Calibrator(plain.estimators.posterior, 4)
    one, other = (calibrator(data).weighted for data in (plain, off))
    assert (one - other).norm() < 3e-3 * one.norm()


@pytest.mark.parametrize("preset", ["so-t", "s4-p"])
def test_the_gain_takes_up_what_a_wrong_beam_does_to_the_response(preset):
    theory, experiment = small(preset, K)
    rec, sky = tl.Reconstructor(theory, experiment), tl.simulate(theory, experiment)
    ell = np.arange(experiment.lmax + 1)
    data = [rec.prepare(almxfl(sky.splits, np.exp(b * (ell / ell[-1]) ** 2))) for b in (0.03, -0.03)]
    gains = [tl.agreement(one).fields[experiment.fields].gain for one in data]
    ratio = theory.phi[ell] * rec.quadratic(data[0]).response
    weights = (2 * ell + 1) * (ratio / (1 + ratio)) ** 2 / np.where(ell < 2, 1, theory.phi[ell])
    responses = [weights @ tl.sphere.spectrum(rec.quadratic(one).phi, sky.phi).numpy() for one in data]
    assert responses[0] / responses[1] > 1.02
    assert responses[0] / responses[1] == pytest.approx((gains[0] / gains[1]) ** 2, abs=0.005)


@pytest.mark.parametrize(
    ("survey", "field", "level"),
    [(small("so-t", K), "T", 22), (masked("so-t"), "T", 22), (small("s4-p", K), "P", 0.2)],
    ids=["T", "masked T", "P"],
)
def test_foregrounds_are_measured_and_not_taken_for_a_gain(survey, field, level):
    (theory, experiment), key = survey, f"foreground_{field.lower()}"
    true = experiment.replace(**{key: sources(experiment.shrink, level)})
    splits = tl.simulate(theory, true).splits
    measured, stated = judged(theory, experiment, splits), judged(theory, true, splits)
    found = measured.fields[field]
    assert found.foreground_level == pytest.approx(level, rel=0.2) and not found.miscalibrated
    assert list(measured.foregrounds) == [key] and not stated.foregrounds
    assert stated.fields[field].gain == pytest.approx(found.gain, abs=found.gain_error)
    with pytest.raises(tl.InputError, match=f"`{key}` must be plain C_l"):
        judged(theory, experiment.replace(**{key: sources(experiment.shrink, 20 * level)}), splits)


def test_other_cosmologies_and_unknown_noise_pass():
    theory, experiment = small("so-tp", K)
    tilt = 1 + 0.03 * (np.arange(theory.phi.size) / (experiment.lmax / 2) - 1).clip(max=1)
    other = replace(
        theory, unlensed={pair: tilt * cl for pair, cl in theory.unlensed.items()}, phi=1.2 * theory.phi
    )
    splits = tl.simulate(other, experiment.replace(knee_t=100, knee_p=30, noise_t=9.0 * K)).splits
    for count in (4, 2):
        found = judged(theory, experiment, splits[:count])
        assert not found.foregrounds and not any(one.miscalibrated for one in found.fields.values())
    assert not judged(theory, experiment, tl.simulate(other, experiment, 1).splits).fields["T"].miscalibrated


@pytest.mark.parametrize("preset", ["so-t", "s4-p"])
def test_what_no_gain_or_foreground_explains_is_refused(preset):
    theory, experiment = small(preset, K)
    splits, other = (tl.simulate(theory, experiment, seed=seed).splits for seed in (0, 1))
    noiseless = tl.simulate(theory, experiment.replace(noise_t=1e-3)).splits
    for wrong, cause in (
        (torch.cat([splits[:2], other[2:3], splits[3:]]), "split 2 shares .* another sky"),
        (torch.stack([splits[0], other[1]]), "no common sky"),
        (splits - noiseless, "no common sky"),
        (1.4 * splits, r"share (1.9|2) times the power"),
    ):
        with pytest.raises(tl.InputError, match=cause):
            judged(theory, experiment, wrong)
    with pytest.raises(tl.InputError, match="beam is probably too wide"):
        judged(theory, experiment.replace(beam_fwhm=2 * experiment.beam_fwhm), splits)


def test_polarisation_of_the_wrong_sign_is_refused():
    theory, experiment = small("so-tp", K)
    with pytest.raises(tl.InputError, match=r"TE spectrum is -"):
        judged(
            theory, experiment, tl.simulate(theory, experiment).splits * torch.tensor([1, -1, -1])[:, None]
        )


def test_bright_sources_are_refused_unless_the_estimator_is_blind_to_them():
    theory, experiment = masked("so-t")
    splits, places = tl.simulate(theory, experiment).splits, np.flatnonzero(experiment.mask)[[5000, 15000]]
    splits[0, :, places] += 2000
    judged(theory, experiment, splits)  # in one split they are noise
    splits[1:, :, places] += 2000
    with pytest.raises(tl.InputError, match="Mask or subtract bright sources"):
        judged(theory, experiment, splits)
    judged(theory, experiment, splits, harden="sources")


@pytest.mark.parametrize(
    "survey",
    [
        small("s4-p", K, mask=cap(tl.Healpix(128), 0.4), filter="isotropic", pixel_window=True),
        small("so-tp", K, split_weights=(20, 1, 1, 0.2)),
        small("so-tp", K, lmax_t=60, lmin_e=70, lmin_b=70),
        small("so-tp", 1, lmin=2, lmax=30),
    ],
    ids=["hard mask", "unequal splits", "disjoint ranges", "no peaks"],
)
def test_unusual_surveys_pass(survey):
    found = judged(*survey, tl.simulate(*survey, seed=1).splits)
    assert not found.foregrounds and not found.gains


@pytest.mark.parametrize("k", [16, 25, 40])
def test_real_maps_are_not_taken_for_a_small_sky_with_foregrounds(k):
    theory, experiment = small("so-t", k)
    real = tl.Experiment.preset("so-t", lmin=2, lmax=experiment.lmax)
    for seed in range(3):
        with pytest.raises(tl.InputError, match="`shrink`"):
            judged(theory, experiment, tl.simulate(tl.Theory.planck2018(), real, seed=seed).splits)
