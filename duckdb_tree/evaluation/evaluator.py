"""The base of the reports on labeled rows. Chunks may be appended from several threads at once."""

import contextlib
import math
import threading
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import pyarrow as pa

from duckdb_tree.data.column_views import Chunk
from duckdb_tree.errors import TreeError
from duckdb_tree.evaluation.metrics import Targets, choose_positive_class
from duckdb_tree.evaluation.target_reader import TargetReader
from duckdb_tree.model.arguments import find_requested_class
from duckdb_tree.model.model import Model
from duckdb_tree.model.output import LEAF_MEAN
from duckdb_tree.prediction.predictor import Predictor
from duckdb_tree.runtime.jit import Array, jit_holding_gil

_MAX_LEAF_WEIGHT_COUNT = 1 << 20  # nodes times classes
_MAX_BATCH_ROWS = 2048  # each has a probability for every class


class Evaluator(ABC):
    """The base of the reports on a model and a source. Their arguments are the user's, and are validated here."""

    def __init__(self, model: Model, weight: Any) -> None:
        self._model = model
        self._target_reader = TargetReader(model, weight)
        self._predictor: Predictor | None = None
        self._reader_lock = threading.Lock()
        self._lock = threading.Lock()  # for the subclass's sums

    @abstractmethod
    def append_chunk(self, chunk: Chunk) -> None: ...

    @abstractmethod
    def compute_result(self) -> pa.RecordBatch: ...

    def share_predictor(self, owner: Evaluator, chunk: Chunk) -> None:
        """Use the predictor of another evaluator of the same model and source, which saves compiling the model."""
        self._predictor = owner._predictor = owner._predictor or Predictor(self._model, chunk.get_fields())

    def _prepare_chunk(self, chunk: Chunk) -> tuple[Predictor, Targets, Array | slice]:
        """Return a predictor for the chunk, the targets of the rows that count, and an index that selects them."""
        with self._reader_lock:
            self._predictor = self._predictor or Predictor(self._model, chunk.get_fields())
            return self._predictor, *self._target_reader.read_targets(chunk)


class LeafEvaluator(Evaluator):
    """For a single tree, its result depends only on the rows' targets and leaves, which another object may find."""

    def append_leaves(self, targets: Targets, labels: list[str], leaves: Array) -> None:
        """`targets` indexes `labels` instead of the model's classes. `leaves` is uint32 (row_count,)."""
        self._add_leaves(self._target_reader.convert_targets(targets, labels), leaves)

    @abstractmethod
    def _add_leaves(self, targets: Targets, leaves: Array) -> None: ...


class ProbabilityEvaluator(LeafEvaluator):
    """Passes a classifier's predictions to `_add_rows`, where rows that are alike may have been merged into one.

    A single tree predicts as fast as a metric is updated, so its rows are first summed by leaf and actual class.
    """

    def __init__(self, model: Model, weight: Any) -> None:
        super().__init__(model, weight)
        self._row_count = 0
        shape = (len(model.classes), model.nodes.node_count) if _can_sum_by_leaf(model) else (0, 0)
        self._leaf_weights = np.zeros(shape)

    @abstractmethod
    def _add_rows(self, targets: Targets, probabilities: Array, classes: Array) -> None:
        """Add float64 (row_count, class_count) probabilities, and uint32 (row_count,) most probable classes."""

    @abstractmethod
    def _create_result(self) -> pa.RecordBatch: ...

    def append_chunk(self, chunk: Chunk) -> None:
        predictor, targets, rows = self._prepare_chunk(chunk)
        if self._leaf_weights.size:
            leaves = predictor.predict_leaves(chunk)[rows, 0]
            with self._lock:
                self._add_leaves(targets, leaves)
        else:
            classes, probabilities = predictor.predict_classes_and_values(chunk)
            with self._lock:
                self._add_rows(targets, probabilities[rows], classes[rows])
                self._row_count += len(targets.actual)

    def compute_result(self) -> pa.RecordBatch:
        self._target_reader.check_label_overlap()
        cells = self._leaf_weights.ravel().nonzero()[0]
        for start in range(0, len(cells), _MAX_BATCH_ROWS):
            actual, leaves = np.divmod(batch := cells[start : start + _MAX_BATCH_ROWS], self._model.nodes.node_count)
            self._add_leaf_rows(Targets(actual, self._leaf_weights.take(batch)), leaves)
        return self._create_result()

    def _add_leaves(self, targets: Targets, leaves: Array) -> None:
        if len(self._target_reader.labels) <= len(self._leaf_weights):  # false after a class that the model never saw
            _add_leaf_weights(*targets, leaves, self._leaf_weights)
        else:
            self._add_leaf_rows(targets, leaves)
        self._row_count += len(leaves)

    def _add_leaf_rows(self, targets: Targets, leaves: Array) -> None:
        nodes = self._model.nodes
        self._add_rows(targets, nodes.take_outputs(leaves), nodes.predicted_class[leaves].astype(np.uint32))


def _can_sum_by_leaf(model: Model) -> bool:
    is_plain_tree = model.tree_count == 1 and model.output == LEAF_MEAN
    is_small = len(model.classes) * model.nodes.node_count <= _MAX_LEAF_WEIGHT_COUNT
    return is_plain_tree and is_small and not model.has_calibrated_probabilities


def find_positive_class(model: Model, label: str | None) -> int | None:
    """Return the class index of `label` or, by default, of the rarer of two classes."""
    if label is None and (trained_label := model.training_info["options"].get("label")):
        with contextlib.suppress(TreeError):  # a group may lack the class
            return model.find_class_index(trained_label)
    if label is None:
        return choose_positive_class(model.count_training_classes().tolist())
    return find_requested_class(model, label)


def apply_threshold(probabilities: Array, positive_class: int | None, threshold: float) -> Array:
    """Return uint32 classes: the positive one if its probability reaches `threshold`, else the most probable other."""
    scores = probabilities.copy()
    scores[:, positive_class] = np.where(scores[:, positive_class] >= threshold, np.inf, -np.inf)
    return scores.argmax(axis=1).astype(np.uint32)


def parse_threshold(model: Model, positive_class: int | None, threshold: Any) -> float | None:
    if threshold is None:
        return None
    if model.is_regression:
        raise TreeError("threshold does not apply to a regression model, which has no probabilities", "omit threshold")
    if positive_class is None:
        reason = f"threshold applies to one class, and the model has {len(model.classes):,}"
        raise TreeError(reason, "select it with label")
    with contextlib.suppress(TypeError, ValueError):
        if 0 <= float(threshold) <= 1 or float(threshold) == math.inf:  # the first row of tree_sweep_thresholds
            return float(threshold)
    raise TreeError(f"threshold cannot be {threshold}", "pass a probability from 0 to 1")


@jit_holding_gil
def _add_leaf_weights(actual: Array, weights: Array, leaves: Array, sums: Array) -> None:
    for row in range(len(actual)):
        sums[actual[row], leaves[row]] += weights[row]
