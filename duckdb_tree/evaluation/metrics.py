"""Metrics that accumulate batch by batch. Row order affects only rounding. The accumulators are not thread-safe."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from duckdb_tree.evaluation.score_histogram import ScoreHistogram, divide_or_none
from duckdb_tree.losses.base import Loss
from duckdb_tree.losses.log_loss import MIN_PROBABILITY
from duckdb_tree.runtime.elementary import compute_log
from duckdb_tree.runtime.jit import Array, jit_inline, jit_kernel, to_uint64

_CALIBRATION_EDGES = np.linspace(0, 1, 11)  # a bin includes its upper edge, as in scikit-learn's calibration_curve
_ACTUAL, _PREDICTED, _CORRECT = range(3)  # the columns of a class's weights


class Targets(NamedTuple):
    """The rows that a metric counts. Both are contiguous (row_count,)."""

    actual: Array  # float64 values, or int64 class indices, which exceed the model's for classes that it never saw
    weights: Array  # float64, above 0


def choose_positive_class(class_counts: Sequence[int]) -> int | None:
    """Return the rarer of two classes or, in a tie, the second, which is usually true, 1 or 'yes'."""
    return int(class_counts[1] <= class_counts[0]) if len(class_counts) == 2 else None


@jit_inline
def compute_log_loss(likelihood: float) -> float:
    return -compute_log(max(likelihood, MIN_PROBABILITY))


class ClassificationMetrics:
    """`prior` is the baseline's float64 (class_count,) probabilities, if they are known."""

    def __init__(self, classes: Sequence[str], prior: Array | None, positive_class: int | None) -> None:
        self._classes = classes
        self._prior = prior
        self._positive_class = positive_class
        self._row_count = 0
        self._log_loss = 0.0
        self._squared_error = 0.0
        self._class_weights = np.zeros((len(classes), 3))
        self._calibration_sums = np.zeros(len(_CALIBRATION_EDGES) - 1)
        self._scores = ScoreHistogram()

    def add_batch(self, targets: Targets, probabilities: Array, predicted: Array) -> None:
        """Add float64 (row_count, class_count) probabilities, and uint32 (row_count,) predicted classes."""
        actual, weights = targets
        positive_class = self._positive_class
        self._class_weights = pad_classes(self._class_weights, targets)
        calibrated_class = -1 if positive_class is None else positive_class
        sums = self._calibration_sums
        log_loss, squared_error = _accumulate_rows(
            actual, weights, probabilities, predicted, calibrated_class, self._class_weights, sums
        )
        self._row_count += len(actual)
        self._log_loss += log_loss
        self._squared_error += squared_error
        if positive_class is not None:
            self._scores.add_batch(probabilities[:, positive_class].copy(), actual == positive_class, weights)

    def compute_metrics(self) -> dict[str, Any]:
        """Return the columns of METRICS_SCHEMA that apply."""
        positive_class = self._positive_class
        actual, predicted, correct = self._class_weights.T
        label = None if positive_class is None else self._classes[positive_class]
        metrics: dict[str, Any] = {"row_count": self._row_count, "label": label}
        if not self._row_count:
            return metrics
        total_weight = actual.sum()
        has_recall = actual > 0
        has_f1 = actual + predicted > 0
        metrics |= {
            "accuracy": correct.sum() / total_weight,
            "baseline_accuracy": actual.max() / total_weight,
            "balanced_accuracy": (correct[has_recall] / actual[has_recall]).mean(),
            "macro_f1": (2 * correct[has_f1] / (actual + predicted)[has_f1]).mean(),
            "log_loss": self._log_loss / total_weight,
            "loss": self._log_loss / total_weight,
            "brier_score": self._squared_error / total_weight / (2 if len(self._classes) == 2 else 1),
            "calibration_error": np.abs(self._calibration_sums).sum() / total_weight,
        }
        if self._prior is not None:
            likelihoods = np.pad(self._prior, (0, len(actual) - len(self._prior)))
            metrics["baseline_log_loss"] = actual @ -np.log(np.maximum(likelihoods, MIN_PROBABILITY)) / total_weight
            metrics["baseline_loss"] = metrics["baseline_log_loss"]
        if positive_class is not None:
            metrics["bias"] = self._calibration_sums.sum() / total_weight
            curve = self._scores.compute_curve()
            metrics["auc"] = curve.compute_auc()
            metrics["average_precision"] = curve.compute_average_precision()
            metrics["precision"] = divide_or_none(correct[positive_class], predicted[positive_class])
            metrics["recall"] = divide_or_none(correct[positive_class], actual[positive_class])
        return metrics


