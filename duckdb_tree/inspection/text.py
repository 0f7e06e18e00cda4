"""Export of a tree as indented text."""

from typing import Any

import numpy as np

from duckdb_tree.inspection import formatting
from duckdb_tree.inspection.formatting import format_count
from duckdb_tree.model.arguments import find_requested_root
from duckdb_tree.model.model import Model
from duckdb_tree.model.tree import Tree
from duckdb_tree.runtime.jit import Array

_MAX_CONDITION_LENGTH = 160


def export_text(model: Model, tree_id: Any = None) -> str:
    root = find_requested_root(model, tree_id)
    naive_bayes_notes = formatting.format_naive_bayes_notes(model)
    preorder = list(model.nodes.iter_preorder(root))
    lines = [formatting.format_title(model, root), *_format_skipped_data(model.training_info)]
    if model.output.has_score_terms:
        lines.append(formatting.format_score_note(model, root))
    frequencies = _compute_predicted_frequencies(model.nodes.slice_nodes(root, root + len(preorder))).tolist()
    prefixes = {root: ("", "")}  # the prefix of a node's own line, and that of its descendants' lines
    for node, condition in zip(preorder, model.conditions.take(preorder).to_pylist(), strict=True):
        prefix, indent = prefixes.pop(node)
        children = model.nodes.get_children(node)
        condition = "all rows" if node == root else _truncate_condition(_shorten_test(model, node, condition or ""))
        prediction = _format_prediction(model, node, root, frequencies[node - root])
        if node in naive_bayes_notes:
            prediction = f"{naive_bayes_notes[node]}, most often {prediction}"
        lines.append(f"{prefix}{condition}{': ' if children else ' → '}{prediction}")
        for child in children:
            is_last = child == children[-1]
            prefixes[child] = (indent + "└─ ", indent + "   ") if is_last else (indent + "├─ ", indent + "│  ")
    return "\n".join(map(formatting.escape_unprintable, lines))


def _compute_predicted_frequencies(tree: Tree) -> Array:
    """Return the fraction of each node's training weight that is in its predicted class, or 0 for regression."""
    if not tree.class_count:
        return np.zeros(tree.node_count)
    statistics = tree.class_statistics
    is_predicted = statistics.class_indices == tree.predicted_class.repeat(np.diff(statistics.offsets))
    return statistics.reduce_entries(np.add, statistics.compute_frequencies() * is_predicted)


def _format_prediction(model: Model, node: int, root: int, frequency: float) -> str:
    row_count = formatting.format_node_size(model, node)
    if model.output.has_score_terms:
        return f"{formatting.format_addition(model, node)} ({row_count})"
    if model.is_regression:
        mean, std = formatting.format_mean_and_std(model, node, root)
        return f"{mean} (± {std} in {row_count})"
    class_index = model.nodes.predicted_class.item(node)
    return f"{model.classes[class_index]} ({frequency:.1%} of {row_count})"


def _format_skipped_data(training_info: dict[str, Any]) -> list[str]:
    row_count = training_info["rows_skipped"]
    reason_by_column = training_info["skipped_columns"]
    reason = "a missing target"
    if training_info["options"].get("weight"):
        reason += ", or a missing or zero weight"
    lines = [f"Skipped {format_count(row_count, 'row')} with {reason}"] if row_count else []
    return lines + [f"Skipped column {name}: {reason}" for name, reason in reason_by_column.items()]


def _shorten_test(model: Model, node: int, condition: str) -> str:
    """Replace the SQL of a test for a word or a list element with its short reading."""
    column = model.features[model.nodes.feature[model.nodes.parent[node]]]
    is_negated = condition.removeprefix("(").startswith(f"NOT {column.name}")
    if reading := formatting.format_containment(column, is_contained=not is_negated):
        return condition.replace(f"NOT {column.name}" if is_negated else column.name, reading, 1)
    return condition


def _truncate_condition(condition: str) -> str:
    return condition if len(condition) <= _MAX_CONDITION_LENGTH else f"{condition[:100]} … {condition[-50:]}"
