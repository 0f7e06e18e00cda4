"""A fine histogram of a column's values. Its counts are mergeable, so the bins do not depend on row order.

A bucket range divides an interval twice, linearly and by order of magnitude, and a value's bucket is the sum of its two
indices, which resolves both uniform and skewed columns. A bucket that is still too coarse gets its own bucket range.
"""

from typing import NamedTuple

import numpy as np

from duckdb_tree.data.column_store import MAX_SEGMENT_ROWS, MISSING_BYTE
from duckdb_tree.runtime.intrinsics import compare_equal_64, count_set_bits, float_to_bits, prefetch_address, view_array
from duckdb_tree.runtime.jit import Array, Record, jit_holding_gil, jit_inline, jit_internal, jit_kernel, to_int64
from duckdb_tree.runtime.sorting import MAGNITUDE_MASK

BUCKET_DTYPE = np.dtype([("row_count", np.int64), ("min_value", np.float64), ("max_value", np.float64)])
# Bucket `first_bucket` holds minus infinity, `last_bucket - 1` infinity and `last_bucket` the missing values.
BUCKET_RANGE_DTYPE = np.dtype(
    [(name, np.float64) for name in ("min_value", "max_value", "scale")]
    + [(name, np.int64) for name in ("zero_bits", "shift", "first_bucket", "last_bucket")]
)
_BUCKETS_PER_REFINEMENT = 256
_MAX_VECTORIZED_BYTE_RANGE = 16  # up to this, a vectorized pass for each byte value beats one pass of increments


class QuantileSketch(NamedTuple):
    """The layout of the buckets. The counts are a separate BUCKET_DTYPE (bucket_count,) array."""

    ranges: Array  # BUCKET_RANGE_DTYPE (range_count,)
    child_ranges: Array  # uint32 (bucket_count,): the index of the range that refines each bucket, or 0

    @classmethod
    def from_range(
        cls, min_value: float, max_value: float, min_magnitude: float, is_integer: bool, bucket_count: int
    ) -> QuantileSketch:
        """Create about `bucket_count` buckets or, if the values are integers and that takes fewer, one for each."""
        ranges = np.empty(1, BUCKET_RANGE_DTYPE)
        bucket_count = create_root_range(ranges, min_value, max_value, min_magnitude, is_integer, bucket_count)
        return cls(ranges, np.zeros(bucket_count, np.uint32))

    @property
    def bucket_count(self) -> int:
        return len(self.child_ranges)

    @property
    def missing_bucket(self) -> int:
        return int(self.ranges["last_bucket"][0])

    def refine_buckets(self, buckets: Array, coarse_indices: Array) -> QuantileSketch:
        """Return a sketch in which each of `buckets[coarse_indices]` has its own bucket range."""
        ranges = np.concatenate([self.ranges, np.empty(len(coarse_indices), BUCKET_RANGE_DTYPE)])
        bucket_count = _create_child_ranges(ranges, buckets, coarse_indices)
        child_ranges = np.concatenate([self.child_ranges, np.zeros(bucket_count - self.bucket_count, np.uint32)])
        child_ranges[coarse_indices] = np.arange(len(self.ranges), len(ranges))
        return QuantileSketch(ranges, child_ranges)

    def count_values(self, segments: Array, out: Array) -> Array:
        """Fill and return BUCKET_DTYPE (bucket_count,) `out`, from a column's SEGMENT_DTYPE `segments`."""
        count_segments(segments, self, out, np.empty(MAX_SEGMENT_ROWS, np.uint32), np.empty(256))
        return out

    def bin_values(self, segments: Array, bin_by_bucket: Array, out: Array) -> None:
        """Fill uint8 or uint16 (row_count,) `out` with the bin of each value in `segments`."""
        _bin_segments(segments, self, bin_by_bucket, out, np.empty(MAX_SEGMENT_ROWS, np.uint32), np.empty(256))


def merge_buckets(first: Array, second: Array) -> Array:
    """Merge the BUCKET_DTYPE (bucket_count,) counts of two disjoint sets of rows."""
    merged = first.copy()
    merged["row_count"] += second["row_count"]
    merged["min_value"] = np.minimum(first["min_value"], second["min_value"])
    merged["max_value"] = np.maximum(first["max_value"], second["max_value"])
    return merged


