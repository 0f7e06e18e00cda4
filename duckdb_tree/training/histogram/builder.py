"""Builds the histograms of nodes from bitmaps or by a row scan, whichever is cheaper."""

import contextlib
import weakref
from functools import partial

import numpy as np

from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.jit import Array, jit_holding_gil
from duckdb_tree.runtime.scratch import ScratchPool
from duckdb_tree.training.dataset import BinnedDataset
from duckdb_tree.training.histogram.bitmaps import BitmapIndex, count_bitmap_columns
from duckdb_tree.training.histogram.bundles import Bundles
from duckdb_tree.training.histogram.row_major import RowMajorBins
from duckdb_tree.training.histogram.stripes import HISTOGRAM_TASK_DTYPE, allocate_stripes, run_histogram_tasks
from duckdb_tree.training.splitting.types import StatisticsLayout, count_global_bins

# A task's cost is its row count times its column count.
_MAX_TASK_COST = 1 << 28
_MIN_TASK_COST = 1 << 18


class HistogramBuilder:
    """`may_bundle` lets features share a column of `row_major`."""

    def __init__(
        self,
        dataset: BinnedDataset,
        feature_layout: Array,
        context: ExecutionContext,
        *,
        has_repeated_rows: bool,
        may_bundle: bool,
    ) -> None:
        assert dataset.target
        binned = dataset.binned_features
        statistics = dataset.row_statistics
        stored_count = StatisticsLayout.from_target(dataset.target).stored_count
        self.histogram_shape = (stored_count, count_global_bins(feature_layout))
        rows_per_statistic = dataset.row_count // stored_count
        bundles = Bundles.from_layout(feature_layout, rows_per_statistic if may_bundle else 0)
        self.bundles = bundles
        self.row_major = RowMajorBins.from_bundles(binned, statistics, bundles, context)
        self._stripe_pool = ScratchPool(partial(allocate_stripes, self.row_major, stored_count))
        self._free_buffers: list[Array] = []
        self._context = context
        self._bitmap_column_count = 0
        self._bitmaps = None
        # A bitmap holds a row once and without a value, so it serves only unweighted classes without a bootstrap.
        if not has_repeated_rows and not statistics.has_quantized_values:
            self._bitmap_column_count = count_bitmap_columns(bundles, stored_count, dataset.row_count)
        if self._bitmap_column_count:
            features = bundles.members["feature"][: bundles.member_offsets[self._bitmap_column_count]]
            self._bitmaps = BitmapIndex(binned, statistics.labels, stored_count, features, feature_layout, context)

    def build_histograms(
        self, partition: Array, starts: Array, node_sums: Array, histogram_count: int, histogram_indices: Array
    ) -> Array:
        """Return int64 (at least `histogram_count`, *histogram_shape), initialized only at `histogram_indices`.

        Node i has its rows from `partition[starts[i]]` on, and gets the histogram at `histogram_indices[i]`. Once the
        result is freed, the next call overwrites any view of it.
        """
        row_counts = node_sums[:, -1]
        context = self._context
        uses_bitmaps = np.zeros(len(row_counts), np.bool_)
        if self._bitmaps:
            uses_bitmaps = self._bitmaps.is_cheaper(row_counts, self._bitmap_column_count)
        first_columns = np.where(uses_bitmaps, self._bitmap_column_count, 0)
        costs = row_counts * (len(self.row_major.bin_offsets) - first_columns)

        # Threads share a large node by summing ranges of its rows into partial histograms, which are then added.
        cell_count = self.histogram_shape[0] * self.histogram_shape[1]
        cost_per_thread = int(costs.sum()) // context.thread_count + 1
        task_counts = costs // max(min(cost_per_thread, _MAX_TASK_COST), _MIN_TASK_COST, 16 * cell_count) + 1
        tasks = np.empty(task_counts.sum(), HISTOGRAM_TASK_DTYPE)
        histograms = self._allocate_histograms(histogram_count + len(tasks) - len(starts))
        _fill_tasks(starts, node_sums, task_counts, first_columns, histogram_indices, histogram_count, tasks)

        def run_tasks(start: int, stop: int) -> None:
            with self._stripe_pool.borrow_item() as stripes:
                run_histogram_tasks(self.row_major, self.bundles, partition, tasks[start:stop], stripes, histograms)

        context.parallel_map_weighted(run_tasks, (costs // task_counts + cell_count // 4).repeat(task_counts))
        for partial_index, index in enumerate(histogram_indices.repeat(task_counts - 1).tolist(), histogram_count):
            histograms[index] += histograms[partial_index]

        if self._bitmaps and len(nodes := uses_bitmaps.nonzero()[0]):
            indices = histogram_indices[nodes]
            self._bitmaps.fill_histograms(partition, starts[nodes], node_sums[nodes], histograms, indices)
        return histograms

    def _allocate_histograms(self, count: int) -> Array:
        """Reuse the memory of an earlier result that has been freed, since page faults cost more than summing.

        It saves 24% of the CPU time of a tree with many classes.
        """
        buffer = None
        with contextlib.suppress(IndexError):
            buffer = self._free_buffers.pop()
        if buffer is None or len(buffer) < count:
            buffer = self._context.allocate_array((count, *self.histogram_shape), np.int64, random_access=True)
        histograms = buffer[:count]
        weakref.finalize(histograms, self._free_buffers.append, buffer).atexit = False
        return histograms


@jit_holding_gil
def _fill_tasks(
    starts: Array, sums: Array, task_counts: Array, first_columns: Array, indices: Array, partial_index: int, out: Array
) -> None:
    """A node's first task fills the histogram at `indices[node]`, and its others those from `partial_index` on."""
    task_index = 0
    for node in range(len(task_counts)):
        for range_index in range(task_counts[node]):
            task = out[task_index]
            task.start = starts[node] + sums[node, -1] * range_index // task_counts[node]
            task.stop = starts[node] + sums[node, -1] * (range_index + 1) // task_counts[node]
            task.first_column = first_columns[node]
            if range_index == 0:
                task.histogram_index = indices[node]
            else:
                task.histogram_index = partial_index
                partial_index += 1
            task_index += 1
