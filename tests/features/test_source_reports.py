"""Explanations, importance and drift by source column."""

from collections import defaultdict

import numpy as np
import pytest

from duckdb_tree.runtime import allocator
from tests.support.raw_tables import RAW_COLUMNS, create_raw_table, train_raw_model
from tests.support.sql import fetch_column, fetch_info, fetch_nodes, fetch_rows, fetch_value


def list_sources_by_feature(info):
    return {item["name"]: item.get("sources", [item.get("source", item["name"])]) for item in info["features"]}


@pytest.mark.parametrize("method", ["shap", "path"])
def test_contributions_are_by_source_column_and_add_up(any_raw_connection, method):
    sources = list_sources_by_feature(fetch_info(any_raw_connection))
    features = fetch_column(any_raw_connection, "SELECT feature FROM m WHERE depth > 0")
    query = f"SELECT predict('m', t), predict_explain('m', t, method := '{method}') FROM t"
    for prediction, explanation in fetch_rows(any_raw_connection, query):
        assert set(explanation["contributions"]) == {name for feature in features for name in sources[feature]}
        assert explanation["baseline"] + sum(explanation["contributions"].values()) == pytest.approx(prediction)


def test_the_contributions_of_an_additive_target_are_its_terms(connection):
    connection.execute(
        """CREATE TABLE t AS SELECT DATE '2020-01-06' + days::INT AS sold_on, [tag, 9] AS tags,
            (10 * (isodow(sold_on) > 5)::INT + 3 * (tag = 1)::INT)::DOUBLE AS y
        FROM range(70) AS dates(days), range(4) AS tag_values(tag)"""
    )
    train_raw_model(connection, "prune := 'none'", "train_tree")
    query = "SELECT predict_explain('m', t).contributions, isodow(sold_on) > 5, tags[1] = 1 FROM t"
    for contributions, is_weekend, has_tag in fetch_rows(connection, query):
        assert contributions == pytest.approx({"sold_on": 10 * (is_weekend - 2 / 7), "tags": 3 * (has_tag - 1 / 4)})


def test_importance_sums_the_gains_of_each_source_column(raw_connection):
    sources = list_sources_by_feature(fetch_info(raw_connection))
    nodes = {(node["tree_id"], node["node_id"]): node for node in fetch_nodes(raw_connection)}
    split_gains = defaultdict(float)
    for node in nodes.values():
        if parent := nodes.get((node["tree_id"], node["parent_id"])):
            gain = node["weight"] * (parent["impurity"] - node["impurity"])
            split_gains[node["tree_id"], node["parent_id"], node["feature"]] += gain
    gains = dict.fromkeys(RAW_COLUMNS, 0.0)
    for (*_, feature), gain in split_gains.items():
        for name in sources[feature]:
            gains[name] += max(gain, 0) / len(sources[feature])
    expected = {name: gain / sum(gains.values()) for name, gain in gains.items()}
    assert dict(fetch_rows(raw_connection, "FROM tree_importance('m')")) == pytest.approx(expected)


