"""Whether maps were multiplied by the mask's taper already, so that the filter would apply it twice.

Across the taper, the size of a map goes as a power of the mask: 1 if it was tapered, and otherwise 0, or
less where the noise rises to the edge. The inside of the survey takes no part, since its depth may differ.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from torchlens.errors import SplitError
from torchlens.model.coverage import Coverage

TAPER = (0.02, 0.99)  # the values of the mask that count
SAMPLE = 20_000  # pixels at most
LOG_SCATTER = 1.11  # of ln |x| for a Gaussian x
SIGNIFICANCE = 5


def require_untapered(splits: Sequence, coverage: Coverage, bad: NDArray, lmax: int) -> None:
    """Refuse a split that fades with the mask both in its values and in its steps from pixel to pixel.

    Either alone can fade in a sound map: the values near a dipole's null, the steps in an inpainted hole.
    """
    mask = coverage.mask
    inside = ((mask > TAPER[0]) & (mask < TAPER[1]) & ~bad).ravel()
    indices = np.flatnonzero(inside[:-1] & inside[1:])
    if not indices.size:
        return
    stride = -(-indices.size // SAMPLE)
    here, beside = (np.unravel_index(indices[::stride] + step, mask.shape) for step in (0, 1))
    weight = np.asarray(mask[here], float)
    # Pixels finer than the sky's modes are not independent.
    area = stride * np.broadcast_to(coverage.pixels.area, mask.shape)[here].sum()
    independent = min(weight.size, area * lmax**2 / (4 * np.pi))
    leverage = np.log(weight).std() * np.sqrt(independent)
    if leverage < SIGNIFICANCE * LOG_SCATTER:
        return
    threshold = max(0.5, SIGNIFICANCE * LOG_SCATTER / leverage)
    for index, split in enumerate(splits):
        values = _at(split, here)
        # The taper's own slope is taken out of the steps.
        steps = values - _at(split, beside) * weight / np.asarray(mask[beside])
        if min(_exponent(values, weight), _exponent(steps, weight)) > threshold:
            raise SplitError(
                "taper",
                (index,),
                f"Split {index} is already tapered: it fades with the mask, which would be applied twice.",
                "Give the maps without the taper, or divide them by it where it is not zero.",
            )


def _at(split: Any, where: tuple[NDArray, ...]) -> NDArray:
    """`(components, pixels)`, on the host."""
    index: Any = (slice(None), *where)
    if isinstance(split, Tensor):
        return split.detach()[index].double().cpu().numpy()
    return np.asarray(split)[index].astype(float)


def _exponent(values: NDArray, weight: NDArray) -> float:
    """The slope of ln |values| against ln weight. Logarithms keep bright sources from deciding it."""
    size = np.linalg.norm(values, axis=0)
    seen = size > 0
    if seen.mean() < 0.9:
        return 0.0
    x = np.log(weight[seen])
    x -= x.mean()
    return float(x @ np.log(size[seen]) / (x @ x)) if x.any() else 0.0
