"""SQL predicates that select exactly the rows that prediction routes to a node, including values unseen in training."""

import functools
import math
from typing import NamedTuple

import numpy as np

from duckdb_tree.data import literals
from duckdb_tree.data.column_types import Column, TypeCategory
from duckdb_tree.data.floats import convert_thresholds
from duckdb_tree.features.base import Feature
from duckdb_tree.model.conditions import format_category_test, format_column_expression, format_null_operand
from duckdb_tree.model.model import Model
from duckdb_tree.model.tree import CATEGORICAL, THRESHOLD

_MAX_EXACT_PRECISION = 15  # a DECIMAL of at most this many digits compares as its DOUBLE value does


class Region(NamedTuple):
    """A subset of one column's values. The default is all values."""

    lower_bound: float | None = None  # exclusive
    upper_bound: float | None = None  # inclusive
    included: tuple[str, ...] | None = None  # if not None, the only categories in the region
    excluded: tuple[str, ...] = ()  # categories outside the region
    has_values: bool = True  # whether it contains any non-missing value
    has_missing: bool = True

    def intersect_branch(self, model: Model, node: int) -> Region:
        """Return the intersection with the values that the parent's split sends to `node`."""
        lower_bound, upper_bound, included, excluded, has_values, has_missing = self
        nodes = model.nodes
        parent = model.nodes.parent.item(node)
        is_last_child = nodes.is_last_child.item(node)
        split_kind = nodes.split_kind.item(parent)
        if split_kind == THRESHOLD:
            threshold = nodes.threshold.item(parent)
            if is_last_child:
                lower_bound = threshold if lower_bound is None else max(lower_bound, threshold)
            else:
                upper_bound = threshold if upper_bound is None else min(upper_bound, threshold)
        elif split_kind == CATEGORICAL:
            categories = tuple(model.get_categories(node))
            if included is not None:
                included = _filter_categories(included, categories, invert=is_last_child)
            elif is_last_child:
                excluded += _filter_categories(categories, excluded, invert=True)
            else:
                included = _filter_categories(categories, excluded, invert=True)
                excluded = ()
            has_values &= included != ()
        else:
            has_values &= not is_last_child
        has_missing &= nodes.takes_missing.item(node)
        return Region(lower_bound, upper_bound, included, excluded, has_values, has_missing)


def _filter_categories(categories: tuple[str, ...], others: tuple[str, ...], invert: bool) -> tuple[str, ...]:
    """Return, in order, the `categories` that are in `others` or, with `invert`, those that are not."""
    other_set = set(others)
    return tuple(category for category in categories if (category in other_set) != invert)


