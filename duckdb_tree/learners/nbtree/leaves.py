"""Fitting the naive Bayes models of the leaves."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from duckdb_tree.errors import Argument, TreeError
from duckdb_tree.learners.nbtree.candidates import NodeCandidates
from duckdb_tree.learners.nbtree.training_data import (
    FIRST_ENTRY_FIELD,
    FIRST_TABLE_ENTRY,
    FOLD_FIELD,
    IGNORED_ENTRY,
    LABEL_FIELD,
    SMOOTHING,
    NBTreeTrainingData,
    get_encoded_rows,
)
from duckdb_tree.learners.tempering import EXPONENT_GRID, accumulate_losses
from duckdb_tree.model.naive_bayes import NaiveBayesLeaves
from duckdb_tree.runtime.arrays import concatenate_ranges, concatenate_records
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.jit import Array, Record, jit_inline, jit_kernel
from duckdb_tree.training.binning.feature_binning import FeatureBinning
from duckdb_tree.training.growth.thresholds import choose_thresholds
from duckdb_tree.training.objective.target import get_row_weight

_MAX_LIKELIHOOD_COUNT = 2**28  # 2 GB
_MAX_TESTED_ROW_COUNT = 20_000  # a larger leaf selects its exponent on the first fold only


class _FitOutputs(NamedTuple):
    class_counts: Array  # int64 (node_count, class_count)
    losses: Array  # int64 (node_count, len(EXPONENT_GRID))
    log_likelihoods: Array  # float64 (entry_count, class_count)


def fit_leaves(
    leaves: Array,
    batches: Iterable[NodeCandidates],
    data: NBTreeTrainingData,
    binnings: Sequence[FeatureBinning],
    context: ExecutionContext,
) -> tuple[NaiveBayesLeaves, Array, Array, Array]:
    """Fit the nodes with the indices `leaves`, which `batches` cover in the same order.

    Also returns int64 arrays by leaf: leave-one-out losses by exponent, sums by statistic, and unweighted class counts.
    """
    results = []
    likelihood_count = 0
    class_count = data.layout.target_count
    for batch in batches:
        nodes = batch.nodes
        sizes = batch.nodes["entry_count"] - FIRST_TABLE_ENTRY
        likelihood_count += int(sizes.sum()) * class_count
        if likelihood_count > _MAX_LIKELIHOOD_COUNT:
            raise TreeError(
                f"the leaves would exceed the limit of {_MAX_LIKELIHOOD_COUNT:,} likelihoods",
                t"lower {Argument('max_depth')}, or exclude columns that have many categories",
            )
        entries = batch.entries.take(concatenate_ranges(nodes["entry_offset"] + FIRST_TABLE_ENTRY, sizes))
        results.append((entries, nodes["table_count"], sizes, batch.sums, *_fit_batch(batch, sizes, data, context)))
    entry_batches, *other_batches = zip(*results, strict=True)
    entries = concatenate_records(entry_batches)
    table_counts, sizes, sums, class_counts, losses, log_likelihoods = map(np.concatenate, other_batches)

    feature = entries["feature"].astype(np.int64)
    leaf = np.arange(len(leaves)).repeat(sizes)
    starts_table = np.diff(leaf * len(binnings) + feature, prepend=-1) != 0
    table_starts = starts_table.nonzero()[0]
    is_categorical = np.array([binning.column.is_categorical for binning in binnings], bool)[feature]
    cuts = (~is_categorical & ~starts_table).nonzero()[0]
    naive_bayes = NaiveBayesLeaves(
        nodes=leaves,
        log_priors=_compute_log_priors(sums[:, :class_count], data.inverse_mean_class_weight),
        table_counts=table_counts,
        feature=feature[table_starts],
        entry_counts=np.diff(table_starts, append=len(entries)),
        thresholds=choose_thresholds(binnings, feature[cuts], entries["max_bin"][cuts - 1], entries["min_bin"][cuts]),
        categories=_get_category_texts(binnings, feature[is_categorical], entries["min_bin"][is_categorical]),
        log_likelihoods=log_likelihoods,
    )
    return naive_bayes, losses, sums, class_counts


def _fit_batch(
    batch: NodeCandidates, sizes: Array, data: NBTreeTrainingData, context: ExecutionContext
) -> tuple[Array, Array, Array]:
    """Return the nodes' class counts and losses, and the log likelihoods of their `sizes` table entries."""
    nodes = batch.nodes
    class_count = data.layout.target_count
    offsets = sizes.cumsum() - sizes
    class_counts = np.zeros((len(nodes), class_count), np.int64)
    log_likelihoods = np.zeros((sizes.sum(), class_count))
    losses = np.zeros((len(nodes), len(EXPONENT_GRID)), np.int64)

    def process_range(start: int, stop: int) -> None:
        ratios = np.empty((sizes[start:stop].max(initial=0), class_count, 2))
        scores = np.empty((2, class_count))
        out = _FitOutputs(class_counts[start:stop], losses[start:stop], log_likelihoods[offsets[start] :])
        _fit_tables(data, nodes[start:stop], batch.entries, batch.sums[start:stop], ratios, scores, out)

    costs = 2 * nodes["row_count"] * nodes["table_count"] + 8 * class_count * sizes
    context.parallel_map_weighted(process_range, costs)
    return class_counts, losses, log_likelihoods


