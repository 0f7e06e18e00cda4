"""Growth of one tree: a chain of tail splits, and below it an isolation tree or a dependence tree."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from duckdb_tree.learners.isolation.rows import TrainingRows
from duckdb_tree.learners.isolation.splits import SplitScratch, draw_split, goes_left, improve_split
from duckdb_tree.learners.isolation.tails import TailSplit
from duckdb_tree.model.tree import CATEGORICAL, IS_MISSING, LEAF
from duckdb_tree.runtime.hashing import combine_hash, reduce_to_range
from duckdb_tree.runtime.jit import Array, Record, jit_inline, jit_internal, jit_kernel, to_int64
from duckdb_tree.training.splitting.types import SPLIT_INFO_DTYPE

_SEARCHED_FEATURE_COUNT = 8
_MIN_GAIN = 2.0
# At the root, every column has exactly its expected distribution, so the first splits cannot be chosen by gain.
_RANDOM_DEPTH = 2

NODE_DTYPE = np.dtype(
    [
        ("parent", np.int64),
        ("is_left", np.int64),
        ("depth", np.int64),  # in the body, which is the subtree below the tail splits; -1 outside it
        ("row_start", np.int64),  # in the partition
        ("row_count", np.int64),
        ("expected_count", np.float64),  # in a dependence tree: the row count if the columns were independent
    ]
)


class TreePlan(NamedTuple):
    is_dependence: bool
    sample_size: int
    max_depth: int  # of the body
    min_split_rows: int


class GrownTree(NamedTuple):
    """Siblings are adjacent, and follow their parent."""

    nodes: Array  # NODE_DTYPE (node_count,)
    splits: Array  # SPLIT_INFO_DTYPE (node_count,)
    left_categories: Array  # int32
    tail_leaves: list[int]  # the leaf of each tail split


def grow_tree(data: TrainingRows, tail_splits: Sequence[tuple[int, TailSplit]], plan: TreePlan, seed: int) -> GrownTree:
    """`tail_splits` are pairs of a feature and one of its splits."""
    capacity = 2 * len(tail_splits) + (2 << plan.max_depth)
    nodes = np.zeros(capacity, NODE_DTYPE)
    splits = np.zeros(capacity, SPLIT_INFO_DTYPE)
    tail_leaves = []
    category_count = 0
    node = 0
    for index, (feature, tail) in enumerate(tail_splits):
        split = splits[node]
        split["kind"] = tail.kind
        split["feature"] = feature
        split["left_bin"], split["right_bin"] = np.array(tail.gap).view(np.int64)
        split["category_offset"] = category_count
        split["category_count"] = len(tail.common_categories)
        split["missing_goes_left"] = tail.kind != IS_MISSING and not tail.is_lower_tail  # past the leaf
        category_count += len(tail.common_categories)
        children = [2 * index + 1, 2 * index + 2]
        tail_leaves.append(children.pop(0 if tail.is_lower_tail else 1))
        [node] = children
    body_root = node

    # A split of the body lists only categories of its own rows.
    body_categories = np.empty(plan.sample_size * (plan.max_depth + 1), np.int32)
    categories = np.concatenate([*(tail.common_categories for _, tail in tail_splits), body_categories], dtype=np.int32)
    max_bin_count = (data.features["bin_stop"] - data.features["bin_start"]).max(initial=0)
    scratch = SplitScratch(np.empty(max_bin_count), np.empty(max_bin_count), categories)
    partition = np.empty(plan.sample_size, np.uint32)
    feature_order = np.arange(len(data.features))
    node_count, category_count = _grow_nodes(
        data, body_root, plan, seed, category_count, scratch, feature_order, partition, nodes, splits
    )
    used_nodes = np.arange(node_count)  # `take` copies records many times faster than `copy`
    return GrownTree(nodes.take(used_nodes), splits.take(used_nodes), categories[:category_count].copy(), tail_leaves)


@jit_kernel
def _grow_nodes(
    data: TrainingRows,
    body_root: int,
    plan: TreePlan,
    seed: int,
    category_count: int,
    scratch: SplitScratch,
    feature_order: Array,
    partition: Array,
    nodes: Array,
    splits: Array,
) -> tuple[int, int]:
    """Grow breadth first. `splits` holds the tail splits. Return the numbers of nodes and of left categories."""
    _draw_sample(data.values.shape[1], combine_hash(seed, -1), partition)
    is_dependence = plan.is_dependence
    nodes[0].parent = -1
    nodes[0].depth = -1
    nodes[0].row_count = len(partition)
    node_count = 1
    for index in range(len(nodes)):
        if index == node_count:
            break
        node = nodes[index]
        split = splits[index]
        rows = partition[node.row_start : node.row_start + node.row_count]
        if index == body_root:
            node.depth = 0
            node.expected_count = len(rows)
        if 0 <= node.depth < plan.max_depth and len(rows) >= plan.min_split_rows:
            split.category_offset = category_count
            node_seed = combine_hash(seed, index)
            if is_dependence and node.depth:
                _search_split(data, nodes, splits, index, rows, node_seed, scratch, feature_order)
            if split.kind == LEAF and (not is_dependence or node.depth < _RANDOM_DEPTH):
                _draw_any_split(data, rows, is_dependence, node_seed, scratch, feature_order, split)
            if split.kind != CATEGORICAL:
                split.category_count = 0
            category_count += split.category_count
        if split.kind == LEAF:
            continue
        left = nodes[node_count]
        right = nodes[node_count + 1]
        node_count += 2
        left.parent = right.parent = index
        left.depth = right.depth = node.depth + 1 if node.depth >= 0 else -1
        left.is_left = 1
        left.row_start = node.row_start
        left.row_count = _partition_rows(data.values[split.feature], split, scratch.categories, rows)
        right.row_start = node.row_start + left.row_count
        right.row_count = node.row_count - left.row_count
        if is_dependence and node.depth >= 0:
            left.expected_count = node.expected_count * _compute_left_fraction(data, nodes, splits, index, scratch)
            right.expected_count = node.expected_count - left.expected_count
    return node_count, category_count


@jit_inline
def _draw_sample(row_count: int, seed: int, out: Array) -> None:
    """Fill `out` with ascending distinct rows, by selection sampling (Knuth's algorithm S)."""
    selected_count = 0
    for row in range(row_count):
        if reduce_to_range(combine_hash(seed, row), row_count - row) < len(out) - selected_count:
            out[selected_count] = row
            selected_count += 1


@jit_inline
def _draw_feature(feature_order: Array, position: int, seed: int) -> int:
    """One step of a Fisher-Yates shuffle, so that successive positions give distinct features."""
    other = position + reduce_to_range(combine_hash(seed, position), len(feature_order) - position)
    feature_order[position], feature_order[other] = feature_order[other], feature_order[position]
    return feature_order[position]


@jit_inline
def _draw_any_split(
    data: TrainingRows,
    rows: Array,
    at_quantile: bool,
    seed: int,
    scratch: SplitScratch,
    feature_order: Array,
    split: Record,
) -> None:
    for position in range(len(feature_order)):
        feature = _draw_feature(feature_order, position, seed)
        draw_split(data, feature, rows, at_quantile, combine_hash(seed, -1 - feature), scratch, split)
        if split.kind != LEAF:
            return


@jit_inline
def _search_split(
    data: TrainingRows,
    nodes: Array,
    splits: Array,
    index: int,
    rows: Array,
    seed: int,
    scratch: SplitScratch,
    feature_order: Array,
) -> None:
    # A region that already has more rows than expected is unlikely to contain one that has far fewer.
    splits[index].gain = _MIN_GAIN * np.sqrt(len(rows) / max(nodes[index].expected_count, 1e-9))
    for position in range(min(len(feature_order), _SEARCHED_FEATURE_COUNT)):
        feature = _draw_feature(feature_order, position, seed)
        _count_reachable_rows(data, nodes, splits, index, feature, scratch)
        improve_split(data, feature, rows, scratch, splits[index])


@jit_internal
def _count_reachable_rows(
    data: TrainingRows, nodes: Array, splits: Array, index: int, feature: int, scratch: SplitScratch
) -> None:
    """Fill `scratch.reachable_counts`, with 0 for the bins that the splits above the node exclude."""
    bins = data.bins[data.features[feature].bin_start : data.features[feature].bin_stop]
    for bin_index in range(len(bins)):
        scratch.reachable_counts[bin_index] = bins[bin_index].row_count
    node = nodes[index]
    while node.depth > 0:
        split = splits[node.parent]
        if split.feature == feature:
            for bin_index in range(len(bins)):
                if goes_left(split, scratch.categories, bins[bin_index].min_value) != (node.is_left != 0):
                    scratch.reachable_counts[bin_index] = 0
        node = nodes[node.parent]


@jit_inline
def _compute_left_fraction(data: TrainingRows, nodes: Array, splits: Array, index: int, scratch: SplitScratch) -> float:
    """Return the fraction of the node's rows that would go left if its feature were independent of the others."""
    split = splits[index]
    feature = to_int64(split.feature)
    _count_reachable_rows(data, nodes, splits, index, feature, scratch)
    bins = data.bins[data.features[feature].bin_start : data.features[feature].bin_stop]
    left_count = 0.0
    total_count = 0.0
    for bin_index in range(len(bins)):
        total_count += scratch.reachable_counts[bin_index]
        if goes_left(split, scratch.categories, bins[bin_index].min_value):
            left_count += scratch.reachable_counts[bin_index]
    return left_count / max(total_count, 1.0)


@jit_inline
def _partition_rows(values: Array, split: Record, categories: Array, rows: Array) -> int:
    """Move the rows that go left to the front, and return their count. It is branchless, as sides are unpredictable."""
    left_count = 0
    for position in range(len(rows)):
        row = rows[position]
        if np.isnan(values[row]):
            split.saw_missing = 1
        rows[position] = rows[left_count]
        rows[left_count] = row
        left_count += goes_left(split, categories, values[row])
    return left_count
