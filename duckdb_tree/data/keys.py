"""Category keys: the bytes that identify a value, which are the same whether it came from Arrow or from DuckDB."""

import numpy as np

from duckdb_tree.data import column_views
from duckdb_tree.data.numbers import load_bit, load_signed_integer
from duckdb_tree.runtime.intrinsics import load_element, view_array
from duckdb_tree.runtime.jit import Array, Record, jit_inline, jit_internal, to_int64

KEY_BUFFER_SIZE = 48  # bytes, for a key that has to be converted
MAX_INLINE_STRING_LENGTH = 12  # a duckdb_string_t holds its length, then this many bytes or a prefix and a pointer


@jit_inline
def locate_key(view: Record, index: int, buffer_address: int) -> tuple[int, int, int]:
    """Return a key's address, its length, and the number of bytes that are readable there. Not for inline strings."""
    if view.storage == column_views.STRING:
        string_address = view.values_address + 16 * index
        length = to_int64(load_element(np.uint32, string_address, 0))
        return load_element(np.int64, string_address, 1), length, length
    if view.storage == column_views.ENUM:
        width = view.width
        index = load_signed_integer(view.values_address + index * width, width) & ~(-1 << 8 * min(width, 4))
    elif view.storage != column_views.TEXT:
        return buffer_address, _write_key(view, index, buffer_address), KEY_BUFFER_SIZE
    start = load_element(np.int32, view.text_offsets_address, index)
    stop = load_element(np.int32, view.text_offsets_address, index + 1)
    return view.text_address + start, stop - start, view.text_size - start


@jit_inline
def estimate_key_bytes(view: Record, row_count: int) -> int:
    """Return an upper bound on the total length of the keys of a chunk's first `row_count` rows."""
    if view.storage != column_views.STRING:
        return view.text_size + row_count * KEY_BUFFER_SIZE
    byte_count = 0
    for row in range(row_count):
        if not view.validity_address or load_bit(view.validity_address, row):
            byte_count += to_int64(load_element(np.uint32, view.values_address, 4 * row))
    return byte_count


@jit_inline
def _write_key(view: Record, index: int, buffer_address: int) -> int:
    """Write a fixed-width value as Arrow would store it, and return its length."""
    storage = view.storage
    width = view.width
    words = view_array(np.int64, buffer_address, 2)
    if storage == column_views.BITS:
        words[0] = load_bit(view.values_address, index)
        return 1
    address = view.values_address + index * width
    words[0] = load_signed_integer(address, width)
    words[1] = load_element(np.int64, address, 1) if width == 16 else words[0] >> 63
    if storage == column_views.FLOATING and words[0] == -1 << (8 * width - 1):
        words[0] = 0  # -0.0 equals 0.0
    elif storage == column_views.INTERVAL:
        words[1] *= 1000 // view.scale
    elif storage == column_views.ZONED_TIME:
        words[0] >>= 24
    elif storage == column_views.UUID:
        return _format_uuid(words[0], words[1] ^ (-1 << 63), view_array(np.uint8, buffer_address, 36))
    return 16 if storage == column_views.DECIMAL else width


@jit_internal
def _format_uuid(low: int, high: int, text: Array) -> int:
    length = 0
    for digit in range(32):
        if digit in (8, 12, 16, 20):
            text[length] = ord("-")
            length += 1
        value = ((high if digit < 16 else low) >> (60 - 4 * (digit % 16))) & 15
        text[length] = value + (ord("0") if value < 10 else ord("a") - 10)
        length += 1
    return length
