"""PostgreSQL's SQL. Arguments stand only in the first item of a FROM clause, where no alias of ours is in scope."""

import json
import math
import re
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, override

import numpy as np

from duckdb_tree.conversion.dialect import Dialect, LookupTable, format_lines
from duckdb_tree.data.column_types import Column, TypeCategory
from duckdb_tree.data.floats import round_to_float, widen_floats
from duckdb_tree.data.literals import format_value
from duckdb_tree.data.postgres_literals import format_postgres_text, reject_nul
from duckdb_tree.features.base import Part, Transform, format_postgres_expression
from duckdb_tree.model.predicates import PredicateFormatter, Region
from duckdb_tree.runtime.jit import Array

# PostgreSQL raises an error where exp overflows, or where exp or a later product underflows to 0.
_MIN_EXPONENT = -700
_MAX_EXPONENT = 709.782712893384
_NOT_A_REAL = "0.1"  # as a float8, it equals no real
_MAX_FLOAT8_DIGITS = 15
_UNSIGNED_INTERVAL_FIELD = re.compile(r"(?<= )(?=\d)")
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
        return format_postgres_expression(self._column)

    @override
    def _format_expression(self) -> str:
        column = self._column
        if column.type_category is TypeCategory.TIME:
            return f"{self._name}::time"
        if self._compares_as_text:
            return f'{self._name}::text COLLATE "C"'
        if _has_float8_categories(column):
            return f"{self._name}::float8"
        if column.is_categorical and column.sql_type.startswith("DECIMAL"):
            return f"{self._name}::text::numeric"  # a real's shortest decimal
        return self._name

    @override
    def _format_value_tests(self, region: Region) -> list[str]:
        if _has_float8_categories(self._column):
            return self._format_tests_by_type(region, "real", _convert_category_to_real)
        if self._column.type_category is TypeCategory.TEXT:  # a char(n) loses its padding in the cast to text
            return self._format_tests_by_type(region, "bpchar", lambda category: category.rstrip(" "))
        return super()._format_value_tests(region)

    def _format_tests_by_type(
        self, region: Region, type_name: str, convert_category: Callable[[str], str]
    ) -> list[str]:
        """Test for the converted categories if the column has the type `type_name`, and otherwise for the original."""
        converted_region = region._replace(excluded=tuple(map(convert_category, region.excluded)))
        if region.included:
            converted_region = converted_region._replace(included=tuple(map(convert_category, region.included)))
        tests = super()._format_value_tests(region)
        if converted_region == region:
            return tests
        converted_test = " AND ".join(super()._format_value_tests(converted_region))
        return [f"CASE WHEN {self._format_type_test(type_name)} THEN {converted_test} ELSE {' AND '.join(tests)} END"]

    def _format_type_test(self, type_name: str) -> str:
        return (
            f"pg_typeof(coalesce({self._name}, NULL)) = '{type_name}'::regtype"  # coalesce gives a domain's base type
        )

    @override
    def _format_nan_test(self) -> str:
        return f"{self._name} = 'NaN'::float8"

    @override
    def _format_double(self, value: float) -> str:
        return _format_double(value)

    @override
    def _format_float_bound(self, threshold: float, float_threshold: float) -> str:
        is_float = self._format_type_test("real")
        return f"CASE WHEN {is_float} THEN {_format_double(float_threshold)} ELSE {_format_double(threshold)} END"

    @override
    def _format_temporal_bound(self, microseconds: float) -> str:
        return _format_literal(self._column, format_value(self._column, microseconds))

    @override
    def _format_category(self, category: str) -> str:
        column = self._column
        if column.type_category is TypeCategory.TEXT:
            return format_postgres_text(category)
        if _has_float8_categories(column):
            return f"{format_postgres_text(category)}::float8"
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
        terms = f"unnest({self.format_array(arrays)}) WITH ORDINALITY AS terms(x, i)"
        index = f"(i - 1) % {class_count}"
        return f"ARRAY(SELECT sum(x ORDER BY i) FROM {terms} GROUP BY {index} ORDER BY {index})"

    @override
    def format_row_sum(self, matrix: Sequence[Sequence[float]], row_numbers: Sequence[str]) -> str:
        literal = "'{" + ",".join("{" + ",".join(map(repr, row)) + "}" for row in matrix) + "}'::float8[]"
        leaves = f"unnest(ARRAY[{format_lines(row_numbers)}]) WITH ORDINALITY AS leaves(leaf, i)"
        terms = f"{leaves}, generate_series(1, {len(matrix[0])}) AS classes(k)"
        return f"ARRAY(SELECT sum(({literal})[leaf][k] ORDER BY i) FROM {terms} GROUP BY k ORDER BY k)"

    @override
    def format_binding(self, name: str, value: str, body: str) -> str:
        return f"(SELECT {body} FROM unnest(ARRAY[{value}]) AS {name}({name}))"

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

    @override
    def format_column(self, column: Column) -> str:
        return format_postgres_expression(column)

    @override
    def format_feature(self, transform: Transform, part: Part) -> str:
        return transform.format_postgres(part)

    @override
    def format_scope(self, name: str, values: Mapping[str, str], body: str) -> str:
        """OFFSET keeps the planner from copying each value into every test of it."""
        items = format_lines([f"{value} AS {name}_{field}" for field, value in values.items()])
        return f"(SELECT {body} FROM (SELECT{items}OFFSET 0) AS {name})"

    @override
    def format_reference(self, scope: str, field: str) -> str:
        return f"{scope}.{scope}_{field}"

    @override
    def format_key_lookup(self, lookup: LookupTable, arguments: Sequence[str]) -> str:
        """A jsonb object is searched by bisection. It has one level for each argument."""
        path = [
            f"encode(float8send({argument}::float8 + 0), 'hex')" if is_number else f"{argument}::text"
            for argument, is_number in zip(arguments, lookup.is_numerical, strict=True)
        ]
        row_number = f"({_format_row_numbers(lookup)} #>> ARRAY[{', '.join(path)}])::int"
        values = [f"({_format_doubles(column)})[i]" for column in lookup.values.T]
        return f"(SELECT {self.format_array(values)} FROM unnest(ARRAY[{row_number}]) AS entry(i))"

    @override
    def format_element_sums(self, lookup: LookupTable, argument: str) -> str:
        row_number = f"({_format_row_numbers(lookup)} ->> e)::int"
        entries = f"(SELECT DISTINCT {row_number} FROM unnest({argument}::text[]) AS elements(e)) AS entries(i)"
        sums = [f"sum(({_format_doubles(column)})[i])" for column in lookup.values.T]
        return f"(SELECT {self.format_array(sums)} FROM {entries})"

    @override
    def format_list_length(self, argument: str) -> str:
        return f"cardinality({argument})"


