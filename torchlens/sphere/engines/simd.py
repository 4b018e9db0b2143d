"""Vectors of eight float32 for Numba, whose compiler does not vectorise loops this short.

LLVM maps them to whatever registers the processor has. Nothing here checks bounds.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.cgutils import get_or_insert_function
from numba.extending import intrinsic, models, register_model

LANES = 8
_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_INDEX = ir.IntType(32)


class Vector(types.Type):
    def __init__(self) -> None:
        super().__init__("torchlens.Vector")


register_model(Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))
vector = Vector()


def _emit(signature: Any, code: Callable) -> tuple:
    """What an intrinsic returns. `code` gets the builder and the arguments, arrays as pointers."""

    def generate(context: Any, builder: Any, _: Any, values: tuple) -> Any:
        arguments = [
            context.make_array(kind)(context, builder, value).data if isinstance(kind, types.Array) else value
            for kind, value in zip(signature.args, values, strict=True)
        ]
        return code(builder, *arguments)

    return signature, generate


def _address(builder: Any, data: Any, offset: Any) -> Any:
    return builder.bitcast(builder.gep(data, [offset]), _VECTOR.as_pointer())


def _call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    function = get_or_insert_function(builder.module, kind, f"llvm.{name}.v{LANES}f32")
    return builder.call(function, values, fastmath=("reassoc", "nsz"))


@intrinsic
def load(_: Any, array: Any, offset: Any) -> tuple:
    """The values from a flat offset on, in a contiguous float32 array."""
    return _emit(vector(array, types.int64), lambda b, data, at: b.load(_address(b, data, at), align=4))


@intrinsic
def store(_: Any, array: Any, offset: Any, values: Any) -> tuple:
    def code(builder: Any, data: Any, at: Any, values: Any) -> None:
        builder.store(values, _address(builder, data, at), align=4)

    return _emit(types.void(array, types.int64, vector), code)


@intrinsic
def splat(_: Any, value: Any) -> tuple:
    """One value in every lane."""

    def code(builder: Any, value: Any) -> Any:
        first = builder.insert_element(_VECTOR(None), value, _INDEX(0))
        return builder.shuffle_vector(first, first, ir.VectorType(_INDEX, LANES)(None))

    return _emit(vector(types.float32), code)


@intrinsic
def lane(_: Any, values: Any, index: Any) -> tuple:
    return _emit(types.float32(vector, types.int64), lambda b, values, at: b.extract_element(values, at))


@intrinsic
def multiply(_: Any, a: Any, b: Any) -> tuple:
    return _emit(vector(vector, vector), lambda builder, a, b: builder.fmul(a, b))


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> tuple:
    """a * b + c"""
    return _emit(vector(vector, vector, vector), lambda b, *values: _call(b, "fmuladd", _VECTOR, *values))


@intrinsic
def total(_: Any, values: Any) -> tuple:
    """The sum of the lanes."""
    zero = ir.FloatType()(0)
    return _emit(types.float32(vector), lambda b, v: _call(b, "vector.reduce.fadd", zero.type, zero, v))
