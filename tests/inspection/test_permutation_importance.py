"""tree_importance on a source."""

import numpy as np
import pytest
from hypothesis import given, settings
from sklearn.dummy import DummyRegressor
from sklearn.inspection import permutation_importance
from sklearn.metrics import log_loss, mean_squared_error

from duckdb_tree.inspection import permutation_importance as importance_module
from tests.support.sql import assert_query_error, fetch_rows, fetch_value, train_on_values, train_unpruned_tree
from tests.support.tables import create_mixed_table, generate_tables


@pytest.mark.parametrize(("target", "weight"), [("y", "NULL"), ("amount", "'w'")])
def test_importance_matches_scikit_learn(connection, target, weight):
    create_mixed_table(connection, 5000, "mixed")
    connection.execute(f"""CREATE TABLE m AS FROM train_forest('mixed', '{target}', trees := 3, max_depth := 6);
        CREATE TABLE t AS SELECT *, if({weight} IS NULL, 1, 0.1 + small ** 2) AS w FROM mixed""")
    table = connection.sql("FROM t").to_arrow_table()
    names = [name for name in table.column_names if name not in (target, "w")]
    expression = "map_values(predict_proba('m', u))" if target == "y" else "predict('m', u)"

    def score_rows(estimator, row_indices, actual):
        """scikit-learn shuffles a matrix of row indices, which stand for each column's values."""
        columns = {name: table[name].take(rows) for name, rows in zip(names, row_indices.T, strict=True)}
        connection.register("u", table.from_pydict(columns))
        values = connection.sql(f"SELECT {expression} FROM u").to_arrow_table()[0].to_pylist()
        return -(log_loss if target == "y" else mean_squared_error)(actual, values, sample_weight=table["w"].to_numpy())

    row_indices, actual = np.indices((len(table), len(names)))[0], table[target].to_numpy()
    result = permutation_importance(
        DummyRegressor(), row_indices, actual, scoring=score_rows, n_repeats=4, random_state=0
    )
    expected = dict(zip(names, result.importances_mean, strict=True))
    importances = dict(fetch_rows(connection, f"FROM tree_importance('m', 't', weight := {weight})"))
    assert importances == pytest.approx(expected, abs=0.06 * max(expected.values()))
    assert list(importances.values()) == sorted(importances.values(), reverse=True)


@settings(max_examples=settings().max_examples // 8)
@given(table=generate_tables(max_rows=30))
def test_importance_estimates_the_mean_over_all_pairs_of_rows(any_connection, monkeypatch, table):
    monkeypatch.setattr(importance_module, "_MAX_PERMUTATION_COUNT", 3000)
    table.create_table(any_connection)
    train_unpruned_tree(any_connection, "smoothing := 2")
    query = """WITH u AS (SELECT a.* REPLACE ({} AS x0) FROM t a, t b)
        SELECT -avg(ln(predict_proba('m', u, y))) FROM u"""
    shuffled, original = (fetch_value(any_connection, query.format(column)) for column in ("b.x0", "a.x0"))
    importances = dict(fetch_rows(any_connection, "FROM tree_importance('m', 't')"))
    assert importances.get("x0", 0) == pytest.approx(shuffled - original, rel=0.05, abs=0.004)


def test_importance_depends_on_seed_but_not_on_row_order_or_threads(connection):
    create_mixed_table(connection, 130_000)
    connection.execute("""CREATE VIEW training_rows AS FROM t LIMIT 2000;
        CREATE TABLE shuffled AS FROM t ORDER BY amount; SET threads = 2""")
    train_unpruned_tree(connection, "max_depth := 6", source="training_rows")
    expected = fetch_rows(connection, "FROM tree_importance('m', 't')")
    connection.execute("SET threads = 1")
    assert fetch_rows(connection, "FROM tree_importance('m', 'shuffled')") == expected
    assert fetch_rows(connection, "FROM tree_importance('m', 't', seed := 1)") != expected


def test_unused_features_are_not_required_and_have_no_importance(connection):
    connection.execute("CREATE TABLE t AS SELECT 0 AS constant, i % 2 AS x, x AS y FROM range(50) r(i)")
    train_unpruned_tree(connection)
    query = "WITH u AS (SELECT x, y FROM t WHERE {}) SELECT feature, sign(importance) FROM tree_importance('m', 'u')"
    assert fetch_rows(connection, query.format("true")) == [("x", 1), ("constant", 0)]
    assert fetch_rows(connection, query.format("false")) == [("constant", None), ("x", None)]
    train_unpruned_tree(connection, "max_depth := 0")
    assert fetch_rows(connection, query.format("true")) == [("constant", 0), ("x", 0)]


def test_invalid_input_is_rejected(connection):
    train_on_values(connection, "(1, 'a'), (2, 'b')")
    query = "WITH u AS (SELECT {} FROM t) FROM tree_importance('m', 'u', seed := {})"
    assert_query_error(connection, query.format("x", 0), "tree_importance: ", "no column 'y'")
    assert_query_error(connection, query.format("'a' AS x, y", 0), "'x' is text here")
    assert_query_error(connection, query.format("*", -1), "seed cannot be -1")
