"""Registration, sources, errors and concurrency of the SQL functions."""

import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import duckdb
import pandas as pd
import pytest

import duckdb_tree
from duckdb_tree.errors import RowTypeError, format_error
from duckdb_tree.interfaces.sql import jobs, model_cache
from duckdb_tree.interfaces.sql.udf_errors import unwrap_udf_errors
from tests.support.sql import (
    assert_query_error,
    count_errors,
    fetch_rows,
    fetch_value,
    train_on_values,
    train_unpruned_tree,
)
from tests.support.tables import create_mixed_table

ROW_COUNT_QUERY = "SELECT max(row_count) FROM train_tree('{}', 'y')"


def test_source_can_be_any_relation_in_scope(any_connection, tmp_path):
    create_mixed_table(any_connection, 50)
    any_connection.register("frame", pd.DataFrame({"x": range(50), "y": ["a", "b"] * 25}))
    any_connection.execute(
        f"""CREATE TEMP TABLE temporary_rows AS FROM t; CREATE SCHEMA s; CREATE VIEW s."a view" AS FROM t;
        COPY t TO '{tmp_path}/t.parquet'; COPY t TO '{tmp_path}/t.csv'"""
    )
    for source in ("temporary_rows", 's."a view"', "frame", f"{tmp_path}/*.parquet", f"{tmp_path}/t.csv"):
        assert fetch_value(any_connection, ROW_COUNT_QUERY.format(source)) == 50
    assert fetch_value(any_connection, "WITH subset AS (FROM t LIMIT 7) " + ROW_COUNT_QUERY.format("subset")) == 7
    query = "WITH m AS (FROM train_tree('t', 'y')) SELECT count(predict('m', t)) FROM t"
    assert fetch_value(any_connection, query) == 50


def test_source_is_read_once_in_the_callers_transaction(any_connection):
    any_connection.execute(
        "CREATE SEQUENCE reads; CREATE VIEW v AS SELECT nextval('reads') AS x, 'a' AS y FROM range(10)"
    )
    assert fetch_value(any_connection, ROW_COUNT_QUERY.format("v")) == 10
    assert fetch_value(any_connection, "SELECT currval('reads')") == 10
    any_connection.execute("CREATE TABLE t AS FROM v; BEGIN; INSERT INTO t FROM t")
    assert fetch_value(any_connection, ROW_COUNT_QUERY.format("t")) == 20
    any_connection.execute("ROLLBACK")
    assert fetch_value(any_connection, ROW_COUNT_QUERY.format("t")) == 10


@pytest.mark.parametrize(
    "call",
    [
        "train_tree('s', 'y')",
        "train_tree('s', 'y', group_by := 'g')",
        "train_boosted_trees('s', 'y')",
        "train_nbtree('s', 'y')",
        "train_stream_tree('s', 'y')",
        "tree_cross_validate('s', 'y', group_by := 'g')",
        "tree_confusion('m', 's')",
    ],
)
def test_source_is_bound_once_and_not_materialized(connection, request, call):
    """Binding a CSV file reads all of it. DuckDB folds the argument of `range` each time that it binds the view."""
    bind_events = []
    connection.create_function("record_bind", lambda: bind_events.append(None) or 9, [], "BIGINT")
    request.addfinalizer(lambda: connection.remove_function("record_bind"))
    train_on_values(connection, "(1, 'a'), (2, 'b')")
    connection.execute("CREATE VIEW s AS SELECT i AS x, i % 2 AS g, 'a' AS y FROM range(record_bind()) r(i)")
    bind_events.clear()
    [(_, plan)] = fetch_rows(connection, f"EXPLAIN (FORMAT json) FROM {call}")
    assert len(bind_events) == 1
    assert set(re.findall(r'"CTE Name": "(\w+)"', plan)) - {"__tree_model_job"} == {"__tree_job", "__tree_source_polls"}


def test_model_can_be_a_one_pass_arrow_stream(any_connection):
    train_on_values(any_connection, "(1, 'a'), (2, 'b')")
    model_cache._models.clear()
    any_connection.register("stream", any_connection.sql("FROM m").to_arrow_table().to_reader(2))
    assert count_errors(any_connection, model="stream") == 0


@pytest.mark.parametrize("prefix", ["WITH trained AS ({})", "CREATE VIEW trained AS {};"])
def test_model_that_the_query_trains_is_trained_once(any_connection, prefix):
    """Under a LIMIT, DuckDB inlines every CTE whose plan it can copy."""
    any_connection.execute(
        "CREATE SEQUENCE reads; CREATE VIEW t AS SELECT nextval('reads') AS x, 'a' AS y FROM range(10)"
    )
    model_cache._models.clear()
    query = (
        prefix.format("FROM train_tree('t', 'y')") + " SELECT predict('trained', {'x': i}) FROM range(9) r(i) LIMIT 1"
    )
    assert fetch_value(any_connection, query) == "a"
    assert fetch_value(any_connection, "SELECT currval('reads')") == 10


