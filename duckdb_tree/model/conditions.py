"""The `condition` column: short SQL that selects a node's training rows from its parent's."""

from collections.abc import Collection, Sequence

import numpy as np
import pyarrow as pa

from duckdb_tree.data.column_types import Column, TypeCategory
from duckdb_tree.data.literals import format_category_literal, format_threshold_literal
from duckdb_tree.features.base import Expression, format_expression
from duckdb_tree.features.lists import find_searched_column
from duckdb_tree.model.tree import CATEGORICAL, IS_MISSING, THRESHOLD, Tree
from duckdb_tree.runtime.arrays import to_numpy

# Everything that determines a condition's text. `operand` is a threshold's bits, or the index of a category list.
_CONDITION_DTYPE = np.dtype(
    [("operand", np.int64), ("feature", np.int32), ("split_kind", np.int8)]
    + [(name, np.bool_) for name in ("is_negated", "saw_missing", "takes_missing")]
)


def format_column_expression(column: Column) -> str:
    """Return the SQL for the value that a split tests."""
    return format_expression(column) + "::TIME" * (column.sql_type == "TIME WITH TIME ZONE")


def format_null_operand(column: Column) -> str:
    """Return the shortest SQL that is NULL exactly where the column is."""
    return format_expression(find_searched_column(column) or column)


def format_category_test(column: Column, expression: str, literals: Sequence[str], is_negated: bool) -> str:
    is_predicate = isinstance(column, Expression) and column.type_category is TypeCategory.BOOLEAN
    if is_predicate and len(literals) == 1:
        return expression if (literals[0] == "true") != is_negated else f"NOT {expression}"
    if len(literals) == 1:
        return f"{expression} {'<>' if is_negated else '='} {literals[0]}"
    return f"{expression} {'NOT IN' if is_negated else 'IN'} ({', '.join(literals)})"


def format_conditions(
    nodes: Tree, features: Sequence[Column], categories: Sequence[Sequence[str]], nan_features: Collection[int]
) -> pa.DictionaryArray:
    """Return each node's condition, and NULL at roots. `nan_features` are those that had NaN in training.

    Large trees repeat their conditions very often, so each distinct one is formatted once.
    """
    parent = nodes.parent
    is_child = nodes.parent >= 0
    keys = np.zeros(nodes.node_count, _CONDITION_DTYPE)
    for name in ("feature", "split_kind", "saw_missing"):
        keys[name] = getattr(nodes, name)[parent]
    keys["takes_missing"] = nodes.takes_missing
    keys["operand"] = nodes.threshold[parent].view(np.int64)
    keys["is_negated"] = nodes.is_last_child
    category_lists = []
    if len(children := (is_child & (keys["split_kind"] == CATEGORICAL)).nonzero()[0]):
        is_negated = ~to_numpy(nodes.categories.is_valid())[children]
        distinct_lists = _view_as_binary(nodes.take_category_lists(children, is_negated)).dictionary_encode()
        keys["is_negated"][children] = is_negated
        keys["operand"][children] = distinct_lists.indices
        category_lists = distinct_lists.dictionary.to_pylist()

    formatters = {
        feature: _ConditionFormatter(features[feature], categories[feature], feature in nan_features)
        for feature in np.bincount(nodes.feature + 1)[1:].nonzero()[0].tolist()
    }
    buffers = [pa.array(is_child).buffers()[1], pa.py_buffer(keys.view(np.uint8))]
    encoded = pa.Array.from_buffers(pa.binary(keys.itemsize), len(keys), buffers).dictionary_encode()
    distinct_keys = np.frombuffer(encoded.dictionary.buffers()[1] or b"", _CONDITION_DTYPE, len(encoded.dictionary))
    texts = []
    thresholds = distinct_keys["operand"].view(np.float64).tolist()
    for (operand, feature, split_kind, *flags), threshold in zip(distinct_keys.tolist(), thresholds, strict=True):
        if split_kind == THRESHOLD:
            texts.append(formatters[feature].format_threshold(threshold, *flags))
        elif split_kind == IS_MISSING:
            texts.append(formatters[feature].format_missing_test(is_missing=bool(flags[0])))
        else:
            texts.append(formatters[feature].format_categories(memoryview(category_lists[operand]).cast("i"), *flags))
    return pa.DictionaryArray.from_arrays(encoded.indices, pa.array(texts, pa.string()), safe=False)


def _view_as_binary(lists: pa.ListArray) -> pa.Array:
    """Arrow can hash binary values, but not list<int32>."""
    buffers = [None, pa.py_buffer(4 * to_numpy(lists.offsets).astype(np.int64)), pa.py_buffer(to_numpy(lists.values))]
    return pa.Array.from_buffers(pa.large_binary(), len(lists), buffers)


class _ConditionFormatter:
    """Formats conditions on one column. They mention NULL and NaN only where training rows had them."""

    def __init__(self, column: Column, categories: Sequence[str], has_nan: bool) -> None:
        name = format_null_operand(column)
        self._expression = format_column_expression(column)
        self._null_operand = name
        self._is_missing = f"{name} IS NULL" + f" OR isnan({name})" * has_nan
        self._and_not_nan = f" AND NOT isnan({name})" * has_nan
        self._column = column
        self._categories = categories
        self._literals: dict[float, str] = {}  # by threshold, or by category index

    def format_missing_test(self, is_missing: bool) -> str:
        if not is_missing:
            return f"{self._null_operand} IS NOT NULL{self._and_not_nan}"
        return f"({self._is_missing})" if self._and_not_nan else self._is_missing

    def format_threshold(self, threshold: float, is_negated: bool, saw_missing: bool, takes_missing: bool) -> str:
        test = f"{self._expression} {'>' if is_negated else '<='} {self._format_threshold(threshold)}"
        return self._add_missing_test(test, is_negated, takes_missing) if saw_missing else test

    def format_categories(
        self, indices: Sequence[int], is_negated: bool, saw_missing: bool, takes_missing: bool
    ) -> str:
        if not indices:
            return self.format_missing_test(is_missing=not is_negated)
        literals = list(map(self._format_category, indices))
        test = format_category_test(self._column, self._expression, literals, is_negated)
        return self._add_missing_test(test, is_negated, takes_missing) if saw_missing else test

    def _format_threshold(self, threshold: float) -> str:
        if threshold not in self._literals:
            self._literals[threshold] = format_threshold_literal(self._column, threshold)
        return self._literals[threshold]

    def _format_category(self, index: int) -> str:
        if index not in self._literals:
            self._literals[index] = format_category_literal(self._column, self._categories[index])
        return self._literals[index]

    def _add_missing_test(self, test: str, is_negated: bool, takes_missing: bool) -> str:
        """NaN passes a negated test unless it is excluded, since DuckDB sorts it above every number."""
        return f"({test} OR {self._is_missing})" if takes_missing else test + self._and_not_nan * is_negated
