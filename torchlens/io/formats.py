"""HEALPix tables, CAR images, alm tables and .npy arrays, each seen as a list of named planes."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from torchlens.errors import InputError, choose
from torchlens.io.columns import components
from torchlens.io.conventions import settle
from torchlens.io.files import PathLike, open_fits, reading, release
from torchlens.sphere.alm import lmax_of, n_alm, resize
from torchlens.sphere.pixels import Car, Healpix, Pixels, pixels_of

CHUNK = 2**20  # values cleaned at a time, so that a read needs little memory besides its result
# Nothing measured is this large, but UNSEEN is, also after a change of sign or of units.
UNSEEN_ABOVE = 1e20


class Contents(ABC):
    """An open file. `pixels` is None for alm, which have `lmax` instead."""

    header: dict[str, Any]
    planes: Any  # as the file stores them
    names: list[str]
    units: list[str | None]
    double: list[bool]
    pixels: Pixels | None = None
    lmax = 0
    note = ""
    headers: Sequence[dict[str, Any]] = ()  # of each plane, if they are from several HDUs

    def narrow(self, planes: Sequence[int]) -> None:
        """Make `header` and `lmax` those of the planes in use."""
        if self.headers:
            self.header = self.headers[planes[-1]]

    def has_layout_of(self, other: Any) -> bool:
        """Whether the stored planes of both can be read alike."""
        return type(other) is type(self) and other.pixels == self.pixels

    @abstractmethod
    def read(self, planes: Sequence[int], out: NDArray) -> None:
        """Fill `out[i]` with a plane: maps in RING order with NaN for bad pixels, alm cut to its size."""

    def cleaned(self, raw: NDArray) -> NDArray:
        values = raw.astype(np.result_type(raw.dtype, np.float32), order="C")
        bad = ~(np.abs(values) < UNSEEN_ABOVE)
        sentinel = self.header.get("BAD_DATA")
        if isinstance(sentinel, int | float) and abs(sentinel) < UNSEEN_ABOVE:
            bad |= np.isclose(values, sentinel, rtol=1e-6, atol=0)
        values[bad] = np.nan
        return values

    def _copy(self, plane: NDArray, out: NDArray) -> None:
        for rows in chunks(plane):
            out[rows] = self.cleaned(plane[rows])


def chunks(array: NDArray) -> Iterator[slice]:
    """Slices of the first axis with about CHUNK values each."""
    step = max(1, CHUNK // math.prod(array.shape[1:]))
    return (slice(start, start + step) for start in range(0, len(array), step))


def _is_double(array: NDArray) -> bool:
    return array.dtype.kind in "fc" and array.real.dtype.itemsize > 4


def _parse_ordering(text: str) -> str:
    return choose("ordering", "nested" if text.lower() == "nest" else text, ("ring", "nested"))


def _check_nested(pixels: Healpix) -> None:
    if pixels.nside.bit_count() != 1:
        raise InputError(f"NESTED order needs a power of two for nside, not {pixels.nside}.")


class HealpixTable(Contents):
    pixels: Healpix

    def __init__(self, hdu: Any, header: dict[str, Any], ordering: str | None) -> None:
        self.header, names = header, hdu.columns.names
        order = settle("ORDERING", header.get("ORDERING"), "`[data] ordering`", ordering, _parse_ordering)
        if order is None:
            raise InputError(
                'The header has no ORDERING. State it with `[data] ordering`: "ring" or "nested".'
            )
        self.nested, self.note = order == "nested", order.upper()
        first = int(str(header.get("INDXSCHM")).upper() == "EXPLICIT" or names[0].upper() == "PIXEL")
        self.planes = [hdu.data.field(index) for index in range(first, len(names))]
        self.index = hdu.data.field(0) if first else None
        release(hdu)
        self.names, self.units = (
            names[first:],
            [unit or header.get("BUNIT") for unit in hdu.columns.units[first:]],
        )
        self.double = [_is_double(column) for column in self.planes]
        if self.index is not None and "NSIDE" not in header:
            raise InputError("A partial-sky map needs NSIDE in its header.")
        size = self.planes[0].size
        self.pixels = Healpix(int(header.get("NSIDE", max(1, math.isqrt(size // 12)))))
        if self.index is not None:
            self.note += f", {size / self.pixels.shape[0]:.1%} of the sky listed"
        elif size != self.pixels.shape[0]:
            raise InputError(f"There are {size} pixels and no index column, which is not {self.pixels}.")
        if self.nested:
            _check_nested(self.pixels)

    def has_layout_of(self, other: Any) -> bool:
        return (
            super().has_layout_of(other)
            and (other.nested, other.planes[0].shape) == (self.nested, self.planes[0].shape)
            and np.array_equal(other.index, self.index)  # type: ignore[arg-type]
        )

    def read(self, planes: Sequence[int], out: NDArray) -> None:
        from healpy import nest2ring

        columns = [self.planes[plane] for plane in planes]
        if self.index is not None:
            self._check_index(self.index)
            out[...] = np.nan
        width = math.prod(columns[0].shape[1:])
        for rows in chunks(columns[0]):
            where: Any = slice(rows.start * width, min(rows.stop, len(columns[0])) * width)
            if self.index is not None:
                where = self.index[rows].ravel().astype(np.int64)
            if self.nested:
                where = nest2ring(self.pixels.nside, np.r_[where])
            for column, plane in zip(columns, out, strict=True):
                plane[where] = self.cleaned(column[rows]).ravel()

    def _check_index(self, index: NDArray) -> None:
        listed = np.zeros(self.pixels.shape, bool)
        if index.size and (index.dtype.kind not in "iu" or index.min() < 0 or index.max() >= listed.size):
            raise InputError(f"The index column does not hold pixel numbers of {self.pixels}.")
        listed[index] = True
        if np.count_nonzero(listed) != index.size:
            raise InputError("The index column lists a pixel twice.")


class CarImage(Contents):
    def __init__(self, hdu: Any, header: dict[str, Any]) -> None:
        from astropy.wcs import WCS

        wcs, data = WCS(hdu.header, naxis=2), hdu.data
        if wcs.wcs.lat == 0:
            wcs, data = wcs.swapaxes(0, 1), data.swapaxes(-1, -2)
        self.header, self.pixels = header, Car(data.shape, wcs)
        indices = list(np.ndindex(data.shape[:-2]))
        self.planes = [data[index] for index in indices]
        self.units, self.double = [header.get("BUNIT")] * len(indices), [_is_double(data)] * len(indices)
        self.names = [self._name(index, data.shape[:-2]) for index in indices]

    def _name(self, index: tuple[int, ...], shape: tuple[int, ...]) -> str:
        """Several stacks of planes get names that are no component's, so that the user must choose."""
        if math.prod(shape) > max(shape, default=1) or (math.prod(shape) > 3 and not has_stokes(self.header)):
            return f"plane {','.join(map(str, index))}"
        for axis, position in enumerate(reversed(index), 3):
            if self.header.get(f"CTYPE{axis}") == "STOKES":
                value, step, at = (self.header.get(f"{key}{axis}", 1) for key in ("CRVAL", "CDELT", "CRPIX"))
                return {1: "I", 2: "Q", 3: "U"}.get(round(value + step * (position + 1 - at)), "other")
        return str(self.header.get(f"PLANE{sum(index) + 1}", ""))

    def read(self, planes: Sequence[int], out: NDArray) -> None:
        for plane, values in zip(planes, out, strict=True):
            self._copy(self.planes[plane], values)


