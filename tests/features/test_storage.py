"""Derived features in a node table."""

import json

import duckdb
import pytest

from duckdb_tree.model.node_table.reader import read_node_table
from duckdb_tree.model.node_table.writer import write_node_table
from tests.support.raw_tables import create_raw_table, train_raw_model
from tests.support.sql import assert_query_error, fetch_column, fetch_info, fetch_nodes, fetch_rows, fetch_value

PREDICTION = "SELECT predict('m', t) FROM t"


def edit_lookups(connection, assignments):
    connection.execute(f"UPDATE m SET lookups = [struct_update(item, {assignments}) FOR item IN lookups]")


def rewrite_model(connection):
    return write_node_table(read_node_table(connection.sql("FROM m").to_arrow_table()))


def test_lookups_are_at_the_first_root_and_have_the_training_counts(raw_connection):
    create_raw_table(raw_connection)
    assert fetch_rows(raw_connection, "SELECT tree_id, depth FROM m WHERE lookups NOT NULL") == [(0, 0)]
    stored = """SELECT unnest(keys), unnest(second_keys), unnest(row_counts)
        FROM (SELECT unnest(lookups, max_depth := 2) FROM m) WHERE inputs = ['item', 'shop_id'] ORDER BY ALL"""
    recount = "SELECT item, shop_id::VARCHAR, count(*) FROM t GROUP BY ALL ORDER BY ALL"
    assert fetch_rows(raw_connection, stored) == fetch_rows(raw_connection, recount)


def test_only_used_tables_and_no_rare_word_are_stored(raw_connection):
    nodes = fetch_nodes(raw_connection)
    info = fetch_info(raw_connection)
    used_names = {node["feature"] for node in nodes}
    used_indices = {entry.get("transform") for entry in info["features"] if entry["name"] in used_names}
    assert {lookup["transform"] for lookup in nodes[0]["lookups"]} <= used_indices
    assert "rare" not in repr(nodes)


def test_a_model_without_derived_features_has_no_lookups(connection):
    create_raw_table(connection, 300)
    train_raw_model(connection, "derived_features := false")
    info = fetch_info(connection)
    assert info["options"]["derived_features"] is False
    assert not info.keys() & {"transforms", "sources"}
    assert fetch_value(connection, "SELECT count(lookups) FROM m") == 0
    expected = fetch_column(connection, PREDICTION)
    connection.execute("ALTER TABLE m DROP lookups")
    assert fetch_column(connection, PREDICTION) == expected


def test_writing_a_loaded_model_gives_its_table_and_the_id_covers_the_lookups(raw_connection):
    info = fetch_info(raw_connection)
    [first_row] = rewrite_model(raw_connection).slice(0, 1).to_pylist()
    assert json.loads(first_row["info"]) == info
    assert first_row["lookups"] == fetch_nodes(raw_connection)[0]["lookups"]
    edit_lookups(raw_connection, "scores := [[2 * score FOR score IN item.scores[1]]]")
    assert json.loads(rewrite_model(raw_connection)["info"][0].as_py())["model_id"] != info["model_id"]


def test_large_integer_keys_are_stored_with_all_their_digits(connection):
    connection.execute(
        """CREATE TABLE t AS SELECT (i % 150 - 70)::HUGEINT * (1::HUGEINT << 100) AS user_id, hash(i) % 1000 AS noise,
            hash(user_id::VARCHAR) % 9 > 3 AS y
        FROM range(1500) AS numbers(i)"""
    )
    train_raw_model(connection)
    keys = fetch_column(connection, "SELECT unnest(lookups[1].keys) FROM m")
    assert set(keys) == set(fetch_column(connection, "SELECT user_id::VARCHAR FROM t"))
    assert fetch_value(connection, "SELECT bool_and(predict('m', t) = y) FROM t")


@pytest.mark.parametrize(
    "assignments",
    [
        "keys := item.keys[2:]",
        "keys := NULL::VARCHAR[]",
        "keys := [NULL] || item.keys[2:]",
        "keys := ['1' FOR key IN item.keys]",
        "second_keys := ['x' FOR key IN item.second_keys]",
        "second_keys := ['inf' FOR key IN item.second_keys]",
        "row_counts := item.row_counts[2:]",
        "scores := []::DOUBLE[][]",
        "scores := item.scores || item.scores",
        "scores := [item.scores[1][2:]]",
        "scores := [['nan'::DOUBLE FOR score IN item.scores[1]]]",
        "keys := item.keys[:0], row_counts := item.row_counts[:0], scores := [[]::DOUBLE[]]",
        "transform := 0",
    ],
)
def test_edited_lookups_are_rejected(raw_connection, assignments):
    edit_lookups(raw_connection, assignments)
    assert_query_error(raw_connection, PREDICTION, "the model is invalid", "lookups")


@pytest.mark.parametrize("change", ["DROP lookups", "ALTER lookups TYPE INTEGER USING len(lookups)"])
def test_the_column_lookups_is_required(raw_connection, change):
    raw_connection.execute(f"ALTER TABLE m {change}")
    assert_query_error(raw_connection, PREDICTION, "the model is invalid", "'lookups'")


def test_a_name_must_be_what_its_transform_formats(raw_connection):
    raw_connection.execute(
        "UPDATE m SET info = replace(info, 'vector[1]', 'f(1)'), feature = replace(feature, 'vector[1]', 'f(1)')"
    )
    assert_query_error(raw_connection, PREDICTION, "the model is invalid", "'f(1)' is not what its transform computes")


def iter_json_slots(container):
    for key in list(container.keys() if isinstance(container, dict) else range(len(container))):
        yield container, key
        if isinstance(container[key], (dict, list)):
            yield from iter_json_slots(container[key])


def test_any_edit_of_a_transform_scores_or_is_rejected(raw_connection):
    info = fetch_info(raw_connection)
    derived_entries = list({entry["transform"]: entry for entry in info["features"] if "transform" in entry}.values())
    replacements = [None, -1, 99, "VARCHAR", [], "FLOAT[0]", 0, "words", "INTEGER[]", {}, True]
    for index, (container, key) in enumerate(iter_json_slots([*info["transforms"], *derived_entries])):
        original = container[key]
        container[key] = replacements[index % len(replacements)]
        if index % 3 == 0:
            raw_connection.execute("UPDATE m SET info = ? WHERE info NOT NULL", [json.dumps(info)])
            try:
                assert len(fetch_column(raw_connection, PREDICTION)) == 300
            except duckdb.Error:
                assert_query_error(raw_connection, PREDICTION, "predict: ")
        container[key] = original
