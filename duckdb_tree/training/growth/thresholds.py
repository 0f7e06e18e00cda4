"""The choice of a round threshold in the gap between the values on the two sides of a split.

A threshold never lies inside a bin, so a row's bin decides its side even if the row was not in the node's sample.
"""

import functools
from collections.abc import Sequence

import numpy as np

from duckdb_tree.data.column_types import MICROSECONDS_PER_DAY, Column, TypeCategory
from duckdb_tree.model.tree import THRESHOLD
from duckdb_tree.runtime.intrinsics import bits_to_float
from duckdb_tree.runtime.jit import Array, Record, jit_inline, jit_internal, jit_kernel
from duckdb_tree.training.binning.feature_binning import FeatureBinning

# `min_step` is the resolution of the column's type, in microseconds for a temporal type, or 0 for floating point.
PRECISION_DTYPE = np.dtype([("min_step", np.float64), ("is_temporal", np.int32), ("is_float32", np.int32)])
_TIME_STEPS = np.array([MICROSECONDS_PER_DAY, 3600e6, 600e6, 60e6, 1e7, 1e6, 1e5, 1e4, 1e3, 100, 10, 1])
_MIN_TIME_STEPS = {"DATE": MICROSECONDS_PER_DAY, "TIMESTAMP_S": 1e6, "TIMESTAMP_MS": 1e3}
_POWERS_OF_TEN = np.array([float(10**exponent) for exponent in range(309)])


def compute_thresholds(splits: Array, binnings: Sequence[FeatureBinning]) -> Array:
    """Return the float64 threshold of each SPLIT_INFO_DTYPE record, and NaN where its kind is not THRESHOLD."""
    thresholds = np.full(len(splits), np.nan)
    indices = (splits["kind"] == THRESHOLD).nonzero()[0]
    columns = (splits[name][indices] for name in ("feature", "left_bin", "right_bin"))
    thresholds[indices] = choose_thresholds(binnings, *columns)
    return thresholds


def choose_thresholds(
    binnings: Sequence[FeatureBinning], features: Array, left_bins: Array, right_bins: Array
) -> Array:
    """Return a threshold between each pair of bins. For a presorted feature, they are the bits of two values."""
    thresholds = np.empty(len(features))
    if len(features):
        precisions = np.array([get_column_precision(binning.column) for binning in binnings], PRECISION_DTYPE)
        offsets = np.cumsum([0, *(len(binning.min_values) for binning in binnings[:-1])])
        offsets[[binning.is_presorted for binning in binnings]] = -1
        min_values = np.concatenate([binning.min_values for binning in binnings])
        max_values = np.concatenate([binning.max_values for binning in binnings])
        gaps = np.array([features, left_bins, right_bins], np.int64)
        _fill_thresholds(precisions, offsets, min_values, max_values, gaps, thresholds)
    return thresholds


@functools.lru_cache(maxsize=1024)
def get_column_precision(column: Column) -> tuple[float, bool, bool]:
    """Return the fields of a PRECISION_DTYPE record."""
    if column.type_category is not TypeCategory.NUMBER:
        return _MIN_TIME_STEPS.get(column.sql_type, 1), True, False
    decimal_places = column.decimal_places
    return 0.0 if decimal_places is None else 10.0**-decimal_places, False, column.sql_type == "FLOAT"


@jit_kernel
def _fill_thresholds(
    precisions: Array, offsets: Array, min_values: Array, max_values: Array, gaps: Array, out: Array
) -> None:
    """`offsets` has each feature's first index in `min_values` and `max_values`, or -1 if it is presorted."""
    features = gaps[0]
    left_bins = gaps[1]
    right_bins = gaps[2]
    for index in range(len(out)):
        precision = precisions[features[index]]
        offset = offsets[features[index]]
        if offset < 0:
            out[index] = choose_threshold(precision, bits_to_float(left_bins[index]), bits_to_float(right_bins[index]))
            continue
        left = offset + left_bins[index]
        right = offset + right_bins[index]
        threshold = choose_threshold(precision, max_values[left], min_values[right])
        while right - left > 1:  # bisection for the first bin that has a value above the threshold
            middle = (left + right) >> 1
            if max_values[middle] <= threshold:
                left = middle
            else:
                right = middle
        if min_values[right] <= threshold:  # inside that bin, so it moves to the bin's nearer end
            if max_values[right] - threshold < threshold - min_values[right]:
                left += 1
            threshold = choose_threshold(precision, max_values[left], min_values[left + 1])
        out[index] = threshold


@jit_internal
def choose_threshold(precision: Record, low: float, high: float) -> float:
    """Return the shortest decimal in the middle half of the gap, or `low` if the column's type has no value there."""
    midpoint = low / 2 + high / 2
    margin = high / 4 - low / 4
    if not 0 < margin < np.inf:
        return low
    # A step wider than the gap has at most one multiple in it, so the search can start at such a step.
    max_exponent = min(int(np.floor(np.log10(margin))) + 2, len(_POWERS_OF_TEN) - 1)
    for iteration in range(len(_TIME_STEPS)):
        if precision.is_temporal:
            step = _TIME_STEPS[iteration]
            candidate = np.rint(midpoint / step) * step
        else:
            step, candidate = _round_to_power_of_ten(midpoint, max_exponent - iteration)
        if step < precision.min_step * 0.99:
            break
        if low + margin <= candidate <= high - margin and low < candidate < high:
            if precision.is_float32 and not low < np.float32(candidate) < high:
                return low
            return candidate + 0.0  # adding zero turns -0.0 into 0.0
    return low


@jit_inline
def _round_to_power_of_ten(value: float, exponent: int) -> tuple[float, float]:
    """Return the power and its nearest multiple. Dividing by an exact power rounds as parsing the decimal would."""
    power = _POWERS_OF_TEN[min(abs(exponent), len(_POWERS_OF_TEN) - 1)]
    if exponent >= 0:
        return power, np.rint(value / power) * power
    return 1 / power, np.rint(value * power) / power
