"""Connections, process isolation, measurement of time and memory, and the cells of comparisons."""

import gc
import multiprocessing
import os
import threading
import time
import tomllib
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import duckdb
import psutil

from benchmarks.recording import ROOT_DIRECTORY, SCALE, record_comparison
from benchmarks.recording import THREAD_COUNT as THREAD_COUNT
from benchmarks.recording import print_table as print_table

BUDGET_SECONDS = 2.0
ACCURACY = "accuracy, %"
DECIMAL_COUNT_BY_METRIC = {ACCURACY: 2, "AUC": 3, "CPU seconds": 2, "bytes per value": 1}


class Result(NamedTuple):
    seconds: float
    score: float | None = None


def scale_count(count, min_count=1):
    """Return `count` at full scale, and otherwise a fraction of it, down to `min_count`."""
    return max(round(count * SCALE), min(count, min_count))


def find_checkouts():
    """Return the directory of this version, and of the one in DUCKDB_TREE_BASELINE if that is set, by column title."""
    checkouts = {"this version": ROOT_DIRECTORY}
    if baseline := os.environ.get("DUCKDB_TREE_BASELINE"):
        if not Path(baseline, "duckdb_tree/udfs").exists():  # the installed version's macros would be imported
            raise FileNotFoundError(f"DUCKDB_TREE_BASELINE needs a link: ln -s ../udfs {baseline}/duckdb_tree/udfs")
        project = tomllib.loads(Path(baseline, "pyproject.toml").read_text("utf-8"))["project"]
        checkouts[project.get("version", "baseline")] = Path(baseline).resolve()
    return checkouts


def run_in_subprocess(function, *arguments, **keywords):
    """Call `function` in a new process, so that its memory use is measured in isolation."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *arguments, **keywords).result()


def open_connection(table=None, **config):
    """Connect, and create `train` and `test` from a BenchmarkTable if there is one."""
    import duckdb_tree

    connection = duckdb.connect(config=config)
    duckdb_tree.register(connection)
    connection.execute("SET enable_progress_bar = false")
    if table:
        table.create_tables(connection)
    return connection


def open_udf_connection():
    """Connect with Python UDFs instead of the native functions. This must precede the import of duckdb_tree."""
    connection = duckdb.connect()
    import duckdb_tree

    duckdb_tree.register(connection)
    connection.execute("SET enable_progress_bar = false")
    assert not connection.sql("FROM duckdb_extensions() WHERE extension_name = 'duckdb_tree'").fetchall()
    return connection


def copy_tables(source, destination, names=("train", "test")):
    for name in names:
        destination.execute(f"DROP TABLE IF EXISTS {name}")
        destination.from_arrow(source.table(name).to_arrow_table()).create(name)


def measure_min_time(function, budget_seconds=BUDGET_SECONDS, max_runs=100):
    """Return the minimum seconds over the calls that start within `budget_seconds`, and the last result."""
    durations = []
    while not durations or (sum(durations) < budget_seconds * SCALE and len(durations) < max_runs):
        result = None
        if durations and durations[-1] > 0.2:  # a booster's working memory can be gigabytes
            gc.collect()
        start = time.perf_counter()
        result = function()
        durations.append(time.perf_counter() - start)
    return min(durations), result


def measure_warm_time(function, budget_seconds=BUDGET_SECONDS):
    """Return the minimum seconds of at least two calls, since the first may load or compile kernels."""
    first_seconds, _ = measure_min_time(function, max_runs=1)
    return min(first_seconds, measure_min_time(function, budget_seconds)[0]) if SCALE == 1 else first_seconds


def get_private_memory():
    """Return the resident bytes without file-backed pages, which the operating system can reclaim."""
    memory = psutil.Process().memory_info()
    return memory.rss - getattr(memory, "shared", 0)


def measure_peak_memory(function):
    """Return the peak increase of this process's private bytes during `function`, its seconds, and its result."""
    initial_bytes = peak_bytes = get_private_memory()
    stop_event = threading.Event()

    def poll_memory():
        nonlocal peak_bytes
        while not stop_event.wait(0.002):
            peak_bytes = max(peak_bytes, get_private_memory())

    polling_thread = threading.Thread(target=poll_memory)
    polling_thread.start()
    start = time.perf_counter()
    try:
        result = function()
        seconds = time.perf_counter() - start
    finally:
        stop_event.set()
        polling_thread.join()
    return max(peak_bytes, get_private_memory()) - initial_bytes, seconds, result


def format_duration(seconds):
    value, unit = (seconds, "s") if abs(seconds) >= 0.9995 else (seconds * 1000, "ms")
    return f"{float(f'{value:.3g}'):g} {unit}"


def format_megabytes(byte_count):
    return f"{byte_count / 1e6:,.0f} MB"


def format_ratio(ratio):
    if ratio < 1:
        return f"{ratio:.2f}×"
    return f"{ratio:.1f}×" if ratio < 100 else f"{ratio:,.0f}×"


def format_value(metric, value):
    if metric == "time":
        return format_duration(value)
    decimal_count = DECIMAL_COUNT_BY_METRIC.get(metric, 4)
    return f"{value:,.{decimal_count}f}"


def format_result(result, metric=None):
    """Format the time, and the score in brackets. `result` is None for a library that was skipped."""
    if result is None:
        return ""
    return format_duration(result.seconds) + (f" ({format_value(metric, result.score)})" if metric else "")


def compare_results(job, result, result_by_peer, metric=None):
    """Record the comparisons, and return the cells for us, each peer, and the fastest peer's time over ours.

    `job` has the form "group: case". The manual's summary has a row for each group.
    """
    peers = {peer: peer_result for peer, peer_result in result_by_peer.items() if peer_result}
    record_comparison(job, "time", result.seconds, {peer: seconds for peer, (seconds, _) in peers.items()})
    if metric:
        record_comparison(job, metric, result.score, {peer: score for peer, (_, score) in peers.items()})
    ratio = min(seconds for seconds, _ in peers.values()) / result.seconds
    return *(format_result(item, metric) for item in (result, *result_by_peer.values())), f"**{format_ratio(ratio)}**"
