"""What a reconstruction will take."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Cost:
    memory: int  # bytes
    seconds: float


def memory_needed(*args):
    return 0


def seconds_needed(*args):
    return 0
