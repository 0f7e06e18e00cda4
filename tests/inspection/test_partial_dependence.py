"""tree_partial_dependence, against scikit-learn's brute-force method and SQL recounts."""

import numpy as np
import pytest
from lightgbm import LGBMRegressor
from sklearn.inspection import partial_dependence

from tests.support.boosting import create_table, store_model
from tests.support.sql import assert_query_error, fetch_column, fetch_rows, fetch_value

COLUMNS = """u(1) / 7 AS a, nullif(u(2) % 5, 4) AS b, 'c' || u(3) % 4 AS c, u(4) % 2 = 0 AS flag, u(5) % 2 AS g,
    DATE '2024-01-01' + u(6) % 21 AS day, (1 + u(7) % 3) / 2 AS years,
    a / 20 + coalesce(b, 9) * (c = 'c1')::INTEGER + 9 * (isodow(day) > 5)::INTEGER + 3 * flag::INTEGER + g AS y"""


def recount_means(connection, feature, prediction="predict('m', r)", source="t"):
    rows = f"""SELECT s.* REPLACE (value AS {feature})
        FROM {source} s, (SELECT DISTINCT {feature} AS value FROM {source})"""
    expected = fetch_rows(connection, f"SELECT {feature}, avg({prediction}) FROM ({rows}) r GROUP BY 1 ORDER BY 1")
    return [(value, pytest.approx(mean)) for value, mean in expected]


def test_an_imported_model_equals_the_brute_force_method(connection, tmp_path):
    create_table(connection, 1000, COLUMNS)
    rows = connection.sql("SELECT a, b::DOUBLE AS b, y FROM t").df()
    features = rows[["a", "b"]]
    estimator = LGBMRegressor(n_estimators=5, n_jobs=1, verbose=-1).fit(features, rows["y"])
    estimator.booster_.save_model(path := tmp_path / "model.txt")
    connection.execute(f"CREATE TABLE m AS FROM import_model('{path}', target := 'y')")
    grid, means = np.array(fetch_rows(connection, "FROM tree_partial_dependence('m', 't', 'a')")).T
    assert grid.tolist() == np.sort(rows["a"])[4::10].tolist()
    expected = partial_dependence(estimator, features, ["a"], custom_values={"a": grid}, method="brute")
    assert means == pytest.approx(expected["average"][0])


@pytest.mark.parametrize("feature", ["b", "c", "flag", "day", "years"])
def test_each_type_equals_a_recount_with_derived_features_and_an_exposure(connection, feature):
    create_table(connection, 400, COLUMNS)
    store_model(connection, "trees := 10, loss := 'poisson', exposure := 'years'")
    assert fetch_value(connection, "SELECT count(*) FROM m WHERE feature LIKE 'isodow%'")
    actual = fetch_rows(connection, f"FROM tree_partial_dependence('m', 't', '{feature.upper()}')")
    assert actual == recount_means(connection, feature)


@pytest.mark.parametrize(
    ("sql_type", "expression"),
    [("ENUM('c0', 'c1', 'c2', 'c3')", "c"), ("DECIMAL(9, 2)", "b / 4"), ("FLOAT", "b / 3"), ("INTERVAL", "to_days(b)")],
)
def test_values_have_the_type_of_the_column(connection, sql_type, expression):
    create_table(connection, 200, COLUMNS)
    connection.execute(f"CREATE OR REPLACE TABLE t AS SELECT ({expression})::{sql_type} AS x, a, y FROM t")
    store_model(connection, "trees := 3")
    assert fetch_rows(connection, "FROM tree_partial_dependence('m', 't', 'x')") == recount_means(connection, "x")


def test_a_classifier_has_the_probability_of_its_label(any_connection):
    create_table(any_connection, 400, COLUMNS)
    store_model(any_connection, "trees := 3", target="c")
    actual = fetch_rows(any_connection, "FROM tree_partial_dependence('m', 't', 'b', label := 'c1')")
    assert actual == recount_means(any_connection, "b", "predict_proba('m', r, 'c1')")
    assert_query_error(any_connection, "FROM tree_partial_dependence('m', 't', 'b')", "select it with label")


def test_each_group_has_the_means_of_its_own_rows(connection):
    create_table(connection, 400, COLUMNS)
    store_model(connection, "trees := 3, group_by := 'g'")
    expected = [
        (key, *row) for key in (0, 1) for row in recount_means(connection, "b", source=f"(FROM t WHERE g = {key})")
    ]
    assert fetch_rows(connection, "FROM tree_partial_dependence('m', 't', 'b')") == expected


def test_the_grid_has_the_most_frequent_categories(connection):
    create_table(connection, 400, "'k' || if(i < 300, i % 100, i) AS c, u(1) AS a, a / 2 AS y")
    store_model(connection, "trees := 1")
    actual = fetch_column(connection, "SELECT value FROM tree_partial_dependence('m', 't', 'c')")
    assert actual == sorted(f"k{index}" for index in range(100))


def test_invalid_arguments_and_an_empty_source(connection):
    create_table(connection, 100, f"{COLUMNS}, [b] AS items")
    store_model(connection, "trees := 1")
    for arguments, phrase in {
        "'days'": "no feature 'days'",
        "NULL": "feature cannot be NULL",
        "'items'": "has no grid",
        "'a', label := 1": "regression",
    }.items():
        assert_query_error(connection, f"FROM tree_partial_dependence('m', 't', {arguments})", phrase)
    connection.execute("DELETE FROM t")
    assert fetch_rows(connection, "FROM tree_partial_dependence('m', 't', 'a')") == []
