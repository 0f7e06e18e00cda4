"""Training from Parquet files of 20 floats, on single-threaded Dask workers on this machine."""

import tempfile
import time
from contextlib import contextmanager
from functools import partial

import dask.dataframe
import numpy as np
import psutil
from distributed import Client, LocalCluster
from xgboost import dask as xgboost_dask

from benchmarks import tables
from benchmarks.boosters import FIXED_OPTIONS, LEARNING_RATE, MAX_DEPTH, ROUND_COUNT
from benchmarks.boosting import compute_loss
from benchmarks.harness import (
    ACCURACY,
    Result,
    compare_results,
    format_duration,
    format_megabytes,
    open_connection,
    print_table,
    scale_count,
)
from duckdb_tree import cluster

ROW_COUNT = 10_000_000
FILE_COUNT = 8
ROWS_PER_ROW_GROUP = 122_880  # DuckDB's default
ESTIMATE_ROW_COUNT = 10**10
ESTIMATE_WORKER_COUNT = 100


def write_parquet_files(directory, table):
    queries = {
        "train": table.train_sql,
        "tenth": f"{table.train_sql} LIMIT {scale_count(ROW_COUNT // 10)}",
        "warmup": f"{table.train_sql} LIMIT 200000",
        "test": table.test_sql,
    }
    for name, query in queries.items():
        row_group_count = ROW_COUNT // FILE_COUNT // ROWS_PER_ROW_GROUP if name == "train" else 1
        options = f"FORMAT parquet, ROW_GROUPS_PER_FILE {row_group_count}"
        open_connection().execute(
            f"COPY (SELECT COLUMNS('x.*')::FLOAT, y FROM ({query})) TO '{directory}/{name}' ({options})"
        )


def train_duckdb_tree(train_function, options, client, directory):
    """Each `train_*` function returns a function from a data frame to the probabilities of class 1."""
    model = train_function(client, f"{directory}/*.parquet", "y", **options)

    def predict_frame(frame):
        connection = open_connection().register("model", model).register("test", frame)
        return connection.sql("SELECT predict_proba('model', t, 1) FROM test t").to_arrow_table()[0].to_numpy()

    return predict_frame


def train_xgboost(parameters, round_count, client, directory):
    train_frame = dask.dataframe.read_parquet(directory).persist()
    dataset = xgboost_dask.DaskQuantileDMatrix(client, train_frame.drop(columns="y"), train_frame["y"])
    model = xgboost_dask.train(client, parameters, dataset, num_boost_round=round_count)["booster"]
    return lambda frame: model.inplace_predict(frame.drop(columns="y"))


TREE_TRAINER = partial(train_duckdb_tree, cluster.train_tree, {"max_depth": 10, "min_leaf_rows": 20, "prune": "none"})
# Our training function, XGBoost's, and the metric.
JOBS = {
    "one tree": (
        TREE_TRAINER,
        partial(train_xgboost, {"eta": 1, "lambda": 0, "max_depth": 10, "min_child_weight": 20}, 1),
        ACCURACY,
    ),
    "boosting": (
        partial(train_duckdb_tree, cluster.train_boosted_trees, FIXED_OPTIONS),
        partial(
            train_xgboost, {"objective": "binary:logistic", "eta": LEARNING_RATE, "max_depth": MAX_DEPTH}, ROUND_COUNT
        ),
        "log loss",
    ),
}


@contextmanager
def start_cluster(worker_count):
    settings = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None, "memory_limit": 0}
    with LocalCluster(n_workers=worker_count, silence_logs=50, **settings) as workers, Client(workers) as client:
        yield client


def get_loopback_bytes():
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent


def measure_training(client, directory, train_model, metric=ACCURACY, source="train"):
    """Return the Result, and the bytes sent over loopback."""
    train_model(client, f"{directory}/warmup")
    initial_bytes = get_loopback_bytes()
    start = time.perf_counter()
    predict_frame = train_model(client, f"{directory}/{source}")
    seconds = time.perf_counter() - start
    sent_bytes = get_loopback_bytes() - initial_bytes
    frame = open_connection().read_parquet(f"{directory}/test/*.parquet").df()
    predictions = predict_frame(frame)
    target = frame["y"].to_numpy()
    if metric == ACCURACY:
        return Result(seconds, 100 * np.mean((predictions > 0.5) == target)), sent_bytes
    return Result(seconds, compute_loss(predictions, target, is_regression=False)), sent_bytes


def compare_job(client, directory, name):
    *trainers, metric = JOBS[name]
    results, byte_counts = zip(*(measure_training(client, directory, train, metric) for train in trainers), strict=True)
    cells = compare_results(f"Dask: {name}", results[0], {"XGBoost": results[1]}, metric)
    return name, *cells, *map(format_megabytes, byte_counts)


def iter_scaling_rows(client, directory):
    """The last row extrapolates linearly: time in the rows per worker, and traffic in the workers."""

    def format_row(row_count, worker_count, seconds, sent_bytes):
        return f"{row_count:,}", worker_count, format_duration(seconds), format_megabytes(sent_bytes)

    row_count = scale_count(ROW_COUNT)
    result, sent_bytes = measure_training(client, directory, TREE_TRAINER, source="tenth")
    yield format_row(row_count // 10, 2, result.seconds, sent_bytes)
    result, sent_bytes = measure_training(client, directory, TREE_TRAINER)
    yield format_row(row_count, 2, result.seconds, sent_bytes)
    with start_cluster(1) as single_client:
        single_result, single_bytes = measure_training(single_client, directory, TREE_TRAINER)
    yield format_row(row_count, 1, single_result.seconds, single_bytes)
    seconds = result.seconds * (ESTIMATE_ROW_COUNT / ESTIMATE_WORKER_COUNT) / (row_count / 2)
    sent_bytes = single_bytes + (ESTIMATE_WORKER_COUNT - 1) * (sent_bytes - single_bytes)
    title, *cells = format_row(ESTIMATE_ROW_COUNT, ESTIMATE_WORKER_COUNT, seconds, sent_bytes)
    yield f"{title}, **an estimate**", *cells


def main():
    table = tables.store_double_table(ROW_COUNT)
    with tempfile.TemporaryDirectory() as directory, start_cluster(2) as client:
        write_parquet_files(directory, table)
        header = [f"{scale_count(ROW_COUNT):,} rows, 2 workers", "ours", "XGBoost", "ratio", "we send", "XGBoost sends"]
        print_table(header, (compare_job(client, directory, name) for name in JOBS), "speed")
        print_table(["one tree, rows", "workers", "time", "sent"], iter_scaling_rows(client, directory), "scaling")
