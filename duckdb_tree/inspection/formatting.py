"""Formatting that the text and SVG exports share."""

import math
import re

from duckdb_tree.data.column_types import Column
from duckdb_tree.data.literals import format_text_literal
from duckdb_tree.features.base import Feature, format_expression
from duckdb_tree.features.lists import find_searched_column
from duckdb_tree.model.model import Model
from duckdb_tree.model.raw_scores import RawScores

_UNPRINTABLE_PATTERN = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ufffe\uffff]")
_MAX_DIGITS = 15  # significant digits


def format_count(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def format_naive_bayes_notes(model: Model) -> dict[int, str]:
    """Return a note for each leaf that has at least one likelihood table, by node index."""
    leaves = model.naive_bayes
    table_counts = zip(leaves.nodes.tolist(), leaves.table_counts.tolist(), strict=True) if leaves else ()
    return {node: f"naive Bayes on {format_count(count, 'feature')}" for node, count in table_counts if count}


def format_containment(column: Column, is_contained: bool) -> str | None:
    """Return the short reading of a test for a word or a list element, or None if `column` is no such test."""
    if not (isinstance(column, Feature) and (searched_column := find_searched_column(column))):
        return None
    verb = "contains" if is_contained else "does not contain"
    return f"{format_expression(searched_column)} {verb} {format_text_literal(str(column.part))}"


def escape_unprintable(text: str) -> str:
    """Escape line breaks, terminal control codes and the characters that XML forbids."""
    return _UNPRINTABLE_PATTERN.sub(lambda match: repr(match[0])[1:-1], text)


def format_title(model: Model, root: int) -> str:
    nodes = model.nodes
    tree_index = model.nodes.tree_index[root]
    name = model.kind_spec.tree_name
    is_in_tree = nodes.tree_index == tree_index
    if model.tree_count > 1 or model.output.has_score_terms:
        name = f"Tree {model.tree_ids[tree_index]} in a {model.output.ensemble_name} of {model.tree_count:,}"
    leaf_count = format_count(int((nodes.child_count[is_in_tree] == 0).sum()), "leaf", "leaves")
    return f"{name} for {model.target.name}: {leaf_count}, depth {nodes.depth[is_in_tree].max()}"


def format_node_size(model: Model, node: int) -> str:
    if model.has_row_counts:
        return format_count(model.nodes.row_count.item(node), "row")
    return f"weight {_format_number(model.nodes.weight.item(node), 4)}"


def format_score_note(model: Model, root: int) -> str:
    """Name the raw score that a boosted tree adds to."""
    output = model.output
    assert isinstance(output, RawScores)
    subject = f" of class {model.classes[model.nodes.predicted_class[root]]}" if model.classes else ""
    baseline = _format_number(output.baseline[model.tree_scores[model.nodes.tree_index[root]]], 4)
    return f"Adds to the raw score{subject} (link {output.link}, baseline {baseline})"


def format_addition(model: Model, node: int) -> str:
    """Format the `value` of a boosted tree's node, with its sign."""
    value = model.nodes.value.item(node)
    sign = "-" if value < 0 else "+"
    return sign + _format_number(abs(value), 4)


def format_mean_and_std(model: Model, node: int, root: int) -> tuple[str, str]:
    """The mean gets more significant digits if it is large relative to the root's standard deviation."""
    mean = model.nodes.value.item(node)
    root_std = _compute_std(model, root)
    digit_count = max(4, _compute_exponent(mean) - _compute_exponent(root_std) + 3) if root_std else _MAX_DIGITS
    return _format_number(mean, digit_count), _format_number(_compute_std(model, node), 3)


def _compute_std(model: Model, node: int) -> float:
    return math.sqrt(max(model.nodes.impurity.item(node), 0))


def _format_number(value: float, digit_count: int) -> str:
    if digit_count <= _compute_exponent(value) < _MAX_DIGITS:  # 12,346 is more readable than 1.235e+04
        return f"{value:,.0f}"
    return f"{value:,.{min(digit_count, _MAX_DIGITS)}g}"


def _compute_exponent(value: float) -> int:
    """Return the exponent of `value` in scientific notation."""
    return math.floor(math.log10(abs(value))) if value and math.isfinite(value) else 0
