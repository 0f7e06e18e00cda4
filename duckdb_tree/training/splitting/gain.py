"""The gain function, vectorized over candidate splits.

A gain is the node's impurity times its weight, less the same for its children (Breiman et al., 1984). It is computed
from integer sums by plain IEEE 754 arithmetic, so equal sums give equal bits on any machine.
"""

import numpy as np

from duckdb_tree.runtime.elementary import LN_2, compute_log
from duckdb_tree.runtime.intrinsics import bits_to_float, float_to_bits
from duckdb_tree.runtime.jit import Array, Record, jit_inline, jit_internal, jit_kernel
from duckdb_tree.training.splitting.monotone import clamp_value, is_split_allowed
from duckdb_tree.training.splitting.types import Constraint, SearchNode, SplitParameters, StatisticsLayout

NO_GAIN = -1.0  # the gain of a split that violates a constraint


@jit_inline
def create_search_node(sums: Array, layout: StatisticsLayout, parameters: SplitParameters, buffer: Array) -> SearchNode:
    """The result's `active_statistics` is a prefix of the int64 `buffer`."""
    count = 0
    for statistic in range(layout.stored_count):  # a branchless filter, since the absent classes are unpredictable
        buffer[count] = statistic
        count += sums[statistic] != 0 or layout.is_regression
    return SearchNode(sums, buffer[:count], layout, parameters)


@jit_inline
def count_targets(node: SearchNode) -> int:
    """Return the number of active statistics before the weight and the row count."""
    return len(node.active_statistics) - (node.layout.stored_count - node.layout.target_count)


@jit_internal
def find_best_candidate(left_sums: Array, count: int, node: SearchNode, require_lighter: bool) -> tuple[float, int]:
    """Return the maximum gain among the first `count` columns of `left_sums`, and the first column that has it.

    `left_sums` is `SplitScratch.candidate_sums`. With `require_lighter`, the left side has at most half the weight.
    """
    layout = node.layout
    is_entropy = node.parameters.is_entropy
    min_leaf_rows = node.parameters.min_leaf_rows
    weights = left_sums[layout.weight_index]
    row_counts = left_sums[layout.row_count_index]
    gains = left_sums[-1]
    total_weight = float(node.sums[layout.weight_index])
    for index in range(count):
        gains[index] = 0.0
    if layout.stored_count == layout.target_count:
        for index in range(count):
            row_counts[index] = 0.0
        for statistic in node.active_statistics:
            for index in range(count):
                row_counts[index] += left_sums[statistic, index]

    parent_entropy = _compute_x_log_x(total_weight) if is_entropy else 0.0
    for statistic in node.active_statistics[: count_targets(node)]:
        sums = left_sums[statistic]
        total = float(node.sums[statistic])
        if is_entropy:
            parent_entropy -= _compute_x_log_x(total)
            for index in range(count):
                gains[index] += _compute_x_log_x(sums[index]) + _compute_x_log_x(total - sums[index])
        else:
            # Gini impurity is the squared error of the class indicators. This form is symmetric in the two sides.
            for index in range(count):
                difference = sums[index] * (total_weight - weights[index]) - (total - sums[index]) * weights[index]
                gains[index] += difference * difference
    if is_entropy:
        for index in range(count):
            weight_terms = _compute_x_log_x(weights[index]) + _compute_x_log_x(total_weight - weights[index])
            gains[index] = max(gains[index] - weight_terms + parent_entropy, 0.0)
    else:
        for index in range(count):
            gains[index] /= weights[index] * (total_weight - weights[index]) * total_weight

    constraint = node.parameters.constraint
    if constraint.direction != 0 or constraint.lower > -np.inf or constraint.upper < np.inf:
        _apply_constraint(left_sums, count, node)

    min_rows = float(min_leaf_rows)
    max_rows = float(node.sums[layout.row_count_index] - min_leaf_rows)
    max_weight = total_weight / 2 if require_lighter else np.inf
    # An integer maximum is vectorized. It is valid because non-negative doubles, and NO_GAIN, sort as their bits do.
    best_bits = float_to_bits(NO_GAIN)
    for index in range(count):
        is_allowed = (row_counts[index] >= min_rows) & (row_counts[index] <= max_rows) & (weights[index] <= max_weight)
        gains[index] = gains[index] if is_allowed else NO_GAIN
        best_bits = max(best_bits, float_to_bits(gains[index]))
    best_index = count
    for index in range(count):
        best_index = min(best_index, index if float_to_bits(gains[index]) == best_bits else count)
    return bits_to_float(best_bits), best_index


