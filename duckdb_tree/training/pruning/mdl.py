"""Minimum description length (MDL) pruning, as in SLIQ (Mehta, Agrawal and Rissanen, 1996).

`bin_counts` is int64 (tree_count, feature_count), with 0 for a presorted feature. Trees are pruned independently.
"""

import math
from collections.abc import Callable

import numpy as np

from duckdb_tree.model.effective_sample import EffectiveSample
from duckdb_tree.model.tree import CATEGORICAL, LEAF, Tree
from duckdb_tree.runtime.arrays import get_list_lengths
from duckdb_tree.runtime.jit import Array
from duckdb_tree.training.pruning.subtree import find_min_cost_subtree


def find_mdl_subtree(tree: Tree, sample: EffectiveSample, bin_counts: Array, regression_penalty: float = 1.0) -> Array:
    """Keep a subtree if it and its rows' targets take fewer bits to encode than a leaf and the same targets."""
    class_count = tree.class_count
    split_bits = _compute_split_bits(tree, bin_counts)
    if not class_count:
        return _find_regression_subtree(tree, sample, regression_penalty * split_bits)
    constant_bits = (class_count / 2 * math.log(math.pi) - math.lgamma(class_count / 2)) / math.log(2)
    model_bits = (class_count - 1) / 2 * np.log2(tree.row_count / 2) + constant_bits
    label_bits, correction = compute_node_costs(tree, sample, lambda row_counts: row_counts * sample.entropy)
    leaf_bits = 1 + label_bits + np.maximum(model_bits, 0)
    return find_min_cost_subtree(tree.first_child, leaf_bits, 1 + split_bits + correction)


def compute_node_costs(
    tree: Tree, sample: EffectiveSample, compute_costs: Callable[[Array], Array]
) -> tuple[Array, Array]:
    """Return each node's cost at its effective row count, and a term to add to the cost of its split.

    Effective row counts are not additive. The term converts the children's costs to their parent's `rows_per_weight`.
    """
    costs = compute_costs(sample.weight * sample.rows_per_weight)
    differences = compute_costs(sample.weight * sample.rows_per_weight[tree.parent]) - costs
    return costs, np.bincount(tree.parent + 1, differences, tree.node_count + 1)[1:]


def _find_regression_subtree(tree: Tree, sample: EffectiveSample, split_bits: Array) -> Array:
    """Under Gaussian noise with the node's own variance, one bit equals 2 ln 2 variances of squared error."""
    root_variance = sample.variance[tree.roots][tree.tree_index]
    unit = np.where(root_variance, root_variance, 1)
    variance = sample.variance / unit
    noise_variance = sample.noise_variance / unit
    noise_variance = noise_variance * tree.row_count / np.maximum(tree.row_count - 1, 1) / sample.rows_per_weight
    split_cost = 2 * math.log(2) * noise_variance * split_bits
    return find_min_cost_subtree(tree.first_child, sample.weight * variance, split_cost)


def _compute_split_bits(tree: Tree, bin_counts: Array) -> Array:
    """Return the code length of each split: its feature, and its threshold or its category subset."""
    node_bin_counts = bin_counts[tree.tree_index, tree.feature] if bin_counts.size else 0
    value_counts = np.where(node_bin_counts > 0, node_bin_counts, tree.row_count)
    value_counts = np.maximum(np.minimum(value_counts, tree.row_count), 2)
    bits = np.log2(np.minimum(value_counts, 256) - 1)
    categorical = (tree.split_kind == CATEGORICAL).nonzero()[0]
    subset_sizes = get_list_lengths(tree.categories)[tree.first_child[categorical]]
    category_counts = value_counts[categorical]
    fraction = np.clip(subset_sizes / category_counts, 1e-9, 0.5)
    bits[categorical] = -category_counts * (fraction * np.log2(fraction) + (1 - fraction) * np.log2(1 - fraction)) - 1
    feature_bits = math.log2(max(bin_counts.shape[1], 1))
    return np.where(tree.split_kind == LEAF, 0.0, bits + feature_bits)
