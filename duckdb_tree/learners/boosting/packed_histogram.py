"""Gradient histograms in which one integer addition updates a bin's gradient, hessian and row count.

A histogram is int64 (packed word, global bin). A bin's first word holds, from its high bits down, the signed gradient,
the hessian and the row count. The scales are chosen so that the sums over all rows fit. If there are too many rows for
three fields, the count field is narrow, and is moved to a second word before it can overflow. Each row has a hessian of
at least 1, so only an empty bin is 0.
"""

from typing import NamedTuple

import numpy as np

from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.intrinsics import get_address, prefetch_address
from duckdb_tree.runtime.jit import Array, jit_inline, jit_internal, to_uint64
from duckdb_tree.training.histogram.bundles import Bundles, reduce_joint_histogram
from duckdb_tree.training.histogram.row_major import RowMajorBins
from duckdb_tree.training.objective.target import RowStatistics

MAX_PACKED_ROWS = 2**27

_MAX_SINGLE_WORD_ROWS = 2**18 - 1
_PRECISION_BITS = 5  # of a typical row's gradient and hessian, where the count field is narrow
_MIN_COUNT_BITS = 6
_COLUMN_BATCH_SIZE = 32  # so that these columns' part of the histogram stays in the cache
_PREFETCH_DISTANCE = 16  # rows


class Packing(NamedTuple):
    word_count: int
    hessian_shift: int
    gradient_shift: int
    gradient_scale: float  # quantized units for each unit of the gradient
    hessian_scale: float


def create_packed_rows(bundles: Bundles, binned_features: Array, row_count: int, context: ExecutionContext) -> Array:
    """Return the columns of the first `row_count` rows in row-major order, padded to whole 64-bit words."""
    no_labels = np.zeros(binned_features.shape[1], binned_features.dtype)
    statistics = RowStatistics(no_labels, np.empty((row_count, 0), np.int64), np.empty(0))
    return RowMajorBins.from_bundles(binned_features, statistics, bundles, context).bins


@jit_inline
def count_packed_words(row_count: int) -> int:
    return 1 if row_count <= _MAX_SINGLE_WORD_ROWS else 2


@jit_inline
def choose_packing(row_count: int, absolute_gradient_sum: float, hessian_sum: float) -> Packing:
    """The sums are positive upper bounds."""
    word_count = count_packed_words(row_count)
    count_bits = 0
    while row_count >> count_bits:
        count_bits += 1
    if word_count > 1:
        count_bits = max(63 - 2 * (count_bits + _PRECISION_BITS), _MIN_COUNT_BITS)
    hessian_bits = min((64 - count_bits) // 2, 31)
    gradient_bits = min(63 - count_bits - hessian_bits, 31)
    # Rounding adds at most 1 for each row.
    gradient_scale = ((1 << gradient_bits) - 1 - row_count) / absolute_gradient_sum
    hessian_scale = ((1 << hessian_bits) - 1 - row_count) / hessian_sum
    return Packing(word_count, count_bits, count_bits + hessian_bits, gradient_scale, hessian_scale)


@jit_inline
def pack_rows(packing: Packing, gradients: Array, hessians: Array, words: Array) -> int:
    """Fill `words` with each row's increment of a first word. Return the sum of the squared quantized gradients."""
    square_sum = 0
    for row in range(len(words)):
        gradient = int(np.rint(gradients[row] * packing.gradient_scale))
        hessian = max(int(np.rint(hessians[row] * packing.hessian_scale)), 1)
        words[row] = (gradient << packing.gradient_shift) + (hessian << packing.hessian_shift) + 1
        square_sum += gradient * gradient
    return square_sum


@jit_inline
def unpack_sums(packing: Packing, first_word: int, last_word: int) -> tuple[int, int, int]:
    """Return the gradient, the hessian and the row count."""
    hessian = (first_word & ((1 << packing.gradient_shift) - 1)) >> packing.hessian_shift
    row_count = first_word & ((1 << packing.hessian_shift) - 1) if packing.word_count == 1 else last_word
    return first_word >> packing.gradient_shift, hessian, row_count


@jit_internal
def build_packed_histogram(
    bundles: Bundles, row_major: Array, words: Array, rows: Array, packing: Packing, histogram: Array
) -> None:
    """Sum `rows`, which index `row_major` and `words`, into int64 (>= word_count, bundles.histogram_width)."""
    for word_index in range(packing.word_count):
        sums = histogram[word_index]
        for index in range(len(sums)):
            sums[index] = 0
    max_count = (1 << packing.hessian_shift) - 1
    for start in range(0, len(rows), max(max_count, 1)):
        tile_rows = rows[start : start + max_count]
        for first_column in range(0, len(bundles.column_offsets), _COLUMN_BATCH_SIZE):
            offsets = bundles.column_offsets[first_column : first_column + _COLUMN_BATCH_SIZE]
            _accumulate_columns(row_major, first_column, offsets, words, tile_rows, histogram[0])
        if packing.word_count > 1:
            _move_counts(histogram[0], max_count, histogram[1])
    for word_index in range(packing.word_count):
        sums = histogram[word_index]
        for member in bundles.members:
            offset = bundles.column_offsets[member.column]
            if offset != member.bin_offset:
                reduce_joint_histogram(sums[offset:], member.stride, member.bin_count, sums[member.bin_offset :])


@jit_inline
def _move_counts(first_words: Array, count_mask: int, counts: Array) -> None:
    for index in range(len(counts)):
        counts[index] += first_words[index] & count_mask
        first_words[index] &= ~count_mask


@jit_inline
def _accumulate_columns(
    row_major: Array, first_column: int, offsets: Array, words: Array, rows: Array, sums: Array
) -> None:
    for index in range(len(rows)):
        later_row = rows[to_uint64(min(index + _PREFETCH_DISTANCE, len(rows) - 1))]
        prefetch_address(get_address(row_major[later_row]) + (first_column + len(offsets) - 1) * row_major.itemsize)
        prefetch_address(get_address(words) + 8 * later_row)
        codes = row_major[rows[index], first_column:]
        word = words[rows[index]]
        for column in range(len(offsets)):
            sums[offsets[column] + codes[column]] += word
