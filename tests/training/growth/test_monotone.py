import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from duckdb_tree.training import isotonic
from tests.support.sql import (
    assert_query_error,
    drop_info,
    fetch_info,
    fetch_value,
    get_conditions,
    train_on_values,
    train_unpruned_tree,
)

MONOTONE = "monotone := MAP {'rising': 1, 'Falling': -1}"
GRID_QUERY = """
CREATE OR REPLACE TABLE grid AS
WITH axis AS (SELECT unnest([x / 2 FOR x IN range(-1, 25)] || [NULL]) AS x)
SELECT a.x AS rising, b.x AS falling, free, c
FROM axis a, axis b, (VALUES (0.1), (0.5), (0.9), (NULL)) f(free), (VALUES ('a'), ('b'), ('unseen')) c(c)"""


def create_wavy_table(connection, seed, row_count, is_regression, offset=0.0):
    """The target rises and falls with both constrained features, which have missing values."""
    generator = np.random.default_rng(seed)
    rising, falling, free, noise = generator.random((4, row_count)) * [[12], [12], [1], [1]]
    is_missing = generator.random((2, row_count)) < 0.1
    category = generator.choice(["a", "b", "c"], row_count)
    score = np.sin(rising) + rising / 8 + np.cos(falling) * free - falling / 8 + (category == "a") + 2 * noise - 1
    columns = {
        "rising": pa.array(rising, mask=is_missing[0]),
        "falling": pa.array(falling.round(), mask=is_missing[1]),
        "free": free,
        "c": category,
        "w": generator.exponential(size=row_count) + 0.01,
        "y": score + offset if is_regression else score > 0,
    }
    connection.execute("DROP TABLE IF EXISTS t")
    connection.from_arrow(pa.table(columns)).create("t")


def count_violations(connection, model, is_regression):
    output = f"predict('{model}', grid)" if is_regression else f"predict_proba('{model}', grid, true)"
    query = f"""
    SELECT count(*) FROM (
        FROM (SELECT *, {output} AS output FROM grid)
        QUALIFY rising NOT NULL AND output < lag(output) OVER (PARTITION BY falling, free, c ORDER BY rising)
            OR falling NOT NULL AND output > lag(output) OVER (PARTITION BY rising, free, c ORDER BY falling))"""
    return fetch_value(connection, query)


@given(
    seed=st.integers(0, 1000),
    row_count=st.sampled_from([400, 40, 1500]),
    is_regression=st.booleans(),
    offset=st.sampled_from([0.0, 1e9]),
    call=st.sampled_from(
        [
            "train_tree('t', 'y', prune := 'none'",
            "train_tree('t', 'y', prune := 'none', algorithm := 'sliq'",
            "train_tree('t', 'y', prune := 'none', algorithm := 'sprint', criterion := 'entropy'",
            "train_tree('t', 'y', algorithm := 'bitmap', max_bins := 16",
            "train_tree('t', 'y', prune := 'cost_complexity'",
            "train_tree('t', 'y', algorithm := 'lookahead', max_leaves := 8",
            "train_forest('t', 'y', trees := 4",
        ]
    ),
    smoothing=st.sampled_from(["NULL", "0", "3", "500"]),
    weight=st.sampled_from(["exclude := ['w']", "weight := 'w'"]),
)
def test_predictions_are_monotone_on_a_grid(
    connection, seed, row_count, is_regression, offset, call, smoothing, weight
):
    create_wavy_table(connection, seed, row_count, is_regression, offset)
    connection.execute(GRID_QUERY)
    connection.execute(f"CREATE OR REPLACE TABLE m AS FROM {call}, {MONOTONE}, smoothing := {smoothing}, {weight})")
    assert count_violations(connection, "m", is_regression) == 0
    if call.startswith("train_tree"):
        connection.execute("CREATE OR REPLACE TABLE pruned AS FROM tree_prune('m', max_leaves := 7)")
        assert count_violations(connection, "pruned", is_regression) == 0


@pytest.mark.parametrize("is_regression", [False, True])
def test_the_constraint_removes_violations_but_keeps_the_features(connection, is_regression):
    create_wavy_table(connection, 0, 1500, is_regression)
    connection.execute(GRID_QUERY)
    unconstrained = train_unpruned_tree(connection, "exclude := ['w']")
    assert count_violations(connection, "m", is_regression) > 100
    assert drop_info(train_unpruned_tree(connection, "exclude := ['w'], monotone := {'c': 0}")) == drop_info(
        unconstrained
    )
    nodes = train_unpruned_tree(connection, f"exclude := ['w'], {MONOTONE}")
    assert count_violations(connection, "m", is_regression) == 0
    assert {node["feature"] for node in nodes if node["operator"] == "<="} == {"rising", "falling", "free"}
    assert fetch_info(connection)["options"]["monotone"] == {"rising": 1, "Falling": -1}


@pytest.mark.parametrize("is_regression", [False, True])
def test_each_group_is_monotone_and_scores_as_its_own_model(connection, is_regression):
    create_wavy_table(connection, 1, 600, is_regression)
    connection.execute("ALTER TABLE t DROP w")
    connection.execute(GRID_QUERY)
    connection.execute(f"CREATE TABLE m AS FROM train_tree('t', 'y', {MONOTONE}, prune := 'none', group_by := 'c')")
    connection.execute("DELETE FROM grid WHERE c <> 'a'; CREATE TABLE a AS FROM t WHERE c = 'a'")
    connection.execute(f"CREATE TABLE own AS FROM train_tree('a', 'y', {MONOTONE}, prune := 'none', exclude := ['c'])")
    assert count_violations(connection, "m", is_regression) == 0
    output = "predict('{}', grid)" if is_regression else "predict_proba('{}', grid, true)"
    assert fetch_value(connection, f"SELECT bool_and({output.format('m')} = {output.format('own')}) FROM grid")


