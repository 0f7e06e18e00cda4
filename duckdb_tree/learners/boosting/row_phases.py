"""The phases that read rows. See state.py."""

from typing import NamedTuple

import numpy as np

from duckdb_tree.learners.boosting.error_buckets import find_bucket
from duckdb_tree.learners.boosting.state import (
    LEAF_BUCKETS,
    LEAF_CURVATURE,
    LEAF_RESIDUAL,
    LEAF_ROW_COUNT,
    LEAF_WEIGHT,
    LOSS_HIGH,
    LOSS_HIGH_SCALE,
    LOSS_LOW,
    LOSS_LOW_SCALE,
    ROOT,
    SAMPLE,
    SAMPLE_COUNT,
    SAMPLE_HESSIAN,
    SAMPLE_RESIDUAL,
    SPLIT,
    SQUARED_RESIDUAL,
    Objective,
    PartSums,
    Plan,
    get_packing,
)
from duckdb_tree.runtime.hashing import combine_hash
from duckdb_tree.runtime.intrinsics import compare_equal_64, count_trailing_zeros, get_address, prefetch_address
from duckdb_tree.runtime.jit import Array, jit_inline, jit_internal, jit_kernel, to_int64, to_uint64
from duckdb_tree.training.growth.leaf_assignment import (
    LeafRules,
    assign_leaves,
    get_part_rules,
    mark_left_bins,
    set_rule,
)
from duckdb_tree.training.histogram.bundles import Bundles, expand_to_codes
from duckdb_tree.training.histogram.packed import build_packed_histogram, pack_rows
from duckdb_tree.training.objective.losses import QUANTILE, LossInputs, compute_derivatives, compute_losses, is_log_loss

TILE_ROWS = 2048
TRAINING, VALIDATION = range(2)  # the roles of rows; both get scores
_MAX_LOSS = 64.0


class Sample(NamedTuple):
    """A compact copy of one tree's rows. Each part uses the positions of its own training rows."""

    row_major: Array  # as `Rows.row_major`, in the dtype of the bins
    row_major_words: Array  # the same memory as uint64
    derivatives: Array  # float32 (2, training_count): residuals and hessians, divided by the sampling probability
    words: Array  # int64 (training_count,): those, packed
    partitions: Array  # uint32 (2, training_count): positions by node, alternating with the depth
    node_ranges: Array  # int64 (part, node, 2): start and stop in the partition


class Rows(NamedTuple):
    """The rows of one process, ordered by role."""

    objective: Objective
    part_ranges: Array  # int64 (part, role, 2): start and stop
    feature_layout: Array
    binned_features: Array
    bundles: Bundles
    row_major: Array  # uint64 (training_count, word_count): see `create_packed_rows`
    loss_inputs: LossInputs
    weights: Array  # int64 (row_count,), or empty
    seeds: Array  # uint32 (training_count,)
    residuals: Array  # float32 (output_count, training_count): negative gradients, weighted and scaled
    hessians: Array
    leaves: Array  # uint8 or uint16 (output_count, row_count + 64): in the latest round's trees
    sample: Sample
    leaf_rules: LeafRules
    loss_scratch: Array  # float64 (part, 2, TILE_ROWS)
    probability_scratch: Array  # float32 (part, TILE_ROWS)
    flag_scratch: Array  # uint8 (part, at least TILE_ROWS and the size of any column)


