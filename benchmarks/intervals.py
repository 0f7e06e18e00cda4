"""Coverage and interval score on public data, against conformalized quantile regression and two quantile models."""

from pathlib import Path
from typing import NamedTuple

import lightgbm
import numpy as np
import pandas as pd
from mapie.regression import ConformalizedQuantileRegressor
from sklearn.model_selection import train_test_split

from benchmarks.harness import open_connection, print_table
from benchmarks.tables import DATA_DIRECTORY

COVERAGES = (0.8, 0.95)
RANDOM_SPLITS = (
    "abalone",
    "california-housing",
    "diamonds",
    "tabarena/Food_Delivery_Time",
    "raw/board_games",
    "raw/employee_salaries",
    "raw/airbnb",
)
LATER_PERIODS = ("raw/bike_sharing", "raw/vic_elec", "raw/aus_retail", "raw/kc_house")
FUNCTION_BY_KIND = {"boosted": "train_boosted_trees", "forest": "train_forest"}
CALIBRATION_FRACTION = 0.25  # of the training rows, for MAPIE
MAX_CATEGORY_COUNT = 1000  # the peers get no text column with more values


class Quality(NamedTuple):
    coverage: float
    tercile_coverages: list[float]  # from the narrowest intervals to the widest
    score: float  # the width, plus 2 / (1 - coverage) times the distance of a miss (Gneiting and Raftery, 2007)


def measure_quality(targets, lower, upper, coverage):
    is_covered = (lower <= targets) & (targets <= upper)
    distances = np.maximum(lower - targets, 0) + np.maximum(targets - upper, 0)
    terciles = np.array_split((upper - lower).argsort(kind="stable"), 3)
    score = np.mean(upper - lower + 2 / (1 - coverage) * distances)
    return Quality(is_covered.mean(), [is_covered[rows].mean() for rows in terciles], score)


def load_tables(connection, name):
    source = f"'{Path(DATA_DIRECTORY, name)}.parquet'"
    split_column, is_test = ("fold", "fold = 0") if name.startswith("tabarena") else ("is_test", "is_test")
    for table, condition in ("train", f"NOT {is_test}"), ("test", is_test):
        connection.execute(f"CREATE TABLE {table} AS SELECT * EXCLUDE ({split_column}) FROM {source} WHERE {condition}")


def encode_features(connection):
    """Return the training and the test matrix, with times as numbers, and the indices of the categorical columns."""
    frames = [connection.sql(f"SELECT * EXCLUDE (target) FROM {table}").df() for table in ("train", "test")]
    rows = pd.concat(frames, ignore_index=True)
    columns = {}
    categorical_indices = []
    for name, sql_type, *_ in connection.execute("DESCRIBE SELECT * EXCLUDE (target) FROM train").fetchall():
        if sql_type == "VARCHAR":
            if rows[name].nunique() <= MAX_CATEGORY_COUNT:
                categorical_indices.append(len(columns))
                columns[name] = rows[name].astype("category").cat.codes
        elif sql_type.startswith(("DATE", "TIMESTAMP")):
            times = rows[name].dt
            columns[name] = (rows[name] - rows[name].min()).dt.total_seconds()
            columns |= {f"{name}_{part}": getattr(times, part) for part in ("hour", "dayofweek", "dayofyear")}
        elif not sql_type.endswith("]"):
            columns[name] = rows[name].astype(float)
    features = pd.DataFrame(columns).to_numpy(float)
    return features[: len(frames[0])], features[len(frames[0]) :], categorical_indices


def fetch_targets(connection, table):
    return connection.sql(f"SELECT target::DOUBLE AS y FROM {table}").fetchnumpy()["y"]


def measure_peers(connection):
    """Return, for each coverage, the quality of MAPIE and that of a pair of quantile models."""
    features, test_features, categorical_indices = encode_features(connection)
    targets, test_targets = (fetch_targets(connection, table) for table in ("train", "test"))
    fit_rows, calibration_rows = train_test_split(range(len(targets)), test_size=CALIBRATION_FRACTION, random_state=0)

    def fit_quantile(quantile, rows):
        regressor = lightgbm.LGBMRegressor(objective="quantile", alpha=quantile, verbose=-1, n_jobs=1)
        return regressor.fit(features[rows], targets[rows], categorical_feature=categorical_indices)

    median = fit_quantile(0.5, fit_rows)
    results = []
    for coverage in COVERAGES:
        quantiles = (1 - coverage) / 2, (1 + coverage) / 2
        estimators = [*(fit_quantile(quantile, fit_rows) for quantile in quantiles), median]
        mapie = ConformalizedQuantileRegressor(estimators, confidence_level=coverage, prefit=True)
        mapie.conformalize(features[calibration_rows], targets[calibration_rows])
        mapie_bounds = mapie.predict_interval(test_features)[1][:, :, 0].T
        pair_bounds = [fit_quantile(quantile, slice(None)).predict(test_features) for quantile in quantiles]
        results.append([measure_quality(test_targets, *bounds, coverage) for bounds in (mapie_bounds, pair_bounds)])
    return results


def measure_model(connection, kind):
    """Return the quality for each coverage."""
    call = f"{FUNCTION_BY_KIND[kind]}('train', 'target', task := 'regression')"
    connection.execute(f"CREATE OR REPLACE TABLE model AS FROM {call}")
    results = []
    for coverage in COVERAGES:
        query = f"SELECT target::DOUBLE, i.* FROM (SELECT *, predict_interval('model', test, {coverage}) i FROM test)"
        results.append(measure_quality(*connection.sql(query).fetchnumpy().values(), coverage))
    return results


def format_percentages(fractions):
    return ", ".join(f"{100 * fraction:.1f}" for fraction in fractions)


def iter_rows(names):
    for name in names:
        connection = open_connection()
        load_tables(connection, name)
        peer_results = measure_peers(connection)
        for kind in FUNCTION_BY_KIND:
            results = measure_model(connection, kind)
            score_ratios = [
                result.score / min(peer.score for peer in peers)
                for result, peers in zip(results, peer_results, strict=True)
            ]
            yield (
                Path(name).name,
                kind,
                format_percentages(result.coverage for result in results),
                format_percentages(results[0].tercile_coverages),
                format_percentages(peer.coverage for peer in peer_results[0]),
                ", ".join(f"{ratio:.2f}" for ratio in score_ratios),
            )


def main():
    if not DATA_DIRECTORY:
        print("DUCKDB_TREE_DATA is not set.")
        return
    header = [
        "table",
        "model",
        "coverage of 80, 95%",
        "of 80%, by tercile of width",
        "of MAPIE's, the pair's 80%",
        "score over the better peer's, at 80, 95%",
    ]
    print_table(header, iter_rows(RANDOM_SPLITS), "random")
    print_table(header, iter_rows(LATER_PERIODS), "later")
