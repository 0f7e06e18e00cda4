"""The learning rate that suits a given number of rounds, without validation.

What overfits is the total step: the learning rate times the number of rounds. A table supports a greater one the more
rows it has, and the more of its target the features explain. One trial round measures the latter.
"""

from dataclasses import replace

import numpy as np

from duckdb_tree.learners.boosting.hyperparameters import Hyperparameters
from duckdb_tree.learners.boosting.problem import Problem
from duckdb_tree.learners.boosting.run import Candidate, Run
from duckdb_tree.model.tree import LEAF

_MIN_LEARNING_RATE = 1e-6
_MAX_LEARNING_RATE = 0.3
_TRIAL_ROWS = 20_000
_CHANCE_GAIN = 10  # the best split of pure noise seldom gains more than this many times what one row's error is worth


def choose_learning_rate(problem: Problem, parameters: Hyperparameters, round_count: int) -> float:
    row_count = problem.metadata.row_count
    total_step = _estimate_total_step(row_count, measure_explained_fraction(problem, parameters))
    return float(f"{np.clip(total_step / round_count, _MIN_LEARNING_RATE, _MAX_LEARNING_RATE):.2g}")


def _estimate_total_step(row_count: int, explained_fraction: float) -> float:
    """A fit to the total steps at which early stopping ends, on public tables of 150 to 5,000 rows."""
    unexplained_fraction = max(1 - explained_fraction, 0.01)
    return 0.1 * row_count**0.4 * (0.35 + 1.5 * explained_fraction) / unexplained_fraction**0.5


def measure_explained_fraction(problem: Problem, parameters: Hyperparameters) -> float:
    """Return the fraction of the residuals' sum of squares that one round's splits remove beyond chance."""
    row_count = problem.metadata.row_count
    sample_count = min(row_count, _TRIAL_ROWS)
    trial = replace(parameters, row_fraction=sample_count / row_count, feature_fraction=1.0, random_thresholds=False)
    run = Run(problem, Candidate(trial))
    run.grow_rounds(1)
    nodes, splits, _ = run.booster.collect_trees()
    is_root = nodes["parent"] < 0
    root_errors = splits["sum_squared_error"][is_root][is_root.cumsum() - 1]
    is_split = (splits["kind"] != LEAF) & (root_errors > 0)
    fractions = splits["gain"][is_split] / root_errors[is_split]
    return float(fractions[fractions > _CHANCE_GAIN / sample_count].sum() / is_root.sum())
