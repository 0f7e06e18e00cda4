"""The confusion matrix of a classifier on labeled rows."""

from typing import Any

import numpy as np
import pyarrow as pa

from duckdb_tree.data.column_views import Chunk
from duckdb_tree.errors import TreeError
from duckdb_tree.evaluation.evaluator import LeafEvaluator, apply_threshold, find_positive_class, parse_threshold
from duckdb_tree.evaluation.metrics import Targets, pad_classes
from duckdb_tree.evaluation.schemas import CONFUSION_SCHEMA
from duckdb_tree.model.model import Model
from duckdb_tree.runtime.jit import Array


class ConfusionEvaluator(LeafEvaluator):
    def __init__(self, model: Model, label: str | None, threshold: Any, weight: Any) -> None:
        model.require_target()
        if model.is_regression:
            raise TreeError("a regression model has no confusion matrix", "use tree_evaluate")
        super().__init__(model, weight)
        self._positive_class = find_positive_class(model, label)
        self._threshold = parse_threshold(model, self._positive_class, threshold)
        # Both are (actual class, predicted class), and grow for classes that the model never saw.
        self._row_counts = np.zeros((0, len(model.classes)), np.int64)
        self._weights = np.zeros((0, len(model.classes)))

    def append_chunk(self, chunk: Chunk) -> None:
        predictor, targets, rows = self._prepare_chunk(chunk)
        if self._threshold is None:
            classes = predictor.predict_classes(chunk)
        else:
            classes = apply_threshold(predictor.predict_values(chunk), self._positive_class, self._threshold)
        with self._lock:
            self._add_classes(targets, classes[rows])

    def compute_result(self) -> pa.RecordBatch:
        """Return the nonzero cells: the model's classes in their order, then the unseen ones sorted by label."""
        labels = self._target_reader.labels
        class_count = len(self._model.classes)
        row_counts = self._row_counts
        weights = self._weights
        order = sorted(range(len(row_counts)), key=lambda index: (min(index, class_count), labels[index]))
        positions, predicted = row_counts[order].nonzero()
        actual = np.array(order, np.int64)[positions]
        texts = pa.array(labels, pa.string())
        columns = [texts.take(actual), texts.take(predicted), row_counts[actual, predicted], weights[actual, predicted]]
        return pa.record_batch(columns, schema=CONFUSION_SCHEMA)

    def _add_leaves(self, targets: Targets, leaves: Array) -> None:
        classes = self._model.nodes.predicted_class[leaves]
        if self._threshold is not None:
            classes = apply_threshold(self._model.nodes.take_outputs(leaves), self._positive_class, self._threshold)
        self._add_classes(targets, classes)

    def _add_classes(self, targets: Targets, predicted: Array) -> None:
        cells = targets.actual * len(self._model.classes) + predicted
        self._row_counts = pad_classes(self._row_counts, targets)
        self._weights = pad_classes(self._weights, targets)
        np.add.at(self._row_counts.reshape(-1), cells, 1)
        np.add.at(self._weights.reshape(-1), cells, targets.weights)
