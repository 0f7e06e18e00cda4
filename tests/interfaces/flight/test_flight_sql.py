"""Flight SQL, through the ADBC driver."""

import datetime
import decimal
import sys
import threading

import pyarrow as pa
import pytest
from adbc_driver_manager import Error

from duckdb_tree.interfaces.flight import flight_sql
from duckdb_tree.interfaces.flight.limits import ServerLimits
from duckdb_tree.interfaces.flight.sql_info import build_sql_info
from tests.interfaces.flight.clients import (
    BLOCKING_QUERY,
    DATASET_QUERY,
    TOKEN,
    UNBOUNDED_QUERY,
    connect_adbc,
    execute_sql,
    wait_until,
)


@pytest.fixture
def transactional(server):
    """An ADBC connection with autocommit off, which is the driver's default: it is always in a transaction."""
    with connect_adbc(server.uri, autocommit=False) as connection:
        yield connection


def ingest_table(connection, table_name, columns, **options):
    with connection.cursor() as cursor:
        return cursor.adbc_ingest(table_name, pa.table(columns), **options)


@pytest.mark.parametrize("call", ["train_tree('t', 'y'", "train_model('t', 'y', kind := 'tree'"])
def test_ingest_train_and_predict_match_in_process_results(transactional, connection, call):
    connection.execute(f"CREATE TABLE t AS {DATASET_QUERY}")
    assert ingest_table(transactional, "t", connection.table("t").to_arrow_table()) == 300
    training_sql = f"CREATE TABLE model AS FROM {call}, max_depth := ?)"
    connection.execute(training_sql, [2])
    transactional.cursor().execute(training_sql, [2]).close()  # the result is never fetched
    transactional.commit()
    for query in "FROM model ORDER BY node_id", "SELECT predict('model', t), predict_proba('model', t) FROM t":
        expected = connection.sql(query).to_arrow_table().to_pylist()
        with transactional.cursor() as cursor:
            assert cursor.execute(query).fetch_arrow_table().to_pylist() == expected


def test_server_uses_native_functions(adbc_connection, connection, udf_connection):
    query = "SELECT parameter_types FROM duckdb_functions() WHERE function_name = '__tree_predict'"
    native_signature = connection.execute(query).fetchall()
    assert execute_sql(adbc_connection, query) == native_signature != udf_connection.execute(query).fetchall()


def test_token_is_accepted_as_a_password(server):
    for username in "a", "ab", "abc":  # each needs a different base64 padding
        with connect_adbc(server.uri, username=username, password=TOKEN) as connection:
            assert execute_sql(connection, "SELECT 1") == [(1,)]
    with pytest.raises(Error, match="token is missing or invalid"):
        connect_adbc(server.uri, username="a", password="wrong")


def test_parameters_are_bound_as_values(adbc_connection):
    values = ("'); DROP TABLE t; --", 2**62, 0.1, None, datetime.date(2024, 2, 29), decimal.Decimal("1.50"), b"\0")
    assert execute_sql(adbc_connection, "SELECT ? a, ? b, ? c, ? d, ? e, ? f, ? g", values) == [values]
    assert execute_sql(adbc_connection, "SELECT " + " + ".join(f"{i} * ?" for i in range(12)), range(12)) == [(506,)]
    assert execute_sql(adbc_connection, "SELECT $b - $a", pa.table({"a": [1], "b": [10]})) == [(9,)]
    assert execute_sql(adbc_connection, "SELECT $b - $a", [10, 1]) == [(9,)]
    assert execute_sql(adbc_connection, "SELECT 2 * ?", pa.table({"v": [1, 2, 3]})) == [(2,), (4,), (6,)]
    with pytest.raises(Error, match="has 2 parameters but got 1"):
        execute_sql(adbc_connection, "SELECT ?, ?", [1])


