import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.tree import DecisionTreeRegressor

import duckdb_tree
from tests.support.reference import enumerate_left_sets, get_path_conditions
from tests.support.sql import (
    assert_query_error,
    count_errors,
    drop_info,
    fetch_column,
    fetch_info,
    fetch_rows,
    fetch_value,
    get_conditions,
    train_on_values,
    train_unpruned_tree,
)
from tests.support.tables import create_mixed_table, format_uniform_sql, generate_tables


def get_weights_and_targets(rows):
    """They are the last two columns."""
    return np.array([row[-2:] for row in rows]).T


def compute_squared_error(rows):
    weights, targets = get_weights_and_targets(rows)
    return weights @ (targets - np.average(targets, weights=weights)) ** 2


def find_min_split_error(rows, is_categorical):
    """Return the minimum squared error over all splits, by brute force."""
    errors = []
    for feature, is_categorical_feature in enumerate(is_categorical):
        values = [None if row[feature] != row[feature] else row[feature] for row in rows]  # NaN is missing
        for left_values in enumerate_left_sets(values, is_categorical_feature):
            left = [row for row, value in zip(rows, values, strict=True) if value in left_values]
            right = [row for row, value in zip(rows, values, strict=True) if value not in left_values]
            if left and right:
                errors.append(compute_squared_error(left) + compute_squared_error(right))
    return min(errors)


def format_ranked_columns(types):
    """Replace dates by their ranks, since Python converts an infinite one to its least or greatest date."""
    rank = "if({0} IS NULL, NULL, dense_rank() OVER (ORDER BY {0}))"
    return ", ".join(
        rank.format(f"x{index}") if sql_type.startswith(("DATE", "TIMESTAMP")) else f"x{index}"
        for index, sql_type in enumerate(types)
    )


@given(generate_tables(max_rows=25), st.booleans())
def test_regression_nodes_match_sql_and_brute_force_search(table, is_weighted):
    with duckdb_tree.connect() as connection:
        table.create_table(connection, "labeled")
        weight = "0.3 + hash(rowid) % 5" if is_weighted else "1"
        columns = f"* EXCLUDE y, ({weight})::DOUBLE AS w, ascii(y) / 7 AS y"
        connection.execute(f"CREATE TABLE t AS SELECT {columns} FROM labeled")
        option = "weight := 'w'" if is_weighted else "exclude := ['w']"
        tree = train_unpruned_tree(connection, f"{option}, derived_features := false")
        for node, path in zip(tree, get_path_conditions(tree).values(), strict=True):
            rows = fetch_rows(connection, f"SELECT {format_ranked_columns(table.types)}, w, y FROM t WHERE {path}")
            weights, targets = get_weights_and_targets(rows)
            assert (node["row_count"], node["weight"]) == (len(rows), pytest.approx(weights.sum()))
            assert node["prediction"] == pytest.approx(np.average(targets, weights=weights), rel=1e-12)
            assert node["impurity"] * node["weight"] == pytest.approx(compute_squared_error(rows), abs=1e-9)
            if children := [child for child in tree if child["parent_id"] == node["node_id"]]:
                split_error = sum(child["impurity"] * child["weight"] for child in children)
                assert split_error == pytest.approx(find_min_split_error(rows, table.is_categorical), abs=1e-9)


def test_regression_predictions_match_scikit_learn(any_connection):
    any_connection.execute(
        f"""CREATE TABLE t AS SELECT {format_uniform_sql(1)}::FLOAT AS a, {format_uniform_sql(2)}::FLOAT AS b,
            sin(6 * a) + b + {format_uniform_sql(3)} AS y FROM range(5000) r(i)"""
    )
    train_unpruned_tree(any_connection, "max_depth := 5, min_leaf_rows := 10")
    table = np.array(fetch_rows(any_connection, "FROM t"))
    oracle = DecisionTreeRegressor(max_depth=5, min_samples_leaf=10).fit(table[:, :2], table[:, 2])
    assert fetch_column(any_connection, "SELECT predict('m', t) FROM t") == pytest.approx(oracle.predict(table[:, :2]))
    assert_query_error(any_connection, "SELECT predict_proba('m', t) FROM t", "regression")
    assert_query_error(any_connection, "SELECT predict_proba('m', t, 1) FROM t", "regression")


