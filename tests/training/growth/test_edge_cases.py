"""Inputs that tree libraries often handle incorrectly."""

import pytest

from tests.support.reference import assert_counts_match_sql
from tests.support.sql import (
    assert_query_error,
    count_errors,
    fetch_column,
    fetch_info,
    fetch_rows,
    fetch_value,
    get_conditions,
    train_on_values,
    train_unpruned_tree,
)
from tests.support.tables import SPECIAL_STRINGS, format_uniform_sql


@pytest.mark.parametrize(
    "values",
    [
        "(20240130, 'a'), (20240131, 'b')",
        "(TIMESTAMP '2024-01-30 12:00:00', 'a'), (TIMESTAMP '2024-01-30 12:00:01', 'b')",
        "(1.0000000000000002::DOUBLE, 'a'), (1.0000000000000004::DOUBLE, 'b')",
        "(0.1::FLOAT, 'a'), (0.2::FLOAT, 'b')",
    ],
)
def test_adjacent_values_are_separated(any_connection, values):
    assert [node["row_count"] for node in train_on_values(any_connection, values)] == [2, 1, 1]
    assert count_errors(any_connection) == 0
    assert_counts_match_sql(any_connection)


def test_infinity_is_not_missing_after_a_parquet_round_trip(any_connection, tmp_path):
    train_on_values(any_connection, "(1::DOUBLE, 'a'), ('inf'::DOUBLE, 'a'), (NULL, 'b')")
    any_connection.execute(f"COPY m TO '{tmp_path}/m.parquet'")
    assert count_errors(any_connection) == count_errors(any_connection, model=f"{tmp_path}/m.parquet") == 0


@pytest.mark.parametrize("literal", ["5", "'five'"])
def test_split_on_missingness(connection, literal):
    tree = train_on_values(connection, f"({literal}, 'a'), ({literal}, 'a'), (NULL, 'b')")
    assert get_conditions(tree) == ["x IS NOT NULL", "x IS NULL"]


def test_rows_are_skipped_for_a_null_target_but_not_for_a_null_feature(any_connection):
    any_connection.execute(
        "CREATE TABLE t AS SELECT NULL::INT AS all_null, * FROM (VALUES (1, 'a'), (2, 'b'), (3, NULL)) v(x, y)"
    )
    assert train_unpruned_tree(any_connection)[0]["row_count"] == 2
    info = fetch_info(any_connection)
    assert (info["rows_used"], info["rows_skipped"]) == (2, 1)


@pytest.mark.parametrize("majority", ["red", "blue"])
def test_unseen_and_missing_categories_go_to_the_larger_child(any_connection, majority):
    train_on_values(any_connection, f"('red', 'red'), ('blue', 'blue'), ('{majority}', '{majority}')")
    query = "SELECT predict('m', r) FROM (VALUES ('green'), (NULL)) r(x)"
    assert fetch_column(any_connection, query) == [majority] * 2


@pytest.mark.parametrize("majority", [1, 2])
def test_missing_numbers_go_to_the_larger_child(any_connection, majority):
    train_on_values(any_connection, f"(1, 1), (2, 2), ({majority}, {majority})")
    query = "SELECT predict('m', r) FROM (VALUES ('nan'::DOUBLE), (NULL)) r(x)"
    assert fetch_column(any_connection, query) == [majority] * 2


@pytest.mark.parametrize(("category_count", "rows_per_category"), [(100, 1), (100, 7), (5000, 4)])
def test_parity_of_categories_needs_one_split(connection, category_count, rows_per_category):
    columns = f"'c' || i % {category_count} AS x, i % 2 AS y"
    connection.execute(f"CREATE TABLE t AS SELECT {columns} FROM range({category_count * rows_per_category}) r(i)")
    assert len(train_unpruned_tree(connection)) == 3
    assert count_errors(connection) == 0


@pytest.mark.parametrize("values", ["(1, 'a')", "(1, 'a'), (2, 'a')", "(1, 'a'), (1, 'b')", "(NULL, 'a'), (NULL, 'b')"])
def test_unsplittable_table_gives_a_single_leaf(any_connection, values):
    assert [node["is_leaf"] for node in train_on_values(any_connection, values)] == [True]
    assert fetch_value(any_connection, "SELECT predict('m', {'other': 1})") == "a"


