"""The inputs, outputs and scratch buffers of the split search.

A statistic is an int64 sum over rows, such as the count of one class: see `Target` and `RowStatistics`. A histogram is
an int64 array (statistic, global bin), where the global bins are the bins of all features, concatenated.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from duckdb_tree.limits import MAX_ROWS
from duckdb_tree.runtime.arrays import concatenate_ranges
from duckdb_tree.runtime.jit import Array, Record, jit_inline
from duckdb_tree.training.binning.feature_binning import FeatureBinning
from duckdb_tree.training.objective.target import Target

CANDIDATE_BLOCK_SIZE = 1024  # the number of candidate splits whose gains are computed together
_BINS_PER_CACHE_LINE = 8
_MIN_PADDED_BINS = 64

# A row goes left if its bin is at most `left_bin`, is a left category, or is the missing bin and `missing_goes_left`.
SPLIT_INFO_DTYPE = np.dtype(
    [
        ("gain", np.float64),
        ("penalized_gain", np.float64),  # the gain less what a high-cardinality feature gains by chance
        ("sum_squared_error", np.float64),  # of the unsplit node, for regression
        ("kind", np.int32),
        ("feature", np.int32),
        ("left_bin", np.int64),  # the bins on either side of a threshold; for a presorted feature, the values' bits
        ("right_bin", np.int64),
        ("category_offset", np.int64),  # with `category_count`, a range of `SplitBatch.left_categories`
        ("category_count", np.int32),
        ("missing_goes_left", np.int16),
        ("saw_missing", np.int16),
    ]
)

FEATURE_LAYOUT_DTYPE = np.dtype(
    [
        ("bin_offset", np.int64),  # the global bin of the feature's bin 0
        ("bin_count", np.int64),  # 0 for a presorted feature
        ("missing_bin", np.int64),  # or -1
        ("infrequent_bin", np.int64),  # or -1
        ("category_count", np.int64),  # including the infrequent bin; 0 for a numerical feature
        ("presorted_index", np.int64),  # the index among the presorted features, or -1
    ]
)


def create_feature_layout(binnings: Sequence[FeatureBinning]) -> Array:
    """Return FEATURE_LAYOUT_DTYPE (feature_count,)."""
    records = []
    bin_offset = 0
    presorted_count = 0
    for binning in binnings:
        bin_count = binning.bin_count
        category_count = len(binning.categories)
        if binning.has_infrequent:
            category_count += 1
        missing_bin = bin_count - 1 if binning.has_missing else -1
        infrequent_bin = category_count - 1 if binning.has_infrequent else -1
        presorted_index = -1 if bin_count else presorted_count
        records.append((bin_offset, bin_count, missing_bin, infrequent_bin, category_count, presorted_index))
        bin_offset += _pad_bin_count(bin_count)
        if binning.is_presorted:
            presorted_count += 1
    return np.array(records, FEATURE_LAYOUT_DTYPE)


def _pad_bin_count(bin_count: int) -> int:
    """Pad to an odd number of cache lines, or the most frequent bins of all features could map to one cache set."""
    if bin_count < _MIN_PADDED_BINS:
        return bin_count
    line_count = math.ceil(bin_count / _BINS_PER_CACHE_LINE)
    return (line_count | 1) * _BINS_PER_CACHE_LINE


@jit_inline
def count_value_bins(layout: Record) -> int:
    """Return the number of bins before the missing bin of a FEATURE_LAYOUT_DTYPE record."""
    bin_count = int(layout["bin_count"])
    return bin_count - 1 if layout["missing_bin"] >= 0 else bin_count


def count_global_bins(feature_layout: Array) -> int:
    """Return the width of a histogram of all features."""
    return int((feature_layout["bin_offset"] + feature_layout["bin_count"]).max(initial=0))


class StatisticsLayout(NamedTuple):
    """The meaning of each statistic. Without weights, `weight_index` equals `row_count_index`."""

    target_count: int  # the leading statistics: one for each class, or the sum of a regression target
    stored_count: int  # the statistics in a histogram; if that is `target_count`, the row count is their sum
    weight_index: int
    row_count_index: int  # the last statistic
    is_regression: bool

    @classmethod
    def from_target(cls, target: Target) -> StatisticsLayout:
        stored_count = target.statistic_count if target.has_quantized_values else target.target_count
        return cls(target.target_count, stored_count, target.weight_index, target.row_count_index, target.is_regression)


class Constraint(NamedTuple):
    """What monotone.py requires of the means of a split's children."""

    direction: int  # the sign of the right mean less the left one, or 0 for any
    lower: float  # the means are clamped to these bounds, which are finite only in boosting
    upper: float