@jit_inline
def _compute_rank(value: float, zero_bits: int) -> int:
    """Return an integer that is monotonic in `value`. The unused magnitudes up to `zero_bits` all map to 0."""
    magnitude = max((float_to_bits(value) & MAGNITUDE_MASK) - zero_bits, 0)
    return -magnitude if value < 0 else magnitude


@jit_inline
def _compute_bucket(value: float, low: float, high: float, scale: float, zero_bits: int, shift: int) -> int:
    """Return a value's bucket, from 1 up, within the bucket range from `low` to `high`."""
    value = min(value, high) if value > low else low
    linear_index = np.int32((value * 0.5 - low * 0.5) * scale)  # the difference of halves cannot overflow
    rank = np.uint64(_compute_rank(value, zero_bits) - _compute_rank(low, zero_bits))
    return 1 + linear_index + to_int64(rank >> np.uint64(shift))


@jit_internal
def _initialize_range(out: Record, low: float, high: float, zero_bits: int, bucket_count: int, first: int) -> None:
    scale = (bucket_count // 2) / (high * 0.5 - low * 0.5)
    out.min_value = low
    out.max_value = high
    out.zero_bits = zero_bits
    out.first_bucket = first
    out.scale = scale if np.isfinite(scale) else 0.0
    out.shift = 0
    max_rank = np.uint64(_compute_rank(high, zero_bits) - _compute_rank(low, zero_bits))
    while max_rank >> np.uint64(out.shift) > np.uint64(bucket_count // 2):
        out.shift += 1
    out.last_bucket = first + _compute_bucket(high, low, high, out.scale, zero_bits, out.shift) + 2


@jit_holding_gil
def create_root_range(
    ranges: Array, low: float, high: float, min_magnitude: float, is_integer: bool, bucket_count: int
) -> int:
    """Fill `ranges[0]`, and return the actual bucket count."""
    if low > high:  # no value is finite
        low = high = 0.0
    root = ranges[0]
    _initialize_range(root, low, high, float_to_bits(min_magnitude) - 1, bucket_count, 0)
    if is_integer and high - low < bucket_count:
        root.scale = 2.0  # a linear bucket for each integer, since `_compute_bucket` halves the values
        root.shift = 63  # no division by magnitude
        root.last_bucket = int(high - low) + 3
    return root.last_bucket + 1


@jit_holding_gil
def _create_child_ranges(ranges: Array, buckets: Array, coarse_indices: Array) -> int:
    """Fill the last `len(coarse_indices)` ranges, and return the new bucket count."""
    for index in range(len(ranges) - len(coarse_indices), len(ranges)):
        bucket = buckets[coarse_indices[index - len(ranges)]]
        bucket_count = min(_BUCKETS_PER_REFINEMENT, 16 * bucket.row_count)
        first = ranges[index - 1].last_bucket + 1
        _initialize_range(ranges[index], bucket.min_value, bucket.max_value, ranges[0].zero_bits, bucket_count, first)
    return ranges[-1].last_bucket + 1


@jit_internal
def _find_buckets(values: Array, ranges: Array, child_ranges: Array, out: Array) -> None:
    root = ranges[0]
    low = root.min_value
    high = root.max_value
    scale = root.scale
    zero_bits = root.zero_bits
    shift = root.shift
    last_bucket = root.last_bucket
    for row in range(len(values)):
        value = values[row]
        bucket = _compute_bucket(value, low, high, scale, zero_bits, shift) if value != -np.inf else 0
        nonfinite_bucket = last_bucket - 1 if value == np.inf else last_bucket
        out[row] = bucket if value < np.inf else nonfinite_bucket
    if len(ranges) > 1:
        for row in range(len(values)):
            while child_ranges[out[row]]:
                child = ranges[child_ranges[out[row]]]
                low = child.min_value
                high = child.max_value
                scale = child.scale
                shift = child.shift
                out[row] = child.first_bucket + _compute_bucket(values[row], low, high, scale, zero_bits, shift)


@jit_inline
def _find_byte_buckets(segment: Record, sketch: QuantileSketch, byte_values: Array, out: Array) -> None:
    """Write the value and the bucket of every byte that a packed segment can hold."""
    for byte in range(segment.byte_range):
        byte_values[byte] = segment.base + byte
    _find_buckets(byte_values[: segment.byte_range], sketch.ranges, sketch.child_ranges, out)
    out[MISSING_BYTE] = sketch.ranges[0].last_bucket


@jit_inline
def _add_value(bucket: Record, value: float, row_count: int) -> None:
    bucket.row_count += row_count
    bucket.min_value = min(bucket.min_value, value)
    bucket.max_value = max(bucket.max_value, value)


@jit_kernel
def count_segments(segments: Array, sketch: QuantileSketch, buckets: Array, indices: Array, byte_values: Array) -> None:
    """`indices` and `byte_values` are scratch buffers."""
    for bucket in buckets:
        bucket.row_count = 0
        bucket.min_value = np.inf
        bucket.max_value = -np.inf
    for index in range(len(segments)):
        segment = segments[index]
        next_address = segments[min(index + 1, len(segments) - 1)].address
        if not segment.byte_range:
            values = view_array(np.float64, segment.address, segment.row_count)
            _find_buckets(values, sketch.ranges, sketch.child_ranges, indices)
            for row in range(len(values)):
                prefetch_address(next_address + 8 * row)  # segments are not contiguous, so the CPU cannot predict it
                _add_value(buckets[indices[row]], values[row], 1)
            continue
        _find_byte_buckets(segment, sketch, byte_values, indices)
        packed = view_array(np.uint8, segment.address, segment.row_count)
        counts = indices[256:512]
        present_count = 0
        _count_bytes(packed, segment.byte_range, counts)
        for byte in range(segment.byte_range):
            if counts[byte]:
                _add_value(buckets[indices[byte]], byte_values[byte], counts[byte])
                present_count += counts[byte]
        buckets[indices[MISSING_BYTE]].row_count += len(packed) - present_count


@jit_inline
def _count_bytes(packed: Array, byte_range: int, counts: Array) -> None:
    if byte_range <= _MAX_VECTORIZED_BYTE_RANGE:
        vectorized_length = len(packed) // 64 * 64
        for byte in range(byte_range):
            count = 0
            for start in range(0, vectorized_length, 64):
                count += count_set_bits(compare_equal_64(packed, start, byte))
            counts[byte] = count
        packed = packed[vectorized_length:]
    else:
        for byte in range(byte_range):
            counts[byte] = 0
    for row in range(len(packed)):
        counts[packed[row]] += 1


@jit_kernel
def _bin_segments(
    segments: Array, sketch: QuantileSketch, bin_by_bucket: Array, out: Array, indices: Array, byte_values: Array
) -> None:
    """`indices` and `byte_values` are scratch buffers."""
    offset = 0
    for index in range(len(segments)):
        segment = segments[index]
        next_address = segments[min(index + 1, len(segments) - 1)].address
        bins = out[offset : offset + segment.row_count]
        offset += segment.row_count
        if not segment.byte_range:
            values = view_array(np.float64, segment.address, segment.row_count)
            _find_buckets(values, sketch.ranges, sketch.child_ranges, indices)
            for row in range(len(bins)):
                prefetch_address(next_address + 8 * row)
                bins[row] = bin_by_bucket[indices[row]]
            continue
        _find_byte_buckets(segment, sketch, byte_values, indices)
        packed = view_array(np.uint8, segment.address, segment.row_count)
        first_bin = bin_by_bucket[indices[0]]
        is_consecutive = True
        for byte in range(segment.byte_range):
            indices[byte] = bin_by_bucket[indices[byte]]
            is_consecutive &= indices[byte] == first_bin + byte
        missing_bin = bin_by_bucket[indices[MISSING_BYTE]]
        indices[MISSING_BYTE] = missing_bin
        if is_consecutive:  # the usual case for small integers, and one that is vectorized
            for row in range(len(bins)):
                bins[row] = missing_bin if packed[row] == MISSING_BYTE else first_bin + packed[row]
        else:
            for row in range(len(bins)):
                bins[row] = indices[packed[row]]
