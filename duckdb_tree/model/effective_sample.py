"""The evidence in weighted nodes, measured in rows. Without weights, it equals the row counts and class frequencies."""

from dataclasses import dataclass, replace

import numpy as np

from duckdb_tree.model.tree import Tree
from duckdb_tree.runtime.jit import Array, jit_kernel

_MAX_LOCAL_ROWS = 64  # in a node this small, differences in weight are taken to be independent of the features
_MAX_WEIGHT_RATIO = 16  # of the mean weight in a leaf to the median of those means, for one class
# A leaf holds an outlier if it has at least this fraction of the squared error, and at most this one of the rows.
_MIN_OUTLIER_ERROR_FRACTION = 0.9
_MAX_OUTLIER_ROW_FRACTION = 0.05
_EMPTY = np.empty(0)


@dataclass(frozen=True)
class EffectiveSample:
    """Each class's weights are rescaled to a mean of 1, since a factor common to a class adds no evidence."""

    weight: Array  # float64 (node_count,)
    frequencies: Array  # float64 (entry_count,), as in `ClassStatistics`
    entropy: Array  # float64 (node_count,): of `frequencies`, in bits; empty for regression
    rows_per_weight: Array  # float64 (node_count,): Σw / Σw², so `weight` times it is the effective size (Kish, 1965)
    variance: Array  # float64 (node_count,): of a regression target, under `weight`; empty for classes
    noise_variance: Array  # float64 (node_count,): the same, without a leaf that holds an outlier

    @classmethod
    def from_tree(cls, tree: Tree, *, limits_extremes: bool = False) -> EffectiveSample:
        """With `limits_extremes`, one row of an unsmoothed tree cannot cancel the evidence of all others."""
        if not tree.class_count:
            moments = _limit_moments(tree) if limits_extremes else (tree.weight, tree.impurity, tree.impurity)
            weight = moments[0] * (tree.row_count[0] / moments[0][0])
            return cls(weight, _EMPTY, _EMPTY, _estimate_scales(tree, weight, weight**2 / tree.row_count), *moments[1:])
        statistics = tree.class_statistics
        if limits_extremes:
            statistics = replace(statistics, weights=_limit_class_weights(tree))
        roots = statistics[tree.roots]
        class_rows, class_weights = (np.bincount(roots.class_indices, sums) for sums in (roots.counts, roots.weights))
        weights = statistics.weights * (class_rows / np.where(class_rows, class_weights, 1))[statistics.class_indices]
        frequencies = replace(statistics, weights=weights).compute_frequencies()
        terms = weights, -frequencies * np.log2(frequencies), weights**2 / np.maximum(statistics.counts, 1)
        weight, entropy, squares = (statistics.reduce_entries(np.add, values) for values in terms)
        return cls(weight, frequencies, entropy, _estimate_scales(tree, weight, squares), _EMPTY, _EMPTY)


def _limit_moments(tree: Tree) -> tuple[Array, Array, Array]:
    """Return each node's weight and variance under limited weights, and its variance without an outlier's leaf."""
    weight = tree.weight
    mean = tree.value
    variance = tree.impurity
    is_leaf = tree.child_count == 0
    leaf_weights = _limit_weights(weight[is_leaf], tree.row_count[is_leaf], np.zeros(is_leaf.sum(), np.uint16))
    if (leaf_weights < weight[is_leaf]).any():
        weight = np.zeros(tree.node_count)
        weight[is_leaf] = leaf_weights
        weight, mean, variance = _combine_leaves(tree, weight)
    roots = tree.roots[tree.tree_index]
    squared_errors = weight * (variance + (mean - mean[roots]) ** 2)
    has_outlier = is_leaf & (squared_errors > _MIN_OUTLIER_ERROR_FRACTION * squared_errors[roots])
    has_outlier &= tree.row_count <= _MAX_OUTLIER_ROW_FRACTION * tree.row_count[roots]
    if not has_outlier.any():
        return weight, variance, variance
    is_affected = np.isin(roots, roots[has_outlier])
    return weight, variance, np.where(is_affected, _combine_leaves(tree, weight * ~has_outlier)[2], variance)


