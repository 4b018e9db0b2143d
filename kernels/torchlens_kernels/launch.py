"""How every kernel is declared and started, on a card or in Triton's interpreter."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

INTERPRETED: bool = triton.knobs.runtime.interpret
# The interpreter pays for each operation of each program, so there a few programs take wide tiles.
WIDE_TILES = INTERPRETED


def tile(card: Any, interpreter: Any) -> Any:
    return interpreter if WIDE_TILES else card


def kernel(function: Callable) -> Any:
    """`triton.jit`, compiled once for all values of the arguments marked `tl.int32`."""
    sizes = [name for name, kind in function.__annotations__.items() if kind is tl.int32]
    return triton.jit(function, do_not_specialize=sizes)


def launch(function: Any, grid: tuple[int, ...], *arguments: Tensor | int, **constants: Any) -> None:
    """Run on the card that holds the first argument."""
    values = [_plain(argument) for argument in arguments]
    with torch.cuda.device_of(values[0]):
        function[tuple(map(int, grid))](*values, **{name: _plain(value) for name, value in constants.items()})


def _plain(value: Any) -> Any:
    """Triton knows neither complex tensors, which it gets as pairs of reals, nor NumPy's numbers."""
    if isinstance(value, Tensor) and value.is_complex():
        return torch.view_as_real(value)
    return value.item() if isinstance(value, np.generic) else value


def upload(values: np.ndarray, device: torch.device, dtype: torch.dtype) -> Tensor:
    return torch.tensor(np.ascontiguousarray(values), dtype=dtype, device=device)


def ranks(keys: np.ndarray) -> np.ndarray:
    """For each entry, how many earlier ones have the same key."""
    order = np.argsort(keys, kind="stable")
    rank = np.empty_like(order)
    rank[order] = np.arange(keys.size) - np.searchsorted(keys[order], keys[order])
    return rank
