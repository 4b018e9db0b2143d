"""The simulated surveys of Balkenhol & Reichardt (2022): T and E on a flat, tapered patch.

A window that is even in x and in y mixes the real coefficients of the `cas(kx x) cas(ky y)` basis by a real
convolution. So T and E are the real and imaginary parts of one complex array, on a grid that holds only
the modes near the bins.
"""

import itertools
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.signal.windows import tukey
from torch import Tensor

from torchlens.bandpowers.covariance import from_blocks, split_moments, wick
from torchlens.bandpowers.labels import Labels
from torchlens.bandpowers.modes import ModeBins
from torchlens.errors import InputError
from torchlens.model.experiment import ARCMIN
from torchlens.sphere import get_engine

LABELS = Labels.of("TT,TE,EE")
PIXELS, PIXEL_ARCMIN, TAPER = 512, 2.0, 0.15
EDGES = tuple(range(300, 3501, 50))
KNEES = {"TT": (1000.0, -3.5), "EE": (700.0, -1.4)}
# The window moves 1e-5 of a mode's power further than this many modes along an axis, and as little
# further than half as many along both.
SPREAD = 20


def noise_power(multipoles: NDArray, spectrum: str, knee: tuple[float, float] | None) -> NDArray:
    """Eq. 5 for TT or EE, at a depth of 1 uK arcmin in temperature."""
    white = np.full(np.shape(multipoles), ARCMIN**2 * (1 if spectrum == "TT" else 2))
    return white if knee is None else white * (1 + (np.maximum(multipoles, 1) / knee[0]) ** knee[1])


def taper() -> NDArray:
    """The window along one axis, of mean square 1."""
    window = tukey(PIXELS, TAPER, sym=False)
    return window / np.sqrt(np.mean(window**2))


