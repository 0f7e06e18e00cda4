"""Conformal intervals: the quantiles of held-out residuals, each divided by its row's scale."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from duckdb_tree.learners.calibration.held_out import HeldOutRows, SampleFeature
from duckdb_tree.learners.calibration.scale_trees import fit_scale_trees
from duckdb_tree.model.calibration import IntervalCalibration, ScaleSplit, ScaleTree, count_required_rows
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.jit import Array

_COVERAGES = np.array([*range(0, 700, 100), *range(700, 900, 50), 900, 925, 950, 965, 980, 990, 995, 998, 999]) / 1000
_RANGE_BY_LINK = {"log": (0.0, math.inf), "log1p": (-1.0, math.inf), "logit": (0.0, 1.0)}
_MIN_RANGE_ROWS = 100  # from which the targets show a range of their own
_MIN_EXTREME_FRACTION = 0.01  # of the rows, whose equal targets show that the least or the greatest is a limit
_MIN_EXTREME_ROWS = 5
_LATER_COVERAGES = np.array([0.8, 0.95])


def calibrate_intervals(
    rows: HeldOutRows, features: Sequence[SampleFeature], link: str, context: ExecutionContext
) -> IntervalCalibration:
    """`rows` has at least one row, in any order. `link` is the model's, and implies the range of the target."""
    rows = rows.sort_rows()
    trees, scales = fit_scale_trees(rows, features, context)
    scores = (rows.targets - rows.predictions) / scales
    weights = rows.weights / rows.weights.max()
    effective_row_count = weights.sum() ** 2 / (weights**2).sum()
    max_coverage = max(1 - 2 / (effective_row_count + 1), 0.0)
    coverages = np.append(_COVERAGES[max_coverage > _COVERAGES], max_coverage)
    tails = (1 - coverages) / 2
    return IntervalCalibration(
        row_count=len(rows),
        coverages=coverages,
        lower_quantiles=_find_quantiles(scores, weights, tails),
        upper_quantiles=_find_quantiles(scores, weights, 1 - tails),
        bounds=_find_bounds(rows.targets, link),
        scale_trees=trees,
    )


def widen_later_intervals(
    calibration: IntervalCalibration, rows: HeldOutRows, features: Sequence[SampleFeature], time_feature: int
) -> IntervalCalibration:
    """Add a tree that multiplies the scale of the rows that are later than all training rows.

    `rows` are the latest period, as a model of the earlier rows predicts it.
    """
    times = rows.values[time_feature]
    times = times[np.isfinite(times)]
    if len(times) < count_required_rows(_LATER_COVERAGES[0]):
        return calibration
    rows = rows.sort_rows()
    scores = (rows.targets - rows.predictions) / _compute_scales(calibration.scale_trees, rows, features)
    coverages = _LATER_COVERAGES.clip(max=calibration.coverages[-1])
    factors = []
    for coverage, lower, upper in zip(coverages, *calibration.find_quantiles(coverages), strict=True):
        if lower < 0 < upper:
            required_factors = np.maximum(scores / lower, scores / upper)
            factors.append(_find_quantiles(required_factors, rows.weights / rows.weights.max(), coverage))
    if not factors or np.mean(factors) <= 1:
        return calibration
    time_split = ScaleSplit(features[time_feature].column.name, threshold=float(times.max()))
    tree = ScaleTree([time_split], [0.0, round(math.log(np.mean(factors)), 3)])
    return replace(calibration, scale_trees=[*calibration.scale_trees, tree])


def _find_quantiles(scores: Array, weights: Array, fractions: Array) -> Array:
    """With equal weights, the k-th least of n scores is the quantile k / (n + 1)."""
    order = scores.argsort(kind="stable")
    weights = weights[order]
    new_row_weight = (weights**2).sum() / weights.sum()
    positions = weights.cumsum() - weights / 2 + new_row_weight / 2
    return np.interp(fractions, positions / (weights.sum() + new_row_weight), scores[order])


def _find_bounds(targets: Array, link: str) -> tuple[float, float]:
    """Return the link's range, narrowed to 0 for a target that is never negative, and to extremes that recur."""
    lower, upper = _RANGE_BY_LINK.get(link, (-math.inf, math.inf))
    if len(targets) < _MIN_RANGE_ROWS:
        return lower, upper
    least = float(targets.min())
    greatest = float(targets.max())
    min_count = max(_MIN_EXTREME_FRACTION * len(targets), _MIN_EXTREME_ROWS)
    if least >= 0:
        lower = max(lower, 0.0)
    if np.count_nonzero(targets == least) >= min_count:
        lower = float(np.clip(least, lower, upper))
    if np.count_nonzero(targets == greatest) >= min_count:
        upper = float(np.clip(greatest, lower, upper))
    return lower, upper


def _compute_scales(trees: Sequence[ScaleTree], rows: HeldOutRows, features: Sequence[SampleFeature]) -> Array:
    index_by_name = {feature.column.name: index for index, feature in enumerate(features)}

    def find_right_rows(split: ScaleSplit) -> Array:
        if split.feature is None:
            return rows.predictions > split.threshold
        index = index_by_name[split.feature]
        values = rows.values[index]
        if split.categories is not None:
            return ~np.isin(values, list(map(features[index].categories.index, split.categories)))
        return np.isnan(values) if split.threshold is None else values > split.threshold

    log_scales = np.zeros(len(rows))
    for tree in trees:
        leaves = np.zeros(len(rows), np.int64)
        for split in tree.splits:
            leaves = 2 * leaves + find_right_rows(split)
        log_scales += np.take(tree.values, leaves)
    return np.exp(log_scales)
