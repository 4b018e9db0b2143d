"""The longitude stage: each ring's Fourier modes to its pixels, and the adjoint."""

import math

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from torchlens_kernels.launch import kernel, launch, ranks, tile, upload
from torchlens_kernels.recurrence import padded_rings, signed_orders
from torchlens_kernels.separable import Separable, Sparse

MIRROR_TOLERANCE = 4e-15  # radians: a few roundings of pi
MAX_SHARED_SHAPES = 16
MAX_FOLDS = 4


def fast_length(minimum: float) -> int:
    """The next length with no prime factor above 5."""
    odd = [3**i * 5**j for i in range(10) for j in range(7)]
    return min(n << (math.ceil(minimum / n) - 1).bit_length() for n in odd)


def mirror_pairs(theta: np.ndarray, dtype: torch.dtype) -> tuple[np.ndarray, np.ndarray]:
    """The northern colatitudes that serve these rings, falling, and each ring's column in the modes."""
    south = theta > np.pi / 2
    folded = np.abs(np.where(south, np.pi - theta, theta))
    order = np.argsort(-folded)
    level = np.empty_like(order)
    level[order] = np.cumsum(np.diff(folded[order], prepend=np.pi) < -MIRROR_TOLERANCE)
    # A repeated ring takes a column of its own, so that no two rings write to one.
    _, first, pair = np.unique(level * theta.size + ranks(2 * level + south), True, True)
    return folded[first], pair + south * padded_rings(first.size, dtype)


