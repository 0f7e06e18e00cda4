"""The statistics and bins that consecutive ranges of a dataset's rows would have as tables of their own."""

from dataclasses import replace

import numpy as np

from duckdb_tree.data.column_store import COLUMN_STATISTICS_DTYPE, SEGMENT_DTYPE, pack_segment
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.jit import Array, jit_kernel
from duckdb_tree.runtime.sorting import MISSING_RANK, ROW_INDEX_MASK
from duckdb_tree.training.binning.feature_binning import FeatureBinning
from duckdb_tree.training.binning.short_columns import fit_short_columns
from duckdb_tree.training.dataset import BinnedDataset
from duckdb_tree.training.observations.distinct_rows import hash_cells, hash_distinct_rows


class RowRanges:
    """A dataset that is passed in must have only presorted numerical features, and no infrequent categories."""

    def __init__(self, row_counts: Array) -> None:
        self.row_counts = row_counts
        self.offsets = np.concatenate([[0], row_counts.cumsum()])
        self._range_by_row = np.arange(len(row_counts), dtype=np.int32).repeat(row_counts)

    def get_slice(self, index: int) -> slice:
        return slice(self.offsets.item(index), self.offsets.item(index + 1))

    def describe_values(self, values: Array) -> Array:
        """Return the COLUMN_STATISTICS_DTYPE (range_count,) statistics of float64 (row_count,) `values`."""
        indices = np.arange(len(self.row_counts))
        return self._create_segments(values[None], np.zeros_like(indices), indices)[0]

    def count_repeated_rows(self, dataset: BinnedDataset, context: ExecutionContext) -> Array:
        """Return int64 (range_count,): how many rows equal an earlier one of their range."""
        cells = hash_cells(dataset.source_arrays, dataset.row_count, dataset.binnings, context)
        keys = np.empty(dataset.row_count, np.int64)
        hash_distinct_rows(dataset.source_arrays, cells, np.arange(dataset.row_count), keys)
        keys += self._range_by_row  # equal rows of different ranges then differ
        order = keys.argsort()
        repeated_rows = order[1:][np.diff(keys[order]) == 0]
        return np.bincount(self._range_by_row[repeated_rows], minlength=len(self.row_counts))

    def count_bins(self, dataset: BinnedDataset, sort_keys: Array, max_bins: int) -> tuple[Array, Array]:
        """Return int64 (range_count, feature_count): each `bin_count`, with exact splits, and each category count."""
        value_counts, has_missing = np.zeros((2, len(dataset.binnings), len(self.row_counts)), np.int64)
        lists = iter(sort_keys)
        last_ranks = np.empty(len(self.row_counts), np.int64)
        for feature, binning in enumerate(dataset.binnings):
            if binning.is_presorted:
                _count_ranks(next(lists), self._range_by_row, last_ranks, value_counts[feature], has_missing[feature])
            else:
                is_filled = self._count_rows(dataset, feature) > 0
                value_counts[feature], has_missing[feature] = is_filled[:, :-1].sum(axis=1), is_filled[:, -1]
        is_categorical = np.array([binning.column.is_categorical for binning in dataset.binnings])
        bin_counts = (value_counts + has_missing).T * (is_categorical | (max_bins >= value_counts.T))
        return bin_counts, np.ascontiguousarray(value_counts.T * is_categorical)

    def fit_bins(self, dataset: BinnedDataset, indices: Array, features: Array, max_bins: int) -> list[FeatureBinning]:
        """Return the binning of `features[i]` in the range `indices[i]`, for its bins and counts only."""
        is_categorical = np.array([binning.column.is_categorical for binning in dataset.binnings])
        is_merged = ~is_categorical[features] & (self.row_counts[indices] > max_bins)
        columns = [dataset.binnings[feature].column for feature in features[is_merged].tolist()]
        value_rows = (~is_categorical).cumsum() - 1
        statistics, segments, _buffer = self._create_segments(
            dataset.presorted_values, value_rows[features[is_merged]], indices[is_merged]
        )
        merged_binnings = iter(fit_short_columns(columns, statistics, segments, max_bins))
        row_counts = {feature: self._count_rows(dataset, feature) for feature in is_categorical.nonzero()[0].tolist()}

        def fit_binning(index: int, feature: int, may_merge_values: bool) -> FeatureBinning:
            binning = dataset.binnings[feature]
            if feature in row_counts:
                return _select_categories(binning, row_counts[feature][index])
            if may_merge_values:
                return next(merged_binnings)
            return _bin_each_value(binning, dataset.presorted_values[value_rows[feature], self.get_slice(index)])

        return list(map(fit_binning, indices.tolist(), features.tolist(), is_merged.tolist(), strict=True))

    def _count_rows(self, dataset: BinnedDataset, feature: int) -> Array:
        """Return int64 (range_count, value bin count + 1): the rows in each bin, and last the missing ones."""
        width = len(dataset.binnings[feature].row_counts) + 1
        bins = dataset.binned_features[feature]
        cells = self._range_by_row * width + bins[: dataset.row_count]
        return np.bincount(cells, minlength=len(self.row_counts) * width).reshape(-1, width)

    def _create_segments(self, values: Array, columns: Array, indices: Array) -> tuple[Array, Array, Array]:
        """Store the range `indices[i]` of float64 `values[columns[i]]` as one segment.

        Return the COLUMN_STATISTICS_DTYPE (count,) statistics, the SEGMENT_DTYPE (count, 1) segments, and their memory.
        """
        statistics = np.zeros(len(indices), COLUMN_STATISTICS_DTYPE)
        segments = np.empty((len(indices), 1), SEGMENT_DTYPE)
        statistics[["min_value", "max_value", "min_nonzero_magnitude"]] = np.inf, -np.inf, np.inf
        buffer = np.empty(self.row_counts[indices].sum())
        scratch = np.empty(self.row_counts.max(), np.uint8)
        bounds = np.array([columns, self.offsets[indices], self.offsets[indices + 1]])
        _store_segments(np.ascontiguousarray(values), bounds, buffer, scratch, segments, statistics)
        return statistics, segments, buffer


