"""Tail splits, each of which sends one feature's rarest values to a leaf.

A random split lies between training values, so it cannot tell a value far beyond them from the largest one, nor notice
a new category or a first NULL. A tail split can, because its leaf may be empty.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from duckdb_tree.data.column_types import Column, TypeCategory
from duckdb_tree.model.tree import CATEGORICAL, IS_MISSING, THRESHOLD
from duckdb_tree.runtime.jit import Array
from duckdb_tree.training.binning.feature_binning import FeatureBinning
from duckdb_tree.training.growth.thresholds import get_column_precision

_MAX_TAIL_FRACTION = 0.02
# A tail is surprising if it has fewer rows than this fraction of the table, plus this count.
_UNSURPRISING_FRACTION = 0.002
_UNSURPRISING_ROW_COUNT = 4
_PRIOR_ROW_COUNT = 0.5
_OUTER_QUANTILE = 0.01  # the spread of a column is the distance between this quantile and its complement
_FENCE_DISTANCES = (0.5, 2, 8, 32, 128)  # in spreads, beyond those quantiles
_MIN_FUTURE_DISTANCE = 2  # new rows are expected to be later than the training rows
_ROUNDING_FRACTION = 0.2  # of a fence's distance, by which it may move to a round number
_CATEGORY_ROW_LIMITS = (0, 1, 4, 16, 64, 256)
_TEMPORAL_RANGE = -6e16, 2.5e17  # in microseconds: the years that have four digits
_NUMBER_RANGE = -1e300, 1e300
_FLOAT_RANGE = -1e38, 1e38


class TailSplit(NamedTuple):
    kind: int  # as `Tree.split_kind`
    tail_row_count: int  # the training rows that are at least as extreme as the values in its leaf
    is_lower_tail: bool = False  # whether the leaf is the first child
    gap: tuple[float, float] = (0.0, 0.0)  # of a THRESHOLD: no training value is above the first and below the second
    common_categories: Array = np.empty(0, np.int64)  # those of the first child

    def compute_surprise(self, row_count: int) -> float:
        """Return about the log of how much rarer the tail is than one that is not surprising."""
        unsurprising_count = _UNSURPRISING_FRACTION * row_count + _UNSURPRISING_ROW_COUNT
        return math.log1p(unsurprising_count / (self.tail_row_count + _PRIOR_ROW_COUNT))


def plan_tail_splits(binning: FeatureBinning, values: Array) -> list[TailSplit]:
    """Return a feature's splits, in the order in which a row passes them. `values` is as in `TrainingRows`."""
    present_values = np.sort(values[~np.isnan(values)])
    splits = [TailSplit(IS_MISSING, len(values) - len(present_values))]
    if not len(present_values):
        return [TailSplit(IS_MISSING, 0, is_lower_tail=True)]
    if binning.column.is_categorical:
        splits += _order_nested_tails(_iter_category_tails(present_values, len(binning.categories)))
    elif binning.column.type_category is not TypeCategory.TIME and np.isfinite(present_values).any():
        splits += _order_nested_tails(_iter_fences(binning.column, present_values, is_lower_tail=True))
        splits += _order_nested_tails(_iter_fences(binning.column, present_values, is_lower_tail=False))
    return [split for split in splits if split.tail_row_count <= _MAX_TAIL_FRACTION * len(values)]


def _order_nested_tails(splits: Iterator[TailSplit]) -> list[TailSplit]:
    """Of `splits`, which go from wide tails to narrow ones, keep the widest for each row count. The rarest is first."""
    split_by_count: dict[int, TailSplit] = {}
    for split in splits:
        split_by_count.setdefault(split.tail_row_count, split)
        if not split.tail_row_count:
            break
    return [split_by_count[count] for count in sorted(split_by_count)]


def _iter_category_tails(values: Array, category_count: int) -> Iterator[TailSplit]:
    row_counts = np.bincount(values.astype(np.int64), minlength=category_count)[:category_count]
    for row_limit in reversed(_CATEGORY_ROW_LIMITS):
        common_categories = (row_counts > row_limit).nonzero()[0]
        # New categories are about as frequent as those that training saw once (Good, 1953), so they share a tail.
        tail_row_count = len(values) - int(row_counts[row_counts > max(row_limit, 1)].sum())
        if len(common_categories):
            yield TailSplit(CATEGORICAL, tail_row_count, common_categories=common_categories)


def _iter_fences(column: Column, sorted_values: Array, is_lower_tail: bool) -> Iterator[TailSplit]:
    """The last fence is beyond all finite values."""
    finite_values = sorted_values[np.isfinite(sorted_values)]
    outer_count = int(_OUTER_QUANTILE * len(finite_values))
    low = finite_values.item(outer_count)
    high = finite_values.item(-1 - outer_count)
    min_step, is_temporal, is_float32 = get_column_precision(column)
    min_fence, max_fence = _TEMPORAL_RANGE if is_temporal else _FLOAT_RANGE if is_float32 else _NUMBER_RANGE
    min_factor = _MIN_FUTURE_DISTANCE if column.type_category is TypeCategory.TIMESTAMP and not is_lower_tail else 0
    distances = [factor * (high - low) for factor in _FENCE_DISTANCES if factor >= min_factor]
    distances.append(max(2, min_factor) * (finite_values.item(-1) - finite_values.item(0)))
    for distance in sorted(distances):
        # A constant column still needs a fence below its value.
        fence = low - max(distance, min_step, 1e-6 * abs(low), 1e-30) if is_lower_tail else high + distance
        if not min_fence < fence < max_fence:
            return
        if min_step and distance:
            fence = math.floor(fence / min_step) * min_step
        if is_float32:
            fence = float(np.float32(fence))
        left_count = int(sorted_values.searchsorted(fence, "right"))
        next_value = sorted_values.item(left_count) if left_count < len(sorted_values) else math.inf
        gap = fence, min(next_value, fence + _ROUNDING_FRACTION * distance)
        tail_row_count = left_count if is_lower_tail else len(sorted_values) - left_count
        yield TailSplit(THRESHOLD, tail_row_count, is_lower_tail, gap)
