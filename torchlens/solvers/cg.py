"""Conjugate gradients on a batch of right-hand sides that share one operator."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from torchlens.errors import ConvergenceError


class System(ABC):
    """A symmetric positive operator, applied in two halves: `A p = backward(p, forward(p))`.

    The first half gives an image of p that is linear in p. The solver returns the image of the
    solution with it, which saves the caller that half of the operator. The first axis is the batch.
    """

    @abstractmethod
    def forward(self, p: Tensor) -> Tensor: ...

    @abstractmethod
    def backward(self, p: Tensor, image: Tensor) -> Tensor: ...

    @abstractmethod
    def dot(self, a: Tensor, b: Tensor) -> Tensor:
        """The inner product of each item, in float64."""

    def precondition(self, residual: Tensor) -> Tensor:
        return residual


@dataclass
class Solution:
    value: Tensor
    image: Tensor
    residual: Tensor
    steps: list[int]


def conjugate_gradients(
    system: System,
    value: Tensor,
    image: Tensor,
    residual: Tensor,
    tolerance: float | Tensor,
    max_steps: int,
    min_steps: int = 0,
) -> Solution:
    """Improve `value`, given its image and its residual `b - A value`. All three are updated in place.

    Each item stops when its own preconditioned residual, which estimates its error in the operator's
    norm, is within tolerance. From then on it costs nothing.
    """
    count = len(value)
    limit = torch.as_tensor(tolerance, dtype=torch.float64).cpu().expand(count)
    steps = [0] * count
    active = list(range(count))
    left = residual
    direction, previous = None, torch.ones(count, dtype=torch.float64, device=value.device)
    for step in range(max_steps + 1):
        search = system.precondition(residual)
        product = system.dot(residual, search)
        error = product.sqrt().cpu()
        if not error.isfinite().all():
            raise ConvergenceError("Conjugate gradients diverged. Try precision='double'.")
        going = (error > limit[active] * (step >= min_steps)).nonzero().flatten().tolist()
        if len(going) < len(active) and residual is not left:
            left[active] = residual
        if not going:
            return Solution(value, image, left, steps)
        if step == max_steps:
            break
        if len(going) < len(active):
            active = [active[i] for i in going]
            residual, search, product, previous = (x[going] for x in (residual, search, product, previous))
            direction = None if direction is None else direction[going]

        if direction is None:
            direction = search.clone() if search is residual else search
        else:
            direction.mul_(_scalars(product / previous, direction)).add_(search)
        del search
        previous = product
        half = system.forward(direction)
        applied = system.backward(direction, half)
        length = product / system.dot(direction, applied)
        residual.addcmul_(applied, _scalars(length, applied), value=-1)
        for row, item in enumerate(active):
            value[item].addcmul_(direction[row], length[row].to(value.real.dtype))
            image[item].addcmul_(half[row], length[row].to(value.real.dtype))
            steps[item] += 1
        del half, applied
    raise ConvergenceError(
        f"Conjugate gradients did not converge in {max_steps} steps: the error is "
        f"{float((error / limit[active]).max()):.3g} times the tolerance. Try precision='double'."
    )


def _scalars(values: Tensor, like: Tensor) -> Tensor:
    return values.to(like.real.dtype).reshape(-1, *[1] * (like.ndim - 1))
