"""tree_importance."""

import numpy as np
import pytest
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from tests.support.sql import fetch_column, fetch_rows, fetch_value, train_unpruned_tree
from tests.support.tables import format_uniform_sql

NOISE = format_uniform_sql(9)


def create_table(connection, feature_count, target_sql):
    features = ", ".join(f"floor(20 * {format_uniform_sql(index)}) AS x{index}" for index in range(feature_count))
    connection.execute(f"CREATE TABLE t AS SELECT {features}, {target_sql} AS y FROM range(5000) r(i)")


def assert_importance_matches(connection, estimator):
    """The tolerance covers the few weak splits, which are discounted."""
    table = np.array(fetch_rows(connection, "FROM t"))
    expected = estimator.fit(table[:, :-1], table[:, -1]).feature_importances_
    actual = fetch_column(connection, "SELECT importance FROM tree_importance('m') ORDER BY feature")
    assert actual == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("criterion", ["gini", "entropy"])
def test_classification_importance_matches_scikit_learn(connection, criterion):
    create_table(connection, 4, f"x1 + 2 * x2 + x3 / 2 + 20 * {format_uniform_sql(9)} > 42")
    train_unpruned_tree(connection, f"max_depth := 4, criterion := '{criterion}'")
    assert_importance_matches(connection, DecisionTreeClassifier(criterion=criterion, max_depth=4))
    assert fetch_column(connection, "SELECT feature FROM tree_importance('m')") == ["x2", "x1", "x3", "x0"]


def test_regression_importance_matches_scikit_learn(connection):
    create_table(connection, 3, f"x0 + 2 * x1 + x2 * {format_uniform_sql(9)}")
    train_unpruned_tree(connection, "max_depth := 4")
    assert_importance_matches(connection, DecisionTreeRegressor(max_depth=4))


@pytest.mark.parametrize("target", [f"signal <> ({NOISE} < 0.2)", f"signal::INT + 3 * {NOISE}"])
@pytest.mark.parametrize(
    "call", ["train_forest('t', 'y', trees := 20, min_leaf_rows := 1)", "train_tree('t', 'y', prune := 'none')"]
)
def test_signal_ranks_far_above_noise_with_many_values(connection, call, target):
    noise = f"{format_uniform_sql(1)} AS number, 'c' || floor(80 * {format_uniform_sql(2)}) AS code"
    columns = f"{noise}, {format_uniform_sql(3)} < 0.5 AS signal, {target} AS y"
    connection.execute(f"CREATE TABLE t AS SELECT {columns} FROM range(3000) r(i)")
    connection.execute(f"CREATE TABLE m AS FROM {call}")
    assert fetch_value(connection, "SELECT importance FROM tree_importance('m') WHERE feature = 'signal'") > 0.75
