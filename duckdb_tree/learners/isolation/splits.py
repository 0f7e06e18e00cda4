"""The kernels that choose a node's split: at random, or where its rows depart most from independent columns.

A split is a SPLIT_INFO_DTYPE record, with the bits of the values around its threshold, as for a presorted feature.
Missing values, and infrequent and unseen categories, go right.
"""

from typing import NamedTuple

import numpy as np

from duckdb_tree.learners.isolation.rows import TrainingRows
from duckdb_tree.model.tree import CATEGORICAL, IS_MISSING, LEAF, THRESHOLD
from duckdb_tree.runtime.hashing import combine_hash, reduce_to_range
from duckdb_tree.runtime.intrinsics import bits_to_float, float_to_bits
from duckdb_tree.runtime.jit import Array, Record, jit_inline, jit_internal

_MISSING_SPLIT_PROBABILITY = 0.25  # in a node that could also split on the values
_MAX_MAGNITUDE = 1e307  # the difference of two such values is finite
_CHANCE_GAIN_PER_CATEGORY = 0.5


class SplitScratch(NamedTuple):
    observed_counts: Array  # float64 (max_bin_count,): the node's rows in each bin of one feature
    reachable_counts: Array  # float64 (max_bin_count,): all training rows in each bin that can reach the node
    categories: Array  # int32: the ascending left categories of each split, one list after another


@jit_inline
def goes_left(split: Record, categories: Array, value: float) -> bool:
    if np.isnan(value):
        return split.missing_goes_left != 0
    if split.kind == THRESHOLD:
        return value <= bits_to_float(split.left_bin)
    if split.kind == IS_MISSING:
        return True
    first = split.category_offset
    count = split.category_count
    while count > 1:  # a binary search
        half = count >> 1
        first += half if categories[first + half] <= value else 0
        count -= half
    return categories[first] == value


@jit_inline
def _draw_fraction(seed: int, index: int) -> float:
    return (combine_hash(seed, index) & 0xFFFFFFFF) / 2.0**32


@jit_inline
def _set_threshold(split: Record, low: float, high: float) -> None:
    split.kind = THRESHOLD
    split.left_bin = float_to_bits(low)
    split.right_bin = float_to_bits(high)


@jit_inline
def _count_bins(data: TrainingRows, feature: int, rows: Array, out: Array) -> None:
    for index in range(data.features[feature].bin_stop - data.features[feature].bin_start):
        out[index] = 0
    bin_indices = data.bin_indices[feature]
    for row in rows:
        out[bin_indices[row]] += 1


@jit_internal
def draw_split(
    data: TrainingRows, feature: int, rows: Array, at_quantile: bool, seed: int, scratch: SplitScratch, split: Record
) -> None:
    """Write a random split that leaves rows on both sides, or LEAF if there is none on this feature.

    A threshold is uniform in the rows' range or, with `at_quantile`, the upper bound of a random row's bin.
    """
    values = data.values[feature]
    min_value = np.inf
    max_value = -np.inf
    missing_count = 0
    for row in rows:
        value = values[row]
        min_value = value if value < min_value else min_value
        max_value = value if value > max_value else max_value
        missing_count += np.isnan(value)
    split.feature = feature
    split.kind = IS_MISSING if 0 < missing_count < len(rows) else LEAF
    if min_value >= max_value or (missing_count and _draw_fraction(seed, 0) < _MISSING_SPLIT_PROBABILITY):
        return
    if data.features[feature].is_categorical:
        _draw_categories(data, feature, rows, min_value, max_value, seed, scratch, split)
        return
    if at_quantile:
        row = rows[reduce_to_range(combine_hash(seed, 1), len(rows))]
        pivot = data.bins[data.features[feature].bin_start + data.bin_indices[feature, row]].max_value
    else:
        start = max(min_value, -_MAX_MAGNITUDE)
        pivot = start + _draw_fraction(seed, 1) * (min(max_value, _MAX_MAGNITUDE) - start)
    if not min_value <= pivot < max_value:
        pivot = min_value
    low = min_value
    high = max_value
    for row in rows:
        value = values[row]
        low = max(low, value if value <= pivot else min_value)
        high = min(high, value if value > pivot else max_value)
    _set_threshold(split, low, high)


