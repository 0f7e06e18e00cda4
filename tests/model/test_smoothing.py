"""Smoothing, against its definition evaluated on the node table in plain Python."""

import numpy as np
import pytest

from duckdb_tree.model import tree
from tests.support.sql import assert_query_error, fetch_info, fetch_nodes, fetch_rows, fetch_value, train_on_values
from tests.support.tables import create_mixed_table, format_uniform_sql


def compute_smoothed(nodes, raw_estimates, smoothing):
    """Return each node's estimate: its parent's, plus the shrunk step from the parent's raw estimate to its own."""
    estimates = []
    for node, raw in zip(nodes, raw_estimates, strict=True):
        parent = node["parent_id"]
        if parent is None:
            estimates.append(raw)
        else:
            estimates.append(
                estimates[parent] + (raw - raw_estimates[parent]) / (1 + smoothing / nodes[parent]["row_count"])
            )
    return np.array(estimates)


def train_model(connection, call):
    connection.execute(f"CREATE OR REPLACE TABLE m AS FROM {call}")
    return fetch_nodes(connection)


@pytest.mark.parametrize("is_dense", [True, False])
@pytest.mark.parametrize("target", ["y", "flag", "city"])
def test_probabilities_follow_the_definition(any_connection, monkeypatch, target, is_dense):
    monkeypatch.setattr(tree.Tree, "has_dense_outputs", is_dense)
    create_mixed_table(any_connection, 600)
    nodes = train_model(
        any_connection, f"train_tree('t', '{target}', prune := 'none', weight := 'small', smoothing := 9)"
    )
    classes = fetch_info(any_connection)["classes"]
    weights = np.array([[node["class_weights"].get(label, 0) for label in classes] for node in nodes])
    uniform_fraction = 1 / (nodes[0]["row_count"] + 1)
    expected = compute_smoothed(nodes, weights / weights.sum(axis=1, keepdims=True), 9)
    expected = expected * (1 - uniform_fraction) + uniform_fraction / len(classes)

    query = "SELECT predict('m', t), predict_proba('m', t), predict_explain('m', t) FROM t"
    for label, probabilities, explanation in fetch_rows(any_connection, query):
        leaf = explanation["node_id"]
        assert list(probabilities.values()) == pytest.approx(expected[leaf], rel=1e-9)
        assert label == nodes[leaf]["prediction"]
        assert probabilities[explanation["label"]] == max(probabilities.values())
        total = explanation["baseline"] + sum(explanation["contributions"].values())
        assert total == pytest.approx(max(probabilities.values()))
    values = [node["value"] for node in nodes]
    assert values == (pytest.approx(expected[:, 1]) if len(classes) == 2 else [None] * len(nodes))


def test_means_follow_the_definition_and_keep_the_overall_mean(connection):
    create_mixed_table(connection, 600)
    raw_means = [node["prediction"] for node in train_model(connection, "train_tree('t', 'amount', prune := 'none')")]
    nodes = train_model(connection, "train_tree('t', 'amount', prune := 'none', smoothing := 20)")
    assert [node["prediction"] for node in nodes] == pytest.approx(compute_smoothed(nodes, raw_means, 20))
    assert all(node["value"] == node["prediction"] for node in nodes)
    assert fetch_value(connection, "SELECT avg(predict('m', t)) / avg(amount) FROM t") == pytest.approx(1)


def test_a_sparse_forest_gives_the_bits_of_a_dense_one(connection, monkeypatch):
    create_mixed_table(connection, 600)
    results = []
    for is_dense in (True, False):
        monkeypatch.setattr(tree.Tree, "has_dense_outputs", is_dense)
        nodes = train_model(connection, "train_forest('t', 'city', trees := 4)")
        query = "SELECT predict('m', t), predict_proba('m', t), predict_explain('m', t, method := 'path') FROM t"
        results.append((nodes, fetch_rows(connection, query)))
    assert results[0] == results[1]


@pytest.mark.parametrize("function", ["train_tree", "train_forest"])
def test_no_default_probability_is_0_or_1(connection, function):
    connection.execute(
        "CREATE TABLE t AS SELECT i AS x, if(i = 0, 'rare', (i >= 1500)::VARCHAR) AS y FROM range(3000) r(i)"
    )
    train_model(connection, f"{function}('t', 'y')")
    query = "SELECT min(p), max(p) FROM (SELECT unnest(map_values(predict_proba('m', t))) AS p FROM t)"
    [(min_probability, max_probability)] = fetch_rows(connection, query)
    assert 0 < min_probability < 0.01
    assert 0.99 < max_probability < 1


def test_smoothing_0_and_an_unpruned_tree_give_raw_frequencies(connection):
    train_on_values(connection, "(1, 'a'), (1, 'a'), (1, 'b'), (2, 'b')")
    assert fetch_value(connection, "SELECT predict_proba('m', {'x': 2})") == {"a": 0, "b": 1}
    connection.execute(
        "CREATE OR REPLACE TABLE t AS SELECT i % 2 AS x, i % 2 = 1 OR i % 3 = 0 AS y FROM range(300) r(i)"
    )
    train_model(connection, "train_tree('t', 'y', smoothing := 0)")
    assert fetch_value(connection, "SELECT predict_proba('m', {'x': 0})") == {"false": 2 / 3, "true": 1 / 3}
    assert_query_error(connection, "FROM train_tree('t', 'y', smoothing := -1)", "smoothing cannot be -1")


def test_a_forest_on_coarse_noisy_columns_is_as_good_as_a_tree(connection):
    columns = ", ".join(f"floor({size} * {format_uniform_sql(size)})::INT AS x{size}" for size in (6, 10, 20))
    label = f"{format_uniform_sql(1)} < 0.2 + 0.06 * x6 + 0.1 * (x10 > 6)::INT"
    connection.execute(f"CREATE TABLE rows AS SELECT i, {columns}, {label} AS y FROM range(23000) r(i)")
    connection.execute("CREATE VIEW t AS SELECT * EXCLUDE (i) FROM rows WHERE i < 3000")
    losses = []
    for function in ("train_tree", "train_forest"):
        train_model(connection, f"{function}('t', 'y')")
        query = "WITH test AS (FROM rows WHERE i >= 3000) SELECT log_loss FROM tree_evaluate('m', 'test')"
        losses.append(fetch_value(connection, query))
    assert losses[1] <= losses[0]
    assert fetch_info(connection)["options"]["min_leaf_rows"] > 4
