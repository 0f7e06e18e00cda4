"""Predicting chunks of rows with a ModelSet."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from duckdb_tree.data.column_views import Chunk, Field
from duckdb_tree.model.class_statistics import ClassStatistics
from duckdb_tree.model.model import Model
from duckdb_tree.model.model_set import ModelSet
from duckdb_tree.model.tree import Tree
from duckdb_tree.prediction.boosting import CompiledScores
from duckdb_tree.prediction.class_entries import ClassEntries
from duckdb_tree.prediction.group_router import NO_GROUP, GroupRouter, KeyLookup
from duckdb_tree.prediction.grouped_features import GroupedFeaturePlan
from duckdb_tree.prediction.grouped_traversal import GROUP_DTYPE, CompiledGroups, run_grouped_prediction
from duckdb_tree.prediction.predictor import Predictor
from duckdb_tree.prediction.traversal import BITMASK, TERMINAL, PredictionOutputs, PredictionScratch
from duckdb_tree.runtime.jit import Array

_MIN_BRANCHLESS_FRACTION = 0.2  # of the training weight, that must continue below a level


class GroupedPredictor(Predictor):
    """Class indices refer to the classes of all groups. A row whose group has no model gets 0."""

    compiled_groups: CompiledGroups
    bitmap_plan = None  # bitmaps require all rows of a tile to have the same trees

    def __init__(self, model_set: ModelSet, fields: list[Field]) -> None:
        self._model_set = model_set
        self._router = GroupRouter(model_set, fields)
        plan = GroupedFeaturePlan(model_set, self._router)
        super().__init__(_concatenate_splits(model_set), self._router.fields, [model_set.key_column], plan)
        self.signature = model_set
        self.nodes = model_set.all_nodes
        self.compiled_groups = _compile_groups(model_set, self._router.lookup, self.compiled_model.nodes)
        self._output_count = int(self.compiled_groups.groups["output_count"].max())
        self.compiled_model = self.compiled_model._replace(node_values=np.empty((0, self._output_count)))

    @property
    def group_models(self) -> list[Model]:
        return self._model_set.models

    @property
    def dense_node_values(self) -> Array:
        return self.compiled_groups.node_values

    def find_groups(self, chunk: Chunk) -> Array:
        return self._router.find_groups(chunk)

    def find_unmodeled_rows(self, chunk: Chunk) -> Array:
        return self.find_groups(chunk) == NO_GROUP

    def predict_leaves(self, chunk: Chunk) -> Array:
        """Return uint32 (row_count, max_tree_count) node indices, which are arbitrary after the trees of the group."""
        leaves = np.zeros((len(chunk), self._model_set.tree_counts.max()), np.uint32)
        self._run_kernel(chunk, leaves=leaves.ravel())
        return leaves

    def _predict_uncalibrated_entries(self, chunk: Chunk) -> ClassEntries:
        size = len(chunk) * self._output_count
        outputs = self._run_kernel(chunk, classes=np.empty(size, np.uint32), values=np.empty(size))
        lengths = self.compiled_groups.groups["output_count"][self.find_groups(chunk)]
        offsets = np.concatenate([[0], lengths.cumsum()]).astype(np.int32)
        return ClassEntries(offsets, outputs.classes[: offsets[-1]], outputs.values[: offsets[-1]])

    def _predict_rows(self, scratch: PredictionScratch, row_count: int, outputs: PredictionOutputs) -> None:
        row_groups = np.empty(row_count, np.int64)
        run_grouped_prediction(self.compiled_groups, self.compiled_model, scratch, row_groups, outputs)


def _concatenate_splits(model_set: ModelSet) -> Model:
    """Return the trees of all groups, for the compiler only. Their outputs are in CompiledGroups."""
    nodes = model_set.all_nodes
    return Model(
        kind=model_set.kind,
        target=model_set.target,
        classes=model_set.classes,
        features=model_set.features,
        categories=model_set.categories,
        training_info=model_set.training_info,
        session_time_zone=model_set.session_time_zone,
        nodes=replace(nodes, class_statistics=ClassStatistics.create_empty(nodes.node_count)),
        conditions=pa.nulls(nodes.node_count),
    )


def _compile_groups(model_set: ModelSet, lookup: KeyLookup, compiled_nodes: Array) -> CompiledGroups:
    tree_counts = model_set.tree_counts
    records = np.zeros(len(tree_counts) + 1, GROUP_DTYPE)
    records["first_tree"][:-1] = tree_counts.cumsum() - tree_counts
    records["tree_count"][:-1] = tree_counts
    output_classes = list[int]()
    baselines = list[float]()
    tree_outputs = []
    first_node = 0
    first_value = 0
    for run in model_set.runs:
        model = model_set.create_model(run.groups.start)
        scores = CompiledScores.from_model(model)
        classes = [model_set.class_index_by_label[label] for label in model.classes] or [0]
        value_width = run.outputs.shape[1]
        run_records = records[run.groups.start : run.groups.stop]
        run_records["first_output"] = len(output_classes)
        run_records["output_count"] = len(classes)
        run_records["value_width"] = value_width
        run_records["value_offset"] = first_value - first_node * value_width
        run_records["link"] = scores.link
        run_records["min_value"], run_records["max_value"] = scores.bounds
        output_classes += classes
        baselines += scores.baselines.tolist() or [0.0] * len(classes)
        tree_outputs.append(scores.tree_outputs)
        first_node += len(run.outputs)
        first_value += run.outputs.size
    is_boosted = model_set.kind_spec.output_class.has_score_terms
    return CompiledGroups(
        lookup=lookup,
        groups=records,
        output_classes=np.array(output_classes, np.uint32),
        baselines=np.array(baselines),
        tree_outputs=np.concatenate(tree_outputs) if is_boosted else np.zeros(tree_counts.sum(), np.uint16),
        node_values=np.concatenate([run.outputs.ravel() for run in model_set.runs]),
        is_boosted=is_boosted,
        branchless_depth=_choose_branchless_depth(model_set.all_nodes, compiled_nodes),
        padding_leaf=len(compiled_nodes) - 1,
    )


def _choose_branchless_depth(nodes: Tree, compiled_nodes: Array) -> int:
    """Count the top levels that have only comparisons and bitmasks in every tree, and that enough rows pass."""
    continuing_weights = np.bincount(nodes.depth, np.where(compiled_nodes["kind"] == TERMINAL, 0, nodes.weight))
    min_weight = _MIN_BRANCHLESS_FRACTION * nodes.weight[nodes.roots].sum()
    level_count = np.count_nonzero(continuing_weights > min_weight)
    return int(nodes.depth[compiled_nodes["kind"] > BITMASK].min(initial=level_count))
