"""Quantization of row weights to integers, whose sums are the same in any order."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from duckdb_tree.data.casts import canonicalize_label
from duckdb_tree.data.column_types import Column
from duckdb_tree.errors import TreeError, format_list
from duckdb_tree.runtime.jit import Array, Record, jit_kernel
from duckdb_tree.training.objective.target import Target

_MAX_TOTAL_WEIGHT = 2.0**52  # exact as a double
_MIN_WEIGHT_UNITS = 720_720  # divisible by 1 to 16, so that simple ratios to the minimum weight stay exact
_MAX_WEIGHT = 1e100
_RESCALING_MARGIN = 1e20

MULTIPLICITY_COLUMN = Column("count(*)", "BIGINT")  # the weights of merged copies, in a table without weights


@dataclass(frozen=True)
class WeightQuantizer:
    """A row's quantized weight is max(1, rint(weight × class_factors[label] × multiplier))."""

    column: Column | None  # None if only class_weight is given
    class_factors: Array  # float64 (target_count,)
    multiplier: float

    @classmethod
    def from_statistics(
        cls, column: Column | None, statistics: Record, class_factors: Array, row_count: int
    ) -> WeightQuantizer:
        """`statistics` describes `column`, and is ignored without one."""
        low, high = (statistics["min_value"], statistics["max_value"]) if column else (1, 1)
        if not 1 / _MAX_WEIGHT <= low <= high <= _MAX_WEIGHT:
            raise _create_range_error(column, high if high > _MAX_WEIGHT else low)
        if high * class_factors.max() > _MAX_WEIGHT:
            raise _create_product_error(column, high, class_factors.max())
        if low * class_factors.min() < 1 / _MAX_WEIGHT:
            raise _create_product_error(column, low, class_factors.min())
        low = low * class_factors.min()
        high = high * class_factors.max()
        max_multiplier = _MAX_TOTAL_WEIGHT / (row_count * high)
        if max_multiplier >= 1 and not (column and statistics["non_integer_count"]) and not (class_factors % 1).any():
            return cls(column, class_factors, 1.0)
        base = _MIN_WEIGHT_UNITS / low
        return cls(column, class_factors, math.ldexp(base, math.frexp(max_multiplier / base)[1] - 1))

    def quantize_weights(self, weights: Array, labels: Array, out: Array) -> int:
        """Fill int64 (row_count,) `out`, and return its greatest common divisor. `weights` may be empty."""
        if not (divisor := _quantize_weights(weights, labels, self.class_factors, self.multiplier, out)):
            raise _create_range_error(self.column, np.inf)
        return divisor


def can_rescale_weights(statistics: Record) -> bool:
    """Return whether a column's weights stay valid if rows are merged or replicated."""
    limit = _MAX_WEIGHT / _RESCALING_MARGIN
    return bool(1 / limit <= statistics["min_value"] <= statistics["max_value"] <= limit)


def compute_class_factors(class_weight: str | Mapping[str, float] | None, target: Target, class_totals: Array) -> Array:
    """Return float64 (target_count,) factors. `class_totals` holds each class's weight without them."""
    if class_weight == "balanced":  # as in scikit-learn's compute_class_weight
        return class_totals.sum() / (len(class_totals) * class_totals)
    factors = np.ones(len(class_totals))
    if isinstance(class_weight, Mapping):
        for label, factor in class_weight.items():
            canonical_label = canonicalize_label(label, target.column)
            if canonical_label is None or canonical_label not in target.classes:
                reason = f"class_weight names {label!r}, which is not a class"
                raise TreeError(reason, f"choose from {format_list(target.classes)}")
            factors[target.classes.index(canonical_label)] = factor
    return factors


def _create_range_error(column: Column | None, weight: float) -> TreeError:
    parameter = f"the weight {column.name!r}" if column else "class_weight"
    reason = f"{parameter} must be 0 or in [1e-100, 1e100], but a row's weight is {weight:g}"
    return TreeError(reason, "correct any negative or infinite weights, or rescale the weights")


def _create_product_error(column: Column | None, weight: float, factor: float) -> TreeError:
    if not column:
        return _create_range_error(None, factor)
    return TreeError(
        f"the weight {column.name!r} times class_weight must be in [1e-100, 1e100], but the weights reach {weight:g} "
        f"and the factors of class_weight reach {factor:g}",
        "rescale the weights or class_weight",
    )


@jit_kernel
def _quantize_weights(weights: Array, labels: Array, class_factors: Array, multiplier: float, out: Array) -> int:
    divisor = 0
    for row in range(len(out)):
        weight = (weights[row] if len(weights) else 1.0) * class_factors[labels[row]]
        if np.isinf(weight):
            return 0
        out[row] = max(int(np.rint(weight * multiplier)), 1)
        if divisor != 1:
            divisor = math.gcd(divisor, out[row])
    return divisor