def _bin_each_value(binning: FeatureBinning, values: Array) -> FeatureBinning:
    """Sorting a few values is several times faster than refining a sketch until it separates them."""
    present_values = values[~np.isnan(values)]
    distinct_values, row_counts = np.unique(present_values, return_counts=True)
    return FeatureBinning(
        column=binning.column,
        has_nan=binning.has_nan,
        row_counts=row_counts,
        missing_count=len(values) - len(present_values),
        min_values=distinct_values,
        max_values=distinct_values,
    )


def _select_categories(binning: FeatureBinning, row_counts: Array) -> FeatureBinning:
    present = row_counts[:-1].nonzero()[0]
    categories = [binning.categories[index] for index in present.tolist()]
    return replace(binning, categories=categories, row_counts=row_counts[present], missing_count=row_counts.item(-1))


@jit_kernel
def _store_segments(
    values: Array, bounds: Array, buffer: Array, scratch: Array, segments: Array, statistics: Array
) -> None:
    offset = 0
    for index in range(len(segments)):
        source = values[bounds[0, index], bounds[1, index] : bounds[2, index]]
        copy = buffer[offset : offset + len(source)]
        for row in range(len(source)):
            copy[row] = source[row]
        offset += pack_segment(copy, segments[index, 0], statistics[index], scratch)


@jit_kernel
def _count_ranks(keys: Array, range_by_row: Array, last_ranks: Array, value_counts: Array, has_missing: Array) -> None:
    """Count the distinct values of each range in one feature's sort keys."""
    for index in range(len(last_ranks)):
        last_ranks[index] = MISSING_RANK
    for key in keys:
        index = range_by_row[key & ROW_INDEX_MASK]
        rank = key >> 32
        if rank == MISSING_RANK:
            has_missing[index] = 1
        else:
            value_counts[index] += rank != last_ranks[index]
            last_ranks[index] = rank
