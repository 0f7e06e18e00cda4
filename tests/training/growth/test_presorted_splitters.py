"""SLIQ and SPRINT compared with brute-force search, scikit-learn, each other and the bitmap algorithm."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import duckdb_tree
from duckdb_tree.runtime.sorting import ROW_INDEX_MASK, sort_rows
from duckdb_tree.training.binning import bin_mapper
from tests.support.reference import assert_counts_match_sql, assert_gains_are_optimal, get_path_conditions
from tests.support.sql import count_errors, drop_info, fetch_info, fetch_rows, get_conditions, train_unpruned_tree
from tests.support.tables import create_mixed_table, format_uniform_sql, generate_tables

EXACT_ALGORITHMS = ["sliq", "sprint"]


@given(generate_tables(), st.sampled_from(["gini", "entropy"]), st.integers(1, 3))
def test_presorted_search_matches_histograms_with_a_bin_for_each_value(table, criterion, min_leaf_rows):
    with duckdb_tree.connect() as connection:
        table.create_table(connection)
        options = f"criterion := '{criterion}', min_leaf_rows := {min_leaf_rows}"
        expected = drop_info(train_unpruned_tree(connection, f"{options}, algorithm := 'bitmap'"))
        for algorithm in EXACT_ALGORITHMS:  # with max_bins := 2, every numerical feature is presorted
            tree = train_unpruned_tree(connection, f"{options}, algorithm := '{algorithm}', max_bins := 2")
            assert drop_info(tree) == expected


@pytest.mark.parametrize(
    "options", ["", ", weight := 'w'", ", task := 'regression'", ", task := 'regression', weight := 'w'"]
)
def test_all_algorithms_agree_on_a_large_table(connection, options):
    create_mixed_table(connection, 9000, "mixed")
    columns = "* REPLACE (right(y, 1)::INT AS y), 1 + hash(amount) % 7 / 3 AS w"
    connection.execute(f"CREATE TABLE t AS SELECT {columns} FROM mixed")
    sliq_tree = train_unpruned_tree(connection, f"algorithm := 'sliq', max_depth := 12{options}")
    sprint_tree = train_unpruned_tree(connection, f"algorithm := 'sprint', max_depth := 12{options}")
    assert fetch_info(connection)["exact"]
    bitmap_tree = train_unpruned_tree(connection, f"algorithm := 'bitmap', max_bins := 9000, max_depth := 12{options}")
    assert len(sliq_tree) > 300
    assert drop_info(sliq_tree) == drop_info(sprint_tree) == drop_info(bitmap_tree)


@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("signal > 1", ", min_leaf_rows := 300"),
        ("signal > 1", ", criterion := 'entropy', weight := 'w'"),
        ("signal > 1", ", monotone := MAP {'a': 1, 'b': -1}"),
        ("floor(6 * signal)::INT", ", task := 'classification'"),
        ("signal + 1e6 * (c > 0.9)::INT", ", weight := 'w'"),  # within a node, the values are nearly equal
        ("c BETWEEN 0.5 AND 0.502", ""),  # all positive rows are in one or two intervals
        ("i % 2000 BETWEEN 500 AND 1499", ""),  # thresholds of `i` have equal gains
    ],
)
def test_skipped_intervals_never_hold_the_best_split(connection, target, options):
    a, b, c, noise, weight = map(format_uniform_sql, range(5))
    features = f"i, if(i % 9 > 0, {a}, NULL) AS a, round({b}, 2) AS b, {c} AS c, 0.01 + {weight} ** 4 AS w"
    rows = f"SELECT {features}, coalesce(a, 0.2) * b + abs(b - c) + {noise} AS signal FROM range(4000) r(i)"
    connection.execute(f"CREATE TABLE t AS SELECT * EXCLUDE (signal), {target} AS y FROM ({rows})")
    options = f"features := ['i', 'a', 'b', 'c'], max_depth := 4{options}"
    expected = drop_info(train_unpruned_tree(connection, f"algorithm := 'bitmap', max_bins := 4000, {options}"))
    for algorithm in EXACT_ALGORITHMS:
        tree = train_unpruned_tree(connection, f"algorithm := '{algorithm}', max_bins := 2, {options}")
        assert drop_info(tree) == expected


@pytest.mark.parametrize(
    ("class_count", "options"),
    [
        (2, "min_leaf_rows := 1"),
        (5, "min_leaf_rows := 7"),
        (3, "class_weight := 'balanced'"),
        (40, "min_leaf_rows := 1"),
        (40, "min_leaf_rows := 15"),
        (40, "class_weight := 'balanced'"),
    ],
)
def test_gain_bounds_and_bundles_discard_no_best_split(connection, class_count, options):
    """The presorted search uses neither. The copy of x0 ties with it, and the signal is in the last features."""
    value_counts = [200, 2, 3, 4, 60, 64, 97, 254]
    columns = [f"floor({count} * {format_uniform_sql(j)})::INT" for j, count in enumerate(value_counts)]
    columns[1::2] = [f"if({format_uniform_sql(j + 20)} < 0.85, {sql}, NULL)" for j, sql in enumerate(columns[1::2])]
    features = ", ".join(f"{sql} AS x{j}" for j, sql in enumerate([*columns, columns[0]]))
    signal = f"coalesce(x7, 30) / 254 + x6 / 97 * (x5 IS NULL)::INT + x2 / 9 + x0 / 900 + {format_uniform_sql(40)}"
    rows = f"SELECT i, {features} FROM range(6000) AS numbers(i)"
    target = f"'class ' || floor({class_count} * ({signal}) / 2)::INT % {class_count}"
    connection.execute(f"CREATE TABLE t AS SELECT * EXCLUDE (i), {target} AS y FROM ({rows})")
    tree = train_unpruned_tree(connection, f"algorithm := 'bitmap', max_depth := 9, {options}")
    expected = train_unpruned_tree(connection, f"algorithm := 'sliq', max_bins := 2, max_depth := 9, {options}")
    assert len(tree) > 150
    assert drop_info(tree) == drop_info(expected)


@pytest.mark.parametrize("algorithm", EXACT_ALGORITHMS)
def test_car_type_example(connection, algorithm):
    connection.execute(
        """CREATE TABLE t AS SELECT unnest([30, 25, 40, 45, 60, 35, 50, 55, 65, 70]) AS age,
            unnest([60, 20, 80, 100, 150, 120, 70, 90, 30, 200]) AS salary,
            unnest(['s', 's', 'm', 's', 'm', 's', 'm', 's', 'm', 's']) AS marital,
            unnest(['sports', 'mini', 'van', 'luxury', 'luxury', 'sports', 'van', 'sports', 'mini', 'luxury']) AS y"""
    )
    tree = train_unpruned_tree(connection, f"algorithm := '{algorithm}', max_bins := 2")
    assert get_conditions(tree)[:2] == ["salary <= 40", "salary > 40"]
    assert_counts_match_sql(connection)
    assert_gains_are_optimal(connection, [False, False, True])


@pytest.mark.parametrize("algorithm", EXACT_ALGORITHMS)
@pytest.mark.parametrize("is_regression", [False, True])
def test_impurity_of_every_split_matches_scikit_learn(connection, algorithm, is_regression):
    noise = format_uniform_sql(4)
    target = f"(a + b * c + {noise})::DOUBLE" if is_regression else f"floor(2 * a + b * c + {noise})::INT"
    features = ", ".join(f"{format_uniform_sql(index)}::FLOAT AS {name}" for index, name in enumerate("abc"))
    connection.execute(f"CREATE TABLE t AS SELECT {features}, {target} AS y FROM range(3000) r(i)")
    tree = train_unpruned_tree(connection, f"algorithm := '{algorithm}', max_depth := 5")
    estimator = (DecisionTreeRegressor if is_regression else DecisionTreeClassifier)(max_depth=1)
    for node in (node for node in tree if not node["is_leaf"]):
        table = np.array(fetch_rows(connection, f"FROM t WHERE {get_path_conditions(tree)[node['node_id']]}"))
        stump = estimator.fit(table[:, :3], table[:, 3]).tree_
        actual = sum(child["impurity"] * child["row_count"] for child in tree if child["parent_id"] == node["node_id"])
        assert actual == pytest.approx(stump.impurity[1:] @ stump.n_node_samples[1:])


def test_auto_algorithm_is_exact_up_to_the_presort_limit(connection, monkeypatch):
    connection.execute("CREATE TABLE t AS SELECT i AS x, i % 3 AS z, i > 4321 AS y FROM range(10000) r(i)")
    assert get_conditions(train_unpruned_tree(connection)) == ["x <= 4321", "x > 4321"]
    assert fetch_info(connection)["exact"]
    monkeypatch.setattr(bin_mapper, "MAX_AUTO_PRESORTED_VALUES", 9999)
    auto_tree = train_unpruned_tree(connection)
    assert drop_info(auto_tree) == drop_info(train_unpruned_tree(connection, "algorithm := 'bitmap'"))
    assert not fetch_info(connection)["exact"]


@pytest.mark.parametrize("algorithm", EXACT_ALGORITHMS)
def test_degenerate_tree_reaches_the_depth_limit(connection, algorithm):
    connection.execute("CREATE TABLE t AS SELECT i AS x, i % 2 AS y FROM range(2000) r(i)")
    assert train_unpruned_tree(connection, f"algorithm := '{algorithm}'")[-1]["depth"] == 1000
    assert count_errors(connection) == 500


@given(st.lists(st.floats() | st.integers(0, 300).map(lambda ulps: 1 + ulps * 2**-52), min_size=1, max_size=400))
def test_sort_keys_hold_the_rank_and_index_of_each_row(numbers):
    values, sort_keys = np.array(numbers), np.empty(len(numbers), np.int64)
    sort_rows(values, sort_keys)
    sorted_values = values[sort_keys & ROW_INDEX_MASK]
    assert sorted(sort_keys & ROW_INDEX_MASK) == list(range(len(values)))
    np.testing.assert_array_equal(sorted_values, np.sort(values))
    expected_ranks = np.where(np.isnan(sorted_values), -1, sorted_values.searchsorted(sorted_values))
    np.testing.assert_array_equal(sort_keys >> 32, expected_ranks)
