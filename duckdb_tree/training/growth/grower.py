"""The one grower. It asks a `Splitter` to find and apply the best splits of one batch of nodes at a time."""

from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from duckdb_tree.model.tree import LEAF, Tree
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.hashing import combine_hash
from duckdb_tree.runtime.jit import Array, jit_holding_gil
from duckdb_tree.training.dataset import DatasetMetadata
from duckdb_tree.training.growth.node_statistics import compute_moments
from duckdb_tree.training.growth.tree_builder import TreeBuilder
from duckdb_tree.training.splitting.types import SplitBatch, SplitParameters, StatisticsLayout

NODE_DTYPE = np.dtype(
    [
        ("start", np.int64),  # the offset of the node's first row in the partition
        ("row_count", np.int64),
        ("parent", np.int64),  # the parent's index in its own batch; -1 at a root
        ("is_splittable", np.int64),
        ("seed", np.int64),  # a hash of the grower's seed, the tree's index and the path from the root
    ]
)


@dataclass
class NodeBatch:
    """Roots, or pairs of siblings whose parents are in one batch."""

    parameters: SplitParameters
    directions: Array  # from `resolve_monotone`
    depth: int
    nodes: Array  # NODE_DTYPE (node_count,)
    sums: Array  # int64 (node_count, statistic_count); the last statistic is the row count
    parent_offset: int = 0  # the TreeBuilder's index for the first node of the parents' batch
    parent_histograms: Any = None  # the `histograms` of the parents' batch
    histograms: Any = None  # set by `Splitter.find_splits`, and opaque to the grower

    @property
    def sibling_count(self) -> int:
        return 2 if self.depth else 1

    def slice_nodes(self, span: slice) -> NodeBatch:
        return replace(self, nodes=self.nodes[span], sums=self.sums[span])


class Splitter(Protocol):
    """Finds and applies splits on training rows, however those are stored."""

    max_category_count: int  # of any feature

    def split_into_batches(self, batch: NodeBatch) -> list[slice]:
        """Return the ranges of nodes that can be searched at once. Siblings stay in one range."""

    def compute_node_statistics(self, batch: NodeBatch) -> Array:
        """See node_statistics.py. Called only for regression and for weighted rows."""

    def find_splits(self, batch: NodeBatch, splits: SplitBatch) -> None:
        """Write the best split of each splittable node to `splits`."""

    def apply_splits(self, batch: NodeBatch, splits: SplitBatch) -> None:
        """Partition the rows of each split node between its children."""


@dataclass(frozen=True)
class TreeGrower:
    metadata: DatasetMetadata
    parameters: SplitParameters
    directions: Array  # from `resolve_monotone`
    max_depth: int
    seed: int
    context: ExecutionContext

    def grow_trees(
        self, splitter: Splitter, root_sums: Array, first_tree: int = 0, total_tree_count: int = 1
    ) -> list[Tree]:
        """Grow a tree for each row of `root_sums`, int64 (tree_count, statistic_count).

        The trees have the indices from `first_tree` on, which seed them. `total_tree_count` only scales the progress.
        """
        target = self.metadata.target
        assert target
        layout = StatisticsLayout.from_target(target)
        min_leaf_rows = self.parameters.min_leaf_rows
        roots = NodeBatch(self.parameters, self.directions, 0, np.empty(len(root_sums), NODE_DTYPE), root_sums)
        initialize_roots(roots.nodes, root_sums, self.seed, first_tree)
        builder = TreeBuilder(target, self.metadata.binnings, self.parameters.is_entropy)
        progress = _ProgressEstimator(roots.nodes["row_count"], min_leaf_rows, self.max_depth)
        has_statistics = target.has_quantized_values
        pending: list[NodeBatch] = []

        def push_nodes(batch: NodeBatch) -> None:
            mark_splittable(batch.nodes, batch.sums, layout, min_leaf_rows, batch.depth < self.max_depth)
            # Depth-first order among batches bounds the parent histograms in memory.
            pending.extend(map(batch.slice_nodes, reversed(splitter.split_into_batches(batch))))

        push_nodes(roots)
        while pending:
            batch = pending.pop()
            splits = SplitBatch.allocate_buffers(batch.sums, splitter.max_category_count)
            node_statistics = splitter.compute_node_statistics(batch) if has_statistics else batch.sums[:, :0]
            if layout.is_regression:
                variance = compute_moments(target, batch.sums, node_statistics).variance
                batch.nodes["is_splittable"] &= variance > 0
                weights = batch.sums[:, layout.weight_index]
                splits.best_splits["sum_squared_error"] = variance / target.scale / target.scale * weights
            if batch.nodes["is_splittable"].any():
                splitter.find_splits(batch, splits)
            children = _create_children(batch, splits, layout, builder.node_count)
            builder.add_nodes(batch.nodes["parent"] + batch.parent_offset, batch.sums, node_statistics, splits)
            if len(children.nodes):
                push_nodes(children)
                if has_statistics or children.nodes["is_splittable"].any():
                    splitter.apply_splits(batch, splits)
            completed_trees = len(root_sums) * progress.update_fraction(batch, children)
            self.context.progress = (first_tree + completed_trees) / total_tree_count
        return builder.build_trees()


