"""Gaussian draws that depend only on a key and a counter, so not on device, batching or order of calls."""

import math
import zlib

import numpy as np
import torch
from torch import Tensor

from torchlens.sphere import Engine
from torchlens.sphere.alm import degrees, orders, repeating

Key = tuple[int | str, ...]
# The increment and the two rounds of SplitMix64 (Steele, Lea and Flood 2014), as signed integers.
INCREMENT = 0x9E3779B97F4A7C15 - 2**64
ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1))


def white_alm(key: Key, count: int, lmax: int, engine: Engine) -> Tensor:
    """`(1, count, n_alm)` with C_l = 1. A coefficient does not depend on lmax.

    On a patch that repeats, each copy has that power.
    """
    repeats = engine.patch.repeats
    ell, m = degrees(lmax, engine.device, repeats).long(), orders(lmax, engine.device, repeats)
    counter = ell * (ell + 1) // 2 + m
    alm = torch.stack([_complex_normal((*key, row), counter, engine) for row in range(count)])
    alm[:, : lmax + 1] = math.sqrt(2) * alm[:, : lmax + 1].real
    return repeating(alm.mul_(math.sqrt(repeats)), repeats)[None]


def white_pixels(key: Key, count: int, spans: list[slice], engine: Engine) -> Tensor:
    """`(count, pixels)` of unit variance, on these spans of a flattened plane."""
    parts = []
    for span in spans:
        counter = torch.arange(span.start // 2, (span.stop + 1) // 2, device=engine.device)
        rows = torch.stack([_complex_normal((*key, row), counter, engine) for row in range(count)])
        parts.append(torch.view_as_real(rows).flatten(1)[:, span.start % 2 :][:, : span.stop - span.start])
    return torch.cat(parts, 1).mul_(math.sqrt(2))


def _complex_normal(key: Key, counter: Tensor, engine: Engine) -> Tensor:
    words = [zlib.crc32(word.encode()) if isinstance(word, str) else word for word in key]
    state = np.random.SeedSequence([len(words), *words]).generate_state(1, np.uint64).view(np.int64)
    bits = (counter * INCREMENT).add_(int(state[0]))
    for shift, multiplier in ROUNDS:
        bits.bitwise_xor_((bits >> shift).bitwise_and_(2 ** (64 - shift) - 1)).mul_(multiplier)
    halves = bits.view(torch.int32).view(-1, 2)
    uniform = halves[:, 0].double().add_(2**31 + 0.5).div_(2**32)
    radius = uniform.log_().neg_().sqrt_().to(engine.real)
    return torch.polar(radius, halves[:, 1].to(engine.real).mul_(math.pi / 2**31))
