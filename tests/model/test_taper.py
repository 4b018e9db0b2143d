import numpy as np
import pytest
import torch

import torchlens as tl
from skies import car, small
from torchlens.model.splits import inspected

GRIDS = {"healpix": tl.Healpix(32), "car": car(2)}


def survey(preset, pixels):
    """The theory, the experiment, its taper, the height above its edge, and maps of the whole sky."""
    theory, experiment = small(preset, 60, pixel_window=False)
    theta, phi = pixels.angles()
    height = 0.8 * np.sin(theta) * np.cos(phi) + 0.6 * np.cos(theta)
    taper = np.sin(np.pi / 2 * np.clip(height / 0.3, 0, 1)) ** 2
    maps = np.asarray(tl.simulate(theory, experiment, 2, pixels=pixels, device="cpu").splits)
    return theory, experiment.replace(mask=pixels.wrap(taper)), taper, height, maps


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize(("preset", "kind"), [("act-t", "isotropic"), ("s4-p", "pixel")])
def test_tapered_maps_are_refused(grid, preset, kind):
    theory, experiment, taper, _, maps = survey(preset, GRIDS[grid])
    rec = tl.Reconstructor(theory, experiment.replace(filter=kind))
    for splits in (maps * taper, torch.from_numpy(maps * taper)):
        with pytest.raises(tl.InputError, match="Split 0 is already tapered"):
            rec.quadratic(splits)


def test_sound_maps_are_not_taken_for_tapered():
    _, experiment, taper, height, maps = survey("act-t", GRIDS["healpix"])
    noise = np.random.default_rng(0).normal(0, 300, maps.shape)
    for splits in (
        maps,
        maps * (taper > 0),
        maps + noise / np.sqrt(taper + 1e-3),  # shallow at the edge
        maps + noise * np.where(taper < 1, 1, 10),  # deep at the edge
        maps + 3e5 * taper,  # a large-scale mode that happens to follow the taper
        np.where(taper < 0.5, 100 + 1e-3 * height, maps),  # inpainted
    ):
        assert len(inspected(splits, experiment)[0]) == 2
