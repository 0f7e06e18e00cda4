"""The distribution of each feature in the training rows, which a model's info stores for drift detection."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from duckdb_tree.data.column_types import Column
from duckdb_tree.errors import TreeError
from duckdb_tree.runtime.jit import Array, jit_holding_gil

SUMMARY_KEY = "feature_summary"  # in info: a map from a feature's name to its `format_entry`
NUMERICAL_BIN_COUNT = 10
_MAX_COUNT = 2**53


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
            keys, counts = list(entry[_get_keys_name(column)]), [*entry["counts"], entry["missing"]]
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
    """Merge each feature's adjacent bins whose middle rows are in the same one of `max_bin_count` quantiles.

    int64 `row_counts` concatenates `lengths[i]` bins of each feature. Return int64 arrays: the index in `row_counts` at
    which each merged bin starts, and each feature's number of merged bins.
    """
    starts, merged_lengths = np.empty(len(row_counts), np.int64), np.array(lengths, np.int64)
    return starts[: _find_merged_starts(row_counts, max_bin_count, merged_lengths, starts)], merged_lengths


@jit_holding_gil
def _find_merged_starts(row_counts: Array, max_bin_count: int, lengths: Array, starts: Array) -> int:
    """Replace `lengths` with the merged lengths, and return their sum."""
    stop = merged_count = 0
    for feature in range(len(lengths)):
        start, stop, total = stop, stop + lengths[feature], 0
        for index in range(start, stop):
            total += row_counts[index]
        lengths[feature], cumulative, quantile_stop = 0, 0, 0
        for index in range(start, stop):
            middle = (2 * cumulative + row_counts[index]) * max_bin_count  # a quantile spans 2 × total
            if middle >= quantile_stop:
                quantile = middle // max(2 * total, 1) + 1
                quantile_stop = max(2 * total, 1) * (quantile + (quantile == max_bin_count))
                starts[merged_count] = index
                merged_count += 1
                lengths[feature] += 1
            cumulative += row_counts[index]
    return merged_count