def has_stokes(header: dict[str, Any]) -> bool:
    return any(key.startswith("CTYPE") and value == "STOKES" for key, value in header.items())


class AlmTables(Contents):
    """Rows of `(l^2 + l + m + 1, real, imaginary)`. Coefficients that are not listed are zero."""

    def __init__(self, hdus: list[Any], header: dict[str, Any]) -> None:
        self.header, self.tables = header, [[hdu.data.field(i) for i in range(3)] for hdu in hdus]
        for hdu in hdus:
            release(hdu)
        self.names = [hdu.name for hdu in hdus]
        if len(hdus) > 1 and len(set(self.names)) == 1:  # the HEALPix tools may give every HDU one name
            self.names = [""] * len(hdus)
        self.units = [hdu.columns[1].unit or hdu.header.get("BUNIT") for hdu in hdus]
        self.double = [_is_double(real) for _, real, _ in self.tables]

    def narrow(self, planes: Sequence[int]) -> None:
        indices = [self.tables[plane][0] for plane in planes]
        self.lmax = min(math.isqrt(int(index.max()) - 1) for index in indices)
        if any(index.size < n_alm(self.lmax) - 3 for index in indices):
            self.note = "unlisted m taken as zero"

    def read(self, planes: Sequence[int], out: NDArray) -> None:
        lmax = lmax_of(torch.from_numpy(out))
        out[...] = 0
        for plane, alm in zip(planes, out, strict=True):
            index, real, imaginary = (column.reshape(-1) for column in self.tables[plane])
            for rows in chunks(index):
                code = index[rows].astype(np.int64) - 1
                ell = np.sqrt(np.abs(code)).astype(np.int64)
                m = code - ell * (ell + 1)
                if m.min() < 0:
                    raise InputError("The index column is not healpy's l^2 + l + m + 1, with m >= 0.")
                used = slice(None) if ell.max() <= lmax else ell <= lmax
                alm[(m * (2 * lmax + 1 - m) // 2 + ell)[used]] = real[rows][used] + 1j * imaginary[rows][used]


class Array(Contents):
    """Complex values are alm, and real ones HEALPix maps: in RING order, unless `ordering` says."""

    def __init__(self, file: Path, ordering: str | None) -> None:
        self.planes = np.atleast_2d(np.load(file, mmap_mode="r"))
        if self.planes.ndim > 2 or self.planes.dtype.kind not in "biufc" or len(self.planes) > 10:
            raise InputError(
                f"Expected HEALPix maps or alm of shape (components, n), not {self.planes.dtype} of shape "
                f"{self.planes.shape}. Save a CAR map as FITS, which keeps its WCS."
            )
        count = len(self.planes)
        self.header, self.names, self.units = {}, [""] * count, [None] * count
        self.double = [_is_double(self.planes)] * count
        if self.planes.dtype.kind == "c":
            self.lmax = lmax_of(torch.empty(self.planes.shape, device="meta"))
        else:
            self.pixels, self.note = pixels_of(self.planes), _parse_ordering(ordering or "ring").upper()
        if self.note == "NESTED" and isinstance(self.pixels, Healpix):
            _check_nested(self.pixels)

    def read(self, planes: Sequence[int], out: NDArray) -> None:
        from healpy import reorder

        for plane, values in zip(planes, out, strict=True):
            if self.pixels is None:
                alm = torch.from_numpy(np.array(self.planes[plane], out.dtype))
                values[:] = resize(alm, lmax_of(torch.from_numpy(values))).numpy()
            else:
                self._copy(self.planes[plane], values)
            if self.note == "NESTED":
                values[:] = reorder(values, n2r=True)


@contextmanager
def opened(path: PathLike, ordering: str | None = None, strict: bool = True) -> Iterator[Contents]:
    """The file's contents. Any InputError raised while it is open gets the file's name.

    Unless `strict`, `ordering` may be meant for other files, and yields to this one's header.
    """
    with reading(path, ValueError, TypeError, LookupError) as file:
        if file.suffix.lower() == ".npy":
            yield Array(file, ordering)
            return
        with open_fits(file) as hdus:
            yield _contents(hdus, ordering, strict)


def _contents(hdus: Any, ordering: str | None, strict: bool) -> Contents:
    from astropy.io import fits

    def is_alm(hdu: Any) -> bool:
        return not hdu.is_image and [name.upper()[:4] for name in hdu.columns.names[1:3]] == ["REAL", "IMAG"]

    def header_of(hdu: Any) -> dict[str, Any]:
        for card in chain(hdus[0].header.cards, hdu.header.cards):
            card.verify("silentfix+ignore")  # an unquoted string, say
        return dict(hdus[0].header) | dict(hdu.header)

    def maps_of(hdu: Any) -> Contents:
        header = header_of(hdu)
        if hdu.is_image:
            return CarImage(hdu, header)
        return HealpixTable(hdu, header, ordering if strict or not header.get("ORDERING") else None)

    filled = [hdu for hdu in hdus if isinstance(hdu, fits.BinTableHDU | fits.TableHDU) or len(hdu.shape) > 1]
    if not filled:
        raise InputError("There is no HEALPix table, CAR image or alm table in this file.")
    if is_alm(filled[0]):
        return AlmTables([hdu for hdu in filled if is_alm(hdu)], header_of(filled[0]))
    first = maps_of(filled[0])
    parts = [(filled[0], first)]
    for hdu in filled[1:]:
        with suppress(ValueError):  # it is no map, but a beam or a catalogue
            if first.has_layout_of(other := maps_of(hdu)):
                parts.append((hdu, other))
    if len(parts) > 1:
        labels = [hdu.name or str(hdus.index(hdu)) for hdu, _ in parts]
        if len(set(labels)) < len(labels):
            labels = [str(hdus.index(hdu)) for hdu, _ in parts]
        _join(first, labels, parts)
    return first


def _join(first: Contents, labels: list[str], parts: list[tuple[Any, Contents]]) -> None:
    """Give the first HDU's contents the planes of all, named "HDU/COLUMN"."""
    names = [
        f"{label}/{name}"
        for label, (hdu, part) in zip(labels, parts, strict=True)
        for name in _plane_names(hdu, part.names)
    ]
    first.headers = [part.header for _, part in parts for _ in part.names]
    first.planes = [plane for _, part in parts for plane in part.planes]
    first.units = [unit for _, part in parts for unit in part.units]
    first.double = [double for _, part in parts for double in part.double]
    first.names = names


def _plane_names(hdu: Any, names: list[str]) -> list[str]:
    """Planes without a name take their HDU's component, or those that they would be in a file alone."""
    if names == [""]:
        if stated := hdu.header.get("WTYPE") or hdu.header.get("POLTYPE"):
            return [str(stated)]
        if re.fullmatch("[TIQU]{2}", hdu.name) or components([hdu.name, "other"], "IQU"):
            return [hdu.name]
    letters = {index: letter for letter, index in components(names, "IQU").items()}
    return [name or letters.get(index, str(index)) for index, name in enumerate(names)]
