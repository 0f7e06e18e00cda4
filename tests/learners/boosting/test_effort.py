"""The average of validated settings, and its size."""

import json

import pytest

from tests.support.boosting import create_new_rows, create_table, store_model
from tests.support.sql import assert_query_error, fetch_column, fetch_rows, fetch_value

COLUMNS = "u(1) AS a, u(2) AS b, u(3) AS c, u(4) AS d, sin(a / 150) * b + abs(c - d) + u(5) / 2 AS y"


def fetch_members(connection):
    return json.loads(fetch_value(connection, "SELECT info->'members' FROM m WHERE info IS NOT NULL"))


def test_more_effort_is_more_accurate(connection):
    create_table(connection, 600, COLUMNS)
    create_new_rows(connection, COLUMNS)
    errors = []
    for effort in ("low", "medium", "high"):
        store_model(connection, f"effort := '{effort}'")
        errors.append(fetch_value(connection, "SELECT rmse FROM tree_evaluate('m', 'new_rows')"))
    assert max(errors[1:]) < errors[0]


def test_the_model_is_the_weighted_mean_of_its_members(connection):
    """Without sampling, a member does not depend on its seed, so its recorded settings train it again."""
    create_table(connection, 500, COLUMNS)
    store_model(
        connection, "row_fraction := 1, feature_fraction := 1, random_thresholds := false, learning_rate := 0.3"
    )
    actual = fetch_value(connection, "SELECT sum(predict('m', t) * a * y) FROM t")
    members = fetch_members(connection)
    assert len(members) > 1
    assert sum(member["weight"] for member in members) == 1
    assert fetch_value(connection, "SELECT count(DISTINCT tree_id) FROM m") == sum(each["trees"] for each in members)

    expected = 0
    for member in members:
        weight = member.pop("weight")
        store_model(connection, ", ".join(f"{name} := {value}" for name, value in member.items()))
        expected += weight * fetch_value(connection, "SELECT sum(predict('m', t) * a * y) FROM t")
    assert actual == pytest.approx(expected, rel=2e-3)


def test_an_option_holds_in_every_member(connection):
    create_table(connection, 500, COLUMNS)
    store_model(connection, "max_depth := 2, min_leaf_rows := 20, learning_rate := 0.3")
    assert fetch_rows(connection, "SELECT max(depth), min(row_count) >= 20 FROM m") == [(2, True)]


def test_trees_trains_one_model_whatever_the_effort(connection):
    create_table(connection, 300, COLUMNS)
    predictions = []
    for effort in ("low", "high"):
        store_model(connection, f"trees := 5, effort := '{effort}'")
        assert fetch_value(connection, "SELECT count(DISTINCT tree_id) FROM m") == 5
        predictions.append(fetch_column(connection, "SELECT predict('m', t) FROM t"))
    assert predictions[0] == predictions[1]


def test_a_tiny_table_gets_a_small_model_that_learns(connection):
    columns = "u(1) AS a, u(2) AS b, a + u(3) / 2 AS y"
    create_table(connection, 20, columns)
    create_new_rows(connection, columns)
    store_model(connection)
    assert fetch_value(connection, "SELECT count(*) FROM m") < 80
    assert fetch_value(connection, "SELECT loss / baseline_loss FROM tree_evaluate('m', 'new_rows')") < 0.5


def test_an_unknown_effort_is_an_error(connection):
    create_table(connection, 50, COLUMNS)
    assert_query_error(connection, "FROM train_boosted_trees('t', 'y', effort := 'max')", "effort", "'high'")
