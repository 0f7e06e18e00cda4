import duckdb
import pytest
from hypothesis import given

from duckdb_tree.model.node_table import reader, writer
from duckdb_tree.model.node_table.reader import read_node_table
from duckdb_tree.model.node_table.writer import write_node_table
from tests.support.sql import (
    assert_query_error,
    count_errors,
    fetch_info,
    fetch_nodes,
    fetch_rows,
    fetch_value,
    get_conditions,
    train_on_values,
    train_unpruned_tree,
)
from tests.support.tables import create_interaction_table, create_mixed_table, generate_tables


@pytest.mark.parametrize(
    ("sql_type", "below", "above", "literal"),
    [
        ("INTEGER", 30, 31, "30"),
        ("INTEGER", 30, 40, "35"),
        ("INTEGER", 870, 1290, "1000"),
        ("DOUBLE", 30, 31, "30.5"),
        ("DOUBLE", -3, 4, "0"),
        ("DOUBLE", 0.123, 0.3, "0.2"),
        ("DOUBLE", 1, "inf", "1"),
        ("FLOAT", 0.1, 0.2, "0.15"),
        ("DECIMAL(5,2)", 0.3, 0.31, "0.3"),
        ("DATE", "2024-01-30", "2024-01-31", "DATE '2024-01-30'"),
        ("DATE", "2024-01-01", "2024-01-21", "DATE '2024-01-11'"),
        ("TIMESTAMP", "2024-01-01 10:12:13", "2024-01-01 11:49:01", "TIMESTAMP '2024-01-01 11:00:00'"),
        ("TIMESTAMPTZ", "2024-01-01 10:00:00+02", "2024-01-01 12:00:00+02", "TIMESTAMPTZ '2024-01-01 09:00:00+00'"),
        ("TIMETZ", "09:00:00+02", "11:00:00+02", "TIME '10:00:00'"),
        ("INTERVAL", "1 day", "2 days", "INTERVAL '1 days 12:00:00'"),
    ],
)
def test_thresholds_are_short_literals(any_connection, sql_type, below, above, literal):
    tree = train_on_values(any_connection, f"('{below}'::{sql_type}, 'a'), ('{above}'::{sql_type}, 'b')")
    assert get_conditions(tree)[0].endswith(f" <= {literal}")
    assert count_errors(any_connection) == 0


def test_info_describes_the_model_and_nothing_of_the_run(connection):
    train_on_values(connection, "(1, 'a'), (2, 'b')", "max_depth := 3")
    model_info = fetch_info(connection)
    assert (model_info["format_version"], model_info["kind"], model_info["target"]) == (3, "tree", "y")
    assert model_info["features"] == [{"name": "x", "type": "INTEGER", "categorical": False}]
    assert model_info["options"]["max_depth"] == 3
    train_on_values(connection, "(1, 'a'), (3, 'b')", "max_depth := 3")
    changed_keys = {key for key, entry in fetch_info(connection).items() if entry != model_info[key]}
    assert changed_keys == {"model_id", "feature_summary"}


@given(table=generate_tables())
def test_a_model_survives_parquet_in_any_row_order(connection, tmp_path, table):
    table.create_table(connection)
    train_unpruned_tree(connection)
    connection.execute(f"COPY (FROM m ORDER BY hash(node_id)) TO '{tmp_path}/m.parquet'")
    assert fetch_value(
        connection, f"SELECT bool_and(predict_proba('m', t) = predict_proba('{tmp_path}/m.parquet', t)) FROM t"
    )


INVALID_MODELS = {
    "FROM m WHERE false": "no rows",
    "FROM m WHERE depth < 2": "lacks its two children",
    "FROM m WHERE node_id <> 1": "parent_id that is not in the table",
    "FROM m WHERE node_id <> 0": "root",
    "FROM m UNION ALL FROM m": "two models",
    "FROM m UNION ALL SELECT * REPLACE (1 AS tree_id) FROM other": "2 models",
    "FROM t": "not a node table",
    "SELECT * EXCLUDE (prediction) FROM m": "'prediction'",
    "SELECT * REPLACE (if(node_id = 1, 3, parent_id) AS parent_id) FROM m": "below its parent",
    "SELECT * REPLACE (true AS is_leaf) FROM m": "has children",
    "SELECT * REPLACE ('gone' AS feature) FROM m": "does not list",
    "SELECT * REPLACE ('<=' AS operator) FROM m": "opposite",
    "SELECT * REPLACE (threshold + node_id AS threshold) FROM m": "opposite",
    "SELECT * REPLACE ('x' AS depth) FROM m": "wrong type",
    "SELECT * REPLACE ('other' AS prediction) FROM m": "not one of its classes",
    "SELECT * REPLACE (if(prediction = 'class 0', 'class 1', 'class 0') AS prediction) FROM m": "most probable class",
    "SELECT * REPLACE (MAP {'class 0': 1} AS class_counts) FROM m": "different classes",
    """SELECT * REPLACE (json_merge_patch(info, '{"options": {"smoothing": -1}}') AS info) FROM m""": "info",
    "SELECT * REPLACE (MAP {'other': 1} AS class_weights) FROM m": "class_weights",
    "SELECT * REPLACE ('{' AS info) FROM m": "JSON",
    """SELECT * REPLACE (json_merge_patch(info, '{"features": 3}') AS info) FROM m""": "info",
    """SELECT * REPLACE (replace(info, '"format_version": 3', '"format_version": 99') AS info) FROM m""": "newer",
}


