"""Prediction with a GroupedModel. The rows of a tile traverse together, each from the roots of its own group."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from duckdb_tree.data.column_views import Chunk, Field
from duckdb_tree.model.class_statistics import ClassStatistics
from duckdb_tree.model.grouped import GroupedModel
from duckdb_tree.prediction.boosting import RawScores, apply_inverse_link
from duckdb_tree.prediction.group_router import NO_GROUP, GroupRouter, KeyLookup, read_groups
from duckdb_tree.prediction.predictor import Predictor
from duckdb_tree.prediction.traversal import (
    BITMASK,
    TERMINAL,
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
_GROUP_DTYPE = np.dtype(
    [(name, np.int32) for name in ("first_tree", "tree_count", "first_output", "output_count", "value_width", "link")]
    + [("value_offset", np.int64), ("min_value", np.float64), ("max_value", np.float64)]
)
_MIN_BRANCHLESS_FRACTION = 0.2  # of the training weight, that must continue below a level


class CompiledGroups(NamedTuple):
    """What a CompiledModel of all groups' trees lacks. An output is one of a group's classes, or its value."""

    lookup: KeyLookup
    groups: Array  # _GROUP_DTYPE (group_count + 1,); the last, for NO_GROUP, has no trees and no outputs
    output_classes: Array  # uint32 (total_output_count,): indices into the classes of all groups
    baselines: Array  # float64 (total_output_count,): 0 unless boosted
    tree_outputs: Array  # uint16 (total_tree_count,): the output that a boosted tree adds to, and otherwise 0
    node_values: Array  # float64
    is_boosted: bool
    branchless_depth: int
    idle_leaf: int  # where a row waits while other rows' groups have further trees


class GroupedPredictor(Predictor):
    """Class indices refer to the classes of all groups. A row whose group has no model gets 0."""

    model: GroupedModel
    bitmap_plan = None  # bitmaps require all rows of a tile to have the same trees

    def __init__(self, model: GroupedModel, fields: list[Field]) -> None:
        self.router = GroupRouter(model, fields)
        splits = replace(model.nodes, class_statistics=ClassStatistics.create_empty(model.nodes.node_count))
        super().__init__(replace(model, nodes=splits), self.router.fields)
        self.compiled_groups = _compile_groups(model, self.router.lookup, self.compiled_model.nodes)
        self.model = model
        self._output_count = int(self.compiled_groups.groups["output_count"].max())
        self.compiled_model = self.compiled_model._replace(node_values=np.empty((0, self._output_count)))

    def find_unmodeled_rows(self, chunk: Chunk) -> Array:
        """Return bool (row_count,): whether the row's group has no model."""
        return self.router.find_groups(chunk) == NO_GROUP

    def predict_leaves(self, chunk: Chunk) -> Array:
        """Return uint32 (row_count, max_tree_count) node indices, which are arbitrary after the trees of the group."""
        leaves = np.zeros((len(chunk), self.model.tree_counts.max()), np.uint32)
        self._run_kernel(chunk, leaves=leaves.ravel())
        return leaves

    def predict_class_entries(self, chunk: Chunk) -> tuple[Array, Array, Array]:
        """Return int32 (row_count + 1,) offsets, and the uint32 classes and float64 probabilities that they divide.

        A row has the classes of its own group.
        """
        size = len(chunk) * self._output_count
        outputs = self._run_kernel(chunk, classes=np.empty(size, np.uint32), values=np.empty(size))
        lengths = self.compiled_groups.groups["output_count"][self.router.find_groups(chunk)]
        offsets = np.concatenate([[0], lengths.cumsum()]).astype(np.int32)
        return offsets, outputs.classes[: offsets[-1]], outputs.values[: offsets[-1]]

    def _predict_rows(self, scratch: PredictionScratch, row_count: int, outputs: PredictionOutputs) -> None:
        _run_prediction(self.compiled_groups, self.compiled_model, scratch, np.empty(row_count, np.int64), outputs)


def _compile_groups(model: GroupedModel, lookup: KeyLookup, nodes: Array) -> CompiledGroups:
    records = []
    output_classes = list[int]()
    baselines = list[float]()
    tree_outputs = []
    first_node = first_value = 0
    for groups, values in model.runs:
        group = model.create_model(groups.start)
        scores = RawScores.from_model(group)
        width = values.shape[1]
        classes = [model.class_index_by_label[label] for label in group.classes] or [0]
        records.append(
            (
                0,
                0,
                len(output_classes),
                len(classes),
                width,
                scores.link,
                first_value - first_node * width,
                *scores.bounds,
            )
        )
        output_classes += classes
        baselines += scores.baselines.tolist() or [0.0] * len(classes)
        tree_outputs.append(scores.tree_outputs)
        first_node += len(values)
        first_value += values.size
    group_records = np.array(records, _GROUP_DTYPE).repeat([len(run.groups) for run in model.runs])
    group_records["first_tree"] = model.tree_counts.cumsum() - model.tree_counts
    group_records["tree_count"], is_boosted = model.tree_counts, model.kind == "boosted"

    depth = model.nodes.depth
    weight = model.nodes.weight
    continuing_weights = np.bincount(depth, weight * (nodes["kind"] != TERMINAL))
    branchless_depth = np.count_nonzero(continuing_weights > _MIN_BRANCHLESS_FRACTION * weight[model.nodes.roots].sum())
    return CompiledGroups(
        lookup=lookup,
        groups=np.append(group_records, np.zeros(1, _GROUP_DTYPE)),
        output_classes=np.array(output_classes, np.uint32),
        baselines=np.array(baselines),
        tree_outputs=np.concatenate(tree_outputs) if is_boosted else np.zeros(model.tree_count, np.uint16),
        node_values=np.concatenate([run.outputs.ravel() for run in model.runs]),
        is_boosted=is_boosted,
        branchless_depth=int(depth[nodes["kind"] > BITMASK].min(initial=branchless_depth)),
        idle_leaf=len(nodes) - 1,
    )


@jit_kernel
def _run_prediction(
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
                row_nodes[row] = model.roots[group.first_tree + tree] if tree < group.tree_count else groups.idle_leaf
            for step in range(tree * groups.branchless_depth, (tree + 1) * groups.branchless_depth):
                descend_level(model.nodes, scratch, start, len(row_nodes), step, has_missing, has_categories)
            traverse_tree(model.nodes, model.left_categories, model.multiway_splits, scratch, row_nodes)
            for row in range(len(row_nodes) if len(out.leaves) else 0):
                out.leaves[(start + row) * leaves_per_row + tree] = row_nodes[row]
            for row in range(len(row_nodes) if needs_sums else 0):
                _add_leaf_values(groups, groups.groups[tile_groups[row]], tree, row_nodes[row], scratch.sums[row])

        for row in range(0 if len(out.leaves) else len(row_nodes)):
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
    if groups.is_boosted:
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
