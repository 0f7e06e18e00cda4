"""A bitmap of 512 bits as a value in kernels. LLVM holds it in as many vector registers as the CPU needs.

Bitmaps are stored in uint64 (bitmap_count, BITMAP_WORDS) arrays. Not even the tests check the bounds of their indices.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir

from duckdb_tree.runtime.numba_internals import declare_function, emit_alloca, emit_loop, intrinsic, numba, types

BITMAP_WORDS = 8
BITMAP_BITS = 64 * BITMAP_WORDS
_I1, _I16, _I32, _I64 = map(ir.IntType, (1, 16, 32, 64))
_DOUBLES = ir.VectorType(ir.DoubleType(), 64)
_MASK = ir.VectorType(_I1, 64)
_VECTOR = ir.VectorType(_I64, BITMAP_WORDS)


class _BitmapType(types.Type):
    pass


_BITMAP = _BitmapType("bitmap")


@numba.extending.register_model(_BitmapType)
class _BitmapModel(numba.extending.models.PrimitiveModel):
    def __init__(self, manager: Any, bitmap_type: Any) -> None:
        super().__init__(manager, bitmap_type, _VECTOR)


def allocate_bitmaps(bitmap_count: int) -> np.ndarray:
    """Each bitmap is aligned to a cache line, since an access across two lines takes twice as long."""
    words = np.empty((bitmap_count + 1) * BITMAP_WORDS, np.uint64)
    start = -words.ctypes.data // 8 % BITMAP_WORDS
    return words[start : start + bitmap_count * BITMAP_WORDS].reshape(-1, BITMAP_WORDS)


def _emit_pointer(context: Any, builder: Any, array_type: Any, array: Any, element_type: Any, index: Any) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.gep(builder.bitcast(data, element_type.as_pointer()), [index])


def _emit_broadcast(builder: Any, value: Any, lane_count: int = BITMAP_WORDS) -> Any:
    first_lane = builder.insert_element(ir.VectorType(value.type, lane_count)(None), value, _I32(0))
    return builder.shuffle_vector(first_lane, first_lane, ir.VectorType(_I32, lane_count)(None))


@intrinsic
def repeat_word(_: Any, word: Any) -> Any:
    """Return the bitmap that has `word` in each of its words."""
    return _BITMAP(types.int64), lambda context, builder, signature, args: _emit_broadcast(builder, args[0])


@intrinsic
def load_bitmap(_: Any, bitmaps: Any, index: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_emit_pointer(context, builder, bitmaps, args[0], _VECTOR, args[1]), align=8)

    return _BITMAP(bitmaps, types.int64), emit_code


@intrinsic
def store_bitmap(_: Any, bitmaps: Any, index: Any, bitmap: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _emit_pointer(context, builder, bitmaps, args[0], _VECTOR, args[1]), align=8)

    return types.void(bitmaps, types.int64, _BITMAP), emit_code


def _define_operator(emit_operation: Callable[..., Any]) -> Any:
    def apply_operator(_: Any, first: Any, second: Any) -> Any:
        return _BITMAP(_BITMAP, _BITMAP), lambda context, builder, signature, args: emit_operation(builder, *args)

    apply_operator.__name__ = emit_operation.__name__  # numba derives symbol names from it
    return intrinsic(apply_operator)


and_bitmaps = _define_operator(ir.IRBuilder.and_)
or_bitmaps = _define_operator(ir.IRBuilder.or_)
xor_bitmaps = _define_operator(ir.IRBuilder.xor)
# Each word of the first operand is shifted by the corresponding word of the second.
shift_words_left = _define_operator(ir.IRBuilder.shl)
shift_words_right = _define_operator(ir.IRBuilder.lshr)


@intrinsic
def combine_bit_planes(_: Any, bit_planes: Any, bit_plane_count: Any, word: Any, out: Any) -> Any:
    """Write 64 uint16 numbers to `out[64 * word:]`. Their bits are in that word of `bit_planes`, the highest first."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        numbers_type = ir.VectorType(_I16, 64)
        total = emit_alloca(builder, numbers_type)
        builder.store(numbers_type(None), total)
        with emit_loop(builder, args[1]) as loop:
            index = builder.add(builder.mul(loop.index, _I64(BITMAP_WORDS)), args[2])
            word_pointer = _emit_pointer(context, builder, bit_planes, args[0], _I64, index)
            bits = builder.bitcast(builder.load(word_pointer), _MASK)
            numbers = builder.load(total)
            builder.store(builder.add(builder.add(numbers, numbers), builder.zext(bits, numbers_type)), total)
        builder.store(
            builder.load(total), _emit_pointer(context, builder, out, args[3], numbers_type, args[2]), align=2
        )

    return types.void(bit_planes, types.int64, types.int64, out), emit_code


@intrinsic
def rank_64_values(_: Any, keys: Any, key_count: Any, values: Any, block: Any, out: Any) -> Any:
    """For each of the 64 doubles at `values[64 * block:]`, count the `keys` below it, into uint32 `out` at its index.

    The keys are ascending doubles that end with infinity. The binary searches advance together, without branches.
    """

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        doubles = builder.load(_emit_pointer(context, builder, values, args[2], _DOUBLES, args[3]), align=8)
        first_address = builder.ptrtoint(context.make_array(keys)(context, builder, args[0]).data, _I64)
        first_addresses = _emit_broadcast(builder, first_address, 64)
        addresses = emit_alloca(builder, first_addresses.type)
        remaining = emit_alloca(builder, _I64)
        builder.store(first_addresses, addresses)
        builder.store(args[1], remaining)
        last_key_index = builder.sub(args[1], _I64(1))
        step_count = builder.sub(_I64(64), builder.ctlz(last_key_index, _I1(0)))  # its bit length
        with emit_loop(builder, step_count):
            half = builder.lshr(builder.load(remaining), _I64(1))
            builder.store(builder.sub(builder.load(remaining), half), remaining)
            lower = builder.load(addresses)
            upper = builder.add(lower, _emit_broadcast(builder, builder.mul(half, _I64(8)), 64))
            pivots = _emit_gather(builder, builder.sub(upper, upper.type(8)))
            builder.store(builder.select(builder.fcmp_ordered("<", pivots, doubles), upper, lower), addresses)
        ranks = builder.lshr(builder.sub(builder.load(addresses), first_addresses), first_addresses.type(3))
        ranks = builder.trunc(ranks, ir.VectorType(_I32, 64))
        builder.store(ranks, _emit_pointer(context, builder, out, args[4], ranks.type, args[3]), align=4)

    return types.void(keys, types.int64, values, types.int64, out), emit_code


def _emit_gather(builder: Any, addresses: Any) -> Any:
    """Load the double at each of 64 addresses."""
    pointers = builder.inttoptr(addresses, ir.VectorType(ir.DoubleType().as_pointer(), 64))
    function_type = ir.FunctionType(_DOUBLES, [pointers.type, _I32, _MASK, _DOUBLES])
    gather = declare_function(builder.module, function_type, "llvm.masked.gather.v64f64.v64p0")
    return builder.call(gather, [pointers, _I32(8), _MASK(1), _DOUBLES(None)])
