"""The estimators on maps: every grid, masks, red noise, ranges and stripes."""

import healpy as hp
import numpy as np
import pytest
import torch

import torchlens as tl
from skies import apart, cap, car, correlation, small
from torchlens.model.random import white_alm
from torchlens.sphere import almxfl, get_engine

GRIDS = {"healpix": tl.Healpix(32), "fejer": car(2.0), "clenshaw-curtis": car(2.0, "cc")}
CPU = get_engine("cpu")


@pytest.mark.parametrize(
    ("grid", "changes"),
    [(grid, {"fields": fields}) for grid in GRIDS for fields in "TP"]
    + [("fejer", {"knee_t": 20.0, "knee_p": 10.0, "lmin_b": 9, "lmax_t": 30})],
)
def test_even_weights_give_the_harmonic_filter(grid, changes):
    """In double precision: in single, rounding in the T modes below lmin moves any gradient by 2e-3."""
    pixels = GRIDS[grid]
    theory, experiment = small("so-tp", 80, lmin=5, pixel_window=False, **changes)
    sky, maps = (
        tl.simulate(theory, experiment, 2, pixels=where, precision="double") for where in (None, pixels)
    )
    area = np.broadcast_to(pixels.area, pixels.shape)
    ivar = pixels.wrap(np.multiply.outer(1 / experiment.white_power(), area))
    harmonic, pixel = (
        tl.Reconstructor(theory, one, precision="double")
        for one in (experiment, experiment.replace(ivar=ivar))
    )
    limit = 1e-2 if grid == "healpix" else 1e-4
    assert apart(pixel.gradient(maps.splits, sky.phi), harmonic.gradient(sky.splits, sky.phi)) < limit
    expected, found = harmonic.quadratic(sky.splits), pixel.quadratic(maps.splits)
    assert found.mean_field is None and apart(found.phi, expected.phi) < 1e-2
    assert apart(harmonic.quadratic(maps.splits).phi, expected.phi) < 1e-4


@pytest.mark.parametrize("grid", ["healpix", "fejer"])
@pytest.mark.parametrize("route", ["isotropic", "pixel"])
def test_the_pixel_window_is_modelled(grid, route):
    pixels = GRIDS[grid]
    theory, experiment = small("s4-p", 100, noise_t=1e-3, fields="TP", pixel_window=True)
    sky, maps = (tl.simulate(theory, experiment, 1, pixels=where) for where in (None, pixels))
    mask = {"mask": pixels.wrap(np.ones(pixels.shape))} if route == "pixel" else {}
    rec = tl.Reconstructor(theory, experiment.replace(noise_t=100.0, **mask))
    data = rec.prepare(maps.splits)
    found, model = (
        almxfl(alm, 1.0 * data.noise.used) for alm in (data.weighted, data.noise.weigh(sky.splits))
    )
    assert (found - model).norm() < 1e-4 * model.norm() and data.noise.window[:, -1].max() < 0.97


@pytest.fixture(scope="module", params=["pixel", "isotropic"])
def masked(request):
    pixels = tl.Healpix(32)
    mask = cap(pixels, 0.6)
    if request.param == "isotropic":
        mask = np.clip(2 * hp.smoothing(mask, 0.3) - 1, 0, 1)
    theory, experiment = small("act-t", 50, lmin=6, mask=mask, pixel_window=True, filter=request.param)
    sky = tl.simulate(theory, experiment, 2, device="cpu")
    rec = tl.Reconstructor(theory, experiment, device="cpu")
    return rec, sky, mask, rec.gradient(sky.splits, sky.phi)


def test_values_under_the_mask_play_no_part(masked):
    rec, sky, mask, expected = masked
    splits = sky.splits.numpy().copy()
    splits[..., mask == 0] = np.resize([np.nan, hp.UNSEEN, np.inf, 1e6], (mask == 0).sum())
    assert torch.equal(rec.gradient(splits, sky.phi), expected)


def test_modes_below_lmin_play_no_part(masked):
    """A monopole of 10 mK, the solar dipole, and ten times the sky's other modes."""
    rec, sky, _, expected = masked
    amplitudes = np.r_[3e4, 4e3, 10 * rec.theory.lensed["tt"][2:6] ** 0.5]
    alm = almxfl(white_alm(("low",), 1, 5, CPU), amplitudes)
    splits = sky.splits + tl.Healpix(32).sampler(CPU, 5, True).synthesis(alm)
    assert apart(rec.gradient(splits, sky.phi), expected) < 1e-3


def test_a_bad_pixel_in_one_split_is_masked_in_all(masked):
    rec, sky, mask, expected = masked
    splits, holes = sky.splits.clone(), np.flatnonzero(mask > 0.9)[::200]
    splits[1, 0, holes] = torch.nan
    wider = mask.copy()
    wider[holes] = 0
    found = rec.gradient(splits, sky.phi)
    other = tl.Reconstructor(rec.theory, rec.experiment.replace(mask=wider), device="cpu")
    assert apart(found, other.gradient(sky.splits, sky.phi)) < 1e-4 < apart(found, expected)


@pytest.mark.parametrize("route", ["pixel", "isotropic"])
def test_pickup_in_the_stripes_plays_no_part_on_a_car_band(route):
    pixels = car(1.5, band=[-60, 20])
    mask = pixels.wrap(np.ones(pixels.shape))
    theory, experiment = small("s4-p", 80, mask=mask, pixel_window=True, filter=route)
    splits = tl.simulate(theory, experiment, 2, device="cpu").splits
    rows, columns = (
        torch.randn(shape, generator=torch.manual_seed(0)) for shape in ((pixels.ny, 1), (pixels.nx,))
    )
    pickup = 0.3 * (rows * torch.cos(torch.arange(pixels.nx) * 2 * np.pi / pixels.nx) + columns)
    changes = []
    for stripes in ((3, 2), None):
        rec = tl.Reconstructor(theory, experiment.replace(stripes=stripes))
        # On what the filter is given, since two solves differ by their tolerance.
        dirty, clean = (rec.prepare(maps).weighted for maps in (splits + pickup, splits))
        changes.append(float((dirty - clean).norm() / clean.norm()))
    assert changes[0] < 1e-5 and changes[1] > 0.01


def test_a_band_needs_a_mask():
    theory, experiment = small("s4-p", 80, pixel_window=False)
    splits = tl.simulate(theory, experiment, 2, pixels=car(1.5, band=[-60, 20])).splits
    with pytest.raises(tl.InputError, match="only part of the sky"):
        tl.Reconstructor(theory, experiment).quadratic(splits)


@pytest.mark.parametrize(
    ("preset", "taper", "refused"), [("act-t", 0.5, False), ("act-t", 0.0, True), ("s4-p", 0.5, True)]
)
def test_the_cheap_route_needs_an_apodised_mask_for_the_map(preset, taper, refused):
    mask = np.clip((np.cos(tl.Healpix(32).angles()[0]) + 0.6) / (taper + 1e-9), 0, 1)
    theory, experiment = small(preset, 60, mask=mask, filter="isotropic", pixel_window=False)
    sky, rec = tl.simulate(theory, experiment), tl.Reconstructor(theory, experiment, map_mean_field_sims=2)
    qe = rec.quadratic(sky.splits)
    if refused:
        with pytest.raises(tl.InputError, match="filter = 'pixel'"):
            rec.iterative(sky.splits)
    else:
        assert correlation(rec.iterative(sky.splits).kappa, qe.kappa) > 0.8
