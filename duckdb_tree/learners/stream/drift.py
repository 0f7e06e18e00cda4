"""Splitting a leaf of a sorted or drifting stream.

Children normally start with empty histograms, since later rows resemble earlier ones. Under drift they do not, and a
child could never separate the classes that stopped arriving from new ones, so it keeps its part of the histograms.
"""

import numpy as np

from duckdb_tree.learners.stream.histograms import reset_leaf_statistics
from duckdb_tree.learners.stream.routing import value_goes_right
from duckdb_tree.learners.stream.state import BIN_STRIDE, LOWER, MAX_NAIVE_BAYES_FEATURES, UPPER, StreamTreeState
from duckdb_tree.runtime.jit import Array, jit_inline, jit_internal

_MIN_STATISTIC = 30  # plus 2 for each class, which a stationary stream exceeds with a probability under 1e-7
_MIN_EFFECT_SIZE = 0.1  # the statistic divided by row count × Gini impurity
_MIN_BIN_COUNT = 4


@jit_internal
def has_drift(state: StreamTreeState, leaf: int) -> bool:
    """Apply the Kruskal-Wallis test to the arrival ranks of the classes."""
    row_count = float(state.leaves[leaf].row_count)
    statistic = 0.0
    impurity_sum = 0.0
    class_count = 0
    for class_index in range(state.observed_counts.shape[1]):
        count = state.observed_counts[leaf, class_index]
        if count > 0:
            deviation = state.rank_sums[leaf, class_index] / count - (row_count - 1) / 2
            statistic += 12 * count * deviation * deviation / (row_count * (row_count + 1))
            impurity_sum += count * (1 - count / row_count)
            class_count += 1
    return statistic > max(_MIN_STATISTIC + 2.0 * class_count, _MIN_EFFECT_SIZE * impurity_sum)


@jit_internal
def divide_histograms(state: StreamTreeState, leaf: int, sibling: int, left_sums: Array) -> None:
    """Move the observed rows that the split of `leaf` sends right to the empty `sibling`.

    The split's feature is divided exactly, and every other in each class's proportion.
    """
    node_index = state.leaves[leaf].node
    row_count = state.leaves[leaf].row_count
    state.leaves[leaf].row_count = left_sums[-1]
    state.leaves[sibling].row_count = row_count - left_sums[-1]
    for feature in range(len(state.feature_layout)):
        layout = state.feature_layout[feature]
        for class_index in range(len(left_sums) - 1):
            observed = state.observed_counts[leaf, class_index]
            if not observed:
                continue
            cumulative_count = 0
            left_total = 0
            for bin_index in range(layout.bin_count):
                count = state.histograms[leaf, class_index, layout.bin_offset + bin_index]
                cumulative_count += count  # rounding the cumulative count keeps the class's total exact
                left_count = int(np.floor(cumulative_count * (left_sums[class_index] / observed) + 0.5)) - left_total
                if feature == state.nodes[node_index].feature:
                    value = np.nan if bin_index == layout.missing_bin else float(bin_index)
                    if layout.infrequent_bin < 0:  # NaN in the missing bin
                        value = state.bin_edges[leaf, layout.bin_offset // BIN_STRIDE, LOWER, bin_index]
                    left_count = 0 if value_goes_right(state.nodes, state.left_categories, node_index, value) else count
                state.histograms[leaf, class_index, layout.bin_offset + bin_index] = left_count
                state.histograms[sibling, class_index, layout.bin_offset + bin_index] = count - left_count
                left_total += left_count
    for class_index in range(len(left_sums) - 1):
        state.observed_counts[sibling, class_index] = state.observed_counts[leaf, class_index] - left_sums[class_index]
        state.observed_counts[leaf, class_index] = left_sums[class_index]
    for rank in range(MAX_NAIVE_BAYES_FEATURES):
        state.naive_bayes_features[sibling, rank] = state.naive_bayes_features[leaf, rank]
    for child in (sibling, leaf):  # in this order, since `leaf` is the source
        record = state.leaves[child]
        record.naive_bayes_advantage = 0
        record.naive_bayes_feature_count = state.leaves[leaf].naive_bayes_feature_count
        for class_index in range(len(left_sums) - 1):  # the rows tie at the middle rank
            state.rank_sums[child, class_index] = state.observed_counts[child, class_index] * (record.row_count - 1) / 2
        for numerical_index in range(len(state.numerical_features)):
            _remove_empty_bins(state, leaf, child, numerical_index)
        if _has_coarse_bins(state, child, state.nodes[node_index].feature):
            for class_index in range(len(left_sums) - 1):
                state.inherited_counts[child, class_index] += state.observed_counts[child, class_index]
            reset_leaf_statistics(state, child)


@jit_inline
def _has_coarse_bins(state: StreamTreeState, leaf: int, feature: int) -> bool:
    """Bins are never divided, so a few wide ones would rule out most further splits on the feature."""
    layout = state.feature_layout[feature]
    has_wide_bin = False
    if layout.infrequent_bin >= 0:
        return False
    index = layout.bin_offset // BIN_STRIDE
    for bin_index in range(state.used_bin_counts[leaf, index]):
        has_wide_bin |= state.bin_edges[leaf, index, LOWER, bin_index] < state.bin_edges[leaf, index, UPPER, bin_index]
    return has_wide_bin and state.used_bin_counts[leaf, index] < _MIN_BIN_COUNT


@jit_inline
def _remove_empty_bins(state: StreamTreeState, source: int, child: int, feature: int) -> None:
    """Compact the child's bins of a numerical feature, whose edges and number are those of the leaf `source`."""
    histogram = state.histograms[child]
    edges = state.bin_edges[child, feature]
    offset = feature * BIN_STRIDE
    used_count = 0
    for index in range(state.used_bin_counts[source, feature]):
        row_count = 0
        for class_index in range(len(histogram)):
            count = histogram[class_index, offset + index]
            histogram[class_index, offset + index] = 0
            histogram[class_index, offset + used_count] = count
            row_count = row_count + count
        for side in (UPPER, LOWER):
            edges[side, used_count] = state.bin_edges[source, feature, side, index]
        if row_count > 0:
            used_count += 1
    for index in range(used_count, BIN_STRIDE):
        edges[UPPER, index] = np.inf
        edges[LOWER, index] = np.nan
    state.used_bin_counts[child, feature] = used_count
