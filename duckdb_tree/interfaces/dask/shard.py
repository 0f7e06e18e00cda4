"""A worker's partition of the dataset. Only `ShardSpec` is pickled; state is rebuilt by replaying the command log."""

import hashlib
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from distributed import get_worker

from duckdb_tree.data.arrow import ArrowChunk
from duckdb_tree.features.base import list_sources
from duckdb_tree.interfaces.dask.histograms import PackedHistograms
from duckdb_tree.interfaces.dask.parquet_files import FileRange, SourceSchema, read_batches
from duckdb_tree.interfaces.dask.secret import Secret
from duckdb_tree.learners.base import DistributedLearner
from duckdb_tree.model.tree import Tree
from duckdb_tree.runtime.allocator import SpillingAllocator
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.jit import Array
from duckdb_tree.training.binning.bin_mapper import BinMapper
from duckdb_tree.training.dataset import DatasetBuilder, DatasetMetadata, DatasetPartition
from duckdb_tree.training.growth.histogram_splitter import HistogramSplitter
from duckdb_tree.training.growth.node_statistics import compute_node_statistics
from duckdb_tree.training.growth.partition import PartitionColumns, partition_ranges
from duckdb_tree.training.objective.target import accumulate_node_sums
from duckdb_tree.training.splitting.types import SplitBatch

type ShardCall = tuple[Callable[..., Any], tuple[Any, ...]]  # a function of a Shard, and its further arguments


class StaleShardError(Exception):
    """A shard has not run the commands that precede those of a request."""


@dataclass(frozen=True)
class ShardSpec:
    file_ranges: list[FileRange]
    schema: SourceSchema
    target: str
    learner: DistributedLearner[Any]
    secret: Secret | None


