import math
from collections import Counter

import numpy as np
import pytest
from sklearn.naive_bayes import CategoricalNB

from duckdb_tree.learners.nbtree import leaves, resampling, training_data
from tests.support import nbtree_reference as reference
from tests.support.sql import (
    assert_query_error,
    count_errors,
    fetch_column,
    fetch_info,
    fetch_nodes,
    fetch_rows,
    fetch_value,
    get_conditions,
)
from tests.support.tables import create_interaction_table, create_mixed_table, format_uniform_sql


def train_nbtree(connection, options="", source="t"):
    call = f"train_nbtree('{source}', 'y'{', ' * bool(options)}{options})"
    connection.execute(f"CREATE OR REPLACE TABLE m AS FROM {call}")
    return fetch_nodes(connection)


def predict_probabilities(connection, source="t"):
    return np.array(fetch_column(connection, f"SELECT map_values(predict_proba('m', r)) FROM {source} r"))


def get_likelihood_features(leaf):
    return [table["feature"] for table in leaf["likelihoods"]]


def test_depth_zero_equals_categorical_naive_bayes(connection):
    features = ", ".join(f"floor({2 + j} * {format_uniform_sql(j)})::INT AS x{j}" for j in range(5))
    connection.execute(f"CREATE TABLE t AS SELECT {features}, (x1 + x3 * x4 + i % 2) % 3 AS y FROM range(500) r(i)")
    assert len(train_nbtree(connection, "max_depth := 0, categorical := ['x0', 'x1', 'x2', 'x3', 'x4']")) == 1
    table = np.array(fetch_rows(connection, "FROM t"))
    oracle = CategoricalNB(alpha=0.1).fit(table[:, :-1], table[:, -1])
    assert predict_probabilities(connection) == pytest.approx(oracle.predict_proba(table[:, :-1]), rel=1e-12)
    assert fetch_column(connection, "SELECT predict('m', t) FROM t") == oracle.predict(table[:, :-1]).tolist()

    # A missing value and an unseen category each drop their feature from the product.
    connection.execute("CREATE TABLE unseen AS SELECT * REPLACE (NULL AS x0, 99 AS x1) FROM t")
    expected = CategoricalNB(alpha=0.1).fit(table[:, 2:-1], table[:, -1]).predict_proba(table[:, 2:-1])
    assert predict_probabilities(connection, "unseen") == pytest.approx(expected, rel=1e-12)


def test_each_leaf_equals_naive_bayes_on_its_rows_with_mdl_bins(connection):
    create_interaction_table(connection, 1500)
    tree, compared_leaf_count = train_nbtree(connection, "features := ['kind', 'a', 'b'], smoothing := 0"), 0
    for node_id, rule in fetch_rows(connection, "SELECT node_id, rule FROM tree_rules('m')"):
        connection.execute(f"CREATE OR REPLACE TABLE leaf AS SELECT a, b, kind, y FROM t WHERE {rule}")
        rows = [reference.Row(row[:-1], row[-1], 1, ()) for row in fetch_rows(connection, "FROM leaf")]
        columns = [[entry_by_row[id(row)] for row in rows] for entry_by_row in reference.discretize_features(rows)]
        entry_counts = [len(table["log_likelihoods"]) for table in tree[node_id]["likelihoods"]]
        assert entry_counts == [len(set(column)) for column in columns]
        if columns and all(tree[node_id]["class_counts"].values()):
            bins = np.transpose([np.unique(column, return_inverse=True)[1] for column in columns])
            oracle = CategoricalNB(alpha=0.1).fit(bins, [row.label for row in rows])
            assert predict_probabilities(connection, "leaf") == pytest.approx(oracle.predict_proba(bins), rel=1e-9)
            compared_leaf_count += 1
    assert compared_leaf_count > 1


