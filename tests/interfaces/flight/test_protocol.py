"""The parts of Flight SQL that ADBC does not use."""

import pyarrow as pa
import pytest
from pyarrow import flight

from tests.interfaces.flight.clients import TOKEN, UNBOUNDED_QUERY, wait_until
from tests.interfaces.flight.protocol import encode_fields, fetch_result, pack_message, run_action, send_command


def test_primary_and_foreign_key_metadata(client):
    client.execute_sql("CREATE TABLE p (a INT, b INT, PRIMARY KEY (b, a)); CREATE TABLE other (z INT PRIMARY KEY)")
    client.execute_sql("CREATE TABLE c (x INT, y INT, FOREIGN KEY (x, y) REFERENCES p (b, a))")
    primary_keys = fetch_result(client, "CommandGetPrimaryKeys", (3, "p"))
    assert primary_keys["column_name"].to_pylist() == ["b", "a"]
    assert primary_keys["key_sequence"].to_pylist() == [1, 2]
    assert [field.nullable for field in primary_keys.schema] == [True, True, False, False, True, False]
    assert len(fetch_result(client, "CommandGetPrimaryKeys", (1, ""), (3, "p"))) == 0  # '' is not a wildcard catalog
    foreign_keys = fetch_result(client, "CommandGetImportedKeys", (2, "main"), (3, "c"))
    rows = foreign_keys.select(["pk_table_name", "pk_column_name", "fk_table_name", "fk_column_name"]).to_pylist()
    assert [tuple(row.values()) for row in rows] == [("p", "b", "c", "x"), ("p", "a", "c", "y")]
    assert fetch_result(client, "CommandGetExportedKeys", (3, "p")) == foreign_keys
    assert fetch_result(client, "CommandGetCrossReference", (3, "p"), (6, "c")) == foreign_keys
    assert len(fetch_result(client, "CommandGetCrossReference", (3, "other"), (6, "c"))) == 0


def test_sql_info_returns_the_requested_entries(client):
    entries = fetch_result(client, "CommandGetSqlInfo", (1, bytes([3, 8, 101])))
    assert entries.to_pydict() == {"info_name": [3, 8, 101], "value": [False, 1, 1_800_000]}


def test_xdbc_type_info_describes_duckdb_types(client):
    table = fetch_result(client, "CommandGetXdbcTypeInfo")
    assert table == table.sort_by([("data_type", "ascending"), ("type_name", "ascending")])
    assert [index for index, field in enumerate(table.schema) if not field.nullable] == [0, 1, 6, 7, 8, 10, 15]
    assert table.num_columns == 19
    for row in table.to_pylist():
        literal = f"{row['literal_prefix']}epoch{row['literal_suffix']}" if row["data_type"] in (12, 91, 93) else "NULL"
        name = row["type_name"]
        assert client.execute_sql(f"SELECT typeof({literal}::{name})")[0][0].startswith(name)
    timestamps = fetch_result(client, "CommandGetXdbcTypeInfo", (1, 93))
    assert timestamps["type_name"].to_pylist() == ["TIMESTAMP", "TIMESTAMP WITH TIME ZONE"]
    assert (timestamps["sql_data_type"].to_pylist(), timestamps["datetime_subcode"].to_pylist()) == ([9, 9], [3, 5])
    assert len(fetch_result(client, "CommandGetXdbcTypeInfo", (1, 2**64 - 6))) == 2  # TINYINT is -6


def test_cancel_flight_info_stops_a_streaming_result(server, client):
    info = send_command(client, "CommandStatementQuery", (1, UNBOUNDED_QUERY))
    reader = client.call_method("do_get", info.endpoints[0].ticket)
    reader.read_chunk()
    with pytest.raises(flight.FlightServerError, match="already being fetched"):
        client.call_method("do_get", info.endpoints[0].ticket)
    status_cancelled = b"\x08\x01"
    for _ in range(2):  # the action is idempotent
        assert run_action(client, "CancelFlightInfo", encode_fields((1, info.serialize()))) == [status_cancelled]
    with pytest.raises(flight.FlightServerError, match="was cancelled"):
        reader.read_all()
    assert len(server.results) == 0


@pytest.fixture
def transaction_id(client):
    [response] = run_action(client, "BeginTransaction", pack_message("ActionBeginTransactionRequest"))
    transaction_id = response[response.index(b"transaction-") :]
    assert response == pack_message("ActionBeginTransactionResult", encode_fields((1, transaction_id)))
    return transaction_id


def test_interrupted_upload_rolls_back_its_transaction_immediately(server, client, transaction_id):
    send_command(client, "CommandStatementQuery", (1, "CREATE TABLE t AS SELECT 1 AS a"), (2, transaction_id))
    create_or_append = b"\x08\x01\x10\x02"
    ingest = pack_message("CommandStatementIngest", encode_fields((1, create_or_append), (2, "t"), (6, transaction_id)))
    descriptor = flight.FlightDescriptor.for_command(ingest)
    table = pa.table({"a": [2]})
    writer, metadata_reader = client.call_method("do_put", descriptor, table.schema, timeout_seconds=1)
    writer.write_table(table)
    metadata_reader.read()  # blocks until the call times out
    wait_until(lambda: not server._auth._calls)
    client.execute_sql("CREATE TABLE t AS SELECT 3")  # would conflict with the transaction if it were still open
    with pytest.raises(flight.FlightServerError, match="was rolled back"):
        send_command(client, "CommandStatementQuery", (1, "FROM t"), (2, transaction_id))


def test_transaction_works_without_a_session_key(server, client, transaction_id):
    send_command(client, "CommandStatementQuery", (1, "CREATE TABLE t AS SELECT 1"), (2, transaction_id))
    assert client.execute_sql("FROM duckdb_tables()") == []
    commit_request = encode_fields((1, transaction_id)) + b"\x10\x01"
    run_action(client, "EndTransaction", pack_message("ActionEndTransactionRequest", commit_request))
    assert client.execute_sql("FROM t") == [(1,)]
    assert len(server.sessions.cache) == 0
    with pytest.raises(flight.FlightServerError, match="ended or expired"):
        send_command(client, "CommandStatementQuery", (1, "DROP TABLE t"), (2, transaction_id))


def test_cookie_identifies_a_session(client):
    session_key = client.flight_client.authenticate_basic_token("", TOKEN)[1].removeprefix(b"Bearer ")
    client.headers.append((b"cookie", b"other=1; arrow_flight_session_id=" + session_key))
    client.execute_sql("CREATE TEMP TABLE t AS SELECT 1")
    assert client.execute_sql("FROM t") == [(1,)]


def test_unsupported_and_malformed_requests_are_rejected(client):
    with pytest.raises(pa.ArrowNotImplementedError, match="CommandStatementSubstraitPlan"):
        send_command(client, "CommandStatementSubstraitPlan")
    for action in "BeginSavepoint", "CancelQuery":
        with pytest.raises(pa.ArrowNotImplementedError, match=action):
            run_action(client, action, b"")
    malformed_command = pack_message("CommandStatementQuery", b"\xff")
    with pytest.raises(flight.FlightServerError, match="parsing"):
        client.call_method("get_flight_info", flight.FlightDescriptor.for_command(malformed_command))
    assert "CancelFlightInfo" in [action.type for action in client.call_method("list_actions")]
