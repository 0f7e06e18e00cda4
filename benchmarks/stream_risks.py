"""How often a stream tree's default bound splits on a feature other than the best."""

from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from benchmarks.harness import open_connection, print_table, scale_count

ALPHAS = 0.05, 0.5


class RootSplit(NamedTuple):
    row_count: int  # the rows that the root had seen when it split
    feature: str


class SplitRates(NamedTuple):
    wrong_split_rate: float  # the fraction of streams whose root split on a feature other than the best
    split_rate: float


def find_root_split(connection, options):
    """Train on the table `stream`, and return a RootSplit or None. The children count the rows after the split."""
    query = f"""
        SELECT max(row_count) - coalesce(sum(list_sum(bin_counts)), 0) // len(any_value(info)->'$.features[*]'),
            any_value(feature)
        FROM train_stream_tree('stream', 'y', max_depth := 1, leaves := 'majority', {options})"""
    [(row_count, feature)] = connection.sql(query).fetchall()
    return feature and RootSplit(row_count, feature)


def _generate_noisy_copy(rng, y, copy_rate, class_count=2):
    """Return a feature that is `y` with probability `copy_rate`, and otherwise a random class."""
    return np.where(rng.random(len(y)) < copy_rate, y, rng.integers(0, class_count, len(y)))


def _generate_near_tie(rng, row_count):
    y = rng.integers(0, 2, row_count)
    return y, [_generate_noisy_copy(rng, y, 0.5), _generate_noisy_copy(rng, y, 0.49)]


def _generate_anticorrelated_near_tie(rng, row_count):
    """The two features err on disjoint rows, which maximizes the variance of their difference."""
    y = rng.integers(0, 2, row_count)
    uniform = rng.random(row_count)
    return y, [y ^ (uniform < 0.25), y ^ (uniform > 0.745)]


def _generate_many_near_ties(rng, row_count):
    y = rng.integers(0, 2, row_count)
    return y, [rng.normal(y * (0.6 if j else 0.7)) for j in range(10)]


def _generate_weak_signal(rng, row_count):
    y = rng.integers(0, 2, row_count)
    categorical_noise = [np.char.add("c", rng.integers(0, size, row_count).astype("U2")) for size in (10, 40)]
    return y, [_generate_noisy_copy(rng, y, 0.05), *rng.random((8, row_count)), *categorical_noise]


def _generate_imbalanced_classes(rng, row_count):
    y = (rng.random(row_count) < 0.01).astype(int)
    return y, [rng.normal(y * shift) for shift in (2.5, 2.0, 0, 0, 0, 0)]


def _generate_many_classes(rng, row_count):
    y = rng.integers(0, 26, row_count)
    return y, [_generate_noisy_copy(rng, y, copy_rate, 26) for copy_rate in (0.5, 0.45, 0.45)]


# Each function returns a target and features, of which the first has the highest true gain.
SCENARIOS = {
    "a close second": _generate_near_tie,
    "a close second that errs on other rows": _generate_anticorrelated_near_tie,
    "nine close seconds": _generate_many_near_ties,
    "a faint feature among ten useless ones": _generate_weak_signal,
    "a class of 1%": _generate_imbalanced_classes,
    "26 classes": _generate_many_classes,
}


def measure_split_rates(connection, scenario, *, alpha, trial_count, row_count, tie=0):
    rng = np.random.default_rng(0)
    splits = []
    for _ in range(trial_count):
        y, features = SCENARIOS[scenario](rng, row_count)
        connection.register("stream", pa.table({"y": y} | {f"x{j}": values for j, values in enumerate(features)}))
        if split := find_root_split(connection, f"alpha := {alpha}, tie := {tie}, check_every := 20"):
            splits.append(split)
    connection.unregister("stream")
    wrong_split_count = sum(split.feature != "x0" for split in splits)
    return SplitRates(wrong_split_count / trial_count, len(splits) / trial_count)


def main():
    trial_count = scale_count(200)
    row_count = 50_000
    measure_rates = partial(measure_split_rates, open_connection(), trial_count=trial_count, row_count=row_count)

    def measure_scenario(scenario):
        results = [measure_rates(scenario, alpha=alpha) for alpha in ALPHAS]
        return scenario, *(f"{rate:.1%}" for rates in results for rate in (rates.split_rate, rates.wrong_split_rate))

    titles = [title for alpha in ALPHAS for title in (f"split at `alpha := {alpha}`", "on a wrong feature")]
    print_table([f"{trial_count} streams of {row_count:,} rows", *titles], map(measure_scenario, SCENARIOS), "rates")
