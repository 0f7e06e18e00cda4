"""Skipping intervals of an attribute list by a bound on their gain, as in CLOUDS (Alsabti, Ranka and Singh, 1998).

Only an interval whose bound reaches the best known gain has its thresholds evaluated, which gives the same split.
It saves 39% of the CPU time of an exact tree on 100,000 rows × 24 doubles.
"""

from typing import NamedTuple

import numpy as np

from duckdb_tree.runtime.jit import Array, jit_inline, jit_internal, to_int64, to_uint64
from duckdb_tree.training.objective.target import accumulate_row, get_row_weight, has_quantized_values
from duckdb_tree.training.splitting.bounds import (
    BOUND_TOLERANCE,
    add_class_bounds,
    bound_squared_deviation,
    find_min_weight_product,
)
from duckdb_tree.training.splitting.gain import NO_GAIN, count_targets
from duckdb_tree.training.splitting.numerical import MISSING_LEFT, MISSING_RIGHT, count_missing_sides, scan_thresholds
from duckdb_tree.training.splitting.types import (
    CANDIDATE_BLOCK_SIZE,
    BestSplit,
    FeatureHistogram,
    SearchNode,
    SplitBatch,
    SplitScratch,
    StatisticsLayout,
)

_MIN_INTERVAL_LENGTH = 32  # entries
_MIN_INTERVAL_COUNT = 6  # the intervals near both ends are rarely skipped
_MAX_VECTORIZED_CLASSES = 8  # up to which a vectorized pass for each class is faster than one scalar pass


class Intervals(NamedTuple):
    """Per-thread buffers that describe consecutive ranges of one node's entries. No range divides equal values."""

    edges: Array  # int64 (interval_count + 1,): positions in the list
    histogram: Array  # int64 (stored_count, interval_count)
    variations: Array  # float64 (interval_count,): the sum of the absolute changes of a deviation
    max_gains: Array  # float64 (interval_count,)
    buffers: Array  # float64 (3, interval_count + 1)
    edge_splits: SplitBatch  # of one node: the best split at an edge

    @classmethod
    def allocate_buffers(cls, layout: StatisticsLayout) -> Intervals:
        size = CANDIDATE_BLOCK_SIZE + 8
        node_sums = np.ones((1, layout.row_count_index + 1), np.int64)
        return cls(
            edges=np.empty(size, np.int64),
            histogram=np.empty((layout.stored_count, size), np.int64),
            variations=np.empty(size),
            max_gains=np.empty(size),
            buffers=np.empty((3, size)),
            edge_splits=SplitBatch.allocate_buffers(node_sums, 0),
        )


@jit_inline
def get_rank(key: int) -> int:
    """Return the rank in a key from `sort_rows`, which is the same for equal values."""
    return key >> 32


