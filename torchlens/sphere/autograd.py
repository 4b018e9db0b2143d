"""The exact derivatives of a transform, in its input and in the displacement of its points.

Backward is written with the same tracked calls as forward, so it can be differentiated in turn.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchlens.sphere.alm import scale_pairs

if TYPE_CHECKING:
    from torchlens.sphere.transform import Transform

KEEP_GRAPHS = ContextVar("keep_graphs", default=False)
# Below this squared angle two terms of a series are better than a difference of nearly equal numbers.
SMALL = {torch.float32: 1e-2, torch.float64: 1e-5}


@contextmanager
def keeping_graphs() -> Iterator[None]:
    """Within this, `Engine.tensor` keeps its argument's graph. The estimators work in place, outside it."""
    token = KEEP_GRAPHS.set(True)
    try:
        yield
    finally:
        KEEP_GRAPHS.reset(token)


def tracked(*tensors: Tensor | None) -> bool:
    """Whether a result made from these needs a graph."""
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def transformed(transform: "Transform", values: Tensor, spin: int, adjoint: bool = False) -> Tensor:
    """Synthesis, or its adjoint, of a contiguous batch; with a graph only if one is needed."""
    if tracked(values, transform.displacement):
        return _Transformed.apply(values, transform.displacement, transform, spin, adjoint)
    return (transform._adjoint if adjoint else transform._synthesis)(values.detach(), spin)


class _Transformed(torch.autograd.Function):
    """`alm.dot` counts each m > 0 twice and torch once, so their gradients in alm differ by that factor."""

    @staticmethod
    def forward(
        ctx: Any, values: Tensor, step: Tensor | None, transform: "Transform", spin: int, adjoint: bool
    ) -> Tensor:
        # An engine may return a view, which autograd would not let the caller change in place.
        result = transformed(transform, values, spin, adjoint).detach()
        ctx.call = transform, spin, adjoint
        if ctx.needs_input_grad[1]:
            ctx.save_for_backward(values, step, result if spin and not adjoint else None)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        transform, spin, adjoint = ctx.call
        grad = (scale_pairs(grad, 0.5) if adjoint else grad).contiguous()
        in_values = in_step = None
        if adjoint:
            in_values = transformed(transform, grad, spin)
        elif ctx.needs_input_grad[0]:
            in_values = scale_pairs(transformed(transform, grad, spin, adjoint=True), 2)
        if ctx.needs_input_grad[1]:
            values, step, result = ctx.saved_tensors
            alm, maps, field = (grad, values, in_values) if adjoint else (values, grad, result)
            torque = 0
            if spin and field is not None:
                torque = spin * (maps[:, 1] * field[:, 0] - maps[:, 0] * field[:, 1]).sum(0)
            in_step = _along_geodesics(step, transform._force(alm, maps, spin), torque)
        return in_values, in_step, None, None, None


def _along_geodesics(step: Tensor, force: Tensor, torque: Tensor | float) -> Tensor:
    """The derivative in the step d, from those in the end point and in a turn of the basis there.

    A change of d along itself moves the end point as far. One across it moves the point sin(d) / d as far,
    and turns the transported basis by the area that the geodesic sweeps, (1 - cos d) / d times the change.
    """
    square = step.square().sum(0)
    small = square < SMALL[step.dtype]
    angle = torch.where(small, 1, square).sqrt()
    shortfall = torch.where(small, 1 / 6 - square / 120, (angle - angle.sin()) / angle**3)
    swept = torch.where(small, 1 / 2 - square / 24, 2 * ((angle / 2).sin() / angle) ** 2)
    across = torch.stack([-step[1], step[0]])
    return force + across * (swept * torque - shortfall * (across * force).sum(0))
