"""SPRINT (Shafer, Agrawal and Mehta, 1996): entries carry their labels, and each split partitions every list.

No array has to stay in memory: lookups by row index run in passes, each over as many rows as the memory limit allows.
"""

import numpy as np

from duckdb_tree.model.tree import LEAF
from duckdb_tree.runtime.intrinsics import allocate_stack, view_array
from duckdb_tree.runtime.jit import Array, jit_inline, jit_kernel, to_uint64
from duckdb_tree.runtime.sorting import ROW_INDEX_MASK
from duckdb_tree.training.growth.grower import NodeBatch
from duckdb_tree.training.growth.histogram_splitter import HistogramSplitter
from duckdb_tree.training.growth.presorted_splitter import (
    AttributeList,
    AttributeListScratch,
    Bounds,
    ListSearch,
    PresortedSplitter,
    copy_row_statistics,
    search_list,
)
from duckdb_tree.training.objective.target import RowStatistics
from duckdb_tree.training.splitting.types import SplitBatch

_LEFT_BIT = 15  # the bit of an entry's label that records its side between probe passes
_TILE_ENTRIES = 1024


class SprintSplitter(PresortedSplitter):
    def __init__(self, histogram_splitter: HistogramSplitter, sort_keys: Array) -> None:
        super().__init__(histogram_splitter, sort_keys)
        self._lists = AttributeList.allocate_for_keys(sort_keys, histogram_splitter)
        row_count = self._dataset.row_count
        budget = int(min(self._context.allocator.random_access_budget, 2**40))
        # The probe structure has one bit per row, set if the row goes left.
        self._probe = self._context.allocate_array(min(budget, row_count // 8 + 1), np.uint8, random_access=True)
        rows_per_pass = budget // (2 + 8 * self._lists.quantized_values.shape[-1])
        for first_row in range(0, row_count, rows_per_pass):
            self._copy_statistics(first_row, first_row + rows_per_pass)
        if len(partition := histogram_splitter.get_partition(0)) < row_count:
            self._partition_lists(np.array([[0, len(partition), row_count]]), partition)

    def find_splits(self, batch: NodeBatch, splits: SplitBatch) -> None:
        def search_range(lists: slice, search: ListSearch, scratch: AttributeListScratch, bounds: Bounds) -> None:
            _search_lists(self._slice_lists(lists), search, scratch, bounds)

        self._search_features(batch, splits, search_range)

    def apply_splits(self, batch: NodeBatch, splits: SplitBatch) -> None:
        self._histogram_splitter.apply_splits(batch, splits)
        starts = batch.nodes["start"]
        partition = self._histogram_splitter.get_partition(batch.depth + 1)
        ranges = np.stack([starts, starts + splits.left_sums[:, -1], starts + batch.nodes["row_count"]], axis=1)
        self._partition_lists(ranges[splits.best_splits["kind"] != LEAF], partition)

    def _slice_lists(self, lists: slice) -> AttributeList:
        return AttributeList(*(array[lists] for array in self._lists))

    def _copy_statistics(self, start: int, stop: int) -> None:
        statistics = self._dataset.row_statistics
        row_count = self._dataset.row_count
        self._map_lists(lambda lists, _: _gather_rows(self._slice_lists(lists), statistics, start, stop), row_count)

    def _partition_lists(self, ranges: Array, partition: Array) -> None:
        """Each row of `ranges` is (start, boundary, stop), and `partition[start:boundary]` has the left rows."""
        for first_row in range(0, self._dataset.row_count, 8 * len(self._probe)):
            self._run_probe_pass(ranges, partition, first_row)

    def _run_probe_pass(self, ranges: Array, partition: Array, first_row: int) -> None:
        is_last_pass = first_row + 8 * len(self._probe) >= self._dataset.row_count
        self._probe[:] = 0
        _fill_probe(ranges, partition, first_row, self._probe)

        def partition_range(lists: slice, scratch: AttributeListScratch) -> None:
            _partition_entries(self._slice_lists(lists), ranges, self._probe, first_row, is_last_pass, scratch.entries)

        self._map_lists(partition_range, int((ranges[:, 2] - ranges[:, 0]).sum()))


@jit_inline
def _get_list(lists: AttributeList, index: int) -> AttributeList:
    return AttributeList(lists.keys[index], lists.labels[index], lists.quantized_values[index])


@jit_kernel
def _gather_rows(lists: AttributeList, statistics: RowStatistics, start: int, stop: int) -> None:
    """Copy the statistics of the rows in [start, stop) to their entries."""
    for list_index in range(len(lists.keys)):
        entries = _get_list(lists, list_index)
        for position in range(len(entries.keys)):
            row = entries.keys[position] & ROW_INDEX_MASK
            if start <= row < stop:
                copy_row_statistics(statistics, row, entries, position)


@jit_kernel
def _search_lists(lists: AttributeList, search: ListSearch, scratch: AttributeListScratch, bounds: Bounds) -> None:
    for list_index in range(len(lists.keys)):
        search_list(_get_list(lists, list_index), list_index, search, scratch, bounds)


@jit_kernel
def _fill_probe(ranges: Array, partition: Array, first_row: int, probe: Array) -> None:
    for bounds in ranges:
        for row in partition[bounds[0] : bounds[1]]:
            if 0 <= row - first_row < 8 * len(probe):
                probe[(row - first_row) >> 3] |= 1 << ((row - first_row) & 7)


@jit_kernel
def _partition_entries(
    lists: AttributeList, ranges: Array, probe: Array, first_row: int, is_last_pass: bool, scratch: AttributeList
) -> None:
    """Mark the entries whose bit in `probe` is set. The last pass moves the marked ones to the front of their range."""
    sides = view_array(np.uint8, allocate_stack(_TILE_ENTRIES), _TILE_ENTRIES)
    for list_index in range(len(lists.keys)):
        entries = _get_list(lists, list_index)
        for bounds in ranges:
            left = to_uint64(bounds[0])
            right = to_uint64(0)
            for start in range(bounds[0], bounds[2], _TILE_ENTRIES):
                stop = min(start + _TILE_ENTRIES, bounds[2])
                labels = entries.labels[start:stop]
                goes_left = sides[: stop - start]
                _look_up_sides(entries.keys[start:stop], labels, probe, first_row, goes_left)
                if is_last_pass:
                    left, right = _move_tile(entries, start, goes_left, left, right, scratch)
                else:
                    for index in range(len(goes_left)):
                        labels[index] |= goes_left[index] << _LEFT_BIT
            _copy_entries(scratch, right, entries, left)


@jit_inline
def _look_up_sides(keys: Array, labels: Array, probe: Array, first_row: int, goes_left: Array) -> None:
    """Fill `goes_left` from `probe` or, for a row beyond it, from the label's mark, which is then cleared.

    The lookups have their own loop, so that none waits for the address of an earlier store.
    """
    for index in range(len(goes_left)):
        bit = to_uint64((keys[index] & ROW_INDEX_MASK) - first_row)
        if bit < to_uint64(8 * len(probe)):
            goes_left[index] = probe[bit >> to_uint64(3)] >> (bit & to_uint64(7)) & to_uint64(1)
        else:
            goes_left[index] = labels[index] >> _LEFT_BIT
            labels[index] &= (1 << _LEFT_BIT) - 1


@jit_inline
def _move_tile(
    entries: AttributeList, start: int, goes_left: Array, left: int, right: int, scratch: AttributeList
) -> tuple[int, int]:
    """Move the entries from `start` on to `entries[left:]` or `scratch[right:]`, and return the new cursors.

    Writing to both sides and advancing one is cheaper than an unpredictable branch.
    """
    values = entries.quantized_values
    for column in range(values.shape[1]):
        column_left = left
        column_right = right
        for index in range(len(goes_left)):
            value = values[to_uint64(start + index), column]
            step = to_uint64(goes_left[index])
            values[column_left, column] = value
            scratch.quantized_values[column_right, column] = value
            column_left = column_left + step
            column_right = column_right + to_uint64(1) - step
    tile_keys = entries.keys[start:]
    tile_labels = entries.labels[start:]
    for index in range(len(goes_left)):
        key = tile_keys[index]
        label = tile_labels[index]
        step = to_uint64(goes_left[index])
        entries.keys[left] = key
        entries.labels[left] = label
        scratch.keys[right] = key
        scratch.labels[right] = label
        left = left + step
        right = right + to_uint64(1) - step
    return left, right


@jit_inline
def _copy_entries(source: AttributeList, count: int, out: AttributeList, start: int) -> None:
    """Copy the first `count` entries of `source` to `out`, from `start` on."""
    keys = out.keys[start:]
    labels = out.labels[start:]
    values = out.quantized_values[start:]
    for index in range(count):
        keys[index] = source.keys[index]
        labels[index] = source.labels[index]
    for column in range(values.shape[1]):
        for index in range(count):
            values[index, column] = source.quantized_values[index, column]