@jit_internal
def run_row_phase(rows: Rows, plan: Plan, sums: PartSums, part: int) -> None:
    status, totals = plan.status[0], sums.totals[part]
    if status.phase == SAMPLE:
        _draw_sample(rows, plan, part, totals)
    elif status.phase in (ROOT, SPLIT):
        sample = rows.sample
        for index in range(status.pending_count):
            node = plan.pending_nodes[index]
            if status.phase == ROOT:
                totals[SQUARED_RESIDUAL] = _pack_sample(sample, plan, part)
            else:
                _partition_sample(rows, plan, part, (node - 1) // 2)
            bounds, histogram = sample.node_ranges[part, node], sums.histograms[part, index]
            positions = sample.partitions[plan.nodes[node].depth % 2, bounds[0] : bounds[1]]
            build_packed_histogram(
                rows.bundles, sample.row_major, sample.words, positions, status.plane_count, histogram
            )
    else:
        _sum_leaves(rows, plan, part, sums.leaf_sums[part])


@jit_kernel
def run_part(rows: Rows, plan: Plan, sums: PartSums, part: int) -> None:
    run_row_phase(rows, plan, sums, part)


@jit_inline
def _draw_sample(rows: Rows, plan: Plan, part: int, totals: Array) -> None:
    tree_index, ranges, objective = plan.status[0].tree_index, rows.part_ranges[part], rows.objective
    output, first_position = tree_index % len(rows.leaves), ranges[TRAINING, 0]
    position, loss_high, loss_low = first_position, 0, 0
    for role in range(len(ranges) if output == 0 else 1):
        for start in range(ranges[role, 0], ranges[role, 1], TILE_ROWS):
            stop = min(start + TILE_ROWS, ranges[role, 1])
            if output == 0 and tree_index:
                _update_scores(rows, plan.leaf_values, start, stop)
            if role == TRAINING:
                if output == 0:
                    _update_derivatives(rows, start, stop, rows.loss_scratch[part])
                position = _sample_tile(rows, plan, part, start, stop, position)
            else:
                high, low = _sum_losses(rows, start, stop, rows.loss_scratch[part])
                loss_high, loss_low = loss_high + high, loss_low + low
    root_range = rows.sample.node_ranges[part, 0]
    root_range[0], root_range[1] = first_position, position
    totals[SAMPLE_COUNT], totals[LOSS_HIGH], totals[LOSS_LOW] = position - first_position, loss_high, loss_low
    for index, column in enumerate((SAMPLE_RESIDUAL, SAMPLE_HESSIAN)):
        values, total = rows.sample.derivatives[index, first_position:position], 0
        for row in range(len(values)):
            total += int(abs(values[row]) * objective.sum_scale) + 1
        totals[column] = total


@jit_inline
def _update_scores(rows: Rows, leaf_values: Array, start: int, stop: int) -> None:
    for output in range(len(leaf_values)):
        scores, leaves = rows.loss_inputs.scores[output, start:stop], rows.leaves[output, start:stop]
        values = leaf_values[output]
        for row in range(len(scores)):
            scores[row] += values[leaves[row]]


@jit_inline
def _update_derivatives(rows: Rows, start: int, stop: int, scratch: Array) -> None:
    objective, weights = rows.objective, rows.weights[start:stop]
    compute_derivatives(objective.loss, rows.loss_inputs, start, stop, rows.residuals, rows.hessians, scratch)
    if not len(weights) and objective.derivative_scale == 1:
        return
    for output in range(len(rows.residuals)):
        for values in (rows.residuals[output, start:stop], rows.hessians[output, start:stop]):
            for row in range(len(values)):
                weight = weights[row] * objective.weight_scale if len(weights) else 1.0
                values[row] = weight * min(max(values[row] * objective.derivative_scale, -1.0), 1.0)


@jit_inline
def _sum_losses(rows: Rows, start: int, stop: int, scratch: Array) -> tuple[int, int]:
    objective, weights, high, low = rows.objective, rows.weights[start:stop], 0, 0
    compute_losses(objective.loss, rows.loss_inputs, start, stop, scratch)
    losses = scratch[0, : stop - start]
    for row in range(len(losses)):
        weight = weights[row] * objective.weight_scale if len(weights) else 1.0
        term = min(losses[row] * objective.derivative_scale, _MAX_LOSS) * weight * LOSS_HIGH_SCALE
        high, low = high + int(term), low + int((term - np.trunc(term)) * LOSS_LOW_SCALE)
    return high, low


@jit_inline
def _sample_tile(rows: Rows, plan: Plan, part: int, start: int, stop: int, position: int) -> int:
    """Minimal variance sampling (Ibragimov and Gusev, 2019). Return the position after the last sampled row."""
    status, seeds, sample = plan.status[0], rows.seeds[start:stop], rows.sample
    output, random_bits = status.tree_index % len(rows.leaves), combine_hash(rows.objective.seed, status.tree_index)
    residuals, hessians = rows.residuals[output, start:stop], rows.hessians[output, start:stop]
    probabilities, is_sampled = rows.probability_scratch[part], rows.flag_scratch[part]
    residual_factor, hessian_factor = np.float32(status.residual_factor), np.float32(status.hessian_factor)
    min_probability, multiplier = np.float32(status.min_probability), np.uint32(random_bits | 1)
    for row in range(len(seeds)):
        probability = abs(residuals[row]) * residual_factor + hessians[row] * hessian_factor
        probabilities[row] = probability = min(max(probability, min_probability), np.float32(1))
        uniform = np.float32(np.int32(np.uint32(seeds[row] * multiplier) >> 8)) * np.float32(2.0**-24)
        is_sampled[row] = uniform < probability
    for row in range(len(seeds), (len(seeds) + 63) // 64 * 64):
        is_sampled[row] = False
    row_major, out = rows.row_major[start:stop], sample.row_major_words[position:]
    sources, count = sample.partitions[0, position:], 0
    for offset in range(0, len(seeds), 64):
        mask = compare_equal_64(is_sampled, offset, 1)
        while mask:
            source, mask = to_uint64(offset + count_trailing_zeros(mask)), mask & (mask - 1)
            prefetch_address(get_address(row_major[source]) + row_major.strides[0] // 2)
            sources[to_uint64(count)], count = source, count + 1
    sampled_residuals, sampled_hessians = sample.derivatives[0, position:], sample.derivatives[1, position:]
    for index in range(count):
        row_index = sources[index]
        sampled_residuals[index] = residuals[row_index] / probabilities[row_index]
        sampled_hessians[index] = hessians[row_index] / probabilities[row_index]
    for index in range(count):
        source_words, words = row_major[sources[index]], out[index]
        for word in range(len(words)):
            words[word] = source_words[word]
    return position + count


@jit_inline
def _pack_sample(sample: Sample, plan: Plan, part: int) -> int:
    start, stop = sample.node_ranges[part, 0, 0], sample.node_ranges[part, 0, 1]
    positions, derivatives = sample.partitions[0, start:stop], sample.derivatives
    for index in range(len(positions)):
        positions[index] = start + index
    return pack_rows(get_packing(plan), derivatives[0, start:], derivatives[1, start:], sample.words[start:stop])


@jit_inline
def _partition_sample(rows: Rows, plan: Plan, part: int, split_index: int) -> None:
    parent, sample, ranges = plan.nodes[2 * split_index + 1].parent, rows.sample, rows.sample.node_ranges[part]
    split = plan.splits[parent]
    is_left_bin, is_left_code = rows.leaf_rules.is_left_bin[part, 0], rows.flag_scratch[part]
    mark_left_bins(split, plan.left_categories, rows.feature_layout[split.feature], is_left_bin)
    column = to_uint64(expand_to_codes(rows.bundles, split.feature, is_left_bin, is_left_code))
    start, stop, parity = ranges[parent, 0], ranges[parent, 1], plan.nodes[parent].depth % 2
    source, out = sample.partitions[parity, start:stop], sample.partitions[1 - parity]
    left, right = start, stop - 1
    for index in range(len(source)):
        position = source[index]
        goes_left = to_int64(is_left_code[sample.row_major[position, column]])
        out[to_uint64(left)] = out[to_uint64(right)] = position
        left, right = left + goes_left, right + goes_left - 1
    left_range, right_range = ranges[2 * split_index + 1], ranges[2 * split_index + 2]
    left_range[0], left_range[1], right_range[0], right_range[1] = start, left, left, stop


@jit_inline
def _sum_leaves(rows: Rows, plan: Plan, part: int, leaf_sums: Array) -> None:
    status, rules, ranges = plan.status[0], get_part_rules(rows.leaf_rules, part), rows.part_ranges[part]
    output = status.tree_index % len(rows.leaves)
    for index in range(status.split_count):
        parent = plan.nodes[2 * index + 1].parent
        split = plan.splits[parent]
        set_rule(rules, index, plan.nodes[parent].leaf, split, plan.left_categories, rows.feature_layout[split.feature])
    for leaf in range(status.split_count + 1):
        for column in range(leaf_sums.shape[1]):
            leaf_sums[leaf, column] = 0
    for role in range(len(ranges)):
        for start in range(ranges[role, 0], ranges[role, 1], 2 * TILE_ROWS):
            stop = min(start + 2 * TILE_ROWS, ranges[role, 1])
            assign_leaves(rules, status.split_count, rows.binned_features, start, stop, rows.leaves[output])
            if role == TRAINING:
                _accumulate_leaves(rows, output, start, stop, leaf_sums)


@jit_inline
def _accumulate_leaves(rows: Rows, output: int, start: int, stop: int, leaf_sums: Array) -> None:
    residuals, leaves = rows.residuals[output, start:stop], rows.leaves[output, start:stop]
    weights, scale = rows.weights[start:stop], np.float32(rows.objective.sum_scale)
    curvatures = residuals if is_log_loss(rows.objective.loss) else rows.hessians[output, start:stop]
    for row in range(len(leaves)):
        sums = leaf_sums[leaves[row]]
        sums[LEAF_RESIDUAL] += int(residuals[row] * scale)
        sums[LEAF_CURVATURE] += int(abs(curvatures[row]) * scale)
        sums[LEAF_ROW_COUNT] += 1
    for row in range(len(weights)):
        leaf_sums[leaves[row], LEAF_WEIGHT] += weights[row]
    if rows.objective.loss.kind == QUANTILE:
        targets, scores = rows.loss_inputs.targets[start:stop], rows.loss_inputs.scores[0, start:stop]
        for row in range(len(leaves)):
            bucket = find_bucket(targets[row] - scores[row])
            leaf_sums[leaves[row], LEAF_BUCKETS + bucket] += weights[row] if len(weights) else 1
