"""DuckDB's SQL. `list_transform` over a list of one element binds a value to a name."""

from collections.abc import Sequence
from typing import override

from duckdb_tree.conversion.dialect import Dialect, format_lines
from duckdb_tree.data.column_types import Column
from duckdb_tree.data.literals import format_double_literal, format_typed_literal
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
