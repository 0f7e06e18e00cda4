"""Values that Arrow's types cannot hold, and the isolation of the database that casts them."""

import duckdb
import pyarrow as pa
import pytest

from duckdb_tree.data import casts
from duckdb_tree.data.column_types import Column
from tests.support.exports import assert_sql_matches_predictions
from tests.support.sql import count_errors, fetch_value, train_on_values, train_unpruned_tree

EXTREME_VALUES = {
    "HUGEINT": [-(2**127), 1, 10**38, 2**127 - 1],
    "UHUGEINT": [1, 10**38, 2**127, 2**128 - 1],
    "INTERVAL": ["-3000000 hours", "1 hour", "3000000 hours", "9000000 hours"],
}


@pytest.mark.parametrize("sql_type", EXTREME_VALUES)
@pytest.mark.parametrize("is_categorical", [False, True])
def test_extreme_feature_values(any_connection, sql_type, is_categorical):
    rows = ", ".join(f"('{value}'::{sql_type}, {index})" for index, value in enumerate(EXTREME_VALUES[sql_type]))
    train_on_values(any_connection, rows, "categorical := ['x']" * is_categorical)
    assert count_errors(any_connection) == 0
    assert_sql_matches_predictions(any_connection)
    any_connection.execute(f"""
        CREATE TABLE many AS SELECT t.* FROM range(500), t;
        CREATE TABLE stream AS FROM train_stream_tree('many', 'y'{", categorical := ['x']" * is_categorical});
        CREATE TABLE updated AS FROM update_stream_tree('stream', 'many')""")
    assert count_errors(any_connection, model="updated") == 0


@pytest.mark.parametrize("sql_type", EXTREME_VALUES)
def test_extreme_labels(any_connection, sql_type):
    rows = (f"({index}, '{value}'::{sql_type})" for index, value in enumerate(EXTREME_VALUES[sql_type]))
    train_on_values(any_connection, ", ".join(rows))
    assert count_errors(any_connection) == 0
    assert fetch_value(any_connection, "SELECT accuracy FROM tree_evaluate('m', 't')") == 1


def test_an_unseen_extreme_label_counts_as_misclassified(any_connection):
    any_connection.execute("CREATE TABLE t AS SELECT i AS x, i::HUGEINT AS y FROM range(2) r(i)")
    train_unpruned_tree(any_connection)
    any_connection.execute(f"UPDATE t SET y = '{-(2**127)}' WHERE x = 0")
    assert fetch_value(any_connection, "SELECT accuracy FROM tree_evaluate('m', 't')") == 0.5


@pytest.mark.parametrize("sql_type", ["DATE", "TIMESTAMP_S", "TIMESTAMP_MS", "TIMESTAMP_NS", "TIMESTAMPTZ"])
def test_timestamp_categories_convert_to_every_precision(sql_type):
    column, midnight = Column("x", sql_type), pa.array(["2024-01-02"]).cast(pa.timestamp("s"))
    texts = pa.array([casts.canonicalize_label("2024-01-02", column)])
    for arrow_type in (pa.date32(), *map(pa.timestamp, ("s", "ms", "us", "ns")), pa.timestamp("us", "UTC")):
        assert casts.parse_values(texts, column, arrow_type) == midnight.cast(arrow_type)


def test_a_timestamp_category_is_not_rounded():
    texts, column = pa.array(["2024-01-02 00:00:00.25"]), Column("x", "TIMESTAMP_MS")
    for arrow_type in (pa.date32(), pa.timestamp("s")):
        assert casts.parse_values(texts, column, arrow_type).to_pylist() == [None]


def test_a_failed_database_is_replaced():
    casts._get_private_connection().close()
    with pytest.raises(duckdb.Error):
        casts.run_query("SELECT 1")
    assert casts.run_query("SELECT 1").to_pylist() == [1]