@pytest.mark.parametrize("query", INVALID_MODELS)
def test_an_invalid_model_is_rejected_unless_there_are_no_rows(any_connection, query):
    create_mixed_table(any_connection, 300)
    train_unpruned_tree(any_connection, "max_depth := 2", model="other")
    train_unpruned_tree(any_connection, "max_depth := 3")
    any_connection.execute(f"CREATE TABLE invalid AS {query}")
    assert_query_error(any_connection, "SELECT predict('invalid', t) FROM t", "predict: ", INVALID_MODELS[query])
    assert_query_error(any_connection, "SELECT tree_text('invalid')", "tree_text: ", INVALID_MODELS[query])
    assert fetch_rows(any_connection, "SELECT predict('invalid', t) FROM t WHERE small < 0") == []


@pytest.mark.parametrize(
    "call",
    [
        "train_tree('t', 'y', prune := 'none')",
        "train_forest('t', 'amount', trees := 3)",
        "train_nbtree('interactions', 'y')",
        "train_stream_tree('t', 'y', tie := 1)",
    ],
)
def test_writing_a_model_that_was_read_gives_the_same_table(connection, call):
    create_interaction_table(connection, 3000)
    connection.execute("ALTER TABLE t RENAME TO interactions")
    create_mixed_table(connection, 3000)
    connection.execute(f"CREATE TABLE m AS FROM {call}")
    connection.register(
        "rewritten", write_node_table(read_node_table(connection.sql("FROM m ORDER BY hash(node_id)").to_arrow_table()))
    )
    connection.execute("CREATE TABLE copy AS FROM m LIMIT 0; INSERT INTO copy FROM rewritten")
    assert len(fetch_nodes(connection)) > 3
    assert repr(fetch_nodes(connection, "copy")) == repr(fetch_nodes(connection))


def test_node_ids_may_be_renumbered(connection):
    create_mixed_table(connection, 1000)
    train_unpruned_tree(connection)
    new_ids = "(node_id * 7919 % 10007)::INT AS node_id, (parent_id * 7919 % 10007)::INT AS parent_id"
    connection.execute(f"CREATE TABLE renumbered AS SELECT * REPLACE ({new_ids}) FROM m")
    assert fetch_value(connection, "SELECT bool_and(predict_proba('m', t) = predict_proba('renumbered', t)) FROM t")
    assert fetch_value(connection, "SELECT tree_text('m') = tree_text('renumbered')")


MODEL_CALLS = [
    "train_tree('t', 'y')",
    "train_tree('t', 'flag', max_depth := 0)",
    "train_tree('t', 'city', max_depth := 3, prune := 'none')",
    "train_tree('t', 'small')",
    "train_tree('t', 'amount', features := ['small'], prune := 'none')",
    "train_forest('t', 'flag', trees := 3)",
    "train_nbtree('t', 'y')",
    "train_stream_tree('t', 'y', tie := 1)",
]


@pytest.mark.parametrize("call", MODEL_CALLS)
def test_a_model_survives_a_data_frame(connection, call):
    create_mixed_table(connection, 1000)
    connection.execute(f"CREATE TABLE m AS FROM {call}")
    connection.register("frame", connection.sql("FROM m").df())
    assert fetch_value(connection, "SELECT bool_and(predict('m', t) = predict('frame', t)) FROM t")


@pytest.mark.parametrize("extension", ["csv", "json"])
@pytest.mark.parametrize("call", MODEL_CALLS[::2])
def test_a_model_in_a_text_file_predicts_the_same_or_advises_parquet(connection, tmp_path, call, extension):
    create_mixed_table(connection, 1000)
    connection.execute(f"CREATE TABLE m AS FROM {call}; COPY m TO '{tmp_path}/m.{extension}'")
    query = f"SELECT bool_and(predict('m', t) = predict('{tmp_path}/m.{extension}', t)) FROM t"
    try:
        assert fetch_value(connection, query)
    except duckdb.Error:
        assert_query_error(connection, query, "as Parquet")


@pytest.mark.parametrize(("target", "edit"), [("flag", "value / 2 AS value"), ("amount", "0.0 AS prediction")])
def test_an_edit_that_contradicts_value_is_rejected(connection, target, edit):
    create_mixed_table(connection, 300)
    connection.execute(f"CREATE TABLE m AS SELECT * REPLACE ({edit}) FROM train_tree('t', '{target}')")
    assert_query_error(connection, "SELECT predict('m', t) FROM t", "has a value that contradicts")


def test_batches_are_decoded_in_any_order(connection, monkeypatch):
    create_mixed_table(connection, 3000)
    table = connection.sql("FROM train_forest('t', 'y', trees := 3, min_leaf_rows := 1)").to_arrow_table()
    expected = write_node_table(read_node_table(table))
    monkeypatch.setattr(reader, "ROWS_PER_DECODE", 500)
    monkeypatch.setattr(writer, "_ROWS_PER_BATCH", 700)
    assert write_node_table(read_node_table(table.sort_by([("depth", "descending")]))).equals(expected)
