"""`duckdb-tree serve` as a process, and its documentation."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import duckdb
import pyarrow as pa
import pytest
import trustme
from pyarrow import flight

from duckdb_tree.errors import TreeError
from duckdb_tree.interfaces.cli.main import main
from duckdb_tree.interfaces.flight.limits import ServerLimits
from duckdb_tree.interfaces.flight.process import build_base_uri
from tests.interfaces.flight.clients import (
    BLOCKING_QUERY,
    DATASET_QUERY,
    TOKEN,
    UNBOUNDED_QUERY,
    PlainClient,
    connect_adbc,
    execute_sql,
)

DOCS_DIRECTORY = Path(__file__).parents[3] / "docs"


@contextlib.contextmanager
def spawn_server(directory, *flags, token=TOKEN):
    command = [sys.executable, "-m", "duckdb_tree", "serve", "--port", "0", *flags]
    environment = os.environ | {"DUCKDB_TREE_TOKEN": token, "TMPDIR": str(directory)}
    with subprocess.Popen(command, cwd=directory, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            process.token = token or process.stdout.readline().removeprefix("Token: ").strip()
            process.uri = process.stdout.readline().removeprefix("Listening on ").strip()
            yield process
        finally:
            process.kill()


def test_acknowledged_writes_survive_sigkill(tmp_path):
    with (
        spawn_server(tmp_path, "--db", "shop.duckdb", token="") as process,
        PlainClient(process.uri, process.token) as client,
    ):
        assert process.uri.startswith("grpc://127.0.0.1:")
        assert len(process.token) > 40
        client.upload_table(pa.table({"a": [1]}), "t")
        for insert in "INSERT INTO t VALUES (2)", "WITH added AS (INSERT INTO t VALUES (3) RETURNING a) FROM added":
            client.call_method("get_flight_info", flight.FlightDescriptor.for_command(insert))  # never fetched
        connection = connect_adbc(process.uri, autocommit=False, token=process.token)
        execute_sql(connection, "INSERT INTO t VALUES (4)")
        connection.commit()
        execute_sql(connection, "INSERT INTO t VALUES (5)")
        process.kill()
        connection.close()
    with duckdb.connect(tmp_path / "shop.duckdb") as reopened:
        assert reopened.execute("FROM t").fetchall() == [(1,), (2,), (3,), (4,)]


def test_sigterm_shuts_down_cleanly_with_open_calls(tmp_path):
    with (
        spawn_server(tmp_path, "--db", "shop.duckdb") as process,
        PlainClient(process.uri) as client,
        ThreadPoolExecutor() as pool,
    ):
        table = pa.table({"a": [2]})
        client.upload_table(pa.table({"a": [1]}), "t")
        running_query = pool.submit(client.execute_sql, f"CREATE TABLE slow AS {BLOCKING_QUERY}")
        unread_stream = client.open_stream(UNBOUNDED_QUERY)
        idle_writer, _ = client.call_method("do_put", flight.FlightDescriptor.for_path("t"), table.schema)
        idle_writer.write_table(table)
        client.execute_sql("SELECT 1")
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 0
        for finish_call in running_query.result, unread_stream.read_all, idle_writer.close:
            with pytest.raises(flight.FlightError):
                finish_call()
    assert [file.name for file in tmp_path.iterdir()] == ["shop.duckdb"]  # no write-ahead log or temporary directory
    with duckdb.connect(tmp_path / "shop.duckdb") as reopened:
        assert reopened.execute("FROM t").fetchall() == [(1,)]


def test_tls_relative_paths_and_errors_without_tracebacks(tmp_path):
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    certificate.private_key_pem.write_to_path(tmp_path / "key.pem")
    (tmp_path / "data").mkdir()
    with spawn_server(tmp_path, "--tls-cert", "cert.pem", "--tls-key", "key.pem", "--data-dir", "data") as process:
        with PlainClient(process.uri, tls_root_certs=authority.cert_pem.bytes()) as client:
            assert client.execute_sql("COPY (SELECT 7 AS a) TO 'seven.csv'; FROM 'seven.csv'") == [(7,)]
            descriptor = flight.FlightDescriptor.for_path("missing")
            for send_request, message in [
                (lambda: client.call_method("get_schema", descriptor), "missing does not exist"),
                (lambda: list(client.call_method("do_action", ("Unknown", b""))), "no action 'Unknown'"),
            ]:
                with pytest.raises(pa.ArrowException, match=message) as error_info:
                    send_request()
                assert not re.search(r"Traceback|\.py", str(error_info.value))
        with PlainClient(process.uri.replace("+tls", "")) as client, pytest.raises(flight.FlightUnavailableError):
            client.execute_sql("SELECT 1")
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0
    assert (tmp_path / "data/seven.csv").exists()


def test_port_in_use_is_reported(server):
    command = [sys.executable, "-m", "duckdb_tree", "serve", "--port", str(server.port)]
    process = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert process.returncode == 1
    assert "choose another port" in process.stderr


def test_non_loopback_host_requires_tls_or_insecure():
    assert build_base_uri("::1", has_tls=False, insecure=False) == "grpc://[::1]"
    assert build_base_uri("localhost", has_tls=False, insecure=False) == "grpc://localhost"
    assert build_base_uri("0.0.0.0", has_tls=True, insecure=False) == "grpc+tls://0.0.0.0"
    assert build_base_uri("0.0.0.0", has_tls=False, insecure=True) == "grpc://0.0.0.0"
    for host in "0.0.0.0", "::", "", "localhost.example":
        with pytest.raises(TreeError, match="--insecure"):
            build_base_uri(host, has_tls=False, insecure=False)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tls-key key.pem", "pass both"),
        ("--tls-cert cert.pem --tls-key key.pem --data-dir .", "could read the TLS key"),
        ("--data-dir missing", "not a directory"),
        ("--port 70000", "serve: --port 70000 is out of range"),
        ("--read-only", "name a file with --db"),
    ],
)
def test_invalid_flags_are_rejected(flags, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["serve", "--port", "0", *flags.split()]) == 1
    assert message in capsys.readouterr().err


def test_documentation_examples_run(server, connection, monkeypatch):
    monkeypatch.setenv("DUCKDB_TREE_TOKEN", TOKEN)
    page = (DOCS_DIRECTORY / "flight.md").read_text("utf-8")
    customers = connection.sql(f"SELECT * RENAME (y AS churned) FROM ({DATASET_QUERY})").to_arrow_table()
    namespace = {"customers": customers}
    for block in re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE):
        exec(re.sub(r"grpc://[\w.:]+", server.uri, block), namespace)
    assert namespace["predictions"]["churns"] == customers["churned"]
    assert namespace["response"]["prediction"] == namespace["batch"]["churned"]


def test_documented_connection_ingests_a_chunk_above_the_default_message_size(server, monkeypatch):
    monkeypatch.setenv("DUCKDB_TREE_TOKEN", TOKEN)
    page = (DOCS_DIRECTORY / "flight.md").read_text("utf-8")
    block = re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE)[0]
    ids = range(3000)
    customers = pa.table({"id": ids, "photo": [bytes(8000)] * len(ids), "churned": [index > 999 for index in ids]})
    namespace = {"customers": customers}
    exec(re.sub(r"grpc://[\w.:]+", server.uri, block), namespace)
    assert len(namespace["predictions"]) == len(customers)


def test_documentation_states_the_server_limits():
    page = (DOCS_DIRECTORY / "limits.md").read_text("utf-8")
    limits = ServerLimits()
    for resource in "calls", "sessions", "prepared statements", "results":
        limit = getattr(limits, f"max_{resource.replace(' ', '_')}")
        assert re.search(rf"\| [\w ]*{resource} \| {limit:,} \|", page)
    assert f"{limits.idle_timeout_seconds // 60} minutes" in page
    assert f"{limits.max_spooled_bytes // 2**30} GiB" in page
