"""Partitions row indices between the two sides of a split."""

from typing import Any, NamedTuple

import numpy as np

from duckdb_tree.model.tree import IS_MISSING, LEAF
from duckdb_tree.runtime.intrinsics import bits_to_float, get_address, prefetch_address
from duckdb_tree.runtime.jit import FALSE, TRUE, Array, Record, jit_inline, jit_internal, jit_kernel, to_int64
from duckdb_tree.training.dataset import BinnedDataset
from duckdb_tree.training.splitting.types import SplitBatch

_PREFETCH_DISTANCE = 32  # rows


class PartitionColumns(NamedTuple):
    """A dataset's features, with a buffer that only one thread may use at a time."""

    feature_layout: Array
    binned_features: Array
    presorted_values: Array
    is_left_bin: Array  # bool (max_bin_count + 1,): all false between splits

    @classmethod
    def from_dataset(cls, dataset: BinnedDataset, feature_layout: Array) -> PartitionColumns:
        is_left_bin = np.zeros(feature_layout["bin_count"].max(initial=0) + 1, np.bool_)
        return cls(feature_layout, dataset.binned_features, dataset.presorted_values, is_left_bin)


class Cursors(NamedTuple):
    """Where `partition_rows` writes the next row of each side."""

    left: int
    right: int
    right_step: int  # 1, or -1 to fill the right side from its end when the left side's size is unknown


@jit_kernel
def partition_nodes(
    start: int, stop: int, nodes: Array, splits: SplitBatch, columns: PartitionColumns, source: Array, out: Array
) -> None:
    """Write the rows of the split nodes in [start, stop) from `source` to `out`, left side first. It is stable."""
    for index in range(start, stop):
        node = nodes[index]
        split = splits.best_splits[index]
        if split.kind != LEAF:
            rows = source[node.start : node.start + node.row_count]
            cursors = Cursors(node.start, node.start + splits.left_sums[index, -1], to_int64(1))
            partition_rows(rows, split, splits.left_categories, columns, out, cursors)


@jit_kernel
def partition_ranges(
    ranges: Array, splits: SplitBatch, columns: PartitionColumns, source: Array, out: Array, boundaries: Array
) -> None:
    """Like `partition_nodes`, for a shard whose left counts are unknown. `boundaries` gets each right side's start."""
    for index in range(len(ranges)):
        start = ranges[index, 0]
        stop = ranges[index, 1]
        split = splits.best_splits[index]
        cursors = Cursors(start, stop - 1, to_int64(-1))
        boundaries[index] = partition_rows(source[start:stop], split, splits.left_categories, columns, out, cursors)
        right_rows = out[boundaries[index] : stop]
        for position in range(len(right_rows) // 2):
            opposite = len(right_rows) - 1 - position
            right_rows[position], right_rows[opposite] = right_rows[opposite], right_rows[position]


@jit_internal
def partition_rows(
    rows: Array, split: Record, categories: Array, columns: PartitionColumns, out: Array, cursors: Cursors
) -> int:
    """Write `rows` to `out`, and return the end of the left side."""
    layout = columns.feature_layout[split.feature]
    if layout.presorted_index >= 0:
        values = columns.presorted_values[layout.presorted_index]
        missing_goes_left = split.missing_goes_left != 0
        threshold = np.inf if split.kind == IS_MISSING else bits_to_float(split.left_bin)
        for position in range(len(rows)):
            value = _load_with_prefetch(values, rows, position)
            goes_left = (value <= threshold) | (np.isnan(value) & missing_goes_left)
            cursors = append_to_side(out, cursors, goes_left, rows[position])
        return cursors.left
    bins = columns.binned_features[split.feature]
    is_left_bin = columns.is_left_bin
    max_left_bin = layout.missing_bin - 1 if split.kind == IS_MISSING else split.left_bin
    _set_left_bins(split, categories, layout.missing_bin, is_left_bin, TRUE)
    for position in range(len(rows)):
        bin_index = _load_with_prefetch(bins, rows, position)
        goes_left = (bin_index <= max_left_bin) | is_left_bin[bin_index]
        cursors = append_to_side(out, cursors, goes_left, rows[position])
    _set_left_bins(split, categories, layout.missing_bin, is_left_bin, FALSE)
    return cursors.left


@jit_inline
def append_to_side(out: Array, cursors: Cursors, goes_left: bool, value: int) -> Cursors:
    """Write `value` at one side's cursor, and advance it. Masks replace a branch, which would often be mispredicted."""
    left_mask = -to_int64(goes_left)  # all bits set, or none
    position = cursors.right ^ ((cursors.left ^ cursors.right) & left_mask)
    out[np.uint64(position)] = value
    left = cursors.left + to_int64(goes_left)
    right = cursors.right + (cursors.right_step & ~left_mask)
    return Cursors(left, right, cursors.right_step)


@jit_inline
def _load_with_prefetch(column: Array, rows: Array, position: int) -> Any:
    later_row = rows[np.uint64(min(position + _PREFETCH_DISTANCE, len(rows) - 1))]
    prefetch_address(get_address(column) + column.itemsize * later_row)
    return column[rows[position]]


@jit_inline
def _set_left_bins(split: Record, categories: Array, missing_bin: int, is_left_bin: Array, value: bool) -> None:
    for bin_index in categories[split.category_offset : split.category_offset + split.category_count]:
        is_left_bin[bin_index] = value
    is_left_bin[missing_bin] = value and split.missing_goes_left != 0  # -1 is the extra last element
