import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchlens.errors import ConvergenceError
from torchlens.solvers.cg import System, conjugate_gradients


class Dense(System):
    """1 + G^T G."""

    def __init__(self, seed, size=12):
        self.design = torch.randn(size, size, generator=torch.Generator().manual_seed(seed)).double()
        self.matrix = torch.eye(size) + self.design.T @ self.design
        self.batches = []

    def forward(self, p):
        self.batches.append(len(p))
        return p @ self.design.T

    def backward(self, p, image):
        return p + image @ self.design

    def dot(self, a, b):
        return (a * b).sum(1)

    def solve(self, rhs, tolerance=1e-10, steps=100):
        return conjugate_gradients(self, 0 * rhs, 0 * rhs, rhs.clone(), tolerance, steps)


@given(st.integers(0, 1000), st.integers(1, 4), st.booleans())
def test_solution_image_and_residual_match_a_dense_solve(seed, batch, jacobi):
    system = Dense(seed)
    if jacobi:
        system.precondition = lambda residual: residual / system.matrix.diagonal()
    rhs = Dense(seed + 1).design[:batch] * 10.0 ** -torch.arange(0, 2 * batch, 2)[:, None]
    torch.testing.assert_close(system.solve(rhs).value, torch.linalg.solve(system.matrix, rhs.T).T)
    rough = system.solve(rhs, 1e-3)
    torch.testing.assert_close(rough.image, rough.value @ system.design.T)
    torch.testing.assert_close(rough.residual, rhs - rough.value @ system.matrix)


def test_each_item_stops_by_itself_and_then_costs_nothing():
    system = Dense(0)
    eigenvector = torch.linalg.eigh(system.matrix)[1][:, 0]
    rhs = torch.stack([eigenvector, torch.ones(12).double(), torch.zeros(12).double()])
    steps = system.solve(rhs).steps
    assert steps[0] == 1 < steps[1] and steps[2] == 0
    assert sum(system.batches) == sum(steps)
    assert Dense(0).solve(rhs[1:2]).steps == steps[1:2]


def test_no_result_without_convergence():
    rhs = torch.ones(2, 12).double()
    with pytest.raises(ConvergenceError, match="did not converge in 3 steps"):
        Dense(0).solve(rhs, steps=3)
    with pytest.raises(ConvergenceError, match="diverged"):
        Dense(0).solve(rhs * torch.nan)
