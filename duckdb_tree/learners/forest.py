"""A random forest (Breiman, 2001): trees on bootstrap samples of one dataset, with features sampled at each node."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from duckdb_tree.errors import Argument, TreeError
from duckdb_tree.learners.base import DistributedLearner, RowSampler
from duckdb_tree.learners.calibration.held_out import HeldOutRows, choose_sample_size, list_sample_features
from duckdb_tree.learners.calibration.intervals import calibrate_intervals, widen_later_intervals
from duckdb_tree.learners.calibration.latest_period import LatestPeriod
from duckdb_tree.learners.cart import RECORDED_OPTIONS, create_grower, reject_local_tree_options
from duckdb_tree.learners.child_context import ChildContext
from duckdb_tree.learners.out_of_bag import SMOOTHING_GRID, OutOfBagEvaluator, compute_oob_score
from duckdb_tree.limits import MAX_TREES
from duckdb_tree.model.calibration import CALIBRATION_KEY, IntervalCalibration
from duckdb_tree.model.model import Model
from duckdb_tree.model.tree import Tree, concatenate_trees
from duckdb_tree.options import Options
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.jit import Array
from duckdb_tree.training.dataset import BinnedDataset, DatasetMetadata
from duckdb_tree.training.growth.histogram_splitter import HistogramSplitter
from duckdb_tree.training.growth.sampling import RowSample, compute_row_seeds, draw_bootstrap_counts
from duckdb_tree.training.isotonic import constrain_model, name_directions
from duckdb_tree.training.model_builder import build_model
from duckdb_tree.training.objective.influence import InfluenceLimits
from duckdb_tree.training.pruning.pruner import prune_tree
from duckdb_tree.training.splitting.monotone import resolve_monotone

_ROWS_PER_BATCH = 1 << 20  # small trees grow in batches, which share the Python overhead of each level

_MIN_DEFAULT_TREE_COUNT = 20
# The default leaf size is the least that keeps the forest within _NODE_BUDGET. The pilot trees then measure the noise,
# as their best out-of-bag smoothing, and the leaf size is raised in proportion to it.
_NODE_BUDGET = 3_000_000
_PILOT_TREE_COUNT = 16
_SMOOTHING_PER_LEAF_ROW = 16
_MAX_NOISE_LEAF_ROWS = 32
_MIN_LEAF_COUNT = 100
_SMOOTHING_ROW_COUNT = 20_000  # the size of the sample on which a smoothing is selected

# A smaller forest of the rows before the latest period shows how much wider the intervals of later rows must be.
_TREES_PER_EARLY_TREE = 8
_MIN_EARLY_TREES = 2
_FIRST_EARLY_SAMPLE_ID = 1 << 40


class BootstrapSampler(RowSampler, Protocol):
    def store_oob_trees(self, first_tree: int, sample_ids: Sequence[int], trees: Tree) -> None:
        """Call `OutOfBagEvaluator.store_trees`."""

    def sum_oob_results[Sums](self, method: Callable[..., Sums], *arguments: Any) -> Sums:
        """Return the sum of a method's results over all partitions of the dataset."""


