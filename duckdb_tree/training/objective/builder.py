"""Construction of `RowStatistics` from the target and weight columns, with the same scales on every partition."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from duckdb_tree.data.column_store import COLUMN_STATISTICS_DTYPE
from duckdb_tree.data.column_types import Column
from duckdb_tree.errors import TreeError
from duckdb_tree.losses.registry import create_loss
from duckdb_tree.options import Options
from duckdb_tree.runtime.jit import Array, Record, jit_kernel
from duckdb_tree.training.binning.bin_mapper import BinMapper
from duckdb_tree.training.binning.column_checks import check_regression_target
from duckdb_tree.training.objective.fixed_point import TargetQuantizer
from duckdb_tree.training.objective.target import VALUE_BITS, RowStatistics, Target, has_quantized_values
from duckdb_tree.training.objective.weights import WeightQuantizer, compute_class_factors


@dataclass(frozen=True)
class RowStatisticsBuilder:
    """Fills one partition's `rows.quantized_values` in the steps that `quantize_target` calls."""

    rows: RowStatistics
    weights: Array  # float64 (row_count,), or empty if all are equal
    source_row_counts: Array  # as in `BinnedDataset`

    def apply_step(self, step: Callable[..., Any], *arguments: Any) -> list[Any]:
        """The `PartitionMapper` of these rows alone."""
        return [step(self, *arguments)]

    def quantize_weights(self, quantizer: WeightQuantizer) -> int:
        """Return the greatest common divisor of the quantized weights."""
        return quantizer.quantize_weights(self.weights, self.rows.labels, self.rows.quantized_values[:, 1])

    def divide_weights(self, divisor: int, target_count: int) -> tuple[Array, int]:
        """Return the int64 (target_count,) total weight of each class, and the maximum weight of a row."""
        class_totals = np.zeros(target_count, np.int64)
        return class_totals, _divide_weights(self.rows.labels, self.rows.quantized_values, divisor, class_totals)

    def quantize_values(self, quantizer: TargetQuantizer) -> int:
        return quantizer.quantize_values(self.rows.target_values, self.rows.quantized_values)

    def count_imprecise_values(self, quantizer: TargetQuantizer) -> int:
        return quantizer.count_imprecise_values(self.rows.target_values)

    def sum_targets(self, target_count: int) -> Array:
        """Return int64 (2, target_count): the source rows and the sum of each class or, for regression, of all rows."""
        sums = np.zeros((2, target_count), np.int64)
        _sum_targets(self.rows.labels, self.rows.quantized_values, self.source_row_counts, sums)
        return sums


class PartitionMapper(Protocol):
    def __call__(self, step: Callable[..., Any], *arguments: Any) -> list[Any]:
        """Call a method of `RowStatisticsBuilder` on every partition, and return the results."""


