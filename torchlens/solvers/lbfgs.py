"""L-BFGS ascent from gradients alone, from a first guess of the inverse Hessian."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from torchlens.errors import ConvergenceError

MEMORY = 10
# The gradient of a sound ascent overshoots its first size by far less than this.
BLOW_UP = 10.0
# Bounds on how far the secant may move from the trial step, as its multiple.
SECANT = (0.1, 3.0)


@dataclass
class Step:
    """The state after one more gradient."""

    point: Tensor  # the best estimate of the maximum
    remaining: Tensor  # the quasi-Newton estimate of the way left from the last point that was judged
    slope: float  # the norm of the gradient there
    length: float  # of the step to `point`, as a multiple of `remaining`


class InverseHessian:
    def __init__(
        self, dot: Callable[[Tensor, Tensor], float], initial: Callable[[Tensor], Tensor] = torch.clone
    ) -> None:
        self.dot, self.initial = dot, initial
        self.pairs: deque[tuple[Tensor, Tensor, float]] = deque(maxlen=MEMORY)

    def update(self, step: Tensor, fall: Tensor, least: float = 0.0) -> float:
        """Learn from the gradient's fall over a step, if the curvature, which is returned, tops `least`."""
        curvature = self.dot(step, fall)
        if curvature > least:
            self.pairs.append((step, fall, curvature))
        return curvature

    def forget(self) -> None:
        """Drop the last pair."""
        if self.pairs:
            self.pairs.pop()

    def __call__(self, gradient: Tensor) -> Tensor:
        direction, weights = gradient.clone(), []
        for step, fall, curvature in reversed(self.pairs):
            weights.append(self.dot(step, direction) / curvature)
            direction.sub_(fall, alpha=weights[-1])
        direction = self.initial(direction)
        for step, fall, curvature in self.pairs:
            direction.add_(step, alpha=weights.pop() - self.dot(fall, direction) / curvature)
        return direction


def ascend(
    gradient: Callable[[Tensor], Tensor],
    start: Tensor,
    dot: Callable[[Tensor, Tensor], float],
    length: float,
    secant: bool,
    initial: Callable[[Tensor], Tensor] = torch.clone,
    least_curvature: Callable[[Tensor], float] = lambda step: 0.0,
) -> Iterator[Step]:
    """Yield a step for each evaluation of the gradient, without end: the caller decides when to stop.

    Steps are `length` times the quasi-Newton step. With `secant` that is only a trial: the point and its
    gradient are then interpolated to the top of the line, at no further evaluation, and the next trial
    takes that length. On a quadratic this is conjugate gradients.

    Gradients may be rough, and the secant would carry an error on for ever. So after one that has grown,
    the last pair is dropped and the next gradient is taken as it is. Nor is anything learnt from a
    step that shows less than its `least_curvature`: the next one would be far too long.
    """
    inverse = InverseHessian(dot, initial)
    point, uphill = start, gradient(start)
    del start
    first = math.sqrt(dot(uphill, uphill))
    previous, usual = math.inf, length
    while True:
        slope = math.sqrt(dot(uphill, uphill))
        if not slope <= BLOW_UP * first:
            raise ConvergenceError(
                f"The iteration diverged: its gradient went from {first:.3g} to {slope:.3g}."
            )
        grew, previous = secant and slope > previous, slope
        if grew:
            inverse.forget()
            length = max(length, usual / 2)
        direction = inverse(uphill)
        step = length * direction
        trial = point + step
        yield Step(trial, direction, slope, length)

        if grew:
            point, uphill, previous = trial, gradient(trial), math.inf
            continue
        fall = uphill - gradient(trial)
        least = least_curvature(step)
        curvature = inverse.update(step, fall, least)
        share = 1.0
        if secant and curvature > least:
            share = min(max(dot(step, uphill) / curvature, SECANT[0]), SECANT[1])
            length = float(min(length * share, 1.0))
        reached = uphill.sub(fall, alpha=share)
        if share > 1 and dot(reached, reached) > slope**2:  # going further only magnifies errors
            share, reached = 1.0, uphill - fall
        point, uphill = point.add(step, alpha=share), reached
