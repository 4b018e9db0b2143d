"""CAMB's and CLASS's text files. Headers are alike or absent, so the spectra tell the forms apart."""

import re
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from torchlens.errors import InputError, choose
from torchlens.io.curves import by_multipole
from torchlens.io.files import PathLike, reading
from torchlens.io.tables import Table, l_column, read_table

Curve = NDArray[np.float64]

# Whether the spectra are lensed, and how they are scaled.
FORMS = {
    "lensedCls": (True, "D_l"),
    "lenspotentialCls": (False, "D_l"),
    "scalCls": (False, "D_l"),
    "totCls": (False, "D_l"),
    "lensed_cl": (True, "C_l"),
    "unlensed_cl": (False, "C_l"),
    "class": (None, "D_l"),
}
# The columns after l of a file with no header, by their number.
ORDERS = {3: "tt ee te", 4: "tt ee bb te", 5: "tt ee te pp tp", 7: "tt ee bb te pp tp ep"}
CLASS_ORDERS = {4: "tt ee te bb", 7: "tt ee te bb pp tp ep"}
SYNONYMS = {"et": "te", "dd": "pp"}
TAIL = 2000  # above this l, a flaw may be a Boltzmann code's own error, and matters only if it is used
SPARSE_ABOVE = 10_000  # CAMB writes only some l past this
T_CMB = 2.7255e6
# Over PLATEAU, D_l^TT and [L(L+1)]^2 C_L / 2 pi stay within a factor of ten of these,
# and with a wrong scaling they do not.
PLATEAU, TYPICAL_TT, TYPICAL_PP = slice(10, 301), 2000.0, 7e-8


@dataclass(frozen=True)
class Spectra:
    """Plain C_l in uK^2 from l = 0, with keys `tt ee bb te`, and C_L of the potential. None if absent."""

    unlensed: dict[str, Curve] | None
    lensed: dict[str, Curve] | None
    phi: Curve | None


def read_spectra(path: PathLike, form: str | None = None) -> Spectra:
    """A file's spectra, to its last l with power. `form`, of FORMS, says what the file cannot."""
    form = None if form is None else choose("form of spectra", form, FORMS)
    lensed, scaling = (None, None) if form is None else FORMS[form]
    with reading(path, ValueError) as file:
        table = read_table(file)
        columns = _named_columns(table, CLASS_ORDERS if form == "class" else ORDERS)
        size = np.trim_zeros(columns["tt"], "b").size
        if size <= 30:
            raise InputError(f"The spectra end at l = {size - 1}, which is too short.")
        cmb = {key: columns.get(key, np.zeros(size))[:size] for key in ("tt", "ee", "bb", "te")}
        _check_physical(cmb)
        # By size alone, CLASS's (dT / T)^2 could be K^2.
        dimensionless = any("dimensionless" in " ".join(cells).lower() for cells in table.headings)
        if (dimensionless or form == "class" or "phiphi" in table.names) and cmb["tt"][30] < 1e-8:
            cmb = {key: values * T_CMB**2 for key, values in cmb.items()}
        cmb = _plain_cmb(cmb, scaling)
        lensed = _is_lensed(cmb) if lensed is None else lensed
        phi = _plain_potential(np.trim_zeros(columns["pp"], "b")) if np.any(columns.get("pp", 0)) else None
    return Spectra(None, cmb, phi) if lensed else Spectra(cmb, None, phi)


def _spectrum_name(name: str) -> str:
    short = name.lower().replace("phi", "p").split("_")[-1]
    return SYNONYMS.get(short, short)


def _names(table: Table, orders: dict[int, str]) -> list[str]:
    """From the header, or else by the number of columns."""
    names = [_spectrum_name(name) for name in table.names]
    if {"tt", "ee", "te"} <= set(names):
        return names
    usual = ["l", *orders.get(len(names) - 1, "").split()]
    for cells in table.headings:
        stated = [name for name in map(_spectrum_name, cells) if re.fullmatch("[tebp]{2}", name)]
        if 2 * len(stated) > len(cells) and stated != usual[1:]:
            raise InputError(
                f"The header names {' '.join(cells)}, and the rows have {len(names)} columns. It must name "
                "each of them, with l, TT, EE and TE among them."
            )
    if len(usual) != len(names) or len(names) == 1 or l_column(table.names):
        raise InputError("These columns are no CAMB form. Name them in a header, as in '# L TT EE BB TE'.")
    return usual


