"""`duckdb-tree serve` on loopback, with its clients on the same cores."""

import contextlib
import multiprocessing
import os
import secrets
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait

import adbc_driver_flightsql.dbapi
import psutil
import pyarrow as pa
from pyarrow import flight

from benchmarks import harness, tables
from benchmarks.harness import (
    format_duration,
    format_ratio,
    measure_min_time,
    measure_warm_time,
    print_table,
    scale_count,
)

TOKEN = secrets.token_urlsafe()
CALL_OPTIONS = flight.FlightCallOptions(headers=[(b"authorization", f"Bearer {TOKEN}".encode())])
TRAIN_SQL = "CREATE OR REPLACE TABLE model AS FROM train_tree('train', 'y', max_depth := 10, min_leaf_rows := 20)"
FEATURE_COUNT = 20
SCORING_FUNCTIONS = "predict", "predict_proba", "predict_explain"
LATENCY_MODELS = {
    "tree": "train_tree('train', 'y')",
    "forest of 100 trees of depth 8": "train_forest('train', 'y', trees := 100, max_depth := 8)",
    "200 boosted trees": "train_boosted_trees('train', 'y', trees := 200)",
    "a tree for each of 100 groups": "train_tree('stores', 'y', group_by := 'store')",
    "NBTree": "train_nbtree('train', 'y')",
    "stream tree": "train_stream_tree('train', 'y')",
}


@contextlib.contextmanager
def run_server(*flags):
    """Yield the URI and the psutil.Process of a new server."""
    command = [sys.executable, "-m", "duckdb_tree", "serve", "--port", "0", *flags]
    environment = os.environ | {"DUCKDB_TREE_TOKEN": TOKEN}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[-1], psutil.Process(process.pid)
        finally:
            process.terminate()


class EchoServer(flight.FlightServerBase):
    def do_exchange(self, context, descriptor, reader, writer):
        writer.begin(reader.schema)
        for chunk in reader:
            writer.write_batch(chunk.data)


def serve_echo(port_queue):
    server = EchoServer("grpc://127.0.0.1:0")
    port_queue.put(server.port)
    server.wait()


@contextlib.contextmanager
def run_echo_server():
    context = multiprocessing.get_context("spawn")
    port_queue = context.Queue()
    process = context.Process(target=serve_echo, args=[port_queue])
    process.start()
    try:
        yield f"grpc://127.0.0.1:{port_queue.get()}"
    finally:
        process.kill()


def connect_adbc(uri):
    return adbc_driver_flightsql.dbapi.connect(uri, {"username": "benchmark", "password": TOKEN}, autocommit=True)


def fetch_table(client, query):
    return client.do_get(flight.Ticket(query), CALL_OPTIONS).read_all()


def open_exchange(client, model, schema, function="predict"):
    writer, reader = client.do_exchange(flight.FlightDescriptor.for_path(function, model), CALL_OPTIONS)
    writer.begin(schema)
    return writer, reader


def predict_rows(client, model, rows):
    """Run one whole exchange, writing on this thread and reading on another."""
    writer, reader = open_exchange(client, model, rows.schema)
    with writer, ThreadPoolExecutor(1) as executor:
        predictions = executor.submit(reader.read_all)
        writer.write_table(rows, max_chunksize=16_384)
        writer.done_writing()
        return predictions.result()


def measure_local_training(table):
    with harness.open_connection(table) as connection:
        return measure_warm_time(lambda: connection.execute(TRAIN_SQL))


def compare_training(uri, table):
    local_seconds = measure_local_training(table)
    with connect_adbc(uri) as connection, connection.cursor() as cursor, flight.connect(uri) as client:
        cursor.execute(f"CREATE TABLE train AS {table.train_sql}")
        timings = {
            "in process": local_seconds,
            "ADBC": measure_warm_time(lambda: cursor.execute(TRAIN_SQL).fetchall()),
            "`do_get`": measure_warm_time(lambda: fetch_table(client, TRAIN_SQL)),
        }
    rows = (
        (name, format_duration(seconds), format_ratio(seconds / local_seconds)) for name, seconds in timings.items()
    )
    print_table([f"training on {table.title}", "time", "over the first"], rows, "training")


def measure_latency(uri, rows, model="model", function="predict"):
    """Return the median seconds from sending one of `rows`, which are one-row batches, to receiving the response."""
    durations = []
    with flight.connect(uri) as client:
        writer, reader = open_exchange(client, model, rows[0].schema, function)
        with writer:
            for row in rows:
                start = time.perf_counter()
                writer.write_batch(row)
                reader.read_chunk()
                durations.append(time.perf_counter() - start)
    return statistics.median(durations)


