"""FITS files that healpy and pixell open directly, with their conventions in the header."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict, Unpack

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from torchlens.errors import InputError
from torchlens.io.conventions import FRAMES, PIXEL_WINDOW_CARD, SHRINK_CARD, parse_frame
from torchlens.io.files import PathLike, atomic, release
from torchlens.sphere.alm import degrees, lmax_of, orders
from torchlens.sphere.pixels import Car, Healpix, Pixels, pixels_of
from torchlens.sphere.pixels.base import on_host

Cards = Mapping[str, Any]

UNSEEN = -1.6375e30
HEALPIX_COLUMNS = {"I": "TEMPERATURE", "Q": "Q_POLARISATION", "U": "U_POLARISATION"}
# Cards that would change how the data are read.
RESERVED = re.compile("END|CONTINUE|SIMPLE|EXTEND|XTENSION|BSCALE|BZERO|BLANK|(TSCAL|TZERO|TDIM|NAXIS)[0-9]*")


class Labels(TypedDict, total=False):
    """What a header may say. None leaves a card out."""

    frame: str | None
    pixel_window: bool | None
    shrink: int | None
    cards: Cards | None  # any others: a value, or (value, comment), for each name


def write_map(
    path: PathLike,
    maps: ArrayLike | Tensor,
    pixels: Pixels | None = None,
    *,
    names: Sequence[str] | None = None,
    units: str = "uK",
    overwrite: bool = False,
    **labels: Unpack[Labels],
) -> None:
    """One plane or several, as a HEALPix table or a CAR image.

    `names` are by default I; Q, U; or I, Q, U, in the COSMO convention. `units` is "" for a
    dimensionless map.
    """
    from astropy.io import fits

    pixels = pixels or pixels_of(maps)
    values = on_host(maps)
    pixels.check(values.shape)
    planes = values.reshape(-1, *pixels.shape).astype(np.result_type(values, np.float32), copy=False)
    names = _names(names, len(planes), "IQU")
    own = _conventions(labels)
    if isinstance(pixels, Car):
        hdu = fits.PrimaryHDU(planes if len(planes) > 1 else planes[0], pixels.wcs.to_header(relax=True))
        own |= {"BUNIT": units} | {f"PLANE{number}": name for number, name in enumerate(names, 1)}
        if names in (["I", "Q", "U"], ["Q", "U"]):
            own |= {
                "WCSAXES": 3,
                "CTYPE3": "STOKES",
                "CRPIX3": 1.0,
                "CDELT3": 1.0,
                "CRVAL3": 4.0 - len(names),
            }
        hdus = [hdu]
    else:
        assert isinstance(pixels, Healpix)
        hdu = _table([HEALPIX_COLUMNS.get(name, name) for name in names], list(planes), [units] * len(names))
        for index, plane in enumerate(planes):
            hdu.data.field(index)[np.isnan(plane)] = UNSEEN
        own |= {"PIXTYPE": "HEALPIX", "ORDERING": "RING", "NSIDE": pixels.nside, "INDXSCHM": "IMPLICIT"}
        own |= {"OBJECT": "FULLSKY", "FIRSTPIX": 0, "LASTPIX": pixels.shape[0] - 1, "BAD_DATA": UNSEEN}
        hdus = [fits.PrimaryHDU(), hdu]
    _label(hdu.header, own, labels.get("cards"))
    _save(path, hdus, overwrite)


def write_alm(
    path: PathLike,
    alm: ArrayLike | Tensor,
    *,
    names: Sequence[str] | None = None,
    units: str = "uK",
    overwrite: bool = False,
    **labels: Unpack[Labels],
) -> None:
    """An HDU for each component, by default named T; E, B; or T, E, B. Options are as in `write_map`."""
    from astropy.io import fits

    values = np.atleast_2d(on_host(alm))
    lmax, cpu = lmax_of(torch.empty(values.shape, device="meta")), torch.device("cpu")
    rows = values.reshape(-1, values.shape[-1]).astype(np.result_type(values, np.complex64), copy=False)
    ell = degrees(lmax, cpu)
    index = (ell * (ell + 1) + orders(lmax, cpu) + 1).numpy()
    own = _conventions(labels) | {"MAX-LPOL": lmax, "MAX-MPOL": lmax}
    hdus = [fits.PrimaryHDU()]
    for name, row in zip(_names(names, len(rows), "TEB"), rows, strict=True):
        hdus.append(
            _table(["index", "real", "imag"], [index, row.real, row.imag], ["l*l+l+m+1", units, units])
        )
        _label(hdus[-1].header, own | {"EXTNAME": name}, labels.get("cards"))
    _save(path, hdus, overwrite)


def _save(path: PathLike, hdus: list[Any], overwrite: bool) -> None:
    from astropy.io import fits

    with atomic(path, overwrite) as temporary:
        fits.HDUList(hdus).writeto(temporary)
    for table in hdus[1:]:
        release(table)


def _names(names: Sequence[str] | None, count: int, letters: str) -> list[str]:
    if names is None:
        names = letters[1:] if count == 2 else letters[:count]
    elif isinstance(names, str) and count == 1:
        names = [names]
    if len(names) != count:
        raise InputError(f"{count} components need as many names, not {list(names)}.")
    return [_text(name) for name in names]


def _conventions(labels: Labels) -> dict[str, Any]:
    frame = labels.get("frame")
    return {
        "POLCCONV": ("COSMO", "polarisation convention"),
        "COORDSYS": (frame and FRAMES[parse_frame(frame)][0], "G Galactic, C equatorial, E ecliptic"),
        PIXEL_WINDOW_CARD: (labels.get("pixel_window"), "whether the pixel window is included"),
        SHRINK_CARD: (labels.get("shrink"), "the sphere is shrunk by this factor"),
    }


def _table(names: list[str], columns: list[NDArray], units: list[str]) -> Any:
    """Filled in FITS byte order, so that writing it is one copy."""
    from astropy.io import fits

    layout = [(name, column.dtype.newbyteorder(">")) for name, column in zip(names, columns, strict=True)]
    hdu = fits.BinTableHDU(np.rec.fromarrays(columns, dtype=layout).view(fits.FITS_rec))
    for column, unit in zip(hdu.columns, units, strict=True):
        column.unit = _text(unit)
    return hdu


def _label(header: Any, own: Cards, cards: Cards | None) -> None:
    for key, card in own.items():
        _set(header, key, card)
    for key, card in (cards or {}).items():
        key = key.upper()
        if not re.fullmatch("[A-Z0-9_-]{1,40}", key) or key in own or RESERVED.fullmatch(key):
            raise InputError(f"{key!r} cannot be the name of an extra header card.")
        if key in header and key not in ("COMMENT", "HISTORY"):
            raise InputError(f"The header card {key} describes the data, and cannot be replaced.")
        _set(header, key if len(key) <= 8 else f"HIERARCH {key}", card)


def _set(header: Any, key: str, card: Any) -> None:
    value, comment = card if isinstance(card, tuple) else (card, "")
    value = value.item() if isinstance(value, np.generic) else value
    if value is None:
        return
    if not (isinstance(value, int | float) and math.isfinite(value)):
        value = _text(value)
    header[key] = (value, _text(comment)) if comment else value


def _text(value: object) -> str:
    """Python's escapes for all but printable ASCII, and where astropy would see a comment or a number."""
    text = re.sub("[^ -~]", lambda found: found[0].encode("unicode_escape").decode(), str(value))
    text = re.sub("(' *)/", r"\1\\x2f", text)
    return re.sub(r"^( *[\w.]+):(?= +[-+.\d][-+.\deEdD ]*$)", r"\1\\x3a", text)
