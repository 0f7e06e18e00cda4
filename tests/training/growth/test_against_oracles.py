"""Classification trees compared with SQL aggregates, brute-force search and scikit-learn."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.tree import DecisionTreeClassifier

from tests.support.reference import assert_counts_match_sql, assert_gains_are_optimal, compute_gain
from tests.support.sql import fetch_column, fetch_rows, fetch_value, train_unpruned_tree
from tests.support.tables import VALUES_BY_TYPE, create_mixed_table, format_uniform_sql, generate_tables

# Conversion to Python merges or rejects some values of the excluded types.
LOSSLESS_TYPES = [sql_type for sql_type in VALUES_BY_TYPE if sql_type not in ("DATE", "TIMESTAMP", "TIMESTAMP_NS")]


@given(table=generate_tables())
def test_counts_match_sql(any_connection, table):
    table.create_table(any_connection)
    train_unpruned_tree(any_connection)
    assert_counts_match_sql(any_connection)


@given(
    table=generate_tables(LOSSLESS_TYPES),
    criterion=st.sampled_from(["gini", "entropy"]),
    min_leaf_rows=st.sampled_from([1, 1, 3]),
    max_depth=st.sampled_from([2, 1000]),
)
def test_gains_match_brute_force_search(connection, table, criterion, min_leaf_rows, max_depth):
    table.create_table(connection)
    options = f"criterion := '{criterion}', min_leaf_rows := {min_leaf_rows}, max_depth := {max_depth}"
    train_unpruned_tree(connection, f"{options}, derived_features := false")
    assert_gains_are_optimal(connection, table.is_categorical, criterion, min_leaf_rows, max_depth)


def test_gains_are_optimal_in_nodes_large_enough_for_histograms(connection):
    create_mixed_table(connection, 1500, "mixed")
    connection.execute("CREATE TABLE t AS SELECT amount::INT // 40, small, flag, left(city, 6), y FROM mixed")
    train_unpruned_tree(connection, "max_depth := 4")
    assert_gains_are_optimal(connection, [False, False, True, True], max_depth=4)


def test_counts_of_a_binned_table_match_sql(any_connection):
    create_mixed_table(any_connection, 150_000)
    train_unpruned_tree(any_connection, "algorithm := 'bitmap', max_depth := 5")
    assert_counts_match_sql(any_connection)


@pytest.mark.parametrize("criterion", ["gini", "entropy"])
def test_tree_without_ties_matches_scikit_learn(connection, criterion):
    features = ", ".join(f"floor(200 * {format_uniform_sql(index)}) AS x{index}" for index in range(5))
    target = f"floor((x0 + x1 * x2 / 200) / 150 + {format_uniform_sql(9)})::INT"
    connection.execute(f"CREATE TABLE t AS SELECT {features}, {target} AS y FROM range(20000) r(i)")
    train_unpruned_tree(
        connection, f"task := 'classification', criterion := '{criterion}', max_depth := 5, min_leaf_rows := 50"
    )
    table = np.array(fetch_rows(connection, "FROM t"))
    oracle = DecisionTreeClassifier(criterion=criterion, max_depth=5, min_samples_leaf=50)
    expected = oracle.fit(table[:, :5], table[:, 5]).predict_proba(table[:, :5])
    np.testing.assert_allclose(fetch_column(connection, "SELECT map_values(predict_proba('m', t)) FROM t"), expected)


@pytest.mark.parametrize("criterion", ["gini", "entropy"])
def test_subset_of_many_categories_is_optimal_for_two_classes(connection, criterion):
    connection.execute(
        f"""CREATE TABLE t AS SELECT 'c' || i % 14 AS x,
            ({format_uniform_sql(1)} < hash(i % 14) % 100 / 100)::VARCHAR AS y FROM range(140) r(i)"""
    )
    train_unpruned_tree(connection, f"max_depth := 1, criterion := '{criterion}'")
    assert_gains_are_optimal(connection, [True], criterion, max_depth=1)


def test_true_subset_of_many_categories_is_recovered_for_many_classes(connection):
    columns = "'c' || i % 60 AS x, i % 60 % 2 * 3 + i // 60 % 3 AS y"
    connection.execute(f"CREATE TABLE t AS SELECT {columns} FROM range(1800) r(i)")
    tree = train_unpruned_tree(connection, "max_depth := 1")
    left, right = (fetch_column(connection, f"SELECT y FROM t WHERE {node['condition']}") for node in tree[1:])
    assert compute_gain(left, right, "gini") == pytest.approx(compute_gain([0, 1, 2] * 300, [3, 4, 5] * 300, "gini"))


def test_accuracy_on_adult(connection, data_directory):
    connection.execute("CREATE TABLE adult AS FROM read_parquet(?)", [str(data_directory / "adult.parquet")])
    connection.execute("CREATE VIEW train AS SELECT * EXCLUDE (is_test) FROM adult WHERE NOT is_test")
    connection.execute("CREATE TABLE m AS FROM train_tree('train', 'class', algorithm := 'bitmap', max_depth := 8)")
    assert fetch_value(connection, "SELECT avg((predict('m', a) = class)::INT) FROM adult a WHERE is_test") >= 0.85


@pytest.mark.parametrize("algorithm", ["bitmap", "sliq"])
@pytest.mark.parametrize("seed", range(3))
def test_counts_match_sql_with_infrequent_and_missing_categories_in_small_nodes(connection, algorithm, seed):
    connection.execute(
        f"""CREATE TABLE t AS SELECT {format_uniform_sql(seed)} AS x, floor(3 * {format_uniform_sql(4)})::INT AS y,
            CASE WHEN {format_uniform_sql(5)} < 0.8 THEN 'v' || floor(700 * {format_uniform_sql(6)} ** 2) END AS code
        FROM range(400) r(i)"""
    )
    train_unpruned_tree(connection, f"algorithm := '{algorithm}'")
    assert_counts_match_sql(connection)
