"""Pessimistic pruning: MDL, extended with C4.5's upper confidence bound on the training error (Quinlan, 1993)."""

import numpy as np

from duckdb_tree.model.effective_sample import EffectiveSample
from duckdb_tree.model.tree import Tree
from duckdb_tree.runtime.jit import Array
from duckdb_tree.training.pruning.mdl import compute_node_costs, find_mdl_subtree
from duckdb_tree.training.pruning.subtree import find_min_cost_subtree, find_retained_ancestors, find_subtree_leaves

_SIGNIFICANCE_LEVEL = 0.1
_Z_SCORE = 1.2816  # the standard normal quantile at 1 − _SIGNIFICANCE_LEVEL
_BASE_SPLIT_COST = 0.6  # in errors
_NOISE_ERROR_FRACTION = 0.03  # a split that only fits noise is unlikely to remove this fraction of a leaf's errors
_PROHIBITIVE_COST = 1e300
_REGRESSION_PENALTY = 0.8  # multiplies the description length of a regression split


def find_pessimistic_subtree(tree: Tree, sample: EffectiveSample, bin_counts: Array) -> Array:
    """Keep the MDL subtree and, below it, the splits that reduce the upper confidence bound of the error count.

    MDL misses real splits in small nodes. But below an MDL leaf with many errors, further splits are likely to be
    noise, and more so the less of the whole dataset MDL explains. Their cost grows with both.
    """
    is_mdl_split = find_mdl_subtree(tree, sample, bin_counts, _REGRESSION_PENALTY)
    if not tree.class_count:
        return is_mdl_split
    label_bits = sample.weight * sample.entropy
    error_rates = 1 - tree.class_statistics.reduce_entries(np.maximum, sample.frequencies)
    error_counts = sample.weight * error_rates
    leaf_bits = np.bincount(tree.tree_index, label_bits * find_subtree_leaves(tree.first_child, is_mdl_split))
    root_bits = label_bits[tree.roots]
    unexplained_fraction = (leaf_bits / np.where(root_bits, root_bits, 1))[tree.tree_index]
    mdl_leaf_errors = error_counts[find_retained_ancestors(tree.first_child, is_mdl_split)]
    split_cost = _BASE_SPLIT_COST + _NOISE_ERROR_FRACTION * unexplained_fraction**2 * mdl_leaf_errors
    bounds, correction = compute_node_costs(tree, sample, lambda rows: _compute_error_bound(rows * error_rates, rows))
    leaf_cost = np.where(is_mdl_split, _PROHIBITIVE_COST, bounds)
    return find_min_cost_subtree(tree.first_child, leaf_cost, split_cost + correction)


def _compute_error_bound(error_counts: Array, row_counts: Array) -> Array:
    """Return the upper score bound (Wilson, 1927) with a continuity correction, or the exact bound for 0 errors."""
    rate = np.minimum((error_counts + 0.5) / row_counts, 1)
    z_term = _Z_SCORE**2 / row_counts
    wilson_bound = (rate + z_term / 2 + np.sqrt(z_term * (rate * (1 - rate) + z_term / 4))) / (1 + z_term)
    return row_counts * np.where(error_counts < 1e-9, 1 - _SIGNIFICANCE_LEVEL ** (1 / row_counts), wilson_bound)