def _limit_class_weights(tree: Tree) -> Array:
    """Return `ClassStatistics.weights`, summed again from the limited weights of the leaves."""
    statistics = tree.class_statistics
    nodes = np.arange(tree.node_count).repeat(np.diff(statistics.offsets))
    is_leaf = tree.child_count[nodes] == 0
    leaf_weights = statistics.weights[is_leaf]
    limited_weights = _limit_weights(leaf_weights, statistics.counts[is_leaf], statistics.class_indices[is_leaf])
    if (limited_weights == leaf_weights).all():
        return statistics.weights
    weights = np.zeros(len(nodes))
    weights[is_leaf] = limited_weights
    parents = tree.parent[nodes].astype(np.int64)
    entry_keys = nodes * tree.class_count + statistics.class_indices
    parent_entries = entry_keys.searchsorted(parents * tree.class_count + statistics.class_indices)
    _accumulate_subtree_sums(np.where(parents < 0, -1, parent_entries).astype(np.int32), weights)
    return weights


def _limit_weights(weights: Array, row_counts: Array, class_indices: Array) -> Array:
    """Limit the total weight of each set of rows, by the median over all rows of its class."""
    means = weights / row_counts
    if means.max() <= _MAX_WEIGHT_RATIO * means.min():
        return weights
    order = np.lexsort((means, class_indices))
    class_rows = np.bincount(class_indices, row_counts)
    median_positions = row_counts[order].cumsum().searchsorted(class_rows.cumsum() - class_rows / 2)
    return np.minimum(weights, _MAX_WEIGHT_RATIO * means[order[median_positions]][class_indices] * row_counts)


def _combine_leaves(tree: Tree, leaf_weights: Array) -> tuple[Array, Array, Array]:
    """Return each node's weight, mean and variance, if the leaves had the (node_count,) `leaf_weights`."""
    is_leaf = tree.child_count == 0
    weight = leaf_weights * is_leaf
    mean = tree.value * is_leaf
    squared_errors = weight * tree.impurity
    _accumulate_subtree_moments(tree.parent, weight, mean, squared_errors)
    return weight, mean, squared_errors / np.where(weight, weight, 1)


def _estimate_scales(tree: Tree, weight: Array, squares: Array) -> Array:
    """Nodes do not store Σw², so sum it over the leaves. `squares` is its value if each class's weights are equal.

    The relative variance of the weights within a leaf is estimated from the differences between small siblings.
    """
    rows = tree.row_count
    mean_squares = weight**2 / tree.row_count
    is_local = (tree.child_count > 0) & (rows <= _MAX_LOCAL_ROWS)
    contrasts = (np.bincount(tree.parent + 1, mean_squares, tree.node_count + 1)[1:] - mean_squares)[is_local]
    variance = max(contrasts.sum(), 0) / ((mean_squares / rows)[is_local].sum() or 1)
    squares = squares * (tree.child_count == 0) * (rows * (1 + variance) / (rows + variance))
    _accumulate_subtree_sums(tree.parent, squares)
    return weight / squares


@jit_kernel
def _accumulate_subtree_sums(parent: Array, values: Array) -> None:
    for node in range(len(parent) - 1, -1, -1):
        if parent[node] >= 0:
            values[parent[node]] += values[node]


@jit_kernel
def _accumulate_subtree_moments(parents: Array, weight: Array, mean: Array, squared_errors: Array) -> None:
    """Merge each node into its parent, without cancellation (Chan, Golub and LeVeque, 1979)."""
    for node in range(len(parents) - 1, -1, -1):
        parent = parents[node]
        if parent >= 0 and weight[node] > 0:
            difference = mean[node] - mean[parent]
            share = weight[node] / (weight[parent] + weight[node])
            squared_errors[parent] += squared_errors[node] + difference**2 * weight[parent] * share
            mean[parent] += difference * share
            weight[parent] += weight[node]
