"""Turns split records and node sums into the arrays of a `Tree`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from duckdb_tree.model.class_statistics import ClassStatistics
from duckdb_tree.model.tree import CATEGORICAL, LEAF, Tree, concatenate_nodes, take_nodes
from duckdb_tree.runtime.arrays import concatenate_ranges, concatenate_records, create_list_array
from duckdb_tree.runtime.jit import Array, jit_kernel
from duckdb_tree.training.binning.feature_binning import FeatureBinning
from duckdb_tree.training.growth.node_statistics import Moments, compute_moments
from duckdb_tree.training.growth.thresholds import compute_thresholds
from duckdb_tree.training.objective.target import Target
from duckdb_tree.training.splitting.gain import compute_impurities
from duckdb_tree.training.splitting.types import SplitBatch

_MAX_PENDING_SIZE = 1 << 20  # dense sums, which have a column for every class, are made sparse beyond this many


class TreeBuilder:
    """Collects the nodes of binary trees in any order in which each right child directly follows its sibling."""

    def __init__(self, target: Target, binnings: Sequence[FeatureBinning], is_entropy: bool) -> None:
        self._target = target
        self._binnings = binnings
        self._is_entropy = is_entropy
        self._batches: list[tuple[Array, Array, Array]] = []
        self._pending_sums: list[tuple[Array, Array]] = []
        self._value_arrays: list[dict[str, Any]] = []
        self.node_count = 0
        self._category_count = 0
        self._pending_size = 0

    def add_nodes(self, parent: Array, node_sums: Array, node_statistics: Array, splits: SplitBatch) -> None:
        """The nodes get the indices from `node_count` on. `parent` holds such indices as int64, and -1 at a root."""
        if self._pending_size > _MAX_PENDING_SIZE:
            self._compact_sums()
        splits = splits.compact_categories(self._category_count)
        self.node_count += len(parent)
        self._category_count += len(splits.left_categories)
        self._pending_size += node_sums.size
        self._batches.append((parent, splits.best_splits, splits.left_categories))
        self._pending_sums.append((node_sums, node_statistics))

    def build_trees(self) -> list[Tree]:
        """Return a tree for each root, in the order in which the roots were added."""
        self._compact_sums()
        parents, splits, left_categories = map(concatenate_records, zip(*self._batches, strict=True))
        order, split_arrays = arrange_nodes(parents, splits, left_categories, self._binnings)
        return Tree(**split_arrays, **take_nodes(concatenate_nodes(self._value_arrays), order)).split_trees()

    def _compact_sums(self) -> None:
        sums, statistics = map(np.concatenate, zip(*self._pending_sums, strict=True))
        self._value_arrays.append(compute_value_arrays(self._target, sums, statistics, self._is_entropy))
        self._pending_sums = []
        self._pending_size = 0


def arrange_nodes(
    added_parent: Array, splits: Array, left_categories: Array, binnings: Sequence[FeatureBinning]
) -> tuple[Array, dict[str, Any]]:
    """Put nodes that are ordered as for `TreeBuilder` in the order of `Tree`.

    Return each position's index among the given nodes, and the `Tree` fields from `parent` to `categories`.
    """
    order = np.full(len(splits), -1)
    left_child = np.full(len(splits), -1)
    parent = np.full(len(splits), -1, np.int32)
    depth = np.zeros(len(splits), np.int32)
    _order_breadth_first(np.ascontiguousarray(added_parent), left_child, order, parent, depth)
    splits = splits.take(order)
    arrays = {"parent": parent, "depth": depth, "categories": _create_category_lists(splits, parent, left_categories)}
    return order, arrays | compute_split_arrays(splits, parent, binnings)


def compute_split_arrays(splits: Array, parent: Array, binnings: Sequence[FeatureBinning]) -> dict[str, Any]:
    """Return the `Tree` fields that follow from `splits`, SPLIT_INFO_DTYPE (node_count,), in the order of `Tree`.

    Missing values go to a split's first child if `missing_goes_left`, and otherwise to its last child.
    """
    is_internal = splits["kind"] != LEAF
    padded_parent = np.concatenate([[-1], parent, [-1]])
    is_first_child = parent != padded_parent[:-2]
    is_last_child = parent != padded_parent[2:]
    takes_missing = np.where(splits["missing_goes_left"][parent], is_first_child, is_last_child)
    return {
        "split_kind": splits["kind"].astype(np.int8),
        "feature": np.where(is_internal, splits["feature"], -1),
        "threshold": compute_thresholds(splits, binnings),
        "saw_missing": is_internal & (splits["saw_missing"] != 0),
        "takes_missing": takes_missing & (parent >= 0),
    }


def compute_value_arrays(
    target: Target, node_sums: Array, node_statistics: Array, is_entropy: bool, moments: Moments | None = None
) -> dict[str, Any]:
    """Return the `Tree` fields that describe each node's rows, from int64 (node_count, statistic_count) sums.

    `node_statistics` is as in node_statistics.py, and is not read for unweighted classes, or if `moments` are passed.
    """
    weights = node_sums[:, target.weight_index]
    class_sums = node_sums[:, : len(target.classes)]
    class_weights = class_sums * target.weight_scale
    value = np.zeros(len(weights))
    if target.classes:
        impurity = compute_impurities(class_sums / weights[:, None], is_entropy)
    else:
        moments = moments or compute_moments(target, node_sums, node_statistics)
        value = moments.mean
        impurity = moments.variance
    class_counts = node_statistics if target.classes and target.is_weighted else class_sums
    return {
        "row_count": node_sums[:, -1].copy(),
        "weight": weights * target.weight_scale,
        "impurity": impurity,
        "class_statistics": ClassStatistics.from_dense(class_counts, class_weights),
        "value": value,
        "predicted_class": (class_weights.argmax(axis=1) if target.classes else np.zeros(len(value))).astype(np.uint16),
    }


def _create_category_lists(splits: Array, parent: Array, left_categories: Array) -> pa.ListArray:
    """Return `Tree.categories`: ascending bins for the left child of each categorical split, and NULL elsewhere."""
    if not len(left_categories):
        return pa.nulls(len(splits), pa.list_(pa.int32()))
    children = ((splits["kind"] == CATEGORICAL)[parent] & (parent >= 0)).nonzero()[0][::2]
    offsets = splits["category_offset"][parent[children]]
    counts = splits["category_count"][parent[children]]
    sort_keys = np.sort(children.repeat(counts) << 16 | left_categories[concatenate_ranges(offsets, counts)])
    lengths = np.full(len(splits), -1)
    lengths[children] = counts
    return create_list_array(pa.array((sort_keys & 0xFFFF).astype(np.int32)), lengths)


@jit_kernel
def _order_breadth_first(added_parent: Array, left_child: Array, order: Array, parent: Array, depth: Array) -> None:
    """Write the added nodes' indices to `order`, tree by tree, and the `parent` and `depth` of each position in it.

    `left_child` is a scratch buffer. It and `parent` must be filled with -1, and `depth` with 0.
    """
    for node in range(len(order) - 1, -1, -1):
        if added_parent[node] >= 0:
            left_child[added_parent[node]] = node
    head = 0
    for root in range(len(order)):
        if added_parent[root] >= 0:
            continue
        order[head] = root
        tail = head + 1
        while head < tail:
            child = left_child[order[head]]
            if child >= 0:
                for side in range(2):
                    order[tail] = child + side
                    parent[tail] = head
                    depth[tail] = depth[head] + 1
                    tail += 1
            head += 1
