"""Queries, uploads and listings through pyarrow.flight."""

import contextlib
import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest
from pyarrow import flight

from duckdb_tree.interfaces.flight.limits import ServerLimits
from duckdb_tree.interfaces.sql import jobs
from tests.interfaces.flight.clients import (
    BLOCKING_QUERY,
    DATASET_QUERY,
    TOKEN,
    UNBOUNDED_QUERY,
    PlainClient,
    wait_until,
)


def test_result_types_and_values_match_duckdb(client, connection):
    query = 'SELECT * EXCLUDE ("union") FROM test_all_types()'
    actual = client.fetch_table(query)
    expected = connection.sql(query).to_arrow_table()
    assert actual.schema == expected.schema
    assert [*map(str, actual.columns)] == [*map(str, expected.columns)]  # as text, because NaN != NaN
    assert client.fetch_table("SELECT 1 AS a WHERE false").schema == pa.schema({"a": pa.int32()})


def test_results_stream_in_messages_below_the_grpc_limit(server, client):
    reader = client.open_stream(f"SELECT repeat('x', 20) || range, 'a'::ENUM('a', 'b') {UNBOUNDED_QUERY}")
    for _ in range(5):
        batch = reader.read_chunk().data
        assert 0 < batch.nbytes < 4 * 2**20
        assert batch[1][0].as_py() == "a"
    reader.cancel()
    wait_until(lambda: not server.results)


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("FROM train_tree('t', 'yy')", "train_tree: the source has no column 'yy'"),
        ("SELECT if(range = 3000000, error('late'), 0) FROM range(4000000)", "late"),
        ("SELECT error(repeat('é', 100000))", "ééé"),
        ("SELEC 1", "syntax error"),
        ("-- nothing", "empty"),
        (b"\xff", "utf-8"),
        ("BEGIN; DROP TABLE t", "left a transaction open"),
    ],
)
def test_errors_have_a_message_and_no_traceback(client, query, message):
    client.execute_sql(f"CREATE TABLE t AS {DATASET_QUERY}")
    with pytest.raises(flight.FlightServerError, match=message) as error_info:
        client.fetch_table(query)
    assert "Traceback" not in str(error_info.value)
    assert "Python exception" not in str(error_info.value)
    assert client.execute_sql("SELECT count(*) FROM t") == [(300,)]


def test_calls_share_state_only_within_a_session(client):
    assert client.execute_sql("CREATE TEMP TABLE t AS SELECT 1; FROM t") == [(1,)]
    assert client.execute_sql("FROM duckdb_tables()") == []
    client.execute_sql("CREATE TABLE stored AS PIVOT (SELECT 1 AS a) ON a; DROP TABLE stored")
    assert client.execute_sql("FROM duckdb_types() WHERE NOT internal") == []
    client.start_session()
    client.execute_sql("CREATE TEMP TABLE t AS SELECT 2")
    assert client.execute_sql("FROM t") == [(2,)]


def test_uploads_create_and_then_append_by_name(client):
    client.upload_table(pa.table({"a": [1], "b": ["x"]}), "rows.csv")
    client.upload_table(pa.table({"B": ["y"], "a": [2]}), "Rows.csv")
    client.upload_table(pa.table({"a": [3]})[:0], "main", "empty")
    assert client.execute_sql('FROM "rows.csv"') == [(1, "x"), (2, "y")]
    assert client.execute_sql("FROM empty") == []


def test_table_names_ignore_only_ascii_case(client):
    for value, name in enumerate(["été", "Été", "éTé"]):
        client.upload_table(pa.table({"a": [value]}), name)
    assert (client.execute_sql("FROM été"), client.execute_sql("FROM Été")) == ([(0,), (2,)], [(1,)])


def test_upload_is_atomic(client):
    client.upload_table(pa.table({"a": [1]}), "t")
    with pytest.raises(flight.FlightServerError, match="three"):
        client.upload_table(pa.table({"a": pa.chunked_array([["2"] * 200_000, ["three"]])}), "t")
    with pytest.raises(flight.FlightServerError, match=r"table path .* is invalid"):
        client.upload_table(pa.table({"a": [1]}), "a", "b", "c", "d")
    invalid_dictionary = pa.DictionaryArray.from_arrays([0, 9], ["5"], safe=False)
    with pytest.raises(flight.FlightServerError, match="out of bounds"):
        client.upload_table(pa.table({"a": invalid_dictionary}), "t")
    assert client.execute_sql("FROM t") == [(1,)]
    assert client.execute_sql("SHOW TABLES") == [("__tree_query_scopes",), ("t",)]


