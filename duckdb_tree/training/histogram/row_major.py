"""Histograms by a scan of a node's rows."""

from typing import NamedTuple

import numpy as np

from duckdb_tree.runtime.arrays import concatenate_records
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.intrinsics import (
    count_trailing_zeros,
    get_address,
    get_value_size,
    load_element,
    prefetch_address,
)
from duckdb_tree.runtime.jit import Array, Record, jit_inline, jit_internal, jit_kernel, to_int64, to_uint64
from duckdb_tree.training.histogram.bundles import MAX_BUNDLE_SIZE, MEMBER_DTYPE, Bundles, reduce_joint_histogram
from duckdb_tree.training.objective.target import (
    RowStatistics,
    accumulate_row,
    count_row_terms,
    get_row_term,
    has_quantized_values,
)
from duckdb_tree.training.splitting.bounds import BLOCK_BINS
from duckdb_tree.training.splitting.gain import count_targets
from duckdb_tree.training.splitting.types import SearchNode

# A range of the partition, and the histogram to sum it into. The columns before `first_column` are left to the bitmaps.
HISTOGRAM_TASK_DTYPE = np.dtype([(name, np.int64) for name in ("start", "stop", "histogram_index", "first_column")])

_PREFETCH_DISTANCE = 24  # rows
_TILE_ROWS = 512
_STRIPE_SIZE = MAX_BUNDLE_SIZE + 8  # the padding keeps the columns' most frequent codes from mapping to one cache set
_MAX_STRIPE_BYTES = 128 << 10  # of all stripes, so that they stay in the cache
_MAX_STRIPE_COUNT = 32
_MAX_STRIPE_ROWS = 2**16 - 1  # the range of a uint16 count
_UNROLLED_COLUMNS = 4


