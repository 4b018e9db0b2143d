"""Runs the kernels' compiled sm_90 PTX on the CPU, and stops at the first fault.

Only Triton's driver is replaced. Binding, specialisation, compilation and caching are Triton's own.

    driver.py       what Triton takes for a card, and the checks of a launch's arguments
    ptx.py          PTX text to instructions and registers
    machine.py      builds and calls the C++ below
    machine.cpp     the order in which programs, warps and lanes run
    state.h         instructions, registers and warps
    memory.h        bounds, alignment and races
    arithmetic.h    the instructions within a lane
    transfers.h     loads and stores
    collectives.h   the instructions across a warp
"""

from .driver import install
from .machine import KernelFault

__all__ = ["KernelFault", "install"]
