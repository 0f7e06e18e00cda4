"""Limits on what one held-out row adds to a loss, so that no single weight or target selects a parameter."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from duckdb_tree.runtime.jit import Array
from duckdb_tree.training.objective.target import RowStatistics, Target

_MAX_RANK = 10  # from either end, of the most extreme row that is not limited
_ROWS_PER_RANK = 50
_RESIDUAL_MARGIN = 4  # times the range of the other targets
_BLOCK_ROWS = 1 << 16


class Extremes(NamedTuple):
    """The _MAX_RANK largest values in one partition, descending. Those of an absent column are empty."""

    weights: Array
    targets: Array
    negated_targets: Array

    @classmethod
    def from_rows(cls, rows: RowStatistics) -> Extremes:
        is_weighted = rows.quantized_values.shape[1] > 1
        weights = rows.quantized_values[:, 1] if is_weighted else np.empty(0)
        return cls(_find_largest(weights), _find_largest(rows.target_values), _find_largest(rows.target_values, -1))


class InfluenceLimits(NamedTuple):
    weight: float  # in quantized units
    residual: float  # of a regression target

    @classmethod
    def from_extremes(cls, partitions: Sequence[Extremes], target: Target, row_count: int) -> InfluenceLimits:
        weights, highs, negated_lows = (_find_largest(np.concatenate(part)) for part in zip(*partitions, strict=True))
        index = min(row_count // _ROWS_PER_RANK, _MAX_RANK - 1)
        inner_range = highs[index] + negated_lows[index] if target.is_regression else 0
        residual = min(_RESIDUAL_MARGIN * inner_range, target.value_range) or target.value_range
        return cls(float(weights[index]) if target.is_weighted else 1.0, float(residual))


def _find_largest(values: Array, sign: int = 1) -> Array:
    largest = np.empty(0)
    for start in range(0, len(values), _BLOCK_ROWS):
        largest = np.sort(np.concatenate([largest, sign * values[start : start + _BLOCK_ROWS]]))[-_MAX_RANK:]
    return largest[::-1]
