"""Builds machine.cpp, and hands it a kernel's instructions, registers and tensors."""

import ctypes
import hashlib
import os
import platform
import subprocess
import tempfile
from ctypes import POINTER, c_char, c_int32, c_int64, c_uint64, c_void_p
from functools import cache
from pathlib import Path

import numpy as np
import torch
from triton.runtime.cache import get_cache_manager

from .ptx import literal

HERE = Path(__file__).parent
FLAGS = (
    "-std=c++20 -O2 -march=native -shared -fPIC -fno-math-errno -fno-strict-aliasing "
    "-ffp-contract=off -fwrapv"  # as on a card: only fma is fused, and integers wrap around
)
POISON = 0x7FF8DEAD7FC0DEAD  # NaN in both precisions, for a register that was never written
SPECIAL = "%tid.x", "%ctaid.x", "%ctaid.y", "%ctaid.z"  # the first registers, which machine.cpp fills
REGION_BITS = 40  # as in memory.h


class KernelFault(AssertionError):
    """A kernel did what is undefined on a card."""


# These three mirror the structs of the same names in C++.
class Instruction(ctypes.Structure):
    _fields_ = (
        ("execute", c_void_p),
        ("offset", c_int64),
        *((name, c_int32) for name in ("flow", "detail", "guard", "negated", "target")),
        ("operands", c_int32 * 24),
    )


class Region(ctypes.Structure):
    _fields_ = ("data", c_void_p), ("start", c_uint64), ("bytes", c_uint64), ("element_bytes", c_uint64)


class Launch(ctypes.Structure):
    _fields_ = (
        ("code", POINTER(Instruction)),
        ("registers", c_void_p),
        ("regions", POINTER(Region)),
        *((name, c_int32) for name in ("n_registers", "n_regions", "n_warps", "shared_bytes")),
        ("grid", c_int32 * 3),
        ("failed_at", c_int32),
        ("failure", c_char * 256),
    )


@cache
def library():
    """Compiled once for these sources and this host, and kept with Triton's own binaries."""
    sources = "".join(file.read_text() for file in sorted([*HERE.glob("*.h"), *HERE.glob("*.cpp")]))
    kept = get_cache_manager(hashlib.sha256((sources + FLAGS + platform.node()).encode()).hexdigest())
    if kept.get_file("machine.so") is None:
        with tempfile.TemporaryDirectory() as folder:
            built = Path(folder, "machine.so")
            command = [os.environ.get("CXX", "g++"), *FLAGS.split(), HERE / "machine.cpp", "-o", built]
            subprocess.run(command, check=True)
            kept.put(built.read_bytes(), "machine.so")
    return ctypes.CDLL(kept.get_file("machine.so"))


class Machine:
    """One kernel, decoded. Every operand is a register, even a number or a parameter."""

    def __init__(self, kernel, n_warps, shared_bytes):
        self.kernel, self.n_warps, self.shared_bytes = kernel, n_warps, shared_bytes
        self.tables = [torch.frombuffer(bytearray(t), dtype=torch.uint8) for t in kernel.tables.values()]
        self.numbers = {name: n for n, name in enumerate([*SPECIAL, *kernel.tables, *kernel.parameters])}
        self.code = (Instruction * len(kernel.statements))()
        for instruction, statement in zip(self.code, kernel.statements, strict=True):
            self._decode(instruction, statement)
        self.registers = np.array([_initial(name) for name in self.numbers], np.uint64)

    def _decode(self, instruction, statement):
        if not library().decode(statement.opcode.encode(), ctypes.byref(instruction)):
            raise NotImplementedError(f"The emulator lacks the instruction at {statement.origin}.")
        instruction.offset, instruction.negated = statement.offset, statement.negated
        instruction.guard = self._number(statement.guard) if statement.guard else -1
        if statement.opcode.startswith("bra"):
            instruction.target = self.kernel.labels[statement.operands[0]]
        elif instruction.execute:
            for place, name in enumerate(statement.operands):
                instruction.operands[place] = self._number(name)

    def _number(self, name):
        return self.numbers.setdefault(name, len(self.numbers))

    def run(self, grid, arguments):
        """Start a grid of programs on these tensors and integers."""
        registers, regions = self.registers.copy(), {}
        for number, value in enumerate([*self.tables, *arguments], len(SPECIAL)):
            if isinstance(value, torch.Tensor):  # one that is passed twice is one region
                span = value.data_ptr(), value.nbytes, value.itemsize
                value = regions.setdefault(span, _region(len(regions), *span)).start
            registers[number] = value % 2**64
        listed = (Region * len(regions))(*regions.values())
        sizes = len(registers), len(regions), self.n_warps, self.shared_bytes
        launch = Launch(self.code, registers.ctypes.data, listed, *sizes, grid)
        if not library().run(ctypes.byref(launch)):
            origin = self.kernel.statements[launch.failed_at].origin
            raise KernelFault(f"{self.kernel.name}: {launch.failure.decode()}, at {origin}.")


def _region(index, address, size, element_size):
    """Each tensor gets an address far from all others, so that no overrun lands in a neighbour."""
    middle = (2 * index + 1) << (REGION_BITS - 1)
    return Region(address, middle + address % 16, size, element_size)


def _initial(name):
    if name == "global_smem" or name.startswith("__local_depot"):  # where shared and local memory begin
        return 0
    if name.startswith("%") and "." in name and name not in SPECIAL:
        raise NotImplementedError(f"The emulator lacks the register {name}.")
    return POISON if (bits := literal(name)) is None else bits
