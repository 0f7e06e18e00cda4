"""Conversion of a numerical column to doubles, shared by training and prediction."""

from typing import Any

import numpy as np

from duckdb_tree.data import column_views
from duckdb_tree.data.column_types import MICROSECONDS_PER_DAY
from duckdb_tree.runtime.intrinsics import count_set_bits, fused_multiply_add, load_element
from duckdb_tree.runtime.jit import Array, Record, jit_inline, jit_internal

POWERS_OF_TEN = np.array([float(10**exponent) for exponent in range(23)])  # those that are exact as doubles
# DuckDB's encodings of 'infinity'.
_INFINITE_DATE = 2**31 - 1
_INFINITE_TIMESTAMP = 2**63 - 1


@jit_inline
def load_bit(address: int, index: int) -> int:
    return (load_element(np.uint8, address, index >> 3) >> (index & 7)) & 1


@jit_inline
def load_signed_integer(address: int, width: int) -> int:
    """Return the integer of `width` bytes at `address`, or its low half if `width` is 16."""
    if width >= 4:
        return load_element(np.int64, address, 0) if width > 4 else load_element(np.int32, address, 0)
    return load_element(np.int16, address, 0) if width == 2 else load_element(np.int8, address, 0)


@jit_internal
def read_numbers(view: Record, start: int, out: Array) -> int:
    """Fill float64 (row_count,) `out` from row `start` on, with NaN for NULL. Return the NULL count."""
    storage = view.storage
    width = view.width
    first_row = view.row_offset + start
    address = view.values_address + first_row * width
    if storage == column_views.UNSUPPORTED:
        for row in range(len(out)):
            out[row] = np.nan
        return len(out)
    if storage == column_views.FLOATING:
        if width == 8:
            _cast_values(np.float64, address, out)
        else:
            _cast_values(np.float32, address, out)
    elif storage == column_views.SIGNED:
        _cast_integers(np.int8, np.int16, np.int32, np.int64, width, address, out)
    elif storage == column_views.UNSIGNED:
        _cast_integers(np.uint8, np.uint16, np.uint32, np.uint64, width, address, out)
    else:
        for row in range(len(out)):
            out[row] = _load_scaled_value(storage, width, view.scale, address + row * width)
    return mask_nulls(view.validity_address, first_row, out) if view.validity_address else 0


@jit_inline
def count_missing(values: Array) -> int:
    missing_count = 0
    for row in range(len(values)):
        missing_count += np.isnan(values[row])
    return missing_count


@jit_inline
def _cast_integers(
    dtype_8: Any, dtype_16: Any, dtype_32: Any, dtype_64: Any, width: int, address: int, out: Array
) -> None:
    """As `_cast_values`, with the dtype that has `width` bytes."""
    if width == 1:
        _cast_values(dtype_8, address, out)
    elif width == 2:
        _cast_values(dtype_16, address, out)
    elif width == 4:
        _cast_values(dtype_32, address, out)
    else:
        _cast_values(dtype_64, address, out)


@jit_inline
def _cast_values(dtype: Any, address: int, out: Array) -> None:
    for row in range(len(out)):
        out[row] = np.float64(load_element(dtype, address, row)) + 0.0  # adding zero turns -0.0 into 0.0


@jit_inline
def mask_nulls(validity_address: int, first_row: int, out: Array) -> int:
    """Write NaN wherever the validity bit is clear, and return the NULL count."""
    valid_count = 0
    is_byte_aligned = first_row % 8 == 0
    word_count = len(out) // 64 if is_byte_aligned else 0
    for index in range(word_count):  # the loop over one word's bits is vectorized
        word = load_element(np.int64, validity_address + first_row // 8, index)
        values = out[64 * index :]
        for row in range(64):
            values[row] = values[row] if word >> row & 1 else np.nan
        valid_count += count_set_bits(word)
    for row in range(64 * word_count, len(out)):
        is_valid = load_bit(validity_address, first_row + row)
        out[row] = out[row] if is_valid else np.nan
        valid_count += is_valid
    return len(out) - valid_count


@jit_inline
def _load_scaled_value(storage: int, width: int, scale: int, address: int) -> float:
    """Return a decimal's value, or a temporal value in microseconds."""
    ticks = load_signed_integer(address, width)
    if storage == column_views.DECIMAL:
        return _convert_decimal(ticks, load_element(np.int64, address, 1) if width == 16 else ticks >> 63, scale)
    if storage == column_views.UHUGEINT:
        high = load_element(np.int64, address, 1)
        signed_value = _convert_decimal(ticks, high, scale)
        return signed_value + 2.0**128 if high < 0 else signed_value
    if storage == column_views.ZONED_TIME:
        return float(ticks >> 24)  # the low 24 bits are the UTC offset
    if storage == column_views.INTERVAL:
        days = 30.0 * load_element(np.int32, address, 0) + load_element(np.int32, address, 1)
        ticks = load_element(np.int64, address, 1)
        return days * MICROSECONDS_PER_DAY + (ticks if scale == 1 else ticks * column_views.INVERSE_OF_125 >> 3)
    if abs(ticks) == (_INFINITE_TIMESTAMP if width == 8 else _INFINITE_DATE):
        return np.inf * ticks
    if storage == column_views.NANOSECONDS:
        return float(-(-ticks // 1000))  # rounded up, so that "<= a whole microsecond" agrees with SQL
    return float(ticks) * scale


@jit_internal
def _convert_decimal(low: int, high: int, scale: int) -> float:
    """Return the double nearest to a 128-bit decimal, as DuckDB's cast does."""
    if high == low >> 63 and -(2**53) <= low <= 2**53 and scale < len(POWERS_OF_TEN):
        return low / POWERS_OF_TEN[scale]
    # Double-double arithmetic (Dekker, 1971): `error` carries the rounding error, so only the last step rounds.
    value = 0.0
    error = 0.0
    for digit in (high >> 32, high & 0xFFFFFFFF, (low >> 32) & 0xFFFFFFFF, low & 0xFFFFFFFF):
        shifted = value * 2.0**32
        value = shifted + digit
        error = error * 2.0**32 + (digit - (value - shifted))
    for divisor in (POWERS_OF_TEN[scale // 2], POWERS_OF_TEN[scale - scale // 2]):
        quotient = value / divisor
        remainder = fused_multiply_add(-quotient, divisor, value)
        error = (remainder + error) / divisor
        value = quotient
    return value + error