@pytest.mark.parametrize("max_visit_count", [0, 3])
def test_a_truncated_search_keeps_the_order(connection, monkeypatch, max_visit_count):
    monkeypatch.setattr(isotonic, "_MAX_VISIT_COUNT", max_visit_count)
    create_wavy_table(connection, 2, 400, is_regression=True)
    connection.execute(GRID_QUERY)
    train_unpruned_tree(connection, f"exclude := ['w'], {MONOTONE}")
    assert count_violations(connection, "m", is_regression=True) == 0


@pytest.mark.parametrize("free", ["i % 4", "'abcd'[i % 4 + 1]", "if(i % 4 > 1, NULL, i % 4)"])
def test_leaves_that_no_row_can_move_between_keep_their_means(connection, free):
    """The root splits on x, and the ranges of its two subtrees' values overlap."""
    columns = f"i % 7 // 4 AS x, {free} AS f, 10 * x + [12, 0, 1, 1][i % 4 + 1] AS y"
    connection.execute(f"CREATE TABLE t AS SELECT {columns} FROM range(840) r(i) WHERE i % 4 > 0 OR i < 280")
    nodes = train_unpruned_tree(connection, "monotone := MAP {'x': 1}, task := 'regression'")
    assert nodes[1]["feature"] == "x"
    assert fetch_value(connection, "SELECT max(abs(predict('m', t) - y)) FROM t") < 1e-9


@pytest.mark.parametrize(
    ("call", "max_ratio"),
    [
        ("train_tree('t', 'y'", 1.3),
        ("train_forest('t', 'y', trees := 10", 1.5),
        ("train_boosted_trees('t', 'y', trees := 100, learning_rate := 0.1", 1.15),
    ],
)
def test_a_true_constraint_costs_little_accuracy(connection, call, max_ratio):
    """On such a table, scikit-learn's ratios are about 1.5 for a tree and 1.8 for a forest."""
    generator = np.random.default_rng(0)
    a, b, c, d = generator.random((4, 4000))
    y = 3 * a + 2 * b**2 - 2 * c + np.sin(8 * d) + generator.normal(0, 0.3, 4000)
    table = pa.table([a, b, c, d, y], [*"abcdy"])
    connection.from_arrow(table[:2000]).create("t")
    connection.from_arrow(table[2000:]).create("held_out")
    errors = []
    for monotone in ("NULL", "MAP {'a': 1, 'b': 1, 'c': -1}"):
        connection.execute(f"CREATE OR REPLACE TABLE m AS FROM {call}, monotone := {monotone})")
        errors.append(fetch_value(connection, "SELECT rmse FROM tree_evaluate('m', 'held_out')"))
    assert errors[1] < max_ratio * errors[0]


def test_the_out_of_bag_error_includes_the_cost_of_a_false_constraint(connection):
    connection.execute("CREATE TABLE t AS SELECT i / 500 AS x, abs(x - 0.3) AS y FROM range(500) r(i)")
    connection.execute("CREATE TABLE m AS FROM train_forest('t', 'y', trees := 15, monotone := MAP {'x': 1})")
    expected = fetch_value(connection, "SELECT rmse FROM tree_evaluate('m', 't')")
    assert fetch_info(connection)["out_of_bag"]["rmse"] == pytest.approx(expected, rel=0.15)


def test_a_constrained_classifier_needs_its_values(connection):
    create_wavy_table(connection, 0, 100, is_regression=False)
    train_unpruned_tree(connection, MONOTONE)
    connection.execute("UPDATE m SET value = NULL")
    assert_query_error(connection, "SELECT predict('m', t) FROM t", "a value that is not a probability")


@pytest.mark.parametrize(
    "options", ["algorithm := 'bitmap'", "algorithm := 'sliq', max_bins := 2", "class_weight := 'balanced'"]
)
@pytest.mark.parametrize("direction", [1, -1])
def test_no_direction_applies_to_missing_values(connection, options, direction):
    values = "(1, 'a'), (2, 'a'), (3, 'a'), (NULL, 'b'), (NULL, 'b')"
    tree = train_on_values(connection, values, f"monotone := MAP {{'x': {direction}}}, label := 'b', {options}")
    assert get_conditions(tree) == ["x IS NOT NULL", "x IS NULL"]


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ("'c', monotone := MAP {'rising': 1}", "the target has 3 classes"),
        ("'y', monotone := MAP {'c': 1}", "'c', which is categorical"),
        ("'y', monotone := MAP {'rissing': 1}", "replace it with 'rising'"),
        ("'y', monotone := MAP {'y': 1}", "'y', which is not a feature"),
        ("'y', monotone := MAP {'rising': 2}", "1, -1 or 0"),
        ("'y', monotone := MAP {'rising': NULL}", "1, -1 or 0"),
        ("'y', monotone := ['rising']", "a map from feature name"),
    ],
)
@pytest.mark.parametrize("function", ["train_tree", "train_forest"])
def test_an_invalid_constraint_is_rejected(connection, function, arguments, phrase):
    create_wavy_table(connection, 0, 50, is_regression=True)
    assert_query_error(connection, f"FROM {function}('t', {arguments})", "monotone", phrase)
