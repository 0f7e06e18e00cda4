"""Finds the observations of all partitions, in steps whose results do not depend on the partitioning."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.jit import Array
from duckdb_tree.training.binning.bin_mapper import BinMapper
from duckdb_tree.training.binning.partitioned_store import PartitionedColumnStore
from duckdb_tree.training.observations.distinct_rows import DistinctRowCounter, HashRange, merge_distinct_rows
from duckdb_tree.training.observations.rules import (
    CellTable,
    ObservationRules,
    find_discrete_values,
    is_identifier,
    merge_summaries,
)
from duckdb_tree.training.source_rows import SourceRows

# Of the source rows. Merging fewer copies than this loses about as much accuracy as it gains.
MIN_CHANGED_FRACTION = 0.1
_SAMPLE_ROWS = 4096
_BYTES_PER_DISTINCT_ROW = 256  # of a pass, with its temporary arrays
_MAX_ROWS_PER_PASS = 1 << 22
_BLOCK_ROWS = 1 << 16
_ASSIGNMENT_DTYPE = np.dtype([(name, np.int64) for name in ("partition", "row", "multiplicity", "observation_count")])

type SelectorMapper = Callable[..., list[Any]]  # calls a method of `ObservationSelector` on every partition


class ObservationPlan(NamedTuple):
    observation_count: int
    rows_per_observation: float | None  # None unless it is the same for all
    identifiers: list[int]  # the indices among the binnings of the features that only copies made look repeated


class Observations(NamedTuple):
    """One partition's observations, in the order of their source rows. All are (observation_count,)."""

    source_rows: Array  # uint32: the source row whose values each has
    source_row_counts: Array  # int64: as in `BinnedDataset`
    shares: Array  # float64: the factor of the source row's weight


class ObservationSelector:
    """One partition's state in the steps that `plan_observations` calls."""

    def __init__(
        self,
        store: PartitionedColumnStore,
        rows: SourceRows,
        bin_mapper: BinMapper,
        partition_id: int,
        context: ExecutionContext,
    ) -> None:
        self._store = store
        self._bin_mapper = bin_mapper
        self._partition_id = partition_id
        self._context = context
        binnings = list(bin_mapper.binnings.values())
        self._counter = DistinctRowCounter(rows, store.row_count, binnings, partition_id, context)
        self._counts = np.empty((2, 0), np.int64)  # each source row's multiplicity and observations, or 0

    def get_rows_per_pass(self) -> int:
        return int(min(self._context.allocator.random_access_budget / _BYTES_PER_DISTINCT_ROW, _MAX_ROWS_PER_PASS))

    def hash_exact_values(self) -> None:
        self._counter.add_exact_hashes(self._store.compute_row_hashes(_find_inexact_columns(self._bin_mapper)))

    def count_distinct_rows(self, hash_range: HashRange, total_row_count: int) -> Array:
        return self._counter.count_distinct_rows(hash_range, total_row_count)

    def assign_observations(self, assignments: Array) -> None:
        """Record those of the _ASSIGNMENT_DTYPE `assignments` that are this partition's."""
        if not self._counts.size:
            self._counts = self._context.allocate_array((2, self._store.row_count), np.int64)
            self._counts[:] = 0
        own = assignments[assignments["partition"] == self._partition_id]
        self._counts[:, own["row"]] = own["multiplicity"], own["observation_count"]

    def list_observations(self) -> Observations:
        total_count = int(self._counts[1].sum())
        dtypes = np.uint32, np.int64, np.float64
        out = Observations(*(self._context.allocate_array(total_count, dtype) for dtype in dtypes))
        offset = 0
        for start in range(0, self._store.row_count, _BLOCK_ROWS):
            multiplicities, counts = self._counts[:, start : start + _BLOCK_ROWS]
            rows = np.arange(len(counts)).repeat(counts)
            replica_indices = np.arange(len(rows)) - (counts.cumsum() - counts)[rows]
            quotients, remainders = np.divmod(multiplicities[rows], counts[rows])
            block = slice(offset, offset + len(rows))
            out.source_rows[block] = start + rows
            out.source_row_counts[block] = quotients + (replica_indices < remainders)
            out.shares[block] = multiplicities[rows] / counts[rows]
            offset = block.stop
        return out


def plan_observations(bin_mapper: BinMapper, row_count: int, map_selectors: SelectorMapper) -> ObservationPlan | None:
    """Assign the observations on every partition. Return None if the source rows can serve as they are."""
    planner = _Planner(bin_mapper, row_count, map_selectors)
    return planner.assign_observations() if planner.screen_sample() else None