def test_permutation_importance_equals_that_of_shuffling_in_sql(raw_connection, tmp_path, monkeypatch):
    create_raw_table(raw_connection, 2000, seed=2)
    importances = dict(fetch_rows(raw_connection, "FROM tree_importance('m', 't')"))
    assert set(importances) == set(RAW_COLUMNS)
    error = fetch_value(raw_connection, "SELECT avg((predict('m', t) - y) ^ 2) FROM t")
    for name in RAW_COLUMNS:
        query = f"""SELECT avg((predict('m', r) - y) ^ 2) FROM (
            SELECT t.* REPLACE (donors.{name} AS {name})
            FROM t, range(1, 6) AS shifts(shift), t AS donors WHERE donors.rowid = (t.rowid + 37 * shift * shift) % 2000
        ) AS r"""
        if name != "region":  # it alternates, so a shift is no random permutation of it
            assert importances[name] == pytest.approx(fetch_value(raw_connection, query) - error, rel=0.12, abs=0.02)

    raw_connection.execute(f"CREATE OR REPLACE TABLE t AS FROM t ORDER BY y; SET temp_directory = '{tmp_path}'")
    monkeypatch.setattr(allocator, "_SEQUENTIAL_FRACTION", 0)
    assert dict(fetch_rows(raw_connection, "FROM tree_importance('m', 't')")) == importances


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("sold_at", "date_trunc('day', sold_at)"),
        ("item", "'new'"),
        ("shop_id", "3"),
        ("note", "'other words'"),
        ("tags", "[2]"),
        ("details", "{'size': 1, 'made_on': details.made_on}"),
        ("vector", "[0, vector[2]]"),
    ],
)
def test_drift_is_found_in_the_source_column_that_changed(raw_connection, name, value):
    create_raw_table(raw_connection, 3000)
    raw_connection.execute(f"CREATE VIEW r AS SELECT * REPLACE ({value} AS {name}) FROM t")
    rows = fetch_rows(raw_connection, "SELECT feature, psi FROM tree_detect_drift('m', 'r')")
    assert sorted(row[0] for row in rows) == sorted(
        fetch_value(raw_connection, "SELECT predict_explain('m', t).contributions FROM t LIMIT 1")
    )
    assert rows[0][0] == name
    assert rows[0][1] > 0.25
    assert [psi for _, psi in rows[1:]] == pytest.approx([0] * len(rows[1:]))


def test_a_text_that_is_only_scored_has_a_drift_figure(connection):
    connection.execute(
        """CREATE TABLE t AS SELECT concat_ws(' ', a, b, c) AS note, (a + b + c)::DOUBLE AS y
        FROM (SELECT hash(i) % 50 AS a, hash(i, 1) % 50 AS b, hash(i, 2) % 50 AS c FROM range(2000) AS numbers(i))"""
    )
    connection.execute(
        "CREATE TABLE m AS FROM train_boosted_trees('t', 'y', trees := 1, max_depth := 1, feature_fraction := 1)"
    )
    assert fetch_column(connection, "SELECT DISTINCT feature FROM m WHERE depth > 0") == ["word_score(note)"]
    connection.execute("CREATE VIEW r AS SELECT 'other words' AS note FROM t")
    assert fetch_rows(connection, "SELECT feature, psi FROM tree_detect_drift('m', 't')") == [("note", 0)]
    assert fetch_value(connection, "SELECT psi FROM tree_detect_drift('m', 'r')") > 0.25


def test_every_report_handles_rows_later_than_the_training_rows(connection):
    """Some trees send such rows to a leaf that no training row reached."""
    connection.execute(
        """CREATE TABLE all_rows AS SELECT DATE '2020-01-01' + (i // 4)::INT AS day, (i % 4)::INT AS x,
            (x + isodow(day) + hash(day) % 9 + hash(i) % 3)::DOUBLE AS y FROM range(2400) AS numbers(i);
        CREATE VIEW t AS FROM all_rows WHERE day < '2021-06-01';
        CREATE TABLE m AS FROM train_boosted_trees('t', 'y')"""
    )
    assert fetch_value(connection, "SELECT count(*) FROM m WHERE weight = 0") > 0
    for method in ("shap", "path"):
        query = f"""SELECT p, e.baseline + list_sum(map_values(e.contributions)) FROM (
            SELECT predict('m', r) AS p, predict_explain('m', r, method := '{method}') AS e FROM all_rows AS r
        )"""
        predictions, sums = np.array(fetch_rows(connection, query)).T
        np.testing.assert_allclose(sums, predictions, rtol=1e-9)
    for query in (
        "SELECT importance FROM tree_importance('m')",
        "SELECT importance FROM tree_importance('m', 'all_rows')",
        "SELECT psi FROM tree_detect_drift('m', 'all_rows')",
        "SELECT rmse FROM tree_evaluate('m', 'all_rows')",
    ):
        assert np.isfinite(fetch_column(connection, query)).all()