def test_register_is_idempotent_and_writes_nothing(tmp_path):
    path = tmp_path / "shop.duckdb"
    with duckdb_tree.connect(path) as connection:
        train_on_values(connection, "(1, 'a'), (2, 'b')")
    original_bytes = path.read_bytes()
    for read_only in (True, False):
        with duckdb_tree.connect(path, read_only=read_only) as connection:
            duckdb_tree.register(connection)
            assert count_errors(connection) == 0
            assert fetch_value(connection, ROW_COUNT_QUERY.format("t")) == 2
    assert path.read_bytes() == original_bytes


def test_udfs_outlive_the_cursor_that_registered_them():
    with duckdb.connect() as database:
        first_cursor, second_cursor = database.cursor(), database.cursor()
        first_cursor.execute("BEGIN")
        duckdb_tree.register(first_cursor)
        first_cursor.execute("ROLLBACK").close()
        duckdb_tree.register(second_cursor)
        train_on_values(second_cursor, "(1, 'a'), (2, 'b')")
        assert count_errors(second_cursor) == 0


def test_extension_is_listed_only_with_native_functions(connection, udf_connection):
    query = "SELECT count(*) FROM duckdb_extensions() WHERE extension_name = 'duckdb_tree'"
    assert (fetch_value(connection, query), fetch_value(udf_connection, query)) == (1, 0)


@pytest.mark.parametrize(("target", "class_count"), [("y", 3), ("y", 200), ("amount", 3)])
def test_native_functions_write_the_maps_that_duckdb_converts(connection, udf_connection, target, class_count):
    """The maps are dense, sparse and NULL, and span several chunks."""
    results = []
    for each in (connection, udf_connection):
        create_mixed_table(each, 3000, class_count=class_count)
        results.append(fetch_rows(each, f"FROM train_forest('t', '{target}', trees := 4, min_leaf_rows := 1)"))
    assert len(results[0]) > 2 * 2048
    assert results[0] == results[1]


@pytest.mark.parametrize(
    ("call", "column", "expected_type"),
    [
        ("train_tree('t', 'y')", "info", "JSON"),
        ("train_tree('t', 'y')", "class_counts", "MAP(VARCHAR, BIGINT)"),
        ("train_nbtree('t', 'y')", "likelihoods[1].log_likelihoods", "DOUBLE[][]"),
        ("train_stream_tree('t', 'y')", "seen_classes", "INTEGER[]"),
        ("build_bitmaps('t')", "bitmap", "BIT"),
        ("tree_cross_validate('t', 'y')", '"precision"', "DOUBLE"),
    ],
)
def test_result_columns_have_the_documented_types(connection, call, column, expected_type):
    create_mixed_table(connection, 10)
    assert [str(sql_type) for sql_type in connection.sql(f"SELECT {column} FROM {call}").types] == [expected_type]


@pytest.mark.parametrize(
    ("arguments", "phrases"),
    [
        ("'yy'", ["no column 'yy'", "did you mean 'y'?"]),
        ("NULL", ["column's name"]),
        ("'y', exclude := ['amuont']", ["in exclude", "did you mean 'amount'?"]),
        ("'y', features := ['zzz']", ["in features", "choose from 'amount'"]),
        ("'y', features := 'amount'", ["list of column names"]),
        ("'y', features := []", ["no usable column"]),
        ("'y', features := ['y']", ["cannot also be a feature"]),
        ("'y', criterion := 'gain'", ["criterion cannot be 'gain'", "'gini', 'entropy'"]),
        ("'y', algorithm := 'fast'", ["algorithm"]),
        ("'y', max_depth := -1", ["max_depth", "from 0 to 1,000"]),
        ("'y', max_depth := 2.5", ["an integer"]),
        ("'y', min_leaf_rows := 0", ["min_leaf_rows"]),
        ("'y', max_bins := 1", ["max_bins"]),
        ("'name'", ["every row"]),
        ("'number'", ["over 32 values", "task"]),
    ],
)
def test_error_names_the_invalid_argument(any_connection, arguments, phrases):
    create_mixed_table(any_connection, 100, "mixed")
    any_connection.execute("CREATE TABLE t AS SELECT *, 'row ' || rowid AS name, rowid % 40 AS number FROM mixed")
    assert_query_error(any_connection, f"FROM train_tree('t', {arguments})", "train_tree: ", *phrases)
    assert not jobs._jobs


