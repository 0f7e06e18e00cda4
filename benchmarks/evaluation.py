"""Cross-validation of boosted trees against lightgbm.cv, and the reports on a source against `predict`."""

from functools import partial

import numpy as np

from benchmarks import tables
from benchmarks.boosters import LEARNING_RATE, MAX_DEPTH, ROUND_COUNT
from benchmarks.contenders import TableReader
from benchmarks.harness import (
    THREAD_COUNT,
    Result,
    compare_results,
    format_duration,
    format_megabytes,
    format_ratio,
    measure_min_time,
    measure_peak_memory,
    open_connection,
    print_table,
    run_in_subprocess,
)

FOLD_COUNT = 5
MODEL_CALLS = {
    "tree of depth 10": "train_tree('test', 'y', max_depth := 10, prune := 'none')",
    "100 boosted trees": "train_boosted_trees('test', 'y', trees := 100)",
}
REPORT_QUERIES = {
    "predict": "SELECT predict('model', t) FROM {} t",
    "tree_evaluate": "FROM tree_evaluate('model', '{}')",
    "tree_sweep_thresholds": "FROM tree_sweep_thresholds('model', '{}')",
    "tree_detect_drift": "FROM tree_detect_drift('model', '{}')",
}


def cross_validate_duckdb_tree(connection, source):
    """Each `cross_validate_*` function returns the mean log loss of the folds."""
    options = f"trees := {ROUND_COUNT}, max_depth := {MAX_DEPTH}, learning_rate := {LEARNING_RATE}"
    call = f"tree_cross_validate('{source}', 'y', {FOLD_COUNT}, kind := 'boosted', {options})"
    return connection.sql(f"SELECT avg(log_loss) FROM {call}").fetchall()[0][0]


def cross_validate_lightgbm(connection, source, layout):
    """It would score the test rows after every round, so only the last round has a metric."""
    import lightgbm

    features, target = TableReader(connection, None).read_matrix(source)
    parameters = {"objective": "binary", "metric": "None", "num_threads": THREAD_COUNT, "verbose": -1}
    parameters |= {"max_depth": MAX_DEPTH, "num_leaves": 2**MAX_DEPTH, "learning_rate": LEARNING_RATE}
    parameters |= {f"force_{layout}_wise": True, "use_quantized_grad": True, "bin_construct_sample_cnt": 20_000}
    dataset = lightgbm.Dataset(features, target.to_numpy())
    boosters = lightgbm.cv(parameters, dataset, ROUND_COUNT, nfold=FOLD_COUNT, return_cvbooster=True)["cvbooster"]
    return sum(results[0][2] for results in boosters.eval_valid(compute_log_loss)) / FOLD_COUNT


def compute_log_loss(probabilities, dataset):
    return "log_loss", -np.log(np.where(dataset.get_label(), probabilities, 1 - probabilities)).mean(), False


def compare_cross_validation(table):
    connection = open_connection(table)
    connection.execute("CREATE VIEW warm_up AS FROM train LIMIT 200")

    def measure_library(cross_validate):
        cross_validate(connection, "warm_up")
        return Result(*measure_min_time(partial(cross_validate, connection, "train")))

    cross_validate_duckdb_tree(connection, "test")  # loads the kernels for larger tables
    result = measure_library(cross_validate_duckdb_tree)
    peer_result = min(measure_library(partial(cross_validate_lightgbm, layout=layout)) for layout in ("row", "col"))
    job = f"cross-validation: {table.title}"
    return table.title, *compare_results(job, result, {"LightGBM": peer_result}, "log loss")


def measure_reports(table):
    """Return a row for each function, with two cells for each model."""
    connection = open_connection(table)
    rows = {function: [f"`{function}`"] for function in REPORT_QUERIES}

    def run_query(query, source):
        connection.sql(query.format(source)).to_arrow_table()

    for call in MODEL_CALLS.values():
        connection.execute(f"CREATE OR REPLACE TABLE model AS FROM {call}")
        seconds = {}
        for function, query in REPORT_QUERIES.items():
            run_query(query, "test")
            peak_bytes, _, _ = measure_peak_memory(partial(run_query, query, "train"))
            seconds[function], _ = measure_min_time(partial(run_query, query, "train"), budget_seconds=1)
            timing = f"{format_duration(seconds[function])} ({format_ratio(seconds[function] / seconds['predict'])})"
            rows[function] += [timing, format_megabytes(peak_bytes)]
    return list(rows.values())


def main():
    cases = [tables.generate_double_table(row_count, 20) for row_count in (50_000, 500_000)]
    cases.append(tables.generate_integer_table(250_000, 20))
    print_table(["table", "ours", "`lightgbm.cv`", "ratio"], map(compare_cross_validation, cases), "cross-validation")

    table = tables.store_double_table(10_000_000)
    header = [table.title, *(title for model in MODEL_CALLS for title in (model, "peak growth"))]
    print_table(header, run_in_subprocess(measure_reports, table), "reports")
