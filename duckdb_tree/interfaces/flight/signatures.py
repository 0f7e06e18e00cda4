"""The result and parameter schemas of a statement, without executing it."""

import contextlib
import itertools
import re

import duckdb
import pyarrow as pa
from duckdb.sqltypes import BIGINT, DOUBLE, VARCHAR, DuckDBPyType

from duckdb_tree.data.column_matching import fold_case
from duckdb_tree.interfaces.flight.binder import bind_statement
from duckdb_tree.interfaces.flight.database import Cursor
from duckdb_tree.interfaces.flight.statements import Statement
from duckdb_tree.options import OPTION_SPECS

_BINDABLE_TYPE_TESTS = pa.types.is_boolean, pa.types.is_floating, pa.types.is_decimal, pa.types.is_binary

# Patterns over `Statement.normalized_sql`, which keeps the first character of an operator and has $a as "$a a".
_MARKER = re.compile(r"(?<= )(?:\? (?:(\d+) )?|\$(\w+) \2 )")
_TYPE_NAME = r"(\w+ (?:with time zone )?(?:\( [\d ,]+\) )?(?:\[ \] )*)"
_CAST_OPERATOR = re.compile(rf": {_TYPE_NAME}")
_CAST_FUNCTION_END = re.compile(rf"as {_TYPE_NAME}")
# The type of an option's values, by the noun that describes its domain, as in "an integer of 1 or more".
_TYPE_BY_DOMAIN = {"integer": BIGINT, "number": DOUBLE, "list": DuckDBPyType("VARCHAR[]")}


def infer_schemas(cursor: Cursor, statement: Statement) -> tuple[pa.Schema, dict[str, DuckDBPyType]]:
    """Return the result schema, which is empty if only execution can determine it, and the resolved parameter types."""
    result_schema, parameter_types = bind_statement(cursor, statement.parsed)
    if statement.returns_rows and statement.parameter_names and result_schema is None:
        with contextlib.suppress(duckdb.Error):  # NULL is not a valid value for every parameter
            null_values = dict.fromkeys(statement.parameter_names)
            result_schema = bind_statement(cursor, statement.parsed, null_values).result_schema
    if not statement.returns_rows or result_schema is None:
        return pa.schema([]), parameter_types
    return result_schema, parameter_types


def build_parameter_schema(cursor: Cursor, statement: Statement, resolved_types: dict[str, DuckDBPyType]) -> pa.Schema:
    """The server accepts values of any type, but the JDBC driver can send only those of this schema."""
    names = statement.parameter_names
    guessed_types = _guess_parameter_types(cursor, statement.normalized_sql)
    sql_types = [resolved_types.get(name, guessed_types.get(fold_case(name), VARCHAR)) for name in names]
    # Arrow has HUGEINT, the type of every integer sum, as a decimal.
    sql_types = [BIGINT if sql_type.id in ("hugeint", "uhugeint") else sql_type for sql_type in sql_types]
    arrow_types = _fetch_arrow_types(cursor, sql_types)
    return pa.schema(zip(names, map(_get_bindable_type, arrow_types), strict=True))


def _fetch_arrow_types(cursor: Cursor, sql_types: list[DuckDBPyType]) -> list[pa.DataType]:
    if not sql_types:
        return []
    columns = [duckdb.ConstantExpression(None).cast(sql_type) for sql_type in sql_types]
    return cursor.sql("SELECT 1").select(*columns).to_arrow_table().schema.types


def _guess_parameter_types(cursor: Cursor, sql: str) -> dict[str, DuckDBPyType]:
    """DuckDB stops at the first parameter whose type is ambiguous, so the rest are typed by their adjacent tokens."""
    types = {}
    positions = itertools.count(1)
    for marker in _MARKER.finditer(sql):
        name = marker[1] or marker[2] or str(next(positions))
        *_, keyword, operator = ["", *sql[max(marker.start() - 100, 0) : marker.start()].split()]
        cast_pattern = (
            _CAST_FUNCTION_END if (keyword, operator) in (("cast", "("), ("try_cast", "(")) else _CAST_OPERATOR
        )
        if cast := cast_pattern.match(sql, marker.end()):
            with contextlib.suppress(duckdb.Error):  # not a type, as in the slice [?:stop]
                types[name] = cursor.sqltype(cast[1])
        elif operator in (":", "=") and keyword in OPTION_SPECS:
            types[name] = _TYPE_BY_DOMAIN.get(OPTION_SPECS[keyword].domain.description.split()[1], VARCHAR)
        elif operator in ("limit", "offset"):
            types[name] = BIGINT
        elif {operator, sql[marker.end() : marker.end() + 1]} & set("+-*/%"):
            types[name] = DOUBLE
    return types


def _get_bindable_type(dtype: pa.DataType) -> pa.DataType:
    """Return the nearest type that the JDBC driver fills correctly. DuckDB casts a string to any other."""
    if pa.types.is_integer(dtype):  # the driver truncates a value to the vector's width
        return dtype if dtype == pa.uint64() else pa.int64()
    if pa.types.is_timestamp(dtype):  # it writes milliseconds, whatever the vector's unit
        return pa.timestamp("ms", dtype.tz)
    if pa.types.is_time(dtype):
        return pa.time32("ms")
    if pa.types.is_list(dtype) or pa.types.is_fixed_size_list(dtype):
        return pa.list_(_get_bindable_type(dtype.value_type))
    return dtype if pa.types.is_date(dtype) or any(is_type(dtype) for is_type in _BINDABLE_TYPE_TESTS) else pa.string()
