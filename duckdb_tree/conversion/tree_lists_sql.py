"""A large ensemble as DuckDB's SQL in which the trees are data: one string literal, which a lambda traverses.

DuckDB binds and optimizes every branch of a CASE, but casts a string to nested lists in one pass.
"""

import json
from typing import Any

import numpy as np

from duckdb_tree.conversion.dialect import format_lines
from duckdb_tree.data.column_types import TypeCategory
from duckdb_tree.data.floats import convert_thresholds
from duckdb_tree.model.model import Model
from duckdb_tree.model.predicates import PredicateFormatter, Region
from duckdb_tree.model.tree import CATEGORICAL, LEAF, THRESHOLD
from duckdb_tree.runtime.jit import Array

MAX_CASE_NODES = 4_000  # up to this size, CASE expressions, which are more readable, plan in under a second

_NO_BOUND = 2**31 - 1
_TREE_FIELDS = "depth INT, input INT[], first_child INT[], missing_child INT[], bound INT[], categories INT[][]"
# A bin goes to the first child if it is at most the node's bound, or is one of its categories. A leaf has the input 0.
# The fields are subscripts, because DuckDB would resolve `tree.input` to a column or a table of that name.
_NEXT_NODE = """CASE
    WHEN tree['input'][node] = 0 THEN node
    WHEN bins[tree['input'][node]] IS NULL THEN tree['missing_child'][node]
    WHEN bins[tree['input'][node]] <= tree['bound'][node] THEN tree['first_child'][node]
    WHEN tree['bound'][node] >= 0 THEN tree['first_child'][node] + 1
    WHEN list_contains(tree['categories'][node], bins[tree['input'][node]]) THEN tree['first_child'][node]
    ELSE tree['first_child'][node] + 1
  END"""


def needs_tree_lists(model: Model) -> bool:
    is_binary = model.nodes.child_count.max() == 2
    return model.tree_count > 1 and model.nodes.node_count > MAX_CASE_NODES and bool(is_binary)


