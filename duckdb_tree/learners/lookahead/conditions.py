"""Conditions on a feature's bins, and the pool of them from which the search builds trees."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from duckdb_tree.model.tree import CATEGORICAL, IS_MISSING, Tree
from duckdb_tree.runtime.jit import Array, Record
from duckdb_tree.training.binning.feature_binning import FeatureBinning
from duckdb_tree.training.splitting.categorical import MAX_EXHAUSTIVE_CATEGORIES

# 1/2, 1/4, 3/4, 1/8 and so on: every prefix of them is evenly spread (van der Corput, 1935).
_QUANTILES = np.array([int(f"{index:06b}"[::-1], 2) / 64 for index in range(1, 64)])
_NEIGHBOR_DISTANCES = np.outer(2.0 ** np.arange(-10, -3), [-1, 1]).ravel()  # as fractions of the rows
_MAX_ORDERED_CLASSES = 8  # categories are ordered by the frequency of each of this many classes


class Condition(NamedTuple):
    """A row goes left if its bin is at most `max_left_bin`, or is one of `left_bins`."""

    feature: int
    max_left_bin: int = -1
    left_bins: tuple[int, ...] = ()  # categories, and the missing bin

    def test_bins(self, bins: Array) -> Array:
        goes_left = bins <= self.max_left_bin
        if len(self.left_bins) > 1:
            return goes_left | np.isin(bins, self.left_bins)
        return goes_left | (bins == self.left_bins[0]) if self.left_bins else goes_left


type Plan = list[Condition | None]  # a tree in preorder, with None for a leaf


def estimate_condition_count(feature_layout: Array) -> int:
    """Return about how many conditions `iter_feature_conditions` yields for all features."""
    bin_counts = feature_layout["bin_count"]
    has_missing = feature_layout["missing_bin"] >= 0
    missing_side_counts = np.where(has_missing, 2, 1)
    threshold_counts = np.minimum(bin_counts - 1, len(_QUANTILES)) * missing_side_counts
    subset_counts = 2 ** np.clip(bin_counts - 1, 0, MAX_EXHAUSTIVE_CATEGORIES) - 1
    return int(np.where(feature_layout["category_count"], subset_counts, threshold_counts).sum())


def convert_to_plan(tree: Tree, binnings: Sequence[FeatureBinning]) -> Plan:
    return [_get_condition(tree, node, binnings) if tree.first_child[node] else None for node in tree.iter_preorder(0)]


def iter_feature_conditions(
    feature: int, layout: Record, bins: Array, labels: Array, targets: Array, weights: Array
) -> Iterator[Condition]:
    """Yield the conditions that divide the sample's rows, the most useful first. The arrays are as in `Sample`."""
    if layout["category_count"]:
        subsets = _iter_subsets(bins, labels, targets, weights)
        return (Condition(feature, -1, tuple(sorted(subset))) for subset in subsets)
    return _iter_thresholds(feature, int(layout["missing_bin"]), bins)


def iter_neighbors(condition: Condition, bins: Array) -> Iterator[Condition]:
    """Yield thresholds at growing distances from that of `condition`, in the sample's `bins` of its feature."""
    values = np.sort(bins)
    position = values.searchsorted(condition.max_left_bin, "right") - 1
    for threshold in values.take(position + (_NEIGHBOR_DISTANCES * len(values)).astype(np.int64), mode="clip").tolist():
        if threshold < values[-1]:
            yield condition._replace(max_left_bin=threshold)


def interleave_items[Item](iterables: Iterable[Iterable[Item]]) -> Iterator[Item]:
    """Yield each iterable's first item, then each one's second, and so on. No item may be None."""
    return (item for items in itertools.zip_longest(*iterables) for item in items if item is not None)


def _get_condition(tree: Tree, node: int, binnings: Sequence[FeatureBinning]) -> Condition:
    feature = tree.feature.item(node)
    child = tree.first_child.item(node)
    binning = binnings[feature]
    missing_bins = (binning.bin_count - 1,) if binning.has_missing and tree.takes_missing[child] else ()
    if tree.split_kind[node] == CATEGORICAL:
        return Condition(feature, -1, (*tree.categories[child].as_py(), *missing_bins))
    if tree.split_kind[node] == IS_MISSING:
        return Condition(feature, binning.bin_count - 2)
    return Condition(feature, int(binning.max_values.searchsorted(tree.threshold[node], "right")) - 1, missing_bins)


def _iter_thresholds(feature: int, missing_bin: int, bins: Array) -> Iterator[Condition]:
    """Yield quantiles of the rows, and then of the distinct values, which include all if there are few."""
    values = np.sort(bins[bins != missing_bin].astype(np.int32))
    if not len(values):
        return
    has_missing = len(values) < len(bins)
    distinct = values[np.diff(values, append=values[-1]) > 0]
    if has_missing:
        yield Condition(feature, missing_bin - 1)
    quantiles = [array[(_QUANTILES * len(array)).astype(np.int64)] for array in (values, distinct) if len(array)]
    thresholds = [value for value in dict.fromkeys(np.concatenate(quantiles).tolist()) if value < values[-1]]
    for threshold in thresholds[: len(_QUANTILES)]:
        yield Condition(feature, threshold)
        if has_missing:
            yield Condition(feature, threshold, (missing_bin,))


def _iter_subsets(bins: Array, labels: Array, targets: Array, weights: Array) -> Iterator[Sequence[int]]:
    """Yield single categories and prefixes in the order of a target's mean, and then all subsets if there are few."""
    categories, indices = np.unique(bins, return_inverse=True)
    if len(categories) < 2:
        return
    category_weights = np.bincount(indices, weights)
    by_weight = categories[np.argsort(-category_weights, kind="stable")].tolist()
    is_exhaustive = len(categories) <= MAX_EXHAUSTIVE_CATEGORIES + 1

    def iter_prefixes(label: int) -> Iterator[Sequence[int]]:
        means = np.bincount(indices, targets * (labels == label)) / category_weights
        order = categories[np.argsort(means, kind="stable")].tolist()
        return (order[:size] for size in dict.fromkeys((_QUANTILES * (len(order) - 1) + 1).astype(np.int64).tolist()))

    frequent_labels = np.argsort(-np.bincount(labels), kind="stable")[:_MAX_ORDERED_CLASSES].tolist()
    if len(frequent_labels) == 2:  # the second class would give the reverse order
        frequent_labels.pop()
    prefixes = interleave_items(map(iter_prefixes, frequent_labels))
    subsets = interleave_items([([category] for category in by_weight), prefixes])
    if not is_exhaustive:
        yield from itertools.islice(subsets, 2 * len(_QUANTILES))
        return
    all_subsets = (itertools.combinations(by_weight[1:], size) for size in range(1, len(by_weight)))
    for subset in itertools.chain(subsets, *all_subsets):
        # The heaviest category goes right, so that a subset and its complement give equal conditions.
        yield [category for category in by_weight if (category in subset) != (by_weight[0] in subset)]
