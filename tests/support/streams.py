"""Helpers that train and update stream trees on the target y."""

from tests.support.sql import fetch_nodes


def train_stream_tree(connection, options="", source="t", model="m"):
    arguments = ", ".join(filter(None, [f"'{source}'", "'y'", options]))
    connection.execute(f"CREATE OR REPLACE TABLE {model} AS FROM train_stream_tree({arguments})")
    return fetch_nodes(connection, model)


def update_stream_tree(connection, source, model="m"):
    connection.execute(f"CREATE OR REPLACE TABLE {model} AS FROM update_stream_tree('{model}', '{source}')")


def fetch_node_texts(connection, model="m"):
    """Return each node's repr, so that NaN compares equal to NaN."""
    return [repr(node) for node in fetch_nodes(connection, model)]