def _create_children(parents: NodeBatch, splits: SplitBatch, layout: StatisticsLayout, parent_offset: int) -> NodeBatch:
    child_count = 2 * np.count_nonzero(splits.best_splits["kind"])
    nodes = np.empty(child_count, NODE_DTYPE)
    sums = np.empty((child_count, parents.sums.shape[1]), np.int64)
    initialize_children(parents.nodes, parents.sums, splits.best_splits, splits.left_sums, nodes, sums)
    depth = parents.depth + 1
    return NodeBatch(parents.parameters, parents.directions, depth, nodes, sums, parent_offset, parents.histograms)


class _ProgressEstimator:
    """Estimates the completed fraction of the work from the depth that each row has reached."""

    def __init__(self, root_row_counts: Array, min_leaf_rows: int, max_depth: int) -> None:
        self._expected_depth = max(1, min(max_depth, 2 * (int(root_row_counts.max()) // min_leaf_rows).bit_length()))
        self._total_cost = int(root_row_counts.sum()) * self._expected_depth
        self._remaining_cost = self._total_cost

    def update_fraction(self, parents: NodeBatch, children: NodeBatch) -> float:
        self._remaining_cost += self._estimate_cost(children) - self._estimate_cost(parents)
        return 1 - self._remaining_cost / self._total_cost

    def _estimate_cost(self, batch: NodeBatch) -> int:
        remaining_depth = max(self._expected_depth - batch.depth, 0)
        return int(batch.nodes["row_count"].sum()) * remaining_depth


@jit_holding_gil
def mark_splittable(nodes: Array, sums: Array, layout: StatisticsLayout, min_leaf_rows: int, can_split: bool) -> None:
    for index in range(len(nodes)):
        class_count = 0
        for statistic in range(layout.target_count):
            if sums[index, statistic] != 0:
                class_count += 1
        is_impure = class_count > 1 or layout.is_regression
        nodes[index].is_splittable = can_split and is_impure and sums[index, -1] >= 2 * min_leaf_rows


@jit_holding_gil
def initialize_roots(nodes: Array, sums: Array, seed: int, first_tree: int) -> None:
    start = 0
    for index in range(len(nodes)):
        node = nodes[index]
        node.start = start
        node.row_count = sums[index, -1]
        node.parent = -1
        node.seed = combine_hash(combine_hash(seed, seed), first_tree + index)
        start += node.row_count


@jit_holding_gil
def initialize_children(
    parents: Array, parent_sums: Array, splits: Array, left_sums: Array, nodes: Array, sums: Array
) -> None:
    child = 0
    for parent in range(len(parents)):
        if splits[parent].kind == LEAF:
            continue
        for statistic in range(sums.shape[1]):
            sums[child, statistic] = left_sums[parent, statistic]
            sums[child + 1, statistic] = parent_sums[parent, statistic] - left_sums[parent, statistic]
        start = parents[parent].start
        for side in range(2):
            node = nodes[child]
            node.start = start
            node.row_count = sums[child, -1]
            node.parent = parent
            node.seed = combine_hash(parents[parent].seed, side)
            start += node.row_count
            child += 1
