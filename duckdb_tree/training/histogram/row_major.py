"""The binned features in row-major order, for scans of a node's rows."""

from typing import NamedTuple

import numpy as np

from duckdb_tree.runtime.arrays import concatenate_records
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.intrinsics import get_address, prefetch_address
from duckdb_tree.runtime.jit import Array, jit_inline, jit_kernel, to_int64, to_uint64
from duckdb_tree.training.histogram.bundles import MEMBER_DTYPE, Bundles
from duckdb_tree.training.objective.target import RowStatistics, has_quantized_values

_PREFETCH_DISTANCE = 24  # rows
_TILE_ROWS = 512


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
        features = np.arange(len(binned))
        members["feature"] = features
        members["column"] = features
        bins = _transpose_bins(binned, statistics, members, len(binned), context)
        return cls(bins, feature_layout["bin_offset"].astype(np.uint32), features, zeros, statistics.quantized_values)

    @classmethod
    def from_bundles(
        cls, binned: Array, statistics: RowStatistics, bundles: Bundles, context: ExecutionContext
    ) -> RowMajorBins:
        members = bundles.members
        column_by_feature = np.zeros(len(binned), np.int64)
        column_by_feature[members["feature"]] = members["column"]
        is_bundled = bundles.column_sizes[members["column"]] > members["bin_count"]
        periods = members["stride"] * members["bin_count"]
        reciprocals = (2**32 + periods - 1) // periods  # in 32-bit fixed point, rounded up
        multipliers = np.zeros(len(binned), np.int64)
        multipliers[members["feature"]] = np.where(is_bundled, reciprocals, 0)
        bins = _transpose_bins(binned, statistics, members, len(bundles.column_sizes), context)
        return cls(bins, bundles.column_offsets, column_by_feature, multipliers, statistics.quantized_values)


@jit_inline
def load_bin(bins: Array, row: int, column: int, multiplier: int, bin_count: int) -> int:
    """In a bundle, `code // stride % bin_count` is taken from the fraction of code / (stride × bin_count)."""
    code = to_int64(bins[row, to_uint64(column)])
    if not multiplier:
        return code
    fraction = (code * multiplier) & 0xFFFFFFFF
    return (fraction * bin_count) >> 32


def _transpose_bins(
    binned: Array, statistics: RowStatistics, members: Array, column_count: int, context: ExecutionContext
) -> Array:
    bins_per_word = 8 // binned.itemsize
    row_count = statistics.row_count
    bins = context.allocate_array((row_count, (column_count // bins_per_word + 1) * bins_per_word), binned.dtype)
    label_member = np.array([(-1, column_count, 1, 0, 0)], MEMBER_DTYPE)  # feature -1 stands for the labels
    members = concatenate_records([members, label_member])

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


@jit_inline
def prefetch_row(row_major: RowMajorBins, rows: Array, index: int, first_column: int, last_column: int) -> None:
    row = rows[to_uint64(min(index + _PREFETCH_DISTANCE, len(rows) - 1))]
    prefetch_address(get_address(row_major.bins[row]) + first_column * row_major.bins.itemsize)
    prefetch_address(get_address(row_major.bins[row]) + to_int64(last_column) * row_major.bins.itemsize)
    if has_quantized_values(row_major.quantized_values):
        prefetch_address(get_address(row_major.quantized_values[row]))
