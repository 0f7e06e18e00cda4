"""Tables of distinct rows, which are identified by 64-bit hashes and can be merged across partitions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from duckdb_tree.runtime.arrays import concatenate_records
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.hashing import combine_hash, combine_hash_float, reduce_to_range
from duckdb_tree.runtime.jit import Array, jit_kernel
from duckdb_tree.training.binning.feature_binning import FeatureBinning
from duckdb_tree.training.source_rows import SourceRows

DISTINCT_ROW_DTYPE = np.dtype(
    [
        ("key", np.int64),  # a hash of the cell, the target and the weight
        ("cell", np.int64),  # a hash of the cell
        ("target", np.float64),  # the value, or the class index
        ("weight", np.float64),
        ("probability", np.float64),  # of the cell, if the features were independent
        ("multiplicity", np.int64),
        ("partition", np.int64),  # with `row`, the source row that represents the others
        ("row", np.int64),
    ]
)
_TILE_ROWS = 2048
_BLOCK_ROWS = 1 << 18


class HashRange(NamedTuple):
    """One of `part_count` equal parts of the hashes of cells or, with `includes_target`, of cells and targets."""

    part: int
    part_count: int
    includes_target: bool = False


class DistinctRowCounter:
    """Counts one partition's distinct rows. Until `add_exact_hashes`, the values of a bin count as equal."""

    def __init__(
        self,
        rows: SourceRows,
        row_count: int,
        binnings: Sequence[FeatureBinning],
        partition_id: int,
        context: ExecutionContext,
    ) -> None:
        self._rows = rows
        self._binnings = binnings
        self._partition_id = partition_id
        self._context = context
        self._cells = hash_cells(rows, row_count, binnings, context)

    def add_exact_hashes(self, hashes: Array) -> None:
        """`hashes` is int64 (row_count,), of the values that bins merge."""
        self._cells ^= hashes

    def count_distinct_rows(self, hash_range: HashRange, total_row_count: int) -> Array:
        """Return the DISTINCT_ROW_DTYPE records in a range, sorted by key. `total_row_count` is of all partitions."""

        def count_block(start: int) -> Array:
            selected = np.empty(min(_BLOCK_ROWS, len(self._cells) - start), np.int64)
            selected_count = _select_hash_range(self._rows, self._cells, start, *hash_range, selected)
            return self._count_rows(selected[:selected_count])

        starts = range(0, len(self._cells), _BLOCK_ROWS)
        table = merge_distinct_rows(self._context.parallel_map(count_block, starts, 2 * len(self._cells)))
        table["probability"] = self._compute_probabilities(table["row"], total_row_count)
        return table

    def _count_rows(self, rows: Array) -> Array:
        source = self._rows
        keys = np.empty(len(rows), np.int64)
        hash_distinct_rows(source, self._cells, rows, keys)
        keys, positions, multiplicities = _find_unique_keys(keys)
        rows = rows[positions]
        table = np.zeros(len(rows), DISTINCT_ROW_DTYPE)
        table["key"] = keys
        table["cell"] = self._cells[rows]
        table["target"] = (source.target_values if len(source.target_values) else source.labels)[rows]
        table["weight"] = source.weights[rows] if len(source.weights) else 1
        table["multiplicity"] = multiplicities
        table["partition"] = self._partition_id
        table["row"] = rows
        return table

    def _compute_probabilities(self, rows: Array, total_row_count: int) -> Array:
        probabilities = np.ones(len(rows))
        presorted_values = iter(self._rows.presorted_values)
        for binning, bins in zip(self._binnings, self._rows.binned_features, strict=True):
            if binning.is_presorted:
                row_bins = binning.max_values.searchsorted(next(presorted_values)[rows])  # NaN gets the last bin
            else:
                row_bins = bins[rows]
            probabilities *= _count_rows_per_value(binning, total_row_count)[row_bins] / total_row_count
            if not probabilities.any():
                break
        return probabilities


def hash_cells(
    rows: SourceRows, row_count: int, binnings: Sequence[FeatureBinning], context: ExecutionContext
) -> Array:
    """Return int64 (row_count,): a hash of each row's bins, presorted values, codes and auxiliary values."""
    cells = context.allocate_array(row_count, np.int64)
    features = np.array([index for index, binning in enumerate(binnings) if binning.bin_count], np.int64)

    def hash_range(start: int, stop: int) -> None:
        _hash_cells(rows, features, start, cells[start:stop])

    context.parallel_map_ranges(hash_range, row_count, rows.binned_features.size)
    return cells


