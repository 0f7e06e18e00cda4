"""predict_explain."""

import pytest

from tests.support.sql import (
    assert_query_error,
    fetch_column,
    fetch_rows,
    fetch_value,
    train_on_values,
    train_unpruned_tree,
)
from tests.support.tables import create_mixed_table

FEATURES = ["amount", "small", "flag", "city", "joined"]


def test_each_branch_contributes_to_its_split_feature(any_connection):
    any_connection.execute(
        """CREATE TABLE t AS SELECT p, q, 0 AS unused, y
        FROM (VALUES (0, 0, 'n', 4), (0, 1, 'n', 4), (1, 0, 'n', 2), (1, 1, 'y', 6)) v(p, q, y, n), range(n)"""
    )
    train_unpruned_tree(any_connection)
    assert fetch_value(any_connection, "SELECT predict_explain('m', {'p': 1, 'q': 0}, 'y', 'path')") == {
        "node_id": 3,
        "rule": "(p > 0 OR p IS NULL) AND q <= 0",
        "label": "y",
        "scale": "probability",
        "baseline": 0.375,
        "contributions": {"p": 0.375, "q": -0.75},
    }
    explanation = fetch_value(any_connection, "SELECT predict_explain('m', {'p': 0, 'q': 0}, method := 'PATH')")
    assert (explanation["label"], explanation["contributions"]) == ("n", {"p": 0.375, "q": 0})
    query = "SELECT predict_explain('m', t, 'z') FROM t"
    assert_query_error(any_connection, query, "predict_explain: the model has no class 'z'")


@pytest.mark.parametrize("method", ["shap", "path"])
def test_baseline_and_contributions_sum_to_the_probability(any_connection, method):
    create_mixed_table(any_connection, 5000)
    train_unpruned_tree(any_connection, "max_depth := 8")
    query = f"""SELECT predict_explain('m', r, requested, '{method}') AS explanation,
        predict_proba('m', r) AS probabilities,
        coalesce(requested, predict('m', r)) AS label FROM (SELECT *, if(small > 2, y, NULL) AS requested FROM t) r"""
    error = "abs(explanation.baseline + list_sum(map_values(explanation.contributions)) - probabilities[label])"
    checks = f"count(*), max({error}) < 1e-12, bool_and(explanation.label = label)"
    assert fetch_rows(any_connection, f"SELECT {checks} FROM ({query})") == [(5000, True, True)]


def test_shapley_values_are_the_default_and_treat_both_features_of_a_conjunction_alike(any_connection):
    any_connection.execute("CREATE TABLE t AS SELECT i % 2 AS p, i // 2 % 2 AS q, p + q = 2 AS y FROM range(8) r(i)")
    train_unpruned_tree(any_connection)
    query = "SELECT predict_explain('m', {'p': 1, 'q': 1}, method := ?).contributions"
    assert fetch_value(any_connection, query, None) == {"p": 0.375, "q": 0.375}
    assert fetch_value(any_connection, query, "path") == {"q": 0.5, "p": 0.25}


def test_each_row_has_its_own_method_and_keeps_its_top_k_magnitudes(any_connection):
    create_mixed_table(any_connection, 300)
    train_unpruned_tree(any_connection, "max_depth := 6")
    methods, top_ks = ["shap", "path"], [1, 3, 10**12, None, 2]
    entries = "SELECT map_entries(predict_explain('m', t, method := {}, top_k := {}).contributions) FROM t"
    all_entries = [fetch_column(any_connection, entries.format(repr(method), "NULL")) for method in methods]
    query = entries.format(f"{methods}[rowid % 2 + 1]", f"{top_ks}[rowid % 5 + 1]".replace("None", "NULL"))
    for row, actual in enumerate(fetch_column(any_connection, query)):
        by_feature_order = sorted(all_entries[row % 2][row], key=lambda entry: FEATURES.index(entry["key"]))
        assert actual == sorted(by_feature_order, key=lambda entry: -abs(entry["value"]))[: top_ks[row % 5]]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("method := 'lime'", "predict_explain: method cannot be 'lime'; pass 'shap' or 'path'."),
        *(
            (f"top_k := '{value}'", f"predict_explain: top_k cannot be {value}; pass an integer of 1 or more.")
            for value in (0, -1, 2.5, "all", "nan", "inf")
        ),
    ],
)
def test_invalid_arguments_are_rejected(connection, arguments, expected):
    train_on_values(connection, "(1, 'a'), (2, 'b')")
    assert_query_error(connection, f"SELECT predict_explain('m', t, {arguments}) FROM t", expected)


@pytest.mark.parametrize("function", ["train_nbtree", "train_stream_tree"])
def test_naive_bayes_leaves_have_only_the_path_method(connection, function):
    create_mixed_table(connection, 200)
    connection.execute(f"CREATE TABLE m AS FROM {function}('t', 'y')")
    query = "SELECT bool_and(predict_explain('m', t) = predict_explain('m', t, method := ?)) FROM t"
    assert fetch_value(connection, query, "path")
    assert_query_error(connection, query.replace("?", "'shap'"), "naive Bayes leaves; pass method := 'path'")


def test_a_single_leaf_has_no_contributions_and_zero_importance(connection):
    train_on_values(connection, "(1, 'a'), (1, 'b')")
    explanation = fetch_value(connection, "SELECT predict_explain('m', {'x': 1})")
    assert (explanation["rule"], explanation["baseline"], explanation["contributions"]) == ("true", 0.5, {})
    assert fetch_rows(connection, "FROM tree_importance('m')") == [("x", 0)]
