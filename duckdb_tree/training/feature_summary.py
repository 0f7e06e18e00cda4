"""A batch model's feature summary. It derives from the counts of binning, so it takes no pass over the rows."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from duckdb_tree.model.feature_summary import NUMERICAL_BIN_COUNT, FeatureSummary, merge_bins
from duckdb_tree.runtime.jit import Array, jit_holding_gil
from duckdb_tree.training.binning.feature_binning import FeatureBinning
from duckdb_tree.training.growth.thresholds import PRECISION_DTYPE, choose_threshold, get_column_precision

_MIN_THRESHOLD = np.finfo(np.float64).min  # JSON has no minus infinity


def summarize_features(binnings: Sequence[FeatureBinning], row_count: int) -> dict[str, Any]:
    """Return the value of SUMMARY_KEY for these features."""
    entries = list_summary_entries(binnings, [row_count] * len(binnings))
    return {binning.column.name: entry for binning, entry in zip(binnings, entries, strict=True)}


def list_summary_entries(binnings: Sequence[FeatureBinning], row_counts: Sequence[int]) -> list[dict[str, Any]]:
    """`row_counts` has the number of rows that each binning was fitted on."""
    numerical = iter(_summarize_numerical([binning for binning in binnings if not binning.column.is_categorical]))
    entries = []
    for binning, row_count in zip(binnings, row_counts, strict=True):
        summary = _summarize_categorical(binning, row_count) if binning.column.is_categorical else next(numerical)
        entries.append(summary.format_entry(binning.column))
    return entries


def _summarize_categorical(binning: FeatureBinning, row_count: int) -> FeatureSummary:
    counts = binning.row_counts.tolist()
    missing_count = binning.missing_count
    return FeatureSummary(binning.categories, [*counts, row_count - missing_count - sum(counts)], missing_count)


def _summarize_numerical(binnings: Sequence[FeatureBinning]) -> list[FeatureSummary]:
    """All features share each array operation, whose fixed cost matters to a small model."""
    if not binnings:
        return []
    row_counts = np.concatenate([binning.row_counts for binning in binnings])
    starts, lengths = merge_bins(row_counts, [len(binning.row_counts) for binning in binnings], NUMERICAL_BIN_COUNT)
    min_values = np.concatenate([binning.min_values for binning in binnings])
    max_values = np.concatenate([binning.max_values for binning in binnings])
    precisions = np.array([get_column_precision(binning.column) for binning in binnings], PRECISION_DTYPE)
    stops = lengths.cumsum()
    lower_bounds = np.empty(len(starts))
    _fill_lower_bounds(precisions, min_values, max_values, starts, stops, lower_bounds)
    thresholds = lower_bounds.tolist()
    counts = np.add.reduceat(row_counts, starts).tolist()
    return [
        FeatureSummary(thresholds[start + 1 : stop], counts[start:stop], binning.missing_count)
        for binning, (start, stop) in zip(binnings, itertools.pairwise([0, *stops.tolist()]), strict=True)
    ]


@jit_holding_gil
def _fill_lower_bounds(
    precisions: Array, min_values: Array, max_values: Array, starts: Array, stops: Array, out: Array
) -> None:
    """Write a threshold below each merged bin but a feature's first. `stops` has the end of each feature's bins."""
    for feature in range(len(stops)):
        first_bin = stops[feature - 1] if feature else 0
        for index in range(first_bin + 1, stops[feature]):
            low = max_values[starts[index] - 1]
            high = min_values[starts[index]]
            out[index] = max(choose_threshold(precisions[feature], low, high), _MIN_THRESHOLD)
