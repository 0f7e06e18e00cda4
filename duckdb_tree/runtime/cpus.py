"""The number of CPUs that this process can use."""

import functools
import os

import duckdb


@functools.cache
def get_cpu_count() -> int:
    """Python knows the process's CPU affinity, and DuckDB's default for `threads` its cgroup quota or Slurm job."""
    with duckdb.connect() as connection:
        [(default_thread_count,)] = connection.execute("SELECT current_setting('threads')").fetchall()
    return min(default_thread_count, os.process_cpu_count() or 1)
