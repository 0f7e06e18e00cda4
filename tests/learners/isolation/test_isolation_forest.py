"""What raises an anomaly score, and the leaves' values against recounts in SQL."""

import math

import numpy as np
import pytest
from sklearn.ensemble import IsolationForest
from sklearn.metrics import average_precision_score, roc_auc_score

from duckdb_tree.interfaces.cli.main import main
from tests.support.reference import get_path_conditions
from tests.support.sql import assert_query_error, fetch_column, fetch_info, fetch_nodes, fetch_rows, fetch_value

ORDERS_QUERY = """
SELECT i AS id, 'order ' || i AS reference, (hash(i, 1) % 900)::INT AS customer_id,
    DATE '2024-01-01' + (hash(i, 2) % 365)::INT AS ordered_on,
    exp((hash(i, 3) % 1000) / 200) AS amount,
    CASE WHEN i % 1000 = 7 THEN 'rare' ELSE 'channel ' || hash(i, 4) % 3 END AS channel,
    (hash(i, 5) % 100)::INT AS weight, weight * 3 + (hash(i, 6) % 10)::INT AS postage,
    'city ' || hash(i, 7) % 30 AS city, 'country ' || hash(i, 7) % 30 % 5 AS country,
    CASE WHEN hash(i, 8) % 3 > 0 THEN (hash(i, 9) % 20)::INT END AS discount
FROM range({row_count}) AS numbers(i)
"""


def train_forest(connection, options="", source="t"):
    connection.execute(f"CREATE OR REPLACE TABLE m AS FROM train_isolation_forest('{source}'{options})")


def create_orders(connection, row_count=4000):
    connection.execute(f"CREATE OR REPLACE TABLE t AS {ORDERS_QUERY.format(row_count=row_count)}")


def fetch_scores(connection, source="t"):
    return np.array(fetch_column(connection, f"SELECT predict('m', r) FROM {source} r"))


@pytest.mark.parametrize(
    ("replacement", "reasons"),
    [
        ("'rare' AS channel", {"channel"}),
        ("'unseen' AS channel", {"channel"}),
        ("NULL::TEXT AS channel", {"channel"}),
        ("NULL::DOUBLE AS amount", {"amount"}),
        ("1e5 AS amount", {"amount"}),
        ("-1000.0 AS amount", {"amount"}),
        ("DATE '1970-01-01' AS ordered_on", {"ordered_on"}),
        ("DATE '2099-01-01' AS ordered_on", {"ordered_on"}),
        ("(postage + 150) % 300 AS postage", {"weight", "postage"}),
        ("'country ' || (right(country, 1)::INT + 1) % 5 AS country", {"city", "country"}),
    ],
)
def test_a_mistake_raises_the_score_and_is_its_reason(connection, replacement, reasons):
    create_orders(connection)
    train_forest(connection)
    connection.execute(f"CREATE TABLE changed AS SELECT * REPLACE ({replacement}) FROM t WHERE id >= 10 LIMIT 30")
    scores = fetch_scores(connection)
    changed_scores = fetch_scores(connection, "changed")
    assert (changed_scores > scores[10:40]).all()
    assert np.median(changed_scores) > np.quantile(scores, 0.98)
    query = """SELECT mode(map_keys(predict_explain('m', changed).contributions)[1]) FROM changed"""
    assert fetch_value(connection, query) in reasons


def test_shapley_values_add_up_in_empty_leaves(connection):
    create_orders(connection, 500)
    train_forest(connection, ", trees := 10")
    connection.execute("CREATE TABLE changed AS SELECT * REPLACE (1e6 AS amount, 'new' AS city) FROM t LIMIT 5")
    query = "SELECT predict('m', changed), predict_explain('m', changed, method := 'shap') FROM changed"
    for score, explanation in fetch_rows(connection, query):
        contributions = explanation["contributions"]
        assert explanation["baseline"] + sum(contributions.values()) == pytest.approx(math.log(score / (1 - score)))
        assert min(contributions["amount"], contributions["city"]) > 1


def test_expected_changes_do_not_make_a_row_unusual(connection):
    create_orders(connection)
    train_forest(connection)
    assert set(fetch_info(connection)["skipped_columns"]) == {"id", "reference", "customer_id"}
    replacements = "id + 10000 AS id, 5000 AS customer_id, DATE '2025-02-01' AS ordered_on, NULL::INT AS discount"
    connection.execute(f"CREATE TABLE later AS SELECT * REPLACE ({replacements}) FROM t")
    assert np.median(fetch_scores(connection, "later")) < np.quantile(fetch_scores(connection), 0.9)
    train_forest(connection, ", features := ['customer_id', 'amount']")
    assert fetch_info(connection)["skipped_columns"] == {}


