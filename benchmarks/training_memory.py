"""The peak growth of private memory while one tree is trained, with each library in a new process."""

from functools import partial

from benchmarks import tables
from benchmarks.contenders import BINNED_BASELINES, TrainingConfig, train_duckdb_tree
from benchmarks.harness import measure_peak_memory, open_connection, print_table, run_in_subprocess
from benchmarks.recording import record_comparison
from benchmarks.training import add_positive_class, use_sample


def measure_bytes_per_value(table, train_model):
    connection = open_connection(table)
    trainer = partial(train_model, connection, add_positive_class(connection, TrainingConfig()))
    with use_sample(connection, 17_000):  # excludes imports and the loading of kernels
        trainer()
    row_count, column_count = connection.table("train").shape
    return measure_peak_memory(trainer)[0] / (row_count * (column_count - 1))


def compare_memory(table):
    """A library's first variant is the one that copies least."""
    measure_library = partial(run_in_subprocess, measure_bytes_per_value, table)
    value = measure_library(train_duckdb_tree)
    value_by_peer = {library: measure_library(variants[0]) for library, variants in BINNED_BASELINES.items()}
    record_comparison(f"one tree: {table.title}", "bytes per value", value, value_by_peer)
    return table.title, *(f"{item:.1f}" for item in (value, *value_by_peer.values()))


def main():
    cases = [tables.generate_double_table(2_000_000, 20), tables.generate_integer_table(2_000_000, 40)]
    cases.append(tables.generate_mixed_table(1_000_000))
    rows = (compare_memory(tables.store_table(table)) for table in cases)
    print_table(["peak growth of memory, bytes per value", "ours", *BINNED_BASELINES], rows, "memory")
