"""The binned training dataset, and its construction from a source's chunks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from duckdb_tree.data.column_roles import EXPOSURE, ColumnRoles, assign_column_roles
from duckdb_tree.data.column_store import ColumnStore
from duckdb_tree.data.column_types import Column
from duckdb_tree.data.column_views import Chunk, Field
from duckdb_tree.data.exposure import check_exposures
from duckdb_tree.features.chunks import FeaturePlan
from duckdb_tree.features.expansion import expand_column
from duckdb_tree.limits import MAX_INDICATORS
from duckdb_tree.options import Options
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.hashing import update_hashes
from duckdb_tree.runtime.jit import Array
from duckdb_tree.runtime.scratch import ScratchPool
from duckdb_tree.training.binning.bin_mapper import BinMapper
from duckdb_tree.training.binning.column_checks import IDENTIFIER_REASON, check_class_count
from duckdb_tree.training.binning.feature_binning import FeatureBinning
from duckdb_tree.training.binning.partitioned_store import (
    PartitionedColumnStore,
    StatisticsSource,
    merge_column_statistics,
)
from duckdb_tree.training.derivation.coded_columns import CodedColumn
from duckdb_tree.training.objective.builder import RowStatisticsBuilder, create_target, describe_values, quantize_target
from duckdb_tree.training.objective.target import RowStatistics, Target
from duckdb_tree.training.objective.weights import MULTIPLICITY_COLUMN, can_rescale_weights
from duckdb_tree.training.observations.planner import ObservationPlan, ObservationSelector, plan_observations
from duckdb_tree.training.source_rows import SourceRows, take_values

_EMPTY = np.empty(0)


@dataclass(frozen=True)
class DatasetRequirements:
    """What a learner needs of its dataset."""

    algorithm: str = "bitmap"  # decides which features are presorted instead of binned
    needs_row_hashes: bool = False
    needs_observations: bool = False  # whether its rows must be independent, as observations/ makes them
    needs_codes: bool = False  # for learned features
    max_indicator_count: int = MAX_INDICATORS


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
    auxiliary_roles: tuple[str, ...] = ()  # see column_roles.py
    coded_columns: tuple[CodedColumn, ...] = ()
    exposure_column: Column | None = None

    @property
    def rows_per_observation(self) -> float:
        return self.source_row_count / self.row_count


@dataclass(frozen=True, kw_only=True)
class BinnedDataset(DatasetMetadata):
    binned_features: Array  # uint8 or uint16 (feature_count, row_count rounded up to a multiple of 64)
    presorted_values: Array  # float64 (presorted_count, row_count), in row order; those features have no bin indices
    # With an exposure, the target values are divided by it and the weights are multiplied by it.
    row_statistics: RowStatistics
    weights: Array  # float64 (row_count,): the weight column before quantization, or empty
    codes: Array  # int32 (len(coded_columns), row_count): indices into their values, or -1
    auxiliary_array: Array  # float64 (len(auxiliary_roles), row_count)
    row_hashes: Array  # int64 (row_count,) if requested, else empty; distinguishes rows that differ only within bins
    # int64 (row_count,): the source rows that each observation represents, which is 0 for a row's further replicas.
    # Empty if every source row is one observation.
    source_row_counts: Array

    @property
    def auxiliary_values(self) -> dict[str, Array]:
        """float64 (row_count,) by role."""
        return dict(zip(self.auxiliary_roles, self.auxiliary_array, strict=True))

    def omit_auxiliary_columns(self, *omitted_roles: str) -> BinnedDataset:
        indices = [index for index, role in enumerate(self.auxiliary_roles) if role not in omitted_roles]
        roles = tuple(self.auxiliary_roles[index] for index in indices)
        return replace(self, auxiliary_roles=roles, auxiliary_array=self.auxiliary_array[indices])

    @property
    def source_arrays(self) -> SourceRows:
        labels, _, target_values = self.row_statistics
        return SourceRows(
            self.binned_features,
            self.presorted_values,
            self.auxiliary_array,
            self.codes,
            labels,
            target_values,
            self.weights,
        )


class DatasetBuilder:
    """Accepts a source's chunks in any order, and from any number of threads at once."""

    def __init__(
        self, source_columns: Sequence[Column], target_name: str | None, options: Options, context: ExecutionContext
    ) -> None:
        self.roles = roles = assign_column_roles(source_columns, target_name, options, expand_column)
        self._plan = FeaturePlan(roles.features)
        self._options = options
        self._context = context
        self._fields = fields = list[Field]()  # filled from the first chunk, possibly by several threads
        # A closure over `self` would form a reference cycle, and delay freeing the rows of a failed job.
        self._stores = ScratchPool(lambda: ColumnStore(roles, fields.copy(), context))

    def append_chunk(self, chunk: Chunk) -> None:
        chunk = self._plan.extend_chunk(chunk)
        if not self._fields:
            self._fields[:] = chunk.get_fields()
        with self._stores.borrow_item() as store:
            store.append_chunk(chunk)
        if target := self.roles.target:
            check_class_count(target, store.dictionary.category_counts[self.roles.target_index], self._options)

    def get_store(self) -> PartitionedColumnStore:
        return PartitionedColumnStore(self._stores.items, self._context)

    def build_dataset(self, requirements: DatasetRequirements | None = None) -> BinnedDataset:
        requirements = requirements or DatasetRequirements()
        return bin_rows(self.get_store(), self.roles, self._options, self._context, requirements)