@pytest.mark.parametrize("row_count", [300, 50_000])
def test_an_extreme_training_row_has_the_highest_score(connection, row_count):
    create_orders(connection, row_count)
    connection.execute("UPDATE t SET amount = 1e9 WHERE id = 11; DELETE FROM t WHERE channel = 'rare'")
    train_forest(connection)
    assert fetch_value(connection, "SELECT arg_max(id, predict('m', t)) FROM t") == 11
    assert fetch_info(connection)["rows_used"] == fetch_value(connection, "SELECT count(*) FROM t")


def test_impossible_combinations_in_training_are_found_where_scikit_learn_misses_them(connection):
    create_orders(connection)
    connection.execute("UPDATE t SET postage = (postage + 150) % 300 WHERE id % 200 = 0")
    connection.execute("CREATE TABLE numbers AS SELECT amount, weight, postage FROM t ORDER BY id")
    train_forest(connection, source="numbers")
    matrix = connection.sql("FROM numbers").df().to_numpy()
    peer_scores = -IsolationForest(n_estimators=30, random_state=0).fit(matrix).score_samples(matrix)
    is_planted = np.arange(len(matrix)) % 200 == 0
    precision = average_precision_score(is_planted, fetch_scores(connection, "numbers"))
    assert precision > max(0.9, average_precision_score(is_planted, peer_scores))


def compute_mean_path_length(row_count):
    return 2 * sum(1 / k for k in range(1, row_count)) - 2 * (row_count - 1) / row_count if row_count else 0


def fetch_body_leaves(connection, tree_id):
    """Return the conditions on the path to each leaf below the tail splits, which here are all empty, and its value."""
    nodes = {node["node_id"]: node for node in fetch_nodes(connection) if node["tree_id"] == tree_id}
    body_root = max(node_id for node_id, node in nodes.items() if node["row_count"] == nodes[0]["row_count"])
    leaves = []
    for leaf in (node for node in nodes.values() if node["is_leaf"]):
        path = [leaf]
        while path[-1]["node_id"] > body_root:
            path.append(nodes[path[-1]["parent_id"]])
        if path[-1]["node_id"] == body_root:
            leaves.append(([(node["feature"], node["condition"]) for node in path[:-1]], leaf["value"]))
    return leaves


def count_rows(connection, conditions):
    return fetch_value(connection, f"SELECT count(*) FROM t WHERE {' AND '.join(['true', *conditions])}")


def test_leaf_values_equal_their_definitions(connection):
    """Every tree samples all 200 rows. The columns have few values, so that no bin merges two."""
    columns = "i % 20 AS a, a + i % 3 AS b, 'c' || a // 4 AS c"
    connection.execute(f"CREATE TABLE t AS SELECT {columns} FROM range(200) AS numbers(i)")
    train_forest(connection, ", trees := 2")
    mean_length = compute_mean_path_length(200)
    isolation_leaves = fetch_body_leaves(connection, 0)
    for path, value in isolation_leaves:
        length = len(path) + compute_mean_path_length(count_rows(connection, [condition for _, condition in path]))
        assert value == pytest.approx(2 * (1 - length / mean_length))
    dependence_leaves = fetch_body_leaves(connection, 1)
    for path, value in dependence_leaves:
        counts = [count_rows(connection, [test for feature, test in path if feature == name]) for name in "abc"]
        expected_count = 200 * math.prod(count / 200 for count in counts)
        observed_count = count_rows(connection, [condition for _, condition in path])
        assert value == pytest.approx(1.5 * max(0, math.log((expected_count + 1) / (observed_count + 1))))
    assert len(isolation_leaves) > 10
    assert max(value for _, value in dependence_leaves) > 1


def test_options_set_the_trees_and_their_samples(connection):
    create_orders(connection)
    train_forest(connection, ", trees := 3, sample_rows := 50, categorical := ['weight'], exclude := ['city']")
    assert fetch_column(connection, "SELECT row_count FROM m WHERE depth = 0 ORDER BY tree_id") == [50, 400, 50]
    features = {feature["name"]: feature["categorical"] for feature in fetch_info(connection)["features"]}
    assert features["weight"]
    assert "city" not in features
    scores = fetch_scores(connection)
    train_forest(
        connection, ", trees := 3, sample_rows := 50, categorical := ['weight'], exclude := ['city'], seed := 1"
    )
    assert (fetch_scores(connection) != scores).any()


