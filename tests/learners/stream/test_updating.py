"""Resuming a stream tree from its node table, which holds all of its state."""

import itertools
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import duckdb_tree
from benchmarks.tables import generate_mixed_table
from duckdb_tree.interfaces.cli.main import main
from duckdb_tree.learners.stream import learner
from tests.support.sql import assert_query_error, count_errors, fetch_info, fetch_value, train_unpruned_tree
from tests.support.streams import fetch_node_texts, train_stream_tree, update_stream_tree

# New classes, new categories and missing values appear mid-stream, and order_id stops being monotonic.
CREATE_STREAM_SQL = """
CREATE TABLE t AS SELECT
    if(i < 1500, i, i % 7) AS order_id,
    if(i > 900 AND i % 11 = 0, 'nan', hash(i) % 1000 / 10 + i / 50)::DOUBLE AS x,
    if(i % 13 = 0, NULL, 'c' || hash(i + 1) % (2 + i // 200)) AS c,
    'u' || i // 2 AS nearly_unique,
    DATE '2024-01-01' + (hash(i + 2) % 40)::INT AS day,
    hash(i + 3) % 2 = 0 AS flag,
    if(i % 17 = 16, NULL, (coalesce(hash(c) % 2, 1) + (x > 70)::INT + (flag AND i > 2000)::INT * 7)::INT) AS y
FROM range(3000) r(i)
"""


def train_in_batches(connection, batch_offsets, options):
    row_count = fetch_value(connection, "SELECT count(*) FROM t")
    for start, stop in itertools.pairwise([0, *sorted(batch_offsets), row_count]):
        connection.execute(f"CREATE OR REPLACE TABLE batch AS FROM t LIMIT {stop - start} OFFSET {start}")
        if start:
            update_stream_tree(connection, "batch")
        else:
            train_stream_tree(connection, options, source="batch")
    return fetch_node_texts(connection)


@settings(max_examples=15)
@given(
    batch_offsets=st.lists(st.integers(1, 3000), max_size=4),
    check_every=st.sampled_from([1, 30, 200]),
    max_leaves=st.sampled_from([4, 12, 500]),
    bound=st.sampled_from(["observed", "hoeffding"]),
)
def test_model_is_independent_of_batch_sizes(batch_offsets, check_every, max_leaves, bound):
    options = f"check_every := {check_every}, max_leaves := {max_leaves}, bound := '{bound}', tie := 0.3"
    with duckdb_tree.connect() as connection:
        connection.execute(CREATE_STREAM_SQL)
        assert len(train_stream_tree(connection, options, model="expected")) > 5
        assert train_in_batches(connection, batch_offsets, options) == fetch_node_texts(connection, "expected")


@pytest.mark.parametrize("order", ["y", "c", "x DESC"])
def test_sorted_stream_is_independent_of_batch_sizes(connection, order):
    connection.execute(f"{CREATE_STREAM_SQL}; CREATE OR REPLACE TABLE t AS FROM t ORDER BY {order}, rowid")
    assert len(train_stream_tree(connection, "check_every := 50", model="expected")) > 3
    actual = train_in_batches(connection, [333, 901, 1750, 2600], "check_every := 50")
    assert actual == fetch_node_texts(connection, "expected")


def test_model_is_independent_of_threads_block_size_and_udf_kind(connection, udf_connection, monkeypatch):
    node_hashes = []
    cases = [(connection, 1, 2**20), (connection, 4, 2**18), (connection, 2, 5000), (udf_connection, None, 2**20)]
    for case_connection, thread_count, block_value_count in cases:
        monkeypatch.setattr(learner, "_BLOCK_VALUE_COUNT", block_value_count)
        query = generate_mixed_table(130_000).train_sql  # more than one row group
        case_connection.execute(f"CREATE TABLE IF NOT EXISTS t AS {query}")
        if thread_count:
            case_connection.execute(f"SET threads = {thread_count}")
        case_connection.execute("CREATE OR REPLACE TABLE m AS FROM train_stream_tree('t', 'y', max_leaves := 60)")
        node_hashes.append(fetch_value(case_connection, "SELECT list(hash(m) ORDER BY node_id) FROM m"))
    assert len(node_hashes[0]) == 119
    assert node_hashes[1:] == node_hashes[:-1]


