"""Shapley values against the enumeration of all coalitions, and against XGBoost's and LightGBM's."""

import math

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from hypothesis import given, settings
from hypothesis import strategies as st

from duckdb_tree.interfaces.sql import model_cache
from duckdb_tree.model.node_table.reader import read_node_table
from duckdb_tree.model.tree import Tree
from tests.support.boosted import CLASSES_BY_LINK, create_boosted_model
from tests.support.shapley import enumerate_shapley_values
from tests.support.sql import fetch_column, fetch_info, fetch_nodes, fetch_rows, fetch_value, train_unpruned_tree
from tests.support.tables import UNIFORM, create_mixed_table, generate_tables

TRAINING_CALLS = {
    "tree": "train_tree('t', 'y', prune := 'none')",
    "smoothed": "train_tree('t', 'y', prune := 'none', smoothing := 5, class_weight := 'balanced')",
    "regression": "train_tree('numeric', 'y', prune := 'none', smoothing := 3)",
    "forest": "train_forest('t', 'y', trees := 3)",
    "boosted": "train_boosted_trees('t', 'y', trees := 2, min_leaf_rows := 1, max_depth := 4)",
}


def assert_matches_enumeration(connection, source="t", label="NULL", step=1):
    """Check every `step`-th row, so that the others fill the kernel's tiles."""
    nodes, info = fetch_nodes(connection), fetch_info(connection)
    outputs = read_node_table(connection.table("m").to_arrow_table()).nodes.outputs
    query = f"SELECT r, predict_explain('m', r, {label}) FROM {source} r"
    for row, explanation in fetch_rows(connection, query)[::step]:
        class_index = info["classes"].index(explanation["label"]) if explanation["label"] else 0
        if info["kind"] != "boosted":
            offset, leaf_values = 0, outputs[:, class_index] / (nodes[-1]["tree_id"] + 1)
        elif info["link"] == "softmax":
            offset = info["baseline"][class_index]
            leaf_values = [node["value"] * (str(node["prediction"]) == explanation["label"]) for node in nodes]
        else:
            sign = -1 if (info["link"], class_index) == ("logit", 0) else 1
            offset, leaf_values = sign * info["baseline"], [sign * node["value"] for node in nodes]
        baseline, expected = enumerate_shapley_values(nodes, leaf_values, row)
        assert explanation["baseline"] == pytest.approx(offset + baseline, abs=1e-12)
        assert explanation["contributions"] == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("kind", TRAINING_CALLS)