class Survey:
    """Surveys of a sky with the `lensed` spectra. Draws depend on the seed, and not on the device."""

    def __init__(
        self, lensed: Mapping[str, NDArray], edges: Sequence[float] = EDGES, device: str | None = None
    ) -> None:
        self.engine = engine = get_engine(device)
        step = 2 * np.pi / (PIXELS * PIXEL_ARCMIN * ARCMIN)
        self.size = 64 * int(np.ceil((edges[-1] / step + SPREAD) / 32))
        if self.size > PIXELS:
            raise InputError(f"The patch carries multipoles only up to {step * (PIXELS / 2 - SPREAD):.0f}.")
        k = np.fft.fftfreq(self.size, 1 / self.size).round().astype(int)
        multipoles = step * np.hypot(k[:, None], k)
        self.bins = ModeBins(multipoles, np.ones(1), np.array(edges, float), "Dl", engine)
        self._kernel = np.fft.fft(taper()).real[k] / PIXELS
        window = np.fft.fft(self._kernel).real
        self._window = engine.tensor(np.outer(window, window)[..., None].repeat(2, -1))
        signal = [np.interp(multipoles, range(len(lensed["tt"])), lensed[s.lower()]) for s in LABELS.names]
        noise = [noise_power(multipoles, name, knee) for name, knee in KNEES.items()]
        self._powers = np.stack([*signal, *noise]) * (multipoles > 0)

    def simulations(self, count: int, random: np.random.Generator) -> Tensor:
        """The band powers `(count, 3, bins)` of skies without noise."""
        powers = []
        for part in self._batches(count):
            t, e = self._observed(len(part), self._roots[0], random)
            powers.append(torch.stack([self.bins.dot(*legs) for legs in ((t, t), (t, e), (e, e))], 1))
        return torch.cat(powers)

    def products(self, n_splits: int, random: np.random.Generator) -> Tensor:
        """The band powers of every pair among one sky and `n_splits` maps of noise at 1 uK arcmin."""
        sky = self._observed(1, self._roots[0], random)
        maps = sky.new_empty(2, n_splits + 1, sky.shape[-1])
        maps[:, :1] = sky
        for part in self._batches(n_splits):
            maps[:, part.start + 1 : part.stop + 1] = self._observed(len(part), self._roots[1], random)
        return self.bins.gram(maps, LABELS.pairs)

    @staticmethod
    def cross(products: Tensor, n_splits: int, depth: float) -> Tensor:
        """The cross band powers `(N, N, 3, bins)` of splits whose co-add has this depth in uK arcmin."""
        level, splits = depth * n_splits**0.5, slice(1, n_splits + 1)
        mixed = products[:1, splits] + products[splits, :1]
        return products[0, 0] + level * mixed + level**2 * products[splits, splits]

    def run(
        self, seed: Sequence[int], cases: Sequence[tuple[int, float]], n_simulations: int
    ) -> dict[str, NDArray]:
        """One survey: its simulations' mean and covariance, and `split_moments` for each (splits, depth).

        All cases share the sky and the draws of noise.
        """
        sky, simulated = (np.random.Generator(np.random.SFC64([*seed, stream])) for stream in range(2))
        simulations = self.simulations(n_simulations, simulated)
        products = self.products(max(n for n, _ in cases), sky)
        moments = zip(*(split_moments(self.cross(products, *case)) for case in cases), strict=True)
        found = dict(zip(("band_powers", "noise", "noise_variance"), map(torch.stack, moments), strict=True))
        found |= {"signal": simulations.mean(0), "sample_variance": simulations.flatten(1).T.cov()}
        return {name: values.numpy(force=True) for name, values in found.items()}

    def couplings(self) -> NDArray:
        """`sum w_k w_k' S^i_kk' S^j_kk'` over the modes of two bins: `(5, 5, bins, bins)`.

        S is the covariance of windowed modes for TT, TE, EE and the unit noise of T and of E, and w
        their weight. This takes the place of `C^i C^j / modes` in Eq. 2, and makes it exact.
        """
        bins, n, device = self.bins, len(self.bins.modes), self.engine.device
        used = bins.weights > 0
        weight, bin_of = np.zeros(self.size**2), np.zeros(self.size**2, int)
        weight[bins.index[used]] = bins.weights[used]
        bin_of[bins.index[used]] = np.arange(n).repeat(np.diff(bins.starts))[used]
        weights, labels = (torch.as_tensor(x, device=device).view(self.size, -1) for x in (weight, bin_of))
        index = torch.as_tensor(bins.index[used], device=device)
        pairs = np.stack([self._kernel * np.roll(self._kernel, -offset) for offset in range(SPREAD + 1)])
        kernels = torch.fft.fft(torch.as_tensor(pairs, device=device))
        powers = torch.fft.rfft2(torch.as_tensor(self._powers, device=device))
        total = weights.new_zeros(n * n, 25)
        for dy, dx in itertools.combinations_with_replacement(range(SPREAD + 1), 2):
            if dy > SPREAD // 2:
                break
            kernel = kernels[dy, :, None] * kernels[dx, : powers.shape[-1]]
            s = torch.fft.irfft2(powers * kernel).flatten(1)[:, index].T
            mirrors = 1 if dx == 0 else 4 if dy in (0, dx) else 8  # offsets that the square's symmetry gives
            both = (mirrors * weights * weights.roll((-dy, -dx), (0, 1))).flatten()[index]
            cell = (n * labels + labels.roll((-dy, -dx), (0, 1))).flatten()[index]
            total.index_add_(0, cell, ((both[:, None] * s)[:, :, None] * s[:, None]).flatten(1))
        return total.T.reshape(5, 5, n, n).numpy(force=True)

    @cached_property
    def _roots(self) -> tuple[Tensor, Tensor]:
        """The lower Cholesky factors, as (TT, ET, EE), of the signal and of the noise."""
        tt, te, ee, noise_t, noise_e = self._powers
        slope = te / np.sqrt(np.where(tt > 0, tt, 1))
        signal = np.stack([np.sqrt(tt), slope, np.sqrt(np.maximum(ee - slope**2, 0))])
        return self.engine.tensor(signal), self.engine.tensor(np.sqrt([noise_t, 0 * te, noise_e]))

    def _batches(self, count: int) -> list[range]:
        return [range(count)[part] for part in self.engine.batches(count, 64 * self.size**2)]

    def _observed(self, count: int, roots: Tensor, random: np.random.Generator) -> Tensor:
        """The binned modes `(2, count, taken)` of T and E through the window."""
        bits = random.bit_generator.random_raw(count * self.size**2).view(np.int32)
        uniform = torch.as_tensor(bits, device=self.engine.device).view(count, 2, self.size, -1).float()
        # Box and Muller's method: torch's and NumPy's own draws take longer than all the rest.
        radius = uniform[:, 0].abs_().add_(0.5).mul_(2.0**-31).log_().mul_(-2).sqrt_()
        angle = uniform[:, 1].mul_(np.pi * 2.0**-31)
        first, second = angle.cos().mul_(radius), angle.sin_().mul_(radius)
        second.mul_(roots[2]).addcmul_(first, roots[1])
        maps = torch.fft.ifft2(torch.complex(first.mul_(roots[0]), second))
        torch.view_as_real(maps).mul_(self._window)
        modes = self.bins.take(torch.fft.fft2(maps).flatten(1))
        return torch.stack([modes.real, modes.imag])


def exact_covariance(couplings: NDArray, n_splits: int, depth: float) -> NDArray:
    """The true covariance of a survey's band powers, from `Survey.couplings`."""
    tt, te, ee, noise_t, noise_e = np.eye(5)
    signal, noise = (
        np.array([[tt, te], [te, ee]]),
        depth**2 * np.array([[noise_t, 0 * te], [0 * te, noise_e]]),
    )

    def product(first: NDArray, second: NDArray) -> NDArray:
        return np.tensordot(first[..., None] * second[..., None, :], couplings, 2)

    covariance = from_blocks(wick(signal, noise, LABELS, n_splits, product))
    return (covariance + covariance.T) / 2
