"""The metrics of a model on labeled rows."""

from functools import partial
from typing import Any

import pyarrow as pa

from duckdb_tree.data.column_views import Chunk
from duckdb_tree.evaluation.evaluator import (
    LeafEvaluator,
    ProbabilityEvaluator,
    apply_threshold,
    find_positive_class,
    parse_threshold,
)
from duckdb_tree.evaluation.metrics import ClassificationMetrics, RegressionMetrics, Targets
from duckdb_tree.evaluation.schemas import EVALUATION_SCHEMA
from duckdb_tree.evaluation.segments import SegmentedEvaluator
from duckdb_tree.model.model import Model
from duckdb_tree.prediction.intervals import IntervalPredictor
from duckdb_tree.runtime.jit import Array


def create_metrics_evaluator(
    model: Model, label: str | None, threshold: Any, weight: Any, segment_by: str | None = None
) -> LeafEvaluator | SegmentedEvaluator:
    create_evaluator = partial(_create_evaluator, model, label, threshold, weight)
    return create_evaluator() if segment_by is None else SegmentedEvaluator(create_evaluator, segment_by)


def _create_evaluator(model: Model, label: str | None, threshold: Any, weight: Any) -> LeafEvaluator:
    positive_class = find_positive_class(model, label)
    threshold = parse_threshold(model, positive_class, threshold)
    if model.is_regression:
        return _RegressionEvaluator(model, weight)
    return _ClassificationEvaluator(model, positive_class, threshold, weight)


class _ClassificationEvaluator(ProbabilityEvaluator):
    def __init__(self, model: Model, positive_class: int | None, threshold: float | None, weight: Any) -> None:
        super().__init__(model, weight)
        self._positive_class = positive_class
        self._threshold = threshold
        self._metrics = ClassificationMetrics(model.classes, model.compute_prior(), positive_class)

    def _add_rows(self, targets: Targets, probabilities: Array, classes: Array) -> None:
        if self._threshold is not None:
            classes = apply_threshold(probabilities, self._positive_class, self._threshold)
        self._metrics.add_batch(targets, probabilities, classes)

    def _create_result(self) -> pa.RecordBatch:
        metrics = self._metrics.compute_metrics() | {"row_count": self._row_count}
        return pa.RecordBatch.from_pylist([metrics], EVALUATION_SCHEMA)


class _RegressionEvaluator(LeafEvaluator):
    def __init__(self, model: Model, weight: Any) -> None:
        super().__init__(model, weight)
        self._interval_predictor: IntervalPredictor | None = None
        self._is_bound = False
        self._metrics = RegressionMetrics(
            model.compute_prior(), model.loss, model.output.compute_baseline_prediction(model)
        )

    def append_chunk(self, chunk: Chunk) -> None:
        predictor, targets, rows = self._prepare_chunk(chunk)
        values = predictor.predict_values(chunk)
        exposures = predictor.read_exposures(chunk)
        if interval_predictor := self._get_interval_predictor(chunk):
            lower, upper = interval_predictor.compute_intervals(chunk, values[:, 0])
            with self._lock:
                self._metrics.add_intervals(targets, lower[rows], upper[rows])
        with self._lock:
            self._metrics.add_batch(targets, values[rows], None if exposures is None else exposures[rows])

    def compute_result(self) -> pa.RecordBatch:
        return pa.RecordBatch.from_pylist([self._metrics.compute_metrics()], EVALUATION_SCHEMA)

    def _add_leaves(self, targets: Targets, leaves: Array) -> None:
        self._metrics.add_batch(targets, self._model.nodes.take_outputs(leaves))

    def _get_interval_predictor(self, chunk: Chunk) -> IntervalPredictor | None:
        with self._reader_lock:
            if not self._is_bound:
                self._interval_predictor = IntervalPredictor.for_evaluation(self._model, chunk.get_fields())
                self._is_bound = True
        return self._interval_predictor