@pytest.mark.parametrize("target", ["1e9 + y", "y * 1e-9", "-y * 1e100"])
def test_splits_are_independent_of_target_offset_and_scale(connection, target):
    connection.execute("CREATE TABLE unscaled AS SELECT i AS x, (i // 100 % 7)::DOUBLE AS y FROM range(1000) r(i)")
    connection.execute(f"CREATE TABLE t AS SELECT x, {target} AS y FROM unscaled")
    expected = get_conditions(train_unpruned_tree(connection, source="unscaled"))
    assert sorted(get_conditions(train_unpruned_tree(connection))) == sorted(expected)
    assert count_errors(connection) == 0


def test_constant_target_gives_a_single_leaf(connection):
    connection.execute("CREATE TABLE t AS SELECT i AS x, 1234.567::DOUBLE AS y FROM range(100) r(i)")
    [leaf] = train_unpruned_tree(connection)
    assert (leaf["prediction"], leaf["impurity"], leaf["class_counts"]) == (1234.567, 0, None)


@pytest.mark.parametrize(
    ("sql_type", "options", "expected_type"),
    [
        ("FLOAT", "", "DOUBLE"),
        ("DECIMAL(5,1)", "", "DOUBLE"),
        ("INTEGER", "", "INTEGER"),
        ("INTEGER", "task := 'Regression'", "DOUBLE"),
        ("DECIMAL(5,1)", "task := 'classification'", "DECIMAL(5,1)"),
        ("FLOAT", "categorical := ['Y']", "FLOAT"),
    ],
)
def test_task_is_inferred_from_the_target_type(connection, sql_type, options, expected_type):
    train_on_values(connection, f"(1, 2::{sql_type}), (2, 3::{sql_type}), (3, NULL)", options)
    query = "SELECT p, typeof(p) FROM (SELECT predict('m', {'x': 1}) AS p)"
    assert fetch_rows(connection, query) == [(2, expected_type)]
    info = fetch_info(connection)
    assert (info["task"] == "regression", info["rows_skipped"]) == (expected_type == "DOUBLE", 1)


@pytest.mark.parametrize(
    ("target", "options", "phrase"),
    [
        ("(i % 2)::DOUBLE", "", "only 0 and 1"),
        ("'a'", ", task := 'regression'", "needs a number"),
        ("if(i = 5, 'inf'::DOUBLE, i)", "", "infinite"),
        ("if(i = 5, 1e18, i)", "", "outliers"),
        ("i / 2", ", class_weight := 'balanced'", "does not apply to regression"),
        ("i % 2", ", class_weight := MAP {2: 1}", "not a class"),
        ("i % 2", ", class_weight := MAP {1: 0}", "positive weight"),
        ("i % 2", ", weight := 'y'", "cannot also be the target"),
        ("i % 2", ", weight := 'z'", "no column 'z'"),
    ],
)
def test_invalid_targets_are_rejected(connection, target, options, phrase):
    connection.execute(f"CREATE TABLE t AS SELECT i % 7 AS x, {target} AS y FROM range(100) r(i)")
    assert_query_error(connection, f"FROM train_tree('t', 'y'{options})", phrase)


@pytest.mark.parametrize(
    ("weight", "phrase"),
    [
        ("-1", "must be 0 or in [1e-100, 1e100]"),
        ("'inf'::DOUBLE", "must be 0 or in [1e-100, 1e100]"),
        ("'1'", "cast it"),
    ],
)
def test_invalid_weights_are_rejected(connection, weight, phrase):
    connection.execute(f"CREATE TABLE t AS SELECT 1 AS x, 'a' AS y, {weight} AS w UNION ALL SELECT 2, 'b', 1")
    assert_query_error(connection, "FROM train_tree('t', 'y', weight := 'w')", phrase)


