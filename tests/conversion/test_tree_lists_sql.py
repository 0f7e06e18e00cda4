"""The SQL of a large ensemble, in which the trees are lists, must equal prediction too."""

import pytest
from hypothesis import given, settings

from duckdb_tree.conversion import tree_lists_sql
from duckdb_tree.data.literals import format_text_literal
from tests.support.exports import assert_sql_matches_predictions, create_probe_table
from tests.support.model_kinds import create_model
from tests.support.sql import fetch_value
from tests.support.tables import create_mixed_table, generate_tables

_FOREST = "CREATE OR REPLACE TABLE m AS FROM train_forest('t', 'y', trees := 4, min_leaf_rows := 1)"


@pytest.fixture
def force_tree_lists(monkeypatch):
    monkeypatch.setattr(tree_lists_sql, "MAX_CASE_NODES", 0)


def test_a_large_forest_has_few_branches(connection):
    connection.execute(
        "CREATE TABLE t AS SELECT i % 97 x, hash(i) % 89 / 7 z, hash(i, 1) % 1000 / 3 y FROM range(1500) r(i)"
    )
    connection.execute(_FOREST)
    assert fetch_value(connection, "SELECT count(*) FROM m") > tree_lists_sql.MAX_CASE_NODES
    assert fetch_value(connection, "SELECT tree_sql('m')").count("WHEN") < 20
    assert_sql_matches_predictions(connection)


@settings(max_examples=25)
@given(table=generate_tables())
def test_tree_lists_match_predictions_on_random_tables(connection, force_tree_lists, table):
    table.create_table(connection)
    connection.execute(_FOREST)
    create_probe_table(connection, table.types)
    label = format_text_literal(fetch_value(connection, "SELECT min(y) FROM t"))
    assert_sql_matches_predictions(connection, "probes")
    assert_sql_matches_predictions(connection, "probes", label)


@pytest.mark.parametrize(
    "kind", ["boosted_identity", "boosted_log", "boosted_softmax", "grouped", "derived_boosted", "lightgbm"]
)
def test_tree_lists_match_predictions_of_each_ensemble(connection, force_tree_lists, tmp_path, kind):
    create_mixed_table(connection, 400)
    create_model(connection, kind, tmp_path)
    assert "lambda bins" in fetch_value(connection, "SELECT tree_sql('m')")
    assert_sql_matches_predictions(connection, "r")


@pytest.mark.parametrize(("training_type", "scoring_type"), [("DOUBLE", "FLOAT"), ("FLOAT", "DOUBLE")])
@pytest.mark.parametrize("name", ["x", "bound", "bins", "tree"])
def test_tree_lists_match_for_another_number_type(connection, force_tree_lists, training_type, scoring_type, name):
    connection.execute(f"CREATE TABLE t AS SELECT (i % 9 / 5)::{training_type} {name}, i % 9 / 2 y FROM range(90) r(i)")
    connection.execute(_FOREST)
    connection.execute(f"CREATE TABLE probes AS SELECT (i / 10)::{scoring_type} {name} FROM range(20) r(i)")
    assert_sql_matches_predictions(connection, "probes")
