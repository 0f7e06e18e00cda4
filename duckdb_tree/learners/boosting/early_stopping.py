"""Trains a candidate on several folds at once, for as long as the loss on their held-out rows falls."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from duckdb_tree.learners.boosting.problem import Problem
from duckdb_tree.learners.boosting.run import Candidate, Run
from duckdb_tree.learners.boosting.run_setup import Validation
from duckdb_tree.learners.boosting.saved_scores import WeightedScores
from duckdb_tree.learners.boosting.shard import BoostingShard
from duckdb_tree.limits import MAX_SELECTED_TREES
from duckdb_tree.runtime.jit import Array

_MIN_ROUND_LIMIT = 200  # however many classes share MAX_SELECTED_TREES
_CHECKPOINT_COUNT = 3  # within early_stopping_rounds
_MIN_CHECKPOINT_GROWTH = 0.1  # of the rounds so far
# An improvement counts if it exceeds one of these fractions: of the improvement so far, or of the remaining loss.
_MIN_FRACTION_OF_GAIN = 1e-4
_MIN_FRACTION_OF_LOSS = 5e-3
_REMAINING_GAIN_FACTOR = 1.5  # further rounds gain at most this many times what the last half of the rounds did


class Fold(NamedTuple):
    validation: Validation
    initial_scores: WeightedScores = ()  # from which its runs continue


@dataclass(frozen=True, eq=False)
class Trial:
    candidate: Candidate
    losses: Array  # float64: the mean validation loss after each number of rounds, from 0
    scores_ids: list[int]  # of each fold's scores, saved at the best checkpoint

    @property
    def round_count(self) -> int:
        return 1 + int(self.losses[1:].argmin())

    @property
    def loss(self) -> float:
        return self.losses.item(self.round_count)


def run_trial(
    problem: Problem,
    candidate: Candidate,
    folds: Sequence[Fold],
    *,
    loss_to_beat: float = np.inf,
    max_round_count: int = MAX_SELECTED_TREES,
) -> Trial:
    """Boost until the loss stops falling, or until it cannot reach `loss_to_beat`."""
    runs = start_runs(problem, candidate, folds)
    total_weight = sum(run.validation_weight for run in runs)
    max_round_count = min(max(MAX_SELECTED_TREES // problem.output_count, _MIN_ROUND_LIMIT), max_round_count)
    stopping_rounds = candidate.parameters.early_stopping_rounds
    round_count = 0
    last_improvement = 0
    saved_loss = np.inf
    while (last_round := min(last_improvement + stopping_rounds, max_round_count)) > round_count:
        checkpoint = min(_get_next_checkpoint(round_count, stopping_rounds), last_round)
        grow_runs(problem, runs, checkpoint)
        losses = np.sum([run.get_loss_sums() for run in runs], axis=0) / total_weight
        for index in range(round_count + 1, checkpoint + 1):
            if losses[last_improvement] - losses[index] > _compute_tolerance(problem, losses[0], losses[index]):
                last_improvement = index
        round_count = checkpoint
        if losses[checkpoint] < saved_loss:
            saved_loss = losses[checkpoint]
            for run in runs:
                run.save_scores()
        if _extrapolate_loss(losses, stopping_rounds) > loss_to_beat:
            break
    return Trial(candidate, losses, [run.scores_id for run in runs])


def run_trials(
    problem: Problem, candidates: Sequence[Candidate], folds: Sequence[Fold], loss_factor: float = 1.0
) -> list[Trial]:
    """Try one candidate after another. One that cannot come within `loss_factor` of the best loss ends early."""
    trials: list[Trial] = []
    for candidate in candidates:
        best_loss = min((trial.loss for trial in trials), default=np.inf)
        trials.append(run_trial(problem, candidate, folds, loss_to_beat=loss_factor * best_loss))
    return trials


def start_runs(problem: Problem, candidate: Candidate, folds: Sequence[Fold]) -> list[Run]:
    return [
        Run(
            problem,
            candidate,
            fold.validation,
            initial_scores=fold.initial_scores,
            slot=index,
            concurrent_run_count=len(folds) if _is_local(problem) else 1,
        )
        for index, fold in enumerate(folds)
    ]


def grow_runs(problem: Problem, runs: Sequence[Run], round_count: int) -> None:
    cost = 1e6 * len(runs) if _is_local(problem) else 0
    problem.context.parallel_map(lambda run: run.grow_rounds(round_count), runs, cost)


def _is_local(problem: Problem) -> bool:
    """A cluster takes one command at a time."""
    return isinstance(problem.shards, BoostingShard)


def _get_next_checkpoint(round_count: int, stopping_rounds: int) -> int:
    interval = max(stopping_rounds // _CHECKPOINT_COUNT, round(_MIN_CHECKPOINT_GROWTH * round_count), 1)
    return round_count + interval


def _compute_tolerance(problem: Problem, baseline_loss: float, loss: float) -> float:
    """Return the least improvement that counts.

    It is not relative to the baseline's loss, of which a few rows may account for nearly all.
    """
    tolerance = min(_MIN_FRACTION_OF_GAIN * max(baseline_loss - loss, 0), _MIN_FRACTION_OF_LOSS * abs(loss))
    return max(tolerance, problem.loss.resolution * baseline_loss)


def _extrapolate_loss(losses: Array, min_round_count: int) -> float:
    """Return an optimistic estimate of the least loss that further rounds can reach."""
    if len(losses) <= min_round_count:
        return -np.inf
    recent_gain = losses[: len(losses) // 2].min() - losses.min()
    return losses.min() - _REMAINING_GAIN_FACTOR * recent_gain