def _named_columns(table: Table, orders: dict[int, str]) -> dict[str, Curve]:
    """Those in use, each from l = 0, with no monopole or dipole."""
    names, l_index = _names(table, orders), l_column(table.names) or 0
    rows = by_multipole(table.rows, l_index)
    used = rows[:, l_index] >= 2
    gaps = np.flatnonzero(rows[used, l_index] != 2 + np.arange(used.sum()))
    count = gaps[0] if gaps.size else used.sum()
    if gaps.size and count + 2 < SPARSE_ABOVE:
        raise InputError(f"There is no row for l = {count + 2}. Theory spectra need every l from 2.")
    padded = np.pad(rows[used][:count], ((2, 0), (0, 0)))
    columns: dict[str, Curve] = {}
    for name in ("tt", "ee", "bb", "te", "pp"):
        if names.count(name) > 1:
            raise InputError(f"Several columns hold {name.upper()}: {', '.join(table.names)}. Keep one.")
        if name in names:
            columns[name] = padded[:, names.index(name)]
            if not (finite := np.isfinite(columns[name][:TAIL])).all():
                raise InputError(f"{name.upper()} is NaN or infinite at l = {finite.argmin()}.")
    return columns


def _check_physical(cmb: dict[str, Curve]) -> None:
    """Below the damping tail, where CAMB's interpolation errors are small."""
    tt, ee, bb, te = (values[:TAIL] for values in cmb.values())
    bb = bb[: bb.size // 2]  # at low accuracy CAMB 1 writes a negative BB in its last rows
    if min(tt.min(), ee.min(), bb.min()) < 0 or (te**2 > 1.01 * tt * ee).any() or ee.sum() > tt.sum():
        raise InputError(
            "These are no CMB spectra in the assumed order: a power is negative, or TE^2 > TT EE. "
            "Name the columns in a header, as in '# L TT TE EE BB'."
        )


def _typical(values: Curve, typical: float) -> bool:
    return bool(typical / 10 < values[PLATEAU].min() and values[PLATEAU].max() < typical * 10)


def _plain_cmb(cmb: dict[str, Curve], stated: str | None) -> dict[str, Curve]:
    ell = np.maximum(np.arange(cmb["tt"].size), 1.0)
    to_d = ell * (ell + 1) / (2 * np.pi)
    factors = {"D_l": 1 / to_d, "C_l": np.ones(ell.size)}
    seen = [name for name, factor in factors.items() if _typical(cmb["tt"] * factor * to_d, TYPICAL_TT)]
    if seen and stated not in (None, *seen):
        raise InputError(f"`form` says that the file holds {stated}, but its TT is that of {seen[0]}.")
    scaling = seen[0] if seen else stated
    if scaling is None or cmb["tt"][:TAIL].max() < 1e-5:
        raise InputError(
            f"TT at l = 30 is {cmb['tt'][30]:.3g}, which fits neither D_l nor C_l of the CMB. Write the "
            f"spectra in uK^2 (CAMB's CMB_unit='muK'); if they are, set `form` to one of {', '.join(FORMS)}."
        )
    return {key: values * factors[scaling] for key, values in cmb.items()}


def _is_lensed(cmb: dict[str, Curve]) -> bool:
    """Above l = 300 lensing makes BB 2e-3 of EE, and gravitational waves far less."""
    bb, ee = cmb["bb"][300:1000], cmb["ee"][300:1000]
    if bb.size < 100 and cmb["bb"].any():
        raise InputError("It is too short to tell if the spectra are lensed. Set `form`, to 'lensedCls' say.")
    return bool(bb.sum() > 5e-4 * ee.sum())


def _plain_potential(pp: Curve) -> Curve:
    ell = np.maximum(np.arange(pp.size), 1.0)
    to_deflection = (ell * (ell + 1)) ** 2 / (2 * np.pi)
    # As in lenspotentialCls, scalCls and CLASS's files, and plain.
    for scale in (to_deflection, (ell**2 * T_CMB) ** 2, ell * (ell + 1) / (2 * np.pi), 1.0):
        phi = pp / scale
        if pp.size > PLATEAU.start and _typical(phi * to_deflection, TYPICAL_PP):
            return phi
    raise InputError("PP is not the lensing potential as [L(L+1)]^2 C_L / 2 pi. Write it that way.")
