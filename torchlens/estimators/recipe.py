"""How the MAP is iterated, and when it stops."""

from dataclasses import dataclass

from torchlens.errors import ConvergenceError, InputError, choose
from torchlens.estimators.estimate import Iteration

# The lensing grid's band limit over the unlensed sky's. Aliasing on the coarse grid moves the maximum by
# under 0.01 standard deviations; on the fine one the gradient is good to 1e-4 at every L.
COARSE_GRID, FINE_GRID = 1.2, 2.0
TOLERANCE = 0.2
MAX_STEPS = 60
import os

FIRST, FOLLOW = float(os.environ.get("FIRST", 0.1)), float(os.environ.get("FOLLOW", 0.2))


@dataclass(frozen=True)
class Recipe:
    steps: int | None
    tolerance: float
    secant: bool
    oversampling: float
    length: float = 0.5

    @staticmethod
    def named(name: str, tolerance: float | None = None, steps: int | None = None) -> "Recipe":
        if tolerance is not None and (steps is not None or not 0 < tolerance < 1):
            raise InputError("Give either a tolerance between 0 and 1 or a number of steps, not both.")
        if steps is not None and (steps != int(steps) or steps < 1):
            raise InputError(f"steps must be a whole number of at least 1, not {steps!r}.")
        if choose("recipe", name, ("fast", "paper")) == "paper":
            if tolerance is not None:
                raise InputError("The paper's recipe takes a fixed number of steps, and no tolerance.")
            return Recipe(steps or 5, 0.0, False, FINE_GRID)
        tolerance = tolerance or TOLERANCE
        return Recipe(steps, tolerance, True, COARSE_GRID if tolerance >= 0.02 else FINE_GRID)

    def filter_tolerance(self, last: Iteration | None) -> float:
        """The filter need only be good enough for the gradient to point the right way."""
        if not self.secant:
            return 2e-4
        return FIRST if last is None else min(FIRST, FOLLOW * last.gradient)

    def finished(self, history: list[Iteration]) -> bool:
        first, last = history[0], history[-1]
        if self.steps is None:
            if last.distance > self.tolerance and last.step == MAX_STEPS:
                raise ConvergenceError(
                    f"The MAP did not converge in {MAX_STEPS} steps: it is {last.distance:.3g} standard "
                    f"deviations from a maximum, and the tolerance is {self.tolerance:g}."
                )
            return last.distance <= self.tolerance
        if last.step == self.steps > 2 and last.gradient > first.gradient:
            raise ConvergenceError(
                f"The iteration diverged: its gradient went from {first.gradient:.3g} to {last.gradient:.3g}."
            )
        return last.step == self.steps
