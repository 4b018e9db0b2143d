"""Band powers of masked maps and of every pair of splits, on a flat patch or on the sphere."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from torchlens.bandpowers.arrays import bin_edges, positive, real_array
from torchlens.bandpowers.labels import Labels, Names, spectrum_name
from torchlens.bandpowers.modes import ModeBins
from torchlens.errors import InputError, choose
from torchlens.model.experiment import ARCMIN
from torchlens.sphere import Engine, get_engine, spectrum
from torchlens.sphere.alm import degrees, orders
from torchlens.sphere.pixels import pixels_of
from torchlens.sphere.wigner import Angles

Maps = ArrayLike | Tensor
LARGEST_PIXEL = 1e15  # far above any sky in uK, and far below healpy's UNSEEN


class Footprint(ABC):
    """Band powers through a mask, divided by its mean square. Its coupling of modes is left in.

    Maps are `(..., components, *plane)`, or `(..., frequencies, components, *plane)` if `frequencies` names
    some. `spectra` are by default all of T and E: for one frequency TT, TE, EE.
    """

    COMPONENTS: tuple[str, ...] = ("T", "QU", "TQU")
    bins: ModeBins
    shape: tuple[int, ...]

    def __init__(
        self, components: str, frequencies: Sequence[object] | None, spectra: Names | None, engine: Engine
    ) -> None:
        self.engine = engine
        self.components = choose("components", str(components).upper().replace("I", "T"), self.COMPONENTS)
        self._kinds = self.components.replace("QU", "E")
        tags = [""] if frequencies is None else list(map(str, frequencies))
        self._core = (*(() if frequencies is None else (len(tags),)), len(self.components))
        fields = [kind + tag for kind in self._kinds for tag in tags]
        every = [spectrum_name(*pair) for pair in itertools.combinations_with_replacement(fields, 2)]
        self._labels = Labels.of(every if spectra is None else spectra)
        if unknown := [name for name in self._labels.fields if name not in fields]:
            raise InputError(f"These maps have the fields {', '.join(fields)}, and not {unknown[0]}.")
        self._pairs = tuple(
            (fields.index(self._labels.fields[a]), fields.index(self._labels.fields[b]))
            for a, b in self._labels.pairs
        )

    @property
    def spectra(self) -> tuple[str, ...]:
        return self._labels.names

    @property
    def multipoles(self) -> NDArray:
        """The mean multipole of each bin's modes."""
        return self.bins.centres

    def cross(self, splits: Maps) -> Tensor:
        """`(..., N, N, spectra, bins)` from N splits on the axis before each map's own, auto-spectra too."""
        modes = self._modes(splits)
        if modes.ndim < 3:
            raise InputError(f"Splits need an axis of their own, before the shape {self._core + self.shape}.")
        return self.bins.gram(modes.transpose(-3, -2), self._pairs)

    def power(self, maps: Maps) -> Tensor:
        """`(..., spectra, bins)` of each map by itself, as for simulations."""
        modes = self._modes(maps)
        return torch.stack([self.bins.dot(modes[..., a, :], modes[..., b, :]) for a, b in self._pairs], -2)

    def couple(self, spectra: Mapping[str, ArrayLike]) -> NDArray:
        """The expected band powers `(spectra, bins)` of maps with these C_l from l = 0, beam included.

        The keys are `tt te ee bb`, for all frequencies alike. Without `bb`, no B leaks into E.
        """
        given = {key.lower(): real_array(cl, f"The spectrum {key}", 1) for key, cl in spectra.items()}
        kinds = [
            "".join(sorted(self._labels.fields[leg][0].lower() for leg in pair))[::-1]
            for pair in self._labels.pairs
        ]
        for kind in kinds:
            if len(given.get(kind, ())) < self._top:
                raise InputError(
                    f"The model needs the spectrum {kind}, up to l = {self._top - 1} and beyond."
                )
        found = {kind: self._expected(kind, given) for kind in set(kinds)}
        return np.array([found[kind] for kind in kinds])

    def _expected(self, kind: str, given: Mapping[str, NDArray]) -> NDArray:
        if kind == "tt" or "QU" not in self.components:
            return self._coupled(given[kind], 0, 0)
        if kind == "te":
            return self._coupled(given[kind], 2, 0)
        ee, bb = given["ee"], given.get("bb", 0 * given["ee"])
        bb = np.pad(bb, (0, len(ee)))[: len(ee)]
        return (self._coupled(ee + bb, 2, 2) + self._coupled(ee - bb, 2, -2)) / 2

    def _binned(self, edges: ArrayLike, highest: float) -> NDArray:
        edges = bin_edges(edges)
        self._top = int(np.ceil(edges[-1]))
        if self._top > highest + 1:
            raise InputError(
                f"These pixels carry multipoles up to {int(highest)}, and the bins end at {edges[-1]:g}."
            )
        return edges

    def _modes(self, maps: Maps) -> Tensor:
        """The binned modes as real numbers, `(..., fields, taken)`."""
        maps = maps if isinstance(maps, Tensor) else np.asarray(maps)
        core = self._core + self.shape
        if tuple(maps.shape[-len(core) :]) != core or 0 in maps.shape:
            raise InputError(
                f"Maps of {self.components} need the shape (..., {', '.join(map(str, core))}), "
                f"not {tuple(maps.shape)}."
            )
        flat = maps.reshape(-1, len(self.components), *self.shape)
        size = (len(flat), len(self._kinds), len(self.bins.index))
        modes = torch.empty(size, dtype=self.engine.complex, device=self.engine.device)
        for part in self.engine.batches(len(flat), 32 * int(np.prod(flat.shape[1:]))):
            seen = torch.where(self._weight != 0, self._pixels(flat[part]), 0)
            if not seen.abs().max() < LARGEST_PIXEL:
                raise InputError("The maps have NaN, infinite or UNSEEN pixels where the mask is not zero.")
            modes[part] = self.bins.take(self._transform(seen * self._weight))
        modes = modes.view(*maps.shape[: -len(core)], -1, *size[1:]).transpose(-3, -2)
        return torch.view_as_real(modes.flatten(-3, -2)).flatten(-2)

    _weight: Tensor

    def _pixels(self, maps: Maps) -> Tensor:
        return self.engine.tensor(maps)

    @abstractmethod
    def _transform(self, weighted: Tensor) -> Tensor:
        """The modes `(batch, kinds, n_modes)` of T and E, whose mean square is C_l."""

    @abstractmethod
    def _coupled(self, cl: NDArray, s: int, t: int) -> NDArray:
        """The band powers of the correlation of spins s and t, through the mask."""


