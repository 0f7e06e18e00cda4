"""The statistics that histograms lack, computed by a scan of each node's rows.

For weighted classes they are the unweighted class counts. For regression they give the variance and the exact mean.
Each sum is split into several integer limbs, so that it too is independent of the order of the rows.
"""

import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.intrinsics import bits_to_float, float_to_bits, get_address, prefetch_address
from duckdb_tree.runtime.jit import Array, Record, jit_inline, jit_internal, jit_kernel
from duckdb_tree.runtime.sorting import MAGNITUDE_MASK, flip_negative_bits
from duckdb_tree.training.objective.target import VALUE_BITS, RowStatistics, Target, get_row_weight, has_row_weights

_LIMB = 2.0**28
_MIN_VARIANCE = _LIMB**-3
_PREFETCH_DISTANCE = 32  # rows
# The columns for regression: the limbs of the sums of deviations and of their squares, then -min and max as sort keys.
_BOUNDS = slice(5, 7)
# The fields of `Target` that kernels read.
_SCALES_FIELDS = "is_regression", "weight_index", "max_weight", "offset", "scale", "value_range"
_SCALES_DTYPE = np.dtype({"names": _SCALES_FIELDS, "formats": ["i8"] * 3 + ["f8"] * 3})


class Moments(NamedTuple):
    mean: Array  # float64 (node_count,)
    variance: Array  # float64 (node_count,): 0 where the values are too close for histograms to distinguish


def describe_targets(targets: Sequence[Target]) -> Array:
    """Return _SCALES_DTYPE (target_count,)."""
    return np.array(list(map(operator.attrgetter(*_SCALES_FIELDS), targets)), _SCALES_DTYPE)


def count_node_statistics(target: Target) -> int:
    return len(target.classes) or _BOUNDS.stop


def compute_node_statistics(
    target: Target, statistics: RowStatistics, partition: Array, ranges: Array, sums: Array, context: ExecutionContext
) -> Array:
    """Return int64 (node_count, class_count or 7) for the nodes with the rows `partition[slice(*ranges[node])]`."""
    out = np.empty((len(ranges), count_node_statistics(target)), np.int64)
    scales = describe_targets([target])

    def scan_nodes(start: int, stop: int) -> None:
        _scan_nodes(scales, statistics, partition, ranges[start:stop], sums[start:stop], out[start:stop])

    context.parallel_map_weighted(scan_nodes, 4 * (ranges[:, 1] - ranges[:, 0]) + 1)
    return out


def merge_node_statistics(target: Target, first: Array, second: Array) -> Array:
    """Combine the statistics of the same nodes over two disjoint sets of rows."""
    merged = first + second
    if target.is_regression:
        merged[:, _BOUNDS] = np.maximum(first[:, _BOUNDS], second[:, _BOUNDS])
    return merged


def compute_moments(target: Target, node_sums: Array, node_statistics: Array) -> Moments:
    moments = Moments(np.empty(len(node_sums)), np.empty(len(node_sums)))
    _fill_moments(describe_targets([target]), node_sums, node_statistics, moments)
    return moments


@jit_kernel
def _fill_moments(scales: Array, node_sums: Array, node_statistics: Array, out: Moments) -> None:
    for node in range(len(node_sums)):
        out.mean[node], out.variance[node] = compute_node_moments(scales[0], node_sums[node], node_statistics[node])


@jit_internal
def compute_node_moments(scales: Record, sums: Array, statistics: Array) -> tuple[float, float]:
    """Return one node's `Moments`."""
    weight = sums[scales.weight_index] / scales.max_weight
    value_range = scales.value_range
    sum_high, sum_low, high, middle, low, negated_min_key, max_key = statistics
    deviation = (sum_high + sum_low / _LIMB) / _LIMB / weight
    mean_square = (high + (middle + low / _LIMB) / _LIMB) / _LIMB / weight
    min_value = -bits_to_float(flip_negative_bits(negated_min_key))
    max_value = bits_to_float(flip_negative_bits(max_key))
    mean = min(max(_estimate_mean(scales, sums) + value_range * deviation, min_value), max_value) + 0.0
    if max_value - min_value <= value_range / 2**VALUE_BITS:
        return mean, 0.0
    return mean, max(mean_square - deviation * deviation, _MIN_VARIANCE) * (value_range * value_range)


@jit_inline
def _estimate_mean(scales: Record, sums: Array) -> float:
    """Return the mean of the quantized target."""
    return scales.offset + scales.scale * (sums[0] / sums[scales.weight_index])


@jit_kernel
def _scan_nodes(
    scales: Array, statistics: RowStatistics, partition: Array, ranges: Array, sums: Array, out: Array
) -> None:
    for node in range(len(ranges)):
        fill_node_statistics(scales[0], statistics, partition[ranges[node, 0] : ranges[node, 1]], sums[node], out[node])


@jit_internal
def fill_node_statistics(scales: Record, statistics: RowStatistics, rows: Array, sums: Array, out: Array) -> None:
    if not scales.is_regression:
        for class_index in range(len(out)):
            out[class_index] = 0
        for row in rows:
            out[statistics.labels[row]] += 1
        return
    # These factors bring every deviation and every quantized weight into [-1, 1].
    value_scale = 1 / scales.value_range
    weight_scale = 1 / scales.max_weight
    values = statistics.target_values
    quantized = statistics.quantized_values
    mean = _estimate_mean(scales, sums)
    sum_high = sum_low = 0  # the limbs of the sum of deviations
    high = middle = low = 0  # those of the sum of their squares
    negated_min = ~MAGNITUDE_MASK
    max_value = ~MAGNITUDE_MASK
    for index in range(len(rows)):
        prefetch_address(get_address(values) + 8 * rows[min(index + _PREFETCH_DISTANCE, len(rows) - 1)])
        value = values[rows[index]]
        deviation = (value - mean) * value_scale
        weight = get_row_weight(quantized, rows[index]) * weight_scale if has_row_weights(quantized) else 1.0
        term = deviation * _LIMB * weight
        sum_high = sum_high + int(term)
        sum_low = sum_low + int((term - np.trunc(term)) * _LIMB)
        term *= deviation
        rest = (term - np.trunc(term)) * _LIMB
        high = high + int(term)
        middle = middle + int(rest)
        low = low + int((rest - np.trunc(rest)) * _LIMB)
        negated_min = max(negated_min, flip_negative_bits(float_to_bits(-value)))
        max_value = max(max_value, flip_negative_bits(float_to_bits(value)))
    for column, total in enumerate((sum_high, sum_low, high, middle, low, negated_min, max_value)):
        out[column] = total
