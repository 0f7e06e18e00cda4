"""Adjusts the leaves of finished trees so that their outputs are monotone.

A leaf precedes another if a row can move from the first to the second through a change of one constrained feature in
its direction. Only such pairs need an order, so most leaves keep their values. A few sweeps replace each pair that is
out of order with its weighted mean. The mean of two envelopes then makes the order exact: the least monotone values
that are no lower than the leaves', and the greatest that are no higher.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from duckdb_tree.limits import MAX_DEPTH
from duckdb_tree.model.model import Model
from duckdb_tree.model.node_table.schema import DIRECTIONS_KEY
from duckdb_tree.model.tree import CATEGORICAL, IS_MISSING, LEAF, THRESHOLD, Tree
from duckdb_tree.options import Options
from duckdb_tree.runtime.arrays import to_numpy
from duckdb_tree.runtime.jit import Array, jit_inline, jit_kernel
from duckdb_tree.training.dataset import DatasetMetadata
from duckdb_tree.training.splitting.monotone import resolve_monotone

_POOLING_ROUND_COUNT = 3
# The nodes that one leaf's search expands. Further subtrees count as preceding it whole, which keeps the time linear.
_MAX_VISIT_COUNT = 256
# The values of one feature that reach a leaf.
_RANGE_DTYPE = np.dtype(
    [
        ("lower", np.float64),  # exclusive
        ("upper", np.float64),
        ("has_present", np.bool_),
        ("has_missing", np.bool_),
        ("list_count", np.int64),  # of the path's conditions that require a category in a list
        ("category_count", np.int64),  # at least the number of categories that meet them all
    ],
    align=True,
)
_FULL_RANGE = -np.inf, np.inf, True, True, 0, np.iinfo(np.int64).max


class _Splits(NamedTuple):
    """Arrays of a `Tree`."""

    parent: Array
    first_child: Array
    kind: Array
    feature: Array
    threshold: Array
    takes_missing: Array
    weight: Array
    category_offsets: Array
    category_ids: Array  # int64: the items of `Tree.categories`, numbered across all features


class _Scratch(NamedTuple):
    ranges: Array  # _RANGE_DTYPE (feature_count + 1,): the current leaf's, and then a full range
    category_matches: Array  # int64, by category id: the lists of the path that require it, less those that exclude it
    maxima: Array  # float64 (node_count,): at least the greatest value of the node's leaves that a sweep has passed
    max_visit_count: int
    sweep_stack: Array
    search_stack: Array


def name_directions(options: Options, metadata: DatasetMetadata) -> dict[str, int]:
    """Return the nonzero results of `resolve_monotone`, by feature name."""
    directions = resolve_monotone(options, metadata)
    return {metadata.binnings[index].column.name: directions.item(index) for index in directions.nonzero()[0]}


def constrain_model(model: Model, direction_by_name: dict[str, int]) -> Model:
    """Return a tree or a forest that follows the result of `name_directions`, and records it."""
    if not direction_by_name:
        return model
    directions = np.array([direction_by_name.get(feature.name, 0) for feature in model.features], np.int8)
    info = model.training_info | {DIRECTIONS_KEY: direction_by_name}
    return replace(model, nodes=enforce_monotone(model.nodes, directions), training_info=info)


def enforce_monotone(trees: Tree, directions: Array) -> Tree:
    """Return binary `trees` whose leaves' outputs follow `directions`, from `resolve_monotone`. Smooth them first."""
    if not len(directions) or trees.class_count == 1:
        return trees
    splits = _collect_splits(trees)
    scratch = _Scratch(
        ranges=np.array([_FULL_RANGE] * (len(directions) + 1), _RANGE_DTYPE),
        category_matches=np.zeros(len(splits.category_ids), np.int64),
        maxima=np.empty(trees.node_count),
        max_visit_count=_MAX_VISIT_COUNT,
        sweep_stack=np.empty(MAX_DEPTH + 2, np.int64),
        search_stack=np.empty(MAX_DEPTH + 2, np.int64),
    )

    def sweep_leaves(values: Array, sign: int, pools_pairs: bool) -> Array:
        """With a `sign` of -1, each leaf is compared with those that it precedes."""
        signed_values = sign * values
        scratch.maxima[:] = -np.inf
        _sweep_leaves(splits, trees.roots, sign * directions, pools_pairs, scratch, signed_values)
        return sign * signed_values

    values = trees.outputs[:, -1]
    for sign in (1, -1) * _POOLING_ROUND_COUNT:
        values = sweep_leaves(values, sign, pools_pairs=True)
    values = sweep_leaves(values, 1, pools_pairs=False) / 2 + sweep_leaves(values, -1, pools_pairs=False) / 2
    if not trees.class_count:
        return replace(trees, value=values)
    predicted_class = (values > 1 - values).astype(np.uint16)
    return replace(trees, value=values, predicted_class=predicted_class, has_stored_probabilities=True)


def _collect_splits(trees: Tree) -> _Splits:
    offsets = to_numpy(trees.categories.offsets).astype(np.int64)
    features = trees.feature[trees.parent].astype(np.int64).repeat(np.diff(offsets))
    keys = features << 32 | to_numpy(trees.categories.values)[offsets[0] : offsets[-1]]
    return _Splits(
        parent=trees.parent,
        first_child=trees.first_child,
        kind=trees.split_kind,
        feature=trees.feature.astype(np.int64),
        threshold=trees.threshold,
        takes_missing=trees.takes_missing,
        weight=trees.weight,
        category_offsets=offsets - offsets[0],
        category_ids=np.unique_inverse(keys).inverse_indices,
    )


