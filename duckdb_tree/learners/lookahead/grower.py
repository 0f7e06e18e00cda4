"""Grows the greedy tree, searches for a better one of the same size, and chooses between the two."""

import math
from dataclasses import dataclass, replace

import numpy as np

from duckdb_tree.learners.base import RowSampler
from duckdb_tree.learners.lookahead.conditions import convert_to_plan
from duckdb_tree.learners.lookahead.planned_splitter import PlannedSplitter
from duckdb_tree.learners.lookahead.planner import Planner
from duckdb_tree.learners.lookahead.refinement import PlanRefiner
from duckdb_tree.learners.lookahead.rows import LookaheadRows, RowQuery
from duckdb_tree.model.tree import Tree
from duckdb_tree.options import Options
from duckdb_tree.training.growth.grower import TreeGrower
from duckdb_tree.training.pruning.cost_complexity import find_max_leaves_subtree, normalize_impurity
from duckdb_tree.training.pruning.pruner import prune_tree
from duckdb_tree.training.splitting.types import create_feature_layout

MAX_PLANNED_LEAVES = 32  # a larger tree is greedy below these
# These apply to a tree that will be pruned. They were chosen on validation splits of the training rows of the
# benchmarks' public data sets, and on generated noise.
_ERROR_WEIGHT = 1.5  # of the misclassified weight, which is added to the impurity
_CLASS_SPLIT_COST = 4.0  # in units of a row's mean loss
_REGRESSION_SPLIT_COST = 12.0
_BITS_PER_PLANNED_LEAF = 2.5
_BITS_PER_EXTRA_LEAF = 9.0
_ERROR_Z_SCORE = 2.0
_MIN_IMPURITY = 1e-30


@dataclass(frozen=True)
class LookaheadGrower:
    sampler: RowSampler
    query: RowQuery  # of the same rows
    grower: TreeGrower
    options: Options

    def grow_tree(self, index: int, total_count: int) -> Tree:
        """Return an unpruned tree. `index` and `total_count` only scale the progress."""
        sampler = self.sampler
        grower = self.grower
        options = self.options
        metadata = self.grower.metadata
        assert metadata.target
        root_sums = sampler.draw_samples([0])
        [greedy_tree] = grower.grow_trees(sampler.prepare_splitter(), root_sums, 2 * index, 2 * total_count)
        max_leaves = min(options.max_leaves or MAX_PLANNED_LEAVES, 2**options.max_depth, MAX_PLANNED_LEAVES)
        if max_leaves <= 2 or greedy_tree.node_count == 1:
            return greedy_tree

        binnings = list(metadata.binnings)
        distinct_values = {}
        for feature, binning in enumerate(binnings):
            if binning.is_presorted:
                values = self.query(LookaheadRows.get_distinct_values, feature)
                distinct_values[feature] = values
                binnings[feature] = replace(binning, is_presorted=False, min_values=values, max_values=values)
        layout = create_feature_layout(binnings)
        row_count = greedy_tree.row_count.item(0)
        baseline = prune_tree(greedy_tree, metadata, options)
        is_pruned = options.prune != "none"
        error_weight = _ERROR_WEIGHT if is_pruned and metadata.target.classes else 0.0
        refiner = PlanRefiner(self.query, grower, metadata.target, layout, greedy_tree.impurity.item(0), error_weight)
        cost_in_rows = 0.0
        if is_pruned:
            cost_in_rows = _CLASS_SPLIT_COST if metadata.target.classes else _REGRESSION_SPLIT_COST
        split_cost = max(cost_in_rows * _sum_impurity(baseline) / row_count, options.complexity or 0)
        planner = Planner(refiner=refiner, row_count=row_count, max_leaves=max_leaves, split_cost=split_cost)
        initial_tree = baseline.prune_splits(find_max_leaves_subtree(baseline, max_leaves))
        if not (plan := planner.find_plan(convert_to_plan(initial_tree, binnings))):
            return greedy_tree

        extends_leaves = (options.max_leaves or math.inf) > max_leaves
        root_sums = sampler.draw_samples([0])
        splitter = PlannedSplitter(sampler.prepare_splitter(), plan, refiner, distinct_values, extends_leaves)
        [tree] = grower.grow_trees(splitter, root_sums, 2 * index + 1, 2 * total_count)
        candidate = prune_tree(tree, metadata, options)
        loss_change = _sum_impurity(candidate) - _sum_impurity(baseline)
        size_change = candidate.node_count - baseline.node_count
        if not is_pruned:
            return tree if (loss_change, size_change) < (0, 0) else greedy_tree
        return tree if min(loss_change, size_change) < 0 and _is_significant(candidate, baseline) else greedy_tree


def _sum_impurity(tree: Tree) -> float:
    """Return the training loss as a fraction of the root's."""
    return math.fsum(normalize_impurity(tree)[tree.child_count == 0])


def _is_significant(candidate: Tree, baseline: Tree) -> bool:
    """Whether `candidate` has less log loss or fewer errors than `baseline`, by more than a search gains on noise."""
    leaf_count = (candidate.node_count + 1) // 2
    extra_leaf_count = (candidate.node_count - baseline.node_count) // 2
    min_bits = _BITS_PER_PLANNED_LEAF * min(leaf_count, MAX_PLANNED_LEAVES) + _BITS_PER_EXTRA_LEAF * extra_leaf_count
    bits, error_count = _measure_fit(candidate)
    baseline_bits, baseline_error_count = _measure_fit(baseline)
    min_errors = _ERROR_Z_SCORE * math.sqrt(baseline_error_count + leaf_count)
    is_no_worse = extra_leaf_count <= 0 and _sum_impurity(candidate) <= _sum_impurity(baseline)
    return baseline_bits - bits > min_bits or (is_no_worse and baseline_error_count - error_count > min_errors)


def _measure_fit(tree: Tree) -> tuple[float, float]:
    """Return the log loss in bits and the error count, summed over the training rows at a mean weight of 1."""
    row_count = tree.row_count.item(0)
    statistics = tree.class_statistics
    if not tree.class_count:  # under normal noise, less a constant
        return row_count / 2 * math.log2(max(_sum_impurity(tree), _MIN_IMPURITY)), 0
    frequencies = statistics.compute_frequencies()
    row_counts = row_count * tree.weight / tree.weight[0]
    entropies = statistics.reduce_entries(np.add, -frequencies * np.log2(frequencies))
    error_rates = 1 - statistics.reduce_entries(np.maximum, frequencies)
    is_leaf = tree.child_count == 0
    return math.fsum((row_counts * entropies)[is_leaf]), math.fsum((row_counts * error_rates)[is_leaf])