def test_concurrent_uploads_to_a_new_table_all_succeed(client):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda value: client.upload_table(pa.table({"a": [value] * 10_000}), "t"), range(8)))
    assert client.execute_sql("SELECT count(*), count(DISTINCT a) FROM t") == [(80_000, 8)]


def test_client_killed_during_upload_blocks_no_call_and_writes_nothing(server, client):
    script = f"""
import pyarrow as pa, pyarrow.flight as flight
client, table = flight.connect("{server.uri}"), pa.table({{"a": range(100_000)}})
options = flight.FlightCallOptions(headers=[(b"authorization", b"Bearer {TOKEN}")])
uploads = [client.do_put(flight.FlightDescriptor.for_path(name), table.schema, options) for name in "tuvwxyz"]
for writer, _ in uploads:
    writer.write_table(table)
print(flush=True)
input()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        wait_until(lambda: len(server._auth._calls) == 7)
        client.upload_table(pa.table({"a": [-1]}), "t")
        process.kill()
        process.wait()
    wait_until(lambda: not server._auth._calls)
    assert client.execute_sql("FROM t") == [(-1,)]
    assert client.execute_sql("SELECT table_name FROM duckdb_tables()") == [("t",)]


def test_client_timeout_during_training_leaks_no_job_or_table(server, client):
    source_query = f"SELECT range AS x, range % 2 AS y {UNBOUNDED_QUERY} WHERE hash(range) % 1000 = 0"
    client.execute_sql(f"CREATE VIEW t AS {source_query}")
    with pytest.raises(flight.FlightTimedOutError):
        client.fetch_table("CREATE TABLE model AS FROM train_tree('t', 'y')", timeout_seconds=0.5)
    wait_until(lambda: not server._auth._calls, timeout_seconds=170)
    gc.collect()
    assert not jobs._jobs
    assert client.execute_sql("FROM duckdb_tables()") == []


def test_list_flights_returns_tables_and_views(client):
    client.execute_sql('CREATE TABLE "a b" AS SELECT 1 AS x; CREATE SCHEMA s; CREATE VIEW s.v AS SELECT 2 AS y')
    infos = list(client.call_method("list_flights"))
    assert [(info.descriptor.path, info.schema.names) for info in infos] == [([b"a b"], ["x"]), ([b"s", b"v"], ["y"])]
    for expected, info in enumerate(infos, start=1):
        assert client.call_method("get_flight_info", info.descriptor) == info
        assert client.call_method("get_schema", info.descriptor).schema == info.schema
        assert client.call_method("do_get", info.endpoints[0].ticket).read_all()[0].to_pylist() == [expected]
    assert len(list(client.call_method("list_flights", b"a%"))) == 1
    descriptor = flight.FlightDescriptor.for_command(f"SELECT ({BLOCKING_QUERY}) AS h")
    assert client.call_method("get_schema", descriptor).schema.names == ["h"]


def test_unfetched_results_are_bounded_and_expire(start_server):
    server = start_server(ServerLimits(max_results=2, idle_timeout_seconds=1))
    descriptor = flight.FlightDescriptor.for_command(UNBOUNDED_QUERY)
    with PlainClient(server.uri) as client:
        infos = [client.call_method("get_flight_info", descriptor) for _ in range(3)]
        assert len(server.results) <= 2
        with pytest.raises(flight.FlightServerError, match="expired"):
            client.call_method("do_get", infos[0].endpoints[0].ticket)
        wait_until(lambda: not server.results)


def test_concurrent_calls_are_bounded(start_server):
    with PlainClient(start_server(ServerLimits(max_calls=1)).uri) as client:
        reader = client.open_stream(UNBOUNDED_QUERY)
        with pytest.raises(flight.FlightUnavailableError, match="try again later"):
            client.execute_sql("SELECT 1")
        reader.cancel()

        def is_available():
            with contextlib.suppress(flight.FlightUnavailableError):
                return client.execute_sql("SELECT 1")

        wait_until(is_available)


def test_concurrent_results_match_sequential_results(server, client):
    client.execute_sql(f"CREATE TABLE t AS {DATASET_QUERY}")

    def train_and_predict(index):
        model = f"m{index}"
        training_call = f"train_tree('t', 'y', max_depth := {1 + index % 2})"
        with PlainClient(server.uri) as local_client:
            local_client.execute_sql(f"CREATE OR REPLACE TABLE {model} AS FROM {training_call}")
            node_table = local_client.fetch_table(f"FROM {model}")
            return node_table, local_client.predict_table(model, local_client.fetch_table("FROM t"))

    expected = [train_and_predict(0), train_and_predict(1)]
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(train_and_predict, range(16))) == expected * 8
