"""Confidence bounds that decide whether a leaf has enough rows to split on its best feature.

The Gaussian bound follows Rutkowski, Jaworski, Pietruczuk and Duda (2014), and the Hoeffding bound River and MOA.
docs/streams.md gives each formula.
"""

import numpy as np

from duckdb_tree.learners.stream.parameters import GAUSSIAN, MCDIARMID, OBSERVED, StreamParameters
from duckdb_tree.learners.stream.split_search import LeafScratch, get_penalized_gain
from duckdb_tree.runtime.jit import Array, jit_inline, jit_internal

# From this row count × impurity on, a tie is broken even if no gain exceeds the noise gain, so that XOR is learned.
_FORCED_SPLIT_MIN_IMPURITY_SUM = 1_000


@jit_internal
def should_split(parameters: StreamParameters, scratch: LeafScratch, best: int, second: int, class_count: int) -> bool:
    """`best`, `second` and `class_count` are the results of `rank_features`, which filled `scratch`."""
    sums = scratch.node_sums
    row_count = scratch.node_sums[-1]
    gain = get_penalized_gain(scratch, best) / row_count
    may_break_tie = True
    if parameters.bound == OBSERVED:
        z_score = _compute_z_score(parameters, row_count, len(scratch.splits))
        noise_gain = estimate_noise_gain(sums, z_score) / row_count
        second_std = _compute_gain_std(sums, scratch.left_sums[second]) if second >= 0 else 0
        gain_std = _compute_gain_std(sums, scratch.left_sums[best]) + second_std
        epsilon = z_score * gain_std / np.sqrt(row_count) + noise_gain
        impurity_sum = row_count * _compute_class_variances(sums)[0]
        may_break_tie = gain > noise_gain or impurity_sum >= _FORCED_SPLIT_MIN_IMPURITY_SUM
    elif parameters.bound == GAUSSIAN:
        epsilon = parameters.normal_quantile * np.sqrt(2 * (5 * class_count**2 - 8 * class_count + 4) / row_count)
    else:
        epsilon = (8 if parameters.bound == MCDIARMID else 1) * np.sqrt(-np.log(parameters.alpha) / (2 * row_count))
    margin = gain - get_penalized_gain(scratch, second) / row_count
    return margin > epsilon or (may_break_tie and epsilon < parameters.tie)


@jit_inline
def _compute_z_score(parameters: StreamParameters, row_count: int, feature_count: int) -> float:
    """Apply a union bound over the other features, and over doublings of `row_count`: the d-th gets 1 / d(d + 1)."""
    doubling = 1 + np.log2(row_count / parameters.check_every)
    return np.sqrt(2 * np.log(max(feature_count - 1, 1) * doubling * (doubling + 1) / parameters.alpha))


@jit_inline
def estimate_noise_gain(node_sums: Array, z_score: float) -> float:
    """Return an upper bound, at `z_score` standard deviations, on an uninformative feature's gain summed over rows.

    The gain's square root is the norm of a normal vector with the class indicators' covariance. The last term covers
    a rare class, of which a split may isolate one or two rows by chance.
    """
    impurity, max_variance = _compute_class_variances(node_sums)
    return (np.sqrt(impurity) + z_score * np.sqrt(max_variance)) ** 2 + z_score


@jit_inline
def _compute_class_variances(node_sums: Array) -> tuple[float, float]:
    """Return the class indicators' total variance (the Gini impurity), and a bound on it along any one direction."""
    impurity = 0.0
    max_variance = 0.0
    for count in node_sums[:-1]:
        variance = count / node_sums[-1] * (1 - count / node_sums[-1])
        impurity = impurity + variance
        max_variance = max(max_variance, 2 * variance)
    return impurity, max_variance


@jit_internal
def _compute_gain_std(node_sums: Array, left_sums: Array) -> float:
    """Return the standard deviation of one row's contribution to a split's gain.

    To first order, a row of class k adds 2p(k) − Σp² for its child's class probabilities p, minus that for the leaf's.
    """
    row_count = node_sums[-1]
    influence_sum = 0.0
    squared_sum = 0.0
    for is_left in (True, False):
        child_row_count = left_sums[-1] if is_left else row_count - left_sums[-1]
        purity_gain = 0.0
        for class_index in range(len(node_sums) - 1):
            count = left_sums[class_index] if is_left else node_sums[class_index] - left_sums[class_index]
            purity_gain += (count / child_row_count) ** 2 - (node_sums[class_index] / row_count) ** 2
        for class_index in range(len(node_sums) - 1):
            count = left_sums[class_index] if is_left else node_sums[class_index] - left_sums[class_index]
            influence = 2 * (count / child_row_count - node_sums[class_index] / row_count) - purity_gain
            influence_sum = influence_sum + count * influence
            squared_sum = squared_sum + count * influence**2
    return np.sqrt(max(squared_sum / row_count - (influence_sum / row_count) ** 2, 0.0))
