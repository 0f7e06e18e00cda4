"""Selection of the features, and of the categorical ones among them."""

import pytest

from duckdb_tree.data.column_types import TypeCategory, get_type_category
from tests.support.reference import assert_counts_match_sql
from tests.support.sql import assert_query_error, fetch_info, fetch_value, train_unpruned_tree
from tests.support.tables import NUMERICAL_VALUES, RandomTable


def fetch_feature_names(connection):
    return [feature["name"] for feature in fetch_info(connection)["features"]]


def test_excluded_columns_are_not_read(any_connection):
    any_connection.execute(
        "CREATE VIEW t AS SELECT i AS a, i AS b, error('read')::INT AS Failing, i > 2 AS y FROM range(9) r(i)"
    )
    train_unpruned_tree(any_connection, "exclude := ['FAILING']")
    assert fetch_feature_names(any_connection) == ["a", "b"]
    train_unpruned_tree(any_connection, "features := ['B']")
    assert fetch_feature_names(any_connection) == ["b"]


def test_unsupported_types_are_skipped_or_rejected_if_requested(any_connection):
    any_connection.execute(
        "CREATE TABLE t AS SELECT [i] AS tags, {'a': i} AS s, 'b'::BLOB AS b, i, i > 2 AS y FROM range(9) r(i)"
    )
    train_unpruned_tree(any_connection, "derived_features := false")
    assert list(fetch_info(any_connection)["skipped_columns"]) == ["tags", "s", "b"]
    assert "Skipped column tags: its type is BIGINT[]" in fetch_value(any_connection, "SELECT tree_text('m')")
    assert_query_error(any_connection, "FROM train_tree('t', 'y', features := ['b'])", "'b'", "BLOB")
    assert_query_error(any_connection, "FROM train_tree('t', 'tags')", "'tags'", "BIGINT[]")


@pytest.mark.parametrize("sql_type", NUMERICAL_VALUES)
def test_every_numerical_type_can_be_categorical(any_connection, sql_type):
    RandomTable([sql_type], 60, 3, 0.2, seed=5).create_table(any_connection)
    nodes = train_unpruned_tree(any_connection, "categorical := ['x0']")
    assert {node["operator"] for node in nodes} & {"<=", ">"} == set()
    assert_counts_match_sql(any_connection)


@pytest.mark.parametrize(("width", "is_number"), [(1, True), (29, True), (38, True), (39, False), (76, False)])
def test_a_decimal_of_more_than_38_digits_is_not_a_usable_type(width, is_number):
    assert get_type_category(f"DECIMAL({width},0)") is (TypeCategory.NUMBER if is_number else TypeCategory.OTHER)
