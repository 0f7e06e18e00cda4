"""Selects hyperparameters and a number of rounds by the loss on held-out rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from duckdb_tree.learners.boosting.hyperparameters import Hyperparameters
from duckdb_tree.learners.boosting.run import Problem, Run
from duckdb_tree.learners.boosting.run_setup import KeyRange
from duckdb_tree.learners.boosting.shard import BoostingShard
from duckdb_tree.learners.boosting.validation import choose_folds
from duckdb_tree.limits import MAX_SELECTED_TREES
from duckdb_tree.runtime.jit import Array

_MIN_ROUND_LIMIT = 200  # however many classes share MAX_SELECTED_TREES
# An improvement counts if it exceeds one of these fractions: of the improvement so far, or of the remaining loss.
_MIN_FRACTION_OF_GAIN = 1e-4
_MIN_FRACTION_OF_LOSS = 5e-3
_REMAINING_GAIN_FACTOR = 1.5  # further rounds gain at most this many times what the last half of the rounds did
_TYPICAL_ROUND_COUNT = 200  # for the progress


@dataclass(frozen=True)
class Selection:
    parameters: Hyperparameters
    losses: Array  # float64: the mean validation loss after each number of rounds, from 0

    @property
    def round_count(self) -> int:
        return 1 + int(self.losses[1:].argmin())

    @property
    def loss(self) -> float:
        return self.losses.item(self.round_count)


def select_candidate(
    problem: Problem, candidates: Sequence[Hyperparameters], report_progress: Callable[[float], None]
) -> Selection:
    """Validate one candidate after another. Each stops as soon as it cannot overtake the best so far."""
    folds = choose_folds(problem.shards, problem.metadata.row_count, problem.options)
    selections: list[Selection] = []

    def report_rounds(index: int, rounds: float) -> None:
        report_progress((index + rounds / (rounds + _TYPICAL_ROUND_COUNT)) / len(candidates))

    for index, parameters in enumerate(candidates):
        loss_to_beat = min((selection.loss for selection in selections), default=np.inf)
        selections.append(_validate_candidate(problem, parameters, folds, loss_to_beat, partial(report_rounds, index)))
    return min(selections, key=lambda selection: selection.loss)


def _validate_candidate(
    problem: Problem,
    parameters: Hyperparameters,
    folds: list[KeyRange],
    loss_to_beat: float,
    report_rounds: Callable[[float], None],
) -> Selection:
    """Boost on all folds in lockstep, until their total validation loss stops falling."""
    is_local = isinstance(problem.shards, BoostingShard)  # a cluster takes one command at a time
    concurrent_run_count = len(folds) if is_local else 1
    runs = [Run(problem, parameters, keys, index, concurrent_run_count) for index, keys in enumerate(folds)]
    total_weight = sum(run.validation_weight for run in runs)
    max_round_count = max(MAX_SELECTED_TREES // len(runs[0].scaling.baseline), _MIN_ROUND_LIMIT)

    def grow_folds(round_count: int) -> Array:
        cost = 1e6 * concurrent_run_count if is_local else 0
        problem.context.parallel_map(lambda run: run.booster.grow_rounds(round_count, report_rounds), runs, cost)
        return sum(run.get_loss_sums() for run in runs) / total_weight

    round_count = 0
    last_improvement = 0
    while round_count < min(last_improvement + parameters.early_stopping_rounds, max_round_count):
        first_round = round_count + 1
        round_count = min(last_improvement + parameters.early_stopping_rounds, max_round_count)
        losses = grow_folds(round_count)
        for index in range(first_round, round_count + 1):
            if losses[last_improvement] - losses[index] > _compute_tolerance(problem, losses[0], losses[index]):
                last_improvement = index
        if _extrapolate_loss(losses) > loss_to_beat:
            break
    return Selection(parameters, losses)


def _compute_tolerance(problem: Problem, baseline_loss: float, loss: float) -> float:
    """Return the least improvement that counts.

    It is not relative to the baseline's loss, of which a few rows may account for nearly all.
    """
    tolerance = min(_MIN_FRACTION_OF_GAIN * max(baseline_loss - loss, 0), _MIN_FRACTION_OF_LOSS * abs(loss))
    return max(tolerance, problem.loss.resolution * baseline_loss)


def _extrapolate_loss(losses: Array) -> float:
    """Return an optimistic estimate of the least loss that further rounds can reach."""
    recent_gain = losses[: len(losses) // 2].min() - losses.min()
    return losses.min() - _REMAINING_GAIN_FACTOR * recent_gain
