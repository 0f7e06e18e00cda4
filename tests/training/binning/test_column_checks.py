"""Detection of row identifiers, of numbers stored as text and of ambiguous targets."""

import re

import duckdb
import pyarrow as pa
import pytest

from duckdb_tree.training.binning.text_checks import find_numeric_text_sample
from tests.support.sql import assert_query_error, count_errors, fetch_info, fetch_value, train_unpruned_tree

TRAINING_CALLS = [
    "train_tree('t', 'y'{})",
    "train_forest('t', 'y', trees := 2{})",
    "train_boosted_trees('t', 'y', trees := 2{})",
    "train_nbtree('t', 'y'{})",
    "train_stream_tree('t', 'y'{})",
    "train_tree('t', 'y', group_by := 'g'{})",
]
LEARNING_CALLS = [*TRAINING_CALLS, "tree_cross_validate('t', 'y', folds := 2{})"]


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
        ("id", "i::DOUBLE", True),
        ("id", "i::FLOAT", True),
        ("id", "i::DECIMAL(12, 2)", True),
        ("id", "i::DECIMAL(38, 0)", True),
        ("index", "i * 1.01", False),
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
        ([f"{code:05}" for code in range(9990, 10200)], None),
        (["05", *map(str, range(200))], "05"),
        ([], None),
    ],
)
def test_quantities_are_distinguished_from_codes(values, expected):
    assert find_numeric_text_sample(pa.array(values, pa.string())) == expected


def create_table(connection, columns, row_count=1200):
    connection.execute(f"CREATE OR REPLACE TABLE t AS SELECT i % 2 AS g, {columns} FROM range({row_count}) r(i)")


@pytest.mark.parametrize("call", TRAINING_CALLS)
@pytest.mark.parametrize("value", ["i::DOUBLE", "i::DECIMAL(9, 1)", "printf('%02d', i)", "i::VARCHAR", "'c' || i"])
def test_every_learner_skips_an_identifier(connection, call, value):
    create_table(connection, f"{value} AS id, i % 7 AS x, i >= 500 AS y")
    connection.execute(f"CREATE TABLE m AS FROM {call.format('')}")
    assert "id" in fetch_info(connection)["skipped_columns"]
    assert fetch_value(connection, "SELECT count(*) FROM m WHERE feature = 'id'") == 0


def test_small_groups_skip_a_text_identifier(connection):
    create_table(connection, "printf('%02d', i) AS id, i % 7 AS x, i >= 30 AS y", row_count=60)
    train_unpruned_tree(connection, "group_by := 'g'")
    assert list(fetch_info(connection)["skipped_columns"]) == ["id"]


def test_floating_point_identifier_does_not_leak_into_cross_validation(connection):
    create_table(connection, "i::DOUBLE AS id, i % 7 AS x, i >= 600 AS y")
    assert fetch_value(connection, "SELECT max(accuracy) FROM tree_cross_validate('t', 'y')") < 0.6


@pytest.mark.parametrize("call", LEARNING_CALLS)
@pytest.mark.parametrize(
    ("columns", "phrase", "remedy"),
    [
        ("(DATE '2020-01-01' + i::INT)::VARCHAR AS x, i > 9 AS y", "'%Y-%m-%d')::DATE", "categorical := ['x']"),
        ("i % 7 AS x, ['Yes', 'yes', 'no'][1 + i % 3] AS y", "('Yes', 'yes')", "categorical := ['y']"),
        ("i % 7 AS x, (i % 5 = 0)::INT + (i % 95 = 0)::INT AS y", "looks like a count", "task := 'classification'"),
    ],
    ids=["dates", "spellings", "counts"],
)
def test_every_learner_rejects_an_ambiguous_column_until_it_is_declared(connection, call, columns, phrase, remedy):
    create_table(connection, columns)
    assert_query_error(connection, f"FROM {call.format('')}", phrase, remedy.partition(" ")[0])
    assert fetch_value(connection, f"SELECT count(*) FROM {call.format(f', {remedy}')}") > 0


@pytest.mark.parametrize("spelling", ["YES", "yes\t", " yes", "yes\u00a0", "yes\r", "\u200byes", "yes."])
def test_error_merges_the_spellings_of_a_label(connection, spelling):
    create_table(connection, f"i % 3 AS x, ['yes', '{spelling}', 'no'][1 + i % 3] AS y", row_count=30)
    with pytest.raises(duckdb.Error) as exception_info:
        train_unpruned_tree(connection, "task := 'classification'")
    message = str(exception_info.value)
    assert repr(spelling) in message
    merge = re.search(r"CASE .* END", message)[0]
    connection.execute(f"UPDATE t SET y = {merge}")
    assert len(train_unpruned_tree(connection)) == 3


def test_labels_that_differ_in_a_sign_are_classes(connection):
    create_table(connection, "i % 6 AS x, ['A', 'A+', 'A-', '<5', '>5', '.'][1 + i % 6] AS y", row_count=60)
    train_unpruned_tree(connection)
    assert len(fetch_info(connection)["classes"]) == 6


def test_stream_update_rejects_another_spelling_of_a_class(connection):
    create_table(connection, "i % 7 AS x, ['low', 'high'][1 + g] AS y", row_count=30)
    connection.execute("CREATE TABLE m AS FROM train_stream_tree('t', 'y'); UPDATE t SET y = upper(y)")
    assert_query_error(connection, "FROM update_stream_tree('m', 't')", "('LOW', 'low')")


@pytest.mark.parametrize(
    ("row_count_by_value", "is_count"),
    [
        ({0: 835, 1: 162, 2: 3}, True),
        ({0: 900, 1: 80, 2: 12, 3: 1, 4: 2, 9: 1}, True),
        ({0: 135, 1: 271, 2: 270, 3: 180, 4: 90, 5: 36, 6: 12, 7: 4}, True),
        ({0: 990, 1: 10}, False),
        ({0: 300, 1: 300, 2: 300}, False),
        ({0: 700, 1: 200, 2: 100}, False),
        ({0: 960, 1: 20, 2: 20}, False),
        ({0: 300, 1: 600, 2: 5}, False),
        ({0: 500, 1: 20, 2: 400, 3: 5}, False),
        ({1: 600, 2: 250, 3: 100, 4: 40, 5: 5}, False),
    ],
)
def test_counts_are_distinguished_from_class_codes(connection, row_count_by_value, is_count):
    values = ", ".join(map(str, row_count_by_value.items()))
    connection.execute(f"CREATE TABLE t AS SELECT unnest(range(n)) AS x, y FROM (VALUES {values}) v(y, n)")
    if is_count:
        assert_query_error(connection, "FROM train_tree('t', 'y')", "task := 'regression'")
    else:
        train_unpruned_tree(connection, "max_depth := 1")
        assert fetch_info(connection)["task"] == "classification"


def test_group_that_looks_like_a_count_by_chance_is_trained(connection):
    create_table(connection, "i % 7 AS x, if(g = 1, i % 3, (i % 5 = 0)::INT + (i % 95 = 0)::INT) AS y")
    train_unpruned_tree(connection, "group_by := 'g', algorithm := 'bitmap'")
    assert fetch_value(connection, "SELECT count(DISTINCT group_key) FROM m") == 2