@pytest.mark.parametrize(
    ("options", "class_count", "min_error_cut", "min_split_rows"),
    [
        ("seed := 1", 3, 0.05, 30),
        ("folds := 3", 11, 0, 40),
        ("weight := 'w'", 3, 0.05, 30),
        ("utility := 'holdout'", 2, 0.05, 10),
        ("utility := 'bootstrap'", 3, 0.1, 30),
        ("utility := 'bootstrap', folds := 2, weight := 'w'", 3, 0.05, 20),
    ],
)
def test_tree_equals_the_reference(connection, monkeypatch, options, class_count, min_error_cut, min_split_rows):
    plans = []

    def record_plan(*arguments):
        plans.append(resampling.create_resampling_plan(*arguments))
        return plans[0]

    monkeypatch.setattr(training_data, "create_resampling_plan", record_plan)
    create_interaction_table(connection, 400, class_count)
    connection.execute("CREATE TABLE weighted AS SELECT *, 1 + hash(a, b) % 4 AS w FROM t")
    limits = f"min_error_cut := {min_error_cut}, min_split_rows := {min_split_rows}"
    train_nbtree(connection, f"{options}, features := ['kind', 'a', 'b', 'flag', 'gaps'], {limits}", "weighted")

    [plan] = plans
    is_training_row = plan.folds[:, None] != np.arange(plan.resample_count)
    training_counts = (plan.bootstrap_counts.T if len(plan.bootstrap_counts) else is_training_row).tolist()
    weight = "w" if "weight" in options else "1"
    table = fetch_rows(connection, f"SELECT a, b, flag::VARCHAR, gaps, kind, y, {weight} FROM weighted")
    rows = [reference.Row(row[:5], *row[5:], tuple(counts)) for row, counts in zip(table, training_counts, strict=True)]
    class_weights, class_counts = reference.sum_class_weights(rows), Counter(row.label for row in rows)
    class_scales = {label: class_counts[label] / class_weights[label] for label in class_counts}
    tests_per_row = max(1, len(plan.bootstrap_counts) / math.e)
    expected_leaves, _ = reference.grow_tree(rows, class_scales, min_error_cut, min_split_rows, tests_per_row)

    index_by_row = {id(row): index for index, row in enumerate(rows)}
    query = "SELECT list(n ORDER BY n) FROM (SELECT *, rowid n FROM t) r GROUP BY predict_explain('m', r).node_id"
    actual_leaves = fetch_column(connection, query)
    assert sorted(actual_leaves) == sorted(sorted(index_by_row[id(row)] for row in leaf) for leaf in expected_leaves)
    assert len(actual_leaves) > 2


def test_conditions_select_the_rows_of_each_node(connection):
    create_interaction_table(connection, 3000)
    connection.execute("UPDATE t SET kind = CASE rowid % 9 WHEN 0 THEN NULL WHEN 1 THEN 'rare ' || rowid ELSE kind END")
    tree, paths = train_nbtree(connection), {None: "true"}
    for node in tree:
        paths[node["node_id"]] = path = f"{paths[node['parent_id']]} AND {node['condition'] or 'true'}"
        sql_counts = dict(fetch_rows(connection, f"SELECT y, count(*) FROM t WHERE {path} GROUP BY y"))
        assert sql_counts == {label: count for label, count in node["class_counts"].items() if count}
    assert "kind IS NULL" in get_conditions(tree)
    assert any(condition.startswith("kind NOT IN") for condition in get_conditions(tree))
    routed_counts = dict(fetch_rows(connection, "SELECT predict_explain('m', t).node_id, count(*) FROM t GROUP BY 1"))
    assert routed_counts == {node["node_id"]: node["row_count"] for node in tree if node["is_leaf"]}


def test_negated_condition_excludes_nan_that_has_its_own_child(connection):
    connection.execute(
        """CREATE TABLE t AS SELECT if(i % 4 < 2, i + 10, if(i % 4 = 2, 1, 'nan'::DOUBLE)) AS c, i % 3 = 0 AS flag,
        flag = (i % 4 < 2) AS y FROM range(1200) r(i)"""
    )
    children = train_nbtree(connection, "max_depth := 1, categorical := ['c'], max_bins := 3")[1:]
    assert children[-1]["condition"].endswith("AND NOT isnan(c)")
    for node in children:
        assert fetch_value(connection, f"SELECT count(*) FROM t WHERE {node['condition']}") == node["row_count"]


def test_unseen_and_missing_categories_go_to_the_largest_child(any_connection):
    any_connection.execute(
        """CREATE TABLE xor AS SELECT ['p', 'q', 'q', 'r'][1 + i % 4] AS kind, i % 3 = 0 AS flag,
            flag = (kind = 'q') AS y FROM range(240) r(i);
        CREATE TABLE t AS SELECT kind, flag, y FROM xor UNION ALL SELECT 's', flag, true FROM xor LIMIT 290"""
    )
    tree = train_nbtree(any_connection, "max_depth := 1, features := ['kind', 'flag']")
    assert get_conditions(tree) == ["kind = 'p'", "kind = 'r'", "kind = 's'", "kind = 'q'"]
    assert count_errors(any_connection) == 0
    for unseen in ("'new'", "NULL"):
        query = f"SELECT predict_explain('m', {{'kind': {unseen}, 'flag': true}}).node_id"
        assert fetch_value(any_connection, query) == 4


