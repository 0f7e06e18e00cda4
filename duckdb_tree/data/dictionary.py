"""Dictionary encoding: one hash table, keyed by bytes, that gives an index to each category of every column."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from duckdb_tree.data.arrow import ArrowChunk
from duckdb_tree.data.column_types import TypeCategory
from duckdb_tree.data.column_views import FLOATING, SIGNED, STRING, UNSIGNED, UNSUPPORTED, Field, create_column_views
from duckdb_tree.data.keys import KEY_BUFFER_SIZE, MAX_INLINE_STRING_LENGTH, estimate_key_bytes, locate_key
from duckdb_tree.data.numbers import load_signed_integer, mask_nulls, read_numbers
from duckdb_tree.runtime.intrinsics import allocate_stack, get_address, load_element
from duckdb_tree.runtime.jit import (
    TRUE,
    Array,
    Record,
    jit_holding_gil,
    jit_inline,
    jit_internal,
    jit_kernel,
    to_int64,
    to_uint64,
)

UNKNOWN_CATEGORY = -1.0  # the index of a category that is not in the dictionary

# An entry holds its key's first 16 bytes, so most lookups never read `key_bytes`.
_ENTRY_DTYPE = np.dtype(
    [(name, np.int64) for name in ("hash", "key_word_0", "key_word_1", "key_offset")]
    + [(name, np.int32) for name in ("key_length", "column_index")]
    + [("category_index", np.int64)]
)
_HASH_MULTIPLIER = to_int64(0x2545F4914F6CDD1D)
# Indices into `HashTable.usage`.
_ENTRY_COUNT = 0
_KEY_BYTE_COUNT = 1


class HashTable(NamedTuple):
    """The arrays of a `CategoryDictionary`, for kernels. Collisions are resolved by linear probing."""

    slots: Array  # uint32 (a power of two,): 1 + the index of an entry, or 0 if empty
    entries: Array  # _ENTRY_DTYPE (capacity,)
    key_bytes: Array  # uint8 (capacity,): the concatenated keys
    category_counts: Array  # int64 (column_count,)
    usage: Array  # int64 (2,): indexed by _ENTRY_COUNT and _KEY_BYTE_COUNT


class CategoryDictionary:
    """Owns and grows the arrays of a `HashTable`, since kernels cannot allocate."""

    def __init__(self, column_count: int, allocate_array: Callable[..., Array] = np.empty) -> None:
        self._allocate_array = allocate_array
        self.category_counts = np.zeros(column_count, np.int64)
        slots = np.zeros(1, np.uint32)
        entries = np.empty(0, _ENTRY_DTYPE)
        key_bytes = np.empty(0, np.uint8)
        self.hash_table = HashTable(slots, entries, key_bytes, self.category_counts, np.zeros(2, np.int64))

    def reserve_capacity(self, column_views: Array, row_count: int) -> None:
        """Grow the table, if necessary, so that every value of the bound `column_views` can be a new category."""
        table = self.hash_table
        entry_count, byte_count = _estimate_capacity(column_views, row_count, table.usage)
        if byte_count > len(table.key_bytes):
            key_bytes = self._grow_array(table.key_bytes[: table.usage[_KEY_BYTE_COUNT]], 2 * byte_count)
            table = table._replace(key_bytes=key_bytes)
        if entry_count > len(table.entries):
            used_entries = table.entries[: table.usage[_ENTRY_COUNT]]
            entries = self._grow_array(used_entries, 1 << entry_count.bit_length())
            slots = self._allocate_array(4 * len(entries), np.uint32)
            slots[:] = 0
            _fill_slots(slots, used_entries)
            table = table._replace(slots=slots, entries=entries)
        self.hash_table = table

    def encode_array(self, column_index: int, values: pa.Array) -> Array:
        """Insert `values` as categories of a column. Return their float64 (row_count,) indices, NaN where missing."""
        chunk = ArrowChunk.from_column(values)
        column_views = create_column_views(chunk.get_fields(), [0], [True])
        chunk.bind_column_views(column_views)
        return self.encode_view(column_index, column_views, len(values))

    def encode_view(self, column_index: int, column_views: Array, row_count: int) -> Array:
        """As `encode_array`, for one bound column view. A numerical view gives its values."""
        self.reserve_capacity(column_views, row_count)
        category_indices = np.empty(row_count)
        _encode_first_view(column_views, column_index, self.hash_table, category_indices)
        return category_indices

    def get_categories(self, column_index: int, field: Field) -> pa.Array:
        """Return a column's categories in the order of their indices."""
        entries = self.hash_table.entries[: self.hash_table.usage[_ENTRY_COUNT]]
        offsets = self._allocate_array(self.category_counts[column_index] + 1, np.int64)
        keys = self._allocate_array(_fill_key_offsets(entries, column_index, offsets), np.uint8)
        _copy_keys(entries, column_index, self.hash_table.key_bytes, offsets, keys)
        category_count = len(offsets) - 1
        if field.type_category is TypeCategory.BOOLEAN:
            return pa.array(keys.view(np.bool_))
        if field.type_category is TypeCategory.TEXT or field.is_null_type:
            return pa.Array.from_buffers(pa.large_string(), category_count, [None, *map(pa.py_buffer, (offsets, keys))])
        return pa.Array.from_buffers(field.arrow_type, category_count, [None, pa.py_buffer(keys)])

    def _grow_array(self, array: Array, capacity: int) -> Array:
        new_array = self._allocate_array(capacity, array.dtype)
        new_array[: len(array)] = array
        return new_array


