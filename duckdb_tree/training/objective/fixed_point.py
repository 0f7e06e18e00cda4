"""Fixed-point quantization of a regression target."""

import math
from dataclasses import dataclass

import numpy as np

from duckdb_tree.data.column_types import Column
from duckdb_tree.errors import TreeError
from duckdb_tree.runtime.jit import Array, Record, jit_kernel
from duckdb_tree.training.objective.target import VALUE_BITS, get_row_weight

_SUM_BITS = 62
_MIN_STEPS = 500  # from zero, for a relative error of 0.001
_MAX_MAGNITUDE = 1e150  # its square is a finite double


@dataclass(frozen=True)
class TargetQuantizer:
    """A row adds rint(weight × rint((value − offset) / step) / divisor) to the sum."""

    column: Column
    offset: float
    step: float
    divisor: float  # a power of two that keeps the sum over all rows within _SUM_BITS

    @classmethod
    def from_statistics(cls, column: Column, statistics: Record, total_weight: int) -> TargetQuantizer:
        low = float(statistics["min_value"])
        high = float(statistics["max_value"])
        if not -_MAX_MAGNITUDE <= low <= high <= _MAX_MAGNITUDE or 0 < high - low < 1 / _MAX_MAGNITUDE:
            raise _create_range_error(column)
        step = math.ldexp(1, math.frexp(high - low)[1] - VALUE_BITS)
        midpoint = low / 2 + high / 2
        divisor = 2.0 ** max(0, VALUE_BITS + total_weight.bit_length() - _SUM_BITS)
        return cls(column, midpoint - math.remainder(midpoint, step), step, divisor)

    def quantize_values(self, values: Array, quantized_values: Array) -> int:
        """Fill `quantized_values[:, 0]`. Return the number of `values` whose relative error may exceed 0.001."""
        precision_loss_count = _quantize_values(values, self.offset, self.step, self.divisor, quantized_values)
        if precision_loss_count < 0:
            raise _create_range_error(self.column)
        return precision_loss_count

    def count_imprecise_values(self, values: Array) -> int:
        """Return the number of `values` that lose precision whatever their weights are."""
        min_magnitude = _MIN_STEPS * self.step
        return int(np.count_nonzero((values != 0) & (values > -min_magnitude) & (values < min_magnitude)))


def _create_range_error(column: Column) -> TreeError:
    reason = f"the target {column.name!r} has values that are infinite or beyond 1e±150"
    return TreeError(reason, "filter out those rows, or rescale the target")


@jit_kernel
def _quantize_values(values: Array, offset: float, step: float, divisor: float, quantized_values: Array) -> int:
    precision_loss_count = 0
    for row in range(len(values)):
        if np.isinf(values[row]):
            return -1
        weight = get_row_weight(quantized_values, row)
        quantized_values[row, 0] = int(np.rint(weight * np.rint((values[row] - offset) / step) / divisor))
        precision_loss_count += 0 < abs(values[row]) < _MIN_STEPS * step * max(divisor / weight, 1.0)
    return precision_loss_count
