"""A stand-in for Triton's CUDA driver, whose launches go to the emulator."""

from functools import cached_property
from pathlib import Path
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.cache import get_cache_manager

from .machine import KernelFault, Machine
from .ptx import parse

H100 = GPUTarget("cuda", 90, 32)
MAX_SHARED_BYTES, MAX_THREADS = 232448, 1024
MAX_GRID = 2**31 - 1, 65535, 65535
INTEGER_BITS = {"i32": 32, "i64": 64}


class Launcher:
    """Triton makes one for each compiled kernel, and calls it for each launch."""

    def __init__(self, source, metadata):
        self.signature, self.metadata = source.signature, metadata

    @cached_property
    def machine(self):
        file = get_cache_manager(self.metadata.hash).get_file(f"{self.metadata.name}.ptx")
        return Machine(parse(Path(file).read_text()), self.metadata.num_warps, self.metadata.shared)

    def __call__(self, x, y, z, _stream, _function, _packed, _details, _enter, _leave, *arguments):
        kernel, grid, values, devices = self.metadata.name, (x, y, z), [], set()
        if any(size > limit for size, limit in zip(grid, MAX_GRID, strict=True)):
            raise KernelFault(f"{kernel}: a card cannot start a grid of {grid}.")
        for (name, kind), value in zip(self.signature.items(), arguments, strict=True):
            if kind == "constexpr":
                continue
            if kind.startswith("*"):
                if not value.is_contiguous() or value.is_neg():
                    raise KernelFault(f"{kernel}: the memory of `{name}` does not hold its values in order.")
                devices.add(value.device)
            elif kind not in INTEGER_BITS:
                raise NotImplementedError(f"{kernel}: the emulator takes no argument of type {kind}.")
            elif value.bit_length() >= INTEGER_BITS[kind]:
                raise KernelFault(f"{kernel}: `{name}` is {value}, which overflows {kind}.")
            values.append(value)
        if len(devices) > 1:
            raise KernelFault(f"{kernel}: its tensors are on several devices.")
        self.machine.run(grid, values)


def install():
    """From now on Triton compiles for an H100, and kernels take tensors on the CPU."""
    utils = SimpleNamespace(
        load_binary=lambda *_: ("module", "function", 0, 0, MAX_THREADS),  # no registers and no spills
        unload_module=lambda *_: None,
        get_device_properties=lambda _: {"max_shared_mem": MAX_SHARED_BYTES},
    )
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _=0: 0,
        get_current_target=lambda: H100,
        launcher_cls=Launcher,
        utils=utils,
    )
    triton.runtime.driver.set_active(driver)
