"""The bins of many short numerical columns, from one kernel that saves the fixed cost of each."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from duckdb_tree.data.column_store import MAX_SEGMENT_ROWS
from duckdb_tree.data.column_types import Column
from duckdb_tree.runtime.jit import Array, jit_kernel
from duckdb_tree.training.binning.feature_binning import FeatureBinning
from duckdb_tree.training.binning.numerical import (
    assign_bins,
    choose_bucket_count,
    compute_quantiles,
    fit_numerical_bins,
)
from duckdb_tree.training.binning.quantile_sketch import (
    BUCKET_DTYPE,
    BUCKET_RANGE_DTYPE,
    QuantileSketch,
    count_segments,
    create_root_range,
)


class _ColumnBins(NamedTuple):
    """The arrays of several columns' `FeatureBinning`, each with a leading axis for the column."""

    ranges: Array
    bin_by_bucket: Array
    bounds: Array
    row_counts: Array
    counts: Array  # int64 (column_count, 2): of the buckets, and of the bins, which is -1 if a bucket is too coarse


class _Scratch(NamedTuple):
    """Buffers for one column at a time."""

    buckets: Array  # BUCKET_DTYPE
    nonempty: Array  # int64: indices into `buckets`
    indices: Array  # this and `byte_values` are for `count_segments`
    byte_values: Array


def fit_short_columns(
    columns: Sequence[Column], statistics: Array, segments: Array, max_bins: int
) -> list[FeatureBinning]:
    """As `fit_numerical_bins` for each column.

    `statistics` and SEGMENT_DTYPE `segments` have a row for each column. The columns may differ in length.
    """
    column_count = len(columns)
    lengths = segments["row_count"].sum(axis=1).tolist()
    bucket_counts = np.array([choose_bucket_count(length, max_bins) for length in lengths], np.int64)
    bucket_capacity = bucket_counts.max(initial=0) + 8
    bin_capacity = min(max_bins, max(lengths, default=0))
    out = _ColumnBins(
        ranges=np.empty((column_count, 1), BUCKET_RANGE_DTYPE),
        bin_by_bucket=np.zeros((column_count, bucket_capacity), np.uint16),
        bounds=np.empty((column_count, 2, bin_capacity)),
        row_counts=np.zeros((column_count, bin_capacity), np.int64),
        counts=np.empty((column_count, 2), np.int64),
    )
    child_ranges = np.zeros(bucket_capacity, np.uint32)
    buckets = np.empty(bucket_capacity, BUCKET_DTYPE)
    indices = np.empty(max([MAX_SEGMENT_ROWS, *lengths]), np.uint32)
    scratch = _Scratch(buckets, np.empty(bucket_capacity, np.int64), indices, np.empty(256))
    _fit_columns(statistics, segments, bucket_counts, compute_quantiles(max_bins), child_ranges, scratch, out)
    nan_counts = statistics["nan_count"].tolist()
    missing_counts = statistics["missing_count"].tolist()

    def count_values(index: int, sketch: QuantileSketch) -> Array:
        counts = np.empty(sketch.bucket_count, BUCKET_DTYPE)
        count_segments(segments[index], sketch, counts, indices, scratch.byte_values)
        return counts

    def create_binning(index: int, bucket_count: int, bin_count: int) -> FeatureBinning:
        if bin_count < 0:
            count_column = functools.partial(count_values, index)
            return fit_numerical_bins(columns[index], statistics[index], lengths[index], max_bins, count_column)
        return FeatureBinning(
            column=columns[index],
            has_nan=nan_counts[index] > 0,
            row_counts=out.row_counts[index, :bin_count],
            missing_count=missing_counts[index],
            sketch=QuantileSketch(out.ranges[index], child_ranges[:bucket_count]),
            bin_by_bucket=out.bin_by_bucket[index, :bucket_count],
            min_values=out.bounds[index, 0, :bin_count],
            max_values=out.bounds[index, 1, :bin_count],
        )

    return [create_binning(index, *counts) for index, counts in enumerate(out.counts.tolist())]


@jit_kernel
def _fit_columns(
    statistics: Array,
    segments: Array,
    bucket_counts: Array,
    quantiles: Array,
    child_ranges: Array,
    scratch: _Scratch,
    out: _ColumnBins,
) -> None:
    nonempty = scratch.nonempty
    for column in range(len(statistics)):
        record = statistics[column]
        ranges = out.ranges[column]
        bin_by_bucket = out.bin_by_bucket[column]
        low = record.min_value
        high = record.max_value
        is_integer = record.non_integer_count == 0
        size = create_root_range(ranges, low, high, record.min_nonzero_magnitude, is_integer, bucket_counts[column])
        buckets = scratch.buckets[:size]
        sketch = QuantileSketch(ranges, child_ranges)
        count_segments(segments[column], sketch, buckets, scratch.indices, scratch.byte_values)
        count = 0
        for bucket in range(len(buckets) - 1):  # the last has the missing values
            nonempty[count] = bucket
            count += buckets[bucket].row_count > 0  # a branchless filter, since empty buckets are unpredictable
        bounds = out.bounds[column]
        row_counts = out.row_counts[column]
        bin_count, coarse_count = assign_bins(buckets, nonempty[:count], quantiles, bin_by_bucket, bounds, row_counts)
        bin_by_bucket[len(buckets) - 1] = bin_count
        out.counts[column, 0] = len(buckets)
        out.counts[column, 1] = -1 if coarse_count else bin_count