def test_empty_table_and_all_null_target_are_rejected(any_connection):
    any_connection.execute("CREATE TABLE t (x INT, y VARCHAR)")
    assert_query_error(any_connection, "FROM train_tree('t', 'y')", "no rows")
    any_connection.execute("INSERT INTO t VALUES (1, NULL)")
    assert_query_error(any_connection, "FROM train_tree('t', 'y')", "NULL in every row")


def test_xor_is_learned_although_every_root_split_has_zero_gain(connection):
    connection.execute("CREATE TABLE t AS SELECT i % 2 AS p, i // 2 AS q, p <> q AS y FROM range(4) r(i)")
    train_unpruned_tree(connection)
    assert count_errors(connection) == 0


def test_tree_at_the_depth_limit_predicts_and_prints(connection):
    connection.execute("CREATE TABLE t AS SELECT i AS x, i % 2 AS y FROM range(2000) r(i)")
    tree = train_unpruned_tree(connection, "max_bins := 2000")
    assert tree[-1]["depth"] == 1000
    minority_row_count = sum(min(node["class_counts"].values()) for node in tree if node["is_leaf"])
    assert count_errors(connection) == minority_row_count < 1000
    assert len(fetch_value(connection, "SELECT tree_text('m')").splitlines()) == len(tree) + 1


@pytest.mark.parametrize("name", [*filter(str.strip, SPECIAL_STRINGS), "select", "Order"])
def test_special_characters_in_names_and_categories_are_escaped(connection, name):
    escaped_name, categories = name.replace('"', '""'), [*SPECIAL_STRINGS, "nul\0byte"]
    connection.execute(f'CREATE TABLE t AS SELECT unnest($1) AS "{escaped_name}", unnest($1) AS y', [categories])
    train_unpruned_tree(connection, "categorical := ['y']")  # keeps the labels '' and ' ' distinct
    assert_counts_match_sql(connection)
    assert count_errors(connection) == 0
    query = "SELECT DISTINCT predictor FROM count_table('t', 'y', features := [?], categorical := ['y'])"
    assert fetch_rows(connection, query, name) == [(name,)]


@pytest.mark.parametrize("name", ["t", "job", "source", "target", "row", "model", "features", "prediction", "label"])
def test_names_do_not_collide_with_identifiers_in_the_macros(connection, name):
    connection.execute(f'CREATE TABLE "{name}" AS SELECT i AS "{name}", i > 4 AS y FROM range(10) r(i)')
    train_unpruned_tree(connection, source=name)
    assert fetch_value(connection, f"""SELECT bool_and(predict('m', r) = y) FROM "{name}" r""")
    connection.execute(f"""CREATE OR REPLACE TABLE "{name}" AS FROM train_tree('{name}', '{name}', prune := 'none')""")
    assert fetch_value(connection, f"SELECT predict('{name}', {{'y': true}})") == 5


@pytest.mark.parametrize("rule", ["amount > 9990", "amount < 10"])
@pytest.mark.parametrize("amount", ["10000 * u", "floor(10000 * u)"])
def test_binning_resolves_a_tail_of_one_row_in_a_thousand(connection, rule, amount):
    connection.execute(
        f"""CREATE TABLE t AS SELECT {amount} AS amount, {rule} AS y
        FROM (SELECT {format_uniform_sql(1)} AS u FROM range(500000) r(i))"""
    )
    train_unpruned_tree(connection, "algorithm := 'bitmap'")
    assert count_errors(connection) < 0.2 * fetch_value(connection, "SELECT count(*) FROM t WHERE y")


def test_hundreds_of_classes_are_learned(connection):
    connection.execute("CREATE TABLE t AS SELECT i % 300 AS x, 'class ' || x AS y FROM range(3000) r(i)")
    train_unpruned_tree(connection, "max_bins := 300, criterion := 'entropy'")
    assert count_errors(connection) == 0
    assert fetch_value(connection, "SELECT cardinality(predict_proba('m', {'x': 1}))") == 300
