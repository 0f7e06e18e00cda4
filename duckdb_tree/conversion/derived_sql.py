"""Derived features as SQL. Nested scopes compute each value once for a row, however many splits test it."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from duckdb_tree.conversion.dialect import Dialect, LookupTable
from duckdb_tree.data.column_types import Column
from duckdb_tree.features import key_statistics, list_scores
from duckdb_tree.features.base import Expression, Feature, Transform, list_sources
from duckdb_tree.features.key_statistics import KeyStatistics
from duckdb_tree.features.list_scores import ListScores


class _Value(NamedTuple):
    sql: str
    depth: int  # the number of scopes that must enclose `sql`


class FeatureScopes:
    """`columns` are all that the model may read. Call `bind_column` for each used one, and then `enclose_body`."""

    def __init__(self, columns: list[Column], dialect: Dialect) -> None:
        self._dialect = dialect
        self._scopes: dict[int, dict[str, str]] = defaultdict(dict)  # by depth: the field of each SQL expression
        self._lookups: dict[Transform, _Value] = {}
        source_names = [source.name.lower() for column in columns for source in list_sources(column)]
        self._prefix = "derived"
        while any(name.startswith(self._prefix) for name in source_names):
            self._prefix += "_"

    def bind_column(self, column: Column) -> Column:
        """Return a column that has the same values inside the scopes."""
        if not isinstance(column, Feature):
            return column
        return Expression(self._bind_feature(column).sql, column.sql_type, column.is_categorical)

    def enclose_body(self, body: str) -> str:
        for depth, fields in sorted(self._scopes.items(), reverse=True):
            values = {field: sql for sql, field in fields.items()}
            body = self._dialect.format_scope(f"{self._prefix}{depth}", values, body)
        return body

    def _bind_feature(self, column: Column) -> _Value:
        if not isinstance(column, Feature):
            return _Value(self._dialect.format_column(column), 0)
        if isinstance(column.transform, KeyStatistics):
            return self._bind_key_statistic(column, column.transform)
        if isinstance(column.transform, ListScores):
            return self._bind_list_score(column, column.transform)
        inputs = [self._bind_feature(item) for item in column.transform.inputs]
        sql = self._format_feature(column, [value.sql for value in inputs])
        value = _Value(sql, max(value.depth for value in inputs))
        return value if column.transform.is_projection else self._bind_value(value)

    def _bind_key_statistic(self, feature: Feature, transform: KeyStatistics) -> _Value:
        if transform not in self._lookups:
            lookup = LookupTable(transform.keys, np.column_stack([transform.row_counts, transform.scores.T]))
            sql = self._dialect.format_key_lookup(lookup, list(map(self._format_unbound, transform.inputs)))
            self._lookups[transform] = self._bind_value(_Value(sql, 0))
        entry, depth = self._lookups[transform]
        position = 1 if feature.part == key_statistics.COUNT else int(feature.part) + 2
        return self._bind_value(_Value(f"coalesce({entry}[{position}], 0)", depth))

    def _bind_list_score(self, feature: Feature, transform: ListScores) -> _Value:
        lists = self._bind_feature(transform.inputs[0])
        if feature.part == list_scores.COUNT:
            return self._bind_value(_Value(self._dialect.format_list_length(lists.sql), lists.depth))
        if transform not in self._lookups:
            lookup = LookupTable(
                [transform.elements], np.column_stack([np.ones(len(transform.weights)), transform.weights])
            )
            sql = self._dialect.format_element_sums(lookup, self._format_unbound(transform.inputs[0]))
            self._lookups[transform] = self._bind_value(_Value(sql, 0))
        sums, depth = self._lookups[transform]
        score = f"coalesce({sums}[{int(feature.part) + 2}] / sqrt({sums}[1]), 0)"
        return self._bind_value(_Value(f"CASE WHEN {lists.sql} IS NOT NULL THEN {score} END", max(depth, lists.depth)))

    def _bind_value(self, value: _Value) -> _Value:
        fields = self._scopes[value.depth]
        field = fields.setdefault(value.sql, f"f{len(fields)}")
        return _Value(self._dialect.format_reference(f"{self._prefix}{value.depth}", field), value.depth + 1)

    def _format_unbound(self, column: Column) -> str:
        """Return SQL that needs no scope. A lookup needs that, because a lambda in DuckDB cannot contain a subquery."""
        if not isinstance(column, Feature):
            return self._dialect.format_column(column)
        return self._format_feature(column, list(map(self._format_unbound, column.transform.inputs)))

    def _format_feature(self, feature: Feature, arguments: list[str]) -> str:
        inputs = tuple(
            Expression(sql, column.sql_type, column.is_categorical)
            for sql, column in zip(arguments, feature.transform.inputs, strict=True)
        )
        return self._dialect.format_feature(replace(feature.transform, inputs=inputs), feature.part)