def test_feature_that_is_informative_only_in_the_children_is_used(connection):
    columns = f"i % 2 = 0 AS flag, {format_uniform_sql(1)} AS x, flag = (x BETWEEN 0.25 AND 0.75) AS y"
    connection.execute(f"CREATE TABLE t AS SELECT {columns} FROM range(1000) r(i)")
    assert {node["feature"] for node in train_nbtree(connection)[1:]} == {"flag"}
    assert count_errors(connection) < 10


XOR_COLUMNS = f"{format_uniform_sql(1)} AS a, {format_uniform_sql(2)} AS b, (a > 0.5) = (b > 0.5) AS y"


@pytest.mark.parametrize("row_count", [2_000, 10_000, 50_000])
def test_xor_of_numerical_features_is_split_at_the_median(connection, row_count):
    columns = f"{XOR_COLUMNS}, {format_uniform_sql(3)} AS c"
    connection.execute(f"CREATE TABLE t AS SELECT {columns} FROM range({row_count}) r(i)")
    assert train_nbtree(connection, "max_depth := 1")[1]["feature"] in ("a", "b")
    assert count_errors(connection) < 0.03 * row_count


def test_xor_is_evaluated_when_24_features_have_more_gain(connection):
    weak_features = ", ".join(f"{format_uniform_sql(j)} + 0.05 * y::INTEGER AS weak{j}" for j in range(3, 27))
    connection.execute(f"CREATE TABLE t AS SELECT {XOR_COLUMNS}, {weak_features} FROM range(5000) r(i)")
    assert train_nbtree(connection, "max_depth := 1")[1]["feature"] in ("a", "b")


def test_options_set_the_stopping_criteria(connection):
    create_interaction_table(connection, 600)
    assert len(train_nbtree(connection)) > 1
    assert fetch_info(connection)["options"]["utility"] == "cross_validation"
    for options in ("min_error_cut := 0.9", "min_split_rows := 601", "max_depth := 0"):
        assert len(train_nbtree(connection, options)) == 1
    assert max(node["depth"] for node in train_nbtree(connection, "max_depth := 1")) == 1


def test_thousands_of_features_do_not_underflow(connection):
    features = ", ".join(f"(hash(i * 2003 + {j}) % 4 = 0) <> (i % 2 = 0) AS x{j}" for j in range(2000))
    connection.execute(f"CREATE TABLE t AS SELECT {features}, i % 2 AS y FROM range(60) r(i)")
    train_nbtree(connection)
    probabilities = predict_probabilities(connection)
    assert probabilities.sum(axis=1) == pytest.approx(1)
    assert probabilities.argmax(axis=1).tolist() == fetch_column(connection, "SELECT y FROM t")


def test_high_cardinality_noise_feature_has_no_likelihood_table(connection):
    connection.execute(
        f"""CREATE TABLE t AS SELECT 'code ' || floor(900 * {format_uniform_sql(1)}) AS noise,
        'code ' || i % 900 AS signal, i % 900 % 7 < 2 AS y FROM range(3000) r(i)"""
    )
    assert get_likelihood_features(train_nbtree(connection)[0]) == ["signal"]


def test_duplicate_feature_counts_once(connection):
    create_interaction_table(connection, 600)
    connection.execute("CREATE TABLE duplicated AS SELECT hash(kind) % 1000 AS code, *, -b AS minus_b FROM t")
    train_nbtree(connection, "min_split_rows := 601, smoothing := 0")
    expected = predict_probabilities(connection)
    train_nbtree(connection, "min_split_rows := 601, smoothing := 0", "duplicated")
    assert predict_probabilities(connection).tolist() == expected.tolist()
    assert "code" in get_likelihood_features(train_nbtree(connection, "max_depth := 0", "duplicated")[0])


@pytest.mark.parametrize("utility", ["cross_validation", "bootstrap"])
def test_model_is_independent_of_row_order_threads_and_memory_limit(connection, tmp_path, utility):
    create_mixed_table(connection, 130_000)
    connection.execute(f"SET temp_directory = '{tmp_path}'; SET threads = 1")
    connection.execute("CREATE TABLE shuffled AS FROM t ORDER BY hash(amount)")
    options = f"utility := '{utility}', folds := 2, max_depth := 2, min_error_cut := 0, weight := 'amount'"
    expected = train_nbtree(connection, options)
    connection.execute("SET threads = 4")
    assert train_nbtree(connection, f"{options}, memory_limit := '16MB'", "shuffled") == expected
    assert len(expected) > 1


