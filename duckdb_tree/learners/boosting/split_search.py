"""The best split of a node with a packed gradient histogram.

Gradient, hessian and row count are the statistics of a weighted regression, whose gain is then Newton's (Chen and
Guestrin, 2016). This module only prepares each feature's bins for the shared search.
"""

from typing import NamedTuple

import numpy as np

from duckdb_tree.learners.boosting.packed_histogram import Packing, unpack_sums
from duckdb_tree.model.tree import LEAF, THRESHOLD
from duckdb_tree.runtime.hashing import combine_hash, reduce_to_range
from duckdb_tree.runtime.jit import TRUE, Array, Record, jit_inline, jit_internal, to_int64, to_uint64
from duckdb_tree.training.splitting.gain import create_search_node
from duckdb_tree.training.splitting.monotone import constrain_node, get_direction
from duckdb_tree.training.splitting.search import search_feature
from duckdb_tree.training.splitting.types import (
    BestSplit,
    Constraint,
    FeatureHistogram,
    SplitParameters,
    SplitScratch,
    StatisticsLayout,
)

GRADIENT, HESSIAN, ROW_COUNT = range(3)
_MAX_L2_UNITS = 2.0**40
_THREAD_STRIDE = 4  # the gap keeps the threads' small buffers in separate cache lines


class GradientSearch(NamedTuple):
    parameters: SplitParameters
    feature_layout: Array
    directions: Array  # from `resolve_monotone`
    features_per_split: int
    l2_regularization: float
    candidate_count: int  # a feature offers about this many evenly spaced thresholds, from a random offset
    refines_threshold: bool  # whether the best feature then offers all of its thresholds


class GradientScratch(NamedTuple):
    """The buffers of all threads. `get_thread_scratch` removes the first axis of each array."""

    split_scratch: SplitScratch
    histogram: Array  # int64 (3, max_bin_count): one feature's unpacked statistics
    prefix_sums: Array  # int64 (2, max_bin_count): by packed word
    sums: Array  # int64 (2, 3): the node's, and the left child's

    @classmethod
    def allocate_buffers(cls, thread_count: int, max_bin_count: int) -> GradientScratch:
        count = thread_count * _THREAD_STRIDE
        arrays = SplitScratch.allocate_buffers(_get_layout(), max_bin_count)
        return cls(
            split_scratch=SplitScratch(*(np.empty((count, *array.shape), array.dtype) for array in arrays)),
            histogram=np.empty((count, 3, max_bin_count), np.int64),
            prefix_sums=np.empty((count, 2, max_bin_count), np.int64),
            sums=np.empty((count, 2, 3), np.int64),
        )


class _NodeSums(NamedTuple):
    """In quantized units."""

    gradient: int
    hessian: int
    row_count: int
    l2: int


@jit_inline
def get_thread_scratch(scratch: GradientScratch, thread_index: int) -> GradientScratch:
    index = thread_index * _THREAD_STRIDE
    shared = scratch.split_scratch
    split_scratch = SplitScratch(
        shared.candidate_sums[index], shared.running_sums[index], shared.active_statistics[index], shared.bins[index]
    )
    return GradientScratch(split_scratch, scratch.histogram[index], scratch.prefix_sums[index], scratch.sums[index])


@jit_internal
def find_gradient_split(
    search: GradientSearch,
    packing: Packing,
    dispersion: float,
    packed: Array,
    node: Record,
    scratch: GradientScratch,
    split: Record,
    left_categories: Array,
) -> None:
    """Write the best split of the histogram `packed` to `split`.

    It reads the node's `seed` and its bounds `lower` and `upper`, and sets its `left_sample_count` and, for a
    threshold, its `left_value` and `right_value`. `dispersion` is the mean gain of one split of pure noise.
    All are in quantized units.
    """
    sums = _sum_node(search, packing, packed)
    split.kind = LEAF
    split.feature = -1
    split.penalized_gain = -np.inf
    split.sum_squared_error = dispersion * (sums.row_count - 1)
    best = BestSplit(split, scratch.sums[1], left_categories)
    feature_count = len(search.feature_layout)
    unsampled_count = search.features_per_split
    best_stride = 1

    # The last step searches the best feature again. It shares the loop so that the search is compiled once.
    for step in range(feature_count + 1):
        random_bits = combine_hash(node.seed, step)
        is_refinement = step == feature_count
        if is_refinement:
            if not search.refines_threshold or best_stride == 1:
                break
            feature = to_int64(split.feature)
            split.penalized_gain = -np.inf
        elif reduce_to_range(random_bits, feature_count - step) < unsampled_count:  # Knuth's selection sampling
            feature = step
            unsampled_count -= 1
        else:
            continue

        layout = search.feature_layout[feature]
        bins = scratch.split_scratch.bins[0]
        bins = bins[: _find_nonempty_bins(packed, packing.word_count, layout, scratch.prefix_sums, bins)]
        if len(bins) < 2:
            continue
        stride = 1 if is_refinement or layout.category_count else (len(bins) - 2) // search.candidate_count + 1
        first_position = ((random_bits >> 32 & 0xFFFF) * stride) >> 16
        bins = bins[: _merge_bins(packing, scratch, layout, bins, first_position, stride)]
        _add_penalty(sums, layout, bins, scratch)
        statistics = scratch.split_scratch.active_statistics
        search_node = create_search_node(scratch.sums[0], _get_layout(), search.parameters, statistics)
        constraint = Constraint(get_direction(search.directions, feature), node.lower, node.upper)
        search_node = constrain_node(search_node, constraint, to_int64(0))
        previous_gain = split.penalized_gain
        source = FeatureHistogram(feature, scratch.histogram, bins)
        search_feature(source, layout, to_int64(0), search_node, scratch.split_scratch, best)
        if split.penalized_gain > previous_gain:
            best_stride = stride

    # The search compared the children with a parent that has both of their penalties, but it has only one.
    parent_excess = (
        float(sums.gradient) * sums.gradient * (1 / (sums.hessian + sums.l2) - 1 / (sums.hessian + 2 * sums.l2))
    )
    split.gain = split.penalized_gain - parent_excess
    if split.gain <= 0:
        split.kind = LEAF
    if split.kind != LEAF:
        left_gradient = best.left_sums[GRADIENT]
        left_hessian = best.left_sums[HESSIAN]
        node.left_sample_count = best.left_sums[ROW_COUNT]
        node.left_value = left_gradient / left_hessian
        node.right_value = (sums.gradient - left_gradient) / (sums.hessian + 2 * sums.l2 - left_hessian)
        _center_threshold(split, search.feature_layout[split.feature], packed)


