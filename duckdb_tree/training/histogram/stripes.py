"""Histograms of all features by a scan of a node's rows, through stripes: small histograms of one column each."""

import numpy as np

from duckdb_tree.runtime.intrinsics import get_address, get_value_size, load_element
from duckdb_tree.runtime.jit import Array, jit_inline, jit_internal, jit_kernel, to_int64, to_uint64
from duckdb_tree.training.histogram.bundles import MAX_BUNDLE_SIZE, Bundles, reduce_joint_histogram
from duckdb_tree.training.histogram.row_major import RowMajorBins, prefetch_row
from duckdb_tree.training.objective.target import count_row_terms, get_row_term, has_quantized_values

# A range of the partition, and the histogram to sum it into. The columns before `first_column` are left to the bitmaps.
HISTOGRAM_TASK_DTYPE = np.dtype([(name, np.int64) for name in ("start", "stop", "histogram_index", "first_column")])

_STRIPE_SIZE = MAX_BUNDLE_SIZE + 8  # the padding keeps the columns' most frequent codes from mapping to one cache set
_MAX_STRIPE_BYTES = 128 << 10  # of all stripes, so that they stay in the cache
_MAX_STRIPE_COUNT = 32
_MAX_STRIPE_ROWS = 2**16 - 1  # the range of a uint16 count
_UNROLLED_COLUMNS = 4


def allocate_stripes(row_major: RowMajorBins, stored_count: int) -> Array:
    """Return one thread's zeroed scratch for `run_histogram_tasks`, with a stripe for each of a batch of columns."""
    dtype = np.dtype(np.int64 if has_quantized_values(row_major.quantized_values) else np.uint16)
    stripe_count = min(_MAX_STRIPE_BYTES // (stored_count * _STRIPE_SIZE * dtype.itemsize), _MAX_STRIPE_COUNT)
    return np.zeros((stored_count, max(stripe_count // _UNROLLED_COLUMNS, 1) * _UNROLLED_COLUMNS * _STRIPE_SIZE), dtype)


def run_histogram_tasks(
    row_major: RowMajorBins, bundles: Bundles, partition: Array, tasks: Array, stripes: Array, histograms: Array
) -> None:
    """Zero each task's histogram, and add the task's rows to it.

    The columns that fit are summed in `stripes`, which are smaller than the histogram and have constant offsets.
    """
    values = row_major.quantized_values if has_quantized_values(row_major.quantized_values) else None
    _run_tasks(row_major, values, bundles, partition, tasks, stripes, histograms)


@jit_kernel
def _run_tasks(
    row_major: RowMajorBins,
    values: Array | None,
    bundles: Bundles,
    partition: Array,
    tasks: Array,
    stripes: Array,
    histograms: Array,
) -> None:
    """Without quantized `values`, rows are only counted, and the code for the values is not compiled."""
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
                _accumulate_rows(row_major, values, rows, first_column, stripe_count, stop_column, stripes, histogram)
                _flush_stripes(bundles, first_column, stripe_count, stripes, histogram)


@jit_internal
def _accumulate_rows(
    row_major: RowMajorBins,
    values: Array | None,
    rows: Array,
    first_column: int,
    stripe_count: int,
    stop_column: int,
    stripes: Array,
    histogram: Array,
) -> None:
    """Add `stripe_count` columns from `first_column` to `stripes`, and the rest before `stop_column` to `histogram`."""
    bins = row_major.bins
    label_column = to_uint64(len(row_major.bin_offsets))
    code_bytes = get_value_size(bins.dtype.type(0))  # unlike `bins.itemsize`, a compile-time constant
    term_count = 1
    if values is not None:
        term_count = count_row_terms(values)
    group_count, remainder = divmod(stripe_count, _UNROLLED_COLUMNS)
    for index in range(len(rows)):
        prefetch_row(row_major, rows, index, first_column, label_column)
        row = rows[index]
        label = bins[row, label_column]
        address = get_address(bins[row]) + first_column * code_bytes
        for term in range(term_count):
            statistic = to_int64(label)
            increment = 1
            if values is not None:
                statistic, increment = get_row_term(values, row, label, term, len(stripes))
            sums = stripes[to_uint64(statistic)]
            for group in range(group_count):  # one load has the codes of a whole group
                if code_bytes == 1:
                    word = to_int64(load_element(np.uint32, address, group))
                else:
                    word = load_element(np.int64, address, group)
                for lane in range(_UNROLLED_COLUMNS):
                    code = (word >> (8 * code_bytes * lane)) & 255
                    sums[to_uint64((group * _UNROLLED_COLUMNS + lane) * _STRIPE_SIZE + code)] += increment
            for lane in range(_UNROLLED_COLUMNS - 1):  # a constant count, so that the loop is unrolled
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
