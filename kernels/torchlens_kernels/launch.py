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
    """Run on the card that holds the first argument. Complex tensors arrive as pairs of reals."""
    values = [torch.view_as_real(a) if isinstance(a, Tensor) and a.is_complex() else a for a in arguments]
    with torch.cuda.device_of(values[0]):
        function[grid](*values, **constants)


def upload(values: np.ndarray, device: torch.device, dtype: torch.dtype) -> Tensor:
    return torch.tensor(np.ascontiguousarray(values), dtype=dtype, device=device)


def ranks(keys: np.ndarray) -> np.ndarray:
    """For each entry, how many earlier ones have the same key."""
    order = np.argsort(keys, kind="stable")
    rank = np.empty_like(order)
    rank[order] = np.arange(keys.size) - np.searchsorted(keys[order], keys[order])
    return rank
