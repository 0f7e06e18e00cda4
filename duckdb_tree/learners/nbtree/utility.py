"""The utility estimate: the weight of the held-out rows that naive Bayes misclassifies, in a node or in its children.

A resample trains on the counts of all rows less those of its held-out part, so the rows are counted only once.
Scores are in fixed point, so that their sums are exact and take one instruction for VECTOR_LANES classes.
"""

from typing import NamedTuple

import numpy as np

from duckdb_tree.learners.nbtree.candidates import NodeCandidates
from duckdb_tree.learners.nbtree.partition import PartitionScratch, assign_rows
from duckdb_tree.learners.nbtree.training_data import (
    FIRST_ENTRY_FIELD,
    FIRST_TABLE_ENTRY,
    FOLD_FIELD,
    IGNORED_ENTRY,
    LABEL_FIELD,
    PRIOR_ENTRY,
    SMOOTHING,
    NBTreeTrainingData,
    get_encoded_rows,
)
from duckdb_tree.runtime import intrinsics
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.intrinsics import VECTOR_LANES, get_address, sum_vector_rows
from duckdb_tree.runtime.jit import Array, Record, jit_inline, jit_internal, jit_kernel, to_int64, to_uint64
from duckdb_tree.training.objective.target import get_row_weight

# `node` and `split` index `NodeCandidates.splits`. The other fields are outputs.
EVALUATION_DTYPE = np.dtype([(name, np.int64) for name in ("node", "split", "error_weight", "child_count")])

_LOG_ZERO = -(2**30)  # below any sum of log likelihoods, even with the maximum numbers of features and rows
_LOG_BY_MANTISSA = np.rint(2048 * np.log2(1 + np.arange(1024) / 1024)).astype(np.int32)


