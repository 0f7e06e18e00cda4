import numpy as np
import pytest
from sklearn.metrics import mean_absolute_error, r2_score, roc_auc_score, root_mean_squared_error

from duckdb_tree.evaluation.metrics import RegressionMetrics, Targets
from duckdb_tree.evaluation.score_histogram import MAX_DISTINCT_SCORES, ScoreHistogram
from duckdb_tree.losses.squared_error import SquaredError


@pytest.mark.parametrize("offset", [0, 1e9])
def test_regression_metrics_match_scikit_learn_for_any_batch_sizes(offset):
    actual, noise, log_weights = np.random.default_rng(0).normal(size=(3, 1000))
    actual, predicted, weights = np.sort(actual) + offset, np.sort(actual) + offset + noise / 2, np.exp(log_weights)
    accumulator = RegressionMetrics(np.array([offset + 0.5]), SquaredError(), None)
    for batch in np.split(np.arange(1000), [0, 1, 300]):
        accumulator.add_batch(Targets(actual[batch], weights[batch]), predicted[batch, None])
    functions = root_mean_squared_error, mean_absolute_error, r2_score
    expected = [function(actual, predicted, sample_weight=weights) for function in functions]
    baseline = root_mean_squared_error(actual, np.full(1000, offset + 0.5), sample_weight=weights)
    bias = np.average(predicted - actual, weights=weights)
    metrics = accumulator.compute_metrics()
    assert list(metrics.values()) == pytest.approx([1000, *expected, expected[0] ** 2, bias, baseline], rel=1e-5)


def test_constant_target_has_no_r2():
    accumulator = RegressionMetrics(None, SquaredError(), None)
    accumulator.add_batch(Targets(np.full(100, 1234.567), np.full(100, 0.1)), np.zeros((100, 1)))
    assert accumulator.compute_metrics()["r2"] is None


@pytest.mark.parametrize("mean_log_odds", [-25, 20])
def test_rounded_scores_keep_exact_counts_and_their_order_for_any_partitioning(mean_log_odds):
    row_count = MAX_DISTINCT_SCORES + 50_000
    signal, noise = np.random.default_rng(0).normal(size=(2, row_count))
    scores, is_positive = 1 / (1 + np.exp(-mean_log_odds - 2 * signal)), signal > noise

    def create_histogram(rows):
        histogram = ScoreHistogram()
        histogram.add_batch(scores[rows], is_positive[rows], np.ones(len(rows)))
        return histogram

    curve, order = create_histogram(np.arange(row_count)).compute_curve(), scores.argsort()
    merged = create_histogram(order[:1000]) + create_histogram(order[1000:])
    assert np.array_equal(curve, merged.compute_curve())
    assert MAX_DISTINCT_SCORES / 4 < len(curve.thresholds) <= MAX_DISTINCT_SCORES + 1
    assert (
        curve.true_positives == is_positive.sum() - np.sort(scores[is_positive]).searchsorted(curve.thresholds)
    ).all()
    assert curve.compute_auc() == pytest.approx(roc_auc_score(is_positive, scores), abs=1e-6)