@jit_internal
def read_column(view: Record, column_index: int, start: int, table: HashTable, insert_unknown: bool, out: Array) -> int:
    """Fill float64 (row_count,) `out` with values or category indices, and NaN where missing. Return the NULL count."""
    if not view.is_categorical or view.storage == UNSUPPORTED:
        return read_numbers(view, start, out)
    is_floating = view.storage == FLOATING
    if is_floating:
        read_numbers(view, start, out)
    first_row = view.row_offset + start
    validity_address = view.validity_address
    values_address = view.values_address
    integer_width = view.width if view.storage in (SIGNED, UNSIGNED) else 0
    is_string = view.storage == STRING
    buffer_address = allocate_stack(KEY_BUFFER_SIZE)
    null_count = 0
    is_short = is_string or integer_width != 0
    if is_short and table.usage[_ENTRY_COUNT]:
        _probe_short_keys(table, column_index, values_address, integer_width, first_row, out)
    elif not is_floating:
        for row in range(len(out)):
            out[row] = UNKNOWN_CATEGORY
    if validity_address:
        null_count = mask_nulls(validity_address, first_row, out)
    for row in range(len(out)):
        is_resolved = np.isnan(out[row]) if is_floating else out[row] != UNKNOWN_CATEGORY
        if is_resolved:
            continue
        index = first_row + row
        length = MAX_INLINE_STRING_LENGTH + 1
        address = word_0 = word_1 = 0
        if is_short:
            address, length, word_0, word_1 = _load_short_key(values_address, integer_width, index)
        if length > MAX_INLINE_STRING_LENGTH:
            address, length, readable_length = locate_key(view, index, buffer_address)
            word_0 = _load_word(address, length, readable_length)
            word_1 = _load_word(address + 8, length - 8, readable_length - 8)
        out[row] = _look_up_key(table, column_index, address, length, word_0, word_1, insert_unknown)
    return null_count


@jit_inline
def _load_short_key(values_address: int, integer_width: int, index: int) -> tuple[int, int, int, int]:
    """Return the address, the length and the two words of an integer or, if its width is 0, of an inline string."""
    if integer_width:
        address = values_address + integer_width * index
        return address, integer_width, load_signed_integer(address, integer_width) & _create_byte_mask(integer_width), 0
    address = values_address + 16 * index + 4
    length = to_int64(load_element(np.uint32, values_address, 4 * index))
    return address, length, load_element(np.int64, address, 0), to_int64(load_element(np.uint32, address, 2))


@jit_internal
def _probe_short_keys(
    table: HashTable, column_index: int, values_address: int, integer_width: int, first_row: int, out: Array
) -> None:
    """Write the index of each short key that is in its first slot, and otherwise UNKNOWN_CATEGORY.

    Most are, and without a branch on the table's contents, the cache misses of consecutive rows overlap.
    """
    slot_mask = len(table.slots) - 1
    first_entry = np.uint32(1)
    for row in range(len(out)):
        _, length, word_0, word_1 = _load_short_key(values_address, integer_width, first_row + row)
        slot = to_uint64((_hash_prefix(column_index, length, word_0, word_1) >> 16) & slot_mask)
        entry = table.entries[to_uint64(max(table.slots[slot], first_entry) - first_entry)]
        difference = entry.key_word_0 ^ word_0 | entry.key_word_1 ^ word_1 | entry.column_index ^ column_index
        difference |= entry.key_length ^ length | (length > MAX_INLINE_STRING_LENGTH)
        mismatch_mask = -to_int64(difference != 0)  # all bits set is -1, which is UNKNOWN_CATEGORY
        out[row] = entry.category_index | mismatch_mask


@jit_inline
def _create_byte_mask(length: int) -> int:
    return ~((-1 << (4 * length)) << (4 * length))  # two shifts, since one by 64 bits is undefined


