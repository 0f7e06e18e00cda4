"""Startup latency of a new process, with an empty kernel cache and then with a populated one."""

import json
import os
import subprocess
import sys
import tempfile
import time

from benchmarks.harness import find_checkouts, format_duration, format_ratio, print_table
from benchmarks.tables import generate_mixed_table

SCRIPT = """
import json, sys, time
timestamps = [time.perf_counter()]
import duckdb_tree
connection = duckdb_tree.connect()
timestamps.append(time.perf_counter())
connection.execute(f"SET enable_progress_bar = false; CREATE TABLE t AS {sys.argv[1]}")
timestamps.append(time.perf_counter())
connection.execute("CREATE TABLE m AS FROM train_tree('t', 'y', algorithm := 'bitmap')")
timestamps.append(time.perf_counter())
connection.execute("SELECT count(predict('m', t)) FROM t").fetchall()
timestamps.append(time.perf_counter())
print(json.dumps([timestamps[step + 1] - timestamps[step] for step in (0, 2, 3)]))
"""


def measure_startup(cache_directory):
    command = [sys.executable, "-c", SCRIPT, generate_mixed_table(20_000).train_sql]
    return json.loads(subprocess.check_output(command, env=os.environ | {"NUMBA_CACHE_DIR": cache_directory}))


def measure_quick_start(checkout):
    """Return the seconds that the checkout's quick start takes with an empty kernel cache."""
    command = [sys.executable, "-m", "duckdb_tree", "run", "examples/sql/quickstart.sql"]
    with tempfile.TemporaryDirectory() as cache_directory:
        start = time.perf_counter()
        subprocess.check_output(command, cwd=checkout, env=os.environ | {"NUMBA_CACHE_DIR": cache_directory})
        return time.perf_counter() - start


def main():
    seconds = {version: measure_quick_start(checkout) for version, checkout in find_checkouts().items()}
    current, *baselines = seconds.values()
    cells = {version: format_duration(duration) for version, duration in seconds.items()}
    if baselines:
        cells["ratio"] = format_ratio(baselines[0] / current)
    print_table(["with an empty kernel cache", *cells], [["the quick start", *cells.values()]], "quick start")
    with tempfile.TemporaryDirectory() as cache_directory:
        processes = "the first, which compiles", "a later one"
        rows = ([name, *map(format_duration, measure_startup(cache_directory))] for name in processes)
        print_table(["process", "import and `connect`", "first `train_tree`", "first `predict`"], rows, "first calls")
