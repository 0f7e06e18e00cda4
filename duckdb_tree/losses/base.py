"""What a loss implements.

The booster calls a loss's kernels by address, so it is compiled once for all losses, and knows none of them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from duckdb_tree.losses.links import Link
from duckdb_tree.runtime.jit import Array, jit_kernel

MAX_KERNEL_ROWS = 2048  # in one call of a row kernel

# The sums over a leaf's training rows, and the change of score that follows from them.
LEAF_DTYPE = np.dtype([(name, np.float64) for name in ("residual", "curvature", "penalty", "step")])


class LossRows(NamedTuple):
    """The arguments of a row kernel. The training rows come first, and then the validation rows."""

    parameter: float
    labels: Array  # uint16 (row_count,): class indices, or empty for regression
    targets: Array  # float64 (row_count,): scaled as in `Scaling`, or empty for classification
    scores: Array  # float64 (output_count, row_count)
    residuals: Array  # float32 (output_count, training_count): the negative gradients
    hessians: Array  # float32 (output_count, training_count)
    buckets: Array  # uint16 (training_count,), or empty if the loss has no `bucket_count`
    losses: Array  # float64 (row_count,): written for the validation rows only


class LossLeaves(NamedTuple):
    """The arguments of a leaf kernel."""

    parameter: float
    sums: Array  # LEAF_DTYPE (max_leaves,)
    bucket_weights: Array  # int64 (max_leaves, bucket_count): the weight of each leaf's rows in each bucket


class LossKernels(NamedTuple):
    """Each takes the range [start, stop) of the rows or leaves, and then `LossRows` or `LossLeaves`."""

    compute_derivatives: Callable[[int, int, LossRows], None]  # fills residuals, hessians and any buckets
    compute_losses: Callable[[int, int, LossRows], None]
    compute_steps: Callable[[int, int, LossLeaves], None]


class TargetDistribution(Protocol):
    """The weighted distribution of the training rows' target."""

    name: str
    means: Array  # float64: the mean, or each class's frequency
    minimum: float
    maximum: float

    @property
    def robust_range(self) -> float:
        """The distance between the extremes without a few outliers."""

    def find_quantile(self, fraction: float, above: float = -np.inf) -> float:
        """Return a quantile of the values that exceed `above`."""


@dataclass(frozen=True, kw_only=True)
class Scaling:
    """The units in which kernels compute, which keep residuals and hessians within [-1, 1] for integer sums."""

    baseline: Array  # float64 (output_count,): the raw scores before the first tree
    initial_scores: Array  # the same in the kernels' units
    target_offset: float = 0.0  # the kernels see (target - target_offset) / target_unit
    target_unit: float = 1.0
    score_unit: float = 1.0  # raw score = baseline + score_unit × (score - initial score)
    loss_unit: float = 1.0  # converts the kernels' losses to `Loss.compute_metric`
    derivative_scale: float = 1.0  # multiplies residuals, hessians and losses
    penalty_unit: float = 1.0  # the curvature that `l2_regularization := 1` adds
    bounds: tuple[float, float] = (-np.inf, np.inf)  # to which the model clips its predictions

    def convert_raw_scores(self, scores: Array) -> None:
        """Convert float64 (output_count, row_count) raw scores to the kernels' units, in place."""
        scores -= self.baseline[:, None]
        scores /= self.score_unit
        scores += self.initial_scores[:, None]

    def restore_raw_scores(self, scores: Array) -> None:
        """The inverse of `convert_raw_scores`."""
        scores -= self.initial_scores[:, None]
        scores *= self.score_unit
        scores += self.baseline[:, None]


class Loss(ABC):
    link: Link
    kernels: LossKernels
    max_step: float  # of a leaf's score in the kernels' units, before the learning rate
    parameter = 0.0
    predicts_mean = True  # its predictions should then have the total of the training targets
    bucket_count = 0  # for a leaf step that needs a histogram of its rows
    resolution = 0.0  # the least improvement that matters, as a fraction of the baseline's loss

    @abstractmethod
    def fit_scaling(self, target: TargetDistribution) -> Scaling:
        """Return the best constant and the units for a target, or reject the target."""

    @abstractmethod
    def compute_metric(self, actual: Array, predictions: Array) -> Array:
        """Return each row's loss, as users see it.

        `actual` is (row_count,) values or class indices. `predictions` is (row_count, 1), or has a column for each
        class. The loss is NaN for a value outside the loss's domain.
        """

    def select_curvatures(self, rows: LossRows) -> Array:
        """Return the array whose magnitudes add up to a leaf's `curvature`."""
        return rows.hessians

    def select_output_means(self, means: Array) -> Array:
        """Return the entries of `TargetDistribution.means` that have a raw score."""
        return means


@jit_kernel
def compute_newton_steps(start: int, stop: int, leaves: LossLeaves) -> None:
    for leaf in leaves.sums[start:stop]:
        leaf.step = leaf.residual / (leaf.curvature + leaf.penalty)
