"""Attribute lists: a feature's rows sorted by value, in which every threshold can be evaluated.

SLIQ and SPRINT share this search. They differ in how they make each node's entries contiguous.
"""

import threading
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from duckdb_tree.model.tree import IS_MISSING, LEAF
from duckdb_tree.runtime.column_sorting import sort_columns
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.intrinsics import float_to_bits
from duckdb_tree.runtime.jit import Array, Record, jit_holding_gil, jit_inline, jit_internal, to_int64, to_uint64
from duckdb_tree.runtime.scratch import ScratchPool
from duckdb_tree.runtime.sorting import MISSING_RANK, ROW_INDEX_MASK
from duckdb_tree.training.dataset import BinnedDataset
from duckdb_tree.training.growth.grower import NodeBatch
from duckdb_tree.training.growth.histogram_splitter import HistogramSplitter
from duckdb_tree.training.growth.list_intervals import Intervals, bound_gains, get_rank, skip_intervals
from duckdb_tree.training.objective.target import RowStatistics, accumulate_row
from duckdb_tree.training.splitting.gain import create_search_node, is_better_split
from duckdb_tree.training.splitting.monotone import constrain_node, create_order_constraint, get_direction
from duckdb_tree.training.splitting.numerical import scan_thresholds, set_threshold_bins, start_threshold_scan
from duckdb_tree.training.splitting.types import (
    CANDIDATE_BLOCK_SIZE,
    BestSplit,
    FeatureHistogram,
    SplitBatch,
    SplitParameters,
    SplitScratch,
    StatisticsLayout,
)

_ENTRY_COST = 4  # the estimated cost of a pass over one entry
_MISSING_BIN = CANDIDATE_BLOCK_SIZE


class AttributeList(NamedTuple):
    """The entries of one list or, with a further leading axis, of several."""

    keys: Array  # int64 (entry_count,): from `sort_rows`
    labels: Array  # uint16 (entry_count,)
    quantized_values: Array  # int64 (entry_count, quantized_count)

    @classmethod
    def allocate_for_keys(cls, keys: Array, splitter: HistogramSplitter) -> AttributeList:
        shape = *keys.shape, splitter.dataset.row_statistics.quantized_values.shape[1]
        context = splitter.context
        return cls(keys, context.allocate_array(keys.shape, np.uint16), context.allocate_array(shape, np.int64))


class AttributeListScratch(NamedTuple):
    """Per-thread buffers."""

    split_scratch: SplitScratch
    histogram: Array  # a bin for each distinct value in a block, and `_MISSING_BIN`
    entries: AttributeList  # one entry longer than a list

    @classmethod
    def allocate_buffers(cls, splitter: HistogramSplitter) -> AttributeListScratch:
        split_scratch = SplitScratch.allocate_buffers(splitter.layout, CANDIDATE_BLOCK_SIZE)
        split_scratch.bins[0] = np.arange(CANDIDATE_BLOCK_SIZE + 1)
        histogram = np.empty((splitter.layout.stored_count, CANDIDATE_BLOCK_SIZE + 8), np.int64)
        keys = splitter.context.allocate_array(splitter.dataset.row_count + 1, np.int64)
        return cls(split_scratch, histogram, AttributeList.allocate_for_keys(keys, splitter))


class ListSearch(NamedTuple):
    """The search of a range of lists for a batch of nodes."""

    features: Array  # int64 (list_count,)
    values: Array  # float64 (list_count, row_count)
    nodes: Array  # NODE_DTYPE
    node_sums: Array
    layout: StatisticsLayout
    parameters: SplitParameters
    directions: Array
    splits: SplitBatch  # the output


class Bounds(NamedTuple):
    """What lets a search skip intervals of the lists."""

    # float64 (node_count,): a gain that some split reaches. Threads share it without a lock, since a lost update only
    # causes fewer intervals to be skipped.
    min_gains: Array
    intervals: Intervals


type RangeSearch = Callable[[slice, ListSearch, AttributeListScratch, Bounds], None]


def sort_presorted_features(dataset: BinnedDataset, context: ExecutionContext) -> Array:
    """Return int64 (presorted feature count, row_count): the result of `sort_rows` for each feature."""
    values = dataset.presorted_values
    keys = context.allocate_array(values.shape, np.int64)
    context.parallel_map_ranges(lambda i, j: sort_columns(values[i:j], keys[i:j]), len(keys), 15 * keys.size)
    return keys


