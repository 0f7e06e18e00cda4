"""Level-wise growth of an NBTree's splits, and their pruning."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise

import numpy as np

from duckdb_tree.learners.nbtree.candidates import (
    MAX_CANDIDATE_SPLITS,
    CandidateScratch,
    NodeCandidates,
    find_candidates,
)
from duckdb_tree.learners.nbtree.partition import CHILD_DTYPE, PartitionScratch, partition_rows
from duckdb_tree.learners.nbtree.training_data import ENTRY_DTYPE, FIRST_TABLE_ENTRY, NODE_DTYPE, NBTreeTrainingData
from duckdb_tree.learners.nbtree.utility import EVALUATION_DTYPE, UtilityScratch, evaluate_splits
from duckdb_tree.model.tree import LEAF, find_subtree
from duckdb_tree.options import Options
from duckdb_tree.runtime.arrays import concatenate_records
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.jit import Array
from duckdb_tree.runtime.scratch import ScratchPool
from duckdb_tree.training.splitting.types import SPLIT_INFO_DTYPE

_BATCH_SIZE_IN_WORDS = 1 << 18  # of a NodeCandidates


class NBTreeGrower:
    def __init__(self, data: NBTreeTrainingData, options: Options, context: ExecutionContext) -> None:
        self._data = data
        self._options = options
        self._context = context
        self._candidate_pool = ScratchPool(partial(CandidateScratch.allocate_buffers, data))
        self._partition_pool = ScratchPool(partial(PartitionScratch.allocate_buffers, data, context))
        self._utility_pool: ScratchPool[UtilityScratch]  # replaced whenever a node exceeds `_entry_capacity`
        self._entry_capacity = 0

    def grow_tree(self) -> tuple[Array, Array]:
        """Return the pruned tree's CHILD_DTYPE nodes and SPLIT_INFO_DTYPE splits, in breadth-first order."""
        options = self._options
        row_count = len(self._data.partition)
        level = np.zeros(1, CHILD_DTYPE)
        level["row_count"] = row_count
        level["parent"] = -1
        levels: list[tuple[Array, Array, Array]] = []
        node_count = 0
        while len(level):
            splits = np.zeros(len(level), SPLIT_INFO_DTYPE)
            child_counts = np.zeros(len(level), np.int64)
            reductions = np.zeros(len(level))
            pending = ((level["row_count"] >= options.min_split_rows) & (len(levels) < options.max_depth)).nonzero()[0]
            for candidates in self.iter_candidates(level.take(pending), use_quartiles=True):
                batch, pending = np.split(pending, [len(candidates.nodes)])
                splits[batch], child_counts[batch], reductions[batch] = self._select_splits(candidates)
            levels.append((level, splits, reductions))
            level = self._create_children(level, splits, child_counts)
            level["parent"] += node_count
            level["depth"] = len(levels)
            node_count += len(splits)
            self._context.progress = float(1 - level["row_count"].sum() / row_count * 0.75 ** len(levels))
        nodes, all_splits, all_reductions = zip(*levels, strict=True)
        return _prune_tree(concatenate_records(nodes), concatenate_records(all_splits), np.concatenate(all_reductions))

    def iter_candidates(self, nodes: Array, *, use_quartiles: bool) -> Iterator[NodeCandidates]:
        """Yield the result of `find_candidates` for consecutive batches of the CHILD_DTYPE `nodes`."""
        feature_layout = self._data.feature_layout
        statistic_count = self._data.layout.row_count_index + 1
        capacities = np.minimum(nodes["row_count"] * len(feature_layout), feature_layout["bin_count"].sum())
        capacities += FIRST_TABLE_ENTRY
        batch_indices = (capacities + statistic_count + 8 * MAX_CANDIDATE_SPLITS).cumsum() // _BATCH_SIZE_IN_WORDS
        for start, stop in pairwise([*np.diff(batch_indices, prepend=-1).nonzero()[0].tolist(), len(nodes)]):
            yield self._find_batch_candidates(nodes[start:stop], capacities[start:stop], use_quartiles)

    def _find_batch_candidates(self, batch: Array, entry_capacities: Array, use_quartiles: bool) -> NodeCandidates:
        data = self._data
        nodes = _create_nodes(batch)
        nodes["entry_offset"] = entry_capacities.cumsum() - entry_capacities
        sums = np.zeros((len(nodes), data.layout.row_count_index + 1), np.int64)
        splits = np.zeros((len(nodes), MAX_CANDIDATE_SPLITS + 1), SPLIT_INFO_DTYPE)
        candidates = NodeCandidates(nodes, np.empty(entry_capacities.sum(), ENTRY_DTYPE), sums, splits)

        def process_range(start: int, stop: int) -> None:
            with self._candidate_pool.borrow_item() as scratch:
                find_candidates(start, stop, data, candidates, use_quartiles, scratch)

        costs = 4 * nodes["row_count"] * len(data.feature_layout) + 30 * entry_capacities
        self._context.parallel_map_weighted(process_range, costs)
        return candidates

    def _select_splits(self, candidates: NodeCandidates) -> tuple[Array, Array, Array]:
        """Return each node's split, child count and adjusted error reduction.

        The split is LEAF unless its relative error reduction exceeds `min_error_cut`. The adjusted reduction is in
        rows, less one standard error for what the best of several candidates would achieve by chance.
        """
        nodes = candidates.nodes
        sums = candidates.sums
        splits = candidates.splits
        data = self._data
        node_indices = np.arange(len(nodes))
        is_leaf = splits["kind"] == LEAF
        evaluations = np.zeros(splits.shape, EVALUATION_DTYPE)
        evaluations["node"], evaluations["split"] = np.indices(splits.shape)
        leaf_evaluations = evaluations[node_indices, is_leaf.argmax(axis=1)]
        leaf_error = self._evaluate_splits(leaf_evaluations, candidates)["error_weight"]
        can_improve = ~is_leaf & (leaf_error > 0)[:, None]
        evaluations[can_improve] = self._evaluate_splits(evaluations[can_improve], candidates)
        errors = np.where(evaluations["child_count"] > 1, evaluations["error_weight"], leaf_error[:, None])
        best = node_indices, np.lexsort((splits["feature"], -splits["penalized_gain"], errors))[:, 0]

        best_splits = splits[best]
        split_error = errors[best]
        is_internal = leaf_error - split_error > self._options.min_error_cut * leaf_error
        best_splits["kind"][~is_internal] = LEAF
        weight_per_error = sums[:, data.layout.weight_index] / nodes["row_count"] * data.plan.tests_per_row
        reductions = (leaf_error - split_error) / weight_per_error - np.sqrt(split_error / weight_per_error)
        return best_splits, np.where(is_internal, evaluations["child_count"][best], 0), reductions

    def _evaluate_splits(self, evaluations: Array, candidates: NodeCandidates) -> Array:
        data = self._data
        nodes = candidates.nodes
        if (entry_count := int(nodes["entry_count"].max())) > self._entry_capacity:
            self._entry_capacity = entry_count
            self._utility_pool = ScratchPool(partial(UtilityScratch.allocate_buffers, entry_count, data, self._context))

        def process_range(start: int, stop: int) -> None:
            with self._partition_pool.borrow_item() as partition_scratch, self._utility_pool.borrow_item() as scratch:
                evaluate_splits(data, candidates, partition_scratch, scratch, evaluations[start:stop])

        cost_per_entry = 8 * data.layout.target_count * data.plan.resample_count
        node_costs = 2 * nodes["row_count"] * (nodes["table_count"] + 8) + nodes["entry_count"] * cost_per_entry
        if len(evaluations):
            self._context.parallel_map_weighted(process_range, node_costs[evaluations["node"]])
        return evaluations

    def _create_children(self, level: Array, splits: Array, child_counts: Array) -> Array:
        """Partition the rows and return the next level, with `parent` as an index into `level`."""
        internal = child_counts.nonzero()[0]
        children = np.empty(child_counts.sum(), CHILD_DTYPE)
        if not len(internal):
            return children
        nodes = _create_nodes(level.take(internal))
        splits = splits.take(internal)
        data = self._data
        offsets = (child_counts.cumsum() - child_counts)[internal]

        def process_range(start: int, stop: int) -> None:
            with self._partition_pool.borrow_item() as scratch:
                partition_rows(data, nodes[start:stop], splits[start:stop], offsets[start:stop], scratch, children)

        self._context.parallel_map_weighted(process_range, 5 * nodes["row_count"])
        children["parent"] = np.arange(len(level)).repeat(child_counts)
        children["start"] += level["start"].repeat(child_counts)
        return children.take(np.lexsort((children["key"], children["is_last"], children["parent"])))


