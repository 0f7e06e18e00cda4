import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.tree import DecisionTreeRegressor

from duckdb_tree.training.pruning.subtree import find_min_cost_subtree, find_subtree_leaves
from tests.support.reference import assert_counts_match_sql
from tests.support.sql import (
    assert_query_error,
    drop_info,
    fetch_column,
    fetch_info,
    fetch_nodes,
    fetch_rows,
    fetch_value,
    get_conditions,
    train_unpruned_tree,
)
from tests.support.tables import create_mixed_table, format_uniform_sql

PRUNING_METHODS = ["NULL", "'mdl'", "'cost_complexity'"]
NOISE = format_uniform_sql(9)


def train_tree(connection, options=""):
    connection.execute(f"CREATE OR REPLACE TABLE m AS FROM train_tree('t', 'y'{', ' * bool(options)}{options})")
    return fetch_nodes(connection)


def create_table(connection, row_count, target, **extra_features):
    features = {name: format_uniform_sql(seed) for seed, name in enumerate("abcde")} | extra_features
    select_list = ", ".join(f"{expression} AS {name}" for name, expression in features.items())
    connection.execute(f"CREATE TABLE t AS SELECT {select_list}, {target} AS y FROM range({row_count}) r(i)")


@given(st.lists(st.integers(0, 9), min_size=15, max_size=15), st.integers(0, 3))
def test_min_cost_subtree_matches_exhaustive_search(leaf_costs, split_cost):
    first_child = np.array([2 * node + 1 if node < 7 else 0 for node in range(15)])

    def enumerate_subtrees(node):
        """Yield the cost and the leaf count of each subtree that is rooted at `node`."""
        yield leaf_costs[node], 1
        if first_child[node]:
            for left_cost, left_leaves in enumerate_subtrees(2 * node + 1):
                for right_cost, right_leaves in enumerate_subtrees(2 * node + 2):
                    yield left_cost + right_cost + split_cost, left_leaves + right_leaves

    is_internal = find_min_cost_subtree(first_child, np.array(leaf_costs), split_cost)
    is_leaf = find_subtree_leaves(first_child, is_internal)
    cost = np.array(leaf_costs)[is_leaf].sum() + split_cost * is_internal.sum()
    assert (cost, is_leaf.sum()) == min(enumerate_subtrees(0))


@pytest.mark.parametrize("method", PRUNING_METHODS)
@pytest.mark.parametrize("target", [f"{NOISE} < 0.5", f"{NOISE} < 0.1", f"floor(4 * {NOISE})::INT", NOISE])
def test_random_target_is_pruned_to_few_nodes(connection, method, target):
    create_table(connection, 5000, target, code=f"'c' || floor(800 * {format_uniform_sql(8)})")
    assert len(train_tree(connection, f"prune := {method}")) <= 9


@pytest.mark.parametrize("method", PRUNING_METHODS)
def test_split_that_changes_only_probabilities_is_kept(connection, method):
    create_table(connection, 20_000, f"{NOISE} < if(x = 1, 0.4, 0.01)", x="i % 2")
    assert get_conditions(train_tree(connection, f"prune := {method}, smoothing := 0"))[:2] == ["x <= 0", "x > 0"]
    assert_counts_match_sql(connection)


def test_predictable_rare_class_is_kept(connection):
    create_table(connection, 20_000, f"CASE WHEN a > 0.995 THEN 'rare' WHEN b + {NOISE} > 1 THEN 'high' ELSE 'low' END")
    train_tree(connection)
    assert fetch_value(connection, "SELECT recall FROM tree_evaluate('m', 't', label := 'rare')") > 0.95


@pytest.mark.parametrize("target", [f"a + {NOISE} > 1", f"a + {NOISE}"])
def test_high_cardinality_noise_does_not_displace_informative_feature(connection, target):
    create_table(connection, 20_000, target, code=f"'c' || floor(3000 * {format_uniform_sql(8)})")
    train_tree(connection)
    assert fetch_value(connection, "SELECT importance FROM tree_importance('m') WHERE feature = 'a'") > 0.95


