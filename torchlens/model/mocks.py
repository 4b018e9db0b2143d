"""Simulations that stand in for one data set, and the noise power that its splits show."""

from copy import copy
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchlens.model.noise import Noise
from torchlens.model.random import Key
from torchlens.model.simulation import Simulator
from torchlens.model.splits import Data
from torchlens.model.theory import Theory
from torchlens.sphere import resize, spectrum

# The noise is measured in bands of at least this many modes (2% in power) and this width over l.
BAND_MODES, BAND_WIDTH = 5000, 0.1
# At low l, where 1/f noise is steep, an octave with this many modes makes a band too.
OCTAVE_MODES = 300
MODEL_DRAWS = 16


class Mocks:
    """Skies as `N^-1 d`, through the data's own pixels, mask and common beam."""

    def __init__(self, theory: Theory, noise: Noise, colour: NDArray | None = None) -> None:
        self.noise = noise
        self.simulator = Simulator(theory, noise.experiment, noise.engine, noise.pixels, colour)
        self.lmax, self._colour = self.simulator.lmax, colour
        self._beam = noise.experiment.common_beam(self.lmax)

    def recoloured(self, gain: NDArray) -> Self:
        """With the noise power times `gain`, `(components, lmax + 1)`."""
        other, colour = copy(self), gain if self._colour is None else gain * self._colour
        Mocks.__init__(other, self.simulator.theory, self.noise, colour)
        return other

    def unrepeated(self) -> Self:
        """Of whole skies, which are the same under every mask, rather than of ones that repeat."""
        other, old = copy(self), self.simulator
        engine = old.engine.on(old.engine.patch.unrepeated)
        other.simulator = Simulator(old.theory, old.experiment, engine, old.pixels, self._colour)
        return other

    def observed(self, sky: Tensor, key: Key, noise: float) -> Tensor:
        """A batch of one, with `noise` times the co-add's noise power."""
        sky = resize(sky, self.lmax)
        return self.noise.reduce(self.simulator.observe(sky, key, self._beam, noise))[None]

    def splits(self, sky: Tensor, key: Key, weights: NDArray) -> Tensor:
        return torch.cat([self.observed(sky, (*key, index), 1 / w) for index, w in enumerate(weights)])


def noise_colour(theory: Theory, data: Data) -> NDArray:
    """The noise power in the differences of the splits over the model's, smooth in l: `(c, lmax + 1)`."""
    noise, ell = data.noise, np.arange(data.noise.lmax + 1)
    mocks, empty = Mocks(theory, noise), noise.engine.zeros((1, len(noise.components)), 2)
    # Simulated, so that the mask and the pixels couple multipoles just as they do in the data.
    draws = (spectrum(mocks.observed(empty, ("model noise", i), 1.0)[0]) for i in range(MODEL_DRAWS))
    model = torch.stack(list(draws)).mean(0).cpu().numpy()
    modes = (2 * ell + 1) * data.sky_fraction * (data.n_splits - 1)
    rows, log_l = [], np.log(np.maximum(ell, 1))
    rough = noise.expected_power(np.zeros(1), 1.0)
    for used, measured, expected, level in zip(noise.used, data.difference_power, model, rough, strict=True):
        # A smooth divisor, since one of a few noisy modes would bias the ratio.
        smooth = level[used] / modes[used]
        starts = _bands(ell[used], modes[used])
        sums = [np.add.reduceat(values[used] / smooth, starts) for values in (measured, expected)]
        centres = np.add.reduceat((log_l * modes)[used], starts) / np.add.reduceat(modes[used], starts)
        rows.append(np.exp(np.interp(log_l, centres, np.log(sums[0] / sums[1]))))
    return np.array(rows)


def _bands(ell: NDArray, modes: NDArray) -> list[int]:
    starts, total = [0], np.cumsum(modes) - modes
    for index in range(len(ell)):
        width = ell[index] / ell[starts[-1]]
        count = min(total[index] - total[starts[-1]], total[-1] - total[index])
        if width >= 1 + BAND_WIDTH and count >= (OCTAVE_MODES if width >= 2 else BAND_MODES):
            starts.append(index)
    return starts
