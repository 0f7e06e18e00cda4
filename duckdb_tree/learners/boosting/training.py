"""The runs that make up a model. A table with times gets a first stage for later rows, and a second for the rest."""

from dataclasses import dataclass, field, replace
from typing import Any

from duckdb_tree.errors import Argument, TreeError
from duckdb_tree.learners.boosting.assembly import Member
from duckdb_tree.learners.boosting.early_stopping import Candidate, Fold, grow_runs, select_candidate, start_runs
from duckdb_tree.learners.boosting.hyperparameters import Hyperparameters, list_candidates
from duckdb_tree.learners.boosting.learning_rate import choose_learning_rate
from duckdb_tree.learners.boosting.problem import Problem
from duckdb_tree.learners.boosting.run import FeatureView, Run
from duckdb_tree.learners.boosting.time_axis import TimeUse
from duckdb_tree.learners.boosting.validation import choose_folds
from duckdb_tree.runtime.jit import Array

_MIN_VALIDATED_ROWS = 10  # fewer rows get the default of `trees`
_SCREENING_RATE_FACTOR = 2.5
_MIN_REFINEMENT_GAIN = 0.002  # of the validation loss


@dataclass
class Ensemble:
    members: list[Member]
    baseline: Array
    last_run: Run
    parameters: Hyperparameters
    round_count: int
    extra_info: dict[str, Any] = field(default_factory=dict)


def train_ensemble(problem: Problem) -> Ensemble:
    options = problem.options
    settings = list_candidates(options, problem.metadata.row_count)
    if "trees" in options.explicit_names or problem.metadata.row_count < _MIN_VALIDATED_ROWS:
        parameters = settings[0]
        if options.learning_rate is None:
            parameters = replace(parameters, learning_rate=choose_learning_rate(problem, parameters, options.trees))
        return _train_on_all_rows(problem, Candidate(parameters, FeatureView(TimeUse.LAST_PERIOD)), options.trees)

    time_folds = _choose_folds(problem, is_by_time=True) if problem.time_axis else []
    folds = time_folds or _choose_folds(problem, is_by_time=False)
    view = _select_view(problem, settings[0], folds)
    selection = select_candidate(problem, [Candidate(parameters, view) for parameters in settings], folds)
    ensemble = _train_on_all_rows(problem, selection.candidate, selection.round_count)
    ensemble.extra_info["validation_loss"] = selection.losses[1:].tolist()
    if time_folds and not options.order_by:
        _refine_for_past_rows(problem, ensemble, selection.candidate, settings)
    return ensemble


def _choose_folds(problem: Problem, is_by_time: bool) -> list[Fold]:
    folds = [Fold(validation) for validation in choose_folds(problem.shards, problem.metadata.row_count, is_by_time)]
    name = "order_by" if is_by_time else "fold_by"
    if not folds and getattr(problem.options, name):
        reason = t"early stopping needs at least 2 distinct values in {Argument(name)}, but there is 1"
        raise TreeError(reason, t"omit {Argument(name)}, or pass {Argument('trees')}")
    return folds


def _select_view(problem: Problem, parameters: Hyperparameters, folds: list[Fold]) -> FeatureView:
    if not problem.time_axis or not problem.time_axis.features:
        return FeatureView()
    views = [FeatureView(time_use) for time_use in (TimeUse.LAST_PERIOD, TimeUse.FULL, TimeUse.NONE)]
    fast = replace(
        parameters, learning_rate=min(_SCREENING_RATE_FACTOR * parameters.learning_rate, 1), early_stopping_rounds=10
    )
    return select_candidate(problem, [Candidate(fast, view) for view in views], folds).candidate.view


def _train_on_all_rows(problem: Problem, candidate: Candidate, round_count: int) -> Ensemble:
    run = Run(problem, *candidate)
    run.booster.grow_rounds(round_count)
    return Ensemble([Member.from_run(run, round_count)], run.fit_baseline(), run, candidate.parameters, round_count)


def _refine_for_past_rows(
    problem: Problem, ensemble: Ensemble, first: Candidate, settings: list[Hyperparameters]
) -> None:
    """Add trees that random validation selects, which apply only to rows that are no later than the training rows."""
    assert problem.time_axis
    assert problem.time_axis.main_feature is not None
    ensemble.last_run.save_scores("all")
    folds = _choose_folds(problem, is_by_time=False)
    runs = start_runs(problem, first, folds)
    grow_runs(problem, runs, ensemble.round_count)
    folds = [fold._replace(initial_scores_name=f"fold {index}") for index, fold in enumerate(folds)]
    for run, fold in zip(runs, folds, strict=True):
        run.save_scores(str(fold.initial_scores_name))
    view = first.view._replace(time_use=TimeUse.FULL)
    selection = select_candidate(problem, [Candidate(parameters, view) for parameters in settings[:1]], folds)
    if selection.loss > (1 - _MIN_REFINEMENT_GAIN) * selection.losses[0]:
        return
    run = Run(problem, *selection.candidate, initial_scores_name="all")
    run.booster.grow_rounds(selection.round_count)
    time_limit = problem.metadata.binnings[problem.time_axis.main_feature]
    ensemble.members.append(replace(Member.from_run(run, selection.round_count), time_limit=time_limit))
    ensemble.baseline = run.fit_baseline()
