"""Helpers for the queries that most tests run."""

import json
import re

import duckdb
import pytest


def fetch_rows(connection, query, *parameters):
    return connection.execute(query, parameters).fetchall()


def fetch_value(connection, query, *parameters):
    [(result,)] = fetch_rows(connection, query, *parameters)
    return result


def fetch_column(connection, query, *parameters):
    return [result for (result,) in fetch_rows(connection, query, *parameters)]


def fetch_nodes(connection, model="m"):
    result = connection.execute(f"FROM {model} ORDER BY tree_id, node_id")
    names = [name for name, *_ in result.description]
    return [dict(zip(names, row, strict=True)) for row in result.fetchall()]


def fetch_info(connection, model="m"):
    return json.loads(fetch_nodes(connection, model)[0]["info"])


def train_unpruned_tree(connection, options="", source="t", model="m"):
    """Train on the target y, store the model, and return its nodes."""
    all_options = ["prune := 'none'", options]
    call = f"train_tree('{source}', 'y', {', '.join(filter(None, all_options))})"
    connection.execute(f"CREATE OR REPLACE TABLE {model} AS FROM {call}")
    return fetch_nodes(connection, model)


def train_on_values(connection, values, options=""):
    connection.execute(f"CREATE OR REPLACE TABLE t AS FROM (VALUES {values}) AS input(x, y)")
    return train_unpruned_tree(connection, options)


def get_conditions(tree):
    return [node["condition"] for node in tree[1:]]


def drop_info(tree):
    return [{**node, "info": None} for node in tree]


def count_errors(connection, source="t", model="m"):
    return fetch_value(connection, f"SELECT count(*) FROM {source} r WHERE predict('{model}', r) IS DISTINCT FROM y")


def assert_query_error(connection, query, *phrases):
    """Assert that the query fails with a one-line message that contains `phrases`, and that the connection survives."""
    with pytest.raises(duckdb.Error) as exception_info:
        fetch_rows(connection, query)
    message = str(exception_info.value)
    assert re.search(r"\b(train|predict|tree|count|build|update|import)\w*: [^\n]*[.?]$", message), message
    for phrase in phrases:
        assert phrase in message
    assert fetch_value(connection, "SELECT 42") == 42
