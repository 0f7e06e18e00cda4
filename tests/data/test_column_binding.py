"""Features whose type in prediction differs from their type in training."""

import pandas as pd
import pytest

from tests.support.exports import assert_sql_matches_predictions
from tests.support.sql import (
    assert_query_error,
    count_errors,
    fetch_column,
    fetch_rows,
    fetch_value,
    train_on_values,
    train_unpruned_tree,
)

NUMERIC_TYPES = ["DECIMAL(3,1)", "DECIMAL(30,1)", "FLOAT", "DOUBLE"]


def create_alternating_table(connection, sql_type, name="t", row_count=200):
    rows = f"SELECT ('0.' || i % 10)::{sql_type} AS x, i % 2 AS y FROM range({row_count}) r(i)"
    connection.execute(f"CREATE OR REPLACE TABLE {name} AS {rows}")


@pytest.mark.parametrize("training_type", ["DECIMAL(3,1)", "FLOAT", "DOUBLE"])
@pytest.mark.parametrize(
    "call", ["train_tree('t', 'y')", "train_tree('t', 'y', categorical := ['x'])", "train_nbtree('t', 'y')"]
)
def test_predictions_do_not_depend_on_the_numeric_type(any_connection, training_type, call):
    create_alternating_table(any_connection, training_type)
    any_connection.execute(f"CREATE TABLE m AS FROM {call}")
    for sql_type in NUMERIC_TYPES:
        create_alternating_table(any_connection, sql_type, row_count=10)
        if (training_type, sql_type) == ("FLOAT", "DOUBLE") and "categorical" in call:
            assert_query_error(any_connection, "SELECT predict('m', t) FROM t", "cast it to FLOAT")
        else:
            assert count_errors(any_connection) == 0
            assert_sql_matches_predictions(any_connection)


@pytest.mark.parametrize(
    ("values", "probes", "expected"),
    [
        ("(0.1::DOUBLE, 'a'), (0.2, 'b')", "[0.15, 0.15000002]::FLOAT[]", ["a", "b"]),
        ("(0.1::DOUBLE, 'a'), (0.2, 'b')", "[0.15, 0.150000001]::DOUBLE[]", ["a", "b"]),
        ("(0.7::FLOAT, 'a'), (0.70000005, 'b')", "[0.7, 0.70000005]::DOUBLE[]", ["a", "b"]),
        ("(20240130, 'a'), (20240132, 'b')", "[20240130, 20240132]::FLOAT[]", ["a", "b"]),
    ],
)
def test_values_next_to_a_threshold_in_another_type(connection, values, probes, expected):
    train_on_values(connection, values)
    connection.execute(f"CREATE TABLE probes AS SELECT unnest({probes}) AS x")
    assert fetch_column(connection, "SELECT predict('m', probes) FROM probes") == expected
    assert_sql_matches_predictions(connection, "probes")


@pytest.mark.parametrize(("training_type", "update_type"), [("DECIMAL(3,1)", "FLOAT"), ("FLOAT", "DOUBLE")])
def test_a_stream_update_does_not_depend_on_the_numeric_type(any_connection, training_type, update_type):
    create_alternating_table(any_connection, training_type, row_count=5000)
    create_alternating_table(any_connection, update_type, "batch", row_count=5000)
    any_connection.execute("CREATE TABLE m AS FROM train_stream_tree('t', 'y')")
    query = "FROM update_stream_tree('m', ?)"
    assert fetch_rows(any_connection, query, "batch") == fetch_rows(any_connection, query, "t")


@pytest.mark.parametrize(
    ("training_type", "new_type"),
    [("TIMESTAMP", "TIMESTAMPTZ"), ("DATE", "TIMESTAMPTZ"), ("TIMESTAMPTZ", "TIMESTAMP"), ("TIMESTAMPTZ", "DATE")],
)
def test_adding_or_dropping_a_time_zone_requires_a_cast_outside_utc(any_connection, training_type, new_type):
    def create_tables(time_zone):
        any_connection.execute(f"""
            SET TimeZone = '{time_zone}';
            CREATE OR REPLACE TABLE t AS
            SELECT (DATE '2024-01-01' + i::INT % 2)::{training_type} AS x, i % 2 AS y FROM range(2000) r(i);
            CREATE OR REPLACE TABLE m AS FROM train_stream_tree('t', 'y');
            CREATE OR REPLACE TABLE batch AS SELECT x::{new_type} AS x, y FROM t""")

    create_tables("America/New_York")
    queries = ["SELECT predict('m', batch) FROM batch", "FROM tree_evaluate('m', 'batch')"]
    for query in [*queries, "FROM update_stream_tree('m', 'batch')"]:
        assert_query_error(any_connection, query, "column 'x'", f"cast it to {training_type.removesuffix('TZ')}")
    assert count_errors(any_connection, f"(SELECT x::{training_type} AS x, y FROM batch)") == 0
    expression = fetch_value(any_connection, "SELECT tree_sql('m')")
    assert fetch_value(any_connection, f"SELECT bool_and({expression} = y) FROM batch")
    create_tables("UTC")
    assert count_errors(any_connection, "batch") == 0


def test_the_hint_for_a_text_feature_read_as_boolean_gives_right_predictions(connection, tmp_path):
    train_on_values(connection, "('Yes', 'a'), ('No', 'b'), ('None', 'c'), ('None', 'c')")
    (path := tmp_path / "batch.csv").write_text("x,y\nYes,a\nNo,b\n")
    option = "types := {'x': 'VARCHAR'}"
    assert_query_error(connection, f"SELECT predict('m', r) FROM '{path}' r", "is a boolean here", option)
    assert count_errors(connection, f"read_csv('{path}', {option})") == 0


def test_nan_in_a_text_feature_of_one_pandas_row_is_missing(any_connection):
    train_on_values(any_connection, "('p', 'a'), ('p', 'a'), (NULL, 'b')")
    any_connection.register("frame", pd.DataFrame({"x": [float("nan")]}))
    assert fetch_value(any_connection, "SELECT predict('m', frame) FROM frame") == "b"


@pytest.mark.parametrize(
    ("training_value", "missing_value", "present_value"),
    [("'p'", "'nan'::DOUBLE", "1"), ("'p'", "'nan'::FLOAT", "1"), ("1", "NULL::VARCHAR", "'1'"), ("true", "NULL", "1")],
)
def test_a_column_of_another_type_is_accepted_until_it_has_a_value(
    any_connection, training_value, missing_value, present_value
):
    any_connection.execute(f"""
        CREATE TABLE t AS SELECT if(i % 3 > 0, {training_value}, NULL) AS x, x IS NULL AS y FROM range(900) r(i);
        CREATE TABLE stream AS FROM train_stream_tree('t', 'y');
        CREATE TABLE batch AS SELECT if(i < 4999, {missing_value}, {present_value}) AS x, true AS y
        FROM range(5000) r(i);
        CREATE TABLE missing AS FROM batch LIMIT 4999""")
    train_unpruned_tree(any_connection)
    assert count_errors(any_connection, "missing") == 0
    assert fetch_value(any_connection, "SELECT accuracy FROM tree_evaluate('m', 'missing')") == 1
    assert fetch_value(any_connection, "SELECT max(row_count) FROM update_stream_tree('stream', 'missing')") == 5899
    for query in ("SELECT predict('m', batch) FROM batch", "FROM update_stream_tree('stream', 'batch')"):
        assert_query_error(any_connection, query, "column 'x' is")
