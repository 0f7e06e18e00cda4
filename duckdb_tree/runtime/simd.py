"""SIMD vectors of doubles, which kernels keep in registers. LLVM divides them among the registers that the CPU has.

A scalar operand stands for a vector that has it in every lane.
"""

from typing import Any

import numpy as np
from llvmlite import ir

from duckdb_tree.runtime.jit import Array
from duckdb_tree.runtime.numba_internals import declare_function, intrinsic, numba, types

LANE_COUNT = 16
_CACHE_LINE_BYTES = 64
_VECTOR = ir.VectorType(ir.DoubleType(), LANE_COUNT)
_LANE_BITS = ir.IntType(LANE_COUNT)
_I32 = ir.IntType(32)


class _VectorType(types.Type):
    pass


@numba.extending.register_model(_VectorType)
class _VectorModel(numba.extending.models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: Any) -> None:
        super().__init__(manager, vector_type, _VECTOR)


_vector_type = _VectorType("float64_vector")


def create_aligned_dtype(fields: list[Any]) -> np.dtype:
    """Return a structured dtype that is padded to whole cache lines. Its vectors should be the first fields."""
    return np.dtype([*fields, ("padding", "u1", (_CACHE_LINE_BYTES - np.dtype(fields).itemsize % _CACHE_LINE_BYTES,))])


def allocate_aligned(length: int, dtype: np.dtype) -> Array:
    """Return an uninitialized array that starts at a cache line, so that no register's load spans two."""
    buffer = np.empty(length * dtype.itemsize + _CACHE_LINE_BYTES, np.uint8)
    return np.ndarray(length, dtype, buffer, -buffer.ctypes.data % _CACHE_LINE_BYTES)


def _emit_vector(builder: Any, value: Any) -> Any:
    if value.type == _VECTOR:
        return value
    first_lane = builder.insert_element(_VECTOR(None), value, _I32(0))
    return builder.shuffle_vector(first_lane, first_lane, ir.VectorType(_I32, LANE_COUNT)(None))


def _emit_pointer(context: Any, builder: Any, array_type: Any, array: Any) -> Any:
    return builder.bitcast(context.make_array(array_type)(context, builder, array).data, _VECTOR.as_pointer())


def _declare_operation(emit_operation: Any, *operand_types: Any, result_type: Any = _vector_type) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_operation(builder, *(_emit_vector(builder, operand) for operand in args))

    return result_type(*(item if item == _vector_type else types.float64 for item in operand_types)), emit_code


@intrinsic
def load_vector(_: Any, array: Any) -> Any:
    """`array` is contiguous float64 (LANE_COUNT,)."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_emit_pointer(context, builder, array, args[0]), align=8)

    return _vector_type(array), emit_code


@intrinsic
def store_vector(_: Any, array: Any, vector: Any) -> Any:
    """`array` is contiguous float64 (LANE_COUNT,)."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(_emit_vector(builder, args[1]), _emit_pointer(context, builder, array, args[0]), align=8)

    return types.void(array, vector), emit_code


@intrinsic
def broadcast_scalar(_: Any, value: Any) -> Any:
    return _declare_operation(lambda builder, vector: vector, value)


@intrinsic
def subtract_vectors(_: Any, a: Any, b: Any) -> Any:
    return _declare_operation(ir.IRBuilder.fsub, a, b)


@intrinsic
def multiply_vectors(_: Any, a: Any, b: Any) -> Any:
    return _declare_operation(ir.IRBuilder.fmul, a, b)


@intrinsic
def multiply_add_vectors(_: Any, a: Any, b: Any, c: Any) -> Any:
    """Return a * b + c, as one instruction if the CPU has it."""

    def emit_operation(builder: Any, *operands: Any) -> Any:
        function_type = ir.FunctionType(_VECTOR, [_VECTOR] * 3)
        return builder.call(declare_function(builder.module, function_type, f"llvm.fmuladd.v{LANE_COUNT}f64"), operands)

    return _declare_operation(emit_operation, a, b, c)


@intrinsic
def compare_greater(_: Any, a: Any, b: Any) -> Any:
    """Return a word whose bit i is `a[i] > b[i]`."""

    def emit_operation(builder: Any, *operands: Any) -> Any:
        return builder.zext(builder.bitcast(builder.fcmp_ordered(">", *operands), _LANE_BITS), ir.IntType(64))

    return _declare_operation(emit_operation, a, b, result_type=types.int64)


@intrinsic
def select_lanes(_: Any, word: Any, a: Any, b: Any) -> Any:
    """Return a vector whose lane i is from `a` if bit i of `word` is set, and otherwise from `b`."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        mask = builder.bitcast(builder.trunc(args[0], _LANE_BITS), ir.VectorType(ir.IntType(1), LANE_COUNT))
        return builder.select(mask, _emit_vector(builder, args[1]), _emit_vector(builder, args[2]))

    return _vector_type(types.int64, a, b), emit_code