def bin_rows(
    store: PartitionedColumnStore,
    roles: ColumnRoles,
    options: Options,
    context: ExecutionContext,
    requirements: DatasetRequirements,
    *,
    is_group: bool = False,
) -> BinnedDataset:
    """Bin and release the stored rows."""
    bin_mapper = BinMapper.fit_bins(
        store,
        roles,
        options,
        context,
        is_group=is_group,
        needs_codes=requirements.needs_codes,
        max_indicator_count=requirements.max_indicator_count,
    )
    bin_mapper = bin_mapper.select_presorted_features(store.row_count, requirements.algorithm)
    return create_dataset(store, bin_mapper, options, context, requirements)


def create_dataset(
    store: PartitionedColumnStore,
    bin_mapper: BinMapper,
    options: Options,
    context: ExecutionContext,
    requirements: DatasetRequirements,
) -> BinnedDataset:
    partition = DatasetPartition(store, bin_mapper, options, context, requirements)
    return partition.create_dataset(fit_metadata(store, bin_mapper, options, requirements, partition.apply_step))


class DatasetPartition:
    """One process's binned rows, whose observations `fit_metadata` selects and whose target it quantizes.

    `partition_id` is an int64 that differs between the partitions of a dataset.
    """

    def __init__(
        self,
        store: PartitionedColumnStore,
        bin_mapper: BinMapper,
        options: Options,
        context: ExecutionContext,
        requirements: DatasetRequirements,
        partition_id: int = 0,
    ) -> None:
        roles = bin_mapper.roles
        self._store = store
        self._roles = roles
        self._context = context
        self._target = target = create_target(bin_mapper, options) if roles.target else None
        binned_features, presorted_values, labels = bin_mapper.transform_rows(store, context)
        self._rows = SourceRows(
            binned_features=binned_features,
            presorted_values=presorted_values,
            auxiliary_values=store.read_columns(roles.auxiliary_indices),
            codes=bin_mapper.encode_rows(store, context),
            labels=labels,
            target_values=store.read_values(roles.target_index) if target and target.is_regression else _EMPTY,
            weights=store.read_values(roles.target_index + 1) if roles.weight else _EMPTY,
        )
        numerical_indices = [index for index in roles.numerical_indices if index in bin_mapper.binnings]
        self._row_hashes = store.compute_row_hashes(numerical_indices) if requirements.needs_row_hashes else _EMPTY
        if requirements.needs_row_hashes:
            for codes in self._rows.codes:
                update_hashes(codes, self._row_hashes)
        self._selector: ObservationSelector | None = None
        if requirements.needs_observations:
            self._selector = ObservationSelector(store, self._rows, bin_mapper, partition_id, context)
        self._source_row_counts = np.empty(0, np.int64)
        self.source_rows = np.empty(0, np.uint32)  # of each observation, or empty if they are the source rows

    def apply_step(self, step: Callable[..., Any], *arguments: Any) -> list[Any]:
        """Call one of the methods below. It maps a step over this partition alone."""
        return [step(self, *arguments)]

    def apply_selector_step(self, step: Callable[..., Any], *arguments: Any) -> Any:
        return step(self._selector, *arguments)

    def select_observations(self, plan: ObservationPlan | None) -> Array:
        """Release the stored rows and apply `plan`. Return the new statistics of the target and of the weights.

        They are empty unless `plan` or an exposure changes the rows.
        """
        self._store.release_rows()
        row_count = self._take_observations(plan) if plan else self._store.row_count
        self._selector = None
        if exposure := self._roles.exposure:
            self._convert_targets_to_rates(exposure.name)
        rows = self._rows
        target = self._target
        if target and plan and not plan.rows_per_observation:
            target = replace(target, is_weighted=True)
        quantized_values = self._context.allocate_array((row_count, target.quantized_count if target else 0), np.int64)
        statistics = RowStatistics(rows.labels, quantized_values, rows.target_values)
        self._builder = RowStatisticsBuilder(statistics, rows.weights, self._source_row_counts)
        columns = (rows.target_values, rows.weights) if plan or exposure else (_EMPTY, _EMPTY)
        return np.concatenate([describe_values(values) for values in columns])

    def apply_target_step(self, step: Callable[..., Any], *arguments: Any) -> Any:
        return step(self._builder, *arguments)

    def get_row_count(self) -> int:
        return self._builder.rows.row_count

    def create_dataset(self, metadata: DatasetMetadata) -> BinnedDataset:
        """Return the dataset of this partition, with its own row count."""
        return BinnedDataset(
            **vars(replace(metadata, row_count=self.get_row_count())),
            binned_features=self._rows.binned_features,
            presorted_values=self._rows.presorted_values,
            row_statistics=self._builder.rows,
            weights=self._rows.weights,
            auxiliary_array=self._rows.auxiliary_values,
            codes=self._rows.codes,
            row_hashes=self._row_hashes,
            source_row_counts=self._source_row_counts,
        )

    def _take_observations(self, plan: ObservationPlan) -> int:
        assert self._selector
        self.source_rows, self._source_row_counts, shares = self._selector.list_observations()
        self._rows = self._rows.take_rows(self.source_rows, self._context, plan.identifiers)
        self._row_hashes = take_values(self._row_hashes, self.source_rows, self._context)
        if len(self._rows.weights):
            np.multiply(self._rows.weights, shares, out=self._rows.weights)
        elif not plan.rows_per_observation:
            self._rows = self._rows._replace(weights=shares)
        return len(self.source_rows)

    def _convert_targets_to_rates(self, exposure_name: str) -> None:
        """A target that accumulates over its exposure gives a rate whose variance is inversely proportional to it.

        So the exposure weights the rate. The predictions then keep the targets' total under every loss, and under the
        Poisson loss this equals an offset of log(exposure).
        """
        rows = self._rows
        exposures = rows.auxiliary_values[list(self._roles.auxiliary_columns).index(EXPOSURE)]
        check_exposures(exposures, exposure_name)
        with np.errstate(over="ignore"):  # quantization rejects infinite values
            np.divide(rows.target_values, exposures, out=rows.target_values)
            if len(rows.weights):
                np.multiply(rows.weights, exposures, out=rows.weights)
            else:
                self._rows = rows._replace(weights=self._context.copy_array(exposures))


