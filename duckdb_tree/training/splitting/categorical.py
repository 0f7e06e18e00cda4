"""Splits of a categorical feature into two subsets. The missing values count as one more category.

The model lists the left subset, so that is the one with less weight: a category that the node never saw goes right.
Infrequent categories are not listed, so they go right too.
"""

import numpy as np

from duckdb_tree.model.tree import CATEGORICAL, IS_MISSING
from duckdb_tree.runtime.intrinsics import allocate_stack, bits_to_float, float_to_bits, view_array
from duckdb_tree.runtime.jit import FALSE, Array, Record, jit_inline, jit_internal
from duckdb_tree.training.splitting.bounds import GAIN_TOLERANCE, has_exact_weights
from duckdb_tree.training.splitting.gain import (
    NO_GAIN,
    count_targets,
    estimate_noise_gain,
    find_best_candidate,
    is_better_split,
)
from duckdb_tree.training.splitting.numerical import find_best_prefix, subtract_bins
from duckdb_tree.training.splitting.types import BestSplit, FeatureHistogram, SearchNode, SplitScratch

MAX_EXHAUSTIVE_CATEGORIES = 10  # up to this count, every subset is evaluated and there is no cardinality penalty
_MAX_ITERATIONS = 4
_MIN_GAIN_TO_PENALTY_RATIO = 0.8  # a lower gain is noise, and ends the iteration
_SORT_KEY_BITS = 24  # the precision to which projections are sorted
_MAX_RANK_SORT_LENGTH = 96
_RADIX_COUNTER_BYTES = 4 * 256


@jit_inline
def search_subsets(
    source: FeatureHistogram, layout: Record, bin_offset: int, node: SearchNode, scratch: SplitScratch, best: BestSplit
) -> None:
    """The categorical case of `search_feature`. Permutes `source.bins`."""
    histogram = source.histogram
    bins = source.bins
    split = best.split
    missing_bin = bin_offset + layout.missing_bin if layout.missing_bin >= 0 else -1
    has_missing = bins[-1] == missing_bin
    last_value_bin = bins[-2] if has_missing else bins[-1]
    has_infrequent = layout.infrequent_bin >= 0 and last_value_bin == bin_offset + layout.infrequent_bin
    missing_gain = NO_GAIN
    if has_infrequent and has_missing:
        bins[-2], bins[-1] = bins[-1], bins[-2]
        # An IS_MISSING split lists no category, so the infrequent bin may be on its lighter side.
        missing_gain = _scan_prefixes(histogram, bins[-2:-1], node, scratch, FALSE)[0]
    penalty = 0.0
    if layout.category_count > MAX_EXHAUSTIVE_CATEGORIES:
        penalty = (len(bins) - 1) * estimate_noise_gain(node, split.sum_squared_error)
    max_gain = _initialize_direction(histogram, bins, node, scratch.running_sums[1])
    if max_gain - penalty < split.penalized_gain:
        gain = NO_GAIN
        left_count = 0
    elif len(bins) <= MAX_EXHAUSTIVE_CATEGORIES + 1:
        gain, left_count = _search_all_subsets(histogram, bins, node, scratch, has_infrequent)
    else:
        gain, left_count = _search_sorted_subsets(histogram, bins, node, scratch, has_infrequent, penalty)
    penalized_gain = gain - penalty
    left_bins = bins[:left_count]
    right_bins = bins[left_count:]
    if missing_gain != NO_GAIN and (gain == NO_GAIN or missing_gain >= penalized_gain):
        gain = missing_gain
        penalized_gain = missing_gain
        left_bins = bins[:1]
        for position in range(len(bins)):  # swap, because the caller zeroes its histogram through `bins`
            if bins[position] == missing_bin:
                bins[0], bins[position] = missing_bin, bins[0]
    if gain == NO_GAIN or not is_better_split(split, penalized_gain, source.feature):
        return
    split.gain = gain
    split.penalized_gain = penalized_gain
    split.feature = source.feature
    split.saw_missing = has_missing
    _write_subsets(histogram, left_bins, right_bins, missing_bin, bin_offset, node, best)


