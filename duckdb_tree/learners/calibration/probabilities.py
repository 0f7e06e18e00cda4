"""Calibration of probabilities: a multinomial logistic regression on each class's log probability.

For two classes this is beta calibration (Kull, Silva Filho and Flach, 2017), which keeps the order of the rows.
"""

import numpy as np

from duckdb_tree.model.calibration import MIN_PROBABILITY, ProbabilityCalibration
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.jit import Array

# The precisions of normal priors, which keep the parameters near those of no change if the rows are few or separable.
_EXPONENT_PRECISION = 2.0
_OFFSET_PRECISION = 0.25
_MIN_EXPONENT = 0.01
_MAX_ITERATIONS = 100
_MIN_STEP = 1e-6
_TOLERANCE = 1e-9  # of the log-likelihood of a row
_DECIMALS = 5


def calibrate_probabilities(
    probabilities: Array, labels: Array, weights: Array, context: ExecutionContext
) -> ProbabilityCalibration:
    """`probabilities` is float64 (row_count, class_count), and `labels` has int64 class indices."""
    problem = _Problem(probabilities, labels, weights)
    parameters = problem.prior_means
    loss = problem.compute_loss(parameters)
    for _ in range(_MAX_ITERATIONS):
        context.raise_if_cancelled()
        direction = problem.find_newton_direction(parameters)
        step = 1.0
        while step > _MIN_STEP:
            candidate = np.maximum(parameters + step * direction, problem.minima)
            gain = loss - problem.compute_loss(candidate)
            if gain > 0:
                parameters = candidate
                loss -= gain
                break
            step /= 2
        if gain < _TOLERANCE * len(labels):
            break
    exponents, offsets = parameters.round(_DECIMALS).reshape(2, -1)
    return ProbabilityCalibration(row_count=len(labels), exponents=exponents, offsets=offsets)


class _Problem:
    """The parameters are float64 (2 × class_count,): the exponents, and then the offsets."""

    def __init__(self, probabilities: Array, labels: Array, weights: Array) -> None:
        class_count = probabilities.shape[1]
        self._logarithms = np.log(np.maximum(probabilities, MIN_PROBABILITY))
        self._is_label = labels[:, None] == np.arange(class_count)
        weights = weights / weights.max()
        self._weights = weights[:, None] * weights.sum() / (weights**2).sum()  # they add up to the effective row count
        self._precisions = np.repeat([_EXPONENT_PRECISION, _OFFSET_PRECISION], class_count)
        self.prior_means = np.repeat([1.0, 0.0], class_count)
        self.minima = np.repeat([_MIN_EXPONENT, -np.inf], class_count)

    def compute_loss(self, parameters: Array) -> float:
        penalty = (self._precisions * (parameters - self.prior_means) ** 2).sum() / 2
        return float(penalty - (self._weights * self._compute_log_probabilities(parameters))[self._is_label].sum())

    def find_newton_direction(self, parameters: Array) -> Array:
        """A parameter that presses against its minimum stays there."""
        probabilities = np.exp(self._compute_log_probabilities(parameters))
        errors = self._weights * (probabilities - self._is_label)
        gradient = np.append((errors * self._logarithms).sum(axis=0), errors.sum(axis=0))
        gradient += self._precisions * (parameters - self.prior_means)

        expected_inputs = np.hstack([probabilities * self._logarithms, probabilities])
        moments = [np.diag((self._weights * probabilities * self._logarithms**power).sum(axis=0)) for power in range(3)]
        hessian = np.block([[moments[2], moments[1]], [moments[1], moments[0]]]) + np.diag(self._precisions)
        hessian -= expected_inputs.T @ (self._weights * expected_inputs)

        is_free = (parameters > self.minima) | (gradient < 0)
        direction = np.zeros(len(parameters))
        direction[is_free] = -np.linalg.solve(hessian[np.ix_(is_free, is_free)], gradient[is_free])
        return direction

    def _compute_log_probabilities(self, parameters: Array) -> Array:
        exponents, offsets = parameters.reshape(2, -1)
        scores = exponents * self._logarithms + offsets
        scores -= scores.max(axis=1, keepdims=True)
        return scores - np.log(np.exp(scores).sum(axis=1, keepdims=True))
