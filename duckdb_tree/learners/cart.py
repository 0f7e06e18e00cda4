"""A single classification or regression tree (Breiman, Friedman, Olshen and Stone, 1984)."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import numpy as np

from duckdb_tree.errors import Argument, TreeError
from duckdb_tree.learners.base import DistributedLearner, RowSampler
from duckdb_tree.learners.lookahead.grower import LookaheadGrower
from duckdb_tree.learners.lookahead.rows import LookaheadRows
from duckdb_tree.learners.registry import GROWTH_OPTIONS
from duckdb_tree.model.model import Model
from duckdb_tree.model.tree import Tree
from duckdb_tree.options import Options
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.jit import Array
from duckdb_tree.training.dataset import BinnedDataset, DatasetMetadata
from duckdb_tree.training.growth.grower import Splitter, TreeGrower
from duckdb_tree.training.growth.histogram_splitter import HistogramSplitter
from duckdb_tree.training.growth.presorted_splitter import sort_presorted_features
from duckdb_tree.training.growth.routing import RowRouter
from duckdb_tree.training.growth.sampling import RowSample, assign_folds, find_selected_rows
from duckdb_tree.training.growth.sliq import SliqSplitter, get_class_list_bytes
from duckdb_tree.training.growth.small_table import grow_small_tree, is_small_table
from duckdb_tree.training.growth.sprint import SprintSplitter
from duckdb_tree.training.isotonic import constrain_model, name_directions
from duckdb_tree.training.model_builder import build_model
from duckdb_tree.training.observations.recount import count_source_rows, replace_row_counts
from duckdb_tree.training.pruning.cost_complexity import normalize_impurity
from duckdb_tree.training.pruning.pruner import prune_tree, select_complexity
from duckdb_tree.training.splitting.monotone import resolve_monotone
from duckdb_tree.training.splitting.types import SplitParameters

RECORDED_OPTIONS = (
    *(*GROWTH_OPTIONS, "max_bins", "weight", "class_weight", "smoothing", "monotone", "label"),
    "derived_features",
)
_INNER_FOLD_COUNT = 5  # of the cross-validation that selects a complexity
# The default smoothing. These were chosen by 4-fold cross-validation on the training rows of the benchmarks' 22 smaller
# public data sets, and on 29 small tables from R packages.
_REGRESSION_SMOOTHING = 32.0
_MIN_CLASS_SMOOTHING = 6.0
_MIN_EXPLAINED_FRACTION = 0.05


class CartSampler(RowSampler, Protocol):
    def query_shards(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Call a method of `CartTrainer` on every partition, and return the sum of the results."""


class CartLearner(DistributedLearner[CartSampler]):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        # Lookahead has exact thresholds wherever 'auto' has.
        self.algorithm = "auto" if options.requests_lookahead else options.algorithm
        self.needs_observations = options.get_pruning_method("pessimistic") != "none"

    def resolve_defaults(self, metadata: DatasetMetadata) -> Options:
        assert metadata.target
        method = self.options.get_pruning_method("pessimistic")
        # The mean of very few rows has a variance that pruning cannot remove.
        min_leaf_rows = 5 if metadata.target.is_regression and method != "none" else 1
        options = replace(self.options, prune=method, min_leaf_rows=self.options.min_leaf_rows or min_leaf_rows)
        return replace(options, algorithm="lookahead") if options.requests_lookahead else options

    def create_sampler(self, dataset: BinnedDataset, context: ExecutionContext) -> CartTrainer:
        return CartTrainer(dataset, self.resolve_defaults(dataset), context)

    def fit_model(self, dataset: BinnedDataset, context: ExecutionContext) -> Model:
        trainer = self.create_sampler(dataset, context)
        return CartLearner(trainer.resolve_complexity()).fit_from_sampler(trainer, dataset, context)

    def fit_from_sampler(self, sampler: CartSampler, metadata: DatasetMetadata, context: ExecutionContext) -> Model:
        options = self.resolve_defaults(metadata)
        tree = _grow_tree(sampler, create_grower(metadata, options, context), options)
        tree = prune_tree(tree, metadata, options)
        if metadata.row_count != metadata.source_row_count:
            tree = replace_row_counts(tree, sampler.query_shards(CartTrainer.count_source_rows, tree))
        tree = smooth_tree(tree, options, metadata.rows_per_observation)
        is_exact = all(binning.is_presorted or not binning.has_merged_values for binning in metadata.binnings)
        model = build_cart_model(tree, metadata, options, is_exact=is_exact)
        return constrain_model(model, name_directions(options, metadata))


