"""The pass over a node's features that finds the entries of its likelihood tables and its candidate splits."""

from typing import NamedTuple

import numpy as np

from duckdb_tree.learners.nbtree import discretization
from duckdb_tree.learners.nbtree.discretization import compute_entropy, count_rows, sum_bins
from duckdb_tree.learners.nbtree.training_data import (
    FIRST_ENTRY_FIELD,
    FIRST_TABLE_ENTRY,
    FOLD_FIELD,
    IGNORED_ENTRY,
    LABEL_FIELD,
    PRIOR_ENTRY,
    NBTreeTrainingData,
    get_encoded_rows,
)
from duckdb_tree.model.tree import CATEGORICAL, LEAF
from duckdb_tree.runtime.jit import Array, Record, jit_inline, jit_internal, jit_kernel, to_int64, to_uint64
from duckdb_tree.training.histogram.feature_sums import accumulate_sparse_histogram
from duckdb_tree.training.objective.target import get_row_weight
from duckdb_tree.training.splitting import numerical, types
from duckdb_tree.training.splitting.gain import count_targets, create_search_node, is_better_split
from duckdb_tree.training.splitting.types import BestSplit, FeatureHistogram, SearchNode, SplitParameters, SplitScratch

MAX_CANDIDATE_SPLITS = 32  # evaluating a split on every feature would cost rows × features²
_MAX_UNTESTED_CATEGORIES = 32  # a feature with more gets a likelihood table only if it passes the test for noise


class NodeCandidates(NamedTuple):
    """The discretizations and candidate splits of a batch of nodes."""

    nodes: Array  # NODE_DTYPE (node_count,)
    entries: Array  # ENTRY_DTYPE: each node's start at its `entry_offset`
    sums: Array  # int64 (node_count, statistic_count)
    splits: Array  # SPLIT_INFO_DTYPE (node_count, MAX_CANDIDATE_SPLITS + 1): LEAF if unused, as at least one is


class CandidateScratch(NamedTuple):
    """Per-thread buffers."""

    split_scratch: SplitScratch
    parameters: SplitParameters
    histogram: Array  # of one feature; zeroed between uses
    sum_buffers: Array  # (2, statistic_count)
    active_statistics: Array  # of the node; the discretization overwrites those of `split_scratch`
    table_features: Array  # the features that have a likelihood table in the node
    entry_by_bin: Array  # indexed by global bin

    @classmethod
    def allocate_buffers(cls, data: NBTreeTrainingData) -> CandidateScratch:
        max_bin_count = int(data.feature_layout["bin_count"].max(initial=1))
        width = data.layout.row_count_index + 1
        return cls(
            split_scratch=SplitScratch.allocate_buffers(data.layout, max_bin_count),
            parameters=SplitParameters(is_entropy=True),
            histogram=np.zeros((data.layout.stored_count, max_bin_count), np.int64),
            sum_buffers=np.zeros((2, width), np.int64),
            active_statistics=np.zeros(width, np.int64),
            table_features=np.zeros(len(data.feature_layout), np.int64),
            entry_by_bin=np.zeros(types.count_global_bins(data.feature_layout), np.int64),
        )


