"""The binned training dataset, and its construction from a source's chunks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from duckdb_tree.data.column_roles import ColumnRoles, assign_column_roles
from duckdb_tree.data.column_store import ColumnStore
from duckdb_tree.data.column_types import Column
from duckdb_tree.data.column_views import Chunk, Field
from duckdb_tree.options import Options
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.jit import Array
from duckdb_tree.runtime.scratch import ScratchPool
from duckdb_tree.training.binning.bin_mapper import BinMapper
from duckdb_tree.training.binning.column_checks import check_class_count
from duckdb_tree.training.binning.feature_binning import FeatureBinning
from duckdb_tree.training.binning.partitioned_store import PartitionedColumnStore, StatisticsSource
from duckdb_tree.training.objective.builder import PartitionMapper, RowStatisticsBuilder, create_target, quantize_target
from duckdb_tree.training.objective.target import RowStatistics, Target

_EMPTY = np.empty(0)


@dataclass(frozen=True, kw_only=True)
class DatasetMetadata:
    """What a model records about its training data."""

    binnings: list[FeatureBinning]
    target: Target | None
    # Keys of the model's info. `prior` has the class frequencies or the mean, weighted by `weight` but not by
    # `class_weight`. A classifier also has the unweighted `class_counts`.
    target_summary: dict[str, Any]
    row_count: int  # of the observations, which are the rows that learners see
    source_row_count: int  # of the source rows that the observations represent
    skipped_row_count: int
    skipped_columns: dict[str, str]  # column name to reason


@dataclass(frozen=True, kw_only=True)
class BinnedDataset(DatasetMetadata):
    binned_features: Array  # uint8 or uint16 (feature_count, row_count rounded up to a multiple of 64)
    presorted_values: Array  # float64 (presorted_count, row_count), in row order; those features have no bin indices
    row_statistics: RowStatistics
    weights: Array  # float64 (row_count,): the weight column before quantization, or empty
    group_hashes: Array  # float64 (row_count,): a hash of each row's fold_by value, its order_by value, or empty
    row_hashes: Array  # int64 (row_count,) if requested, else empty; distinguishes rows that differ only within bins
    # int64 (row_count,): the source rows that each observation represents, which is 0 for a row's further replicas.
    # Empty if every source row is one observation.
    source_row_counts: Array


class DatasetBuilder:
    """Accepts a source's chunks in any order, and from any number of threads at once."""

    def __init__(
        self, source_columns: Sequence[Column], target_name: str | None, options: Options, context: ExecutionContext
    ) -> None:
        self.roles = roles = assign_column_roles(source_columns, target_name, options)
        self._options, self._context = options, context
        self._fields = fields = list[Field]()  # filled from the first chunk, possibly by several threads
        # A closure over `self` would form a reference cycle, and delay freeing the rows of a failed job.
        self._stores = ScratchPool(lambda: ColumnStore(roles, fields.copy(), context))

    def append_chunk(self, chunk: Chunk) -> None:
        if not self._fields:
            self._fields[:] = chunk.get_fields()
        with self._stores.borrow_item() as store:
            store.append_chunk(chunk)
        if target := self.roles.target:
            check_class_count(target, store.dictionary.category_counts[self.roles.target_index], self._options)

    def get_store(self) -> PartitionedColumnStore:
        return PartitionedColumnStore(self._stores.items, self._context)

    def build_dataset(self, *, algorithm: str = "bitmap", needs_row_hashes: bool = False) -> BinnedDataset:
        return bin_rows(self.get_store(), self.roles, self._options, self._context, algorithm, needs_row_hashes)


def bin_rows(
    store: PartitionedColumnStore,
    roles: ColumnRoles,
    options: Options,
    context: ExecutionContext,
    algorithm: str,
    needs_row_hashes: bool,
) -> BinnedDataset:
    """Bin and release the stored rows. `algorithm` decides which features are presorted instead."""
    bin_mapper = BinMapper.fit_bins(store, roles, options, context)
    bin_mapper = bin_mapper.select_presorted_features(store.row_count, algorithm)
    return create_dataset(store, bin_mapper, options, context, needs_row_hashes=needs_row_hashes)


def create_dataset(
    store: PartitionedColumnStore,
    bin_mapper: BinMapper,
    options: Options,
    context: ExecutionContext,
    *,
    needs_row_hashes: bool = False,
) -> BinnedDataset:
    partition = DatasetPartition(store, bin_mapper, options, context, needs_row_hashes=needs_row_hashes)
    return partition.create_dataset(fit_metadata(store, bin_mapper, options, partition.apply_step))


class DatasetPartition:
    """One process's binned rows, whose target `fit_metadata` quantizes. The constructor releases the stored rows."""

    def __init__(
        self,
        store: PartitionedColumnStore,
        bin_mapper: BinMapper,
        options: Options,
        context: ExecutionContext,
        *,
        needs_row_hashes: bool = False,
    ) -> None:
        roles = bin_mapper.roles
        self._binned_features, self._presorted_values, labels = bin_mapper.transform_rows(store, context)
        target = create_target(bin_mapper, options) if roles.target else None
        target_values = store.read_values(roles.target_index) if target and target.is_regression else _EMPTY
        weights = store.read_values(roles.target_index + 1) if roles.weight else _EMPTY
        quantized_values = context.allocate_array((store.row_count, target.quantized_count if target else 0), np.int64)
        self._builder = RowStatisticsBuilder(RowStatistics(labels, quantized_values, target_values), weights)
        self._group_hashes = store.read_values(len(roles.features)) if roles.group else _EMPTY
        self._row_hashes = store.compute_row_hashes(roles.numerical_indices) if needs_row_hashes else _EMPTY
        store.release_rows()

    def apply_step(self, step: Callable[..., Any], *arguments: Any) -> list[Any]:
        """The `PartitionMapper` of this partition alone."""
        return self._builder.apply_step(step, *arguments)

    def create_dataset(self, metadata: DatasetMetadata) -> BinnedDataset:
        """Return the dataset of this partition, with its own row count."""
        return BinnedDataset(
            **vars(replace(metadata, row_count=self._builder.rows.row_count)),
            binned_features=self._binned_features,
            presorted_values=self._presorted_values,
            row_statistics=self._builder.rows,
            weights=self._builder.weights,
            group_hashes=self._group_hashes,
            row_hashes=self._row_hashes,
            source_row_counts=np.empty(0, np.int64),
        )


def fit_metadata(
    source: StatisticsSource, bin_mapper: BinMapper, options: Options, map_partitions: PartitionMapper
) -> DatasetMetadata:
    """Quantize the target on every partition, and describe the whole dataset."""
    roles, target, target_summary = bin_mapper.roles, None, dict[str, Any]()
    if roles.target:
        statistics = source.get_column_statistics()[roles.target_index :]
        target, target_summary = quantize_target(
            create_target(bin_mapper, options), roles.weight, statistics, source.row_count, options, map_partitions
        )
    return DatasetMetadata(
        binnings=list(bin_mapper.binnings.values()),
        target=target,
        target_summary=target_summary,
        row_count=source.row_count,
        source_row_count=source.row_count,
        skipped_row_count=source.skipped_row_count,
        skipped_columns=bin_mapper.skipped_columns,
    )