@jit_inline
def _get_layout() -> StatisticsLayout:
    return StatisticsLayout(to_int64(1), to_int64(3), to_int64(HESSIAN), to_int64(ROW_COUNT), TRUE)


@jit_inline
def _sum_node(search: GradientSearch, packing: Packing, packed: Array) -> _NodeSums:
    """Any feature's bins add up to the node."""
    first_word = 0
    last_word = 0
    for bin_index in range(search.feature_layout[0].bin_count):
        first_word += packed[0, bin_index]
        last_word += packed[packing.word_count - 1, bin_index]
    gradient, hessian, row_count = unpack_sums(packing, first_word, last_word)
    l2 = int(min(search.l2_regularization * packing.hessian_scale, _MAX_L2_UNITS) + 0.5)
    return _NodeSums(gradient, hessian, row_count, l2)


@jit_inline
def _add_penalty(node: _NodeSums, layout: Record, bins: Array, scratch: GradientScratch) -> None:
    """Express the L2 penalty as pseudo-rows in `scratch.histogram`, and write the node's sums with them."""
    sums = scratch.sums[0]
    sums[ROW_COUNT] = node.row_count
    if layout.category_count:  # each category is shrunk towards the node's mean
        gradient = int(node.l2 * (node.gradient / node.hessian))
        for bin_index in bins:
            scratch.histogram[GRADIENT, bin_index] += gradient
            scratch.histogram[HESSIAN, bin_index] += node.l2
        sums[GRADIENT] = node.gradient + len(bins) * gradient
        sums[HESSIAN] = node.hessian + len(bins) * node.l2
    else:  # the first bin is on the left of every threshold, and the remainder on the right
        scratch.histogram[HESSIAN, bins[0]] += node.l2
        sums[GRADIENT] = node.gradient
        sums[HESSIAN] = node.hessian + 2 * node.l2


@jit_inline
def _find_nonempty_bins(packed: Array, word_count: int, layout: Record, all_prefix_sums: Array, bins: Array) -> int:
    """List them in `bins`, and return their count. Also fill `GradientScratch.prefix_sums`."""
    count = to_uint64(0)
    for word_index in range(word_count):
        words = packed[word_index, layout.bin_offset :]
        prefix_sums = all_prefix_sums[word_index]
        total = 0
        count = to_uint64(0)
        for bin_index in range(layout.bin_count):
            word = words[bin_index]
            total += word
            prefix_sums[bin_index] = total
            bins[count] = bin_index  # kept only if the count advances, which avoids a branch
            count += to_uint64(word != 0)
    return to_int64(count)


@jit_inline
def _merge_bins(
    packing: Packing, scratch: GradientScratch, layout: Record, bins: Array, first_position: int, stride: int
) -> int:
    """Unpack runs of `stride` non-empty bins into the last bin of each. List those in `bins`, and return the count."""
    last_value_position = len(bins) - 2 if bins[-1] == layout.missing_bin else len(bins) - 1
    first_words = scratch.prefix_sums[0]
    last_words = scratch.prefix_sums[packing.word_count - 1]
    previous_first_word = 0
    previous_last_word = 0
    count = 0
    position = min(first_position, last_value_position)
    while position < len(bins):
        index = to_uint64(bins[to_uint64(position)])
        first_word = first_words[index]
        last_word = last_words[index]
        gradient, hessian, row_count = unpack_sums(
            packing, first_word - previous_first_word, last_word - previous_last_word
        )
        scratch.histogram[GRADIENT, index] = gradient
        scratch.histogram[HESSIAN, index] = hessian
        scratch.histogram[ROW_COUNT, index] = row_count
        bins[to_uint64(count)] = index
        count += 1
        previous_first_word = first_word
        previous_last_word = last_word
        position = max(min(position + stride, last_value_position), position + 1)
    return count


@jit_inline
def _center_threshold(split: Record, layout: Record, packed: Array) -> None:
    """Put a threshold between adjacent bins, so that rows outside the sample are routed as `predict` routes them."""
    split.saw_missing = layout.missing_bin >= 0
    if split.kind == THRESHOLD:
        right_bin = split.left_bin + 1
        while not packed[0, layout.bin_offset + right_bin]:
            right_bin += 1
        split.left_bin = (split.left_bin + right_bin - 1) // 2
        split.right_bin = split.left_bin + 1