class SplitParameters(NamedTuple):
    is_entropy: bool = False  # otherwise the criterion is Gini impurity or squared error
    min_leaf_rows: int = 1
    # The search sets these two for each node and feature.
    constraint: Constraint = Constraint(0, -np.inf, np.inf)
    missing_row_count: int = 0  # a right side of this size has only missing values, to which no direction applies

    @classmethod
    def from_options(cls, target: Target, criterion: str = "gini", min_leaf_rows: int = 1) -> SplitParameters:
        return cls(criterion == "entropy" and not target.is_regression, min(min_leaf_rows, MAX_ROWS))


class SearchNode(NamedTuple):
    """The node whose candidate splits are evaluated."""

    sums: Array  # int64 (statistic_count,)
    active_statistics: Array  # int64: the indices of the stored statistics, ascending, less the absent classes
    layout: StatisticsLayout
    parameters: SplitParameters


class FeatureHistogram(NamedTuple):
    """The part of a node's histogram that belongs to one feature."""

    feature: int
    histogram: Array
    bins: Array  # int64: the feature's non-empty bins as indices into axis 1 of `histogram`, ascending


class BestSplit(NamedTuple):
    """One node's entry of a SplitBatch, which the search overwrites whenever it finds a better split."""

    split: Record
    left_sums: Array  # int64 (statistic_count,)
    left_categories: Array  # of the whole batch


class SplitScratch(NamedTuple):
    """Per-thread buffers."""

    candidate_sums: Array  # float64 (statistic_count + 1, candidate): left sums, with the gains in the last row
    running_sums: Array  # int64 (3, statistic_count)
    active_statistics: Array  # int64 (statistic_count,)
    bins: Array  # int64 (3, max_bin_count + 1)

    @classmethod
    def allocate_buffers(cls, layout: StatisticsLayout, max_bin_count: int) -> SplitScratch:
        statistic_count = layout.row_count_index + 1
        # The padding keeps the rows from mapping to the same cache sets.
        candidate_sums = np.empty((statistic_count + 1, CANDIDATE_BLOCK_SIZE + 8))
        return cls(
            candidate_sums=candidate_sums,
            running_sums=np.empty((3, statistic_count), np.int64),
            active_statistics=np.empty(statistic_count, np.int64),
            bins=np.empty((3, max_bin_count + 1), np.int64),
        )


class SplitBatch(NamedTuple):
    """The best split of each node of a batch."""

    best_splits: Array  # SPLIT_INFO_DTYPE (node_count,)
    left_sums: Array  # int64 (node_count, statistic_count)
    left_categories: Array  # uint16: the bins that the categorical splits send left, in any order

    @classmethod
    def allocate_buffers(cls, node_sums: Array, max_category_count: int) -> SplitBatch:
        """Return a batch of leaves, with capacity for the left categories of any split."""
        best_splits = np.zeros(len(node_sums), SPLIT_INFO_DTYPE)
        best_splits["penalized_gain"] = -np.inf
        if not max_category_count:
            return cls(best_splits, np.empty_like(node_sums), np.empty(0, np.uint16))
        capacities = np.minimum(node_sums[:, -1], max_category_count)
        stops = capacities.cumsum()
        best_splits["category_offset"] = stops - capacities
        return cls(best_splits, np.empty_like(node_sums), np.empty(stops[-1], np.uint16))

    def compact_categories(self, category_offset: int = 0) -> SplitBatch:
        """Return the batch without the unused capacity of `left_categories`, with offsets from `category_offset`."""
        if not len(self.left_categories):
            return self
        best_splits = self.best_splits.copy()
        counts = self.best_splits["category_count"]
        best_splits["category_offset"] = category_offset + counts.cumsum() - counts
        used_indices = concatenate_ranges(self.best_splits["category_offset"], counts)
        return SplitBatch(best_splits, self.left_sums, self.left_categories[used_indices])
