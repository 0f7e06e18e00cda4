"""Our test error, time and model size on a public table, for the suites `raw` and `tabarena`."""

import csv
import time
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

from benchmarks.harness import format_ratio, open_connection
from benchmarks.tables import DATA_DIRECTORY

_SQL_BY_METRIC = {"rmse": "rmse", "log_loss": "log_loss", "roc_auc": "1 - auc"}


class Measurement(NamedTuple):
    error: float
    cpu_seconds: float
    prediction_seconds: float
    node_count: int = 0


def read_reference_rows(directory, file_name):
    with Path(DATA_DIRECTORY, directory, file_name).open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def load_split(directory, name, split_column, test_condition):
    """Return a connection with the tables `train` and `test`. It has one thread, so that no thread spins."""
    connection = open_connection()
    connection.execute("SET threads = 1; SET TimeZone = 'UTC'")
    path = str(Path(DATA_DIRECTORY, directory, f"{name}.parquet"))
    for table, condition in {"train": f"NOT ({test_condition})", "test": test_condition}.items():
        query = f"CREATE TABLE {table} AS SELECT * EXCLUDE ({split_column}) FROM read_parquet(?) WHERE {condition}"
        connection.execute(query, [path])
    return connection


def measure_cpu_time(function):
    start = time.process_time()
    result = function()
    return time.process_time() - start, result


def measure_learner(connection, metric, function="train_boosted_trees", **options):
    """Prediction is timed on its second run, which has the model in the cache, as a peer has it in memory."""
    options["task"] = "regression" if metric == "rmse" else "classification"
    arguments = "".join(f", {name} := {value!r}" for name, value in options.items())
    statement = f"CREATE OR REPLACE TABLE model AS FROM {function}('train', 'target'{arguments})"
    cpu_seconds, _ = measure_cpu_time(lambda: connection.execute(statement))
    [(error,)] = connection.sql(f"SELECT {_SQL_BY_METRIC[metric]} FROM tree_evaluate('model', 'test')").fetchall()
    query = "SELECT predict('model', test) FROM test"
    connection.sql(query).to_arrow_table()
    prediction_seconds, _ = measure_cpu_time(lambda: connection.sql(query).to_arrow_table())
    return Measurement(error, cpu_seconds, prediction_seconds, len(connection.table("model")))


def load_kernels():
    """Train and score every kind of derived feature once, so that no measurement includes loading its kernels."""
    connection = open_connection()
    columns = "DATE '2025-01-01' + i::INTEGER AS day, 'a b' || i % 7 AS note, 'k' || i % 300 AS key"
    for metric, target in {"rmse": "i % 7 / 2", "log_loss": "i % 7 > 2"}.items():
        for table in ("train", "test"):
            connection.execute(
                f"CREATE OR REPLACE TABLE {table} AS SELECT {columns}, {target} AS target FROM range(900) r(i)"
            )
        for function in ("train_tree", "train_forest", "train_boosted_trees"):
            measure_learner(connection, metric, function)


def format_mean_ratio(numerators, denominators, digit_count=None):
    ratio = geometric_mean(first / second for first, second in zip(numerators, denominators, strict=True))
    return format_ratio(ratio) if digit_count is None else f"{ratio:.{digit_count}f}"