def describe_values(values: Array) -> Array:
    """Return COLUMN_STATISTICS_DTYPE (1,), with the fields that `quantize_target` reads, of float64 `values`."""
    statistics = np.zeros(1, COLUMN_STATISTICS_DTYPE)
    statistics["min_value"], statistics["max_value"] = values.min(initial=np.inf), values.max(initial=-np.inf)
    blocks = np.array_split(values, len(values) // 2**20 + 1)
    statistics["non_integer_count"] = sum(np.count_nonzero(np.floor(block) != block) for block in blocks)
    return statistics


def create_target(bin_mapper: BinMapper, options: Options) -> Target:
    """Return a target with its statistics layout, but without its scales."""
    assert bin_mapper.roles.target
    classes = bin_mapper.class_binning.categories if bin_mapper.class_binning else []
    is_weighted = bool(options.weight or options.class_weight) or options.exposure is not None
    return Target(bin_mapper.roles.target, classes, is_weighted)


def quantize_target(
    target: Target,
    weight_column: Column | None,
    statistics: Array,
    row_count: int,
    options: Options,
    map_partitions: PartitionMapper,
) -> tuple[Target, dict[str, Any]]:
    """Choose and apply the scales of weights and values, from statistics that do not depend on the partitioning.

    `statistics` has the COLUMN_STATISTICS_DTYPE records of the target and of the weight column, if there is one.
    Return the target with its scales, and `DatasetMetadata.target_summary`.
    """
    total_weight = row_count
    factors = np.ones(target.target_count)
    if target.is_weighted:
        class_totals = np.ones(target.target_count)
        class_weight_by_pass = [options.class_weight]
        if options.class_weight == "balanced":  # it needs the class totals of a first pass without it
            class_weight_by_pass.insert(0, None)
        for class_weight in class_weight_by_pass:
            factors = compute_class_factors(class_weight, target, class_totals)
            weight_quantizer = WeightQuantizer.from_statistics(weight_column, statistics[-1], factors, row_count)
            divisor = int(np.gcd.reduce(map_partitions(RowStatisticsBuilder.quantize_weights, weight_quantizer)))
            results = map_partitions(RowStatisticsBuilder.divide_weights, divisor, target.target_count)
            totals, max_weights = zip(*results, strict=True)
            class_totals = np.sum(totals, axis=0).astype(np.float64)
            total_weight = int(np.sum(totals))
        target = replace(target, weight_scale=divisor / weight_quantizer.multiplier, max_weight=max(max_weights))
    if target.is_regression:
        target = _quantize_values(target, statistics[0], total_weight, row_count, options, map_partitions)

    row_counts, sums = np.sum(map_partitions(RowStatisticsBuilder.sum_targets, target.target_count), axis=0)
    if target.is_regression:
        return target, {"prior": [target.offset + target.scale * (sums.item() / total_weight)]}
    class_weights = sums / factors
    return target, {"class_counts": row_counts.tolist(), "prior": (class_weights / class_weights.sum()).tolist()}


def _quantize_values(
    target: Target,
    target_statistics: Record,
    total_weight: int,
    row_count: int,
    options: Options,
    map_partitions: PartitionMapper,
) -> Target:
    check_regression_target(target.column, target_statistics, options)
    quantizer = TargetQuantizer.from_statistics(target.column, target_statistics, total_weight)
    precision_loss_count = sum(map_partitions(RowStatisticsBuilder.quantize_values, quantizer))
    low = target_statistics["min_value"]
    high = target_statistics["max_value"]
    if 2 * precision_loss_count > row_count and low < high and create_loss(vars(options), 0).predicts_mean:
        unweighted_count = sum(map_partitions(RowStatisticsBuilder.count_imprecise_values, quantizer))
        if options.weight and 2 * unweighted_count <= row_count:
            raise TreeError(
                f"the weight {options.weight!r} is too uneven: next to a weight of "
                f"{target.max_weight * target.weight_scale:g}, the targets of {precision_loss_count:,} of "
                f"{row_count:,} rows lose precision in fixed point",
                "correct or limit the largest weights",
            )
        raise TreeError(
            f"the target {target.column.name!r} has range [{low:g}, {high:g}], in which {precision_loss_count:,} of "
            f"{row_count:,} values lose precision in {VALUE_BITS}-bit fixed point",
            "remove the outliers, or predict the target's logarithm",
        )
    scale = quantizer.step * quantizer.divisor
    value_range = math.ldexp(quantizer.step, VALUE_BITS)
    return replace(target, offset=quantizer.offset, scale=scale, value_range=value_range)


@jit_kernel
def _divide_weights(labels: Array, quantized_values: Array, divisor: int, class_totals: Array) -> int:
    max_weight = 0
    for row in range(len(quantized_values)):
        weight = quantized_values[row, 1] // divisor if divisor > 1 else quantized_values[row, 1]
        quantized_values[row, 0] = quantized_values[row, 1] = weight
        class_totals[labels[row]] += weight
        max_weight = max(max_weight, weight)
    return max_weight


@jit_kernel
def _sum_targets(labels: Array, quantized_values: Array, source_row_counts: Array, sums: Array) -> None:
    for row in range(len(quantized_values)):
        sums[0, labels[row]] += source_row_counts[row] if len(source_row_counts) else 1
        sums[1, labels[row]] += quantized_values[row, 0] if has_quantized_values(quantized_values) else 1
