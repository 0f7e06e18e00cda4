"""Pooling of infrequent categories."""

import pytest

from tests.support.reference import assert_counts_match_sql
from tests.support.sql import count_errors, fetch_column, get_conditions, train_unpruned_tree
from tests.support.tables import format_uniform_sql


@pytest.mark.parametrize("row_count", [60, 3000])
@pytest.mark.parametrize("identifier", ["'user ' || i", "md5(i::VARCHAR)::UUID", "'user ' || if(i < 9, 0, i)"])
def test_identifier_column_does_not_change_the_root_split(connection, identifier, row_count):
    connection.execute(
        f"""CREATE TABLE t AS SELECT {identifier} AS user_key, {format_uniform_sql(1)} AS x,
        x + {format_uniform_sql(2)} > 1 AS y FROM range({row_count}) r(i)"""
    )
    expected = get_conditions(train_unpruned_tree(connection, "max_depth := 1, exclude := ['user_key']"))
    assert get_conditions(train_unpruned_tree(connection, "max_depth := 1")) == expected


def test_singleton_categories_do_not_appear_in_splits(connection):
    connection.execute(
        """CREATE TABLE t AS SELECT CASE WHEN i < 300 THEN 'common' WHEN i < 500 THEN 'only ' || i END AS x,
        coalesce(left(x, 1), 'n') AS y FROM range(1200) r(i)"""
    )
    nodes = train_unpruned_tree(connection, "derived_features := false")
    assert {category for node in nodes for category in node["categories"] or []} <= {"common"}
    assert_counts_match_sql(connection)


def test_category_count_can_exceed_the_bin_limit(connection):
    connection.execute("CREATE TABLE t AS SELECT 'c' || i % 70000 AS x, i % 70000 < 1000 AS y FROM range(141000) r(i)")
    train_unpruned_tree(connection)
    assert count_errors(connection) == 0


@pytest.mark.parametrize("direction", ["ASC", "DESC"])
def test_only_the_excess_of_equally_frequent_categories_is_pooled(connection, direction):
    columns = "printf('c%05d', i % 65537) AS x, i % 65537 % 2 = 0 AS y"
    connection.execute(f"CREATE TABLE t AS SELECT {columns} FROM range(3 * 65537) r(i) ORDER BY i {direction}")
    pooled = fetch_column(
        connection, "SELECT DISTINCT x FROM t ANTI JOIN count_table('t', 'y') ON x = value ORDER BY x"
    )
    assert pooled == ["c65534", "c65535", "c65536"]