@jit_inline
def _write_subsets(
    histogram: Array,
    left_bins: Array,
    right_bins: Array,
    missing_bin: int,
    bin_offset: int,
    node: SearchNode,
    best: BestSplit,
) -> None:
    """Complete `best`. The subsets are swapped if the left one is the heavier, or has only the missing values."""
    split = best.split
    left_sums = best.left_sums
    split.kind = CATEGORICAL
    split.left_bin = -1
    split.category_count = 0
    split.missing_goes_left = False
    if len(left_bins) == 1 and left_bins[0] == missing_bin:
        left_bins, right_bins = right_bins, left_bins
    subtract_bins(node.sums, histogram, right_bins, node, left_sums)
    if len(right_bins) == 1 and right_bins[0] == missing_bin:
        split.kind = IS_MISSING
        return
    if 2 * left_sums[node.layout.weight_index] > node.sums[node.layout.weight_index]:
        left_bins, right_bins = right_bins, left_bins
        subtract_bins(node.sums, histogram, right_bins, node, left_sums)
    for bin_index in left_bins:
        if bin_index == missing_bin:
            split.missing_goes_left = True
        else:
            best.left_categories[split.category_offset + split.category_count] = bin_index - bin_offset
            split.category_count += 1


@jit_inline
def _scan_prefixes(
    histogram: Array, bins: Array, node: SearchNode, scratch: SplitScratch, require_lighter: bool
) -> tuple[float, int]:
    prefix_sums = scratch.running_sums[0]
    for statistic in node.active_statistics:
        prefix_sums[statistic] = 0
    return find_best_prefix(histogram, bins, prefix_sums, scratch.candidate_sums, node, require_lighter)


@jit_inline
def _search_all_subsets(
    histogram: Array, bins: Array, node: SearchNode, scratch: SplitScratch, has_infrequent: bool
) -> tuple[float, int]:
    """Move the best left subset to the front of `bins`, and return its gain and size. The last bin stays right."""
    bit_count = len(bins) - 1
    for statistic in node.active_statistics:
        subset_sums = scratch.candidate_sums[statistic]
        subset_sums[0] = 0.0
        for bit in range(bit_count):
            bin_sum = float(histogram[statistic, bins[bit]])
            sums_with_bin = subset_sums[1 << bit :]
            for subset in range(1 << bit):
                sums_with_bin[subset] = subset_sums[subset] + bin_sum
    gain, subset = find_best_candidate(scratch.candidate_sums, 1 << bit_count, node, has_infrequent)
    left_count = 0
    for bit in range(bit_count):
        if subset >> bit & 1:
            bins[left_count], bins[bit] = bins[bit], bins[left_count]
            left_count += 1
    return gain, left_count


