"""The phase SAMPLE: scores, derivatives and validation losses, and the rows on which a tree's splits are chosen."""

import numpy as np

from duckdb_tree.learners.boosting.row_state import TILE_ROWS, TRAINING, VALIDATION, BoostingRowState, get_block_range
from duckdb_tree.learners.boosting.state import (
    LOSS_HIGH,
    LOSS_LOW,
    MAX_ROW_LOSS,
    SAMPLE_COUNT,
    SAMPLE_HESSIAN,
    SAMPLE_RESIDUAL,
    TreeState,
    get_output_index,
)
from duckdb_tree.runtime.hashing import combine_hash
from duckdb_tree.runtime.intrinsics import compare_equal_64, count_trailing_zeros, get_address, prefetch_address
from duckdb_tree.runtime.jit import Array, jit_inline, to_uint64
from duckdb_tree.runtime.numba_internals import call_bound_kernel


@jit_inline
def draw_sample(rows: BoostingRowState, tree: TreeState, block: int, totals: Array) -> None:
    starts_round = get_output_index(tree) == 0
    first_row, stop_row = get_block_range(rows, block, TRAINING)
    position = first_row
    for start in range(first_row, stop_row, TILE_ROWS):
        stop = min(start + TILE_ROWS, stop_row)
        if starts_round:
            _update_scores(rows, tree, start, stop)
            _update_derivatives(rows, start, stop)
        _mark_sampled_rows(rows, tree, block, start, stop)
        position += _copy_sampled_rows(rows, get_output_index(tree), block, start, stop, position)

    sample = rows.sample
    sample.node_ranges[block, 0, 0] = first_row
    sample.node_ranges[block, 0, 1] = position
    totals[SAMPLE_COUNT] = position - first_row
    totals[SAMPLE_RESIDUAL] = _bound_magnitude_sum(sample.residuals[first_row:position], rows.scales.integer)
    totals[SAMPLE_HESSIAN] = _bound_magnitude_sum(sample.hessians[first_row:position], rows.scales.integer)
    if starts_round:
        _sum_validation_losses(rows, tree, block, totals)


@jit_inline
def _bound_magnitude_sum(values: Array, scale: float) -> int:
    total = 0
    for row in range(len(values)):
        total += int(abs(values[row]) * scale) + 1
    return total


@jit_inline
def _update_scores(rows: BoostingRowState, tree: TreeState, start: int, stop: int) -> None:
    """Add the trees of the previous round."""
    if tree.status[0].tree_index == 0:
        return
    for output in range(len(tree.leaf_values)):
        scores = rows.loss_rows.scores[output, start:stop]
        leaves = rows.leaves[output, start:stop]
        values = tree.leaf_values[output]
        for row in range(len(scores)):
            scores[row] += values[leaves[row]]


@jit_inline
def _update_derivatives(rows: BoostingRowState, start: int, stop: int) -> None:
    call_bound_kernel(rows.compute_derivatives, start, stop)
    scales = rows.scales
    weights = rows.weights[start:stop]
    if not len(weights) and scales.derivative == 1:
        return
    for output in range(len(rows.leaves)):
        for values in (rows.loss_rows.residuals[output, start:stop], rows.loss_rows.hessians[output, start:stop]):
            for row in range(len(values)):
                weight = weights[row] * scales.weight if len(weights) else 1.0
                values[row] = weight * min(max(values[row] * scales.derivative, -1.0), 1.0)


@jit_inline
def _sum_validation_losses(rows: BoostingRowState, tree: TreeState, block: int, totals: Array) -> None:
    scales = rows.scales
    first_row, stop_row = get_block_range(rows, block, VALIDATION)
    high_sum = 0
    low_sum = 0
    for start in range(first_row, stop_row, TILE_ROWS):
        stop = min(start + TILE_ROWS, stop_row)
        _update_scores(rows, tree, start, stop)
        call_bound_kernel(rows.compute_losses, start, stop)
        losses = rows.loss_rows.losses[start:stop]
        weights = rows.weights[start:stop]
        for row in range(len(losses)):
            weight = weights[row] * scales.weight if len(weights) else 1.0
            term = min(losses[row] * (scales.derivative / MAX_ROW_LOSS), 1.0) * weight * scales.integer
            high_sum += int(term)
            low_sum += int((term - np.trunc(term)) * scales.integer)
    totals[LOSS_HIGH] = high_sum
    totals[LOSS_LOW] = low_sum


@jit_inline
def _mark_sampled_rows(rows: BoostingRowState, tree: TreeState, block: int, start: int, stop: int) -> None:
    """Fill the block's scratch buffers by minimal variance sampling (Ibragimov and Gusev, 2019)."""
    status = tree.status[0]
    seeds = rows.row_seeds[start:stop]
    residuals = rows.loss_rows.residuals[get_output_index(tree), start:stop]
    hessians = rows.loss_rows.hessians[get_output_index(tree), start:stop]
    probabilities = rows.probability_scratch[block]
    is_sampled = rows.flag_scratch[block]
    residual_factor = np.float32(status.residual_factor)
    hessian_factor = np.float32(status.hessian_factor)
    min_probability = np.float32(status.min_probability)
    odd_multiplier = np.uint32(combine_hash(rows.seed, status.tree_index) | 1)
    for row in range(len(seeds)):
        probability = abs(residuals[row]) * residual_factor + hessians[row] * hessian_factor
        probability = min(max(probability, min_probability), np.float32(1))
        probabilities[row] = probability
        is_sampled[row] = _hash_to_uniform(seeds[row], odd_multiplier) < probability
    padded_count = (len(seeds) + 63) // 64 * 64
    for row in range(len(seeds), padded_count):
        is_sampled[row] = False


@jit_inline
def _hash_to_uniform(seed: np.uint32, odd_multiplier: np.uint32) -> np.float32:
    """Multiply-shift hashing, in 32 bits so that it is vectorized."""
    high_bits = np.int32(np.uint32(seed * odd_multiplier) >> 8)
    return np.float32(high_bits) * np.float32(2.0**-24)


@jit_inline
def _copy_sampled_rows(rows: BoostingRowState, output: int, block: int, start: int, stop: int, position: int) -> int:
    """Append the marked rows of a tile to the sample at `position`, and return their count."""
    sample = rows.sample
    row_major = rows.row_major[start:stop]
    tile_rows = sample.partitions[0, position:]  # free until the phase ROOT
    count = 0
    for offset in range(0, stop - start, 64):
        mask = compare_equal_64(rows.flag_scratch[block], offset, 1)
        while mask:
            row = to_uint64(offset + count_trailing_zeros(mask))
            mask &= mask - 1
            prefetch_address(get_address(row_major[row]) + row_major.strides[0] // 2)
            tile_rows[to_uint64(count)] = row
            count += 1

    residuals = rows.loss_rows.residuals[output, start:stop]
    hessians = rows.loss_rows.hessians[output, start:stop]
    probabilities = rows.probability_scratch[block]
    sampled_residuals = sample.residuals[position:]
    sampled_hessians = sample.hessians[position:]
    for index in range(count):
        source = tile_rows[index]
        sampled_residuals[index] = residuals[source] / probabilities[source]
        sampled_hessians[index] = hessians[source] / probabilities[source]

    sampled_bins = sample.row_major_words[position:]
    for index in range(count):
        source_words = row_major[tile_rows[index]]
        words = sampled_bins[index]
        for word in range(len(words)):
            words[word] = source_words[word]
    return count
