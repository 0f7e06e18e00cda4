"""The size of default forests, and the peak resident memory of a process that trains one and predicts with it."""

import gc
import resource
import tracemalloc

import pyarrow as pa

from benchmarks import tables
from benchmarks.harness import format_megabytes, open_connection, print_table, run_in_subprocess


def measure_forest(table):
    """Return the node count, the peak bytes and a loaded model's bytes. The peak includes DuckDB's tables."""
    connection = open_connection(table)
    connection.execute("CREATE TABLE model AS FROM train_forest('train', 'y')")
    connection.execute("SELECT count(predict('model', t)) FROM train t").fetchall()
    peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    # An open result keeps its model loaded. NumPy reports its arrays to tracemalloc, and Arrow counts its own.
    arrow_bytes = pa.total_allocated_bytes()
    tracemalloc.start()
    connection.execute('UPDATE model SET info = json_merge_patch(info, \'{"model_id": "copy"}\') WHERE depth = 0')
    # Wide rows fill DuckDB's result buffer at once, so that few of them are predicted.
    query = "SELECT predict('model', t), repeat('x', 2000 + range % 2) FROM train t, range(1000)"
    reader = connection.sql(query).to_arrow_reader(1000)
    reader.read_next_batch()
    gc.collect()
    model_bytes = tracemalloc.get_traced_memory()[0] + pa.total_allocated_bytes() - arrow_bytes
    reader.close()
    return len(connection.table("model")), peak_bytes, model_bytes


def main():
    features = tables.format_normal_features(10)
    cases = [
        tables.generate_regression_table(100_000, 10),
        tables.generate_double_table(1_000_000, 10),
        tables.generate_table("doubles, 2,000 possible classes", 1_000, features, "'c' || hash(x0) % 2000"),
    ]

    def iter_rows():
        for table in cases:
            node_count, peak_bytes, model_bytes = run_in_subprocess(measure_forest, table)
            yield table.title, f"{node_count:,}", format_megabytes(peak_bytes), f"{model_bytes / node_count:.0f}"

    print_table(["table", "nodes", "peak memory", "bytes per loaded node"], iter_rows(), "memory")
