"""Every consumer of a boosted model, on node tables that no learner wrote."""

import math
from collections import Counter
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest

from duckdb_tree.model.boosting import create_boosted_tree
from duckdb_tree.model.node_table.reader import read_node_table
from duckdb_tree.model.node_table.writer import write_node_table
from tests.support.boosted import (
    CLASSES_BY_LINK,
    apply_inverse_link,
    compute_raw_scores,
    create_boosted_model,
    find_path,
)
from tests.support.exports import assert_sql_matches_predictions, fetch_svg, get_card_texts
from tests.support.sql import assert_query_error, fetch_column, fetch_rows, fetch_value

for_each_link = pytest.mark.parametrize("link", CLASSES_BY_LINK)


@for_each_link
@pytest.mark.parametrize("tree_count", [1, 6])
def test_predictions_match_the_oracle(any_connection, link, tree_count):
    baselines, nodes = create_boosted_model(any_connection, link, tree_count)
    classes = CLASSES_BY_LINK[link]
    probabilities = "predict_proba('m', t), predict_proba('m', t, 7)" if classes else "NULL, NULL"
    for row, prediction, by_label, second in fetch_rows(
        any_connection, f"SELECT t, predict('m', t), {probabilities} FROM t"
    ):
        expected = apply_inverse_link(link, compute_raw_scores(baselines, nodes, row))
        if classes:
            assert by_label == pytest.approx(dict(zip(map(str, classes), expected, strict=True)), rel=1e-12)
            assert (prediction, second) == (classes[np.argmax(expected)], by_label["7"])
        else:
            assert prediction == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("link", ["logit", "softmax"])
def test_extreme_scores_give_no_probability_of_0_or_1(connection, link):
    create_boosted_model(connection, link, value_scale=2000)
    query = "SELECT min(p), max(p) FROM (SELECT unnest(map_values(predict_proba('m', t))) AS p FROM t)"
    [(min_probability, max_probability)] = fetch_rows(connection, query)
    assert 0 < min_probability < 1e-15 < 1 - 1e-15 < max_probability < 1
    assert_sql_matches_predictions(connection, label="7")


@for_each_link
def test_contributions_are_the_steps_of_the_raw_score(connection, link):
    baselines, nodes = create_boosted_model(connection, link)
    classes = CLASSES_BY_LINK[link]
    label = "[3, 7, NULL][i % 3 + 1]" if classes else "NULL"
    query = f"SELECT t, coalesce({label}, predict('m', t)), predict_explain('m', t, {label}, 'path') FROM t"
    for row, label, explanation in fetch_rows(connection, query):
        score, sign = classes.index(label) if link == "softmax" else 0, -1 if (link, label) == ("logit", 3) else 1
        expected = dict.fromkeys("xc", 0.0)
        for tree_id in range(score, 6, len(baselines)):
            path = find_path(nodes, tree_id, row)
            for parent, child in pairwise(path):
                expected[child["feature"]] += sign * (child["value"] - parent["value"])
        assert explanation["contributions"] == pytest.approx(expected)
        total = explanation["baseline"] + sum(explanation["contributions"].values())
        assert total == pytest.approx(sign * compute_raw_scores(baselines, nodes, row)[score])
        assert explanation["scale"] == ("value" if link == "identity" else "raw_score")


@for_each_link
def test_exported_sql_equals_the_predictions(connection, link):
    create_boosted_model(connection, link)
    for label in (None, *CLASSES_BY_LINK[link]):
        assert_sql_matches_predictions(connection, label=label)


def test_exported_sql_of_many_trees_is_within_the_depth_limit(connection):
    create_boosted_model(connection, "logit", tree_count=1200, depth=1, value_scale=0.1)
    assert_sql_matches_predictions(connection, label="7")


def test_metrics_match_the_oracle(connection):
    baselines, nodes = create_boosted_model(connection, "logit")
    connection.execute("CREATE VIEW labeled AS SELECT *, if(i % 3 = 0, 3, 7) AS y FROM t")
    losses, confusion = [], Counter()
    for row in fetch_column(connection, "SELECT labeled FROM labeled"):
        probabilities = apply_inverse_link("logit", compute_raw_scores(baselines, nodes, row))
        losses.append(-math.log(probabilities[row["y"] == 7]))
        confusion[row["y"], 7 if probabilities[1] > 0.5 else 3] += 1
    assert fetch_value(connection, "SELECT log_loss FROM tree_evaluate('m', 'labeled')") == pytest.approx(
        np.mean(losses)
    )
    assert {row[:2]: row[2] for row in fetch_rows(connection, "FROM tree_confusion('m', 'labeled')")} == confusion


