"""The intervals of a boosted regression model, from the scores that its validation runs gave their held-out rows."""

from collections.abc import Sequence
from dataclasses import replace

from duckdb_tree.learners.boosting.problem import Problem
from duckdb_tree.learners.boosting.shard import BoostingShard
from duckdb_tree.learners.boosting.training import Ensemble, HeldOutScores
from duckdb_tree.learners.calibration.held_out import HeldOutRows, choose_sample_size, list_sample_features
from duckdb_tree.learners.calibration.intervals import calibrate_intervals, widen_later_intervals
from duckdb_tree.model.calibration import IntervalCalibration


def calibrate_ensemble(problem: Problem, ensemble: Ensemble) -> IntervalCalibration | None:
    """Return None for a classifier, and for an ensemble that was not validated."""
    held_out = ensemble.held_out or ensemble.future_held_out
    if not problem.target.is_regression or not held_out:
        return None
    features = list_sample_features(problem.metadata)
    rows = _sample_rows(problem, ensemble, held_out)
    calibration = calibrate_intervals(rows, features, problem.loss.link.name, problem.context)
    if not ensemble.held_out or not ensemble.future_held_out:
        return calibration
    assert problem.time_axis
    assert problem.time_axis.main_feature is not None
    latest_rows = _sample_rows(problem, ensemble, ensemble.future_held_out)
    return widen_later_intervals(calibration, latest_rows, features, problem.time_axis.main_feature)


def _sample_rows(problem: Problem, ensemble: Ensemble, held_out: Sequence[HeldOutScores]) -> HeldOutRows:
    """Return rows with the predictions that the final model's link, baseline and bounds give their scores."""
    terms_by_validation = {
        validation: [(scores.scores_id, scores.weight) for scores in held_out if scores.validation == validation]
        for validation, _, _ in held_out
    }
    row_count = problem.shards.query_shards(BoostingShard.count_validation_rows, list(terms_by_validation))
    fraction = choose_sample_size(problem.metadata.binnings) / row_count
    scaling = ensemble.members[0].scaling
    shift = (ensemble.baseline - scaling.baseline).item()
    rows = problem.shards.query_shards(
        BoostingShard.sample_validation_rows, terms_by_validation, fraction, shift, problem.loss.link
    )
    return replace(rows, predictions=rows.predictions.clip(*scaling.bounds))