@kernel
def _copy_pixels(
    maps: tl.tensor,
    lines: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    weights: tl.tensor,
    n_rings: tl.int32,
    width: tl.int32,
    npix: tl.int32,
    PLANES: tl.constexpr,
    ADJOINT: tl.constexpr,
    RINGS: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    """Complex lines to the weighted real planes of their rings, or back with zeros to fill the lines."""
    across = (width + PIXELS - 1) // PIXELS
    ring = tl.program_id(0) // across * RINGS + tl.arange(0, RINGS)[:, None]
    pixel = tl.program_id(0) % across * PIXELS + tl.arange(0, PIXELS)[None, :]
    item = tl.program_id(1).to(tl.int64)
    exists = ring < n_rings
    on_ring = pixel < tl.load(lengths + ring, exists, 0)
    weight = tl.load(weights + ring, exists, 0)
    maps += item * PLANES * npix + tl.load(starts + ring, exists, 0) + pixel
    lines += 2 * ((item * n_rings + ring) * width + pixel)[:, :, None] + tl.arange(0, 2)[None, None, :]
    if ADJOINT:
        re, im = tl.load(maps, on_ring, 0), tl.load(maps + npix, on_ring & (PLANES == 2), 0)
        tl.store(lines, tl.join(weight * re, weight * im), (exists & (pixel < width))[:, :, None])
    else:
        re, im = tl.split(tl.load(lines, on_ring[:, :, None], 0))
        tl.store(maps, weight * re, on_ring)
        if PLANES == 2:
            tl.store(maps + npix, weight * im, on_ring)


class Shared:
    """Rings of one length and one phi0: fold the orders into that length, then one batched FFT."""

    def __init__(
        self, m: np.ndarray, reach: int, slots: np.ndarray, n_slots: int, nphi: int, phi0: float, like: Tensor
    ) -> None:
        self.width = nphi
        kept = np.flatnonzero(abs(m) <= reach)
        rings = Sparse(np.arange(slots.size), slots, np.ones(slots.size))
        orders = Sparse(m[kept] % nphi, kept, np.exp(1j * m[kept] * phi0))
        self.fold = Separable([(rings, orders)], (m.size, n_slots), (slots.size, nphi), like, transposed=True)
        self.unfold = self.fold.adjoint(slots)

    def synthesis(self, modes: Tensor) -> Tensor:
        return torch.fft.ifft(self.fold(modes), norm="forward")

    def adjoint(self, lines: Tensor, modes: Tensor) -> None:
        self.unfold(torch.fft.fft(lines), modes)


def _phase(angle: Tensor) -> Tensor:
    return torch.complex(angle.cos(), angle.sin())


class Chirped:
    """Rings of any lengths, by Bluestein's convolution: `2 m j = m^2 + j^2 - (j - m)^2`."""

    def __init__(
        self,
        m: np.ndarray,
        reach: int,
        slots: np.ndarray,
        n_slots: int,
        nphi: np.ndarray,
        phi0: np.ndarray,
        like: Tensor,
    ) -> None:
        kept = np.flatnonzero(abs(m) <= reach)
        low, high = int(m[kept].min()), int(m[kept].max())
        self.width, self.span = int(nphi.max()), high - low + 1
        length = fast_length(self.width + self.span - 1)
        rings = Sparse(np.arange(slots.size), slots, np.ones(slots.size))
        orders = Sparse(m[kept] - low, kept, np.ones(kept.size))
        self.pick = Separable([(rings, orders)], (m.size, n_slots), (slots.size, length), like, True)
        self.put = self.pick.adjoint(slots)

        n = upload(nphi, like.device, torch.int64)[:, None]
        offset = upload(phi0, like.device, torch.float64)[:, None]

        def angle(k: Tensor) -> Tensor:
            return (k * k % (2 * n)).double() * math.pi / n

        index = torch.arange(length, device=like.device)
        order = index[: self.span] + low
        lag = torch.where(index < self.width, index, index - length) - low
        self.before = _phase(angle(order) + order * offset).to(like.dtype)
        self.filter = torch.fft.fft(_phase(-angle(lag)), norm="forward").to(like.dtype)
        self.after = _phase(angle(index[: self.width])).to(like.dtype)

    def synthesis(self, modes: Tensor) -> Tensor:
        lines = self.pick(modes)
        lines[..., : self.span] *= self.before
        lines = torch.fft.fft(lines).mul_(self.filter)
        return torch.fft.ifft(lines, norm="forward")[..., : self.width] * self.after

    def adjoint(self, lines: Tensor, modes: Tensor) -> None:
        lines = torch.fft.fft(lines.mul_(self.after.conj()), self.filter.shape[1]).mul_(self.filter.conj())
        lines = torch.fft.ifft(lines, norm="forward")
        lines[..., : self.span] *= self.before.conj()
        self.put(lines, modes)


class Bundle:
    """Rings that go through their FFTs together, and where their pixels lie in a map."""

    def __init__(
        self,
        fourier: Shared | Chirped,
        starts: np.ndarray,
        nphi: np.ndarray,
        weights: np.ndarray,
        like: Tensor,
    ) -> None:
        self.fourier = fourier
        self.starts = upload(starts, like.device, torch.int64)
        self.lengths = upload(nphi, like.device, torch.int32)
        self.weights = upload(np.stack([np.ones(nphi.size), weights]), like.device, like.dtype.to_real())

    def copy(self, maps: Tensor, lines: Tensor, weighted: bool, adjoint: bool) -> Tensor:
        batch, n_rings, width = lines.shape
        rings, pixels = tile((1, 512), [min(256, triton.next_power_of_2(n)) for n in (n_rings, width)])
        launch(
            _copy_pixels,
            (triton.cdiv(n_rings, rings) * triton.cdiv(width, pixels), batch),
            *(maps, lines, self.starts, self.lengths, self.weights[int(weighted)]),
            *(n_rings, width, maps.shape[2]),
            PLANES=maps.shape[1],
            ADJOINT=adjoint,
            RINGS=rings,
            PIXELS=pixels,
        )
        return lines


class Rings:
    """All rings of a grid, in a few bundles. One serves every spin above 0.

    The sky has every order that is a multiple of `repeats`, and the pixels cover 1 / `wedges` of each ring.
    """

    def __init__(
        self,
        theta: np.ndarray,
        nphi: np.ndarray,
        phi0: np.ndarray,
        weights: np.ndarray,
        lmax: int,
        scalar: bool,
        like: Tensor,
        repeats: int = 1,
        wedges: int = 1,
    ) -> None:
        north, slots = mirror_pairs(theta, like.dtype.to_real())
        m, phi0 = signed_orders(np.arange(0, lmax + 1, repeats) // wedges, not scalar), phi0 * wedges
        self.shape = m.size, 2 * padded_rings(north.size, like.dtype.to_real())
        self.dtype, self.bundles = like.dtype, []
        # Past the turning point the harmonics decay over l^(1/3) orders: here to below 1e-16.
        reach = np.minimum(lmax * np.sin(theta) + 12 * lmax ** (1 / 3) + 16, lmax).astype(int) // wedges
        _, kind, counts = np.unique(np.stack([nphi, phi0]), axis=1, return_inverse=True, return_counts=True)
        common = counts > (0 if counts.size <= MAX_SHARED_SHAPES else theta.size / (4 * MAX_SHARED_SHAPES))
        shared = common[kind.ravel()] & (2 * reach < MAX_FOLDS * nphi)
        # The other rings are bundled by the length of their convolution, in steps of sqrt(2).
        bundle = np.where(shared, kind.ravel(), -np.ceil(2 * np.log2(np.maximum(nphi + 2 * reach, 1024))))
        starts = np.cumsum(nphi) - nphi
        for key in np.unique(bundle):
            at = np.flatnonzero(bundle == key)
            modes = m, int(reach[at].max()), slots[at], self.shape[1]
            fourier = (
                Shared(*modes, int(nphi[at[0]]), phi0[at[0]], like)
                if key >= 0
                else Chirped(*modes, nphi[at], phi0[at], like)
            )
            self.bundles.append(Bundle(fourier, starts[at], nphi[at], weights[at], like))

    def synthesis(self, modes: Tensor, maps: Tensor, weighted: bool) -> None:
        for bundle in self.bundles:
            bundle.copy(maps, bundle.fourier.synthesis(modes).contiguous(), weighted, adjoint=False)

    def adjoint(self, maps: Tensor, weighted: bool) -> Tensor:
        modes = maps.new_zeros(len(maps), *self.shape, dtype=self.dtype)
        for bundle in self.bundles:
            lines = modes.new_empty(len(maps), len(bundle.starts), bundle.fourier.width)
            bundle.fourier.adjoint(bundle.copy(maps, lines, weighted, adjoint=True), modes)
        return modes
