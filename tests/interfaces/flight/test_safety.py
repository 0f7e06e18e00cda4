"""Authentication, the file sandbox, the statement denylist and read-only mode."""

import duckdb
import pyarrow as pa
import pytest
from pyarrow import flight

from tests.interfaces.flight.clients import DATASET_QUERY, TOKEN, PlainClient, connect_adbc, execute_sql
from tests.interfaces.flight.protocol import run_action, set_session_options

python_table = pa.table({"a": [1]})


@pytest.mark.parametrize("header", [None, "Bearer wrong", f"Bearer {TOKEN}x", "Bearer a.b", "Basic !", TOKEN])
def test_every_call_requires_the_token(client, header):
    client.headers = [(b"authorization", header.encode())] if header else []
    descriptor = flight.FlightDescriptor.for_path("t")
    for send_request in (
        lambda: client.execute_sql("SELECT 1"),
        lambda: client.upload_table(python_table, "t"),
        lambda: client.open_exchange("predict", "m")[1].read_all(),
        lambda: client.call_method("get_flight_info", descriptor),
        lambda: client.call_method("get_schema", descriptor),
        lambda: list(client.call_method("list_flights")),
        lambda: client.call_method("list_actions"),
        lambda: client.open_exchange("predict_proba", "m")[1].read_all(),
        lambda: client.open_exchange("predict_explain", "m")[1].read_all(),
        lambda: run_action(client, "BeginTransaction", b""),
        lambda: run_action(client, "GetSessionOptions", b""),
        lambda: set_session_options(client, schema="main"),
    ):
        with pytest.raises((flight.FlightUnauthenticatedError, OSError), match="token is missing or invalid"):
            send_request()


def test_file_access_is_limited_to_the_data_directory(start_server, tmp_path):
    data_directory = tmp_path / "data"
    private_file = tmp_path / "data-private.csv"
    data_directory.mkdir()
    private_file.write_text("a\n1\n")
    (data_directory / "link.csv").symlink_to(private_file)
    allowed_file = data_directory / "t.parquet"
    uri = start_server(data_directory=data_directory).uri
    no_directory_uri = start_server().uri
    with PlainClient(uri) as client, PlainClient(no_directory_uri) as no_directory_client:
        client.execute_sql(f"COPY ({DATASET_QUERY}) TO '{allowed_file}'")
        root_query = f"SELECT row_count FROM train_tree('{allowed_file}', 'y') WHERE depth = 0"
        assert client.execute_sql(root_query) == [(300,)]
        for denied_client, path in [
            (client, private_file),
            (client, f"{data_directory}/../{private_file.name}"),
            (client, data_directory / "link.csv"),
            (no_directory_client, allowed_file),
        ]:
            for query in (
                f"FROM read_text('{path}')",
                f"FROM train_tree('{path}', 'a')",
                f"FROM import_model('{path}')",
                f"COPY (SELECT 2) TO '{path}'",
            ):
                with pytest.raises(flight.FlightServerError, match="Permission"):
                    denied_client.execute_sql(query)
            with pytest.raises(flight.FlightServerError, match="Permission"):
                denied_client.predict_table(str(path), python_table)
    assert private_file.read_text() == "a\n1\n"


ERROR_BY_STATEMENT = {
    "SET enable_external_access = true": "locked",
    "SET threads = 1": "locked",
    "CALL enable_logging()": "locked",
    "SET /* for all */ GLOBAL TimeZone = 'Asia/Tokyo'": "other clients",
    "EXPLAIN ANALYZE SET GLOBAL TimeZone = 'Asia/Tokyo'": "explains only",
    "PREPARE p AS SELECT 1": "PREPARE statement",
    "LOAD json": "LOAD statement",
    "ATTACH ':memory:' AS other": "ATTACH statement",
    "PRAGMA disable_optimizer": "PRAGMA statement",
    "ALTER DATABASE memory SET ALIAS TO other": "other clients",
    "FROM python_table": "does not exist",
    "FROM python_arrow_scan()": "requires a Python Arrow source",
    "CREATE MACRO struct_extract(a, b) AS 'wrong'": "CREATE TEMP",
    "SELECT 'é'; create or replace\n-- temp\nFUNCTION main.cast_to_type(a, b) AS 1": "CREATE TEMP",
    "CREATE TYPE json AS INTEGER": "CREATE TEMP",
    "SELECT __tree_open_job(1, 'f', {'threads': 1})": "internal",
    'SELECT system.main."__TREE_export_text"(1)': "internal",
    "SELECT `__tree_export_text`(1)": "internal",
    "SELECT 1 AS `'`, (1).__tree_export_text() AS `'`": "internal",
    "FROM __tree_query_scopes": "internal",
    "FROM query('SELECT 1')": "as a string",
    "FROM `query` /* */ ('SELECT 1')": "as a string",
    "FROM json_execute_serialized_sql(json_serialize_sql('SELECT 1'))": "as a string",
}


