"""Resolution of the `label` and `tree_id` arguments against a model."""

from typing import Any

from duckdb_tree.errors import Argument, TreeError
from duckdb_tree.model.model import Model
from duckdb_tree.model.signature import ModelSignature


def find_requested_class(model: ModelSignature, label: str | None) -> int | None:
    """Return the class index of `label`, or None if no label was passed."""
    if label is None:
        return None
    if model.is_regression:
        raise TreeError(f"a regression model has no class {label!r}", "omit the label")
    return model.find_class_index(label)


def find_requested_root(model: Model, tree_id: Any) -> int:
    """Return the node index of the root of tree `tree_id`, which defaults to the first tree."""
    if tree_id is None:
        return 0
    tree_ids = model.tree_ids.tolist()
    if isinstance(tree_id, bool) or tree_id not in tree_ids:
        choices = f"an integer from {tree_ids[0]} to {tree_ids[-1]}" if tree_ids[1:] else f"{tree_ids[0]}, or omit it"
        raise TreeError(t"the model has no {Argument('tree_id')} {tree_id!r}", f"pass {choices}")
    return model.nodes.roots.item(tree_ids.index(tree_id))
