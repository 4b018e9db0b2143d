"""What was observed and how well: fields, beam, noise, multipole ranges and sky coverage."""

import dataclasses
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchlens.errors import InputError, choose
from torchlens.model.coverage import Coverage
from torchlens.model.curves import POWERS, Curve, checked_beams, checked_curve, range_in_use
from torchlens.model.theory import Theory, shrink_factor
from torchlens.sphere import Engine
from torchlens.sphere.patch import Patch
from torchlens.sphere.pixels import Car, Pixels, Sampler

ARCMIN = np.pi / 180 / 60
COMPONENTS = {"T": "t", "P": "eb", "TP": "teb"}
# Table 1 of Legrand et al. (2025).
PRESETS: dict[str, dict[str, Any]] = {
    "act-t": {"fields": "T", "noise_t": 10.0, "beam_fwhm": 3.0, "lmin": 40, "lmax": 3000},
    "so-t": {"fields": "T", "noise_t": 6.0, "beam_fwhm": 1.4, "lmin": 100, "lmax": 3000},
    "so-tp": {"fields": "TP", "noise_t": 6.0, "beam_fwhm": 1.4, "lmin": 100, "lmax": 3000},
    "s4-p": {"fields": "P", "noise_t": 1.0, "beam_fwhm": 1.0, "lmin": 40, "lmax": 4000},
}
# The least distance between the copies of a field: in radians of the real sky, over which the CMB is
# correlated, and in radians of phase at lmax.
GAP, GAP_PHASE = np.radians(3), 200.0