class ForestLearner(DistributedLearner[BootstrapSampler]):
    needs_row_hashes = True

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        reject_local_tree_options(options, "a forest")
        if options.algorithm == "lookahead":
            raise TreeError(
                t"a forest does not support {Argument('algorithm', 'lookahead')}", "omit it, or use train_tree"
            )

    def resolve_defaults(self, metadata: DatasetMetadata) -> Options:
        assert metadata.target
        options = self.options
        feature_count = len(metadata.binnings)
        default_count = math.ceil(feature_count / 2 if metadata.target.is_regression else math.sqrt(feature_count))
        if "trees" not in options.explicit_names:
            options = replace(options, trees=min(max(metadata.row_count, _MIN_DEFAULT_TREE_COUNT), options.trees))
        return replace(
            options,
            algorithm=self.algorithm,
            prune=options.get_pruning_method("none"),
            features_per_split=max(1, min(options.features_per_split or default_count, feature_count)),
        )

    def create_sampler(self, dataset: BinnedDataset, context: ExecutionContext) -> BootstrapSampler:
        return LocalBootstrapSampler(dataset, self.resolve_defaults(dataset), context)

    def fit_from_sampler(
        self, sampler: BootstrapSampler, metadata: DatasetMetadata, context: ExecutionContext
    ) -> Model:
        trainer = _ForestTrainer(sampler, metadata, self.resolve_defaults(metadata), context)
        if trainer.options.min_leaf_rows is None:
            trainer.select_leaf_size()
        trainer.grow_trees(trainer.options.trees)
        smoothing = trainer.select_smoothing() if self.options.smoothing is None else self.options.smoothing
        sample_fraction = choose_sample_size(metadata.binnings) / metadata.row_count
        sums = sampler.sum_oob_results(OutOfBagEvaluator.compute_score_sums, smoothing, sample_fraction)
        extra_info = {"out_of_bag": compute_oob_score(metadata, sums)}
        if any(map(len, sums.held_out)):
            calibration = trainer.calibrate_intervals(functools.reduce(operator.add, sums.held_out), smoothing)
            extra_info[CALIBRATION_KEY] = calibration.format_info()
        options = replace(trainer.options, smoothing=smoothing)
        batches = trainer.batches
        sampler.store_oob_trees(0, [0], batches[0].split_trees()[0])  # releases the others
        nodes = concatenate_trees([batches.pop(0).apply_smoothing(smoothing) for _ in range(len(batches))])
        recorded = options.select_values((*RECORDED_OPTIONS, "trees", "features_per_split"))
        model = build_model(kind="forest", metadata=metadata, nodes=nodes, options=recorded, extra_info=extra_info)
        return constrain_model(model, name_directions(options, metadata))


