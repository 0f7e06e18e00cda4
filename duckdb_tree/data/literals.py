"""SQL identifiers and literals, escaped so that no content can be parsed as SQL."""

import math
import re
from decimal import Decimal

import numpy as np

from duckdb_tree.data.casts import get_reserved_keywords
from duckdb_tree.data.column_types import MICROSECONDS_PER_DAY, Column, TypeCategory

_UNQUOTED_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


def quote_identifier(name: str) -> str:
    """Quote a name only if SQL requires it."""
    if _UNQUOTED_IDENTIFIER.fullmatch(name) and name.lower() not in get_reserved_keywords():
        return name
    return format_quoted_identifier(name)


def format_quoted_identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def format_text_literal(text: str) -> str:
    quoted = "'" + text.replace("'", "''") + "'"
    return "(" + quoted.replace("\0", "' || chr(0) || '") + ")" if "\0" in text else quoted


def format_category_literal(column: Column, category: str) -> str:
    """Quote all but integers and booleans. DuckDB casts quoted text to the column's type."""
    has_bare_literals = column.is_integer or column.type_category is TypeCategory.BOOLEAN
    is_bare = has_bare_literals and re.fullmatch(r"-?\d+|true|false", category)
    return category if is_bare else format_text_literal(category)


def format_number_literal(value: float) -> str:
    """Long numbers get an exponent, which makes DuckDB compare them as doubles, as trees do."""
    if math.isinf(value):
        return f"'{value}'::DOUBLE"
    text = repr(value).removesuffix(".0")
    return text + "e0" if len(text) > 15 and "e" not in text else text


def format_double_literal(value: float) -> str:
    """Without an exponent the literal would be a DECIMAL, which DuckDB rounds to a FLOAT column's precision."""
    text = format_number_literal(value)
    return text if "e" in text or math.isinf(value) else text + "e0"


def format_typed_literal(column: Column, text: str) -> str:
    """Return a literal of the column's own type, or VARCHAR for an ENUM, from a value's text form."""
    if column.sql_type in ("VARCHAR", "ENUM", "BOOLEAN", "INTEGER"):
        return format_category_literal(column, text)
    return f"{format_text_literal(text)}::{column.sql_type}"


def format_threshold_literal(column: Column, value: float) -> str:
    if column.type_category is TypeCategory.NUMBER:
        return format_number_literal(value)
    # DuckDB does not compare TIME_NS with TIME.
    sql_type = "TIME_NS" if column.sql_type == "TIME_NS" else _get_temporal_type(column)
    return f"{sql_type} '{format_value(column, value)}'"


def format_value(column: Column, value: float) -> str:
    """Return the text form of a numerical column's value, from the double that represents it."""
    if column.type_category is TypeCategory.NUMBER:
        if column.decimal_places is not None:
            return f"{Decimal(repr(value)):.{column.decimal_places}f}"
        return str(np.float32(value)) if column.sql_type == "FLOAT" else repr(value)
    sql_type = _get_temporal_type(column)
    if math.isinf(value):
        return "infinity" if value > 0 else "-infinity"
    if sql_type == "DATE":
        return _format_date(round(value / MICROSECONDS_PER_DAY))
    if sql_type == "TIME":
        return _format_time(int(value))
    if sql_type == "INTERVAL":
        days, time = divmod(abs(int(value)), MICROSECONDS_PER_DAY)
        sign = "-" if value < 0 else ""
        day_text = f"{sign}{days} days"
        time_text = sign + _format_time(time)
        if days and time:
            return f"{day_text} {time_text}"
        return day_text if days else time_text
    days, time = divmod(int(value), MICROSECONDS_PER_DAY)
    utc_offset = "+00" if sql_type == "TIMESTAMPTZ" else ""
    return f"{_format_date(days)} {_format_time(time)}{utc_offset}"


def _get_temporal_type(column: Column) -> str:
    if column.type_category is TypeCategory.TIME:
        return "TIME"
    if column.sql_type.startswith("TIMESTAMP"):
        return "TIMESTAMPTZ" if column.has_time_zone else "TIMESTAMP"
    return column.sql_type


def _format_date(days: int) -> str:
    return str(np.datetime64(days, "D"))  # unlike datetime, it covers DuckDB's range of years


def _format_time(microseconds: int) -> str:
    seconds, fraction = divmod(microseconds, 1_000_000)
    text = f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"
    return f"{text}.{fraction:06}".rstrip("0") if fraction else text