@jit_inline
def _draw_categories(
    data: TrainingRows,
    feature: int,
    rows: Array,
    min_category: float,
    max_category: float,
    seed: int,
    scratch: SplitScratch,
    split: Record,
) -> None:
    """Send the first category left, the last one right, and each other one to a random side."""
    _count_bins(data, feature, rows, scratch.observed_counts)
    split.kind = CATEGORICAL
    split.category_count = 0
    for category in range(int(min_category), int(max_category)):
        is_left = category == min_category or _draw_fraction(seed, 2 + category) < 0.5
        if is_left and scratch.observed_counts[category]:
            scratch.categories[split.category_offset + split.category_count] = category
            split.category_count += 1


@jit_inline
def _compute_gain(row_count: int, observed_fraction: float, expected_fraction: float) -> float:
    """Return the row count times the squared Hellinger distance between the two divisions: about χ² / 4.

    Unlike χ², it is largest for a child that has no rows although many are expected.
    """
    if not 0 < expected_fraction < 1:
        return 0.0
    overlap = np.sqrt(observed_fraction * expected_fraction)
    overlap += np.sqrt((1 - observed_fraction) * (1 - expected_fraction))
    return 2 * row_count * (1 - overlap)


@jit_internal
def improve_split(data: TrainingRows, feature: int, rows: Array, scratch: SplitScratch, split: Record) -> None:
    """Replace `split` if one on this feature has a higher gain. `scratch.reachable_counts` must be the feature's."""
    layout = data.features[feature]
    bins = data.bins[layout.bin_start : layout.bin_stop]
    observed = scratch.observed_counts
    reachable = scratch.reachable_counts
    _count_bins(data, feature, rows, observed)
    reachable_total = 0.0
    for index in range(len(bins)):
        reachable_total += reachable[index]
    if not reachable_total:
        return
    missing_bin = len(bins) - 1
    gain = _compute_gain(len(rows), observed[missing_bin] / len(rows), reachable[missing_bin] / reachable_total)
    if gain > split.gain:
        split.gain = gain
        split.feature = feature
        split.kind = IS_MISSING
    if layout.is_categorical:
        # The left child gets the categories that have any rows, or those that have more than expected.
        _try_categories(layout, feature, len(rows), reachable_total, 0.0, scratch, split)
        _try_categories(layout, feature, len(rows), reachable_total, len(rows) / reachable_total, scratch, split)
        return
    observed_left = 0.0
    reachable_left = 0.0
    for index in range(missing_bin - 1):
        observed_left += observed[index]
        reachable_left += reachable[index]
        if not observed[index] and not observed[index + 1]:  # the best threshold is next to a row
            continue
        gain = _compute_gain(len(rows), observed_left / len(rows), reachable_left / reachable_total)
        if gain > split.gain:
            split.gain = gain
            split.feature = feature
            _set_threshold(split, bins[index].max_value, bins[index + 1].min_value)


@jit_internal
def _try_categories(
    layout: Record,
    feature: int,
    row_count: int,
    reachable_total: float,
    min_ratio: float,
    scratch: SplitScratch,
    split: Record,
) -> None:
    """Try the split whose left categories have over `min_ratio` observed rows for each reachable one."""
    observed = scratch.observed_counts
    reachable = scratch.reachable_counts
    observed_left = 0.0
    reachable_left = 0.0
    reachable_category_count = 0
    for category in range(layout.category_count):
        reachable_category_count += reachable[category] > 0
        if observed[category] > min_ratio * reachable[category]:
            observed_left += observed[category]
            reachable_left += reachable[category]
    gain = _compute_gain(row_count, observed_left / row_count, reachable_left / reachable_total)
    gain -= _CHANCE_GAIN_PER_CATEGORY * max(reachable_category_count - 2, 0)
    if gain <= split.gain:
        return
    split.gain = gain
    split.feature = feature
    split.kind = CATEGORICAL
    split.category_count = 0
    for category in range(layout.category_count):
        if observed[category] > min_ratio * reachable[category]:
            scratch.categories[split.category_offset + split.category_count] = category
            split.category_count += 1
