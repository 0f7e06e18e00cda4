"""The split search over binned features, from a node's histogram if it has one and otherwise from its rows."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from duckdb_tree.model.tree import LEAF
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.hashing import combine_hash, reduce_to_range
from duckdb_tree.runtime.jit import Array, Record, jit_holding_gil, jit_inline, jit_kernel
from duckdb_tree.runtime.numba_internals import BoundKernel, bind_kernel
from duckdb_tree.runtime.scratch import ScratchPool
from duckdb_tree.training.growth.grower import NODE_DTYPE, NodeBatch
from duckdb_tree.training.histogram.feature_sums import (
    accumulate_blocks,
    accumulate_columns,
    accumulate_sparse_histogram,
    find_nonempty_bins,
)
from duckdb_tree.training.histogram.many_classes import SortedRowsScratch, accumulate_best_bins, has_many_classes
from duckdb_tree.training.histogram.row_major import RowMajorBins
from duckdb_tree.training.splitting.bin_blocks import can_reach_gain, count_blocks, sum_blocks
from duckdb_tree.training.splitting.gain import create_search_node
from duckdb_tree.training.splitting.monotone import constrain_node, create_order_constraint, get_direction
from duckdb_tree.training.splitting.search import search_feature
from duckdb_tree.training.splitting.types import (
    FEATURE_LAYOUT_DTYPE,
    BestSplit,
    FeatureHistogram,
    SearchNode,
    SplitBatch,
    SplitParameters,
    SplitScratch,
    StatisticsLayout,
    count_global_bins,
    count_value_bins,
)

# Called with (batch, node_indices, histogram_count, histogram_indices), it returns writable int64 histograms, at least
# `histogram_count` of them, of which the one at `histogram_indices[i]` is filled for the node `node_indices[i]`.
type HistogramSource = Callable[[NodeBatch, Array, int, Array], Array]

SPARSE_ROW_COST = 3  # of one row and feature in a sparse histogram, where zeroing and scanning a dense cell costs 1
BOUNDED_ROW_COST = 1.7  # the same where bounds skip most features
_NODE_COST = 64  # the fixed cost of searching one feature of a node

# A node's histogram index, or -1. The larger of two siblings also has its parent's, from which it subtracts the other.
_PLAN_DTYPE = np.dtype([("histogram_index", np.int64), ("parent_index", np.int64), ("estimated_cost", np.int64)])
_NO_HISTOGRAMS = np.empty((0, 0, 0), np.int64)
_NO_ROWS = np.empty(0, np.uint32)


class LocalRows(NamedTuple):
    """Rows in this process, so that small nodes need no histogram of all features."""

    row_major: RowMajorBins
    min_histogram_rows: int  # siblings get histograms of all features if a splittable one has this many rows
    min_dense_rows: int  # any other node with this many rows sums all of its sampled features in one scan


class _SearchSettings(NamedTuple):
    feature_layout: Array
    layout: StatisticsLayout
    features_per_split: int
    local_rows: LocalRows


class _SearchInputs(NamedTuple):
    parameters: SplitParameters
    directions: Array
    nodes: Array  # NODE_DTYPE
    sums: Array
    plans: Array  # _PLAN_DTYPE
    histograms: Array
    parent_histograms: Array
    partition: Array


class _NodeData(NamedTuple):
    """What the search of one node reads."""

    row_major: RowMajorBins
    rows: Array
    histogram: Array
    is_scratch: bool  # whether `histogram` is `_SearchScratch.zeroed_histogram`, which must be left zeroed


class _SearchScratch(NamedTuple):
    """Per-thread buffers."""

    split_scratch: SplitScratch
    zeroed_histogram: Array  # of one feature or of all
    features: Array  # in the order in which a node evaluates them
    columns: Array  # the sampled features' columns in RowMajorBins
    sorted_rows: SortedRowsScratch

    @classmethod
    def allocate_buffers(
        cls, feature_layout: Array, layout: StatisticsLayout, for_all_features: bool
    ) -> _SearchScratch:
        max_bin_count = int(feature_layout["bin_count"].max(initial=1))
        # Bounds skip more features once a good split is known, so the costliest features come last.
        features = feature_layout["category_count"].argsort(kind="stable")
        shape = layout.stored_count, count_global_bins(feature_layout) if for_all_features else max_bin_count
        split_scratch = SplitScratch.allocate_buffers(layout, max_bin_count)
        sorted_rows = SortedRowsScratch.allocate_buffers(layout, max_bin_count)
        return cls(split_scratch, np.zeros(shape, np.int64), features, features.astype(np.uint32), sorted_rows)


class HistogramSearch:
    """Without `local_rows`, as on a cluster's driver, every splittable node gets a histogram."""

    def __init__(
        self,
        feature_layout: Array,
        layout: StatisticsLayout,
        features_per_split: int,
        context: ExecutionContext,
        local_rows: LocalRows | None = None,
    ) -> None:
        self._context = context
        self._has_rows = bool(local_rows)
        self._has_bins = feature_layout["bin_count"].any()
        local_rows = local_rows or LocalRows(RowMajorBins.create_empty(len(feature_layout)), 0, 0)
        self._settings = _SearchSettings(feature_layout, layout, features_per_split, local_rows)
        for_all_features = local_rows.min_dense_rows < local_rows.min_histogram_rows
        self._scratch_pool = ScratchPool(
            partial(_SearchScratch.allocate_buffers, feature_layout, layout, for_all_features)
        )

    def find_splits(
        self, batch: NodeBatch, splits: SplitBatch, histogram_source: HistogramSource, partition: Array = _NO_ROWS
    ) -> None:
        """Implement `Splitter.find_splits`. `partition` is required with `local_rows`."""
        if not self._has_bins:
            return
        settings = self._settings
        nodes = batch.nodes
        plans = np.empty(len(nodes), _PLAN_DTYPE)
        built_nodes = np.empty(len(nodes), np.int64)
        parent_histograms, parent_plans = batch.parent_histograms or (_NO_HISTOGRAMS, plans)
        min_rows = settings.local_rows.min_histogram_rows
        histograms = _NO_HISTOGRAMS
        if built_count := _plan_histograms(nodes, batch.sibling_count, parent_plans, min_rows, plans, built_nodes):
            built_nodes = built_nodes[:built_count]
            histogram_count = batch.sibling_count * built_count
            histograms = histogram_source(batch, built_nodes, histogram_count, plans["histogram_index"][built_nodes])
        batch.histograms = histograms, plans
        inputs = _SearchInputs(
            batch.parameters, batch.directions, nodes, batch.sums, plans, histograms, parent_histograms, partition
        )

        def search_range(start: int, stop: int) -> None:
            with self._scratch_pool.borrow_item() as scratch:
                _search_nodes(start, stop, inputs, settings, scratch, splits)

        if self._has_rows:
            self._context.parallel_map_weighted(search_range, plans["estimated_cost"] * settings.features_per_split)
        else:
            self._context.parallel_map_ranges(search_range, len(nodes), 2 * histograms.size)

    def bind_search(self, batch: NodeBatch, splits: SplitBatch, partition: Array) -> BoundKernel:
        """Return a search of a range of nodes from their rows, for one thread. Without bins, its address is 0."""
        plan_count = len(batch.nodes) if self._has_bins else 0
        plans = np.full(plan_count, -1, _PLAN_DTYPE)  # no node has a histogram
        histograms = _NO_HISTOGRAMS
        inputs = _SearchInputs(
            batch.parameters, batch.directions, batch.nodes, batch.sums, plans, histograms, histograms, partition
        )
        with self._scratch_pool.borrow_item() as scratch:
            arguments = inputs, self._settings, scratch, splits
        return bind_kernel(_search_nodes, *arguments) if self._has_bins else BoundKernel(0, arguments)


