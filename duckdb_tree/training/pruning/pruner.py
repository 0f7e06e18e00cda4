"""Pruning of a grown tree or of a stored model, as the options specify."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np

from duckdb_tree.errors import TreeError
from duckdb_tree.model.effective_sample import EffectiveSample
from duckdb_tree.model.model import Model
from duckdb_tree.model.node_table.schema import DIRECTIONS_KEY
from duckdb_tree.model.tree import Tree, find_subtree
from duckdb_tree.options import Options
from duckdb_tree.runtime.jit import Array, jit_kernel
from duckdb_tree.training.dataset import BinnedDataset, DatasetMetadata
from duckdb_tree.training.isotonic import constrain_model
from duckdb_tree.training.model_builder import remove_unused_derived_features
from duckdb_tree.training.objective.influence import Extremes, InfluenceLimits
from duckdb_tree.training.objective.target import RowStatistics, get_row_weight
from duckdb_tree.training.pruning.cost_complexity import (
    find_complexity_subtree,
    find_max_leaves_subtree,
    normalize_impurity,
)
from duckdb_tree.training.pruning.mdl import find_mdl_subtree
from duckdb_tree.training.pruning.pessimistic import find_pessimistic_subtree
from duckdb_tree.training.pruning.subtree import find_min_cost_subtree, find_subtree_leaves

_COMPLEXITY_GRID = [float(f"{digits}e{-power}") for power in range(1, 10) for digits in (7, 5, 3, 2, 1.5, 1)] + [0.0]


def prune_tree(tree: Tree, metadata: DatasetMetadata, options: Options) -> Tree:
    """Apply `prune`, `complexity` and `max_leaves`, whose defaults the learner has resolved."""
    bin_counts = np.array([[binning.bin_count for binning in metadata.binnings]], np.int64)
    return apply_size_limits(prune_by_evidence(tree, options.prune, bin_counts), options)[0]


def prune_by_evidence(trees: Tree, method: str | None, bin_counts: Array) -> Tree:
    """Apply the method if it is 'mdl' or 'pessimistic', which mdl.py describes. Several trees must be unweighted."""
    if method not in ("mdl", "pessimistic"):
        return trees
    find_splits_to_keep = find_mdl_subtree if method == "mdl" else find_pessimistic_subtree
    sample = EffectiveSample.from_tree(trees, limits_extremes=True)
    return trees.prune_splits(find_splits_to_keep(trees, sample, bin_counts))


def prune_model(model: Model, *, max_leaves: Any = None, complexity: Any = None) -> Model:
    """Prune a single tree without its training data. The arguments are the user's, and are validated here."""
    options = Options.parse_arguments({"max_leaves": max_leaves, "complexity": complexity})
    limits = options.select_values(("max_leaves", "complexity"))
    limits = {name: value for name, value in limits.items() if value is not None}
    if model.kind != "tree":
        reason = f"only a model from train_tree can be pruned, and this one has kind {model.kind!r}"
        raise TreeError(reason, "train a smaller model instead")
    if not limits:
        raise TreeError("max_leaves and complexity are both NULL", "pass at least one of them")
    nodes, retained_nodes = apply_size_limits(model.nodes, options)
    info = model.remove_calibration().training_info | {"options": model.training_info["options"] | limits}
    conditions = model.conditions.take(retained_nodes)
    nodes, is_kept = remove_unused_derived_features(nodes, model.features)
    features = list(compress(model.features, is_kept))
    categories = list(compress(model.categories, is_kept))
    pruned = replace(
        model,
        features=features,
        categories=categories,
        nodes=nodes,
        conditions=conditions,
        training_info=info,
        stored_node_ids=None,
    )
    return constrain_model(pruned, info.get(DIRECTIONS_KEY, {}))


def apply_size_limits(tree: Tree, options: Options) -> tuple[Tree, Array]:
    """Apply `complexity`, then `max_leaves`. Also return the index in `tree` of each retained node."""
    retained_nodes = np.arange(tree.node_count)
    steps: Any = (find_complexity_subtree, options.complexity), (find_max_leaves_subtree, options.max_leaves)
    for find_splits_to_keep, limit in steps:
        if limit is not None:
            is_internal = find_splits_to_keep(tree, limit)
            retained_nodes = retained_nodes[find_subtree(tree.parent, is_internal)[0]]
            tree = tree.prune_splits(is_internal)
    return tree, retained_nodes


def select_complexity(folds: Iterable[tuple[Tree, Array, Array]], dataset: BinnedDataset) -> float:
    """Return the largest complexity with the minimum squared error on held-out rows.

    Each fold is a tree, its uint32 held-out rows and their leaves. For classification the error is the Brier score,
    which, unlike an error count, is sensitive to a rare class.
    """
    assert dataset.target
    statistics = dataset.row_statistics
    limits = InfluenceLimits.from_extremes([Extremes.from_rows(statistics)], dataset.target, dataset.row_count)
    errors = np.zeros(len(_COMPLEXITY_GRID))
    for tree, rows, leaves in folds:
        node_errors = np.zeros(tree.node_count)
        impurity = normalize_impurity(tree)
        squared_norms = (tree.outputs**2).sum(axis=1)
        _accumulate_node_errors(tree.parent, tree.outputs, squared_norms, statistics, limits, rows, leaves, node_errors)
        for index, complexity in enumerate(_COMPLEXITY_GRID):
            is_internal = find_min_cost_subtree(tree.first_child, impurity, complexity)
            errors[index] += node_errors[find_subtree_leaves(tree.first_child, is_internal)].sum()
    # The tolerance absorbs the dependence of floating-point sums on row order.
    return _COMPLEXITY_GRID[int((errors <= errors.min() * (1 + 1e-9)).argmax())]


@jit_kernel
def _accumulate_node_errors(
    parent: Array,
    values: Array,
    squared_norms: Array,
    statistics: RowStatistics,
    limits: InfluenceLimits,
    rows: Array,
    leaves: Array,
    out: Array,
) -> None:
    """Add to `out` the weighted squared error that each node would have on `rows` as a leaf."""
    targets = statistics.target_values
    for index in range(len(rows)):
        row = rows[index]
        node = np.int64(leaves[index])
        weight = min(get_row_weight(statistics.quantized_values, row), limits.weight)
        while node >= 0:
            value = values[node, statistics.labels[row]]
            if len(targets):
                out[node] += weight * min(abs(targets[row] - value), limits.residual) ** 2
            else:
                out[node] += weight * (1 - 2 * value + squared_norms[node])
            node = parent[node]
