"""Helpers for tests of `train_boosted_trees`."""

import re

from tests.support.sql import fetch_nodes


def create_table(connection, row_count, columns, name="t", first_row=0):
    """In `columns`, i is the row's number, and u(k) the k-th of its random integers from 0 to 999."""
    columns = re.sub(r"\bu\((\d+)\)", r"(hash(i * 1009 + \1) % 1000)::INTEGER", columns)
    rows = f"range({first_row}, {first_row + row_count}) AS numbers(i)"
    connection.execute(f"CREATE OR REPLACE TABLE {name} AS SELECT {columns} FROM {rows}")


def create_new_rows(connection, columns, row_count=20_000):
    create_table(connection, row_count, columns, "new_rows", first_row=10**7)


def store_model(connection, options="", target="y"):
    arguments = ", ".join(filter(None, ["'t'", f"'{target}'", options]))
    connection.execute(f"CREATE OR REPLACE TABLE m AS FROM train_boosted_trees({arguments})")


def train_model(connection, options="", target="y"):
    store_model(connection, options, target)
    return fetch_nodes(connection)
