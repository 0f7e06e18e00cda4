"""The option `exposure`, against closed forms, SQL recounts and scikit-learn's metrics."""

import numpy as np
import pytest
from sklearn import metrics

from tests.support.boosting import create_new_rows, create_table, store_model
from tests.support.sql import assert_query_error, fetch_info, fetch_nodes, fetch_rows, fetch_value

COLUMNS = """u(1) AS a, u(2) % 3 AS g, (1 + u(3)) / 500 AS "Years", 1 + u(4) % 3 AS w,
    ceil((1 + g + a / 200) * "Years" * (1 + u(5)) / 100) AS y"""
OPTIONS = "loss := 'poisson', exposure := 'years', trees := 10"


@pytest.fixture
def trained_connection(connection):
    create_table(connection, 1000, COLUMNS)
    store_model(connection, OPTIONS)
    return connection


@pytest.mark.parametrize("loss", ["poisson", "tweedie", "gamma"])
@pytest.mark.parametrize("weight", [None, "w"])
def test_each_category_gets_its_total_target_over_its_total_exposure(any_connection, loss, weight):
    create_table(any_connection, 1000, COLUMNS)
    options = f"loss := '{loss}', exposure := 'years', features := ['g'], trees := 40, learning_rate := 0.5"
    store_model(any_connection, options + (", weight := 'w'" if weight else ""))
    factor = weight or 1
    expected = f"years * sum({factor} * y) OVER (PARTITION BY g) / sum({factor} * years) OVER (PARTITION BY g)"
    actual_values, expected_values = np.array(
        fetch_rows(any_connection, f"SELECT predict('m', t), {expected} FROM t")
    ).T
    assert actual_values == pytest.approx(expected_values, rel=1e-3)


@pytest.mark.parametrize("loss", ["poisson", "tweedie", "gamma"])
def test_predictions_keep_the_total_even_if_the_rate_depends_on_the_exposure(connection, loss):
    create_table(connection, 1000, COLUMNS)
    connection.execute("UPDATE t SET y = y + 10")
    store_model(connection, f"loss := '{loss}', exposure := 'years'")
    assert fetch_value(connection, "SELECT sum(predict('m', t)) / sum(y) FROM t") == pytest.approx(1, abs=0.01)


def test_the_exposure_is_recorded_and_is_not_a_feature(trained_connection):
    info = fetch_info(trained_connection)
    assert info["options"]["exposure"] == "Years"
    assert [feature["name"] for feature in info["features"]] == ["a", "g", "w"]
    assert ("Years",) not in fetch_rows(trained_connection, "SELECT feature FROM tree_detect_drift('m', 't')")


def test_row_order_and_excluding_the_exposure_do_not_change_the_model(trained_connection):
    expected = fetch_nodes(trained_connection)
    trained_connection.execute("CREATE OR REPLACE TABLE t AS FROM t ORDER BY hash(a, y)")
    store_model(trained_connection, f"{OPTIONS}, exclude := ['years']")
    assert fetch_nodes(trained_connection) == expected


def test_copies_of_rows_keep_their_share_of_the_rate(connection):
    create_table(connection, 500, COLUMNS)
    connection.execute("INSERT INTO t SELECT t.* FROM t, range(3) WHERE a > 500")
    store_model(connection, f"{OPTIONS}, max_depth := 0")
    actual, expected = fetch_rows(connection, "SELECT predict('m', {'years': 1}), sum(y) / sum(years) FROM t")[0]
    assert actual == pytest.approx(expected)


def test_evaluation_multiplies_predictions_and_baseline_by_the_exposure(trained_connection):
    create_new_rows(trained_connection, COLUMNS, 3000)
    trained_connection.execute("UPDATE new_rows SET y = NULL WHERE a < 50")
    query = """SELECT y, predict('m', r), years * (SELECT sum(y) / sum(years) FROM t), w FROM new_rows r
        WHERE y IS NOT NULL"""
    actual, predicted, baseline, weights = np.array(fetch_rows(trained_connection, query)).T
    expected = [
        compute_metric(actual, values, sample_weight=weights)
        for compute_metric in (metrics.mean_poisson_deviance, metrics.root_mean_squared_error)
        for values in (predicted, baseline)
    ]
    query = "SELECT loss, baseline_loss, rmse, baseline_rmse FROM tree_evaluate('m', 'new_rows', weight := 'w')"
    assert fetch_rows(trained_connection, query) == [pytest.approx(expected)]


@pytest.mark.parametrize("weight", ["NULL", "'w'"])
def test_cross_validation_equals_training_and_evaluating_each_fold(connection, weight):
    create_table(connection, 900, f"{COLUMNS}, i // 300 AS period")
    options = f"{OPTIONS}, weight := {weight}, features := ['g'], max_depth := 0"
    columns = "row_count, loss, baseline_loss, rmse, baseline_rmse, bias"
    fold_options = f"folds := 2, order_by := 'period', weighted_metrics := {weight} IS NOT NULL"
    call = f"tree_cross_validate('t', 'y', kind := 'boosted', {options}, {fold_options})"
    for fold, *actual in fetch_rows(connection, f"SELECT fold, {columns} FROM {call}"):
        query = f"""WITH earlier AS (FROM t WHERE period < {fold}), later AS (FROM t WHERE period = {fold}),
            model AS (FROM train_boosted_trees('earlier', 'y', {options}))
            SELECT {columns} FROM tree_evaluate('model', 'later', weight := {weight})"""
        assert fetch_rows(connection, query) == [pytest.approx(actual)]