@dataclass(frozen=True, eq=False)
class Experiment:
    """A survey. Noise is always that of the co-add of all splits. docs/experiment.md lists the fields."""

    _: KW_ONLY
    fields: str
    lmax: int
    lmin: int = 2
    noise_t: float | None = None  # uK arcmin
    noise_p: float | None = None  # sqrt(2) noise_t by default
    beam_fwhm: float | None = None  # arcmin
    # Curves in l, as arrays from l = 0 or text files. They take the place of the numbers above.
    beam: Curve | Sequence[Curve] | None = field(default=None, repr=False)  # or one for each split
    noise_curve_t: Curve | None = field(default=None, repr=False)  # uK^2 sr, beam not divided out
    noise_curve_p: Curve | None = field(default=None, repr=False)
    # Power that all splits share and that is not lensed: uK^2 sr, on the sky as the CMB's is.
    foreground_t: Curve | None = field(default=None, repr=False)
    foreground_p: Curve | None = field(default=None, repr=False)
    # 1/f noise: the white level times (knee / l)^slope is added.
    knee_t: float = 0.0
    knee_p: float = 0.0
    slope_t: float = 3.0
    slope_p: float = 1.4
    # Narrower ranges for single components.
    lmin_t: int | None = None
    lmax_t: int | None = None
    lmin_e: int | None = None
    lmax_e: int | None = None
    lmin_b: int | None = None
    lmax_b: int | None = None
    # Maps.
    pixel_window: bool | None = None
    ivar: Any = field(default=None, repr=False)  # uK^-2 per pixel
    mask: Any = field(default=None, repr=False)
    filter: str | None = None  # "pixel" where there is an ivar or a mask, else "isotropic"
    stripes: tuple[float, float] | None = None  # on CAR, remove |l_x| < stripes[0] and |l_y| < stripes[1]
    split_weights: Sequence[float] | None = None  # relative inverse variances
    shrink: int = 1
    coverage: Coverage | None = field(init=False, repr=False, default=None)

    def __post_init__(self) -> None:
        self._set("fields", choose("fields", self.fields, COMPONENTS))
        self._check_numbers()
        if self.beam is not None:
            self._set("beam", checked_beams(self.beam, self.lmax))
        for name, field_name in POWERS.items():
            if getattr(self, name) is not None:
                low, high = range_in_use(field_name, vars(self)) or (None, 0)
                self._set(name, checked_curve(name, getattr(self, name), high, low))
        if self.ivar is not None or self.mask is not None:
            self._set("coverage", Coverage(self.ivar, self.mask, self.components))
        if self.filter is not None:
            self._set("filter", choose("filter", self.filter, ("pixel", "isotropic")))
        if self.coverage is None and (self.filter == "pixel" or self.stripes is not None):
            raise InputError("filter = 'pixel' and stripes need an ivar or a mask.")
        if self.stripes is not None and not isinstance(self.pixels, Car):
            raise InputError(f"Stripes can be removed only from CAR maps, not from {self.pixels}.")
        used = self.ranges(self.lmax)
        for name, curve in (("beam", self.beams(self.lmax).min(0)), ("noise", self.noise_power(self.lmax))):
            bad = used & ~(curve > 0)
            if bad.any():
                raise InputError(f"The {name} must be positive, but is not at l = {bad.any(0).argmax()}.")

    @classmethod
    def preset(cls, name: str, **changes: Any) -> "Experiment":
        """One of `act-t`, `so-t`, `so-tp` and `s4-p`, with any fields changed."""
        return cls(**PRESETS[choose("preset", name, PRESETS)]).replace(**changes)

    def replace(self, **changes: Any) -> "Experiment":
        names = [item.name for item in dataclasses.fields(self) if item.init]
        return dataclasses.replace(self, **{choose("field", key, names): changes[key] for key in changes})

    def shrunk(self, k: int) -> "Experiment":
        """The survey on a sphere k times smaller: noise and beam times k, multipoles over k."""
        k = shrink_factor(k)
        if k == 1:
            return self
        rules = {
            ("noise_t", "noise_p", "beam_fwhm", "shrink"): lambda value: value * k,
            ("knee_t", "knee_p"): lambda knee: knee / k,
            ("lmin", "lmin_t", "lmin_e", "lmin_b"): lambda lmin: max(2, -(-lmin // k)),
            ("lmax", "lmax_t", "lmax_e", "lmax_b"): lambda lmax: lmax // k,
            ("beam",): lambda beam: beam[..., ::k],
            tuple(POWERS): lambda curve: k**2 * curve[::k],
            ("ivar",): lambda ivar: ivar / k**2,
            ("stripes",): lambda widths: (widths[0] / k, widths[1] / k),
        }
        given = {
            name: rule for names, rule in rules.items() for name in names if getattr(self, name) is not None
        }
        return self.replace(**{name: rule(getattr(self, name)) for name, rule in given.items()})

    @property
    def components(self) -> str:
        return COMPONENTS[self.fields]

    @property
    def pixels(self) -> Pixels | None:
        """The pixels of the ivar and the mask."""
        return None if self.coverage is None else self.coverage.pixels

    @property
    def pixel_filter(self) -> bool:
        return self.coverage is not None and self.filter != "isotropic"

    @property
    def patch(self) -> Patch:
        """The part of the sphere that holds the observed pixels."""
        if self.coverage is None:
            return Patch()
        return Patch.around(
            *self.coverage.footprint, min(max(GAP * self.shrink, GAP_PHASE / self.lmax), np.pi)
        )

    @property
    def lmax_unlensed(self) -> int:
        """The default band limit of the unlensed sky in the filter."""
        return self.lmax + 500 // self.shrink

    @property
    def lmax_sky(self) -> int:
        """The band limit of simulated unlensed skies."""
        return self.lmax + 1000 // self.shrink

    def require_same_sky(self, theory: Theory) -> None:
        if theory.shrink != self.shrink:
            raise InputError(
                f"The theory is shrunk by {theory.shrink} and the experiment by {self.shrink}. "
                "Call shrunk() on both with the same factor."
            )

    def require_pixel_window(self) -> bool:
        if self.pixel_window is None:
            raise InputError(
                "Maps need pixel_window to be stated: true if they include their pixel window, as real "
                "maps do, or false if they do not, as maps from alm2map."
            )
        return self.pixel_window

    def windows(self, pixels: Pixels | None, lmax: int) -> NDArray:
        """The isotropic pixel window of each component, or ones if the data have none: `(c, lmax + 1)`."""
        windows = np.ones((len(self.components), lmax + 1))
        if pixels is not None and self.require_pixel_window():
            windows[:, 2:] = [pixels.window(lmax, 2 * (c != "t"))[2:] for c in self.components]
        return windows

    def sampler(self, engine: Engine, pixels: Pixels | None, lmax: int, window: bool = True) -> Sampler:
        """Synthesis on the observed rings, through the pixel window if the maps have one and `window`."""
        assert pixels is not None
        keep = None if self.coverage is None else self.coverage.mask > 0
        return pixels.sampler(engine, lmax, window and self.require_pixel_window(), keep)

    def require_room(self, pixels: Pixels | None) -> None:
        """Refuse pixels that cannot carry this experiment."""
        if pixels is None:
            return
        self.require_pixel_window()
        if self.pixels not in (None, pixels):
            raise InputError(f"The experiment's ivar or mask is on {self.pixels}, and the maps on {pixels}.")
        if self.lmax > pixels.lmax:
            raise InputError(f"{pixels} carries multipoles up to {pixels.lmax}, but lmax is {self.lmax}.")

    def limits(self, component: str) -> tuple[int, int]:
        return getattr(self, f"lmin_{component}") or self.lmin, getattr(
            self, f"lmax_{component}"
        ) or self.lmax

    def ranges(self, lmax: int) -> NDArray[np.bool_]:
        """Which multipoles of each component are used: `(c, lmax + 1)`."""
        ell = np.arange(lmax + 1)
        return np.array([(ell >= low) & (ell <= high) for low, high in map(self.limits, self.components)])

    def beams(self, lmax: int) -> NDArray:
        """`(1, lmax + 1)`, or a row for each split. A curve is zero past its end."""
        if self.beam is None:
            ell, sigma = np.arange(lmax + 1), (self.beam_fwhm or 0.0) * ARCMIN / np.sqrt(8 * np.log(2))
            return np.exp(-0.5 * sigma**2 * ell * (ell + 1))[None]
        beams = np.atleast_2d(np.asarray(self.beam))[:, : lmax + 1]
        return np.pad(beams, ((0, 0), (0, lmax + 1 - beams.shape[1])))

    def common_beam(self, lmax: int) -> NDArray:
        """The beam of the co-add, to which all splits are brought."""
        beams = self.beams(lmax)
        return beams[0] if len(beams) == 1 else self.weights(len(beams)) @ beams

    def weights(self, n_splits: int) -> NDArray:
        """Each split's share of the co-add."""
        weights = np.ones(n_splits) if self.split_weights is None else np.asarray(self.split_weights, float)
        for name, count in (("split_weights", len(weights)), ("beams", len(self.beams(0)))):
            if count != n_splits and (count > 1 or name != "beams"):
                raise InputError(f"The experiment has {count} {name}, but there are {n_splits} splits.")
        return weights / weights.sum()

    def white_power(self) -> NDArray:
        """The white noise power of each component; with an ivar, that of its mean over the observed sky."""
        if self.coverage is not None and self.coverage.depth is not None:
            return 1 / self.coverage.depth
        return np.array([self._white_power(component) for component in self.components])

    def noise_power(self, lmax: int) -> NDArray:
        """The co-add's N_l, white plus red, with the beam not divided out: `(c, lmax + 1)`."""
        ell, rows = np.maximum(np.arange(lmax + 1), 2), []
        for component, white in zip(self.components, self.white_power(), strict=True):
            knee, slope, curve = (self._of(name, component) for name in ("knee", "slope", "noise_curve"))
            power = np.full(lmax + 1, white) if curve is None else curve[np.minimum(ell, curve.size - 1)]
            if self.ivar is not None:  # a curve can only add to the pixels' own noise
                power = np.maximum(power, white)
            rows.append(power + white * (knee / ell) ** slope)
        return np.array(rows)

    def foreground_power(self, lmax: int) -> NDArray:
        """C_l of the foregrounds, constant past the end of their curves: `(c, lmax + 1)`."""
        ell, curves = np.arange(lmax + 1), [self._of("foreground", c) for c in self.components]
        rows = [0.0 * ell if cl is None else cl[np.minimum(ell, cl.size - 1)] for cl in curves]
        return np.array(rows) * (ell >= 2)

    def _of(self, name: str, component: str) -> Any:
        return getattr(self, f"{name}_{'t' if component == 't' else 'p'}")

    def _white_power(self, component: str) -> float:
        level, curve = self._of("noise", component), self._of("noise_curve", component)
        if curve is not None:
            low, high = self.limits(component)
            return float(curve[low : high + 1].min())
        if level is None and component != "t" and self.noise_t is not None:
            level = np.sqrt(2) * self.noise_t
        if level is None:
            kind = "t" if component == "t" else "p"
            raise InputError(f"Fields {self.fields} need noise_{kind}, noise_curve_{kind} or an ivar.")
        return (level * ARCMIN) ** 2

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    def _check_numbers(self) -> None:
        for item in dataclasses.fields(self):
            name, value = item.name, getattr(self, item.name)
            if value is None:
                continue
            if name.startswith(("lmin", "lmax")):
                if not isinstance(value, int | np.integer) or value < 2:
                    raise InputError(f"{name} must be a whole number of at least 2, not {value!r}.")
                self._set(name, int(value))
            elif name.startswith(("knee", "slope", "beam_fwhm")) or name in ("noise_t", "noise_p"):
                number = isinstance(value, int | float | np.number)
                if not number or not 0 <= float(value) < np.inf:
                    raise InputError(f"{name} must be a finite number that is not negative, not {value!r}.")
        for component in self.components:
            low, high = self.limits(component)
            if not low < high <= self.lmax or self.lmax < 8:
                raise InputError(
                    f"The multipole range of {component.upper()} is {low} to {high}. It must not be empty "
                    f"or go past lmax = {self.lmax}, and lmax must be at least 8."
                )
        if self.beam is None and self.beam_fwhm is None:
            raise InputError("The experiment needs a beam_fwhm or a beam.")
        if self.pixel_window not in (None, True, False):
            raise InputError(f"pixel_window must be true or false, not {self.pixel_window!r}.")
        if self.split_weights is not None and not all(0 < weight < np.inf for weight in self.split_weights):
            raise InputError("split_weights must be positive.")
        if self.stripes is not None and (np.shape(self.stripes) != (2,) or min(self.stripes) < 0):
            raise InputError("stripes must be two multipoles, (l_x, l_y), that are not negative.")
