"""Machine operations that numba lacks, as portable LLVM IR: each CPU gets the best instructions that it has."""

from typing import Any

import llvmlite.binding
from llvmlite import ir

from duckdb_tree.runtime.numba_internals import declare_function, emit_alloca, emit_loop, intrinsic, typeof, types

VECTOR_LANES = 8
_I1 = ir.IntType(1)
_I8 = ir.IntType(8)
_I32 = ir.IntType(32)
_I64 = ir.IntType(64)
_DOUBLE = ir.DoubleType()
_types_by_name: dict[str, Any] = {}


@intrinsic
def count_set_bits(_: Any, word: Any) -> Any:
    """Return the population count of a 64-bit word."""
    return types.int64(word), lambda context, builder, signature, args: builder.ctpop(args[0])


@intrinsic
def count_trailing_zeros(_: Any, word: Any) -> Any:
    """Return the index of the lowest set bit of a 64-bit word."""
    return types.int64(word), lambda context, builder, signature, args: builder.cttz(args[0], _I1(0))


@intrinsic
def float_to_bits(_: Any, value: Any) -> Any:
    """Reinterpret a float64 as an int64."""
    return types.int64(types.float64), lambda context, builder, signature, args: builder.bitcast(args[0], _I64)


@intrinsic
def bits_to_float(_: Any, bits: Any) -> Any:
    """Reinterpret an int64 as a float64."""
    return types.float64(types.int64), lambda context, builder, signature, args: builder.bitcast(args[0], _DOUBLE)


@intrinsic
def fused_multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """Return a * b + c with a single rounding."""
    return types.float64(*[types.float64] * 3), lambda context, builder, signature, args: builder.fma(*args)


@intrinsic
def load_element(_: Any, dtype: Any, address: Any, index: Any) -> Any:
    """Return element `index` of the `dtype` values that start at `address`, which need not be aligned."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = builder.inttoptr(args[1], context.get_data_type(signature.return_type).as_pointer())
        return builder.load(builder.gep(pointer, [args[2]]), align=1)

    return dtype.instance_type(dtype, types.int64, types.int64), emit_code


@intrinsic
def view_array(_: Any, dtype: Any, address: Any, length: Any) -> Any:
    """Return a one-dimensional array over the memory at `address`, which it does not own."""
    array_type = types.Array(dtype.instance_type, 1, "C")

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array = context.make_array(array_type)(context, builder)
        data = builder.inttoptr(args[1], array.data.type)
        size = _I64(array_type.dtype.bitwidth // 8)
        context.populate_array(array, data=data, shape=[args[2]], strides=[size], itemsize=size, meminfo=None)
        return array._getvalue()

    return array_type(dtype, types.int64, types.int64), emit_code


@intrinsic
def get_value_size(_: Any, value: Any) -> Any:
    """Return the number of bytes that `store_value` writes."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _I64(context.get_abi_sizeof(args[0].type))

    return types.int64(value), emit_code


@intrinsic
def store_value(_: Any, address: Any, value: Any) -> Any:
    """Copy a value, such as a tuple of arrays, to `address`. The arrays' elements are not copied."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[1], builder.inttoptr(args[0], args[1].type.as_pointer()))

    return types.void(types.int64, value), emit_code


def register_type_name(value: Any) -> str:
    """Return a name for the type of `value`, for `load_value`.

    A closure over a name is found in numba's cache, whereas a type pickles differently in each process.
    """
    value_type = typeof(value)
    _types_by_name[str(value_type)] = value_type
    return str(value_type)


@intrinsic(prefer_literal=True)
def load_value(_: Any, type_name: Any, address: Any) -> Any:
    """Return the value that `store_value` wrote to `address`."""
    value_type = _types_by_name[type_name.literal_value]

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.inttoptr(args[1], context.get_value_type(value_type).as_pointer()))

    return value_type(type_name, types.int64), emit_code


def declare_external_function(name: str, address: int, result_bits: int, parameter_count: int) -> Any:
    """Make a C function with 64-bit parameters callable from kernels. It is linked by name, so they stay cacheable."""
    llvmlite.binding.add_symbol(name, address)
    result_type = {0: types.void, 32: types.int32, 64: types.int64}[result_bits]
    return types.ExternalFunction(name, result_type(*[types.int64] * parameter_count))


@intrinsic
def call_function_pointer(_: Any, address: Any, first: Any, second: Any, third: Any) -> Any:
    """Call a C function that takes three pointers and returns nothing."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.call(builder.inttoptr(args[0], ir.FunctionType(ir.VoidType(), [_I64] * 3).as_pointer()), args[1:])

    return types.void(*[types.int64] * 4), emit_code


