"""The statistics of the covariance study, beside the values of Balkenhol & Reichardt (2022)."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from torchlens.analysis.study import ALL, CHECKED, FITTED, Settings, Study, Variant
from torchlens.bandpowers.advice import ONE_SIGMA
from torchlens.bandpowers.conditioning import SCHEMES
from torchlens.bandpowers.cosmology import PARAMETERS, THETA_RANGE
from torchlens.errors import ConvergenceError

RESAMPLINGS = 400
NO = np.nan
WIDE = [Variant(30, 10, ALL, 100, late) for late in (False, True)]  # the paper does not say which
# Tables A1 and A2, and the text. For diagonal, moderate and deep: the error's underestimate in per cent,
# the median shift, and half the central 68% of the shifts.
PAPER = {
    Variant(30, 10): ((5.8, 3.5, 0.3), (0.16, 0.17, 0.00), (0.44, 0.47, 0.11)),
    Variant(50, 10): ((4.4, 2.1, 0.2), (0.17, 0.16, 0.03), (0.26, 0.26, 0.11)),
    Variant(100, 10): ((2.4, 0.0, -0.7), (0.13, 0.13, 0.00), (0.19, 0.21, 0.14)),
    Variant(30, 6.4): ((4.5, 2.1, 0.0), (0.14, 0.13, 0.02), (0.31, 0.33, 0.11)),
    Variant(50, 6.4): ((3.5, 0.9, -0.2), (0.12, 0.11, 0.01), (0.23, 0.22, 0.12)),
    Variant(100, 6.4): ((3.4, 0.6, -0.2), (0.07, 0.07, -0.01), (0.15, 0.16, 0.13)),
    Variant(30, 2): ((3.3, 0.5, -0.3), (0.09, 0.08, 0.02), (0.17, 0.17, 0.13)),
    Variant(50, 2): ((3.3, 0.5, -0.1), (0.08, 0.08, 0.02), (0.13, 0.14, 0.12)),
    Variant(100, 2): ((2.8, 0.1, -0.4), (0.11, 0.11, 0.04), (0.14, 0.15, 0.16)),
    Variant(30, 10, "TT"): ((4.8, 1.3, 0.6), (0.07, 0.07, 0.00), (0.15, 0.16, 0.07)),
    Variant(30, 10, "TE"): ((2.8, 1.4, 0.4), (0.02, 0.01, 0.00), (0.15, 0.15, 0.07)),
    Variant(30, 10, "EE"): ((3.9, 3.2, 0.4), (0.10, 0.10, 0.00), (0.29, 0.32, 0.08)),
    Variant(30, 10, "TT,TE"): ((4.7, 2.1, 0.4), (0.10, 0.09, 0.00), (0.23, 0.23, 0.09)),
    Variant(30, 10, "TT,EE"): ((5.4, 3.1, 0.5), (0.10, 0.13, 0.00), (0.36, 0.40, 0.09)),
    Variant(30, 10, "TE,EE"): ((4.1, 2.9, 0.3), (0.09, 0.09, 0.02), (0.32, 0.34, 0.10)),
    **dict.fromkeys(WIDE, ((NO, 0.1, NO), (NO, NO, NO), (NO, 0.21, NO))),
}
PAPER_NEGATIVE = {  # per cent, for none, diagonal, moderate and deep
    Variant(30, 10): (24, 0.4, 0.3, 0),
    Variant(50, 10): (19, 0.03, 0.02, 0),
    Variant(100, 10): (12, 0, 0, 0),
    Variant(30, 6.4): (20, NO, NO, 0),
    Variant(30, 2): (14, NO, NO, 0),
    **dict.fromkeys(WIDE, (17, 0.02, 0.01, 0)),
}
PAPER_FIVE, PAPER_FIVE_SURVEYS = (0.44, 0.50, 0.11), 100
PAPER_EIGENVALUES = (39, 14, 14, 0)  # per cent that are off by more than a fifth


def median(values: NDArray) -> NDArray:
    return np.median(values, axis=0)


def scatter(values: NDArray) -> NDArray:
    """Half the central 68%."""
    return np.ptp(np.quantile(values, ONE_SIGMA, axis=0), axis=0) / 2


def mean(values: NDArray) -> NDArray:
    return values.mean(0)


def bootstrap(statistic: Callable[[NDArray], NDArray], values: NDArray) -> tuple[NDArray, NDArray]:
    """A statistic over the first axis, and its Monte Carlo error."""
    draws = np.random.default_rng(0).integers(len(values), size=(len(values), RESAMPLINGS))
    return statistic(values), statistic(values[draws]).std(0)


class Findings:
    """Every survey's results in `found`, and by variant `(surveys, schemes)` for those `kept` by the cuts."""

    def __init__(self, study: Study) -> None:
        self.study, self.settings = study, study.settings
        loaded = [study.store.load(task) for task in study.tasks["fits"]]
        self.found = {name: np.array([each[name] for each in loaded]) for name in loaded[0]}
        self.kept, self.shifts, self.errors = {}, {}, {}
        for index, (variant, (truth, model)) in enumerate(
            zip(self.settings.variants, study.truths, strict=True)
        ):
            fisher = THETA_RANGE / np.linalg.norm(truth.whiten(model.terms[1]))
            best, error = np.moveaxis(self.found["theta"][:, index], -1, 0)
            self.kept[variant] = kept = _survivors(np.hstack([best, error]))
            self.shifts[variant] = (best[kept, 1:] - best[kept, :1]) / fisher
            self.errors[variant] = error[kept, 1:] / error[kept, :1]
        if not all(kept.any() for kept in self.kept.values()):
            raise ConvergenceError(
                "In some case no survey constrains theta_MC. Raise lmax, or lower the noise."
            )

    @cached_property
    def eigenvalues(self) -> NDArray:
        """The main case's, `(surveys, schemes, size)`: absolute, in increasing order, over the true ones."""
        return np.sort(np.abs(self.found["eigenvalues"])) / self.study.truths[0][0].eigenvalues

    def markdown(self) -> str:
        s = self.settings
        same = (s.simulations, s.lmax) == (Settings.simulations, Settings.lmax)
        paper, negatives = (PAPER, PAPER_NEGATIVE) if same else ({}, {})
        head, main = ["Splits", "Noise", "Spectra", "Bin"], s.variants[0]
        parts = [
            "# Covariance study",
            f"{s.surveys} surveys, each with {s.simulations} signal simulations. Noise is in uK arcmin. "
            "Errors are those of the Monte Carlo, and the paper's values are in brackets.",
        ]
        statistics = (
            (
                "Error of theta_MC underestimated, %",
                median,
                {v: 100 * (1 - e) for v, e in self.errors.items()},
                1,
            ),
            ("Median shift / sigma", median, self.shifts, 2),
            ("Extra scatter / sigma", scatter, self.shifts, 2),
        )
        for index, (title, statistic, values, digits) in enumerate(statistics):
            rows = (
                _label(v)
                + _cells(bootstrap(statistic, values[v]), paper[v][index] if v in paper else (), digits)
                for v in s.variants
            )
            parts.append(_table(f"{title} (Tables A1 and A2)", [*head, *FITTED[1:]], rows))
        rows = (
            _label(v)
            + _cells(bootstrap(mean, 100 * self.found["negative"][:, i]), negatives.get(v, ()), 2, "g")
            for i, v in enumerate(s.variants)
            if v.spectra == ALL
        )
        parts.append(_table("Negative eigenvalues, %", [*head, *SCHEMES], rows))
        return "\n\n".join([*parts, *self._main_case(main in paper and main == next(iter(PAPER)))]) + "\n"

    def _main_case(self, compare: bool) -> list[str]:
        best, errors = self.found["parameters"].transpose(2, 0, 1, 3)
        shifts = (best[:, 1:] - best[:, :1]) / errors[:, :1]

        def geometric(values: NDArray) -> NDArray:
            return scatter(values).prod(-1) ** (1 / len(PARAMETERS))

        rows = [
            [str(n), *_cells(bootstrap(geometric, shifts[:n]), PAPER_FIVE * compare, 2)]
            for n in sorted({min(PAPER_FIVE_SURVEYS, len(shifts)), len(shifts)})
        ]
        parts = [
            _table("Extra scatter / sigma of five parameters, linearised", ["Surveys", *FITTED[1:]], rows)
        ]
        if self.settings.cobaya:
            cobaya = self.study.store.load(self.study.tasks["cobaya"][0])["change"]
            fits = {"linearised": best[0, FITTED.index(CHECKED)], "Cobaya and CAMB": cobaya}
            rows = [[name, *(f"{x:.2f}" for x in change / errors[0, 0])] for name, change in fits.items()]
            parts.append(
                _table(f"First survey, {CHECKED}: (fit - truth) / sigma", ["Fit", *PARAMETERS], rows)
            )
        off = 100 * np.mean(np.abs(self.eigenvalues - 1) > 0.2, axis=-1)
        rows = [_cells(bootstrap(mean, off), PAPER_EIGENVALUES * compare, 1, "g")]
        parts.append(_table("Eigenvalues off by more than a fifth, %", SCHEMES, rows))
        ratio, error = bootstrap(mean, self.found["variances"].mean(1))
        fewest = min(kept.mean() for kept in self.kept.values())
        return [
            *parts,
            f"Raw variances over the true ones: {ratio:.4f} ± {error:.4f}. "
            f"At least {fewest:.1%} of the surveys pass the cuts on outliers.",
        ]


def _survivors(values: NDArray) -> NDArray:
    """The paper's cuts: a peak in the range with every scheme, then five rounds of clipping at 5 sigma."""
    kept = np.isfinite(values).all(1)
    for _ in range(5 * kept.any()):
        kept &= (np.abs(values - median(values[kept])) <= 5 * values[kept].std(0)).all(1)
    return kept


def _label(variant: Variant) -> list[str]:
    width = f"{variant.width}{', after conditioning' * variant.late}"
    return [str(variant.splits), f"{variant.depth:g}", variant.spectra.replace(",", " "), width]


def _cells(found: tuple[NDArray, NDArray], paper: Sequence[float], digits: int, form: str = "") -> list[str]:
    cells = [
        f"{value:z.{digits}f} ± {error:.{digits + (error < 0.5 / 10**digits)}f}" if error else f"{value:g}"
        for value, error in zip(*found, strict=True)
    ]
    for index, value in enumerate(paper):
        cells[index] += "" if np.isnan(value) else f" ({value:{form or f'.{digits}f'}})"
    return cells


def _table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))
    return "\n".join([f"## {title}\n", *lines])
