"""The Tweedie deviance with a log link, for a variance that grows with a power of the mean (Jørgensen, 1987).

The power is 1 for counts (Poisson), and between 1 and 2 for amounts with many zeros.
"""

from typing import override

import numpy as np

from duckdb_tree.errors import Argument, TreeError
from duckdb_tree.losses import links
from duckdb_tree.losses.base import Loss, LossKernels, LossRows, Scaling, TargetDistribution, compute_newton_steps
from duckdb_tree.runtime.elementary import compute_exp, compute_log
from duckdb_tree.runtime.jit import Array, jit_kernel

_MIN_RELATIVE_MEAN = 1e-12  # the prediction if every target is 0, which the link cannot express
# The penalty is that of rows at the mean, but of at most this many times a small positive target. Otherwise it would
# outweigh all rows of a leaf that is orders of magnitude below the mean.
_MAX_PENALTY_RATIO = 16
_SMALL_TARGET_QUANTILE = 0.1


@jit_kernel
def _compute_derivatives(start: int, stop: int, rows: LossRows) -> None:
    power = rows.parameter
    targets = rows.targets[start:stop]
    scores = rows.scores[0, start:stop]
    residuals = rows.residuals[0, start:stop]
    hessians = rows.hessians[0, start:stop]
    for row in range(len(scores)):
        target_term = targets[row] * compute_exp((1 - power) * scores[row])
        mean_term = compute_exp((2 - power) * scores[row])
        residuals[row] = target_term - mean_term
        hessians[row] = (power - 1) * target_term + (2 - power) * mean_term


@jit_kernel
def _compute_tweedie_losses(start: int, stop: int, rows: LossRows) -> None:
    power = rows.parameter
    targets = rows.targets[start:stop]
    scores = rows.scores[0, start:stop]
    losses = rows.losses[start:stop]
    for row in range(len(scores)):
        target = targets[row]
        saturated_term = compute_exp((2 - power) * compute_log(target)) / (1 - power) if target > 0 else 0.0
        target_term = target * compute_exp((1 - power) * scores[row]) / (1 - power)
        losses[row] = (saturated_term + compute_exp((2 - power) * scores[row])) / (2 - power) - target_term


@jit_kernel
def _compute_poisson_losses(start: int, stop: int, rows: LossRows) -> None:
    targets = rows.targets[start:stop]
    scores = rows.scores[0, start:stop]
    losses = rows.losses[start:stop]
    for row in range(len(scores)):
        losses[row] = targets[row] * (compute_log(targets[row]) - scores[row] - 1) + compute_exp(scores[row])


class TweedieLoss(Loss):
    name = "tweedie"
    link = links.LOG
    kernels = LossKernels(_compute_derivatives, _compute_tweedie_losses, compute_newton_steps)
    max_step = 2.0

    def __init__(self, power: float) -> None:
        self.parameter = power

    @override
    def fit_scaling(self, target: TargetDistribution) -> Scaling:
        if target.minimum < 0:
            raise TreeError(
                t"{Argument('loss', self.name)} needs a target of 0 or more, but {target.name!r} has range "
                t"[{target.minimum:g}, {target.maximum:g}]",
                t"correct those rows, or use {Argument('loss', 'squared_error')}",
            )
        maximum = target.maximum or 1.0
        mean = max(target.means.item(), _MIN_RELATIVE_MEAN * maximum)
        small_target = target.find_quantile(_SMALL_TARGET_QUANTILE, above=0.0) or mean
        return Scaling(
            baseline=np.log([mean]),
            initial_scores=np.zeros(1),
            target_unit=mean,
            loss_unit=2 * mean ** (2 - self.parameter),
            derivative_scale=mean / maximum / 4,
            penalty_unit=min(_MAX_PENALTY_RATIO * small_target / mean, 1.0) ** (2 - self.parameter),
        )

    @override
    def compute_metric(self, actual: Array, predictions: Array) -> Array:
        power = self.parameter
        means = predictions[:, 0]
        saturated_term = np.where(actual < 0, np.nan, actual) ** (2 - power) / (1 - power)
        target_term = actual * means ** (1 - power) / (1 - power)
        return 2 * ((saturated_term + means ** (2 - power)) / (2 - power) - target_term)


class PoissonLoss(TweedieLoss):
    name = "poisson"
    kernels = LossKernels(_compute_derivatives, _compute_poisson_losses, compute_newton_steps)

    def __init__(self) -> None:
        super().__init__(1.0)

    @override
    def compute_metric(self, actual: Array, predictions: Array) -> Array:
        means = predictions[:, 0]
        log_ratios = np.log(np.where(actual > 0, actual, 1) / means)
        return np.where(actual < 0, np.nan, 2 * (actual * log_ratios - actual + means))