def test_permutation_importance_keeps_each_exposure_with_its_target(connection):
    create_table(connection, 1000, COLUMNS)
    store_model(connection, f"{OPTIONS}, features := ['a']")
    actual, predicted, exposures = np.array(fetch_rows(connection, "SELECT y, predict('m', t), years FROM t")).T
    shuffled = np.outer(exposures, predicted / exposures).ravel()
    shuffled_loss = metrics.mean_poisson_deviance(actual.repeat(len(actual)), shuffled)
    expected = shuffled_loss - metrics.mean_poisson_deviance(actual, predicted)
    assert fetch_rows(connection, "FROM tree_importance('m', 't')") == [("a", pytest.approx(expected, rel=0.1))]


def test_explanations_add_up_to_the_logarithm_of_the_prediction(trained_connection):
    explained = "SELECT predict('m', t) AS p, predict_explain('m', t) AS e FROM t"
    query = f"SELECT max(abs(e.baseline + list_sum(map_values(e.contributions)) - ln(p))) FROM ({explained})"
    assert fetch_value(trained_connection, query) < 1e-9


@pytest.mark.parametrize("group_by", ["NULL", "'g'"])
def test_exported_sql_equals_predict(connection, group_by):
    create_table(connection, 600, COLUMNS)
    store_model(connection, f"{OPTIONS}, group_by := {group_by}")
    expression = fetch_value(connection, "SELECT tree_sql('m')")
    assert fetch_value(connection, f"SELECT bool_and({expression} IS NOT DISTINCT FROM predict('m', t)) FROM t")
    invalid_rows = "SELECT t.* REPLACE (unnest([0, -1, NULL, 'inf'::DOUBLE, 'nan'::DOUBLE]) AS years) FROM t"
    assert fetch_value(connection, f"SELECT count({expression}) FROM ({invalid_rows})") == 0


def test_a_group_equals_the_model_of_its_rows(connection):
    create_table(connection, 900, COLUMNS)
    connection.execute(f"CREATE TABLE grouped AS FROM train_boosted_trees('t', 'y', {OPTIONS}, group_by := 'g')")
    connection.execute("CREATE TABLE all_rows AS FROM t; DELETE FROM t WHERE g <> 1")
    store_model(connection, f"{OPTIONS}, exclude := ['g']")
    assert fetch_value(connection, "SELECT bool_and(predict('m', t) = predict('grouped', t)) FROM t")
    actual = fetch_rows(connection, "SELECT loss FROM tree_evaluate('grouped', 'all_rows') WHERE group_key = 1")
    assert actual[0] == pytest.approx(fetch_rows(connection, "SELECT loss FROM tree_evaluate('m', 't')")[0])


@pytest.mark.parametrize(("value", "text"), [("NULL", "NULL"), ("0", "0"), ("-0.5", "-0.5"), ("'inf'", "inf")])
def test_an_invalid_exposure_is_rejected(any_connection, value, text):
    create_table(any_connection, 100, COLUMNS)
    store_model(any_connection, OPTIONS)
    any_connection.execute(f"UPDATE t SET years = {value} WHERE rowid = 7")
    for query in (
        f"FROM train_boosted_trees('t', 'y', {OPTIONS})",
        "SELECT predict('m', t) FROM t",
        "FROM tree_evaluate('m', 't')",
    ):
        assert_query_error(any_connection, query, f"the exposure 'Years' must be finite and above 0, but is {text}")


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ("exposure := 'years'", "needs a loss with a log link"),
        ("exposure := 'years', loss := 'quantile'", "needs a loss with a log link"),
        ("exposure := 'year', loss := 'poisson'", "no column 'year' (the exposure)"),
        ("exposure := 'y', loss := 'poisson'", "cannot also be the target or a feature"),
        (f"{OPTIONS}, features := ['a', 'years']", "cannot also be the target or a feature"),
        (f"{OPTIONS}, weight := 'years'", "cannot also be the weight"),
    ],
)
def test_invalid_options_are_rejected(connection, options, phrase):
    create_table(connection, 100, COLUMNS)
    assert_query_error(connection, f"FROM train_boosted_trees('t', 'y', {options})", phrase)


def test_a_row_must_have_a_numeric_exposure(trained_connection):
    query = "SELECT predict('m', {'a': 1, 'g': 1, 'w': 1%s})"
    assert_query_error(trained_connection, query % "", "the row has no column 'Years' (the exposure)")
    assert_query_error(trained_connection, query % ", 'years': 'one'", "cast it to a number")


def test_real_data_claim_frequency(connection, data_directory):
    path = data_directory / "insurance" / "motor_claims.parquet"
    connection.execute(f"CREATE TABLE t AS SELECT * EXCLUDE (is_test) FROM '{path}' WHERE NOT is_test")
    connection.execute(f"CREATE TABLE new_rows AS FROM '{path}' WHERE is_test")
    store_model(connection, "loss := 'poisson', exposure := 'Exposure'", "target")
    assert fetch_value(connection, "SELECT loss / baseline_loss FROM tree_evaluate('m', 'new_rows')") < 0.955
