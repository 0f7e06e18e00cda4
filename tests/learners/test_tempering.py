"""The probabilities of naive Bayes leaves, in NBTrees and stream trees."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.support.sql import assert_query_error, fetch_column, fetch_info, fetch_nodes, fetch_rows, fetch_value
from tests.support.streams import update_stream_tree
from tests.support.tables import create_mixed_table, format_uniform_sql

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures"
FUNCTIONS = {"nbtree": "train_nbtree", "stream": "train_stream_tree"}


@pytest.mark.parametrize("function", FUNCTIONS.values())
def test_correlated_features_give_nearly_the_true_probability(connection, function):
    """y equals the signal in 80% of the rows, and each feature in 98%."""
    features = ", ".join(f"signal <> ({format_uniform_sql(j)} < 0.02) AS x{j}" for j in range(3, 11))
    connection.execute(
        f"""CREATE TABLE t AS SELECT * EXCLUDE (signal) FROM (
            SELECT {format_uniform_sql(1)} < 0.5 AS signal, signal <> ({format_uniform_sql(2)} < 0.2) AS y, {features}
            FROM range(1500) r(i))"""
    )
    query = "SELECT median(list_max(map_values(predict_proba('m', t)))) FROM t"
    connection.execute(f"CREATE TABLE m AS FROM {function}('t', 'y')")
    assert fetch_value(connection, query) == pytest.approx(0.8, abs=0.06)


@pytest.mark.parametrize("function", FUNCTIONS.values())
def test_separable_classes_have_no_probability_of_0_or_1_in_any_function(connection, function):
    features = ", ".join(f"(i % 2 = 0) <> ({format_uniform_sql(j)} < 0.002) AS x{j}" for j in range(30))
    connection.execute(f"CREATE TABLE t AS SELECT {features}, i % 2 = 0 AS y FROM range(190) r(i)")
    connection.execute(f"CREATE TABLE m AS FROM {function}('t', 'y', max_depth := 0, smoothing := 1)")
    assert fetch_value(connection, "SELECT count(likelihoods) FROM m") == 1
    expression = fetch_value(connection, "SELECT tree_sql('m', label := true)")
    predicted, exported, explained = np.transpose(
        fetch_rows(
            connection,
            f"""SELECT p, exported, e.baseline + list_sum(map_values(e.contributions)) FROM (
            SELECT predict_proba('m', t, true) p, {expression} exported,
            predict_explain('m', t, label := true) e FROM t)""",
        )
    )
    assert (predicted.min(), predicted.max()) == pytest.approx((0.5 / 191, 1 - 0.5 / 191), abs=1e-3)
    assert exported == pytest.approx(predicted, rel=1e-12)
    assert explained == pytest.approx(predicted, rel=1e-9)


@pytest.mark.parametrize("format_version", [1, 2])
@pytest.mark.parametrize("kind", FUNCTIONS)
def test_edited_model_is_rejected(connection, kind, format_version):
    create_mixed_table(connection, 600)
    source = f"'{FIXTURE_DIRECTORY}/format-1-{kind}.parquet'" if format_version == 1 else f"{FUNCTIONS[kind]}('t', 'y')"
    connection.execute(f"CREATE TABLE m AS FROM {source}")
    info = fetch_info(connection)
    first, second, third = info["classes"]
    info_edits = [{"classes": [second, first, third]}, {"classes": [first, third, second]}]
    info_edits += [{"kind": other} for other in ("tree", "forest", "boosted", "nbtree", "stream") if other != kind]
    info_texts = [json.dumps(info | edit).replace("'", "''") for edit in info_edits]
    for columns in (
        *(f"* REPLACE (if(depth = 0, '{text}', NULL) AS info)" for text in info_texts),
        "* EXCLUDE (likelihoods)",
        "* EXCLUDE (likelihoods, log_priors)",
        f"* REPLACE (if(prediction = '{first}', '{second}', '{first}') AS prediction)",
    ):
        connection.execute(f"CREATE OR REPLACE TABLE edited AS SELECT {columns} FROM m")
        assert_query_error(connection, "SELECT predict('edited', t) FROM t", "predict: the model is ")


def test_format_1_stream_tree_is_smoothed_once_it_learns_a_row(connection):
    create_mixed_table(connection, 600)
    connection.execute(f"CREATE TABLE m AS FROM '{FIXTURE_DIRECTORY}/format-1-stream.parquet'")
    connection.execute("CREATE TABLE empty_batch AS FROM t LIMIT 0")
    query = "SELECT map_values(predict_proba('m', t)) FROM t"
    expected = np.array(fetch_column(connection, query))
    update_stream_tree(connection, "empty_batch")
    assert np.array(fetch_column(connection, query)) == pytest.approx(expected, rel=1e-12)
    update_stream_tree(connection, "t")
    assert fetch_nodes(connection)[0]["row_count"] == 3600
    assert np.min(fetch_column(connection, query)) >= 1 / 3 / 3601
