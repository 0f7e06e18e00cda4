"""The scikit-learn estimators beside LightGBM's, on pandas data frames."""

from lightgbm import LGBMClassifier

from benchmarks.harness import (
    ACCURACY,
    THREAD_COUNT,
    Result,
    compare_results,
    measure_warm_time,
    open_connection,
    print_table,
)
from benchmarks.tables import generate_double_table, generate_mixed_table
from duckdb_tree.sklearn import BoostedTreesClassifier


def create_estimators():
    """Return ours and LightGBM's, with the same number and size of trees."""
    shared = {"learning_rate": 0.1, "max_depth": 6, "n_jobs": THREAD_COUNT}
    ours = BoostedTreesClassifier(
        trees=100, min_leaf_rows=20, row_fraction=1, feature_fraction=1, derived_features=False, **shared
    )
    return ours, LGBMClassifier(n_estimators=100, min_child_samples=20, num_leaves=64, verbose=-1, **shared)


def load_frame(connection, name):
    """Return the features and the target. LightGBM accepts text only as categories, so both libraries get those."""
    frame = connection.table(name).df()
    target = frame.pop("y")
    return frame.astype(dict.fromkeys(frame.select_dtypes(exclude="number"), "category")), target


def measure_estimator(estimator, train, test):
    """Return the result of each job, by its name."""
    test_frame, _ = test
    fit_seconds = measure_warm_time(lambda: estimator.fit(*train))
    results = {"fit": Result(fit_seconds, 100 * estimator.score(*test))}
    rows_by_job = {f"predict {len(test_frame):,} rows": test_frame, "predict one row": test_frame[:1]}
    if test_frame.select_dtypes(exclude="number").empty:
        rows_by_job["predict one NumPy row"] = test_frame[:1].to_numpy()
    for job, rows in rows_by_job.items():
        results[job] = Result(measure_warm_time(lambda rows=rows: estimator.predict_proba(rows), 1.0))
    return results


def iter_rows():
    for table in (
        generate_double_table(2000, 20),
        generate_mixed_table(2000),
        generate_double_table(500_000, 20),
        generate_mixed_table(200_000),
    ):
        with open_connection(table) as connection:
            train = load_frame(connection, "train")
            test = load_frame(connection, "test")
        ours, peer = (measure_estimator(estimator, train, test) for estimator in create_estimators())
        for job, result in ours.items():
            metric = ACCURACY if job == "fit" else None
            cells = compare_results(f"estimators: {job}, {table.title}", result, {"LightGBM": peer[job]}, metric)
            yield table.title, job, *cells


def main():
    print_table(["table", "job", "`BoostedTreesClassifier`", "`LGBMClassifier`", "ratio"], iter_rows(), "speed")
