"""The isolation forest's learner, and the values of its leaves."""

from dataclasses import replace

import numpy as np

from duckdb_tree.data.column_types import Column
from duckdb_tree.learners.base import BatchLearner
from duckdb_tree.learners.isolation.grower import GrownTree, TreePlan, grow_tree
from duckdb_tree.learners.isolation.rows import TrainingRows, decode_rows
from duckdb_tree.learners.isolation.tails import TailSplit, plan_tail_splits
from duckdb_tree.limits import MAX_DEPTH
from duckdb_tree.model.boosting import create_boosted_tree
from duckdb_tree.model.model import Model
from duckdb_tree.model.raw_scores import AnomalyScores
from duckdb_tree.model.tree import LEAF, Tree
from duckdb_tree.options import Options
from duckdb_tree.runtime.arrays import concatenate_records
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.jit import Array
from duckdb_tree.training.binning.column_checks import IDENTIFIER_REASON, MIN_IDENTIFIER_COUNT, has_identifier_name
from duckdb_tree.training.binning.feature_binning import FeatureBinning
from duckdb_tree.training.dataset import BinnedDataset
from duckdb_tree.training.growth.tree_builder import arrange_nodes
from duckdb_tree.training.model_builder import build_model
from duckdb_tree.training.objective.target import Target

_SCORE_COLUMN = Column("anomaly_score", "DOUBLE")
_MIN_SOURCE_SAMPLE_ROWS = 1 << 15
# In a small sample, anomalies rarely mask each other. An empty region, however, only shows in a large one.
_DEPENDENCE_SAMPLE_FACTOR = 8
_MAX_BODY_DEPTH = 10
_MIN_DEPENDENCE_SPLIT_ROWS = 16
_MIN_COARSE_SAMPLE_ROWS = 64  # from this size on, an isolation tree leaves up to 3 rows together
_MAX_BINS = 64  # for dependence trees; the other splits read the values
# The log odds for each unit of evidence. An isolation forest alone then has about the scale of the published score.
_ISOLATION_WEIGHT = 2.0
_DEPENDENCE_WEIGHT = 1.5
_TAIL_WEIGHT = 0.7


class IsolationForestLearner(BatchLearner):
    algorithm = "sliq"  # which keeps the values that bins merge
    needs_observations = False  # a row's copies make it common

    def __init__(self, options: Options) -> None:
        super().__init__(replace(options, max_bins=_MAX_BINS))
        self.max_source_rows = max(_DEPENDENCE_SAMPLE_FACTOR * options.sample_rows, _MIN_SOURCE_SAMPLE_ROWS)

    def fit_model(self, dataset: BinnedDataset, context: ExecutionContext) -> Model:
        assert self.max_source_rows
        keys = {binning.column.name: IDENTIFIER_REASON for binning in dataset.binnings if self._is_key(binning)}
        indices = [index for index, binning in enumerate(dataset.binnings) if binning.column.name not in keys]
        binnings = [dataset.binnings[index] for index in indices]
        data = decode_rows(dataset, indices, self.max_source_rows)
        metadata = replace(
            dataset, binnings=binnings, target=Target(_SCORE_COLUMN, []), skipped_columns=dataset.skipped_columns | keys
        )
        return build_model(
            kind="isolation_forest",
            metadata=metadata,
            nodes=self._grow_forest(data, binnings, context),
            options=self.options.select_values(["trees", "sample_rows", "seed"]),
            output=AnomalyScores(link="logit", baseline=(0.0,)),
        )

    def _is_key(self, binning: FeatureBinning) -> bool:
        """The magnitude of a key such as customer_id means nothing, and every new one would be out of range."""
        is_named_key = has_identifier_name(binning.column) and binning.column.is_integer
        return self.options.features is None and is_named_key and len(binning.min_values) >= MIN_IDENTIFIER_COUNT

    def _grow_forest(self, data: TrainingRows, binnings: list[FeatureBinning], context: ExecutionContext) -> Tree:
        tree_count = self.options.trees
        row_count = data.values.shape[1]
        plans = _plan_trees(self.options.sample_rows, row_count)
        dependence_count = tree_count // 2
        seeds = np.random.SeedSequence(self.options.seed).generate_state(tree_count, np.uint64).view(np.int64).tolist()

        def build_tree(index: int) -> tuple[GrownTree, Array]:
            plan = plans[index % 2]
            # Each feature's tails are in one tree, so that those of several features add up.
            tail_splits = [
                (feature, split)
                for feature in range(index, len(binnings), tree_count)
                for split in plan_tail_splits(binnings[feature], data.values[feature])
            ][: MAX_DEPTH - plan.max_depth]
            tree = grow_tree(data, tail_splits, plan, seeds[index])
            if plan.is_dependence:
                values = _compute_deficits(tree.nodes) * (_DEPENDENCE_WEIGHT / dependence_count)
            else:
                values = _compute_isolation(tree.nodes) * (_ISOLATION_WEIGHT / (tree_count - dependence_count))
            _set_tail_values(tree, [split for _, split in tail_splits], row_count, values)
            context.progress += 1 / tree_count
            return tree, values

        results = context.parallel_map(build_tree, range(tree_count), 100 * plans[1].sample_size * tree_count)
        return _join_trees([tree for tree, _ in results], np.concatenate([values for _, values in results]), binnings)


