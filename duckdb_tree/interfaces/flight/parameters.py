"""Conversion of a client's Arrow parameters into the values that DuckDB's Python API binds."""

from collections.abc import Iterator
from typing import Any

import duckdb
import pyarrow as pa

from duckdb_tree.errors import TreeError
from duckdb_tree.interfaces.flight.arrays import validate_and_normalize_array
from duckdb_tree.interfaces.flight.database import Database
from duckdb_tree.interfaces.flight.statements import Statement

type Bindings = dict[str, Any] | None  # the parameter values for one execution of a statement

# Python objects hold these exactly. DuckDB also casts a Python int or str implicitly, as it does a literal.
_PYTHON_TYPE_TESTS = (
    *(pa.types.is_null, pa.types.is_boolean, pa.types.is_integer, pa.types.is_float64, pa.types.is_decimal),
    *(pa.types.is_string, pa.types.is_large_string, pa.types.is_string_view, pa.types.is_binary, pa.types.is_union),
)


def iter_bindings(
    database: Database, statements: list[Statement], parameters: pa.RecordBatchReader | None
) -> Iterator[Bindings]:
    """Yield the bindings of each row of `parameters`, or None once if there are no parameters."""
    if parameters is None:
        yield None
        return
    if len(statements) > 1 or statements[0].type_name == "TRANSACTION":
        raise TreeError("parameters require a single query or update", "send the statements separately")
    names = statements[0].parameter_names
    columns = parameters.schema.names
    if len(columns) != len(names):
        raise TreeError(f"the statement has {len(names)} parameters but got {len(columns)}", "bind a value to each")
    if not names[0].isdigit() and not columns[0].isdigit():
        names = columns
    for batch in parameters:
        for values in zip(*(_convert_array(database, column) for column in batch.columns), strict=True):
            yield dict(zip(names, values, strict=True))


def _convert_array(database: Database, array: pa.Array) -> list[Any]:
    """DuckDB's text form and type keep what Python objects lose, such as nanoseconds, months and a map's type."""
    array = validate_and_normalize_array(array)
    if any(is_type(array.type) for is_type in _PYTHON_TYPE_TESTS):
        return array.to_pylist()
    with database.open_scratch_cursor() as cursor:
        cursor.execute("SET SESSION TimeZone = 'UTC'")  # the text form drops the seconds of a historical UTC offset
        values = cursor.from_arrow(pa.table({"value": array}))
        [sql_type] = values.types
        return [duckdb.Value(text, sql_type) for (text,) in values.select("value::VARCHAR").fetchall()]
