"""Lookahead against a brute-force search, the greedy tree, SQL recounts and tables with a known best tree."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from duckdb_tree.learners.lookahead import planner, refinement
from tests.support.reference import assert_counts_match_sql, enumerate_left_sets
from tests.support.sql import (
    assert_query_error,
    count_errors,
    drop_info,
    fetch_info,
    fetch_nodes,
    fetch_rows,
    fetch_value,
)
from tests.support.tables import UNIFORM, create_mixed_table, format_uniform_sql, generate_tables

UNPRUNED = "algorithm := 'lookahead', prune := 'none'"


def train_tree(connection, options, source="t"):
    connection.execute(f"CREATE OR REPLACE TABLE m AS FROM train_tree('{source}', 'y', {options})")
    return fetch_nodes(connection)


def sum_loss(tree):
    return sum(node["weight"] * node["impurity"] for node in tree if node["is_leaf"])


def count_leaves(tree):
    return sum(node["is_leaf"] for node in tree)


def create_uniform_table(connection, row_count, feature_count, target_sql):
    features = ", ".join(f"{format_uniform_sql(100 + index)} AS x{index}" for index in range(feature_count))
    connection.execute(
        f"""CREATE OR REPLACE TABLE t AS SELECT * EXCLUDE (i), {target_sql} AS y
        FROM (SELECT i, {features} FROM range({row_count}) AS numbers(i))"""
    )


def find_min_loss(columns, targets, weights, criterion, min_leaf_rows, max_leaves):
    """Enumerate every tree of depth 2. `targets` has a column for each class, or one for regression."""
    masks = [
        np.array([value in left_values for value in values])
        for values, is_categorical in columns
        for left_values in enumerate_left_sets(values, is_categorical)
    ]

    def compute_loss(rows):
        if rows.sum() < min_leaf_rows:
            return np.inf
        weight, means = weights[rows].sum(), np.average(targets[rows], axis=0, weights=weights[rows])
        if criterion == "entropy":
            return -weight * (means * np.log2(means + (means == 0))).sum()
        return weights[rows] @ ((targets[rows] - means) ** 2).sum(axis=1)

    def compute_split_loss(rows):
        return min(compute_loss(rows & mask) + compute_loss(rows & ~mask) for mask in masks)

    losses = [compute_loss(np.ones(len(weights), bool))]
    for mask in masks:
        left, right = ([compute_loss(rows), compute_split_loss(rows)] for rows in (mask, ~mask))
        losses += [left[i] + right[j] for i in range(2) for j in range(2) if 2 + i + j <= max_leaves]
    return min(losses)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("criterion", "is_weighted", "min_leaf_rows", "max_leaves"),
    [
        ("gini", False, 1, 4),
        ("gini", True, 12, 4),
        ("gini", False, 1, 3),
        ("entropy", False, 15, 4),
        ("entropy", True, 1, 4),
        ("squared_error", False, 1, 4),
        ("squared_error", True, 8, 4),
    ],
)
def test_depth_2_equals_brute_force(connection, seed, criterion, is_weighted, min_leaf_rows, max_leaves):
    generator, row_count = np.random.default_rng(seed), 130
    choices = [[0, 1, 2, 3, 4], [10, 20, 30, None], [*"abcd", None], [*"xyz"]]
    columns = [
        ([values[i] for i in generator.integers(len(values), size=row_count)], index > 1)
        for index, values in enumerate(choices)
    ]
    weights = generator.lognormal(size=row_count) if is_weighted else np.ones(row_count)
    labels = (
        generator.normal(1000, 1, row_count) if criterion == "squared_error" else generator.integers(3, size=row_count)
    )
    names = ", ".join(f"unnest(?) AS {name}" for name in "abcdwy")
    parameters = [*(values for values, _ in columns), weights.tolist(), labels.tolist()]
    connection.execute(f"CREATE TABLE t AS SELECT {names}", parameters)
    options = f"{UNPRUNED}, max_depth := 2, min_leaf_rows := {min_leaf_rows}, max_leaves := {max_leaves}"
    options += ", weight := 'w'" if is_weighted else ", exclude := ['w']"
    tree = train_tree(connection, options + ", criterion := 'entropy'" * (criterion == "entropy"))
    targets = labels[:, None] if criterion == "squared_error" else np.eye(3)[labels]
    expected = find_min_loss(columns, targets, weights, criterion, min_leaf_rows, max_leaves)
    assert sum_loss(tree) == pytest.approx(expected, rel=1e-6)


@settings(max_examples=settings().max_examples // 2)
@given(
    table=generate_tables(max_rows=150),
    limit=st.sampled_from(["max_depth := 2", "max_depth := 4", "max_leaves := 5", "max_leaves := 7, max_depth := 3"]),
    min_leaf_rows=st.sampled_from([1, 6]),
    extra=st.sampled_from(["max_bins := 2", "class_weight := 'balanced'", "criterion := 'entropy'"]),
)
def test_tree_is_valid_and_never_worse_than_greedy(connection, table, limit, min_leaf_rows, extra):
    table.create_table(connection)
    options = f"{limit}, min_leaf_rows := {min_leaf_rows}, {extra}"
    greedy_tree = train_tree(connection, f"prune := 'none', {options}")
    tree = train_tree(connection, f"{UNPRUNED}, {options}")
    assert sum_loss(tree) <= sum_loss(greedy_tree) + 1e-9
    recorded = fetch_info(connection)["options"]
    assert max(node["depth"] for node in tree) <= recorded["max_depth"]
    assert count_leaves(tree) <= (recorded["max_leaves"] or 16)
    assert all(node["row_count"] >= min_leaf_rows for node in tree[1:])
    assert_counts_match_sql(connection)


@pytest.mark.parametrize("limit", ["max_depth := 2", "max_depth := 4", "max_leaves := 8", "algorithm := 'lookahead'"])
def test_xor_among_noise_columns(connection, limit):
    create_uniform_table(connection, 400, 52, "(x17 > 0.47) <> (x40 > 0.52)")
    tree = train_tree(connection, limit)
    assert {node["feature"] for node in tree} == {"x17", "x40", None}
    assert (count_leaves(tree), count_errors(connection)) == (4, 0)


def test_xor_in_a_regression_target(connection):
    create_uniform_table(connection, 600, 10, f"5 * ((x3 > 0.5) <> (x7 > 0.5))::INTEGER + {UNIFORM[0]}")
    tree = train_tree(connection, "max_leaves := 6")
    assert count_leaves(tree) == 4
    assert sum_loss(tree) / 600 == pytest.approx(1 / 12, rel=0.1)


def test_thresholds_from_a_sample_become_exact(connection, monkeypatch):
    monkeypatch.setattr(planner, "_MAX_SAMPLE_ROWS", 1000)
    monkeypatch.setattr(refinement, "_MAX_WINDOW", 1024)
    create_uniform_table(
        connection, 30_000, 5, "CASE WHEN x0 > 0.3141 THEN (x1 > 0.4567) <> (x2 > 0.5432) ELSE x3 > 0.6 END"
    )
    assert count_leaves(train_tree(connection, "max_depth := 3")) == 6
    assert count_errors(connection) == 0


@pytest.mark.parametrize("limit", ["max_depth := 4", "max_leaves := 16"])
@pytest.mark.parametrize("target", [f"{UNIFORM[0]} < 0.5", f"floor(4 * {UNIFORM[0]})::INTEGER", UNIFORM[0]])
def test_noise_gives_no_more_leaves_than_greedy(connection, limit, target):
    create_uniform_table(connection, 500, 4, target)
    greedy_tree = train_tree(connection, f"{limit}, algorithm := 'sliq'")
    assert count_leaves(train_tree(connection, limit)) <= count_leaves(greedy_tree)


def test_rare_class_gets_its_segments(connection):
    """Neither segment changes the predicted label, and the second is an XOR."""
    rate = "CASE WHEN x0 > 0.98 THEN 0.2 WHEN x1 > 0.7 AND (x2 > 0.5) <> (x3 > 0.5) THEN 0.08 ELSE 0.001 END"
    create_uniform_table(connection, 30_000, 6, f"{UNIFORM[0]} < {rate}")
    tree = train_tree(connection, "max_leaves := 8")
    assert {node["feature"] for node in tree} == {"x0", "x1", "x2", "x3", None}
    error = fetch_value(connection, f"SELECT avg(abs(predict_proba('m', t, true) - {rate})) FROM t")
    assert error < 0.004  # it is 0.012 without the second segment


def test_infrequent_and_missing_categories(connection):
    connection.execute(
        f"""CREATE TABLE t AS
        SELECT * EXCLUDE (i), (coalesce(c, 'c0') IN ('c0', 'c1') OR c LIKE 'id%') <> (x > 0.5) AS y
        FROM (
            SELECT i, {UNIFORM[1]} AS x, {UNIFORM[2]} AS noise,
                CASE WHEN i % 10 = 0 THEN 'id' || i WHEN i % 10 > 1 THEN 'c' || i // 10 % 6 END AS c
            FROM range(3000) AS numbers(i)
        )"""
    )
    tree = train_tree(connection, f"{UNPRUNED}, max_depth := 2, categorical := ['c']")
    assert (count_leaves(tree), count_errors(connection)) == (4, 0)
    assert_counts_match_sql(connection)


@pytest.mark.parametrize("target", ["{signal}", "{signal} > 0.9"])
def test_monotone_tree_beats_greedy(connection, target):
    signal = f"sin(9 * x0) / 3 + x0 + ((x1 > 0.5) <> (x2 > 0.5))::INTEGER - x3 * x1 + {UNIFORM[0]}"
    create_uniform_table(connection, 600, 4, target.format(signal=signal))
    options = "max_leaves := 16, prune := 'none', monotone := MAP {'x0': 1, 'x3': -1}"
    greedy_tree = train_tree(connection, options)
    assert sum_loss(train_tree(connection, f"{options}, algorithm := 'lookahead'")) < 0.95 * sum_loss(greedy_tree)
    output = "predict_proba('m', r, true)" if ">" in target else "predict('m', r)"
    for feature, direction in (("x0", 1), ("x3", -1)):
        grid = f"SELECT t.* REPLACE (step / 40 AS {feature}), t.rowid AS id FROM t, range(41) r(step) WHERE id < 300"
        outputs = np.array(fetch_rows(connection, f"SELECT {output} FROM ({grid}) r ORDER BY id, {feature}"))
        steps = direction * np.diff(outputs.reshape(300, 41))
        assert steps.min() == 0


@pytest.mark.parametrize("options", ["max_leaves := 6", "max_depth := 3, weight := 'small', task := 'regression'"])
def test_model_is_independent_of_order_threads_and_memory(connection, monkeypatch, options):
    monkeypatch.setattr(planner, "_MAX_SAMPLE_ROWS", 300)
    create_mixed_table(connection, 12_000, "mixed")
    target = "right(y, 1)::INTEGER + 3 * ((amount > 20) <> (hash(amount) % 2 = 0))::INTEGER"
    connection.execute(
        f"CREATE TABLE t AS SELECT * REPLACE ({target} AS y), hash(amount) % 2 AS parity FROM mixed, range(2) r(copy)"
    )
    connection.execute("ALTER TABLE t DROP copy; SET threads = 1")
    expected = train_tree(connection, f"{UNPRUNED}, {options}")
    assert drop_info(expected) != drop_info(train_tree(connection, f"prune := 'none', {options}"))
    connection.execute("CREATE OR REPLACE TABLE t AS FROM t ORDER BY hash(rowid); SET threads = 4")
    assert train_tree(connection, f"{UNPRUNED}, {options}, memory_limit := '16MB'") == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("max_depth := 4", "lookahead"),
        ("max_leaves := 16, prune := 'mdl'", "lookahead"),
        ("max_depth := 5", "auto"),
        ("max_leaves := 17", "auto"),
        ("max_depth := 3, prune := 'none'", "auto"),
        ("max_depth := 3, algorithm := 'bitmap'", "bitmap"),
    ],
)
def test_auto_selects_lookahead_for_small_pruned_trees(connection, options, expected):
    create_uniform_table(connection, 300, 8, "(x1 > 0.5) <> (x2 > 0.5)")
    tree = train_tree(connection, options)
    assert fetch_info(connection)["options"]["algorithm"] == expected
    assert (len(tree) == 7 and count_errors(connection) == 0) == (expected == "lookahead")


def test_cross_validation_groups_and_forests(connection):
    create_uniform_table(connection, 500, 8, "(x1 > 0.5) <> (x2 > 0.5)")
    query = "SELECT min(accuracy) FROM tree_cross_validate('t', 'y', folds := 2, max_depth := 2{})"
    assert fetch_value(connection, query.format("")) > 0.95
    assert fetch_value(connection, query.format(", algorithm := 'bitmap'")) < 0.7
    assert count_leaves(train_tree(connection, "max_depth := 3, prune := 'cost_complexity'")) == 4

    connection.execute(
        "CREATE TABLE grouped AS SELECT *, rowid % 2 AS g FROM t; CREATE VIEW odd AS FROM grouped WHERE g = 1"
    )
    train_tree(connection, "max_depth := 2, group_by := 'g'", "grouped")
    actual = fetch_rows(connection, "SELECT * EXCLUDE (group_key, info) FROM m WHERE group_key = 1")
    assert len(actual) == 7
    assert actual == fetch_rows(
        connection, "SELECT * EXCLUDE (info) FROM train_tree('odd', 'y', max_depth := 2, exclude := ['g'])"
    )

    connection.execute(
        "CREATE OR REPLACE TABLE m AS FROM train_forest('t', 'y', trees := 2, max_depth := 2, prune := 'mdl')"
    )
    assert fetch_info(connection)["options"]["algorithm"] == "bitmap"
    assert_query_error(connection, "FROM train_forest('t', 'y', algorithm := 'lookahead')", "forest", "'lookahead'")