def test_parameters_keep_their_types_and_values(adbc_connection):
    with adbc_connection.cursor() as cursor:
        cursor.execute("SET TimeZone = 'Europe/Amsterdam'")
        cursor.execute('SELECT * EXCLUDE ("union", hugeint, uhugeint, time, time_tz, time_ns) FROM test_all_types()')
        table = cursor.fetch_arrow_table()
        extra_columns = {
            "nanoseconds": pa.array([1_700_000_000_123_456_789, -1, None], pa.timestamp("ns")),
            "time_of_day": pa.array([1, 86_399_999_999_999, None], pa.time64("ns")),
            "duration": pa.array([1, -(10**12), None], pa.duration("us")),
            "texts": pa.array([["NULL", None, " a", "", "'\\\"", "[,]"], [], None]),
            "mapping": pa.array([[("a=b", 0.1), ("", None)], [], None], pa.map_(pa.string(), pa.float64())),
            "category": pa.array(["a", "b", None]).dictionary_encode(),
        }
        for name, array in extra_columns.items():
            table = table.append_column(name, array)
        cursor.adbc_ingest("expected", table)
        cursor.execute("CREATE TABLE actual AS FROM expected LIMIT 0")
        cursor.executemany(f"INSERT INTO actual VALUES ({', '.join('?' * table.num_columns)})", table)
        query = "SELECT COLUMNS(*)::VARCHAR FROM "
        assert cursor.execute(query + "actual").fetchall() == cursor.execute(query + "expected").fetchall()
        for name in "nanoseconds", "interval", "mapping", "float", "struct":  # where no column implies the type
            actual = cursor.execute(f'SELECT ? AS "{name}"', table.select([name])).fetch_arrow_table()
            assert actual == cursor.execute(f'SELECT "{name}" FROM expected').fetch_arrow_table()


def test_session_options(server, adbc_connection, transactional):
    def get_option(name):
        return transactional.adbc_connection.get_option(f"adbc.flight.sql.session.option.{name}")

    def set_option(name, value):
        transactional.adbc_connection.set_options(**{f"adbc.flight.sql.session.option.{name}": value})

    execute_sql(transactional, 'CREATE SCHEMA "a.""b"; CREATE TABLE "a.""b".t AS SELECT 1')
    set_option("schema", 'a."b')
    set_option("TimeZone", "Asia/Tokyo")
    with pytest.raises(Error, match=r"(?i)invalid.value"):
        set_option("schema", "missing")
    assert [get_option(name) for name in ("catalog", "schema", "TimeZone")] == ["memory", 'a."b', "Asia/Tokyo"]
    query = "SELECT current_schema(), current_setting('TimeZone') = 'Asia/Tokyo'"
    assert execute_sql(transactional, f"{query} FROM t") == [('a."b', True)]
    assert execute_sql(adbc_connection, query) == [("main", False)]
    for name in "schema", "TimeZone":
        transactional.adbc_connection.set_options(**{f"adbc.flight.sql.session.optionerase.{name}": ""})
    assert execute_sql(transactional, query) == [("main", False)]


def test_updates_report_row_counts_and_executemany_is_atomic(adbc_connection):
    with adbc_connection.cursor() as cursor:
        cursor.execute("CREATE TABLE t (x INTEGER PRIMARY KEY)")
        cursor.executemany("INSERT INTO t VALUES (?)", [[1], [2], [3]])
        assert cursor.rowcount == 3
        with pytest.raises(Error, match=r"(?i)duplicate key"):
            cursor.executemany("INSERT INTO t VALUES (?)", [[4], [1]])
        cursor.executemany("DELETE FROM t WHERE x < 3", None)
        assert cursor.rowcount == 2
        cursor.adbc_statement.set_sql_query("UPDATE t SET x = x + 10")  # not prepared
        assert cursor.adbc_statement.execute_update() == 1
    assert execute_sql(adbc_connection, "FROM t") == [(13,)]


def test_schemas_are_inferred_without_execution(adbc_connection):
    execute_sql(adbc_connection, "CREATE TABLE t (x INTEGER)")
    with adbc_connection.cursor() as cursor:
        assert cursor.adbc_execute_schema(f"{BLOCKING_QUERY}; -- comment").types == [pa.uint64()]
        assert cursor.adbc_prepare("SELECT x FROM t WHERE x > ? AND x < ?").names == ["1", "2"]
        cursor.adbc_prepare("INSERT INTO t VALUES (1)")
        cursor.adbc_prepare("WITH added AS (INSERT INTO t VALUES (1) RETURNING x) FROM added")
    assert execute_sql(adbc_connection, "FROM t") == []


