"""Prediction with one tree from a DuckDB table into a column, by `predict` and by the expression from `tree_sql`."""

from functools import partial

from benchmarks import tables
from benchmarks.contenders import TrainingConfig, train_duckdb_tree, train_sklearn_exact
from benchmarks.harness import (
    THREAD_COUNT,
    Result,
    compare_results,
    copy_tables,
    format_duration,
    measure_warm_time,
    open_connection,
    open_udf_connection,
    print_table,
)
from benchmarks.recording import record_comparison
from benchmarks.training import use_sample

TRAINING_ROW_COUNT = 200_000


def train_and_export_sql(connection, config):
    """A training function as in contenders.py. Each prediction parses the expression, as a user's query does."""
    train_duckdb_tree(connection, config)
    [(expression,)] = connection.sql("SELECT tree_sql('model')").fetchall()
    return lambda name: connection.sql(f"SELECT {expression} FROM {name}").to_arrow_table()[0]


def measure_prediction(connection, max_depth, train_model, thread_count=THREAD_COUNT):
    """Return the Result of predicting all rows of `train`, after training on the first of them."""
    with use_sample(connection, TRAINING_ROW_COUNT):
        predict_table = train_model(connection, TrainingConfig(max_depth=max_depth))
    connection.execute(f"SET threads = {thread_count}")
    seconds = measure_warm_time(partial(predict_table, "train"), 1)
    connection.execute(f"SET threads = {THREAD_COUNT}")
    return Result(seconds)


def compare_predict(case, connection, udf_connection, max_depth):
    measure_trainer = partial(measure_prediction, connection, max_depth)
    result = measure_trainer(train_duckdb_tree)
    sklearn_result = measure_trainer(train_sklearn_exact)
    cells = compare_results(f"prediction, one tree: {case}", result, {"scikit-learn": sklearn_result})
    single_thread_seconds = measure_trainer(train_duckdb_tree, thread_count=1).seconds
    copy_tables(connection, udf_connection, ["train"])
    udf_seconds = measure_prediction(udf_connection, max_depth, train_duckdb_tree).seconds
    record_comparison(f"prediction, Python UDFs: {case}", "time", udf_seconds, {"scikit-learn": sklearn_result.seconds})
    return case, *cells, format_duration(single_thread_seconds), format_duration(udf_seconds)


def compare_exported_sql(case, connection, max_depth):
    result, sklearn_result = map(
        partial(measure_prediction, connection, max_depth), (train_and_export_sql, train_sklearn_exact)
    )
    return case, *compare_results(f"prediction, exported SQL: {case}", result, {"scikit-learn": sklearn_result})


def main():
    udf_connection = open_udf_connection()
    doubles = tables.store_double_table(2_000_000)
    mixed = tables.generate_mixed_table(1_000_000)
    connections = {table: open_connection(table) for table in (doubles, mixed)}
    rows = (
        compare_predict(f"depth {depth}, {table.title}", connections[table], udf_connection, depth)
        for table, depth in ((doubles, 5), (doubles, 10), (doubles, 16), (mixed, 10))
    )
    header = ["`predict`", "ours", "scikit-learn", "ratio", "ours on one thread", "ours with Python UDFs"]
    print_table(header, rows, "predict")
    rows = (
        compare_exported_sql(f"depth {depth}, {table.title}", connection, depth)
        for table, connection in connections.items()
        for depth in (3, 6)
    )
    print_table(["`tree_sql`", "ours", "scikit-learn", "ratio"], rows, "tree_sql")