class RegressionMetrics:
    """`prior` is the training rows' float64 (1,) mean, and `baseline` their best constant under `loss`, if known.

    For a model with an exposure, both are rates.
    """

    def __init__(self, prior: Array | None, loss: Loss, baseline: float | None) -> None:
        self._prior = prior
        self._loss = loss
        self._baseline = baseline
        self._row_count = 0
        self._origin = 0.0
        self._baseline_squared_error = 0.0
        self._interval_sums = np.zeros(3)  # of the weight, the covered weight, and the weighted width
        self._loss_sum = self._baseline_loss_sum = self._error = 0.0
        self._weight = self._squared_error = self._absolute_error = self._mean = self._sum_of_squares = 0.0

    def add_batch(self, targets: Targets, values: Array, exposures: Array | None = None) -> None:
        """Add float64 (row_count, 1) predictions, which include the float64 (row_count,) `exposures`."""
        actual, weights = targets
        if not len(actual):
            return
        if not self._row_count:  # subtracting a value keeps the sum of squares of a constant target at exactly 0
            self._origin = float(actual[0])
        absolute_error, squared_error, batch_weight, batch_mean, sum_of_squares = _sum_errors(
            actual, weights, values, self._origin
        )
        self._add_losses(targets, values, np.ones(1) if exposures is None else exposures)
        self._absolute_error += absolute_error
        self._squared_error += squared_error
        # The pairwise variance update (Chan, Golub and LeVeque, 1979).
        delta = batch_mean - self._mean
        fraction = batch_weight / (self._weight + batch_weight)
        self._sum_of_squares += sum_of_squares + delta * delta * self._weight * fraction
        self._row_count += len(actual)
        self._weight += batch_weight
        self._mean += delta * fraction

    def add_intervals(self, targets: Targets, lower: Array, upper: Array) -> None:
        """Add the float64 (row_count,) bounds of the rows of `add_batch`."""
        actual, weights = targets
        is_covered = (lower <= actual) & (actual <= upper)
        self._interval_sums += weights.sum(), weights[is_covered].sum(), (weights * (upper - lower)).sum()

    def compute_metrics(self) -> dict[str, Any]:
        """Return the columns of METRICS_SCHEMA that apply."""
        if not self._row_count:
            return {"row_count": 0}
        metrics = {
            "row_count": self._row_count,
            "rmse": math.sqrt(self._squared_error / self._weight),
            "mae": self._absolute_error / self._weight,
            "r2": divide_or_none(self._sum_of_squares - self._squared_error, self._sum_of_squares),
            "loss": _divide_loss(self._loss_sum, self._weight),
            "bias": self._error / self._weight,
        }
        interval_weight, covered_weight, width = self._interval_sums.tolist()
        if interval_weight:
            metrics["interval_coverage"] = covered_weight / interval_weight
            metrics["interval_width"] = width / interval_weight
        if self._baseline is not None:
            metrics["baseline_loss"] = _divide_loss(self._baseline_loss_sum, self._weight)
        if self._prior is not None:
            metrics["baseline_rmse"] = math.sqrt(self._baseline_squared_error / self._weight)
        return metrics

    def _add_losses(self, targets: Targets, values: Array, exposures: Array) -> None:
        actual, weights = targets
        with np.errstate(all="ignore"):  # an infinite target or prediction gives an infinite loss
            self._error += (weights * (values[:, 0] - actual)).sum()
            self._loss_sum += (weights * self._loss.compute_metric(actual, values)).sum()
            if self._baseline is not None:
                baseline_losses = self._loss.compute_metric(actual, self._baseline * exposures[:, None])
                self._baseline_loss_sum += (weights * baseline_losses).sum()
            if self._prior is not None:
                self._baseline_squared_error += (weights * (actual - self._prior * exposures) ** 2).sum()


def _divide_loss(loss_sum: float, weight: float) -> float | None:
    """The loss is undefined if a target is outside its domain, as a negative count is."""
    return None if math.isnan(loss_sum) else loss_sum / weight


def pad_classes(sums: Array, targets: Targets) -> Array:
    """Return `sums`, padded with zeros to a row for every actual class."""
    missing_count = int(targets.actual.max(initial=0)) + 1 - len(sums)
    return np.pad(sums, ((0, missing_count), (0, 0))) if missing_count > 0 else sums


@jit_kernel
def _sum_errors(actual: Array, weights: Array, values: Array, origin: float) -> tuple[float, ...]:
    """Return the absolute and squared error, then the targets' weight, mean less `origin`, and sum of squares."""
    absolute_error = squared_error = total_weight = total = sum_of_squares = 0.0
    for row in range(len(actual)):
        error = actual[row] - values[row, 0]
        weight = weights[row]
        absolute_error += weight * abs(error)
        squared_error += weight * error * error
        total_weight += weight
        total += weight * (actual[row] - origin)
    mean = total / total_weight
    for row in range(len(actual)):
        sum_of_squares += weights[row] * (actual[row] - origin - mean) ** 2
    return absolute_error, squared_error, total_weight, mean, sum_of_squares


@jit_kernel
def _accumulate_rows(
    actual: Array,
    weights: Array,
    probabilities: Array,
    predicted: Array,
    calibrated_class: int,
    class_weights: Array,
    calibration_sums: Array,
) -> tuple[float, float]:
    """Return the sums of log loss and of squared error. A `calibrated_class` of -1 means each row's predicted class."""
    log_loss = squared_error = 0.0
    class_count = to_uint64(probabilities.shape[1])
    bin_count = len(calibration_sums)
    for row in range(len(actual)):
        label = to_uint64(actual[row])
        predicted_label = to_uint64(predicted[row])
        weight = weights[row]
        class_weights[label, _ACTUAL] += weight
        class_weights[predicted_label, _PREDICTED] += weight
        class_weights[label, _CORRECT] += weight * (label == predicted_label)
        log_loss += weight * compute_log_loss(probabilities[row, label] if label < class_count else 0.0)
        row_error = 1.0 * (label >= class_count)
        for index in range(class_count):
            error = probabilities[row, index] - (index == label)
            row_error += error * error
        squared_error += weight * row_error

        selected = to_uint64(calibrated_class) if calibrated_class >= 0 else predicted_label
        probability = probabilities[row, selected]
        bin_index = min(max(int(probability * bin_count), 1), bin_count - 1)
        bin_index -= probability <= _CALIBRATION_EDGES[bin_index]
        calibration_sums[bin_index] += weight * (probability - (selected == label))
    return log_loss, squared_error
