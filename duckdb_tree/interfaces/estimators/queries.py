"""Calls of the SQL functions on Arrow tables, in a private in-memory database."""

import os
import threading
from collections.abc import Mapping
from typing import Any

import duckdb
import pyarrow as pa

from duckdb_tree.errors import format_error
from duckdb_tree.interfaces.sql.registration import connect

_INPUT_NAME = "__tree_estimator_input"


class _ThreadState(threading.local):
    def __init__(self) -> None:
        # A forked process must neither use nor close its parent's database, whose threads it lacks.
        self.connection_by_process: dict[int, duckdb.DuckDBPyConnection] = {}


_thread_state = _ThreadState()


def call_table_function(function: str, table: pa.Table, arguments: Mapping[str, Any], thread_count: int) -> pa.Table:
    """Return the result of `function(table, name := value, …)`. Values are bound, and names must be the function's."""
    expressions = [f"'{_INPUT_NAME}'"]
    parameters = {}
    for name, value in arguments.items():
        if isinstance(value, Mapping):  # DuckDB would bind it as a struct, whose keys ignore case
            expressions.append(f"{name} := map(${name}_keys, ${name}_values)")
            parameters[f"{name}_keys"] = list(value)
            parameters[f"{name}_values"] = list(value.values())
        else:
            expressions.append(f"{name} := ${name}")
            parameters[name] = value

    connection = _get_connection()
    connection.execute(f"SET threads = {thread_count:d}")
    try:
        connection.execute("SET TimeZone = ?", [_find_time_zone(table.schema)])
        connection.register(_INPUT_NAME, table)
        return connection.sql(f"FROM {function}({', '.join(expressions)})", params=parameters).to_arrow_table()
    except duckdb.InterruptException:
        raise KeyboardInterrupt from None  # a search would record an Exception as one failed fit, and continue
    except duckdb.InvalidInputException as error:
        raise ValueError(format_error(error)) from None
    finally:
        connection.unregister(_INPUT_NAME)


def _get_connection() -> duckdb.DuckDBPyConnection:
    """Each thread keeps its own, since connecting takes longer than training on a small table."""
    connections = _thread_state.connection_by_process
    process_id = os.getpid()
    if process_id not in connections:
        connections[process_id] = connect()
        connections[process_id].execute("SET enable_progress_bar = false")
    return connections[process_id]


def _find_time_zone(schema: pa.Schema) -> str:
    """Return the first named time zone of a column, or UTC, so that a model does not depend on the machine's."""
    time_zones = (field.type.tz for field in schema if pa.types.is_timestamp(field.type))
    return next((name for name in time_zones if name and not name.startswith(("+", "-"))), "UTC")
