"""What a user relies on in boosting's defaults: robust early stopping, totals, ranges and a suitable learning rate."""

import itertools
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from duckdb_tree.learners.boosting.hyperparameters import create_base_parameters
from tests.support.boosting import create_new_rows, create_table, store_model
from tests.support.sql import assert_query_error, fetch_column, fetch_rows, fetch_value

NOISY_COLUMNS = "u(1) AS a, u(2) AS b, u(3) AS c, u(4) < 250 + a / 2 AS y"
CLAIM_COLUMNS = "u(1) AS a, u(2) AS b, u(3) AS c, if(u(4) < 10 + a * a / 5000, 1000 / sqrt(1 + u(5)), 0) AS y"


def fetch_options(connection):
    return json.loads(fetch_value(connection, "SELECT info->'options' FROM m WHERE info IS NOT NULL"))


def fetch_loss_ratio(connection):
    return fetch_value(connection, "SELECT loss / baseline_loss FROM tree_evaluate('m', 'new_rows')")


@pytest.mark.parametrize("outlier", [999_999_999, -1e15])
def test_an_outlier_does_not_end_the_training_of_a_median(connection, outlier):
    create_table(connection, 2000, "i % 50 AS a, i // 50 AS b, (a * b)::DOUBLE AS y")
    query = "SELECT avg(abs(predict('m', t) - y)) FROM t WHERE y BETWEEN 0 AND 2000"
    options = "loss := 'quantile', learning_rate := 0.2"
    store_model(connection, options)
    clean_error = fetch_value(connection, query)
    connection.execute("INSERT INTO t VALUES (7, 7, ?)", [outlier])
    store_model(connection, options)
    assert fetch_value(connection, query) < 1.5 * clean_error < 8


@pytest.mark.parametrize("heavy_row", [3, 77, 500])
def test_one_weight_does_not_decide_when_to_stop(connection, heavy_row):
    columns = f"u(1) AS a, u(2) AS b, u(4) < a AS y, if(i = {heavy_row}, 1e4, 1) AS w"
    create_table(connection, 2000, columns)
    create_new_rows(connection, columns)
    store_model(connection, "weight := 'w'")
    assert fetch_value(connection, "SELECT log_loss FROM tree_evaluate('m', 'new_rows')") < 0.56  # at best 0.5


def test_there_is_no_cliff_at_a_table_size(connection):
    create_new_rows(connection, CLAIM_COLUMNS)
    ratios = []
    for row_count in (10_000, 10_001):
        create_table(connection, row_count, CLAIM_COLUMNS)
        store_model(connection, "loss := 'tweedie'")
        ratios.append(fetch_loss_ratio(connection))
    assert ratios[1] == pytest.approx(ratios[0], abs=0.01)
    assert max(ratios) < 0.92


def test_defaults_change_smoothly_with_the_row_count():
    row_counts = np.geomspace(10, 1e9, 2000).astype(int).tolist()
    for before, after in itertools.pairwise(map(create_base_parameters, row_counts)):
        assert after.max_depth - before.max_depth in (0, 1)
        for name in ("learning_rate", "l2_regularization", "row_fraction", "feature_fraction"):
            assert getattr(after, name) == pytest.approx(getattr(before, name), rel=0.2)


@settings(max_examples=12)
@given(
    loss=st.sampled_from(["squared_error", "poisson", "tweedie"]),
    row_count=st.integers(30, 3000),
    options=st.sampled_from(["", "trees := 3", "trees := 60, learning_rate := 0.5"]),
    weight=st.sampled_from(["1", "1 + u(6) / 100"]),
)
def test_mean_predictions_keep_the_training_total(connection, loss, row_count, options, weight):
    create_table(connection, row_count, f"{CLAIM_COLUMNS}, {weight} AS w")
    store_model(connection, ", ".join(filter(None, [f"loss := '{loss}', weight := 'w'", options])))
    [(predicted, actual)] = fetch_rows(connection, "SELECT sum(w * predict('m', t)), sum(w * y) FROM t")
    assert predicted == pytest.approx(actual, rel=0.01, abs=1e-6)


@pytest.mark.parametrize("target", ["u(4) < a * a / 20000", "'k' || (u(4) < a / 20)::INT + (u(5) < b / 5)::INT"])
def test_probabilities_keep_the_class_totals(connection, target):
    create_table(connection, 3000, f"u(1) AS a, u(2) AS b, {target} AS y")
    store_model(connection, "trees := 30, learning_rate := 0.2")
    for label, count in fetch_rows(connection, "SELECT y::VARCHAR, count(*) FROM t GROUP BY y"):
        total = fetch_value(connection, f"SELECT sum(predict_proba('m', t, '{label}')) FROM t")
        assert total == pytest.approx(count, rel=0.01)


@pytest.mark.parametrize("loss", ["poisson", "tweedie", "gamma", "squared_error", "quantile"])
def test_small_means_are_fitted_beside_a_huge_one(connection, loss):
    create_table(connection, 2000, "i % 4 AS g, [1, 5, 20, 1000000][g + 1] AS y")
    store_model(connection, f"loss := '{loss}'")
    predictions = fetch_column(connection, "SELECT predict('m', {'g': g}) FROM range(4) AS groups(g)")
    assert predictions == pytest.approx([1, 5, 20, 1e6], rel=0.03)


