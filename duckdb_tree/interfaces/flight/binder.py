"""Binding a statement without executing it, which only DuckDB's private module `_seam` offers."""

import importlib
from typing import Any, NamedTuple

import pyarrow as pa
from duckdb.sqltypes import DuckDBPyType

from duckdb_tree.interfaces.flight.database import Cursor

_UNRESOLVED_TYPE_ID = "unknown"


class Signature(NamedTuple):
    result_schema: pa.Schema | None  # None if a column's type is unresolved
    parameter_types: dict[str, DuckDBPyType]  # only the resolved ones


def bind_statement(cursor: Cursor, statement: Any, values: dict[str, None] | None = None) -> Signature:
    """Resolve nothing if this release of DuckDB has another private API. The statement can still be executed."""
    try:
        seam = importlib.import_module("duckdb._seam")
        bound = seam.bind(cursor, statement, values=values)
        parameter_types = {name: sql_type for name, sql_type in bound.parameters if _is_resolved(sql_type)}
        if not bound.types or not all(map(_is_resolved, bound.types)):
            return Signature(None, parameter_types)
        return Signature(seam.arrow_schema(cursor, bound.names, bound.types), parameter_types)
    except ImportError, AttributeError, TypeError:
        return Signature(None, {})


def _is_resolved(sql_type: DuckDBPyType) -> bool:
    return str(sql_type.id) != _UNRESOLVED_TYPE_ID
