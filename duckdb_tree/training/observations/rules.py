"""How many independent observations each distinct row stands for. A table has all distinct rows of its cells."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from duckdb_tree.limits import MAX_ROWS
from duckdb_tree.runtime.jit import Array
from duckdb_tree.training.binning.categorical import HIGH_CARDINALITY
from duckdb_tree.training.binning.feature_binning import FeatureBinning

_CHANCE_FACTOR = 4  # by which a multiplicity may differ from its expectation
_MIN_DISCRETE_FRACTION = 0.001  # of the distinct rows, for a value of a regression target to be like a class
# The evidence that weights are counts.
_MIN_UNIQUE_FRACTION = 0.99
_MIN_MIXED_FRACTION = 0.2
_MIN_MIXED_FRACTION_OF_SHARES = 0.9
_MIN_FILLED_FRACTION = 0.5
_MIN_MEAN_COUNT = 30
_MAX_COUNTED_WEIGHT = 100  # so that no single weight decides
# A row's replicas.
_REPLICA_BUDGET = 100_000
_MIN_REPLICA_LIMIT = 8
_MAX_REPLICA_LIMIT = 1024


class Totals(NamedTuple):
    """Sums over distinct rows."""

    distinct_count: int
    cell_count: int
    pair_count: int  # of cells and targets
    row_count: int
    fractional_count: int  # of weights that are not integers
    weight: int  # of the weights, rounded up and limited to _MAX_COUNTED_WEIGHT
    mixed_weight: int  # the same, for discrete targets in cells that have several targets


class TableSummary(NamedTuple):
    totals: Totals
    common_factor: int  # of the multiplicities
    max_weight: float

    def scale_totals(self, factor: int) -> TableSummary:
        return self._replace(totals=Totals(*(total * factor for total in self.totals)))


def merge_summaries(summaries: Sequence[TableSummary]) -> TableSummary:
    totals, factors, max_weights = zip(*summaries, strict=True)
    return TableSummary(Totals(*map(sum, zip(*totals, strict=True))), math.gcd(*factors), max(max_weights))


def find_discrete_values(sample: Array) -> Array:
    """Return the values of a regression target that several DISTINCT_ROW_DTYPE records have."""
    values, counts = np.unique(sample["target"], return_counts=True)
    return values[counts >= max(2, _MIN_DISCRETE_FRACTION * len(sample))]


def is_identifier(binning: FeatureBinning, row_count: int, observation_count: int) -> bool:
    """Return whether nearly every observation has a category of its own, like the key of a join."""
    if not binning.column.is_categorical:
        return False
    infrequent_count = row_count - int(binning.row_counts.sum()) - binning.missing_count
    # An infrequent row has a category of its own, or one of more than there are bins.
    category_count = len(binning.categories) + infrequent_count
    return category_count > HIGH_CARDINALITY and category_count >= _MIN_UNIQUE_FRACTION * observation_count


class CellTable:
    """DISTINCT_ROW_DTYPE `records`, and what their cells hold. `discrete_values` is None for classes."""

    def __init__(self, records: Array, discrete_values: Array | None) -> None:
        self.records = records
        targets = records["target"]
        self.is_discrete = np.ones(len(records), bool) if discrete_values is None else np.isin(targets, discrete_values)
        cells, cell_indices = np.unique(records["cell"], return_inverse=True)
        target_indices = np.unique(targets, return_inverse=True)[1]
        pairs = np.sort(cell_indices * len(records) + target_indices)
        pairs = pairs[np.diff(pairs, prepend=-1) != 0]
        self.is_mixed = np.bincount(pairs // max(len(records), 1), minlength=len(cells))[cell_indices] > 1
        self._cell_count = len(cells)
        self._pair_count = len(pairs)

    def summarize_rows(self) -> TableSummary:
        multiplicities = self.records["multiplicity"]
        weights = self.records["weight"]
        counted_weights = np.ceil(np.minimum(weights, _MAX_COUNTED_WEIGHT))
        totals = Totals(
            distinct_count=len(self.records),
            cell_count=self._cell_count,
            pair_count=self._pair_count,
            row_count=int(multiplicities.sum()),
            fractional_count=int(np.count_nonzero(np.floor(weights) != weights)),
            weight=int(counted_weights.sum()),
            mixed_weight=int(counted_weights[self.is_mixed & self.is_discrete].sum()),
        )
        return TableSummary(totals, int(np.gcd.reduce(multiplicities)), float(weights.max(initial=0)))


@dataclass(frozen=True)
class ObservationRules:
    summary: TableSummary  # of the whole dataset
    binnings: Sequence[FeatureBinning]
    row_count: int

    def count_observations(self, table: CellTable) -> Array:
        """Return int64 (distinct_count,): the observations of each distinct row, at least 1."""
        multiplicities = table.records["multiplicity"] // self._fan_out
        if self._replicas_per_weight:
            replica_counts = np.ceil(table.records["weight"] * multiplicities * self._replicas_per_weight)
            return replica_counts.clip(1, self._replica_limit).astype(np.int64)
        expected_counts = table.records["probability"] * (self.row_count / self._fan_out)
        is_likely = multiplicities <= _CHANCE_FACTOR * expected_counts
        # A continuous target repeats by chance only if the cell determines it.
        is_determined = ~table.is_mixed & (expected_counts <= _CHANCE_FACTOR * multiplicities)
        is_independent = np.where(table.is_discrete, is_likely | table.is_mixed, is_likely & is_determined)
        is_frequent = multiplicities >= self.summary.totals.distinct_count
        return np.where(is_independent | is_frequent, multiplicities, 1)

    @cached_property
    def _fan_out(self) -> int:
        """The factor by which every row was repeated. Few rows with a large factor are a balanced design instead."""
        factor = max(self.summary.common_factor, 1)
        return factor if factor**2 < self.summary.totals.distinct_count and not self._is_lookup_table else 1

    @cached_property
    def _varying_binnings(self) -> list[FeatureBinning]:
        return [binning for binning in self.binnings if _count_values(binning) > 1]

    @property
    def _is_lookup_table(self) -> bool:
        return [binning.column.is_categorical for binning in self._varying_binnings] == [True]

    @property
    def _fills_feature_space(self) -> bool:
        """A single numerical feature does so trivially, which is no evidence."""
        binnings = self._varying_binnings
        if any(binning.has_merged_values for binning in binnings) or not (len(binnings) > 1 or self._is_lookup_table):
            return False
        return self.summary.totals.cell_count / _MIN_FILLED_FRACTION >= math.prod(map(_count_values, binnings))

    @cached_property
    def _replica_limit(self) -> int:
        distinct_count = self.summary.totals.distinct_count
        limit = min(max(_REPLICA_BUDGET // distinct_count, _MIN_REPLICA_LIMIT), _MAX_REPLICA_LIMIT)
        return max(min(limit, MAX_ROWS // distinct_count), 1)

    @cached_property
    def _replicas_per_weight(self) -> float:
        """0 unless the table is the result of a GROUP BY, whose weights are counts or shares of a cell."""
        totals = self.summary.totals
        if not totals.row_count or totals.pair_count * self._fan_out < _MIN_UNIQUE_FRACTION * totals.row_count:
            return 0.0
        mixed_fraction = totals.mixed_weight / totals.weight
        if totals.fractional_count:
            has_shares = mixed_fraction >= _MIN_MIXED_FRACTION_OF_SHARES and self._fills_feature_space
            # Shares do not say how many rows they stand for, so they get far fewer replicas than counts may.
            return self._replica_limit / _MIN_REPLICA_LIMIT / self.summary.max_weight if has_shares else 0.0
        has_one_row_per_cell = totals.cell_count >= _MIN_UNIQUE_FRACTION * totals.pair_count
        has_large_counts = totals.weight >= _MIN_MEAN_COUNT * totals.distinct_count
        is_full_grid = has_one_row_per_cell and has_large_counts and self._fills_feature_space
        return 1.0 if mixed_fraction >= _MIN_MIXED_FRACTION or is_full_grid else 0.0


def _count_values(binning: FeatureBinning) -> int:
    return len(binning.row_counts) + binning.has_infrequent + binning.has_missing
