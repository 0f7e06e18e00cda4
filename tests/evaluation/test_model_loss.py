"""Evaluation in the model's own loss, against scikit-learn's metrics."""

from functools import partial

import numpy as np
import pytest
from lightgbm import LGBMRegressor
from sklearn import metrics
from xgboost import XGBRegressor

from tests.support.boosting import create_new_rows, create_table, store_model
from tests.support.sql import fetch_rows, fetch_value

COLUMNS = "u(1) AS a, u(2) AS b, 1 + i % 3 AS w, ceil(-ln((1 + u(3)) / 1001) * (1 + a / 200)) AS y"
METRICS = {
    "loss := 'squared_error'": metrics.mean_squared_error,
    "loss := 'quantile', quantile := 0.9": partial(metrics.mean_pinball_loss, alpha=0.9),
    "loss := 'poisson'": metrics.mean_poisson_deviance,
    "loss := 'tweedie', tweedie_power := 1.2": partial(metrics.mean_tweedie_deviance, power=1.2),
    "loss := 'gamma'": metrics.mean_gamma_deviance,
}


@pytest.mark.parametrize("options", METRICS)
def test_regression_losses(connection, options):
    create_table(connection, 1000, COLUMNS)
    create_new_rows(connection, COLUMNS, 3000)
    store_model(connection, f"{options}, trees := 10, exclude := ['w']")
    actual, predicted, weights = np.array(fetch_rows(connection, "SELECT y, predict('m', r), w FROM new_rows r")).T
    constant = fetch_value(
        connection, f"SELECT {'quantile_disc(y, 0.9)' if 'quantile' in options else 'avg(y)'} FROM t"
    )
    compute_loss = partial(METRICS[options], actual, sample_weight=weights)
    bias = np.average(predicted - actual, weights=weights)
    query = "SELECT loss, baseline_loss, bias FROM tree_evaluate('m', 'new_rows', weight := 'w')"
    expected = compute_loss(predicted), compute_loss(np.full(len(actual), constant)), bias
    assert fetch_rows(connection, query) == [pytest.approx(expected)]


@pytest.mark.parametrize("options", METRICS)
def test_permutation_importance_is_the_rise_of_that_loss(connection, options):
    """A permutation pairs each target with the prediction of any row alike."""
    create_table(connection, 1000, COLUMNS)
    store_model(connection, f"{options}, trees := 10, features := ['a']")
    actual, predicted = np.array(fetch_rows(connection, "SELECT y, predict('m', t) FROM t")).T
    shuffled_loss = METRICS[options](actual.repeat(len(actual)), np.tile(predicted, len(actual)))
    expected = shuffled_loss - METRICS[options](actual, predicted)
    assert fetch_value(connection, "SELECT importance FROM tree_importance('m', 't')") == pytest.approx(
        expected, rel=0.1
    )


def test_cross_validation_selects_a_quantile_model_by_its_loss(connection):
    create_table(connection, 2000, COLUMNS)
    call = "tree_cross_validate('t', 'y', kind := 'boosted', loss := 'quantile', quantile := 0.9, trees := 10)"
    [(loss, baseline_loss, bias)] = fetch_rows(
        connection, f"SELECT avg(loss), avg(baseline_loss), avg(bias) FROM {call}"
    )
    assert loss < baseline_loss < 1.5 < bias


def test_a_classifier_has_log_loss_and_the_bias_of_its_label(connection):
    create_table(connection, 1000, "u(1) AS a, u(2) < a / 3 AS y")
    store_model(connection, "trees := 5, class_weight := 'balanced'")
    bias = fetch_value(connection, "SELECT avg(predict_proba('m', t, true) - y::INTEGER) FROM t")
    query = "SELECT loss - log_loss, baseline_loss - baseline_log_loss, bias FROM tree_evaluate('m', 't')"
    assert fetch_rows(connection, query) == [(0, 0, pytest.approx(bias))]


def test_a_target_outside_the_domain_of_the_loss_makes_it_null(connection):
    create_table(connection, 100, COLUMNS)
    store_model(connection, "loss := 'poisson', trees := 2")
    connection.execute("UPDATE t SET y = -1 WHERE rowid = 0")
    assert fetch_rows(connection, "SELECT loss, baseline_loss, rmse > 0 FROM tree_evaluate('m', 't')") == [
        (None, None, True)
    ]


@pytest.mark.parametrize(
    ("estimator", "options"),
    [
        (LGBMRegressor(objective="poisson", verbose=-1), "loss := 'poisson'"),
        (LGBMRegressor(objective="quantile", alpha=0.9, verbose=-1), "loss := 'quantile', quantile := 0.9"),
        (
            LGBMRegressor(objective="tweedie", tweedie_variance_power=1.2, verbose=-1),
            "loss := 'tweedie', tweedie_power := 1.2",
        ),
        (LGBMRegressor(objective="gamma", verbose=-1), "loss := 'gamma'"),
        (XGBRegressor(objective="reg:gamma"), "loss := 'gamma'"),
        (XGBRegressor(objective="reg:quantileerror", quantile_alpha=0.9), "loss := 'quantile', quantile := 0.9"),
        (XGBRegressor(objective="reg:tweedie", tweedie_variance_power=1.2), "loss := 'tweedie', tweedie_power := 1.2"),
    ],
)
def test_an_imported_model_keeps_its_loss(connection, tmp_path, estimator, options):
    create_table(connection, 500, COLUMNS)
    rows = connection.sql("FROM t").df()
    estimator.set_params(n_estimators=5, n_jobs=1).fit(rows[["a", "b"]], rows["y"])
    booster = estimator.booster_ if isinstance(estimator, LGBMRegressor) else estimator
    booster.save_model(path := tmp_path / "model.json")
    connection.execute(f"CREATE TABLE m AS FROM import_model('{path}', target := 'y')")
    expected = METRICS[options](rows["y"], estimator.predict(rows[["a", "b"]]))
    assert fetch_rows(connection, "SELECT loss, baseline_loss FROM tree_evaluate('m', 't')") == [
        (pytest.approx(expected, rel=1e-5), None)
    ]
