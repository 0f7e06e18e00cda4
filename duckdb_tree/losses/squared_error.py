"""Squared error, which predicts the mean."""

import math
from typing import override

import numpy as np

from duckdb_tree.losses import links
from duckdb_tree.losses.base import Loss, LossKernels, LossRows, Scaling, TargetDistribution, compute_newton_steps
from duckdb_tree.runtime.jit import Array, jit_kernel


@jit_kernel
def _compute_derivatives(start: int, stop: int, rows: LossRows) -> None:
    targets = rows.targets[start:stop]
    scores = rows.scores[0, start:stop]
    residuals = rows.residuals[0, start:stop]
    hessians = rows.hessians[0, start:stop]
    for row in range(len(scores)):
        residuals[row] = targets[row] - scores[row]
        hessians[row] = 1


@jit_kernel
def _compute_losses(start: int, stop: int, rows: LossRows) -> None:
    targets = rows.targets[start:stop]
    scores = rows.scores[0, start:stop]
    losses = rows.losses[start:stop]
    for row in range(len(scores)):
        error = targets[row] - scores[row]
        losses[row] = error * error / 2


class SquaredError(Loss):
    link = links.IDENTITY
    kernels = LossKernels(_compute_derivatives, _compute_losses, compute_newton_steps)
    max_step = 1.0

    @override
    def fit_scaling(self, target: TargetDistribution) -> Scaling:
        unit = choose_error_unit(target.maximum - target.minimum)
        return Scaling(
            baseline=target.means,
            initial_scores=np.zeros(1),
            target_offset=target.means.item(),
            target_unit=unit,
            score_unit=unit,
            loss_unit=2 * unit * unit,
        )

    @override
    def compute_metric(self, actual: Array, predictions: Array) -> Array:
        return np.square(actual - predictions[:, 0])


def choose_error_unit(value_range: float) -> float:
    """Return a power of two that no error exceeds, even of a score that overshoots the targets by their range."""
    return math.ldexp(2, math.frexp(value_range)[1])