@jit_inline
def _search_sorted_subsets(
    histogram: Array, bins: Array, node: SearchNode, scratch: SplitScratch, has_infrequent: bool, penalty: float
) -> tuple[float, int]:
    """Like `_search_all_subsets`, but sort the bins along a direction in class space and evaluate each prefix.

    That is optimal for two classes and for regression (Breiman et al., 1984). With more classes, the direction starts
    at the class that varies most and then follows the difference between the best two subsets so far, as in 2-means.
    """
    free_bins = bins[:-1] if has_infrequent else bins  # the infrequent bin is last, and stays right
    sorted_bins = scratch.bins[1][: len(free_bins)]
    order_count = 2 if has_infrequent else 1  # it can be beyond either end, so the reverse order is scanned too
    targets = node.active_statistics[: count_targets(node)]
    weight_index = node.layout.weight_index
    direction = scratch.running_sums[1]  # the bits of doubles, from `_initialize_direction`
    best_gain = NO_GAIN
    left_count = 0
    for _ in range(_MAX_ITERATIONS):
        _sort_by_projection(histogram, free_bins, direction, node, sorted_bins, scratch.bins[2])
        previous_gain = best_gain
        for _ in range(order_count):
            gain, position = _scan_prefixes(histogram, sorted_bins, node, scratch, has_infrequent)
            if gain > best_gain:
                best_gain = gain
                left_count = position + 1
                for index in range(len(free_bins)):
                    free_bins[index] = sorted_bins[index]
            for index in range(len(free_bins) // 2):
                opposite = len(free_bins) - 1 - index
                sorted_bins[index], sorted_bins[opposite] = sorted_bins[opposite], sorted_bins[index]
        if len(targets) <= 2 or best_gain == previous_gain or best_gain < _MIN_GAIN_TO_PENALTY_RATIO * penalty:
            break
        right_sums = scratch.running_sums[2]
        subtract_bins(node.sums, histogram, free_bins[:left_count], node, right_sums)
        for statistic in targets:
            probability = node.sums[statistic] / node.sums[weight_index]
            direction[statistic] = float_to_bits(right_sums[statistic] / right_sums[weight_index] - probability)
    return best_gain, left_count


@jit_inline
def _get_bin_weight(histogram: Array, bin_index: int, node: SearchNode) -> int:
    if node.layout.stored_count > node.layout.target_count:
        return histogram[node.layout.weight_index, bin_index]
    weight = 0
    for statistic in node.active_statistics:
        weight += histogram[statistic, bin_index]
    return weight


@jit_internal
def _initialize_direction(histogram: Array, bins: Array, node: SearchNode, out: Array) -> float:
    """Write the unit vector of the class whose probability has the greatest variance between the bins.

    Return an upper bound on the gain of any subset: the gain of a split with a child for each bin.
    """
    targets = node.active_statistics[: count_targets(node)]
    node_weight = node.sums[node.layout.weight_index]
    is_bounded = has_exact_weights(node) and not node.parameters.is_entropy
    for statistic in targets:
        out[statistic] = 0
    is_multiclass = len(targets) > 2
    if is_bounded or is_multiclass:
        for bin_index in bins:
            weight = _get_bin_weight(histogram, bin_index, node)
            for statistic in targets:
                residual = histogram[statistic, bin_index] - weight * (node.sums[statistic] / node_weight)
                out[statistic] = float_to_bits(bits_to_float(out[statistic]) + residual * residual / weight)
    best_class = targets[0]
    max_gain = 0.0
    for statistic in targets:
        if is_multiclass and out[statistic] > out[best_class]:  # non-negative doubles sort as their bits do
            best_class = statistic
        variance_sum = bits_to_float(out[statistic])
        total = float(node.sums[statistic])
        max_gain += variance_sum + GAIN_TOLERANCE * (variance_sum + total * total / node_weight)
    for statistic in targets:
        out[statistic] = float_to_bits(1.0 if statistic == best_class else 0.0)
    return max_gain if is_bounded else np.inf


@jit_internal
def _sort_by_projection(
    histogram: Array, bins: Array, direction: Array, node: SearchNode, out: Array, keys: Array
) -> None:
    """Write `bins` to `out`, ordered by the projection of their class probabilities on `direction`."""
    targets = node.active_statistics[: count_targets(node)]
    min_value = np.inf
    max_value = -np.inf
    for index in range(len(bins)):
        projection = 0.0
        for statistic in targets:
            projection += bits_to_float(direction[statistic]) * histogram[statistic, bins[index]]
        projection /= _get_bin_weight(histogram, bins[index], node)
        keys[index] = float_to_bits(projection)
        min_value = min(min_value, projection)
        max_value = max(max_value, projection)
    scale = (2**_SORT_KEY_BITS - 1) / (max_value - min_value) if max_value > min_value else 0.0
    for index in range(len(bins)):
        keys[index] = int((bits_to_float(keys[index]) - min_value) * scale) << 32 | bins[index]
    _sort_by_high_bits(keys[: len(bins)], out)
    for index in range(len(bins)):
        out[index] &= 0xFFFFFFFF


@jit_inline
def _sort_by_high_bits(keys: Array, out: Array) -> None:
    """Sort stably by the bits from 32 up, overwriting `keys`. numba's own sorts allocate, and are slower."""
    if len(keys) <= _MAX_RANK_SORT_LENGTH:  # a key's rank is the count of smaller keys, which is vectorized
        for index in range(len(keys)):
            rank = 0
            key = keys[index] >> 32 << 32 | index
            for other in range(len(keys)):
                rank += (keys[other] >> 32 << 32 | other) < key
            out[rank] = keys[index]
        return
    offsets = view_array(np.uint32, allocate_stack(_RADIX_COUNTER_BYTES), 256)
    for shift in range(32, 32 + _SORT_KEY_BITS, 8):  # an odd number of radix passes, so the last one writes to `out`
        for digit in range(256):
            offsets[digit] = 0
        for key in keys:
            offsets[key >> shift & 255] += 1
        total = 0
        for digit in range(256):
            digit_count = offsets[digit]
            offsets[digit] = total
            total += digit_count
        for key in keys:
            out[offsets[key >> shift & 255]] = key
            offsets[key >> shift & 255] += 1
        keys, out = out, keys
