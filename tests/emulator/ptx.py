"""Reads the PTX that Triton writes for one kernel."""

import re
from pathlib import PurePath
from typing import NamedTuple

ENTRY = re.compile(r"\.entry (\w+)\((.*?)\)[^{]*\{(.*?)// -- End function", re.DOTALL)
TABLE = re.compile(r"\.global \.align \d+ \.b8 (\w+)\[(\d+)\] = \{(.*?)\}")
STATEMENT = re.compile(r"(?:@(!?)(%?\w+)\s+)?([\w.:]+)\s*(.*)")
DISPLACED = re.compile(r"\[\s*([^\]+\s]+)\s*\+\s*(-?\w+)\s*\]")


class Statement(NamedTuple):
    """`@guard opcode operands;`, where an address `[a + offset]` is the operand `a`."""

    opcode: str
    operands: list[str]
    offset: int
    guard: str | None
    negated: bool
    origin: str  # its text, and the line of Python that it came from


class Kernel(NamedTuple):
    name: str
    parameters: list[str]
    statements: list[Statement]
    labels: dict[str, int]  # the statement that each stands before
    tables: dict[str, bytes]  # constants in global memory, such as the series of a sine


def parse(ptx):
    name, head, body = ENTRY.search(ptx).groups()
    files = {number: PurePath(path).name for number, path in re.findall(r'\.file\s+(\d+) "(.*?)"', ptx)}
    statements, labels, place, unfinished = [], {}, "", ""
    for line in body.splitlines():
        line = line.partition("//")[0].strip()
        if location := re.match(r"\.loc\s+(\d+) (\d+)", line):
            place = f"{files[location[1]]}:{location[2]}"
        elif label := re.fullmatch(r"(\$\w+):", line):
            labels[label[1]] = len(statements)
        else:
            *texts, unfinished = f"{unfinished} {line}".split(";")
            texts = [text.lstrip("{} \t") for text in texts]
            statements += [_statement(text, place) for text in texts if _is_executed(text)]
    tables = {
        table: bytes(map(int, values.split(","))).ljust(int(size), b"\0")
        for table, size, values in TABLE.findall(ptx)
    }
    return Kernel(name, re.findall(r"\w+_param_\d+", head), statements, labels, tables)


def _is_executed(text):
    """Neither a declaration, nor the arguments and result of a call, which the emulator never makes."""
    return text and not text.startswith((".", "st.param")) and "[retval" not in text


def _statement(text, place):
    negated, guard, opcode, rest = STATEMENT.fullmatch(text).groups()
    if opcode.startswith("mov") and "{" in rest:  # between one register and its two halves
        opcode = opcode.replace("mov", "unpack" if rest.startswith("{") else "pack")
    displaced = DISPLACED.search(rest)
    operands = re.findall(r"[^\s,{}\[\]]+", DISPLACED.sub(r"\1", rest))
    offset = int(displaced[2], 0) if displaced else 0
    return Statement(opcode, operands, offset, guard, bool(negated), f"{place}, `{' '.join(text.split())}`")


def literal(operand):
    """The bits of a number, or None if the operand is a name."""
    if operand[:2] in ("0f", "0d"):
        return int(operand[2:], 16)
    return int(operand.rstrip("U"), 0) % 2**64 if operand[0] in "-0123456789" else None
