"""The fiducial spectra."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from torchlens.errors import InputError
from torchlens.model.camb import PAIRS, by_pair, read_camb, run_camb

KINDS = ("unlensed", "lensed", "gradient")
# Planck 2018 base LCDM, TT,TE,EE+lowE+lensing.
PLANCK_2018 = {
    "H0": 67.36,
    "ombh2": 0.02237,
    "omch2": 0.12,
    "mnu": 0.06,
    "tau": 0.0544,
    "As": 2.1e-9,
    "ns": 0.9649,
}
BUNDLED = Path(__file__).parent / "data" / "planck2018.npz"
# Above this l, a Boltzmann code's errors can make a small spectrum negative. Below it, a flaw is a mistake.
TAIL = 2000
Spectra = Mapping[str, NDArray]


@dataclass(frozen=True, eq=False, repr=False)
class Theory:
    """Plain C_l from l = 0, in uK^2, under the keys `tt ee bb te`; `phi` is C_L of the potential.

    `gradient` holds the lensed gradient spectra, such as C^{T grad T}, if they are known.
    `shrink` is the k of the small sky. Multipoles below 2 are taken as zero.
    An unphysical tail is set to zero, and `notes` keep the cause for `require` to give if it is needed.
    """

    unlensed: Spectra
    lensed: Spectra
    phi: NDArray
    gradient: Spectra | None = None
    shrink: int = 1
    notes: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        notes = dict(self.notes)
        for kind in (*KINDS, "phi"):
            if kind == "gradient" and self.gradient is None:
                continue
            curves = {"phi": _array("phi", self.phi)} if kind == "phi" else _set(kind, getattr(self, kind))
            if flaws := _cut_flaws(kind, curves, TAIL // self.shrink):
                notes[kind] = " ".join([*flaws, notes.get(kind, "")]).strip()
            for cl in curves.values():
                cl.flags.writeable = False
            object.__setattr__(self, kind, curves["phi"] if kind == "phi" else curves)
        object.__setattr__(self, "notes", notes)

    @classmethod
    def planck2018(cls) -> "Theory":
        """The bundled spectra of the Planck 2018 cosmology, to l = 8000."""
        with np.load(BUNDLED) as file:
            unlensed, lensed, gradient = (by_pair(file[kind]) for kind in KINDS)
            return cls(unlensed, lensed, file["phi"], gradient)

    @classmethod
    def from_camb(cls, params: Any) -> "Theory":
        """Run CAMB on a `CAMBparams`, or on a dict for `camb.set_params`, in which lmax defaults to 6000."""
        return cls(**run_camb(params))

    @classmethod
    def from_file(
        cls, path: str | os.PathLike, *, lensed: str | os.PathLike | None = None, form: str | None = None
    ) -> "Theory":
        """Read CAMB's lenspotentialCls or scalCls file, or CLASS's cl.dat.

        `form` names it if its contents are ambiguous. Without a `lensed` file CAMB lenses the spectra,
        which then end 500 multipoles or more below the file's last.
        """
        return cls(**read_camb(path, lensed, form))

    def __repr__(self) -> str:
        return f"Theory(lmax={self.lmax('lensed')}, shrink={self.shrink})"

    def shrunk(self, k: int) -> "Theory":
        """The spectra on a sphere k times smaller: `k^2 C_kl`, and `k^6 C_kL` for the potential."""
        k = shrink_factor(k)

        def small(spectra: Spectra) -> Spectra:
            return {pair: k**2 * cl[::k] for pair, cl in spectra.items()}

        gradient = None if self.gradient is None else small(self.gradient)
        phi = float(k) ** 6 * self.phi[::k]
        return Theory(small(self.unlensed), small(self.lensed), phi, gradient, self.shrink * k, self.notes)

    def lmax(self, kind: str) -> int:
        """The last multipole of the `unlensed`, `lensed`, `gradient` or `phi` spectra."""
        return (self.phi if kind == "phi" else getattr(self, kind)["tt"]).size - 1

    def require(self, kind: str, lmax: int, purpose: str, components: str = "teb") -> None:
        """Refuse spectra of these components that stop short, or that were padded with zeros."""
        if getattr(self, kind) is None:
            raise InputError(f"{purpose} needs {kind} spectra, and this theory has none.")
        pairs = [pair for pair in ("tt", "ee") if pair[0] in components]
        curves = [self.phi] if kind == "phi" else [getattr(self, kind)[pair] for pair in pairs]
        last = min((int(np.flatnonzero(cl)[-1]) for cl in curves if cl.any()), default=self.lmax(kind))
        if last < lmax:
            fault = (
                f"The {kind} spectra are too short: they end at l = {last}, and {purpose} needs l = {lmax}."
            )
            raise InputError(f"{fault} {self.notes.get(kind, '')}".strip())

    def matrix(self, kind: str, components: str, lmax: int) -> NDArray:
        """The covariance of the components (of `teb`) at each l: shape `(lmax + 1, c, c)`."""
        return spectra_matrix(getattr(self, kind), components, lmax)


def spectra_matrix(spectra: Spectra, components: str, lmax: int) -> NDArray:
    matrix = np.zeros((lmax + 1, len(components), len(components)))
    for i, a in enumerate(components):
        for j, b in enumerate(components):
            if a + b in spectra:
                matrix[:, i, j] = matrix[:, j, i] = spectra[a + b][: lmax + 1]
    return matrix


def shrink_factor(k: int) -> int:
    if not isinstance(k, int | np.integer) or k < 1:
        raise InputError(f"The shrink factor must be a whole number of at least 1, not {k!r}.")
    return int(k)


def _array(name: str, values: ArrayLike) -> NDArray:
    cl = np.array(values, dtype=float)
    if cl.ndim != 1 or cl.size < 3:
        raise InputError(f"The spectrum {name} must be one array of C_l from l = 0, not of shape {cl.shape}.")
    cl[:2] = 0
    return cl


def _set(kind: str, spectra: Spectra) -> dict[str, NDArray]:
    if not isinstance(spectra, Mapping) or any(pair not in spectra for pair in PAIRS):
        raise InputError(f"The {kind} spectra must be a dict with the keys {', '.join(PAIRS)}.")
    curves = {pair: _array(f"{kind} {pair}", spectra[pair]) for pair in PAIRS}
    size = min(cl.size for cl in curves.values())
    return {pair: cl[:size] for pair, cl in curves.items()}


def _cut_flaws(kind: str, curves: dict[str, NDArray], tail: int) -> list[str]:
    """Zero the spectra from their first unphysical l on, and say why. A flaw of polarisation spares TT."""
    flaws = []

    def cut(name: str, first: int, flaw: str) -> None:
        if first < tail:
            raise InputError(flaw)
        flaws.append(flaw)
        for other, cl in curves.items():
            if other != "tt" or name == "tt":
                cl[first:] = 0

    for name, cl in curves.items():
        signed = name == "te" or kind == "gradient"
        bad = np.flatnonzero(~np.isfinite(cl) if signed else ~(np.isfinite(cl) & (cl >= 0)))
        if bad.size:
            label = name if kind == "phi" else f"{kind} {name}"
            cut(name, bad[0], f"The spectrum {label} is {cl[bad[0]]:.3g} at l = {bad[0]}.")
    if kind in ("unlensed", "lensed"):
        bad = np.flatnonzero(curves["te"] ** 2 > 1.001 * curves["tt"] * curves["ee"])
        if bad.size:
            hint = " Are the spectra in order?" if bad[0] < tail else ""
            cut("te", bad[0], f"The {kind} TE exceeds sqrt(TT EE) at l = {bad[0]}.{hint}")
    return flaws
