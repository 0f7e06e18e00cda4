"""PostgreSQL's SQL. Arguments stand only in the first item of a FROM clause, where no alias of ours is in scope."""

import math
import re
from collections.abc import Sequence
from typing import override

from duckdb_tree.conversion.dialect import Dialect, format_lines
from duckdb_tree.data.column_types import Column, TypeCategory
from duckdb_tree.data.literals import format_value
from duckdb_tree.errors import Argument, TreeError
from duckdb_tree.model.predicates import PredicateFormatter

# PostgreSQL raises an error where exp overflows, or where exp or a later product underflows to 0.
_MIN_EXPONENT, _MAX_EXPONENT = -700, 709.782712893384
_MIN_YEAR = -4712  # 4713 BC
_YEAR = re.compile(r"(-?\d+)(-\d\d-\d\d)( \(BC\))?(.*)")
# The narrowest type that holds every value. Other types follow from their category, or have the same name.
_TYPE_BY_SQL_TYPE = {
    **dict.fromkeys(("TINYINT", "UTINYINT"), "smallint"),
    "USMALLINT": "integer",
    "UINTEGER": "bigint",
    **dict.fromkeys(("UBIGINT", "HUGEINT", "UHUGEINT"), "numeric"),
    "FLOAT": "real",
    "DOUBLE": "float8",
    "DATE": "date",
    "UUID": "uuid",
}
_TYPE_BY_CATEGORY = {TypeCategory.TEXT: "text", TypeCategory.TIME: "time", TypeCategory.TIMESTAMP: "timestamp"}


class _PostgresPredicateFormatter(PredicateFormatter):
    """A comparison with a float8 is made in float8, whatever the column's number type, as in a tree."""

    @override
    def _format_name(self) -> str:
        return '"' + _reject_nul(self._column.name).replace('"', '""') + '"'

    @override
    def _format_expression(self) -> str:
        column = self._column
        if column.type_category is TypeCategory.TIME:
            return f"{self._name}::time"
        if self._compares_as_text:
            return f'{self._name}::text COLLATE "C"'
        if column.is_categorical and column.type_category is TypeCategory.NUMBER and not column.is_integer:
            number_type = "float8" if column.decimal_places is None else "numeric"
            return f"{self._name}::text::{number_type}"  # a real's shortest decimal
        return self._name

    @override
    def _format_nan_test(self) -> str:
        return f"{self._name} = 'NaN'::float8"

    @override
    def _format_double(self, value: float) -> str:
        return _format_double(value)

    @override
    def _format_float_bound(self, threshold: float, float_threshold: float) -> str:
        is_float = f"pg_typeof({self._name}) = 'real'::regtype"
        return f"CASE WHEN {is_float} THEN {_format_double(float_threshold)} ELSE {_format_double(threshold)} END"

    @override
    def _format_temporal_bound(self, microseconds: float) -> str:
        return _format_literal(self._column, format_value(self._column, microseconds))

    @override
    def _format_category(self, category: str) -> str:
        column = self._column
        if column.type_category is TypeCategory.TEXT:
            return _format_text(category)
        if column.sql_type == "FLOAT":
            return f"{_format_text(category)}::float8"
        return _format_literal(column, category) + "::text" * self._compares_as_text


class PostgresDialect(Dialect):
    predicate_formatter_class = _PostgresPredicateFormatter

    @override
    def format_double(self, value: float) -> str:
        return _format_double(value)

    @override
    def format_label(self, target: Column, text: str) -> str:
        return _format_literal(target, text)

    @override
    def format_array(self, items: Sequence[str]) -> str:
        return f"ARRAY[{', '.join(items)}]"

    @override
    def format_sum(self, terms: Sequence[str]) -> str:
        return f"(SELECT sum(x) FROM unnest(ARRAY[{format_lines(terms)}]) AS terms(x))"

    @override
    def format_array_sum(self, arrays: Sequence[str], class_count: int) -> str:
        terms, index = f"unnest({self.format_array(arrays)}) WITH ORDINALITY AS terms(x, i)", f"(i - 1) % {class_count}"
        return f"ARRAY(SELECT sum(x ORDER BY i) FROM {terms} GROUP BY {index} ORDER BY {index})"

    @override
    def format_row_sum(self, matrix: Sequence[Sequence[float]], row_numbers: Sequence[str]) -> str:
        literal = "'{" + ",".join("{" + ",".join(map(repr, row)) + "}" for row in matrix) + "}'::float8[]"
        leaves = f"unnest(ARRAY[{format_lines(row_numbers)}]) WITH ORDINALITY AS leaves(leaf, i)"
        terms = f"{leaves}, generate_series(1, {len(matrix[0])}) AS classes(k)"
        return f"ARRAY(SELECT sum(({literal})[leaf][k] ORDER BY i) FROM {terms} GROUP BY k ORDER BY k)"

    @override
    def format_exp(self, exponent: str) -> str:
        return f"(SELECT {_format_safe_exp('x')} FROM unnest(ARRAY[{exponent}]) AS exponent(x))"

    @override
    def format_softmax(self, scores: str, class_index: int, min_log_odds: float | None = None) -> str:
        log_odds = "x - max(x) OVER ()"
        exp = _format_safe_exp(log_odds) if min_log_odds is None else f"exp(greatest({log_odds}, {min_log_odds}))"
        odds = f"(SELECT {exp}, i FROM unnest({scores}) WITH ORDINALITY AS scores(x, i)) AS odds(x, i)"
        return f"(SELECT sum(x) FILTER (WHERE i = {class_index + 1}) / sum(x) FROM {odds})"

    @override
    def format_best_label(self, scores: str, labels: Sequence[str]) -> str:
        label = f"({self.format_array(labels)})[i]"
        return f"(SELECT {label} FROM unnest({scores}) WITH ORDINALITY AS scores(x, i) ORDER BY x DESC, i LIMIT 1)"


def _format_safe_exp(exponent: str) -> str:
    limits = f"WHEN {exponent} < {_MIN_EXPONENT} THEN 0 WHEN {exponent} > {_MAX_EXPONENT} THEN 'Infinity'::float8"
    return f"CASE {limits} ELSE exp({exponent}) END"


def _format_double(value: float) -> str:
    return f"{value!r}::float8" if math.isfinite(value) else f"'{value}'::float8"


def _reject_nul(text: str) -> str:
    if "\0" in text:
        reason = t"{Argument('dialect', 'postgres')} cannot express {text!r}, as PostgreSQL's text has no NUL character"
        raise TreeError(reason, "remove chr(0) from the training rows and their column names")
    return text


def _format_text(text: str) -> str:
    """An escape string has the same value under either setting of standard_conforming_strings."""
    return "E" * ("\\" in text) + "'" + _reject_nul(text).replace("\\", "\\\\").replace("'", "''") + "'"


def _format_literal(column: Column, text: str) -> str:
    """Return a literal of the column's type from a value's text form, which an edited model may have replaced."""
    sql_type, category = column.sql_type, column.type_category
    if category is TypeCategory.TIMESTAMP and (match := _YEAR.fullmatch(text)):
        year = 1 - int(match[1]) if match[3] else int(match[1])  # the year 0 is 1 BC
        if year <= 0:
            text = f"{1 - year:04}{match[2]}{match[4]} BC" if year >= _MIN_YEAR else "-infinity"
    default_type = "timestamptz" if column.has_time_zone else _TYPE_BY_CATEGORY.get(category, sql_type.lower())
    return f"{_format_text(text)}::{_TYPE_BY_SQL_TYPE.get(sql_type, default_type)}"
