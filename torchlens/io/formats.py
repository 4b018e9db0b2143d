"""HEALPix tables, CAR images, alm tables and .npy arrays, each seen as a list of named planes."""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from torchlens.errors import InputError, choose
from torchlens.io.conventions import settle
from torchlens.io.files import PathLike, reading, release
from torchlens.sphere.alm import lmax_of, n_alm, resize
from torchlens.sphere.pixels import Car, Healpix, Pixels, pixels_of

CHUNK = 2**20  # values cleaned at a time, so that a read needs little memory besides its result
# Nothing measured is this large, but UNSEEN is, also after a change of sign or of units.
UNSEEN_ABOVE = 1e20


class Contents(ABC):
    """An open file. `pixels` is None for alm, which have `lmax` instead."""

    header: dict[str, Any]
    names: list[str]
    units: list[str | None]
    double: list[bool]
    pixels: Pixels | None = None
    lmax = 0
    note = ""

    @abstractmethod
    def read(self, planes: Sequence[int], out: NDArray) -> None:
        """Fill `out[i]` with a plane: maps in RING order with NaN for bad pixels, alm cut to its size."""

    def _cleaned(self, raw: NDArray) -> NDArray:
        values = raw.astype(np.result_type(raw.dtype, np.float32), order="C")
        bad = ~(np.abs(values) < UNSEEN_ABOVE)
        sentinel = self.header.get("BAD_DATA")
        if isinstance(sentinel, int | float) and abs(sentinel) < UNSEEN_ABOVE:
            bad |= np.isclose(values, sentinel, rtol=1e-6, atol=0)
        values[bad] = np.nan
        return values

    def _copy(self, plane: NDArray, out: NDArray) -> None:
        for rows in chunks(plane):
            out[rows] = self._cleaned(plane[rows])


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
        self.columns = [hdu.data.field(index) for index in range(first, len(names))]
        self.index = hdu.data.field(0) if first else None
        release(hdu)
        self.names, self.units = (
            names[first:],
            [unit or header.get("BUNIT") for unit in hdu.columns.units[first:]],
        )
        self.double = [_is_double(column) for column in self.columns]
        if self.index is not None and "NSIDE" not in header:
            raise InputError("A partial-sky map needs NSIDE in its header.")
        size = self.columns[0].size
        self.pixels = Healpix(int(header.get("NSIDE", max(1, math.isqrt(size // 12)))))
        if self.index is not None:
            self.note += f", {size / self.pixels.shape[0]:.1%} of the sky listed"
        elif size != self.pixels.shape[0]:
            raise InputError(f"There are {size} pixels and no index column, which is not {self.pixels}.")
        if self.nested:
            _check_nested(self.pixels)

    def read(self, planes: Sequence[int], out: NDArray) -> None:
        from healpy import nest2ring

        columns = [self.columns[plane] for plane in planes]
        if self.index is not None:
            self._check_index(self.index)
            out[...] = np.nan
        width = math.prod(columns[0].shape[1:])
        for rows in chunks(columns[0]):
            where: Any = slice(rows.start * width, min(rows.stop * width, columns[0].size))
            if self.index is not None:
                where = self.index[rows].ravel().astype(np.int64)
            if self.nested:
                where = nest2ring(self.pixels.nside, np.r_[where])
            for column, plane in zip(columns, out, strict=True):
                plane[where] = self._cleaned(column[rows]).ravel()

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
        # The HEALPix tools give every HDU the same name, or none of a component.
        self.names = [hdu.name if len(hdu.name) < 6 or len(hdus) == 1 else "" for hdu in hdus]
        self.units = [hdu.columns[1].unit or hdu.header.get("BUNIT") for hdu in hdus]
        self.double = [_is_double(real) for _, real, _ in self.tables]
        self.lmax = min(math.isqrt(int(index.max()) - 1) for index, _, _ in self.tables)
        if any(index.size < n_alm(self.lmax) - 3 for index, _, _ in self.tables):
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
    from astropy.io import fits
    from astropy.utils.exceptions import AstropyWarning

    faults = (ValueError, TypeError, LookupError, fits.VerifyError, AstropyWarning)
    with reading(path, *faults) as file, warnings.catch_warnings():
        # astropy only warns of a file cut short, and would go on without its last HDUs.
        warnings.simplefilter("ignore", AstropyWarning)
        warnings.filterwarnings("error", "File may have been truncated|Error validating header")
        if file.suffix.lower() == ".npy":
            yield Array(file, ordering)
            return
        with fits.open(file, decompress_in_memory=True) as hdus:
            yield _contents(hdus, ordering, strict)


def _contents(hdus: Any, ordering: str | None, strict: bool) -> Contents:
    from astropy.io import fits

    def is_alm(hdu: Any) -> bool:
        return not hdu.is_image and [name.upper()[:4] for name in hdu.columns.names[1:3]] == ["REAL", "IMAG"]

    for hdu in hdus:
        if not isinstance(hdu, fits.BinTableHDU | fits.TableHDU) and len(hdu.shape) < 2:
            continue
        for card in chain(hdus[0].header.cards, hdu.header.cards):
            card.verify("silentfix+ignore")  # an unquoted string, say
        header = dict(hdus[0].header) | dict(hdu.header)
        if hdu.is_image:
            return CarImage(hdu, header)
        if is_alm(hdu):
            return AlmTables([other for other in hdus if is_alm(other)], header)
        return HealpixTable(hdu, header, ordering if strict or not header.get("ORDERING") else None)
    raise InputError("There is no HEALPix table, CAR image or alm table in this file.")