@jit_kernel
def find_candidates(
    start: int, stop: int, data: NBTreeTrainingData, out: NodeCandidates, use_quartiles: bool, scratch: CandidateScratch
) -> None:
    """Fill `out` for the nodes [start, stop), and encode their rows.

    With `use_quartiles`, a feature without MDL cuts is cut at its quartiles, as it may be informative in the children.
    """
    row_major = data.row_major
    layout = data.layout
    histogram = scratch.histogram
    bin_buffer = scratch.split_scratch.bins[0]
    bin_mask = scratch.split_scratch.bins[1]
    for index in range(start, stop):
        node = out.nodes[index]
        sums = out.sums[index]
        splits = out.splits[index]
        rows = data.partition[node.start : node.start + node.row_count]
        entries = out.entries[node.entry_offset :]
        for row in rows:
            weight = get_row_weight(row_major.quantized_values, row)
            sums[row_major.bins[row, len(data.feature_layout)]] += weight
            sums[layout.weight_index] += weight
        sums[layout.row_count_index] = node.row_count
        search_node = create_search_node(sums, layout, scratch.parameters, scratch.active_statistics)
        node.entry_count = FIRST_TABLE_ENTRY
        node.table_count = 0
        free_index = to_int64(0)
        if count_targets(search_node) == 1:  # a pure node has no tables and no splits
            _encode_rows(data, node, rows, scratch)
            continue
        for feature in range(len(data.feature_layout)):
            feature_layout = data.feature_layout[feature]
            bin_count = feature_layout.bin_count
            count = accumulate_sparse_histogram(row_major, rows, feature, bin_count, histogram, bin_mask, bin_buffer)
            source = FeatureHistogram(feature, histogram, bin_buffer[:count])
            if count > 1:
                split = splits[free_index]
                is_noise = False
                split.kind = LEAF
                split.penalized_gain = -np.inf
                if feature_layout.category_count:
                    is_noise = _propose_multiway_split(source, feature_layout.missing_bin, search_node, scratch, split)
                else:
                    _propose_threshold_split(source, feature_layout.missing_bin, search_node, scratch, split)
                free_index = _find_worst_split(splits)
                if not (is_noise or data.is_duplicate[feature]):
                    _append_table(source, feature_layout, search_node, use_quartiles, scratch, node, entries)
            for statistic in search_node.active_statistics:
                for bin_index in source.bins:
                    histogram[statistic, bin_index] = 0
        splits[free_index].kind = LEAF
        _encode_rows(data, node, rows, scratch)


@jit_inline
def _find_worst_split(splits: Array) -> int:
    """Return the index of the first unused split or, if there is none, of the one with the least penalized gain."""
    worst = 0
    for index in range(len(splits)):
        if splits[index].kind == LEAF:
            return index
        if is_better_split(splits[index], splits[worst].penalized_gain, splits[worst].feature):
            worst = index
    return worst


@jit_inline
def _propose_threshold_split(
    source: FeatureHistogram, missing_bin: int, node: SearchNode, scratch: CandidateScratch, split: Record
) -> None:
    """Set `split` to the threshold with the greatest information gain or, if noise explains that gain, to the median.

    A feature that is informative only in an interaction has no gain, and noise favors thresholds near its extremes.
    """
    feature = source.feature
    histogram = source.histogram
    bins = source.bins
    split_scratch = scratch.split_scratch
    buffer = scratch.sum_buffers[0]
    has_missing = bins[-1] == missing_bin
    if has_missing:
        bins = bins[:-1]
    best = BestSplit(split, buffer, buffer)
    start = 0
    stop = len(bins)
    while True:
        numerical.start_threshold_scan(histogram, missing_bin if has_missing else -1, node, split_scratch)
        for statistic in node.active_statistics:
            for bin_index in bins[:start]:
                split_scratch.running_sums[numerical.MISSING_RIGHT, statistic] += histogram[statistic, bin_index]
                split_scratch.running_sums[numerical.MISSING_LEFT, statistic] += histogram[statistic, bin_index]
        scanned = FeatureHistogram(feature, histogram, bins[start:stop])
        position = numerical.scan_thresholds(scanned, has_missing, node, split_scratch, best)
        if position < 0:
            return
        position += start
        numerical.set_threshold_bins(split, bins[position], bins[position + 1] if position + 1 < len(bins) else -1)
        gain_in_nats = split.gain * node.sums[node.layout.row_count_index] / node.sums[node.layout.weight_index]
        if stop - start < 3 or gain_in_nats > np.log(len(bins)) + compute_entropy(node.sums, node)[1]:
            return
        start = _find_median_position(histogram, bins, node, buffer)
        stop = start + 1
        split.kind = LEAF
        split.penalized_gain = -np.inf


@jit_inline
def _find_median_position(histogram: Array, bins: Array, node: SearchNode, buffer: Array) -> int:
    """Return the first position at which the cumulative row count reaches half, but never the last position."""
    row_count = count_rows(histogram, bins, node, buffer)
    cumulative_rows = 0
    for position in range(len(bins) - 2):
        cumulative_rows += count_rows(histogram, bins[position : position + 1], node, buffer)
        if 2 * cumulative_rows >= row_count:
            return position
    return len(bins) - 2


