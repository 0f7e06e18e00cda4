"""Evaluation, inspection and export of classification forests."""

import numpy as np
import pytest
from hypothesis import given

from tests.evaluation.test_evaluator import compute_sklearn_metrics, fetch_metrics
from tests.support.exports import assert_sql_matches_predictions, create_probe_table, fetch_svg, get_card_texts
from tests.support.sql import assert_query_error, fetch_nodes, fetch_rows, fetch_value
from tests.support.tables import create_mixed_table, generate_tables


def train_forest(connection, options="trees := 7, max_depth := 4"):
    connection.execute(
        f"CREATE OR REPLACE TABLE m AS FROM train_forest('t', 'y', {options}, derived_features := false)"
    )


@given(table=generate_tables())
def test_sql_breaks_ties_like_predict(connection, table):
    table.create_table(connection)
    train_forest(connection, "trees := 4")
    create_probe_table(connection, table.types)
    label = fetch_value(connection, "SELECT min(y) FROM t")
    assert_sql_matches_predictions(connection, "probes")
    assert_sql_matches_predictions(connection, "probes", f"'{label}'")


def test_metrics_and_contributions_match_predictions(any_connection):
    create_mixed_table(any_connection, 3000)
    train_forest(any_connection)
    rows = fetch_rows(any_connection, "SELECT y, predict('m', t), map_values(predict_proba('m', t)) FROM t")
    targets, predictions, probabilities = map(np.array, zip(*rows, strict=True))
    expected = compute_sklearn_metrics(targets, predictions, probabilities, np.ones(len(rows)), targets)
    assert fetch_metrics(any_connection, ", label := 'class 1'") == pytest.approx(expected)

    query = """SELECT predict_explain('m', t) AS explanation, predict_proba('m', t, predict('m', t)) AS probability
        FROM t"""
    error = "abs(explanation.baseline + list_sum(map_values(explanation.contributions)) - probability)"
    checks = f"max({error}) < 1e-12, count(explanation.rule), count(explanation.node_id)"
    assert fetch_rows(any_connection, f"SELECT {checks} FROM ({query})") == [(True, 0, 0)]


def test_importance_is_the_mean_over_trees(connection):
    create_mixed_table(connection, 3000)
    train_forest(connection, "trees := 7, max_depth := 4, prune := 'mdl'")
    gains = """SELECT c.tree_id, c.feature, sum(p.weight * p.impurity / 2 - c.weight * c.impurity) AS gain
        FROM m c JOIN m p ON (c.tree_id, c.parent_id) = (p.tree_id, p.node_id) GROUP BY ALL"""
    importances = f"SELECT feature, gain / sum(gain) OVER (PARTITION BY tree_id) AS importance FROM ({gains})"
    expected = dict(fetch_rows(connection, f"SELECT feature, sum(importance) / 7 FROM ({importances}) GROUP BY ALL"))
    assert dict(fetch_rows(connection, "FROM tree_importance('m')")) == pytest.approx(expected)


def test_tree_id_selects_the_tree_for_text_svg_and_rules(connection):
    create_mixed_table(connection, 3000)
    train_forest(connection)
    tree = [node for node in fetch_nodes(connection) if node["tree_id"] == 3]
    leaves = [(node["node_id"], node["row_count"]) for node in tree if node["is_leaf"]]
    title, *lines = fetch_value(connection, "SELECT tree_text('m', tree_id := 3)").splitlines()
    assert title == f"Tree 3 in a forest of 7 for y: {len(leaves)} leaves, depth 4"
    assert all(any(node["condition"][:100] in line for line in lines) for node in tree[1:])
    assert len(lines) == len(get_card_texts(fetch_svg(connection, ", tree_id := 3"))) == len(tree)
    assert fetch_rows(connection, "SELECT node_id, row_count FROM tree_rules('m', tree_id := 3)") == leaves
    assert fetch_value(connection, "SELECT tree_text('m')").startswith("Tree 0 in a forest")
    assert_query_error(connection, "FROM tree_rules('m')", "a forest of 7 trees", "tree_id := 0")
    assert_query_error(connection, "SELECT tree_svg('m', tree_id := 7)", "from 0 to 6")