class PredicateFormatter:
    """Formats regions of one column as SQL.

    With `strict`, predicates are longer, but also hold if the column has a collation or another numeric or text type
    than in training, and for timestamps so remote that a double cannot resolve their microseconds.
    `is_imported` and `missing_range` are as in `Model`.
    """

    def __init__(
        self, column: Column, strict: bool, is_imported: bool, missing_range: tuple[float, float] | None
    ) -> None:
        self._column = column
        self._strict = strict
        type_category = column.type_category
        self._is_imported = is_imported
        self._may_be_nan = type_category is TypeCategory.NUMBER and (strict or column.decimal_places is None)
        if isinstance(column, Feature) and not column.transform.may_return_nan:
            self._may_be_nan = False
        self._compares_as_text = column.is_categorical and (
            type_category is TypeCategory.INTERVAL  # 1 month equals 30 days, but is another category
            or (strict and type_category is TypeCategory.TEXT)
        )
        self._name = self._format_name()
        self._expression = self._format_expression()
        if missing_range:
            lower_bound, upper_bound = map(self._format_double, missing_range)
            is_present = f"{self._name} NOT BETWEEN {lower_bound} AND {upper_bound}"
            self._name = self._expression = f"CASE WHEN {is_present} THEN {self._name} END"
        self._get_bound_literal = functools.cache(self._format_bound)
        self._get_category_literal = functools.cache(self._format_category)

    def format_region(self, region: Region) -> str:
        """Return a predicate that is false or NULL outside `region`, and needs no parentheses as an operand of AND."""
        is_null = f"{self._name} IS NULL"
        is_nan = self._format_nan_test()
        tests = self._format_value_tests(region) if region.has_values else []
        # SQL sorts NaN above every number.
        nan_passes_tests = region.has_values and region.upper_bound is None and region.included is None
        if not region.has_missing:
            if not region.has_values:
                return "false"
            tests = tests or [f"{self._name} IS NOT NULL"]
            return " AND ".join([*tests, f"NOT {is_nan}"] if self._may_be_nan and nan_passes_tests else tests)
        if region.has_values and not tests:
            return "true"
        disjuncts = [" AND ".join(tests), is_null] if tests else [is_null]
        if self._may_be_nan and not nan_passes_tests:
            disjuncts.append(is_nan)
        return f"({' OR '.join(disjuncts)})" if len(disjuncts) > 1 else is_null

    def _format_value_tests(self, region: Region) -> list[str]:
        if self._column.type_category is TypeCategory.BOOLEAN and len(region.included or region.excluded) == 1:
            literal = "true" if region.included == ("true",) or region.excluded == ("false",) else "false"
            return [format_category_test(self._column, self._expression, [literal], is_negated=False)]
        tests = []
        if region.lower_bound is not None:
            tests.append(f"{self._expression} > {self._get_bound_literal(region.lower_bound)}")
        if region.upper_bound is not None:
            tests.append(f"{self._expression} <= {self._get_bound_literal(region.upper_bound)}")
        for categories, is_negated in ((region.included, False), (region.excluded, True)):
            if categories:
                category_literals = list(map(self._get_category_literal, categories))
                tests.append(format_category_test(self._column, self._expression, category_literals, is_negated))
        return tests

    def _format_bound(self, threshold: float) -> str:
        column = self._column
        sql_type = self._column.sql_type
        if column.type_category is not TypeCategory.NUMBER:
            return self._format_temporal_bound(_find_max_integer(threshold) if self._strict else threshold)
        if self._is_imported:
            return self._format_double(threshold)
        if self._strict:
            was_float = sql_type == "FLOAT"
            converted = convert_thresholds(np.array([threshold]), to_float=not was_float).item()
            if was_float or converted == threshold:  # no FLOAT lies between the two
                return self._format_double(converted)
            return self._format_float_bound(threshold, converted)
        is_wide_decimal = sql_type.startswith("DECIMAL") and int(sql_type[8:].partition(",")[0]) > _MAX_EXACT_PRECISION
        needs_double = is_wide_decimal or sql_type == "FLOAT"
        return literals.format_double_literal(threshold) if needs_double else literals.format_number_literal(threshold)

    # The syntax of DuckDB, which another dialect's subclass overrides.

    def _format_name(self) -> str:
        return format_null_operand(self._column)

    def _format_expression(self) -> str:
        column = self._column
        expression = format_column_expression(self._column)
        if self._compares_as_text:
            return expression + "::VARCHAR" + " COLLATE C" * (column.sql_type == "VARCHAR")
        is_float_category = self._strict and column.is_categorical and column.sql_type in ("FLOAT", "DOUBLE")
        return expression + "::VARCHAR::DOUBLE" * is_float_category  # a FLOAT's shortest decimal

    def _format_nan_test(self) -> str:
        return f"isnan({self._name})"

    def _format_double(self, value: float) -> str:
        return literals.format_double_literal(value)

    def _format_float_bound(self, threshold: float, float_threshold: float) -> str:
        """The bound is `float_threshold`, the FLOAT nearest to `threshold`, if the column is a FLOAT."""
        literal = self._format_double(threshold)
        return f"if(typeof({self._name}) = 'FLOAT', {literal}::FLOAT, {literal})"

    def _format_temporal_bound(self, microseconds: float) -> str:
        return literals.format_threshold_literal(self._column, microseconds)

    def _format_category(self, category: str) -> str:
        column = self._column
        is_time = self._column.type_category is TypeCategory.TIME
        if self._strict and column.sql_type == "FLOAT":
            return f"{literals.format_text_literal(category)}::DOUBLE"
        if self._strict and not (self._compares_as_text or column.is_integer or is_time):
            return literals.format_typed_literal(column, category)  # an untyped '1.5' is rounded for an integer column
        return literals.format_category_literal(column, category)


def create_predicate_formatters(
    model: Model, strict: bool, formatter_class: type[PredicateFormatter] = PredicateFormatter
) -> dict[int, PredicateFormatter]:
    """Return a formatter for each used feature, by feature index."""
    missing_ranges = model.missing_ranges
    return {
        index: formatter_class(model.features[index], strict, model.is_imported, missing_ranges.get(index))
        for index in model.used_features.tolist()
    }


def _find_max_integer(threshold: float) -> float:
    """Return the largest integer, such as a count of microseconds, that rounds to a double of at most `threshold`."""
    if math.isinf(threshold):
        return threshold
    midpoint = int(threshold) + int(math.nextafter(threshold, math.inf) - threshold) // 2
    return midpoint - (float(midpoint) > threshold)
