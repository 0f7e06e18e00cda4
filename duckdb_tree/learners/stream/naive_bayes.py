"""Naive Bayes estimated from a leaf's histograms, and its prequential comparison with the majority class."""

import numpy as np

from duckdb_tree.learners.stream.bounds import estimate_noise_gain
from duckdb_tree.learners.stream.histograms import get_category_bin
from duckdb_tree.learners.stream.split_search import LeafScratch
from duckdb_tree.learners.stream.state import BIN_STRIDE, MAX_NAIVE_BAYES_FEATURES, StreamTreeState
from duckdb_tree.learners.tempering import accumulate_losses
from duckdb_tree.runtime.intrinsics import count_less_than_32, get_address
from duckdb_tree.runtime.jit import Array, jit_inline, jit_internal, jit_kernel

_MIN_ROW_COUNT = 32  # before the first feature selection and the first prequential test
_FEATURE_SELECTION_Z_SCORE = 1.5
_PSEUDOCOUNT = 0.3  # distributed over each class's bins, so that no likelihood is 0
_BANDWIDTH_FACTOR = 0.55  # smoothing bandwidth = factor × bin count / row count ** (1 / 4)
_WARMUP_ROW_COUNT = 2048
_MAX_FULLY_TESTED_DEPTH = 2  # a short stream needs all of its rows as tests
# Primes, to avoid aliasing with a periodic stream.
_WARMUP_TEST_INTERVAL = 7
_TEST_INTERVAL = 61


@jit_inline
def is_feature_selection_due(row_count: int) -> bool:
    """True at 32, 48, 64, 96 and so on."""
    lowest_bit = row_count & -row_count
    return (row_count == lowest_bit or row_count == 3 * lowest_bit) and row_count >= _MIN_ROW_COUNT


@jit_inline
def is_prequential_test_due(row_count: int, depth: int) -> bool:
    if row_count >= _WARMUP_ROW_COUNT:
        return row_count % _TEST_INTERVAL == 0
    return row_count >= _MIN_ROW_COUNT and (depth <= _MAX_FULLY_TESTED_DEPTH or row_count % _WARMUP_TEST_INTERVAL == 0)


@jit_internal
def select_features(state: StreamTreeState, leaf: int, scratch: LeafScratch) -> None:
    """Select, by descending gain in `scratch.splits`, the features whose gain exceeds the noise gain."""
    selected = state.naive_bayes_features[leaf]
    selected_count = 0
    noise_gain = estimate_noise_gain(scratch.node_sums, _FEATURE_SELECTION_Z_SCORE)
    for feature in range(len(scratch.splits)):
        gain = scratch.splits[feature].penalized_gain
        rank = selected_count
        if gain <= noise_gain:
            continue
        while rank and gain > scratch.splits[selected[rank - 1]].penalized_gain:
            if rank < MAX_NAIVE_BAYES_FEATURES:
                selected[rank] = selected[rank - 1]
            rank -= 1
        if rank < MAX_NAIVE_BAYES_FEATURES:
            selected[rank] = feature
            selected_count = min(selected_count + 1, MAX_NAIVE_BAYES_FEATURES)
    state.leaves[leaf].naive_bayes_feature_count = selected_count


@jit_inline
def update_prequential_score(state: StreamTreeState, leaf: int, row: Array, label: int, scratch: LeafScratch) -> None:
    """Test naive Bayes and the majority class on a row of class `label`, before the leaf learns it."""
    record = state.leaves[leaf]
    scores = scratch.class_scores[0]
    likelihoods = scratch.class_scores[1]
    priors = scratch.class_scores[2]
    log_likelihoods = scratch.class_scores[3]
    inherited = state.inherited_counts[leaf]
    observed = state.observed_counts[leaf]
    for class_index in range(len(scores)):
        scores[class_index] = observed[class_index] / record.row_count
        log_likelihoods[class_index] = 1.0
    for feature in state.naive_bayes_features[leaf, : record.naive_bayes_feature_count]:
        layout = state.feature_layout[feature]
        value = row[feature]
        if layout.infrequent_bin < 0:
            numerical_index = layout.bin_offset // BIN_STRIDE
            last_bin = state.used_bin_counts[leaf, numerical_index] - 1
            bin_index = min(count_less_than_32(get_address(state.bin_edges[leaf, numerical_index]), value), last_bin)
        else:
            bin_index = get_category_bin(layout, value)
        is_known = not np.isnan(value) and bin_index != layout.infrequent_bin
        if is_known and _estimate_likelihoods(state, leaf, feature, bin_index, likelihoods):
            for class_index in range(len(scores)):
                scores[class_index] *= likelihoods[class_index]
                log_likelihoods[class_index] *= likelihoods[class_index]
    for class_index in range(len(scores)):
        log_likelihoods[class_index] = np.log(log_likelihoods[class_index])
        priors[class_index] = inherited[class_index] + observed[class_index]
    accumulate_losses(priors, log_likelihoods, label, 1.0, state.tempering_losses[leaf])
    bayes_class = 0
    majority = 0
    for index in range(len(scores)):
        if scores[index] > scores[bayes_class]:
            bayes_class = index
        if inherited[index] + observed[index] > inherited[majority] + observed[majority]:
            majority = index
    if bayes_class == label:
        record.naive_bayes_advantage += 1
    if majority == label:
        record.naive_bayes_advantage -= 1


@jit_inline
def _estimate_likelihoods(state: StreamTreeState, leaf: int, feature: int, bin_index: int, out: Array) -> bool:
    """Write P(bin | class) for each class to `out`, and return whether any row supports the estimate."""
    layout = state.feature_layout[feature]
    row_count = state.leaves[leaf].row_count
    bandwidth = 1
    first_bin = bin_index
    last_bin = bin_index
    if layout.infrequent_bin < 0:
        # Narrow bins have few rows, so smooth them with a triangular kernel that narrows as the row count grows.
        bin_count = state.used_bin_counts[leaf, layout.bin_offset // BIN_STRIDE]
        bandwidth = 1 + int(_BANDWIDTH_FACTOR * bin_count / np.sqrt(np.sqrt(row_count)))
        first_bin = max(bin_index - bandwidth + 1, 0)
        last_bin = min(bin_index + bandwidth, bin_count) - 1
    total = 0
    for class_index in range(len(out)):
        counts = state.histograms[leaf, class_index, layout.bin_offset :]
        weighted_count = 0
        if state.observed_counts[leaf, class_index]:
            for neighbor in range(first_bin, last_bin + 1):
                weighted_count += (bandwidth - abs(neighbor - bin_index)) * counts[neighbor]
        out[class_index] = weighted_count / (bandwidth * bandwidth)
        total = total + weighted_count
    marginal = total / (bandwidth * bandwidth * row_count)
    missing_bin = layout.bin_offset + layout.missing_bin
    for class_index in range(len(out)):
        non_missing_count = state.observed_counts[leaf, class_index] - state.histograms[leaf, class_index, missing_bin]
        out[class_index] = (out[class_index] + _PSEUDOCOUNT * marginal) / (non_missing_count + _PSEUDOCOUNT)
    return total > 0


@jit_kernel
def fill_likelihoods(state: StreamTreeState, leaves: Array, features: Array, bins: Array, out: Array) -> None:
    """Fill the float64 (entry_count, class_count) `out`. `leaves`, `features` and `bins` are (entry_count,)."""
    for entry in range(len(out)):
        _estimate_likelihoods(state, leaves[entry], features[entry], bins[entry], out[entry])