def test_ingest_modes(adbc_connection):
    name = 'my "table"; --'
    with pytest.raises(Error, match="does not exist"):
        ingest_table(adbc_connection, name, {"a": [1]}, mode="append")
    ingest_table(adbc_connection, name, {"a": [1], "b": ["x"]}, mode="create_append")
    with pytest.raises(Error, match="already exists"):
        ingest_table(adbc_connection, name, {"a": [1]}, mode="create")
    ingest_table(adbc_connection, name, {"b": ["y"], "a": [2]}, mode="append")
    assert execute_sql(adbc_connection, "FROM query_table(?)", ['"my ""table""; --"']) == [(1, "x"), (2, "y")]
    ingest_table(adbc_connection, name, {"c": [3]}, mode="replace")
    assert execute_sql(adbc_connection, 'FROM "my ""table""; --"') == [(3,)]
    execute_sql(adbc_connection, "CREATE SCHEMA other")
    ingest_table(adbc_connection, "t", {"a": [4]}, db_schema_name="other", catalog_name="memory")
    assert execute_sql(adbc_connection, "FROM other.t") == [(4,)]


def test_ingest_from_a_failing_source_creates_no_table(server, adbc_connection):
    def generate_batches():
        yield pa.record_batch({"a": [1]})
        raise ValueError("source failure")

    reader = pa.RecordBatchReader.from_batches(pa.schema({"a": pa.int64()}), generate_batches())
    with connect_adbc(server.uri) as other, other.cursor() as cursor, pytest.raises(Error, match="source failure"):
        cursor.adbc_ingest("t", reader)
    wait_until(lambda: not server._auth._calls)
    assert execute_sql(adbc_connection, "FROM duckdb_tables()") == []


def test_each_connection_has_a_session_until_it_closes(server, adbc_connection):
    with adbc_connection.adbc_clone() as other:
        ingest_table(other, "private", {"a": [1]}, temporary=True)
        execute_sql(other, "SET TimeZone = 'Asia/Tokyo'; CREATE TEMP MACRO twice(v) AS 2 * v")
        assert execute_sql(other, "SELECT twice(a), current_setting('TimeZone') FROM private") == [(2, "Asia/Tokyo")]
        state_query = "SELECT count(*), current_setting('TimeZone') = 'Asia/Tokyo' FROM duckdb_tables()"
        assert execute_sql(adbc_connection, state_query) == [(0, False)]
        assert len(server.sessions.cache) == 2
    assert len(server.sessions.cache) == 1
    assert len(server.flight_sql.statements) == 0


def test_catalog_metadata(adbc_connection):
    execute_sql(adbc_connection, "CREATE SCHEMA s; CREATE TABLE s.t (a INTEGER, b VARCHAR); CREATE VIEW v AS FROM s.t")
    execute_sql(adbc_connection, "CREATE TABLE u (a INTEGER); CREATE VIEW broken AS FROM u; DROP TABLE u")

    def list_tables(**filters):
        return {
            (schema["db_schema_name"], table["table_name"], table["table_type"], len(table["table_columns"] or ()))
            for catalog in adbc_connection.adbc_get_objects(**filters).read_all().to_pylist()
            for schema in catalog["catalog_db_schemas"]
            for table in schema["db_schema_tables"]
        }

    assert list_tables() == {("s", "t", "TABLE", 2), ("main", "v", "VIEW", 2), ("main", "broken", "VIEW", 0)}
    assert list_tables(table_types_filter=["TABLE"]) == list_tables(db_schema_filter="_") == {("s", "t", "TABLE", 2)}
    assert list_tables(table_name_filter="' OR true --") == set()
    assert adbc_connection.adbc_get_table_schema("t", db_schema_filter="s").types == [pa.int32(), pa.string()]
    assert adbc_connection.adbc_get_table_types() == ["LOCAL TEMPORARY", "TABLE", "VIEW"]
    assert adbc_connection.adbc_get_info()["vendor_name"] == "duckdb-tree"


