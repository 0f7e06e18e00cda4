import numpy as np
import pytest
from sklearn import metrics

from tests.support.sql import assert_query_error, fetch_rows, train_on_values
from tests.support.tables import create_mixed_table


@pytest.mark.parametrize(("class_count", "weight", "tree_count"), [(2, "NULL", 3), (3, "'w'", 1)])
def test_sweep_matches_scikit_learn(any_connection, class_count, weight, tree_count):
    create_mixed_table(any_connection, 5000, "mixed", class_count)
    any_connection.execute(f"""CREATE TABLE m AS FROM train_forest('mixed', 'y', trees := {tree_count}, max_depth := 4);
        CREATE TABLE t AS SELECT * REPLACE (if(small = 2, NULL, y) AS y), small / 3 AS w FROM mixed""")
    query = f"""SELECT y = 'class 1', predict_proba('m', t, 'class 1'), if({weight} IS NULL, 1, w) AS weight
        FROM t WHERE y IS NOT NULL AND weight > 0"""
    actual, scores, weights = map(np.array, zip(*fetch_rows(any_connection, query), strict=True))
    false_positive_rate, recall, thresholds = metrics.roc_curve(
        actual, scores, sample_weight=weights, drop_intermediate=False
    )
    precision = np.append(np.nan, metrics.precision_recall_curve(actual, scores, sample_weight=weights)[0][-2::-1])
    positives, negatives = weights[actual].sum(), weights[~actual].sum()
    counts = [
        recall * positives,
        false_positive_rate * negatives,
        (1 - recall) * positives,
        (1 - false_positive_rate) * negatives,
    ]
    rates = [precision, recall, false_positive_rate, precision / np.average(actual, weights=weights)]
    expected = np.column_stack([thresholds, *counts, *rates, 2.5 * counts[1] + 7 * counts[2]])
    rows = fetch_rows(any_connection, f"FROM tree_sweep_thresholds('m', 't', 'class 1', 2.5, 7, {weight})")
    np.testing.assert_allclose(np.array(rows, np.float64), expected, atol=1e-9)


def test_each_threshold_gives_the_same_rates_in_tree_evaluate(connection):
    create_mixed_table(connection, 500, class_count=2)
    connection.execute("CREATE TABLE m AS FROM train_boosted_trees('t', 'y', trees := 2, max_depth := 2)")
    connection.execute("CREATE TABLE sweep AS FROM tree_sweep_thresholds('m', 't')")
    query = """SELECT s.threshold, e.precision, e.recall
        FROM sweep s, tree_evaluate('m', 't', threshold := s.threshold) e ORDER BY 1 DESC"""
    expected = fetch_rows(connection, "SELECT threshold, precision, recall FROM sweep")
    assert len(expected) > 4
    assert fetch_rows(connection, query) == expected


def test_rates_without_a_denominator_are_null(connection):
    train_on_values(connection, "(1, false), (2, true)")
    query = "WITH u AS (FROM t WHERE {}) FROM tree_sweep_thresholds('m', 'u')"
    assert fetch_rows(connection, query.format("NOT y")) == [
        (np.inf, 0, 0, 0, 1, None, None, 0, None, 0),
        (0, 0, 1, 0, 0, 0, None, 1, None, 1),
    ]
    assert fetch_rows(connection, query.format("false")) == []


def test_invalid_arguments_are_rejected(connection):
    query = "FROM tree_sweep_thresholds('m', 't', {})"
    train_on_values(connection, "(1, 'a'), (2, 'b'), (3, 'c')")
    assert_query_error(connection, query.format("NULL"), "tree_sweep_thresholds: ", "select it with label")
    assert_query_error(connection, query.format("'a', -1"), "false_positive_cost cannot be -1")
    assert_query_error(connection, query.format("'a', 1, 'high'"), "no column 'high' (false_negative_cost)")
    assert_query_error(connection, query.format("'a', 'nan'::DOUBLE"), "pass a number from 0")
    train_on_values(connection, "(1, 0.5), (2, 1.5)")
    assert_query_error(connection, query.format("NULL"), "a regression model")
