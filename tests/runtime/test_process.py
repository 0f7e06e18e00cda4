"""Interrupted and repeated imports leave the process usable, and worker processes end with their parent."""

import os
import subprocess
import sys

import psutil
import pytest

from duckdb_tree.runtime.cpus import get_cpu_count
from duckdb_tree.runtime.workers import start_worker

QUERY = """
connection = duckdb_tree.connect()
connection.execute("SET enable_progress_bar = false")
connection.execute("CREATE TABLE t AS SELECT i AS x, i > 49 AS y FROM range(100) r(i)")
connection.execute("CREATE TABLE m AS FROM train_tree('t', 'y')")
print(connection.execute("SELECT count_if(predict('m', t) = y) FROM t").fetchone()[0])
"""
INTERRUPTED_IMPORT = """
import signal, sys, duckdb_tree

class InterruptingFinder:
    def find_spec(name, path, target=None):
        if name == "numba.core.typeconv":
            signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores SIGINT
sys.meta_path.insert(0, InterruptingFinder)
try:
    import duckdb_tree.runtime.intrinsics
except KeyboardInterrupt:
    print("interrupted")
sys.meta_path.remove(InterruptingFinder)
"""
PURGE = """
import gc, sys
connection.close()
for name in [name for name in sys.modules if name.startswith("duckdb_tree")]:
    del sys.modules[name]
del duckdb_tree
gc.collect()
import duckdb
duckdb.connect().close()
import duckdb_tree
"""


def run_script(script):
    return subprocess.check_output([sys.executable, "-c", script], text=True).split()


def test_calls_work_after_an_interrupt_during_the_import_of_numba():
    assert run_script(INTERRUPTED_IMPORT + QUERY) == ["interrupted", "100"]


def test_calls_work_after_the_package_is_purged_and_imported_again():
    assert run_script("import duckdb_tree" + QUERY + PURGE + QUERY) == ["100", "100"]


@pytest.mark.parametrize("ending", ["pass", "os.kill(os.getpid(), 9)"])
def test_worker_ends_with_its_parent(ending):
    script = f"""
import os
from duckdb_tree.runtime.workers import start_worker
print(start_worker("import time; time.sleep(60)").pid, flush=True)
input()
{ending}
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        worker = psutil.Process(int(parent.stdout.readline()))
        parent.communicate(b"\n")
    _, remaining = psutil.wait_procs([worker], timeout=5)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in remaining)  # a container may have no reaper


def test_worker_has_no_pipe_as_standard_input():
    """On Windows, a pending read of that pipe would block the import of NumPy."""
    worker = start_worker("import os; assert os.path.samestat(os.fstat(0), os.stat(os.devnull))")
    assert worker.wait(timeout=60) == 0


@pytest.mark.skipif(sys.platform != "linux", reason="DuckDB reads CPU allocations only on Linux")
def test_cpu_count_is_the_least_of_the_allocation_and_the_affinity(monkeypatch):
    """DuckDB reads Slurm's allocation in the same function as a cgroup's quota, which a test cannot set."""
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "3")
    assert get_cpu_count.__wrapped__() == 3
    monkeypatch.setattr(os, "process_cpu_count", lambda: 2)
    assert get_cpu_count.__wrapped__() == 2
