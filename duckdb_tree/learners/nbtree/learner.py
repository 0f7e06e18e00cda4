"""The NBTree learner."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, override

import numpy as np
import pyarrow as pa

from duckdb_tree.data.column_types import Column
from duckdb_tree.errors import Argument, TreeError
from duckdb_tree.learners.base import BatchLearner
from duckdb_tree.learners.nbtree.grower import NBTreeGrower
from duckdb_tree.learners.nbtree.leaves import fit_leaves
from duckdb_tree.learners.nbtree.training_data import NBTreeTrainingData
from duckdb_tree.learners.tempering import select_exponents
from duckdb_tree.model.model import Model
from duckdb_tree.model.output import create_tree_output
from duckdb_tree.model.tree import CATEGORICAL, LEAF, Tree
from duckdb_tree.runtime.arrays import create_list_array
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.jit import Array
from duckdb_tree.training.binning.feature_binning import FeatureBinning
from duckdb_tree.training.dataset import BinnedDataset
from duckdb_tree.training.growth.tree_builder import compute_split_arrays, compute_value_arrays
from duckdb_tree.training.model_builder import build_model
from duckdb_tree.training.observations.recount import count_source_rows, replace_row_counts

_GROWTH_OPTIONS = ("max_depth", "utility", "folds", "min_error_cut", "min_split_rows", "seed")
_RECORDED_OPTIONS = (*_GROWTH_OPTIONS, "max_bins", "weight", "class_weight")
_DEFAULT_SMOOTHING = 32.0
_POOLED_ROW_COUNT = 200  # the weight of the whole tree in each leaf's exponent


class NBTreeLearner(BatchLearner):
    @override
    def validate_target(self, target: Column) -> None:
        if not target.is_categorical:
            raise TreeError(
                f"naive Bayes predicts classes, but the {target.sql_type} target {target.name!r} implies regression",
                t"use train_tree or train_forest, or pass {Argument('task', 'classification')} for class labels",
            )

    @override
    def fit_model(self, dataset: BinnedDataset, context: ExecutionContext) -> Model:
        assert dataset.target
        data = NBTreeTrainingData.from_dataset(dataset, self.options, context)
        grower = NBTreeGrower(data, self.options, context)
        nodes, splits = grower.grow_tree()
        leaves = (splits["kind"] == LEAF).nonzero()[0]
        batches = grower.iter_candidates(nodes.take(leaves), use_quartiles=False)
        naive_bayes, losses, *leaf_statistics = fit_leaves(leaves, batches, data, dataset.binnings, context)
        node_sums, class_counts = (_sum_over_subtrees(nodes, leaves, statistics) for statistics in leaf_statistics)
        arrays = _compute_structure_arrays(nodes, splits, dataset.binnings)
        tree = Tree(**arrays, **compute_value_arrays(dataset.target, node_sums, class_counts, is_entropy=True))
        if len(dataset.source_row_counts):
            tree = _recount_rows(tree, dataset, nodes, data.partition, context)
        smoothing = self.options.smoothing
        if smoothing is None:
            smoothing = _DEFAULT_SMOOTHING * dataset.rows_per_observation if self.options.max_depth else 0.0
        if smoothing:
            tree = tree.apply_smoothing(smoothing)
            exponents = select_exponents(losses, _POOLED_ROW_COUNT / dataset.row_count)
            naive_bayes = naive_bayes.temper_likelihoods(exponents)
            naive_bayes = replace(naive_bayes, log_priors=np.log(tree.take_outputs(leaves)))
        options = self.options.select_values(_RECORDED_OPTIONS) | {"smoothing": smoothing}
        output = create_tree_output(naive_bayes)
        return build_model(kind="nbtree", metadata=dataset, nodes=tree, options=options, output=output)


def _recount_rows(
    tree: Tree, dataset: BinnedDataset, nodes: Array, partition: Array, context: ExecutionContext
) -> Tree:
    leaf_by_position = context.allocate_array(len(partition), np.uint32)
    for leaf in (tree.child_count == 0).nonzero()[0].tolist():
        start = nodes["start"][leaf]
        leaf_by_position[start : start + nodes["row_count"][leaf]] = leaf
    return replace_row_counts(tree, count_source_rows(tree, dataset, partition, leaf_by_position))


def _sum_over_subtrees(nodes: Array, leaves: Array, leaf_values: Array) -> Array:
    """Sum the rows of `leaf_values` under each node. Prefix sums suffice: its leaves are adjacent in the partition."""
    starts = nodes["start"]
    leaf_order = nodes["start"][leaves].argsort()
    prefix_sums = np.concatenate([np.zeros_like(leaf_values[:1]), leaf_values[leaf_order].cumsum(axis=0)])
    first_leaves, stop_leaves = starts[leaves][leaf_order].searchsorted([starts, starts + nodes["row_count"]])
    return prefix_sums[stop_leaves] - prefix_sums[first_leaves]


def _compute_structure_arrays(nodes: Array, splits: Array, binnings: Sequence[FeatureBinning]) -> dict[str, Any]:
    """Return the fields of Tree that describe its structure, splits and branches."""
    parent = nodes["parent"].astype(np.int32)
    arrays = compute_split_arrays(splits, parent, binnings)
    children = ((parent >= 0) & (splits["kind"][parent] == CATEGORICAL)).nonzero()[0]
    category_counts = np.array([len(binning.categories) for binning in binnings])[splits["feature"][parent[children]]]
    is_category = nodes["key"][children] < category_counts
    is_last = nodes["is_last"][children] > 0

    # Missing values go to the last child unless they have their own.
    missing_children = children[~is_category & ~is_last]
    arrays["takes_missing"][children] = is_last & ~np.isin(parent[children], parent[missing_children])
    arrays["takes_missing"][missing_children] = True

    # The child of the infrequent categories has a NULL list, and that of missing values an empty one.
    list_lengths = np.full(len(nodes), -1)
    list_lengths[children] = np.where(nodes["has_infrequent"][children], -1, is_category)
    categories = create_list_array(pa.array(nodes["key"][list_lengths > 0], pa.int32()), list_lengths)
    return arrays | {"parent": parent, "depth": nodes["depth"].astype(np.int32), "categories": categories}
