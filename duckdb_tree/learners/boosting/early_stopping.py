"""Selects a candidate and a number of rounds by the loss on held-out rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from duckdb_tree.learners.boosting.hyperparameters import Hyperparameters
from duckdb_tree.learners.boosting.problem import Problem
from duckdb_tree.learners.boosting.run import FeatureView, Run
from duckdb_tree.learners.boosting.run_setup import Validation
from duckdb_tree.learners.boosting.shard import BoostingShard
from duckdb_tree.limits import MAX_SELECTED_TREES
from duckdb_tree.runtime.jit import Array

_MIN_ROUND_LIMIT = 200  # however many classes share MAX_SELECTED_TREES
# An improvement counts if it exceeds one of these fractions: of the improvement so far, or of the remaining loss.
_MIN_FRACTION_OF_GAIN = 1e-4
_MIN_FRACTION_OF_LOSS = 5e-3
_REMAINING_GAIN_FACTOR = 1.5  # further rounds gain at most this many times what the last half of the rounds did


class Candidate(NamedTuple):
    parameters: Hyperparameters
    view: FeatureView


class Fold(NamedTuple):
    validation: Validation
    initial_scores_name: str | None = None


@dataclass(frozen=True)
class Selection:
    candidate: Candidate
    losses: Array  # float64: the mean validation loss after each number of rounds, from 0

    @property
    def round_count(self) -> int:
        return 1 + int(self.losses[1:].argmin())

    @property
    def loss(self) -> float:
        return self.losses.item(self.round_count)


def select_candidate(problem: Problem, candidates: Sequence[Candidate], folds: Sequence[Fold]) -> Selection:
    """Validate one candidate after another. Each stops as soon as it cannot overtake the best so far."""
    selections: list[Selection] = []
    for candidate in candidates:
        loss_to_beat = min((selection.loss for selection in selections), default=np.inf)
        selections.append(_validate_candidate(problem, candidate, folds, loss_to_beat))
    return min(selections, key=lambda selection: selection.loss)


def start_runs(problem: Problem, candidate: Candidate, folds: Sequence[Fold]) -> list[Run]:
    return [
        Run(
            problem,
            *candidate,
            fold.validation,
            initial_scores_name=fold.initial_scores_name,
            run_id=index,
            concurrent_run_count=len(folds) if _is_local(problem) else 1,
        )
        for index, fold in enumerate(folds)
    ]


def grow_runs(problem: Problem, runs: Sequence[Run], round_count: int) -> None:
    cost = 1e6 * len(runs) if _is_local(problem) else 0
    problem.context.parallel_map(lambda run: run.booster.grow_rounds(round_count), runs, cost)


def _is_local(problem: Problem) -> bool:
    """A cluster takes one command at a time."""
    return isinstance(problem.shards, BoostingShard)


def _validate_candidate(
    problem: Problem, candidate: Candidate, folds: Sequence[Fold], loss_to_beat: float
) -> Selection:
    """Boost on all folds in lockstep, until their total validation loss stops falling."""
    runs = start_runs(problem, candidate, folds)
    total_weight = sum(run.validation_weight for run in runs)
    max_round_count = max(MAX_SELECTED_TREES // len(runs[0].scaling.baseline), _MIN_ROUND_LIMIT)
    round_count = 0
    last_improvement = 0
    while (stop := min(last_improvement + candidate.parameters.early_stopping_rounds, max_round_count)) > round_count:
        grow_runs(problem, runs, stop)
        losses = np.sum([run.get_loss_sums() for run in runs], axis=0) / total_weight
        for index in range(round_count + 1, stop + 1):
            if losses[last_improvement] - losses[index] > _compute_tolerance(problem, losses[0], losses[index]):
                last_improvement = index
        round_count = stop
        if _extrapolate_loss(losses) > loss_to_beat:
            break
    return Selection(candidate, losses)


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
