"""Stream tree induction, checked against counts in SQL and the published bounds."""

import itertools
import math
from statistics import NormalDist

import numpy as np
import pyarrow as pa
import pytest

from benchmarks.agrawal import generate_agrawal_table
from benchmarks.stream_risks import SCENARIOS, measure_split_rates
from benchmarks.tables import generate_mixed_table
from tests.support.sql import (
    count_errors,
    fetch_column,
    fetch_info,
    fetch_nodes,
    fetch_rows,
    fetch_value,
    get_conditions,
)
from tests.support.streams import train_stream_tree, update_stream_tree

# Functions of the row count, the class count and alpha.
EPSILON_BY_BOUND = {
    "gaussian": lambda n, k, alpha: NormalDist().inv_cdf(1 - alpha) * math.sqrt(2 * (5 * k * k - 8 * k + 4) / n),
    "mcdiarmid": lambda n, k, alpha: 8 * math.sqrt(math.log(1 / alpha) / (2 * n)),
    "hoeffding": lambda n, k, alpha: math.sqrt(math.log(1 / alpha) / (2 * n)),
}


def compute_gini_gain(goes_left, y):
    def sum_impurity(labels):
        return len(labels) * (1 - np.sum((np.bincount(labels) / max(len(labels), 1)) ** 2))

    return (sum_impurity(y) - sum_impurity(y[goes_left]) - sum_impurity(y[~goes_left])) / len(y)


def train_reference_tree(x, y, *, bound, alpha, tie, check_every, max_leaves):
    """Run the published algorithm row by row on binary features. Return the observed row count by leaf path."""
    rows_by_path = {(): []}
    for row_index, row in enumerate(x):
        path = next(path for path in rows_by_path if all(row[feature] == side for feature, side in path))
        leaf_rows = rows_by_path[path]
        leaf_rows.append(row_index)
        if len(leaf_rows) % check_every == 0 and len(rows_by_path) < max_leaves:
            gains = [compute_gini_gain(values == 0, y[leaf_rows]) for values in x[leaf_rows].T]
            second_gain, best_gain = sorted(gains)[-2:]
            epsilon = EPSILON_BY_BOUND[bound](len(leaf_rows), len(set(y[leaf_rows])), alpha)
            if best_gain > 1e-12 and (best_gain - second_gain > epsilon or epsilon < tie):
                del rows_by_path[path]
                rows_by_path |= {(*path, (int(np.argmax(gains)), side)): [] for side in (0, 1)}
    return {path: len(leaf_rows) for path, leaf_rows in rows_by_path.items()}