def test_rules_select_the_leaves_whose_values_add_up_to_the_prediction(connection):
    create_boosted_model(connection, "identity")
    rules_query = "SELECT rule, prediction FROM tree_rules('m', tree_id := ?) WHERE row_count IS NULL"
    terms = [
        f"if({rule}, {value!r}::DOUBLE, 0)"
        for tree in range(6)
        for rule, value in fetch_rows(connection, rules_query, tree)
    ]
    assert fetch_value(connection, f"SELECT max(abs(0.25 + {' + '.join(terms)} - predict('m', t))) FROM t") < 1e-12
    assert_query_error(connection, "FROM tree_rules('m')", "has 6 trees", "tree_id")


def test_text_and_picture_name_the_class_and_show_the_additions(connection):
    _, nodes = create_boosted_model(connection, "softmax", depth=1)
    values = [f"{nodes[4, node_id]['value']:+.4g}" for node_id in range(3)]
    title, note, *lines = fetch_value(connection, "SELECT tree_text('m', tree_id := 4)").splitlines()
    assert title == "Tree 4 in a boosted model of 6 for y: 2 leaves, depth 1"
    assert note == "Adds to the raw score of class 7 (link softmax, baseline -0.5)"
    assert lines[0] == f"all rows: {values[0]} (weight 1)"
    assert lines[2].endswith(f"→ {values[2]} (weight 0.5)")
    svg = fetch_svg(connection, ", tree_id := 4")
    assert note in svg.itertext()
    assert [texts[-2] for texts in get_card_texts(svg)] == values
    assert get_card_texts(svg)[1][-1] == "weight 0.5 (50% of all)"


@for_each_link
def test_a_model_survives_writing_and_reading(connection, link):
    create_boosted_model(connection, link)
    connection.from_arrow(write_node_table(read_node_table(connection.table("m").to_arrow_table()))).create("copy")
    connection.execute("ALTER TABLE copy DROP lookups")  # `m` is a table of an earlier format
    columns = "* REPLACE (json_extract(info, ['link', 'baseline']) AS info, prediction::DOUBLE AS prediction)"
    original, copy = (fetch_rows(connection, f"SELECT {columns} FROM {name} ORDER BY 1, 2") for name in ("m", "copy"))
    assert copy == original


def test_internal_nodes_summarize_their_leaves():
    parent, depth = np.array([-1, 0, 0, 1, 1, -1], np.int32), np.array([0, 1, 1, 2, 2, 0], np.int32)
    splits = dict.fromkeys(
        ("split_kind", "feature", "threshold", "saw_missing", "takes_missing", "categories"), pa.nulls(6)
    )
    value, weight = np.array([np.nan, np.nan, 4, -1, 2, 9]), np.array([np.nan, np.nan, 5, 1, 2, 0])
    tree = create_boosted_tree(
        parent=parent, depth=depth, **splits, value=value, weight=weight, tree_classes=np.array([2, 1])
    )
    assert tree.weight.tolist() == [8, 3, 5, 1, 2, 0]
    assert tree.value == pytest.approx([23 / 8, 1, 4, -1, 2, 9])
    assert tree.impurity == pytest.approx([np.var([4] * 5 + [-1, 2, 2]), 2, 0, 0, 0, 0])
    assert tree.predicted_class.tolist() == [2] * 5 + [1]


def test_importance_weighs_each_tree_by_its_variance(connection):
    _, nodes = create_boosted_model(connection, "identity", depth=1)
    connection.execute("UPDATE m SET impurity = tree_id + 1 WHERE node_id = 0")
    expected = {name: sum(tree + 1 for tree in range(6) if nodes[tree, 1]["feature"] == name) / 21 for name in "xc"}
    assert dict(fetch_rows(connection, "SELECT feature, importance FROM tree_importance('m')")) == pytest.approx(
        expected
    )


@pytest.mark.parametrize(
    ("link", "statement", "reason"),
    [
        ("logit", "DELETE FROM m WHERE tree_id = 5", "5 roots instead of 6"),
        ("logit", "UPDATE m SET value = NULL WHERE node_id = 9", "NULL or infinite value"),
        ("log", "UPDATE m SET value = 2 WHERE node_id = 9", "contradicts its prediction"),
        ("logit", "ALTER TABLE m DROP value", "lacks the columns 'value'"),
        ("logit", "UPDATE m SET prediction = 3", "not the class that its tree adds to"),
        ("softmax", "UPDATE m SET prediction = 3 WHERE node_id = 9", "not the class that its tree adds to"),
        ("softmax", "UPDATE m SET weight = -1", "impossible"),
        ("softmax", "UPDATE m SET info = replace(info, 'softmax', 'logit')", "does not apply to 3 classes"),
        ("softmax", "UPDATE m SET info = replace(info, '0.25, ', '')", "baseline of length 3"),
        ("log", "UPDATE m SET info = replace(info, '0.25', 'NaN')", "finite baseline"),
    ],
)
def test_an_invalid_model_is_rejected(connection, link, statement, reason):
    create_boosted_model(connection, link)
    connection.execute(statement)
    assert_query_error(connection, "SELECT predict('m', t) FROM t", reason)