@given(generate_tables(), st.sampled_from(["y", "ascii(y) / 7"]), st.sampled_from(["bitmap", "sliq", "sprint"]))
def test_integer_weights_are_equivalent_to_repeated_rows(table, target, algorithm):
    with duckdb_tree.connect() as connection:
        table.create_table(connection, "labeled")
        connection.execute(f"CREATE TABLE t AS SELECT * REPLACE ({target} AS y), (rowid + 1) % 4 AS w FROM labeled")
        connection.execute("CREATE TABLE repeated AS SELECT t.* EXCLUDE w FROM t, range(w)")
        options = f"algorithm := '{algorithm}', max_bins := {255 if algorithm == 'bitmap' else 2}"
        weighted_tree = train_unpruned_tree(connection, f"{options}, weight := 'w'")
        repeated_tree = train_unpruned_tree(connection, options, source="repeated")
        for name in ("condition", "class_weights", "weight"):
            assert [node[name] for node in weighted_tree] == [node[name] for node in repeated_tree]


def test_splits_are_independent_of_weight_scale(connection):
    create_mixed_table(connection, 3000, "mixed")
    connection.execute("CREATE TABLE t AS SELECT *, 3 + small AS w FROM mixed")
    connection.execute("CREATE TABLE scaled AS SELECT *, (3 + small) * 1e-7 AS w FROM mixed")
    query = "SELECT condition FROM train_tree('{}', 'y', weight := 'w', features := ['amount', 'city'])"
    expected = fetch_rows(connection, query.format("t"))
    assert fetch_rows(connection, query.format("scaled")) == expected
    assert len(expected) > 5


def test_weighted_nodes_match_sql(connection):
    create_mixed_table(connection, 2000, "mixed")
    connection.execute("CREATE TABLE t AS SELECT *, CASE WHEN small > 0 THEN sqrt(amount) END AS w FROM mixed")
    tree = train_unpruned_tree(connection, "weight := 'w', class_weight := {'class 1': 2.5}, max_depth := 3")
    for node, path in zip(tree, get_path_conditions(tree).values(), strict=True):
        query = f"SELECT y, count(*), sum(w * if(y = 'class 1', 2.5, 1)) FROM t WHERE {path} AND w > 0 GROUP BY y"
        for label, row_count, weight in fetch_rows(connection, query):
            assert (node["class_counts"][label], node["class_weights"][label]) == (row_count, pytest.approx(weight))
    info = fetch_info(connection)
    assert info["rows_skipped"] == fetch_value(connection, "SELECT count(*) FROM t WHERE w IS NULL")
    assert "w" not in [feature["name"] for feature in info["features"]]


@pytest.mark.parametrize("options", ["class_weight := 'balanced'", "class_weight := MAP {true: 9}"])
def test_class_weights_scale_probabilities(connection, options):
    connection.execute("CREATE TABLE t AS SELECT 0 AS x, i % 10 = 0 AS y FROM range(100) r(i)")
    assert train_unpruned_tree(connection, options)[0]["class_counts"] == {"false": 90, "true": 10}
    assert fetch_value(connection, "SELECT predict_proba('m', {'x': 0}, true)") == pytest.approx(0.5)


@pytest.mark.parametrize("options", ["class_weight := 'balanced'", "task := 'regression'"])
@pytest.mark.parametrize("algorithm", ["bitmap", "sliq"])
def test_weighted_tree_is_independent_of_row_order_and_threads(connection, options, algorithm):
    create_mixed_table(connection, 40_000, "mixed")
    columns = "* REPLACE (right(y, 1)::INT AS y), sqrt(amount) AS w"
    options += f", weight := 'w', algorithm := '{algorithm}', max_depth := 7"
    trees = []
    for thread_count, sort_key in ((1, "amount"), (8, "hash(amount)")):
        connection.execute(f"SET threads = {thread_count}")
        connection.execute(f"CREATE OR REPLACE TABLE t AS SELECT {columns} FROM mixed ORDER BY {sort_key}")
        trees.append(drop_info(train_unpruned_tree(connection, options)))
    assert trees[0] == trees[1]