def test_model_is_independent_of_weight_scale_and_zero_weight_rows(connection):
    create_interaction_table(connection, 600)
    connection.execute("CREATE TABLE weighted AS SELECT *, rowid % 3 AS w, w / 1000 AS scaled FROM t")
    connection.execute("CREATE VIEW positive AS FROM weighted WHERE w > 0")
    train_nbtree(connection, "weight := 'w', exclude := ['scaled']", "weighted")
    expected = predict_probabilities(connection)
    for source, weight, excluded in (("weighted", "scaled", "w"), ("positive", "w", "scaled")):
        train_nbtree(connection, f"weight := '{weight}', exclude := ['{excluded}']", source)
        assert predict_probabilities(connection) == pytest.approx(expected)


def test_class_weight_scales_the_prior(connection):
    create_interaction_table(connection, 600)
    options = "max_depth := 0, features := ['kind', 'flag']"
    train_nbtree(connection, options)
    expected = predict_probabilities(connection) * [5, 1, 1]
    train_nbtree(connection, f"{options}, class_weight := MAP {{'class 0': 5}}")
    assert predict_probabilities(connection) == pytest.approx(expected / expected.sum(axis=1, keepdims=True))


@pytest.mark.parametrize(
    "query",
    [
        "SELECT 1 AS x, 'a' AS y",
        "SELECT i AS x, 'a' AS y FROM range(50) r(i)",
        "SELECT 1 AS x, NULL::DOUBLE AS z, i > 9 AS y FROM range(50) r(i)",
        "SELECT uuid() AS x, i > 9 AS y FROM range(500) r(i)",
        "SELECT i AS x, i AS y FROM range(2) r(i)",
    ],
)
def test_degenerate_table_gives_a_single_leaf(connection, query):
    connection.execute(f"CREATE TABLE t AS {query}")
    [root] = train_nbtree(connection, "min_split_rows := 2")
    assert predict_probabilities(connection).sum(axis=1) == pytest.approx(1)
    assert root["prediction"] in fetch_column(connection, "SELECT predict('m', t) FROM t")


def test_class_absent_from_a_leaf_has_positive_probability_but_is_never_predicted(connection):
    create_interaction_table(connection, 1000, class_count=11)
    tree = train_nbtree(connection, "smoothing := 0")
    query = "SELECT predict_explain('m', t).node_id, predict('m', t), predict_proba('m', t) FROM t"
    for node_id, label, probabilities in fetch_rows(connection, query):
        assert tree[node_id]["class_counts"][label] > 0
        assert min(probabilities.values()) > 0
    assert any(0 in node["class_counts"].values() for node in tree)


def test_invalid_arguments_are_rejected(connection, monkeypatch):
    create_mixed_table(connection, 100)
    assert_query_error(connection, "FROM train_nbtree('t', 'amount')", "train_nbtree: ", "regression", "train_tree")
    assert_query_error(connection, "FROM train_nbtree('t', 'small', task := 'regression')", "regression")
    assert_query_error(connection, "FROM train_nbtree('t', 'yy')", "'y'")
    assert_query_error(connection, "FROM train_nbtree('t', 'y', utility := 'luck')", "'holdout'")
    assert_query_error(connection, "WITH empty AS (FROM t LIMIT 0) FROM train_nbtree('empty', 'y')", "no rows")
    monkeypatch.setattr(leaves, "_MAX_LIKELIHOOD_COUNT", 5)
    assert_query_error(connection, "FROM train_nbtree('t', 'y')", "limit of 5 likelihoods")


def test_error_on_adult_is_at_most_the_published_error(connection, data_directory):
    """Kohavi (1996) reports 14.10% on the 15,060 test rows that have no missing values."""
    connection.execute(
        f"""CREATE TABLE adult AS SELECT * RENAME (class AS y) FROM '{data_directory}/adult.parquet'
            WHERE COLUMNS(*) NOT NULL;
        CREATE VIEW t AS FROM adult WHERE NOT is_test; CREATE VIEW test AS FROM adult WHERE is_test"""
    )
    train_nbtree(connection, "exclude := ['is_test']")
    assert count_errors(connection, "test") / 15_060 <= 0.1410
