"""Inspection and export of models with naive Bayes leaves and multiway splits."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import log_loss, mutual_info_score

from duckdb_tree.data.literals import format_text_literal
from tests.prediction.test_naive_bayes import ODDS_OF_A, create_node_table
from tests.support.exports import (
    assert_rules_match_leaves,
    assert_sql_matches_predictions,
    create_probe_table,
    fetch_svg,
)
from tests.support.sql import count_errors, fetch_column, fetch_rows, fetch_value
from tests.support.tables import create_interaction_table, generate_tables


def train_nbtree(connection, options="seed := 0"):
    connection.execute(f"CREATE OR REPLACE TABLE m AS FROM train_nbtree('t', 'y', {options})")


def assert_contributions_sum_to_probability(connection, source, label="NULL"):
    query = f"""SELECT predict_explain('m', r, {label}) AS explanation, predict_proba('m', r) AS probabilities
        FROM {source} r"""
    total = "explanation.baseline + coalesce(list_sum(map_values(explanation.contributions)), 0)"
    assert fetch_value(connection, f"SELECT max(abs({total} - probabilities[explanation.label])) FROM ({query})") < 1e-9


def assert_outputs_match_predictions(connection, source, label):
    assert_sql_matches_predictions(connection, source)
    assert_sql_matches_predictions(connection, source, label)
    assert_rules_match_leaves(connection, source)
    assert_contributions_sum_to_probability(connection, source)
    assert_contributions_sum_to_probability(connection, source, label)


@settings(max_examples=settings().max_examples // 2)
@given(table=generate_tables(max_rows=80), force_categorical=st.booleans())
def test_outputs_match_predictions_on_random_tables(connection, table, force_categorical):
    table.create_table(connection)
    connection.execute("UPDATE t SET y = chr(97 + (hash(t.x0) % 3)::INT) WHERE rowid % 4 > 0")
    train_nbtree(connection, "min_split_rows := 2, min_error_cut := 0" + ", categorical := ['x0']" * force_categorical)
    create_probe_table(connection, table.types)
    label = format_text_literal(fetch_value(connection, "SELECT min(y) FROM t"))
    assert_outputs_match_predictions(connection, "probes", label)


def test_outputs_match_predictions_with_missing_and_unseen_values(connection):
    create_interaction_table(connection, 2000)
    connection.execute("UPDATE t SET kind = NULL WHERE kind = 'kind 2'")
    train_nbtree(connection)
    assert fetch_value(connection, "SELECT count(*) FROM m WHERE condition = 'kind IS NULL'")
    connection.execute("INSERT INTO t SELECT * REPLACE ('new' AS kind, 'nan' AS b) FROM t LIMIT 50")
    assert_outputs_match_predictions(connection, "t", "'class 1'")

    [(accuracy, loss)] = fetch_rows(connection, "SELECT accuracy, log_loss FROM tree_evaluate('m', 't')")
    assert accuracy == pytest.approx(1 - count_errors(connection) / 2050)
    probabilities = fetch_column(connection, "SELECT map_values(predict_proba('m', t)) FROM t")
    assert loss == pytest.approx(log_loss(fetch_column(connection, "SELECT y FROM t"), probabilities))
    assert " kind is missing " in " ".join(fetch_svg(connection, ", max_depth := 9").itertext())


@pytest.fixture
def model_connection(connection):
    """Has a hand-written model `m`, and rows `t` that reach each of its leaves."""
    connection.register("m", create_node_table())
    connection.execute("CREATE TABLE t(color VARCHAR, x DOUBLE, shape VARCHAR)")
    for row in ODDS_OF_A:
        connection.execute(f"INSERT INTO t VALUES ({row})")
    return connection


def test_leaves_with_and_without_likelihood_tables_are_exported(model_connection):
    assert_outputs_match_predictions(model_connection, "t", "'a'")
    assert fetch_column(model_connection, "SELECT rule FROM tree_rules('m')") == [
        "color IN ('red', 'pink')",
        "(color = 'blue' OR color IS NULL)",
        "color NOT IN ('red', 'pink', 'blue')",
    ]
    assert fetch_value(model_connection, "SELECT tree_text('m')").splitlines() == [
        "NBTree for y: 3 leaves, depth 1",
        "all rows: b (75.0% of 12 rows)",
        "├─  → naive Bayes on 2 features, most often b (75.0% of 4 rows)",
        "├─  → b (75.0% of 4 rows)",
        "└─  → naive Bayes on 1 feature, most often b (75.0% of 4 rows)",
    ]
    texts = set(fetch_svg(model_connection).itertext())
    assert {"color is red or pink", "naive Bayes on 2 features", "naive Bayes on 1 feature"} <= texts


def test_contributions_are_proportional_to_log_likelihood_ratios(model_connection):
    query = "SELECT predict_explain('m', {'color': 'pink', 'x': 1.5, 'shape': 'square'}, 'a')"
    explanation = fetch_value(model_connection, query)
    slope = (1.5 / 8.5 - 0.5) / math.log(1.5 / 7)
    expected = {"color": 0.25, "x": slope * math.log(1.5), "shape": slope * math.log(1 / 7)}
    assert explanation["baseline"] == 0.25
    assert explanation["contributions"] == pytest.approx(expected)


def test_importance_without_splits_is_mutual_information(connection):
    create_interaction_table(connection, 3000)
    train_nbtree(connection, "max_depth := 0, features := ['a', 'kind'], categorical := ['a']")
    feature_a, feature_kind, target = zip(*fetch_rows(connection, "SELECT a, kind, y FROM t"), strict=True)
    nats_by_feature = {"a": mutual_info_score(feature_a, target), "kind": mutual_info_score(feature_kind, target)}
    expected = {name: nats / sum(nats_by_feature.values()) for name, nats in nats_by_feature.items()}
    assert dict(fetch_rows(connection, "FROM tree_importance('m')")) == pytest.approx(expected, abs=0.002)
