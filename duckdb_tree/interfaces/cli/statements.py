"""Building the SQL that commands run. Macros and readers need constant arguments, so values become literals."""

from typing import Any

import duckdb

import duckdb_tree
from duckdb_tree.data.literals import format_text_literal


def open_connection(database: str = ":memory:", **config: Any) -> duckdb.DuckDBPyConnection:
    connection = duckdb_tree.connect(database, config=config)
    connection.execute("SET enable_progress_bar = false")  # DuckDB's bar would go to standard output
    return connection


def format_call(function: str, *arguments: Any, **named_arguments: Any) -> str:
    named_texts = [f"{name} := {format_literal(value)}" for name, value in named_arguments.items()]
    return f"{function}({', '.join([*map(format_literal, arguments), *named_texts])})"


def format_literal(value: Any) -> str:
    """`value` may be of any type that JSON has."""
    if isinstance(value, list):
        return f"[{', '.join(map(format_literal, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{format_literal(key)}: {format_literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, str):
        return format_text_literal(value)
    return "NULL" if value is None else repr(value)