def _grow_tree(
    sampler: CartSampler, grower: TreeGrower, options: Options, index: int = 0, total_count: int = 1
) -> Tree:
    """Return an unpruned tree. `index` and `total_count` only scale the progress."""
    if options.algorithm == "lookahead":
        query = partial(sampler.query_shards, CartTrainer.query_lookahead_rows)
        return LookaheadGrower(sampler, query, grower, options).grow_tree(index, total_count)
    root_sums = sampler.draw_samples([0])
    if options.algorithm == "auto" and isinstance(sampler, CartTrainer) and (tree := sampler.grow_if_small()):
        return tree
    return grower.grow_trees(sampler.prepare_splitter(), root_sums, index, total_count)[0]


def build_cart_model(tree: Tree, metadata: DatasetMetadata, options: Options, *, is_exact: bool, **parts: Any) -> Model:
    """`parts` are further arguments of `build_model`."""
    recorded = options.select_values(RECORDED_OPTIONS) | {"smoothing": tree.smoothing}
    extra_info = {"exact": is_exact}
    return build_model(kind="tree", metadata=metadata, nodes=tree, options=recorded, extra_info=extra_info, **parts)


def smooth_tree(tree: Tree, options: Options, rows_per_observation: float = 1.0) -> Tree:
    """Smoothing is measured in source rows, and its default in observations."""
    if options.smoothing is not None or options.prune == "none":
        return tree.apply_smoothing(options.smoothing or 0.0)
    if not tree.class_count:
        return tree.apply_smoothing(_REGRESSION_SMOOTHING * rows_per_observation)
    # The less of the impurity the splits remove, the larger the noise is relative to the steps between nodes.
    explained_fraction = 1 - math.fsum(normalize_impurity(tree)[tree.child_count == 0])
    smoothing = _MIN_CLASS_SMOOTHING / max(explained_fraction, _MIN_EXPLAINED_FRACTION) ** 1.5
    return tree.apply_smoothing(float(f"{smoothing:.2g}") * rows_per_observation)


def reject_local_tree_options(options: Options, subject: str) -> None:
    """Reject the options that only a single tree on one machine supports. `subject` starts the error message."""
    if options.algorithm in ("sliq", "sprint"):
        reason = t"{subject} does not support {Argument('algorithm', options.algorithm)}"
        hint = t"pass {Argument('algorithm', 'bitmap')} and, for finer thresholds, raise {Argument('max_bins')}"
        raise TreeError(reason, hint)
    if options.cross_validates_complexity:
        hint = t"pass {Argument('complexity')}, or omit {Argument('prune')}"
        raise TreeError(f"{subject} does not select a complexity by cross-validation", hint)


def create_grower(metadata: DatasetMetadata, options: Options, context: ExecutionContext) -> TreeGrower:
    assert metadata.target
    parameters = SplitParameters.from_options(metadata.target, options.criterion, options.min_leaf_rows or 1)
    directions = resolve_monotone(options, metadata)
    return TreeGrower(metadata, parameters, directions, options.max_depth, options.seed, context)


