from dataclasses import replace

import pyarrow as pa
import pytest
from hypothesis import given

import duckdb_tree
from tests.support.sql import (
    assert_query_error,
    count_errors,
    fetch_column,
    fetch_rows,
    fetch_value,
    train_on_values,
    train_unpruned_tree,
)
from tests.support.tables import create_mixed_table, generate_tables

LABELS = {
    "BOOLEAN": ["true", "false"],
    "TINYINT": ["-1", "1"],
    "BIGINT": ["9007199254740993", "9007199254740992"],
    "UBIGINT": ["18446744073709551615", "0"],
    "DOUBLE": ["0.1", "1e300"],
    "FLOAT": ["0.1", "2"],
    "DECIMAL(5,2)": ["1.5", "2"],
    "DATE": ["2024-01-01", "2025-01-01"],
    "TIMESTAMPTZ": ["2024-01-01 00:00:00+02", "2025-01-01"],
    "UUID": ["00000000-0000-0000-0000-000000000001", "f0000000-0000-0000-0000-000000000002"],
    "VARCHAR": ["short", "a label that is too long to be inlined in a vector"],
}


@pytest.mark.parametrize("sql_type", LABELS)
def test_labels_keep_their_type(any_connection, sql_type):
    first, second = LABELS[sql_type]
    any_connection.execute(
        f"CREATE TABLE t AS SELECT i % 2 AS x, if(x, '{first}', '{second}')::{sql_type} AS y FROM range(5000) r(i)"
    )
    train_unpruned_tree(any_connection, "task := 'classification'")
    assert fetch_value(any_connection, "SELECT DISTINCT typeof(predict('m', t)) = typeof(y) FROM t")
    assert count_errors(any_connection) == 0
    assert fetch_rows(
        any_connection, "SELECT DISTINCT predict_proba('m', t, y), predict_proba('m', t)[y::VARCHAR] FROM t"
    ) == [(1, 1)]


def test_an_enum_is_predicted_as_text(any_connection):
    train_on_values(any_connection, "(1, 'a'::ENUM('b', 'a')), (2, 'b'::ENUM('b', 'a'))")
    assert fetch_rows(any_connection, "SELECT typeof(predict('m', {'x': 1})), predict('m', {'x': 1})") == [
        ("VARCHAR", "a")
    ]


def test_probabilities(any_connection):
    train_on_values(any_connection, "(1, 0), (1, 0), (1, 0), (1, 1), (2, 2)")
    assert fetch_value(any_connection, "SELECT predict_proba('m', {'x': 1})") == {"0": 0.75, "1": 0.25, "2": 0}
    for label in ("1", "'1'", "1.0", "1::DOUBLE", "true"):
        assert fetch_value(any_connection, f"SELECT predict_proba('m', {{'x': 1}}, {label})") == 0.25
    labels = "SELECT CASE WHEN i < 3000 THEN '0' WHEN i < 6000 THEN '1.0' END AS label FROM range(7000) r(i)"
    count_query = f"SELECT predict_proba('m', {{'x': 1}}, label), count(*) FROM ({labels}) GROUP BY ALL ORDER BY ALL"
    assert fetch_rows(any_connection, count_query) == [(0.25, 3000), (0.75, 3000), (None, 1000)]
    for label in ("7", "0.6", "'yes'"):
        assert_query_error(
            any_connection, f"SELECT predict_proba('m', {{'x': 1}}, {label})", "no class", "'0', '1', '2'"
        )


def test_features_are_matched_by_name(any_connection):
    any_connection.execute(
        "CREATE TABLE t AS SELECT i % 3 AS p, i % 5 AS quota, 1 AS unused, p < quota AS y FROM range(30) r(i)"
    )
    train_unpruned_tree(any_connection)
    assert count_errors(any_connection, "(SELECT y, quota AS QUOTA, [1] AS extra, p FROM t)") == 0
    assert_query_error(
        any_connection, "SELECT predict('m', {'p': 1, 'qouta': 2})", "no column 'quota'", "rename 'qouta'"
    )
    assert_query_error(any_connection, "SELECT predict('m', p) FROM t", "table alias")


@pytest.mark.parametrize(
    ("values", "options", "new_type"),
    [
        ("(1, 'a'), (3, 'b')", "", "DECIMAL(9,4)"),
        ("(1.0::DOUBLE, 'a'), (3, 'b')", "", "UTINYINT"),
        ("(1, 'a'), (3, 'b'), (3, 'b')", "categorical := ['x']", "DOUBLE"),
        ("(1.5, 'b'), (2, 'a'), (2, 'a')", "categorical := ['x']", "FLOAT"),
        ("(DATE '2024-01-01', 'a'), ('2024-01-02', 'b')", "", "TIMESTAMP_NS"),
        ("('p', 'a'), ('q', 'b')", "", "ENUM('z', 'q', 'p')"),
    ],
)
def test_a_feature_may_change_type_within_its_type_category(any_connection, values, options, new_type):
    train_on_values(any_connection, values, options)
    assert count_errors(any_connection, f"(SELECT x::{new_type} AS x, y FROM t)") == 0


def test_a_category_is_not_rounded_to_fit_a_new_type(any_connection):
    train_on_values(any_connection, "(1.5, 'listed'), (7, 'other'), (7, 'other')", "categorical := ['x']")
    assert fetch_column(any_connection, "SELECT DISTINCT predict('m', r) FROM range(4) r(x)") == ["other"]


@pytest.mark.parametrize(
    ("training_value", "prediction_value"),
    [("1", "'1'"), ("1", "true"), ("'p'", "1"), ("1", "current_date"), ("1", "[1]")],
)
def test_any_other_change_of_type_is_an_error(any_connection, training_value, prediction_value):
    train_on_values(any_connection, f"({training_value}, 'a'), (NULL, 'b')")
    assert_query_error(any_connection, f"SELECT predict('m', {{'x': {prediction_value}}})", "column 'x' is", "training")