def _compute_log_priors(class_weights: Array, inverse_mean_class_weight: Array) -> Array:
    """A leaf's absent classes share less than one row's weight, so that none is impossible and none is predicted."""
    min_weights = np.where(class_weights > 0, class_weights, np.inf).min(axis=1, keepdims=True)
    absent_weights = np.minimum(1 / inverse_mean_class_weight, min_weights) / class_weights.shape[1]
    priors = np.where(class_weights > 0, class_weights, absent_weights)
    return np.log(priors / priors.sum(axis=1, keepdims=True))


def _get_category_texts(binnings: Sequence[FeatureBinning], features: Array, bins: Array) -> pa.StringArray:
    offsets = np.cumsum([0, *(len(binning.categories) for binning in binnings)])
    texts = pa.array([category for binning in binnings for category in binning.categories], pa.string())
    return texts.take(offsets[features] + bins)


@jit_kernel
def _fit_tables(
    data: NBTreeTrainingData,
    nodes: Array,
    all_entries: Array,
    sums: Array,
    ratios: Array,
    scores: Array,
    out: _FitOutputs,
) -> None:
    """Quantized weights are exact in float64, so they are summed in `out` and converted to log likelihoods in place.

    The scratch buffer `ratios`, float64 (entry, class, 2), gets the numerator and denominator of a node's likelihoods.
    """
    offset = 0
    class_counts = out.class_counts
    scales = data.inverse_mean_class_weight
    for index in range(len(nodes)):
        node = nodes[index]
        weights = out.log_likelihoods[offset:]
        encoded_rows, width = get_encoded_rows(data, node)
        for position in range(node.row_count):
            encoded_row = encoded_rows[position * width : (position + 1) * width]
            weight = get_row_weight(data.row_major.quantized_values, data.partition[node.start + position])
            class_counts[index, encoded_row[LABEL_FIELD]] += 1
            for entry in encoded_row[FIRST_ENTRY_FIELD + 1 :]:
                if entry != IGNORED_ENTRY:
                    weights[entry - FIRST_TABLE_ENTRY, encoded_row[LABEL_FIELD]] += weight
        entries = all_entries[node.entry_offset + FIRST_TABLE_ENTRY : node.entry_offset + node.entry_count]
        start = 0
        for stop in range(1, len(entries) + 1):
            if stop == len(entries) or entries[stop].feature != entries[start].feature:
                _convert_to_log_likelihoods(weights[start:stop], class_counts[index], scales, ratios[start:stop])
                start = stop
        _sum_held_out_losses(data, node, sums[index], weights, ratios, scores, out.losses[index])
        offset += len(entries)


@jit_inline
def _sum_held_out_losses(
    data: NBTreeTrainingData, node: Record, sums: Array, table: Array, ratios: Array, scores: Array, losses: Array
) -> None:
    """Predict each row with its own weight subtracted from the counts, which changes only its own class's terms."""
    if not node.table_count:
        return
    encoded_rows, width = get_encoded_rows(data, node)
    priors = scores[0]
    log_likelihoods = scores[1]
    for position in range(node.row_count):
        encoded_row = encoded_rows[position * width : (position + 1) * width]
        if node.row_count > _MAX_TESTED_ROW_COUNT and encoded_row[FOLD_FIELD]:
            break
        weight = get_row_weight(data.row_major.quantized_values, data.partition[node.start + position])
        label = encoded_row[LABEL_FIELD]
        held_out_ratio = 1.0
        count = weight * data.inverse_mean_class_weight[label]
        for other in range(len(priors)):
            priors[other] = sums[other] - weight if other == label else sums[other]
            log_likelihoods[other] = 0.0
        for entry in encoded_row[FIRST_ENTRY_FIELD + 1 :]:
            if entry != IGNORED_ENTRY:
                index = entry - FIRST_TABLE_ENTRY
                for other in range(len(priors)):
                    log_likelihoods[other] += table[index, other]
                numerator = ratios[index, label, 0]
                denominator = ratios[index, label, 1]
                held_out_ratio *= (numerator - count) * denominator / (numerator * (denominator - count))
        log_likelihoods[label] += np.log(max(held_out_ratio, 1e-300))
        relative_weight = weight / sums[data.layout.weight_index] * node.row_count
        accumulate_losses(priors, log_likelihoods, label, relative_weight, losses)


@jit_inline
def _convert_to_log_likelihoods(table: Array, class_counts: Array, inverse_mean_weights: Array, ratios: Array) -> None:
    """Smooth and normalize a table of weights. A class that is absent from the leaf gets each entry's minimum."""
    for label in range(len(class_counts)):
        if class_counts[label]:
            total = 0.0
            for entry in range(len(table)):
                total += table[entry, label]
            total = total * inverse_mean_weights[label] + SMOOTHING * len(table)
            for entry in range(len(table)):
                count = table[entry, label] * inverse_mean_weights[label] + SMOOTHING
                table[entry, label] = np.log(count / total)
                ratios[entry, label, 0] = count
                ratios[entry, label, 1] = total
    for entry in range(len(table)):
        min_value = 0.0
        for label in range(len(class_counts)):
            min_value = min(min_value, table[entry, label])
        for label in range(len(class_counts)):
            table[entry, label] = table[entry, label] if class_counts[label] else min_value
