import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.tree import DecisionTreeRegressor

from tests.support.sql import (
    assert_query_error,
    drop_info,
    fetch_column,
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


def test_a_regression_tree_equals_that_of_scikit_learn(connection):
    """Every feature is constrained, since scikit-learn clamps other features' splits instead of rejecting them."""
    generator = np.random.default_rng(0)
    features = generator.integers(0, 40, (3000, 3)).astype(float)
    y = np.sin(features / 4).sum(axis=1) + features @ [0.05, -0.05, 0.03] + generator.normal(size=3000)
    connection.from_arrow(pa.table([*features.T.copy(), y], [*"abc", "y"])).create("t")
    train_unpruned_tree(connection, "monotone := MAP {'a': 1, 'b': -1, 'c': 1}, max_depth := 6, min_leaf_rows := 20")
    expected = DecisionTreeRegressor(max_depth=6, min_samples_leaf=20, monotonic_cst=[1, -1, 1]).fit(features, y)
    assert fetch_column(connection, "SELECT predict('m', t) FROM t") == pytest.approx(expected.predict(features))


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