def fit_metadata(
    source: StatisticsSource,
    bin_mapper: BinMapper,
    options: Options,
    requirements: DatasetRequirements,
    map_partitions: Callable[..., list[Any]],
) -> DatasetMetadata:
    """Select the observations and quantize the target on every partition, and describe the whole dataset.

    `map_partitions` calls a method of `DatasetPartition` on every partition, and returns the results.
    """
    roles = bin_mapper.roles
    statistics = source.get_column_statistics()[roles.target_index :]
    plan = None
    if requirements.needs_observations and (not roles.weight or can_rescale_weights(statistics[-1])):
        map_selectors = partial(map_partitions, DatasetPartition.apply_selector_step)
        plan = plan_observations(bin_mapper, source.row_count, map_selectors)
    new_statistics = merge_column_statistics(map_partitions(DatasetPartition.select_observations, plan))
    row_count = plan.observation_count if plan else source.row_count
    target = None
    target_summary = dict[str, Any]()
    if roles.target:
        target = create_target(bin_mapper, options)
        weight_column = roles.weight or roles.exposure
        if roles.exposure:
            statistics = new_statistics
        elif plan and (weight_column or not plan.rows_per_observation):
            target = replace(target, is_weighted=True)
            weight_column = weight_column or MULTIPLICITY_COLUMN
            statistics = np.concatenate([statistics[:1], new_statistics[1:]])
        map_builders = partial(map_partitions, DatasetPartition.apply_target_step)
        target, target_summary = quantize_target(target, weight_column, statistics, row_count, options, map_builders)
        if plan and plan.rows_per_observation and not roles.weight:
            target = replace(target, weight_scale=target.weight_scale * plan.rows_per_observation)
    binnings = dict(enumerate(bin_mapper.binnings.values()))
    identifiers = [binnings.pop(feature).column.name for feature in plan.identifiers] if plan else []
    return DatasetMetadata(
        binnings=list(binnings.values()),
        target=target,
        target_summary=target_summary,
        row_count=row_count,
        source_row_count=source.row_count,
        skipped_row_count=source.skipped_row_count,
        skipped_columns=bin_mapper.skipped_columns | dict.fromkeys(identifiers, IDENTIFIER_REASON),
        auxiliary_roles=tuple(roles.auxiliary_columns),
        coded_columns=tuple(coded for _, coded in bin_mapper.derivation.coded_columns),
        exposure_column=roles.exposure,
    )