class TreeLists:
    """Each used feature is reduced to a bin once for a row, so that the traversal compares only integers."""

    def __init__(self, model: Model) -> None:
        self._model = model
        nodes = model.nodes
        self._bounds = np.where(nodes.split_kind == LEAF, 0, _NO_BOUND)
        self._categories: list[list[int]] = [[]] * nodes.node_count
        self._bins = [self._bin_feature(feature) for feature in model.used_features.tolist()]

    def format_sum(self, roots: Array, node_values: Array, initial_value: float | None = None) -> str:
        """Return the sum, in the order of `roots`, of float64 (node_count,) `node_values` at the row's leaves."""
        initial_argument = "" if initial_value is None else f", '{initial_value!r}'::DOUBLE"
        return f"list_reduce({self._format_leaf_values(roots, node_values)}, lambda a, b: a + b{initial_argument})"

    def format_array_sum(self, roots: Array, node_values: Array) -> str:
        """As `format_sum`, for float64 (node_count, class_count) `node_values`."""
        sums = ", ".join(f"a[{index}] + b[{index}]" for index in range(1, node_values.shape[1] + 1))
        return f"list_reduce({self._format_leaf_values(roots, node_values)}, lambda a, b: [{sums}])"

    def _format_leaf_values(self, roots: Array, node_values: Array) -> str:
        nodes = self._model.nodes
        stops = np.append(nodes.roots[1:], nodes.node_count)[nodes.tree_index[roots]]
        trees = [
            self._describe_tree(*bounds, node_values) for bounds in zip(roots.tolist(), stops.tolist(), strict=True)
        ]
        text = json.dumps(trees, separators=(",", ":")).replace('"', "")
        literal = f"'{text}'::STRUCT({_TREE_FIELDS}, output DOUBLE{'[]' * node_values.ndim})[]"
        leaf = f"list_reduce(range(tree['depth'])::INT[], lambda node, step: {_NEXT_NODE}, 1)"
        values = f"list_transform({literal}, lambda tree: tree['output'][{leaf}])"
        return f"list_transform([[{format_lines(self._bins)}]], lambda bins: {values})[1]"

    def _describe_tree(self, start: int, stop: int, node_values: Array) -> dict[str, Any]:
        """Return the fields of `_TREE_FIELDS`, and `output`. Inputs and nodes are numbered from 1, as lists are."""
        nodes = self._model.nodes
        is_leaf = nodes.split_kind[start:stop] == LEAF
        inputs = self._model.used_features.searchsorted(nodes.feature[start:stop]) + 1
        unused_output: Any = 0 if node_values.ndim == 1 else []
        outputs = zip(node_values[start:stop].tolist(), is_leaf.tolist(), strict=True)
        return {
            "depth": nodes.depth.item(stop - 1),
            "input": np.where(is_leaf, 0, inputs).tolist(),
            "first_child": np.where(is_leaf, 0, nodes.first_child[start:stop] - start + 1).tolist(),
            "missing_child": np.where(is_leaf, 0, nodes.missing_child[start:stop] - start + 1).tolist(),
            "bound": self._bounds[start:stop].tolist(),
            "categories": self._categories[start:stop],
            "output": [output if is_used else unused_output for output, is_used in outputs],
        }

    def _bin_feature(self, feature: int) -> str:
        """Return SQL for a feature's bin, and fill in the bounds and the categories of its splits."""
        model = self._model
        nodes = model.nodes
        column = model.features[feature]
        formatter = _BinFormatter(column, True, model.is_imported, model.missing_ranges.get(feature))
        if not column.is_categorical:
            is_split = (nodes.feature == feature) & (nodes.split_kind == THRESHOLD)
            thresholds, self._bounds[is_split] = np.unique(nodes.threshold[is_split], return_inverse=True)
            return formatter.format_numerical_bin(thresholds)
        bin_by_category: dict[str, int] = {}
        for node in ((nodes.feature == feature) & (nodes.split_kind == CATEGORICAL)).nonzero()[0].tolist():
            categories = model.get_categories(nodes.first_child.item(node))
            self._bounds[node] = -1
            self._categories[node] = [bin_by_category.setdefault(text, len(bin_by_category) + 1) for text in categories]
        return formatter.format_categorical_bin(list(bin_by_category))


class _BinFormatter(PredicateFormatter):
    """A missing value has the bin NULL."""

    def format_numerical_bin(self, thresholds: Array) -> str:
        """The bin is the number of ascending `thresholds` below the value."""
        if not len(thresholds):
            return self._format_cases(["ELSE 0"])
        count = f"len(list_filter({self._format_thresholds(thresholds)}, lambda bound: x > bound))"
        return self._format_cases([f"ELSE list_transform([{self._expression}], lambda x: {count})[1]"])

    def format_categorical_bin(self, categories: list[str]) -> str:
        """The bin is the position in `categories`, from 1, or 0 for any other value."""
        regions = (Region(included=(category,), has_missing=False) for category in categories)
        cases = [f"WHEN {self.format_region(region)} THEN {position}" for position, region in enumerate(regions, 1)]
        return self._format_cases([*cases, "ELSE 0"])

    def _format_cases(self, cases: list[str]) -> str:
        return f"CASE WHEN {self.format_region(Region(has_values=False))} THEN NULL {' '.join(cases)} END::INT"

    def _format_thresholds(self, thresholds: Array) -> str:
        """Return the list of what `_format_bound` gives, for a value `x`."""
        if self._column.type_category is not TypeCategory.NUMBER:
            return f"[{', '.join(map(self._format_bound, thresholds.tolist()))}]"
        if self._is_imported:
            return _format_doubles(thresholds)
        if self._column.sql_type == "FLOAT":
            return _format_doubles(convert_thresholds(thresholds, to_float=False))
        float_thresholds = convert_thresholds(thresholds, to_float=True)
        if np.array_equal(float_thresholds, thresholds):
            return _format_doubles(thresholds)
        return f"if(typeof(x) = 'FLOAT', {_format_doubles(float_thresholds)}, {_format_doubles(thresholds)})"


def _format_doubles(values: Array) -> str:
    return f"'{values.tolist()}'::DOUBLE[]"
