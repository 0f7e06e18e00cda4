"""The histogram of only the bins around a numerical feature's best Gini thresholds, for a node with many classes.

A search of all bins costs bins × classes. With the rows sorted by bin, the gain follows from two sums over the classes
that each row updates in constant time. They locate the best thresholds, among which the usual search then decides.
"""

from typing import NamedTuple

import numpy as np

from duckdb_tree.runtime.intrinsics import bits_to_float, float_to_bits
from duckdb_tree.runtime.jit import Array, Record, jit_inline, jit_internal, to_uint64
from duckdb_tree.training.histogram.row_major import RowMajorBins, load_bin
from duckdb_tree.training.splitting.bin_blocks import is_gini_threshold_search
from duckdb_tree.training.splitting.bounds import GAIN_TOLERANCE
from duckdb_tree.training.splitting.gain import NO_GAIN
from duckdb_tree.training.splitting.numerical import MISSING_LEFT, count_missing_sides
from duckdb_tree.training.splitting.types import SearchNode, StatisticsLayout, count_value_bins

_MAX_ROWS = 2**15  # so that a gain's numerator, up to twice the fourth power, fits in an int64
_MIN_CLASS_COUNT = 12


class SortedRowsScratch(NamedTuple):
    keys: Array  # int64 (max_row_count + 1,): each row's bin and label, and later the two sums before each sorted row
    labels: Array  # uint16 (max_row_count,), sorted by bin
    stops: Array  # int64 (max_bin_count + 1,): the end of each bin's sorted rows
    gains: Array  # float64 (max_bin_count,)
    steps: Array  # int64 (class_count,): what a class's next row adds to the two sums

    @classmethod
    def allocate_buffers(cls, layout: StatisticsLayout, max_bin_count: int) -> SortedRowsScratch:
        row_count = _MAX_ROWS if layout.stored_count == layout.target_count >= _MIN_CLASS_COUNT else 0
        return cls(
            keys=np.empty(row_count + 1, np.int64),
            labels=np.empty(row_count, np.uint16),
            stops=np.empty(max_bin_count + 1, np.int64),
            gains=np.empty(max_bin_count),
            steps=np.empty(layout.target_count, np.int64),
        )


@jit_inline
def has_many_classes(layout: Record, node: SearchNode, scratch: SortedRowsScratch) -> bool:
    """Whether `accumulate_best_bins` applies to the FEATURE_LAYOUT_DTYPE record, and is faster than a full search."""
    row_count = node.sums[node.layout.row_count_index]
    class_count = len(node.active_statistics)
    is_faster = class_count * min(row_count, layout.bin_count) > 2 * (row_count + layout.bin_count)
    fits_in_scratch = row_count <= len(scratch.labels)
    return class_count >= _MIN_CLASS_COUNT and fits_in_scratch and is_faster and is_gini_threshold_search(layout, node)


@jit_internal
def accumulate_best_bins(
    row_major: RowMajorBins,
    rows: Array,
    feature: int,
    layout: Record,
    node: SearchNode,
    min_gain: float,
    scratch: SortedRowsScratch,
    histogram: Array,
    out: Array,
) -> int:
    """As `accumulate_sparse_histogram`, but merge the bins before the first best threshold, and those after the last.

    Return 0 if no threshold reaches `min_gain`.
    """
    value_bin_count = count_value_bins(layout)
    stops = scratch.stops
    gains = scratch.gains
    _sort_labels(row_major, rows, feature, layout.bin_count, scratch)
    max_gain = _estimate_gains(value_bin_count, node, scratch)
    if max_gain == NO_GAIN or max_gain < min_gain * (1 - GAIN_TOLERANCE):
        return 0
    first_bin = value_bin_count
    last_bin = 0
    threshold = max_gain * (1 - GAIN_TOLERANCE)
    for bin_index in range(value_bin_count):
        if gains[bin_index] >= threshold:  # an empty bin has the gain of the one before it
            first_bin = min(first_bin, bin_index)
            last_bin = bin_index + 1
    count = 0
    start = 0
    for bin_index in range(first_bin, layout.bin_count):
        if last_bin < bin_index < value_bin_count:
            continue
        takes_later_bins = bin_index == last_bin and last_bin < value_bin_count
        stop = stops[value_bin_count - 1 if takes_later_bins else bin_index]
        for label in scratch.labels[start:stop]:
            histogram[label, to_uint64(bin_index)] += 1
        if stop > start:
            out[count] = bin_index
            count += 1
        start = stop
    return count