class _ForestTrainer:
    """Grows a forest in steps. Its first trees also serve to select the leaf size."""

    def __init__(
        self, sampler: BootstrapSampler, metadata: DatasetMetadata, options: Options, context: ExecutionContext
    ) -> None:
        self._sampler = sampler
        self._metadata = metadata
        self.options = options
        self._context = context
        self.batches: list[Tree] = []  # each holds several unsmoothed trees
        self._tree_count = 0

    def grow_trees(self, tree_count: int, first_sample_id: int = 0) -> None:
        """Add trees until there are `tree_count`."""
        sampler = self._sampler
        metadata = self._metadata
        options = self.options
        context = self._context
        assert metadata.target
        grower = create_grower(metadata, options, context)
        rows_per_batch = int(min(context.allocator.random_access_budget / 64, _ROWS_PER_BATCH))
        tree_size = metadata.row_count * max(metadata.target.target_count // 32, 1)  # a node has a sum for each class
        batch_size = max(min(rows_per_batch // tree_size, 64), context.thread_count)
        for first_tree in range(self._tree_count, tree_count, batch_size):
            sample_ids = first_sample_id + np.arange(first_tree, min(first_tree + batch_size, tree_count))
            root_sums = sampler.draw_samples(sample_ids.tolist())
            while not root_sums[:, -1].all():  # a tiny dataset can have empty samples
                sample_ids[root_sums[:, -1] == 0] += MAX_TREES
                root_sums = sampler.draw_samples(sample_ids.tolist())
            trees = grower.grow_trees(sampler.prepare_splitter(), root_sums, first_tree, options.trees)
            self.batches.append(concatenate_trees([prune_tree(tree, metadata, options) for tree in trees]))
            sampler.store_oob_trees(first_tree, sample_ids.tolist(), self.batches[-1])
        self._tree_count = tree_count

    def select_leaf_size(self) -> None:
        """Select the least `min_leaf_rows` that fits the node budget, and raise it if the target is noisy."""
        row_count = self._metadata.row_count
        tree_budget = _NODE_BUDGET / self.options.trees
        # A tree has under 2 nodes for each distinct row, and a bootstrap sample has 63% of them.
        leaf_rows = 1
        self._restart_forest(leaf_rows)
        while min(1.27, 2 / leaf_rows) * row_count > tree_budget:
            self.grow_trees(1)
            excess = self.batches[0].node_count / tree_budget
            if excess <= 1:
                break
            # The node count falls no faster than in inverse proportion to the leaf size, so this does not overshoot.
            leaf_rows = math.ceil(leaf_rows * max(excess, 1.1))
            self._restart_forest(leaf_rows)
        max_rows = min(_MAX_NOISE_LEAF_ROWS, row_count // _MIN_LEAF_COUNT)
        if self.options.trees >= _PILOT_TREE_COUNT and max_rows >= 2 * leaf_rows:
            # Splits of nodes that are far smaller than the best smoothing would have little effect on a prediction.
            self.grow_trees(_PILOT_TREE_COUNT)
            noise_rows = min(int(self.select_smoothing() / _SMOOTHING_PER_LEAF_ROW), max_rows)
            if noise_rows >= 2 * leaf_rows:
                self._restart_forest(noise_rows)

    def select_smoothing(self) -> float:
        """Return the value with the least OOB loss. A few rows give no evidence for a large one."""
        row_count = self._metadata.row_count
        row_fraction = min(_SMOOTHING_ROW_COUNT / row_count, 1.0)
        assert self._metadata.target
        extremes = self._sampler.sum_oob_results(OutOfBagEvaluator.find_extremes)
        limits = InfluenceLimits.from_extremes(extremes, self._metadata.target, row_count)
        losses = self._sampler.sum_oob_results(OutOfBagEvaluator.compute_smoothing_losses, row_fraction, limits)
        return float(SMOOTHING_GRID[losses[row_count >= SMOOTHING_GRID].argmin()])

    def calibrate_intervals(self, oob_rows: HeldOutRows, smoothing: float) -> IntervalCalibration:
        """This may replace the sampler's stored trees."""
        metadata = self._metadata
        features = list_sample_features(metadata)
        calibration = calibrate_intervals(oob_rows, features, "identity", self._context)
        period = LatestPeriod.from_metadata(metadata, self.options)
        if not period:
            return calibration
        context = ChildContext(self._context, self._context.thread_count)
        early_tree_count = max(self.options.trees // _TREES_PER_EARLY_TREE, _MIN_EARLY_TREES)
        trainer = _ForestTrainer(self._sampler, metadata, replace(self.options, trees=early_tree_count), context)
        trainer.grow_trees(early_tree_count, _FIRST_EARLY_SAMPLE_ID)
        fraction = choose_sample_size(features) / metadata.row_count
        rows = self._sampler.sum_oob_results(OutOfBagEvaluator.predict_latest_rows, period, smoothing, fraction)
        return widen_later_intervals(calibration, rows, features, period.feature)

    def _restart_forest(self, min_leaf_rows: int) -> None:
        self.options = replace(self.options, min_leaf_rows=min_leaf_rows)
        self.batches = []
        self._tree_count = 0


class LocalBootstrapSampler:
    def __init__(self, dataset: BinnedDataset, options: Options, context: ExecutionContext) -> None:
        self._dataset = dataset
        self._options = options
        self._context = context
        self._splitter = HistogramSplitter(
            dataset, context, features_per_split=options.features_per_split, has_repeated_rows=True
        )
        self._row_seeds = compute_row_seeds(dataset, options.seed, context)
        self._oob_evaluator = OutOfBagEvaluator(dataset, self._row_seeds, resolve_monotone(options, dataset), context)
        self._cost_per_tree = 5 * dataset.row_count

    def draw_samples(self, sample_ids: Sequence[int]) -> Array:
        def draw_counts(sample_id: int) -> Array:
            counts = draw_bootstrap_counts(self._row_seeds, sample_id, self._context)
            if sample_id >= _FIRST_EARLY_SAMPLE_ID:
                period = LatestPeriod.from_metadata(self._dataset, self._options)
                assert period
                counts[period.select_rows(self._dataset)] = 0
            return counts

        row_counts = self._context.parallel_map(draw_counts, sample_ids, self._cost_per_tree * len(sample_ids))
        sample = RowSample.from_counts(self._dataset, row_counts, self._context)
        self._splitter.reset_partition(sample.partition)
        return sample.root_sums

    def prepare_splitter(self) -> HistogramSplitter:
        return self._splitter

    def store_oob_trees(self, first_tree: int, sample_ids: Sequence[int], trees: Tree) -> None:
        self._oob_evaluator.store_trees(first_tree, sample_ids, trees)

    def sum_oob_results[Sums](self, method: Callable[..., Sums], *arguments: Any) -> Sums:
        return method(self._oob_evaluator, *arguments)
