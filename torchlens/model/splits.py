"""Splits as the estimators take them: checked, on a common beam, and reduced to `N^-1 d`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations, permutations
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from torchlens.errors import InputError, SplitError
from torchlens.model.coverage import BAD
from torchlens.model.experiment import ARCMIN, Experiment
from torchlens.model.fields import spin_fields
from torchlens.model.noise import Noise
from torchlens.model.taper import require_untapered
from torchlens.model.theory import Theory
from torchlens.sphere import almxfl, dot, lmax_of, spectrum
from torchlens.sphere.pixels import Pixels, pixels_of


def inspected(splits: Any, experiment: Experiment) -> tuple[Sequence, Pixels | None, NDArray | None]:
    """The splits as a sequence, their pixels (None for alm), and the plane of bad pixels that have weight."""
    try:
        items = [item if isinstance(item, Tensor | np.ndarray) else np.asarray(item) for item in splits]
    except (TypeError, ValueError):
        items = []
    if not items or any(item.shape != items[0].shape for item in items):
        raise InputError("The splits must be an array, or a list of arrays that all have one shape.")
    first, count = items[0], len(experiment.components)
    harmonic = first.is_complex() if isinstance(first, Tensor) else np.iscomplexobj(first)
    car = hasattr(first, "wcs") or (experiment.pixels is not None and len(experiment.pixels.shape) == 2)
    if first.ndim != 2 + (car and not harmonic) or len(first) != count:
        order = experiment.components.upper() if harmonic else {1: "I", 2: "QU", 3: "IQU"}[count]
        raise InputError(
            f"Fields {experiment.fields} need splits of shape (n_splits, {count}, ...) with the components "
            f"{', '.join(order)}, not {(len(items), *first.shape)}. CAR maps must be pixell maps."
        )
    if harmonic:
        _check_alm(items, experiment)
        return items, None, None
    pixels = (
        experiment.pixels if experiment.pixels and car and not hasattr(first, "wcs") else pixels_of(first)
    )
    pixels.check(first.shape, "Splits")
    if any(pixels_of(item) != pixels for item in items if hasattr(item, "wcs")):
        raise InputError(f"The first split is on {pixels}, and the others must be too.")
    experiment.require_room(pixels)
    bad = np.zeros(pixels.shape, bool)
    for index, item in enumerate(items):
        for plane in item:
            bad |= _bad(plane)
        if experiment.coverage is None and bad.any():
            raise SplitError(
                "bad pixels",
                (index,),
                f"Split {index} has {bad.sum()} pixels that are NaN, infinite or UNSEEN.",
                "Give the experiment a mask or an ivar, so that they can have zero weight.",
            )
    if experiment.coverage is not None:
        bad &= experiment.coverage.mask > 0
        require_untapered(items, experiment.coverage, bad, experiment.lmax)
    return items, pixels, bad if bad.any() else None


def inspected_twins(
    twins: Any, experiment: Experiment, n_splits: int, pixels: Pixels | None, bad: NDArray | None
) -> tuple[Sequence, NDArray | None]:
    """The cleaned splits as a sequence, and the pixels that are bad in them or in the data."""
    items, own, more = inspected(twins, experiment)
    if (len(items), own) != (n_splits, pixels):
        raise InputError(
            f"There are {len(items)} as {own or 'alm'}, but each of the {n_splits} splits as "
            f"{pixels or 'alm'} needs a twin of the same kind."
        )
    return items, more if bad is None else bad if more is None else bad | more


@contextmanager
def about_cleaned(n_splits: int) -> Iterator[None]:
    """Say that a fault is of the cleaned splits, which are numbered after the others."""
    try:
        yield
    except SplitError as error:
        indices = tuple(n_splits + index for index in error.splits)
        raise SplitError(
            error.cause, indices, f"Of the cleaned splits: {error.finding}", error.remedy
        ) from None
    except InputError as error:
        raise InputError(f"Of the cleaned splits: {error}") from None


def _bad(values: Any) -> NDArray:
    if isinstance(values, Tensor):
        return (~(values.abs() < BAD)).cpu().numpy()
    return ~(np.abs(np.asarray(values)) < BAD) | np.ma.getmask(values)


def _check_alm(items: Sequence, experiment: Experiment) -> None:
    if experiment.coverage is not None:
        raise InputError("An experiment with an ivar or a mask needs the splits as maps, not as alm.")
    lmax = lmax_of(items[0])
    if lmax < experiment.lmax:
        raise InputError(f"The splits end at l = {lmax}, below lmax = {experiment.lmax}. Lower lmax.")
    for index, item in enumerate(items):
        if _bad(item).any():
            raise InputError(f"Split {index} has coefficients that are NaN or infinite.")


@dataclass(frozen=True, eq=False)
class Data:
    # N^-1 d of each split: its components, and then those of its cleaned twin if it has one.
    weighted: Tensor = field(repr=False)
    noise: Noise = field(repr=False)

    @property
    def plain(self) -> Tensor:
        """`weighted` without the cleaned twins."""
        return self.weighted[:, : len(self.noise.components)]

    @property
    def n_splits(self) -> int:
        return len(self.weighted)

    @property
    def weights(self) -> NDArray:
        return self.noise.experiment.weights(self.n_splits)

    @property
    def sky_fraction(self) -> float:
        return self.noise.sky_fraction

    @property
    def assumed_levels(self) -> dict[str, float]:
        """The co-add's noise in the filter, in uK arcmin, over the upper half of each range."""
        return self._levels(self.noise.power)

    @property
    def noise_levels(self) -> dict[str, float]:
        """The same, measured from the differences of the splits."""
        if self.n_splits < 2:
            return {}
        return self._levels(self.noise.power * self.difference_power * self._upper_half)

    @property
    def difference_power(self) -> NDArray:
        """The power of `N^-1` times the co-add's noise, from the differences of the splits."""
        pairs = list(zip(self.weights, self.plain, strict=True))
        mean = sum(weight * split for weight, split in pairs)
        powers = [w * spectrum(split - mean).cpu().numpy() for w, split in pairs]
        return np.sum(powers, 0) / (self.n_splits - 1)

    def require_match(self, n_splits: int, pixels: Pixels | None, bad: NDArray | None) -> None:
        """Refuse a simulation that cannot be treated exactly as these data."""
        if (n_splits, pixels) != (self.n_splits, self.noise.pixels):
            raise InputError(
                f"The simulation has {n_splits} splits as {pixels or 'alm'}, but the data have "
                f"{self.n_splits} as {self.noise.pixels or 'alm'}."
            )
        if bad is not None and self.noise.coverage is not None and self.noise.coverage.mask[bad].any():
            raise InputError("The simulation has NaN, infinite or UNSEEN pixels where the data have none.")

    def check_power(self, theory: Theory) -> None:
        """Refuse data that are not the sky in uK with COSMO polarisation."""
        noise = self.noise
        sky = np.array([theory.lensed[2 * c][: noise.lmax + 1] for c in noise.components])
        for index, (split, weight) in enumerate(zip(self.plain, self.weights, strict=True)):
            measured, expected = spectrum(split).cpu().numpy(), noise.expected_power(sky, 1 / weight)
            for row, component in enumerate(noise.components.removesuffix("b")):
                ratios = measured[row, noise.used[row]] / expected[row, noise.used[row]]
                low, middle, high = np.percentile(ratios, [10, 50, 90])
                if high < 1e-4 or low > 1e3:
                    raise SplitError(
                        "units",
                        (index,),
                        f"Split {index} has {middle:.2g} times the {component.upper()} power of the "
                        "theory plus noise.",
                        "Maps must be in uK: check the units, the beam and the noise.",
                    )
            if "e" in noise.components:
                clear = noise.used[-2:].all(0) & (expected[-2] > 10 * expected[-1])
                e, b = (measured[-2:, clear] / expected[-2, clear]).sum(1)
                if clear.sum() > 8 and e > 0.2 * clear.sum() and b > 0.6 * e:
                    raise SplitError(
                        "polarization",
                        (index,),
                        f"Split {index} has about as much B power as E.",
                        "Either the sign of U is wrong (polarization must be COSMO, not IAU) or the noise "
                        "is far above the stated level.",
                    )

    def check_independence(self) -> None:
        """Refuse splits that share their noise: the cross-only estimators would keep its bias."""
        scale, splits = np.sqrt(self._upper_half), self.plain

        def size(alm: Tensor) -> float:
            scaled = almxfl(alm, scale)
            return float(dot(scaled, scaled).sum())

        apart, floor = np.zeros((self.n_splits, self.n_splits)), 1e-8 * size(splits[0])
        for i, j in combinations(range(self.n_splits), 2):
            apart[i, j] = apart[j, i] = size(splits[i] - splits[j])
            if apart[i, j] <= floor:
                raise SplitError(
                    "shared noise",
                    (i, j),
                    f"Splits {i} and {j} are the same map, but each needs noise of its own.",
                    "For data without noise, pass one split and cross=False.",
                )
        variances = 1 / self.weights
        for i, j, k in permutations(range(self.n_splits), 3):
            # The sum is twice the noise of i alone, unless j or k is of another sky and swamps it.
            alone, nearest = apart[i, j] + apart[i, k] - apart[j, k], min(apart[i, j], apart[i, k])
            expected = apart[j, k] * 2 * variances[i] / (variances[j] + variances[k])
            if alone < 0.02 * expected < nearest:
                raise SplitError(
                    "shared noise",
                    (i,),
                    f"Split {i} has no noise of its own: it looks like a co-add that includes splits {j} "
                    f"and {k}.",
                    "Give only the independent splits.",
                )

    @cached_property
    def _upper_half(self) -> NDArray:
        """One over the expected noise power where noise matters most, and zero elsewhere."""
        noise, ell = self.noise, np.arange(self.noise.lmax + 1)
        middles = np.array([[sum(noise.experiment.limits(c)) // 2] for c in noise.components])
        band = noise.used & (ell >= middles)
        return band / np.where(band, noise.expected_power(np.zeros(1), 1.0), 1)

    def _levels(self, power: NDArray) -> dict[str, float]:
        band = self._upper_half > 0
        return {
            "P" if spin else "T": float(np.sqrt(power[part][band[part]].mean()) / ARCMIN)
            for spin, part in spin_fields(self.noise.components)
        }