class PresortedSplitter:
    """Uses lists for the features with many values. For the others, histograms are equally exact and faster."""

    def __init__(self, histogram_splitter: HistogramSplitter, sort_keys: Array) -> None:
        """Takes ownership of `sort_keys`, and overwrites it."""
        self.max_category_count = histogram_splitter.max_category_count
        self.split_into_batches = histogram_splitter.split_into_batches
        self.compute_node_statistics = histogram_splitter.compute_node_statistics
        self._histogram_splitter = histogram_splitter
        self._sort_keys = sort_keys
        self._dataset = histogram_splitter.dataset
        self._context = histogram_splitter.context
        self._features = (histogram_splitter.feature_layout["presorted_index"] >= 0).nonzero()[0]
        self._scratch_pool = ScratchPool(partial(AttributeListScratch.allocate_buffers, histogram_splitter))
        self._intervals_pool = ScratchPool(partial(Intervals.allocate_buffers, histogram_splitter.layout))

    def _map_lists(self, function: Callable[[slice, AttributeListScratch], None], entries_per_list: int) -> None:
        """Call `function` in parallel on ranges of lists."""

        def process_range(start: int, stop: int) -> None:
            with self._scratch_pool.borrow_item() as scratch:
                function(slice(start, stop), scratch)

        list_count = len(self._features)
        self._context.parallel_map_ranges(process_range, list_count, _ENTRY_COST * entries_per_list * list_count)

    def _search_features(self, batch: NodeBatch, splits: SplitBatch, search: RangeSearch) -> None:
        """Search the binned features, then call `search` on ranges of lists and merge the results into `splits`."""
        splitter = self._histogram_splitter
        lock = threading.Lock()
        splitter.find_splits(batch, splits)
        min_gains = splits.best_splits["penalized_gain"].copy()

        def search_and_merge(lists: slice, scratch: AttributeListScratch) -> None:
            features = self._features[lists]
            values = self._dataset.presorted_values[lists]
            out = splits if len(features) == len(self._features) else SplitBatch.allocate_buffers(batch.sums, 0)
            inputs = ListSearch(
                features, values, batch.nodes, batch.sums, splitter.layout, batch.parameters, batch.directions, out
            )
            with self._intervals_pool.borrow_item() as intervals:
                search(lists, inputs, scratch, Bounds(min_gains, intervals))
            if out is not splits:
                with lock:
                    _merge_splits(splits, out)

        self._map_lists(search_and_merge, 2 * int(batch.nodes["row_count"] @ batch.nodes["is_splittable"]))


@jit_inline
def copy_row_statistics(statistics: RowStatistics, row: int, entries: AttributeList, position: int) -> None:
    """Give the entry at `position` the label and the quantized values of `row`."""
    entries.labels[position] = statistics.labels[row]
    for column in range(entries.quantized_values.shape[1]):
        entries.quantized_values[position, column] = statistics.quantized_values[row, column]


@jit_holding_gil
def _merge_splits(splits: SplitBatch, candidates: SplitBatch) -> None:
    for node in range(len(splits.best_splits)):
        split = splits.best_splits[node]
        candidate = candidates.best_splits[node]
        if candidate.kind != LEAF and is_better_split(split, candidate.penalized_gain, candidate.feature):
            splits.best_splits[node] = candidate
            for statistic in range(splits.left_sums.shape[1]):
                splits.left_sums[node, statistic] = candidates.left_sums[node, statistic]