@intrinsic
def get_address(_: Any, array: Any) -> Any:
    """Return the address of an array's first element."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ptrtoint(context.make_array(array)(context, builder, args[0]).data, _I64)

    return types.int64(array), emit_code


@intrinsic(prefer_literal=True)
def allocate_stack(_: Any, size: Any) -> Any:
    """Return the address of a constant number of bytes that are valid until the calling function returns."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ptrtoint(emit_alloca(builder, ir.ArrayType(_I64, size.literal_value // 8)), _I64)

    return types.int64(size), emit_code


@intrinsic
def prefetch_address(_: Any, address: Any) -> Any:
    """Start loading a cache line. Any address is safe."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        function_type = ir.FunctionType(ir.VoidType(), [_I8.as_pointer(), _I32, _I32, _I32])
        function = declare_function(builder.module, function_type, "llvm.prefetch.p0")
        for_reading = _I32(0)
        max_locality = _I32(3)
        data_cache = _I32(1)
        builder.call(function, [builder.inttoptr(args[0], _I8.as_pointer()), for_reading, max_locality, data_cache])

    return types.void(types.int64), emit_code


@intrinsic
def compare_equal_64(_: Any, array: Any, start: Any, value: Any) -> Any:
    """Return a word whose bit i is `array[start + i] == value`. All 64 elements must exist."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        element_type = context.get_data_type(array.dtype)
        vector_type = ir.VectorType(element_type, 64)
        pointer = builder.gep(context.make_array(array)(context, builder, args[0]).data, [args[1]])
        elements = builder.load(builder.bitcast(pointer, vector_type.as_pointer()), align=1)
        first_lane = builder.insert_element(vector_type(None), builder.trunc(args[2], element_type), _I32(0))
        broadcast = builder.shuffle_vector(first_lane, first_lane, ir.VectorType(_I32, 64)(None))
        return builder.bitcast(builder.icmp_unsigned("==", elements, broadcast), _I64)

    return types.int64(array, types.int64, types.int64), emit_code


@intrinsic
def sum_vector_rows(_: Any, table_address: Any, row_indices: Any, out_address: Any) -> Any:
    """Write the sum of some rows of an int32 (row_count, VECTOR_LANES) table, with one addition for each row."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        vector_type = ir.VectorType(_I32, VECTOR_LANES)
        table, out = (builder.inttoptr(address, vector_type.as_pointer()) for address in (args[0], args[2]))
        indices = context.make_array(row_indices)(context, builder, args[1])
        total = emit_alloca(builder, vector_type)
        builder.store(vector_type(None), total)
        with emit_loop(builder, indices.nitems) as loop:
            row = builder.zext(builder.load(builder.gep(indices.data, [loop.index])), _I64)
            builder.store(builder.add(builder.load(total), builder.load(builder.gep(table, [row]), align=4)), total)
        builder.store(builder.load(total), out, align=4)

    return types.void(types.int64, row_indices, types.int64), emit_code


@intrinsic
def count_less_than_32(_: Any, address: Any, value: Any) -> Any:
    """Return how many of the 32 doubles at `address` are less than `value`."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector_type = ir.VectorType(_DOUBLE, 32)
        elements = builder.load(builder.inttoptr(args[0], vector_type.as_pointer()), align=8)
        first_lane = builder.insert_element(vector_type(None), args[1], _I32(0))
        broadcast = builder.shuffle_vector(first_lane, first_lane, ir.VectorType(_I32, 32)(None))
        return builder.ctpop(builder.zext(builder.bitcast(builder.fcmp_ordered("<", elements, broadcast), _I32), _I64))

    return types.int64(types.int64, types.float64), emit_code