def search_empty_node() -> None:
    """Compile the search, the largest kernel, without the kernels that build a dataset."""
    sums = np.zeros((1, 3), np.int64)
    layout = StatisticsLayout(2, 2, 2, 2, is_regression=False)
    search = HistogramSearch(np.ones(1, FEATURE_LAYOUT_DTYPE), layout, 1, ExecutionContext())
    batch = NodeBatch(SplitParameters(), np.empty(0, np.int8), 0, np.zeros(1, NODE_DTYPE), sums)
    search.find_splits(batch, SplitBatch.allocate_buffers(sums, 0), lambda *_: _NO_HISTOGRAMS)


@jit_holding_gil
def _plan_histograms(
    nodes: Array, sibling_count: int, parent_plans: Array, min_rows: int, plans: Array, built_nodes: Array
) -> int:
    """Fill `plans`, with costs per feature. List the smaller siblings in `built_nodes`, and return their count."""
    built_count = 0
    for first in range(0, len(nodes), sibling_count):
        last = first + sibling_count - 1
        smaller = last if nodes[last].row_count < nodes[first].row_count else first
        has_histogram = False
        for index in range(first, last + 1):
            if nodes[index].is_splittable and nodes[index].row_count >= min_rows:
                has_histogram = True
        for index in range(first, last + 1):
            node = nodes[index]
            plan = plans[index]
            plan.histogram_index = -1
            plan.parent_index = -1
            plan.estimated_cost = 0
            if has_histogram:
                plan.histogram_index = sibling_count * built_count
                if index != smaller:
                    plan.histogram_index += 1
                    plan.parent_index = parent_plans[node.parent].histogram_index
            if node.is_splittable:
                plan.estimated_cost = _NODE_COST + SPARSE_ROW_COST * min(node.row_count, min_rows)
        if has_histogram:
            built_nodes[built_count] = smaller
            built_count += 1
    return built_count


@jit_kernel
def _search_nodes(
    start: int, stop: int, inputs: _SearchInputs, settings: _SearchSettings, scratch: _SearchScratch, splits: SplitBatch
) -> None:
    for index in range(start, stop):
        if inputs.nodes[index].is_splittable:
            best = BestSplit(splits.best_splits[index], splits.left_sums[index], splits.left_categories)
            _search_node(index, inputs, settings, scratch, best)


