from itertools import islice

import pytest
import torch

from torchlens.errors import ConvergenceError
from torchlens.solvers.lbfgs import InverseHessian, ascend

TOP = torch.linspace(-1, 1, 40).double()


def dot(a, b):
    return float(a @ b)


def last(gradient, count, **options):
    return list(islice(ascend(gradient, 0 * TOP, dot, 0.5, **options), count))[-1]


def test_the_secant_search_ends_in_as_many_steps_as_the_hessian_has_eigenvalues():
    curvature = torch.tensor([0.8, 1.5, 2.5, 4.0]).double().repeat(10)
    torch.testing.assert_close(last(lambda x: curvature * (TOP - x), 5, secant=True).point, TOP)


def test_fixed_steps_halve_the_distance_when_the_hessian_is_right():
    torch.testing.assert_close(last(lambda x: TOP - x, 5, secant=False).point, TOP * (1 - 0.5**5))


def test_a_maximum_that_is_not_quadratic():
    step = last(lambda x: torch.sinh(TOP - x), 12, secant=True)
    assert (step.point - TOP).abs().max() < 1e-6 and step.slope < 1e-5


def test_the_inverse_hessian_obeys_the_secant_equation_and_skips_negative_curvature():
    inverse, fall = InverseHessian(dot), TOP * torch.linspace(1, 2, 40)
    inverse.update(TOP, fall)
    assert inverse.update(TOP.flip(0), -fall.flip(0)) < 0
    torch.testing.assert_close(inverse(fall), TOP)


@pytest.mark.parametrize("gradient", [lambda x: TOP + x, lambda x: x * torch.nan])
def test_no_maximum_is_an_error(gradient):
    with pytest.raises(ConvergenceError, match="diverged"):
        last(gradient, 20, secant=True)


def test_an_exact_first_guess_of_the_hessian_ends_in_one_search():
    curvature = torch.logspace(-1, 1, 40).double()
    step = last(lambda x: curvature * (TOP - x), 2, secant=True, initial=lambda g: g / curvature)
    torch.testing.assert_close(step.point, TOP)


def test_one_wrong_gradient_is_forgotten():
    curvature, errors = torch.linspace(0.5, 2, 40).double(), iter([0, 0, 0, TOP.roll(7)])
    step = last(lambda x: curvature * (TOP - x) + next(errors, 0), 12, secant=True)
    assert (step.point - TOP).abs().max() < 1e-2


def test_a_nearly_flat_step_does_not_send_the_next_one_far():
    def furthest(**options):
        shrinking = iter([TOP, 0.999 * TOP])  # the second gradient is wrong, and has hardly fallen
        return last(lambda x: next(shrinking, TOP - x), 2, secant=True, **options).point.norm() / TOP.norm()

    assert furthest() > 100
    assert furthest(least_curvature=lambda step: float(step @ step) / 2) < 2
