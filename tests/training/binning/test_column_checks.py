"""Detection of row numbers and of numbers stored as text."""

import pyarrow as pa
import pytest

from duckdb_tree.training.binning.column_checks import find_numeric_text_sample
from tests.support.sql import assert_query_error, count_errors, fetch_info, train_unpruned_tree


@pytest.mark.parametrize(
    ("name", "expression", "is_skipped"),
    [
        ("id", "i", True),
        ("customer_id", "i + 500", True),
        ("PassengerId", "i", True),
        ("row_number", "-i", True),
        ("age", "i", False),
        ("paid", "i", False),
        ("id", "2 * i", True),
        ("id", "i + (i > 7)::INT", True),
        ("order_id", "i * i * 1000003", True),
        ("rows_sold", "7 * i", False),
        ("shop_id", "i // 2 * 1000", False),
        ("id", "if(i = 5, 6, i)", False),
    ],
)
def test_row_numbers_are_skipped_unless_listed_in_features(connection, name, expression, is_skipped):
    connection.execute(
        f"CREATE TABLE t AS SELECT {expression} AS {name}, 1 AS x, nullif(i, 50) > 99 AS y FROM range(200) r(i)"
    )
    is_single_leaf = len(train_unpruned_tree(connection)) == 1
    assert is_single_leaf == (name in fetch_info(connection)["skipped_columns"]) == is_skipped
    assert len(train_unpruned_tree(connection, f"features := ['{name}']")) == 3


def test_uniqueness_of_a_large_column_is_checked_on_a_sample(connection):
    columns = "10 * i AS id, i // 2 * 10 AS pair_id, if(i % 4 = 0, 0, 10 * i) AS parent_id, i % 2 = 0 AS y"
    connection.execute(f"CREATE TABLE t AS SELECT {columns} FROM range(300000) r(i)")
    train_unpruned_tree(connection, "max_depth := 1")
    assert list(fetch_info(connection)["skipped_columns"]) == ["id"]


def test_numeric_text_is_rejected_unless_declared_categorical(any_connection):
    any_connection.execute(
        """CREATE TABLE t AS SELECT if(i = 0, 'NA', i || '.5') AS weight, i || ',5' AS price, '0' || i AS code,
        i > 9 AS y FROM range(50) r(i)"""
    )
    samples = "'weight' (such as 'NA'), 'price' (such as '0,5');"
    hints = "try_cast", "nullstr", "decimal_separator", "categorical"
    assert_query_error(any_connection, "FROM train_tree('t', 'y')", samples, *hints)
    train_unpruned_tree(any_connection, "categorical := ['weight', 'price']")
    assert count_errors(any_connection) == 0


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["3.0", "7.0", "?"], "?"),
        (["3", "7", "n/a"], "n/a"),
        (["1,5", "2,5"], "1,5"),
        (["$1678.26", "$1,200.00"], "$1,200.00"),
        ([f"{percent}%" for percent in range(10, 50)], "10%"),
        (["1", "2", "3", "4+"], None),
        (["3.11", "3.12"], None),
        (["yes", "no", "?"], None),
        (["007", "008", "?"], None),
        ([], None),
    ],
)
def test_quantities_are_distinguished_from_codes(values, expected):
    assert find_numeric_text_sample(pa.array(values, pa.string())) == expected
