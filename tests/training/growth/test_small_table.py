"""The kernel for small tables grows the tree that the general grower does."""

import pytest
from hypothesis import given

from tests.support.sql import drop_info, train_unpruned_tree
from tests.support.tables import create_mixed_table, generate_tables

OPTIONS = [
    "max_bins := 3",
    "criterion := 'entropy'",
    "min_leaf_rows := 4, max_depth := 7",
    "weight := 'amount', class_weight := 'balanced'",
    "monotone := MAP {'amount': 1, 'small': -1}",
]


def assert_same_tree(connection, options):
    expected = train_unpruned_tree(connection, f"algorithm := 'sprint', {options}")
    assert drop_info(train_unpruned_tree(connection, options)) == drop_info(expected)


@pytest.mark.parametrize("target", ["y", "y < 'class 1'", "(ascii(right(y, 1)) + amount / 300)::FLOAT"])
@pytest.mark.parametrize("options", OPTIONS)
def test_mixed_table(connection, target, options):
    if ("monotone" in options and target == "y") or ("balanced" in options and "FLOAT" in target):
        options = "weight := 'amount'"
    create_mixed_table(connection, 1500)
    columns = "sin(rowid) AS noise, sin(rowid) AS duplicate, round(100 * cos(rowid), 1) AS tied"
    connection.execute(f"CREATE OR REPLACE TABLE t AS SELECT * REPLACE ({target} AS y), {columns} FROM t")
    assert_same_tree(connection, options)


@given(table=generate_tables())
def test_random_tables(connection, table):
    table.create_table(connection)
    assert_same_tree(connection, "max_bins := 2")
