"""Quantile binning of a numerical column, by merging the buckets of a quantile sketch."""

import functools
from collections.abc import Callable

import numpy as np

from duckdb_tree.data.column_types import Column
from duckdb_tree.runtime.jit import Array, Record, jit_inline, jit_internal, jit_kernel, to_int64
from duckdb_tree.training.binning.feature_binning import FeatureBinning
from duckdb_tree.training.binning.quantile_sketch import QuantileSketch

_BUCKETS_PER_BIN = 64
_TAIL_BIN_FRACTION = 0.25  # of the bins, spent on making them narrower toward both ends of the range
_TAIL_ROW_FRACTION = 4e-4  # of the rows, at which that narrowing levels off
_MAX_BINS_PER_BUCKET = 3  # a bucket that spans more is refined
_MAX_UNREFINED_ROWS = 16  # unless it has no more rows than this


def fit_numerical_bins(
    column: Column, statistics: Record, row_count: int, max_bins: int, count_values: Callable[[QuantileSketch], Array]
) -> FeatureBinning:
    """Give each distinct value its own bin if there are at most `max_bins`. `count_values` fills a sketch's buckets."""
    min_value = float(statistics["min_value"])
    max_value = float(statistics["max_value"])
    min_magnitude = float(statistics["min_nonzero_magnitude"])
    is_integer = not statistics["non_integer_count"]
    bucket_count = choose_bucket_count(row_count, max_bins)
    sketch = QuantileSketch.from_range(min_value, max_value, min_magnitude, is_integer, bucket_count)
    while True:
        buckets = count_values(sketch)
        buckets["row_count"][sketch.missing_bucket] = 0
        nonempty = (buckets["row_count"] > 0).nonzero()[0]
        if len(sketch.ranges) > 1:
            nonempty = nonempty[buckets["min_value"][nonempty].argsort()]
        bin_by_bucket = np.zeros(len(buckets), np.uint16)
        bounds = np.empty((2, min(max_bins, len(nonempty))))
        row_counts = np.zeros(bounds.shape[1], np.int64)
        quantiles = compute_quantiles(max_bins)
        bin_count, coarse_count = assign_bins(buckets, nonempty, quantiles, bin_by_bucket, bounds, row_counts)
        if not coarse_count:
            break
        sketch = sketch.refine_buckets(buckets, nonempty[:coarse_count])
    bin_by_bucket[sketch.missing_bucket] = bin_count
    return FeatureBinning(
        column=column,
        has_nan=int(statistics["nan_count"]) > 0,
        row_counts=row_counts[:bin_count],
        missing_count=int(statistics["missing_count"]),
        sketch=sketch,
        bin_by_bucket=bin_by_bucket,
        min_values=bounds[0, :bin_count],
        max_values=bounds[1, :bin_count],
    )


def choose_bucket_count(row_count: int, max_bins: int) -> int:
    return min(_BUCKETS_PER_BIN * max(max_bins, 256), row_count + 1024)


@functools.lru_cache(maxsize=8)
def compute_quantiles(bin_count: int) -> Array:
    """Return the fraction of rows up to the end of each bin. Splits often isolate the extremes, so tails are finer."""
    max_log_odds = np.log((1 + _TAIL_ROW_FRACTION) / _TAIL_ROW_FRACTION)
    log_odds = np.linspace(-max_log_odds, max_log_odds, 4097)
    row_fractions = (1 + 2 * _TAIL_ROW_FRACTION) / (1 + np.exp(-log_odds)) - _TAIL_ROW_FRACTION
    tail_term = _TAIL_BIN_FRACTION * (log_odds + max_log_odds) / (2 * max_log_odds)
    bin_fractions = (1 - _TAIL_BIN_FRACTION) * row_fractions + tail_term
    # Rounding makes the result the same with every math library.
    quantiles = np.interp(np.arange(1, bin_count + 1) / bin_count, bin_fractions, row_fractions).round(12)
    quantiles[-1] = np.inf
    return quantiles


@jit_kernel
def assign_bins(
    buckets: Array, nonempty: Array, quantiles: Array, bin_by_bucket: Array, bounds: Array, row_counts: Array
) -> tuple[int, int]:
    """Assign the `nonempty` buckets to bins. Write each bin's minimum and maximum to `bounds`, and add to `row_counts`.

    Return the number of bins, and the number of buckets that must be refined first, which are moved to the front of
    `nonempty`.
    """
    has_bin_per_bucket = len(nonempty) <= len(quantiles)
    max_weight = 1
    total_weight = 1
    if not has_bin_per_bucket:
        max_weight, total_weight = _find_max_weight(buckets, nonempty, len(quantiles))
    bin_count = 0
    coarse_count = 0
    cumulative_weight = 0
    next_quantile = 0
    previous_quantile = -1
    for index in nonempty:
        bucket = buckets[index]
        has_several_values = bucket.min_value < bucket.max_value
        if has_bin_per_bucket:
            quantile = bin_count
            is_coarse = has_several_values
        else:
            weight = _get_bucket_weight(bucket, max_weight)
            first_quantile = next_quantile
            while quantiles[next_quantile] * total_weight <= cumulative_weight + weight / 2:
                next_quantile += 1
            quantile = next_quantile
            cumulative_weight = cumulative_weight + weight
            while quantiles[next_quantile] * total_weight <= cumulative_weight:
                next_quantile += 1
            is_wide = next_quantile - first_quantile > _MAX_BINS_PER_BUCKET
            is_coarse = has_several_values & is_wide & (weight > _MAX_UNREFINED_ROWS)
        if quantile != previous_quantile:
            bounds[0, bin_count] = bucket.min_value
            bin_count = bin_count + 1
            previous_quantile = quantile
        bounds[1, bin_count - 1] = bucket.max_value
        row_counts[bin_count - 1] += bucket.row_count
        bin_by_bucket[index] = bin_count - 1
        if is_coarse:
            nonempty[coarse_count] = index
            coarse_count += 1
    return bin_count, coarse_count


@jit_inline
def _get_bucket_weight(bucket: Record, max_weight: int) -> int:
    """Return the bucket's row count, capped at `max_weight` if it holds a single value."""
    has_several_values = bucket.min_value < bucket.max_value
    cap = max_weight | (to_int64(has_several_values) << 61)  # a high bit lifts the cap without an unpredictable branch
    return min(bucket.row_count, cap)


@jit_internal
def _find_max_weight(buckets: Array, nonempty: Array, bin_count: int) -> tuple[int, int]:
    """Return the cap on the weight of a single value, and the column's total weight under that cap.

    A frequent value, such as zero, weighs just enough to get its own bin, so the other values do not lose theirs.
    """
    max_weight = 1 << 62
    while True:
        total_weight = 0
        largest_weight = 0
        for index in nonempty:
            weight = _get_bucket_weight(buckets[index], max_weight)
            total_weight += weight
            largest_weight = max(largest_weight, weight - _get_bucket_weight(buckets[index], 0))  # of single values
        next_max_weight = _MAX_BINS_PER_BUCKET * total_weight // bin_count + 1
        if largest_weight <= next_max_weight * 1.1:
            return max_weight, total_weight
        max_weight = next_max_weight
