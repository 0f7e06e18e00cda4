"""Claim frequency with an exposure on motor_claims, against LightGBM with an offset. Both have default settings."""

from pathlib import Path

import numpy as np

from benchmarks.harness import THREAD_COUNT, format_duration, measure_min_time, open_connection, print_table
from benchmarks.recording import record_comparison
from benchmarks.tables import DATA_DIRECTORY


def predict_with_duckdb_tree(connection):
    """Each `predict_with_*` function trains, and returns the expected claims of the test rows."""
    call = "train_boosted_trees('train', 'target', loss := 'poisson', exposure := 'Exposure')"
    connection.execute(f"CREATE OR REPLACE TABLE model AS FROM {call}")
    return connection.sql("SELECT predict('model', test) AS claims FROM test").fetchnumpy()["claims"]


def predict_with_lightgbm(connection):
    """With `init_score`, LightGBM fits no intercept, so the offset includes the mean rate."""
    import lightgbm

    rows = connection.sql("SELECT *, false AS is_test FROM train UNION ALL SELECT *, true FROM test").df()
    is_test = rows.pop("is_test")
    claims = rows.pop("target")
    exposures = rows.pop("Exposure")
    features = rows.astype(dict.fromkeys(rows.select_dtypes(exclude="number"), "category"))
    offsets = np.log(exposures * claims[~is_test].sum() / exposures[~is_test].sum())
    estimator = lightgbm.LGBMRegressor(objective="poisson", n_jobs=THREAD_COUNT, verbose=-1)
    estimator.fit(features[~is_test], claims[~is_test], init_score=offsets[~is_test])
    return np.exp(offsets[is_test] + estimator.predict(features[is_test], raw_score=True)).to_numpy()


def main():
    from sklearn.metrics import mean_poisson_deviance

    if not DATA_DIRECTORY:
        print("Skipped, because DUCKDB_TREE_DATA is not set.")
        return
    connection = open_connection()
    path = str(Path(DATA_DIRECTORY, "insurance", "motor_claims.parquet"))
    for name, is_test in {"train": False, "test": True}.items():
        query = f"CREATE TABLE {name} AS SELECT * EXCLUDE (is_test) FROM read_parquet(?) WHERE is_test = ?"
        connection.execute(query, [path, is_test])
    actual = connection.sql("SELECT target FROM test").fetchnumpy()["target"]
    rows = []
    deviances = {}
    for library, predict in {"ours": predict_with_duckdb_tree, "LightGBM": predict_with_lightgbm}.items():
        seconds, predicted = measure_min_time(lambda predict=predict: predict(connection))
        deviances[library] = mean_poisson_deviance(actual, predicted)
        total_error = predicted.sum() / actual.sum() - 1
        rows.append([library, f"{deviances[library]:.4f}", f"{total_error:+.1%}", format_duration(seconds)])
    record_comparison("exposure: motor_claims", "Poisson deviance", deviances.pop("ours"), deviances)
    print_table(["motor_claims", "test Poisson deviance", "error of the total", "time"], rows, "accuracy")
