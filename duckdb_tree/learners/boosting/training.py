"""The runs that make up a model. A table with times gets a first stage for later rows, and a second for the rest."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from duckdb_tree.errors import Argument, TreeError
from duckdb_tree.learners.boosting.assembly import Member
from duckdb_tree.learners.boosting.blending import weigh_trials
from duckdb_tree.learners.boosting.early_stopping import Fold, Trial, grow_runs, run_trial, run_trials, start_runs
from duckdb_tree.learners.boosting.hyperparameters import Hyperparameters, apply_options, create_base_parameters
from duckdb_tree.learners.boosting.learning_rate import choose_learning_rate
from duckdb_tree.learners.boosting.portfolio import Portfolio, choose_portfolio, create_fast_candidate
from duckdb_tree.learners.boosting.problem import Problem
from duckdb_tree.learners.boosting.run import Candidate, Run
from duckdb_tree.learners.boosting.run_setup import Validation
from duckdb_tree.learners.boosting.saved_scores import WeightedScores
from duckdb_tree.learners.boosting.shard import BoostingShard
from duckdb_tree.learners.boosting.time_axis import TimeUse, find_day_features
from duckdb_tree.learners.boosting.totals import fit_baseline_shifts
from duckdb_tree.learners.boosting.validation import choose_folds
from duckdb_tree.runtime.jit import Array

_MIN_ROWS_TO_SPLIT_INTO_FOLDS = 10
_MIN_VALIDATED_ROWS = 40  # on fewer rows, validation is noisier than a fixed small model
_VALIDATION_OPTIONS = frozenset({"early_stopping_rounds", "fold_by", "order_by", "learning_rate"})
_TINY_ROUND_COUNT = 10
_BLENDED_LOSS_FACTOR = 1.03  # a trial that is worse than the best by more than this adds little to an average
_FULL_TIME_LOSS_FACTOR = 1.1
_MIN_REFINEMENT_GAIN = 0.002  # of the validation loss
_MAX_REFINEMENT_ROUNDS = 300


class HeldOutScores(NamedTuple):
    """Saved scores of a run that was not trained on the rows of `validation`, and their weight in an average."""

    validation: Validation
    scores_id: int
    weight: float


@dataclass
class Ensemble:
    members: list[Member]  # the heaviest first
    terms: WeightedScores  # whose sum is the raw scores of the training rows
    baseline: Array
    validation_losses: list[float] = field(default_factory=list)  # of the first member, after each round
    held_out: list[HeldOutScores] = field(default_factory=list)
    future_held_out: list[HeldOutScores] = field(default_factory=list)  # of the latest rows, from the earlier ones


def train_ensemble(problem: Problem) -> Ensemble:
    options = problem.options
    row_count = problem.metadata.row_count
    min_row_count = (
        _MIN_ROWS_TO_SPLIT_INTO_FOLDS if options.explicit_names & _VALIDATION_OPTIONS else _MIN_VALIDATED_ROWS
    )
    if "trees" in options.explicit_names:
        ensemble = _train_fixed_rounds(problem, options.trees)
    elif row_count < min_row_count:
        ensemble = _train_tiny_table(problem)
    else:
        ensemble = _train_with_validation(problem)
    ensemble.baseline = ensemble.baseline + fit_baseline_shifts(problem, ensemble.terms)
    return ensemble


def _train_fixed_rounds(problem: Problem, round_count: int) -> Ensemble:
    row_count = problem.metadata.row_count
    parameters = apply_options(create_base_parameters(row_count), problem.options, row_count)
    if problem.options.learning_rate is None:
        parameters = replace(parameters, learning_rate=choose_learning_rate(problem, parameters, round_count))
    return _average_members([_train_member(problem, Candidate(parameters, TimeUse.LAST_PERIOD), round_count)])


def _train_tiny_table(problem: Problem) -> Ensemble:
    if problem.options.learning_rate is not None:
        return _train_fixed_rounds(problem, problem.options.trees)
    defaults = Hyperparameters(
        learning_rate=0.3, l2_regularization=2.0, row_fraction=1.0, feature_fraction=0.7, max_depth=2
    )
    parameters = apply_options(defaults, problem.options, problem.metadata.row_count)
    return _average_members([_train_member(problem, Candidate(parameters, TimeUse.LAST_PERIOD), _TINY_ROUND_COUNT)])


def _train_with_validation(problem: Problem) -> Ensemble:
    portfolio = choose_portfolio(problem.options, problem.metadata.row_count, problem.output_count)
    time_folds = _choose_folds(problem, portfolio, is_by_time=True) if problem.time_axis else []
    folds = time_folds or _choose_folds(problem, portfolio, is_by_time=False)
    candidates = _restrict_time_features(problem, portfolio.candidates, folds)
    trials = run_trials(problem, candidates, folds, _BLENDED_LOSS_FACTOR if portfolio.share_count > 1 else 1.0)
    weighted_trials = weigh_trials(problem, trials, portfolio.share_count)
    held_out = [scores for trial, weight in weighted_trials for scores in _list_held_out(trial, folds, weight)]
    problem.shards.update_shards(BoostingShard.release_scores, [scores.scores_id for scores in held_out])

    members = [_train_member(problem, trial.candidate, trial.round_count, weight) for trial, weight in weighted_trials]
    ensemble = _average_members(members)
    first_trial = weighted_trials[0][0]
    ensemble.validation_losses = first_trial.losses[1:].tolist()
    if time_folds:
        ensemble.future_held_out = held_out
    else:
        ensemble.held_out = held_out
    if time_folds and not problem.options.order_by:
        _refine_for_past_rows(problem, ensemble, first_trial, _choose_folds(problem, portfolio, is_by_time=False))
    return ensemble


def _choose_folds(problem: Problem, portfolio: Portfolio, is_by_time: bool) -> list[Fold]:
    row_count = problem.metadata.row_count
    validations = choose_folds(problem.shards, row_count, portfolio.sufficient_validation_rows, is_by_time)
    name = "order_by" if is_by_time else "fold_by"
    if not validations and getattr(problem.options, name):
        reason = t"early stopping needs at least 2 distinct values in {Argument(name)}, but there is 1"
        raise TreeError(reason, t"omit {Argument(name)}, or pass {Argument('trees')}")
    return [Fold(validation) for validation in validations]


def _restrict_time_features(problem: Problem, candidates: list[Candidate], folds: Sequence[Fold]) -> list[Candidate]:
    """Find, with a fast setting, which splits on time carry over to the rows of `folds`."""
    if not problem.time_axis or not problem.time_axis.features:
        return candidates
    fast = create_fast_candidate(problem.options, problem.metadata.row_count)
    uses = [fast._replace(time_use=time_use) for time_use in (TimeUse.LAST_PERIOD, TimeUse.FULL, TimeUse.NONE)]
    best = min(run_trials(problem, uses, folds), key=_penalize_last_day)
    chosen = best.candidate
    if find_day_features(problem.metadata.binnings):
        without_days = chosen._replace(splits_days=False)
        if run_trial(problem, without_days, folds, loss_to_beat=best.loss).loss < best.loss:
            chosen = without_days
    return [candidate._replace(time_use=chosen.time_use, splits_days=chosen.splits_days) for candidate in candidates]


def _penalize_last_day(trial: Trial) -> float:
    """With all splits on time, later rows get the last day's level. One validation sees just one such day."""
    return trial.loss * (_FULL_TIME_LOSS_FACTOR if trial.candidate.time_use == TimeUse.FULL else 1)


