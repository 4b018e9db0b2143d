"""Modes that distant bins share, such as a calibration, a beam or a foreground, told apart from chance.

A raw matrix is taken as a local part, which joins only nearby bins, plus a few modes, plus noise like that
of a sample covariance. Whitened by the local part, a mode is a direction whose variance is not 1.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from torchlens.bandpowers.layout import Layout

# A mode must lower -2 ln L by MARGIN, and by PENALTY for each term of its shape. Chance gives up to 2 a term.
MARGIN, PENALTY = 5.0, 2.5
MOST_MODES = 16
SMOOTH_TERMS = 6  # in each spectrum
PASSES = 6  # each cuts what the local part still holds of the modes
# At first a mode may hide in the local part or pass for noise, so these passes take modes more readily.
TRIAL_PASSES = 2
TINY = 1e-12


@dataclass(frozen=True, eq=False)
class Separation:
    """`modes` is their covariance, `rest` the raw matrix without it, and `root` that of the local part."""

    modes: NDArray
    rest: NDArray
    root: NDArray
    samples: float

    @property
    def found(self) -> bool:
        return bool(self.modes.any())


def separate(
    raw: NDArray,
    layout: Layout,
    local: Callable[[NDArray], NDArray],
    signals: Sequence[NDArray],
    samples: float | None = None,
    cautious: bool = False,
) -> Separation:
    """Fit the local part and the modes by turns. `local` gives a square root of a matrix's local part.

    A mode is a smooth curve, alone or times one of the `signals`; or else the errors times a curve as rough
    as it needs. Without `samples`, the noise is measured from the matrix. If `cautious`, any excess in a
    common mode counts as real.
    """
    smooth = layout.cosines[:, : SMOOTH_TERMS * len(layout.centres)]
    expected = [smooth]
    for signal in filter(np.any, signals):  # term by term, the signal times a curve and the curve alone
        expected.append(np.stack([signal[:, None] * smooth, smooth], axis=-1).reshape(len(raw), -1))
    rest = raw
    for done in range(PASSES):
        root = local(rest)
        inverse = np.linalg.inv(root)
        white = inverse @ raw @ inverse.T
        noise = samples or equivalent_samples(inverse @ rest @ inverse.T, layout)
        if samples is None and done < TRIAL_PASSES:
            noise = max(noise, _fewest_samples(white))
        any_shape = np.linalg.norm(root, axis=1, keepdims=True) * layout.cosines
        bases = [np.linalg.qr(inverse @ shapes)[0] for shapes in (*expected, any_shape)]
        directions = _significant(
            white, bases, noise, -PENALTY if cautious or done < TRIAL_PASSES else MARGIN
        )
        if directions.size == 0:
            return Separation(np.zeros_like(raw), raw, local(raw), noise)
        others = _without(directions)
        rest = root @ (others @ white @ others + directions @ directions.T) @ root.T
    variances, turn = np.linalg.eigh(directions.T @ white @ directions)
    shapes = root @ directions @ turn
    return Separation(shapes * np.maximum(variances - 1, 0) @ shapes.T, rest, root, noise)


def equivalent_samples(white: NDArray, layout: Layout) -> float:
    """How many simulations would leave a whitened matrix as rough as this one is between distant bins."""
    far = layout.distant
    within = np.diff(np.repeat(np.arange(len(layout.counts)), layout.counts)) == 0
    cells = far[1:, 1:] & far[:-1, :-1] & far[1:, :-1] & far[:-1, 1:] & np.outer(within, within)
    squares = np.sum(cells * np.diff(np.diff(white, axis=0), axis=1) ** 2 / 4, axis=1)
    if squares.sum() < TINY:
        return 1 / TINY
    # Where the noise is uneven, as that of splits is, it is the noisiest rows that make false modes.
    return float(1 / np.average(squares / np.maximum(cells.sum(1), 1), weights=squares))


def _fewest_samples(matrix: NDArray) -> int:
    """A sample covariance has at least as many as its rank. An indefinite matrix sets no such limit."""
    values = np.linalg.eigvalsh(matrix)
    rounding = 1e-6
    return 0 if values[0] < -rounding else int(np.sum(values > rounding))


def _significant(white: NDArray, bases: list[NDArray], samples: float, first_margin: float) -> NDArray:
    """Orthonormal directions with more variance than chance gives, each in the first columns of a basis."""
    found = np.zeros((len(white), 0))
    while found.shape[1] < min(MOST_MODES, len(white) // 2):
        others = _without(found)
        left = others @ white @ others
        score, direction = max(
            (_likeliest(left, basis, samples) for basis in bases), key=lambda pair: pair[0]
        )
        if score <= (MARGIN if found.size else first_margin):
            break
        found = np.linalg.qr(np.c_[found, direction])[0]
    return found


def _likeliest(white: NDArray, basis: NDArray, samples: float) -> tuple[float, NDArray]:
    """The mode that most lowers -2 ln L, less the penalty for its terms."""
    size, projected = basis.shape[1], basis.T @ white @ basis
    lengths = np.unique(np.geomspace(1, size, 2 * size.bit_length()).round().astype(int))
    variances = np.array([max(np.linalg.eigvalsh(projected[:n, :n])[-1], 1) for n in lengths])
    scores = samples * (variances - 1 - np.log(variances)) - PENALTY * lengths
    n = lengths[np.argmax(scores)]
    return float(scores.max()), basis[:, :n] @ np.linalg.eigh(projected[:n, :n])[1][:, -1]


def _without(directions: NDArray) -> NDArray:
    return np.eye(len(directions)) - directions @ directions.T