def test_error_names_an_unknown_table(connection):
    with pytest.raises(duckdb.CatalogException, match="nowhere does not exist"):
        fetch_rows(connection, "FROM train_tree('nowhere', 'y')")


def test_original_error_is_recovered_from_a_failed_query(any_connection):
    train_on_values(any_connection, "(1, 'a'), (2, 'b')")
    with pytest.raises(duckdb.Error) as exception_info:
        fetch_rows(any_connection, "SELECT predict('m', 1)")
    assert format_error(exception_info.value) == f"predict: {RowTypeError()}"
    with pytest.raises(RowTypeError), unwrap_udf_errors():
        fetch_rows(any_connection, "SELECT predict('m', 1)")
    with pytest.raises(duckdb.CatalogException), unwrap_udf_errors():
        fetch_rows(any_connection, "SELECT predict('nowhere', 1)")


def test_class_limit_is_enforced_before_the_source_ends(any_connection):
    any_connection.execute("CREATE VIEW huge AS SELECT i AS x, 'class ' || i AS y FROM range(1000000000000) r(i)")
    assert_query_error(any_connection, "FROM train_tree('huge', 'y')", "limit of 2,000 classes")


def test_internal_functions_reject_an_unknown_job_id(any_connection):
    with pytest.raises(duckdb.Error, match="internal"):
        fetch_rows(any_connection, "SELECT __tree_predict(0, {'x': 1})")


def test_cursors_train_and_predict_concurrently(any_connection):
    create_mixed_table(any_connection, 30_000)
    catalog, barrier = fetch_value(any_connection, "SELECT current_database()"), threading.Barrier(6)

    def train_and_predict(depth, wait_for_others=lambda: None):
        with any_connection.cursor() as cursor:
            duckdb_tree.register(cursor.execute(f"USE {catalog}"))
            wait_for_others()
            nodes = train_unpruned_tree(cursor, f"max_depth := {depth}", model=f"m{depth}")
            return nodes, count_errors(cursor, model=f"m{depth}")

    with ThreadPoolExecutor(6) as executor:
        concurrent_results = list(executor.map(lambda depth: train_and_predict(depth, barrier.wait), range(6)))
    assert concurrent_results == [train_and_predict(depth) for depth in range(6)]


@pytest.mark.parametrize(
    "query",
    [
        "FROM train_tree('t', 'y', max_depth := -1)",
        "FROM train_tree('empty', 'y')",
        "FROM tree_rules('t')",
        "SELECT tree_text('m', tree_id := 9)",
        "SELECT predict_explain('m', {'z': 1})",
    ],
)
def test_native_error_has_no_python_prefix(connection, query):
    train_on_values(connection, "(1, 'a'), (2, 'b')")
    connection.execute("CREATE VIEW empty AS FROM t LIMIT 0")
    with pytest.raises(duckdb.Error, match=r"^Invalid Input Error: (train|tree|predict)_\w+: "):
        fetch_rows(connection, query)


def test_python_udfs_replace_the_native_functions_if_a_c_function_is_missing():
    script = """
import ctypes
get_symbol = ctypes.PyDLL.__getitem__
ctypes.PyDLL.__getitem__ = lambda self, name: get_symbol(self, name.replace("scalar_function_get_state", "absent"))
import duckdb_tree
query = "SELECT count(*) FROM duckdb_extensions() WHERE extension_name = 'duckdb_tree'"
print(duckdb_tree.connect().sql(query).fetchall())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[(0,)]\n"


def test_source_of_constant_vectors_keeps_its_row_count(any_connection):
    any_connection.execute("CREATE VIEW t AS SELECT 1 AS x, 'a' AS y FROM range(3000)")
    assert fetch_value(any_connection, ROW_COUNT_QUERY.format("t")) == 3000


def test_model_loads_with_list_views(any_connection):
    train_on_values(any_connection, "('p', 'a'), ('q', 'b'), ('r', 'a')")
    model_cache._models.clear()
    any_connection.execute("SET arrow_output_version = '1.4'; SET arrow_output_list_view = true")
    try:
        assert count_errors(any_connection) == 0
    finally:
        any_connection.execute("RESET arrow_output_list_view; RESET arrow_output_version")


def test_sigint_handler_is_restored_after_registration_and_after_a_call():
    handler = signal.getsignal(signal.SIGINT)
    handler = getattr(handler, "previous_handler", handler)  # a query of another test may still be open
    with duckdb_tree.connect() as connection:
        assert signal.getsignal(signal.SIGINT) is handler
        train_on_values(connection, "(1, 'a'), (2, 'b')")
        assert signal.getsignal(signal.SIGINT) is handler
