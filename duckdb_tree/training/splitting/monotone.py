"""Monotone constraints. A split on a constrained feature separates its two subtrees' values at its children's midpoint.

The search rejects a split whose children's means break the order or the bounds, and clamps nothing. So every node
keeps the mean of its rows, and every subtree that pruning leaves is monotone. So is a smoothed tree, since below a
split it mixes only means from the same side.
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
_RELATIVE_MARGIN = 2.0**-42  # about 1,000 rounding errors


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


def compute_margin(target: Target) -> float:
    """Return a distance from the bounds, in quantized units, that covers the errors of quantization and smoothing."""
    if target.classes:
        return _RELATIVE_MARGIN
    return 1 + _RELATIVE_MARGIN * (abs(target.offset) + target.value_range) / target.scale


@jit_inline
def is_split_allowed(constraint: Constraint, left_value: float, right_value: float, margin: float = 0.0) -> bool:
    """With a `margin`, each value must be at least that far from its own bounds, those of `split_bounds` included."""
    # Bitwise operators have no branches, so a loop over candidates is vectorized.
    is_ordered = (constraint.direction == 0) | (constraint.direction * (right_value - left_value) >= 2 * margin)
    is_above_lower = min(left_value, right_value) >= constraint.lower + margin
    is_below_upper = max(left_value, right_value) <= constraint.upper - margin
    return is_ordered & is_above_lower & is_below_upper


@jit_inline
def split_bounds(constraint: Constraint, left_value: float, right_value: float, side: int) -> tuple[float, float]:
    """Return the lower and upper bound of the left (0) or right (1) child."""
    if constraint.direction == 0:
        return constraint.lower, constraint.upper
    midpoint = (left_value + right_value) / 2
    is_higher_child = (constraint.direction > 0) == (side == 1)
    if is_higher_child:
        return midpoint, constraint.upper
    return constraint.lower, midpoint


@jit_inline
def constrain_node(node: SearchNode, constraint: Constraint, missing_row_count: int) -> SearchNode:
    """As `_replace` on the node's parameters, which numba lacks."""
    old = node.parameters
    parameters = SplitParameters(old.is_entropy, old.min_leaf_rows, old.margin, constraint, to_int64(missing_row_count))
    return SearchNode(node.sums, node.active_statistics, node.layout, parameters)


@jit_inline
def get_direction(directions: Array, feature: int) -> int:
    return to_int64(directions[feature] if len(directions) else 0)
