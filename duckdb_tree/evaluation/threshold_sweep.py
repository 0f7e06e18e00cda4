"""The confusion counts and the cost of one class against all others, at every threshold on its probability."""

from typing import Any

import numpy as np
import pyarrow as pa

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
        self._false_positive_cost = _parse_cost("false_positive_cost", false_positive_cost)
        self._false_negative_cost = _parse_cost("false_negative_cost", false_negative_cost)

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
        costs = self._false_positive_cost * false_positives + self._false_negative_cost * false_negatives
        result = pa.record_batch([thresholds, *counts, *rates, costs], schema=THRESHOLD_SCHEMA)
        return result if len(thresholds) > 1 else result[:0]


def _divide_or_null(numerators: Array, denominators: Array) -> pa.Array:
    """A numerator is 0 wherever its denominator is."""
    with np.errstate(invalid="ignore"):
        return pa.array(numerators / denominators, from_pandas=True)


def _parse_cost(name: str, value: Any) -> float:
    try:
        if isinstance(value, bool | str) or not 0 <= (cost := float(1 if value is None else value)) <= MAX_WEIGHT:
            raise ValueError
    except PARSE_ERRORS:
        raise TreeError(t"{Argument(name)} cannot be {value}", f"pass a number from 0 to {MAX_WEIGHT:g}") from None
    return cost
