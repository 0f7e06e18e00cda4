"""DuckDB's casts to and from text. Labels and categories are stored as text, which users compare in SQL."""

import contextlib
import functools
import threading

import duckdb
import numpy as np
import pyarrow as pa

from duckdb_tree.data.column_matching import create_cast_error
from duckdb_tree.data.column_types import Column, TypeCategory
from duckdb_tree.data.column_views import INT128_TYPE, INVERSE_OF_125

_connection_lock = threading.Lock()


def format_values(values: pa.Array, column: Column) -> list[str]:
    """Return `CAST(value AS VARCHAR)` for values of the column's type. The time zone is UTC."""
    if values.type == INT128_TYPE:
        is_signed = column.sql_type != "UHUGEINT"
        keys = values.view(pa.binary(16)).to_pylist()
        return [str(int.from_bytes(key, "little", signed=is_signed)) for key in keys]
    if pa.types.is_interval(values.type):
        months, days, nanoseconds = np.array([tuple(value) for value in values.to_pylist()], int).reshape(-1, 3).T
        query = "SELECT (to_months(months::INT) + to_days(days::INT) + to_microseconds(time))::VARCHAR FROM input"
        return run_query(query, months=months, days=days, time=nanoseconds * INVERSE_OF_125 >> 3).to_pylist()
    if column.type_category in (TypeCategory.TEXT, TypeCategory.BOOLEAN) or column.is_integer:
        return values.cast(pa.large_string()).to_pylist()
    return run_query("SELECT value::VARCHAR FROM input", value=values).to_pylist()


def parse_values(texts: pa.Array, column: Column, arrow_type: pa.DataType) -> pa.Array:
    """Invert `format_values` into a type of the same category. A value that `arrow_type` cannot hold becomes NULL."""
    if column.type_category is TypeCategory.TEXT:
        return texts
    if column.type_category is TypeCategory.BOOLEAN:
        return texts.cast(pa.bool_())
    if column.is_integer and pa.types.is_integer(arrow_type):
        with contextlib.suppress(pa.ArrowInvalid):  # a query takes milliseconds, but gives NULL for an invalid value
            return texts.cast(arrow_type)
    original = _format_try_cast(column)
    if arrow_type == INT128_TYPE and column.sql_type.endswith("HUGEINT"):
        return run_query(f"SELECT {original} FROM input", value=texts)
    if column.sql_type == "FLOAT" and pa.types.is_float64(arrow_type):
        is_ambiguous = run_query(f"SELECT try_cast(value AS DOUBLE) <> {original} FROM input", value=texts)
        if is_ambiguous.true_count:  # a DOUBLE could have the category's shortest decimal or its exact value
            raise create_cast_error(column, "is DOUBLE here but had FLOAT categories in training")
    # Casts go through text between timestamp precisions, some of which have no cast, and from a FLOAT's decimal.
    is_timestamp = column.type_category is TypeCategory.TIMESTAMP
    is_float = pa.types.is_float32(arrow_type)
    converted = f"try(cast_to_type({'value' if is_timestamp else original}, prototype))"
    intermediate = f"{converted}::VARCHAR" if is_timestamp or is_float else converted
    restored = f"try(cast_to_type({intermediate}, {original}))"
    is_exact = f"{restored} = {original} OR try(cast_to_type({converted}, {original})) = {original}"
    query = f"SELECT if({is_exact}, {converted}, NULL) FROM input"
    return run_query(query, value=texts, prototype=pa.nulls(len(texts), arrow_type)).cast(arrow_type)


def canonicalize_label(text: str, column: Column) -> str | None:
    """Return the column type's text form of a value, such as '1.0' for '1', or None if the type cannot hold it."""
    if column.type_category is TypeCategory.TEXT:
        return text
    if column.type_category is TypeCategory.NUMBER:
        text = {"true": "1", "false": "0"}.get(text, text)
    value = _format_try_cast(column)
    is_rounded = f"try_cast(value AS DOUBLE) <> try_cast({value} AS DOUBLE)" if column.sql_type != "FLOAT" else "false"
    return run_query(f"SELECT if({is_rounded}, NULL, {value}::VARCHAR) FROM input", value=pa.array([text]))[0].as_py()


def match_date_formats(texts: pa.Array, formats: list[str]) -> pa.Array:
    """Return whether any of the strptime `formats`, which contain no quote, parses each text."""
    literals = ", ".join(f"'{date_format}'" for date_format in formats)
    return run_query(f"SELECT try(try_strptime(value, [{literals}])) IS NOT NULL FROM input", value=texts)


@functools.cache
def get_reserved_keywords() -> frozenset[str]:
    """Return the words that must be quoted as column names."""
    query = "SELECT keyword_name FROM duckdb_keywords() WHERE keyword_category <> 'unreserved'"
    return frozenset(run_query(query).to_pylist())


def _format_try_cast(column: Column) -> str:
    assert column.type_category is not TypeCategory.OTHER  # so the type name matches a known pattern and is safe in SQL
    return f"try_cast(value AS {'TIME' if column.sql_type == 'TIME WITH TIME ZONE' else column.sql_type})"


def run_query(query: str, **columns: pa.Array | np.ndarray) -> pa.Array:
    """Return the first column of a query, which may read `columns` from the table `input`."""
    with _connection_lock:
        connection = _get_private_connection()
        if columns:
            connection.register("input", pa.table(columns))
        try:
            return connection.sql(query).to_arrow_table().column(0).combine_chunks()
        except duckdb.Error:
            _get_private_connection.cache_clear()  # an internal error invalidates the database for all later queries
            raise


@functools.cache
def _get_private_connection() -> duckdb.DuckDBPyConnection:
    """Return a connection to an empty database, since the caller's connection is executing a query."""
    connection = duckdb.connect(config={"threads": 1, "enable_external_access": False})
    connection.execute("SET TimeZone = 'UTC'")
    return connection
