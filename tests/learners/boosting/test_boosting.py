"""The behavior of `train_boosted_trees`: early stopping, losses, constraints, determinism and hard inputs."""

import numpy as np
import pytest

from tests.support.boosting import create_table, train_model
from tests.support.reference import get_path_conditions
from tests.support.sql import (
    assert_query_error,
    count_errors,
    drop_info,
    fetch_column,
    fetch_info,
    fetch_rows,
    fetch_value,
)
from tests.support.tables import UNIFORM, create_mixed_table

EXHAUSTIVE = "trees := 20, learning_rate := 0.5, min_leaf_rows := 1, row_fraction := 1, feature_fraction := 1"


def test_early_stopping_selects_the_best_round_and_refits_on_all_rows(any_connection):
    create_mixed_table(any_connection, 1500)
    nodes = train_model(any_connection)
    info, roots = fetch_info(any_connection), [node for node in nodes if node["parent_id"] is None]
    losses, round_count = info["validation_loss"], info["options"]["trees"]
    assert round_count == 1 + np.argmin(losses) < len(losses)
    assert [root["row_count"] for root in roots] == [1500] * 3 * sum(member["trees"] for member in info["members"])


def test_validation_loss_estimates_the_test_loss(connection):
    create_table(connection, 20_000, f"{UNIFORM[0]} AS x, 100 * x + 30 * {UNIFORM[1]} AS y")
    train_model(connection)
    assert min(fetch_info(connection)["validation_loss"]) == pytest.approx(30**2 / 12, rel=0.07)


def test_a_random_target_gives_nearly_constant_probabilities(connection):
    create_table(connection, 1000, f"{UNIFORM[0]} AS a, 'c' || floor(30 * {UNIFORM[1]}) AS b, {UNIFORM[2]} < 0.3 AS y")
    train_model(connection)
    assert fetch_value(connection, "SELECT stddev(predict_proba('m', t)['true']) FROM t") < 0.03


@pytest.mark.parametrize("option", ["fold_by", "order_by"])
def test_validation_keeps_groups_together(connection, option):
    """The feature identifies the group, and the target is random by group. Only a leak can predict it."""
    create_table(connection, 3000, "i // 20 AS g, (hash(g) % 9973) / 7 AS x, hash(g * 7919) % 2 = 0 AS y")
    train_model(connection, "exclude := ['g']")
    assert min(fetch_info(connection)["validation_loss"]) < 0.5
    nodes = train_model(connection, f"{option} := 'G', features := ['x']")
    assert min(fetch_info(connection)["validation_loss"]) > 0.6
    assert drop_info(train_model(connection, f"{option} := 'g', exclude := ['g']")) == drop_info(nodes)


def test_order_by_validates_on_the_latest_rows(connection):
    create_table(connection, 1000, "DATE '2020-01-01' + i::INT AS day, i % 2 AS x, 10.0 * (i >= 800)::INT AS y")
    train_model(connection, "order_by := 'day'")
    assert fetch_info(connection)["validation_loss"][0] == pytest.approx(100)


@pytest.mark.parametrize("quantile", [0.1, 0.5, 0.9])
def test_quantile_loss(connection, quantile):
    create_table(connection, 9000, f"i % 3 AS x, 1 + i % 2 * 2 AS w, -(1 + 4 * x) * w * ln(1 - {UNIFORM[0]}) AS y")
    train_model(connection, f"loss := 'quantile', quantile := {quantile}, weight := 'w'")
    coverage = "SELECT sum(w * (y <= p)::INT) / sum(w) FROM (SELECT *, predict('m', t) AS p FROM t) GROUP BY x"
    assert fetch_column(connection, coverage) == pytest.approx([quantile] * 3, abs=0.03)


@pytest.mark.parametrize("loss", ["poisson", "tweedie", "squared_error"])
def test_a_regression_loss_settles_the_task_and_fits_the_means(connection, loss):
    create_table(connection, 3000, f"i % 3 AS x, floor(-(1 + 10 * x) * ln(1 - {UNIFORM[0]}))::INT AS y")
    train_model(connection, f"loss := '{loss}'")
    for actual, expected in fetch_rows(connection, "SELECT avg(predict('m', t)), avg(y) FROM t GROUP BY x"):
        assert actual == pytest.approx(expected, abs=0.5)


def test_class_weights_shift_the_probabilities(connection):
    create_table(connection, 1000, "i % 2 AS x, i % 20 < 2 AS y")
    train_model(connection, "class_weight := 'balanced'")
    assert fetch_value(connection, "SELECT avg(predict_proba('m', t)['true']) FROM t") == pytest.approx(0.5, abs=0.02)


def test_weights_act_as_copies(connection):
    create_table(connection, 300, f"i % 11 AS a, i % 7 AS b, i % 4 AS w, sin(a) + b * {UNIFORM[0]} AS y")
    options, query = f"{EXHAUSTIVE}, l2_regularization := 0, max_depth := 2", "SELECT predict('m', r) FROM rows r"
    train_model(connection, f"{options}, weight := 'w'")
    connection.execute("ALTER TABLE t RENAME TO rows; CREATE TABLE t AS SELECT a, b, y FROM rows, range(w)")
    weighted_predictions = fetch_column(connection, query)
    train_model(connection, options)
    assert fetch_column(connection, query) == pytest.approx(weighted_predictions, abs=1e-5)