@jit_inline
def _sort_labels(
    row_major: RowMajorBins, rows: Array, feature: int, bin_count: int, scratch: SortedRowsScratch
) -> None:
    """A counting sort, which fills `labels` and `stops`."""
    keys = scratch.keys
    stops = scratch.stops
    label_column = to_uint64(len(row_major.bin_offsets))
    column = row_major.column_by_feature[feature]
    multiplier = row_major.multipliers[feature]
    for bin_index in range(bin_count):
        stops[bin_index] = 0
    for index in range(len(rows)):
        bin_index = load_bin(row_major.bins, rows[index], column, multiplier, bin_count)
        keys[index] = bin_index << 16 | row_major.bins[rows[index], label_column]
    for index in range(len(rows)):
        stops[to_uint64(keys[index] >> 16)] += 1
    total = 0
    for bin_index in range(bin_count):
        bin_row_count = stops[bin_index]
        stops[bin_index] = total
        total += bin_row_count
    for index in range(len(rows)):
        key = keys[index]
        position = stops[to_uint64(key >> 16)]
        stops[to_uint64(key >> 16)] = position + 1
        scratch.labels[to_uint64(position)] = key & 0xFFFF


@jit_inline
def _estimate_gains(bin_count: int, node: SearchNode, scratch: SortedRowsScratch) -> float:
    """Fill `gains` for a threshold after each non-missing bin, and return their maximum.

    If one side has w of W rows, and s of a class's t, the gain's numerator is W² Σs² − 2Ww Σst + w² Σt².
    """
    packed_sums = scratch.keys  # Σst in the high 32 bits and Σs² in the low, so that one addition updates both
    stops = scratch.stops
    gains = scratch.gains
    steps = scratch.steps
    row_count = node.sums[node.layout.row_count_index]
    present_count = stops[bin_count - 1]
    min_rows = node.parameters.min_leaf_rows
    max_bits = float_to_bits(NO_GAIN)
    for bin_index in range(bin_count):
        gains[bin_index] = NO_GAIN
    for side in range(count_missing_sides(present_count < row_count)):
        # With the missing values on the left, the sums are those of the right side, so the rows are scanned backward.
        is_backward = side == MISSING_LEFT
        total_squares = 0
        total = 0
        packed_sums[0] = 0
        for statistic in node.active_statistics:
            steps[to_uint64(statistic)] = node.sums[to_uint64(statistic)] << 32 | 1
            total_squares += node.sums[to_uint64(statistic)] * node.sums[to_uint64(statistic)]
        for index in range(present_count):
            label = scratch.labels[to_uint64(present_count - 1 - index if is_backward else index)]
            total += steps[label]
            steps[label] += 2  # consecutive squares differ by consecutive odd numbers
            packed_sums[index + 1] = total
        for bin_index in range(bin_count):
            count = present_count - stops[bin_index] if is_backward else stops[bin_index]
            squares = packed_sums[to_uint64(count)] & 0xFFFFFFFF
            products = packed_sums[to_uint64(count)] >> 32
            numerator = row_count * (row_count * squares - 2 * count * products) + count * count * total_squares
            gain = numerator / (count * (row_count - count) * row_count)
            is_allowed = (count >= min_rows) & (row_count - count >= min_rows) & (stops[bin_index] > 0)
            # Non-negative doubles, and NO_GAIN, sort as their bits do.
            bits = max(float_to_bits(gains[bin_index]), float_to_bits(gain if is_allowed else NO_GAIN))
            gains[bin_index] = bits_to_float(bits)
            max_bits = max(max_bits, bits)
    return bits_to_float(max_bits)
