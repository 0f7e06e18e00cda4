"""Training to depth 10 from Parquet files of Agrawal's generator, with and without a memory_limit.

Growth is the peak increase of the process's private memory. It includes DuckDB's, and excludes the page cache.
"""

import tempfile
import time
from pathlib import Path

from benchmarks import harness
from benchmarks.agrawal import generate_agrawal_table
from benchmarks.harness import (
    format_duration,
    format_megabytes,
    format_ratio,
    open_connection,
    print_table,
    run_in_subprocess,
    scale_count,
)

RAW_BYTES_PER_ROW = 4 * 8 + 5 * 4


def store_parquet(directory, row_count):
    if not (path := Path(directory, f"{row_count}.parquet")).exists():
        open_connection().execute(f"COPY ({generate_agrawal_table(row_count, 7).train_sql}) TO '{path}'")
    return path


def measure_training(path, algorithm, memory_limit):
    """Return the seconds, the CPU seconds, the peak memory increase in bytes, and a hash of the node table."""
    connection = open_connection(temp_directory=str(path.parent), enable_external_file_cache=False)
    connection.execute(f"CREATE VIEW train AS FROM '{path}'; CREATE TABLE warmup_rows AS FROM train LIMIT 50000")
    arguments = f"'y', max_depth := 10, algorithm := '{algorithm}', memory_limit := '{memory_limit}'"
    connection.execute(f"CREATE TABLE warmup_model AS FROM train_tree('warmup_rows', {arguments})")
    query = f"CREATE TABLE m AS FROM train_tree('train', {arguments})"
    start = time.process_time()
    peak_bytes, seconds, _ = harness.measure_peak_memory(lambda: connection.execute(query))
    cpu_seconds = time.process_time() - start
    return seconds, cpu_seconds, peak_bytes, connection.sql("SELECT hash(list(m ORDER BY node_id)) FROM m").fetchall()


def iter_overhead_rows(path, memory_limit):
    for algorithm in ("bitmap", "sprint"):
        in_memory_seconds, *_, expected_hash = run_in_subprocess(measure_training, path, algorithm, "100GB")
        seconds, _, peak_bytes, actual_hash = run_in_subprocess(measure_training, path, algorithm, memory_limit)
        assert actual_hash == expected_hash
        timings = *map(format_duration, (in_memory_seconds, seconds)), format_ratio(seconds / in_memory_seconds)
        yield f"`'{algorithm}'`", format_megabytes(peak_bytes), *timings


def measure_scaling(directory, algorithm, max_row_count):
    runs = []
    for row_count in (max_row_count // 10, max_row_count):
        limit = row_count // 100_000  # in MB, so that both sizes spill the same fraction
        path = store_parquet(directory, row_count)
        seconds, cpu_seconds, peak_bytes, _ = run_in_subprocess(measure_training, path, algorithm, f"{limit}MB")
        runs.append(
            (seconds, cpu_seconds, f"{scale_count(row_count):,}", f"{limit:,} MB", format_megabytes(peak_bytes))
        )
    durations, cpu_durations, *columns = zip(*runs, strict=True)
    cells = (" → ".join(column) for column in (*columns, map(format_duration, durations)))
    return f"`'{algorithm}'`", *cells, *(format_ratio(last / first) for first, last in (durations, cpu_durations))


def main(row_count=20_000_000, memory_limit="100MB"):
    with tempfile.TemporaryDirectory() as directory:
        cases = ("bitmap", 5 * row_count), ("sprint", row_count)
        header = [
            "ten times the rows",
            "rows",
            "limit",
            "peak growth",
            "time",
            "ratio of the times",
            "of the CPU times",
        ]
        print_table(header, (measure_scaling(directory, *case) for case in cases), "scaling")
        raw_size = format_megabytes(scale_count(row_count) * RAW_BYTES_PER_ROW)
        title = f"{scale_count(row_count):,} rows, {raw_size} raw, limit `'{memory_limit}'`"
        rows = iter_overhead_rows(store_parquet(directory, row_count), memory_limit)
        print_table([title, "peak growth", "in memory", "spilling", "ratio of the times"], rows, "overhead")
