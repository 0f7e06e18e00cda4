"""Reproductions of the published experiments with stream trees."""

from functools import partial
from itertools import pairwise

import numpy as np

from benchmarks import harness
from benchmarks.harness import format_megabytes, print_table, scale_count
from benchmarks.stream_risks import find_root_split
from benchmarks.tables import MIN_ROW_COUNT, TEST_ROW_COUNT

FEATURE_COUNT = 15
PUBLISHED_OPTIONS = "bound := 'gaussian', alpha := 1e-7, tie := 0.05, leaves := 'majority'"
DEFAULT_OPTIONS = "bound := NULL"
BOUNDS = "hoeffding", "observed", "gaussian", "mcdiarmid"


def generate_concept(seed):
    """Label all 2¹⁵ binary rows by a random tree, whose nodes from depth 3 on are leaves with probability 0.15."""
    rng = np.random.default_rng(seed)
    labels = np.empty(2**FEATURE_COUNT, np.int8)

    def label_subtree(rows, unused_features):
        if not unused_features or (FEATURE_COUNT - len(unused_features) >= 3 and rng.random() < 0.15):
            labels[rows] = rng.integers(2)
            return
        feature = rng.choice(sorted(unused_features))
        feature_values = (rows >> feature) & 1  # the bits of a row's index are its features
        for value in (0, 1):
            label_subtree(rows[feature_values == value], unused_features - {feature})

    label_subtree(np.arange(len(labels)), set(range(FEATURE_COUNT)))
    return labels


def create_stream_view(connection, name, concept, start, stop, noise_rate=0.0):
    """A view stores no rows. Each feature value and label is replaced by a random bit with probability `noise_rate`."""

    def add_noise(sql, seed):
        bits = f"hash(hash(i * 31 + {seed}))"
        return f"if({bits} % 1000 < {1000 * noise_rate}, ({bits} >> 40 & 1)::INTEGER, {sql})" if noise_rate else sql

    columns = [f"{add_noise(f'bits >> {feature} & 1', feature)} AS x{feature}" for feature in range(FEATURE_COUNT)]
    label = add_noise(f"get_bit('{''.join(map(str, concept))}'::BIT, bits)", FEATURE_COUNT)
    rows = f"SELECT i, (hash(i) >> {64 - FEATURE_COUNT})::INTEGER AS bits FROM range({start}, {stop}) AS numbers(i)"
    connection.execute(f"CREATE OR REPLACE VIEW {name} AS SELECT {', '.join(columns)}, {label} AS y FROM ({rows})")


def fit_model(connection, model, options, is_update=False):
    call = f"update_stream_tree('{model}', 'stream')" if is_update else f"train_stream_tree('stream', 'y', {options})"
    connection.execute(f"CREATE OR REPLACE TABLE {model} AS FROM {call}")


def evaluate_model(connection, model):
    """Return the accuracy on noise-free rows in percent."""
    [(accuracy,)] = connection.sql(f"SELECT accuracy FROM tree_evaluate('{model}', 'test')").fetchall()
    return f"{100 * accuracy:.2f}"


def iter_learning_curve_rows(connection, concept, row_counts):
    """Update both models to each row count. Only the one with the published options takes the last step."""
    leaf_limit = f", max_leaves := {2**FEATURE_COUNT}"
    for start, stop in pairwise([0, *row_counts]):
        create_stream_view(connection, "stream", concept, start, stop)
        initial_bytes = harness.get_private_memory()
        fit_step = partial(fit_model, connection, "published", PUBLISHED_OPTIONS + leaf_limit, is_update=start > 0)
        peak_bytes, _, _ = harness.measure_peak_memory(fit_step)
        [(leaf_count,)] = connection.sql("SELECT count(*) FROM published WHERE is_leaf").fetchall()
        accuracies = [evaluate_model(connection, "published"), ""]
        if stop < row_counts[-1]:
            fit_model(connection, "defaults", DEFAULT_OPTIONS + leaf_limit, is_update=start > 0)
            accuracies[1] = evaluate_model(connection, "defaults")
        yield f"{stop:,}", *accuracies, f"{leaf_count:,}", format_megabytes(initial_bytes + peak_bytes)


def iter_noise_rows(connection, concept, row_count):
    for noise_percent in range(0, 51, 10):
        create_stream_view(connection, "noisy", concept, 0, row_count, noise_percent / 100)
        connection.execute("CREATE OR REPLACE TEMP TABLE stream AS FROM noisy")
        fit_model(connection, "published", PUBLISHED_OPTIONS)
        fit_model(connection, "defaults", DEFAULT_OPTIONS)
        connection.execute("DROP TABLE temp.stream")
        yield noise_percent, evaluate_model(connection, "published"), evaluate_model(connection, "defaults")


def iter_bound_rows(connection, row_count, seeds=range(6)):
    for seed in seeds:
        create_stream_view(connection, "stream", generate_concept(seed), 0, row_count)
        splits = [find_root_split(connection, f"bound := '{bound}', alpha := 0.1, tie := 0") for bound in BOUNDS]
        yield (
            f"random tree {seed + 1}",
            *(f"{split.row_count:,}" if split else f"over {row_count:,}" for split in splits),
        )


def main():
    connection = harness.open_connection()
    concept = generate_concept(0)
    learners = ["Gaussian bound", "defaults"]
    create_stream_view(connection, "test", concept, -TEST_ROW_COUNT, 0)
    row_count = scale_count(1_000_000, MIN_ROW_COUNT)
    header = [f"noise in {row_count:,} rows, %", *learners]
    print_table(header, iter_noise_rows(connection, concept, row_count), "noise")
    header = ["rows before the first split", *(f"`'{bound}'`" for bound in BOUNDS)]
    print_table(header, iter_bound_rows(connection, 2 * row_count), "bounds")
    row_counts = sorted({scale_count(10**exponent, MIN_ROW_COUNT) for exponent in range(4, 10)})
    header = ["rows", *learners, "leaves with the Gaussian bound", "peak memory of the process"]
    print_table(header, iter_learning_curve_rows(connection, concept, row_counts), "learning curve")