@jit_inline
def _propose_multiway_split(
    source: FeatureHistogram, missing_bin: int, node: SearchNode, scratch: CandidateScratch, split: Record
) -> bool:
    """Set `split` to one child for each category.

    Return whether the feature is noise: it has many categories, and gains under one nat for each nonzero count.
    """
    feature = source.feature
    histogram = source.histogram
    bins = source.bins
    weight = node.sums[node.layout.weight_index]
    entropy, class_count = compute_entropy(node.sums, node)
    gain = entropy * weight
    nonzero_count = 0
    mean_weight = weight / node.sums[node.layout.row_count_index]
    for position in range(len(bins)):
        bin_sums = sum_bins(histogram, bins[position : position + 1], node, scratch.sum_buffers[0])
        entropy, bin_class_count = compute_entropy(bin_sums, node)
        gain = gain - entropy * bin_sums[node.layout.weight_index]
        nonzero_count = nonzero_count + bin_class_count
    noise_gain = (len(bins) - 2) * (class_count - 1) / 2 * mean_weight  # expected of the children after the second
    split.kind = CATEGORICAL
    split.feature = feature
    split.penalized_gain = gain - noise_gain
    split.saw_missing = bins[-1] == missing_bin
    return len(bins) > _MAX_UNTESTED_CATEGORIES and gain < nonzero_count * mean_weight


@jit_internal
def _append_table(
    source: FeatureHistogram,
    feature_layout: Record,
    search_node: SearchNode,
    use_quartiles: bool,
    scratch: CandidateScratch,
    node: Record,
    entries: Array,
) -> None:
    """Append the feature's entries to the node's, unless there is only one, which would be uninformative."""
    feature = source.feature
    histogram = source.histogram
    bins = source.bins
    split_scratch = scratch.split_scratch
    buffers = scratch.sum_buffers
    entry_by_bin = scratch.entry_by_bin[feature_layout.bin_offset :]
    starts_entry = split_scratch.bins[1]
    while len(bins) and (bins[-1] == feature_layout.missing_bin or bins[-1] == feature_layout.infrequent_bin):
        entry_by_bin[bins[-1]] = IGNORED_ENTRY
        bins = bins[:-1]
    for position in range(len(bins)):
        starts_entry[position] = position == 0 or feature_layout.category_count > 0
    if not feature_layout.category_count:
        has_cuts = discretization.mark_mdl_cuts(histogram, bins, search_node, split_scratch, buffers, starts_entry)
        if use_quartiles and not has_cuts:
            discretization.mark_quartiles(histogram, bins, search_node, buffers[0], starts_entry)
    entry = node.entry_count - 1
    for position in range(len(bins)):
        if starts_entry[position]:
            entry += 1
            entries[entry].feature = feature
            entries[entry].min_bin = bins[position]
        entries[entry].max_bin = bins[position]
        entry_by_bin[bins[position]] = entry
    if entry > node.entry_count:
        scratch.table_features[node.table_count] = feature
        node.entry_count = entry + 1
        node.table_count = node.table_count + 1


@jit_inline
def _encode_rows(data: NBTreeTrainingData, node: Record, rows: Array, scratch: CandidateScratch) -> None:
    encoded_rows, width = get_encoded_rows(data, node)
    features = scratch.table_features[: node.table_count]
    bin_offsets = data.row_major.bin_offsets
    for position in range(len(rows)):
        bins = data.row_major.bins[rows[position]]
        encoded_row = encoded_rows[position * width :]
        encoded_row[LABEL_FIELD] = bins[len(bin_offsets)]
        encoded_row[FOLD_FIELD] = data.plan.folds[rows[position]]
        encoded_row[FIRST_ENTRY_FIELD] = PRIOR_ENTRY
        for table in range(len(features)):
            feature = to_uint64(features[table])
            encoded_row[FIRST_ENTRY_FIELD + 1 + table] = scratch.entry_by_bin[bin_offsets[feature] + bins[feature]]