@pytest.mark.parametrize(
    "values",
    [
        "(1)",
        "(NULL::INT), (NULL)",
        "('a'), ('a')",
        "(0.0), (0.0)",
        "(1e308), (-1e308), ('inf'::DOUBLE), ('-inf'), ('nan')",
        "(3e38::FLOAT), (-3e38::FLOAT)",
        "(DATE 'infinity'), (DATE '0001-01-01'), (DATE '9999-12-31')",
        "(0.1::DECIMAL(4, 1)), (0.3), (0.3)",
    ],
)
def test_degenerate_tables_give_valid_models(connection, values):
    connection.execute(f"CREATE TABLE t AS FROM (VALUES {values}) AS input(x)")
    connection.execute("CREATE OR REPLACE TABLE t AS SELECT x, 1 AS y FROM t")  # path conditions test y
    train_forest(connection, ", trees := 2")
    scores = fetch_scores(connection)
    assert ((scores > 0) & (scores < 0.85)).all()
    tree = [node for node in fetch_nodes(connection) if node["tree_id"] == 0]
    recounts = [count_rows(connection, [path]) for path in get_path_conditions(tree).values()]
    assert recounts == [node["row_count"] for node in tree]


def test_a_row_is_compared_with_its_own_group(connection):
    columns = "i % 2 AS shop, 1000 * shop + hash(i) % 100 AS amount"
    connection.execute(f"CREATE TABLE t AS SELECT {columns} FROM range(2000) AS numbers(i)")
    train_forest(connection, ", group_by := 'shop'")
    query = "SELECT predict('m', {'shop': 0, 'amount': 1050}), predict('m', {'shop': 1, 'amount': 1050})"
    [(foreign_score, own_score)] = fetch_rows(connection, query)
    assert own_score < 0.6 < 0.85 < foreign_score


def test_drift_names_the_changed_column(connection):
    create_orders(connection, 40_000)
    train_forest(connection, ", trees := 10")
    connection.execute("CREATE TABLE later AS SELECT * REPLACE (amount * 5 AS amount) FROM t")
    assert fetch_column(connection, "SELECT feature FROM tree_detect_drift('m', 'later') WHERE psi > 0.05") == [
        "amount"
    ]


def test_invalid_calls_are_errors(connection):
    create_orders(connection, 100)
    train_forest(connection, ", trees := 2")
    for function in ("tree_evaluate", "tree_confusion", "tree_sweep_thresholds", "tree_importance", "tree_calibrate"):
        assert_query_error(connection, f"FROM {function}('m', 't')", function, "'isolation_forest' has no target")
    for function in ("predict_proba", "predict_interval"):
        assert_query_error(connection, f"SELECT {function}('m', t) FROM t", "'isolation_forest' has no target")
    assert_query_error(connection, "FROM train_isolation_forest('t', sample_rows := 1)", "sample_rows cannot be 1")
    assert_query_error(connection, "FROM train_isolation_forest('t', group_by := 'x')", "no column 'x'")
    assert_query_error(connection, "WITH e AS (FROM t LIMIT 0) FROM train_isolation_forest('e')", "has no rows")


def test_command_line_trains_without_a_target(connection, tmp_path, capsys):
    create_orders(connection, 300)
    connection.execute(f"COPY t TO '{tmp_path}/t.parquet'")
    command = ["train", f"{tmp_path}/t.parquet"]
    assert main([*command, "--kind", "isolation_forest", "--sample-rows", "64", "-o", f"{tmp_path}/m.parquet"]) == 0
    train_forest(connection, ", sample_rows := 64")
    assert fetch_nodes(connection, f"'{tmp_path}/m.parquet'") == fetch_nodes(connection)
    assert main([*command, "amount", "--kind", "isolation_forest"]) == 1
    assert "takes no TARGET" in capsys.readouterr().err
    assert main(command) == 1
    assert "needs a TARGET" in capsys.readouterr().err


def test_labelled_anomalies_rank_above_those_of_scikit_learn(connection, data_directory):
    peer_query = (
        f"SELECT set, roc_auc FROM '{data_directory}/anomaly/peer_results.csv' WHERE learner = 'isolation_forest'"
    )
    gains = []
    for name, peer_auc in fetch_rows(connection, peer_query):
        connection.execute(f"CREATE OR REPLACE TABLE t AS FROM '{data_directory}/anomaly/{name}.parquet'")
        train_forest(connection, ", exclude := ['target']")
        gains.append(
            roc_auc_score(fetch_column(connection, "SELECT target FROM t"), fetch_scores(connection)) - peer_auc
        )
    assert np.mean(gains) > 0.015
