"""Isolation forests against scikit-learn's, all with default options: labelled anomalies, planted rows and speed."""

from statistics import mean

import numpy as np
import pyarrow as pa
from scipy.stats import rankdata
from sklearn.ensemble import IsolationForest
from sklearn.metrics import average_precision_score, roc_auc_score

from benchmarks import tables
from benchmarks.harness import (
    THREAD_COUNT,
    Result,
    compare_results,
    measure_warm_time,
    open_connection,
    print_table,
    scale_count,
)

SEEDS = range(3)
# In both lists, the design was chosen on every other table, starting with the first.
LABELLED_TABLES = (
    *("annthyroid", "breastw", "cardio", "ionosphere", "mammography"),
    *("optdigits", "shuttle", "spambase", "vowels", "wilt"),
)
PLANTED_TABLES = "diamonds", "abalone", "california-housing", "adult", "satimage", "electricity"
PLANTED_FRACTION = 0.005
MIN_RANK_DISTANCE = 0.3
ORDINARY_RANKS = 0.05, 0.95


def score_with_duckdb(connection, seed=0):
    connection.execute(f"CREATE OR REPLACE TABLE model AS FROM train_isolation_forest('t', seed := {seed})")
    return connection.sql("SELECT predict('model', t) AS score FROM t").fetchnumpy()["score"]


def score_with_sklearn(connection, seed=0):
    matrix = np.column_stack(list(connection.sql("FROM t").fetchnumpy().values()))
    return -IsolationForest(random_state=seed, n_jobs=THREAD_COUNT).fit(matrix).score_samples(matrix)


def load_labelled_table(connection, name):
    """Create `t`, and return whether each row is an anomaly."""
    path = f"{tables.DATA_DIRECTORY}/anomaly/{name}.parquet"
    connection.execute(f"CREATE OR REPLACE TABLE t AS SELECT * EXCLUDE (target) FROM '{path}'")
    return connection.sql(f"SELECT target FROM '{path}'").fetchnumpy()["target"]


def load_planted_table(connection, name):
    """Create `t`, with text as codes, in which some rows have another row's value in the most correlated column.

    That value is ordinary, but far from the row's own. Return whether each row was changed.
    """
    features = "COLUMNS(lambda name: name NOT IN ('class', 'target', 'is_test'))"
    frame = connection.sql(f"SELECT {features} FROM '{tables.DATA_DIRECTORY}/{name}.parquet'").df().dropna()
    columns = np.array([frame[key] if frame[key].dtype.kind in "fiu" else frame[key].factorize()[0] for key in frame])
    ranks = rankdata(columns, axis=1) / len(frame)
    correlations = np.abs(np.corrcoef(ranks)) - np.eye(len(columns))
    column = correlations.max(axis=1).argmax()
    is_ordinary = (ORDINARY_RANKS[0] < ranks[column]) & (ranks[column] < ORDINARY_RANKS[1])
    generator = np.random.default_rng(0)
    is_planted = generator.random(len(frame)) < PLANTED_FRACTION
    values = columns[column].copy()
    for row in is_planted.nonzero()[0]:
        is_distant = np.abs(ranks[column] - ranks[column, row]) > MIN_RANK_DISTANCE
        columns[column, row] = generator.choice(values[is_ordinary & is_distant])
    connection.execute("DROP TABLE IF EXISTS t")
    connection.from_arrow(pa.table(list(columns), names=list(frame))).create("t")
    return is_planted


def iter_quality_rows(connection, names, load_table, compute_metric):
    """Yield each table's mean metric over the seeds, and then the means over the tables."""
    results = []
    for name in names:
        labels = load_table(connection, name)
        scorers = score_with_duckdb, score_with_sklearn
        results.append([mean(compute_metric(labels, score(connection, seed)) for seed in SEEDS) for score in scorers])
        yield name, *(f"{value:.3f}" for value in results[-1])
    subsets = {"mean, tables used in design": results[::2], "mean, other tables": results[1::2], "mean": results}
    for title, subset in subsets.items():
        yield f"**{title}**", *(f"{value:.3f}" for value in np.mean(subset, axis=0))


def print_quality_tables():
    connection = open_connection()
    rows = iter_quality_rows(connection, LABELLED_TABLES, load_labelled_table, roc_auc_score)
    print_table(["ROC AUC", "ours", "scikit-learn"], rows, "labelled")
    rows = iter_quality_rows(connection, PLANTED_TABLES, load_planted_table, average_precision_score)
    print_table(["average precision", "ours", "scikit-learn"], rows, "planted")


def iter_speed_rows(connection):
    def compare_times(case):
        ours = Result(measure_warm_time(lambda: score_with_duckdb(connection), 1))
        peer = Result(measure_warm_time(lambda: score_with_sklearn(connection), 1))
        return case, *compare_results(f"isolation forest: {case}", ours, {"scikit-learn": peer})

    for name in LABELLED_TABLES if tables.DATA_DIRECTORY else ():
        load_labelled_table(connection, name)
        yield compare_times(name)
    table = tables.generate_double_table(scale_count(1_000_000, 10_000), 20)
    table.create_tables(connection)
    connection.execute("CREATE OR REPLACE TABLE t AS SELECT * EXCLUDE (y) FROM train")
    yield compare_times(table.title)


def main():
    if tables.DATA_DIRECTORY:
        print_quality_tables()
    print_table(["table", "ours", "scikit-learn", "ratio"], iter_speed_rows(open_connection()), "speed")