def test_settings_extensions_python_objects_and_internals_are_inaccessible(client, jdbc):
    for statement, message in ERROR_BY_STATEMENT.items():
        with pytest.raises(flight.FlightServerError, match=message):
            client.execute_sql(statement)
        with pytest.raises(flight.FlightServerError, match=message):
            jdbc.execute_statement(statement)


def test_session_options_reach_no_other_setting_or_client(client):
    invalid_name = 1
    invalid_value = 2
    state_query = "SELECT name, value FROM duckdb_settings() UNION ALL SELECT table_name, '' FROM duckdb_tables()"
    initial_state = client.execute_sql(state_query)
    assert set_session_options(client, TimeZone="Asia/Tokyo") == {}  # in the session whose key the response issues
    assert client.execute_sql(state_query) == initial_state
    client.start_session()
    settings = {"enable_external_access": "true", "threads": "1", "GLOBAL TimeZone": "UTC", "search_path": "temp"}
    assert set_session_options(client, **settings) == dict.fromkeys(settings, invalid_name)
    for value in (
        "main'; CREATE TABLE t (a INT); --",
        'main"; CREATE TABLE t (a INT); --',
        "system",
        "a\0b",
        b"\x10\x01",
    ):
        errors = set_session_options(client, catalog=value, schema=value, timezone=value)
        assert errors == dict.fromkeys(("catalog", "schema", "timezone"), invalid_value)
    assert client.execute_sql(state_query) == initial_state


def test_denylist_accepts_similar_ordinary_sql(client):
    client.execute_sql("CREATE TABLE type (function TEXT, query TEXT, macro TEXT); CREATE VIEW macro AS FROM type")
    client.execute_sql("CREATE TABLE IF NOT EXISTS function AS SELECT 1 AS type; CREATE INDEX type ON function (type)")
    client.execute_sql("CREATE VIEW v AS SELECT type FROM function; CREATE OR REPLACE TEMPORARY TYPE e AS ENUM ('a')")
    client.execute_sql("INSERT INTO type VALUES ('__tree', 'query(', 'CREATE MACRO m') -- __tree")
    assert client.execute_sql("SELECT query FROM macro;;") == [("query(",)]
    assert client.execute_sql("PIVOT type ON function USING count(*) GROUP BY query") == [("query(", 1)]
    assert client.execute_sql("EXPLAIN ANALYZE FROM type")


def test_client_cannot_shadow_functions_for_other_clients(server, client, adbc_connection):
    client.execute_sql(f"CREATE TABLE t AS {DATASET_QUERY}; CREATE TABLE m AS FROM train_tree('t', 'y')")
    error_count_query = "SELECT count(*) FROM t WHERE predict('m', t) IS DISTINCT FROM y"
    execute_sql(adbc_connection, "CREATE OR REPLACE TEMP MACRO predict(a, b) AS NULL")
    client.execute_sql("CREATE TEMP MACRO struct_extract(a, b) AS NULL; DROP MACRO predict")
    client.execute_sql("CREATE SCHEMA system; CREATE SCHEMA temp")
    assert execute_sql(adbc_connection, error_count_query) == [(300,)]
    with connect_adbc(server.uri) as other:
        assert client.execute_sql(error_count_query) == execute_sql(other, error_count_query) == [(0,)]


def test_read_only_server_writes_no_tables_or_files(start_server, tmp_path):
    path = str(tmp_path / "shop.duckdb")
    data_directory = tmp_path / "data"
    data_directory.mkdir()
    with duckdb.connect(path) as connection:
        connection.execute(f"CREATE TABLE t AS {DATASET_QUERY}")
    with PlainClient(start_server(path=path, data_directory=data_directory, read_only=True).uri) as client:
        for statement in (
            "DELETE FROM t",
            "CREATE TABLE m AS FROM train_tree('t', 'y')",
            f"COPY t TO '{data_directory}/t.csv'",
            f"WITH written AS (COPY t TO '{data_directory}/t.csv') SELECT 1",
            f"EXPORT DATABASE '{data_directory}'",
        ):
            with pytest.raises(flight.FlightServerError, match="read-only"):
                client.execute_sql(statement)
        with pytest.raises(flight.FlightServerError, match="read-only"):
            client.upload_table(python_table, "u")
        client.start_session()
        client.execute_sql("CREATE TEMP TABLE m AS FROM train_tree('t', 'y')")
        table = client.fetch_table("FROM t")
        assert client.predict_table("m", table)["prediction"] == table["y"]
    assert list(data_directory.iterdir()) == []