class Shard:
    """A node is identified by its depth and its `start`: the offset of its rows in the whole dataset's partition."""

    def __init__(self, spec: ShardSpec) -> None:
        self._spec = spec
        self._command_count = 0
        self._lock = threading.Lock()
        self._last_result: Any = None

    def handle_request(self, first_command: int, commands: Sequence[ShardCall], query: ShardCall | None) -> Any:
        """Run the commands that are new, then return the query's result or, without a query, the last command's."""
        with self._lock:
            if first_command > self._command_count:
                raise StaleShardError
            for command, arguments in commands[self._command_count - first_command :]:
                self._last_result = command(self, *arguments)
                self._command_count += 1
        if query is None:
            return self._last_result
        function, arguments = query
        return function(self, *arguments)

    # Commands, which change the shard's state.

    def read_rows(self) -> list[tuple[int, int, Array | None]]:
        """Return a list of one tuple: the row count, the skipped row count and the column statistics."""
        spec = self._spec
        options = spec.learner.options
        worker = get_worker()
        worker_memory_limit = worker.memory_manager.memory_limit or np.inf
        limit = options.memory_limit or worker_memory_limit / 2
        thread_count = worker.state.nthreads
        self._context = ExecutionContext(thread_count, SpillingAllocator(limit, worker.local_directory))
        builder = DatasetBuilder(spec.schema.columns, spec.target, options, self._context)
        columns = list(
            {source.name: source for column in builder.roles.columns for source in list_sources(column)}.values()
        )
        for file_range in spec.file_ranges:
            batches = read_batches(file_range, spec.schema, columns, options, thread_count, spec.secret)
            for batch in batches:
                builder.append_chunk(ArrowChunk(batch.to_struct_array()))
        self._store = builder.get_store()
        statistics = self._store.get_column_statistics() if self._store.row_count else None
        return [(self._store.row_count, self._store.skipped_row_count, statistics)]

    def bin_rows(self, bin_mapper: BinMapper) -> None:
        learner = self._spec.learner
        digest = hashlib.blake2b(repr(self._spec.file_ranges).encode(), digest_size=7).digest()
        self._partition = DatasetPartition(
            self._store, bin_mapper, learner.options, self._context, learner.requirements, int.from_bytes(digest)
        )

    def apply_partition_step(self, step: Callable[..., Any], *arguments: Any) -> list[Any]:
        return self._partition.apply_step(step, *arguments)

    def create_sampler(self, metadata: DatasetMetadata) -> None:
        self._dataset = self._partition.create_dataset(metadata)
        self._sampler = self._spec.learner.create_sampler(self._dataset, self._context)

    def draw_samples(self, sample_ids: Sequence[int]) -> Array:
        root_sums = self._sampler.draw_samples(sample_ids)
        self._splitter: HistogramSplitter = self._sampler.prepare_splitter()
        self._root_row_counts = root_sums[:, -1]
        return root_sums

    def register_roots(self, starts: Array) -> None:
        local_stops = self._root_row_counts.cumsum()
        self._local_ranges: dict[tuple[int, int], list[int]] = {}
        self._register_nodes(0, starts, local_stops - self._root_row_counts, local_stops)

    def apply_splits(self, depth: int, starts: Array, right_starts: Array, splits: SplitBatch) -> None:
        ranges = self._get_local_ranges(depth, starts)
        boundaries = np.empty(len(starts), np.int64)
        source = self._splitter.get_partition(depth)
        out = self._splitter.get_partition(depth + 1)

        def partition_nodes(start: int, stop: int) -> None:
            task_splits = splits._replace(best_splits=splits.best_splits[start:stop])
            columns = PartitionColumns.from_dataset(self._dataset, self._splitter.feature_layout)
            partition_ranges(ranges[start:stop], task_splits, columns, source, out, boundaries[start:stop])

        self._context.parallel_map_weighted(partition_nodes, ranges[:, 1] - ranges[:, 0] + 1)
        self._register_nodes(depth + 1, starts, ranges[:, 0], boundaries)
        self._register_nodes(depth + 1, right_starts, boundaries, ranges[:, 1])

    def store_oob_trees(self, first_tree: int, sample_ids: Sequence[int], trees: Tree) -> None:
        self._sampler.store_oob_trees(first_tree, sample_ids, trees)

    # Queries, which do not.

    def query_store(self, query: Callable[..., Any], *arguments: Any) -> Any:
        return query(self._store, *arguments)

    def build_histograms(self, depth: int, starts: Array) -> PackedHistograms:
        ranges = self._get_local_ranges(depth, starts)
        partition = self._splitter.get_partition(depth)
        node_count = len(ranges)
        builder = self._splitter.histogram_builder
        sums = np.zeros((node_count, self._splitter.layout.row_count_index + 1), np.int64)
        for (start, stop), node_sums in zip(ranges.tolist(), sums, strict=True):
            accumulate_node_sums(self._dataset.row_statistics, partition[start:stop], node_sums)
        histograms = builder.build_histograms(partition, ranges[:, 0].copy(), sums, node_count, np.arange(node_count))
        return PackedHistograms.from_dense(histograms[:node_count])

    def compute_node_statistics(self, depth: int, starts: Array, node_sums: Array) -> Array:
        target = self._dataset.target
        row_statistics = self._dataset.row_statistics
        assert target
        ranges = self._get_local_ranges(depth, starts)
        partition = self._splitter.get_partition(depth)
        return compute_node_statistics(target, row_statistics, partition, ranges, node_sums, self._context)

    def sum_oob_results(self, method: Callable[..., Any], *arguments: Any) -> Any:
        return self._sampler.sum_oob_results(method, *arguments)

    def call_sampler(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """A query or a command, as `method` is."""
        return method(self._sampler, *arguments)

    def _register_nodes(self, depth: int, starts: Array, local_starts: Array, local_stops: Array) -> None:
        keys = ((depth, start) for start in starts.tolist())
        self._local_ranges |= zip(keys, np.stack([local_starts, local_stops], 1).tolist(), strict=True)

    def _get_local_ranges(self, depth: int, starts: Array) -> Array:
        """Return int64 (node_count, 2): each node's start and stop in this shard's partition."""
        return np.array([self._local_ranges[depth, start] for start in starts.tolist()], np.int64)