class _Planner:
    def __init__(self, bin_mapper: BinMapper, row_count: int, map_selectors: SelectorMapper) -> None:
        self._bin_mapper = bin_mapper
        self._binnings = list(bin_mapper.binnings.values())
        self._row_count = row_count
        self._map_selectors = map_selectors
        self._min_changed_count = MIN_CHANGED_FRACTION * row_count
        self._sampling_interval = max(row_count // _SAMPLE_ROWS, 1)
        self._discrete_values: Array | None = None

    def screen_sample(self) -> bool:
        """Return whether a sample by hash, which has all copies of its rows, suggests that enough rows will change."""
        sample = self._draw_sample()
        has_inexact_columns = bool(_find_inexact_columns(self._bin_mapper))
        may_be_grid_of_counts = self._bin_mapper.roles.weight and not has_inexact_columns
        shared_row_count = _count_rows_in_shared_cells(sample) * self._sampling_interval
        if shared_row_count < self._min_changed_count and not may_be_grid_of_counts:
            return False
        if has_inexact_columns:
            self._map_selectors(ObservationSelector.hash_exact_values)
            sample = self._draw_sample()
        table = CellTable(sample, self._discrete_values)
        summary = table.summarize_rows().scale_totals(self._sampling_interval)
        counts = ObservationRules(summary, self._binnings, self._row_count).count_observations(table)
        return _count_changed_rows(sample, counts) * self._sampling_interval >= self._min_changed_count

    def assign_observations(self) -> ObservationPlan | None:
        pass_count = math.ceil(self._row_count / min(self._map_selectors(ObservationSelector.get_rows_per_pass)))
        cached_tables = list(self._iter_tables(1)) if pass_count == 1 else None
        summary = merge_summaries([table.summarize_rows() for table in cached_tables or self._iter_tables(pass_count)])
        rules = ObservationRules(summary, self._binnings, self._row_count)
        observation_count = changed_count = 0
        min_share = math.inf
        max_share = 0.0
        for table in cached_tables or self._iter_tables(pass_count):
            counts = rules.count_observations(table)
            assignments = np.empty(len(counts), _ASSIGNMENT_DTYPE)
            assignments[["partition", "row", "multiplicity"]] = table.records[["partition", "row", "multiplicity"]]
            assignments["observation_count"] = counts
            self._map_selectors(ObservationSelector.assign_observations, assignments)
            observation_count += int(counts.sum())
            changed_count += _count_changed_rows(table.records, counts)
            shares = table.records["multiplicity"] / counts
            min_share = shares.min(initial=min_share)
            max_share = shares.max(initial=max_share)
        if changed_count < self._min_changed_count:
            return None
        identifiers = [
            feature
            for feature, binning in enumerate(self._binnings)
            if is_identifier(binning, self._row_count, observation_count)
        ]
        return ObservationPlan(observation_count, float(min_share) if min_share == max_share else None, identifiers)

    def _draw_sample(self) -> Array:
        """Sample pairs of cell and target, since one cell can hold any number of rows."""
        sample = self._count_distinct_rows(HashRange(0, self._sampling_interval, includes_target=True))
        discrete_count = len(sample)
        if not self._bin_mapper.class_binning:
            self._discrete_values = find_discrete_values(sample)
            discrete_count = int(np.count_nonzero(np.isin(sample["target"], self._discrete_values)))
        # Only whole cells show that weights are counts. Cells of discrete targets have few distinct targets.
        if self._bin_mapper.roles.weight and self._sampling_interval > 1 and 2 * discrete_count > len(sample):
            cell_sample = self._count_distinct_rows(HashRange(0, self._sampling_interval))
            return cell_sample if 2 * len(cell_sample) > len(sample) else sample
        return sample

    def _iter_tables(self, pass_count: int) -> Iterator[CellTable]:
        for index in range(pass_count):
            yield CellTable(self._count_distinct_rows(HashRange(index, pass_count)), self._discrete_values)

    def _count_distinct_rows(self, hash_range: HashRange) -> Array:
        step = ObservationSelector.count_distinct_rows
        return merge_distinct_rows(self._map_selectors(step, hash_range, self._row_count))


def _find_inexact_columns(bin_mapper: BinMapper) -> list[int]:
    binnings = bin_mapper.binnings
    return [index for index, binning in binnings.items() if binning.has_merged_values and not binning.is_presorted]


def _count_rows_in_shared_cells(records: Array) -> int:
    cell_indices = np.unique(records["cell"], return_inverse=True)[1]
    cell_sizes = np.bincount(cell_indices, records["multiplicity"])
    return int(cell_sizes[cell_sizes > 1].sum())


def _count_changed_rows(records: Array, observation_counts: Array) -> int:
    """A distinct row that is merged loses all its rows but one, and one that is replicated changes all of them."""
    multiplicities = records["multiplicity"]
    return int(np.where(observation_counts > multiplicities, multiplicities, multiplicities - observation_counts).sum())