@settings(max_examples=max(settings().max_examples // 5, 1))
@given(table=generate_tables(("TINYINT", "DOUBLE", "BOOLEAN", "UUID"), max_rows=90), uses_label=st.booleans())
def test_random_models_match_enumeration(connection, kind, table, uses_label):
    table.create_table(connection)
    connection.execute("CREATE OR REPLACE VIEW numeric AS SELECT * REPLACE (ascii(y) / 3 AS y) FROM t")
    connection.execute(f"CREATE OR REPLACE TABLE m AS FROM {TRAINING_CALLS[kind]}")
    assert_matches_enumeration(connection, label="y" if uses_label and kind != "regression" else "NULL", step=7)


@pytest.mark.parametrize("link", CLASSES_BY_LINK)
def test_each_link_matches_enumeration(any_connection, link):
    """These trees have contradictory paths, subtrees without weight, and internal values that are not means."""
    create_boosted_model(any_connection, link)
    any_connection.execute("UPDATE m SET weight = hash(tree_id, node_id) % 3")
    assert_matches_enumeration(
        any_connection, label="[3, 7, NULL][i % 3 + 1]" if CLASSES_BY_LINK[link] else "NULL", step=7
    )


@pytest.mark.parametrize(
    "call",
    [
        "train_tree('t', 'y', prune := 'none', max_depth := 7)",
        "train_forest('t', 'y', trees := 2, max_depth := 6, monotone := MAP {'x': 1})",
        "train_stream_tree('t', 'y', leaves := 'majority', check_every := 50, tie := 1)",
    ],
)
def test_large_category_sets_and_unseen_values_match_enumeration(connection, call):
    connection.execute(
        f"""CREATE TABLE t AS SELECT 'k' || floor(150 * {UNIFORM[1]})::INT AS c, {UNIFORM[2]} AS x,
            if({UNIFORM[3]} < 0.7, {UNIFORM[4]}, NULL) AS z, if(i % 9 = 0, NULL, 'k' || i % 4) AS d,
            hash(c) % 2 + x + coalesce(z, 2) + (d = 'k1' IS TRUE)::INT + {UNIFORM[5]} > 2.6 AS y FROM range(2000) r(i);
        CREATE TABLE m AS FROM {call};
        CREATE TABLE probes AS SELECT * REPLACE ([c, c, c, 'unseen', NULL][rowid % 5 + 1] AS c) FROM t LIMIT 200"""
    )
    assert_matches_enumeration(connection, "probes", step=9)


def test_rows_whose_type_lacks_some_categories_match_enumeration(connection):
    connection.execute(
        """CREATE TABLE t AS SELECT i % 400 AS code, i % 7 AS x, hash(code) % 3 + x > 4 AS y FROM range(4000) r(i);
        CREATE TABLE m AS FROM train_tree('t', 'y', categorical := ['code'], prune := 'none');
        CREATE TABLE probes AS SELECT code::TINYINT AS code, x FROM t WHERE rowid < 128"""
    )
    assert_matches_enumeration(connection, "probes")


@pytest.mark.parametrize("is_dense", [True, False])
def test_many_classes_match_enumeration(connection, monkeypatch, is_dense):
    monkeypatch.setattr(Tree, "has_dense_outputs", is_dense)
    create_mixed_table(connection, 400, class_count=40)
    options = "exclude := ['joined'], trees := 2, max_depth := 5, derived_features := false"
    connection.execute(f"CREATE TABLE m AS FROM train_forest('t', 'y', {options})")
    model_cache._models.clear()
    assert_matches_enumeration(connection, label="y", step=23)


def test_a_path_of_300_features_keeps_full_precision(connection):
    """The tree is the conjunction of its features, so the coalitions of each size can be summed by convolution."""
    depth = 300
    columns = ", ".join(f"(i <> {index})::INT AS x{index}" for index in range(depth))
    connection.execute(f"CREATE TABLE t AS SELECT {columns}, i >= {depth} AS y FROM range({2 * depth}) r(i)")
    nodes = train_unpruned_tree(connection)
    weights = [node["weight"] for node in nodes if node["weight"] >= depth]
    names = [node["feature"] for node in nodes[1:] if node["weight"] >= depth]
    fractions = dict(zip(names, np.divide(weights[1:], weights[:-1]), strict=True))
    assert len(fractions) == depth
    size_weights = [1 / (depth * math.comb(depth - 1, size)) for size in range(depth)]
    for row, actual in fetch_rows(
        connection, "SELECT t, predict_explain('m', t, true).contributions FROM t WHERE rowid IN (40, 400)"
    ):
        for name in ("x0", "x40", "x150", "x299"):
            payoff_by_size = [1.0]
            for other in fractions.keys() - {name}:
                payoff_by_size = np.convolve(payoff_by_size, [fractions[other], row[other]])
            expected = (row[name] - fractions[name]) * np.dot(payoff_by_size, size_weights)
            assert actual[name] == pytest.approx(expected, rel=1e-10)


def test_values_do_not_depend_on_threads_or_on_the_other_rows(connection):
    create_mixed_table(connection, 2500)
    connection.execute("CREATE TABLE m AS FROM train_forest('t', 'y', trees := 3); SET threads = 1")
    expected = fetch_column(connection, "SELECT predict_explain('m', t) FROM t")
    connection.execute("SET threads = 3")
    assert fetch_column(connection, "SELECT predict_explain('m', t) FROM t") == expected
    assert fetch_column(connection, "SELECT predict_explain('m', t) FROM t WHERE rowid % 70 = 0") == expected[::70]
    assert fetch_value(connection, "SELECT predict_explain('m', t) FROM t WHERE rowid = 99") == expected[99]


@pytest.mark.parametrize("class_count", [0, 2, 3])
@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_imported_models_have_the_values_of_their_library(connection, tmp_path, library, class_count):
    """A `class_count` of 0 is regression. The rows have NULLs, zeros and 90 categories."""
    generator, path = np.random.default_rng(0), str(tmp_path / "model.json")
    frame = pd.DataFrame(generator.normal(size=(1500, 7)).round(1), columns=list("abcdefg"))
    codes = generator.integers(90, size=len(frame))
    signal = frame.a * frame.b + np.sin(3 * frame.c) + frame.d * (codes % 3) + frame.e * frame.f * frame.g + codes % 2
    target = pd.qcut(signal, class_count, labels=False) if class_count else signal
    frame["code"] = pd.Categorical([f"code {code}" for code in codes])
    frame = frame.mask(generator.random(frame.shape) < 0.1)
    parameters = {"max_depth": 7, "nthread": 1} | ({"num_class": class_count} if class_count > 2 else {})
    if library == "xgboost":
        parameters["objective"] = {0: "reg:squarederror", 2: "binary:logistic", 3: "multi:softprob"}[class_count]
        booster = xgboost.train(parameters, xgboost.DMatrix(frame, target, enable_categorical=True), 5)
        expected = booster.predict(xgboost.DMatrix(frame[:200], enable_categorical=True), pred_contribs=True)
    else:
        parameters["objective"] = {0: "l2", 2: "binary", 3: "multiclass"}[class_count]
        parameters |= {"zero_as_missing": class_count == 2, "min_data_per_group": 5, "verbose": -1}
        booster = lightgbm.train(parameters, lightgbm.Dataset(frame, target), 5)
        expected = booster.predict(frame[:200], pred_contrib=True)
    booster.save_model(path)
    connection.register("t", frame[:200])
    connection.execute("CREATE TABLE m AS FROM import_model(?)", [path])
    for score, label in enumerate({0: [None], 2: [1], 3: [0, 1, 2]}[class_count]):
        explanations = fetch_column(connection, "SELECT predict_explain('m', t, ?) FROM t", label)
        actual = [[*(item["contributions"].get(name, 0) for name in frame), item["baseline"]] for item in explanations]
        tolerance = 1e-5 if library == "xgboost" else 1e-12  # XGBoost computes in float32
        np.testing.assert_allclose(actual, expected.reshape(200, -1, 9)[:, score], rtol=0, atol=tolerance)