def test_transactions_are_isolated_until_commit(adbc_connection, transactional):
    ingest_table(transactional, "t", {"a": [1]})
    assert transactional.adbc_get_table_schema("t").names == ["a"]
    assert execute_sql(adbc_connection, "FROM duckdb_tables()") == []
    transactional.commit()
    with transactional.cursor() as cursor:  # one prepared statement, reused in three transactions
        for value, should_commit in (2, False), (3, True), (4, False):
            cursor.execute("INSERT INTO t VALUES (?)", [value])
            transactional.commit() if should_commit else transactional.rollback()
    assert execute_sql(adbc_connection, "FROM t") == [(1,), (3,)]


def test_sql_transaction_statements(adbc_connection, transactional):
    execute_sql(adbc_connection, "CREATE TABLE t (a INTEGER)")
    for value, end_statement in (1, "ROLLBACK"), (2, "COMMIT"):
        for statement in "BEGIN", f"INSERT INTO t VALUES ({value})", end_statement:
            execute_sql(adbc_connection, statement)
    assert execute_sql(adbc_connection, "FROM t") == [(2,)]
    with pytest.raises(Error, match="use its commit"):
        execute_sql(transactional, "COMMIT")


def test_commit_of_a_failed_transaction_raises(adbc_connection, transactional):
    execute_sql(transactional, "CREATE TABLE t AS SELECT 1")
    with pytest.raises(Error, match="missing_table"):
        execute_sql(transactional, "FROM missing_table")
    assert execute_sql(transactional, "FROM t") == [(1,)]  # an unknown name does not abort the transaction
    with pytest.raises(Error, match="runtime failure"):
        execute_sql(transactional, "SELECT error('runtime failure')")
    execute_sql(adbc_connection, "CREATE TABLE t AS SELECT 2")  # no conflict: the other was rolled back immediately
    with pytest.raises(Error, match="was rolled back"):
        execute_sql(transactional, "DROP TABLE t")
    transactional.rollback()
    execute_sql(transactional, "DELETE FROM t")
    with transactional.cursor() as cursor, pytest.raises(Exception, match="late"):
        cursor.execute("SELECT if(range = 3000000, error('late'), 0) FROM range(4000000)").fetch_arrow_table()
    with pytest.raises(Error, match="was rolled back"):
        transactional.commit()
    assert execute_sql(adbc_connection, "FROM t") == [(2,)]


def test_open_result_stays_readable_after_other_statements(transactional):
    with transactional.cursor() as cursor:
        reader = cursor.execute("SELECT range, 'a'::ENUM('a') FROM range(3000000)").fetch_record_batch()
        first_batch = reader.read_next_batch()
        execute_sql(transactional, "CREATE TABLE t (a INTEGER)")
        transactional.commit()
        values = pa.Table.from_batches([first_batch, *reader])[0].to_numpy()
    assert (values == range(3_000_000)).all()


def test_partially_read_result_does_not_abort_its_transaction(transactional):
    with transactional.cursor() as cursor:
        cursor.execute("CREATE TABLE t AS SELECT 1")
        for _ in range(3):
            assert cursor.execute(UNBOUNDED_QUERY).fetchone() == (0,)
    transactional.commit()
    assert execute_sql(transactional, "FROM t") == [(1,)]


def test_result_above_the_spool_limit_raises_when_read(start_server):
    server = start_server(ServerLimits(max_spooled_bytes=1000))
    with connect_adbc(server.uri) as connection, connection.cursor() as cursor:
        reader = cursor.execute(UNBOUNDED_QUERY).fetch_record_batch()
        assert execute_sql(connection, "SELECT 1") == [(1,)]
        with pytest.raises(Exception, match="exceed the spool limit of 1,000 bytes"):
            reader.read_all()