def _plan_trees(sample_rows: int, row_count: int) -> tuple[TreePlan, TreePlan]:
    """Return the plans of an isolation tree and of a dependence tree. Deeper nodes would only rank normal rows."""
    isolation_size = min(sample_rows, row_count)
    dependence_size = min(_DEPENDENCE_SAMPLE_FACTOR * sample_rows, row_count)
    isolation_depth = min((isolation_size - 1).bit_length(), _MAX_BODY_DEPTH)
    isolation_split_rows = 2 if isolation_size < _MIN_COARSE_SAMPLE_ROWS else 4
    return (
        TreePlan(False, isolation_size, isolation_depth, isolation_split_rows),
        TreePlan(True, dependence_size, _MAX_BODY_DEPTH, _MIN_DEPENDENCE_SPLIT_ROWS),
    )


def _compute_mean_path_length(row_counts: Array) -> Array:
    """Return c(n) = 2 H(n - 1) - 2 (n - 1) / n, the mean depth at which random splits isolate one of n rows."""
    row_counts = np.maximum(row_counts, 1)
    harmonic_numbers = np.append(0, (1 / np.arange(1, row_counts.max())).cumsum())
    return 2 * harmonic_numbers[row_counts - 1] - 2 * (row_counts - 1) / row_counts


def _compute_isolation(nodes: Array) -> Array:
    """Return the fraction by which each node's path is shorter than the mean path."""
    remaining_lengths = _compute_mean_path_length(nodes["row_count"])
    mean_length = remaining_lengths[0]
    return (mean_length - nodes["depth"] - remaining_lengths) / max(mean_length, 1)


def _compute_deficits(nodes: Array) -> Array:
    """Return the log of each node's expected rows over its observed ones, or 0 if it has no fewer than expected.

    A surplus is no evidence of a normal row, since a cluster of anomalies has one too.
    """
    return np.maximum(np.log((nodes["expected_count"] + 1) / (nodes["row_count"] + 1)), 0)


def _set_tail_values(tree: GrownTree, tail_splits: list[TailSplit], row_count: int, values: Array) -> None:
    """A row in a tail gets more than it could from any leaf of the tree's body."""
    is_body_leaf = (tree.nodes["depth"] >= 0) & (tree.splits["kind"] == LEAF)
    surprises = np.array([split.compute_surprise(row_count) for split in tail_splits])
    values[tree.tail_leaves] = values[is_body_leaf].max() + _TAIL_WEIGHT * surprises


def _join_trees(trees: list[GrownTree], values: Array, binnings: list[FeatureBinning]) -> Tree:
    node_offset = 0
    category_offset = 0
    for tree in trees:
        tree.nodes["parent"][1:] += node_offset
        tree.splits["category_offset"] += category_offset
        node_offset += len(tree.nodes)
        category_offset += len(tree.left_categories)
    nodes = concatenate_records([tree.nodes for tree in trees])
    splits = concatenate_records([tree.splits for tree in trees])
    left_categories = np.concatenate([tree.left_categories for tree in trees])
    presorted_binnings = [replace(binning, is_presorted=True) for binning in binnings]  # the splits hold values
    order, split_arrays = arrange_nodes(nodes["parent"], splits, left_categories, presorted_binnings)
    row_counts = nodes["row_count"][order]
    return create_boosted_tree(value=values[order], weight=row_counts, row_count=row_counts, **split_arrays)
