"""A model of the size of residuals: boosted oblivious trees that add up to the logarithm of a Laplace scale.

Each half of the rows fits an ensemble, which validates on the other half, and the model is the mean of the two. So
every row has a scale that was not fitted to it, as conformal prediction requires.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from duckdb_tree.learners.calibration.held_out import HeldOutRows, SampleFeature
from duckdb_tree.model.calibration import ScaleSplit, ScaleTree
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.jit import Array, jit_inline, jit_kernel

_MIN_ROWS = 100
_BIN_COUNT = 32
_OTHER_BIN = 0  # of missing values and infrequent categories
_MAX_DEPTH = 3
_MIN_LEAF_ROWS = 40  # on average, which limits the depth
_MAX_ROUNDS = 50
_EARLY_STOPPING_ROUNDS = 4
_LEARNING_RATE = 0.3
_PRIOR_WEIGHT = 20.0  # rows whose residual equals their scale, in each leaf
_MAX_RATIO = 5.0  # of a residual to its scale, which bounds an outlier's influence
_MIN_RATIO = 0.01  # of a residual to the mean, which bounds the scale of rows that have no noise
_MIN_GAIN = 1.0  # in log-likelihood, for each further round
_VALUE_DECIMALS = 3


class _BinnedFeature(NamedTuple):
    name: str | None
    bins: Array  # uint8 (row_count,)
    thresholds: Array | None = None  # float64: bin i + 1 ends at thresholds[i]
    categories: Sequence[str] = ()  # bin i + 1 has categories[i]


def fit_scale_trees(
    rows: HeldOutRows, features: Sequence[SampleFeature], context: ExecutionContext
) -> tuple[list[ScaleTree], Array]:
    """Return the trees, and float64 (row_count,): each row's scale according to the half that excludes it."""
    sizes = np.abs(rows.targets - rows.predictions)
    is_second_half = (rows.keys >> 32 & 1) == 1
    half_size = min(np.count_nonzero(is_second_half), np.count_nonzero(~is_second_half))
    if len(rows) < _MIN_ROWS or half_size < _MIN_ROWS / 4 or not sizes.any():
        return [], np.ones(len(rows))
    sizes = sizes / sizes.max()
    sizes = sizes.clip(max=_MAX_RATIO * np.quantile(sizes[sizes > 0], 0.99))
    sizes = np.maximum(sizes / sizes.mean(), _MIN_RATIO)
    weights = rows.weights.clip(max=np.quantile(rows.weights, 0.99))
    weights = weights / weights.mean()
    binned = [_bin_numbers(None, rows.predictions)]
    for (column, categories), values in zip(features, rows.values, strict=True):
        is_categorical = column.is_categorical
        binned.append(
            _bin_categories(column.name, values, categories) if is_categorical else _bin_numbers(column.name, values)
        )
    depth = int(np.clip(np.log2(half_size / _MIN_LEAF_ROWS), 1, _MAX_DEPTH))
    boosters = [_Booster(binned, sizes, weights, mask, depth) for mask in (is_second_half, ~is_second_half)]

    best_loss = np.inf
    best_round_count = 0
    log_scales = np.zeros(len(rows))
    for round_count in range(_MAX_ROUNDS + 1):
        context.raise_if_cancelled()
        held_out_scales = np.where(is_second_half, boosters[1].log_scales, boosters[0].log_scales)
        loss = _compute_loss(sizes, held_out_scales, weights)
        if loss < best_loss - _MIN_GAIN:
            best_loss = loss
            best_round_count = round_count
            log_scales = held_out_scales
        if round_count == min(best_round_count + _EARLY_STOPPING_ROUNDS, _MAX_ROUNDS):
            break
        for booster in boosters:
            booster.grow_tree()
    trees = [booster.create_tree(index, 0.5) for booster in boosters for index in range(best_round_count)]
    return trees, np.exp(log_scales)


