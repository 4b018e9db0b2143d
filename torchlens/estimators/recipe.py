"""How the MAP is iterated, and when it stops."""

from dataclasses import dataclass, replace

import numpy as np

from torchlens.errors import ConvergenceError, InputError, choose
from torchlens.estimators.estimate import Iteration

# The lensing grid's band limit over the unlensed sky's. Aliasing on the coarse grid moves the maximum by
# under 0.01 standard deviations; on the fine one the gradient is good to 1e-4 at every L.
COARSE_GRID, FINE_GRID = 1.2, 2.0
PAPER_STEPS, MAX_STEPS = 5, 60
# By default the iteration stops this many posterior standard deviations from the maximum; or, once it has
# done better than the paper's steps can, when what is left is this share of the signal's amplitude.
DISTANCE, SHARE = 0.06, 0.1
# With a sky's own Hessian the first step is nearly whole. The paper's steps are beaten once the gradient has
# fallen to this share of the first, which depends neither on the noise nor on the unobserved sky. The share
# of the signal, most of which is then under the mask, only guards against a start that was far off.
NEWTON_LENGTH, NEWTON_FALL, NEWTON_SHARE = 0.9, 0.3, 0.5
# The error that the filter may leave in a gradient, as a share of the last one. It adds in quadrature to
# what the next step leaves anyway, which is over half. Under the pixel filter that is less, or else the
# residual understates the error about twice.
ERROR_SHARE, PIXEL_ERROR_SHARE = 0.3, 0.1
# The error of the QE from which the pixel filter's MAP starts, over its own noise.
START_ERROR = 0.1
# A slow filter hides errors several times its residual. So each step that leaves this much of the gradient
# makes all later solves tighter by a factor, up to a limit.
STALLED, CAUTION, MOST_CAUTION = 0.9, 3.0, 30.0
# The gradient of a sound ascent zigzags by less than this factor.
RELAPSE = 3.0
# A tolerance may take the gradient down to its rounding, where it jitters by this factor.
JITTER = 1.25


@dataclass(frozen=True)
class Recipe:
    steps: int | None
    tolerance: float | None
    secant: bool
    oversampling: float
    length: float = 0.5
    curl: bool = False  # whether the curl is reconstructed too
    newton: bool = False  # whether the first guess of the Hessian is the sky's own
    error_share: float = ERROR_SHARE

    @property
    def rows(self) -> int | slice:
        """Which of the potential and the curl are reconstructed."""
        return slice(2) if self.curl else 0

    @staticmethod
    def named(name: str, tolerance: float | None = None, steps: int | None = None) -> "Recipe":
        if tolerance is not None and (steps is not None or not 0 < tolerance < 1):
            raise InputError("Give either a tolerance between 0 and 1 or a number of steps, not both.")
        if steps is not None and (steps != int(steps) or steps < 1):
            raise InputError(f"steps must be a whole number of at least 1, not {steps!r}.")
        if choose("recipe", name, ("fast", "paper")) == "fast":
            return Recipe(
                steps, tolerance, True, FINE_GRID if tolerance and tolerance < 0.02 else COARSE_GRID
            )
        if tolerance is not None:
            raise InputError("The paper's recipe takes a fixed number of steps, and no tolerance.")
        return Recipe(steps or PAPER_STEPS, None, False, FINE_GRID)

    def for_pixel_filter(self, newton: bool) -> "Recipe":
        length = NEWTON_LENGTH if newton else self.length
        return replace(self, newton=newton, length=length, error_share=PIXEL_ERROR_SHARE)

    def gradient_error(self, gradients: list[float]) -> float:
        """A search that corrects itself needs only a gradient that points the right way.

        The error and the earlier `gradients` are in units of the gradient's noise, which is about the first.
        """
        if not self.secant:
            return 5e-4
        if not gradients:
            return ERROR_SHARE
        least = np.minimum.accumulate(gradients)
        stalls = int((gradients[1:] > STALLED * least[:-1]).sum())
        return self.error_share * min(least[-1], 1) / min(CAUTION**stalls, MOST_CAUTION)

    def finished(self, history: list[Iteration]) -> bool:
        first, last = history[0], history[-1]
        least = min(step.gradient for step in history)
        if self.steps is not None:
            relapsed = last.gradient > RELAPSE * least and last.distance > DISTANCE
            if last.step == self.steps > 2 and (relapsed or last.gradient > first.gradient):
                raise ConvergenceError(
                    f"The iteration diverged: its gradient rose from {least:.3g} to {last.gradient:.3g}."
                )
            return last.step == self.steps
        near = last.distance <= (self.tolerance or DISTANCE)
        if self.newton:
            enough = last.gradient <= NEWTON_FALL * first.gradient and last.share <= NEWTON_SHARE
        else:
            enough = last.step >= PAPER_STEPS and last.share <= SHARE
        # A distance that is estimated while the gradient grows cannot be trusted.
        if self.tolerance is None and (near or enough) and last.gradient == least:
            return True
        if self.tolerance is not None and near and last.gradient <= JITTER * least:
            return True
        if last.step == MAX_STEPS:
            raise ConvergenceError(
                f"The MAP did not converge in {MAX_STEPS} steps: it is still {last.distance:.3g} standard "
                "deviations from a maximum."
            )
        return False