def test_a_quantile_stays_within_the_range_of_the_target(any_connection):
    connection = any_connection
    create_table(connection, 6000, "i % 24 AS h, u(1) AS x, if(h BETWEEN 11 AND 21, u(2) % 8, 0) AS y")
    store_model(connection, "loss := 'quantile', quantile := 0.9, trees := 40, learning_rate := 0.5")
    assert fetch_rows(connection, "SELECT min(predict('m', t)), max(predict('m', t)) FROM t") == [(0, 7)]
    expression = fetch_value(connection, "SELECT tree_sql('m')")
    assert fetch_value(connection, f"SELECT bool_and({expression} = predict('m', t)) FROM t")
    explained = "SELECT predict('m', t) AS p, predict_explain('m', t) AS e FROM t"
    error = f"SELECT max(abs(e.baseline + list_sum(map_values(e.contributions)) - p)) FROM ({explained})"
    assert fetch_value(connection, error) < 1e-9

    store_model(connection, "loss := 'quantile', quantile := 0.9, trees := 40, learning_rate := 0.5, group_by := 'h'")
    assert fetch_rows(connection, "SELECT min(predict('m', t)), max(predict('m', t)) FROM t") == [(0, 7)]


@pytest.mark.parametrize("loss", ["poisson", "tweedie"])
def test_a_group_of_zeros_is_a_leaf(connection, loss):
    create_table(connection, 2100, "i % 3 AS store, i % 7 AS x, store * x AS y")
    store_model(connection, f"loss := '{loss}', group_by := 'store'")
    assert fetch_value(connection, "SELECT bool_and(is_leaf) FROM m WHERE group_key = 0")
    assert fetch_value(connection, "SELECT max(abs(predict('m', t) - y)) FROM t") < 0.1
    call = f"tree_cross_validate('t', 'y', kind := 'boosted', loss := '{loss}', group_by := 'store', trees := 5)"
    assert fetch_value(connection, f"SELECT max(loss) FROM {call} WHERE group_key = 0") < 1e-4


@pytest.mark.parametrize("round_count", [20, 500])
def test_the_learning_rate_suits_the_number_of_rounds(connection, round_count):
    for columns, max_ratio in [(NOISY_COLUMNS, 1), ("u(1) AS a, u(2) AS b, sin(a / 200) * b AS y", 0.05)]:
        create_table(connection, 500, columns)
        create_new_rows(connection, columns)
        store_model(connection, f"trees := {round_count}")
        assert fetch_loss_ratio(connection) < max_ratio


def test_only_the_learning_rate_follows_trees(connection):
    create_table(connection, 1000, "u(1) AS a, u(2) AS b, u(3) AS c, (a < 500) = (b < 500) OR c < 200 AS y")
    store_model(connection, "trees := 300")
    default_options = fetch_options(connection)
    store_model(connection, "trees := 7")
    changed = {name for name, value in fetch_options(connection).items() if value != default_options[name]}
    assert changed == {"trees", "learning_rate"}


@pytest.mark.parametrize("columns", [NOISY_COLUMNS, "u(1) AS a, u(2) AS b, sin(a / 200) * b AS y"])
def test_the_recorded_options_of_one_member_train_the_same_trees(connection, columns):
    create_table(connection, 800, columns)
    store_model(connection, "effort := 'low'")
    query = "SELECT * EXCLUDE (info) FROM m ORDER BY tree_id, node_id"
    expected = fetch_rows(connection, query)
    options = {name: value for name, value in fetch_options(connection).items() if value is not None}
    store_model(connection, ", ".join(f"{name} := {value!r}" for name, value in options.items()))
    assert fetch_rows(connection, query) == expected


@pytest.mark.parametrize("function", ["train_boosted_trees", "train_forest", "train_tree"])
def test_monotone_needs_the_label_that_it_constrains(connection, function):
    create_table(connection, 3000, "i % 100 AS debt, if(u(1) < 5 * debt, 'default', 'paid') AS y")
    call = f"{function}('t', 'y', monotone := MAP {{'debt': 1}}"
    assert_query_error(connection, f"FROM {call})", "'default', 'paid'", "label := 'default'")
    assert_query_error(connection, f"FROM {call}, label := 'late')", "label := 'late' is not a class")
    connection.execute(f"CREATE TABLE m AS FROM {call}, label := 'default')")
    risks = fetch_column(connection, "SELECT predict_proba('m', {'debt': d}, 'default') FROM range(100) AS debts(d)")
    assert np.diff(risks).min() >= 0
    assert fetch_value(connection, "SELECT auc FROM tree_evaluate('m', 't')") > 0.69


def test_label_is_the_default_label_of_the_metrics(connection):
    create_table(connection, 600, "i % 100 AS debt, if(u(1) < 5 * debt, 'default', 'paid') AS y")
    store_model(connection, "trees := 3, label := 'paid'")
    assert fetch_value(connection, "SELECT label FROM tree_evaluate('m', 't')") == "paid"
    assert fetch_column(connection, "SELECT DISTINCT label FROM tree_cross_validate('t', 'y', label := 'paid')") == [
        "paid"
    ]
