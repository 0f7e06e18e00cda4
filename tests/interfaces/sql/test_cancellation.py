"""Queries that end early. Training is patched to loop forever, so these tests finish only if it is cancelled."""

import contextlib
import gc
import os
import signal
import subprocess
import sys
import threading
import time
import weakref

import duckdb
import pytest

from duckdb_tree.inspection import shapley
from duckdb_tree.interfaces.sql import jobs
from duckdb_tree.learners.boosting.booster import Booster
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.training.growth.histogram_splitter import HistogramSplitter
from tests.support.sql import fetch_rows, fetch_value, train_unpruned_tree
from tests.support.tables import create_mixed_table


@pytest.fixture
def array_references(monkeypatch):
    """Weak references to every array that a context allocates. None may need the garbage collector to be freed."""
    references, allocate_array = [], ExecutionContext.allocate_array

    def allocate_and_track(self, *args, **kwargs):
        array = allocate_array(self, *args, **kwargs)
        references.append(weakref.ref(array))
        return array

    monkeypatch.setattr(ExecutionContext, "allocate_array", allocate_and_track)
    gc.disable()
    yield references
    gc.enable()


def assert_resources_are_freed(array_references):
    for thread in list(jobs._context_by_thread):
        thread.join()
    assert not jobs._jobs
    assert array_references
    assert not [reference for reference in array_references if reference() is not None]


def test_interrupt_cancels_training_and_frees_memory(any_connection, array_references, monkeypatch):
    create_mixed_table(any_connection, 5000)
    find_splits = HistogramSplitter.find_splits

    def interrupt_and_loop(self, *args):
        any_connection.interrupt()
        while True:
            find_splits(self, *args)

    monkeypatch.setattr(HistogramSplitter, "find_splits", interrupt_and_loop)
    with pytest.raises(duckdb.InterruptException):
        train_unpruned_tree(any_connection, "algorithm := 'bitmap'")
    assert fetch_value(any_connection, "SELECT 42") == 42
    assert_resources_are_freed(array_references)


def test_error_in_source_frees_memory(any_connection, array_references):
    any_connection.execute(
        "CREATE VIEW t AS SELECT if(i < 50000, i, error('broken row')) AS x, 'a' AS y FROM range(60000) r(i)"
    )
    with pytest.raises(duckdb.Error, match="broken row"):
        train_unpruned_tree(any_connection)
    assert_resources_are_freed(array_references)


@pytest.mark.parametrize("query", ["FROM train_tree('t', 'y') LIMIT 1", "FROM train_tree('t', 'y', exclude := ['y'])"])
def test_finished_query_frees_memory(any_connection, array_references, query):
    create_mixed_table(any_connection, 5000)
    assert fetch_rows(any_connection, query)
    assert_resources_are_freed(array_references)


INFINITE_TRAINING_SETUP = """
import threading, duckdb, duckdb_tree
from duckdb_tree.training.growth.histogram_splitter import HistogramSplitter

find_splits, training_started = HistogramSplitter.find_splits, threading.Event()

def find_splits_forever(self, *args):
    find_splits(self, *args)
    print("training", flush=True)
    training_started.set()
    while True:
        find_splits(self, *args)

HistogramSplitter.find_splits = find_splits_forever
connection = duckdb_tree.connect()
connection.execute("SET enable_progress_bar = false")
connection.execute("CREATE TABLE t AS SELECT i AS x, i % 2 AS y FROM range(5000) r(i)")

def train_model():
    connection.execute("FROM train_tree('t', 'y', algorithm := 'bitmap')").fetchall()
"""


@contextlib.contextmanager
def start_process(script, stderr=subprocess.PIPE):
    command = [sys.executable, "-c", INFINITE_TRAINING_SETUP + script]
    with subprocess.Popen(command, text=True, stdout=subprocess.PIPE, stderr=stderr) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.skipif(os.name != "posix", reason="sends a signal")
def test_sigint_cancels_training_and_leaves_connection_usable():
    script = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs inherit SIG_IGN
connection.execute("SET threads = 8")  # so that some iterations poll on one of DuckDB's threads
for _ in range(8):
    try:
        train_model()
    except duckdb.InterruptException:
        print(connection.execute("SELECT 42").fetchall(), flush=True)
