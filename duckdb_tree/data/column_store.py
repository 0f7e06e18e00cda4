"""A columnar buffer that holds rows until they can be binned, which requires statistics of the whole table."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from duckdb_tree.data.column_roles import ColumnRoles
from duckdb_tree.data.column_views import FLOATING, SIGNED, Chunk, Field, create_column_views
from duckdb_tree.data.dictionary import CategoryDictionary, HashTable, read_column
from duckdb_tree.data.numbers import count_missing
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.intrinsics import bits_to_float, float_to_bits, get_address, load_element, view_array
from duckdb_tree.runtime.jit import TRUE, Array, Record, jit_inline, jit_internal, jit_kernel, to_int64
from duckdb_tree.runtime.sorting import MAGNITUDE_MASK, flip_negative_bits

MAX_SEGMENT_ROWS = 2048
MISSING_BYTE = 255

# Consecutive values of one column. They are doubles if `byte_range` is 0. Integers in a narrow range are instead
# packed as bytes below `byte_range`, which are offsets from `base` (frame-of-reference encoding).
SEGMENT_DTYPE = np.dtype(
    [("address", np.int64), ("row_count", np.int32), ("byte_range", np.int32), ("base", np.float64)]
)

# Statistics that are collected while rows are stored. The bounds cover finite values only.
COLUMN_STATISTICS_DTYPE = np.dtype(
    [
        ("min_value", np.float64),
        ("max_value", np.float64),
        ("min_nonzero_magnitude", np.float64),
        ("missing_count", np.int64),
        ("nan_count", np.int64),  # missing, but not NULL
        ("non_integer_count", np.int64),  # includes infinite values
    ]
)

_BLOCK_BYTES = 32 << 20
_SEGMENTS_PER_BATCH = 64
_INFINITY_BITS = 0x7FF << 52
_MAX_EXACT_INTEGER = 2**53  # as a double


class ColumnStore:
    """One thread's block of the rows: columns of doubles, with categories as their indices in `dictionary`.

    Rows with a missing target, or a missing or zero weight, are skipped.
    """

    def __init__(self, roles: ColumnRoles, fields: list[Field], context: ExecutionContext) -> None:
        columns = roles.columns
        self.row_count = 0
        self.skipped_row_count = 0
        self.statistics = np.array([(np.inf, -np.inf, np.inf, 0, 0, 0)] * len(columns), COLUMN_STATISTICS_DTYPE)
        self.dictionary = CategoryDictionary(len(columns), context.allocate_array)
        index_by_name = {field.name: index for index, field in enumerate(fields)}
        fields = fields.copy()
        field_indices = [index_by_name[column.name] for column in columns]
        for column, index in zip(columns, field_indices, strict=True):
            fields[index] = fields[index].resolve_sign(column)
        self._fields = [fields[index] for index in field_indices]
        self._views = create_column_views(fields, field_indices, [column.is_categorical for column in columns])
        self._required_count = roles.required_count
        self._context = context
        self._segments = np.empty((16, len(columns)), SEGMENT_DTYPE)
        self._segment_count = 0
        self._blocks: list[Array] = []  # own the memory that the segments point into
        self._free_space = np.empty(0)  # the unused end of the last block
        self._selection = np.empty(MAX_SEGMENT_ROWS, np.uint16)

    def append_chunk(self, chunk: Chunk) -> None:
        row_count = len(chunk)
        chunk.bind_column_views(self._views)
        self.dictionary.reserve_capacity(self._views, row_count)
        for start in range(0, row_count, MAX_SEGMENT_ROWS):
            self._append_rows(start, min(MAX_SEGMENT_ROWS, row_count - start))

    def get_segments(self, column_index: int) -> Array:
        """Return a column's contiguous SEGMENT_DTYPE (segment_count,) array."""
        return self._segments[: self._segment_count, column_index].copy()

    def get_categories(self, column_index: int) -> pa.Array:
        return self.dictionary.get_categories(column_index, self._fields[column_index])

    def iter_batches(self, column_index: int) -> Iterator[Array]:
        """Yield a column's values as float64 arrays of bounded length."""
        segments = self.get_segments(column_index)
        for start in range(0, len(segments), _SEGMENTS_PER_BATCH):
            batch = segments[start : start + _SEGMENTS_PER_BATCH]
            values = np.empty(batch["row_count"].sum())
            unpack_segments(batch, values)
            yield values

    def release_rows(self) -> None:
        self._segment_count = 0
        self._blocks = []
        self._free_space = np.empty(0)

    def _append_rows(self, start: int, row_count: int) -> None:
        required_size = row_count * (len(self._fields) + 1)  # one more column as scratch
        if len(self._free_space) < required_size:
            # Blocks grow geometrically so that they are few, since each may hold a spill file open.
            stored_size = len(self._fields) * self.row_count
            block_size = min(stored_size, max(_BLOCK_BYTES // 8, stored_size // 8))
            self._free_space = self._context.allocate_array(max(required_size, block_size), np.float64)
            self._blocks.append(self._free_space)
        if self._segment_count == len(self._segments):
            self._segments = np.concatenate([self._segments, self._segments])
        segments = self._segments[self._segment_count]
        selection = self._selection[:row_count]
        table = self.dictionary.hash_table
        out = self._free_space
        selected_count, used_size = _write_segments(
            self._views, start, selection, self._required_count, table, out, segments, self.statistics
        )
        self._free_space = out[used_size:]
        if selected_count > 0:
            self._segment_count += 1
        self.row_count += selected_count
        self.skipped_row_count += row_count - selected_count


@jit_kernel
def unpack_segments(segments: Array, out: Array) -> None:
    """Decode SEGMENT_DTYPE (segment_count,) `segments` into float64 (row_count,) `out`."""
    offset = 0
    for segment in segments:
        values = out[offset : offset + segment.row_count]
        for row in range(segment.row_count):
            if segment.byte_range:
                byte = load_element(np.uint8, segment.address, row)
                values[row] = np.nan if byte == MISSING_BYTE else segment.base + byte
            else:
                values[row] = load_element(np.float64, segment.address, row)
        offset += segment.row_count


@jit_kernel
def _write_segments(
    views: Array,
    start: int,
    selection: Array,
    required_count: int,
    table: HashTable,
    out: Array,
    segments: Array,
    statistics: Array,
) -> tuple[int, int]:
    """Write a segment of each column into `out`. Return the numbers of rows selected and of doubles used."""
    row_count = len(selection)
    first_required = len(views) - required_count
    selected_count = _select_rows(views, first_required, start, table, out, selection)
    has_skipped_rows = selected_count < row_count
    used_size = 0
    scratch = view_array(np.uint8, get_address(out[-row_count:]), row_count)
    for column in range(len(views)):
        values = out[used_size : used_size + row_count]
        if column >= first_required:
            _gather_values(out[column * row_count :], selection[:selected_count], values)
        else:
            if not has_skipped_rows:
                packed_size = _pack_integer_view(views[column], start, values, segments[column], statistics[column])
                if packed_size:
                    used_size += packed_size
                    continue
            null_count = read_column(views[column], column, start, table, TRUE, values)
            if views[column].storage == FLOATING:
                statistics[column].nan_count += count_missing(values) - null_count
            if has_skipped_rows:
                _gather_values(values, selection[:selected_count], values)
        used_size += pack_segment(values[:selected_count], segments[column], statistics[column], scratch)
    return selected_count, used_size


@jit_inline
def _select_rows(views: Array, first_required: int, start: int, table: HashTable, out: Array, selection: Array) -> int:
    """Write to `selection` the indices of the rows that have a target and a nonzero weight, and return their count.

    Each required column is left at `out[column * row_count:]`, which is beyond the segments of the preceding columns.
    """
    row_count = len(selection)
    for row in range(row_count):
        selection[row] = row
    selected_count = row_count
    for column in range(first_required, len(views)):
        values = out[column * row_count : (column + 1) * row_count]
        read_column(views[column], column, start, table, TRUE, values)
        is_weight = column > first_required
        if is_weight:
            for row in range(row_count):
                values[row] = values[row] if values[row] else np.nan
        if count_missing(values):
            candidate_count = selected_count
            selected_count = 0
            for index in range(candidate_count):  # a branchless filter, since missing values are unpredictable
                selection[selected_count] = selection[index]
                selected_count += not np.isnan(values[selection[index]])
    return selected_count


@jit_inline
def _gather_values(values: Array, selection: Array, out: Array) -> None:
    """`selection` is ascending, so `out` may be `values` itself."""
    for index in range(len(selection)):
        out[index] = values[selection[index]]


@jit_internal
def _pack_integer_view(view: Record, start: int, out: Array, segment: Record, statistics: Record) -> int:
    """As `pack_segment` after `read_column`, but without converting to doubles. Return 0 if that is not possible."""
    if view.is_categorical or view.storage != SIGNED or view.width < 4 or view.validity_address:
        return 0
    address = view.values_address + (view.row_offset + start) * view.width
    packed = view_array(np.uint8, get_address(out), len(out))
    if view.width == 4:
        low, high = _pack_integers(np.int32, address, packed)
    else:
        low, high = _pack_integers(np.int64, address, packed)
    if low < -_MAX_EXACT_INTEGER or high > _MAX_EXACT_INTEGER or high - low >= MISSING_BYTE:
        return 0
    min_magnitude = max(low, -high)
    if min_magnitude <= 0:
        zero_byte = np.uint8(-low)
        distance = np.uint8(MISSING_BYTE)
        for row in range(len(packed)):  # 0 wraps around to the highest distance
            distance = min(distance, np.uint8(max(packed[row], zero_byte) - min(packed[row], zero_byte) - 1))
        min_magnitude = to_int64(distance) + 1
    statistics.min_value = min(statistics.min_value, low)
    statistics.max_value = max(statistics.max_value, high)
    if low or high:
        statistics.min_nonzero_magnitude = min(statistics.min_nonzero_magnitude, min_magnitude)
    segment.address = get_address(out)
    segment.row_count = len(out)
    segment.byte_range = high - low + 1
    segment.base = low
    return (len(out) + 7) // 8


@jit_inline
def _pack_integers(dtype: Any, address: int, out: Array) -> tuple[int, int]:
    """Return the minimum and the maximum. If they are close enough, write each value's offset from the minimum."""
    low = high = load_element(dtype, address, 0)
    for row in range(len(out)):
        value = load_element(dtype, address, row)
        low = min(low, value)
        high = max(high, value)
    if high - low < MISSING_BYTE:
        for row in range(len(out)):
            out[row] = load_element(dtype, address, row) - low
    return to_int64(low), to_int64(high)


@jit_internal
def pack_segment(values: Array, segment: Record, statistics: Record, scratch: Array) -> int:
    """Update `statistics`, and pack `values` in place if they fit in bytes. Return the number of doubles used."""
    # The loop has no branches, and takes minima and maxima over integers, because only then is it vectorized.
    min_bits = _INFINITY_BITS
    max_bits = ~_INFINITY_BITS
    min_magnitude = _INFINITY_BITS
    missing_count = 0
    integer_count = 0
    for row in range(len(values)):
        bits = float_to_bits(values[row])
        magnitude = bits & MAGNITUDE_MASK
        is_finite = magnitude < _INFINITY_BITS
        min_bits = min(min_bits, flip_negative_bits(bits) if is_finite else _INFINITY_BITS)
        max_bits = max(max_bits, flip_negative_bits(bits) if is_finite else ~_INFINITY_BITS)
        min_magnitude = min(min_magnitude, magnitude if magnitude else _INFINITY_BITS)
        missing_count += magnitude > _INFINITY_BITS
        integer_count += is_finite & (np.floor(values[row]) == values[row])
    min_value = bits_to_float(flip_negative_bits(min_bits))
    max_value = bits_to_float(flip_negative_bits(max_bits))
    statistics.min_value = min(statistics.min_value, min_value)
    statistics.max_value = max(statistics.max_value, max_value)
    statistics.min_nonzero_magnitude = min(statistics.min_nonzero_magnitude, bits_to_float(min_magnitude))
    statistics.missing_count += missing_count
    statistics.non_integer_count += len(values) - missing_count - integer_count

    segment.address = get_address(values)
    segment.row_count = len(values)
    segment.byte_range = 0
    segment.base = min_value
    if integer_count + missing_count < len(values) or max_value - min_value >= MISSING_BYTE:
        return len(values)
    segment.byte_range = int(max(max_value - min_value, 0.0)) + 1
    for row in range(len(values)):
        offset = values[row] - min_value
        scratch[row] = np.int32(offset if offset < MISSING_BYTE else MISSING_BYTE)
    packed = view_array(np.uint8, segment.address, len(values))  # packing directly into it would not be vectorized
    for row in range(len(values)):
        packed[row] = scratch[row]
    return (len(values) + 7) // 8
