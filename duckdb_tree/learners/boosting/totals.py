"""Shifts a model's baseline until the predictions of the training rows have the total of their targets.

Shrunken steps through a link function, and averages of raw scores, do not keep that total by themselves.
"""

import numpy as np

from duckdb_tree.learners.boosting.problem import Problem
from duckdb_tree.learners.boosting.saved_scores import WeightedScores
from duckdb_tree.learners.boosting.shard import BoostingShard
from duckdb_tree.runtime.jit import Array

_TOLERANCE = 0.002
_MAX_ITERATION_COUNT = 20


def fit_baseline_shifts(problem: Problem, terms: WeightedScores) -> Array:
    """Return float64 (output_count,), for the model whose raw scores are the average of `terms`."""
    loss = problem.loss
    targets = problem.describe_targets(problem.total_sums)
    expected = loss.select_output_means(targets.means)
    shifts = np.zeros(len(expected))
    if not loss.predicts_mean or targets.is_constant:
        return shifts
    max_mean = 4 * max(abs(targets.minimum), abs(targets.maximum)) or 1.0
    scale = problem.integer_scale / problem.target.max_weight / max_mean
    total_weight = problem.total_sums.item(problem.target.weight_index)
    for _ in range(_MAX_ITERATION_COUNT):
        sums = problem.shards.query_shards(BoostingShard.sum_predictions, terms, shifts, loss.link, max_mean, scale)
        predicted = sums / scale / total_weight
        if _are_close(predicted, expected):
            break
        steps = loss.link.compute_scores(expected) - loss.link.compute_scores(predicted)
        # NumPy's exponential differs between processors in its last digits, which the model must not.
        shifts += [float(f"{step:.4g}") for step in steps]
    return shifts


def _are_close(predicted_means: Array, expected_means: Array) -> bool:
    """A mean near 1 may be a probability, whose complement must be close too."""
    magnitudes = np.minimum(abs(expected_means), np.maximum(abs(1 - expected_means), _TOLERANCE))
    return bool((abs(predicted_means - expected_means) <= _TOLERANCE * magnitudes).all())