@jit_inline
def _load_word(address: int, length: int, readable_length: int) -> int:
    """Return up to 8 bytes as an integer, padded with zeros."""
    length = max(min(length, 8), 0)
    if readable_length >= 8:
        return load_element(np.int64, address, 0) & _create_byte_mask(length)
    word = 0
    while length:
        length -= 1
        word = word << 8 | load_element(np.uint8, address, length)
    return word


@jit_inline
def _hash_word(state: int, word: int) -> int:
    state = (state ^ word) * _HASH_MULTIPLIER
    return state ^ (state >> 32)


@jit_inline
def _hash_prefix(column_index: int, length: int, word_0: int, word_1: int) -> int:
    return _hash_word(_hash_word(column_index << 40 | length, word_0), word_1)


@jit_inline
def _look_up_key(
    table: HashTable, column_index: int, address: int, length: int, word_0: int, word_1: int, insert_unknown: bool
) -> float:
    """Return the category index of the key at `address`, whose first 16 bytes are `word_0` and `word_1`."""
    key_hash = _hash_prefix(column_index, length, word_0, word_1)
    for offset in range(16, length, 8):
        key_hash = _hash_word(key_hash, load_element(np.int64, address + min(offset, length - 8), 0))
    slot_mask = len(table.slots) - 1
    slot = (key_hash >> 16) & slot_mask
    while table.slots[slot]:
        entry = table.entries[table.slots[slot] - 1]
        has_same_prefix = (entry.hash == key_hash) & (entry.key_word_0 == word_0) & (entry.key_word_1 == word_1)
        if has_same_prefix & (entry.key_length == length) & (entry.column_index == column_index) and (
            length <= 16 or _has_same_suffix(get_address(table.key_bytes) + entry.key_offset, address, length)
        ):
            return float(entry.category_index)
        slot = (slot + 1) & slot_mask
    if not insert_unknown:
        return UNKNOWN_CATEGORY
    entry = table.entries[table.usage[_ENTRY_COUNT]]
    entry.hash = key_hash
    entry.key_word_0 = word_0
    entry.key_word_1 = word_1
    entry.key_offset = table.usage[_KEY_BYTE_COUNT]
    entry.key_length = length
    entry.column_index = column_index
    entry.category_index = table.category_counts[column_index]
    for offset in range(length):
        table.key_bytes[entry.key_offset + offset] = load_element(np.uint8, address, offset)
    table.category_counts[column_index] += 1
    table.usage[_ENTRY_COUNT] += 1
    table.usage[_KEY_BYTE_COUNT] += length
    table.slots[slot] = table.usage[_ENTRY_COUNT]
    return float(entry.category_index)


@jit_inline
def _has_same_suffix(address: int, other_address: int, length: int) -> bool:
    """Compare two keys from byte 16 on. The last word overlaps the one before it, so as not to read past the end."""
    difference = 0
    for start in range(16, length, 8):
        offset = min(start, length - 8)
        difference |= load_element(np.int64, address + offset, 0) ^ load_element(np.int64, other_address + offset, 0)
    return difference == 0


@jit_holding_gil
def _estimate_capacity(column_views: Array, row_count: int, usage: Array) -> tuple[int, int]:
    entry_count = usage[_ENTRY_COUNT]
    byte_count = usage[_KEY_BYTE_COUNT]
    for view in column_views:
        if view.is_categorical:
            entry_count += row_count
            byte_count += estimate_key_bytes(view, row_count)
    return entry_count, byte_count


@jit_kernel
def _fill_slots(slots: Array, entries: Array) -> None:
    slot_mask = len(slots) - 1
    for index in range(len(entries)):
        slot = (entries[index].hash >> 16) & slot_mask
        while slots[slot]:
            slot = (slot + 1) & slot_mask
        slots[slot] = index + 1


@jit_kernel
def _encode_first_view(column_views: Array, column_index: int, table: HashTable, out: Array) -> None:
    read_column(column_views[0], column_index, to_int64(0), table, TRUE, out)


@jit_kernel
def _fill_key_offsets(entries: Array, column_index: int, offsets: Array) -> int:
    offsets[0] = 0
    for entry in entries:
        if entry.column_index == column_index:
            offsets[entry.category_index + 1] = offsets[entry.category_index] + entry.key_length
    return offsets[-1]


@jit_kernel
def _copy_keys(entries: Array, column_index: int, key_bytes: Array, offsets: Array, out: Array) -> None:
    for entry in entries:
        if entry.column_index == column_index:
            for offset in range(entry.key_length):
                out[offsets[entry.category_index] + offset] = key_bytes[entry.key_offset + offset]
