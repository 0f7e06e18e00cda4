"""The pinball loss, which predicts a quantile (Koenker and Bassett, 1978).

It has no curvature, so splits use a hessian of 1, and a leaf's step is the quantile of its rows' errors. That comes
from a histogram with geometric buckets, which threads can add up. A step is within 7% of the exact quantile, and later
rounds correct the rest.
"""

from typing import override

import numpy as np

from duckdb_tree.losses import links
from duckdb_tree.losses.base import Loss, LossKernels, LossLeaves, LossRows, Scaling, TargetDistribution
from duckdb_tree.losses.squared_error import choose_error_unit
from duckdb_tree.runtime.intrinsics import bits_to_float, float_to_bits
from duckdb_tree.runtime.jit import Array, jit_inline, jit_kernel

# A magnitude's key is its exponent and the first 3 bits of its mantissa: 8 buckets for each of 44 powers of two.
_KEY_SHIFT = 52 - 3
_ZERO_BUCKET = 44 * 8
_ZERO_KEY = (1023 << 3) - _ZERO_BUCKET
# Below this the slope fades. Rows that approach their target would otherwise never split from those far from theirs.
_NEGLIGIBLE_ERROR = 2.0**-20


@jit_inline
def _find_bucket(error: float) -> int:
    key = float_to_bits(abs(error)) >> _KEY_SHIFT
    distance = min(max(key - _ZERO_KEY, 0), _ZERO_BUCKET)
    return _ZERO_BUCKET + distance if error > 0 else _ZERO_BUCKET - distance


@jit_inline
def _compute_bucket_midpoint(bucket: int) -> float:
    if bucket == _ZERO_BUCKET:
        return 0.0
    key = abs(bucket - _ZERO_BUCKET) + _ZERO_KEY
    magnitude = bits_to_float((2 * key + 1) << (_KEY_SHIFT - 1))
    return magnitude if bucket > _ZERO_BUCKET else -magnitude


@jit_kernel
def _compute_derivatives(start: int, stop: int, rows: LossRows) -> None:
    quantile = rows.parameter
    targets = rows.targets[start:stop]
    scores = rows.scores[0, start:stop]
    residuals = rows.residuals[0, start:stop]
    hessians = rows.hessians[0, start:stop]
    buckets = rows.buckets[start:stop]
    for row in range(len(scores)):
        error = targets[row] - scores[row]
        slope = quantile if error > 0 else quantile - 1
        residuals[row] = slope * min(abs(error) / _NEGLIGIBLE_ERROR, 1.0)
        hessians[row] = 1
        buckets[row] = _find_bucket(error)


@jit_kernel
def _compute_losses(start: int, stop: int, rows: LossRows) -> None:
    quantile = rows.parameter
    targets = rows.targets[start:stop]
    scores = rows.scores[0, start:stop]
    losses = rows.losses[start:stop]
    for row in range(len(scores)):
        error = targets[row] - scores[row]
        losses[row] = max(quantile * error, (quantile - 1) * error)


@jit_kernel
def _compute_steps(start: int, stop: int, leaves: LossLeaves) -> None:
    for index in range(start, stop):
        weights = leaves.bucket_weights[index]
        total_weight = 0
        for weight in weights:
            total_weight += weight
        bucket = 0
        cumulative_weight = weights[0]
        while cumulative_weight < leaves.parameter * total_weight:
            bucket += 1
            cumulative_weight += weights[bucket]
        leaf = leaves.sums[index]
        leaf.step = _compute_bucket_midpoint(bucket) * leaf.curvature / (leaf.curvature + leaf.penalty)


class QuantileLoss(Loss):
    link = links.IDENTITY
    kernels = LossKernels(_compute_derivatives, _compute_losses, _compute_steps)
    max_step = 1.0
    predicts_mean = False
    bucket_count = 2 * _ZERO_BUCKET + 1

    def __init__(self, quantile: float) -> None:
        self.parameter = quantile

    @override
    def fit_scaling(self, target: TargetDistribution) -> Scaling:
        # The derivatives are bounded, so outliers may lie beyond the unit, and need not coarsen the buckets.
        unit = choose_error_unit(target.robust_range or target.maximum - target.minimum)
        baseline = target.find_quantile(self.parameter)
        return Scaling(
            baseline=np.array([baseline]),
            initial_scores=np.zeros(1),
            target_offset=baseline,
            target_unit=unit,
            score_unit=unit,
            loss_unit=unit,
            bounds=(target.minimum, target.maximum),
        )

    @override
    def compute_metric(self, actual: Array, predictions: Array) -> Array:
        errors = actual - predictions[:, 0]
        return np.maximum(self.parameter * errors, (self.parameter - 1) * errors)