def _create_nodes(children: Array) -> Array:
    """Return NODE_DTYPE records with the row ranges of the CHILD_DTYPE `children`."""
    nodes = np.zeros(len(children), NODE_DTYPE)
    nodes["start"] = children["start"]
    nodes["row_count"] = children["row_count"]
    return nodes


def _prune_tree(nodes: Array, splits: Array, adjusted_error_reductions: Array) -> tuple[Array, Array]:
    """Collapse, bottom-up, each subtree whose splits' adjusted error reductions do not have a positive sum."""
    parent = nodes["parent"]
    depth = nodes["depth"]
    subtree_reductions = np.where(splits["kind"] != LEAF, adjusted_error_reductions, 0.0)
    levels = [slice(*bounds) for bounds in pairwise(depth.searchsorted(np.arange(1, depth[-1] + 2)).tolist())]
    for level in reversed(levels):
        np.add.at(subtree_reductions, parent[level], subtree_reductions[level].clip(0))
    is_internal = subtree_reductions > 0
    for level in levels:
        is_internal[level] &= is_internal[parent[level]]
    splits["kind"][~is_internal] = LEAF
    retained_nodes, parent = find_subtree(parent, is_internal)
    nodes = nodes.take(retained_nodes)
    nodes["parent"] = parent
    return nodes, splits.take(retained_nodes)
