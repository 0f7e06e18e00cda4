"""The gamma deviance with a log link, for positive amounts whose standard deviation is proportional to their mean."""

from typing import override

import numpy as np

from duckdb_tree.errors import Argument, TreeError
from duckdb_tree.losses.base import LossRows, Scaling, TargetDistribution
from duckdb_tree.losses.tweedie import TweedieLoss
from duckdb_tree.runtime.elementary import compute_exp, compute_log
from duckdb_tree.runtime.jit import Array, jit_kernel


@jit_kernel
def _compute_losses(start: int, stop: int, rows: LossRows) -> None:
    targets = rows.targets[start:stop]
    scores = rows.scores[0, start:stop]
    losses = rows.losses[start:stop]
    for row in range(len(scores)):
        log_ratio = compute_log(targets[row]) - scores[row]
        losses[row] = compute_exp(log_ratio) - log_ratio - 1


class GammaLoss(TweedieLoss):
    """The limit of the Tweedie deviance at the power 2."""

    name = "gamma"
    kernels = TweedieLoss.kernels._replace(compute_losses=_compute_losses)

    def __init__(self) -> None:
        super().__init__(2.0)

    @override
    def fit_scaling(self, target: TargetDistribution) -> Scaling:
        if target.minimum <= 0:
            raise TreeError(
                t"{Argument('loss', self.name)} needs a target above 0, but {target.name!r} has range "
                t"[{target.minimum:g}, {target.maximum:g}]",
                t"filter out those rows, or use {Argument('loss', 'tweedie')}, which allows 0",
            )
        return super().fit_scaling(target)

    @override
    def compute_metric(self, actual: Array, predictions: Array) -> Array:
        ratios = np.where(actual > 0, actual, np.nan) / predictions[:, 0]
        return 2 * (ratios - np.log(ratios) - 1)
