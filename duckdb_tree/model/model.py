"""The in-memory model. Learners and the node-table reader produce it, and everything else consumes it."""

import functools
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from duckdb_tree.data.column_types import Column
from duckdb_tree.errors import TreeError
from duckdb_tree.losses.base import Loss
from duckdb_tree.model.calibration import (
    CALIBRATION_KEY,
    IntervalCalibration,
    ProbabilityCalibration,
    reject_invalid_calibration,
)
from duckdb_tree.model.float32 import find_rounding_range
from duckdb_tree.model.naive_bayes import NaiveBayesLeaves
from duckdb_tree.model.output import LEAF_MEAN, NaiveBayes, Output
from duckdb_tree.model.signature import ModelSignature
from duckdb_tree.model.tree import Tree
from duckdb_tree.runtime.arrays import get_list_lengths, to_numpy
from duckdb_tree.runtime.jit import Array

ZERO_TOLERANCE = float(np.float32(1e-35))  # LightGBM reads a value of at most this magnitude as 0


@dataclass(frozen=True, kw_only=True)
class Model(ModelSignature):
    nodes: Tree  # every tree of the model
    conditions: pa.Array  # string or dictionary<string> (node_count,): each branch as SQL, for display only
    output: Output = LEAF_MEAN
    # The further node-table columns, each (node_count,), from which a stream tree resumes learning.
    learner_state: dict[str, pa.Array] = field(default_factory=dict)
    # The ids that a stored node table had. Without them, trees and each tree's nodes are numbered from 0.
    stored_tree_ids: Array | None = None
    stored_node_ids: Array | None = None

    @property
    def tree_count(self) -> int:
        return len(self.nodes.roots)

    @property
    def naive_bayes(self) -> NaiveBayesLeaves | None:
        return self.output.leaves if isinstance(self.output, NaiveBayes) else None

    @functools.cached_property
    def loss(self) -> Loss:
        """What training minimized."""
        return self.output.create_loss(self)

    @functools.cached_property
    def interval_calibration(self) -> IntervalCalibration | None:
        if not self.is_regression or CALIBRATION_KEY not in self.training_info:
            return None
        with reject_invalid_calibration():
            return IntervalCalibration.parse_info(self.training_info[CALIBRATION_KEY], self.features)

    @functools.cached_property
    def probability_calibration(self) -> ProbabilityCalibration | None:
        if not self.has_calibrated_probabilities:
            return None
        with reject_invalid_calibration():
            return ProbabilityCalibration.parse_info(self.training_info[CALIBRATION_KEY], len(self.classes))

    @property
    def scale_columns(self) -> list[Column]:
        names = self.interval_calibration.feature_names if self.interval_calibration else set()
        return [column for column in self.features if column.name in names]

    def require_intervals(self) -> IntervalCalibration:
        self.require_target()
        self.require_regression()
        if not self.interval_calibration:
            reason = "the model has no calibration, which only forests and validated boosted trees get from training"
            raise TreeError(reason, "pass it to tree_calibrate, with rows that it was not trained on")
        return self.interval_calibration

    def remove_calibration(self) -> Model:
        info = {key: value for key, value in self.training_info.items() if key != CALIBRATION_KEY}
        return replace(self, training_info=info)

    @property
    def is_imported(self) -> bool:
        """As in the library that trained it, a FLOAT then stands only for its exact value."""
        return "imported_from" in self.training_info

    @property
    def missing_ranges(self) -> dict[int, tuple[float, float]]:
        """By feature index, the closed range of numbers that an imported model treats as missing."""
        if "missing_value" in self.training_info:
            bounds = find_rounding_range(self.training_info["missing_value"])
            return {index: bounds for index, column in enumerate(self.features) if not column.is_categorical}
        names = set(self.training_info.get("zero_as_missing", ()))
        if not names:
            return {}
        bounds = -ZERO_TOLERANCE, ZERO_TOLERANCE
        return {index: bounds for index, column in enumerate(self.features) if column.name in names}

    @property
    def has_row_counts(self) -> bool:
        """False for a model from XGBoost, whose `row_count` is 0 throughout."""
        return bool(self.nodes.row_count[0])

    @property
    def node_sizes(self) -> Array:
        """(node_count,): each node's row count or, if the model has none, its weight."""
        return self.nodes.row_count if self.has_row_counts else self.nodes.weight

    @functools.cached_property
    def tree_scores(self) -> Array:
        """int64 (tree_count,): the index of the score that each tree adds to."""
        return self.output.find_tree_scores(self.nodes)

    def count_training_classes(self) -> Array:
        """Return (class_count,) numbers in proportion to the training rows of each class."""
        if "class_counts" in self.training_info:
            return np.array(self.training_info["class_counts"])
        return self.output.estimate_class_counts(self)

    def compute_prior(self) -> Array | None:
        """Return the float64 class frequencies, or the mean, of the training rows. An imported model has none."""
        if "prior" in self.training_info:
            return np.array(self.training_info["prior"], np.float64)
        return self.output.estimate_prior(self)

    @functools.cached_property
    def tree_ids(self) -> Array:
        """int32 (tree_count,): each tree's `tree_id` in the node table."""
        return np.arange(self.tree_count, dtype=np.int32) if self.stored_tree_ids is None else self.stored_tree_ids

    @functools.cached_property
    def node_ids(self) -> Array:
        """int32 (node_count,): each node's `node_id` in the node table."""
        if self.stored_node_ids is not None:
            return self.stored_node_ids
        return (
            np.arange(self.nodes.node_count, dtype=np.int32) - self.nodes.roots.astype(np.int32)[self.nodes.tree_index]
        )

    @functools.cached_property
    def used_features(self) -> Array:
        """int64: the indices of the features that a split or a naive Bayes leaf reads, ascending."""
        is_used = np.bincount(self.nodes.feature + 1, minlength=len(self.features) + 1)[1:] > 0
        if self.naive_bayes:
            is_used[self.naive_bayes.feature] = True
        return is_used.nonzero()[0]

    def get_categories(self, node: int) -> list[str]:
        """Return the categories in the `categories` column of a child of a CATEGORICAL split.

        For the last child, those are its siblings' categories, which it does not receive.
        """
        parent = self.nodes.parent.item(node)
        start, stop = (
            (self.nodes.first_child.item(parent), node) if self.nodes.is_last_child[node] else (node, node + 1)
        )
        texts = self.categories[self.nodes.feature.item(parent)]
        return [texts[index] for index in self.nodes.categories[start:stop].flatten().to_pylist()]

    def take_category_texts(self, children: Array, use_siblings: Array) -> pa.ListArray:
        """As `Tree.take_category_lists`, with the categories as list<string>."""
        lists = self.nodes.take_category_lists(children, use_siblings)
        all_texts, feature_offsets = self._concatenated_categories
        list_offsets = feature_offsets[self.nodes.feature[self.nodes.parent[children]]]
        texts = all_texts.take(to_numpy(lists.values) + list_offsets.repeat(get_list_lengths(lists)))
        return pa.ListArray.from_arrays(lists.offsets, texts)

    @functools.cached_property
    def _concatenated_categories(self) -> tuple[pa.StringArray, Array]:
        texts = pa.array(self.categories, pa.list_(pa.string()))
        return texts.values, to_numpy(texts.offsets)
