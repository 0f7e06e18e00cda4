"""Monotone constraints in the search: a split on a constrained feature must have its children's means in order.

That alone does not order the leaves of its two subtrees. Trees and forests leave that to training/isotonic.py.
A boosted tree clamps the subtrees' values at the children's midpoint, and its search counts the gain that this loses.
"""

import numpy as np

from duckdb_tree.data.casts import canonicalize_label
from duckdb_tree.data.column_matching import find_column_indices
from duckdb_tree.errors import Argument, TreeError, find_nearest_name, format_list
from duckdb_tree.options import Options
from duckdb_tree.runtime.jit import Array, jit_inline, to_int64
from duckdb_tree.training.dataset import DatasetMetadata
from duckdb_tree.training.objective.target import Target
from duckdb_tree.training.splitting.types import Constraint, SearchNode, SplitParameters

_BINARY_LABELS = (["false", "true"], ["0", "1"], ["0.0", "1.0"], ["-1", "1"], ["-1.0", "1.0"])


def resolve_monotone(options: Options, metadata: DatasetMetadata) -> Array:
    """Return each feature's direction as int8 (feature_count,), or an empty array if no feature is constrained."""
    assert metadata.target
    features = [binning.column for binning in metadata.binnings]
    argument = Argument("monotone")
    monotone = options.monotone or {}
    directions = np.zeros(len(features), np.int8)
    if any(monotone.values()) and (class_count := len(metadata.target.classes)) > 2:
        reason = t"{argument} needs regression or two classes, and the target has {class_count:,} classes"
        raise TreeError(reason, t"omit it, or pass {Argument('task', 'regression')} for a numerical target")
    for (name, direction), feature in zip(monotone.items(), find_column_indices([*monotone], features), strict=True):
        if feature is None:
            if name.lower() in map(str.lower, metadata.skipped_columns):
                continue  # the model does not depend on it
            nearest_name = find_nearest_name(name, (column.name for column in features))
            hint = f"replace it with {nearest_name!r}, or remove it" if nearest_name else "remove it"
            raise TreeError(t"{argument} names {name!r}, which is not a feature", hint)
        if direction and features[feature].is_categorical:
            reason = t"{argument} names {name!r}, which is categorical and so has no order"
            raise TreeError(reason, "convert it to a numerical column, or remove it")
        directions[feature] = direction
    if _find_constrained_class(options, metadata.target, is_required=bool(directions.any())) == 0:
        directions = -directions  # the search constrains the second class
    return directions if directions.any() else directions[:0]


def _find_constrained_class(options: Options, target: Target, is_required: bool) -> int | None:
    """Return the class index of the option `label`. It is None if that has its default, or cannot matter."""
    classes = target.classes
    argument = Argument("label", options.label)
    if options.label is None:
        if is_required and len(classes) == 2 and [label.lower() for label in classes] not in _BINARY_LABELS:
            reason = t"{Argument('monotone')} does not say which of {format_list(classes)} it constrains"
            raise TreeError(
                reason, t"name the class whose probability it constrains, as in {Argument('label', classes[0])}"
            )
        return None
    if target.is_regression:
        raise TreeError(t"{argument} does not apply to regression", "omit it")
    label = canonicalize_label(options.label, target.column)
    if label in classes:
        return classes.index(label)
    if len(classes) == 1 or (options.group_by and not is_required):  # a group or a fold may lack the class
        return None
    raise TreeError(t"{argument} is not a class of {target.column.name!r}", f"choose from {format_list(classes)}")


@jit_inline
def create_order_constraint(direction: int) -> Constraint:
    """Return a constraint without bounds."""
    return Constraint(direction, -np.inf, np.inf)


@jit_inline
def is_split_allowed(direction: int, left_value: float, right_value: float) -> bool:
    # Bitwise operators have no branches, so a loop over candidates is vectorized.
    return (direction == 0) | (direction * (right_value - left_value) >= 0)


@jit_inline
def clamp_value(constraint: Constraint, value: float) -> float:
    return min(max(value, constraint.lower), constraint.upper)


@jit_inline
def split_bounds(constraint: Constraint, left_value: float, right_value: float, side: int) -> tuple[float, float]:
    """Return the lower and upper bound of the left (0) or right (1) child."""
    if constraint.direction == 0:
        return constraint.lower, constraint.upper
    midpoint = (clamp_value(constraint, left_value) + clamp_value(constraint, right_value)) / 2
    is_higher_child = (constraint.direction > 0) == (side == 1)
    if is_higher_child:
        return midpoint, constraint.upper
    return constraint.lower, midpoint


@jit_inline
def constrain_node(node: SearchNode, constraint: Constraint, missing_row_count: int) -> SearchNode:
    """As `_replace` on the node's parameters, which numba lacks."""
    old = node.parameters
    parameters = SplitParameters(old.is_entropy, old.min_leaf_rows, constraint, to_int64(missing_row_count))
    return SearchNode(node.sums, node.active_statistics, node.layout, parameters)


@jit_inline
def get_direction(directions: Array, feature: int) -> int:
    return to_int64(directions[feature] if len(directions) else 0)
