"""Incremental updates of a leaf's histograms.

A numerical feature has up to MAX_VALUE_BINS bins per leaf, whose edges are observed values. Bins widen and merge but
are never divided, so their counts are exact. Most values fall in an existing bin, which one vector comparison finds.
"""

import numpy as np

from duckdb_tree.learners.stream.state import BIN_STRIDE, LOWER, MAX_VALUE_BINS, UPPER, StreamTreeState
from duckdb_tree.runtime.intrinsics import count_less_than_32, get_address, load_element
from duckdb_tree.runtime.jit import Array, Record, jit_inline, jit_internal, to_uint64

_EDGE_BYTES_PER_FEATURE = 2 * BIN_STRIDE * 8
_MAX_GAP_FRACTION = 1 / 8  # of a feature's range: no bin grows across a wider gap, since it could never be divided


@jit_inline
def get_category_bin(layout: Record, category: float) -> int:
    return layout.missing_bin if np.isnan(category) else int(category)


@jit_inline
def accumulate_row(state: StreamTreeState, leaf: int, row: Array, class_index: int) -> None:
    counts = state.histograms[leaf, class_index]
    edges_address = get_address(state.bin_edges[leaf])
    state.observed_counts[leaf, class_index] += 1
    for numerical_index in range(len(state.numerical_features)):
        value = row[to_uint64(state.numerical_features[numerical_index])]
        bin_index = count_less_than_32(edges_address, value)
        if not value >= load_element(np.float64, edges_address, BIN_STRIDE + bin_index):
            if np.isnan(value):
                bin_index = MAX_VALUE_BINS
            else:
                histogram = state.histograms[leaf]
                edges = state.bin_edges[leaf, numerical_index]
                used_counts = state.used_bin_counts[leaf]
                class_counts = state.observed_counts[leaf]
                bin_index = _insert_value(
                    value, bin_index, edges, used_counts, numerical_index, histogram, class_counts
                )
        counts[to_uint64(numerical_index * BIN_STRIDE + bin_index)] += 1
        edges_address += _EDGE_BYTES_PER_FEATURE
    for feature in state.categorical_features:
        layout = state.feature_layout[to_uint64(feature)]
        counts[to_uint64(layout.bin_offset + get_category_bin(layout, row[to_uint64(feature)]))] += 1


@jit_internal
def _insert_value(
    value: float, next_bin: int, edges: Array, used_counts: Array, feature: int, histogram: Array, class_counts: Array
) -> int:
    """Widen or create a bin for a value that no bin contains, and return its index.

    `next_bin` is the first bin above `value`, and `feature` an index among the numerical features.
    """
    bin_offset = feature * BIN_STRIDE
    if used_counts[feature] == MAX_VALUE_BINS:
        lower_bin = max(next_bin - 1, 0)
        upper_bin = min(next_bin, MAX_VALUE_BINS - 1)
        row_count = 0
        lower_row_count = 0
        upper_row_count = 0
        for class_index in range(len(class_counts)):
            row_count += class_counts[class_index]
            lower_row_count += histogram[class_index, bin_offset + lower_bin]
            upper_row_count += histogram[class_index, bin_offset + upper_bin]
        smaller_bin = lower_bin if lower_row_count < upper_row_count else upper_bin
        gap = max(edges[LOWER, smaller_bin] - value, value - edges[UPPER, smaller_bin])
        max_gap = _MAX_GAP_FRACTION * (edges[UPPER, MAX_VALUE_BINS - 1] - edges[LOWER, 0])
        # A bin stops widening at twice the mean row count. Some pair of adjacent bins then has about that many rows.
        if min(lower_row_count, upper_row_count) * MAX_VALUE_BINS <= 2 * row_count and gap <= max_gap:
            edges[LOWER, smaller_bin] = min(edges[LOWER, smaller_bin], value)
            edges[UPPER, smaller_bin] = max(edges[UPPER, smaller_bin], value)
            return smaller_bin
        merged_bin = _merge_smallest_pair(edges, histogram, bin_offset, len(class_counts), max_gap)
        used_counts[feature] -= 1
        if merged_bin == next_bin - 1:
            return merged_bin
        if merged_bin < next_bin:
            next_bin -= 1
    for index in range(used_counts[feature], next_bin, -1):
        edges[LOWER, index] = edges[LOWER, index - 1]
        edges[UPPER, index] = edges[UPPER, index - 1]
    edges[LOWER, next_bin] = edges[UPPER, next_bin] = value
    for class_index in range(len(class_counts)):
        if class_counts[class_index]:
            counts = histogram[class_index, bin_offset:]
            for index in range(used_counts[feature], next_bin, -1):
                counts[to_uint64(index)] = counts[to_uint64(index - 1)]
            counts[next_bin] = 0
    used_counts[feature] += 1
    return next_bin


@jit_inline
def _merge_smallest_pair(edges: Array, histogram: Array, bin_offset: int, class_count: int, max_gap: float) -> int:
    """Merge the two adjacent bins with the fewest rows, and return the merged bin's index."""
    merged_bin = 0
    min_pair_count = np.inf
    previous_row_count = np.inf
    for index in range(MAX_VALUE_BINS):
        row_count = 0
        for class_index in range(class_count):
            row_count += histogram[class_index, bin_offset + index]
        is_near = index > 0 and edges[LOWER, index] - edges[UPPER, index - 1] <= max_gap
        if is_near and previous_row_count + row_count < min_pair_count:
            merged_bin = index - 1
            min_pair_count = previous_row_count + row_count
        previous_row_count = float(row_count)
    edges[LOWER, merged_bin + 1] = edges[LOWER, merged_bin]
    for index in range(merged_bin, MAX_VALUE_BINS):
        edges[LOWER, index] = edges[LOWER, index + 1]
        edges[UPPER, index] = edges[UPPER, index + 1]
    for class_index in range(class_count):
        counts = histogram[class_index, bin_offset:]
        counts[merged_bin + 1] += counts[merged_bin]
        for index in range(merged_bin, MAX_VALUE_BINS - 1):
            counts[index] = counts[index + 1]
        counts[MAX_VALUE_BINS - 1] = 0
    return merged_bin


@jit_inline
def reset_leaf_statistics(state: StreamTreeState, leaf: int) -> None:
    record = state.leaves[leaf]
    record.row_count = 0
    record.naive_bayes_advantage = 0
    record.naive_bayes_feature_count = 0
    for class_index in range(state.observed_counts.shape[1]):
        counts = state.histograms[leaf, class_index]
        if state.observed_counts[leaf, class_index]:
            for index in range(len(counts)):
                counts[index] = 0
        state.observed_counts[leaf, class_index] = 0
        state.rank_sums[leaf, class_index] = 0
    for feature in range(len(state.numerical_features)):
        state.used_bin_counts[leaf, feature] = 0
        for index in range(BIN_STRIDE):
            state.bin_edges[leaf, feature, UPPER, index] = np.inf
            state.bin_edges[leaf, feature, LOWER, index] = np.nan
