"""Gradient boosting from a DuckDB table: speed at fixed settings, and scaling with the row count."""

from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks import tables
from benchmarks.boosters import FIXED_TRAINERS, Task, convert_to_matrix, train_duckdb_tree
from benchmarks.harness import (
    Result,
    compare_results,
    format_duration,
    format_ratio,
    measure_min_time,
    measure_peak_memory,
    open_connection,
    print_table,
    run_in_subprocess,
)

PEERS = [name for name in FIXED_TRAINERS if name != "duckdb-tree"]
QUANTIZED_LIGHTGBM = "LightGBM, quantized"
SPEED_HEADER = ["table", "sampled rows", "ours, sampled", "ours, all rows", *PEERS, "ratio, sampled", "ratio, all rows"]


def compute_loss(predictions, target, is_regression):
    """Return the RMSE or the log loss."""
    matrix = convert_to_matrix(predictions, len(target), is_regression)
    if is_regression:
        return np.sqrt(np.mean((matrix[:, 0] - target) ** 2))
    return -np.log(matrix[np.arange(len(target)), target].clip(1e-15)).mean()


def prepare_task(table):
    connection = open_connection(table)
    is_regression = str(connection.table("train").types[-1]) == "DOUBLE"
    return connection, Task.from_training_table(connection, is_regression, uses_defaults=False)


def measure_training(connection, task, train):
    seconds, predict = measure_min_time(partial(train, connection, task))
    target = task.encode_target(connection.sql("SELECT y FROM test").to_arrow_table()[0])
    return Result(seconds, compute_loss(predict(), target, task.classes is None))


def list_speed_tables():
    mixed = tables.generate_mixed_table(1_000_000)
    train_sql, test_sql = (
        f"SELECT * REPLACE (y > 'class 1' AS y) FROM ({sql})" for sql in (mixed.train_sql, mixed.test_sql)
    )
    class_sql = f"least(greatest(floor({tables.SIGNAL_SQL} + 3.5), 0), 6)::INTEGER"
    generated = [
        tables.store_double_table(1_000_000),
        tables.generate_double_table(50_000, 20),
        replace(mixed, title=mixed.title.replace("5 classes", "2 classes"), train_sql=train_sql, test_sql=test_sql),
        tables.generate_double_table(50_000, 400),
        tables.generate_table("doubles, 7 classes", 200_000, tables.format_normal_features(20), class_sql),
        tables.generate_regression_table(1_000_000, 20),
    ]
    return generated + list(filter(None, [tables.find_public_table("covertype")]))


def measure_peers(connection, task):
    """LightGBM tries both layouts with quantized gradients, and the faster one without."""
    quantized_results = [measure_training(connection, task, train) for train in FIXED_TRAINERS[QUANTIZED_LIGHTGBM]]
    fastest_quantized = min(quantized_results)
    results = {}
    for name in PEERS:
        if name == QUANTIZED_LIGHTGBM:
            results[name] = fastest_quantized
        else:
            variant_index = quantized_results.index(fastest_quantized) if name == "LightGBM" else 0
            results[name] = measure_training(connection, task, FIXED_TRAINERS[name][variant_index])
    return results


def fetch_row_fraction(connection):
    """Return the fraction of the rows on which the splits of the table `model` were chosen."""
    query = "SELECT (info->'options'->>'row_fraction')::DOUBLE FROM model WHERE tree_id = 0 AND depth = 0"
    [(row_fraction,)] = connection.sql(query).fetchall()
    return row_fraction


def compare_speed(table):
    """Compare the peers with our default sampling, and with `row_fraction := 1`."""
    connection, task = prepare_task(table)
    train_duckdb_tree(connection, task)  # loads the kernels
    sampled_result = measure_training(connection, task, train_duckdb_tree)
    row_fraction = fetch_row_fraction(connection)
    unsampled_result = measure_training(connection, task, partial(train_duckdb_tree, row_fraction=1))
    peer_results = measure_peers(connection, task)

    metric = "RMSE" if task.classes is None else "log loss"
    sampled_cell, *peer_cells, sampled_ratio = compare_results(
        f"boosting, sampled rows: {table.title}", sampled_result, peer_results, metric
    )
    unsampled_cell, *_, unsampled_ratio = compare_results(
        f"boosting, all rows: {table.title}", unsampled_result, peer_results, metric
    )
    return table.title, f"{row_fraction:.0%}", sampled_cell, unsampled_cell, *peer_cells, sampled_ratio, unsampled_ratio


def measure_scaling(table):
    """Return the seconds, and the peak bytes per value."""
    connection, task = prepare_task(table)
    connection.execute(
        "WITH head AS (FROM train LIMIT 20000) FROM train_boosted_trees('head', 'y', trees := 1)"
    ).fetchall()
    peak_bytes, seconds, _ = measure_peak_memory(partial(train_duckdb_tree, connection, task))
    return seconds, peak_bytes / len(connection.table("train")) / 20


def iter_scaling_rows():
    durations = []
    for table in map(tables.store_double_table, (1_000_000, 10_000_000)):
        seconds, bytes_per_value = run_in_subprocess(measure_scaling, table)
        durations.append(seconds)
        yield table.title, format_duration(seconds), format_ratio(seconds / durations[0]), f"{bytes_per_value:.1f}"


def main():
    import catboost, lightgbm, sklearn.ensemble, xgboost  # noqa: E401, F401, I001 (imports are not timed)

    print_table(SPEED_HEADER, map(compare_speed, list_speed_tables()), "speed")
    print_table(["table", "time", "over the first", "peak bytes per value"], iter_scaling_rows(), "scaling")