def measure_throughput(uri):
    with flight.connect(uri) as client:
        rows = fetch_table(client, "SELECT * EXCLUDE (y) FROM train")
        query = "SELECT predict('model', t) AS prediction FROM train t"
        assert predict_rows(client, "model", rows) == fetch_table(client, query)
        seconds, _ = measure_min_time(lambda: predict_rows(client, "model", rows))
    cells = f"{len(rows):,} × {FEATURE_COUNT} doubles", format_duration(seconds), f"{len(rows) / seconds / 1e6:.1f}"
    print_table(["`do_exchange` with one tree", "time", "million rows per second"], [cells], "throughput")


def compare_exchange_latencies(row_count, round_trip_count):
    with run_server() as (uri, _), run_echo_server() as echo_uri, flight.connect(uri) as client:
        table = tables.generate_double_table(row_count, FEATURE_COUNT)
        fetch_table(client, f"CREATE TABLE train AS {table.train_sql}")
        fetch_table(client, "CREATE TABLE stores AS SELECT *, (rowid % 100)::INTEGER AS store FROM train")
        rows = fetch_table(client, f"SELECT * EXCLUDE (y) FROM stores LIMIT {round_trip_count}").to_batches(1)
        echo_latency = measure_latency(echo_uri, rows)
        table_rows = []
        for title, training_call in LATENCY_MODELS.items():
            fetch_table(client, f"CREATE OR REPLACE TABLE model AS FROM {training_call}")
            [node_count] = fetch_table(client, "SELECT count(*) FROM model")[0].to_pylist()
            latencies = [measure_latency(uri, rows, "model", function) for function in SCORING_FUNCTIONS]
            table_rows.append([title, f"{node_count:,}", *(format_duration(item - echo_latency) for item in latencies)])
    title = f"one row, above an echo's {format_duration(echo_latency)}"
    print_table([title, "nodes", *(f"`{name}`" for name in SCORING_FUNCTIONS)], table_rows, "latency")


def run_load_test(uri, server_process, row_count, client_count, seconds):
    """Each client repeats a session: it connects, uploads, trains, and predicts in SQL and through do_exchange."""
    with flight.connect(uri) as client:
        sample = fetch_table(client, f"FROM train LIMIT {row_count}")

    def run_session(client_index):
        source = f"rows_{client_index}"
        model = f"model_{client_index}"
        with connect_adbc(uri) as connection, connection.cursor() as cursor, flight.connect(uri) as client:
            cursor.adbc_ingest(source, sample, mode="replace")
            query = f"CREATE OR REPLACE TABLE {model} AS FROM train_tree('{source}', 'y', max_depth := ?)"
            cursor.execute(query, [4 + client_index % 4])
            sql_predictions = cursor.execute(f"SELECT predict('{model}', r) FROM {source} r").fetch_arrow_table()[0]
            node_table = fetch_table(client, f"FROM {model} ORDER BY node_id")
            return node_table, sql_predictions, predict_rows(client, model, sample)

    expected = [run_session(client_index) for client_index in range(client_count)]
    deadline = time.monotonic() + seconds

    def repeat_sessions(client_index):
        statuses = []
        while time.monotonic() < deadline:
            try:
                statuses.append("match" if run_session(client_index) == expected[client_index] else "mismatch")
            except (pa.ArrowException, adbc_driver_flightsql.dbapi.Error) as error:
                print(error, file=sys.stderr)
                statuses.append("error")
        return statuses

    with ThreadPoolExecutor(client_count) as executor:
        futures = [executor.submit(repeat_sessions, index) for index in range(client_count)]
        peak_megabytes = []
        for _ in range(4):
            resident_sizes = []
            for _ in range(50):
                wait(futures, timeout=seconds / 200)
                resident_sizes.append(server_process.memory_info().rss)
            peak_megabytes.append(f"{max(resident_sizes) / 1e6:,.0f}")
        statuses = [status for future in futures for status in future.result()]
    header = [f"sessions of {client_count} clients in {seconds} s", "errors", "wrong results"]
    cells = len(statuses), statuses.count("error"), statuses.count("mismatch"), "; ".join(peak_megabytes)
    print_table([*header, "server's peak MB in each quarter"], [cells], "load")


def main():
    compare_exchange_latencies(row_count=100_000, round_trip_count=scale_count(500, 20))
    with run_server() as (uri, server_process):
        compare_training(uri, tables.generate_double_table(2_000_000, FEATURE_COUNT))
        measure_throughput(uri)
        run_load_test(uri, server_process, row_count=20_000, client_count=scale_count(16, 2), seconds=scale_count(20))
