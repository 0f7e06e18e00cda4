"""Each feature's best split of a leaf, found by the shared split search."""

from typing import NamedTuple

import numpy as np

from duckdb_tree.learners.stream.state import BIN_STRIDE, MAX_VALUE_BINS, StreamTreeState
from duckdb_tree.runtime.jit import Array, jit_inline, jit_internal
from duckdb_tree.training.splitting import types
from duckdb_tree.training.splitting.gain import create_search_node
from duckdb_tree.training.splitting.search import search_feature


class LeafScratch(NamedTuple):
    """One thread's buffers. The statistics are the class counts, then the row count."""

    statistics_layout: types.StatisticsLayout
    split_parameters: types.SplitParameters
    split_scratch: types.SplitScratch
    feature_layout: Array  # FEATURE_LAYOUT_DTYPE (feature,), with the current leaf's category counts
    node_sums: Array  # int64 (statistic,)
    splits: Array  # SPLIT_INFO_DTYPE (feature,)
    left_sums: Array  # int64 (feature, statistic)
    left_categories: Array  # uint16 (global bin,): each feature's start at its bin offset
    class_scores: Array  # float64 (4, class), for naive Bayes

    @classmethod
    def allocate_buffers(cls, state: StreamTreeState) -> LeafScratch:
        _, class_count, global_bin_count = state.histograms.shape
        layout = types.StatisticsLayout(class_count, class_count, class_count, class_count, is_regression=False)
        splits = np.zeros(len(state.feature_layout), types.SPLIT_INFO_DTYPE)
        splits["category_offset"] = state.feature_layout["bin_offset"]
        return cls(
            statistics_layout=layout,
            split_parameters=types.SplitParameters(),
            split_scratch=types.SplitScratch.allocate_buffers(layout, int(state.feature_layout["bin_count"].max())),
            feature_layout=state.feature_layout.copy(),
            node_sums=np.empty(class_count + 1, np.int64),
            splits=splits,
            left_sums=np.empty((len(splits), class_count + 1), np.int64),
            left_categories=np.empty(global_bin_count, np.uint16),
            class_scores=np.empty((4, class_count)),
        )


@jit_internal
def rank_features(state: StreamTreeState, leaf: int, position: int, scratch: LeafScratch) -> tuple[int, int, int]:
    """Fill `scratch.splits` for the leaf as of the stream position `position`.

    Return the best and second-best features with a positive penalized gain (-1 for none), and the leaf's class count.
    """
    sums = scratch.node_sums
    histogram = state.histograms[leaf]
    buffers = scratch.split_scratch
    for class_index in range(len(sums) - 1):
        sums[class_index] = state.observed_counts[leaf, class_index]
    sums[-1] = state.leaves[leaf].row_count
    node = create_search_node(sums, scratch.statistics_layout, scratch.split_parameters, buffers.active_statistics)
    best_feature = -1
    second_feature = -1
    for feature in range(len(scratch.splits)):
        split = scratch.splits[feature]
        layout = scratch.feature_layout[feature]
        split.penalized_gain = 0.0
        split.feature = -1
        if len(node.active_statistics) < 2 or position < state.excluded_until_row[feature]:
            continue
        bins = buffers.bins[0]
        bin_count = 0
        offset = layout.bin_offset
        is_numerical = layout.infrequent_bin < 0
        if is_numerical:
            bin_count = state.used_bin_counts[leaf, offset // BIN_STRIDE]
            for index in range(bin_count):
                bins[index] = offset + index
        first_tested_bin = MAX_VALUE_BINS if is_numerical else 0  # a numerical feature's used bins have rows
        for global_bin in range(offset + first_tested_bin, offset + layout.bin_count):  # a branchless filter
            bins[bin_count] = global_bin
            bin_count += _has_rows(histogram, node.active_statistics, global_bin)
        if bin_count < 2:
            continue
        layout.category_count = 0 if is_numerical else bin_count
        best = types.BestSplit(split, scratch.left_sums[feature], scratch.left_categories)
        source = types.FeatureHistogram(feature, histogram, bins[:bin_count])
        search_feature(source, layout, offset, node, buffers, best)
        if split.penalized_gain > get_penalized_gain(scratch, best_feature):
            second_feature = best_feature
            best_feature = feature
        elif split.penalized_gain > get_penalized_gain(scratch, second_feature):
            second_feature = feature
    return best_feature, second_feature, len(node.active_statistics)


@jit_inline
def get_penalized_gain(scratch: LeafScratch, feature: int) -> float:
    """Feature -1 denotes no split."""
    return scratch.splits[feature].penalized_gain if feature >= 0 else 0.0


@jit_inline
def _has_rows(histogram: Array, classes: Array, global_bin: int) -> bool:
    count_bits = 0
    for class_index in classes:
        count_bits |= histogram[class_index, global_bin]
    return count_bits != 0
