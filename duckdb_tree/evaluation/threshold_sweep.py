"""The confusion counts and the cost of one class against all others, at every threshold on its probability."""

from typing import Any

import numpy as np
import pyarrow as pa

from duckdb_tree.data.column_views import Chunk
from duckdb_tree.data.number_reader import NumberReader
from duckdb_tree.errors import Argument, TreeError
from duckdb_tree.evaluation.evaluator import ProbabilityEvaluator, find_positive_class
from duckdb_tree.evaluation.metrics import Targets
from duckdb_tree.evaluation.schemas import THRESHOLD_SCHEMA
from duckdb_tree.evaluation.score_histogram import ScoreHistogram
from duckdb_tree.evaluation.target_reader import MAX_WEIGHT
from duckdb_tree.model.model import Model
from duckdb_tree.options import PARSE_ERRORS
from duckdb_tree.runtime.jit import Array


class ThresholdSweep(ProbabilityEvaluator):
    def __init__(
        self, model: Model, label: str | None, false_positive_cost: Any, false_negative_cost: Any, weight: Any
    ) -> None:
        model.require_target()
        if model.is_regression:
            raise TreeError("a regression model has no probabilities to apply a threshold to", "use tree_evaluate")
        super().__init__(model, weight)
        if (positive_class := find_positive_class(model, label)) is None:
            if len(model.classes) > 1:
                reason = f"a threshold applies to one class, and the model has {len(model.classes):,}"
                raise TreeError(reason, t"select it with {Argument('label')}")
            positive_class = 0
        self._positive_class = positive_class
        self._scores = ScoreHistogram()
        self._false_positive_cost = _Cost("false_positive_cost", false_positive_cost)
        self._false_negative_cost = _Cost("false_negative_cost", false_negative_cost)
        self._has_cost_column = isinstance(false_positive_cost, str) or isinstance(false_negative_cost, str)
        self._score_costs = ScoreHistogram()  # with a cost column: weighted by what misclassifying each row costs

    def append_chunk(self, chunk: Chunk) -> None:
        if not self._has_cost_column:
            super().append_chunk(chunk)
            return
        predictor, targets, rows = self._prepare_chunk(chunk)
        scores = predictor.predict_values(chunk)[rows, self._positive_class].copy()
        is_positive = targets.actual == self._positive_class
        false_negative_costs = self._false_negative_cost.read_values(chunk, rows)
        false_positive_costs = self._false_positive_cost.read_values(chunk, rows)
        costs = np.where(is_positive, false_negative_costs, false_positive_costs)
        with self._lock:
            self._scores.add_batch(scores, is_positive, targets.weights)
            self._score_costs.add_batch(scores, is_positive, targets.weights * costs)

    def _add_rows(self, targets: Targets, probabilities: Array, classes: Array) -> None:
        scores = probabilities[:, self._positive_class].copy()
        self._scores.add_batch(scores, targets.actual == self._positive_class, targets.weights)

    def _create_result(self) -> pa.RecordBatch:
        thresholds, false_positives, true_positives = self._scores.compute_curve()
        negatives = false_positives[-1]
        positives = true_positives[-1]
        false_negatives = positives - true_positives
        predicted_positives = true_positives + false_positives
        counts = true_positives, false_positives, false_negatives, negatives - false_positives
        rates = (
            _divide_or_null(true_positives, predicted_positives),
            _divide_or_null(true_positives, positives),
            _divide_or_null(false_positives, negatives),
            _divide_or_null(true_positives * (positives + negatives), predicted_positives * positives),
        )
        if self._has_cost_column:
            _, incurred_costs, avoided_costs = self._score_costs.compute_curve()
            costs = incurred_costs + (avoided_costs[-1] - avoided_costs)
        else:
            false_positive_costs = self._false_positive_cost.constant * false_positives
            costs = false_positive_costs + self._false_negative_cost.constant * false_negatives
        result = pa.record_batch([thresholds, *counts, *rates, costs], schema=THRESHOLD_SCHEMA)
        return result if len(thresholds) > 1 else result[:0]


def _divide_or_null(numerators: Array, denominators: Array) -> pa.Array:
    """A numerator is 0 wherever its denominator is."""
    with np.errstate(invalid="ignore"):
        return pa.array(numerators / denominators, from_pandas=True)


class _Cost:
    """The argument of a cost parameter: a constant, or the name of a column. It is thread-safe."""

    def __init__(self, parameter_name: str, value: Any) -> None:
        self._parameter_name = parameter_name
        self._column_name = value if isinstance(value, str) else None
        self.constant = _parse_cost(parameter_name, value) if self._column_name is None else np.nan
        self._reader: NumberReader | None = None

    def read_values(self, chunk: Chunk, rows: Array | slice) -> Array | float:
        if self._column_name is None:
            return self.constant
        self._reader = self._reader or NumberReader(self._column_name, chunk.get_fields(), role=self._parameter_name)
        costs = self._reader.read_values(chunk)[rows]
        if len(invalid_costs := costs[~((costs >= 0) & (costs <= MAX_WEIGHT))]):
            text = "NULL or NaN" if np.isnan(invalid_costs[0]) else f"{invalid_costs[0]:g}"
            argument = Argument(self._parameter_name, self._column_name)
            reason = t"{argument} must be from 0 to {MAX_WEIGHT:g}, but is {text} in a row"
            raise TreeError(reason, "correct or filter out those rows")
        return costs


def _parse_cost(name: str, value: Any) -> float:
    try:
        if isinstance(value, bool) or not 0 <= (cost := float(1 if value is None else value)) <= MAX_WEIGHT:
            raise ValueError
    except PARSE_ERRORS:
        hint = f"pass a number from 0 to {MAX_WEIGHT:g}, or a column's name"
        raise TreeError(t"{Argument(name)} cannot be {value}", hint) from None
    return cost