@jit_internal
def search_list(
    entries: AttributeList, list_index: int, search: ListSearch, scratch: AttributeListScratch, bounds: Bounds | None
) -> None:
    """Find the best threshold of each splittable node, whose entries have the range of its rows in the partition.

    Without `bounds`, every threshold is evaluated, and the code for them is not compiled.
    """
    split_scratch = scratch.split_scratch
    histogram = scratch.histogram
    splits = search.splits
    keys = entries.keys
    bins = split_scratch.bins[0]
    last_entries = split_scratch.bins[1]
    buffer = split_scratch.active_statistics
    direction = get_direction(search.directions, search.features[list_index])
    for index in range(len(search.nodes)):
        first = search.nodes[index].start
        stop = search.nodes[index].start + search.nodes[index].row_count
        if not search.nodes[index].is_splittable or get_rank(keys[first]) == get_rank(keys[stop - 1]):
            continue
        node = create_search_node(search.node_sums[index], search.layout, search.parameters, buffer)
        node = constrain_node(node, create_order_constraint(direction), 0)
        best = BestSplit(splits.best_splits[index], splits.left_sums[index], splits.left_categories)
        has_missing = get_rank(keys[stop - 1]) == MISSING_RANK
        for statistic in node.active_statistics:
            histogram[statistic, _MISSING_BIN] = 0
        while get_rank(keys[stop - 1]) == MISSING_RANK:
            stop -= 1
            _accumulate_entry(entries, stop, histogram, to_int64(_MISSING_BIN))
        start_threshold_scan(histogram, _MISSING_BIN if has_missing else -1, node, split_scratch)
        start = first
        scan_stop = stop
        if bounds is not None:
            labels = entries.labels[first:stop]
            quantized_values = entries.quantized_values[first:stop]
            interval_count, edge_gain = bound_gains(
                keys[first:stop], labels, quantized_values, has_missing, node, split_scratch, bounds.intervals
            )
            bounds.min_gains[index] = max(bounds.min_gains[index], edge_gain)
            start_threshold_scan(histogram, _MISSING_BIN if has_missing else -1, node, split_scratch)
            scan_stop = first
            next_interval = to_int64(0)

        while start < stop:
            if bounds is not None:  # noqa: SIM102 (numba removes only a whole branch)
                if start == scan_stop:
                    min_gain = max(bounds.min_gains[index], best.split.penalized_gain)
                    intervals = bounds.intervals
                    interval, next_interval = skip_intervals(
                        intervals, next_interval, interval_count, min_gain, node, split_scratch.running_sums
                    )
                    start = first + intervals.edges[interval]
                    scan_stop = first + intervals.edges[next_interval]
                    continue
            bin_count = _accumulate_block(entries, start, scan_stop, node.active_statistics, histogram, last_entries)
            source = FeatureHistogram(search.features[list_index], histogram, bins[:bin_count])
            position = scan_thresholds(source, has_missing, node, split_scratch, best)
            if position >= 0:
                _set_threshold_values(best.split, search.values[list_index], keys, last_entries[position], stop)
            start = last_entries[bin_count - 1] + 1


@jit_inline
def _accumulate_block(
    entries: AttributeList, start: int, stop: int, statistics: Array, histogram: Array, last_entries: Array
) -> int:
    """Fill a bin for each of the next block of distinct values, note its last entry, and return the bin count."""
    for statistic in statistics:
        sums = histogram[statistic]
        for bin_index in range(min(CANDIDATE_BLOCK_SIZE, stop - start)):
            sums[bin_index] = 0
    last_bin = 0
    previous_rank = get_rank(entries.keys[start])
    for position in range(start, stop):
        rank = get_rank(entries.keys[np.uint64(position)])
        last_bin = last_bin + (rank != previous_rank)  # without a branch, since ties are unpredictable
        previous_rank = rank
        if last_bin == CANDIDATE_BLOCK_SIZE:
            return last_bin
        _accumulate_entry(entries, position, histogram, last_bin)
        last_entries[np.uint64(last_bin)] = position
    return last_bin + 1


@jit_inline
def _accumulate_entry(entries: AttributeList, position: int, histogram: Array, bin_index: int) -> None:
    index = to_uint64(position)
    accumulate_row(entries.quantized_values, index, entries.labels[index], histogram, bin_index)


@jit_inline
def _set_threshold_values(split: Record, values: Array, keys: Array, last_left_entry: int, stop: int) -> None:
    set_threshold_bins(split, to_int64(0), to_int64(0 if last_left_entry + 1 < stop else -1))
    if split.kind != IS_MISSING:
        split.left_bin = float_to_bits(values[keys[last_left_entry] & ROW_INDEX_MASK] + 0.0)
        split.right_bin = float_to_bits(values[keys[last_left_entry + 1] & ROW_INDEX_MASK] + 0.0)
