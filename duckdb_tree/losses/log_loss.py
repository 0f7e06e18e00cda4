"""Log loss, which predicts class probabilities: one raw score for two classes, and otherwise one for each class."""

import math
from typing import override

import numpy as np

from duckdb_tree.losses import links
from duckdb_tree.losses.base import (
    MAX_KERNEL_ROWS,
    Loss,
    LossKernels,
    LossLeaves,
    LossRows,
    Scaling,
    TargetDistribution,
)
from duckdb_tree.runtime.elementary import compute_exp, compute_exp_float32, compute_log
from duckdb_tree.runtime.intrinsics import allocate_stack, view_array
from duckdb_tree.runtime.jit import Array, jit_inline, jit_kernel

MIN_PROBABILITY = math.ulp(1)  # as in scikit-learn: one confident error would make log loss infinite
_ONE = np.float32(1)
_BUFFER_BYTES = 8 * MAX_KERNEL_ROWS


@jit_kernel
def _compute_logistic_derivatives(start: int, stop: int, rows: LossRows) -> None:
    labels = rows.labels[start:stop]
    scores = rows.scores[0, start:stop]
    residuals = rows.residuals[0, start:stop]
    hessians = rows.hessians[0, start:stop]
    for row in range(len(scores)):
        # Neither probability is computed as 1 minus the other, which would round small ones to 0.
        minor_odds = compute_exp_float32(-abs(scores[row]))
        major_probability = _ONE / (_ONE + minor_odds)
        minor_probability = minor_odds * major_probability
        is_correct = (scores[row] > 0) == (labels[row] != 0)
        error = minor_probability if is_correct else major_probability
        residuals[row] = error if labels[row] else -error
        hessians[row] = minor_probability * major_probability


@jit_kernel
def _compute_logistic_losses(start: int, stop: int, rows: LossRows) -> None:
    labels = rows.labels[start:stop]
    scores = rows.scores[0, start:stop]
    losses = rows.losses[start:stop]
    for row in range(len(scores)):
        margin = scores[row] if labels[row] else -scores[row]
        losses[row] = compute_log(1 + compute_exp(-margin))


@jit_inline
def _start_softmax(all_scores: Array, start: int, maxima: Array, sums: Array) -> None:
    """Find each row's maximum score, which is subtracted to keep the exponentials finite, and clear `sums`."""
    for row in range(len(maxima)):
        maxima[row] = -np.inf
        sums[row] = 0.0
    for output in range(len(all_scores)):
        scores = all_scores[output, start:]
        for row in range(len(maxima)):
            maxima[row] = max(maxima[row], scores[row])


@jit_kernel
def _compute_softmax_derivatives(start: int, stop: int, rows: LossRows) -> None:
    labels = rows.labels[start:stop]
    maxima = view_array(np.float64, allocate_stack(_BUFFER_BYTES), len(labels))
    sums = view_array(np.float64, allocate_stack(_BUFFER_BYTES), len(labels))
    _start_softmax(rows.scores, start, maxima, sums)
    for output in range(len(rows.scores)):
        scores = rows.scores[output, start:stop]
        terms = rows.residuals[output, start:stop]
        for row in range(len(labels)):
            terms[row] = compute_exp_float32(scores[row] - maxima[row])
            sums[row] += terms[row]
    reciprocals = maxima  # a multiplication for each class is faster than a division
    for row in range(len(labels)):
        reciprocals[row] = 1 / sums[row]
    for output in range(len(rows.scores)):
        residuals = rows.residuals[output, start:stop]
        hessians = rows.hessians[output, start:stop]
        for row in range(len(labels)):
            probability = residuals[row] * reciprocals[row]
            residuals[row] = (1.0 if labels[row] == output else 0.0) - probability
            hessians[row] = probability * (1 - probability)


@jit_kernel
def _compute_softmax_losses(start: int, stop: int, rows: LossRows) -> None:
    labels = rows.labels[start:stop]
    losses = rows.losses[start:stop]
    maxima = view_array(np.float64, allocate_stack(_BUFFER_BYTES), len(labels))
    sums = view_array(np.float64, allocate_stack(_BUFFER_BYTES), len(labels))
    _start_softmax(rows.scores, start, maxima, sums)
    for output in range(len(rows.scores)):
        scores = rows.scores[output, start:stop]
        for row in range(len(labels)):
            sums[row] += compute_exp_float32(scores[row] - maxima[row])
    for row in range(len(labels)):
        losses[row] = maxima[row] + compute_log(sums[row]) - rows.scores[labels[row], start + row]


@jit_kernel
def _compute_steps(start: int, stop: int, leaves: LossLeaves) -> None:
    """Take the log ratio of the positive to the negative residuals.

    That minimizes the loss of rows with equal scores, which would take several Newton steps, and it tends to Newton's
    step as the leaf becomes calibrated.
    """
    for leaf in leaves.sums[start:stop]:
        positive_sum = (leaf.curvature + leaf.residual) / 2
        negative_sum = (leaf.curvature - leaf.residual) / 2
        leaf.step = compute_log((positive_sum + leaf.penalty) / (negative_sum + leaf.penalty))


class LogLoss(Loss):
    max_step = 10.0
    resolution = 1e-4  # beyond it, rounds only move probabilities that are already close to 0 or 1

    def __init__(self, class_count: int) -> None:
        self._class_count = class_count
        if class_count == 2:
            self.link = links.LOGIT
            self.kernels = LossKernels(_compute_logistic_derivatives, _compute_logistic_losses, _compute_steps)
        else:
            self.link = links.SOFTMAX
            self.kernels = LossKernels(_compute_softmax_derivatives, _compute_softmax_losses, _compute_steps)

    def __reduce__(self) -> tuple[type[LogLoss], tuple[int]]:
        """A worker must import the kernels. numba pickles them by value, without their cache and compiler settings."""
        return LogLoss, (self._class_count,)

    @override
    def fit_scaling(self, target: TargetDistribution) -> Scaling:
        baseline = np.log(target.means)
        if self.link is links.LOGIT:
            baseline = np.diff(baseline)
        return Scaling(baseline=baseline, initial_scores=baseline)

    @override
    def compute_metric(self, actual: Array, predictions: Array) -> Array:
        """A class index beyond `predictions` is that of a class that the model never saw."""
        is_known = actual < predictions.shape[1]
        labels = np.where(is_known, actual, 0).astype(np.int64)
        likelihoods = predictions[np.arange(len(actual)), labels] * is_known
        return -np.log(np.maximum(likelihoods, MIN_PROBABILITY))

    @override
    def select_curvatures(self, rows: LossRows) -> Array:
        return rows.residuals

    @override
    def select_output_means(self, means: Array) -> Array:
        return means[1:] if self.link is links.LOGIT else means
