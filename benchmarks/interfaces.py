"""Training to depth 10 from a Parquet file, and storing its predictions, through each interface.

SQL and Flight are warm. The command line, dbt and the LightGBM script start a new process for each run.
"""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from pyarrow import flight

from benchmarks.flight import fetch_table, run_server
from benchmarks.harness import (
    THREAD_COUNT,
    format_duration,
    format_ratio,
    measure_warm_time,
    open_connection,
    print_table,
)
from benchmarks.recording import record_comparison
from benchmarks.tables import generate_double_table, store_double_table

QUERIES = {
    "model": "FROM train_tree('{path}', 'y', max_depth := 10, min_leaf_rows := 20)",
    "scores": "SELECT *, predict('model', t) AS prediction FROM '{path}' t",
}
DBT_FILES = {
    "dbt_project.yml": "{name: timed, profile: timed, flags: {send_anonymous_usage_stats: false}}",
    "profiles.yml": "timed: {outputs: {default: {type: duckdb, path: dbt.duckdb, plugins: [module: duckdb_tree.dbt]}}}",
    "models/constant.sql": "SELECT 1 AS one",
}
LIGHTGBM_PREAMBLE = """import lightgbm, pyarrow.parquet as pq
rows = pq.read_table('rows.parquet'); x = rows.drop_columns('y')
"""
LIGHTGBM_SCRIPTS = [
    f"""settings = dict(objective='l2', learning_rate=1, max_depth=10, num_leaves=1024, bin_construct_sample_cnt=20000,
    enable_bundle=False, force_row_wise=True, num_threads={THREAD_COUNT}, verbose=-1)
lightgbm.train(settings, lightgbm.Dataset(x, rows['y']), 1, keep_training_booster=True).save_model('model.txt')""",
    """predictions = lightgbm.Booster(model_file='model.txt').predict(x) > 0.5
pq.write_table(rows.append_column('prediction', [predictions]), 'scores.parquet', use_dictionary=False)""",
]


def format_statements(directory):
    path = Path(directory, "rows.parquet")
    return [f"CREATE OR REPLACE TABLE {name} AS {query.format(path=path)}" for name, query in QUERIES.items()]


def measure_sql(directory):
    with open_connection() as connection:
        return [measure_warm_time(partial(connection.execute, sql)) for sql in format_statements(directory)]


def measure_flight(directory):
    with run_server("--data-dir", directory) as (uri, _), flight.connect(uri) as client:
        return [measure_warm_time(partial(fetch_table, client, sql)) for sql in format_statements(directory)]


def measure_python_commands(directory, argument_lists):
    environment = os.environ | {"DO_NOT_TRACK": "1"}
    run_command = partial(subprocess.run, cwd=directory, env=environment, check=True, capture_output=True)
    return [measure_warm_time(partial(run_command, [sys.executable, *arguments]), 1) for arguments in argument_lists]


def measure_cli(directory):
    train = "train rows.parquet y --max-depth 10 --min-leaf-rows 20 -o model.parquet"
    predict = "predict model.parquet rows.parquet -o scores.parquet"
    return measure_python_commands(directory, [["-m", "duckdb_tree", *command.split()] for command in (train, predict)])


def measure_lightgbm(directory):
    return measure_python_commands(directory, [["-c", LIGHTGBM_PREAMBLE + script] for script in LIGHTGBM_SCRIPTS])


def measure_dbt(directory, models=tuple(QUERIES)):
    Path(directory, "models").mkdir(exist_ok=True)
    model_files = {f"models/{name}.sql": query.format(path="rows.parquet") for name, query in QUERIES.items()}
    for name, text in (DBT_FILES | model_files).items():
        Path(directory, name).write_text("{{ config(materialized='table') }}\n" * name.endswith(".sql") + text)
    return measure_python_commands(directory, [["-m", "dbt.cli.main", "run", "--select", name] for name in models])


# Each function takes the directory of rows.parquet, and returns the seconds for training and for prediction.
INTERFACES = {
    "SQL": measure_sql,
    "Flight": measure_flight,
    "dbt": measure_dbt,
    "command line": measure_cli,
    "LightGBM script": measure_lightgbm,
}


def iter_rows():
    for table in (generate_double_table(2_000, 20), store_double_table(2_000_000)):
        with tempfile.TemporaryDirectory() as directory:
            open_connection().sql(table.train_sql).to_parquet(f"{directory}/rows.parquet")
            columns = [measure_interface(directory) for measure_interface in INTERFACES.values()]
        for step, *durations in zip(("train", "predict"), *columns, strict=True):
            case = f"{step}, {table.title}"
            cli_seconds, lightgbm_seconds = durations[-2:]
            record_comparison(f"command line: {case}", "time", cli_seconds, {"LightGBM": lightgbm_seconds})
            yield case, *map(format_duration, durations), f"**{format_ratio(lightgbm_seconds / cli_seconds)}**"
    with tempfile.TemporaryDirectory() as directory:
        [seconds] = measure_dbt(directory, ["constant"])
    yield "a model of one constant", *(format_duration(seconds) if name == "dbt" else "" for name in INTERFACES), ""


def main():
    print_table(["job", *INTERFACES, "ratio of the last two"], iter_rows(), "speed")
