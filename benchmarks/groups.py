"""A tree for each of 1,000 groups of 1,000 rows, whose rows are shuffled, against a Python loop over the groups."""

from concurrent.futures import ThreadPoolExecutor

import lightgbm
import numpy as np
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from benchmarks.harness import (
    THREAD_COUNT,
    Result,
    compare_results,
    format_duration,
    format_ratio,
    measure_min_time,
    open_connection,
    print_table,
    scale_count,
)
from benchmarks.tables import generate_double_table, generate_integer_table, generate_regression_table

ROW_COUNT = 1_000_000
GROUP_COUNT = scale_count(1_000, 10)
LOOP_FRACTION = 0.1  # of the groups, on which a loop is timed


def measure_loop(fit_model, groups, thread_count):
    """Return the seconds for all groups, extrapolated from LOOP_FRACTION of them."""
    sample = groups[: round(LOOP_FRACTION * len(groups))]
    fit_model(*sample[0])
    with ThreadPoolExecutor(thread_count) as executor:
        seconds, _ = measure_min_time(lambda: list(executor.map(fit_model, *zip(*sample, strict=True))), 0.5)
    return seconds * len(groups) / len(sample)


def measure_table(table, is_regression):
    """Return a row of the table of training, and one of the table of scoring."""
    connection = open_connection()
    connection.execute(
        f"""CREATE TABLE plain AS {table.train_sql};
        CREATE TABLE grouped AS SELECT *, (row_number() OVER (ORDER BY hash(rowid)) % {GROUP_COUNT})::INTEGER AS g
        FROM plain ORDER BY rowid"""
    )

    def measure_query(query, max_runs):
        return measure_min_time(lambda: connection.execute(query).fetchall(), max_runs=max_runs)[0]

    columns = connection.execute("SELECT * EXCLUDE (g) FROM grouped ORDER BY g").fetchnumpy()
    targets = columns.pop("y")
    features = np.column_stack(list(columns.values())).astype(np.float64)
    groups = list(zip(np.array_split(features, GROUP_COUNT), np.array_split(targets, GROUP_COUNT), strict=True))
    sklearn_tree = DecisionTreeRegressor if is_regression else DecisionTreeClassifier
    settings = {"objective": "l2" if is_regression else "binary", "learning_rate": 1, "num_threads": 1, "verbose": -1}

    def fit_sklearn(x, y):
        return sklearn_tree(min_samples_leaf=5 if is_regression else 1).fit(x, y)

    def fit_lightgbm(x, y):
        return lightgbm.train(settings, lightgbm.Dataset(x, y), num_boost_round=1)

    loop_results = {
        name: Result(min(measure_loop(fit_model, groups, thread_count) for thread_count in {1, THREAD_COUNT}))
        for name, fit_model in {"scikit-learn": fit_sklearn, "LightGBM": fit_lightgbm}.items()
    }
    train = "CREATE OR REPLACE TABLE {} AS FROM train_tree('{}', 'y'{})"
    connection.execute("CREATE VIEW few_groups AS FROM grouped WHERE g < 3")
    connection.execute(train.format("models", "few_groups", ", group_by := 'g'"))
    connection.execute(train.format("model", "few_groups", ""))
    connection.execute("SELECT max(predict('models', r)), max(predict('model', r)) FROM few_groups AS r").fetchall()
    seconds = measure_query(train.format("models", "grouped", ", group_by := 'g'"), 3)
    training = compare_results(f"a tree for each group: {table.title}", Result(seconds), loop_results)

    connection.execute(train.format("model", "plain", ""))
    scoring = []
    for max_runs in (1, 20):
        one, many = (
            measure_query(f"SELECT max(predict('{m}', r)) FROM grouped r", max_runs) for m in ("model", "models")
        )
        scoring += [format_duration(one), f"{format_duration(many)} ({format_ratio(many / one)})"]
    return [table.title, *training], [table.title, *scoring]


def main():
    tables = [
        (generate_double_table(ROW_COUNT, 10), False),
        (generate_double_table(ROW_COUNT, 20), False),
        (generate_regression_table(ROW_COUNT, 10), True),
        (generate_integer_table(ROW_COUNT, 10), False),
    ]
    training, scoring = zip(*(measure_table(*table) for table in tables), strict=True)
    print_table(["table", "ours", "scikit-learn", "LightGBM", "ratio"], training, "training")
    calls = [f"{models}, {call}" for call in ("first call", "later calls") for models in ("one model", "all groups")]
    print_table(["`predict`", *calls], scoring, "prediction")
