"""The checks that the parts of the node-table reader share."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from duckdb_tree.errors import TreeError, format_list
from duckdb_tree.model.tree import Tree
from duckdb_tree.runtime.jit import Array

_TOLERANCE = 1e-9  # other tools round doubles when they write them as text
_HINT = "use a whole node table as training returned it, and store it in a database or as Parquet"


class InvalidModelError(TreeError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"the model is invalid: {reason}", _HINT)


def require_nodes(node_ids: Array, is_valid: Array, reason: str, node_indices: Array | None = None) -> None:
    """Raise for the first invalid node. `is_valid` has an element for each node, or for each of `node_indices`."""
    if not is_valid.all():
        node = is_valid.argmin() if node_indices is None else node_indices[is_valid.argmin()]
        raise InvalidModelError(f"node {node_ids[node]} {reason}")


def require_columns(column_names: Sequence[str], required_names: Sequence[str]) -> None:
    if missing_names := [name for name in required_names if name not in column_names]:
        reason = f"the model is not a node table, as it lacks the columns {format_list(missing_names)}"
        raise TreeError(reason, "pass the whole result of training or of import_model as the first argument")


def validate_outputs(
    nodes: Tree, header: dict[str, Any], node_ids: Array, stored_value: Array | None, outputs: Array | None = None
) -> None:
    """Reject a `prediction` or `value` that contradicts the other columns, as after an edit to one of them.

    `header` is the result of `read_info`. `outputs`, if it is passed, replaces `nodes.outputs`.
    """
    if header["output"].has_score_terms:
        is_binary = header["output"].is_binary(len(header["classes"]))
        expected_classes = 1 if is_binary else nodes.predicted_class[nodes.roots][nodes.tree_index]
        is_valid = nodes.predicted_class == expected_classes
        require_nodes(node_ids, is_valid, "has a prediction that is not the class that its tree adds to")
    if not nodes.class_count:
        expected_value = nodes.value
    else:
        for block, probabilities in nodes.iter_output_blocks() if outputs is None else [(slice(None), outputs)]:
            predicted = probabilities[np.arange(len(probabilities)), nodes.predicted_class[block]]
            is_valid = (probabilities <= predicted[:, None] + _TOLERANCE).all(axis=1)
            require_nodes(node_ids[block], is_valid, "has a prediction that is not its most probable class")
        if nodes.class_count != 2:
            return
        expected_value = (nodes.outputs if outputs is None else outputs)[:, 1]
    if stored_value is not None:
        # NULL is accepted: a union with a table of format 1 has it.
        differs = np.abs(stored_value - expected_value) > _TOLERANCE * np.abs(expected_value) + 1e-300
        require_nodes(node_ids, ~differs, "has a value that contradicts its prediction or its class_weights")