@pytest.mark.parametrize(("bound", "tie"), [("gaussian", 0.3), ("mcdiarmid", 0.3), ("hoeffding", 0.05)])
@pytest.mark.parametrize("max_leaves", [6, 100])
def test_published_bounds_match_row_by_row_reference(connection, bound, tie, max_leaves):
    rng = np.random.default_rng(1)
    x = rng.integers(0, 2, (12_000, 5))
    is_noise = rng.random(len(x)) < 0.1
    y = np.where(is_noise, rng.integers(0, 3, len(x)), x[:, 0] * (1 + x[:, 1]) + x[:, 2] * x[:, 3]) % 3
    connection.register("t", pa.table({**{f"x{j}": x[:, j] for j in range(5)}, "y": y}))
    options = {"bound": bound, "alpha": 0.1, "tie": tie, "check_every": 50, "max_leaves": max_leaves}
    nodes = train_stream_tree(connection, ", ".join(f"{name} := {value!r}" for name, value in options.items()))

    paths = [()]
    for node in nodes[1:]:
        paths.append((*paths[node["parent_id"]], (int(node["feature"][1]), int(node["operator"] == ">"))))
    actual = {path: sum(node["bin_counts"]) // 5 for path, node in zip(paths, nodes, strict=True) if node["is_leaf"]}
    assert actual == train_reference_tree(x, y, **options)
    assert len(actual) >= 6


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_default_bound_error_rate_is_within_alpha(connection, scenario):
    error_rate, _ = measure_split_rates(connection, scenario, alpha=0.2, trial_count=20, row_count=4_000)
    assert error_rate <= 0.2


def test_simulation_detects_bound_that_is_too_tight(connection):
    assert measure_split_rates(connection, "a close second", alpha=0.2, trial_count=20, row_count=4_000, tie=1)[0] > 0.2


@pytest.mark.parametrize(
    "x",
    [
        "hash(i) % 1000 / 7",
        "i",
        "-i",
        "exp(hash(i) % 300)",
        "if(i % 3, 0, hash(i) % 99)",
        "if(i % 5, (i * i) % 777, NULL)",
    ],
)
def test_bin_counts_match_rows_between_edges(connection, x):
    connection.execute(
        f"CREATE TABLE t AS SELECT ({x})::DOUBLE AS x, (hash(i + 1) % 3)::INT AS y FROM range(5000) r(i)"
    )
    [root] = train_stream_tree(connection, "max_depth := 0")
    is_in_bin = "if(isnan($1), x IS NULL, x BETWEEN $1 AND $2) AND y = $3::INT"
    bins = list(zip(root["bin_least"], root["bin_greatest"], strict=True))
    expected_counts = [
        fetch_value(connection, f"SELECT count(*) FROM t WHERE {is_in_bin}", *edges, label)
        for label, edges in itertools.product(fetch_info(connection)["stream"]["labels"][-1], bins)
    ]
    assert root["bin_counts"] == expected_counts
    assert sum(expected_counts) == 5000
    bin_totals = np.reshape(expected_counts, (3, -1)).sum(axis=0)
    assert max(count for count, (lower, upper) in zip(bin_totals, bins, strict=True) if lower < upper) < 5000 / 6


@pytest.mark.parametrize(
    ("x", "y", "expected_condition"),
    [
        ("if(i % 2, 10.25, 31.5)::DOUBLE", "i % 2", "x <= 20"),
        ("if(i % 2, 1.0000000000000002::DOUBLE, 1.0000000000000004::DOUBLE)", "i % 2", "x <= 1.0000000000000002"),
        ("DATE '2024-01-30' + (i % 2)::INT", "i % 2", "x <= DATE '2024-01-30'"),
        ("[1, 'inf'::DOUBLE, NULL][i % 3 + 1]", "i % 3 = 2", "x IS NOT NULL"),
        ("[1, 'nan'::DOUBLE, NULL][i % 3 + 1]", "i % 3 = 0", "x IS NOT NULL AND NOT isnan(x)"),
        ("[1, 2, NULL][i % 3 + 1]", "i % 3 = 1", "(x <= 1 OR x IS NULL)"),
        ("['it''s', 'b', 'c', 'd', NULL][i % 5 + 1]", "i % 5 IN (0, 4)", "(x = 'it''s' OR x IS NULL)"),
        ("i % 3 = 0", "i % 3 = 0", "x = true"),
    ],
)
def test_condition_of_each_split_kind(any_connection, x, y, expected_condition):
    any_connection.execute(f"CREATE TABLE t AS SELECT {x} AS x, NULL::INT AS empty, {y} AS y FROM range(600) r(i)")
    nodes = train_stream_tree(any_connection)
    assert len(nodes) == 3
    assert get_conditions(nodes)[0].replace("::DOUBLE", "").replace("e0", "") == expected_condition
    assert count_errors(any_connection) == 0


def test_one_split_partitions_100_categories(connection):
    connection.execute("CREATE TABLE t AS SELECT 'c' || i % 100 AS x, i % 2 AS y FROM range(3000) r(i)")
    assert len(train_stream_tree(connection)) == 3
    assert count_errors(connection) == 0


def test_xor_is_learned_without_marginal_gain(connection):
    connection.execute(
        "CREATE TABLE t AS SELECT hash(i) % 2 AS a, hash(-i) % 2 AS b, a <> b AS y FROM range(5000) r(i)"
    )
    train_stream_tree(connection)
    assert count_errors(connection) == 0


def test_new_classes_categories_and_ranges_are_learned(connection):
    def create_batch(name, x, c, y):
        connection.execute(f"CREATE TABLE {name} AS SELECT {x} AS x, {c} AS c, {y} AS y FROM range(20000) r(i)")

    create_batch("t", "hash(i) % 100 / 100", "'old'", "if(x < 0.5, 'low', 'high')")
    create_batch("new_range", "1e6 + hash(i) % 100", "'old'", "if(x < 1e6 + 30, 'far', 'farther')")
    create_batch("new_category", "hash(i) % 100 / 100", "'new'", "'another'")
    train_stream_tree(connection)
    for source in ("new_range", "new_category"):
        connection.execute(f"CREATE OR REPLACE TABLE batch AS FROM (FROM t UNION ALL FROM {source})")
        connection.execute("CREATE OR REPLACE TABLE batch AS FROM batch ORDER BY hash(rowid)")
        update_stream_tree(connection, "batch")
    assert fetch_info(connection)["classes"] == ["another", "far", "farther", "high", "low"]
    assert [count_errors(connection, source) for source in ("t", "new_range", "new_category")] == [0, 0, 0]


def test_observed_counts_override_inherited_counts_after_drift(connection):
    connection.execute("CREATE TABLE t AS SELECT i % 2 AS x, x AS y FROM range(2000) r(i)")
    connection.execute("CREATE TABLE flipped AS SELECT x, 1 - y AS y FROM t LIMIT 400")
    assert len(train_stream_tree(connection, "check_every := 2000")) == 3
    update_stream_tree(connection, "flipped")
    assert count_errors(connection, "flipped") == 0


@pytest.mark.parametrize("noise_percent", [0, 10])
@pytest.mark.parametrize("x", ["center + hash(i) % 100 / 50 - 1", "center + hash(i) % 140 / 10 - 7", "'c' || center"])
@pytest.mark.parametrize("centers", [[10, 0, 20], [10, 20, 0], [0, 20, 10]])
def test_sorted_stream_keeps_classes_that_stopped_arriving(connection, centers, x, noise_percent):
    center, other_center = f"{centers}[1 + i // 3000]", f"{centers}[1 + (hash(i + 7) % 3)::INT]"
    connection.execute(
        f"""CREATE TABLE rows AS SELECT {center} AS center, {x} AS x, hash(-i) % 50 AS noise,
            'near ' || if(hash(i * 3 + 1) % 100 < {noise_percent}, {other_center}, center) AS y FROM range(9000) r(i);
        CREATE TABLE t AS SELECT x, noise, y FROM rows;
        CREATE TABLE test AS SELECT x, noise, 'near ' || center AS y FROM rows
            WHERE coalesce(abs(try_cast(x AS DOUBLE) - center) <= 1, true)"""
    )
    train_stream_tree(connection)
    assert count_errors(connection, "test") <= 0.01 * fetch_value(connection, "SELECT count(*) FROM test")


def test_root_counts_match_source(connection):
    connection.execute(
        f"CREATE TABLE t AS SELECT * REPLACE (if(x0 > 2, NULL, y) AS y) FROM ({generate_mixed_table(20_000).train_sql})"
    )
    nodes, info = train_stream_tree(connection), fetch_info(connection)
    assert len(nodes) > 10
    expected_counts = fetch_rows(connection, "SELECT y, count(*) FROM t WHERE y IS NOT NULL GROUP BY y")
    assert nodes[0]["class_counts"] == dict(expected_counts)
    assert [(info["rows_used"], info["rows_skipped"])] == fetch_rows(
        connection, "SELECT count(y), count_if(x0 > 2) FROM t"
    )


def test_model_size_respects_limits(connection):
    columns = "hash(i) % 9973 AS x, 'c' || hash(-i) % 3000 AS c, x % 7 < 3 AS y"
    connection.execute(f"CREATE VIEW t AS SELECT {columns} FROM range(60000) r(i)")
    train_stream_tree(connection, "max_leaves := 5")
    update_stream_tree(connection, "t")
    assert fetch_column(connection, "SELECT len(bin_least) <= 32 + 1002 FROM m WHERE is_leaf") == [True] * 5
    assert len(fetch_info(connection)["stream"]["labels"][1]) == 1000
    assert max(node["depth"] for node in train_stream_tree(connection, "max_depth := 2")) == 2


def test_adaptive_leaves_use_naive_bayes_where_more_accurate(connection):
    generate_agrawal_table(30_000, 7).create_tables(connection)
    train_stream_tree(connection, "leaves := 'majority'", source="train")
    majority_error_count = count_errors(connection, "test")
    assert fetch_value(connection, "SELECT count(likelihoods) FROM m") == 0
    train_stream_tree(connection, source="train")
    assert count_errors(connection, "test") < 0.7 * majority_error_count
    train_stream_tree(connection, "smoothing := 0", source="train")
    assert fetch_column(connection, "SELECT DISTINCT bayes_lead >= 0 FROM m WHERE likelihoods IS NOT NULL") == [True]


def test_adaptive_leaves_use_majority_class_with_duplicate_features(connection):
    duplicates = ", ".join(f"signal AS x{j}" for j in range(6))
    columns = "hash(i) % 10 < 2 AS y, hash(-i) % 10 < if(y, 6, 3) AS signal"
    connection.execute(f"CREATE TABLE t AS SELECT {columns}, {duplicates} FROM range(5000) r(i)")
    [root] = train_stream_tree(connection, "max_depth := 0, smoothing := 0")
    assert (len(root["bayes_features"]), root["likelihoods"]) == (7, None)


def test_row_identifiers_are_excluded_from_splits(connection):
    columns = "i AS id, uuid() AS token, i % 4 AS shop_id, i > 3000 OR shop_id = 0 AS y"
    connection.execute(f"CREATE TABLE t AS SELECT {columns} FROM range(6000) r(i)")
    assert {node["feature"] for node in train_stream_tree(connection, "exclude := ['token']")} == {None, "shop_id"}
    assert fetch_info(connection)["skipped_columns"] == {"id": "it numbers the rows"}
    assert train_stream_tree(connection)[1]["feature"] == "shop_id"
    assert "id" in {node["feature"] for node in train_stream_tree(connection, "features := ['id']")}


@pytest.mark.parametrize("sort_key", ["id DESC", "hash(id)"])
def test_row_identifiers_with_gaps_are_excluded_in_any_order(connection, sort_key):
    columns = "3 * i AS id, hash(i, 1) % 50 * 1000 AS shop_id, i > 3000 OR shop_id = 0 AS y"
    connection.execute(f"CREATE TABLE t AS SELECT {columns} FROM range(6000) r(i) ORDER BY {sort_key}")
    assert "id" not in {node["feature"] for node in train_stream_tree(connection)}
    assert fetch_info(connection)["skipped_columns"] == {"id": "it numbers the rows"}


def test_evaluation_and_inspection_agree_with_predict(connection):
    generate_mixed_table(10_000).create_tables(connection)
    connection.execute("CREATE TABLE t AS FROM test LIMIT 2000")
    train_stream_tree(connection, "max_leaves := 6", source="train")
    assert fetch_value(connection, "SELECT count(likelihoods) FROM m") > 0
    accuracy = fetch_value(connection, "SELECT accuracy FROM tree_evaluate('m', 't')")
    assert accuracy == pytest.approx(1 - count_errors(connection) / 2000)
    expression = fetch_value(connection, "SELECT tree_sql('m')")
    assert fetch_value(connection, f"SELECT count(*) FROM t WHERE ({expression}) IS DISTINCT FROM predict('m', t)") == 0
    rules = fetch_column(connection, "SELECT rule FROM tree_rules('m')")
    match_counts = [fetch_value(connection, f"SELECT count(*) FROM t WHERE {rule}") for rule in rules]
    assert (len(match_counts), sum(match_counts)) == (6, 2000)
    assert fetch_value(connection, "SELECT sum(importance) FROM tree_importance('m')") == pytest.approx(1)
    assert fetch_nodes(connection)[1]["feature"] in fetch_value(connection, "SELECT tree_text('m')")
    assert fetch_value(connection, "SELECT tree_svg('m')").startswith("<svg")
    explanations = "SELECT predict_explain('m', t) AS e, list_max(map_values(predict_proba('m', t))) AS p FROM t"
    residual = "e.baseline + list_sum(map_values(e.contributions)) - p"
    assert fetch_value(connection, f"SELECT max(abs({residual})) FROM ({explanations})") < 1e-9
