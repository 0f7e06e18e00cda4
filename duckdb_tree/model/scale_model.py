"""Scale trees as a boosted `Model`, which prediction and export treat as any other. It predicts a row's scale."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from duckdb_tree.data.column_types import Column
from duckdb_tree.model.boosting import create_boosted_tree
from duckdb_tree.model.calibration import ScaleSplit, ScaleTree
from duckdb_tree.model.model import Model
from duckdb_tree.model.model_set import GroupRun, ModelSet
from duckdb_tree.model.raw_scores import RawScores
from duckdb_tree.model.signature import ModelSignature
from duckdb_tree.model.tree import CATEGORICAL, IS_MISSING, LEAF, THRESHOLD, Tree

PREDICTION_COLUMN = Column("__tree_prediction", "DOUBLE")  # an input of the scale model
_CONSTANT_TREE = ScaleTree([], [0.0])
_OUTPUT = RawScores(link="log", baseline=(0.0,))


def create_scale_model(model: Model) -> Model:
    return _create_model(model, _list_trees(model))


def create_scale_model_set(model_set: ModelSet) -> ModelSet:
    """A group without calibration has the scale 1."""
    tree_lists = list(map(_list_trees, model_set.models))
    joined = _create_model(model_set, [tree for trees in tree_lists for tree in trees])
    # Prediction reads the trees from `all_nodes`, and only the output from a group's model.
    return replace(
        model_set,
        **{name: getattr(joined, name) for name in ("kind", "features", "categories", "training_info")},
        create_model=lambda group: joined,
        all_nodes=joined.nodes,
        tree_counts=np.array(list(map(len, tree_lists))),
        runs=[GroupRun(range(len(tree_lists)), joined.nodes.outputs)],
    )


def _list_trees(model: Model) -> list[ScaleTree]:
    return (model.interval_calibration and model.interval_calibration.scale_trees) or [_CONSTANT_TREE]


def _create_model(signature: ModelSignature, trees: Sequence[ScaleTree]) -> Model:
    features = [*signature.features, PREDICTION_COLUMN]
    builder = _NodeBuilder(features)
    for tree in trees:
        builder.append_tree(tree)
    nodes = builder.create_nodes()
    return Model(
        kind="boosted",
        target=signature.target,
        classes=[],
        features=features,
        categories=list(map(list, builder.category_indices)),
        training_info={"options": {}},
        session_time_zone=signature.session_time_zone,
        nodes=nodes,
        conditions=pa.nulls(nodes.node_count),
        output=_OUTPUT,
    )


class _NodeBuilder:
    """Expands oblivious trees to complete binary trees, in breadth-first order."""

    def __init__(self, features: list[Column]) -> None:
        self._feature_indices: dict[str | None, int] = {column.name: index for index, column in enumerate(features)}
        self._feature_indices[None] = self._feature_indices[PREDICTION_COLUMN.name]
        self.category_indices: list[dict[str, int]] = [{} for _ in features]
        self._levels: list[tuple[int, int, int, float]] = []  # the depth, split kind, feature and threshold
        self._level_categories: list[list[int] | None] = []
        self._leaf_values: list[float] = []

    def append_tree(self, tree: ScaleTree) -> None:
        for depth, split in enumerate(tree.splits):
            self._append_split(depth, split)
        self._levels.append((len(tree.splits), LEAF, -1, np.nan))
        self._level_categories.append(None)
        self._leaf_values += tree.values

    def create_nodes(self) -> Tree:
        depths, split_kinds, features, thresholds = map(np.array, zip(*self._levels, strict=True))
        sizes = 2**depths
        starts = sizes.cumsum() - sizes
        level = np.arange(len(sizes)).repeat(sizes)
        position = np.arange(len(level)) - starts[level]
        is_child = depths[level] > 0
        is_left = position % 2 == 0
        is_leaf = split_kinds[level] == LEAF
        value = np.zeros(len(level))
        value[is_leaf] = self._leaf_values
        parent_level = np.maximum(level - 1, 0)
        category_lists = pa.array(self._level_categories, pa.list_(pa.int32()))
        return create_boosted_tree(
            value=value,
            weight=np.ones(len(level)),
            parent=np.where(is_child, starts[parent_level] + position // 2, -1).astype(np.int32),
            depth=depths[level].astype(np.int32),
            split_kind=split_kinds[level].astype(np.int8),
            feature=features[level].astype(np.int32),
            threshold=thresholds[level],
            saw_missing=~is_leaf,
            takes_missing=is_child & (is_left == (split_kinds[parent_level] == THRESHOLD)),
            categories=category_lists.take(pa.array(parent_level, mask=~(is_child & is_left))),
        )

    def _append_split(self, depth: int, split: ScaleSplit) -> None:
        feature = self._feature_indices[split.feature]
        categories = None
        if split.categories is not None:
            indices = self.category_indices[feature]
            categories = sorted({indices.setdefault(text, len(indices)) for text in split.categories})
            self._levels.append((depth, CATEGORICAL, feature, np.nan))
        elif split.threshold is None:
            self._levels.append((depth, IS_MISSING, feature, np.nan))
        else:
            self._levels.append((depth, THRESHOLD, feature, split.threshold))
        self._level_categories.append(categories)
