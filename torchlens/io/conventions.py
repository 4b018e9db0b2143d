"""Units, polarisation conventions and frames, as headers spell them and as options state them."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from torchlens.errors import InputError, choose

Header = Mapping[str, Any]
Meaning = TypeVar("Meaning")

MICROKELVINS = {"uK": 1.0, "mK": 1e3, "K": 1e6}
# Each frame's COORDSYS as we write it, then as others do.
FRAMES = {
    "galactic": ("G", "GAL", "GALACTIC"),
    "equatorial": ("C", "Q", "EQ", "EQU", "EQUATORIAL", "CEL", "CELESTIAL", "ICRS", "FK5", "J2000"),
    "ecliptic": ("E", "ECL", "ECLIPTIC"),
}
PIXEL_WINDOW_CARD, SHRINK_CARD = "PIXWIN", "SHRINK"
UNIT = re.compile(r"(1?/)?(u|mu|micro|\u00b5|\u03bc|m|milli)?k(?:elvin)?([-+]?[12])?")


def settle(
    card: str, written: object, option: str, stated: str | None, parse: Callable[[str], Meaning]
) -> Meaning | None:
    """What a header card or an option says. The option settles a card that is absent or not understood."""
    text = str("" if written is None else written).strip()
    given = None if stated is None else parse(stated)
    if text.lower() in ("", "unknown", "none", "n/a"):
        return given
    try:
        found = parse(text)
    except InputError as error:
        if given is None:
            raise InputError(f"{card} is not understood. {error} State it with {option}.") from None
        return given
    if given not in (None, found):
        raise InputError(
            f"{card} says {text!r}, but {option} says {stated!r}. Remove the option or correct the header."
        )
    return found


def parse_units(text: str) -> tuple[str, int]:
    """The unit of thermodynamic temperature and its power: "(mK_CMB)^(-2)" is ("mK", -2)."""
    match = UNIT.fullmatch(re.sub(r"cmb|thermo(dynamic)?|[\s_,^*()\[\]{}]|-(?=cmb)", "", text.lower()))
    if match is None:
        raise InputError(f"The unit {text!r} is not K, mK or uK of CMB temperature; convert any other.")
    inverse, prefix, power = match.groups()
    return {None: "K", "m": "mK", "milli": "mK"}.get(prefix, "uK"), int(power or 1) * (-1 if inverse else 1)


def units_of(
    written: Sequence[object],
    option: str,
    stated: str | None,
    parse: Callable[[str], tuple[str, int]] = parse_units,
) -> list[tuple[str, int] | None]:
    """Each plane's unit and power. Planes that give none share the unit of the others."""
    found = [settle("The unit", text, option, stated, parse) for text in written]
    return [unit or next(filter(None, found), None) for unit in found]


def parse_frame(text: str) -> str:
    for frame, spellings in FRAMES.items():
        if text.strip().upper() in spellings:
            return frame
    return choose("frame", text, FRAMES)


def frame_of(header: Header, stated: str | None, expected: str | None = None) -> str | None:
    """pixell calls its axes RA and DEC in any frame, so they alone yield to a stated or expected one."""
    axes = {"GLON": "galactic", "ELON": "ecliptic", "RA--": "equatorial"}
    named = [axes.get(str(header.get(f"CTYPE{axis}"))[:4]) for axis in (1, 2)]
    by_axis = named[0] or named[1]
    written = header.get("COORDSYS", None if by_axis == "equatorial" else by_axis)
    found = settle("The frame", written, "`[data] frame`", stated, parse_frame)
    return found or (by_axis if expected is None else None)


def polarization_of(header: Header, stated: str | None) -> str | None:
    def parse(text: str) -> str:
        return choose("polarization convention", text, ("cosmo", "iau"))

    written = header.get("POLCCONV", header.get("POLCONV"))
    return settle("POLCCONV", written, "`[data] polarization`", stated, parse)


def common(files: str, name: str, paths: Mapping[Any, object]) -> Any:
    """The one value, if any, that files state."""
    stated = {value: path for value, path in paths.items() if value is not None}
    if len(stated) > 1:
        found = ", but ".join(f"{value} in {path}" for value, path in stated.items())
        raise InputError(f"{files} must agree in their {name}, which is {found}.")
    return next(iter(stated), None)
