"""The prediction kernel for a ModelSet. The rows of a tile traverse together, each from its own group's roots."""

from typing import NamedTuple

import numpy as np

from duckdb_tree.prediction.boosting import apply_inverse_link
from duckdb_tree.prediction.group_router import KeyLookup, read_groups
from duckdb_tree.prediction.traversal import (
    CompiledModel,
    PredictionOutputs,
    PredictionScratch,
    descend_level,
    find_argmax,
    read_inputs,
    traverse_tree,
)
from duckdb_tree.runtime.jit import Array, Record, jit_inline, jit_internal, jit_kernel

# A group's ranges in the arrays of CompiledGroups. The values of node i start at `value_offset + i * value_width`.
GROUP_DTYPE = np.dtype(
    [(name, np.int32) for name in ("first_tree", "tree_count", "first_output", "output_count", "value_width", "link")]
    + [("value_offset", np.int64), ("min_value", np.float64), ("max_value", np.float64)]
)


class CompiledGroups(NamedTuple):
    """What a CompiledModel of all groups' trees lacks. An output is one of a group's classes, or its value."""

    lookup: KeyLookup
    groups: Array  # GROUP_DTYPE (group_count + 1,); the last, for NO_GROUP, has no trees and no outputs
    output_classes: Array  # uint32 (total_output_count,): indices into the classes of all groups
    baselines: Array  # float64 (total_output_count,): 0 unless boosted
    tree_outputs: Array  # uint16 (total_tree_count,): the output that a boosted tree adds to, and otherwise 0
    node_values: Array  # float64
    is_boosted: bool
    branchless_depth: int
    padding_leaf: int  # a leaf that stands in for the trees that a row's group lacks, where other groups have more


@jit_kernel
def run_grouped_prediction(
    groups: CompiledGroups, model: CompiledModel, scratch: PredictionScratch, row_groups: Array, out: PredictionOutputs
) -> None:
    predict_grouped_rows(groups, model, scratch, row_groups, out)


@jit_internal
def predict_grouped_rows(
    groups: CompiledGroups, model: CompiledModel, scratch: PredictionScratch, row_groups: Array, out: PredictionOutputs
) -> int:
    """As `predict_rows`, with the same arithmetic. It also fills int64 (row_count,) `row_groups`.

    If `out` has both `classes` and `values`, they get an entry for each class of each row's group. Return the number of
    entries. `leaves` excludes the other outputs.
    """
    entry_count = 0
    tile_size = len(scratch.row_nodes)
    leaves_per_row = len(out.leaves) // max(len(row_groups), 1)
    for start in range(0, len(row_groups), tile_size):
        tile_groups = row_groups[start : start + tile_size]
        row_nodes = scratch.row_nodes[: len(tile_groups)]
        feature_views = scratch.column_views[:-1]
        read_groups(scratch.column_views, start, groups.lookup, scratch.inputs[-1, : len(row_nodes)], tile_groups)
        has_missing, has_categories = read_inputs(model, feature_views, start, len(row_nodes), scratch.inputs)
        max_tree_count = 0
        for group_index in tile_groups:
            max_tree_count = max(max_tree_count, groups.groups[group_index].tree_count)
        needs_sums = len(out.values) > 0 or (len(out.classes) > 0 and (groups.is_boosted or max_tree_count > 1))

        for tree in range(max_tree_count):
            for row in range(len(row_nodes)):
                group = groups.groups[tile_groups[row]]
                row_nodes[row] = (
                    model.roots[group.first_tree + tree] if tree < group.tree_count else groups.padding_leaf
                )
            for step in range(tree * groups.branchless_depth, (tree + 1) * groups.branchless_depth):
                descend_level(model.nodes, scratch, start, len(row_nodes), step, has_missing, has_categories)
            traverse_tree(model.nodes, model.left_categories, model.multiway_splits, scratch, row_nodes)
            if len(out.leaves):
                for row in range(len(row_nodes)):
                    out.leaves[(start + row) * leaves_per_row + tree] = row_nodes[row]
            if needs_sums:
                for row in range(len(row_nodes)):
                    _add_leaf_values(groups, groups.groups[tile_groups[row]], tree, row_nodes[row], scratch.sums[row])

        if len(out.leaves):
            continue
        for row in range(len(row_nodes)):
            group = groups.groups[tile_groups[row]]
            if len(out.values):
                sums = scratch.sums[row : row + 1, : group.output_count]
                entry_count = _write_values(groups, group, sums, start + row, entry_count, out)
            elif needs_sums and group.tree_count:
                best_output = find_argmax(scratch.sums[row, : group.output_count])
                out.classes[start + row] = groups.output_classes[group.first_output + best_output]
            else:
                out.classes[start + row] = model.node_classes[row_nodes[row]] if group.tree_count else 0
    return entry_count


@jit_inline
def _add_leaf_values(groups: CompiledGroups, group: Record, tree: int, leaf: int, sums: Array) -> None:
    if tree == 0:
        for output in range(group.output_count):
            sums[output] = groups.baselines[group.first_output + output]
    if tree < group.tree_count:
        first_output = groups.tree_outputs[group.first_tree + tree]
        first_value = group.value_offset
        for index in range(group.value_width):
            sums[first_output + index] += groups.node_values[first_value + leaf * group.value_width + index]


@jit_inline
def _write_values(
    groups: CompiledGroups, group: Record, sums: Array, row: int, entry_count: int, out: PredictionOutputs
) -> int:
    """`sums` is float64 (1, output_count). Return the new `entry_count`."""
    if groups.is_boosted and group.output_count:  # NO_GROUP has no outputs
        apply_inverse_link(group.link, (group.min_value, group.max_value), sums)
    if not len(out.classes):
        out.values[row] = 0.0  # also the probability of a class that the group lacks
    for output in range(group.output_count):
        value = sums[0, output] / (1 if groups.is_boosted else group.tree_count)
        class_index = groups.output_classes[group.first_output + output]
        if len(out.classes):
            out.classes[entry_count] = class_index
            out.values[entry_count] = value
            entry_count += 1
        elif not len(out.requested_classes) or out.requested_classes[row] == class_index:
            out.values[row] = value
    return entry_count
