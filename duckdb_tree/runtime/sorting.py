"""An in-place argsort of doubles at the speed of NumPy's vectorized sort of plain integers."""

from typing import Any

import numpy as np

from duckdb_tree.runtime.intrinsics import float_to_bits
from duckdb_tree.runtime.jit import Array, jit_inline, jit_internal, jit_kernel, to_int64

ROW_INDEX_MASK = 0xFFFFFFFF
MISSING_RANK = -1
MAGNITUDE_MASK = 2**63 - 1  # a double's bits without its sign


def sort_rows(values: Array, keys: Array) -> None:
    """Fill int64 (row_count,) `keys` in the order of float64 (row_count,) `values`, with NaN last.

    A key is a rank in the high 32 bits and a row index in the low 32. Equal values have the rank of the first of them.
    For the sort, the row index replaces a value's lowest bits; values that tie on the other bits are then sorted again.
    """
    index_bits = len(values).bit_length()
    pack_keys(values, index_bits, keys)
    keys.sort()
    assign_ranks(values, index_bits, keys)


@jit_inline
def flip_negative_bits(bits: Any) -> Any:
    """Convert a double's bits to an integer that sorts as the double does. It is its own inverse."""
    return bits ^ ((bits >> 63) & MAGNITUDE_MASK)


@jit_inline
def to_sort_key(value: float) -> int:
    return MAGNITUDE_MASK if np.isnan(value) else flip_negative_bits(float_to_bits(value + 0.0))


@jit_kernel
def pack_keys(values: Array, index_bits: int, keys: Array) -> None:
    for row in range(len(values)):
        keys[row] = to_sort_key(values[row]) >> index_bits << index_bits | row


@jit_kernel
def assign_ranks(values: Array, index_bits: int, keys: Array) -> None:
    index_mask = (1 << index_bits) - 1
    start = 0
    while start < len(keys):
        high_bits = keys[start] >> index_bits
        stop = start + 1
        while stop < len(keys) and keys[stop] >> index_bits == high_bits:
            stop += 1
        if high_bits == MAGNITUDE_MASK >> index_bits:
            for index in range(start, stop):
                keys[index] = MISSING_RANK << 32 | (keys[index] & index_mask)
        elif stop == start + 1:
            keys[start] = start << 32 | (keys[start] & index_mask)
        else:
            _rank_ties(values, index_mask, start, keys[start:stop])
        start = stop


@jit_internal
def _rank_ties(values: Array, index_mask: int, first_rank: int, keys: Array) -> None:
    """Sort and rank keys whose values differ only in the bits of `index_mask`."""
    is_sorted = True
    for index in range(len(keys)):
        row = keys[index] & index_mask
        low_bits = to_sort_key(values[row]) & index_mask
        keys[index] = (low_bits - 2**31) << 32 | row  # the offset makes 32 unsigned bits sort as signed ones
        if index > 0 and keys[index - 1] >= keys[index]:
            is_sorted = False
    if not is_sorted:
        _heap_sort(keys)
    run_start = 0
    previous = keys[0] >> 32
    for index in range(len(keys)):
        if keys[index] >> 32 != previous:
            run_start = index
            previous = keys[index] >> 32
        keys[index] = (first_rank + run_start) << 32 | (keys[index] & ROW_INDEX_MASK)


@jit_inline
def _heap_sort(keys: Array) -> None:
    """numba's own sorts allocate."""
    for root in range(len(keys) // 2 - 1, -1, -1):
        _sift_down(keys, root, len(keys))
    for size in range(len(keys) - 1, 0, -1):
        keys[0], keys[size] = keys[size], keys[0]
        _sift_down(keys, to_int64(0), size)


@jit_inline
def _sift_down(keys: Array, parent: int, size: int) -> None:
    """Restore the max-heap in `keys[:size]` below the index `parent`."""
    while 2 * parent + 1 < size:
        child = 2 * parent + 1
        if child + 1 < size and keys[child + 1] > keys[child]:
            child += 1
        if keys[parent] >= keys[child]:
            break
        keys[parent], keys[child] = keys[child], keys[parent]
        parent = child