class CartTrainer:
    """Grows trees on subsets of one dataset, which it prepares and sorts once. A RowSampler.

    Growing a tree overwrites the sort keys, so they are copied for each tree if there will be several.
    """

    def __init__(self, dataset: BinnedDataset, options: Options, context: ExecutionContext) -> None:
        self._dataset = dataset
        self._options = options
        self._context = context
        self._grower = create_grower(dataset, options, context)
        is_presorted = len(dataset.presorted_values) > 0
        self._presorted_class = _choose_presorted_class(dataset, options, context) if is_presorted else None
        self._histogram_splitter = HistogramSplitter(dataset, context, by_level=is_presorted)
        self._sort_keys = sort_presorted_features(dataset, context)
        self._row_mask: Array | None = None  # the rows of the current tree, by default all
        self._lookahead_rows: LookaheadRows | None = None

    def prepare_splitter(self) -> Splitter:
        if not self._presorted_class:
            return self._histogram_splitter
        is_reused = self._options.cross_validates_complexity or self._options.requests_lookahead
        sort_keys = self._context.copy_array(self._sort_keys) if is_reused else self._sort_keys
        return self._presorted_class(self._histogram_splitter, sort_keys)

    def draw_samples(self, sample_ids: Sequence[int]) -> Array:
        """A single tree's sample is all selected rows."""
        if self._row_mask is None:
            sample = RowSample.from_all_rows(self._dataset, self._context)
        else:
            sample = RowSample.from_counts(self._dataset, [self._row_mask], self._context)
        self._histogram_splitter.reset_partition(sample.partition)
        return sample.root_sums

    def grow_if_small(self) -> Tree | None:
        """Grow the greedy tree of the current sample in one kernel, if that is faster."""
        is_small = is_small_table(self._dataset)
        return grow_small_tree(self._grower, self._histogram_splitter, self._sort_keys) if is_small else None

    def query_shards(self, method: Callable[..., Any], *arguments: Any) -> Any:
        return method(self, *arguments)

    def query_lookahead_rows(self, method: Callable[..., Array], *arguments: Any) -> Array:
        if not self._lookahead_rows:
            inputs = self._dataset, self._sort_keys, self._row_mask
            self._lookahead_rows = LookaheadRows(*inputs, self._options.seed, self._context)
        return method(self._lookahead_rows, *arguments)

    def count_source_rows(self, tree: Tree) -> Array:
        rows = RowSample.from_all_rows(self._dataset, self._context).partition
        leaves = RowRouter(self._dataset, self._context).find_leaves(tree, rows)
        return count_source_rows(tree, self._dataset, rows, leaves)

    def resolve_complexity(self) -> Options:
        """Return the options, with `complexity` cross-validated if they request that."""
        if not self._options.cross_validates_complexity:
            return self._options
        if self._dataset.row_count < 2 * _INNER_FOLD_COUNT:
            return replace(self._options, complexity=0.0)
        complexity = select_complexity(self._iter_inner_folds(), self._dataset)
        return replace(self._options, complexity=complexity)

    def _iter_inner_folds(self) -> Iterator[tuple[Tree, Array, Array]]:
        dataset = self._dataset
        context = self._context
        router = RowRouter(self._dataset, self._context)
        fold_by_row = assign_folds(dataset, _INNER_FOLD_COUNT, ~self._options.seed, context)
        for fold in range(_INNER_FOLD_COUNT):
            is_test_row, is_training_row = (context.allocate_array(dataset.row_count, np.bool_) for _ in range(2))
            np.logical_not(np.equal(fold_by_row, fold, out=is_test_row), out=is_training_row)
            tree = self._grow_tree(is_training_row, fold, _INNER_FOLD_COUNT + 1)
            test_rows = find_selected_rows(is_test_row, context)
            yield tree, test_rows, router.find_leaves(tree, test_rows)

    def _grow_tree(self, row_mask: Array, tree_index: int, total_tree_count: int) -> Tree:
        self._row_mask = row_mask
        tree = _grow_tree(self, self._grower, self._options, tree_index, total_tree_count)
        self._row_mask = self._lookahead_rows = None
        return tree


def _choose_presorted_class(
    dataset: BinnedDataset, options: Options, context: ExecutionContext
) -> type[SliqSplitter | SprintSplitter]:
    required_bytes = get_class_list_bytes(dataset)
    fits_in_memory = required_bytes <= context.allocator.random_access_budget
    if options.algorithm == "sliq" and not fits_in_memory:
        raise TreeError(
            t"SLIQ's class list needs {required_bytes / 1e6:,.0f} MB, over a quarter of {Argument('memory_limit')}",
            t"raise the limit, or use {Argument('algorithm', 'sprint')}",
        )
    return SliqSplitter if fits_in_memory and options.algorithm != "sprint" else SprintSplitter