@pytest.mark.parametrize(
    "options", ["loss := 'quantile'", "row_fraction := 0.3, max_leaves := 20", "loss := 'poisson'"]
)
def test_monotone_holds_on_a_grid(connection, options):
    signal = f"5 + a - b + sin(20 * a) + cos(9 * b * c) + {UNIFORM[3]}"
    create_table(connection, 2000, f"{UNIFORM[0]} AS a, {UNIFORM[1]} AS b, {UNIFORM[2]} AS c, {signal} AS y")
    train_model(connection, f"trees := 30, monotone := MAP {{'a': 1, 'b': -1}}, {options}")
    grid = "SELECT i / 40 AS a, j / 40 AS b, k / 5 AS c FROM range(41) r(i), range(41) s(j), range(6) u(k)"
    predictions = np.reshape(
        fetch_column(connection, f"SELECT predict('m', g) FROM ({grid}) g ORDER BY a, b, c"), (41, 41, 6)
    )
    assert np.diff(predictions, axis=0).min() == 0 < np.diff(predictions, axis=0).max()
    assert np.diff(predictions, axis=1).max() == 0 > np.diff(predictions, axis=1).min()


@pytest.mark.parametrize(
    ("row_count", "options"),
    [
        (300_000, "trees := 2, row_fraction := 1, exclude := ['joined'], derived_features := false"),
        (30_000, "learning_rate := 1, fold_by := 'city'"),
    ],
)
def test_the_model_is_independent_of_order_threads_and_memory(connection, tmp_path, row_count, options):
    create_mixed_table(connection, row_count, class_count=2)
    connection.execute(f"SET threads = 1; SET temp_directory = '{tmp_path}'")
    expected = train_model(connection, options)
    first_tree = [node for node in expected if node["tree_id"] == 0]
    recounts = ", ".join(f"count(*) FILTER ({path})" for path in get_path_conditions(first_tree).values())
    assert fetch_rows(connection, f"SELECT {recounts} FROM t") == [tuple(node["row_count"] for node in first_tree)]
    assert len(first_tree) > 10
    connection.execute("SET threads = 3; CREATE OR REPLACE TABLE t AS FROM t ORDER BY hash(rowid)")
    assert train_model(connection, f"{options}, memory_limit := '16MB'") == expected


@pytest.mark.parametrize(
    "values",
    [
        "(20240130, 'a'), (20240131, 'b')",
        "(1.0000000000000002::DOUBLE, 'a'), (1.0000000000000004::DOUBLE, 'b')",
        "(1::DOUBLE, 'a'), ('inf'::DOUBLE, 'a'), (NULL, 'b')",
        "(5, 'a'), (5, 'a'), (NULL, 'b')",
        "('it''s', 'a'), ('<b>', 'b'), (NULL, 'c')",
    ],
)
def test_close_and_missing_values_are_separated(connection, values):
    connection.execute(f"CREATE TABLE t AS FROM (VALUES {values}) AS input(x, y)")
    train_model(connection, f"{EXHAUSTIVE}, l2_regularization := 0.3")
    assert count_errors(connection) == 0


def test_many_categories_need_one_split(connection):
    create_table(connection, 5000, "'c' || i % 100 AS x, i % 2 = 0 AS y")
    assert len(train_model(connection, "trees := 1, learning_rate := 1")) == 3
    assert count_errors(connection) == 0


@pytest.mark.parametrize(
    ("row_count", "columns", "expected"),
    [
        (1, "1 AS x, 'a' AS y", "a"),
        (50, "i % 7 AS x, 'a' AS y", "a"),
        (50, "1 AS x, NULL::INT AS z, i % 5 > 0 AS y", True),
        (100, "i % 7 AS x, 1234.567::DOUBLE AS y", 1234.567),
        (2000, "i AS id, i % 5 > 0 AS y", True),
    ],
)
def test_nothing_to_learn_gives_only_roots(connection, row_count, columns, expected):
    create_table(connection, row_count, columns)
    assert all(node["is_leaf"] for node in train_model(connection))
    assert fetch_column(connection, "SELECT DISTINCT predict('m', t) FROM t") == [expected]


def test_an_outlier_and_extreme_scales_do_not_hide_the_signal(connection):
    create_table(connection, 3000, "i % 3 AS x, 1e-30 AS w, CASE WHEN i = 2 THEN 1e106 ELSE x * 1e100 END AS y")
    train_model(connection, "weight := 'w', trees := 60, learning_rate := 0.5")
    predictions = fetch_column(connection, "SELECT predict('m', {'x': x}) / 1e100 FROM range(2) r(x)")
    assert predictions == pytest.approx([0, 1], abs=0.1)


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ("loss := 'poisson'", "has range [-1, 3]"),
        ("loss := 'gamma'", "needs a target above 0"),
        ("loss := 'tweedie', tweedie_power := 2", "tweedie_power cannot be 2"),
        ("quantile := 0.9", "applies only to loss := 'quantile'"),
        ("loss := 'quantile', task := 'classification'", "does not apply"),
        ("fold_by := 'x', order_by := 'x'", "exclude each other"),
        ("order_by := 'text'", "'text' is VARCHAR"),
        ("fold_by := 'text'", "2 distinct values"),
        ("order_by := 'absent'", "no column 'absent'"),
        ("learning_rate := 0", "learning_rate cannot be 0"),
    ],
)
def test_invalid_options_are_rejected(connection, options, phrase):
    create_table(connection, 100, "i % 7 AS x, 'a' AS text, i % 5 - 1 AS y")
    assert_query_error(connection, f"FROM train_boosted_trees('t', 'y', {options})", phrase)