def _train_member(
    problem: Problem, candidate: Candidate, round_count: int, weight: float = 1.0, initial_scores: WeightedScores = ()
) -> Member:
    run = Run(problem, candidate, initial_scores=initial_scores)
    run.grow_rounds(round_count)
    run.save_scores()
    return Member.from_run(run, weight)


def _average_members(members: list[Member]) -> Ensemble:
    """All members have the same rows, and so the same baseline."""
    return Ensemble(members, [(member.scores_id, member.weight) for member in members], members[0].scaling.baseline)


def _list_held_out(trial: Trial, folds: Sequence[Fold], weight: float) -> list[HeldOutScores]:
    return [
        HeldOutScores(fold.validation, scores_id, weight)
        for fold, scores_id in zip(folds, trial.scores_ids, strict=True)
    ]


def _refine_for_past_rows(problem: Problem, ensemble: Ensemble, first_trial: Trial, folds: Sequence[Fold]) -> None:
    """Add trees that random validation selects, which apply only to rows that are no later than the training rows.

    In the folds, the heaviest member stands for the first stage.
    """
    assert problem.time_axis
    assert problem.time_axis.main_feature is not None
    runs = start_runs(problem, first_trial.candidate, folds)
    grow_runs(problem, runs, first_trial.round_count)
    for run in runs:
        run.save_scores()
    folds = [Fold(run.validation, [(run.scores_id, 1.0)]) for run in runs]
    ensemble.held_out = [HeldOutScores(run.validation, run.scores_id, 1.0) for run in runs]

    candidate = create_fast_candidate(problem.options, problem.metadata.row_count)._replace(seed_offset=-1)
    trial = run_trial(problem, candidate, folds, max_round_count=_MAX_REFINEMENT_ROUNDS)
    if trial.loss > (1 - _MIN_REFINEMENT_GAIN) * trial.losses[0]:
        return
    member = _train_member(problem, candidate, trial.round_count, initial_scores=ensemble.terms)
    ensemble.members.append(replace(member, time_limit=problem.metadata.binnings[problem.time_axis.main_feature]))
    ensemble.terms = [(member.scores_id, 1.0)]
    ensemble.held_out = _list_held_out(trial, folds, 1.0)