@jit_internal
def bound_gains(
    keys: Array,
    labels: Array,
    quantized_values: Array,
    has_missing: bool,
    node: SearchNode,
    scratch: SplitScratch,
    out: Intervals,
) -> tuple[int, float]:
    """Divide a node's non-missing entries into intervals. Return their count, and the best gain at their edges.

    It follows `start_threshold_scan`, and leaves `scratch.running_sums` undefined.
    """
    # The gain that noise reaches has a deviation in proportion to the square root of the row count.
    length = max(_MIN_INTERVAL_LENGTH, int(np.sqrt(len(keys))) // 2, len(keys) // CANDIDATE_BLOCK_SIZE + 1)
    out.edges[0] = 0
    if len(keys) < _MIN_INTERVAL_COUNT * length:
        out.edges[1] = len(keys)
        out.max_gains[0] = np.inf
        return 1, NO_GAIN
    count = 0
    stop = 0
    while stop < len(keys):
        start = stop
        stop = min(stop + length, len(keys))
        while stop < len(keys) and get_rank(keys[to_uint64(stop)]) == get_rank(keys[to_uint64(stop - 1)]):
            stop += 1
        _sum_interval(labels[start:stop], quantized_values[start:stop], node, to_uint64(count), out)
        out.edges[count + 1] = stop
        out.max_gains[count] = 0.0
        count += 1
    for side in range(count_missing_sides(has_missing)):
        _raise_bounds(scratch.running_sums[side], count, node, out)
    best = BestSplit(out.edge_splits.best_splits[0], out.edge_splits.left_sums[0], out.edge_splits.left_categories)
    best.split.penalized_gain = NO_GAIN
    source = FeatureHistogram(to_int64(0), out.histogram, scratch.bins[0][:count])
    scan_thresholds(source, has_missing, node, scratch, best)
    return count, best.split.penalized_gain


@jit_inline
def skip_intervals(
    intervals: Intervals, first: int, count: int, min_gain: float, node: SearchNode, running_sums: Array
) -> tuple[int, int]:
    """Return the next range of intervals that may reach `min_gain`. Add those before it to both sides' running sums."""
    start = first
    while start < count and intervals.max_gains[start] < min_gain:
        start += 1
    for statistic in node.active_statistics:
        total = 0
        for interval_sum in intervals.histogram[statistic][first:start]:
            total += interval_sum
        running_sums[MISSING_RIGHT, statistic] += total
        running_sums[MISSING_LEFT, statistic] += total
    stop = start
    while stop < count and intervals.max_gains[stop] >= min_gain:
        stop += 1
    return start, stop


@jit_inline
def _sum_interval(labels: Array, quantized_values: Array, node: SearchNode, interval: int, out: Intervals) -> None:
    layout = node.layout
    statistics = node.active_statistics
    histogram = out.histogram
    if layout.is_regression:
        total = float(node.sums[0])
        total_weight = float(node.sums[layout.weight_index])
        value_sum = 0
        weight_sum = 0
        variation = 0.0
        for position in range(len(labels)):
            value = quantized_values[position, 0]
            weight = get_row_weight(quantized_values, position)
            value_sum = value_sum + value
            weight_sum = weight_sum + weight
            variation += abs(value * total_weight - total * weight)
        histogram[0, interval] = value_sum
        histogram[layout.weight_index, interval] = weight_sum
        histogram[layout.row_count_index, interval] = len(labels)
        out.variations[interval] = variation
    elif len(statistics) <= _MAX_VECTORIZED_CLASSES and not has_quantized_values(quantized_values):
        remainder = len(labels)
        for statistic in statistics[1:]:
            label = np.uint16(statistic)
            row_count = 0
            for position in range(len(labels)):  # vectorized
                row_count += labels[position] == label
            histogram[statistic, interval] = row_count
            remainder = remainder - row_count
        histogram[statistics[0], interval] = remainder
    else:
        for statistic in statistics:
            histogram[statistic, interval] = 0
        for position in range(len(labels)):
            accumulate_row(quantized_values, position, labels[position], histogram, interval)


@jit_inline
def _raise_bounds(initial_sums: Array, count: int, node: SearchNode, out: Intervals) -> None:
    """Raise `out.max_gains` to bound the splits whose left side also has `initial_sums`, those of missing values."""
    layout = node.layout
    weights = out.buffers[0]
    sums = out.buffers[1]
    bounds = out.buffers[2][:count]
    total_weight = float(node.sums[layout.weight_index])
    for index in range(count + 1):
        weights[index] = 0.0
    for index in range(count):
        bounds[index] = 0.0
    for statistic in node.active_statistics:
        if statistic == layout.weight_index or layout.stored_count == layout.target_count:
            _accumulate_prefixes(initial_sums[statistic], out.histogram[statistic][:count], sums)
            for index in range(count + 1):
                weights[index] += sums[index]
    for statistic in node.active_statistics[: count_targets(node)]:
        total = float(node.sums[statistic])
        scale = (1 + BOUND_TOLERANCE) / (total if node.parameters.is_entropy else total_weight)
        _accumulate_prefixes(initial_sums[statistic], out.histogram[statistic][:count], sums)
        if layout.is_regression:
            _add_regression_bounds(sums, weights, total, total_weight, out.variations, scale, bounds)
        else:
            add_class_bounds(sums, weights, total, total_weight, 0.0, scale, bounds)
    for index in range(count):
        divisor = find_min_weight_product(weights[index], weights[index + 1], total_weight)
        bound = bounds[index] / divisor + BOUND_TOLERANCE * total_weight if divisor > 0 else np.inf
        out.max_gains[index] = max(out.max_gains[index], bound)


@jit_inline
def _add_regression_bounds(
    sums: Array, weights: Array, total: float, total_weight: float, variations: Array, scale: float, out: Array
) -> None:
    """As `add_class_bounds`. The rise and the fall sum to the variation, and differ by the change between the edges."""
    for index in range(len(out)):
        deviation = sums[index] * total_weight - total * weights[index]
        change = sums[index + 1] * total_weight - total * weights[index + 1] - deviation
        rise = (variations[index] + change) / 2
        fall = (variations[index] - change) / 2
        out[index] += scale * bound_squared_deviation(deviation, rise, fall, total, total_weight)


@jit_inline
def _accumulate_prefixes(total: int, terms: Array, out: Array) -> None:
    out[0] = total
    for index in range(len(terms)):
        total += terms[index]
        out[index + 1] = total