"""
    with start_process(script) as process:
        for _ in range(8):
            assert process.stdout.readline() == "training\n"
            process.send_signal(signal.SIGINT)
            assert process.stdout.readline() == "[(42,)]\n"
        assert process.communicate(timeout=60) == ("", "")


def test_python_can_exit_while_another_thread_trains():
    with start_process("threading.Thread(target=train_model, daemon=True).start(); training_started.wait()") as process:
        process.communicate(timeout=120)
    assert process.returncode == 0


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_progress_bar_is_shown_on_a_terminal():
    import termios

    controller_fd, terminal_fd = os.openpty()
    termios.tcsetwinsize(terminal_fd, (24, 80))
    with start_process("train_model()", stderr=terminal_fd):
        os.close(terminal_fd)
        output = b""
        while b"%|" not in output:
            output += os.read(controller_fd, 1000)
    os.close(controller_fd)
    assert b"train_tree:" in output


def test_interrupt_cancels_boosting_and_frees_memory(connection, array_references, monkeypatch):
    create_mixed_table(connection, 5000)
    grow_rounds = Booster.grow_rounds

    def interrupt_and_loop(self, *args):
        connection.interrupt()
        while True:
            self._tree.status["tree_index"] = 0
            grow_rounds(self, *args)

    monkeypatch.setattr(Booster, "grow_rounds", interrupt_and_loop)
    with pytest.raises(duckdb.InterruptException):
        fetch_rows(connection, "FROM train_boosted_trees('t', 'y')")
    assert_resources_are_freed(array_references)


@pytest.fixture
def default_sigint_handler():
    """A shell's background jobs inherit SIG_IGN."""
    if os.name != "posix" or threading.current_thread() is not threading.main_thread():
        pytest.skip("sends a signal to the main thread")
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


@pytest.mark.usefixtures("default_sigint_handler")
@pytest.mark.parametrize("thread_count", [1, 8])
@pytest.mark.parametrize("function", ["train_boosted_trees", "train_forest", "tree_cross_validate"])
def test_sigint_always_raises_interrupt_exception(any_connection, monkeypatch, function, thread_count):
    """The main thread may be in a UDF or waiting for another thread when the signal arrives."""
    create_mixed_table(any_connection, 100)

    def send_sigint_and_wait(job):
        os.kill(os.getpid(), signal.SIGINT)
        while not job.scope.context.is_cancelled:
            time.sleep(0.001)

    monkeypatch.setattr(jobs.Job, "run_task", send_sigint_and_wait)
    with use_thread_count(any_connection, thread_count):
        for _ in range(3):
            with pytest.raises(duckdb.InterruptException):
                fetch_rows(any_connection, f"FROM {function}('t', 'y')")


@contextlib.contextmanager
def use_thread_count(connection, thread_count):
    connection.execute(f"SET threads = {thread_count}")
    try:
        yield
    finally:
        connection.execute("RESET threads")


def count_tiles_until_interrupt(connection, monkeypatch, interrupt_query):
    """Interrupt during the first of a chunk's 32 tiles of Shapley values, and return how many were computed."""
    create_mixed_table(connection, 2048)
    connection.execute("CREATE TABLE m AS FROM train_tree('t', 'y', algorithm := 'bitmap')")
    tiles = []

    def interrupt_in_first_tile(*arguments):
        tiles.append(arguments)
        if len(tiles) == 1:
            interrupt_query()

    monkeypatch.setattr(shapley, "_MIN_COST_PER_TASK", 0)
    monkeypatch.setattr(shapley, "fill_shapley_values", interrupt_in_first_tile)
    with use_thread_count(connection, 1), pytest.raises(duckdb.InterruptException):
        connection.execute("CREATE TABLE explanations AS SELECT predict_explain('m', t) FROM t")
    assert fetch_rows(connection, "FROM duckdb_tables() WHERE table_name = 'explanations'") == []
    return len(tiles)


def test_interrupt_stops_shapley_values_within_a_chunk(connection, monkeypatch):
    assert count_tiles_until_interrupt(connection, monkeypatch, connection.interrupt) == 1


@pytest.mark.usefixtures("default_sigint_handler")
def test_sigint_stops_shapley_values_within_a_chunk(any_connection, monkeypatch):
    assert count_tiles_until_interrupt(any_connection, monkeypatch, lambda: signal.raise_signal(signal.SIGINT)) == 1


@pytest.mark.usefixtures("default_sigint_handler")
def test_sigint_between_fetches_is_a_keyboard_interrupt(connection):
    create_mixed_table(connection, 100)
    connection.execute("CREATE TABLE m AS FROM train_tree('t', 'y', algorithm := 'bitmap')")
    connection.execute("SELECT predict('m', t) FROM range(100000000), t").fetchone()
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)
    assert connection.fetchone()


@pytest.mark.parametrize("options", ["", ", group_by := 'g'"])
def test_shapley_values_do_not_depend_on_how_trees_are_divided_among_calls(connection, monkeypatch, options):
    connection.execute("CREATE TABLE t AS SELECT i % 2 AS g, i % 7 AS a, i % 5 AS b, a > b AS y FROM range(99) r(i)")
    connection.execute(f"CREATE TABLE m AS FROM train_forest('t', 'y', trees := 5{options})")
    query = "SELECT e.baseline, e.contributions['a'] FROM (SELECT predict_explain('m', t) AS e FROM t)"
    expected = fetch_rows(connection, query)
    monkeypatch.setattr(shapley, "_MAX_NODES_PER_CALL", 1)
    assert fetch_rows(connection, query) == [pytest.approx(row, abs=1e-12) for row in expected]