def _format_row_numbers(lookup: LookupTable) -> str:
    """A number's key is its bits, because its text depends on extra_float_digits."""
    root: dict[str, Any] = {}
    for row_number, keys in enumerate(zip(*(keys.to_pylist() for keys in lookup.keys), strict=True), 1):
        *outer_keys, last_key = (
            reject_nul(key) if isinstance(key, str) else struct.pack(">d", key + 0.0).hex() for key in keys
        )
        level = root
        for key in outer_keys:
            level = level.setdefault(key, {})
        level[last_key] = row_number
    return format_postgres_text(json.dumps(root, ensure_ascii=False, separators=(",", ":"))) + "::jsonb"


def _format_doubles(values: Array) -> str:
    return "'{" + ",".join(map(repr, values.tolist())) + "}'::float8[]"


def _has_float8_categories(column: Column) -> bool:
    """Such categories are compared as numbers, because the text of a float depends on extra_float_digits."""
    if not column.is_categorical:
        return False
    if column.sql_type.startswith("DECIMAL("):
        precision = int(column.sql_type.removeprefix("DECIMAL(").partition(",")[0])
        return precision <= _MAX_FLOAT8_DIGITS
    return column.sql_type in ("FLOAT", "DOUBLE")


def _convert_category_to_real(category: str) -> str:
    """Return the exact value of the real whose shortest decimal is `category`, which is how prediction matches one."""
    value = np.array([float(category)])
    if widen_floats(value) != value:
        return _NOT_A_REAL
    real_value = round_to_float(value).item()
    return category if real_value == value.item() else repr(real_value)


def _format_safe_exp(exponent: str) -> str:
    limits = f"WHEN {exponent} < {_MIN_EXPONENT} THEN 0 WHEN {exponent} > {_MAX_EXPONENT} THEN 'Infinity'::float8"
    return f"CASE {limits} ELSE exp({exponent}) END"


def _format_double(value: float) -> str:
    return f"{value!r}::float8" if math.isfinite(value) else f"'{value}'::float8"


def _format_literal(column: Column, text: str) -> str:
    """Return a literal of the column's type from a value's text form, which an edited model may have replaced."""
    sql_type = column.sql_type
    category = column.type_category
    if category is TypeCategory.TIMESTAMP and (match := _YEAR.fullmatch(text)):
        year = 1 - int(match[1]) if match[3] else int(match[1])  # the year 0 is 1 BC
        if year <= 0:
            text = f"{1 - year:04}{match[2]}{match[4]} BC" if year >= _MIN_YEAR else "-infinity"
    if category is TypeCategory.INTERVAL:  # under IntervalStyle sql_standard, a sole leading sign applies to all fields
        text = _UNSIGNED_INTERVAL_FIELD.sub("+", text)
    default_type = "timestamptz" if column.has_time_zone else _TYPE_BY_CATEGORY.get(category, sql_type.lower())
    return f"{format_postgres_text(text)}::{_TYPE_BY_SQL_TYPE.get(sql_type, default_type)}"
