"""Training under a memory_limit."""

import gc
import os
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest

from duckdb_tree.runtime import allocator
from tests.support.sql import assert_query_error, fetch_rows
from tests.support.tables import create_mixed_table


@pytest.fixture
def spill_sizes(connection, tmp_path, monkeypatch):
    """The sizes of the spill files that are created."""
    sizes, map_file = [], allocator.SpillingAllocator._map_temporary_file
    monkeypatch.setattr(
        allocator.SpillingAllocator,
        "_map_temporary_file",
        lambda self, size: sizes.append(size) or map_file(self, size),
    )
    connection.execute("SET temp_directory = ?", [str(tmp_path / "spill")])
    return sizes


def list_mapped_files(directory, process_id=None):
    return [
        mapped.path for mapped in psutil.Process(process_id).memory_maps() if mapped.path.startswith(str(directory))
    ]


@pytest.mark.parametrize(
    "call",
    [
        "train_tree('t', 'y', algorithm := 'bitmap'",
        "train_tree('t', 'y', algorithm := 'sliq'",
        "train_tree('t', 'y', algorithm := 'sprint'",
        "train_tree('t', 'amount', weight := 'small'",
        "train_forest('t', 'y', trees := 3",
    ],
)
def test_spilling_gives_the_same_model_and_leaves_no_files(connection, spill_sizes, tmp_path, call):
    create_mixed_table(connection, 330_000)
    expected = fetch_rows(connection, f"FROM {call}, max_depth := 5)")
    assert not spill_sizes
    gc.disable()
    try:
        assert fetch_rows(connection, f"FROM {call}, max_depth := 5, memory_limit := '16MB')") == expected
        assert spill_sizes
        assert list_mapped_files(tmp_path) == list(tmp_path.iterdir()) == []
    finally:
        gc.enable()


def test_sprint_probes_in_several_passes_where_sliq_exceeds_the_limit(connection, monkeypatch):
    create_mixed_table(connection, 20_000)
    call = "train_tree('t', 'amount', weight := 'small', max_depth := 6"
    expected = fetch_rows(connection, f"FROM {call})")
    fraction = allocator._SEQUENTIAL_FRACTION + 1000 / 16e6  # a probe for 8,000 rows
    monkeypatch.setattr(allocator, "_RANDOM_ACCESS_FRACTION", fraction)
    assert fetch_rows(connection, f"FROM {call}, memory_limit := '16MB')") == expected
    assert_query_error(
        connection, f"FROM {call}, memory_limit := '16MB', algorithm := 'sliq')", "class list", "'sprint'"
    )


def test_missing_spill_directory_is_an_error(connection, tmp_path):
    create_mixed_table(connection, 330_000)
    query = "FROM train_tree('t', 'y', memory_limit := '16MB')"
    connection.execute("SET temp_directory = ?", [str(tmp_path / "no" / "such")])
    assert_query_error(connection, query, "temp_directory", "No such file")
    connection.execute("SET temp_directory = ''")
    assert_query_error(connection, query, "no temp_directory")
    assert_query_error(connection, "FROM train_tree('t', 'y', memory_limit := '1MB')", "too small")
    assert_query_error(connection, "FROM train_tree('t', 'y', memory_limit := 'lots')", "such as '500MB'")


def test_freed_memory_is_available_again(tmp_path):
    instance = allocator.SpillingAllocator(20e6, str(tmp_path))
    first, second = instance.allocate_array(8_000_000, np.uint8)[1:], instance.allocate_array(8_000_000, np.uint8)
    assert len(list_mapped_files(tmp_path)) == 1
    del first, second
    assert instance.allocate_array(8_000_000, np.uint8).flags.owndata


SPILLING_SCRIPT = """
import resource, sys, time, numpy
from duckdb_tree.runtime.allocator import SpillingAllocator
resource.setrlimit(resource.RLIMIT_FSIZE, (30_000_000, 30_000_000))
allocator = SpillingAllocator(16e6, sys.argv[1])
array = allocator.allocate_array(20_000_000, numpy.uint8)
try:
    allocator.allocate_array(40_000_000, numpy.uint8)
except Exception as error:
    print(error, flush=True)
time.sleep(60)
"""


def test_full_disk_is_an_error_and_a_killed_process_leaves_no_files(tmp_path):
    with subprocess.Popen(
        [sys.executable, "-c", SPILLING_SCRIPT, tmp_path], stdout=subprocess.PIPE, text=True
    ) as process:
        message, mapped = process.stdout.readline(), list_mapped_files(tmp_path, process.pid)
        os.kill(process.pid, signal.SIGKILL)
    assert "free disk space" in message
    assert len(mapped) == 1
    assert list(tmp_path.iterdir()) == []
