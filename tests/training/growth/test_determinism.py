import pytest
from hypothesis import given

from tests.support.sql import get_conditions, train_unpruned_tree
from tests.support.tables import create_mixed_table, generate_tables


@pytest.mark.parametrize("criterion", ["gini", "entropy"])
def test_tree_is_independent_of_row_order_threads_and_udf_implementation(connection, udf_connection, criterion):
    options = f"algorithm := 'bitmap', max_depth := 9, criterion := '{criterion}'"
    create_mixed_table(udf_connection, 300_000)
    expected = train_unpruned_tree(udf_connection, options)
    create_mixed_table(connection, 300_000)
    for thread_count in (1, 2, 8):
        connection.execute(f"SET threads = {thread_count}")
        connection.execute(f"CREATE OR REPLACE TABLE t AS FROM t ORDER BY hash(amount + {thread_count})")
        assert train_unpruned_tree(connection, options) == expected


@given(table=generate_tables())
def test_tree_is_independent_of_row_order(connection, table):
    table.create_table(connection)
    connection.execute("CREATE OR REPLACE TABLE shuffled AS FROM t ORDER BY hash(rowid)")
    assert train_unpruned_tree(connection, source="shuffled") == train_unpruned_tree(connection)


def test_ties_go_to_the_earlier_feature_and_then_the_lower_threshold(connection):
    connection.execute(
        "CREATE TABLE t AS SELECT x AS second, x AS first, y FROM (VALUES (1, 'a'), (2, 'b'), (3, 'a')) v(x, y)"
    )
    assert get_conditions(train_unpruned_tree(connection)) == ["second <= 1", "second > 1", "second <= 2", "second > 2"]
