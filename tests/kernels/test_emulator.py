"""The emulator computes what torch does, and stops at faults that are planted for it."""

import pytest
import torch
import triton.language as tl

from emulator import KernelFault
from torchlens_kernels.launch import INTERPRETED, kernel, launch

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available() or INTERPRETED, reason="the kernels do not run in the emulator here"
)
SIZE = 128  # an element for each thread of four warps


@kernel
def copy(target, source, shift: tl.int32, step: tl.int32):
    """Program p writes its block at `p step`, from the source at `p step + shift`."""
    at = tl.program_id(0) * step + tl.arange(0, 128)
    tl.store(target + at, tl.load(source + at + shift) + 1)


@kernel
def chain(values, first: tl.int32, step: tl.int32):
    """Each program replaces its block by the one after it."""
    at = first + tl.program_id(0) * step + tl.arange(0, 128)
    tl.store(values + at, tl.load(values + at + 128))


@kernel
def reverse(values, BARRIER: tl.constexpr):
    at = tl.arange(0, 128)
    loaded = tl.load(values + 127 - at)
    if BARRIER:
        tl.debug_barrier()
    tl.store(values + at, loaded)


@kernel
def read_a_word(target, source, shift: tl.int32):
    tl.store(target, tl.load((source + shift).to(tl.pointer_type(tl.int32))))


@kernel
def count(total):
    tl.atomic_add(total, 1)


@kernel
def integers(out, left, right):
    at = tl.arange(0, 128)
    a, b = tl.load(left + at), tl.load(right + at)
    results = a // b, a % b, a // 7, a >> (b & 15), a << (b & 15), a * b, tl.minimum(a, b), tl.abs(a) ^ ~b
    for row in tl.static_range(len(results)):
        tl.store(out + row * 128 + at, results[row])


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_integers_of_both_signs(dtype):
    limit = torch.iinfo(dtype).max
    a = torch.randint(-limit, limit, (SIZE,), dtype=dtype, generator=torch.manual_seed(0))
    b, found = 2 * torch.arange(SIZE, dtype=dtype) - 101, torch.empty(8, SIZE, dtype=dtype)
    launch(integers, (1,), found, a, b)
    quotients = a.div(b, rounding_mode="trunc"), a.fmod(b), a.div(7, rounding_mode="trunc")
    others = a >> (b & 15), a << (b & 15), a * b, a.minimum(b), a.abs() ^ ~b
    assert torch.equal(found, torch.stack([*quotients, *others]))


def test_programs_on_blocks_of_their_own():
    source, target = torch.arange(2.0 * SIZE), torch.zeros(2 * SIZE)
    launch(copy, (2,), target, source, 0, SIZE)
    assert torch.equal(target, source + 1)


@pytest.mark.parametrize("shift", [1, -1, 2**30])
def test_a_read_out_of_bounds_names_its_kernel_and_line(shift):
    with pytest.raises(KernelFault, match=r"copy: .*out of bounds.*test_emulator\.py:\d+, `.*ld\.global"):
        launch(copy, (1,), torch.zeros(SIZE), torch.zeros(SIZE), shift, 0)


def test_a_write_that_overruns_into_another_argument_is_stopped():
    both = torch.zeros(3 * SIZE)
    with pytest.raises(KernelFault, match=r"out of bounds in program \(1, 0, 0\).*st\.global"):
        launch(copy, (2,), both[:SIZE], both[SIZE:], 0, SIZE)
    assert not both[SIZE:].any()


def test_a_misaligned_read():
    word, source = torch.zeros(1, dtype=torch.int32), torch.ones(16, dtype=torch.uint8)
    launch(read_a_word, (1,), word, source, 4)
    assert word == 0x01010101
    with pytest.raises(KernelFault, match="misaligned"):
        launch(read_a_word, (1,), word, source, 2)


def test_two_programs_that_write_one_element():
    with pytest.raises(KernelFault, match=r"race with another thread's write in program \(1, 0, 0\)"):
        launch(copy, (2,), torch.zeros(2 * SIZE), torch.zeros(2 * SIZE), 0, SIZE - 1)


@pytest.mark.parametrize(("step", "other"), [(SIZE, "read"), (-SIZE, "write")])
def test_a_program_that_reads_what_another_writes_in_either_order(step, other):
    with pytest.raises(KernelFault, match=f"race with another thread's {other}"):
        launch(chain, (2,), torch.zeros(3 * SIZE), max(-step, 0), step)


def test_only_a_barrier_orders_the_threads_of_a_program():
    values = torch.arange(SIZE)
    launch(reverse, (1,), values, BARRIER=True)
    assert torch.equal(values, torch.arange(SIZE).flip(0))
    with pytest.raises(KernelFault, match="race"):
        launch(reverse, (1,), values, BARRIER=False)


def test_launches_that_a_card_would_get_wrong():
    values = torch.zeros(2 * SIZE)
    with pytest.raises(KernelFault, match="`source` does not hold its values in order"):
        launch(copy, (1,), torch.zeros(SIZE), values[::2], 0, 0)
    with pytest.raises(KernelFault, match="cannot start a grid"):
        launch(copy, (1, 2**16), values, values, 0, 0)
    with pytest.raises(KernelFault, match="`shift` is 2147483648"):
        launch(copy, (1,), values, values, 2**31, 0)


def test_an_unknown_instruction_is_refused():
    with pytest.raises(NotImplementedError, match=r"atom\.global"):
        launch(count, (1,), torch.zeros(1, dtype=torch.int32))
