"""tree_partial_dependence against scikit-learn's brute-force method, on the same grid and models of the same size."""

import numpy as np

from benchmarks import tables
from benchmarks.harness import THREAD_COUNT, Result, compare_results, measure_warm_time, open_connection, print_table

TREE_COUNT = 100
MAX_DEPTH = 6


def list_models():
    """Return each model's title, training call and scikit-learn estimator."""
    from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor

    booster = HistGradientBoostingRegressor(
        max_iter=TREE_COUNT, max_depth=MAX_DEPTH, max_leaf_nodes=None, early_stopping=False
    )
    forest = RandomForestRegressor(TREE_COUNT, max_depth=10, max_features=0.5, n_jobs=THREAD_COUNT)
    return [
        (f"boosted, depth {MAX_DEPTH}", f"train_boosted_trees(max_depth := {MAX_DEPTH}", booster),
        ("forest, depth 10", "train_forest(max_depth := 10, min_leaf_rows := 1", forest),
    ]


def compare_model(connection, title, call, estimator):
    from sklearn.inspection import partial_dependence

    arguments = f"source := 'train', target := 'y', trees := {TREE_COUNT}"
    connection.execute(f"CREATE OR REPLACE TABLE model AS FROM {call}, {arguments})")
    rows = connection.sql("FROM train").df()
    features = rows.drop(columns="y").to_numpy()
    estimator.fit(features, rows["y"])

    def fetch_grid():
        return connection.sql("FROM tree_partial_dependence('model', 'train', 'x0')").fetchnumpy()["value"]

    grid = np.array(fetch_grid())
    seconds = measure_warm_time(fetch_grid)
    peer_seconds = measure_warm_time(
        lambda: partial_dependence(estimator, features, [0], custom_values={0: grid}, method="brute")
    )
    return title, *compare_results(
        f"partial dependence: {title}", Result(seconds), {"scikit-learn": Result(peer_seconds)}
    )


def main():
    table = tables.generate_regression_table(20_000, 10)
    connection = open_connection(table)
    rows = (compare_model(connection, *model) for model in list_models())
    print_table([f"{TREE_COUNT} trees, {table.title}", "ours", "scikit-learn", "ratio"], rows, "speed")
