"""Routes held-out binned rows through a `Tree` that was grown on the same dataset, as `predict` would."""

from functools import partial
from typing import NamedTuple

import numpy as np

from duckdb_tree.model.tree import LEAF, THRESHOLD, Tree
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.intrinsics import float_to_bits
from duckdb_tree.runtime.jit import Array, jit_inline, jit_kernel, to_int64
from duckdb_tree.runtime.scratch import ScratchPool
from duckdb_tree.training.dataset import BinnedDataset
from duckdb_tree.training.growth.partition import PartitionColumns, partition_rows
from duckdb_tree.training.splitting.types import SPLIT_INFO_DTYPE, create_feature_layout


class _Nodes(NamedTuple):
    """Fields of `Tree`."""

    depth: Array
    split_kind: Array
    feature: Array
    threshold: Array
    takes_missing: Array
    category_offsets: Array
    categories: Array


class _BinLimits(NamedTuple):
    max_values: Array  # float64: those of all features' bins, concatenated
    offsets: Array  # int64 (feature_count + 1,)


class RowRouter:
    """Threads can share it."""

    def __init__(self, dataset: BinnedDataset, context: ExecutionContext) -> None:
        self._row_count, self._context = dataset.row_count, context
        feature_layout, max_values = create_feature_layout(dataset.binnings), [b.max_values for b in dataset.binnings]
        self._columns_pool = ScratchPool(partial(PartitionColumns.from_dataset, dataset, feature_layout))
        self._limits = _BinLimits(np.concatenate([np.empty(0), *max_values]), np.cumsum([0, *map(len, max_values)]))

    def find_leaves(self, tree: Tree, rows: Array) -> Array:
        """Return the uint32 index of the leaf of each of the row indices `rows`, in a binary tree."""
        partitions = self._context.allocate_array((2, len(rows)), np.uint32)
        leaf_by_row, partitions[0] = self._context.allocate_array(self._row_count, np.uint32), rows
        categories = tree.categories.offsets.to_numpy(), tree.categories.values.to_numpy()
        nodes = _Nodes(tree.depth, tree.split_kind, tree.feature, tree.threshold, tree.takes_missing, *categories)
        ranges, splits = np.empty((tree.node_count, 2), np.int64), np.empty(1, SPLIT_INFO_DTYPE)
        with self._columns_pool.borrow_item() as columns:
            _find_leaves(nodes, self._limits, columns, ranges, splits, partitions, leaf_by_row)
        return leaf_by_row.take(rows, out=partitions[0], mode="clip")  # the default mode writes to a copy first


@jit_kernel
def _find_leaves(
    nodes: _Nodes,
    limits: _BinLimits,
    columns: PartitionColumns,
    ranges: Array,
    splits: Array,
    partitions: Array,
    leaf_by_row: Array,
) -> None:
    """The rows start in `partitions[0]`, and alternate between the two partitions with the depth."""
    ranges[0, 0], ranges[0, 1], split, child = 0, partitions.shape[1], splits[0], 1
    for node in range(len(ranges)):
        start, stop, parity = ranges[node, 0], ranges[node, 1], nodes.depth[node] % 2
        rows, boundary = partitions[parity, start:stop], start
        if nodes.split_kind[node] == LEAF:
            for row in rows:
                leaf_by_row[row] = node
            continue
        if len(rows):
            split.kind, split.feature, split.left_bin = nodes.split_kind[node], nodes.feature[node], -1
            if split.kind == THRESHOLD:
                is_presorted = columns.feature_layout[split.feature].presorted_index >= 0
                split.left_bin = _find_left_bin(limits, split.feature, is_presorted, nodes.threshold[node])
            split.category_offset, split.missing_goes_left = nodes.category_offsets[child], nodes.takes_missing[child]
            split.category_count = nodes.category_offsets[child + 1] - split.category_offset
            cursors = start, stop - 1, to_int64(-1)
            boundary = partition_rows(rows, split, nodes.categories, columns, partitions[1 - parity], cursors)
        ranges[child, 0], ranges[child, 1], ranges[child + 1, 0], ranges[child + 1, 1] = start, boundary, boundary, stop
        child += 2


@jit_inline
def _find_left_bin(limits: _BinLimits, feature: int, is_presorted: bool, threshold: float) -> int:
    """Return `left_bin` of SPLIT_INFO_DTYPE: the last bin whose values are at most `threshold`."""
    if is_presorted:
        return float_to_bits(threshold)
    max_values = limits.max_values[limits.offsets[feature] : limits.offsets[feature + 1]]
    low, count = 0, len(max_values)
    while count > 1:
        half = count >> 1
        low, count = low + half * (max_values[low + half] <= threshold), count - half
    return low
