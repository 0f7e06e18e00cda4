"""Partitioning a node's rows among the children of a binary or multiway split."""

from typing import NamedTuple

import numpy as np

from duckdb_tree.learners.nbtree.training_data import NBTreeTrainingData
from duckdb_tree.model.tree import CATEGORICAL, IS_MISSING, LEAF
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.jit import Array, Record, jit_internal, jit_kernel, to_int64, to_uint64

# `key` is the side of a binary split (0 or 1), or a category's bin. The last child of a categorical split is its
# largest, and also takes the infrequent categories. The grower sets `parent` and `depth`.
CHILD_DTYPE = np.dtype(
    [(name, np.int64) for name in ("key", "start", "row_count", "is_last", "has_infrequent", "parent", "depth")]
)


class PartitionScratch(NamedTuple):
    """Per-thread buffers. A position is an index into a node's rows."""

    key_by_position: Array
    positions: Array  # grouped by child
    counts: Array  # indexed by key: row counts, and then offsets in `positions`; zeroed between uses
    children: Array  # CHILD_DTYPE, with `start` as an offset in `positions`

    @classmethod
    def allocate_buffers(cls, data: NBTreeTrainingData, context: ExecutionContext) -> PartitionScratch:
        max_key_count = int(data.feature_layout["bin_count"].max(initial=2))
        keys, positions = (context.allocate_array(len(data.partition), dtype) for dtype in (np.uint16, np.uint32))
        return cls(keys, positions, np.zeros(max_key_count, np.int64), np.empty(max_key_count, CHILD_DTYPE))


@jit_internal
def assign_rows(data: NBTreeTrainingData, node: Record, split: Record, scratch: PartitionScratch) -> int:
    """Fill `scratch.positions`, ascending within each child, and `scratch.children`, unsorted. Return their count."""
    rows = data.partition[node.start : node.start + node.row_count]
    keys = scratch.key_by_position
    positions = scratch.positions
    counts = scratch.counts
    children = scratch.children
    if split.kind == LEAF:
        for position in range(len(rows)):
            positions[position] = position
        children[0].start = 0
        children[0].row_count = len(rows)
        return 1
    bins = data.row_major.bins[:, split.feature]
    feature_layout = data.feature_layout[split.feature]
    split_bin = feature_layout.missing_bin - 1 if split.kind == IS_MISSING else split.left_bin
    left_missing_bin = feature_layout.missing_bin if split.missing_goes_left else -1
    key_count = 0
    for position in range(len(rows)):
        row_bin = bins[rows[position]]
        key = np.uint16(row_bin if split.kind == CATEGORICAL else (row_bin > split_bin) & (row_bin != left_missing_bin))
        if not counts[key]:
            children[key_count].key = key
            key_count = key_count + 1
        keys[position] = key
        counts[key] += 1

    last_key = 1
    infrequent_key = -1
    if split.kind == CATEGORICAL:
        last_key = children[0].key
        for child in children[:key_count]:
            if (counts[child.key], -child.key) > (counts[last_key], -last_key):
                last_key = child.key
        if feature_layout.infrequent_bin >= 0 and counts[feature_layout.infrequent_bin]:
            infrequent_key = feature_layout.infrequent_bin
    child_index = 0
    start = 0
    for index in range(key_count):
        child_key = children[index].key
        if child_key != last_key and child_key != infrequent_key:
            child = children[child_index]
            child.key = child_key
            child.start = start
            child.row_count = counts[child_key]
            child.is_last = False
            child.has_infrequent = False
            counts[child_key] = start
            child_index += 1
            start += child.row_count
    child = children[child_index]
    counts[last_key] = start
    child.key = last_key
    child.start = start
    child.row_count = len(rows) - start
    child.is_last = True
    child.has_infrequent = infrequent_key >= 0
    for position in range(len(rows)):
        row_key = to_uint64(last_key if keys[position] == infrequent_key else to_int64(keys[position]))
        positions[to_uint64(counts[row_key])] = position
        counts[row_key] += 1
    for child in children[: child_index + 1]:
        counts[child.key] = 0
    counts[max(infrequent_key, 0)] = 0
    return child_index + 1


@jit_kernel
def partition_rows(
    data: NBTreeTrainingData, nodes: Array, splits: Array, child_offsets: Array, scratch: PartitionScratch, out: Array
) -> None:
    """Group each node's rows by child in `data.partition`, and write its children to `out[child_offsets[node]:]`."""
    for index in range(len(nodes)):
        node = nodes[index]
        for child_index in range(assign_rows(data, node, splits[index], scratch)):
            out[child_offsets[index] + child_index] = scratch.children[child_index]
        rows = data.partition[node.start : node.start + node.row_count]
        permuted = scratch.positions
        for position in range(len(rows)):
            permuted[position] = rows[permuted[position]]
        for position in range(len(rows)):
            rows[position] = permuted[position]