@pytest.mark.parametrize("complexity", [0.0007, 0.01, 1])
def test_cost_complexity_pruning_matches_scikit_learn(connection, complexity):
    create_table(connection, 1500, f"a + b * c + {NOISE}")
    table = np.array(fetch_rows(connection, "FROM t"))
    features, target = table[:, :-1], table[:, -1]
    expected = DecisionTreeRegressor(min_samples_leaf=5, ccp_alpha=complexity * target.var()).fit(features, target)
    assert len(train_tree(connection, f"complexity := {complexity}, smoothing := 0")) == expected.tree_.node_count
    assert fetch_column(connection, "SELECT predict('m', t) FROM t") == pytest.approx(expected.predict(features))


def test_cross_validation_finds_true_tree_size_and_records_complexity(connection):
    create_table(connection, 4000, f"(a > 0.5 AND b > 0.3) <> ({NOISE} < 0.15)")
    nodes = train_tree(connection, "prune := 'cost_complexity'")
    assert len(nodes) == 5
    complexity = fetch_info(connection)["options"]["complexity"]
    assert drop_info(train_tree(connection, f"complexity := {complexity}")) == drop_info(nodes)


@pytest.mark.parametrize("target", ["y", "amount"])
@pytest.mark.parametrize(
    "limit", ["complexity := 0.002", "max_leaves := 1", "max_leaves := 17", "max_leaves := 100000"]
)
def test_pruning_stored_model_equals_training_with_limit(connection, target, limit):
    create_mixed_table(connection, 1500)
    call = f"train_tree('t', '{target}', min_leaf_rows := 2, smoothing := 5"
    options = limit if "complexity" in limit else f"{limit}, prune := 'none'"
    connection.execute(f"CREATE TABLE unpruned AS FROM {call}, prune := 'none') ORDER BY random()")
    connection.execute(f"CREATE TABLE m AS FROM tree_prune('unpruned', {limit})")
    connection.execute(f"CREATE TABLE expected AS FROM {call}, {options})")
    assert drop_info(fetch_nodes(connection)) == drop_info(fetch_nodes(connection, "expected"))
    assert fetch_info(connection)["model_id"] == fetch_info(connection, "expected")["model_id"]
    if "17" in limit:
        assert fetch_value(connection, "SELECT count(*) FROM m WHERE is_leaf") == 17


def test_invalid_pruning_arguments_are_rejected(connection):
    create_mixed_table(connection, 100)
    train_unpruned_tree(connection)
    connection.execute("CREATE TABLE f AS FROM train_forest('t', 'y', trees := 2)")
    assert_query_error(connection, "FROM tree_prune('m')", "max_leaves")
    assert_query_error(connection, "FROM tree_prune('m', max_leaves := 0)", "cannot be 0")
    assert_query_error(connection, "FROM tree_prune('f', max_leaves := 3)", "train_tree")
    assert_query_error(connection, "FROM train_tree('t', 'y', prune := 'mdl', complexity := 0.1)", "does not apply")


@pytest.mark.parametrize("learner", ["train_tree", "train_nbtree"])
@pytest.mark.parametrize("weights", ["class_weight := 'balanced'", "weight := 'w'"])
def test_weights_do_not_make_noise_look_like_signal(connection, learner, weights):
    features = ", ".join(f"{format_uniform_sql(index)} AS x{index}" for index in range(3))
    columns = f"{features}, exp(6 * {format_uniform_sql(4)}) AS w, {NOISE} < if(x0 < 0.3, 0.3, 0.03) AS y"
    connection.execute(f"CREATE TABLE t AS SELECT {columns} FROM range(8000) r(i)")
    call = f"{learner}('t', 'y', features := ['x0', 'x1', 'x2'], {weights})"
    assert fetch_value(connection, f"SELECT count(*) FROM {call}") <= 9


def test_balanced_class_weights_raise_recall_and_keep_auc(connection, data_directory):
    connection.execute(f"CREATE TABLE bank AS FROM '{data_directory / 'bank-marketing.parquet'}'")
    connection.execute("CREATE VIEW test_rows AS FROM bank WHERE is_test")
    connection.execute("CREATE VIEW t AS SELECT * EXCLUDE is_test FROM bank WHERE NOT is_test")
    metrics = []
    for class_weight in ("NULL", "'balanced'"):
        call = f"train_tree('t', 'class', class_weight := {class_weight})"
        connection.execute(f"CREATE OR REPLACE TABLE m AS FROM {call}")
        metrics += fetch_rows(connection, "SELECT auc, recall FROM tree_evaluate('m', 'test_rows')")
    (auc, recall), (balanced_auc, balanced_recall) = metrics
    assert balanced_auc > auc - 0.015
    assert balanced_recall > recall + 0.2
