"""Training one binned tree from a DuckDB table, and the comparison that other suites share."""

import time
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from benchmarks import tables
from benchmarks.contenders import BINNED_BASELINES, TrainingConfig, train_duckdb_tree
from benchmarks.harness import (
    ACCURACY,
    BUDGET_SECONDS,
    Result,
    compare_results,
    copy_tables,
    format_result,
    measure_min_time,
    open_connection,
    open_udf_connection,
    print_table,
)

VARIANT_BUDGET_SECONDS = 6  # after which a library starts no further variant
UDF_TITLE = "ours with Python UDFs"


@dataclass(frozen=True)
class TrainingCase:
    table: tables.BenchmarkTable | None  # None if a public table is not available
    config: TrainingConfig = field(default_factory=TrainingConfig)
    baselines: dict = field(default_factory=dict)  # a library's variants for this case only, or None to skip it
    remark: str = ""


def add_positive_class(connection, config):
    if config.is_regression:
        return config
    [(majority_class,)] = connection.sql("SELECT y FROM train GROUP BY y ORDER BY count(*) DESC, y LIMIT 1").fetchall()
    return replace(config, positive_class=majority_class)


@contextmanager
def use_sample(connection, row_count):
    """Replace `train` by its first `row_count` rows."""
    connection.execute(f"ALTER TABLE train RENAME TO all_rows; CREATE TABLE train AS FROM all_rows LIMIT {row_count}")
    yield
    connection.execute("DROP TABLE train; ALTER TABLE all_rows RENAME TO train")


def compute_score(connection, config, predict_table):
    """Return the test RMSE, or the test accuracy in percent."""
    predictions = np.asarray(predict_table("test"))
    targets = connection.sql("SELECT y FROM test").to_arrow_table()[0].to_numpy()
    if config.is_regression:
        return np.sqrt(np.mean((predictions - targets) ** 2))
    predictions = predictions.astype(str)
    targets = targets.astype(str)
    positive_class = str(config.positive_class)
    if config.is_one_vs_rest:
        predictions = predictions == positive_class
        targets = targets == positive_class
    return 100 * np.mean(predictions == targets)


def measure_training(connection, config, variants):
    """Return the Result of the fastest variant. They run in the order of their times on a tenth of the rows."""
    trainers = [partial(train_model, connection, config) for train_model in variants]
    with use_sample(connection, max(len(connection.table("train")) // 10, tables.MIN_ROW_COUNT)):
        trainers[0]()  # imports the library
        if len(trainers) > 1:
            trainers.sort(key=lambda trainer: measure_min_time(trainer, max_runs=1)[0])

    def measure_trainer(trainer):
        seconds, predict_table = measure_min_time(trainer, BUDGET_SECONDS / len(trainers))
        return Result(seconds, compute_score(connection, config, predict_table))

    deadline = time.monotonic() + VARIANT_BUDGET_SECONDS
    return min(measure_trainer(trainer) for trainer in trainers if time.monotonic() < deadline)


def measure_duckdb_tree(connection, config, train_model):
    train_model(connection, config)  # on all rows, since the choice of kernels depends on their count
    seconds, predict_table = measure_min_time(partial(train_model, connection, config))
    return Result(seconds, compute_score(connection, config, predict_table))


def compare_training(group, cases, baselines, train_models=None, udf_connection=None):
    """Print a row for each case. Ours is the fastest of `train_models`; if there are several, each has a column."""
    train_models = train_models or {"ours": train_duckdb_tree}
    extra_titles = [*(train_models if len(train_models) > 1 else []), *([UDF_TITLE] if udf_connection else [])]

    def measure_case(case):
        with open_connection(case.table) as connection:
            config = add_positive_class(connection, case.config)
            our_results = {name: measure_duckdb_tree(connection, config, train) for name, train in train_models.items()}
            result = min(our_results.values())
            if udf_connection:
                copy_tables(connection, udf_connection)
                our_results[UDF_TITLE] = measure_duckdb_tree(udf_connection, config, train_duckdb_tree)
            results = {
                library: variants and measure_training(connection, config, variants)
                for library, variants in (baselines | case.baselines).items()
            }
            [(label_count,)] = connection.sql("SELECT count(DISTINCT y) FROM test").fetchall()
        is_partial_job = config.is_one_vs_rest and not config.is_regression and label_count > 2
        title = ", ".join(filter(None, [case.table.title, case.remark]))
        if is_partial_job:
            title += " †"
        metric = "RMSE" if config.is_regression else ACCURACY
        extra_cells = (format_result(our_results[name], metric) for name in extra_titles)
        return title, *compare_results(f"{group}: {title}", result, results, metric), *extra_cells

    rows = (measure_case(case) for case in cases if case.table)
    print_table(["table", "ours", *baselines, "ratio", *extra_titles], rows, "speed")


def main():
    udf_connection = open_udf_connection()
    cases = [
        TrainingCase(tables.store_double_table(2_000_000)),
        TrainingCase(tables.generate_integer_table(2_000_000, 40)),
        TrainingCase(tables.generate_double_table(50_000, 400)),
        TrainingCase(tables.generate_mixed_table(1_000_000)),
        TrainingCase(tables.find_public_table("covertype")),
        TrainingCase(tables.generate_double_table(2_000, 20)),
        TrainingCase(tables.generate_regression_table(2_000_000, 20), TrainingConfig(is_regression=True)),
    ]
    compare_training("one tree", cases, BINNED_BASELINES, udf_connection=udf_connection)