class RowMajorBins(NamedTuple):
    """A row-major copy of the binned features, so that one cache line serves all of them."""

    bins: Array  # uint8 or uint16 (row_count, padded column count): the columns, then the label
    bin_offsets: Array  # uint32 (column_count,)
    column_by_feature: Array  # int64 (feature_count,)
    multipliers: Array  # int64 (feature_count,): see `load_bin`; 0 for a feature that has its own column
    quantized_values: Array  # as in RowStatistics

    @classmethod
    def create_empty(cls, feature_count: int) -> RowMajorBins:
        bins = np.empty((0, 0), np.uint8)
        quantized_values = np.empty((0, 0), np.int64)
        zeros = np.zeros(feature_count, np.int64)
        return cls(bins, zeros.astype(np.uint32), zeros, zeros, quantized_values)

    @classmethod
    def from_features(
        cls, binned: Array, statistics: RowStatistics, feature_layout: Array, context: ExecutionContext
    ) -> RowMajorBins:
        """Column i becomes feature i."""
        members = np.ones(len(binned), MEMBER_DTYPE)
        zeros = np.zeros(len(binned), np.int64)
        members["feature"] = members["column"] = features = np.arange(len(binned))
        bins = _transpose_bins(binned, statistics, members, len(binned), context)
        return cls(bins, feature_layout["bin_offset"].astype(np.uint32), features, zeros, statistics.quantized_values)

    @classmethod
    def from_bundles(
        cls, binned: Array, statistics: RowStatistics, bundles: Bundles, context: ExecutionContext
    ) -> RowMajorBins:
        members = bundles.members
        column_by_feature, multipliers = np.zeros((2, len(binned)), np.int64)
        is_bundled = bundles.column_sizes[members["column"]] > members["bin_count"]
        column_by_feature[members["feature"]] = members["column"]
        multipliers[members["feature"]] = is_bundled * -(-(2**32) // (members["stride"] * members["bin_count"]))
        bins = _transpose_bins(binned, statistics, members, len(bundles.column_sizes), context)
        return cls(bins, bundles.column_offsets, column_by_feature, multipliers, statistics.quantized_values)


@jit_inline
def load_bin(bins: Array, row: int, column: int, multiplier: int, bin_count: int) -> int:
    """In a bundle, `code // stride % bin_count` is taken from the fraction of code / (stride × bin_count)."""
    code = to_int64(bins[row, to_uint64(column)])
    return (code * multiplier & 0xFFFFFFFF) * bin_count >> 32 if multiplier else code


def _transpose_bins(
    binned: Array, statistics: RowStatistics, members: Array, column_count: int, context: ExecutionContext
) -> Array:
    bins_per_word = 8 // binned.itemsize
    row_count = statistics.row_count
    bins = context.allocate_array((row_count, (column_count // bins_per_word + 1) * bins_per_word), binned.dtype)
    members = concatenate_records([members, np.array([(-1, column_count, 1, 0, 0)], MEMBER_DTYPE)])

    def transpose_rows(start: int, stop: int) -> None:
        words = np.empty(_TILE_ROWS, np.uint32)
        _transpose_rows(binned, members, statistics.labels, start, stop, bins.view(np.uint32), words)

    context.parallel_map_ranges(transpose_rows, row_count, row_count * len(members) / 4)
    return bins


@jit_kernel
def _transpose_rows(
    binned: Array, members: Array, labels: Array, start: int, stop: int, out: Array, words: Array
) -> None:
    """Assemble one 32-bit word of columns for a whole tile of rows, which is vectorized, and only then scatter it."""
    bit_width = 8 * binned.itemsize
    for first_row in range(start, stop, _TILE_ROWS):
        row_count = min(_TILE_ROWS, stop - first_row)
        index = 0
        for word in range(out.shape[1]):
            for row in range(row_count):
                words[row] = 0
            while index < len(members) and members[index].column * bit_width < 32 * (word + 1):
                member = members[index]
                index = index + 1
                values = (binned[member.feature] if member.feature >= 0 else labels)[first_row:]
                factor = np.uint32(member.stride << (member.column * bit_width & 31))
                for row in range(row_count):
                    words[row] += values[row] * factor
            tile = out[first_row:]
            for row in range(row_count):
                tile[row, word] = words[row]


def allocate_stripes(row_major: RowMajorBins, stored_count: int) -> Array:
    """Return one thread's zeroed scratch for `run_histogram_tasks`, with a stripe for each of a batch of columns."""
    dtype = np.dtype(np.int64 if has_quantized_values(row_major.quantized_values) else np.uint16)
    stripe_count = min(_MAX_STRIPE_BYTES // (stored_count * _STRIPE_SIZE * dtype.itemsize), _MAX_STRIPE_COUNT)
    return np.zeros((stored_count, max(stripe_count // _UNROLLED_COLUMNS, 1) * _UNROLLED_COLUMNS * _STRIPE_SIZE), dtype)


@jit_kernel
def run_histogram_tasks(
    row_major: RowMajorBins, bundles: Bundles, partition: Array, tasks: Array, stripes: Array, histograms: Array
) -> None:
    """Zero each task's histogram, and add the task's rows to it.

    The columns that fit are summed in `stripes`, which are smaller than the histogram and have constant offsets.
    """
    column_count = len(bundles.column_sizes)
    batch_size = stripes.shape[1] // _STRIPE_SIZE
    narrow_count = column_count
    while narrow_count and bundles.column_sizes[narrow_count - 1] > MAX_BUNDLE_SIZE:
        narrow_count -= 1
    for task in tasks:
        histogram = histograms[task.histogram_index]
        for statistic in range(histogram.shape[0]):
            for global_bin in range(histogram.shape[1]):
                histogram[statistic, global_bin] = 0
        for start in range(task.start, task.stop, _MAX_STRIPE_ROWS):
            rows = partition[start : min(start + _MAX_STRIPE_ROWS, task.stop)]
            for first_column in range(task.first_column, column_count, batch_size):
                stop_column = min(first_column + batch_size, column_count)
                stripe_count = max(min(stop_column, narrow_count) - first_column, 0)
                _accumulate_rows(row_major, rows, first_column, stripe_count, stop_column, stripes, histogram)
                _flush_stripes(bundles, first_column, stripe_count, stripes, histogram)


@jit_internal
def _accumulate_rows(
    row_major: RowMajorBins,
    rows: Array,
    first_column: int,
    stripe_count: int,
    stop_column: int,
    stripes: Array,
    histogram: Array,
) -> None:
    """Add `stripe_count` columns from `first_column` to `stripes`, and the rest before `stop_column` to `histogram`."""
    bins = row_major.bins
    values = row_major.quantized_values
    label_column = to_uint64(len(row_major.bin_offsets))
    # Both are compile-time constants.
    code_bytes = get_value_size(bins.dtype.type(0))
    only_counts = get_value_size(stripes.dtype.type(0)) == 2
    group_count, remainder = divmod(stripe_count, _UNROLLED_COLUMNS)
    for index in range(len(rows)):
        _prefetch_row(row_major, rows, index, first_column, label_column)
        row = rows[index]
        label = bins[row, label_column]
        address = get_address(bins[row]) + first_column * code_bytes
        for term in range(1 if only_counts else count_row_terms(values)):
            statistic = to_int64(label)
            increment = 1
            if not only_counts:
                statistic, increment = get_row_term(values, row, label, term, len(stripes))
            sums = stripes[to_uint64(statistic)]
            for group in range(group_count):
                if code_bytes == 1:
                    word = to_int64(load_element(np.uint32, address, group))
                else:
                    word = load_element(np.int64, address, group)
                for lane in range(_UNROLLED_COLUMNS):
                    code = word >> (8 * code_bytes * lane) & 255
                    sums[to_uint64((group * _UNROLLED_COLUMNS + lane) * _STRIPE_SIZE + code)] += increment
            for lane in range(_UNROLLED_COLUMNS - 1):
                if lane < remainder:
                    stripe = group_count * _UNROLLED_COLUMNS + lane
                    sums[to_uint64(stripe * _STRIPE_SIZE + load_element(bins.dtype.type, address, stripe))] += increment
            if code_bytes > 1:
                for column in range(first_column + stripe_count, stop_column):
                    global_bin = row_major.bin_offsets[to_uint64(column)] + bins[row, to_uint64(column)]
                    histogram[to_uint64(statistic), global_bin] += increment


@jit_inline
def _flush_stripes(bundles: Bundles, first_column: int, count: int, stripes: Array, histogram: Array) -> None:
    """Add the stripes to their members' bins, and zero them."""
    for statistic in range(len(stripes)):
        for column in range(first_column, first_column + count):
            stripe = stripes[statistic, (column - first_column) * _STRIPE_SIZE :]
            for member in bundles.members[bundles.member_offsets[column] : bundles.member_offsets[column + 1]]:
                out = histogram[statistic, member.bin_offset :]
                reduce_joint_histogram(stripe, member.stride, member.bin_count, out)
            for code in range(bundles.column_sizes[column]):
                stripe[code] = 0


@jit_inline
def accumulate_columns(row_major: RowMajorBins, rows: Array, columns: Array, histogram: Array) -> None:
    """Add `rows` to the global bins of a few `columns`."""
    values = row_major.quantized_values
    label_column = to_uint64(len(row_major.bin_offsets))
    if not has_quantized_values(values):
        # With so few columns, the loops' overhead is most of the time unless four rows share it.
        bins = row_major.bins
        stop = len(rows) & ~3
        for first in range(0, stop, 4):
            for index in range(first, first + 4):
                _prefetch_row(row_major, rows, index, 0, label_column)
            group = rows[first:]
            a = bins[group[0]]
            b = bins[group[1]]
            c = bins[group[2]]
            d = bins[group[3]]
            a_sums = histogram[a[label_column]]
            b_sums = histogram[b[label_column]]
            c_sums = histogram[c[label_column]]
            d_sums = histogram[d[label_column]]
            for column in columns:
                offset = row_major.bin_offsets[column]
                a_bin = a[column]
                b_bin = b[column]
                c_bin = c[column]
                d_bin = d[column]
                a_sums[offset + a_bin] += 1
                b_sums[offset + b_bin] += 1
                c_sums[offset + c_bin] += 1
                d_sums[offset + d_bin] += 1
        rows = rows[stop:]
    for index in range(len(rows)):
        _prefetch_row(row_major, rows, index, 0, label_column)
        row_bins = row_major.bins[rows[index]]
        for term in range(count_row_terms(values)):
            statistic, increment = get_row_term(values, rows[index], row_bins[label_column], term, len(histogram))
            sums = histogram[statistic]
            for column in columns:
                sums[row_major.bin_offsets[column] + row_bins[column]] += increment


@jit_inline
def _prefetch_row(row_major: RowMajorBins, rows: Array, index: int, first_column: int, last_column: int) -> None:
    row = rows[to_uint64(min(index + _PREFETCH_DISTANCE, len(rows) - 1))]
    prefetch_address(get_address(row_major.bins[row]) + first_column * row_major.bins.itemsize)
    prefetch_address(get_address(row_major.bins[row]) + to_int64(last_column) * row_major.bins.itemsize)
    if has_quantized_values(row_major.quantized_values):
        prefetch_address(get_address(row_major.quantized_values[row]))


@jit_inline
def find_nonempty_bins(
    histogram: Array, offset: int, bin_count: int, statistics: Array, mask: Array, out: Array
) -> int:
    """Write a feature's non-empty global bins to `out`, and return their count. `mask` is an int64 scratch buffer."""
    for bin_index in range(bin_count):
        mask[bin_index] = 0
    for statistic in statistics:
        sums = histogram[statistic, offset:]
        for bin_index in range(bin_count):
            mask[bin_index] |= sums[bin_index]
    count = np.uint64(0)
    for bin_index in range(bin_count):
        out[count] = offset + bin_index
        count += np.uint64(mask[bin_index] != 0)
    return to_int64(count)


@jit_inline
def accumulate_sparse_histogram(
    row_major: RowMajorBins, rows: Array, feature: int, bin_count: int, histogram: Array, mask: Array, out: Array
) -> int:
    """Add one feature of a small node to a zeroed `histogram` at offset 0, without reading the bins that stay empty.

    Writes the non-empty bins to `out`, and returns their count. `mask` is an int64 scratch buffer.
    """
    column = row_major.column_by_feature[feature]
    multiplier = row_major.multipliers[feature]
    word_count = (bin_count + 63) // 64
    label_column = to_uint64(len(row_major.bin_offsets))
    for word in range(word_count):
        mask[word] = 0
    for row in rows:
        bin_index = load_bin(row_major.bins, row, column, multiplier, bin_count)
        accumulate_row(row_major.quantized_values, row, row_major.bins[row, label_column], histogram, bin_index)
        mask[to_uint64(bin_index >> 6)] |= 1 << (bin_index & 63)
    count = 0
    for word in range(word_count):
        bits = mask[word]
        while bits:
            out[count] = 64 * word + count_trailing_zeros(bits)
            bits &= bits - 1
            count += 1
    return count


@jit_internal
def accumulate_blocks(
    row_major: RowMajorBins,
    rows: Array,
    feature: int,
    layout: Record,
    block_count: int,
    node: SearchNode,
    zeroed_histogram: Array,
    left_sums: Array,
) -> None:
    """Fill `left_sums` as `sum_blocks` does, but from a node's rows."""
    column = row_major.column_by_feature[feature]
    multiplier = row_major.multipliers[feature]
    bins = row_major.bins
    values = row_major.quantized_values
    label_column = to_uint64(len(row_major.bin_offsets))
    bin_count = layout.bin_count
    missing_bin = layout.missing_bin
    for row in rows:
        bin_index = load_bin(bins, row, column, multiplier, bin_count)
        block = block_count if bin_index == missing_bin else to_int64(to_uint64(bin_index) // to_uint64(BLOCK_BINS))
        increment = values[row, 0] if has_quantized_values(values) else 1
        zeroed_histogram[bins[row, label_column], to_uint64(block)] += increment
    for statistic in node.active_statistics[: count_targets(node)]:
        sums = zeroed_histogram[statistic]
        out = left_sums[statistic]
        total = 0
        for block in range(block_count + 1):
            out[block], total, sums[block] = total, total + sums[block], 0
