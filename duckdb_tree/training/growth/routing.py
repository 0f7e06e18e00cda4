"""Routes held-out binned rows through a `Tree` that was grown on the same dataset, as `predict` would."""

from functools import partial
from typing import NamedTuple

import numpy as np

from duckdb_tree.model.tree import LEAF, THRESHOLD, Tree
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.intrinsics import float_to_bits
from duckdb_tree.runtime.jit import Array, Record, jit_inline, jit_kernel, to_int64
from duckdb_tree.runtime.scratch import ScratchPool
from duckdb_tree.training.dataset import BinnedDataset
from duckdb_tree.training.growth.partition import Cursors, PartitionColumns, partition_rows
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
        self._row_count = dataset.row_count
        self._context = context
        feature_layout = create_feature_layout(dataset.binnings)
        self._columns_pool = ScratchPool(partial(PartitionColumns.from_dataset, dataset, feature_layout))
        max_values = [binning.max_values for binning in dataset.binnings]
        self._limits = _BinLimits(np.concatenate([np.empty(0), *max_values]), np.cumsum([0, *map(len, max_values)]))

    def find_leaves(self, tree: Tree, rows: Array) -> Array:
        """Return the uint32 index of the leaf of each of the row indices `rows`, in a binary tree."""
        partitions = self._context.allocate_array((2, len(rows)), np.uint32)
        partitions[0] = rows
        leaf_by_row = self._context.allocate_array(self._row_count, np.uint32)
        nodes = _Nodes(
            depth=tree.depth,
            split_kind=tree.split_kind,
            feature=tree.feature,
            threshold=tree.threshold,
            takes_missing=tree.takes_missing,
            category_offsets=tree.categories.offsets.to_numpy(),
            categories=tree.categories.values.to_numpy(),
        )
        ranges = np.empty((tree.node_count, 2), np.int64)
        splits = np.empty(1, SPLIT_INFO_DTYPE)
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
    ranges[0, 0] = 0
    ranges[0, 1] = partitions.shape[1]
    split = splits[0]
    left_child = 1  # nodes are in breadth-first order
    for node in range(len(ranges)):
        start = ranges[node, 0]
        stop = ranges[node, 1]
        parity = nodes.depth[node] % 2
        rows = partitions[parity, start:stop]
        if nodes.split_kind[node] == LEAF:
            for row in rows:
                leaf_by_row[row] = node
            continue
        boundary = start
        if len(rows):
            _describe_split(nodes, node, left_child, limits, columns.feature_layout, split)
            cursors = Cursors(start, stop - 1, to_int64(-1))
            boundary = partition_rows(rows, split, nodes.categories, columns, partitions[1 - parity], cursors)
        ranges[left_child, 0] = start
        ranges[left_child, 1] = boundary
        ranges[left_child + 1, 0] = boundary
        ranges[left_child + 1, 1] = stop
        left_child += 2


@jit_inline
def _describe_split(
    nodes: _Nodes, node: int, left_child: int, limits: _BinLimits, feature_layout: Array, split: Record
) -> None:
    """Write the fields of the SPLIT_INFO_DTYPE record `split` that `partition_rows` reads."""
    split.kind = nodes.split_kind[node]
    split.feature = nodes.feature[node]
    split.left_bin = -1
    if split.kind == THRESHOLD:
        is_presorted = feature_layout[split.feature].presorted_index >= 0
        split.left_bin = _find_left_bin(limits, split.feature, is_presorted, nodes.threshold[node])
    split.missing_goes_left = nodes.takes_missing[left_child]
    split.category_offset = nodes.category_offsets[left_child]
    split.category_count = nodes.category_offsets[left_child + 1] - split.category_offset


@jit_inline
def _find_left_bin(limits: _BinLimits, feature: int, is_presorted: bool, threshold: float) -> int:
    """Return `left_bin` of SPLIT_INFO_DTYPE: the last bin whose values are at most `threshold`."""
    if is_presorted:
        return float_to_bits(threshold)
    max_values = limits.max_values[limits.offsets[feature] : limits.offsets[feature + 1]]
    low = 0
    count = len(max_values)
    while count > 1:  # a branchless binary search, since its comparisons are unpredictable
        half = count >> 1
        low += half * (max_values[low + half] <= threshold)
        count -= half
    return low