@jit_kernel
def _sweep_leaves(
    splits: _Splits, roots: Array, directions: Array, pools_pairs: bool, scratch: _Scratch, values: Array
) -> None:
    """Raise each leaf to the greatest value that precedes it or, with `pools_pairs`, give both their weighted mean."""
    stack = scratch.sweep_stack
    for root in roots:
        stack[0] = root
        stack_size = 1
        while stack_size:
            stack_size -= 1
            node = stack[stack_size]
            if splits.kind[node] != LEAF:  # the lower child comes first, so a leaf follows all that precede it
                lower_side = _get_lower_side(splits, directions, node)
                stack[stack_size] = splits.first_child[node] + 1 - lower_side
                stack[stack_size + 1] = splits.first_child[node] + lower_side
                stack_size += 2
                continue
            _narrow_ranges(splits, node, scratch)
            other, other_value = _find_greatest_predecessor(splits, directions, node, scratch, values)
            _reset_ranges(splits, node, scratch)
            if not pools_pairs:
                values[node] = other_value
            elif other != node and splits.kind[other] == LEAF:
                fraction = splits.weight[other] / (splits.weight[other] + splits.weight[node])
                values[node] = min(values[node] * (1 - fraction) + other_value * fraction, other_value)
                values[other] = values[node]
                scratch.maxima[other] = values[node]
            ancestor = node
            while ancestor >= 0 and scratch.maxima[ancestor] < values[node]:
                scratch.maxima[ancestor] = values[node]
                ancestor = splits.parent[ancestor]


@jit_inline
def _get_lower_side(splits: _Splits, directions: Array, node: int) -> int:
    return 1 if directions[splits.feature[node]] < 0 else 0


@jit_inline
def _find_greatest_predecessor(
    splits: _Splits, directions: Array, leaf: int, scratch: _Scratch, values: Array
) -> tuple[int, float]:
    """Return the node with the greatest value among `leaf` and those that precede it, and that value."""
    stack = scratch.search_stack
    best_node = leaf
    best_value = values[leaf]
    visit_count = 0
    child = leaf
    while splits.parent[child] >= 0:
        ancestor = splits.parent[child]
        feature = splits.feature[ancestor]
        lower_child = splits.first_child[ancestor] + _get_lower_side(splits, directions, ancestor)
        is_ordered = splits.kind[ancestor] == THRESHOLD and directions[feature] != 0
        stack[0] = lower_child
        stack_size = 1 if is_ordered and child != lower_child and scratch.ranges[feature].has_present else 0
        while stack_size:
            stack_size -= 1
            node = stack[stack_size]
            if scratch.maxima[node] <= best_value:
                continue
            if splits.kind[node] == LEAF or visit_count == scratch.max_visit_count:
                best_node = node
                best_value = scratch.maxima[node]
                continue
            visit_count += 1
            for side in range(2):
                if splits.feature[node] == feature:  # the feature that changes may have any value that is present
                    is_reachable = side == 0 or splits.kind[node] != IS_MISSING
                else:
                    is_reachable = _overlaps_branch(splits, node, side, scratch)
                if is_reachable:
                    stack[stack_size] = splits.first_child[node] + side
                    stack_size += 1
        child = ancestor
    return best_node, best_value


@jit_inline
def _overlaps_branch(splits: _Splits, node: int, side: int, scratch: _Scratch) -> bool:
    """Whether a value in the current leaf's range may go to the left (0) or right (1) child of `node`."""
    bounds = scratch.ranges[splits.feature[node]]
    if bounds.has_missing and splits.takes_missing[splits.first_child[node] + side]:
        return True
    if not bounds.has_present:
        return False
    if splits.kind[node] == IS_MISSING:
        return side == 0
    if splits.kind[node] == THRESHOLD:
        if side == 0:
            return bounds.lower < splits.threshold[node] or bounds.lower == -np.inf
        return bounds.upper > splits.threshold[node]
    left_count = 0
    for category in splits.category_ids[_get_left_list(splits, node)]:
        if scratch.category_matches[category] == bounds.list_count:
            left_count += 1
    return left_count > 0 if side == 0 else left_count < bounds.category_count


@jit_inline
def _get_left_list(splits: _Splits, node: int) -> slice:
    """Return the range of `category_ids` that goes to the left child."""
    left_child = splits.first_child[node]
    return slice(splits.category_offsets[left_child], splits.category_offsets[left_child + 1])


@jit_inline
def _narrow_ranges(splits: _Splits, leaf: int, scratch: _Scratch) -> None:
    """Apply the conditions on the path to `leaf`."""
    child = leaf
    while splits.parent[child] >= 0:
        node = splits.parent[child]
        is_left = child == splits.first_child[node]
        bounds = scratch.ranges[splits.feature[node]]
        bounds.has_missing &= splits.takes_missing[child]
        if splits.kind[node] == IS_MISSING:
            bounds.has_present &= is_left
        elif splits.kind[node] == CATEGORICAL:
            categories = splits.category_ids[_get_left_list(splits, node)]
            for category in categories:
                scratch.category_matches[category] += 1 if is_left else -1
            if is_left:
                bounds.list_count += 1
                bounds.category_count = min(bounds.category_count, len(categories))
        elif is_left:
            bounds.upper = min(bounds.upper, splits.threshold[node])
        else:
            bounds.lower = max(bounds.lower, splits.threshold[node])
        child = node


@jit_inline
def _reset_ranges(splits: _Splits, leaf: int, scratch: _Scratch) -> None:
    node = splits.parent[leaf]
    while node >= 0:
        scratch.ranges[splits.feature[node]] = scratch.ranges[-1]
        if splits.kind[node] == CATEGORICAL:
            for category in splits.category_ids[_get_left_list(splits, node)]:
                scratch.category_matches[category] = 0
        node = splits.parent[node]
