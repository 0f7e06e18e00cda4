"""Stream trees compared with River's HoeffdingTreeClassifier, both with their defaults and reading a DuckDB table."""

import itertools
import time
from dataclasses import replace

from river.tree import HoeffdingTreeClassifier

from benchmarks import tables
from benchmarks.agrawal import generate_agrawal_table
from benchmarks.harness import (
    ACCURACY,
    Result,
    compare_results,
    format_duration,
    measure_min_time,
    measure_warm_time,
    open_connection,
    print_table,
    scale_count,
)
from benchmarks.recording import record_comparison

BATCH_SIZE = scale_count(1_000, 250)


def find_public_stream(name):
    """Return a public table whose training rows are all of its rows, in file order, or None."""
    table = tables.find_public_table(name)
    return table and replace(table, train_sql=table.train_sql.replace("WHERE NOT is_test", ""))


def convert_to_river_rows(batch):
    """Return feature dicts and labels. This is much faster than Arrow's own conversion to dicts."""
    *features, labels = (column.to_numpy(zero_copy_only=False).tolist() for column in batch.columns)
    return map(dict, map(zip, itertools.repeat(batch.schema.names), zip(*features, strict=True))), labels


def train_river(connection):
    """Return the seconds spent in learning, which exclude reading."""
    model = HoeffdingTreeClassifier()
    seconds = 0.0
    for batch in connection.sql("FROM train").to_arrow_reader(BATCH_SIZE):
        rows, labels = convert_to_river_rows(batch)
        rows = list(rows)
        learn_one = model.learn_one
        start = time.perf_counter()
        for row, label in zip(rows, labels, strict=True):
            learn_one(row, label)
        seconds += time.perf_counter() - start
    return seconds


def compare_speed(table):
    connection = open_connection(table)
    query = "CREATE OR REPLACE TABLE model AS FROM train_stream_tree('train', 'y')"
    result = Result(measure_warm_time(lambda: connection.execute(query)))
    river_seconds, learning_seconds = measure_min_time(lambda: train_river(connection), max_runs=1)
    cells = compare_results(f"stream tree: {table.title}", result, {"River": Result(river_seconds)})
    return table.title, *cells, format_duration(learning_seconds)


def count_correct_duckdb_tree(connection, batches):
    correct_count = 0
    connection.register("batch", batches[0])
    connection.execute("CREATE OR REPLACE TABLE model AS FROM train_stream_tree('batch', 'y')")
    for batch in batches[1:]:
        connection.register("batch", batch)
        correct_count += connection.sql("SELECT count_if(predict('model', batch) = y) FROM batch").fetchall()[0][0]
        connection.execute("CREATE OR REPLACE TABLE model AS FROM update_stream_tree('model', 'batch')")
    return correct_count


def count_correct_river(batches):
    model = HoeffdingTreeClassifier()
    correct_count = 0
    for batch_index, batch in enumerate(batches):
        labeled_rows = list(zip(*convert_to_river_rows(batch), strict=True))
        correct_count += sum(model.predict_one(row) == label for row, label in labeled_rows) if batch_index else 0
        for row, label in labeled_rows:
            model.learn_one(row, label)
    return correct_count


def measure_prequential_accuracy(table):
    """Each batch after the first is predicted before it is learned."""
    connection = open_connection()
    batches = connection.sql(table.train_sql).to_arrow_table().combine_chunks().to_batches(BATCH_SIZE)
    correct_counts = count_correct_duckdb_tree(connection, batches), count_correct_river(batches)
    accuracy, river_accuracy = (100 * count / sum(map(len, batches[1:])) for count in correct_counts)
    record_comparison(f"stream tree: {table.title}", ACCURACY, accuracy, {"River": river_accuracy})
    return table.title, f"{accuracy:.2f}", f"{river_accuracy:.2f}"


def main():
    cases = [tables.store_double_table(2_000_000), generate_agrawal_table(2_000_000, 7)]
    print_table(["table", "ours", "River", "ratio", "River without reading"], map(compare_speed, cases), "speed")

    cases = [find_public_stream("electricity"), find_public_stream("covertype")]
    cases += [generate_agrawal_table(200_000, function_number) for function_number in (2, 7)]
    header = [f"accuracy on each next {BATCH_SIZE:,} rows, %", "ours", "River"]
    print_table(header, map(measure_prequential_accuracy, filter(None, cases)), "accuracy")