def _compute_loss(sizes: Array, log_scales: Array, weights: Array) -> float:
    """Return the negative log-likelihood, which grows only logarithmically beyond _MAX_RATIO."""
    ratios = sizes * np.exp(-log_scales)
    excess = _MAX_RATIO * np.log(np.maximum(ratios / _MAX_RATIO, 1))
    return float((weights * (np.minimum(ratios, _MAX_RATIO) + excess + log_scales)).sum())


def _bin_numbers(name: str | None, values: Array) -> _BinnedFeature:
    """Each threshold is a value of the column, and so is exact in its type."""
    finite = np.sort(values[np.isfinite(values)])
    thresholds = np.empty(0)
    if len(finite):
        thresholds = np.unique(finite[np.arange(1, _BIN_COUNT - 1) * len(finite) // (_BIN_COUNT - 1)])
    bins = np.where(np.isnan(values), _OTHER_BIN, 1 + thresholds.searchsorted(values))
    return _BinnedFeature(name, bins.astype(np.uint8), thresholds=thresholds)


def _bin_categories(name: str, values: Array, categories: Sequence[str]) -> _BinnedFeature:
    codes = np.nan_to_num(values, nan=len(categories)).astype(np.int64)
    counts = np.bincount(codes, minlength=len(categories) + 1)[:-1]
    frequent = np.flatnonzero(counts >= _PRIOR_WEIGHT).tolist()
    frequent = sorted(frequent, key=lambda code: (-counts[code], categories[code]))[: _BIN_COUNT - 1]
    bin_by_code = np.full(len(categories) + 1, _OTHER_BIN, np.uint8)
    bin_by_code[frequent] = 1 + np.arange(len(frequent))
    return _BinnedFeature(name, bin_by_code[codes], categories=[categories[code] for code in frequent])


class _Booster:
    """Fits the rows where `is_training` is true, and tracks the scales of all."""

    def __init__(
        self, features: list[_BinnedFeature], sizes: Array, weights: Array, is_training: Array, depth: int
    ) -> None:
        self._features = features
        self._depth = depth
        self._rows = np.flatnonzero(is_training)
        self._sizes = sizes[self._rows]
        self._weights = weights[self._rows]
        # A split is a threshold on the ranks of the bins.
        self._ranks = [self._rank_bins(feature) for feature in features]
        self._ranked_bins = np.array([ranks[item.bins] for item, ranks in zip(features, self._ranks, strict=True)])
        self._training_bins = self._ranked_bins[:, self._rows].T.copy()
        self._histograms = np.empty((2 ** (depth - 1), len(features), _BIN_COUNT, 2))
        self._trees: list[tuple[list[tuple[int, int]], Array]] = []
        self.log_scales = np.zeros(len(sizes))

    def grow_tree(self) -> None:
        weights = self._weights
        ratios = np.minimum(self._sizes * np.exp(-self.log_scales[self._rows]), _MAX_RATIO)
        gradients = weights * (ratios - 1)
        leaves = np.zeros(len(self.log_scales), np.uint8)
        splits = []
        for level in range(self._depth):
            histograms = self._histograms[: 2**level]
            _fill_histograms(self._training_bins, leaves[self._rows], gradients, weights, histograms)
            feature, last_left_rank = _find_split(histograms)
            if feature < 0:
                break
            splits.append((feature, last_left_rank))
            leaves = 2 * leaves + (self._ranked_bins[feature] > last_left_rank)
        values = _LEARNING_RATE * np.log(_average_ratios(leaves[self._rows], ratios, weights, 2 ** len(splits)))
        self._trees.append((splits, values))
        self.log_scales = self.log_scales + values[leaves]

    def create_tree(self, index: int, factor: float) -> ScaleTree:
        rank_splits, values = self._trees[index]
        values = values.reshape([2] * len(rank_splits))
        splits = []
        for level, (feature, last_left_rank) in enumerate(rank_splits):
            split, is_swapped = _create_split(self._features[feature], self._ranks[feature] <= last_left_rank)
            splits.append(split)
            if is_swapped:
                values = np.flip(values, level)
        return ScaleTree(splits, np.round(factor * values.ravel(), _VALUE_DECIMALS).tolist())

    def _rank_bins(self, feature: _BinnedFeature) -> Array:
        """Return uint8 (_BIN_COUNT,). Categories are ordered by the mean size of their residuals."""
        if feature.thresholds is not None:
            return np.arange(_BIN_COUNT, dtype=np.uint8)
        means = _average_ratios(feature.bins[self._rows], self._sizes, self._weights, _BIN_COUNT)
        return means.argsort(kind="stable").argsort().astype(np.uint8)


def _average_ratios(indices: Array, ratios: Array, weights: Array, count: int) -> Array:
    """Return the mean ratio for each index, shrunk toward 1."""
    sums = np.bincount(indices, weights * ratios, count)
    return (sums + _PRIOR_WEIGHT) / (np.bincount(indices, weights, count) + _PRIOR_WEIGHT)


def _create_split(feature: _BinnedFeature, is_left_bin: Array) -> tuple[ScaleSplit, bool]:
    """Return a split that separates the bins, and whether it sends the left ones to the right."""
    if feature.thresholds is None:
        is_listed = is_left_bin[1:] != is_left_bin[_OTHER_BIN]
        categories = [text for text, is_included in zip(feature.categories, is_listed, strict=False) if is_included]
        return ScaleSplit(feature.name, categories=sorted(categories)), bool(is_left_bin[_OTHER_BIN])
    value_bin_count = np.count_nonzero(is_left_bin[1:])
    if not value_bin_count:
        return ScaleSplit(feature.name), True
    return ScaleSplit(feature.name, threshold=feature.thresholds.item(value_bin_count - 1)), False


@jit_kernel
def _fill_histograms(bins: Array, leaves: Array, gradients: Array, weights: Array, histograms: Array) -> None:
    """`bins` is (row_count, feature_count), and `histograms` (leaf_count, feature_count, _BIN_COUNT, 2)."""
    histograms[:] = 0.0
    for row in range(len(bins)):
        histogram = histograms[leaves[row]]
        gradient = gradients[row]
        weight = weights[row]
        for feature in range(bins.shape[1]):
            histogram[feature, bins[row, feature], 0] += gradient
            histogram[feature, bins[row, feature], 1] += weight


@jit_kernel
def _find_split(histograms: Array) -> tuple[int, int]:
    """Return the feature, or -1, and the last left bin of the best split of all leaves. `histograms` become sums."""
    leaf_count, feature_count = histograms.shape[:2]
    best_score = -1.0
    best_split = -1, 0
    for feature in range(feature_count):
        for leaf in range(leaf_count):
            sums = histograms[leaf, feature]
            for index in range(1, _BIN_COUNT):
                sums[index, 0] += sums[index - 1, 0]
                sums[index, 1] += sums[index - 1, 1]
        for index in range(_BIN_COUNT - 1):
            score = _score_split(histograms, feature, index)
            if score > best_score:
                best_score = score
                best_split = feature, index
    return best_split


@jit_inline
def _score_split(cumulative_sums: Array, feature: int, last_left_bin: int) -> float:
    """Return -1 if one side is empty in every leaf."""
    score = 0.0
    total_left_weight = 0.0
    total_right_weight = 0.0
    for leaf in range(len(cumulative_sums)):
        left_gradient = cumulative_sums[leaf, feature, last_left_bin, 0]
        left_weight = cumulative_sums[leaf, feature, last_left_bin, 1]
        right_gradient = cumulative_sums[leaf, feature, _BIN_COUNT - 1, 0] - left_gradient
        right_weight = cumulative_sums[leaf, feature, _BIN_COUNT - 1, 1] - left_weight
        score += left_gradient**2 / (left_weight + _PRIOR_WEIGHT) + right_gradient**2 / (right_weight + _PRIOR_WEIGHT)
        total_left_weight += left_weight
        total_right_weight += right_weight
    return score if total_left_weight > 0 and total_right_weight > 0 else -1.0