def test_empty_batch_leaves_model_unchanged(any_connection):
    any_connection.execute(CREATE_STREAM_SQL + "; CREATE TABLE empty_batch AS FROM t LIMIT 0")
    train_stream_tree(any_connection)
    expected = fetch_node_texts(any_connection)
    update_stream_tree(any_connection, "empty_batch")
    assert fetch_node_texts(any_connection) == expected


def test_subprocess_resumes_from_shuffled_parquet_file(connection, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    connection.execute(CREATE_STREAM_SQL)
    connection.execute("CREATE TABLE early AS FROM t LIMIT 1200; COPY (FROM t OFFSET 1200) TO 'late.parquet'")
    train_stream_tree(connection, source="early")
    connection.execute("COPY (FROM m ORDER BY hash(node_id)) TO 'early.parquet'")
    query = "COPY (FROM update_stream_tree('early.parquet', 'late.parquet')) TO 'model.parquet'"
    subprocess.run([sys.executable, "-c", f"import duckdb_tree; duckdb_tree.connect().execute({query!r})"], check=True)
    train_stream_tree(connection)
    assert fetch_node_texts(connection, "'model.parquet'") == fetch_node_texts(connection)


def test_cli_trains_same_model_as_sql(connection, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    connection.execute(CREATE_STREAM_SQL + "; COPY t TO 't.parquet'")
    assert main(["train", "t.parquet", "y", "--kind", "stream", "--check-every", "50", "-o", "m.parquet"]) == 0
    assert train_stream_tree(connection, "check_every := 50")[1]["feature"] in capsys.readouterr().out
    assert fetch_node_texts(connection, "'m.parquet'") == fetch_node_texts(connection)


@pytest.mark.parametrize(
    ("label", "expected_type"),
    [
        ("(i % 2)::TINYINT", "TINYINT"),
        ("(i % 2 * 0.5)::FLOAT", "FLOAT"),
        ("['a', 'b'][i % 2 + 1]::ENUM('b', 'a')", "VARCHAR"),
    ],
)
def test_update_preserves_prediction_type(connection, label, expected_type):
    connection.execute(f"CREATE TABLE t AS SELECT i % 2 AS x, {label} AS y FROM range(300) r(i)")
    train_stream_tree(connection, "task := 'classification'")
    update_stream_tree(connection, "t")
    assert fetch_value(connection, "SELECT DISTINCT typeof(prediction) FROM m") == expected_type
    assert count_errors(connection) == 0


def test_update_accepts_changed_column_order_case_and_width(connection):
    columns = "i::INT AS x, (i % 5)::INT AS code, 'c' || i % 2 AS c, code % 3 AS y"
    connection.execute(f"CREATE TABLE t AS SELECT {columns} FROM range(900) r(i)")
    connection.execute("CREATE TABLE early AS FROM t LIMIT 2")
    changed = "y::DOUBLE AS Y, c::ENUM('c1', 'c0') AS c, [1] AS extra, code::BIGINT AS CODE, x::DECIMAL(9, 2) AS x"
    connection.execute(f"CREATE TABLE late AS SELECT {changed} FROM t OFFSET 2")
    train_stream_tree(connection, "categorical := ['code']", model="expected")
    train_stream_tree(connection, "categorical := ['code']", source="early")
    update_stream_tree(connection, "late")
    assert fetch_node_texts(connection) == fetch_node_texts(connection, "expected")
    connection.execute("CREATE VIEW null_features AS SELECT NULL AS x, NULL AS code, NULL AS c, 1 AS y")
    update_stream_tree(connection, "null_features")
    assert fetch_info(connection)["rows_used"] == 901


@pytest.mark.parametrize(
    ("batch", "phrase"),
    [
        ("SELECT * EXCLUDE (x) FROM t", "no column 'x'"),
        ("SELECT * EXCLUDE (x) FROM t LIMIT 0", "no column 'x'"),
        ("SELECT * RENAME (flag AS flags) FROM t", "rename 'flags'"),
        ("SELECT * EXCLUDE (y) FROM t", "no column 'y'"),
        (
            "SELECT * REPLACE (x::VARCHAR AS x) FROM t",
            "'x' is text here but was a number in training; cast it to DOUBLE",
        ),
        ("SELECT * REPLACE ([c] AS c) FROM t", "cast it to VARCHAR"),
        ("SELECT * REPLACE (y + 0.5 AS y) FROM t", "'y' has values that its training type INTEGER cannot represent"),
        ("SELECT * REPLACE (row_number() OVER () AS y) FROM t", "limit of 256 classes"),
    ],
)
def test_invalid_batch_is_rejected_and_model_is_unchanged(connection, batch, phrase):
    connection.execute(f"{CREATE_STREAM_SQL}; CREATE TABLE batch AS {batch}")
    train_stream_tree(connection)
    expected = fetch_node_texts(connection)
    query = "CREATE OR REPLACE TABLE m AS FROM update_stream_tree('m', 'batch')"
    assert_query_error(connection, query, "update_stream_tree: ", phrase)
    assert fetch_node_texts(connection) == expected


@pytest.mark.parametrize(
    ("source", "options", "phrase"),
    [
        ("SELECT 1 AS x, 1 AS y WHERE false", "", "no rows"),
        ("SELECT 1 AS x, NULL::INT AS y", "", "missing in every row"),
        ("SELECT 1 AS x, 0.5 AS y", "", "task := 'classification'"),
        ("SELECT 1 AS x, i % 40 AS y FROM range(99) r(i)", "", "classes or quantities"),
        ("SELECT i::VARCHAR AS x, i % 2 AS y FROM range(99) r(i)", "", "mostly numbers"),
        ("SELECT 1 AS x, 1 AS yy", "", "did you mean 'yy'"),
        ("SELECT 1 AS x, 1 AS y", ", bound := 'tight'", "bound cannot be"),
        ("SELECT 1 AS x, 1 AS y", ", max_leaves := 100001", "at most 100,000 for a stream tree, got 100,001"),
    ],
)
def test_invalid_training_call_is_rejected(connection, source, options, phrase):
    query = f"WITH t AS ({source}) FROM train_stream_tree('t', 'y'{options})"
    assert_query_error(connection, query, "train_stream_tree: ", phrase)


def test_update_rejects_other_model_kinds(connection):
    connection.execute(CREATE_STREAM_SQL)
    train_unpruned_tree(connection, "max_depth := 1")
    assert_query_error(connection, "FROM update_stream_tree('m', 't')", "'tree'", "create one with train_stream_tree")


CORRUPTING_ASSIGNMENTS = [
    "bin_features = list_transform(bin_features, lambda f: f + 1)",
    "bin_features = list_transform(bin_features, lambda f: 0)",
    "bin_features = list_reverse(bin_features)",
    "bin_least = bin_least[2:]",
    "bin_least = list_transform(bin_least, lambda x: x - 1)",
    "bin_least = [x + 5000 FOR x IN bin_least], bin_greatest = [x + 5000 FOR x IN bin_greatest]",
    "bin_greatest = list_transform(bin_greatest, lambda x: 'nan')",
    "bin_counts = NULL",
    "bin_counts = list_transform(bin_counts, lambda n, i: n + (i = 1)::INT)",
    "bin_counts = list_transform(bin_counts, lambda n: -n)",
    "seen_classes = list_transform(seen_classes, lambda k: k + 9)",
    "bayes_features = [6]",
    "bayes_features = [0, 0, 0, 0, 0, 0, 0, 0, 0]",
    "bayes_lead = NULL",
    "bayes_losses = [0]",
    "rank_sums = list_transform(rank_sums, lambda x: 'nan')",
    "class_counts = MAP {'0': 0}",
    """info = replace(info, '"check_every": 200', '"check_every": 0')""",
    """info = replace(info, '"labels": [[], ', '"labels": [')""",
    """info = replace(info, '"stream": {', '"unknown": {')""",
]


def test_corrupt_state_is_rejected(connection):
    connection.execute(CREATE_STREAM_SQL)
    train_stream_tree(connection)
    for assignment in CORRUPTING_ASSIGNMENTS:
        connection.execute(f"CREATE OR REPLACE TABLE corrupt AS FROM m; UPDATE corrupt SET {assignment}")
        assert_query_error(connection, "FROM update_stream_tree('corrupt', 't')", "the model is invalid")
    query = "WITH incomplete AS (SELECT * EXCLUDE (bin_counts) FROM m) FROM update_stream_tree('incomplete', 't')"
    assert_query_error(connection, query, "'bin_counts'")
