"""Evaluation, inspection and export of regression models."""

import re

import numpy as np
import pytest
from sklearn import metrics

from tests.evaluation.test_evaluator import fetch_metrics
from tests.support.exports import assert_rules_match_leaves, assert_sql_matches_predictions, fetch_svg, get_card_texts
from tests.support.sql import assert_query_error, fetch_rows, fetch_value, train_on_values, train_unpruned_tree
from tests.support.tables import create_mixed_table


def create_regression_table(connection):
    create_mixed_table(connection, 3000, "mixed")
    connection.execute("CREATE TABLE t AS SELECT * REPLACE (ln(amount) + small + y[-1]::INT AS y) FROM mixed")


@pytest.fixture(params=["tree", "forest"])
def model_connection(request, connection):
    create_regression_table(connection)
    if request.param == "tree":
        train_unpruned_tree(connection, "max_depth := 5")
    else:
        connection.execute("CREATE TABLE m AS FROM train_forest('t', 'y', trees := 7, max_depth := 4)")
    return connection


def test_metrics_match_scikit_learn(model_connection):
    targets, predictions = np.array(fetch_rows(model_connection, "SELECT y, predict('m', t) FROM t")).T
    functions = {"rmse": metrics.root_mean_squared_error, "mae": metrics.mean_absolute_error, "r2": metrics.r2_score}
    expected = {name: function(targets, predictions) for name, function in functions.items()}
    expected["loss"] = metrics.mean_squared_error(targets, predictions)
    expected["baseline_loss"] = targets.var()
    expected["bias"] = (predictions - targets).mean()
    actual = {name: value for name, value in fetch_metrics(model_connection).items() if "interval" not in name}
    assert actual == pytest.approx({"row_count": 3000, "baseline_rmse": targets.std(), **expected})


def test_sql_and_contributions_match_predictions(model_connection):
    assert_sql_matches_predictions(model_connection)
    query = "SELECT predict_explain('m', t) AS explanation, predict('m', t) AS prediction FROM t"
    error = "abs(explanation.baseline + list_sum(map_values(explanation.contributions)) - prediction)"
    checks = f"max({error}) < 1e-12, count(explanation.label)"
    assert fetch_rows(model_connection, f"SELECT {checks} FROM ({query})") == [(True, 0)]


def test_rules_have_means_and_null_class_statistics(connection):
    create_regression_table(connection)
    train_unpruned_tree(connection, "max_depth := 5")
    assert_rules_match_leaves(connection)
    query = "SELECT node_id, prediction, NULL, NULL, NULL FROM m WHERE is_leaf ORDER BY node_id"
    actual = fetch_rows(connection, "SELECT node_id, prediction, probability, rate, lift FROM tree_rules('m')")
    assert actual == fetch_rows(connection, query)


@pytest.mark.parametrize(
    ("targets", "expected"),
    [
        ((1, 3, 20000), ["6,668 (± 9,427", "2 (± 1", "20,000 (± 0"]),
        (
            (1e9 + 0.25, 1e9 + 0.75, 1e9 + 2),
            ["1,000,000,001 (± 0.736", "1,000,000,000.5 (± 0.25", "1,000,000,002 (± 0"],
        ),
        ((1e-9, 3e-9, 8e-9), ["4e-09 (± 2.94e-09", "2e-09 (± 1e-09", "8e-09 (± 0"]),
    ],
)
def test_means_have_enough_significant_digits_to_differ(connection, targets, expected):
    train_on_values(connection, ", ".join(f"({x}, '{y}'::DOUBLE)" for x, y in zip((1, 1, 2), targets, strict=True)))
    assert re.findall(r"[:→] (\S+ \(± \S+) in", fetch_value(connection, "SELECT tree_text('m')")) == expected
    assert [card[1] for card in get_card_texts(fetch_svg(connection))] == [text.replace("(", "") for text in expected]


@pytest.mark.parametrize(
    ("query", "phrase"),
    [
        ("FROM tree_confusion('m', 't')", "use tree_evaluate"),
        ("FROM tree_evaluate('m', 't', threshold := 0.5)", "omit threshold"),
        ("FROM tree_evaluate('m', 't', label := 1)", "omit the label"),
        ("FROM tree_rules('m', 1)", "omit the label"),
        ("SELECT tree_sql('m', 1)", "omit the label"),
        ("SELECT predict_explain('m', t, 1) FROM t", "omit the label"),
        ("WITH u AS (SELECT x, 'a' AS y FROM t) FROM tree_evaluate('m', 'u')", "convert it to DOUBLE"),
        ("WITH u AS (SELECT x, y / 0 AS y FROM t) FROM tree_evaluate('m', 'u')", "infinite"),
    ],
)
def test_class_arguments_and_invalid_targets_are_rejected(connection, query, phrase):
    train_on_values(connection, "(1, 1.5), (2, 2.5)")
    assert_query_error(connection, query, phrase)
