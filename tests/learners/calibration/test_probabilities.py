"""tree_calibrate on classifiers, checked against scikit-learn and the true probabilities."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from tests.support.sql import assert_query_error, fetch_column, fetch_info, fetch_rows, fetch_value

TRAINING_CALLS = [
    "train_tree('t', 'y', class_weight := 'balanced', min_leaf_rows := 100)",
    "train_forest('t', 'y', class_weight := 'balanced', trees := 10, min_leaf_rows := 50)",
    "train_boosted_trees('t', 'y', class_weight := 'balanced', trees := 20, max_depth := 2)",
]


def create_tables(connection, class_count=2, row_count=5000):
    """Create `t`, `held_out` and `new_rows`, in which the class 0 is by far the most frequent."""
    generator = np.random.default_rng(0)
    for name in "t", "held_out", "new_rows":
        x = generator.normal(size=(row_count, 2))
        scores = np.c_[np.full(row_count, 2.5), 1.5 * x][:, :class_count]
        labels = (scores + generator.gumbel(size=scores.shape)).argmax(axis=1)
        groups = generator.integers(2, size=row_count)
        connection.register("generated", pa.table({"a": x[:, 0], "b": x[:, 1], "g": groups, "y": labels}))
        connection.execute(f"CREATE TABLE {name} AS FROM generated")


def calibrate_model(connection, training_call):
    connection.execute(f"CREATE TABLE base AS FROM {training_call}")
    connection.execute("CREATE TABLE m AS FROM tree_calibrate('base', 'held_out')")


def fetch_probabilities(connection, model, source="new_rows"):
    return np.array(fetch_column(connection, f"SELECT map_values(predict_proba('{model}', r)) FROM {source} r"))


@pytest.mark.parametrize("training_call", TRAINING_CALLS)
def test_calibration_undoes_class_weights_and_keeps_the_ranking(connection, training_call):
    create_tables(connection)
    calibrate_model(connection, training_call)
    query = "SELECT calibration_error, auc FROM tree_evaluate('{}', 'new_rows')"
    [(base_error, base_auc)], [(error, auc)] = (fetch_rows(connection, query.format(name)) for name in ("base", "m"))
    assert base_error > 0.1
    assert error < 0.02
    assert auc == pytest.approx(base_auc, abs=1e-4)


def test_two_classes_match_a_logistic_regression(connection):
    create_tables(connection)
    calibrate_model(connection, TRAINING_CALLS[2])
    inputs = np.log(fetch_probabilities(connection, "base", "held_out"))
    regression = LogisticRegression(tol=1e-8).fit(inputs, fetch_column(connection, "SELECT y FROM held_out"))
    expected = regression.predict_proba(inputs)
    np.testing.assert_allclose(fetch_probabilities(connection, "m", "held_out"), expected, atol=0.02)


@pytest.mark.parametrize(
    "training_call",
    [
        *TRAINING_CALLS,
        "train_nbtree('t', 'y')",
        "train_stream_tree('t', 'y')",
        "train_tree('t', 'y', class_weight := 'balanced', max_depth := 3, group_by := 'g')",
    ],
)
@pytest.mark.parametrize("class_count", [2, 3])
def test_all_functions_use_the_calibrated_probabilities(connection, training_call, class_count):
    create_tables(connection, class_count, 600)
    calibrate_model(connection, training_call)
    assert fetch_rows(connection, "DESCRIBE m") == fetch_rows(connection, "DESCRIBE base")
    probabilities = fetch_probabilities(connection, "m")
    assert np.abs(probabilities - fetch_probabilities(connection, "base")).max() > 0.001
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)

    label_sql, probability_sql = fetch_rows(connection, "SELECT tree_sql('m'), tree_sql('m', 1)")[0]
    for expression in "predict('m', r)", label_sql:
        assert fetch_column(connection, f"SELECT {expression} FROM new_rows r") == probabilities.argmax(1).tolist()
    for expression in "predict_proba('m', r, 1)", probability_sql:
        np.testing.assert_allclose(
            fetch_column(connection, f"SELECT {expression} FROM new_rows r"), probabilities[:, 1]
        )
    actual = fetch_value(connection, "SELECT weighted_avg(log_loss, row_count) FROM tree_evaluate('m', 'new_rows')")
    assert actual == pytest.approx(log_loss(fetch_column(connection, "SELECT y FROM new_rows"), probabilities))


def test_calibrating_again_replaces_the_calibration(any_connection):
    create_tables(any_connection, row_count=600)
    calibrate_model(any_connection, TRAINING_CALLS[0])
    any_connection.execute("CREATE VIEW reordered AS FROM new_rows ORDER BY a")
    expected = fetch_info(any_connection, "tree_calibrate('base', 'new_rows')")
    assert fetch_info(any_connection, "tree_calibrate('m', 'reordered')") == expected


def test_model_of_format_1_is_calibrated(connection):
    fixtures = Path(__file__).parents[2] / "fixtures"
    connection.execute(f"CREATE TABLE base AS FROM '{fixtures}/format-1-forest.parquet'")
    target = fetch_info(connection, "base")["target"]
    connection.execute(
        f"""CREATE TABLE held_out AS SELECT COLUMNS(lambda name: name <> '{target}'), predict('base', r) AS {target}
        FROM '{fixtures}/format-1-scores.parquet' r"""
    )
    connection.execute("CREATE TABLE m AS FROM tree_calibrate('base', 'held_out')")
    query = "SELECT log_loss FROM tree_evaluate('{}', 'held_out')"
    assert fetch_value(connection, query.format("m")) < fetch_value(connection, query.format("base"))


@pytest.mark.parametrize(
    ("source_query", "phrase"),
    [
        ("FROM held_out LIMIT 0", "at least 9 rows"),
        ("FROM held_out WHERE y = 0", "every row of the source has the label '0'"),
        ("SELECT * REPLACE (y + g AS y) FROM held_out", "the labels '2'"),
        ("SELECT * EXCLUDE (y) FROM held_out", "'y'"),
    ],
)
def test_unsuitable_source_is_rejected(connection, source_query, phrase):
    create_tables(connection, row_count=300)
    connection.execute(f"CREATE TABLE base AS FROM {TRAINING_CALLS[0]}; CREATE TABLE source AS {source_query}")
    assert_query_error(connection, "FROM tree_calibrate('base', 'source')", phrase)


def test_groups_must_all_be_calibrated_or_none(connection):
    create_tables(connection, row_count=300)
    calibrate_model(connection, "train_tree('t', 'y', group_by := 'g')")
    connection.execute("CREATE TABLE mixed AS FROM base WHERE group_key = 0 UNION ALL FROM m WHERE group_key = 1")
    assert_query_error(connection, "SELECT predict('mixed', t) FROM t", "differ in the use of tree_calibrate")
