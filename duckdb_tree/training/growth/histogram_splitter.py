"""The splitter of `algorithm := 'bitmap'`, which finds splits from the histograms of local rows."""

from functools import partial
from itertools import pairwise

import numpy as np

from duckdb_tree.model.tree import LEAF
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.jit import Array
from duckdb_tree.runtime.numba_internals import BoundKernel
from duckdb_tree.runtime.scratch import ScratchPool
from duckdb_tree.training.dataset import BinnedDataset
from duckdb_tree.training.growth.grower import NodeBatch
from duckdb_tree.training.growth.histogram_search import BOUNDED_ROW_COST, SPARSE_ROW_COST, HistogramSearch, LocalRows
from duckdb_tree.training.growth.node_statistics import compute_node_statistics
from duckdb_tree.training.growth.partition import PartitionColumns, partition_nodes
from duckdb_tree.training.histogram.builder import HistogramBuilder
from duckdb_tree.training.splitting.types import SplitBatch, StatisticsLayout, create_feature_layout

_MAX_BATCH_BYTES = 8 << 20  # of histograms
_MAX_LEVEL_BYTES = 64 << 20
_MAX_HISTOGRAM_BYTES = 32 << 20  # above this, nodes are summed and searched one feature at a time
_UNREACHABLE_ROW_COUNT = 1 << 48


class HistogramSplitter:
    """Each node evaluates `features_per_split` features, by default all.

    `has_repeated_rows` must be true if a node can hold a row more than once, as in a bootstrap sample. With
    `by_level`, all nodes of a level form one batch.
    """

    def __init__(
        self,
        dataset: BinnedDataset,
        context: ExecutionContext,
        *,
        features_per_split: int | None = None,
        has_repeated_rows: bool = False,
        by_level: bool = False,
    ) -> None:
        assert dataset.target
        self.dataset = dataset
        self.context = context
        self.layout = StatisticsLayout.from_target(dataset.target)
        feature_layout = create_feature_layout(dataset.binnings)
        self.feature_layout = feature_layout
        self.max_category_count = int(feature_layout["category_count"].max(initial=0))
        # A histogram of all features gives the larger sibling's by subtraction, but that gains nothing if few are used.
        sample_size = min(features_per_split or len(feature_layout), len(feature_layout))
        uses_most_features = 2 * sample_size > len(feature_layout)
        builder = HistogramBuilder(
            dataset, feature_layout, context, has_repeated_rows=has_repeated_rows, may_bundle=uses_most_features
        )
        self.histogram_builder = builder
        self._columns_pool = ScratchPool(partial(PartitionColumns.from_dataset, dataset, feature_layout))

        histogram_bytes = 8 * max(1, builder.histogram_shape[0] * builder.histogram_shape[1])
        budget = context.allocator.random_access_budget
        thread_count = context.thread_count
        cell_count = builder.histogram_shape[0] * builder.bundles.histogram_width
        row_cost = BOUNDED_ROW_COST if uses_most_features and not self.layout.is_regression else SPARSE_ROW_COST
        min_rows = int(cell_count / (row_cost * max(len(builder.bundles.members), 1)))
        if by_level:
            min_rows = max(min_rows, 2 * dataset.row_count * histogram_bytes // int(min(_MAX_LEVEL_BYTES, budget / 4)))
        if histogram_bytes > min(_MAX_HISTOGRAM_BYTES, budget / (2 * thread_count)):
            min_rows = _UNREACHABLE_ROW_COUNT
        self._min_histogram_rows = min_rows if uses_most_features else _UNREACHABLE_ROW_COUNT
        self._pairs_per_batch = max(int(min(_MAX_BATCH_BYTES, budget / 8)) // (2 * histogram_bytes), thread_count)
        self._by_level = by_level
        local_rows = LocalRows(builder.row_major, self._min_histogram_rows, min_rows)
        self._search = HistogramSearch(feature_layout, self.layout, sample_size, context, local_rows)

    def reset_partition(self, partition: Array) -> None:
        """Start new trees on `RowSample.partition`, which growing them overwrites."""
        self._partitions = partition, self.context.allocate_array(len(partition), np.uint32)

    def get_partition(self, depth: int) -> Array:
        """Return the uint32 row indices in which those of each node at `depth` are contiguous and ascending."""
        return self._partitions[depth % 2]

    def split_into_batches(self, batch: NodeBatch) -> list[slice]:
        step = self._pairs_per_batch
        if len(batch.nodes) <= 2 * step or self._by_level or self._min_histogram_rows == _UNREACHABLE_ROW_COUNT:
            return [slice(None)]
        max_row_counts = batch.nodes["row_count"].reshape(-1, batch.sibling_count).max(axis=1)
        histogram_nodes = batch.sibling_count * (max_row_counts >= self._min_histogram_rows).nonzero()[0]
        return [slice(*bounds) for bounds in pairwise([0, *histogram_nodes[step::step].tolist(), None])]

    def compute_node_statistics(self, batch: NodeBatch) -> Array:
        target = self.dataset.target
        partition = self.get_partition(batch.depth)
        starts = batch.nodes["start"]
        assert target
        ranges = np.stack([starts, starts + batch.nodes["row_count"]], axis=1)
        return compute_node_statistics(target, self.dataset.row_statistics, partition, ranges, batch.sums, self.context)

    def find_splits(self, batch: NodeBatch, splits: SplitBatch) -> None:
        self._search.find_splits(batch, splits, self._build_histograms, self.get_partition(batch.depth))

    def bind_search(self, batch: NodeBatch, splits: SplitBatch, partition: Array) -> BoundKernel:
        return self._search.bind_search(batch, splits, partition)

    def apply_splits(self, batch: NodeBatch, splits: SplitBatch) -> None:
        source = self.get_partition(batch.depth)
        out = self.get_partition(batch.depth + 1)

        def partition_range(start: int, stop: int) -> None:
            with self._columns_pool.borrow_item() as columns:
                partition_nodes(start, stop, batch.nodes, splits, columns, source, out)

        costs = batch.nodes["row_count"] * (splits.best_splits["kind"] != LEAF)
        self.context.parallel_map_weighted(partition_range, costs)

    def _build_histograms(self, batch: NodeBatch, nodes: Array, histogram_count: int, indices: Array) -> Array:
        partition = self.get_partition(batch.depth)
        starts = batch.nodes["start"][nodes]
        return self.histogram_builder.build_histograms(partition, starts, batch.sums[nodes], histogram_count, indices)