@pytest.mark.parametrize("left_category_count", [1, 62, 63, 64, 65])
def test_categorical_splits_around_the_bitmask_width(any_connection, left_category_count):
    rows = f"SELECT i, nullif('c' || i % 200, 'c199') AS c, i % 200 < {left_category_count} AS y FROM range(4000) r(i)"
    any_connection.execute(f"CREATE TABLE t AS {rows}; CREATE TABLE m AS FROM train_tree('t', 'y', features := ['c'])")
    assert fetch_value(any_connection, "SELECT max(len(categories)) FROM m") == left_category_count
    assert fetch_value(any_connection, "SELECT count(*) FROM t WHERE predict('m', t) <> y") == 0
    assert fetch_value(any_connection, "SELECT predict('m', {'c': 'new'})") is False


def test_a_null_row_is_a_row_of_missing_values(any_connection):
    train_on_values(any_connection, "(1, 'a'), (1, 'a'), (NULL, 'b')")
    assert fetch_column(any_connection, "SELECT predict('m', unnest([{'x': 1}, NULL, {'x': NULL}]))") == ["a", "b", "b"]
    assert fetch_value(any_connection, "SELECT predict('m', {'x': NULL})") == "b"


def test_two_models_in_one_query_and_a_model_replaced_between_runs(any_connection):
    train_on_values(any_connection, "(1, 'a'), (2, 'b')")
    any_connection.execute(
        "CREATE TABLE other AS FROM m; PREPARE both_models AS SELECT predict('m', t), predict('other', t) FROM t"
    )
    assert fetch_rows(any_connection, "EXECUTE both_models") == [("a", "a"), ("b", "b")]
    train_on_values(any_connection, "(1, 'c'), (2, 'd')")
    assert fetch_rows(any_connection, "EXECUTE both_models") == [("c", "a"), ("d", "b")]


@given(table=generate_tables())
def test_native_and_python_udfs_agree_on_random_tables(connection, udf_connection, table):
    results = []
    for udf_or_native in (connection, udf_connection):
        table.create_table(udf_or_native)
        tree = train_unpruned_tree(udf_or_native)
        replace(table, seed=table.seed + 1).create_table(udf_or_native)
        results.append((tree, fetch_rows(udf_or_native, "SELECT predict('m', t), predict_proba('m', t) FROM t")))
    assert results[0] == results[1]


@pytest.mark.parametrize(
    "source",
    [
        "FROM t WHERE hash(amount) % 7 = 0",
        "SELECT * REPLACE ('city 3' AS city, NULL::BOOLEAN AS flag, 2 AS small) FROM t",
        "SELECT t.* EXCLUDE (city), c.city FROM t JOIN (SELECT i, 'city ' || i city FROM range(6) r(i)) c ON i=small",
        "SELECT * REPLACE (city || repeat('x', small * 500) AS city) FROM t",
    ],
    ids=["filtered", "constant", "dictionary", "long strings"],
)
def test_native_and_python_udfs_agree_on_every_vector_layout(connection, udf_connection, source):
    results = []
    for udf_or_native in (connection, udf_connection):
        create_mixed_table(udf_or_native, 9000)
        train_unpruned_tree(udf_or_native, "max_depth := 8")
        projection = "amount, predict('m', r), predict_proba('m', r), predict_proba('m', r, y)"
        results.append(fetch_rows(udf_or_native, f"SELECT {projection} FROM ({source}) r ORDER BY amount"))
    assert results[0] == results[1]


def test_one_model_scores_rows_of_two_types_in_one_query(any_connection):
    train_on_values(any_connection, "(1, 'a'), (2, 'b')")
    calls = "predict('m', t), predict('m', {'pad': 'text', 'x': (3 - x)::DOUBLE})"
    assert fetch_rows(any_connection, f"SELECT {calls} FROM t ORDER BY x") == [("a", "b"), ("b", "a")]


@pytest.mark.parametrize("call", ["train_forest('t', 'y', trees := 7", "train_forest('t', 'amount', trees := 7"])
def test_native_and_python_udfs_agree_on_forests_with_many_threads(connection, udf_connection, call):
    connection.execute("SET threads = 8")
    results = []
    for udf_or_native in (connection, udf_connection):
        create_mixed_table(udf_or_native, 3000)
        udf_or_native.execute(f"CREATE TABLE m AS FROM {call}, max_depth := 6)")
        udf_or_native.execute("CREATE TABLE many AS SELECT t.* FROM t, range(100)")
        results.append(fetch_rows(udf_or_native, "SELECT sum(hash(amount, predict('m', r))) FROM many r"))
    assert results[0] == results[1]


def test_a_query_keeps_its_model_when_that_is_replaced_and_other_connections_close(tmp_path):
    first, second = (duckdb_tree.connect(tmp_path / "shared.duckdb") for _ in range(2))
    train_on_values(first, "(1, 'a'), (2, 'b')")
    reader = second.sql("SELECT predict('m', {'x': i % 2 + 1}) FROM range(3000000) r(i)").to_arrow_reader(10_000)
    batches = [reader.read_next_batch()]
    train_on_values(first, "(1, 'c'), (2, 'd')")
    first.close()
    labels = pa.Table.from_batches([*batches, *reader])[0]
    assert (len(labels), labels.unique().to_pylist()) == (3_000_000, ["a", "b"])
    unfinished = second.sql("SELECT predict('m', {'x': i}) FROM range(1000000000) r(i)").to_arrow_reader(10_000)
    assert unfinished.read_next_batch()[0][0].as_py() == "c"
    second.close()
    del unfinished
