"""The feature summary and tree_detect_drift, against recounts in SQL."""

import itertools
import json
import math
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.boosted import create_boosted_model
from tests.support.sql import assert_query_error, fetch_column, fetch_info, fetch_rows, fetch_value
from tests.support.tables import UNIFORM, create_mixed_table, generate_tables

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures"
TRAINING_CALLS = {
    "tree": "train_tree('t', 'y', prune := 'none', max_depth := 6, derived_features := false)",
    "forest": "train_forest('t', 'y', trees := 3, max_depth := 5, derived_features := false)",
    "boosted": "train_boosted_trees('t', 'y', trees := 3, min_leaf_rows := 1, derived_features := false)",
    "nbtree": "train_nbtree('t', 'y', max_depth := 1)",
    "stream": "train_stream_tree('t', 'y', check_every := 10, tie := 1, max_leaves := 9)",
}


def train_model(connection, call):
    connection.execute(f"CREATE OR REPLACE TABLE m AS FROM {call}")
    return fetch_info(connection)["feature_summary"]


def fetch_drift(connection, source="s"):
    rows = connection.sql(f"FROM tree_detect_drift('m', '{source}')").to_arrow_table().to_pylist()
    return {row["feature"]: row for row in rows}


def recount_bins(connection, table, name, entry):
    """Return the rows in each of the entry's bins, and then the missing ones."""
    sql_type = fetch_value(connection, f"SELECT typeof(any_value({name})) FROM {table}")
    if "categories" in entry:
        keys, value = entry["categories"], f"{name}::VARCHAR"
        index = "coalesce(list_position($1::VARCHAR[], x) - 1, len($1::VARCHAR[]))"
    else:
        keys, index = entry["thresholds"], "len([t FOR t IN $1::DOUBLE[] IF x > t])"
        value = f"nullif({name}::DOUBLE, 'nan')"
        if sql_type.startswith(("DATE", "TIME", "INTERVAL")):
            value = f"epoch_us({name})::DOUBLE"
        if sql_type.startswith(("DATE", "TIMESTAMP")):
            value = f"CASE WHEN isinf({name}) THEN {name}::VARCHAR::DOUBLE ELSE {value} END"
    value_counts = f"SELECT {value} AS x, count(*) AS row_count FROM {table} GROUP BY 1"
    query = f"SELECT if(x IS NULL, -1, {index}), sum(row_count) FROM ({value_counts}) GROUP BY 1"
    counts = dict(fetch_rows(connection, query, keys))
    return [counts.get(index, 0) for index in (*range(len(keys) + 1), -1)]