def test_cancel_interrupts_a_statement(server, adbc_connection):
    def is_executing():
        return server.flight_sql.statements and any(lease.is_busy for lease in server.sessions.cache._leases.values())

    with adbc_connection.cursor() as cursor:
        cancel_thread = threading.Thread(target=lambda: (wait_until(is_executing), cursor.adbc_cancel()))
        cancel_thread.start()
        with pytest.raises(Error, match=r"(?i)cancel"):
            cursor.execute(f"CREATE TABLE t AS {BLOCKING_QUERY}")
        cancel_thread.join()
    assert execute_sql(adbc_connection, "FROM duckdb_tables()") == []


def test_expired_session_is_reported_once(server, transactional):
    execute_sql(transactional, "CREATE TEMP TABLE t AS SELECT 1")
    [session] = server.sessions.cache._leases.values()
    session.last_used_time -= ServerLimits().idle_timeout_seconds + 1
    server.sessions.cache.evict_expired_leases()
    with pytest.raises(Error, match="ended or expired"):
        execute_sql(transactional, "SELECT 1")
    transactional.rollback()
    with pytest.raises(Error, match="session expired"):
        execute_sql(transactional, "SELECT 1")
    assert execute_sql(transactional, "FROM duckdb_tables()") == []


def test_least_recently_used_sessions_and_statements_are_evicted(start_server):
    server = start_server(ServerLimits(max_sessions=2, max_prepared_statements=1))
    with connect_adbc(server.uri) as first, connect_adbc(server.uri) as second, connect_adbc(server.uri) as third:
        execute_sql(first, "CREATE TEMP TABLE t (a INTEGER)")
        assert execute_sql(second, "SELECT 1") == execute_sql(third, "SELECT 1")
        with pytest.raises(Error, match="session expired"):
            execute_sql(first, "FROM t")
        assert len(server.sessions.cache) == 2
        # The second session had no state, so its eviction raises no error.
        with second.cursor() as older_cursor, third.cursor() as newer_cursor:
            older_cursor.execute("SELECT 1")
            newer_cursor.execute("SELECT 2")
            with pytest.raises(Error, match="prepare it again"):
                older_cursor.execute("SELECT 1")


def test_columns_have_their_type_names_and_nullability(adbc_connection):
    execute_sql(adbc_connection, "CREATE TABLE t (id INT PRIMARY KEY, price DECIMAL(9, 2) NOT NULL, tags UUID[])")
    execute_sql(adbc_connection, "CREATE VIEW v AS SELECT price FROM (SELECT 1) LEFT JOIN t ON false")
    [catalog] = adbc_connection.adbc_get_objects(catalog_filter="memory").read_all().to_pylist()
    [schema] = catalog["catalog_db_schemas"]
    columns = [column for table in schema["db_schema_tables"] for column in table["table_columns"]]
    assert [column["xdbc_type_name"] for column in columns] == ["INTEGER", "DECIMAL(9,2)", "UUID[]", "DECIMAL(9,2)"]
    assert adbc_connection.adbc_get_table_schema("v").field("price").nullable
    assert [field.nullable for field in adbc_connection.adbc_get_table_schema("t")] == [False, False, True]


def test_adbc_is_told_of_transactions(adbc_connection, monkeypatch):
    """ADBC has no call that returns this entry, so the test takes the user agent of one that it can make."""
    tables = []

    def record_all_entries(codes, *arguments):
        tables.append(build_sql_info([563], *arguments))
        return build_sql_info(codes, *arguments)

    monkeypatch.setattr(flight_sql, "build_sql_info", record_all_entries)
    adbc_connection.adbc_get_info()
    assert tables[0]["value"].to_pylist() == [True]


def test_statements_run_without_the_private_binder_of_duckdb(adbc_connection, monkeypatch):
    monkeypatch.setitem(sys.modules, "duckdb._seam", None)
    execute_sql(adbc_connection, "CREATE TABLE t AS SELECT range AS a FROM range(5)")
    assert execute_sql(adbc_connection, "SELECT a FROM t WHERE a > ?", [3]) == [(4,)]
