"""The buffers into which the kernel copies each finished tree."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from duckdb_tree.learners.boosting.state import (
    LEAF_ROW_COUNT,
    LEAF_SOURCE_ROW_COUNT,
    LEAF_WEIGHT,
    TreeState,
    count_nodes,
    get_output_index,
)
from duckdb_tree.limits import MAX_TREES
from duckdb_tree.model.tree import LEAF
from duckdb_tree.runtime.arrays import concatenate_records
from duckdb_tree.runtime.jit import Array, jit_inline
from duckdb_tree.training.splitting.types import SPLIT_INFO_DTYPE

# `parent` is an index among the recorded nodes, or -1. The other fields are meaningful for leaves only.
_NODE_DTYPE = np.dtype([("parent", np.int64), ("row_count", np.int64), ("weight", np.int64), ("value", np.float64)])
_STATUS_DTYPE = np.dtype([(name, np.int64) for name in ("stop_tree", "node_count", "category_count")])


class RecordedTrees(NamedTuple):
    nodes: Array  # _NODE_DTYPE (node_count,)
    splits: Array  # SPLIT_INFO_DTYPE (node_count,)
    left_categories: Array  # uint16


class Recorder(NamedTuple):
    """Receives the trees before the tree `stop_tree`."""

    status: Array  # _STATUS_DTYPE (1,)
    trees: RecordedTrees
    loss_sums: Array  # float64 (MAX_TREES + 1,): the scaled validation loss after each number of rounds

    @classmethod
    def allocate_buffers(cls, node_count: int, category_count: int) -> Recorder:
        trees = RecordedTrees(
            nodes=np.empty(node_count, _NODE_DTYPE),
            splits=np.empty(node_count, SPLIT_INFO_DTYPE),
            left_categories=np.empty(category_count, np.uint16),
        )
        return cls(np.zeros(1, _STATUS_DTYPE), trees, np.zeros(MAX_TREES + 1))

    def start_batch(self, stop_tree: int) -> None:
        self.status[0] = stop_tree, 0, 0

    def copy_batch(self) -> RecordedTrees:
        _, node_count, category_count = self.status.item()
        nodes, splits, left_categories = self.trees
        return RecordedTrees(
            nodes[:node_count].copy(), splits[:node_count].copy(), left_categories[:category_count].copy()
        )


def concatenate_batches(batches: Sequence[RecordedTrees]) -> RecordedTrees:
    trees = RecordedTrees(*map(concatenate_records, zip(*batches, strict=True)))
    node_counts = np.array([len(batch.nodes) for batch in batches])
    category_counts = np.array([len(batch.left_categories) for batch in batches])
    node_offsets = (node_counts.cumsum() - node_counts).repeat(node_counts)
    trees.nodes["parent"] += np.where(trees.nodes["parent"] >= 0, node_offsets, 0)
    trees.splits["category_offset"] += (category_counts.cumsum() - category_counts).repeat(node_counts)
    return trees


@jit_inline
def record_tree(recorder: Recorder, tree: TreeState, leaf_sums: Array) -> None:
    counts = recorder.status[0]
    first_node = counts.node_count
    values = tree.leaf_values[get_output_index(tree)]
    for index in range(count_nodes(tree)):
        node = tree.nodes[index]
        sums = leaf_sums[node.leaf]
        recorded = recorder.trees.nodes[first_node + index]
        recorded.parent = first_node + node.parent if index else -1
        recorded.value = values[node.leaf]
        # The row phase sums only the columns that differ from the row count.
        recorded.row_count = sums[LEAF_SOURCE_ROW_COUNT] or sums[LEAF_ROW_COUNT]
        recorded.weight = sums[LEAF_WEIGHT] or sums[LEAF_ROW_COUNT]

        recorder.trees.splits[first_node + index] = tree.splits[index]
        split = recorder.trees.splits[first_node + index]
        if not node.is_split:
            split.kind = LEAF
            split.category_count = 0
        categories = tree.left_categories[split.category_offset : split.category_offset + split.category_count]
        split.category_offset = counts.category_count
        for bin_index in categories:
            recorder.trees.left_categories[counts.category_count] = bin_index
            counts.category_count += 1
    counts.node_count += count_nodes(tree)
