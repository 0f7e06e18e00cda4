"""The evidence in weighted nodes, measured in rows. Without weights, it equals the row counts and class frequencies."""

from dataclasses import dataclass, replace

import numpy as np

from duckdb_tree.model.tree import Tree
from duckdb_tree.runtime.jit import Array, jit_kernel

_MAX_LOCAL_ROWS = 64  # in a node this small, differences in weight are taken to be independent of the features


@dataclass(frozen=True)
class EffectiveSample:
    """Each class's weights are rescaled to a mean of 1, since a factor common to a class adds no evidence."""

    weight: Array  # float64 (node_count,)
    frequencies: Array  # float64 (entry_count,), as in `ClassStatistics`
    entropy: Array  # float64 (node_count,): of `frequencies`, in bits; empty for regression
    rows_per_weight: Array  # float64 (node_count,): Σw / Σw², so `weight` times it is the effective size (Kish, 1965)

    @classmethod
    def from_tree(cls, tree: Tree) -> EffectiveSample:
        if not tree.class_count:
            weight = tree.weight * (tree.row_count[0] / tree.weight[0])
            return cls(weight, np.empty(0), np.empty(0), _estimate_scales(tree, weight, weight**2 / tree.row_count))
        statistics, roots = tree.class_statistics, tree.class_statistics[tree.roots]
        class_rows, class_weights = (np.bincount(roots.class_indices, sums) for sums in (roots.counts, roots.weights))
        weights = statistics.weights * (class_rows / np.where(class_rows, class_weights, 1))[statistics.class_indices]
        frequencies = replace(statistics, weights=weights).compute_frequencies()
        terms = weights, -frequencies * np.log2(frequencies), weights**2 / np.maximum(statistics.counts, 1)
        weight, entropy, squares = (statistics.reduce_entries(np.add, values) for values in terms)
        return cls(weight, frequencies, entropy, _estimate_scales(tree, weight, squares))


def _estimate_scales(tree: Tree, weight: Array, squares: Array) -> Array:
    """Nodes do not store Σw², so sum it over the leaves. `squares` is its value if each class's weights are equal.

    The relative variance of the weights within a leaf is estimated from the differences between small siblings.
    """
    rows, mean_squares = tree.row_count, weight**2 / tree.row_count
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