@jit_inline
def _apply_constraint(left_sums: Array, count: int, node: SearchNode) -> None:
    """Give each candidate whose means are out of order NO_GAIN, and charge the others for clamping their means.

    For two classes, a mean is the frequency of the second.
    """
    layout = node.layout
    constraint = node.parameters.constraint
    sums = left_sums[layout.target_count - 1]
    total = float(node.sums[layout.target_count - 1])
    weights = left_sums[layout.weight_index]
    total_weight = float(node.sums[layout.weight_index])
    row_counts = left_sums[layout.row_count_index]
    gains = left_sums[-1]
    present_row_count = float(node.sums[layout.row_count_index] - node.parameters.missing_row_count)
    node_error = _compute_clamping_error(constraint, total / total_weight, total_weight)
    for index in range(count):
        isolates_missing = row_counts[index] == present_row_count
        direction = 0 if isolates_missing else constraint.direction
        right_weight = total_weight - weights[index]
        left_mean = sums[index] / weights[index]
        right_mean = (total - sums[index]) / right_weight
        left_error = _compute_clamping_error(constraint, left_mean, weights[index])
        right_error = _compute_clamping_error(constraint, right_mean, right_weight)
        gain = max(gains[index] + node_error - left_error - right_error, 0.0)
        gains[index] = gain if is_split_allowed(direction, left_mean, right_mean) else NO_GAIN


@jit_inline
def _compute_clamping_error(constraint: Constraint, mean: float, weight: float) -> float:
    """Return the squared error that rows gain if their mean is clamped."""
    distance = mean - clamp_value(constraint, mean)
    return weight * distance * distance


@jit_inline
def is_better_split(split: Record, penalized_gain: float, feature: int) -> bool:
    """Whether a candidate replaces `split`. Ties go to the lower feature index, then to the earlier candidate."""
    return penalized_gain > split.penalized_gain or (penalized_gain == split.penalized_gain and feature < split.feature)


@jit_inline
def estimate_noise_gain(node: SearchNode, sum_squared_error: float) -> float:
    """Return an approximate upper bound on the gain that each further category of a pure-noise feature adds.

    It is calibrated so that a feature with a distinct category in every row has no penalized gain.
    """
    weight = node.sums[node.layout.weight_index]
    row_count = node.sums[node.layout.row_count_index]
    if node.layout.is_regression:
        return sum_squared_error / (row_count - 1)
    impurity = LN_2 if node.parameters.is_entropy else 0.0
    for statistic in node.active_statistics[: count_targets(node)]:
        probability = node.sums[statistic] / weight
        impurity = max(impurity, 2 * probability * (1 - probability))
    return impurity * weight / (row_count - 1)


def compute_impurities(probabilities: Array, is_entropy: bool) -> Array:
    """Return float64 (node_count,): the Gini impurity, or the entropy in bits, of float64 (node_count, class_count)."""
    impurities = np.empty(len(probabilities))
    _fill_impurities(probabilities, is_entropy, impurities)
    return impurities


@jit_kernel
def _fill_impurities(probabilities: Array, is_entropy: bool, out: Array) -> None:
    for node in range(len(out)):
        out[node] = 0.0
        for probability in probabilities[node]:
            out[node] += -_compute_x_log_x(probability) / LN_2 if is_entropy else probability * (1 - probability)


@jit_inline
def _compute_x_log_x(x: float) -> float:
    return x * compute_log(x)