def merge_distinct_rows(tables: Sequence[Array]) -> Array:
    """Merge DISTINCT_ROW_DTYPE tables that are sorted by key."""
    if len(tables) == 1:
        return tables[0]
    table = concatenate_records(tables)
    # The representative's partition varies with the key, so that the partitions keep about equal shares.
    table = table.take(np.lexsort((table["key"] ^ table["partition"], table["key"])))
    starts = _find_run_starts(table["key"])
    merged = table.take(starts)
    merged["multiplicity"] = np.add.reduceat(table["multiplicity"], starts)
    return merged


def _find_unique_keys(keys: Array) -> tuple[Array, Array, Array]:
    """As `np.unique` with indices and counts, without its slower stable sort."""
    order = keys.argsort()
    starts = _find_run_starts(keys[order])
    return keys[order[starts]], order[starts], np.diff(starts, append=len(keys))


def _find_run_starts(sorted_keys: Array) -> Array:
    is_start = np.ones(len(sorted_keys), bool)
    is_start[1:] = sorted_keys[1:] != sorted_keys[:-1]
    return is_start.nonzero()[0]


def _count_rows_per_value(binning: FeatureBinning, total_row_count: int) -> Array:
    """Return the row count of each bin, or 0 if it merges values, each of which is then taken to be rare."""
    if not binning.column.is_categorical:
        return np.append(binning.row_counts * (binning.min_values == binning.max_values), binning.missing_count)
    infrequent_count = total_row_count - binning.row_counts.sum() - binning.missing_count
    last_counts = [infrequent_count, binning.missing_count] if binning.has_infrequent else [binning.missing_count]
    return np.append(binning.row_counts, last_counts)


@jit_kernel
def _hash_cells(rows: SourceRows, features: Array, start: int, out: Array) -> None:
    """A sum of the bins times random multipliers, unlike a chain of hashes, takes few vector instructions."""
    for offset in range(0, len(out), _TILE_ROWS):
        tile = out[offset : offset + _TILE_ROWS]
        first_row = start + offset
        for row in range(len(tile)):
            tile[row] = 0
        for feature in features:
            bins = rows.binned_features[feature][first_row:]
            multiplier = combine_hash(0, feature) | 1
            for row in range(len(tile)):
                tile[row] += bins[row] * multiplier
        for index in range(len(rows.presorted_values)):
            values = rows.presorted_values[index][first_row:]
            for row in range(len(tile)):
                tile[row] = combine_hash_float(tile[row], values[row])
        for index in range(len(rows.codes)):
            for row in range(len(tile)):
                tile[row] = combine_hash(tile[row], rows.codes[index, first_row + row])
        for index in range(len(rows.auxiliary_values)):
            for row in range(len(tile)):
                tile[row] = combine_hash_float(tile[row], rows.auxiliary_values[index, first_row + row])


@jit_kernel
def _select_hash_range(
    rows: SourceRows, cells: Array, start: int, part: int, part_count: int, includes_target: bool, out: Array
) -> int:
    """Write the rows in a `HashRange`, among `len(out)` from `start` on, to `out`. Return their count."""
    count = 0
    for row in range(start, start + len(out)):
        target = 0.0
        if includes_target:
            target = rows.target_values[row] if len(rows.target_values) else float(rows.labels[row])
        if reduce_to_range(combine_hash_float(cells[row], target), part_count) == part:
            out[count] = row
            count += 1
    return count


@jit_kernel
def hash_distinct_rows(rows: SourceRows, cells: Array, indices: Array, out: Array) -> None:
    """Write the key of each of the int64 row `indices` to int64 `out`."""
    for position in range(len(indices)):
        row = indices[position]
        key = combine_hash(combine_hash(cells[row], 0), rows.labels[row])
        if len(rows.target_values):
            key = combine_hash_float(key, rows.target_values[row])
        if len(rows.weights):
            key = combine_hash_float(key, rows.weights[row])
        out[position] = key
