"""DuckDB's SQL. `list_transform` over a list of one element binds a value to a name."""

import json
from collections.abc import Mapping, Sequence
from typing import override

from duckdb_tree.conversion.dialect import Dialect, LookupTable, format_lines
from duckdb_tree.data.column_types import Column
from duckdb_tree.data.literals import format_double_literal, format_text_literal, format_typed_literal
from duckdb_tree.features.base import Part, Transform, format_expression
from duckdb_tree.model.predicates import PredicateFormatter


class DuckDBDialect(Dialect):
    predicate_formatter_class = PredicateFormatter

    @override
    def format_double(self, value: float) -> str:
        return format_double_literal(value)

    @override
    def format_label(self, target: Column, text: str) -> str:
        return format_typed_literal(target, text)

    @override
    def format_array(self, items: Sequence[str]) -> str:
        return f"[{', '.join(items)}]"

    @override
    def format_sum(self, terms: Sequence[str]) -> str:
        return f"list_reduce([{format_lines(terms)}], lambda a, b: a + b)"

    @override
    def format_array_sum(self, arrays: Sequence[str], class_count: int) -> str:
        return f"list_reduce({self.format_array(arrays)}, lambda a, b: list_transform(a, lambda x, i: x + b[i]))"

    @override
    def format_row_sum(self, matrix: Sequence[Sequence[float]], row_numbers: Sequence[str]) -> str:
        """The matrix is one string literal, which DuckDB casts far faster than it binds a literal for each number."""
        literal = f"('[{','.join(f'[{",".join(map(repr, row))}]' for row in matrix)}]'::DOUBLE[][])"
        rows = f"list_transform([{format_lines(row_numbers)}], lambda leaf: {literal}[leaf])"
        row_sum = self.format_array([f"a[{index}] + b[{index}]" for index in range(1, len(matrix[0]) + 1)])
        return f"list_reduce({rows}, lambda a, b: {row_sum})"

    @override
    def format_binding(self, name: str, value: str, body: str) -> str:
        return f"list_transform([{value}], lambda {name}: {body})[1]"

    @override
    def format_exp(self, exponent: str) -> str:
        return f"exp({exponent})"

    @override
    def format_softmax(self, scores: str, class_index: int, min_log_odds: float | None = None) -> str:
        log_odds = "x - list_max(s)"
        if min_log_odds is not None:
            log_odds = f"greatest({log_odds}, {self.format_double(min_log_odds)})"
        odds = f"list_transform([{scores}], lambda s: [exp({log_odds}) FOR x IN s])"
        probability = f"odds[{class_index + 1}] / list_reduce(odds, lambda a, b: a + b)"
        return f"list_transform({odds}, lambda odds: {probability})[1]"

    @override
    def format_best_label(self, scores: str, labels: Sequence[str]) -> str:
        return f"list_transform([{scores}], lambda s: {self.format_array(labels)}[list_position(s, list_max(s))])[1]"

    @override
    def format_column(self, column: Column) -> str:
        return format_expression(column)

    @override
    def format_feature(self, transform: Transform, part: Part) -> str:
        return transform.format_duckdb(part)

    @override
    def format_scope(self, name: str, values: Mapping[str, str], body: str) -> str:
        fields = format_lines([f"{field}: {value}" for field, value in values.items()])
        return f"list_transform([{{{fields}}}], lambda {name}: {body})[1]"

    @override
    def format_reference(self, scope: str, field: str) -> str:
        return f"({scope}).{field}"

    @override
    def format_key_lookup(self, lookup: LookupTable, arguments: Sequence[str]) -> str:
        keys = [
            f"{argument}::DOUBLE" if is_number else f"encode({argument}::VARCHAR)"
            for argument, is_number in zip(arguments, lookup.is_numerical, strict=True)
        ]
        names = ", ".join(f"key{index}" for index in range(len(keys)))
        row = f"(SELECT {', '.join(keys)}) AS arguments({names})"
        return f"(SELECT any_value(entry) FROM {row} NATURAL JOIN {_format_table(lookup)})"

    @override
    def format_element_sums(self, lookup: LookupTable, argument: str) -> str:
        sums = self.format_array([f"sum(entry[{index + 1}])" for index in range(lookup.values.shape[1])])
        elements = f"(SELECT DISTINCT encode(unnest({argument})::VARCHAR)) AS elements(key0)"
        return f"(SELECT {sums} FROM {elements} NATURAL JOIN {_format_table(lookup)})"

    @override
    def format_list_length(self, argument: str) -> str:
        return f"len({argument})"


def _format_table(lookup: LookupTable) -> str:
    """Return a subquery for a hash join. Text keys are BLOBs, which have no collation."""
    columns = [f"unnest('{json.dumps(lookup.values.tolist(), separators=(',', ':'))}'::DOUBLE[][]) AS entry"]
    for index, (keys, is_number) in enumerate(zip(lookup.keys, lookup.is_numerical, strict=True)):
        literal = format_text_literal(json.dumps(keys.to_pylist(), ensure_ascii=False, separators=(",", ":")))
        key = f"unnest({literal}::DOUBLE[])" if is_number else f"encode(unnest({literal}::JSON::VARCHAR[]))"
        columns.append(f"{key} AS key{index}")
    return f"(SELECT {', '.join(columns)})"
