"""The distribution of each feature in the training rows, which a model's info stores for drift detection."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from duckdb_tree.data.column_types import Column
from duckdb_tree.errors import TreeError
from duckdb_tree.runtime.jit import Array, jit_holding_gil, jit_inline

SUMMARY_KEY = "feature_summary"  # in info: a map from a feature's name to its `format_entry`
NUMERICAL_BIN_COUNT = 10
_MAX_COUNT = 2**53
_NO_QUANTILE = -1


class FeatureSummary(NamedTuple):
    """`counts` has one more element than `keys`: the rows above the last threshold, or of an unlisted category."""

    keys: list[Any]  # categories as text, or ascending thresholds: the inclusive upper bounds of the bins
    counts: list[int]
    missing_count: int

    def format_entry(self, column: Column) -> dict[str, Any]:
        return {_get_keys_name(column): self.keys, "counts": self.counts, "missing": self.missing_count}

    @classmethod
    def parse_entry(cls, entries: Any, column: Column) -> FeatureSummary:
        """Return the summary of `column` in the value of SUMMARY_KEY, which may have been edited."""
        try:
            entry = entries[column.name]
            keys = list(entry[_get_keys_name(column)])
            counts = [*entry["counts"], entry["missing"]]
            is_valid = all(isinstance(count, int) and count >= 0 for count in counts) and 0 < sum(counts) < _MAX_COUNT
            if column.is_categorical:
                is_valid &= all(isinstance(key, str) for key in keys) and len(set(keys)) == len(keys)
            else:
                is_valid &= all(map(math.isfinite, keys)) and all(a <= b for a, b in itertools.pairwise(keys))
            if is_valid and len(counts) == len(keys) + 2:
                return cls(keys, counts[:-1], counts[-1])
        except TypeError, KeyError, OverflowError:
            pass
        reason = f"the model is invalid: its info has no consistent {SUMMARY_KEY} for {column.name!r}"
        raise TreeError(reason, "use the info that training wrote")


def _get_keys_name(column: Column) -> str:
    return "categories" if column.is_categorical else "thresholds"


def merge_bins(row_counts: Array, lengths: list[int], max_bin_count: int) -> tuple[Array, Array]:
    """Merge each feature's adjacent bins into about `max_bin_count` bins with equal row counts, and under twice that.

    A bin that has more than its share of the rows stays alone, and the other rows share the remaining bins. Otherwise
    one frequent value, such as 0, would leave a single bin for all other values.

    int64 `row_counts` concatenates `lengths[i]` bins of each feature. Return int64 arrays: the index in `row_counts` at
    which each merged bin starts, and each feature's number of merged bins.
    """
    is_start = np.zeros(len(row_counts), np.bool_)
    offsets = np.cumsum([0, *lengths])
    _mark_merged_starts(row_counts, offsets, max_bin_count, is_start)
    starts = is_start.nonzero()[0]
    return starts, np.diff(starts.searchsorted(offsets))


@jit_holding_gil
def _mark_merged_starts(row_counts: Array, offsets: Array, max_bin_count: int, is_start: Array) -> None:
    for feature in range(len(offsets) - 1):
        start = offsets[feature]
        stop = offsets[feature + 1]
        shared_row_count, shared_bin_count = _exclude_frequent_bins(row_counts[start:stop], max_bin_count)
        cumulative_count = 0
        previous_quantile = _NO_QUANTILE
        for index in range(start, stop):
            row_count = row_counts[index]
            if row_count * shared_bin_count > shared_row_count:
                is_start[index] = True
                previous_quantile = _NO_QUANTILE
            elif row_count:
                middle_row = cumulative_count + row_count / 2
                quantile = int(middle_row * shared_bin_count / shared_row_count)
                is_start[index] = quantile != previous_quantile
                previous_quantile = quantile
                cumulative_count += row_count
        if start < stop:
            is_start[start] = True


@jit_inline
def _exclude_frequent_bins(row_counts: Array, max_bin_count: int) -> tuple[int, int]:
    """Return the rows and the merged bins that remain once each bin with more than its share has its own."""
    shared_row_count = 0
    for row_count in row_counts:  # a kernel that calls `sum` imports numba's compiler when it is loaded
        shared_row_count += row_count
    shared_bin_count = max_bin_count
    while True:
        remaining_row_count = 0
        remaining_bin_count = max_bin_count
        for row_count in row_counts:
            if row_count * shared_bin_count > shared_row_count:
                remaining_bin_count -= 1
            else:
                remaining_row_count += row_count
        if remaining_bin_count == shared_bin_count:
            return shared_row_count, shared_bin_count
        shared_row_count = remaining_row_count
        shared_bin_count = remaining_bin_count