@jit_inline
def _search_node(
    index: int, inputs: _SearchInputs, settings: _SearchSettings, scratch: _SearchScratch, best: BestSplit
) -> None:
    """Evaluate `features_per_split` random features, and then further ones until one can split the node."""
    node = inputs.nodes[index]
    plan = inputs.plans[index]
    row_major = settings.local_rows.row_major
    sample_size = settings.features_per_split
    feature_count = len(settings.feature_layout)
    features = scratch.features
    buffer = scratch.split_scratch.active_statistics
    search_node = create_search_node(inputs.sums[index], settings.layout, inputs.parameters, buffer)
    rows = inputs.partition[node.start : node.start + node.row_count]
    if sample_size < feature_count:
        for feature in range(feature_count):
            features[feature] = feature
        for position in range(sample_size):
            scratch.columns[position] = row_major.column_by_feature[_draw_feature(features, position, node.seed)]

    histogram = scratch.zeroed_histogram
    dense_count = 0  # the first `dense_count` of `features` are in `histogram`
    if plan.histogram_index >= 0:
        histogram = inputs.histograms[plan.histogram_index]
        dense_count = feature_count
        if plan.parent_index >= 0:
            sibling_histogram = inputs.histograms[plan.histogram_index - 1]
            _subtract_histogram(inputs.parent_histograms[plan.parent_index], sibling_histogram, histogram)
    elif sample_size < feature_count and node.row_count >= settings.local_rows.min_dense_rows:
        accumulate_columns(row_major, rows, scratch.columns[:sample_size], histogram)
        dense_count = sample_size
    data = _NodeData(row_major, rows, histogram, plan.histogram_index < 0)

    for position in range(feature_count):
        if position >= sample_size and best.split.kind != LEAF:
            break
        feature = features[position] if position < sample_size else _draw_feature(features, position, node.seed)
        record = settings.feature_layout[feature]
        if not record.bin_count:  # it is presorted
            continue
        is_dense = position < dense_count
        count = _find_candidate_bins(data, feature, record, is_dense, search_node, best.split.penalized_gain, scratch)
        bins = scratch.split_scratch.bins[0][:count]
        if len(bins) > 1:
            source = FeatureHistogram(feature, histogram, bins)
            constraint = create_order_constraint(get_direction(inputs.directions, feature))
            search_node = constrain_node(search_node, constraint, 0)
            bin_offset = record.bin_offset if is_dense else 0
            search_feature(source, record, bin_offset, search_node, scratch.split_scratch, best)
        if data.is_scratch:
            for statistic in search_node.active_statistics:
                for bin_index in bins:
                    histogram[statistic, np.uint64(bin_index)] = 0


@jit_inline
def _find_candidate_bins(
    data: _NodeData,
    feature: int,
    record: Record,
    is_dense: bool,
    node: SearchNode,
    best_gain: float,
    scratch: _SearchScratch,
) -> int:
    """List the non-empty bins in `split_scratch.bins[0]`. Return their count, or 0 if `best_gain` is out of reach.

    A feature that `is_dense` is in the histogram already, at its global bins. Any other is summed into it at offset 0.
    """
    row_major = data.row_major
    histogram = data.histogram
    bins = scratch.split_scratch.bins[0]
    bin_mask = scratch.split_scratch.bins[1]
    if not is_dense and has_many_classes(record, node, scratch.sorted_rows):
        return accumulate_best_bins(
            row_major, data.rows, feature, record, node, best_gain, scratch.sorted_rows, histogram, bins
        )
    block_count = count_blocks(record, node) if best_gain > 0 else 0
    if block_count:
        left_sums = scratch.split_scratch.candidate_sums
        if is_dense:
            sum_blocks(histogram, record.bin_offset, count_value_bins(record), node, left_sums)
        else:
            accumulate_blocks(row_major, data.rows, feature, record, block_count, node, histogram, left_sums)
        if not can_reach_gain(left_sums, block_count, node, best_gain):
            if is_dense and data.is_scratch:
                _zero_bins(histogram, node.active_statistics, record.bin_offset, record.bin_count)
            return 0
    if is_dense:
        return find_nonempty_bins(
            histogram, record.bin_offset, record.bin_count, node.active_statistics, bin_mask, bins
        )
    return accumulate_sparse_histogram(row_major, data.rows, feature, record.bin_count, histogram, bin_mask, bins)


@jit_inline
def _draw_feature(features: Array, position: int, seed: int) -> int:
    """Take one step of a Fisher–Yates shuffle."""
    other = position + reduce_to_range(combine_hash(~seed, position), len(features) - position)
    features[position], features[other] = features[other], features[position]
    return features[position]


@jit_inline
def _subtract_histogram(parent: Array, sibling: Array, out: Array) -> None:
    for statistic in range(out.shape[0]):
        for global_bin in range(out.shape[1]):
            out[statistic, global_bin] = parent[statistic, global_bin] - sibling[statistic, global_bin]


@jit_inline
def _zero_bins(histogram: Array, statistics: Array, bin_offset: int, bin_count: int) -> None:
    for statistic in statistics:
        sums = histogram[statistic, bin_offset:]
        for bin_index in range(bin_count):
            sums[bin_index] = 0