def merge_by_quantile(pairs, bin_count):
    """Sum adjacent (training count, source count) pairs. Frequent ones stay alone, and the others form quantiles."""
    shared_counts = sorted(count for count, _ in pairs)
    while shared_counts and shared_counts[-1] * bin_count > sum(shared_counts):
        shared_counts.pop()
        bin_count -= 1
    keys, cumulative_count = [], 0
    for index, (count, _) in enumerate(pairs):
        if count == 0:
            keys.append(keys[-1] if keys else "empty")
        elif count in shared_counts:
            keys.append((2 * cumulative_count + count) * bin_count // (2 * sum(shared_counts)))
            cumulative_count += count
        else:
            keys.append(f"frequent {index}")
    runs = itertools.groupby(zip(keys, pairs, strict=True), key=lambda item: item[0])
    return [tuple(map(sum, zip(*(pair for _, pair in run), strict=True))) for _, run in runs]


def assert_drift_matches_recounts(connection, summary):
    drift = fetch_drift(connection)
    split_features = fetch_column(connection, "SELECT DISTINCT feature FROM m WHERE feature NOT NULL")
    assert set(split_features) <= set(drift) <= set(summary)
    assert [row["psi"] for row in drift.values()] == sorted((row["psi"] for row in drift.values()), reverse=True)
    for name, row in drift.items():
        entry = summary[name]
        training_counts, counts = (recount_bins(connection, table, name, entry) for table in "ts")
        assert [*entry["counts"], entry["missing"]] == training_counts
        pairs = list(zip(training_counts, counts, strict=True))
        if "dropped_bits" in entry:
            pairs[:-1] = merge_by_quantile(pairs[:-1], 10)
        elif len(entry.get("categories", ())) > 20:
            pairs[:-2] = merge_by_quantile(
                [pair for _, pair in sorted(zip(entry["categories"], pairs[:-2], strict=True))], 20
            )
        fractions = [(q / sum(training_counts), p / sum(counts)) for q, p in pairs]
        floored = [(max(q, 1e-4), max(p, 1e-4)) for q, p in fractions]
        assert row["psi"] == pytest.approx(sum((p - q) * math.log(p / q) for q, p in floored))
        assert (row["training_missing_rate"], row["missing_rate"]) == fractions[-1]
        expected_unseen_rates = fractions[-2] if "categories" in entry else (None, None)
        assert (row["training_unseen_rate"], row["unseen_rate"]) == expected_unseen_rates
        assert row["row_count"] == sum(counts)
    return drift


@pytest.mark.parametrize("kind", TRAINING_CALLS)
def test_every_learner_matches_recounts_and_shows_upper_case(connection, kind):
    create_mixed_table(connection, 3000)
    summary = train_model(connection, TRAINING_CALLS[kind])
    connection.execute("""CREATE TABLE s AS SELECT * EXCLUDE (y) REPLACE (
        upper(city) AS city, if(small > 0, amount * 3, NULL) AS amount) FROM t LIMIT 2500""")
    drift = assert_drift_matches_recounts(connection, summary)
    assert next(iter(drift)) == "city"
    assert drift["city"]["unseen_rate"] == pytest.approx(0.8, abs=0.03)
    assert drift["city"]["psi"] > drift["amount"]["psi"] > 0.25 > 0.01 > drift["small"]["psi"]
    assert {row["psi"] for row in fetch_drift(connection, "t").values()} == {0}


@settings(max_examples=settings().max_examples // 2)
@given(table=generate_tables(max_rows=80), kind=st.sampled_from(["tree", "stream"]))
def test_all_column_types_match_recounts(connection, table, kind):
    table.create_table(connection)
    summary = train_model(connection, TRAINING_CALLS[kind])
    replace(table, seed=table.seed + 1, missing_rate=0.1).create_table(connection, "s")
    assert_drift_matches_recounts(connection, summary)


@pytest.mark.parametrize("kind", ["tree", "stream"])
@pytest.mark.parametrize("value", ["u", "exp(30 * u)", "tan(3.14 * (u - 0.5))", "if(i = 7, 1e300, 1.7e15 + u * 1e9)"])
def test_bins_are_near_deciles_and_detect_a_shift(connection, kind, value):
    rows = f"SELECT {value} AS x, u > 0.5 AS y FROM (SELECT i, {UNIFORM[1]} AS u FROM range(20000) r(i))"
    connection.execute(f"CREATE TABLE t AS {rows}; CREATE TABLE s AS FROM t WHERE y OR rowid % 4 = 0")
    summary = train_model(connection, TRAINING_CALLS[kind])
    assert max(summary["x"]["counts"]) < 0.13 * 20000
    assert len(summary["x"]["thresholds"]) <= (128 if kind == "stream" else 9)
    assert assert_drift_matches_recounts(connection, summary)["x"]["psi"] == pytest.approx(0.41, abs=0.05)


@pytest.mark.parametrize("kind", ["tree", "boosted", "stream"])
@pytest.mark.parametrize(
    "value",
    [
        "if(i < 9200, 0, 1 + i % 100)",
        "if(i < 9200, 0, -1 - i % 100)",
        "if(i < 9200, 0, i % 101 - 50)",
        "if(i < 9200, 0, exp(i / 100 - 92))",
        "if(i < 9200, i % 2 - 1, 1 + i % 100)",
    ],
)
def test_frequent_value_does_not_hide_a_shift_of_the_others(connection, kind, value):
    connection.execute(f"""CREATE TABLE t AS SELECT {value} AS x, abs(x) > 20 AS y FROM range(10000) r(i)
        ORDER BY hash(i); CREATE TABLE s AS SELECT if(x = -1, x, x * 100) AS x FROM t""")
    summary = train_model(connection, TRAINING_CALLS[kind])
    assert assert_drift_matches_recounts(connection, summary)["x"]["psi"] > 0.1
    assert fetch_drift(connection, "t")["x"]["psi"] == 0


@pytest.mark.parametrize("rare_value", [0, 2])
def test_a_rare_number_has_its_own_bin(connection, rare_value):
    connection.execute(f"CREATE TABLE t AS SELECT if(i < 10, {rare_value}, 1) AS x, i < 10 AS y FROM range(1000) r(i)")
    assert sorted(train_model(connection, TRAINING_CALLS["tree"])["x"]["counts"]) == [10, 990]


@pytest.mark.parametrize("kind", ["tree", "stream"])
def test_many_categories_show_a_change_of_mix_and_count_the_pooled(connection, kind):
    connection.execute("""CREATE TABLE t AS SELECT 'zip ' || if(i < 12000, i % 1200, i) AS x, i % 2 = 0 AS y
        FROM range(12500) r(i); CREATE TABLE s AS FROM t WHERE x LIKE 'zip 3%'""")
    row = assert_drift_matches_recounts(connection, train_model(connection, TRAINING_CALLS[kind]))["x"]
    assert (row["unseen_rate"], row["training_unseen_rate"]) == (0, 0.2 if kind == "stream" else 0.04)
    assert row["psi"] > 1


def test_a_stream_summary_depends_on_neither_batches_nor_order(connection):
    create_mixed_table(connection, 2000)
    expected = train_model(connection, TRAINING_CALLS["stream"])
    connection.execute(
        "CREATE TABLE sorted AS FROM t ORDER BY amount; CREATE OR REPLACE TABLE t AS FROM sorted LIMIT 90"
    )
    train_model(connection, TRAINING_CALLS["stream"])
    for start, stop in itertools.pairwise([90, 90, 200, 1999, 2000]):
        connection.execute(f"CREATE OR REPLACE TABLE t AS FROM sorted LIMIT {stop - start} OFFSET {start}")
        actual = train_model(connection, "update_stream_tree('m', 't')")
    for entry in (*expected.values(), *actual.values()):
        if "categories" in entry:  # they are in order of appearance
            entry["counts"] = dict(zip([*entry.pop("categories"), None], entry["counts"], strict=True))
    assert actual == expected


def test_weights_and_skipped_rows_are_not_counted(connection):
    connection.execute("CREATE TABLE t AS SELECT i % 4 AS x, i % 4 AS w, nullif(i % 4, 3) AS y FROM range(40) r(i)")
    summary = train_model(connection, "train_tree('t', 'y', weight := 'w')")
    assert summary == {"x": {"thresholds": [1], "counts": [10, 10], "missing": 0}}


def test_a_forest_stores_one_summary_which_any_row_order_finds(connection):
    create_mixed_table(connection, 300)
    train_model(connection, TRAINING_CALLS["forest"])
    query = "SELECT json_exists(info, 'feature_summary') FROM m WHERE info NOT NULL ORDER BY tree_id"
    assert fetch_column(connection, query) == [True, False, False]
    expected = fetch_drift(connection, "t")
    connection.execute("CREATE OR REPLACE TABLE m AS SELECT *, 1 AS version FROM m ORDER BY tree_id DESC")
    assert fetch_drift(connection, "t") == expected


@pytest.mark.parametrize(("training_type", "sql_type"), [("FLOAT", "DOUBLE"), ("DECIMAL(3,1)", "FLOAT")])
@pytest.mark.parametrize("kind", ["tree", "stream"])
def test_another_number_type_is_not_drift(connection, kind, training_type, sql_type):
    connection.execute(f"CREATE TABLE t AS SELECT (i % 9 / 10)::{training_type} x, i % 9 % 2 y FROM range(900) r(i)")
    connection.execute(f"CREATE TABLE s AS SELECT x::VARCHAR::{sql_type} AS X FROM t")
    train_model(connection, TRAINING_CALLS[kind])
    assert fetch_drift(connection)["x"]["psi"] == 0


def test_categories_that_the_source_type_lacks(connection):
    connection.execute("CREATE TABLE t AS SELECT [-1, 1, 2, 300][i % 4 + 1] AS x, i % 2 AS y FROM range(80) r(i)")
    connection.execute("CREATE TABLE s AS SELECT unnest([1, 2, 2, 7])::UTINYINT AS x")
    summary = train_model(connection, "train_tree('t', 'y', categorical := ['x'])")
    assert assert_drift_matches_recounts(connection, summary)["x"]["unseen_rate"] == 0.25


def test_empty_and_null_sources_a_single_leaf_and_a_lateral_join(any_connection):
    create_mixed_table(any_connection, 600)
    train_model(any_connection, TRAINING_CALLS["tree"])
    any_connection.execute("CREATE VIEW s AS FROM t LIMIT 0")
    assert {(row["psi"], row["row_count"]) for row in fetch_drift(any_connection).values()} == {(None, 0)}
    any_connection.execute("CREATE OR REPLACE VIEW s AS SELECT * REPLACE (NULL AS city, NULL AS amount) FROM t")
    assert [row["missing_rate"] for row in fetch_drift(any_connection).values()][:2] == [1, 1]

    query = """SELECT row_count, psi FROM range(2) r(k), LATERAL (
        WITH part AS (FROM t WHERE small <= 5 * k) FROM tree_detect_drift('m', 'part')
    ) WHERE feature = 'small' ORDER BY k"""
    (first_count, first_psi), second = fetch_rows(any_connection, query)
    assert (first_count, second) == (fetch_value(any_connection, "SELECT count(*) FROM t WHERE small = 0"), (600, 0))
    assert first_psi > 5

    assert train_model(any_connection, "train_tree('t', 'y', max_depth := 0)") == fetch_drift(any_connection) == {}


def test_the_group_column_shows_keys_without_a_model(any_connection):
    create_mixed_table(any_connection, 600)
    any_connection.execute("""CREATE OR REPLACE TABLE t AS SELECT *, ['a', 'b', NULL][rowid % 3 + 1] AS g FROM t;
        CREATE TABLE m AS FROM train_forest('t', 'y', trees := 2, max_depth := 2, group_by := 'g');
        CREATE VIEW s AS SELECT * REPLACE (replace(g, 'a', 'A') AS g) FROM t""")
    query = "SELECT group_key, feature, psi, missing_rate, unseen_rate FROM tree_detect_drift('m', 's')"
    first_row, *rows = fetch_rows(any_connection, query)
    assert first_row == (None, "g", pytest.approx(2 * (1 / 3 - 1e-4) * math.log(1e4 / 3)), 1 / 3, 1 / 3)
    assert {(key, psi) for key, _, psi, *_ in rows} == {("b", 0), (None, 0)}


def test_errors_name_the_cause(connection):
    create_boosted_model(connection, "logit")
    for model in "m", FIXTURE_DIRECTORY / "format-1-forest.parquet":
        query = f"FROM tree_detect_drift('{model}', 't')"
        assert_query_error(connection, query, "tree_detect_drift: the model's info has no feature_summary")
    create_mixed_table(connection, 600)
    train_model(connection, TRAINING_CALLS["tree"])
    query = "WITH s AS (SELECT {} FROM t) FROM tree_detect_drift('m', 's')"
    assert_query_error(connection, query.format("* EXCLUDE (city)"), "the source has no column 'city'")
    assert_query_error(connection, query.format("* REPLACE ('x' AS amount)"), "'amount' is text here")


@pytest.mark.parametrize(
    "patch",
    [
        {"small": None},
        {"small": {"counts": [1]}},
        {"small": {"thresholds": [2, 1], "counts": [1, 1, 1]}},
        {"small": {"missing": -1}},
        {"city": {"categories": ["a", "a"], "counts": [1, 1, 0]}},
        {"city": 3},
    ],
    ids=json.dumps,
)
def test_an_edited_summary_is_rejected_but_still_predicts(connection, patch):
    create_mixed_table(connection, 3000)
    train_model(connection, TRAINING_CALLS["stream"])
    update = "UPDATE m SET info = json_merge_patch(info, ?) WHERE info NOT NULL"
    connection.execute(update, [json.dumps({"feature_summary": patch})])
    for function in "tree_detect_drift", "update_stream_tree":
        assert_query_error(connection, f"FROM {function}('m', 't')", "no consistent feature_summary", repr(*patch))
    assert fetch_value(connection, "SELECT count(predict('m', t)) FROM t") == 3000


def test_a_stream_tree_of_format_1_summarizes_its_next_rows(connection):
    model, rows = (FIXTURE_DIRECTORY / f"format-1-{name}.parquet" for name in ("stream", "scores"))
    connection.execute(
        f"CREATE TABLE t AS SELECT *, predict('{model}', r) AS y FROM '{rows}' r; CREATE VIEW s AS FROM t"
    )
    assert assert_drift_matches_recounts(connection, train_model(connection, f"update_stream_tree('{model}', 't')"))