def _normalised(mask: Maps, ndim: int, area: NDArray | float) -> NDArray:
    values = real_array(mask, "The mask")
    if values.ndim != ndim or values.min() < -1e-6 * values.max() or not values.any():
        raise InputError(
            f"The mask must be one plane of {ndim} axes, nowhere negative and somewhere positive."
        )
    return values / np.sqrt(np.sum(area * values**2))


class FlatPatch(Footprint):
    """A periodic patch with square pixels, times the window `mask` of shape `(ny, nx)`.

    Q is positive along x, the last axis, and U along the diagonal on which x and y rise together.
    `components` may also be `E` or `TE`, for maps of E itself.
    """

    COMPONENTS = (*Footprint.COMPONENTS, "E", "TE")

    def __init__(
        self,
        mask: Maps,
        pixel_arcmin: float,
        edges: ArrayLike,
        components: str = "TQU",
        *,
        frequencies: Sequence[object] | None = None,
        spectra: Names | None = None,
        form: str = "Dl",
        device: str | torch.device | None = None,
        precision: str = "single",
    ) -> None:
        super().__init__(components, frequencies, spectra, get_engine(device, precision=precision))
        pixel = positive(pixel_arcmin, "The pixel size") * ARCMIN
        self._mask = _normalised(mask, 2, 1.0)
        self.shape, self._weight = self._mask.shape, self.engine.tensor(self._mask * pixel)
        ly, lx = (2 * np.pi * np.fft.fftfreq(size, pixel) for size in self.shape)
        self._ell, self._angle = np.hypot(ly[:, None], lx), np.arctan2(ly[:, None], lx)
        self._half = np.s_[:, : self.shape[1] // 2 + 1]
        copies = np.where(2 * np.arange(self.shape[1] // 2 + 1) % self.shape[1] == 0, 1, 2)
        edges = self._binned(edges, np.pi / pixel)
        self.bins = ModeBins(self._ell[self._half], copies, edges, form, self.engine)
        self._rotation = self.engine.tensor([turn(2 * self._angle[self._half]) for turn in (np.cos, np.sin)])

    def _transform(self, weighted: Tensor) -> Tensor:
        modes = torch.fft.rfft2(weighted)
        if "QU" in self.components:
            modes = torch.cat([modes[:, :-2], (modes[:, -2:] * self._rotation).sum(1, keepdim=True)], 1)
        return modes.flatten(2)

    @cached_property
    def _mask_correlation(self) -> NDArray:
        return np.fft.fft2(np.abs(np.fft.ifft2(self._mask)) ** 2) * self._mask.size

    def _coupled(self, cl: NDArray, s: int, t: int) -> NDArray:
        phase = np.exp(1j * (s - t) * self._angle) if s != t else 1
        power = np.interp(self._ell, np.arange(len(cl)), cl, right=0) * phase
        coupled = np.fft.ifft2(np.fft.fft2(power) * self._mask_correlation) / phase
        return self.bins.mean(coupled.real[self._half])


class MaskedSky(Footprint):
    """The curved sky through `mask`: a HEALPix array in RING order, or a CAR pixell map.

    Maps are on the mask's pixels, with Q and U in healpy's convention.
    """

    def __init__(
        self,
        mask: Maps,
        edges: ArrayLike,
        components: str = "TQU",
        *,
        frequencies: Sequence[object] | None = None,
        spectra: Names | None = None,
        form: str = "Dl",
        device: str | torch.device | None = None,
        engine: str | None = None,
        precision: str = "single",
    ) -> None:
        super().__init__(components, frequencies, spectra, get_engine(device, engine, precision))
        self.pixels = pixels = pixels_of(mask)
        edges, self.shape = self._binned(edges, pixels.lmax), pixels.shape
        self._weights = _normalised(mask, len(self.shape), pixels.area / (4 * np.pi)) * pixels.area
        lmax, cpu = max(self._top - 1, 4), torch.device("cpu")
        self._sampler = pixels.sampler(self.engine, lmax, False, self._weights != 0)
        self._weight = self._sampler.take(self._weights)
        copies = np.where(orders(lmax, cpu).numpy() == 0, 1, 2)
        self.bins = ModeBins(degrees(lmax, cpu).numpy().astype(float), copies, edges, form, self.engine)

    def _modes(self, maps: Maps) -> Tensor:
        if hasattr(maps, "wcs") and pixels_of(maps) != self.pixels:
            raise InputError(f"The maps are on {pixels_of(maps)}, but the mask is on {self.pixels}.")
        return super()._modes(maps)

    def _pixels(self, maps: Maps) -> Tensor:
        return self._sampler.take(maps)

    def _transform(self, weighted: Tensor) -> Tensor:
        legs = {"T": (weighted[:, :1], 0), "E": (weighted[:, -2:], 2)}
        return torch.stack([self._sampler.adjoint(*legs[kind])[:, 0] for kind in self._kinds], 1)

    @cached_property
    def _mask_power(self) -> NDArray:
        sampler = self.pixels.sampler(
            self.engine, min(2 * self._top, self.pixels.lmax), False, self._weights != 0
        )
        return spectrum(sampler.adjoint(self._weight[None]))[0].numpy(force=True)

    def _coupled(self, cl: NDArray, s: int, t: int) -> NDArray:
        lmax = self._sampler.lmax
        cl = cl[: self.pixels.lmax + 1]
        angles = Angles(lmax + len(cl) + len(self._mask_power))
        product = angles.correlation(cl, s, t) * angles.correlation(self._mask_power, 0, 0)
        return self.bins.mean(angles.spectrum(product, s, t, lmax)[degrees(lmax, torch.device("cpu"))])