class UtilityScratch(NamedTuple):
    """Per-thread buffers. They are indexed by lane: a class's rank among those that the evaluated rows have."""

    counts: Array  # flat (part_count + 1, entry, lane), whose last part is the total; zeroed between uses
    log_likelihoods: Array  # flat (lane // VECTOR_LANES, entry, lane % VECTOR_LANES)
    active_entries: Array  # includes every entry that has rows
    entry_mask: Array  # a bit for each entry; zeroed between uses
    lane_by_class: Array
    inverse_mean_weights: Array
    table_sums: Array
    scores: Array

    @classmethod
    def allocate_buffers(cls, entry_count: int, data: NBTreeTrainingData, context: ExecutionContext) -> UtilityScratch:
        class_count = data.layout.target_count
        lane_count = -(-class_count // VECTOR_LANES) * VECTOR_LANES
        size = (data.plan.part_count + 1) * entry_count * class_count
        counts = context.allocate_array(size, np.int64, random_access=True)
        counts[:] = 0
        log_likelihoods = context.allocate_array(entry_count * lane_count, np.int32, random_access=True)
        return cls(
            counts=counts,
            log_likelihoods=log_likelihoods,
            active_entries=np.empty(entry_count, np.int64),
            entry_mask=np.zeros(entry_count // 64 + 1, np.int64),
            lane_by_class=np.empty(lane_count, np.int64),
            inverse_mean_weights=np.empty(lane_count),
            table_sums=np.empty(lane_count, np.int64),
            scores=np.empty(lane_count, np.int32),
        )


@jit_kernel
def evaluate_splits(
    data: NBTreeTrainingData, batch: NodeCandidates, partition: PartitionScratch, scratch: UtilityScratch, out: Array
) -> None:
    """Complete the EVALUATION_DTYPE records of `out`. A LEAF split has the node itself as its one child."""
    for evaluation in out:
        node = batch.nodes[evaluation.node]
        split = batch.splits[evaluation.node, evaluation.split]
        evaluation.error_weight = 0
        evaluation.child_count = assign_rows(data, node, split, partition)
        for child in partition.children[: evaluation.child_count]:
            positions = partition.positions[child.start : child.start + child.row_count]
            entries = batch.entries[node.entry_offset : node.entry_offset + node.entry_count]
            evaluation.error_weight += _estimate_error(data, node, entries, positions, scratch)


@jit_internal
def _estimate_error(
    data: NBTreeTrainingData, node: Record, entries: Array, positions: Array, scratch: UtilityScratch
) -> int:
    """Return the error weight, summed over the resamples, of naive Bayes on the node's rows at `positions`."""
    encoded_rows, width = get_encoded_rows(data, node)
    plan = data.plan
    lane_count = _assign_lanes(data, node, positions, scratch)
    folds = encoded_rows[FOLD_FIELD:]
    if lane_count == 1 and folds[positions[0] * width] != folds[positions[-1] * width]:
        return 0  # every resample has training rows, all of the one class
    active_entries = scratch.active_entries[: _find_active_entries(data, node, positions, scratch)]
    _accumulate_counts(data, node, positions, lane_count, scratch)
    part_size = node.entry_count * lane_count
    totals = scratch.counts[plan.part_count * part_size :]
    for part in range(plan.part_count):
        counts = scratch.counts[part * part_size :]
        for entry in active_entries:
            for index in range(entry * lane_count, (entry + 1) * lane_count):
                totals[to_uint64(index)] += counts[to_uint64(index)]

    error_weight = 0
    stop = 0
    table_entries = active_entries[FIRST_TABLE_ENTRY:]
    for resample in range(plan.resample_count):
        start = stop
        while stop < len(positions) and folds[positions[stop] * width] == resample:
            stop += 1
        test_positions = positions if len(plan.bootstrap_counts) else positions[start:stop]
        if len(test_positions):
            held_out = scratch.counts[resample * part_size :]
            _fit_log_likelihoods(totals, held_out, entries, table_entries, lane_count, scratch)
            error_weight += _sum_test_errors(data, node, test_positions, lane_count, resample, scratch)

    for part in range(plan.part_count + 1):
        counts = scratch.counts[part * part_size :]
        for entry in active_entries:
            for index in range(entry * lane_count, (entry + 1) * lane_count):
                counts[to_uint64(index)] = 0
    return error_weight


@jit_inline
def _assign_lanes(data: NBTreeTrainingData, node: Record, positions: Array, scratch: UtilityScratch) -> int:
    """Give a lane to each class that the rows at `positions` have, and return the number of lanes."""
    encoded_rows, width = get_encoded_rows(data, node)
    lane_by_class = scratch.lane_by_class[: data.layout.target_count]
    lane_count = 0
    for label in range(len(lane_by_class)):
        lane_by_class[label] = -1
    for position in positions:
        lane_by_class[encoded_rows[to_uint64(position * width + LABEL_FIELD)]] = 0
    for label in range(len(lane_by_class)):
        if lane_by_class[label] == 0:
            scratch.inverse_mean_weights[lane_count] = data.inverse_mean_class_weight[label]
            lane_by_class[label] = lane_count
            lane_count = lane_count + 1
    return lane_count


@jit_inline
def _find_active_entries(data: NBTreeTrainingData, node: Record, positions: Array, scratch: UtilityScratch) -> int:
    """List only the rows' own entries if the rows are few, so that a small child is cheap. Return the count."""
    if len(positions) > node.entry_count:
        for entry in range(node.entry_count):
            scratch.active_entries[entry] = entry
        return node.entry_count
    encoded_rows, width = get_encoded_rows(data, node)
    scratch.entry_mask[0] = 1 << IGNORED_ENTRY
    for position in positions:
        for entry in encoded_rows[position * width + FIRST_ENTRY_FIELD : (position + 1) * width]:
            scratch.entry_mask[entry >> 6] |= 1 << (entry & 63)
    count = 0
    for word in range(node.entry_count // 64 + 1):
        bits = scratch.entry_mask[word]
        scratch.entry_mask[word] = 0
        while bits:
            scratch.active_entries[count] = 64 * word + intrinsics.count_trailing_zeros(bits)
            count = count + 1
            bits = bits & (bits - 1)
    return count


@jit_inline
def _accumulate_counts(
    data: NBTreeTrainingData, node: Record, positions: Array, lane_count: int, scratch: UtilityScratch
) -> None:
    """Add each row's weight to the part of its fold.

    For the bootstrap, part i gets weight × (1 − the row's count in sample i), and the last part the remainder.
    """
    encoded_rows, width = get_encoded_rows(data, node)
    rows = data.partition[node.start :]
    bootstrap_counts = data.plan.bootstrap_counts
    stride = to_uint64(lane_count)
    for position in positions:
        encoded_row = encoded_rows[position * width : (position + 1) * width]
        row = rows[position]
        weight = get_row_weight(data.row_major.quantized_values, row)
        remainder = weight
        for sample in range(len(bootstrap_counts) + 1):
            part = sample if len(bootstrap_counts) else to_int64(encoded_row[FOLD_FIELD])
            is_bootstrap_part = sample < len(bootstrap_counts)
            increment = weight * (1 - to_int64(bootstrap_counts[sample, row])) if is_bootstrap_part else remainder
            offset = to_uint64(part * node.entry_count * lane_count + scratch.lane_by_class[encoded_row[LABEL_FIELD]])
            remainder -= increment
            for field in range(FIRST_ENTRY_FIELD, width):
                scratch.counts[offset + encoded_row[to_uint64(field)] * stride] += increment


@jit_internal
def _fit_log_likelihoods(
    totals: Array, held_out: Array, entries: Array, active_entries: Array, lane_count: int, scratch: UtilityScratch
) -> None:
    """Fit naive Bayes to the counts `totals - held_out`. An entry without training rows is ignored, as if missing."""
    out = scratch.log_likelihoods
    sums = scratch.table_sums
    scales = scratch.inverse_mean_weights
    log_denominators = scratch.scores
    entry_count = len(entries)
    for lane in range(lane_count):
        weight = totals[PRIOR_ENTRY * lane_count + lane] - held_out[PRIOR_ENTRY * lane_count + lane]
        out[_get_offset(entry_count, PRIOR_ENTRY, lane)] = _compute_fixed_log(float(weight)) if weight else _LOG_ZERO
        out[_get_offset(entry_count, IGNORED_ENTRY, lane)] = 0
    stop = 0
    while stop < len(active_entries):
        start = stop
        nonempty_count = 0
        feature = entries[active_entries[stop]].feature
        for lane in range(lane_count):
            sums[lane] = 0
        while stop < len(active_entries) and entries[active_entries[stop]].feature == feature:
            offset = to_uint64(active_entries[stop] * lane_count)
            weight_bits = 0
            for lane in range(lane_count):
                weight = totals[offset + to_uint64(lane)] - held_out[offset + to_uint64(lane)]
                sums[lane] += weight
                weight_bits |= weight
            if weight_bits:
                nonempty_count += 1
            stop = stop + 1
        for lane in range(lane_count):
            log_denominators[lane] = _compute_fixed_log(sums[lane] * scales[lane] + SMOOTHING * nonempty_count)
        for entry in active_entries[start:stop]:
            offset = to_uint64(entry * lane_count)
            weight_bits = 0
            for lane in range(lane_count):
                weight = totals[offset + to_uint64(lane)] - held_out[offset + to_uint64(lane)]
                log_numerator = _compute_fixed_log(weight * scales[lane] + SMOOTHING)
                out[_get_offset(entry_count, entry, lane)] = log_numerator - log_denominators[lane]
                weight_bits |= weight
            if not weight_bits:
                for lane in range(lane_count):
                    out[_get_offset(entry_count, entry, lane)] = 0


@jit_inline
def _get_offset(entry_count: int, entry: int, lane: int) -> int:
    """Return an index into `UtilityScratch.log_likelihoods`."""
    return to_uint64(((lane // VECTOR_LANES) * entry_count + entry) * VECTOR_LANES + lane % VECTOR_LANES)


@jit_inline
def _compute_fixed_log(value: float) -> int:
    """Return log2(value) in units of 1/2048, from the 11 leading bits of `value`."""
    bits = intrinsics.float_to_bits(value)
    return (((bits >> 52) - 1023) << 11) + _LOG_BY_MANTISSA[to_uint64((bits >> 42) & 1023)]


@jit_inline
def _sum_test_errors(
    data: NBTreeTrainingData, node: Record, positions: Array, lane_count: int, resample: int, scratch: UtilityScratch
) -> int:
    """Return the weight of the misclassified rows at `positions`, skipping those in the bootstrap sample."""
    encoded_rows, width = get_encoded_rows(data, node)
    bootstrap_counts = data.plan.bootstrap_counts
    rows = data.partition[node.start :]
    scores = scratch.scores
    error_weight = 0
    for position in positions:
        if len(bootstrap_counts) and bootstrap_counts[resample, rows[position]]:
            continue
        encoded_row = encoded_rows[position * width : (position + 1) * width]
        for first_lane in range(0, lane_count, VECTOR_LANES):
            table_address = get_address(scratch.log_likelihoods) + 4 * first_lane * node.entry_count
            sum_vector_rows(table_address, encoded_row[FIRST_ENTRY_FIELD:], get_address(scores) + 4 * first_lane)
        true_lane = scratch.lane_by_class[encoded_row[LABEL_FIELD]]
        true_score = scores[to_uint64(true_lane)]
        is_error = true_score <= _LOG_ZERO
        for lane in range(lane_count):
            tie_bonus = 1 if lane < true_lane else 0  # a tie goes to the earlier class
            is_error |= scores[lane] + tie_bonus > true_score
        # A product has no branch, and errors are unpredictable.
        error_weight += is_error * get_row_weight(data.row_major.quantized_values, rows[position])
    return error_weight
