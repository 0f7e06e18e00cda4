"""The driver's proxies, which implement the protocols of training by calling the shards."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from duckdb_tree.errors import TreeError
from duckdb_tree.interfaces.dask.shard import Shard
from duckdb_tree.interfaces.dask.worker_group import WorkerGroup
from duckdb_tree.limits import MAX_CLUSTER_ROWS
from duckdb_tree.model.tree import LEAF, Tree
from duckdb_tree.options import Options
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.jit import Array
from duckdb_tree.training.binning.partitioned_store import (
    PartitionedColumnStore,
    merge_category_counts,
    merge_column_statistics,
    merge_value_samples,
)
from duckdb_tree.training.binning.quantile_sketch import QuantileSketch, merge_buckets
from duckdb_tree.training.dataset import DatasetMetadata
from duckdb_tree.training.growth.grower import NodeBatch
from duckdb_tree.training.growth.histogram_search import HistogramSearch
from duckdb_tree.training.growth.node_statistics import merge_node_statistics
from duckdb_tree.training.splitting.types import SplitBatch, StatisticsLayout, count_global_bins, create_feature_layout

_HISTOGRAM_BYTES_PER_REQUEST = 64 << 20


class RemoteStatisticsSource:
    """A StatisticsSource. Constructing it makes the shards read their rows, and drops those that have none."""

    def __init__(self, workers: WorkerGroup) -> None:
        row_counts, skipped_row_counts, statistics = zip(*workers.execute_command(Shard.read_rows), strict=True)
        self.row_count = sum(row_counts)
        self.skipped_row_count = sum(skipped_row_counts)
        if self.row_count > MAX_CLUSTER_ROWS:
            reason = f"the source has {self.row_count:,} rows, over the limit of {MAX_CLUSTER_ROWS:,} for a cluster"
            raise TreeError(reason, "use a sample")
        self._shard_statistics = [columns for columns in statistics if columns is not None]
        self._query_stores = partial(workers.query_shards, Shard.query_store)
        workers.retain_shards([row_count > 0 for row_count in row_counts])

    def get_column_statistics(self) -> Array:
        return merge_column_statistics(self._shard_statistics)

    def count_values(self, column_index: int, sketch: QuantileSketch) -> Array:
        return self._query_stores(PartitionedColumnStore.count_values, column_index, sketch, merge=merge_buckets).copy()

    def count_categories(self, column_index: int) -> tuple[pa.Array, Array]:
        return self._query_stores(PartitionedColumnStore.count_categories, column_index, merge=_merge_categories)

    def count_numbers(self, column_index: int) -> tuple[pa.Array, Array]:
        return self._query_stores(PartitionedColumnStore.count_numbers, column_index, merge=_merge_categories)

    def sample_values(self, column_index: int, modulus: int) -> tuple[Array, int]:
        query = PartitionedColumnStore.sample_values
        return self._query_stores(query, column_index, modulus, merge=merge_value_samples)


def _merge_categories(first: tuple[pa.Array, Array], second: tuple[pa.Array, Array]) -> tuple[pa.Array, Array]:
    return merge_category_counts([first, second])


class RemoteSplitter:
    """A Splitter. Every splittable node gets a histogram, since the driver has no rows to scan."""

    def __init__(
        self, workers: WorkerGroup, metadata: DatasetMetadata, options: Options, context: ExecutionContext
    ) -> None:
        assert metadata.target
        self._workers = workers
        self._merge_statistics = partial(merge_node_statistics, metadata.target)
        feature_layout = create_feature_layout(metadata.binnings)
        layout = StatisticsLayout.from_target(metadata.target)
        self._feature_count = len(feature_layout)
        features_per_split = options.features_per_split or self._feature_count
        self._search = HistogramSearch(feature_layout, layout, features_per_split, context)
        self.max_category_count = int(feature_layout["category_count"].max(initial=0))
        self._histogram_shape = layout.stored_count, count_global_bins(feature_layout)
        histogram_bytes = np.dtype(np.int64).itemsize * max(1, int(np.prod(self._histogram_shape)))
        sibling_pair_bytes = 2 * histogram_bytes
        self._batch_size = 2 * max(1, _HISTOGRAM_BYTES_PER_REQUEST // sibling_pair_bytes)

    def split_into_batches(self, batch: NodeBatch) -> list[slice]:
        return [slice(start, start + self._batch_size) for start in range(0, len(batch.nodes), self._batch_size)]

    def compute_node_statistics(self, batch: NodeBatch) -> Array:
        query = Shard.compute_node_statistics
        starts = batch.nodes["start"]
        return self._workers.query_shards(query, batch.depth, starts, batch.sums, merge=self._merge_statistics)

    def find_splits(self, batch: NodeBatch, splits: SplitBatch) -> None:
        if self._feature_count:
            self._search.find_splits(batch, splits, self._fetch_histograms)

    def apply_splits(self, batch: NodeBatch, splits: SplitBatch) -> None:
        internal_nodes = (splits.best_splits["kind"] != LEAF).nonzero()[0]
        starts = batch.nodes["start"][internal_nodes]
        right_starts = starts + splits.left_sums[internal_nodes, -1]
        best_splits = splits.best_splits.take(internal_nodes)
        payload = SplitBatch(best_splits, splits.left_sums[:0], splits.left_categories).compact_categories()
        self._workers.enqueue_command(Shard.apply_splits, batch.depth, starts, right_starts, payload)

    def _fetch_histograms(self, batch: NodeBatch, nodes: Array, histogram_count: int, indices: Array) -> Array:
        histograms = np.empty((histogram_count, *self._histogram_shape), np.int64)
        starts = batch.nodes["start"][nodes]
        histograms[indices] = self._workers.query_shards(Shard.build_histograms, batch.depth, starts).to_dense()
        return histograms


class RemoteSampler:
    """A RowSampler, a BootstrapSampler or a Shards, as the shards' samplers are."""

    def __init__(self, workers: WorkerGroup, splitter: RemoteSplitter) -> None:
        self._workers = workers
        self._splitter = splitter

    def draw_samples(self, sample_ids: Sequence[int]) -> Array:
        root_sums = self._workers.execute_command(Shard.draw_samples, sample_ids).copy()
        row_counts = root_sums[:, -1]
        root_starts = row_counts.cumsum() - row_counts
        self._workers.enqueue_command(Shard.register_roots, root_starts)
        return root_sums

    def prepare_splitter(self) -> RemoteSplitter:
        return self._splitter

    def store_oob_trees(self, first_tree: int, sample_ids: Sequence[int], trees: Tree) -> None:
        self._workers.enqueue_command(Shard.store_oob_trees, first_tree, sample_ids, trees)

    def sum_oob_results(self, method: Callable[..., Any], *arguments: Any) -> Any:
        return self._workers.query_shards(Shard.sum_oob_results, method, *arguments)

    def query_shards(self, method: Callable[..., Any], *arguments: Any) -> Any:
        return self._workers.query_shards(Shard.call_sampler, method, *arguments)

    def update_shards(self, method: Callable[..., Any], *arguments: Any) -> Any:
        return self._workers.execute_command(Shard.call_sampler, method, *arguments)
